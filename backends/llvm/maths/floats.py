"""What the routines are made of: the float formats, polynomials, and taking a float apart or scaling it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from kcompile.backends.llvm.maths.builder import Operand, Value, rounded, select, when_any
from kcompile.backends.llvm.maths.coefficients import POLYNOMIALS


class Format(NamedTuple):
    fraction_bits: int
    bias: int

    @property
    def shifter(self) -> float:
        """Adding this rounds a small number to an integer, which then stands in the low bits of the sum."""
        return 1.5 * 2.0**self.fraction_bits


FORMATS = {"f32": Format(23, 127), "f64": Format(52, 1023)}


def parts(number: Fraction, dtype: str, count: int) -> list[float]:
    """Floats of decreasing size whose sum is the number, to `count` times the precision."""
    found: list[float] = []
    for _ in range(count):
        found.append(rounded(float(number - sum(map(Fraction, found))), dtype))
    return found


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return a.apply("fma", b, c)


def sqrt(x: Value) -> Value:
    return x.apply("sqrt")


def rint(x: Value) -> Value:
    return x.apply("rint")


def copysign(magnitude: Value, sign: Value) -> Value:
    return magnitude.apply("copysign", sign)


def at_least(x: Value, limit: Operand) -> Value:
    """One instruction on x86, and NaN stays NaN."""
    return select(x < limit, limit, x)


def at_most(x: Value, limit: Operand) -> Value:
    return select(x > limit, limit, x)


def widen(x: Value) -> Value:
    return x.cast("fpext", "f64")


def narrow(x: Value, dtype: str) -> Value:
    return x.cast("fptrunc", dtype)


def polynomial(name: str, x: Value) -> Value:
    """The polynomial that fit.py describes under this name."""
    *lower, highest = POLYNOMIALS[name, x.dtype]
    result = x.like(highest)
    for coefficient in reversed(lower):
        result = fma(result, x, coefficient)
    return result


def _avx512_lanes(x: Value) -> int | None:
    """The lanes of the AVX-512 registers that `x` fills a power of two of, if there are such registers."""
    features = x.function.module.features
    if not {"avx512f", "avx512vl"} <= features or x.lanes.bit_count() != 1 or x.lanes * x.width < 128:
        return None
    return min(x.lanes, 512 // x.width)


def _avx512(instruction: str, operands: Sequence[Value], immediates: Sequence[int] = ()) -> Value:
    x = operands[0]
    function, half = x.function, x.lanes // 2
    if x.lanes != _avx512_lanes(x):
        low, high = (
            _avx512(instruction, [operand.shuffled(operand, picks) for operand in operands], immediates)
            for picks in (range(half), range(half, x.lanes))
        )
        return low.shuffled(high, range(x.lanes))
    width = x.lanes * x.width
    all_lanes = function.constant(-1, f"i{max(x.lanes, 8)}", 1)
    current_rounding = [function.constant(4, "i32", 1)] if width == 512 else []
    arguments = [*operands, *(function.constant(n, "i32", 1) for n in immediates), x, all_lanes, *current_rounding]
    symbol = f"llvm.x86.avx512.mask.{instruction}.{'ps' if x.dtype == 'f32' else 'pd'}.{width}"
    return function.invoke(symbol, x.dtype, x.lanes, arguments)


def has_scale_instruction(x: Value) -> bool:
    return _avx512_lanes(x) is not None


def scale(x: Value, n: Value) -> Value:
    """x·2ⁿ for a whole n of less than twice the exponent range, with one rounding if that is denormal."""
    if has_scale_instruction(x):
        return _avx512("scalef", [x, n])
    form = FORMATS[x.dtype]
    both = (n + (form.shifter + 2 * form.bias)).bits()
    first = both >> 1
    return x * (first << form.fraction_bits).as_float() * ((both - first) << form.fraction_bits).as_float()


def decompose(x: Value) -> tuple[Value, Value]:
    """The m in [0.75, 1.5) and whole e with x = m·2ᵉ. Where x has no finite logarithm, e is that logarithm."""
    if _avx512_lanes(x):
        mantissa = _avx512("getmant", [x], [0b1111])  # This interval, and NaN for a negative number.
        return mantissa, _avx512("getexp", [x]) - _avx512("getexp", [mantissa])
    form = FORMATS[x.dtype]

    def of_any() -> tuple[Value, Value]:
        denormal = x < 2.0 ** (1 - form.bias)
        mantissa, exponent = _decompose_normal(select(denormal, x * 2.0**form.fraction_bits, x))
        exponent = select(x < math.inf, exponent - select(denormal, x.like(form.fraction_bits), 0.0), x)
        return mantissa, select(x > 0.0, exponent, select(x.equals(0.0), x.like(-math.inf), math.nan))

    if x.lanes == 1:
        return of_any()
    # The special cases are a third of a logarithm's instructions.
    # One more in the exponent leaves just the positive normal numbers with a positive exponent of 2 or more.
    is_special = x.bits() + 2**form.fraction_bits < 2 ** (form.fraction_bits + 1)
    mantissa, exponent = when_any(is_special, of_any, _decompose_normal(x))
    return mantissa, exponent


def _decompose_normal(x: Value) -> tuple[Value, Value]:
    form = FORMATS[x.dtype]
    three_quarters = (2 * form.bias - 1) << (form.fraction_bits - 1)
    offset = x.bits() - three_quarters
    mantissa = ((offset & (2**form.fraction_bits - 1)) + three_quarters).as_float()
    # Only 32-bit integers convert to floats in one vector instruction before AVX-512.
    return mantissa, (offset >> form.fraction_bits).cast("trunc", "i32").cast("sitofp", x.dtype)


class Pair(NamedTuple):
    """A number to twice the precision of its dtype: the sum of a float and a much smaller one."""

    high: Value
    low: Value

    def plus(self, smaller: Pair) -> Pair:
        """The sum with a number of no greater magnitude, unless this one is zero."""
        high = self.high + smaller.high
        return Pair(high, (self.high - high) + smaller.high + (self.low + smaller.low))

    def times(self, high: Operand, low: Operand | None = None) -> Pair:
        product = self.high * high
        error = fma(self.low, high, fma(self.high, high, -product))
        return Pair(product, error if low is None else fma(self.high, low, error))
