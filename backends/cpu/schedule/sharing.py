"""Chooses how threads share a kernel. No element is ever updated atomically.

Threads split a loop whose iterations write apart. Where they may meet, each thread accumulates into a private copy, if
the destination is small beside the work; or each takes the iterations whose destination row it owns. The number of
threads is worked out at each launch, from the sizes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from xdsl.ir import SSAValue

from kcompile.backends.cpu import tuning
from kcompile.dialects import loops, races, scalars, sizes
from kcompile.dialects.procedures import ProcedureOp
from kcompile.dialects.schedule import KernelPlan, LoopPlan, OpPlan, ResultPlan, Sharing, Sort, Store
from kcompile.dialects.sizes import Size
from kcompile.dialects.tiles import TilesOp
from kcompile.dialects.types import DType, type_of


def share_sort(group: loops.GroupOp) -> None:
    # Each thread has a counter for every group, and all those together should cost no more than the keys do.
    keys, groups = type_of(group.keys).numel, type_of(group.offsets).numel
    threads = sizes.minimum(keys // tuning.KEYS_PER_THREAD, 2 * keys // groups)
    KernelPlan.amend(group, threads=threads, sort=Sort.COUNTING)


def fix_parts(kernel: loops.KernelOp) -> None:
    """For deterministic mode: where threads would decide the order of a sum, the sizes alone do."""
    plan = KernelPlan.of(kernel)
    if plan.threads != 1 and (isinstance(kernel, TilesOp) or any(each.store is Store.PRIVATE for each in plan.results)):
        KernelPlan.amend(kernel, threads=sizes.minimum(plan.threads, tuning.FIXED_PARTS), in_parts=True)


def share_procedure(procedure: ProcedureOp) -> None:
    loop = procedure.loop
    has_loops = any(isinstance(op, loops.WhileOp | loops.FoldOp) for op in loop.walk())
    LoopPlan.amend(loop, threads=Sharing.DYNAMIC)
    KernelPlan.amend(procedure, threads=loop.extent if has_loops else loop.extent // tuning.STRAIGHT_ITERATIONS)


def share_nest(nest: loops.NestOp, hints: Mapping[str, int], cost: float) -> None:
    trees = [op for op in nest.body.block.ops if isinstance(op, loops.ForOp)]
    extents = [inner.extent for inner in nest.walk() if isinstance(inner, loops.LoopOp)]
    is_fixed = all(isinstance(extent, int) for extent in extents)
    wide = long_sums(nest, hints)
    private = set(wide)
    if is_fixed and cost < tuning.BRIEF and not any(isinstance(op, loops.WhileOp) for op in nest.walk()):
        KernelPlan.amend(nest, brief=True)
    if not is_fixed or cost >= 2 * tuning.WORK_PER_THREAD:
        for tree in sorted(trees, key=lambda tree: -sizes.estimate(iterations(tree), hints)):
            private.update(_share_tree(tree, nest, hints, cost, private))
    if _sharings(nest):
        # The estimate is for the hinted sizes; the work grows as the iterations do.
        steps: Size = sum(map(iterations, trees))
        per_thread = max(int(tuning.WORK_PER_THREAD * max(sizes.estimate(steps, hints), 1) / max(cost, 1)), 1)
        copied: Size = sum(type_of(nest.results[target]).numel for target in private)
        most = steps // per_thread
        if copied != 0:
            most = sizes.minimum(most, most * int(tuning.WORK_PER_THREAD / tuning.COPY_COST) // (copied + 1))
        if Sharing.OWNER in _sharings(nest):
            # Every thread reads every index, and all that together should cost no more than the work does.
            keys = sum(sizes.estimate(tree.extent, hints) for tree in trees)
            most = sizes.minimum(most, max(int(cost / max(keys, 1) / tuning.OWNERS_SCAN), 2))
        KernelPlan.amend(nest, threads=most)
    plans = (ResultPlan(Store.PRIVATE if k in private else Store.PLAIN, k in wide) for k in range(len(nest.results)))
    KernelPlan.amend(nest, results=tuple(plans) if private else ())


def iterations(loop: loops.LoopOp) -> Size:
    inner = [op for op in loop.body.block.ops if isinstance(op, loops.LoopOp)]
    whole = [iterations(op) for op in inner if not op.is_ragged]
    ragged = sum(op.extent for op in loop.walk() if isinstance(op, loops.LoopOp) and op.is_ragged)
    return loop.extent * (sum(whole) or 1) + (ragged if isinstance(loop.parent_op(), loops.NestOp) else 0)


def long_sums(nest: loops.NestOp, hints: Mapping[str, int]) -> list[int]:
    """Eager sums f32 in cascades; to be as accurate, we sum in f64."""
    return [
        target
        for target, (*_, update) in races.updates_in(nest).items()
        if update.combiner == "add" and update.accessed.dtype is DType.F32
        if (_crowds(update, hints) if update.is_indirect else _repeats(update))
        if update.is_indirect or isinstance(nest.inits[target], int | float)
    ]


def _sharings(nest: loops.NestOp) -> set[Sharing]:
    return {LoopPlan.of(op).threads for op in nest.walk() if isinstance(op, loops.ForOp)} - {Sharing.NONE}


def _crowds(update: loops.UpdateOp, hints: Mapping[str, int]) -> bool:
    """Whether a scatter puts so many terms into so few elements that their order could show in an f32 sum."""
    elements = sizes.estimate(update.accessed.numel, hints)
    terms = math.prod(sizes.estimate(loop.extent, hints) for loop in races.loops_around(update))
    is_keyed_last = any(
        isinstance(update.indices[at].owner, scalars.BoundOp) for at in scalars.slots(update.sizes[-1:])
    )
    if is_keyed_last or sizes.estimate(update.accessed.shape[-1], hints) <= tuning.POINT:
        if elements <= tuning.SOME_ELEMENTS and terms >= max(tuning.SOME_TERMS * elements, 8 * tuning.MANY_TERMS):
            return True
    return elements <= tuning.FEW_ELEMENTS and terms >= tuning.MANY_TERMS * elements


def _repeats(update: loops.UpdateOp) -> bool:
    return any(loop.variable not in update.indices for loop in races.loops_around(update))


def _chain(tree: loops.ForOp) -> Iterator[loops.ForOp]:
    """The loops that hold all of the tree's updates and may run in any order, outermost first."""
    loop = tree
    while not any(isinstance(op, loops.ScanOp) for op in loop.body.block.ops):
        yield loop
        inside = [op for op in loop.body.block.ops if isinstance(op, loops.ForOp | loops.UpdateOp)]
        if len(inside) != 1 or not isinstance(inside[0], loops.ForOp) or LoopPlan.of(loop).lanes > 1:
            return
        loop = inside[0]


def _share_tree(
    tree: loops.ForOp, nest: loops.NestOp, hints: Mapping[str, int], cost: float, private: set[int]
) -> set[int]:
    """Marks a loop of the tree, if any can be shared. Returns the results that this makes private."""
    options = []
    for depth, loop in enumerate(_chain(tree)):
        meeting = races.meeting(loop)
        copied = sum(sizes.estimate(type_of(nest.results[target]).numel, hints) for target in meeting - private)
        if any(nest.combiners.data[target].data == "set" for target in meeting) or 2 * tuning.COPY_COST * copied > cost:
            continue
        steps = sizes.estimate(loop.extent, hints) / LoopPlan.of(loop).lanes
        enough = steps >= tuning.ENOUGH_STEPS or (depth == 0 and not isinstance(loop.extent, int) and steps >= 2)
        options.append((not enough, 0 if enough else -steps, depth, loop, meeting))
    # Copies cost as much as the table does, and a later call may bring far fewer updates than this one.
    is_table = any(isinstance(init, SSAValue) and not isinstance(type_of(init).numel, int) for init in nest.inits)
    outermost_will_do = bool(options) and options[0][3] is tree and not (is_table and options[0][4])
    if (not outermost_will_do and _share_by_owner(tree)) or not options:
        return set()
    *_, loop, meeting = min(options, key=lambda option: option[:3])
    is_uneven = any(
        isinstance(op, loops.WhileOp) or (isinstance(op, loops.FoldOp) and op.is_ragged) for op in loop.walk()
    )
    # Which thread takes what must not vary where it changes the order of a sum.
    is_first = loop is tree and Sharing.DYNAMIC not in _sharings(nest)
    LoopPlan.amend(loop, threads=Sharing.DYNAMIC if is_uneven and is_first and not meeting else Sharing.STATIC)
    return meeting


def _share_by_owner(tree: loops.ForOp) -> bool:
    """Pays only for rows: a thread that skips an iteration has still read its index."""
    if LoopPlan.of(tree).lanes > 1 or not any(isinstance(op, loops.ForOp) for op in tree.body.block.ops):
        return False
    for key in tree.body.block.ops:
        if isinstance(key, loops.LoopOp | loops.UpdateOp):
            break
        if isinstance(key, scalars.BoundOp) and races.gives_the_row(key, tree):
            LoopPlan.amend(tree, threads=Sharing.OWNER)
            OpPlan.amend(key, owner=True)
            return True
    return False
