"""The GPU schedule: expects fused nests, and leaves each as one launch with its threads' work planned.

What needs the whole grid to finish first, such as a fill or the partial sums of a reduction, becomes a nest of its own.
`teams` places loops, `traffic` finds vectors, `plans` records both, and the others reshape reductions and scatters.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from kcompile.backends.cuda import ptx, tuning
from kcompile.backends.cuda.schedule import fills, folds, reductions, scatters, sorting, teams, tiles
from kcompile.backends.cuda.schedule.cursor import Cursor
from kcompile.backends.cuda.schedule.plans import write_planned
from kcompile.dialects import loops
from kcompile.dialects.host import hints_around
from kcompile.dialects.procedures import ProcedureOp
from kcompile.dialects.queries import device_of, outermost, runs_on
from kcompile.dialects.schedule import KernelPlan, LoopPlan, Sharing, Sort
from kcompile.dialects.syntax import line_of
from kcompile.dialects.tiles import TilesOp
from kcompile.dialects.types import DType, type_of
from kcompile.nests import build
from kcompile.nests.nest import Nest, Result, tabulate
from kcompile.nests.reader import read_nest
from kcompile.nests.scalars import Read, at_line


@dataclass(frozen=True)
class ScheduleCuda(ModulePass):
    """Runs before buffers are allocated, and once more for the copies that that adds."""

    name = "schedule-cuda"
    deterministic: bool = False
    arch: str | None = None  # by default, that of each kernel's device

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sorted_scatters = sorting.worth_sorting(op, self.deterministic)
        sorts: dict[object, tuple[SSAValue, SSAValue]] = {}
        for kernel in outermost(op, loops.KernelOp):
            if not runs_on(kernel, "cuda") or KernelPlan.of(kernel).block:
                continue
            arch = int(ptx.architecture_for(device_of(kernel), self.arch).removeprefix("sm_"))
            cursor = Cursor(kernel, device_of(kernel), hints_around(kernel), self.deterministic, arch, _schedule)
            with at_line(line_of(kernel)):
                if isinstance(kernel, loops.NestOp):
                    nest = read_nest(kernel)
                    if kernel in sorted_scatters:
                        sorting.gather(cursor, nest, sorts)
                    _replace(kernel, _schedule(cursor, nest))
                elif isinstance(kernel, TilesOp):
                    tiles.plan(cursor, kernel)
                elif isinstance(kernel, loops.GroupOp) and KernelPlan.of(kernel).sort is Sort.NONE:
                    _check_keys(cursor, kernel)
                elif isinstance(kernel, ProcedureOp):
                    KernelPlan.amend(kernel, block=tuning.BLOCK)
                    LoopPlan.amend(kernel.loop, threads=Sharing.GRID)
        fills.merge(op)


def _replace(op: loops.NestOp, new: Sequence[SSAValue]) -> None:
    assert op.prev_op is not None and op.parent is not None
    op.prev_op.attributes |= op.attributes
    for old, result in zip(op.results, new, strict=True):
        old.replace_all_uses_with(result)
    op.parent.erase_op(op)


def _check_keys(cursor: Cursor, op: loops.GroupOp) -> None:
    """The sort itself is torch's, so a nest before it checks the keys."""
    KernelPlan.amend(op, sort=Sort.LIBRARY)
    keys, groups = op.keys, type_of(op.offsets).shape[0] - 1
    type = cursor.temporary(DType.I64, type_of(keys).shape)
    checked = tabulate(type, lambda at: build.index(build.bound(build.read(keys, at), groups, op.mode.data)))
    (op.operands[0],) = cursor.emit(checked)


def _schedule(cursor: Cursor, nest: Nest) -> Sequence[SSAValue]:
    reductions.as_folds(cursor, nest)
    merges = {} if cursor.deterministic else scatters.spread(cursor, nest)
    scatters.fill_starts(cursor, nest)
    elected = scatters.make_repeatable(cursor, nest) if cursor.deterministic else set()
    stores = scatters.choose_stores(cursor, nest, elected)
    teams.unroll_tiny_loops(nest)
    folds.flatten(nest)
    folds.balance(cursor, nest)
    while _relieve_block(cursor, nest) or _relieve_teams(cursor, nest):
        pass
    everything, apart = nest.results, _scalars_to_move(nest)
    done = dict(zip(apart, cursor.emit(*apart), strict=True)) if apart else {}
    nest.results = [result for result in everything if result not in done]
    done.update(zip(nest.results, cursor.insert(write_planned(cursor, nest, stores)), strict=True))
    values = [done[result] for result in everything]
    for position, merged in merges.items():
        (values[position],) = cursor.emit(merged(values[position]))
    return values


def _scalars_to_move(nest: Nest) -> list[Result]:
    """Results without loops that could take over an operand which, outside the loops, every block reads."""
    if not teams.groups(nest):
        return []
    loose = [result for result in nest.results if result.updates and not any(u.loops for u in result.updates)]
    shapes = {type_of(node.tensor).shape for node in nest.nodes() if isinstance(node, Read) and not node.free}
    return [result for result in loose if result.type.shape in shapes]


def _relieve_block(cursor: Cursor, nest: Nest) -> bool:
    """Cuts up the long folds that stand outside every loop. One of unknown length may be long in a later call."""
    outside = [fold for fold in folds.outer_folds(list(nest.updates)) if not fold.free and not fold.is_ragged]
    long = [
        fold
        for fold in outside
        if fold.variable.extent not in cursor.settled
        and (folds.work(cursor, fold) > tuning.WORK_OF_A_BLOCK or not isinstance(fold.variable.extent, int))
    ]
    if not (first := folds.lowest(long)):
        return False
    lengths = {}
    for fold in first:
        work = folds.work(cursor, fold)
        per_chunk = max(tuning.WORK_OF_A_BLOCK, work // 1024)
        lengths[fold] = folds.chunk_length(fold, max(per_chunk * cursor.length(fold) // max(work, 1), 1))
    remaining = folds.cut(cursor, nest, lengths, chunks_outermost=True)
    if remaining and (len(long) > len(first) or teams.groups(nest)):
        folds.precompute(cursor, nest, remaining)
    return True


def _relieve_teams(cursor: Cursor, nest: Nest) -> bool:
    """Makes one change for the first group of updates whose rows are too few to occupy the GPU."""
    for updates in teams.groups(nest):
        layout = teams.Layout(cursor, nest, updates)
        if (factor := layout.starvation()) == 1:
            continue
        if layout.separate():
            return True
        whole = [fold for fold in layout.folds if not fold.is_ragged]
        first = folds.lowest(whole)
        wanted = {fold: max(cursor.length(fold) // factor, tuning.SHORTEST_CHUNK) for fold in first}
        lengths = {fold: folds.chunk_length(fold, n) for fold, n in wanted.items() if cursor.length(fold) >= 3 * n}
        remaining = folds.cut(cursor, nest, lengths, chunks_outermost=not layout.lanes) if lengths else first
        # What is left of a fold can stay where it is only if nothing else makes the same threads repeat it.
        is_last = len(first) == len(whole) and all({*u.loops} == fold.free for u in updates for fold in remaining)
        if remaining and not is_last:
            folds.precompute(cursor, nest, remaining)
        if lengths or (remaining and not is_last):
            return True
    return False
