"""Work that a mask hides is jumped over: a vector's reads and maths where no lane wants them, and a masked row's loop.

This is done for masks that follow from positions and integers, as causal masks, padding and edge types do. A mask that
compares floats seldom hides a whole vector.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from xdsl.ir import Block, Operation, SSAValue

from kcompile.backends.cpu import tuning
from kcompile.dialects import loops, primitives, races, scalars, schedule, sizes
from kcompile.dialects.schedule import LoopPlan, OpPlan, Way
from kcompile.dialects.types import dtype_of
from kcompile.nests import build, transforms
from kcompile.nests.nest import Nest
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import Apply, Constant, Node, walk


def expose_masks(nest: Nest) -> None:
    """`exp(select(m, c, x) - top)` becomes `select(m, exp(c - top), the same)`, whose first choice leaves the loop."""

    def hook(node: Node) -> Node | None:
        if not isinstance(node, Apply) or node.function not in primitives.MATHS or not (fill := _fill_behind(node)):
            return None
        condition, *choices = fill.operands
        side = isinstance(choices[1], Constant)
        filled = Rewrite(hook=lambda inner: choices[side] if inner is fill else _as_it_is(inner, fill))(node)
        if condition.free <= filled.free:
            return None
        whole = build.apply(node.function, *map(rewrite, node.operands))
        hidden = _without_exp(rewrite(filled))
        return build.select(rewrite(condition), *([whole, hidden] if side else [hidden, whole]))

    rewrite = Rewrite(hook=hook)
    if any(
        isinstance(node, Apply) and node.function in primitives.MATHS and _fill_behind(node) for node in nest.nodes()
    ):
        transforms.rewrite_nest(nest, lambda update: [(rewrite, update.loops)])


def _without_exp(node: Node) -> Node:
    """`exp(-inf - top)` is 0 or NaN. Working it out would keep a short row waiting for a fifth of its time."""
    if isinstance(node, Apply) and node.function == "exp" and isinstance(power := node.operands[0], Apply):
        if power.function == "sub" and isinstance(fill := power.operands[0], Constant) and fill.value == -math.inf:
            return build.apply("max", power, 0.0)
    return node


def _as_it_is(node: Node, fill: Node) -> Node | None:
    return None if isinstance(node, Apply) and fill.free <= node.free else node


def _fill_behind(node: Node) -> Apply | None:
    """A choice of a constant, from which a few steps of arithmetic lead to the node."""
    for _ in range(tuning.STEPS_AFTER_A_MASK):
        varying = [operand for operand in node.operands if operand.free == node.free]
        if len(set(varying)) != 1 or not isinstance(node := varying[0], Apply):
            return None
        if node.function == "select" and any(isinstance(choice, Constant) for choice in node.operands[1:]):
            return None if any(inner.dtype.is_float for inner in walk(node.operands[0])) else node
    return None


def plan(kernel: Operation, hints: Mapping[str, int]) -> None:
    """Expects planned accesses."""
    for loop in [op for op in kernel.walk() if isinstance(op, loops.LoopOp)]:
        if _is_wholly_masked(loop):
            LoopPlan.amend(loop, guarded=True)
        elif LoopPlan.of(loop).lanes > 1 and sizes.estimate(loop.extent, hints) >= tuning.SHORTEST_SKIPPING_LOOP:
            for op in reversed(list(loop.body.block.ops)):
                if isinstance(op, scalars.ApplyOp) and op.function.data == "select" and _skip(op, hints):
                    break


def _is_wholly_masked(loop: loops.LoopOp) -> bool:
    if not isinstance(loop, loops.ForOp) or not isinstance(loop.parent_op(), loops.ForOp):
        return False
    return races.guard_of(loop) is not None and LoopPlan.of(loop).threads is schedule.Sharing.NONE


def _compares_floats(mask: SSAValue, block: Block) -> bool:
    pending, seen = [mask], {mask}
    while pending:
        if dtype_of(value := pending.pop()).is_float:
            return True
        if isinstance(value.owner, scalars.ApplyOp) and value.owner.parent is block:
            pending += set(value.owner.operands) - seen
            seen.update(value.owner.operands)
    return False


def _only_for(choice: SSAValue, select: Operation) -> list[Operation]:
    """The ops before the select that nothing but this choice needs, in order."""
    found: dict[Operation, None] = {}
    op = select.prev_op if choice.has_one_use() else None
    while op is not None:
        is_plain = isinstance(op, scalars.ApplyOp | scalars.ReadOp | schedule.RecallOp)
        if is_plain and OpPlan.of(op).way is not Way.ROWS and (users := [use.operation for use in op.results[0].uses]):
            found.update({op: None} if op.results[0] is choice or all(user in found for user in users) else {})
        op = op.prev_op
    return list(reversed(found))


def _is_better_unread(access: scalars.AccessOp, hints: Mapping[str, int]) -> bool:
    """Whether it comes from memory in short rows. Gaps in long ones upset the processor's own prefetching."""
    loop, type = access.parent_op(), access.accessed
    assert isinstance(loop, loops.LoopOp)
    whole, row = (sizes.estimate(count, hints) * type.dtype.itemsize for count in (type.numel, loop.extent))
    return whole >= 4 * tuning.SMALLEST_TENSOR and row <= tuning.SHORT_ROW


def _cost(op: Operation, hints: Mapping[str, int]) -> int:
    if isinstance(op, scalars.ReadOp):
        return tuning.WORTH_SKIPPING if op.mask is None and _is_better_unread(op, hints) else 1
    return primitives.PRIMITIVES[op.function.data].cost if isinstance(op, scalars.ApplyOp) else 1


def _skip(select: scalars.ApplyOp, hints: Mapping[str, int]) -> bool:
    condition, *choices = select.operands
    block = select.parent
    assert block is not None
    if not any(choice.owner.parent is not block for choice in choices) or _compares_floats(condition, block):
        return False
    hidden = [op for choice in choices if choice.owner.parent is block for op in _only_for(choice, select)]
    if sum(_cost(op, hints) for op in hidden) < tuning.WORTH_SKIPPING:
        return False
    # The next rows are most likely hidden at the same places, so they are not asked for either.
    seen = {op.operands[0] for op in block.ops if isinstance(op, scalars.ReadOp) and op not in hidden}
    streams = [op for op in block.ops if isinstance(op, schedule.PrefetchOp) and not (op.is_indirect or op.attributes)]
    hidden += [op for op in streams if op.operands[0] not in seen and _is_better_unread(op, hints)]
    block.insert_ops_before([block.detach_op(op) for op in hidden], select)
    OpPlan.amend(select, skips=len(hidden))
    return True
