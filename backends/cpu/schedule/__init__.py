"""Gives each nest the cheapest of its shapes, and marks which loops run in lanes and which on threads.

Expects kernels in their launches. Expensive values that a later pass over a row needs again are kept, and rows that an
index chooses are prefetched.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from kcompile.backends.cpu import machine
from kcompile.backends.cpu.emit import procedures
from kcompile.backends.cpu.schedule import shaping, sharing, vectorising
from kcompile.backends.cpu.schedule.prefetching import Prefetcher
from kcompile.dialects import launches, loops
from kcompile.dialects.host import hints_around
from kcompile.dialects.primitives import PRIMITIVES
from kcompile.dialects.procedures import ProcedureOp
from kcompile.dialects.queries import runs_on
from kcompile.nests import transforms
from kcompile.nests.nest import Nest
from kcompile.nests.reader import read_nest
from kcompile.nests.scalars import Apply, Fold, Node, Read, Var, bounds_in, walk
from kcompile.nests.writer import Tuning, write_nest

# With this share of its lanes in use, a nest is not tried in other shapes.
_GOOD_ENOUGH = 0.6
# Kept rows live on the stack, and should stay in the second-level cache.
_KEPT_BYTES = 256 << 10
_WORTH_KEEPING = 5


@dataclass(frozen=True)
class ScheduleCpu(ModulePass):
    name = "cpu-schedule"

    vector_bytes: int | None = None
    """The default is this machine's."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        width = self.vector_bytes or machine.host().vector_bytes
        for launch in [inner for inner in op.walk() if isinstance(inner, launches.LaunchOp)]:
            kernel, hints = launch.kernel, hints_around(launch)
            if not runs_on(kernel, "cpu"):
                continue
            if isinstance(kernel, loops.NestOp):
                scheduled, cost = _cheapest(read_nest(kernel), hints, width)
                Rewriter.replace_op(kernel, scheduled)
                sharing.share_nest(scheduled, hints, cost)
            elif isinstance(kernel, loops.GroupOp):
                sharing.share_sort(kernel)
            elif isinstance(kernel, ProcedureOp):
                procedures.schedule(kernel)


def _cheapest(nest: Nest, hints: Mapping[str, int], vector_bytes: int) -> tuple[loops.NestOp, float]:
    tried: list[tuple[loops.NestOp, float]] = []
    for shaped in shaping.shapes(nest, hints):
        transforms.combine_updates(shaped)
        op = _written(shaped, hints)
        cost, speed_up = vectorising.choose_lanes(op, hints, vector_bytes)
        tried.append((op, cost))
        if speed_up >= _GOOD_ENOUGH * vector_bytes / 4:
            break
    best, *others = sorted(tried, key=lambda pair: pair[1])
    for op, _ in others:
        op.erase()
    return best


def _written(nest: Nest, hints: Mapping[str, int]) -> loops.NestOp:
    room = _KEPT_BYTES

    def keeps(node: Node, variable: Var) -> bool:
        nonlocal room
        if not isinstance(variable.extent, int) or variable.extent * node.dtype.itemsize > room:
            return False
        if sum(_cost(inner) for inner in walk(node) if variable in inner.free) < _WORTH_KEEPING:
            return False
        room -= variable.extent * node.dtype.itemsize
        return True

    return write_nest(nest, Tuning(keeps=keeps, prefetches=Prefetcher(nest, hints)))


def _cost(node: Node) -> int:
    if isinstance(node, Read):
        return _WORTH_KEEPING if bounds_in(*node.coordinates[-1:]) else 1
    if isinstance(node, Apply):
        return 4 if node.function == "cast" and node.dtype.is_half else PRIMITIVES[node.function].cost
    return _WORTH_KEEPING if isinstance(node, Fold) else int(bool(node.expressions))
