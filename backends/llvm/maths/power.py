"""x to the power y, as e^(y·log|x|) in extra precision: the exponential magnifies the logarithm's error."""

from __future__ import annotations

import math

from kcompile.backends.llvm.maths.builder import Value, select
from kcompile.backends.llvm.maths.exponential import exp2, exp_of_pair
from kcompile.backends.llvm.maths.floats import copysign, narrow, rint, widen
from kcompile.backends.llvm.maths.logarithmic import log2, log_as_pair


def power(x: Value, y: Value) -> Value:
    base = abs(x)
    if x.dtype == "f32":
        magnitude = narrow(exp2(widen(y) * log2(widen(base))), x.dtype)
    else:
        magnitude = exp_of_pair(log_as_pair(base).times(y))
    magnitude = select(y.equals(0.0) | (base.equals(1.0) & y.equals(y)) | x.equals(1.0), 1.0, magnitude)
    half = 0.5 * y
    whole = rint(y).equals(y)
    odd = whole & ~rint(half).equals(half)
    undefined = ~whole & (x < 0.0) & (x > -math.inf)
    return select(undefined, math.nan, select(odd, copysign(magnitude, x), magnitude))
