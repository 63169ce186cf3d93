"""Scalar functions, by the names that the formulas of the table read best with."""

from __future__ import annotations

import functools
import math

from kcompile.dialects.syntax import Number
from kcompile.nests import build
from kcompile.nests.build import apply, select
from kcompile.nests.scalars import FALSE, Constant, Node

absolute = functools.partial(apply, "abs")
equal = functools.partial(apply, "eq")
exp = functools.partial(apply, "exp")
floor = functools.partial(apply, "floor")
log = functools.partial(apply, "log")
log1p = functools.partial(apply, "log1p")
maximum = functools.partial(apply, "max")
minimum = functools.partial(apply, "min")
sqrt = functools.partial(apply, "sqrt")
tanh = functools.partial(apply, "tanh")
unequal = functools.partial(apply, "ne")


def like(node: Node, value: Number) -> Node:
    return build.constant(value, node.dtype)


def known(node: Node) -> Number | None:
    """The node's value, if it is a constant."""
    return node.value if isinstance(node, Constant) else None


def is_nan(x: Node) -> Node:
    return unequal(x, x) if x.dtype.is_float else FALSE


def is_infinite(x: Node) -> Node:
    return equal(absolute(x), math.inf) if x.dtype.is_float else FALSE


def sign(x: Node) -> Node:
    """0 for a NaN, as in torch."""
    return build.cast(x > 0, x.dtype) - build.cast(x < 0, x.dtype)


def square(x: Node) -> Node:
    return x * x


def rsqrt(x: Node) -> Node:
    return 1 / sqrt(x)


def sigmoid(x: Node) -> Node:
    return 1 / (1 + exp(-x))


def log_sigmoid(x: Node) -> Node:
    return minimum(x, 0) - log1p(exp(-absolute(x)))


def at_least(x: Node, low: Node | Number) -> Node:
    """`clamp(min=low)`. Where `low` cannot be a NaN, one comparison lets a NaN in `x` through."""
    limit = known(low) if isinstance(low, Node) else low
    return select(x < low, low, x) if limit is not None and limit == limit else maximum(x, low)


def at_most(x: Node, high: Node | Number) -> Node:
    limit = known(high) if isinstance(high, Node) else high
    return select(x > high, high, x) if limit is not None and limit == limit else minimum(x, high)


def clamp(x: Node, low: Node | Number | None, high: Node | Number | None) -> Node:
    x = x if low is None else at_least(x, low)
    return x if high is None else at_most(x, high)
