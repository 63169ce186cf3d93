"""Emits one scheduled nest as a kernel. `attributes` says what the schedule's marks mean.

A thread that takes several iterations at a time runs each op once for each `Copy`. Indices stay symbolic, so the copies
of an access are seen to be neighbours, and become one vector access; `Thread` merges what is the same in all of them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from xdsl.ir import Block, Operation, SSAValue

from kcompile.backends.cuda import alignment
from kcompile.backends.cuda.attributes import WARP, KernelPlan, LoopPlan
from kcompile.backends.cuda.emit.entry import Entry, Warp
from kcompile.backends.cuda.emit.intrinsics import BITS, TRUE, Team, i32
from kcompile.backends.cuda.emit.stores import Batch, Destination, Stores
from kcompile.backends.llvm.function import Value, Variable, constant, spell_type, stored
from kcompile.dialects import loops, primitives, scalars, sizes
from kcompile.dialects.procedures import ProcedureOp
from kcompile.dialects.sizes import Size, Slot
from kcompile.dialects.types import DType, dtype_of, type_of

_FITS_32_BITS = 1 << 30  # with room for a step of the whole grid


@dataclass
class Copy:
    """One iteration, as one thread sees it."""

    values: dict[SSAValue, Value] = field(default_factory=dict)
    indices: dict[SSAValue, Size] = field(default_factory=dict)
    active: Value = TRUE  # false in a lane that is past the end of a loop, but must take part in its scans
    outer: int = 0  # which copy of the enclosing block this one belongs to
    slot: Size = 0  # how many iterations of the enclosing loop this thread has had before


class NestEmitter:
    def __init__(self, entry: Entry, nest: loops.NestOp | ProcedureOp, plan: KernelPlan, vectors: bool) -> None:
        self.entry, self.code, self.nest, self.vectors = entry, entry.code, nest, vectors
        self.buffers = list(entry.kernel.launch.buffers)
        destinations = [
            Destination(entry.pointers[buffer], combiner.data, entry.scaled(type_of(buffer).numel))
            for buffer, combiner in zip(self.buffers, nest.combiners, strict=True)
        ]
        self.stores = Stores(entry, plan, destinations)
        self.team = self.code.team(plan.threads)
        self.is_shared = True  # whether the whole team computes the present block, not each lane its own iterations
        self.warp: Warp | None = None
        self.in_range: dict[Size, tuple[Value, bool]] = {}  # for a bound: whether it held, and whether 0 is in range
        self.carries: dict[tuple[Operation, int], Variable] = {}
        self.rows: dict[str, str] = {}

    def emit(self) -> None:
        self.block(self.nest.body.block, [Copy(dict(self.entry.numbers))])
        self.entry.locate(self.nest)
        self.stores.finish()

    def block(self, block: Block, copies: Sequence[Copy]) -> None:
        updates = []
        for op in block.ops:
            self.entry.locate(op)
            if isinstance(op, loops.UpdateOp):
                updates.append(op)
            elif isinstance(op, scalars.ReadOp):
                self.read(op, copies)
            elif isinstance(op, loops.LoopOp):
                self.loop(op, copies)
            elif not isinstance(op, loops.YieldOp | scalars.PrefetchOp):
                for copy in copies:
                    self.scalar(op, copy)
        self.update(updates, copies)

    def at(self, size: Size, op: scalars.IndexedOp, copy: Copy) -> Size:
        """One of the op's size expressions in this copy."""
        indices = [copy.indices[index] for index in op.indices]
        scaled = self.entry.scaled(size)
        return sizes.substitute(scaled, lambda atom: indices[atom.position] if isinstance(atom, Slot) else atom)

    # ---- Accesses ----

    def mask(self, op: scalars.IndexedOp, copy: Copy) -> Value:
        """A failed bound gives 0. That skips a store, and a read too unless element 0 is known to exist."""
        bounds = (self.in_range.get(copy.indices[index]) for index in op.indices)
        held = [ok for ok, has_first in filter(None, bounds) if isinstance(op, loops.UpdateOp) or not has_first]
        return self.code.all_of(copy.active, *held, TRUE if op.mask is None else copy.values[op.mask])

    def read(self, op: scalars.ReadOp, copies: Sequence[Copy]) -> None:
        """Also makes the later reads of the same tensor whose coordinates are known, since they may be neighbours."""
        if op.result in copies[0].values:
            return
        tensor, known = op.operands[0], copies[0].values.keys() | copies[0].indices.keys()
        wanted: dict[tuple[Size, Value], list[tuple[int, Copy, SSAValue]]] = {}
        other: Operation | None = op
        while other is not None and not other.regions:
            if isinstance(other, scalars.ReadOp) and other.operands[0] is tensor and known >= {*other.operands[1:]}:
                for copy in copies if other.result not in known else ():
                    base, distance = alignment.split_constant(self.at(other.offset, other, copy))
                    wanted.setdefault((base, self.mask(other, copy)), []).append((distance, copy, other.result))
            other = other.next_op
        for (base, mask), readers in wanted.items():
            loaded = self.load(tensor, base, {distance for distance, _, _ in readers}, mask)
            for distance, copy, result in readers:
                copy.values[result] = loaded[distance]

    def load(self, tensor: SSAValue, base: Size, distances: set[int], mask: Value) -> dict[int, Value]:
        code, pointer = self.code, self.entry.pointers[tensor]
        # A team's leader may overwrite this element before the others would have read it, so it reads for them all.
        by_leader = self.is_shared and self.team.size > 1 and tensor in self.buffers
        mask = code.all_of(mask, self.is_leader()) if by_leader else mask
        loaded: dict[int, Value] = {}
        chunks = self.entry.chunks(pointer, base, distances)
        if mask.known and (records := self.entry.records(pointer, base, chunks, self.warp)):
            return dict(zip(sorted(distances), records.load(), strict=True))
        for chunk in chunks:
            address = code.element(pointer, self.entry.size(base + chunk.start))
            loaded.update(zip(chunk, code.load_if(mask, address, len(chunk)), strict=True))
        if by_leader:
            integer = DType.BOOL if pointer.dtype is DType.BOOL else BITS[pointer.dtype.itemsize]
            sums = code.reduce(self.team, ["add"] * len(loaded), [code.bitcast(v, integer) for v in loaded.values()])
            return {distance: code.bitcast(bits, pointer.dtype) for distance, bits in zip(loaded, sums, strict=True)}
        return loaded

    def is_leader(self) -> Value:
        return self.code.apply("eq", self.team.rank, 0) if self.is_shared and self.team.size > 1 else TRUE

    def update(self, ops: Sequence[loops.UpdateOp], copies: Sequence[Copy]) -> None:
        batches: dict[Batch, tuple[Operation, list[tuple[int, Value]]]] = {}
        for op in ops:
            once = self.code.apply("eq", self.code.block_number, 0) if op.parent_op() is self.nest else TRUE
            for copy in copies:
                base, distance = alignment.split_constant(self.at(op.offset, op, copy))
                batch = Batch(op.target.data, base, self.code.all_of(once, self.is_leader(), self.mask(op, copy)))
                batches.setdefault(batch, (op, []))[1].append((distance, copy.values[op.value]))
        for batch, (first, values) in batches.items():
            self.entry.locate(first)
            self.stores.update(batch, values, self.warp)

    # ---- Loops ----

    def loop(self, op: loops.LoopOp, copies: Sequence[Copy]) -> None:
        plan, outer = LoopPlan.of(op), (self.team, self.is_shared, self.warp)
        if isinstance(op, loops.ForOp) and op.parent_op() is self.nest:
            self.team = self.code.team(plan.team)
            for inner in self.over_grid(op, plan, copies):
                self.block(op.body.block, inner)
        else:
            self.is_shared &= not plan.lanes
            self.warp = self.warp if len(op.sizes) == 1 else None  # lanes part ways where limits differ
            alike: dict[tuple[Size, ...], list[Copy]] = {}
            for copy in copies:
                alike.setdefault(tuple(self.at(limit, op, copy) for limit in op.limits), []).append(copy)
            for (start, stop), group in alike.items():
                self.inner_loop(op, plan, group, start, stop)
        self.team, self.is_shared, self.warp = outer

    def inner_loop(self, op: loops.LoopOp, plan: LoopPlan, copies: Sequence[Copy], start: Size, stop: Size) -> None:
        code, team = self.code, self.team if plan.lanes else self.code.team(1)
        scans = [inner for inner in op.body.block.ops if isinstance(inner, loops.ScanOp)]
        for scan in scans:
            for position in range(len(copies)):
                self.carries[scan, position] = code.variable(_identity(scan.combiner.data, scan.result))
        combiners = [combiner.data for combiner in op.combiners] if isinstance(op, loops.FoldOp) else []
        totals = [[code.variable(v) for v in map(_identity, combiners, op.results)] for _ in copies]
        rounds = self.together(op, team, copies, stop) if scans else self.apart(op, plan, team, copies, start, stop)
        for inner in rounds:
            self.block(op.body.block, inner)
            self.entry.locate(op)
            for copy in inner if isinstance(op, loops.FoldOp) else ():
                assert isinstance(op, loops.FoldOp)
                for combiner, total, value in zip(combiners, totals[copy.outer], op.yielded, strict=True):
                    code.set(total, code.combine(combiner, code.get(total), copy.values[value]))
        for copy, own in zip(copies, totals, strict=True) if combiners else ():
            copy.values.update(zip(op.results, code.reduce(team, combiners, [*map(code.get, own)]), strict=True))

    def width(self, plan: LoopPlan) -> int:
        return plan.vector if self.vectors else 1

    def enter(self, op: loops.LoopOp, copies: Sequence[Copy], first: Size, width: int, turn: Size = 0) -> list[Copy]:
        return [
            Copy(dict(copy.values), copy.indices | {op.variable: first + k}, copy.active, outer, turn * width + k)
            for outer, copy in enumerate(copies)
            for k in range(width)
        ]

    def counter(self, value: Value, extent: Size) -> Value:
        """Counters are 32 bits wide where that is enough, which makes the divisions that take them apart cheaper."""
        narrow = isinstance(extent, int) and extent < _FITS_32_BITS
        dtype = DType.I32 if narrow else DType.I64
        return self.code.cast(value, dtype) if value.known is None else constant(value.known, dtype)

    def over_grid(self, op: loops.LoopOp, plan: LoopPlan, copies: Sequence[Copy]) -> Iterator[list[Copy]]:
        code, entry, width = self.code, self.entry, self.width(plan)
        extent = entry.scaled(op.extent)
        teams_in_block = code.threads // plan.team
        own, block, blocks, units = (
            self.counter(value, extent)
            for value in (code.binary("udiv", code.thread, plan.team), code.block_number, code.blocks_in_grid)
            + (entry.size(extent // width),)
        )
        first = code.apply("add", code.apply("mul", block, teams_in_block), own)
        with code.loop(first, units, code.apply("mul", blocks, teams_in_block)) as unit:
            index = entry.index(unit, extent // width)
            if plan.team == 1:
                in_warp = code.apply("add", code.apply("sub", units, unit), self.counter(code.warp_lane, extent))
                idle = code.apply("sub", WARP, code.cast(code.apply("min", in_warp, WARP), DType.I32))
                self.warp = Warp(code.binary("lshr", i32(-1), idle), index)
            yield self.enter(op, copies, index * width, width)
        self.warp = None
        if extent % width != 0:
            rest = code.apply("add", code.apply("mul", units, width), first)
            with code.when(code.apply("lt", rest, self.counter(entry.size(extent), extent))):
                yield self.enter(op, copies, entry.index(rest, extent), 1)

    def apart(
        self, op: loops.LoopOp, plan: LoopPlan, team: Team, copies: Sequence[Copy], start: Size, stop: Size
    ) -> Iterator[list[Copy]]:
        """Each lane makes its own iterations, and stops when it has none left."""
        code, entry, width = self.code, self.entry, self.width(plan)
        extent = entry.scaled(op.extent) // width
        assert width == 1 or (start == 0 and stop % width == 0), "only a whole number of vectors can be shared out"
        rank, first, units = (
            self.counter(v, extent) for v in (team.rank, entry.size(start), entry.size(stop // width))
        )
        if plan.unrolled and self.vectors and isinstance(extent, int):
            for turn in range(-(-extent // team.size)):
                unit = code.apply("add", rank, turn * team.size)
                with code.when(TRUE if (turn + 1) * team.size <= extent else code.apply("lt", unit, units)):
                    position = entry.index(unit, extent) if team.size > 1 else turn
                    yield self.enter(op, copies, position * width, width, turn)
            return
        with code.loop(code.apply("add", first, rank), units, team.size) as unit:
            index = entry.index(unit, extent)
            yield self.enter(op, copies, index * width, width, index // team.size)

    def together(self, op: loops.LoopOp, team: Team, copies: Sequence[Copy], extent: Size) -> Iterator[list[Copy]]:
        """The lanes go round in step, as a scan needs, so in the last round some are idle."""
        code, entry = self.code, self.entry
        rank, first, stop = (self.counter(value, extent) for value in (team.rank, i32(0), entry.size(extent)))
        with code.loop(first, stop, team.size) as base:
            position = code.apply("add", base, rank)
            exists = code.apply("lt", position, stop) if extent % team.size != 0 else TRUE
            index = entry.index(position, extent)
            inner = self.enter(op, copies, index, 1, index // team.size)
            yield [replace(copy, active=code.all_of(copy.active, exists)) for copy in inner]

    # ---- Scalars ----

    @functools.singledispatchmethod
    def scalar(self, op: Operation, copy: Copy) -> None:
        raise AssertionError(f"{op.name} cannot stand in a nest")

    @scalar.register
    def _(self, op: scalars.ConstantOp, copy: Copy) -> None:
        copy.values[op.result] = constant(op.value.data, dtype_of(op.result))

    @scalar.register
    def _(self, op: scalars.ApplyOp, copy: Copy) -> None:
        function, operands = op.function.data, [copy.values[operand] for operand in op.operands]
        if function in ("cast", "bitcast"):
            convert = self.code.cast if function == "cast" else self.code.bitcast
            copy.values[op.result] = convert(operands[0], dtype_of(op.result))
        else:
            copy.values[op.result] = self.code.apply(function, *operands)

    @scalar.register
    def _(self, op: scalars.IndexOp, copy: Copy) -> None:
        copy.values[op.results[0]] = self.entry.size(self.at(op.sizes[0], op, copy))

    @scalar.register
    def _(self, op: scalars.NonNegativeOp, copy: Copy) -> None:
        margin = alignment.reduced_margin(self.at(op.sizes[0], op, copy))
        copy.values[op.results[0]] = self.code.apply("ge", self.entry.size(margin), 0)

    @scalar.register
    def _(self, op: scalars.BoundOp, copy: Copy) -> None:
        size = self.entry.scaled(op.size)
        mask = self.code.all_of(copy.active, TRUE if op.mask is None else copy.values[op.mask])
        value, held = self.entry.bound(op, copy.values[op.operands[0]], size, mask)
        has_first = sizes.non_negative(size - 1)
        copy.indices[op.result] = index = self.entry.index(value, size if has_first else size + 1)
        self.in_range[index] = held, has_first

    @scalar.register
    def _(self, op: scalars.CheckOp, copy: Copy) -> None:
        value, holds, first, second = (copy.values[operand] for operand in op.operands)
        self.entry.fail_if(op, self.code.all_of(copy.active, self.code.apply("not", holds)), first, second)
        copy.values[op.result] = value

    @scalar.register
    def _(self, op: loops.ScanOp, copy: Copy) -> None:
        code, combiner, carry = self.code, op.combiner.data, self.carries[op, copy.outer]
        running = total = code.select(copy.active, copy.values[op.value], _identity(combiner, op.result))
        loop = op.parent_op()
        if loop is not None and LoopPlan.of(loop).lanes:
            running, total = code.scan(self.team, combiner, running)
        before = code.get(carry)
        copy.values[op.result] = code.combine(combiner, before, running)
        code.set(carry, code.combine(combiner, before, total))

    @scalar.register
    def _(self, op: loops.WhileOp, copy: Copy) -> None:
        code, block = self.code, op.body.block
        cells = [code.variable(copy.values[start]) for start in op.operands]
        warp, self.warp = self.warp, None
        assert block.last_op is not None
        with code.repeat() as again:
            present = [*map(code.get, cells)]
            inner = replace(copy, values=copy.values | dict(zip(block.args, present, strict=True)))
            self.block(block, [inner])
            condition, *nexts = (inner.values[value] for value in block.last_op.operands)
            again.append(code.all_of(copy.active, condition))
            for cell, old, new in zip(cells, present, nexts, strict=True):
                code.set(cell, code.select(again[0], new, old))
        self.warp = warp
        copy.values.update(zip(op.results, map(code.get, cells), strict=True))

    def row_cell(self, op: scalars.KeepOp | scalars.RecallOp, dtype: DType, copy: Copy) -> str:
        """Where this thread keeps this iteration's value. Unrolled, cells of whole bytes become registers."""
        loop, type = op.parent_op(), spell_type(dtype)
        assert isinstance(loop, loops.LoopOp) and isinstance(loop.extent, int)
        plan = LoopPlan.of(loop)
        cells = loop.extent // (self.team.size if plan.lanes else 1) + plan.vector
        row = f"{op.row.data} {copy.outer}"
        if row not in self.rows:
            self.rows[row] = self.code.allocate(f"[{cells} x {type}]", 16)
        return f"ptr {self.code.register(f'getelementptr {type}, ptr {self.rows[row]}, {self.entry.size(copy.slot)}')}"

    @scalar.register
    def _(self, op: scalars.KeepOp, copy: Copy) -> None:
        value = self.code.cast(copy.values[op.value], stored(dtype_of(op.value)))
        self.code.do(f"store {value}, {self.row_cell(op, value.dtype, copy)}")

    @scalar.register
    def _(self, op: scalars.RecallOp, copy: Copy) -> None:
        dtype = stored(dtype_of(op.result))
        kept = self.code.value(f"load {spell_type(dtype)}, {self.row_cell(op, dtype, copy)}", dtype)
        copy.values[op.result] = self.code.cast(kept, dtype_of(op.result))


def _identity(combiner: str, total: SSAValue) -> Value:
    return constant(primitives.identity(combiner, dtype_of(total)), dtype_of(total))
