"""Reads, updates and kept rows, each in the way that its plan names."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation

from kcompile.backends.cpu import neighbours
from kcompile.backends.cpu.emit import loads, stores
from kcompile.backends.cpu.emit.lanes import LaneIndices, Piece, VectorStep
from kcompile.backends.cpu.emit.loads import Place
from kcompile.backends.cpu.emit.stores import Write
from kcompile.backends.llvm.function import Value, constant, constants, spell_type, stored
from kcompile.dialects import loops, primitives, procedures, scalars, schedule
from kcompile.dialects.schedule import OpPlan, Way
from kcompile.dialects.types import DType, dtype_of


class VectorMemory:
    def __init__(self, indices: LaneIndices, destinations: Sequence[Place]) -> None:
        """`destinations` are where this thread keeps each result."""
        self.indices, self.frame, self.code, self.destinations = indices, indices.frame, indices.code, destinations
        self.rows: dict[str, tuple[str, int]] = {}
        self.came_along: set[Operation] = set()
        """The reads that were made with an earlier one in their row."""

    def place(self, op: scalars.AccessOp, step: VectorStep) -> Place:
        if isinstance(op, loops.ResultAccessOp):
            return self.indices.place(op, self.destinations[op.target.data], step, OpPlan.of(op).way is Way.RUNS)
        tensor = Place(self.frame.pointers[op.operands[0]], op.accessed.dtype)
        return self.indices.place(op, tensor, step, OpPlan.of(op).way is not Way.DIRECT)

    def access(self, op: Operation, steps: Sequence[VectorStep]) -> None:
        code, (step,) = self.code, steps
        if op in self.came_along:
            self.came_along.remove(op)
        elif isinstance(op, scalars.ReadOp | procedures.LoadOp):
            self.read(op, step)
        elif isinstance(op, schedule.KeepOp):
            address = self.kept(op, dtype_of(op.value), step)
            code.store(code.splat(step.values[op.value], step.lanes), address)
        elif isinstance(op, schedule.RecallOp):
            step.values[op.result] = code.load(
                self.kept(op, dtype_of(op.result), step), dtype_of(op.result), step.lanes
            )
        elif isinstance(op, procedures.StoreOp):
            write = Write(self.place(op, step), step.values[op.value], _mask(op, step), op.combiner.data)
            is_shared = self.frame.is_threaded and write.combiner != "set"
            (stores.write_atomically if is_shared else stores.write)(code, write)

    def read(self, op: scalars.ReadOp | procedures.LoadOp, step: VectorStep) -> None:
        code, way = self.code, OpPlan.of(op).way if step.lanes > 1 else Way.DIRECT
        if way is Way.REPEATED:
            step.values[op.result] = self.repeated(op, step)
            return
        place = self.place(op, step)
        if way is Way.TABLE and isinstance(count := op.accessed.numel, int):
            step.values[op.result] = loads.look_up(code, place, count)
        elif way is Way.ROWS and isinstance(op, scalars.ReadOp) and len(row := neighbours.row_of(op)) > 1:
            first = min(row.values())
            start = place._replace(offset=code.apply("add", place.offset, first))
            columns = loads.gather_rows(code, start, max(row.values()) - first + 1)
            step.values.update({read.result: columns[apart - first] for read, apart in row.items()})
            self.came_along |= row.keys() - {op}
        else:
            step.values[op.result] = loads.read(code, place, _mask(op, step))

    def repeated(self, op: scalars.AccessOp, step: VectorStep) -> Value:
        """A step starts at a multiple of its lanes, and so where a repetition does, or inside one that outlasts it."""
        code, found = self.code, neighbours.repeats(op, step.variable, lambda index: step.values[index].lanes > 1)
        assert found is not None
        starts, apart = range(0, step.lanes, found[0]), found[1]
        first = self.indices.value(op, op.offset, step, first_lane=True)
        place = Place(self.frame.pointers[op.operands[0]], op.accessed.dtype, first)
        if (count := len(starts)) > 1:
            place = place._replace(step=apart, lanes=count, live=step.tail and code.shuffle(step.tail, None, starts))
            if abs(apart) > neighbours.LONGEST_STRIDE:
                offsets = code.apply("add", first, constants([apart * lane for lane in range(count)], DType.I64))
                place = place._replace(offset=offsets, step=None)
        value = loads.read(code, place, None)
        return value if OpPlan.of(op).narrow else code.splat(value, step.lanes)

    def kept(self, op: schedule.KeepOp | schedule.RecallOp, dtype: DType, step: VectorStep) -> str:
        """This iteration's address in the row."""
        code, loop, name = self.code, step.pieces[-1].loop, op.row.data
        # Where the lanes are those of an outer loop, each element of the row is a vector.
        width = 1 if step.variable is loop.variable else step.lanes
        if self.rows.get(name, ("", 0))[1] != width:
            self.rows[name] = code.allocate(f"[{loop.extent * width + 64} x {spell_type(stored(dtype))}]"), width
        return code.element(self.rows[name][0], dtype, code.apply("mul", step.values[loop.variable], width))

    def accumulate(
        self, piece: Piece, key: object, combiner: str, value: Value, mask: Value | None, wide: bool, step: VectorStep
    ) -> None:
        code, dtype = self.code, DType.F64 if wide else DType.F32 if value.dtype.is_half else value.dtype
        lanes = max(value.lanes, mask.lanes if mask else 1)
        if wide and mask is None and step.variable is piece.loop.variable:
            # A few vectors can be added up in f32 first, which saves most of the conversions.
            value = code.across_lanes(combiner, value, code.processor.lanes)
            lanes = value.lanes
        if (key, lanes) not in piece.totals:
            with code.at(piece.before):
                piece.totals[key, lanes] = code.variable(constant(primitives.identity(combiner, dtype), dtype, lanes))
        before = code.get(piece.totals[key, lanes])
        if combiner == "add" and dtype.is_float:
            after = code.binary("fadd contract", before, code.cast(value, dtype))
        else:
            after = code.combine(combiner, before, value)
        code.set(piece.totals[key, lanes], after if mask is None else code.select(mask, after, before))

    def update(self, ops: Sequence[loops.UpdateOp], steps: Sequence[VectorStep]) -> None:
        code, (step,), writes = self.code, steps, {}
        for op in ops:
            plan, value, mask = OpPlan.of(op), step.values[op.value], code.both(_mask(op, step), step.tail)
            value = value if value.lanes == 1 else code.splat(value, step.lanes)
            if plan.held:
                value = code.splat(value, step.lanes)
                self.accumulate(step.pieces[-plan.held], op, op.combiner, value, mask, plan.wide, step)
            else:
                writes[op] = Write(self.place(op, step), value, mask, op.combiner)
        self.write_all(writes)

    def flush(self, piece: Piece, step: VectorStep) -> None:
        """Stores what was held in registers throughout a loop."""
        for (op, _), total in piece.totals.items():
            if isinstance(op, loops.UpdateOp):
                place, value = self.place(op, step), self.code.get(total)
                if place.step == 0:
                    stores.write(self.code, Write(place, self.code.across_lanes(op.combiner, value), None, op.combiner))
                else:
                    self.write_all({op: Write(place, value, step.tail, op.combiner)})

    def write_all(self, writes: dict[loops.UpdateOp, Write]) -> None:
        code, left = self.code, list(writes)
        rows: list[dict[loops.UpdateOp, int]] = []
        while left:
            op, write = left[0], writes[left[0]]
            is_interleaved = OpPlan.of(op).way is Way.INTERLEAVED
            group = neighbours.interleaved(op, left, write.place.step) if is_interleaved else []
            if group:
                stores.write_interleaved(code, [writes[member] for member in group])
            elif write.place.step == 1 or write.place.lanes == 1:
                stores.write(code, write)
            elif write.place.step == 0 and write.combiner != "set" and write.mask is None:
                value = code.across_lanes(write.combiner, code.splat(write.value, write.place.lanes))
                stores.write(code, write._replace(value=value))
            else:
                neighbours.add_to_rows(rows, op)
            left = [other for other in left if other not in (group or [op])]
        in_turn = []
        for row in rows:
            first, together = next(iter(row)), [(apart, writes[op]) for op, apart in row.items()]
            if OpPlan.of(first).way is Way.RUNS and writes[first].mask is None:
                stores.accumulate_runs(code, together)
            else:
                in_turn.append(together)
        if in_turn:
            stores.scatter(code, in_turn)


def _mask(op: scalars.IndexedOp, step: VectorStep) -> Value | None:
    return None if op.mask is None else step.values[op.mask]
