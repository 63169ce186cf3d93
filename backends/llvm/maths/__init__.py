"""Elementary functions as LLVM IR, for scalars and vectors, on any machine.

A call to libm would stop vectorisation, and a GPU has no libm at all. These are within a few ulp over the whole
range, and follow C on NaN, infinities, signed zeros and denormals.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from kcompile.backends.llvm.function import Module
from kcompile.backends.llvm.maths import algebraic, builder, exponential, logarithmic, power, special, trigonometric
from kcompile.backends.llvm.maths.builder import Value

_ROUTINES: dict[str, Callable[..., Value]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithmic.log,
    "log2": logarithmic.log2,
    "log10": logarithmic.log10,
    "log1p": logarithmic.log1p,
    "asinh": logarithmic.asinh,
    "acosh": logarithmic.acosh,
    "atanh": logarithmic.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "lgamma": special.lgamma,
    "pow": power.power,
    "fmod": algebraic.fmod,
    "hypot": algebraic.hypot,
}

# The number of operands of each function.
FUNCTIONS = {name: routine.__code__.co_argcount for name, routine in _ROUTINES.items()}


@functools.cache
def define(name: str, dtype: str, lanes: int, features: frozenset[str]) -> tuple[str, dict[str, str]]:
    """The symbol of a function over `lanes` elements of "f32" or "f64", and the text of all that it needs, by symbol.

    `features` are LLVM's names for what the machine has. The result is shared: merge it, do not change it.
    """
    module = Module(features)
    symbol = builder.define(module, name, _ROUTINES[name], [dtype] * FUNCTIONS[name], lanes, "alwaysinline")
    return symbol, module.symbols
