"""`cpu-plan-accesses`: expects planned loops, and says how the lanes of each read and update reach memory.

It also chooses the results that are stored past the caches and the work that masks skip, and drops the prefetches that
would not pay.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace

from xdsl.ir import Block, Operation, SSAValue

from kcompile.backend import Kernel
from kcompile.backends.cpu import neighbours, tuning
from kcompile.backends.cpu.schedule import skipping
from kcompile.dialects import launches, loops, races, scalars, schedule
from kcompile.dialects.schedule import KernelPlan, LoopPlan, OpPlan, Way
from kcompile.dialects.tiles import TilesOp
from kcompile.dialects.types import dtype_of


def plan(kernel: Kernel, vector_bytes: int) -> None:
    stages = kernel.op.stages if isinstance(kernel.op, TilesOp) else [kernel.op]
    for region in (region for stage in stages for region in stage.regions):
        _Lanes().block(region.block)
    _store_early(kernel)
    skipping.plan(kernel.op, kernel.hints)
    # A kernel that moves more than the caches hold gains nothing from leaving its results in them.
    moved, least = kernel.moved_bytes, tuning.streamed_bytes()
    if isinstance(kernel.op, loops.NestOp) and vector_bytes >= 32 and (not isinstance(moved, int) or moved >= least):
        read = {op.operands[0] for op in kernel.op.walk() if isinstance(op, scalars.ReadOp)}
        written = Counter(op.target.data for op in kernel.op.walk() if isinstance(op, loops.UpdateOp))
        largest, results = max(map(kernel.bytes_of, kernel.tensors), default=0), []
        for target, (buffer, init) in enumerate(zip(kernel.launch.buffers, kernel.op.inits, strict=True)):
            streamed = init is None and buffer not in read and 4 * kernel.bytes_of(buffer) >= largest
            # Half lines of many rows in turn are flushed before they are whole.
            streamed = streamed and (vector_bytes >= 64 or written[target] <= tuning.MOST_STREAMED_ROWS)
            results.append(replace(KernelPlan.of(kernel.op).result(target), streamed=streamed))
        if any(result.streamed for result in results):
            KernelPlan.amend(kernel.op, results=tuple(results), stream_from=least)


def _store_early(kernel: Kernel) -> None:
    """Values that all wait for the end of a long body would not fit into the registers."""
    read = {op.operands[0] for op in kernel.op.walk() if isinstance(op, scalars.ReadOp | launches.ViewOp)}
    if not read.isdisjoint(kernel.launch.buffers):
        return  # A result takes the place of an operand.
    for loop in [op for op in kernel.op.walk() if isinstance(op, loops.ForOp) and LoopPlan.of(op).lanes > 1]:
        updates = [op for op in loop.body.block.ops if isinstance(op, loops.UpdateOp)]
        is_plain = all(OpPlan.of(op) == OpPlan() and (op.combiner != "set" or not op.is_indirect) for op in updates)
        if is_plain and len(updates) > tuning.MOST_WAITING_STORES:
            places = {op: place for place, op in enumerate(loop.body.block.ops)}
            for update in reversed(updates):
                sources = [value.owner for value in update.operands if value.owner in places]
                if isinstance(last := max(sources, key=places.__getitem__, default=None), Operation):  # type: ignore[arg-type]
                    loop.body.block.insert_op_after(loop.body.block.detach_op(update), last)
                    OpPlan.amend(update, at_once=True)


def _keep_narrow(loop: loops.LoopOp) -> None:
    """Only arithmetic, folds and stores can take a vector whose elements each stand for several lanes."""
    reads = [op for op in loop.walk() if isinstance(op, scalars.ReadOp) and OpPlan.of(op).way is Way.REPEATED]
    pending = [op.result for op in reads]
    seen = set(pending)
    while pending:
        for use in pending.pop().uses:
            user, parent = use.operation, use.operation.parent_op()
            if (
                isinstance(user, loops.YieldOp)
                and isinstance(parent, loops.FoldOp)
                and not LoopPlan.of(parent).each_lane
            ):
                results = [parent.results[use.index]] * (parent is not loop)
            elif isinstance(user, scalars.ApplyOp | schedule.KeepOp) or (
                isinstance(user, loops.UpdateOp) and use.index == 0
            ):
                results = list(user.results)
            else:
                return
            if any(LoopPlan.of(outer).each_lane for outer in races.loops_around(user)):
                return
            pending += [value for value in results if value not in seen]
            seen.update(results)
    for op in reads:
        OpPlan.amend(op, narrow=True)


@dataclass
class _Lanes:
    """The inside of a loop with lanes, or of none. `varying` are the values that differ between the lanes."""

    loop: loops.LoopOp | None = None
    varying: set[SSAValue] = field(default_factory=set)

    def step(self, op: scalars.AccessOp) -> int | None:
        if self.loop is None:
            return 0
        step = neighbours.lane_step(op, op.offset, self.loop.variable, self.varying.__contains__)
        return None if step is None or abs(step) > neighbours.LONGEST_STRIDE else step

    def block(self, block: Block) -> None:
        by_lane = self.loop is not None and any(op.regions and LoopPlan.of(op).each_lane for op in block.ops)
        for op in block.ops:
            if isinstance(op, schedule.PREFETCHES):
                # One element at a time, a stream would be asked for each line many times over.
                if (0 if by_lane else self.step(op)) not in ((0, 1) if op.is_indirect else (1,)):
                    block.erase_op(op)
                else:
                    OpPlan.amend(op, each_lane=by_lane)
            elif (self.loop or op.regions) and self.visit(op) and self.loop:
                self.varying.update(op.results)
        updates = [op for op in block.ops if isinstance(op, loops.UpdateOp)] if self.loop else []
        self.stores([op for op in updates if not OpPlan.of(op).held])
        for op in updates:
            # A total that is held throughout a loop inside the lanes is stored alone, after that loop.
            if (held := OpPlan.of(op).held) and self.loop not in list(races.loops_around(op))[:held]:
                self.stores([op])

    def visit(self, op: Operation) -> bool:
        """Plans the op. Returns whether its results differ between the lanes."""
        if isinstance(op, loops.LoopOp):
            plan = LoopPlan.of(op)
            (_Lanes(op) if plan.lanes > 1 else _Lanes() if plan.each_lane else self).block(op.body.block)
            if plan.lanes > 1:
                _keep_narrow(op)
            terms = op.yielded if isinstance(op, loops.FoldOp) else ()
            self.varying.update(total for total, term in zip(op.results, terms, strict=True) if term in self.varying)
            return plan.each_lane
        if isinstance(op, loops.WhileOp):
            self.varying.update(op.body.block.args)
            self.block(op.body.block)
        elif isinstance(op, scalars.ReadOp):
            step = self.step(op)
            if step is None and self.loop and neighbours.repeats(op, self.loop.variable, self.varying.__contains__):
                OpPlan.amend(op, way=Way.REPEATED)
            elif step is None:
                is_row = len(neighbours.row_of(op)) > 1
                OpPlan.amend(op, way=Way.TABLE if neighbours.is_table(op) else Way.ROWS if is_row else Way.APART)
            return step != 0
        inputs = op.operands[:1] if isinstance(op, scalars.CheckOp) else op.operands
        varies = any(value in self.varying or (self.loop and value is self.loop.variable) for value in inputs)
        return varies or isinstance(op, loops.WhileOp | loops.ScanOp | schedule.RecallOp)

    def stores(self, left: list[loops.UpdateOp]) -> None:
        rows: list[dict[loops.UpdateOp, int]] = []
        while left:
            op, step = left[0], self.step(left[0])
            for member in (group := neighbours.interleaved(op, left, step)):
                OpPlan.amend(member, way=Way.INTERLEAVED)
            if not group and step != 1 and (step != 0 or op.combiner == "set" or op.mask is not None):
                neighbours.add_to_rows(rows, op)
            left = [other for other in left if other not in (group or [op])]
        for row in rows:
            first = next(iter(row))
            may_run = first.combiner != "set" and first.mask is None and not dtype_of(first.value).is_half
            is_sorted = len(rows) <= tuning.MOST_ROWS_WITH_RUNS and neighbours.is_loaded(first)
            for op in row:
                OpPlan.amend(op, way=Way.RUNS if may_run and is_sorted and self.step(first) is None else Way.APART)
