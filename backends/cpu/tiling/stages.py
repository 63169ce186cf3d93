"""Which nests and matrix products can run on a few rows at a time, and what each becomes in a tile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from kcompile.backends.cpu import tuning
from kcompile.dialects import host, launches, loops, primitives, sizes
from kcompile.dialects.queries import captured, runs_on
from kcompile.dialects.sizes import Size
from kcompile.dialects.syntax import Number
from kcompile.dialects.tiles import ProductOp, holds_rows, is_product
from kcompile.dialects.types import DType, TensorType, type_of
from kcompile.nests import build
from kcompile.nests.nest import Nest, Result, Update
from kcompile.nests.reader import read_nest
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import Fold, Node, Read, Scan, Var
from kcompile.nests.writer import write_nest


@dataclass
class Tile:
    """A body while it is being written. `local` has the tile's rows of each tensor that an earlier stage made."""

    start: Size
    rows: Size
    block: Block
    local: dict[SSAValue, SSAValue]

    def type(self, whole: TensorType) -> TensorType:
        return TensorType.of(whole.dtype, (self.rows, *whole.shape[1:]), whole.device, whole.strides)


@dataclass(eq=False)
class Stage:
    op: Operation
    extent: Size
    """How many rows there are in all."""
    reads: dict[SSAValue, bool]
    """For each tensor that it needs, whether a row of the stage needs only the same row of that."""
    totals: dict[SSAValue, tuple[str, SSAValue | Number | None]]
    """The combiner and the start of each result that is complete only after the last row. The others hold rows."""
    write: Callable[[Tile], Operation]


class _Matrix(NamedTuple):
    """An operand of a product, as a part of `base`. `along` is the dimension that runs over the rows, if one does."""

    value: SSAValue
    base: SSAValue
    offset: Size
    type: TensorType
    along: int | None

    @property
    def stays_in_its_row(self) -> bool:
        base = type_of(self.base)
        if self.along is None or not holds_rows(base, self.type.shape[self.along]):
            return False
        across = 1 - self.along
        last = self.offset + (self.type.shape[across] - 1) * self.type.strides[across]
        return self.type.strides[self.along] == base.strides[0] and sizes.within(last, base.strides[0])

    def in_tile(self, tile: Tile) -> SSAValue:
        if self.along is None:
            return self.value
        shape, base, offset = list(self.type.shape), tile.local.get(self.base, self.base), self.offset
        shape[self.along] = tile.rows
        offset += tile.start * self.type.strides[self.along] if base is self.base else 0
        type = TensorType.of(self.type.dtype, shape, self.type.device, self.type.strides)
        if offset == 0 and type == base.type:
            return base
        tile.block.add_op(view := launches.ViewOp(base, offset, type))
        return view.result


def _matrix(value: SSAValue, along: int | None, type: TensorType | None = None) -> _Matrix:
    base = value
    offset: Size = 0
    while isinstance(view := base.owner, launches.ViewOp):
        base, offset = view.base, offset + view.offset
    return _Matrix(value, base, offset, type or type_of(value), along)


def _broadcast(type: TensorType, shape: tuple[Size, ...]) -> TensorType:
    strides = [0 if size == 1 else stride for size, stride in zip(type.shape, type.strides, strict=True)]
    return TensorType.of(type.dtype, shape, type.device, [0, 0, *strides][-2:])


def product_stage(op: Operation, hints: Mapping[str, int], device: str = "cpu") -> Stage | None:
    """Many rows times a small weight, or two factors of many rows each that sum to a small matrix."""
    if not is_product(op) or not runs_on(op, device):
        return None
    *addend, left, right = op.operands
    types, result = [type_of(value) for value in (*op.operands, *op.results)], type_of(op.results[0])
    if {(type.dtype, type.layout) for type in types} not in ({(DType.F32, "strided")}, {(DType.F64, "strided")}):
        return None

    def is_long(rows: Size, *others: Size) -> bool:
        if not all(isinstance(size, int) and 1 < size <= tuning.WIDEST_TILED_ROW for size in others):
            return False
        is_small = sizes.estimate(sizes.product(others), {}) * result.dtype.itemsize <= tuning.largest_weight()
        return is_small and sizes.estimate(rows, hints) >= tuning.fewest_tiled_rows()

    (rows, columns), inner = result.shape, type_of(right).shape[0]
    sums_rows = is_long(inner, rows, columns) and sizes.estimate(inner, hints) > sizes.estimate(rows, hints)
    if sums_rows and not addend and type_of(right).strides[1] == 1:
        operands = [_matrix(left, 1), _matrix(right, 0)]
    elif is_long(rows, inner, columns):
        sums_rows, operands = False, [_matrix(left, 0), _matrix(right, None)]
        operands += [_matrix(value, 0, _broadcast(type_of(value), result.shape)) for value in addend]
    else:
        return None
    if result.strides != (columns, 1) or any(each.type.strides[1] != 1 for each in operands[1 + (not sums_rows) :]):
        return None

    def write(tile: Tile) -> Operation:
        return ProductOp.of([each.in_tile(tile) for each in operands], result if sums_rows else tile.type(result))

    reads = {} if sums_rows else {right: False}
    for each in operands:
        reads[each.base] = reads.get(each.base, True) and each.stays_in_its_row
    totals: dict[SSAValue, tuple[str, SSAValue | Number | None]] = {op.results[0]: ("add", 0.0)} if sums_rows else {}
    return Stage(op, inner if sums_rows else rows, reads, totals, write)


def nest_stage(op: loops.NestOp, nest: Nest, hints: Mapping[str, int], device: str = "cpu") -> Stage | None:
    """A nest with one outer loop, each of whose results either has a row for each iteration or accumulates."""
    outer, nodes = {update.loops[0] if update.loops else None for update in nest.updates}, nest.nodes()
    if len(outer) != 1 or (row := outer.pop()) is None or not runs_on(op, device):
        return None
    if any(isinstance(node, Fold | Scan) and node.variable is row for node in nodes):
        return None
    reads = {value: isinstance(value.type, TensorType) for value in captured(op)}
    for node in nodes:
        if isinstance(node, Read):
            reads[node.tensor] &= node.coordinates[:1] == (row,)
    totals: dict[SSAValue, tuple[str, SSAValue | Number | None]] = {}
    for value, result in zip(op.results, nest.results, strict=True):
        if isinstance(result.init, SSAValue):
            reads[result.init] = False
        if _accumulates(result, row, hints):
            totals[value] = result.combiner, result.init
        elif isinstance(result.init, SSAValue) or not holds_rows(result.type, row.extent):
            return None
        elif any(update.coordinates[0] is not row for update in result.updates):
            return None
    return Stage(
        op, row.extent, reads, totals, functools.partial(_nest_in_tile, nest, row, [*map(totals.get, op.results)])
    )


def _accumulates(result: Result, row: Var, hints: Mapping[str, int]) -> bool:
    """Whether each thread can afford a copy of the result, to combine its rows into."""
    if result.combiner == "set" or result.type.dtype.is_half or not result.type.is_dense:
        return False
    terms = sum(sizes.product(loop.extent for loop in update.loops) for update in result.updates)
    is_dense = sizes.estimate(result.type.numel, hints) <= tuning.MOST_ROWS_PER_KEY * sizes.estimate(terms, hints)
    return is_dense and not any(row in update.coordinates for update in result.updates)


def _nest_in_tile(nest: Nest, row: Var, totals: list[object], tile: Tile) -> Operation:
    own = Var(tile.rows, 0)

    def hook(node: Node) -> Node | None:
        if not isinstance(node, Read) or node.tensor not in tile.local:
            return None
        at = (own, *map(rewrite.size, node.coordinates[1:]))
        return build.read(tile.local[node.tensor], at, rewrite(node.mask))

    rewrite = Rewrite({row: tile.start + own}, hook=hook)

    def moved(update: Update) -> Update:
        return rewrite.update(update, (own, *update.loops[1:]))

    results = []
    for result, total in zip(nest.results, totals, strict=True):
        updates = [*map(moved, result.updates)]
        if total:
            results.append(
                replace(result, updates=updates, init=primitives.identity(result.combiner, result.type.dtype))
            )
        else:
            updates = [replace(update, coordinates=(own, *update.coordinates[1:])) for update in updates]
            results.append(replace(result, updates=updates, type=tile.type(result.type)))
    return write_nest(Nest(results, [*map(moved, nest.checks)], nest.line))


def follows_a_product(op: loops.NestOp, nest: Nest) -> bool:
    """Before fusion: whether a scatter's rows come from a product's, row by row, so that they can share its tiles."""
    hints = host.hints_around(op)
    scatter = nest_stage(op, nest, hints)
    if scatter is None:
        return False
    (update, *_), pending, seen = nest.updates, [scatter], {op}
    scattered = sizes.estimate(sizes.product(loop.extent for loop in update.loops[1:]), hints)
    while pending:
        for value, is_in_step in pending.pop().reads.items():
            source = value.owner
            if not is_in_step or source in seen or source.parent is not op.parent:
                continue
            if not isinstance(value.type, TensorType) or not holds_rows(value.type, scatter.extent):
                continue
            if isinstance(source, loops.NestOp):
                seen.add(source)
                stage = nest_stage(source, read_nest(source), hints)
                pending += [stage] if stage and not stage.totals else []
            elif isinstance(source, Operation) and (stage := product_stage(source, hints)) and not stage.totals:
                if scattered <= tuning.SCATTERED_PER_COLUMN * sizes.estimate(value.type.shape[1], hints):
                    return True
    return False
