"""The loops of a scheduled nest, and the updates and running totals in them.

A loop with lanes is emitted in pieces: whole steps, and a tail. That is one step if its length is known; otherwise
single vectors, which are masked or leave a scalar rest.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation

from kcompile.backends.cpu import marks
from kcompile.backends.cpu.emit.accesses import Straight
from kcompile.backends.cpu.emit.frame import NEXT_RANGE
from kcompile.backends.cpu.emit.loads import WIDEST_ROW
from kcompile.backends.cpu.emit.stores import Store, neutral_element
from kcompile.backends.cpu.neighbours import distance, interleaved, is_loaded
from kcompile.backends.llvm.function import BasicBlock, Value, Variable, constant, constants
from kcompile.dialects import loops, primitives, sizes
from kcompile.dialects.queries import captured
from kcompile.dialects.types import DType, dtype_of

# An f32 sum with more terms than this in one lane is kept in f64, to be as accurate as eager's cascades.
_LONGEST_F32_SUM = 32
# Of an edge's two ends, one is often sorted. More scatters than that go to computed places.
_MOST_ROWS_WITH_RUNS = 2
# On Zen 3, four strands make a sorted scalar scatter 2.5 times as fast. Then the most ops, and the fewest iterations.
_STRANDS, _LONGEST_STRAND, _LEAST_STRANDED = 4, 24, 4096


@dataclass
class _Piece:
    """One emission of a loop, with the running totals that live across its iterations."""

    loop: loops.LoopOp
    before: BasicBlock
    totals: dict[tuple[object, int], Variable] = field(default_factory=dict)


def _inner_loops(loop: loops.LoopOp) -> list[loops.LoopOp]:
    return [op for op in loop.body.walk() if isinstance(op, loops.LoopOp)]


def _may_wait_on_itself(loop: loops.ForOp) -> bool:
    """Whether it is a short scalar scatter, in which a sorted index makes each update wait for the one before."""
    ops = list(loop.body.block.ops)
    if marks.lanes(loop) > 1 or len(ops) > _LONGEST_STRAND:
        return False
    scatters = [op for op in ops if isinstance(op, loops.UpdateOp) and op.is_indirect]
    is_straight = not any(op.regions or isinstance(op, loops.ScanOp) for op in ops)
    is_long = not sizes.non_negative(_LEAST_STRANDED - loop.extent)
    return is_straight and is_long and any(map(is_loaded, scatters)) and all(op.combiner != "set" for op in scatters)


class Body(Straight):
    destinations: list[tuple[str, DType]]
    """Where this thread keeps each result."""

    def start(self) -> None:
        super().start()
        self.pieces: list[_Piece] = []
        self.scans: dict[loops.ScanOp, Variable] = {}

    def emit(self, block: Block) -> None:
        stores: list[tuple[loops.UpdateOp, Store]] = []
        gathers_rows = self.lanes > 1 and any(map(marks.is_for_each_lane, block.ops))
        prefetches = [op for op in block.ops if isinstance(op, loops.PREFETCHES)] if gathers_rows else []
        for op in block.ops:
            if isinstance(op, loops.UpdateOp):
                stores += [(op, store) for store in [self.update(op)] if store]
            elif op not in prefetches:
                self.any_op(op)
        if prefetches:
            self.each_lane(prefetches)
        self.write_all(stores)

    def any_op(self, op: Operation) -> None:
        match op:
            case loops.ForOp():
                self.for_loop(op)
            case loops.FoldOp():
                self.fold(op)
            case loops.WhileOp():
                self.while_loop(op)
            case loops.ScanOp():
                self.scan(op)
            case loops.PrefetchResultOp():
                if self.step(op, op.offset) in (0, 1):
                    self.prefetch(self.place(op, *self.destinations[op.target.data]))
            case _:
                self.op(op)

    # ---- Running totals ----

    def accumulate(
        self, piece: _Piece, key: object, combiner: str, value: Value, mask: Value | None, wide: bool
    ) -> Value:
        dtype = DType.F64 if wide else DType.F32 if value.dtype.is_half else value.dtype
        lanes = max(value.lanes, mask.lanes if mask else 1)
        if wide and mask is None and self.lane_variable is piece.loop.variable:
            # A few vectors can be added up in f32 first, which saves most of the conversions.
            value = self.across_lanes(combiner, value, self.processor.vector_bytes // 4)
            lanes = value.lanes
        if (key, lanes) not in piece.totals:
            with self.at(piece.before):
                piece.totals[key, lanes] = self.variable(constant(primitives.identity(combiner, dtype), dtype, lanes))
        before = self.get(piece.totals[key, lanes])
        if combiner == "add" and dtype.is_float:
            after = self.binary("fadd contract", before, self.cast(value, dtype))
        else:
            after = self.combine(combiner, before, value)
        self.set(piece.totals[key, lanes], after if mask is None else self.select(mask, after, before))
        return after

    def scan(self, op: loops.ScanOp) -> None:
        value, combiner, carried = self.values[op.value], op.combiner.data, self.scans[op]
        if self.lane_variable is not self.pieces[-1].loop.variable:
            total = self.combine(combiner, self.get(carried), value)
            self.set(carried, total)
            self.values[op.result] = self.cast(total, value.dtype)
            return
        # Within a vector, each lane takes in the one 1, 2, 4... places before it.
        lanes, dtype = self.lanes, carried.dtype
        neutral = constant(neutral_element(combiner, dtype), dtype, lanes)
        partial = self.cast(self.splat(value, lanes), dtype)
        for reach in (1 << power for power in range(lanes.bit_length() - 1)):
            earlier = self.shuffle(neutral, partial, range(lanes - reach, 2 * lanes - reach))
            partial = self.combine(combiner, earlier, partial)
        total = self.combine(combiner, self.splat(self.get(carried), lanes), partial)
        self.set(carried, self.combine(combiner, self.get(carried), self.lane(partial, lanes - 1)))
        self.values[op.result] = self.cast(total, value.dtype)

    def carrier(self, op: loops.UpdateOp) -> _Piece | None:
        """The outermost loop throughout which the update goes to one element, which can then stay in a register."""
        if op.combiner == "set" or (op.mask is not None and op.offset != 0):
            return None
        found = None
        for piece in reversed(self.pieces):
            if any(piece.loop.is_ancestor(index.owner) for index in op.indices):
                break
            found = piece
        return found

    def update(self, op: loops.UpdateOp) -> Store | None:
        value, mask = self.values[op.value], self.both(self.mask(op), self.live)
        if piece := self.carrier(op):
            wide = value.dtype is DType.F32 and op.combiner == "add"
            self.accumulate(piece, op, op.combiner, self.splat(value, self.lanes), mask, wide)
            return None
        return Store(self.place(op, *self.destinations[op.target.data]), value, mask, op.combiner)

    def flush(self, piece: _Piece) -> None:
        for (op, _), total in piece.totals.items():
            if isinstance(op, loops.UpdateOp):
                place, value = self.place(op, *self.destinations[op.target.data]), self.get(total)
                if place.step == 0:
                    self.write(Store(place, self.across_lanes(op.combiner, value), None, op.combiner))
                else:
                    self.write_all([(op, Store(place, value, self.live, op.combiner))])

    def write_all(self, stores: list[tuple[loops.UpdateOp, Store]]) -> None:
        if self.lanes == 1:
            for _, store in stores:
                self.write(store)
            return
        rows: list[tuple[loops.UpdateOp, list[tuple[int, Store]]]] = []
        while stores:
            op, store = stores[0]
            group = interleaved(op, [other for other, _ in stores], store.place.step)
            if group:
                self.write_interleaved([dict(stores)[member] for member in group])
            elif store.place.step == 1:
                self.write(store)
            elif store.place.step == 0 and store.combiner != "set" and store.mask is None:
                value = self.across_lanes(store.combiner, self.splat(store.value, self.lanes))
                self.write(store._replace(value=value))
            elif rows and (apart := distance(rows[-1][0], op)) is not None and 0 <= apart < WIDEST_ROW:
                rows[-1][1].append((apart, store))
            else:
                rows.append((op, [(0, store)]))
            stores = [pair for pair in stores if pair[0] not in (group or [op])]
        in_turn = []
        for op, row in rows:
            first = row[0][1]
            may_run = first.combiner != "set" and first.mask is None and first.place.step is None
            if may_run and len(rows) <= _MOST_ROWS_WITH_RUNS and not first.value.dtype.is_half and is_loaded(op):
                self.accumulate_runs(row)
            else:
                in_turn.append(row)
        if in_turn:
            self.scatter(in_turn)

    # ---- Loops ----

    @contextlib.contextmanager
    def in_lanes(self, loop: loops.LoopOp, lanes: int, live: Value | None) -> Iterator[None]:
        outer = self.lanes, self.lane_variable, self.live
        if lanes > 1:
            self.lanes, self.lane_variable, self.live = lanes, loop.variable, live
        yield
        self.lanes, self.lane_variable, self.live = outer

    def spans(self, loop: loops.LoopOp, start: Value, stop: Value) -> Iterator[tuple[Value, Value, int, int | None]]:
        """The pieces of a range, each as start, stop, lanes, and how many of those count if that is known."""
        lanes = marks.lanes(loop)
        # Threads split a loop at multiples of its lanes, so what is left over is known if its extent is.
        extent = loop.extent if loop.limits == (0, loop.extent) else None
        if lanes == 1 or (extent is not None and extent % lanes == 0):
            yield start, stop, lanes, lanes
            return
        end = start if isinstance(extent, int) and extent < lanes else self.whole_steps(start, stop, lanes)
        if end is not start:
            yield start, end, lanes, lanes
        if isinstance(extent, int):
            yield end, stop, 1 << (extent % lanes - 1).bit_length(), extent % lanes
            return
        vector = min(lanes, self.processor.vector_bytes // 4)
        if self.processor.has_masks or any(op.limits != (0, op.extent) for op in _inner_loops(loop)):
            yield end, stop, vector, None
            return
        if vector < lanes:
            start, end = end, self.whole_steps(end, stop, vector)
            yield start, end, vector, vector
        yield end, stop, 1, 1

    def whole_steps(self, start: Value, stop: Value, lanes: int) -> Value:
        """Where they end."""
        if start.known is not None and stop.known is not None:
            return constant(stop.known - (stop.known - start.known) % lanes)
        length = self.apply("max", self.apply("sub", stop, start), 0)
        return self.apply("add", start, self.apply("and", length, -lanes))

    def run(
        self,
        loop: loops.LoopOp,
        start: Value,
        stop: Value,
        after_iteration: Callable[[_Piece], None] = lambda piece: None,
    ) -> Iterator[_Piece]:
        """Emits the loop, and gives each piece when it is done."""
        for first, last, lanes, count in self.spans(loop, start, stop):
            piece = _Piece(loop, self.block)
            self.pieces.append(piece)
            with self.loop(first, last, lanes) as position:
                live = None
                if count is None:
                    left = self.cast(self.apply("min", self.apply("sub", last, position), lanes), DType.I32)
                    live = self.apply("lt", constants(range(lanes), DType.I32), left)
                elif count < lanes:
                    live = constants([lane < count for lane in range(lanes)], DType.BOOL)
                    self.tails[live] = count
                self.values[loop.variable] = position
                with self.in_lanes(loop, lanes, live), self.owned(loop):
                    self.emit(loop.body.block)
                    after_iteration(piece)
            yield self.pieces.pop()

    @contextlib.contextmanager
    def owned(self, loop: loops.LoopOp) -> Iterator[None]:
        if marks.sharing(loop) != "owner" or not self.is_threaded:
            yield
            return
        self.not_mine = skip = self.new_block("not_mine")
        yield
        self.jump(skip)
        self.block, self.not_mine = skip, None

    def limits(self, loop: loops.LoopOp) -> tuple[Value, Value]:
        start, stop = loop.limits
        return self.expression(loop, start), self.expression(loop, stop)

    def for_loop(self, op: loops.ForOp) -> None:
        for scan in (inner for inner in op.body.block.ops if isinstance(inner, loops.ScanOp)):
            # As in eager, f32 is summed and multiplied in f64.
            combiner, dtype = scan.combiner.data, dtype_of(scan.result)
            dtype = DType.F64 if dtype is DType.F32 and combiner in ("add", "mul") else dtype
            self.scans[scan] = self.variable(constant(primitives.identity(combiner, dtype), dtype, self.lanes))
        with self.ranges(op) as (start, stop):
            if self.lanes == 1 and _may_wait_on_itself(op):
                start = self.in_strands(op, start, stop)
            for piece in self.run(op, start, stop):
                self.flush(piece)

    def in_strands(self, loop: loops.ForOp, start: Value, stop: Value) -> Value:
        """Takes iterations from several parts of the range in turn. Returns where the few that are left start."""
        length = self.binary("udiv", self.apply("sub", stop, start), _STRANDS)
        self.pieces.append(_Piece(loop, self.block))
        with self.loop(start, self.apply("add", start, length)) as position:
            for strand in range(_STRANDS):
                self.values[loop.variable] = self.apply("add", position, self.apply("mul", length, strand))
                self.emit(loop.body.block)
        self.flush(self.pieces.pop())
        return self.apply("add", start, self.apply("mul", length, _STRANDS))

    @contextlib.contextmanager
    def ranges(self, loop: loops.ForOp) -> Iterator[tuple[Value, Value]]:
        """The part of the loop that this thread runs."""
        start, stop = self.limits(loop)
        sharing = marks.sharing(loop) if self.is_threaded else None
        if sharing != "dynamic":
            yield self.share_of(stop, marks.lanes(loop)) if sharing == "static" else (start, stop)
            return
        steps = self.binary("udiv", stop, self.apply("mul", self.threads, 64 * marks.lanes(loop)))
        length = self.apply("mul", self.apply("add", steps, 1), marks.lanes(loop))
        take, work, done = self.new_block("take"), self.new_block("work"), self.new_block("done")
        self.jump(take)
        self.block = take
        first = self.value(f"atomicrmw add ptr {self.slot(NEXT_RANGE)}, {length} monotonic", DType.I64)
        self.branch(self.apply("lt", first, stop), work, done)
        self.block = work
        yield first, self.apply("min", self.apply("add", first, length), stop)
        self.jump(take)
        self.block = done

    def each_lane(self, ops: Sequence[Operation]) -> None:
        """Runs ops for one lane after another, so that a fold among them can have lanes of its own."""
        lanes, lane_variable, live = self.lanes, self.lane_variable, self.live
        used = {value: self.values[value] for op in ops for value in captured(op) if value in self.values}
        inputs = {value: self.spilled(vector) for value, vector in used.items() if vector.lanes > 1}
        outputs = {value: self.spilled(constant(0, dtype_of(value), lanes)) for op in ops for value in op.results}
        count = constant(lanes) if live is None else self.across_lanes("add", self.cast(live, DType.I64))
        self.lanes, self.lane_variable, self.live = 1, None, None
        with self.loop(constant(0), count) as lane:
            for value, memory in inputs.items():
                self.values[value] = self.load(self.element(memory, dtype_of(value), lane), dtype_of(value))
            if lane_variable in used:
                self.values[lane_variable] = self.apply("add", used[lane_variable], lane)
            for op in ops:
                self.any_op(op)
            for value, memory in outputs.items():
                self.store(self.values[value], self.element(memory, dtype_of(value), lane))
        self.lanes, self.lane_variable, self.live = lanes, lane_variable, live
        self.values.update(used)
        self.values.update({value: self.load(memory, dtype_of(value), lanes) for value, memory in outputs.items()})

    def fold(self, op: loops.FoldOp) -> None:
        if self.lanes > 1 and marks.is_for_each_lane(op):
            self.each_lane([op])
            return
        combiners, lanes = [combiner.data for combiner in op.combiners], marks.lanes(op)
        is_long = op.limits == (0, op.extent) and not sizes.non_negative(_LONGEST_F32_SUM * lanes - op.extent)

        def take_in(piece: _Piece) -> None:
            for total, combiner, term in zip(op.results, combiners, op.yielded, strict=True):
                value = self.splat(self.values[term], self.lanes) if lanes > 1 else self.values[term]
                wide = is_long and combiner == "add" and value.dtype is DType.F32
                self.accumulate(piece, total, combiner, value, self.live if lanes > 1 else None, wide)

        parts: dict[object, list[Value]] = {total: [] for total in op.results}
        for piece in self.run(op, *self.limits(op), take_in):
            for (total, _), variable in piece.totals.items():
                parts[total].append(self.get(variable))
        for total, combiner in zip(op.results, combiners, strict=True):
            value, *others = parts[total]
            for other in others:
                # The lanes of an outer loop stay apart; both have as many of those.
                fewest = min(value.lanes, other.lanes)
                value = self.combine(combiner, *(self.across_lanes(combiner, part, fewest) for part in (value, other)))
            self.values[total] = self.cast(self.across_lanes(combiner, value) if lanes > 1 else value, dtype_of(total))

    def while_loop(self, op: loops.WhileOp) -> None:
        outer, block = self.live, op.body.block
        carried = [self.variable(self.splat(self.values[start], self.lanes)) for start in op.operands]
        running = self.variable(outer or constant(True, DType.BOOL, self.lanes))
        again, after = self.new_block("while"), self.new_block("after")
        self.jump(again)
        self.block = again
        present = [self.get(variable) for variable in carried]
        self.values.update(zip(block.args, present, strict=True))
        was_running = self.get(running)
        self.live = was_running if self.lanes > 1 else None
        self.emit(block)
        assert block.last_op is not None
        condition, *nexts = (self.values[value] for value in block.last_op.operands)
        condition = self.apply("and", condition, was_running)
        for variable, old, new in zip(carried, present, nexts, strict=True):
            self.set(variable, self.select(condition, new, old))
        self.set(running, condition)
        self.branch(self.any(condition), again, after)
        self.block, self.live = after, outer
        self.values.update(zip(op.results, map(self.get, carried), strict=True))
