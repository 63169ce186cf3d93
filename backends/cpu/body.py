"""The ops of a scheduled nest as LLVM instructions.

Inside a loop with lanes, a value that depends on the loop's variable is a vector, and any other a scalar. Such a loop
is emitted in up to three pieces: whole steps, single vectors, and a tail that is masked or scalar.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation

from kcompile.backends.cpu import marks
from kcompile.backends.cpu.accesses import WIDEST_ROW, Accesses, Store, neutral_element
from kcompile.backends.cpu.frame import NEXT_RANGE
from kcompile.backends.cpu.neighbours import distance, interleaved, is_loaded, is_table, row_of
from kcompile.backends.llvm.function import BasicBlock, Value, Variable, constant, constants, spell_type, stored
from kcompile.dialects import loops, primitives, scalars, sizes
from kcompile.dialects.types import DType, dtype_of

# An f32 sum with more terms than this in one lane is kept in f64, to be as accurate as eager's cascades.
_LONGEST_F32_SUM = 32
# Of an edge's two ends, one is often sorted. More scatters than that go to computed places.
_MOST_ROWS_WITH_RUNS = 2


@dataclass
class _Piece:
    """One emission of a loop, with the running totals that live across its iterations."""

    loop: loops.LoopOp
    before: BasicBlock
    totals: dict[tuple[object, int], Variable] = field(default_factory=dict)


class Body(Accesses):
    destinations: list[tuple[str, DType]]
    """Where this thread keeps each result."""

    def start(self) -> None:
        self.pieces: list[_Piece] = []
        self.rows: dict[str, tuple[str, int]] = {}
        self.scans: dict[loops.ScanOp, Variable] = {}
        self.not_mine: BasicBlock | None = None
        self.gathered: dict[scalars.ReadOp, bool] = {}
        """The reads that came along with an earlier one in their row."""

    def emit(self, block: Block) -> None:
        stores: list[tuple[loops.UpdateOp, Store]] = []
        for op in block.ops:
            if not isinstance(op, loops.UpdateOp):
                self.op(op)
            elif store := self.update(op):
                stores.append((op, store))
        self.write_all(stores)

    def mask(self, op: scalars.IndexedOp) -> Value | None:
        return None if op.mask is None else self.values[op.mask]

    @functools.singledispatchmethod
    def op(self, op: Operation) -> None:
        assert isinstance(op, loops.YieldOp), f"{op.name} cannot stand in a nest"

    # ---- Straight-line ops ----

    @op.register
    def _(self, op: scalars.ConstantOp) -> None:
        self.values[op.result] = constant(op.value.data, dtype_of(op.result))

    @op.register
    def _(self, op: scalars.ApplyOp) -> None:
        function, operands = op.function.data, [self.values[operand] for operand in op.operands]
        if function in ("cast", "bitcast"):
            self.values[op.result] = getattr(self, function)(operands[0], dtype_of(op.result))
        elif function == "mul" and operands[0].dtype.is_float:
            # LLVM fuses a product with a sum only if both allow it, and only accumulating sums do.
            self.values[op.result] = self.binary("fmul contract", *operands)
        else:
            self.values[op.result] = self.apply(function, *operands)

    @op.register
    def _(self, op: scalars.IndexOp) -> None:
        self.values[op.result] = self.expression(op, op.sizes[0])

    @op.register
    def _(self, op: scalars.NonNegativeOp) -> None:
        step = self.step(op, op.sizes[0])
        if not step or abs(step) > 1 << 16:
            self.values[op.result] = self.apply("ge", self.expression(op, op.sizes[0]), 0)
            return
        # Far from 0 all lanes agree, so 32 bits are enough.
        first = self.apply("max", self.apply("min", self.expression(op, op.sizes[0], True), 1 << 30), -1 << 30)
        margins = constants([-lane * step for lane in range(self.lanes)], DType.I32)
        self.values[op.result] = self.apply("ge", self.cast(first, DType.I32), margins)

    @op.register
    def _(self, op: scalars.ReadOp) -> None:
        if self.gathered.pop(op, False):
            return
        pointer, type = self.pointers[op.operands[0]], op.accessed
        place = self.place(op, pointer, type.dtype)
        if place.step is None and is_table(op):
            assert isinstance(type.numel, int)
            self.values[op.result] = self.look_up(place, type.numel)
        elif place.step is None and len(row := row_of(op)) > 1:
            start = place._replace(offset=self.apply("add", place.offset, min(row.values())))
            columns = self.gather_rows(start, max(row.values()) - min(row.values()) + 1)
            for read, apart in row.items():
                self.values[read.result] = columns[apart - min(row.values())]
                self.gathered[read] = read is not op
        else:
            self.values[op.result] = self.read(place, self.mask(op))

    @op.register
    def _(self, op: scalars.PrefetchOp) -> None:
        # One element at a time, a stream would be asked for each line many times over.
        is_gathered = any(isinstance(index.owner, scalars.BoundOp) for index in op.indices)
        if self.step(op, op.offset) in ((0, 1) if is_gathered else (1,)):
            self.prefetch(self.place(op, self.pointers[op.operands[0]], op.accessed.dtype))

    def counting(self, bad: Value, mask: Value | None) -> Value:
        """`bad`, in the lanes that count."""
        return self.both(self.both(bad, mask), self.live) or bad

    @op.register
    def _(self, op: scalars.BoundOp) -> None:
        value, size, mask, mode = self.values[op.operands[0]], self.extent(op.size), self.mask(op), op.mode.data
        index = value
        if mode == "wrap":
            index = self.apply("add", value, self.apply("and", self.binary("ashr", value, 63), size))
        elif mode == "clamp":
            index = self.apply("max", self.apply("min", value, self.apply("sub", size, 1)), 0)
        if mode in scalars.RAISING_MODES:
            self.fail_if(self.counting(self.binary("icmp uge", index, size), mask), op, value, size)
        self.values[op.result] = index if mask is None else self.apply("select", mask, index, 0)
        if marks.sharing(op) and self.not_mine is not None:
            # Hashing blocks of 16 rows spreads hubs and sorted runs alike.
            hashed = self.binary("lshr", self.apply("mul", self.binary("lshr", index, 4), -0x61C8864680B583EB), 32)
            owner, mine = self.binary("lshr", self.apply("mul", hashed, self.threads), 32), self.new_block("mine")
            self.branch(self.apply("eq", owner, self.thread), mine, self.not_mine)
            self.block = mine

    @op.register
    def _(self, op: scalars.CheckOp) -> None:
        value, holds, first, second = (self.values[operand] for operand in op.operands)
        self.fail_if(self.counting(self.apply("not", holds), None), op, first, second)
        self.values[op.result] = value

    def row(self, op: scalars.KeepOp | scalars.RecallOp, dtype: DType) -> tuple[str, int]:
        """This iteration's address in the row, and the lanes there."""
        loop = self.pieces[-1].loop
        # Where the lanes are those of an outer loop, each element of the row is a vector.
        width = 1 if self.lane_variable is loop.variable else self.lanes
        if self.rows.get(op.row.data, ("", 0))[1] != width:
            assert isinstance(loop.extent, int)
            self.rows[op.row.data] = self.allocate(f"[{loop.extent * width + 64} x {spell_type(stored(dtype))}]"), width
        offset = self.apply("mul", self.values[loop.variable], width)
        return self.element(self.rows[op.row.data][0], dtype, offset), self.lanes

    @op.register
    def _(self, op: scalars.KeepOp) -> None:
        address, lanes = self.row(op, dtype_of(op.value))
        self.store(self.splat(self.values[op.value], lanes), address)

    @op.register
    def _(self, op: scalars.RecallOp) -> None:
        address, lanes = self.row(op, dtype_of(op.result))
        self.values[op.result] = self.load(address, dtype_of(op.result), lanes)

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

    @op.register
    def _(self, op: loops.ScanOp) -> None:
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

    def spans(self, loop: loops.LoopOp, start: Value, stop: Value) -> Iterator[tuple[Value, Value, int, bool]]:
        """The pieces of a range, each as start, stop, lanes, and whether it is masked."""
        lanes, is_whole = marks.lanes(loop), loop.limits == (0, loop.extent)
        # Threads split a loop at multiples of its lanes, so what is left over is known if its extent is.
        left = loop.extent if is_whole else None
        vector = min(lanes, self.processor.vector_bytes // 4)
        masks = self.processor.has_masks and vector > 1
        for width in dict.fromkeys((lanes, vector, 1)):
            is_last = width == (vector if masks else 1)
            is_even = width == 1 or (left is not None and left % width == 0)
            is_short = isinstance(left, int) and left < (2 * width if is_last else width)
            if is_even or (is_last and (is_short or width < lanes)):
                yield start, stop, width, not is_even
                return
            if not is_short:
                if start.known is not None and stop.known is not None:
                    end = constant(stop.known - (stop.known - start.known) % width)
                else:
                    length = self.apply("max", self.apply("sub", stop, start), 0)
                    end = self.apply("add", start, self.apply("and", length, -width))
                yield start, end, width, False
                start, left = end, left % width if isinstance(left, int) else None
            if is_last:
                yield start, stop, width, True
                return

    def run(
        self,
        loop: loops.LoopOp,
        start: Value,
        stop: Value,
        after_iteration: Callable[[_Piece], None] = lambda piece: None,
    ) -> Iterator[_Piece]:
        """Emits the loop, and gives each piece when it is done."""
        for first, last, lanes, is_masked in self.spans(loop, start, stop):
            piece = _Piece(loop, self.block)
            self.pieces.append(piece)
            with self.loop(first, last, lanes) as position:
                live = None
                if is_masked:
                    left = self.cast(self.apply("min", self.apply("sub", last, position), lanes), DType.I32)
                    live = self.apply("lt", constants(range(lanes), DType.I32), left)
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

    @op.register
    def _(self, op: loops.ForOp) -> None:
        for scan in (inner for inner in op.body.block.ops if isinstance(inner, loops.ScanOp)):
            # As in eager, f32 is summed and multiplied in f64.
            combiner, dtype = scan.combiner.data, dtype_of(scan.result)
            dtype = DType.F64 if dtype is DType.F32 and combiner in ("add", "mul") else dtype
            self.scans[scan] = self.variable(constant(primitives.identity(combiner, dtype), dtype, self.lanes))
        with self.ranges(op) as (start, stop):
            for piece in self.run(op, start, stop):
                self.flush(piece)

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

    @op.register
    def _(self, op: loops.FoldOp) -> None:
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
                value = self.combine(combiner, self.across_lanes(combiner, value, other.lanes), other)
            self.values[total] = self.cast(self.across_lanes(combiner, value) if lanes > 1 else value, dtype_of(total))

    @op.register
    def _(self, op: loops.WhileOp) -> None:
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
