"""Derivatives of scalar graphs, in forward mode.

Forward mode needs no tape for a loop, and a select passes on only the tangent of the side that it takes, so a
branch not taken contributes no NaN. A tangent that is certainly zero is None.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

from kcompile.nests import build
from kcompile.nests.build import apply, select
from kcompile.nests.scalars import Apply, Carried, Check, Final, Node, While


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
# operands. Kinks follow torch, except that `max` and `min` give a tie to their first operand, as Python's do.
SHARES: dict[str, tuple[Callable[..., Node] | None, ...]] = {
    "add": (lambda t, y, a, b: t, lambda t, y, a, b: t),
    "sub": (lambda t, y, a, b: t, lambda t, y, a, b: -t),
    "mul": (lambda t, y, a, b: t * b, lambda t, y, a, b: a * t),
    "div": (lambda t, y, a, b: t / b, lambda t, y, a, b: -(t * y) / b),
    "fma": (lambda t, y, a, b, c: t * b, lambda t, y, a, b, c: a * t, lambda t, y, a, b, c: t),
    "max": (lambda t, y, a, b: select(a < b, 0, t), lambda t, y, a, b: select(a < b, t, 0)),
    "min": (lambda t, y, a, b: select(a > b, 0, t), lambda t, y, a, b: select(a > b, t, 0)),
    "pow": (
        lambda t, y, a, b: select(apply("eq", b, 0), 0, t * b * apply("pow", a, b - 1)),
        lambda t, y, a, b: select(apply("eq", a, 0) & (b >= 0), 0, t * y * apply("log", a)),
    ),
    "fmod": (lambda t, y, a, b: t, lambda t, y, a, b: -t * apply("round", (a - y) / b)),
    "atan2": (lambda t, y, a, b: t * b / (a * a + b * b), lambda t, y, a, b: -t * a / (a * a + b * b)),
    "hypot": (lambda t, y, a, b: t * a / y, lambda t, y, a, b: t * b / y),
    "copysign": (lambda t, y, a, b: t * _sign(a) * _sign(y), None),
    "cast": (lambda t, y, x: build.cast(t, y.dtype),),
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


class Tangents:
    """The tangent of any node, given those of some placeholders."""

    def __init__(self, seeds: Mapping[Node, Node | None], outer: Tangents | None = None) -> None:
        self.bound = frozenset(seeds)
        self.outer = outer
        self.known: dict[Node, Node | None] = dict(seeds)
        self.loops: dict[While, dict[int, Node]] = {}

    def __call__(self, node: Node) -> Node | None:
        if not node.dtype.is_float:
            return None
        if node.free.isdisjoint(self.bound):
            return self.outer(node) if self.outer else None
        if node not in self.known:
            self.known[node] = self._compute(node)
        return self.known[node]

    def _or_zero(self, node: Node) -> Node:
        return self(node) or build.constant(0, node.dtype)

    def _compute(self, node: Node) -> Node | None:
        if isinstance(node, Check):
            return self(node.operands[0])
        if isinstance(node, Final):
            if node.loop not in self.loops:
                self.loops[node.loop] = self._loop(node.loop)
            return self.loops[node.loop].get(node.position)
        assert isinstance(node, Apply)
        if node.function == "select":
            condition, *sides = node.operands
            return select(condition, *map(self._or_zero, sides)) if any(map(self, sides)) else None
        shares = [
            share(tangent, node, *node.operands)
            for share, tangent in zip(SHARES[node.function], map(self, node.operands), strict=True)
            if share and tangent
        ]
        return functools.reduce(Node.__add__, shares) if shares else None

    def _loop(self, loop: While) -> dict[int, Node]:
        """The same loop, also carrying the tangents that are not always zero. Gives their final values."""
        moving = [position for position, start in enumerate(loop.starts) if self(start)]
        while True:
            carried = {position: Carried.new(loop.carried[position].dtype) for position in moving}
            inner = Tangents({old: carried.get(position) for position, old in enumerate(loop.carried)}, self)
            more = [position for position, new in enumerate(loop.nexts) if position not in moving and inner(new)]
            if not more:
                break
            moving += more
        finals = build.repeat(
            [*loop.carried, *carried.values()],
            [*loop.starts, *(self._or_zero(loop.starts[position]) for position in moving)],
            loop.condition,
            [*loop.nexts, *(inner._or_zero(loop.nexts[position]) for position in moving)],
            loop.is_open,
        )
        return dict(zip(moving, finals[len(loop.carried) :], strict=True))
