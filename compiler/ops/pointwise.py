"""Arithmetic, comparisons and the elementary functions: each is one formula on scalars."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from xdsl.ir import SSAValue

from kcompile.dialects.primitives import MATHS
from kcompile.dialects.sizes import Expr
from kcompile.dialects.types import DType, dtype_of
from kcompile.nests import build
from kcompile.nests.build import apply, cast, select
from kcompile.nests.scalars import FALSE, Carried, Node
from kcompile.ops.builder import Scalar, Tensor, scalar, widened
from kcompile.ops.formulas import (
    absolute,
    clamp,
    equal,
    exp,
    floor,
    is_infinite,
    is_nan,
    known,
    like,
    log,
    log1p,
    maximum,
    minimum,
    rsqrt,
    sign,
    sqrt,
    unequal,
)
from kcompile.ops.table import Call, lowers

_DTYPES = {getattr(torch, dtype.torch_name): dtype for dtype in DType}
_SAME_WIDTH = {2: DType.I16, 4: DType.I32, 8: DType.I64}
# Beyond this a chain of multiplications is no shorter than pow.
_LARGEST_UNROLLED_POWER = 32


def promoted(*operands: Tensor | Scalar) -> DType:
    """The dtype in which eager compares two operands."""

    def stand_in(operand: Tensor | Scalar) -> Any:
        if isinstance(operand, Tensor):
            return torch.empty([0] * operand.rank, dtype=getattr(torch, operand.dtype.torch_name), device="meta")
        if isinstance(operand, SSAValue):
            return {DType.BOOL: True, DType.I64: 1, DType.F64: 1.0}[dtype_of(operand)]
        return 1 if isinstance(operand, Expr) else operand

    first = operands[0]
    if isinstance(first, Tensor) and all(isinstance(x, Tensor) and x.dtype is first.dtype for x in operands):
        return first.dtype
    return _DTYPES[torch.result_type(*map(stand_in, operands))]


def evaluate(b: Call, formula: Callable[..., Node], arguments: tuple[Any, ...], dtype: DType, rounded: int) -> Tensor:
    """`formula` of the arguments, which are converted to `dtype`, but for None and strings.

    For f16 and bf16 the formula computes in f32. Of the numbers, and of the 0-dim tensors of other dtypes, only those
    among the first `rounded` arguments lose their precision first.
    """
    wide = widened(dtype)

    def converted(*elements: Node) -> Node:
        remaining, nodes = iter(elements), []
        for position, argument in enumerate(arguments):
            first = dtype if position < rounded or (isinstance(argument, Tensor) and argument.rank) else wide
            if isinstance(argument, Tensor):
                argument = cast(cast(next(remaining), first), wide)
            elif argument is not None and not isinstance(argument, str):
                argument = cast(scalar(argument, first), wide)
            nodes.append(argument)
        return cast(formula(*nodes), b.dtype)

    return b.map(converted, *(argument for argument in arguments if isinstance(argument, Tensor)), shape=b.shape)


def enter(formulas: Mapping[str, Callable[..., Node]], rounded: int = 1) -> None:
    """Enters ops that compute in the dtype of their result."""

    def entry(formula: Callable[..., Node], b: Call, *arguments: Any) -> Tensor:
        return evaluate(b, formula, arguments, b.dtype, rounded)

    for names, formula in formulas.items():
        lowers(names, probed=True)(functools.partial(entry, formula))


def _enter_predicates(formulas: Mapping[str, Callable[..., Node]]) -> None:
    def entry(formula: Callable[..., Node], b: Call, *operands: Tensor | Scalar) -> Tensor:
        return evaluate(b, formula, operands, promoted(*operands), len(operands))

    for names, formula in formulas.items():
        lowers(names, probed=True)(functools.partial(entry, formula))


def _primitive(name: str) -> Callable[..., Node]:
    return functools.partial(apply, name)


def _on_floats(name: str) -> Callable[[Node], Node]:
    return lambda x: apply(name, x) if x.dtype.is_float else x


def _divisor(y: Node) -> Node:
    return build.check(y, unequal(y, 0), "value", "integer division or modulo by zero")


def _floor_divide(x: Node, y: Node) -> Node:
    if not x.dtype.is_float:
        return apply("floordiv", x, _divisor(y))
    # As in Python: the quotient that goes with the exact remainder, which floor(x / y) can miss by one.
    rest = apply("fmod", x, y)
    quotient = (x - rest) / y
    quotient = select(unequal(rest, 0) & ((y < 0) ^ (rest < 0)), quotient - 1, quotient)
    whole = floor(quotient)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    return select(equal(y, 0), x / y, select(equal(quotient, 0), apply("copysign", like(x, 0), x / y), whole))


def _divide(x: Node, y: Node, mode: str | None = None) -> Node:
    if mode == "floor":
        return _floor_divide(x, y)
    if mode == "trunc":
        return apply("trunc", x / y) if x.dtype.is_float else apply("truncdiv", x, _divisor(y))
    return x / y


def _remainder(x: Node, y: Node) -> Node:
    if not x.dtype.is_float:
        return apply("mod", x, _divisor(y))
    rest = apply("fmod", x, y)
    return select(unequal(rest, 0) & ((y < 0) ^ (rest < 0)), rest + y, rest)


def whole_power(x: Node, exponent: int) -> Node:
    if exponent < 2:
        return x if exponent else like(x, 1)
    root = whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def power(x: Node, y: Node) -> Node:
    """Of floats."""
    exponent = known(y)
    if exponent in (0.5, -0.5):
        return sqrt(x) if exponent == 0.5 else rsqrt(x)
    if exponent in (1.5, -1.5, 2.5, -2.5) and x.dtype is DType.F32:
        # Unlike a root, these powers of -0 and of -inf are those of their magnitudes.
        base = select(equal(x, -math.inf), math.inf, x + 0.0)
        factor, root = (base, sqrt(base)) if exponent > 0 else (1 / base, rsqrt(base))
        return root * whole_power(factor, int(abs(exponent)))
    if exponent is None or not abs(exponent) <= _LARGEST_UNROLLED_POWER or exponent % 1:
        return apply("exp2", y) if known(x) == 2 else apply("pow", x, y)
    # Eager multiplies up to a cube. Longer chains would add up errors, and overflow before a reciprocal.
    base = x if -2 <= exponent <= 3 else cast(x, DType.F64)
    product = whole_power(base, abs(int(exponent)))
    return cast(1 / product if exponent < 0 else product, x.dtype)


def _integer_power(x: Node, y: Node) -> Node:
    result, base, left = (Carried.new(x.dtype) for _ in range(3))
    nexts = [select(equal(left & 1, 1), result * base, result), base * base, apply("shr", left, 1)]
    product = build.repeat([result, base, left], [like(x, 1), x, y], left > 0, nexts)[0]
    reciprocal = select(equal(absolute(x), 1), select(equal(y & 1, 1), x, 1), 0)
    return select(y < 0, reciprocal, product)


def common_divisor(x: Node, y: Node) -> Node:
    larger, smaller = Carried.new(x.dtype), Carried.new(x.dtype)
    nexts = [smaller, apply("rem", larger, smaller)]
    return build.repeat([larger, smaller], [absolute(y), absolute(x)], unequal(smaller, 0), nexts)[0]


def _lcm(x: Node, y: Node) -> Node:
    # As in C, narrow integers multiply as int.
    wide = x.dtype if x.dtype.itemsize >= 4 else DType.I32
    x, y = cast(x, wide), cast(y, wide)
    divisor = common_divisor(x, y)
    return select(equal(divisor, 0), 0, absolute(apply("truncdiv", x, divisor) * y))


def _lerp(start: Node, end: Node, weight: Node) -> Node:
    is_near = absolute(weight) < 0.5
    return select(is_near, start, end) + select(is_near, weight, weight - 1) * (end - start)


def _log_add(x: Node, y: Node, base: float) -> Node:
    scale = math.log(base)
    total = maximum(x, y) + log1p(exp(-absolute(x - y) * scale)) * (1 / scale)
    return select(is_infinite(x) & equal(x, y), x, total)


def _times_log(x: Node, y: Node, logarithm: Node) -> Node:
    return select(equal(x, 0) & ~is_nan(y), 0, x * logarithm)


def _sinc(x: Node) -> Node:
    return select(equal(x, 0), 1, apply("sin", x * math.pi) / (x * math.pi))


def _sign_bit(x: Node) -> Node:
    return (build.bitcast(x, _SAME_WIDTH[x.dtype.itemsize]) if x.dtype.is_float else x) < 0


enter(
    {
        **{name: _primitive(name) for name in MATHS if MATHS[name].arity == 1},
        **{name: _on_floats(name) for name in ("floor", "ceil", "trunc", "round")},
        "abs": lambda x: x if x.dtype is DType.BOOL else absolute(x),
        "neg _neg_view": operator.neg,
        "sqrt": sqrt,
        "rsqrt": rsqrt,
        "reciprocal": lambda x: 1 / x,
        "sign sgn": lambda x: x if x.dtype is DType.BOOL else sign(x),
        "frac": lambda x: x - apply("trunc", x),
        "sinc": _sinc,
        "angle": lambda x: select(is_nan(x), x, select(x < 0, like(x, math.pi), 0)),
        "deg2rad": lambda x: x * (math.pi / 180),
        "rad2deg": lambda x: x * (180 / math.pi),
        "special_entr": lambda x: select(x > 0, -x * log(x), select(x < 0, -math.inf, absolute(x))),
        "bitwise_not": operator.invert,
        "conj_physical _conj_physical": lambda x: x,
        "mul.Tensor mul.Scalar": operator.mul,
        "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _divide,
        "floor_divide floor_divide.Scalar": _floor_divide,
        "lerp.Scalar lerp.Tensor": _lerp,
        "addcmul": lambda x, first, second, value: x + value * first * second,
        "addcdiv": lambda x, first, second, value: x + value * first / second,
    }
)

enter(
    {
        "add.Tensor add.Scalar": lambda x, y, alpha: x + alpha * y,
        "sub.Tensor sub.Scalar": lambda x, y, alpha: x - alpha * y,
        "rsub.Tensor rsub.Scalar": lambda x, y, alpha: y - alpha * x,
        "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": _remainder,
        "fmod.Tensor fmod.Scalar": lambda x, y: (
            apply("fmod", x, y) if x.dtype.is_float else apply("rem", x, _divisor(y))
        ),
        "maximum": maximum,
        "minimum": minimum,
        "fmax": lambda x, y: select(is_nan(y) | (x > y), x, y),
        "fmin": lambda x, y: select(is_nan(y) | (x < y), x, y),
        "clamp clamp.Tensor": clamp,
        "clamp_min clamp_min.Tensor": lambda x, low: clamp(x, low, None),
        "clamp_max clamp_max.Tensor": lambda x, high: clamp(x, None, high),
        "ldexp.Tensor": lambda x, y: cast(x, DType.F64) * apply("exp2", cast(y, DType.F64)),
        "atan2": _primitive("atan2"),
        "hypot": _primitive("hypot"),
        "copysign.Tensor copysign.Scalar": _primitive("copysign"),
        "heaviside": lambda x, value: select(equal(x, 0), value, cast(x > 0, x.dtype)),
        "logaddexp": lambda x, y: _log_add(x, y, math.e),
        "logaddexp2": lambda x, y: _log_add(x, y, 2),
        "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other": lambda x, y: _times_log(x, y, log(y)),
        "special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar": (
            lambda x, y: _times_log(x, y, log1p(y))
        ),
        **{
            f"bitwise_{name}.Tensor bitwise_{name}.Scalar bitwise_{name}.Scalar_Tensor": _primitive(name)
            for name in ("and", "or", "xor")
        },
        "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_left_shift.Scalar_Tensor"
        " __lshift__.Tensor __lshift__.Scalar": _primitive("shl"),
        "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar bitwise_right_shift.Scalar_Tensor"
        " __rshift__.Tensor __rshift__.Scalar": _primitive("shr"),
    },
    rounded=3,
)

_enter_predicates(
    {
        **{f"{name}.Tensor {name}.Scalar": _primitive(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
        "isnan": is_nan,
        "isinf": is_infinite,
        "isposinf": lambda x: equal(x, math.inf) if x.dtype.is_float else FALSE,
        "isneginf": lambda x: equal(x, -math.inf) if x.dtype.is_float else FALSE,
        "signbit": _sign_bit,
        "logical_not": lambda x: equal(x, 0),
        "logical_and": lambda x, y: cast(x, DType.BOOL) & cast(y, DType.BOOL),
        "logical_or": lambda x, y: cast(x, DType.BOOL) | cast(y, DType.BOOL),
        "logical_xor": lambda x, y: cast(x, DType.BOOL) ^ cast(y, DType.BOOL),
    }
)


def as_tensor(b: Call, x: Tensor | Scalar, dtype: DType) -> Tensor:
    return b.cast(x, dtype) if isinstance(x, Tensor) else b.full([], x, dtype)


@lowers("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", probed=True)
def _pow(b: Call, x: Tensor | Scalar, y: Tensor | Scalar) -> Tensor:
    if b.dtype.is_float:
        return evaluate(b, power, (x, y), b.dtype, 2)
    if isinstance(y, int):
        return b.compute(b.dtype, lambda x: whole_power(x, y), x)
    if not isinstance(y, Tensor):
        b.require(y, "ge", 0, "integers to negative integer powers are not allowed, and the power is {0}")
    return b.iterate(_integer_power, b.dtype, as_tensor(b, x, b.dtype), as_tensor(b, y, b.dtype))


@lowers("gcd lcm", probed=True)
def _common_factor(b: Call, x: Tensor, y: Tensor) -> Tensor:
    return b.iterate(common_divisor if b.name == "gcd" else _lcm, b.dtype, b.cast(x, b.dtype), b.cast(y, b.dtype))


@lowers("where.self", probed=True)
def where(b: Call, condition: Tensor, then: Tensor | Scalar, otherwise: Tensor | Scalar) -> Tensor:
    def choose(condition: Node, *elements: Node) -> Node:
        remaining = iter(elements)
        choices = [
            cast(next(remaining), b.dtype) if isinstance(x, Tensor) else scalar(x, b.dtype) for x in (then, otherwise)
        ]
        return select(cast(condition, DType.BOOL), *choices)

    return b.map(choose, condition, *(x for x in (then, otherwise) if isinstance(x, Tensor)))


@lowers("masked_fill.Scalar masked_fill.Tensor", probed=True)
def _masked_fill(b: Call, x: Tensor, mask: Tensor, value: Tensor | Scalar) -> Tensor:
    return where(b, mask, value, x)


@lowers("nan_to_num", probed=True)
def _nan_to_num(b: Call, x: Tensor, nan: Scalar | None, high: Scalar | None, low: Scalar | None) -> Tensor:
    if not x.dtype.is_float:
        return x
    largest = torch.finfo(getattr(torch, x.dtype.torch_name)).max

    def replace(x: Node, nan: Node, high: Node, low: Node) -> Node:
        return select(is_nan(x), nan, select(equal(x, math.inf), high, select(equal(x, -math.inf), low, x)))

    chosen = [default if given is None else given for given, default in ((nan, 0), (high, largest), (low, -largest))]
    return b.compute(x.dtype, replace, x, *chosen)


@lowers("round.decimals", probed=True)
def _round_decimals(b: Call, x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return b.compute(x.dtype, lambda x: apply("round", x / scale) * scale, x)
    return b.compute(x.dtype, lambda x: apply("round", x * scale) / scale if decimals else _on_floats("round")(x), x)


@lowers("nextafter", probed=True)
def _next_after(b: Call, x: Tensor, y: Tensor) -> Tensor:
    integer = _SAME_WIDTH[b.dtype.itemsize]

    def step(start: Node, target: Node) -> Node:
        start, target = cast(start, b.dtype), cast(target, b.dtype)
        x, y = cast(start, widened(b.dtype)), cast(target, widened(b.dtype))
        bits, tiniest = build.bitcast(start, integer), build.bitcast(target, integer) & integer.limits[0] | 1
        moved = select(equal(x, 0), tiniest, select((x < y) ^ (x > 0), bits - 1, bits + 1))
        return select(is_nan(x) | is_nan(y), math.nan, select(equal(x, y), target, build.bitcast(moved, b.dtype)))

    return b.map(step, x, y)
