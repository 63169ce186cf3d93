"""Digamma and trigamma, the derivatives of lgamma: a few steps of their recurrence, then an asymptotic series."""

from __future__ import annotations

import math

from kcompile.dialects.types import DType
from kcompile.nests.build import apply, select
from kcompile.nests.scalars import Node
from kcompile.ops.builder import Tensor
from kcompile.ops.formulas import equal, like, log, square
from kcompile.ops.table import Call, decline_unless, lowers

# From this argument on, the asymptotic series below are exact to f64's precision.
_SHIFT = 10
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...


def _series(coefficients: list[float], z: Node) -> Node:
    """The sum of `coefficients[k] * z ** (k + 1)`."""
    total = like(z, 0)
    for coefficient in reversed(coefficients):
        total = (total + coefficient) * z
    return total


def _digamma(x: Node) -> Node:
    y = select(x < 0, 1 - x, x)
    far = y + _SHIFT
    value = log(far) - 0.5 / far - _series([b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)], 1 / square(far))
    for step in reversed(range(_SHIFT)):
        value = value - 1 / (y + step)
    fraction = x - apply("trunc", x)
    reflected = select(equal(fraction, 0), math.nan, value - math.pi / apply("tan", math.pi * fraction))
    return select(equal(x, 0), -1 / x, select(x < 0, reflected, value))


def _trigamma(x: Node) -> Node:
    y = select(x < 0, 1 - x, x)
    far = y + _SHIFT
    value = (1 + 0.5 / far + _series(list(_BERNOULLI), 1 / square(far))) / far
    for step in reversed(range(_SHIFT)):
        value = value + 1 / square(y + step)
    return select(x < 0, square(math.pi / apply("sin", math.pi * x)) - value, value)


@lowers("polygamma", probed=True)
def _polygamma(b: Call, order: int, x: Tensor) -> Tensor:
    decline_unless(order in (0, 1))
    return b.compute(DType.F64, _trigamma if order else _digamma, x)


@lowers("digamma", probed=True)
def _first_derivative(b: Call, x: Tensor) -> Tensor:
    return _polygamma(b, 0, x)
