"""Loops, folds and scans on a CPU. A loop with lanes is emitted in pieces: its whole steps, and then its tail."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from xdsl.ir import Operation

from kcompile.backends.cpu.emit import loads
from kcompile.backends.cpu.emit.accesses import VectorMemory
from kcompile.backends.cpu.emit.lanes import Piece, VectorStep
from kcompile.backends.llvm.emitter import Emitter
from kcompile.backends.llvm.function import TRUE, Value, Variable, constant, constants, neutral
from kcompile.dialects import loops, primitives, races, scalars, schedule
from kcompile.dialects.queries import captured
from kcompile.dialects.schedule import LoopPlan, OpPlan, Sharing, Tail
from kcompile.dialects.types import DType, dtype_of


class VectorLoops:
    def __init__(self, memory: VectorMemory) -> None:
        self.memory, self.indices, self.frame, self.code = memory, memory.indices, memory.frame, memory.code
        self.scans: dict[loops.ScanOp, Variable] = {}

    def run(self, emitter: Emitter, op: Operation, steps: Sequence[VectorStep]) -> None:
        (step,) = steps
        if isinstance(op, loops.ForOp) and LoopPlan.of(op).guarded and (mask := races.guard_of(op)):
            with self.code.when(self.code.any(step.values[mask])):
                self.for_loop(emitter, op, step)
        elif isinstance(op, loops.ForOp):
            self.for_loop(emitter, op, step)
        elif isinstance(op, loops.ScanOp):
            self.scan(op, step)
        elif isinstance(op, loops.FoldOp) and (step.lanes == 1 or not LoopPlan.of(op).each_lane):
            self.fold(emitter, op, step)
        elif isinstance(op, loops.FoldOp):
            self.each_lane(emitter, [op], step)
        elif step.lanes > 1 and OpPlan.of(op).each_lane:
            together = [other for other in step.pieces[-1].loop.body.ops if isinstance(other, schedule.PREFETCHES)]
            if op is together[-1]:
                self.each_lane(emitter, together, step)
        # In a scalar tail, a stream would be asked for each line many times over.
        elif isinstance(op, scalars.AccessOp) and (step.lanes > 1 or op.is_indirect):
            loads.prefetch(self.code, self.memory.place(op, step))

    def spans(self, loop: loops.LoopOp, start: Value, stop: Value) -> Iterator[tuple[Value, Value, int, int | None]]:
        """The pieces of a range, each as start, stop, lanes, and how many of those count if that is known."""
        plan, extent = LoopPlan.of(loop), loop.extent
        lanes, vector = plan.lanes, plan.tail_lanes
        if not loop.has_tail(lanes):
            yield start, stop, lanes, lanes
            return
        is_all_tail = plan.tail is Tail.STEP and isinstance(extent, int) and extent < lanes
        end = start if is_all_tail else self.whole_steps(start, stop, lanes)
        if not is_all_tail:
            yield start, end, lanes, lanes
        if plan.tail is not Tail.SCALAR:
            # Threads split a loop at multiples of its lanes, so what is left over is known if its extent is.
            yield end, stop, vector, extent % lanes if plan.tail is Tail.STEP and isinstance(extent, int) else None
            return
        if 1 < vector < lanes:
            start, end = end, self.whole_steps(end, stop, vector)
            yield start, end, vector, vector
        yield end, stop, 1, 1

    def whole_steps(self, start: Value, stop: Value, lanes: int) -> Value:
        """Where they end."""
        if start.known is not None and stop.known is not None:
            return constant(stop.known - (stop.known - start.known) % lanes)
        length = self.code.apply("max", self.code.apply("sub", stop, start), 0)
        return self.code.apply("add", start, self.code.apply("and", length, -lanes))

    def pieces(
        self, loop: loops.LoopOp, start: Value, stop: Value, step: VectorStep, body: Callable[[VectorStep], None]
    ) -> Iterator[Piece]:
        """Emits the loop, and gives each piece when it is done."""
        code, is_owned = self.code, self.frame.is_threaded and LoopPlan.of(loop).threads is Sharing.OWNER
        for first, last, lanes, count in self.spans(loop, start, stop):
            inner = replace(step, pieces=(*step.pieces, Piece(loop, code.block)))
            with code.loop(first, last, lanes) as position:
                live = TRUE
                if count is None:
                    left = code.cast(code.apply("min", code.apply("sub", last, position), lanes), DType.I32)
                    live = code.apply("lt", constants(range(lanes), DType.I32), left)
                elif count < lanes:
                    live = constants([lane < count for lane in range(lanes)], DType.BOOL)
                    code.tails[live] = count
                step.values[loop.variable] = position
                if lanes > 1:
                    inner.lanes, inner.variable, inner.live = lanes, loop.variable, live
                inner.not_mine = skip = code.new_block("not_mine") if is_owned else None
                body(inner)
                if skip:
                    code.jump(skip)
                    code.block = skip
            yield inner.pieces[-1]

    def limits(self, loop: loops.LoopOp, step: VectorStep) -> tuple[Value, Value]:
        return self.indices.value(loop, loop.limits[0], step), self.indices.value(loop, loop.limits[1], step)

    def for_loop(self, emitter: Emitter, op: loops.ForOp, step: VectorStep) -> None:
        for scan in (inner for inner in op.body.block.ops if isinstance(inner, loops.ScanOp)):
            dtype = DType.F64 if OpPlan.of(scan).wide else dtype_of(scan.result)
            self.scans[scan] = self.code.variable(
                constant(primitives.identity(scan.combiner.data, dtype), dtype, step.lanes)
            )
        with self.frame.range_of(LoopPlan.of(op), *self.limits(op, step)) as (start, stop):
            if step.lanes == 1 and LoopPlan.of(op).strands > 1:
                start = self.in_strands(emitter, op, start, stop, step)
            for piece in self.pieces(op, start, stop, step, lambda inner: emitter.block(op.body.block, [inner])):
                self.memory.flush(piece, step)

    def in_strands(self, emitter: Emitter, loop: loops.ForOp, start: Value, stop: Value, step: VectorStep) -> Value:
        """Takes iterations from several parts of the range in turn. Returns where the few that are left start."""
        code, strands = self.code, LoopPlan.of(loop).strands
        length = code.binary("udiv", code.apply("sub", stop, start), strands)
        inner = replace(step, pieces=(*step.pieces, Piece(loop, code.block)))
        with code.loop(start, code.apply("add", start, length)) as position:
            for strand in range(strands):
                step.values[loop.variable] = code.apply("add", position, code.apply("mul", length, strand))
                emitter.block(loop.body.block, [inner])
        self.memory.flush(inner.pieces[-1], step)
        return code.apply("add", start, code.apply("mul", length, strands))

    def each_lane(self, emitter: Emitter, ops: Sequence[Operation], step: VectorStep) -> None:
        """Runs ops for one lane after another, so that a fold among them can have lanes of its own."""
        code, lanes = self.code, step.lanes
        used = {value: step.values[value] for op in ops for value in captured(op) if value in step.values}
        inputs = {value: loads.spilled(code, vector) for value, vector in used.items() if vector.lanes > 1}
        results = (value for op in ops for value in op.results)
        outputs = {value: loads.spilled(code, constant(0, dtype_of(value), lanes)) for value in results}
        count = constant(lanes) if step.tail is None else code.across_lanes("add", code.cast(step.tail, DType.I64))
        one = VectorStep(dict(step.values), pieces=step.pieces)
        with code.loop(constant(0), count) as lane:
            for value, memory in inputs.items():
                one.values[value] = code.load(code.element(memory, dtype_of(value), lane), dtype_of(value))
            if step.variable in used:
                one.values[step.variable] = code.apply("add", used[step.variable], lane)
            for op in ops:
                emitter.op(op, [one])
            for value, memory in outputs.items():
                code.store(one.values[value], code.element(memory, dtype_of(value), lane))
        step.values.update({value: code.load(memory, dtype_of(value), lanes) for value, memory in outputs.items()})

    def fold(self, emitter: Emitter, op: loops.FoldOp, step: VectorStep) -> None:
        code, plan, combiners = self.code, LoopPlan.of(op), [combiner.data for combiner in op.combiners]
        has_lanes = plan.lanes > 1

        def body(inner: VectorStep) -> None:
            emitter.block(op.body.block, [inner])
            for total, combiner, term in zip(op.results, combiners, op.yielded, strict=True):
                value = code.splat(inner.values[term], inner.lanes) if has_lanes else inner.values[term]
                wide, mask = plan.wide and (combiner, value.dtype) == ("add", DType.F32), has_lanes and inner.tail
                self.memory.accumulate(inner.pieces[-1], total, combiner, value, mask or None, wide, inner)

        parts: dict[object, list[Value]] = {total: [] for total in op.results}
        for piece in self.pieces(op, *self.limits(op, step), step, body):
            for (total, _), variable in piece.totals.items():
                parts[total].append(code.get(variable))
        for total, combiner in zip(op.results, combiners, strict=True):
            value, *others = parts[total]
            for other in others:
                # The lanes of an outer loop stay apart; both have as many of those.
                fewest = min(value.lanes, other.lanes)
                value = code.combine(combiner, *(code.across_lanes(combiner, part, fewest) for part in (value, other)))
            step.values[total] = code.cast(code.across_lanes(combiner, value) if has_lanes else value, dtype_of(total))

    def scan(self, op: loops.ScanOp, step: VectorStep) -> None:
        code, value, combiner, carried = self.code, step.values[op.value], op.combiner.data, self.scans[op]
        if step.variable is not step.pieces[-1].loop.variable:
            total = last = code.combine(combiner, code.get(carried), value)
        else:
            # Within a vector, each lane takes in the one 1, 2, 4... places before it.
            lanes, partial = step.lanes, code.cast(code.splat(value, step.lanes), carried.dtype)
            nothing = code.splat(neutral(combiner, carried.dtype), lanes)
            for reach in (1 << power for power in range(lanes.bit_length() - 1)):
                earlier = code.shuffle(nothing, partial, range(lanes - reach, 2 * lanes - reach))
                partial = code.combine(combiner, earlier, partial)
            total = code.combine(combiner, code.splat(code.get(carried), lanes), partial)
            last = code.combine(combiner, code.get(carried), code.lane(partial, lanes - 1))
        code.set(carried, last)
        step.values[op.result] = code.cast(total, value.dtype)
