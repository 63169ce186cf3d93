"""The algebra of vector accesses, which the schedule and the emitter must agree on."""

from __future__ import annotations

import math

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size

VECTOR_BYTES = 16


def split_constant(size: Size) -> tuple[Size, int]:
    constant = sizes.terms(size).get((), 0)
    return size - constant, constant


def common_factor(size: Size) -> int:
    """The greatest number that `size` is certainly a multiple of; 0 for 0."""
    return math.gcd(*sizes.terms(size).values())


def reduced_margin(margin: Size) -> Size:
    """An expression that is non-negative just where `margin` is, and the same across a vector if that truth is."""
    base, constant = split_constant(margin)
    factor = common_factor(base) or 1
    return base // factor + constant // factor


def skew(offset: Size, width: int) -> Size:
    """How far it is from the offset to a multiple of the width, in a form that shows their sum to be one."""
    return sizes.ceil_divide(offset, width) * width - offset


def chunks(base: Size, constants: set[int], itemsize: int) -> list[range]:
    """Cuts the elements at `base + constant` into the fewest aligned accesses."""
    found: list[range] = []
    for first in sorted(constants):
        if found and first in found[-1]:
            continue
        width = VECTOR_BYTES // itemsize
        while common_factor(base + first) % width or not constants.issuperset(range(first, first + width)):
            width //= 2
        found.append(range(first, first + width))
    return found
