"""Exponentials and hyperbolic functions: x = n·ln 2 + r with a small r, so eˣ = 2ⁿ·eʳ."""

from __future__ import annotations

from kcompile.backends.llvm.maths.builder import Value, select
from kcompile.backends.llvm.maths.coefficients import LN2
from kcompile.backends.llvm.maths.floats import (
    FORMATS,
    Pair,
    at_least,
    at_most,
    copysign,
    fma,
    has_scale_instruction,
    parts,
    polynomial,
    rint,
    scale,
)

LOG2_E = float(1 / LN2)


def _saturation(x: Value) -> float:
    """Beyond this, both eˣ and 2ˣ have overflowed or vanished, and `scale` still reaches."""
    return 1.25 * FORMATS[x.dtype].bias


def _clamp(x: Value) -> Value:
    return at_most(at_least(x, -_saturation(x)), _saturation(x))


def _reduce(x: Value) -> tuple[Value, Value]:
    high, low = parts(LN2, x.dtype, 2)
    n = rint(x * LOG2_E)
    return n, fma(n, -low, fma(n, -high, x))


def _exp_near_zero(r: Value) -> Value:
    return fma(fma(polynomial("exp", r), r, 1.0), r, 1.0)


def exp(x: Value) -> Value:
    # The float32 polynomial has even degree and no root, so under `scalef` a huge x overflows to +inf by itself.
    overflows_by_itself = x.dtype == "f32" and has_scale_instruction(x)
    n, r = _reduce(at_least(x, -_saturation(x)) if overflows_by_itself else _clamp(x))
    # A product that underflows is slow, and half of a masked softmax would: it takes 1.7 times as long on Zen 3.
    form = FORMATS[x.dtype]
    vanishes = x < -(form.bias + form.fraction_bits + 1) * float(LN2)
    return scale(select(vanishes, 0.0, _exp_near_zero(r)), n)


def exp_of_pair(x: Pair) -> Value:
    """Accurate enough that an exactly representable result, such as 10², comes out exact."""
    high, low = parts(LN2, x.high.dtype, 2)
    clamped = _clamp(x.high)
    n = rint(clamped * LOG2_E)
    r = fma(n, -high, clamped)
    correction = fma(n, -low, select(clamped.equals(x.high), x.low, 0.0))
    tail = r * r * polynomial("exp", r)
    return scale(1.0 + (r + fma(correction, 1.0 + r + tail, tail)), n)


def exp2(x: Value) -> Value:
    x = _clamp(x)
    n = rint(x)
    r = x - n
    return scale(fma(polynomial("exp2", r), r, 1.0), n)


def expm1(x: Value) -> Value:
    n, r = _reduce(at_most(at_least(x, -40.0), _saturation(x)))
    near_zero = fma(polynomial("exp", r), r * r, r)
    # The largest results have an n whose power of two overflows; subtracting 1 changes nothing long before that.
    power = scale(x.like(1.0), n)
    result = select(n > 60.0, scale(near_zero + 1.0, n), fma(power, near_zero, power - 1.0))
    return select(x.equals(0.0), x, result)


def exp2m1_of_product(a: Value, b: Value | float) -> Value:
    """2^(a·b) - 1, where 2^(a·b) is a normal number: the short core of tanh and erf."""
    form = FORMATS[a.dtype]
    shifted = fma(a, b, form.shifter + form.bias)
    r = fma(a, b, -(shifted - (form.shifter + form.bias)))
    power = (shifted.bits() << form.fraction_bits).as_float()
    # Written with -(1 - power), not power - 1, so that -0 stays -0.
    return fma(power * r, polynomial("exp2", r), -(1.0 - power))


def tanh(x: Value) -> Value:
    grown = exp2m1_of_product(at_most(at_least(x, -20.0), 20.0), 2 * LOG2_E)
    return grown / (grown + 2.0)


def _half_exp(magnitude: Value) -> Value:
    n, r = _reduce(at_most(magnitude, _saturation(magnitude)))
    return scale(_exp_near_zero(r), n - 1.0)


def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def sinh(x: Value) -> Value:
    magnitude, square = abs(x), x * x
    half = _half_exp(magnitude)
    small = fma(polynomial("sinh", square), square * magnitude, magnitude)
    return copysign(select(magnitude < 1.0, small, half - 0.25 / half), x)
