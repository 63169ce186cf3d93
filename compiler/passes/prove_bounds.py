"""Proves that every read and update stays inside its tensor, or has the host make sure before the launch.

Expects nests as they were lowered. The verifier has seen that coordinates are built only from loop variables and
bounded indices; this pass works out their range from the extents, the bounds and the access's own mask. Later passes
only substitute in-range values for variables, so what is proven here stays true.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, i1
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from kcompile import errors
from kcompile.dialects import host, loops, sizes
from kcompile.dialects.literals import Arguments
from kcompile.dialects.queries import outermost
from kcompile.dialects.sizes import Atom, Size
from kcompile.dialects.types import type_of
from kcompile.host.kernels import source_line
from kcompile.nests import build
from kcompile.nests.reader import read_nest
from kcompile.nests.scalars import TRUE, Bound, Coordinate, Node, NonNegative, Read, Var, conjuncts


@dataclass(frozen=True)
class ProveBounds(ModulePass):
    name = "prove-bounds"
    takes_drafts = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        what = "an access is outside its tensor"
        for nest in outermost(op, loops.NestOp):
            for margin in dict.fromkeys(_unproven(nest)):
                if isinstance(margin, int):
                    raise errors.BoundsError(errors.message(what, source_line(nest)))
                holds = host.NumberOp("operator.ge", Arguments((margin, 0)), [], [i1])
                for check in (holds, host.RequireOp(holds.results[0], "bounds", what)):
                    check.location = nest.location
                    Rewriter.insert_op(check, InsertPoint.before(nest))


def _unproven(op: loops.NestOp) -> Iterator[Size]:
    """Expressions in symbols that must be at least 0."""
    nest = read_nest(op)
    if all(any(loop.extent == 0 for loop in update.loops) for update in nest.updates):
        return
    for node in nest.nodes():
        if isinstance(node, Read):
            yield from _margins(node.coordinates, type_of(node.tensor).shape, node.mask, node.free)
        elif isinstance(node, Bound) and node.mode == "clamp" and node.mask is TRUE:
            yield from _margins([0], [node.size], TRUE, node.free)
    for result in nest.results:
        for update in result.updates:
            yield from _margins(update.coordinates, result.type.shape, update.mask, update.loops)


def _margins(coordinates: Sequence[Size], shape: Sequence[Size], mask: Node, around: Collection[Var]) -> Iterator[Size]:
    facts = [conjunct.size for conjunct in conjuncts(mask) if isinstance(conjunct, NonNegative)]
    stand_ins: dict[Coordinate, Var] = {}

    def under_mask(atom: Atom) -> Size:
        """A masked bound may give 0 for an empty dimension. Where its mask holds, it is like a loop variable."""
        if isinstance(atom, Coordinate) and set(conjuncts(atom.bound.mask)) <= set(conjuncts(mask)):
            return stand_ins.setdefault(atom, Var(atom.bound.size))
        return atom

    facts = [sizes.substitute(fact, under_mask) for fact in facts]
    coordinates = [sizes.substitute(at, under_mask) for at in coordinates]
    around = [*around, *stand_ins.values()]
    for ways in build.open_claims(coordinates, shape, facts):
        # A loop that does not run accesses nothing; but a read is hoisted out of those that it does not depend on.
        empty = sorted((-loop.extent for loop in around if isinstance(loop, Var)), key=repr)
        limits: list[Size] = [way for way in (-1, *map(sizes.least, ways), *empty) if way is not None]
        if not sizes.non_negative(margin := functools.reduce(sizes.maximum, limits)):
            yield margin
