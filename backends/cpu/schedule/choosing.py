"""`cpu-schedule`: gives each nest the cheapest of its shapes, and says which loops have lanes and which threads.

Expensive values that a later pass over a row needs again are kept, and rows that an
index chooses are prefetched.
"""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.rewriter import Rewriter

from kcompile.backend import Kernel
from kcompile.backends.cpu import machine, tuning
from kcompile.backends.cpu.schedule import shaping, sharing, vectorising
from kcompile.backends.cpu.schedule.prefetching import Prefetcher
from kcompile.dialects import loops
from kcompile.dialects.primitives import PRIMITIVES
from kcompile.dialects.procedures import ProcedureOp
from kcompile.dialects.schedule import KernelPlan
from kcompile.nests import transforms
from kcompile.nests.nest import Nest
from kcompile.nests.reader import read_nest
from kcompile.nests.scalars import Apply, Fold, Node, Read, Var, bounds_in, walk
from kcompile.nests.writer import Tuning, write_nest


def plan(kernel: Kernel, vector_bytes: int) -> None:
    op, hints = kernel.op, kernel.hints
    if isinstance(op, loops.NestOp):
        scheduled, cost = cheapest(read_nest(op), hints, vector_bytes)
        Rewriter.replace_op(op, scheduled)
        sharing.share_nest(scheduled, hints, cost)
    elif isinstance(op, loops.GroupOp):
        sharing.share_sort(op)
    elif isinstance(op, ProcedureOp):
        sharing.share_procedure(op)
    if not machine.openmp():
        KernelPlan.amend(kernel.op, threads=1)


def cheapest(nest: Nest, hints: Mapping[str, int], vector_bytes: int) -> tuple[loops.NestOp, float]:
    tried: list[tuple[loops.NestOp, float]] = []
    for shaped in shaping.shapes(nest, hints):
        transforms.combine_updates(shaped)
        op = _written(shaped, hints)
        cost, speed_up = vectorising.choose_lanes(op, hints, vector_bytes)
        tried.append((op, cost))
        if speed_up >= tuning.GOOD_ENOUGH * vector_bytes / 4:
            break
    best, *others = sorted(tried, key=lambda pair: pair[1])
    for op, _ in others:
        op.erase()
    return best


def _written(nest: Nest, hints: Mapping[str, int]) -> loops.NestOp:
    room = tuning.kept_bytes()

    def keeps(node: Node, variable: Var) -> bool:
        nonlocal room
        if not isinstance(variable.extent, int) or variable.extent * node.dtype.itemsize > room:
            return False
        if sum(_cost(inner) for inner in walk(node) if variable in inner.free) < tuning.WORTH_KEEPING:
            return False
        room -= variable.extent * node.dtype.itemsize
        return True

    return write_nest(nest, Tuning(keeps=keeps, prefetches=Prefetcher(nest, hints)))


def _cost(node: Node) -> int:
    if isinstance(node, Read):
        return tuning.WORTH_KEEPING if bounds_in(*node.coordinates[-1:]) else 1
    if isinstance(node, Apply):
        return 4 if node.function == "cast" and node.dtype.is_half else PRIMITIVES[node.function].cost
    return tuning.WORTH_KEEPING if isinstance(node, Fold) else int(bool(node.expressions))
