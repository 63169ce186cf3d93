"""Saves the launch of a fill, by making it one more loop of the kernel before it. Expects planned nests."""

from __future__ import annotations

from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.rewriter import Rewriter

from kcompile.dialects import launches, loops
from kcompile.dialects.queries import captured, device_of, outermost, walk
from kcompile.dialects.schedule import KernelPlan, ResultPlan, Store
from kcompile.dialects.types import type_of


def merge(module: ModuleOp) -> None:
    for fill in filter(_is_a_fill, outermost(module, loops.NestOp)):
        before = fill.prev_op
        while isinstance(before, launches.ViewOp):
            before = before.prev_op
        if isinstance(before, loops.NestOp) and device_of(before) == device_of(fill) and _takes_more_blocks(before):
            _join(before, fill)


def _is_a_fill(op: loops.NestOp) -> bool:
    """A single element has no loop, and might take over the memory of an operand that every block reads."""
    plan, has_loops = KernelPlan.of(op), all(type_of(result).numel != 1 for result in op.results)
    return bool(op.results and plan.block) and has_loops and not captured(op) and not plan.multiples and _is_plain(op)


def _is_plain(op: loops.NestOp) -> bool:
    is_flat = not any(isinstance(inner, loops.LoopOp) and inner.parent is not op.body.block for inner in walk(op))
    return is_flat and all(init is None for init in op.inits) and _takes_more_blocks(op)


def _takes_more_blocks(op: loops.NestOp) -> bool:
    """Whether a block that has no iteration of its own costs nothing."""
    plan = KernelPlan.of(op)
    ends_with_atomics = any(result.store in (Store.SHARED, Store.TOTAL) for result in plan.results)
    is_in_loops = all(isinstance(inner, loops.ForOp) or not inner.regions for inner in op.body.block.ops)
    return bool(plan.block) and is_in_loops and not ends_with_atomics


def _join(first: loops.NestOp, fill: loops.NestOp) -> None:
    count, plan, body = len(first.results), KernelPlan.of(first), first.body.detach_block(0)
    for op in walk(fill):
        if isinstance(op, loops.UpdateOp):
            op.properties["target"] = IntAttr(count + op.target.data)
    body.add_ops([fill.body.block.detach_op(op) for op in list(fill.body.block.ops)])
    combiners = [combiner.data for combiner in (*first.combiners, *fill.combiners)]
    both = loops.NestOp.of([*first.result_types, *fill.result_types], combiners, [*first.inits, *fill.inits], body)
    both.location, both.attributes = first.location, first.attributes
    KernelPlan.amend(both, results=(*plan.results, *[ResultPlan()] * len(fill.results)))
    Rewriter.replace_op(first, both, both.results[:count])
    Rewriter.replace_op(fill, [], both.results[count:])
