"""The error function, its complement and inverse, and the logarithm of the gamma function."""

from __future__ import annotations

import math

from kcompile.backends.llvm.maths.builder import Value, select
from kcompile.backends.llvm.maths.exponential import exp, exp2m1_of_product
from kcompile.backends.llvm.maths.floats import at_most, copysign, fma, narrow, polynomial, rint, sqrt, widen
from kcompile.backends.llvm.maths.logarithmic import log
from kcompile.backends.llvm.maths.trigonometric import sin_of_half_turns

_STIRLING_FROM = 8


def erf(x: Value) -> Value:
    magnitude = abs(x)
    if x.dtype == "f32":
        # One formula for the whole range, 1 - 2^(a·P(a)), costs less than two and a choice.
        a = at_most(magnitude, 4.0)
        return copysign(exp2m1_of_product(a, polynomial("erf_exponent", a)), x)
    small = fma(polynomial("erf", x * x), magnitude, magnitude)
    return copysign(select(magnitude < 1.0, small, 1.0 - _erfc_of_magnitude(magnitude)), x)


def _erfc_of_magnitude(a: Value) -> Value:
    a = at_most(a, 28.0)
    scaled = polynomial("erfc", (a - 2.0) / (a + 2.0)) / fma(a, 2.0, 1.0)
    square = a * a
    # The exponential magnifies the rounding error of the square, so that is put back.
    return exp(-square) * fma(scaled, fma(-a, a, square), scaled)


def erfc(x: Value) -> Value:
    upper = select(x.equals(0.0), 1.0, _erfc_of_magnitude(abs(x)))
    return select(x < 0.0, 2.0 - upper, upper)


def erfinv(x: Value) -> Value:
    """After Giles: erfinv(x)/x is smooth in w = -log(1 - x²), and in its root further out."""
    w = -log(fma(-x, x, 1.0))
    ratio = select(w < 4.0, polynomial("erfinv_centre", w - 2.0), polynomial("erfinv_tail", sqrt(w) - 3.5))
    return x * select(w.equals(math.inf), w, ratio)


def lgamma(x: Value) -> Value:
    """Near its zeros below -2, the float64 result has a small absolute error, not a small relative one."""
    if x.dtype == "f32":
        return narrow(lgamma(widen(x)), x.dtype)
    reflected = x < -0.5
    a = select(reflected, -x, x)
    direct = select(a < _STIRLING_FROM, _lgamma_by_recurrence(a), _lgamma_by_stirling(a))
    mirrored = -log(a * sin_of_half_turns(abs(a - rint(a))) * (1 / math.pi)) - direct
    pole = (x <= 0.0) & rint(x).equals(x)
    return select(pole | x.equals(math.inf), math.inf, select(reflected, mirrored, direct))


def _lgamma_by_recurrence(a: Value) -> Value:
    """Γ(a + 1) = a·Γ(a) carries the argument to 2 + t, with |t| ≤ 1/2."""
    whole = rint(a)
    t = a - whole
    factors = select(whole < 1.0, abs(fma(a, a, a)), select(whole < 2.0, a, 1.0))
    for step in range(1, _STIRLING_FROM - 1):
        factors = select(whole >= 2.0 + step, factors * (a - step), factors)
    carried = log(factors)
    return fma(t, polynomial("lgamma", t), select(whole < 2.0, -carried, carried))


def _lgamma_by_stirling(a: Value) -> Value:
    inverse = 1.0 / a
    series = fma(polynomial("stirling", inverse * inverse), inverse, 0.5 * math.log(2 * math.pi) - 0.5)
    return fma(a - 0.5, log(a) - 1.0, series)
