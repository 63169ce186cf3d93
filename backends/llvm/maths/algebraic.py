"""The exact remainder, and the length of a vector without overflow on the way."""

from __future__ import annotations

import math

from kcompile.backends.llvm.maths.builder import Value, rarely, repeat, select
from kcompile.backends.llvm.maths.floats import FORMATS, copysign, fma, sqrt


def fmod(x: Value, y: Value) -> Value:
    dividend, divisor = abs(x), abs(y)
    quotient = (dividend / divisor).apply("trunc")
    # While the quotient is a representable integer it is at most one too large, and the remainder is exact.
    remainder = fma(-quotient, divisor, dividend)
    remainder = select(remainder < 0.0, remainder + divisor, remainder)
    long = (quotient >= 2.0 ** FORMATS[x.dtype].fraction_bits) & (dividend < math.inf) & (divisor > 0.0)
    remainder = rarely(long, _long_division, [dividend, divisor], remainder)
    return copysign(select(dividend < divisor, dividend, remainder), x)


def _long_division(dividend: Value, divisor: Value) -> Value:
    [largest] = repeat(lambda step: 2.0 * step < dividend, lambda step: [2.0 * step], [divisor])
    remainder, _ = repeat(
        lambda rest, step: (rest >= divisor) & (step > 0.0),
        lambda rest, step: (select(rest >= step, rest - step, rest), select(rest >= 2.0 * step, step, 0.5 * step)),
        [dividend, largest],
    )
    return remainder


def hypot(x: Value, y: Value) -> Value:
    a, b = abs(x), abs(y)
    bias = FORMATS[x.dtype].bias
    limit, factor = 2.0 ** (bias // 3), 2.0 ** (bias * 3 // 4)
    huge, tiny = a + b > limit, a + b < 1 / limit
    inward = select(huge, 1 / factor, select(tiny, x.like(factor), 1.0))
    outward = select(huge, factor, select(tiny, x.like(1 / factor), 1.0))
    u, v = a * inward, b * inward
    return select(a.equals(math.inf) | b.equals(math.inf), math.inf, sqrt(fma(u, u, v * v)) * outward)
