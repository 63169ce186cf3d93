"""The ops of a nest that hold no loop. A value that differs between lanes is a vector, any other a scalar."""

from __future__ import annotations

import functools

from xdsl.ir import Operation

from kcompile.backends.cpu import marks
from kcompile.backends.cpu.emit.stores import Stores
from kcompile.backends.cpu.neighbours import is_table, row_of
from kcompile.backends.llvm.function import BasicBlock, Value, constant, constants, spell_type, stored
from kcompile.dialects import loops, scalars
from kcompile.dialects.types import DType, dtype_of


class Straight(Stores):
    not_mine: BasicBlock | None = None
    """Where a thread goes to skip an iteration whose row another thread owns."""

    def start(self) -> None:
        self.tails = {}
        self.rows: dict[str, tuple[str, int]] = {}
        self.gathered: dict[scalars.ReadOp, bool] = {}
        """The reads that came along with an earlier one in their row."""

    def mask(self, op: scalars.IndexedOp) -> Value | None:
        return None if op.mask is None else self.values[op.mask]

    @functools.singledispatchmethod
    def op(self, op: Operation) -> None:
        assert isinstance(op, loops.YieldOp), f"{op.name} cannot stand in a nest"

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
        if self.step(op, op.offset) in ((0, 1) if op.is_indirect else (1,)):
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
        loop = op.parent_op()
        assert isinstance(loop, loops.LoopOp)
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
