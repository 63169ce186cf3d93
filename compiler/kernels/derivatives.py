"""The derivatives of the primitives, and of scalar graphs in forward mode, which needs no tape for a loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from kcompile.dialects.types import DType
from kcompile.kernels.slopes import Slope, total
from kcompile.nests import build
from kcompile.nests.build import apply, select
from kcompile.nests.scalars import Apply, Carried, Check, Final, Node, While, at_line


def _digamma(x: Node) -> Node:
    """Reflection for negative numbers, ten steps of recurrence, then the asymptotic series."""
    a = select(x < 0, 1 - x, x)
    far, inverse_square = a + 10, 1 / ((a + 10) * (a + 10))
    series: Node = build.constant(0, x.dtype)
    for coefficient in (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = (series + coefficient) * inverse_square
    result = apply("log", far) - 0.5 / far - series - functools.reduce(Node.__add__, (1 / (a + k) for k in range(10)))
    return select(x < 0, result - math.pi / apply("tan", math.pi * (x - apply("round", x))), result)


def _gaussian(x: Node) -> Node:
    return apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))


def _sign(x: Node) -> Node:
    return build.cast(x > 0, x.dtype) - build.cast(x < 0, x.dtype)


# For each operand of a primitive: its share of the result's tangent, from its own tangent t, the result y and the
# operands. Kinks follow torch.
_SHARES: dict[str, tuple[Callable[..., Node] | None, ...]] = {
    "add": (lambda t, y, a, b: t, lambda t, y, a, b: t),
    "sub": (lambda t, y, a, b: t, lambda t, y, a, b: -t),
    "mul": (lambda t, y, a, b: t * b, lambda t, y, a, b: a * t),
    "div": (lambda t, y, a, b: t / b, lambda t, y, a, b: -(t * y) / b),
    "fma": (lambda t, y, a, b, c: t * b, lambda t, y, a, b, c: a * t, lambda t, y, a, b, c: t),
    "pow": (
        lambda t, y, a, b: select(apply("eq", b, 0), 0, t * b * apply("pow", a, b - 1)),
        lambda t, y, a, b: select(apply("eq", a, 0) & (b >= 0), 0, t * y * apply("log", a)),
    ),
    "fmod": (lambda t, y, a, b: t, lambda t, y, a, b: -t * apply("round", (a - y) / b)),
    "atan2": (lambda t, y, a, b: t * b / (a * a + b * b), lambda t, y, a, b: -t * a / (a * a + b * b)),
    "hypot": (lambda t, y, a, b: t * a / y, lambda t, y, a, b: t * b / y),
    "copysign": (lambda t, y, a, b: t * _sign(a) * _sign(y), None),
    "cast": (lambda t, y, x: t,),
    "neg": (lambda t, y, x: -t,),
    "abs": (lambda t, y, x: t * _sign(x),),
    "sqrt": (lambda t, y, x: t / (2 * y),),
    "exp": (lambda t, y, x: t * y,),
    "exp2": (lambda t, y, x: t * y * math.log(2),),
    "expm1": (lambda t, y, x: t * (y + 1),),
    "log": (lambda t, y, x: t / x,),
    "log2": (lambda t, y, x: t / (x * math.log(2)),),
    "log10": (lambda t, y, x: t / (x * math.log(10)),),
    "log1p": (lambda t, y, x: t / (x + 1),),
    "sin": (lambda t, y, x: t * apply("cos", x),),
    "cos": (lambda t, y, x: -t * apply("sin", x),),
    "tan": (lambda t, y, x: t * (1 + y * y),),
    "asin": (lambda t, y, x: t / apply("sqrt", 1 - x * x),),
    "acos": (lambda t, y, x: -t / apply("sqrt", 1 - x * x),),
    "atan": (lambda t, y, x: t / (1 + x * x),),
    "sinh": (lambda t, y, x: t * apply("cosh", x),),
    "cosh": (lambda t, y, x: t * apply("sinh", x),),
    "tanh": (lambda t, y, x: t * (1 - y * y),),
    "asinh": (lambda t, y, x: t / apply("sqrt", x * x + 1),),
    "acosh": (lambda t, y, x: t / apply("sqrt", x * x - 1),),
    "atanh": (lambda t, y, x: t / (1 - x * x),),
    "erf": (lambda t, y, x: t * _gaussian(x),),
    "erfc": (lambda t, y, x: -t * _gaussian(x),),
    "erfinv": (lambda t, y, x: t / _gaussian(y),),
    "lgamma": (lambda t, y, x: t * _digamma(x),),
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "bitcast"), (None,)),
}
_TAKES_THE_FIRST: dict[str, Callable[..., Node]] = {
    "select": lambda condition, a, b: condition,
    "max": lambda a, b: ~(a < b),
    "min": lambda a, b: ~(a > b),
}


def chained(node: Apply, position: int, slope: Slope) -> Slope | None:
    """The slope times the node's derivative by one operand. A tie goes to the first operand, as in Python."""
    operands = node.operands
    with at_line(node.line):
        if node.function in _TAKES_THE_FIRST:
            is_first = _TAKES_THE_FIRST[node.function](*operands)
            return slope.where(~is_first if position == len(operands) - 1 else is_first)
        share = _SHARES[node.function][position]
        return slope._replace(value=share(slope.value, node, *operands)) if share else None


Partials: TypeAlias = dict[Node, Slope]
"""A node's tangent in each direction in which it may have one."""


class Tangents:
    """The tangents of any node, from those of some placeholders. `outer` is asked about reads, folds and the rest."""

    def __init__(self, seeds: Mapping[Node, Partials], outer: Callable[[Node], Partials] = lambda node: {}) -> None:
        self.bound, self.outer = frozenset(seeds), outer
        self.known = dict(seeds)
        self.loops: dict[While, list[Partials]] = {}

    def __call__(self, node: Node) -> Partials:
        if not node.dtype.is_float:
            return {}
        if node.free.isdisjoint(self.bound):
            return self.outer(node)
        if node not in self.known:
            self.known[node] = self._compute(node)
        return self.known[node]

    def _compute(self, node: Node) -> Partials:
        if isinstance(node, Check):
            return self(node.operands[0])
        if isinstance(node, Final):
            if node.loop not in self.loops:
                self.loops[node.loop] = through_loop(node.loop, self)
            return self.loops[node.loop][node.position]
        if not isinstance(node, Apply):
            return self.outer(node)
        shares: dict[Node, list[Slope]] = {}
        for position, operand in enumerate(node.operands):
            for direction, slope in self(operand).items():
                if share := chained(node, position, slope):
                    shares.setdefault(direction, []).append(share._replace(value=build.cast(share.value, node.dtype)))
        return {direction: total(terms) for direction, terms in shares.items()}


def through_loop(loop: While, outer: Callable[[Node], Partials]) -> list[Partials]:
    """The tangents of its final values, from the same loop carrying tangents too. One that may be absent has a flag."""
    starts = list(map(outer, loop.starts))
    may_lack = {(at, way): bool(slope.conditions) for at, start in enumerate(starts) for way, slope in start.items()}
    while True:
        insides: list[Partials] = [{} for _ in starts]
        for (at, way), has_flag in may_lack.items():
            insides[at][way] = Slope(Carried.new(loop.carried[at].dtype), (Carried.new(DType.BOOL),) * has_flag)
        nexts = list(map(Tangents(dict(zip(loop.carried, insides, strict=True)), outer), loop.nexts))
        found = {(at, way): True for at, next in enumerate(nexts) for way in next} | may_lack
        found |= {(at, way): True for at, way in may_lack if way not in nexts[at] or nexts[at][way].conditions}
        if found == may_lack:
            break
        may_lack = found

    variables: dict[Any, tuple[Node, Node]] = dict(
        zip(loop.carried, zip(loop.starts, loop.nexts, strict=True), strict=True)
    )
    for at, way in may_lack:
        inside = insides[at][way]
        start, next = (each[at].get(way) or Slope.absent(inside.value.dtype) for each in (starts, nexts))
        variables |= {inside.value: (start.value, next.value)} | dict.fromkeys(
            inside.conditions, (start.mask, next.mask)
        )
    first, following = zip(*variables.values(), strict=True)
    finals = dict(
        zip(variables, build.repeat(list(variables), first, loop.condition, following, loop.is_open), strict=True)
    )
    return [
        {way: Slope(finals[value], tuple(map(finals.__getitem__, flags))) for way, (value, flags) in inside.items()}
        for inside in insides
    ]
