"""Loops, folds and scans on a GPU: over the grid, among a team, or whole in each thread."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from xdsl.ir import Operation, SSAValue

from kcompile.backends.cuda import alignment
from kcompile.backends.cuda.emit.copies import Copy, SymbolicIndices
from kcompile.backends.cuda.emit.entry import Warp
from kcompile.backends.cuda.emit.intrinsics import Team, i32
from kcompile.backends.cuda.tuning import WARP
from kcompile.backends.llvm.emitter import Emitter
from kcompile.backends.llvm.function import TRUE, Value, Variable, constant
from kcompile.dialects import loops, primitives, scalars
from kcompile.dialects.schedule import LoopPlan, Sharing
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, dtype_of

_FITS_32_BITS = 1 << 30  # with room for a step of the whole grid


class GpuLoops:
    def __init__(self, indices: SymbolicIndices, vectors: bool) -> None:
        self.indices, self.entry, self.code, self.vectors = indices, indices.entry, indices.code, vectors
        self.carries: dict[tuple[Operation, int], Variable] = {}

    def run(self, emitter: Emitter, op: Operation, copies: Sequence[Copy]) -> None:
        if isinstance(op, loops.ScanOp):
            for copy in copies:
                self.scan(op, copy)
        elif isinstance(op, loops.LoopOp) and LoopPlan.of(op).threads is Sharing.GRID:
            for inner in self.over_grid(op, LoopPlan.of(op), copies):
                emitter.block(op.body.block, inner)
        elif isinstance(op, loops.LoopOp):
            alike: dict[tuple[Size, ...], list[Copy]] = {}
            for copy in copies:
                alike.setdefault(tuple(self.indices.at(op, limit, copy) for limit in op.limits), []).append(copy)
            for (start, stop), group in alike.items():
                self.inner_loop(emitter, op, group, start, stop)

    def inner_loop(self, emitter: Emitter, op: loops.LoopOp, copies: Sequence[Copy], start: Size, stop: Size) -> None:
        code, plan = self.code, LoopPlan.of(op)
        team = copies[0].team if plan.threads is Sharing.TEAM else code.team(1)
        scans = [inner for inner in op.body.block.ops if isinstance(inner, loops.ScanOp)]
        for scan in scans:
            for position in range(len(copies)):
                self.carries[scan, position] = code.variable(_identity(scan.combiner.data, scan.result))
        combiners = [combiner.data for combiner in op.combiners] if isinstance(op, loops.FoldOp) else []
        totals = [[code.variable(v) for v in map(_identity, combiners, op.results)] for _ in copies]
        rounds = self.together(op, team, copies, stop) if scans else self.apart(op, plan, team, copies, start, stop)
        for inner in rounds:
            emitter.block(op.body.block, inner)
            self.entry.locate(op)
            for copy in inner if isinstance(op, loops.FoldOp) else ():
                assert isinstance(op, loops.FoldOp)
                for combiner, total, value in zip(combiners, totals[copy.outer], op.yielded, strict=True):
                    code.set(total, self.accumulate(combiner, code.get(total), value, copy))
        for copy, own in zip(copies, totals, strict=True) if combiners else ():
            copy.values.update(zip(op.results, code.reduce(team, combiners, [*map(code.get, own)]), strict=True))

    def accumulate(self, combiner: str, total: Value, term: SSAValue, copy: Copy) -> Value:
        is_product = isinstance(product := term.owner, scalars.ApplyOp) and product.function.data == "mul"
        if combiner == "add" and is_product and total.dtype in primitives.FLOATS:
            assert isinstance(product, scalars.ApplyOp)
            return self.code.apply("fma", *(copy.values[factor] for factor in product.operands), total)
        return self.code.combine(combiner, total, copy.values[term])

    def width(self, plan: LoopPlan) -> int:
        return plan.lanes if self.vectors else 1

    def enter(self, op: loops.LoopOp, copies: Sequence[Copy], first: Size, width: int, turn: Size = 0) -> list[Copy]:
        is_shared = copies[0].is_shared and LoopPlan.of(op).threads is not Sharing.TEAM
        warp = copies[0].warp if len(op.sizes) == 1 else None  # threads part ways where their limits differ
        return [
            replace(copy, values={**copy.values}, indices=copy.indices | {op.variable: at}, outer=outer, slot=slot)
            for outer, copy in enumerate(replace(copy, is_shared=is_shared, warp=warp) for copy in copies)
            for at, slot in ((first + k, turn * width + k) for k in range(width))
        ]

    def counter(self, value: Value, extent: Size) -> Value:
        """Counters are 32 bits wide where that is enough, which makes the divisions that take them apart cheaper."""
        narrow = isinstance(extent, int) and extent < _FITS_32_BITS
        dtype = DType.I32 if narrow else DType.I64
        return self.code.cast(value, dtype) if value.known is None else constant(value.known, dtype)

    def over_grid(self, op: loops.LoopOp, plan: LoopPlan, copies: Sequence[Copy]) -> Iterator[list[Copy]]:
        code, entry, width = self.code, self.entry, self.width(plan)
        extent, team, warp = entry.scaled(op.extent), code.team(plan.team), None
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
                warp = Warp(code.binary("lshr", i32(-1), idle), index, plan.records)
            yield self.enter(
                op, [replace(copy, team=team, warp=warp, row=index) for copy in copies], index * width, width
            )
        if extent % width != 0:
            rest = code.apply("add", code.apply("mul", units, width), first)
            with code.when(code.apply("lt", rest, self.counter(entry.size(extent), extent))):
                yield self.enter(op, [replace(copy, team=team) for copy in copies], entry.index(rest, extent), 1)

    def apart(
        self, op: loops.LoopOp, plan: LoopPlan, team: Team, copies: Sequence[Copy], start: Size, stop: Size
    ) -> Iterator[list[Copy]]:
        """Each lane makes its own iterations, and stops when it has none left."""
        code, entry, width = self.code, self.entry, self.width(plan)
        if plan.skewed and width > 1:
            yield from self.skewed(op, plan, team, copies)
            return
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
        first = code.apply("add", first, rank)
        if plan.in_flight > 1 and self.vectors:
            rest, leap = code.variable(first), plan.in_flight * team.size
            with code.loop(first, code.apply("sub", units, leap - team.size), leap) as unit:
                index = entry.index(unit, extent)
                steps = ((index + distance) * width for distance in range(0, leap, team.size))
                yield [copy for step in steps for copy in self.enter(op, copies, step, width)]
                code.set(rest, code.apply("add", unit, leap))
            first = code.get(rest)
        with code.loop(first, units, team.size) as unit:
            index = entry.index(unit, extent)
            yield self.enter(op, copies, index * width, width, index // team.size)

    def skewed(self, op: loops.LoopOp, plan: LoopPlan, team: Team, copies: Sequence[Copy]) -> Iterator[list[Copy]]:
        """Whole vectors from the row's first aligned element on, and then what is left at its two ends."""
        code, entry, width = self.code, self.entry, plan.lanes
        extent = entry.scaled(op.extent)
        skew = alignment.skew(copies[0].row * extent, width)
        rank, length, head = (self.counter(v, extent) for v in (team.rank, entry.size(extent), entry.size(skew)))
        head = code.apply("min", head, length)
        units, turns = code.binary("udiv", code.apply("sub", length, head), width), 0
        if plan.unrolled and isinstance(extent, int):
            turns, certain = -(-(extent // width) // team.size), (extent - width + 1) // width
            for turn in range(turns):
                unit = code.apply("add", rank, turn * team.size)
                with code.when(TRUE if (turn + 1) * team.size <= certain else code.apply("lt", unit, units)):
                    yield self.enter(op, copies, skew + entry.index(unit, extent // width) * width, width, turn)
        else:
            with code.loop(rank, units, team.size) as unit:
                yield self.enter(op, copies, skew + entry.index(unit, extent // width) * width, width)
        for turn, first in enumerate(range(0, 2 * width - 2, team.size), start=turns * width):
            end = code.apply("add", rank, first)
            position = code.select(
                code.apply("lt", end, head), end, code.apply("add", end, code.apply("mul", units, width))
            )
            with code.when(code.apply("lt", position, length)):
                yield self.enter(op, copies, entry.index(position, extent), 1, turn)

    def together(self, op: loops.LoopOp, team: Team, copies: Sequence[Copy], extent: Size) -> Iterator[list[Copy]]:
        """The lanes go round in step, as a scan needs, so in the last round some are idle."""
        code, entry = self.code, self.entry
        rank, first, stop = (self.counter(value, extent) for value in (team.rank, i32(0), entry.size(extent)))
        with code.loop(first, stop, team.size) as base:
            position = code.apply("add", base, rank)
            exists = code.apply("lt", position, stop) if extent % team.size != 0 else TRUE
            index = entry.index(position, extent)
            inner = self.enter(op, copies, index, 1, index // team.size)
            yield [replace(copy, live=code.all_of(copy.live, exists)) for copy in inner]

    def scan(self, op: loops.ScanOp, copy: Copy) -> None:
        code, combiner, carry = self.code, op.combiner.data, self.carries[op, copy.outer]
        running = total = code.select(copy.live, copy.values[op.value], _identity(combiner, op.result))
        if LoopPlan.of(op.parent_op() or op).threads is Sharing.TEAM:
            running, total = code.scan(copy.team, combiner, running)
        before = code.get(carry)
        copy.values[op.result] = code.combine(combiner, before, running)
        code.set(carry, code.combine(combiner, before, total))


def _identity(combiner: str, total: SSAValue) -> Value:
    return constant(primitives.identity(combiner, dtype_of(total)), dtype_of(total))
