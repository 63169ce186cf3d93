"""The functions that scalar code can call without their source: Python's built-ins, `math`, and a few of torch's."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy
import torch

from kcompile.dialects.primitives import MATHS, PRIMITIVES
from kcompile.dialects.types import DType
from kcompile.kernels import values
from kcompile.kernels.complexes import Complex
from kcompile.kernels.values import Checker, Refusal, Scalar, computed, on_floats, truth
from kcompile.nests import build
from kcompile.nests.scalars import Node
from kcompile.ops import formulas
from kcompile.ops.pointwise import common_divisor


def _sigmoid(x: Node) -> Node:
    """The exponential never overflows, so the derivative is never inf/inf."""
    small = build.apply("exp", build.select(x < 0, x, -x))
    return build.select(x < 0, small, 1) / (1 + small)


def _cbrt(x: Node) -> Node:
    return build.apply("copysign", build.apply("pow", build.apply("abs", x), 1 / 3), x)


def _gamma(x: Node) -> Node:
    """In f64, since the exponential magnifies the error of the logarithm."""
    size = build.cast(build.apply("exp", build.apply("lgamma", build.cast(x, DType.F64))), x.dtype)
    return build.select((x < 0) & (build.apply("floor", x / 2) * 2 < build.apply("floor", x)), -size, size)


_OF_FLOATS: dict[str, Callable[..., Node] | str] = {
    **{name: name for name in (*MATHS, "sqrt", "copysign", "fma")},
    "fabs": "abs",
    "cbrt": _cbrt,
    "gamma": _gamma,
    "rsqrt": formulas.rsqrt,
    "sigmoid": _sigmoid,
    "relu": lambda x: build.select(x <= 0, 0, x),
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "isnan": formulas.is_nan,
    "isinf": formulas.is_infinite,
    "isfinite": lambda x: build.apply("abs", x) < math.inf,
}


def _of_floats(name: str) -> Callable[..., Scalar]:
    function = _OF_FLOATS[name]
    arity = function.__code__.co_argcount if callable(function) else PRIMITIVES[function].arity

    def call(checker: Checker, *operands: Any) -> Scalar:
        if len(operands) != arity:
            raise Refusal(f"{name} takes {arity} argument{'s' * (arity > 1)}, not {len(operands)}")
        return on_floats(function, *operands)

    return call


def _whole(rounding: str) -> Callable[[Checker, Any], Scalar]:
    def convert(checker: Checker, value: Any) -> Scalar:
        if not values.is_float(value):
            return Scalar(values.integer(value, "the argument"))
        number = values.scalar(value).node
        whole = build.cast(number if rounding == "trunc" else build.apply(rounding, number), DType.I64)
        fits = build.apply("abs", number) < 2.0**63
        return Scalar(checker.checked(whole, fits, "value", "NaN, infinity or a huge float is converted to an integer"))

    return convert


def _round(checker: Checker, value: Any, digits: Any = None) -> Scalar:
    if digits is None:
        return _whole("round")(checker, value)
    scale = values.operate(checker, ast.Pow, 10.0, digits)
    rounded = on_floats(lambda x, scale: build.apply("round", x * scale) / scale, value, scale)
    return rounded if values.is_float(value) else _whole("round")(checker, rounded)


def _abs(checker: Checker, value: Any) -> Scalar:
    return on_floats("hypot", *value.parts) if isinstance(value, Complex) else computed("abs", value)


def _factorial(checker: Checker, value: Any) -> Scalar:
    number = values.integer(value, "the argument of factorial")
    result: Node = build.constant(1, DType.I64)
    for count in range(2, 21):
        result = build.select(number < count, result, math.factorial(count))
    fits = (number >= 0) & (number <= 20)
    return Scalar(checker.checked(result, fits, "value", "factorial takes 0 to 20, whose results fit in 64 bits"))


def _is_close(checker: Checker, a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Scalar:
    def is_close(a: Node, b: Node, relative: Node, absolute: Node) -> Node:
        gap, larger = formulas.absolute(a - b), formulas.maximum(formulas.absolute(a), formulas.absolute(b))
        return formulas.equal(a, b) | ((gap < math.inf) & (gap <= formulas.maximum(relative * larger, absolute)))

    return on_floats(is_close, a, b, rel_tol, abs_tol)


def _clamp(checker: Checker, value: Any, min: Any = None, max: Any = None) -> Scalar:
    if min is None and max is None:
        raise Refusal("clamp needs a limit, unless it is a whole subscript, as in x[clamp(i + 1)]")
    value = value if min is None else computed("max", value, min)
    return value if max is None else computed("min", value, max)


def _keeping_floats(rounding: str) -> Callable[[Checker, Any], Any]:
    return lambda checker, value: on_floats(rounding, value) if values.is_float(value) else value


def _extreme(primitive: str) -> Callable[..., Scalar]:
    def reduce(checker: Checker, *operands: Any) -> Scalar:
        items = operands[0] if len(operands) == 1 and isinstance(operands[0], tuple) else operands
        return functools.reduce(lambda a, b: computed(primitive, a, b, at_least=DType.BOOL), items)

    return reduce


def _total(kind: type[ast.AST], first: int) -> Callable[..., Any]:
    def reduce(checker: Checker, items: tuple[Any, ...], start: Any = first) -> Any:
        return functools.reduce(lambda a, b: values.operate(checker, kind, a, b), items, start)

    return reduce


def _quantified(primitive: str, start: bool) -> Callable[..., Scalar]:
    def reduce(checker: Checker, items: tuple[Any, ...]) -> Scalar:
        return Scalar(functools.reduce(functools.partial(build.apply, primitive), map(truth, items), truth(start)))

    return reduce


def _log(checker: Checker, value: Any, base: Any = None) -> Scalar:
    if base is None:
        return on_floats("log", value)
    return on_floats(lambda x, b: build.apply("log", x) / build.apply("log", b), value, base)


def _hypot(checker: Checker, *sides: Any) -> Scalar:
    return functools.reduce(lambda a, b: on_floats("hypot", a, b), sides[1:], on_floats("abs", sides[0]))


def _detached(value: Scalar) -> Scalar:
    """No derivative passes through bits."""
    bits = {DType.F32: DType.I32, DType.F64: DType.I64}.get(value.node.dtype, value.node.dtype)
    return Scalar(build.bitcast(build.bitcast(value.node, bits), value.node.dtype), value.weak)


def _divmod(checker: Checker, a: Any, b: Any) -> tuple[Any, ...]:
    return tuple(values.operate(checker, kind, a, b) for kind in (ast.FloorDiv, ast.Mod))


# Each takes the checker, then the arguments.
_COMMON: dict[str, Callable[..., Any]] = {
    **{name: _of_floats(name) for name in _OF_FLOATS},
    "abs": _abs,
    "pow": values.power,
    "gcd": lambda checker, a, b: Scalar(common_divisor(*(values.integer(x, "an argument of gcd") for x in (a, b)))),
    "sign": lambda checker, value: computed(formulas.sign, value),
    "square": lambda checker, value: computed(formulas.square, value),
    "minimum": _extreme("min"),
    "maximum": _extreme("max"),
    "clamp": _clamp,
    "clip": _clamp,
    "where": lambda checker, condition, a, b: values.choose(truth(condition), a, b),
}

BY_NAME: dict[str, Callable[..., Any]] = {
    **_COMMON,
    **{name: _whole(name) for name in ("floor", "ceil", "trunc")},
    "round": _round,
    "int": _whole("trunc"),
    "float": lambda checker, value: values.as_float(value),
    "bool": lambda checker, value: Scalar(truth(value)),
    "complex": lambda checker, *parts: Complex.of(*parts),
    "min": _extreme("min"),
    "max": _extreme("max"),
    "sum": _total(ast.Add, 0),
    "fsum": _total(ast.Add, 0),
    "prod": _total(ast.Mult, 1),
    "any": _quantified("or", False),
    "all": _quantified("and", True),
    "divmod": _divmod,
    "log": _log,
    "hypot": _hypot,
    "factorial": _factorial,
    "isclose": _is_close,
}
"""With the meaning that Python gives the name."""

_OF_TENSORS = _COMMON | {name: _keeping_floats(name) for name in ("floor", "ceil", "trunc", "round")}

METHODS: dict[str, Callable[..., Any]] = {
    **{name: call for name, call in _OF_TENSORS.items() if name != "where" and hasattr(torch.Tensor, name)},
    **{name: BY_NAME[name] for name in ("int", "float", "bool")},
    "long": BY_NAME["int"],
    "double": lambda checker, value: Scalar(build.cast(value.node, DType.F64)),
    "detach": lambda checker, value: _detached(value),
    **dict.fromkeys(("item", "clone"), lambda checker, value: value),
}
"""In Python an element of a tensor is a tensor too, so people call these on it."""

TAKE_ITEMS = (min, max, sum, any, all, math.fsum, math.prod)
_BUILTINS = (int, float, bool, abs, min, max, sum, any, all, pow, round, divmod)

BY_FUNCTION: dict[Any, Callable[..., Any]] = {
    # People reach for torch.exp and numpy.exp too. Only the functions that mean the same there are taken.
    **{
        getattr(module, name): call
        for module in (torch, numpy)
        for name, call in _OF_TENSORS.items()
        if hasattr(module, name)
    },
    **{getattr(math, name): call for name, call in BY_NAME.items() if hasattr(math, name)},
    **{function: BY_NAME[function.__name__] for function in (*_BUILTINS, complex)},
    math.pow: lambda checker, base, exponent: values.power(checker, values.as_float(base), exponent),
}


def takes_tensors(function: Any) -> bool:
    return any(function is getattr(module, name, None) for module in (torch, numpy) for name in _OF_TENSORS)


def runs_while_compiling(function: Any) -> bool:
    """Whether Python may simply call the function, if its arguments are known."""
    return function in _BUILTINS or function is isinstance or getattr(function, "__module__", None) == "math"
