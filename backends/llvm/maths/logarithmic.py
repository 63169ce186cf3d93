"""Logarithms and inverse hyperbolic functions: x = m·2ᵉ with m near 1, so log x = e·ln 2 + log m."""

from __future__ import annotations

import math
from fractions import Fraction

from kcompile.backends.llvm.maths.builder import Value, select
from kcompile.backends.llvm.maths.coefficients import LN2, LN10
from kcompile.backends.llvm.maths.floats import Pair, copysign, decompose, fma, narrow, parts, polynomial, sqrt, widen

# Above this, 1 + x² rounds to x², which in turn may overflow.
_LARGE = 2.0**28


def _log_near_one(m: Value) -> Value:
    f = m - 1.0
    if m.dtype == "f32":
        return fma(polynomial("log", f), f * f, f)
    # That polynomial would be too long in float64. log m = 2·atanh s, and 2s = f - f·s.
    s = f / (m + 1.0)
    square = s * s
    return fma(s, fma(fma(polynomial("atanh", square), square, 2 / 3), square, -f), f)


def log(x: Value) -> Value:
    m, e = decompose(x)
    return fma(e, float(LN2), _log_near_one(m))


def log2(x: Value) -> Value:
    m, e = decompose(x)
    return fma(_log_near_one(m), float(1 / LN2), e)


def log_as_pair(x: Value) -> Pair:
    """The float64 logarithm to about 64 bits. Where it is not finite, only the high part means anything."""
    m, e = decompose(x)
    f, divisor = m - 1.0, m + 1.0
    quotient = f / divisor
    # The divisor was rounded, so the remainder comes from m + 1 = f + 2.
    s = Pair(quotient, fma(-quotient, f, fma(quotient, -2.0, f)) / divisor)
    square = s.times(*s)
    two_thirds = Pair(*map(x.like, parts(Fraction(2, 3), x.dtype, 2)))
    series = two_thirds.plus(Pair(square.high * polynomial("atanh", square.high), x.like(0.0)))
    log_m = Pair(2.0 * s.high, 2.0 * s.low).plus(square.times(*s).times(*series))
    total = Pair(e, x.like(0.0)).times(*parts(LN2, x.dtype, 2)).plus(log_m)
    return Pair(select(abs(e) < math.inf, total.high, e), total.low)


def log10(x: Value) -> Value:
    """In extra precision, because programs count on log10(1000) being 3."""
    if x.dtype == "f32":
        return narrow(log(widen(x)) * float(1 / LN10), x.dtype)
    high, low = log_as_pair(x).times(*parts(1 / LN10, x.dtype, 2))
    return select(abs(high) < math.inf, high + low, high)


def log1p(x: Value) -> Value:
    total = 1.0 + x
    rough = log(total)
    lost = (x - (total - 1.0)) / total
    return select(total.equals(1.0), x, select(abs(rough) < math.inf, rough + lost, rough))


def _log1p_or_log_twice(x: Value, small: Value) -> Value:
    large = x > _LARGE
    return log1p(select(large, x - 1.0, small)) + select(large, x.like(float(LN2)), 0.0)


def asinh(x: Value) -> Value:
    magnitude = abs(x)
    small = magnitude + x * x / (1.0 + sqrt(fma(x, x, 1.0)))
    return copysign(_log1p_or_log_twice(magnitude, small), x)


def acosh(x: Value) -> Value:
    excess = x - 1.0
    return select(x < 1.0, math.nan, _log1p_or_log_twice(x, excess + sqrt(fma(excess, excess, 2.0 * excess))))


def atanh(x: Value) -> Value:
    magnitude = abs(x)
    return copysign(0.5 * log1p(2.0 * magnitude / (1.0 - magnitude)), x)
