"""A matrix product by one block, a panel of the result at a time.

Slices of both factors, `depth` terms of the sum long, pass through shared memory. Each thread fetches its part of the
next slices before it multiplies the present ones. Whatever lies past a factor's edge is staged as zero.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kcompile.backends.cuda import alignment
from kcompile.backends.cuda.emit import atomics
from kcompile.backends.cuda.emit.entry import Entry
from kcompile.backends.cuda.emit.intrinsics import Pointer, Thread, i32
from kcompile.backends.cuda.tuning import WARP
from kcompile.backends.llvm.function import TRUE, Value, Variable, constant
from kcompile.dialects.schedule import ProductPlan
from kcompile.dialects.sizes import Size
from kcompile.dialects.tiles import ProductOp
from kcompile.dialects.types import DType, type_of

_PADDING = 8  # elements after each line of a slice, which put the next line in other banks
_MMA = "llvm.nvvm.mma.m16n8k8.row.col.tf32"


def scratch_bytes(op: ProductOp) -> int:
    plan = ProductPlan.of(op)
    (panel,) = plan.panels
    return plan.depth * (panel.rows + panel.columns + 2 * _PADDING) * type_of(op.result).dtype.itemsize


class _Slice(NamedTuple):
    """A factor's slice in shared memory: for each term of the sum, a line of `width` rows or columns."""

    pointer: Pointer
    width: int
    pitch: int

    def at(self, code: Thread, term: Value, place: Value) -> Pointer:
        return code.element(self.pointer, code.apply("add", code.apply("mul", term, self.pitch), place))


class _Run(NamedTuple):
    """Neighbouring sums in one row of the panel. The first column is a multiple of their number."""

    row: Value
    column: Value
    sums: Sequence[Variable]


class _Factor:
    """Moves one factor's slices. `along` is its summed dimension, and `first` the panel's place in the other."""

    def __init__(self, entry: Entry, op: ProductOp, along: int, first: Value, staged: _Slice, tf32: bool) -> None:
        tensor = op.left if along else op.right
        self.entry, self.code, self.staged, self.tf32 = entry, entry.code, staged, tf32
        self.source, self.first, self.depth = entry.pointers[tensor], first, ProductPlan.of(op).depth
        shape, strides = (tuple(map(entry.scaled, each)) for each in (type_of(tensor).shape, type_of(tensor).strides))
        self.extents, self.strides = (shape[along], shape[1 - along]), (strides[along], strides[1 - along])
        self.held = [self.code.variable(constant(0, self.source.dtype)) for _ in self.elements()]

    def elements(self) -> Iterator[tuple[Value, Value, Value]]:
        """This thread's: a term, a place, and whether there is one. Neighbouring threads take neighbours in memory."""
        code, count = self.code, self.depth * self.staged.width
        for start in range(0, count, code.threads):
            element = code.apply("add", code.thread, start)
            exists = TRUE if start + code.threads <= count else code.apply("lt", element, count)
            fast = self.depth if self.strides[0] == 1 else self.staged.width
            low, high = code.binary("urem", element, fast), code.binary("udiv", element, fast)
            yield (low, high, exists) if self.strides[0] == 1 else (high, low, exists)

    def fetch(self, first_term: Value) -> None:
        """Past an edge it reads the first element instead, so that no load stands behind a branch."""
        code, size = self.code, self.entry.size
        for held, (term, place, exists) in zip(self.held, self.elements(), strict=True):
            at = [code.cast(code.apply("add", *pair), DType.I64) for pair in ((first_term, term), (self.first, place))]
            inside = code.all_of(exists, *(code.apply("lt", k, size(n)) for k, n in zip(at, self.extents, strict=True)))
            offset = code.apply("add", *(code.apply("mul", k, size(n)) for k, n in zip(at, self.strides, strict=True)))
            (value,) = code.load(code.element(self.source, code.apply("select", inside, offset, 0)))
            code.set(held, code.apply("select", inside, value, 0.0))

    def stage(self) -> None:
        code = self.code
        for held, (term, place, exists) in zip(self.held, self.elements(), strict=True):
            value = code.get(held)
            if self.tf32:
                value = code.bitcast(Value(code.call("llvm.nvvm.f2tf32.rna", "i32", [value]), DType.I32), DType.F32)
            with code.when(exists):
                code.store(self.staged.at(code, term, place), [value])


class _Threads:
    """Each thread sums up to 4 rows by 4 columns with fused multiply-adds."""

    step = 4
    padding = _PADDING // 2

    def __init__(self, code: Thread, rows: int, columns: int, dtype: DType) -> None:
        self.code, across = code, columns // 4
        height = max(rows * across // code.threads, 1)
        row = code.apply("mul", code.binary("udiv", code.thread, across), height)
        self.row, self.column = (
            code.binary("urem", row, rows),
            code.apply("mul", code.binary("urem", code.thread, across), 4),
        )
        self.is_needed = code.apply("lt", row, rows)
        self.runs = [
            _Run(code.apply("add", self.row, k), self.column, [code.variable(constant(0, dtype)) for _ in range(4)])
            for k in range(height)
        ]

    def line(self, staged: _Slice, term: Value, first: Value, count: int) -> list[Value]:
        code, step = self.code, min(count, alignment.VECTOR_BYTES // staged.pointer.dtype.itemsize)
        places = (code.apply("add", first, k) for k in range(0, count, step))
        return [value for place in places for value in code.load(staged.at(code, term, place), step)]

    def multiply(self, left: _Slice, right: _Slice, first: Value) -> None:
        code = self.code
        for term in (code.apply("add", first, k) for k in range(self.step)):
            columns = self.line(right, term, self.column, 4)
            for run, factor in zip(self.runs, self.line(left, term, self.row, len(self.runs)), strict=True):
                for total, other in zip(run.sums, columns, strict=True):
                    code.set(total, code.apply("fma", factor, other, code.get(total)))


class _Warps:
    """Each warp sums 16 rows by some eights of columns on the tensor cores, in the layout of PTX's mma.m16n8k8."""

    step = 8
    padding = _PADDING

    def __init__(self, code: Thread, rows: int, columns: int, dtype: DType) -> None:
        self.code, warp, down = code, code.binary("udiv", code.thread, WARP), rows // 16
        count = max(columns * down * WARP // (8 * code.threads), 1)
        group, self.member = code.binary("udiv", code.warp_lane, 4), code.binary("urem", code.warp_lane, 4)
        first = code.apply("mul", code.binary("udiv", warp, down), 8 * count)
        self.is_needed = code.apply("lt", first, columns)
        top = code.apply("add", code.apply("mul", code.binary("urem", warp, down), 16), group)
        self.rows = [top, code.apply("add", top, 8)]
        starts = [code.apply("add", code.binary("urem", first, columns), 8 * k) for k in range(count)]
        self.columns = [code.apply("add", start, group) for start in starts]
        own = code.apply("mul", self.member, 2)
        self.runs = [
            _Run(row, code.apply("add", start, own), [code.variable(constant(0, dtype)) for _ in range(2)])
            for start in starts
            for row in self.rows
        ]

    def multiply(self, left: _Slice, right: _Slice, first: Value) -> None:
        code = self.code
        terms = [code.apply("add", code.apply("add", first, self.member), k) for k in (0, 4)]

        def fragment(staged: _Slice, places: Sequence[Value]) -> list[Value]:
            return [code.bitcast(code.load(staged.at(code, k, at))[0], DType.I32) for k in terms for at in places]

        rows, type = fragment(left, self.rows), "{float, float, float, float}"
        for column, upper, lower in zip(self.columns, self.runs[::2], self.runs[1::2], strict=True):
            sums = [*upper.sums, *lower.sums]
            result = code.call(_MMA, type, [*rows, *fragment(right, [column]), *map(code.get, sums)])
            for k, total in enumerate(sums):
                code.set(total, code.value(f"extractvalue {type} {result}, {k}", DType.F32))


def emit(entry: Entry, op: ProductOp, scratch: Pointer, allows_tf32: bool) -> None:
    code, plan, type = entry.code, ProductPlan.of(op), type_of(op.result)
    (panel,), tf32 = plan.panels, allows_tf32 and plan.tensor_cores
    kind = _Warps if tf32 else _Threads
    left = _Slice(scratch._replace(dtype=type.dtype), panel.rows, panel.rows + kind.padding)
    right = _Slice(left.at(code, i32(plan.depth), i32(0)), panel.columns, panel.columns + kind.padding)

    def count(size: Size) -> Value:
        return i32(size) if isinstance(size, int) else code.cast(entry.size(size), DType.I32)

    with (
        code.loop(i32(0), count(type.shape[0]), panel.rows) as top,
        code.loop(i32(0), count(type.shape[1]), panel.columns) as side,
    ):
        factors = _Factor(entry, op, 1, top, left, tf32), _Factor(entry, op, 0, side, right, tf32)
        workers = kind(code, panel.rows, panel.columns, type.dtype)
        for factor in factors:
            factor.fetch(i32(0))
        terms = type_of(op.right).shape[0]
        with code.loop(i32(0), count(terms), plan.depth) as first:
            for factor in factors:
                factor.stage()
            code.barrier()
            for factor in () if isinstance(terms, int) and terms <= plan.depth else factors:
                factor.fetch(code.apply("add", first, plan.depth))
            with code.loop(i32(0), i32(plan.depth), kind.step) as term:
                workers.multiply(left, right, term)
            code.barrier()
        with code.when(workers.is_needed):
            for run in workers.runs:
                _store(entry, op, code.apply("add", top, run.row), code.apply("add", side, run.column), run.sums)


def _store(entry: Entry, op: ProductOp, row: Value, column: Value, sums: Sequence[Variable]) -> None:
    """A sum over the tile's rows is a part of a result that all blocks add to."""
    code, type, result = entry.code, type_of(op.result), entry.pointers[op.result]
    rows, columns = type.shape
    at = entry.index(row, rows), entry.index(code.binary("udiv", column, len(sums)), columns) * len(sums)
    base, distances = type.offset(at), set(range(len(sums)))
    is_vector = columns % len(sums) == 0 and (ProductPlan.of(op).vectors or not op.sums_rows)
    for chunk in entry.chunks(result, base, distances) if is_vector else [range(k, k + 1) for k in distances]:
        margins = rows - 1 - at[0], columns - 1 - at[1] - chunk.start
        with code.when(code.all_of(*(code.apply("ge", entry.size(margin), 0) for margin in margins))):
            values = [code.get(sums[k]) for k in chunk]
            if op.addend is not None:
                offsets = (entry.scaled(type_of(op.addend).offset((at[0], at[1] + k))) for k in chunk)
                addends = (code.load(code.element(entry.pointers[op.addend], entry.size(each))) for each in offsets)
                values = [code.apply("add", value, addend) for value, (addend,) in zip(values, addends, strict=True)]
            address = code.element(result, entry.size(base + chunk.start))
            if op.sums_rows:
                atomics.reduce(code, "add", address, values)
            else:
                code.store(address, values)
