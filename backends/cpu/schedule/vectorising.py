"""Chooses the loops that run in lanes: at most one on each path into a nest, by an estimate of the instructions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from kcompile.backends.cpu import tuning
from kcompile.backends.cpu.neighbours import LONGEST_STRIDE, interleaved, is_table, lane_step, repeats, row_of
from kcompile.dialects import loops, scalars, schedule, sizes
from kcompile.dialects.primitives import PRIMITIVES
from kcompile.dialects.schedule import LoopPlan
from kcompile.dialects.sizes import Slot, power_of_two
from kcompile.dialects.types import DType, dtype_of


class _Plan(NamedTuple):
    cost: float
    lanes: dict[Operation, int]
    for_each_lane: tuple[Operation, ...] = ()


def choose_lanes(nest: loops.NestOp, hints: Mapping[str, int], vector_bytes: int) -> tuple[float, float]:
    """Marks the loops. Returns about how many instructions the nest then takes, and how many times fewer that is."""
    chooser = _Chooser(hints, vector_bytes)
    plan = chooser.block(nest.body.block, 1)
    for loop, lanes in plan.lanes.items():
        LoopPlan.amend(loop, lanes=lanes)
    for fold in plan.for_each_lane:
        LoopPlan.amend(fold, each_lane=True)
    return plan.cost, chooser.without_lanes(nest.body.block) / max(plan.cost, 1)


class _Chooser:
    def __init__(self, hints: Mapping[str, int], vector_bytes: int) -> None:
        self.hints = hints
        self.vector_bytes = vector_bytes
        self.plans: dict[Operation, _Plan] = {}

    def trips(self, loop: loops.LoopOp) -> float:
        extent = sizes.estimate(loop.extent, self.hints)
        if not loop.is_ragged:
            # A size that changes may grow, and a short loop costs little whichever way it runs.
            return extent if isinstance(loop.extent, int) else max(extent, 32)
        outer = loop.parent_op()
        while isinstance(outer, loops.LoopOp) and not any(
            index.owner.parent is outer.body.block for index in loop.indices
        ):
            outer = outer.parent_op()
        return max(extent / max(self.trips(outer), 1), 1) if isinstance(outer, loops.LoopOp) else extent

    def block(self, block: Block, runs: float) -> _Plan:
        """With no lanes around it."""
        cost, lanes = 0.0, {}
        apart: tuple[Operation, ...] = ()
        for op in block.ops:
            if isinstance(op, loops.LoopOp):
                plan = self.loop(op)
                cost += plan.cost
                lanes.update(plan.lanes)
                apart += plan.for_each_lane
            else:
                cost += self.scalar(op)
        return _Plan(cost * runs, lanes, apart)

    def without_lanes(self, block: Block) -> float:
        return sum(
            self.trips(op) * (self.without_lanes(op.body.block) + tuning.LOOP)
            if isinstance(op, loops.LoopOp)
            else self.scalar(op)
            for op in block.ops
        )

    def scalar(self, op: Operation) -> float:
        if isinstance(op, scalars.ApplyOp):
            return PRIMITIVES[op.function.data].cost
        if isinstance(op, loops.WhileOp):
            searches = any(isinstance(inner, scalars.ReadOp) for inner in op.body.block.ops)
            return tuning.WHILE_TRIPS * (sum(map(self.scalar, op.body.block.ops)) + tuning.SEARCH_STEP * searches)
        if isinstance(op, loops.UpdateOp):
            return (1 if op.combiner == "set" else 3) + tuning.PAGE_JUMP * self.jumps_pages(op)
        return 0 if isinstance(op, scalars.ConstantOp | loops.YieldOp) else 1

    def jumps_pages(self, update: loops.UpdateOp) -> bool:
        """Whether each iteration of the loop right around it stores to another page."""
        loop = update.parent_op()
        if not isinstance(loop, loops.ForOp) or loop.variable not in update.indices:
            return False
        step = sizes.slope(update.offset, Slot(list(update.indices).index(loop.variable)))
        return step is not None and sizes.estimate(step, self.hints) * update.accessed.dtype.itemsize >= tuning.PAGE

    def loop(self, loop: loops.LoopOp) -> _Plan:
        if loop not in self.plans:
            self.plans[loop] = self.plan(loop)
        return self.plans[loop]

    def plan(self, loop: loops.LoopOp) -> _Plan:
        trips = self.trips(loop)
        inner = self.block(loop.body.block, trips)
        is_serial = isinstance(loop, loops.FoldOp) or any(isinstance(op, loops.ScanOp) for op in loop.body.block.ops)
        floor = tuning.LATENCY * trips if is_serial else 0
        alone = inner._replace(cost=max(inner.cost + trips * tuning.LOOP, floor))
        if trips < 2:
            return alone
        lanes = self.vector_bytes // 4
        if isinstance(loop.extent, int):
            lanes = min(lanes, power_of_two(loop.extent))
        in_lanes = _Lanes(self, loop, lanes)
        each = in_lanes.block(loop.body.block) + tuning.LOOP
        across = 2 * math.log2(lanes) * len(loop.results)
        steps = math.ceil(trips / lanes) + (0.5 if loop.is_ragged else 0)
        if steps * each + across >= alone.cost:
            return alone
        if not in_lanes.apart:
            return _Plan(steps * each + across, {loop: self.widened(loop, lanes, trips)})
        inside = {inner_loop: count for plan in in_lanes.apart.values() for inner_loop, count in plan.lanes.items()}
        return _Plan(steps * each + across, {**inside, loop: lanes}, tuple(in_lanes.apart))

    def widened(self, loop: loops.LoopOp, lanes: int, trips: float) -> int:
        """Several vectors at once hide the latency of accumulating, and share the work of an inner loop."""
        inside = list(loop.body.block.walk())
        weight = sum(map(self.scalar, inside))
        inner_loops = [op for op in inside if isinstance(op, loops.LoopOp)]
        is_irregular = any(isinstance(op, scalars.BoundOp) and op.parent is loop.body.block for op in inside)
        if is_irregular or loop.is_ragged:
            return lanes
        if isinstance(loop, loops.FoldOp) and loop.extent in (2 * lanes, 4 * lanes) and weight <= 12:
            factor = int(trips) // lanes
        elif any(op.is_ragged for op in inner_loops):
            # Each step walks the ragged loop's indices again, which costs more than running out of registers.
            if sum(op.is_ragged for op in inner_loops) > 1:  # They run one after another, in the same registers.
                weight = max(weight / 8, *(sum(map(self.scalar, op.body.block.walk())) for op in inner_loops))
            return lanes * power_of_two(min(min(trips, tuning.MOST_LANES) / lanes, tuning.MOST_RAGGED_WEIGHT / weight))
        elif inner_loops:
            keeps = any(isinstance(op, schedule.KeepOp) for op in inside)
            factor = 4 if weight <= 60 and (not keeps or max(map(self.trips, inner_loops)) <= 64) else 1
        elif any(isinstance(op, loops.WhileOp) for op in inside):
            factor = 2
        else:
            # Accumulating waits on itself, and so does a long chain of maths: gelu runs 1.5 times as fast with AVX2.
            # Even a copy gains, by a whole cache line for each prefetch and narrow results packed in pairs.
            most = power_of_two(trips // (4 * lanes) + 1) // 2
            factor = min(4 if weight <= 48 else 2 if weight <= 120 else 1, most)
        while factor > 1 and (lanes * factor > min(trips, tuning.MOST_LANES)):
            factor //= 2
        return lanes * max(factor, 1)


class _Lanes:
    """The cost of one step of a loop that runs in lanes, or infinity if it cannot."""

    def __init__(self, chooser: _Chooser, loop: loops.LoopOp, lanes: int) -> None:
        self.chooser = chooser
        self.loop = loop
        self.lanes = lanes
        self.varying: set[SSAValue] = {loop.variable}
        self.repeated: dict[SSAValue, int] = {}
        """How many lanes in a row share each element of a value."""
        self.updates: dict[Block, dict[object, loops.UpdateOp]] = {}
        self.apart: dict[Operation, _Plan] = {}
        """The folds that had better run for one lane after another."""

    def registers(self, *values: SSAValue) -> float:
        return max(max(dtype_of(value).itemsize for value in values) * self.lanes / self.chooser.vector_bytes, 1)

    def block(self, block: Block) -> float:
        return sum(map(self.op, block.ops))

    def op(self, op: Operation) -> float:
        if isinstance(op, loops.LoopOp):
            cost = math.inf
            if self.varying.isdisjoint(op.operands):
                cost = self.chooser.trips(op) * (self.block(op.body.block) + tuning.LOOP + len(op.results))
            self.varying.update(op.results)
            if isinstance(op, loops.FoldOp):
                self.repeated.update(zip(op.results, (self.repeated.get(term, 1) for term in op.yielded), strict=True))
            return self.cheaper_apart(op, cost) if isinstance(op, loops.FoldOp) else cost
        if isinstance(op, loops.WhileOp):
            self.varying.update((*op.body.block.args, *op.results))
            return 2 * tuning.WHILE_TRIPS * self.block(op.body.block)
        if isinstance(op, loops.UpdateOp):
            return self.update(op)
        if isinstance(op, loops.ScanOp):
            self.varying.add(op.result)
            return 4 * math.log2(self.lanes) + 4 if op.parent is self.loop.body.block else 4
        if isinstance(op, schedule.KeepOp | schedule.RecallOp):
            around = op.parent_op()
            assert isinstance(around, loops.LoopOp) and isinstance(around.extent, int)
            self.varying.update(op.results)
            return math.inf if around is not self.loop and 8 * around.extent * self.lanes > tuning.kept_bytes() else 1
        if self.varying.isdisjoint(op.operands) or not op.results:
            return self.chooser.scalar(op)
        self.varying.update(op.results)
        if isinstance(op, scalars.ReadOp):
            step = self.step(op)
            if step is None and (found := repeats(op, self.loop.variable, self.varying.__contains__)):
                self.repeated[op.result] = found[0]
                return 2 if found[1] == 1 else 2 + tuning.GATHER * self.lanes / found[0]
            if step is None:
                return 8 if is_table(op) else tuning.GATHER * self.lanes / (row := len(row_of(op))) + math.log2(row)
            return max(2 * abs(step) - 1, 1) * self.registers(op.result)
        if isinstance(op, scalars.ApplyOp) and op.function.data in ("floordiv", "mod", "truncdiv", "rem"):
            divisor = op.operands[1].owner
            by_shift = isinstance(divisor, scalars.ConstantOp) and int(divisor.value.data).bit_count() == 1
            if dtype_of(op.result) is DType.I64 and not by_shift:
                return (self.chooser.scalar(op) + 2) * self.lanes
        share = self.repeated[op.results[0]] = min(self.repeated.get(x, 1) for x in op.operands if x in self.varying)
        # A step is then widened to about four vectors, for which one short vector does.
        return self.chooser.scalar(op) * self.registers(*op.results, *op.operands) / min(share, 4)

    def cheaper_apart(self, fold: loops.FoldOp, together: float) -> float:
        """A dot product of gathered rows has lanes along the row, and the maths after it along the rows."""
        shares_rows = any(isinstance(op, schedule.KeepOp | schedule.RecallOp) for op in fold.walk())
        plan = self.chooser.loop(fold)
        # Lanes that share a total would each work it out again.
        is_shared = all(self.repeated[total] > 1 for total in fold.results)
        if fold.parent is not self.loop.body.block or shares_rows or is_shared or plan.for_each_lane:
            return together
        cost = self.lanes * (tuning.APART * plan.cost + 4)
        if cost < together:
            self.apart[fold] = plan
        return min(cost, together)

    def step(self, op: scalars.AccessOp) -> int | None:
        step = lane_step(op, op.offset, self.loop.variable, self.varying.__contains__)
        return step if isinstance(step, int) and abs(step) <= LONGEST_STRIDE else None

    def beside(self, op: loops.UpdateOp, reach: int) -> list[loops.UpdateOp]:
        """The updates of its block that lie fewer than `reach` elements away."""
        assert op.parent is not None
        if op.parent not in self.updates:
            updates = (other for other in op.parent.ops if isinstance(other, loops.UpdateOp))
            self.updates[op.parent] = {(u.target.data, u.mask, u.indices, u.offset): u for u in updates}
        places = ((op.target.data, op.mask, op.indices, op.offset + apart) for apart in range(1 - reach, reach))
        return list(filter(None, map(self.updates[op.parent].get, places)))

    def update(self, op: loops.UpdateOp) -> float:
        step, registers = self.step(op), self.registers(op.value)
        if op.combiner == "set" and op.is_indirect and step != 1 and op.parent is not self.loop.body.block:
            # Lanes would overtake the iterations of the inner loop, and the last must win.
            return math.inf
        if step == 0 and op.combiner != "set" and (op.mask is None or op.offset == 0):
            stays_in_registers = not any(self.loop.is_ancestor(index.owner) for index in op.indices)
            return 3 * registers + (0 if stays_in_registers else 3 * math.log2(self.lanes))
        if step == 1:
            return self.chooser.scalar(op) * registers
        if step is not None and interleaved(op, self.beside(op, step), step):
            return 3 * registers
        return (tuning.SCATTER if self.chooser.vector_bytes == 64 else tuning.NARROW_SCATTER) * self.lanes
