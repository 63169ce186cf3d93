"""Python's arithmetic on bools, ints and floats, as `host.number` names it.

Where Python would raise, the program fails. So it does where an int leaves 64 bits, although Python's would go on.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue

from kcompile.backends.llvm.arithmetic import Arithmetic
from kcompile.backends.llvm.function import Value, constant
from kcompile.dialects import host, sizes
from kcompile.dialects.literals import Operand
from kcompile.dialects.types import DType, dtype_of

SMALL_BITS = 30  # Sums of a few products of two such integers fit in 64 bits.
_OVERFLOW = "an integer does not fit in 64 bits"
# Functions of `math` that libm has too, with their numbers of arguments.
_LIBM = {
    **dict.fromkeys("acos acosh asin asinh atan atanh cbrt cos cosh erf erfc exp exp2 expm1 fabs".split(), 1),
    **dict.fromkeys("log log10 log1p log2 sin sinh sqrt tan tanh".split(), 1),
    **dict.fromkeys("atan2 copysign fmod hypot pow remainder".split(), 2),
}


class Unsupported(Exception):
    """The function has no native form."""


class Numbers:
    def __init__(self, code: Arithmetic, fail_if: Callable[[Value, str], None]) -> None:
        self.code, self.fail_if = code, fail_if

    def call(self, callee: str, operands: Sequence[Value], dtype: DType) -> Value:
        module, _, name = callee.partition(".")
        if module == "math" and _LIBM.get(name) == len(operands):
            return self.converted(self.libm(name, *operands), dtype)
        if (rule := _RULES.get((name, len(operands)))) is None:
            raise Unsupported
        if name == "pow" and dtype is DType.F64:
            rule = _float_power
        return self.converted(rule(self, *operands), dtype)

    def converted(self, value: Value, dtype: DType) -> Value:
        code = self.code
        if dtype is DType.I64 and value.dtype is DType.F64:
            fits = code.all_of(code.apply("ge", value, -(2.0**63)), code.apply("lt", value, 2.0**63))
            self.fail_if(code.apply("not", fits), "a float is not finite, or too large for an integer")
        return code.cast(value, dtype)

    def alike(self, *operands: Value) -> list[Value]:
        dtype = DType.F64 if any(value.dtype.is_float for value in operands) else DType.I64
        return [self.code.cast(value, dtype) for value in operands]

    def is_finite(self, value: Value) -> Value:
        return self.code.apply("lt", self.code.apply("abs", self.code.cast(value, DType.F64)), math.inf)

    def libm(self, name: str, *given: Value) -> Value:
        """Python raises where numbers give a NaN, or finite ones an infinity."""
        code = self.code
        operands = [code.cast(value, DType.F64) for value in given]
        result = Value(code.call(name, "double", operands), DType.F64)
        are_numbers = code.all_of(*(code.apply("eq", value, value) for value in operands))
        self.fail_if(code.all_of(are_numbers, code.apply("ne", result, result)), "math domain error")
        are_finite = code.all_of(*map(self.is_finite, operands))
        self.fail_if(code.all_of(are_finite, code.apply("not", self.is_finite(result))), "math range error")
        return result

    def exactly(self, name: str, left: Value, right: Value) -> Value:
        code, (left, right) = self.code, self.alike(left, right)
        if left.dtype.is_float:
            return code.apply(name, left, right)
        pair = code.call(f"llvm.s{name}.with.overflow.i64", "{i64, i1}", [left, right])
        self.fail_if(code.value(f"extractvalue {{i64, i1}} {pair}, 1", DType.BOOL), _OVERFLOW)
        return code.value(f"extractvalue {{i64, i1}} {pair}, 0", DType.I64)


def _primitive(name: str, n: Numbers, left: Value, right: Value) -> Value:
    return n.code.apply(name, *n.alike(left, right))


def _extreme(beats: str, n: Numbers, left: Value, right: Value) -> Value:
    left, right = n.alike(left, right)
    return n.code.select(n.code.apply(beats, right, left), right, left)


def _negate(n: Numbers, value: Value) -> Value:
    return n.code.apply("neg", value) if value.dtype.is_float else n.exactly("sub", constant(0), value)


def _absolute(n: Numbers, value: Value) -> Value:
    return n.code.apply("abs", value) if value.dtype.is_float else _extreme("gt", n, value, _negate(n, value))


def _rounded(name: str, n: Numbers, value: Value) -> Value:
    return n.converted(n.code.apply(name, value) if value.dtype.is_float else value, DType.I64)


def _divide(name: str, n: Numbers, left: Value, right: Value) -> Value:
    code, (left, right) = n.code, n.alike(left, right)
    n.fail_if(code.apply("eq", right, 0), "division by zero")
    if name == "div":
        return code.apply("div", code.cast(left, DType.F64), code.cast(right, DType.F64))
    if not left.dtype.is_float:
        if name == "floordiv":
            n.fail_if(code.all_of(code.apply("eq", left, -(2**63)), code.apply("eq", right, -1)), _OVERFLOW)
        return code.apply(name, left, right)
    remainder = Value(code.call("fmod", "double", [left, right]), DType.F64)
    is_whole = code.apply("eq", remainder, 0.0)
    signs_differ = code.apply("xor", code.apply("lt", remainder, 0.0), code.apply("lt", right, 0.0))
    overshot = code.all_of(code.apply("not", is_whole), signs_differ)
    if name == "mod":
        moved = code.select(overshot, code.apply("add", remainder, right), remainder)
        return code.select(is_whole, code.apply("copysign", 0.0, right), moved)
    quotient = code.apply("div", code.apply("sub", left, remainder), right)
    quotient = code.apply("round", code.apply("sub", quotient, code.cast(overshot, DType.F64)))
    return code.apply("copysign", quotient, code.apply("div", left, right))


def _float_power(n: Numbers, base: Value, exponent: Value) -> Value:
    return n.libm("pow", base, exponent)


def _power(n: Numbers, base: Value, exponent: Value) -> Value:
    """After 64 factors, any base but -1, 0 and 1 has overflowed, and for those only the exponent's parity counts."""
    code, (base, exponent) = n.code, n.alike(base, exponent)
    if base.dtype.is_float:
        return _float_power(n, base, exponent)
    n.fail_if(code.apply("lt", exponent, 0), "an integer is raised to a negative power")
    total = code.variable(constant(1))
    with code.loop(constant(0), code.apply("min", exponent, code.apply("add", code.apply("and", exponent, 1), 64))):
        code.set(total, n.exactly("mul", code.get(total), base))
    return code.get(total)


def _shift(name: str, n: Numbers, value: Value, count: Value) -> Value:
    code, (value, count) = n.code, n.alike(value, count)
    n.fail_if(code.apply("lt", count, 0), "negative shift count")
    result = code.apply(name, value, count)
    if name == "shl":
        n.fail_if(code.apply("ne", code.apply("shr", result, count), value), _OVERFLOW)
    return result


def _bound(
    rule: Callable[..., Value], count: int, names: dict[str, str]
) -> dict[tuple[str, int], Callable[..., Value]]:
    return {(theirs, count): functools.partial(rule, ours) for theirs, ours in names.items()}


_RULES: dict[tuple[str, int], Callable[..., Value]] = {
    **_bound(_primitive, 2, {name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")}),
    **_bound(lambda name, n, a, b: n.exactly(name, a, b), 2, {name: name for name in ("add", "sub", "mul")}),
    **_bound(_primitive, 2, {"and_": "and", "or_": "or", "xor": "xor"}),
    **_bound(_extreme, 2, {"max": "gt", "min": "lt"}),
    **_bound(_divide, 2, {"truediv": "div", "floordiv": "floordiv", "mod": "mod"}),
    **_bound(_shift, 2, {"lshift": "shl", "rshift": "shr"}),
    **_bound(_rounded, 1, {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "int": "trunc", "round": "round"}),
    ("pow", 2): _power,
    ("neg", 1): _negate,
    ("abs", 1): _absolute,
    ("pos", 1): lambda n, value: value,
    ("float", 1): lambda n, value: n.code.cast(value, DType.F64),
    ("bool", 1): lambda n, value: n.code.cast(value, DType.BOOL),
    ("not_", 1): lambda n, value: n.code.apply("not", n.code.cast(value, DType.BOOL)),
    ("invert", 1): lambda n, value: n.code.apply("not", n.code.cast(value, DType.I64)),
    ("isfinite", 1): Numbers.is_finite,
    ("isnan", 1): lambda n, value: n.code.apply("ne", value, value),
    ("isinf", 1): lambda n, value: n.code.apply("eq", n.code.apply("abs", n.code.cast(value, DType.F64)), math.inf),
}


# For the functions that cannot raise, the bits of the result's magnitude from those of the operands'. A float has none.
_GROWTH: dict[str, Callable[..., int]] = {
    **dict.fromkeys("eq ne lt le gt ge not_ bool isnan isinf isfinite".split(), lambda *bits: 1),
    **dict.fromkeys("add sub and_ or_ xor invert".split(), lambda *bits: max(bits) + 1),
    **dict.fromkeys("min max neg pos abs int float floordiv mod truediv".split(), lambda *bits: max(bits)),
    "mul": lambda *bits: sum(bits),
}


def never_fail(ops: Sequence[Operation]) -> bool:
    """Whether the arithmetic among these ops is sure to be Python's, if the integers from outside are small."""
    bits: dict[object, int] = {}

    def of(item: Any) -> int:
        if isinstance(item, SSAValue):
            return {DType.BOOL: 1, DType.F64: 0}.get(dtype_of(item), bits.get(item, SMALL_BITS))
        if isinstance(item, sizes.Atom):
            return max(map(of, item.operands)) if item.operands else bits.get(item, SMALL_BITS)
        if isinstance(item, sizes.Expr):
            terms = [sum(map(of, monomial)) + of(coefficient) - 1 for monomial, coefficient in item.terms.items()]
            return max(terms) + len(terms).bit_length()
        return 0 if type(item) is float else item.bit_length() if isinstance(item, int) else 64

    for op in ops:
        if isinstance(op, host.NumberOp):
            name, (result,), arguments = op.callee.data.partition(".")[2], op.results, op.arguments.data
            given = [op.operands[x.position] if isinstance(x, Operand) else x for x in arguments.positional]
            has_float = any(dtype_of(x).is_float if isinstance(x, SSAValue) else type(x) is float for x in given)
            may_divide_by_zero = name in ("floordiv", "mod", "truediv") and (
                isinstance(given[-1], SSAValue | sizes.Expr) or not given[-1]
            )
            if name not in _GROWTH or (name, len(given)) not in _RULES or arguments.keywords or may_divide_by_zero:
                return False
            bits[result] = _GROWTH[name](*map(of, given))
            if max(*map(of, given), of(result)) > (53 if has_float or name == "truediv" else 63):
                return False
            if has_float and dtype_of(result) is DType.I64:
                return False
        elif isinstance(op, host.ItemOp):
            if (
                dtype_of(op.tensor).is_float
                and dtype_of(op.result) is DType.I64
                or not dtype_of(op.tensor).is_computable
            ):
                return False
            bits[op.result] = min(8 * dtype_of(op.tensor).itemsize, 63)
        elif isinstance(op, host.BindOp):
            bits[op.symbol] = of(op.value)
        elif isinstance(op, host.IfOp):
            bits |= dict.fromkeys(op.results, 63)
    return True
