"""Circular functions, from x = n·π/2 + r with |r| ≤ π/4, and their inverses."""

from __future__ import annotations

import math
from collections.abc import Callable

from kcompile.backends.llvm.maths.builder import Value, rarely, select
from kcompile.backends.llvm.maths.coefficients import PI, TWO_OVER_PI_BITS
from kcompile.backends.llvm.maths.floats import FORMATS, copysign, fma, narrow, parts, polynomial, sqrt, widen

# Up to here, three floats hold enough of π/2, and r stays inside the interval of the polynomials.
_SHORT_REDUCTION_LIMIT = {"f32": 2.0**17, "f64": 2.0**40}

_TABLE = "kcompile_two_over_pi"
_WINDOW_BITS = 192
_TABLE_FRACTION_BITS = 1216


def _reduce(x: Value) -> tuple[Value, Value]:
    """An integer whose two low bits are those of n, and r."""
    shifter = FORMATS[x.dtype].shifter
    shifted = fma(x, 2 / math.pi, shifter)
    n, r = shifted - shifter, x
    for part in parts(PI / 2, x.dtype, 3):
        r = fma(n, -part, r)
    return shifted.bits(), r


def _reduce_huge(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction of a positive scalar: x·2/π modulo 4, in fixed point.

    Higher bits of 2/π only add multiples of 4, and lower ones are negligible, so a window of them is enough.
    """
    function, window_type = x.function, f"i{_WINDOW_BITS}"
    table = TWO_OVER_PI_BITS.to_bytes(_TABLE_FRACTION_BITS // 8 + 16, "little")
    text = "".join(f"\\{byte:02X}" for byte in table)
    function.module.symbols[_TABLE] = f'@{_TABLE} = internal constant [{len(table)} x i8] c"{text}"'

    bits = widen(x).bits()
    biased = bits >> 52
    exponent = select(biased < 1023, 1023, biased) - 1075
    start = (_TABLE_FRACTION_BITS - (_WINDOW_BITS - 2)) - exponent
    # The window starts on a byte, and the mantissa moves left to make up for that.
    byte = (start + 7) >> 3
    mantissa = ((bits & (2**52 - 1)) | 2**52) << ((byte << 3) - start)
    address = function.emit(f"getelementptr i8, ptr @{_TABLE}, {byte}", "ptr", 1)
    product = function.emit(f"load {window_type}, {address}, align 1", window_type, 1)
    product *= mantissa.cast("zext", window_type)

    high, low = (((product >> (_WINDOW_BITS - 2 - 64 * word)).cast("trunc", "i64")) for word in (1, 2))
    quadrant = (product >> (_WINDOW_BITS - 2)).cast("trunc", "i64") - (high >> 63)
    turn = fma(low.cast("uitofp", "f64"), 2.0**-64, high.cast("sitofp", "f64"))
    # x - x makes infinity NaN.
    return quadrant.cast("trunc", f"i{x.width}"), narrow(turn * (math.pi / 2 * 2.0**-64), x.dtype) + (x - x)


def _sin_and_cos(r: Value) -> tuple[Value, Value]:
    square = r * r
    return fma(polynomial("sin", square), square * r, r), fma(polynomial("cos", square), square, 1.0)


def _is_even(n: Value) -> Value:
    return (n & 1).equals(0)


def _negated_if_odd(x: Value, n: Value) -> Value:
    return (x.bits() ^ (n << (x.width - 1))).as_float()


def _sin(n: Value, r: Value) -> Value:
    return _negated_if_odd(select(_is_even(n), *_sin_and_cos(r)), n >> 1)


def _cos(n: Value, r: Value) -> Value:
    return _sin(n + 1, r)


def _tan(n: Value, r: Value) -> Value:
    sine, cosine = _sin_and_cos(r)
    even = _is_even(n)
    return select(even, sine, -cosine) / select(even, cosine, sine)


def _of_magnitude(x: Value, near: Callable[[Value, Value], Value], far: Callable[[Value], Value]) -> Value:
    magnitude = abs(x)
    return rarely(magnitude > _SHORT_REDUCTION_LIMIT[x.dtype], far, [magnitude], near(*_reduce(magnitude)))


def _times_sign(y: Value, x: Value) -> Value:
    return (y.bits() ^ (x.bits() & -(2 ** (x.width - 1)))).as_float()


def _huge_sin(x: Value) -> Value:
    return _sin(*_reduce_huge(x))


def _huge_cos(x: Value) -> Value:
    return _cos(*_reduce_huge(x))


def _huge_tan(x: Value) -> Value:
    return _tan(*_reduce_huge(x))


def sin(x: Value) -> Value:
    return _times_sign(_of_magnitude(x, _sin, _huge_sin), x)


def cos(x: Value) -> Value:
    return _of_magnitude(x, _cos, _huge_cos)


def tan(x: Value) -> Value:
    return _times_sign(_of_magnitude(x, _tan, _huge_tan), x)


def sin_of_half_turns(x: Value) -> Value:
    """sin(πx) for 0 ≤ x ≤ 1/2."""
    low = x <= 0.25
    return select(low, *_sin_and_cos(math.pi * select(low, x, 0.5 - x)))


def _subtracted_from_pi(fraction: float, x: Value) -> Value:
    high, low = parts(PI, x.dtype, 2)
    return fraction * high - (x - fraction * low)


def _half_angle(x: Value) -> tuple[Value, Value]:
    """Whether |x| ≤ 1/2, and then asin|x|; otherwise half of acos|x|."""
    magnitude = abs(x)
    small = magnitude <= 0.5
    square = select(small, x * x, fma(magnitude, -0.5, 0.5))
    root = select(small, magnitude, sqrt(square))
    return small, fma(polynomial("asin", square), square * root, root)


def asin(x: Value) -> Value:
    small, angle = _half_angle(x)
    return copysign(select(small, angle, _subtracted_from_pi(0.5, 2.0 * angle)), x)


def acos(x: Value) -> Value:
    small, angle = _half_angle(x)
    near_an_end = select(x < 0.0, _subtracted_from_pi(1.0, 2.0 * angle), 2.0 * angle)
    return select(small, _subtracted_from_pi(0.5, copysign(angle, x)), near_an_end)


def _first_quadrant_angle(rise: Value, run: Value) -> Value:
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    square = slope * slope
    angle = fma(polynomial("atan", square), square * slope, slope)
    return select(steep, _subtracted_from_pi(0.5, angle), angle)


def atan(x: Value) -> Value:
    return copysign(_first_quadrant_angle(abs(x), x.like(1.0)), x)


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    # 0/0 and inf/inf have no slope, but they have an angle.
    diagonal = select(rise.equals(0.0), rise, math.pi / 4)
    angle = select(rise.equals(run), diagonal, _first_quadrant_angle(rise, run))
    return copysign(select(x.bits() < 0, _subtracted_from_pi(1.0, angle), angle), y)
