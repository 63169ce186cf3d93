"""Turns each `tensor` and `scatter` op into a `loops.nest`, and leaves all fusing to the next pass.

Nearly every op becomes a map: one update that sets each element. A reduction is a map whose element is a fold.
A scatter, and the insertion of a small piece, start from their base, so that they can later take over its buffer.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from kcompile.dialects import host, primitives, scatter, sizes, tensor
from kcompile.dialects.accesses import Access, broadcast, ravel, unravel
from kcompile.dialects.queries import outermost
from kcompile.dialects.sizes import Size, Slot
from kcompile.dialects.syntax import line_of
from kcompile.dialects.types import DType, TensorType, type_of
from kcompile.nests import build
from kcompile.nests.drafts import draft_nest
from kcompile.nests.nest import Nest, Result, Update, variables
from kcompile.nests.reader import evaluate
from kcompile.nests.rewriting import guarded, shared_variables
from kcompile.nests.runs import Run
from kcompile.nests.scalars import FALSE, TRUE, Node, Var, at_line
from kcompile.nests.writer import write_nest

# A scan with fewer rows than this cannot occupy a GPU's block, so it is cut into chunks once it has several.
_FEW_ROWS = 32
_CHUNK = 1024
_LONG_SCAN = 16 * _CHUNK
_MOST_CHOICES = 64  # A longer concatenation is stored: as a map, splitting its loops takes quadratic time.
_FEW_UPDATES = 16  # With fewer than one update for so many elements, a copy in f32 would be most of the work.


@dataclass(frozen=True)
class _Cursor:
    """Where the nests of one op go."""

    before: Operation
    hints: Mapping[str, int]
    write: Callable[[Nest], Operation]

    def emit(self, result: Result) -> SSAValue:
        assert self.before.parent is not None
        self.before.parent.insert_op_before(op := self.write(Nest([result])), self.before)
        return op.results[0]

    def estimate(self, size: Size) -> int:
        return sizes.estimate(size, self.hints)


def _points(extents: Sequence[Size]) -> tuple[tuple[Var, ...], tuple[Size, ...]]:
    """Loops over these extents, and a coordinate for each extent. All nests share them, and so share their sums."""
    loops = shared_variables(*extents)
    remaining = iter(loops)
    return loops, tuple([0 if extent == 1 else next(remaining) for extent in extents])


def _tabulate(type: TensorType, element: Callable[[Sequence[Size]], Node]) -> Result:
    loops, at = _points(type.shape)
    return Result(type, [Update(loops, at, element(at))])


def _coordinates(access: Access, values: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(
        values[size.position]
        if isinstance(size, Slot)
        else sizes.substitute(size, lambda atom: values[atom.position] if isinstance(atom, Slot) else atom)
        for size in access.at
    )


def _read(access: Access, values: Sequence[Size], mask: Node = TRUE) -> Node:
    return build.read(access.tensor, _coordinates(access, values), mask)


def _all(conditions: Sequence[Node]) -> Node:
    return functools.reduce(operator.and_, conditions, TRUE)


def _map(op: tensor.MapOp, cursor: _Cursor) -> Result:
    def element(at: Sequence[Size]) -> Node:
        reads = [build.read(operand, broadcast(at, type_of(operand).shape)) for operand in op.operands]
        return evaluate(op.body.block, reads)

    return _tabulate(op.type, element)


def _iota(op: tensor.IotaOp, cursor: _Cursor) -> Result:
    return _tabulate(op.type, lambda at: build.index(at[op.dimension.data]))


def _view(op: tensor.ViewOp, cursor: _Cursor) -> Result:
    def element(at: Sequence[Size]) -> Node:
        coordinates = _coordinates(op.access, at)
        if op.fill is None:
            return build.read(op.source, coordinates)
        inside = _all([*map(build.in_range, coordinates, type_of(op.source).shape)])
        return build.select(inside, build.read(op.source, coordinates, inside), op.fill.data)

    return _tabulate(op.type, element)


def _reshaped(at: Sequence[Size], shape: Sequence[Size], source: Sequence[Size]) -> tuple[Size, ...]:
    """Runs of dimensions with the same product are reshaped apart, which keeps the others free of division."""
    for ours in range(1, len(shape)):
        for theirs in range(1, len(source)):
            if sizes.product(shape[:ours]) == sizes.product(source[:theirs]):
                leading = unravel(ravel(at[:ours], shape[:ours]), source[:theirs])
                return (*leading, *_reshaped(at[ours:], shape[ours:], source[theirs:]))
    return unravel(ravel(at, shape), source)


def _reshape(op: tensor.ReshapeOp, cursor: _Cursor) -> Result:
    source = type_of(op.source).shape
    return _tabulate(op.type, lambda at: build.read(op.source, _reshaped(at, op.type.shape, source)))


def _concat(op: tensor.ConcatOp, cursor: _Cursor) -> Result:
    along = op.dimension.data
    if len(op.operands) > _MOST_CHOICES:
        return _piece_by_piece(op)

    def element(at: Sequence[Size]) -> Node:
        start: Size = 0
        choices = []
        for piece in op.operands:
            length = type_of(piece).shape[along]
            inside = build.in_range(at[along] - start, length) if length != 0 else FALSE
            value = build.read(piece, (*at[:along], at[along] - start, *at[along + 1 :]), inside)
            start += length
            choices.append((build.non_negative(start - 1 - at[along]), value))
        chosen = choices.pop()[1]
        for is_before_end, value in reversed(choices):
            chosen = build.select(is_before_end, value, chosen)
        return chosen

    return _tabulate(op.type, element)


def _piece_by_piece(op: tensor.ConcatOp) -> Result:
    along, updates = op.dimension.data, []
    start: Size = 0
    for piece in op.operands:
        if (type := type_of(piece)).shape[along] != 0:
            at = variables(type.shape)
            updates.append(Update(at, (*at[:along], at[along] + start, *at[along + 1 :]), build.read(piece, at)))
            start += type.shape[along]
    return Result(op.type, updates)


def _insert(op: tensor.InsertOp, cursor: _Cursor) -> Result:
    piece, slices = type_of(op.piece), list(zip(op.starts.data, op.steps.data, strict=True))
    if 2 * cursor.estimate(piece.numel) < cursor.estimate(op.type.numel):
        region = variables(piece.shape)
        places = tuple(start + variable * step for variable, (start, step) in zip(region, slices, strict=True))
        updates = [Update(region, places, build.read(op.piece, region))] if piece.numel != 0 else []
        return Result(op.type, updates, "set", op.base)

    def element(at: Sequence[Size]) -> Node:
        conditions, coordinates = [], []
        for variable, (start, step), length in zip(at, slices, piece.shape, strict=True):
            offset = variable - start
            conditions += [build.in_range(offset // step, length), build.non_negative(-(offset % step))]
            coordinates.append(offset // step)
        inside = _all(conditions)
        return build.select(inside, build.read(op.piece, coordinates, inside), build.read(op.base, at))

    return _tabulate(op.type, element)


def _reduce(op: tensor.ReduceOp, cursor: _Cursor) -> Result:
    source, dtype = type_of(op.source), op.type.dtype
    order = sorted(op.dimensions, key=lambda dimension: (-cursor.estimate(source.strides[dimension]), dimension))
    _, point = _points([*op.type.shape, *(source.shape[dimension] for dimension in order)])
    folded = dict(zip(order, point[op.type.rank :], strict=True))

    def element(at: Sequence[Size]) -> Node:
        kept = iter(at if len(at) < source.rank else (v for dimension, v in enumerate(at) if dimension not in folded))
        value = build.read(op.source, [folded[dim] if dim in folded else next(kept) for dim in range(source.rank)])
        value = build.cast(build.cast(value, dtype), DType.F32 if dtype.is_half else dtype)
        for variable in reversed(folded.values()):
            value = build.fold(op.combiner.data, variable, value) if isinstance(variable, Var) else value
        return build.cast(value, dtype)

    return _tabulate(op.type, element)


def _running(
    cursor: _Cursor, combiner: str, element: Callable[[Sequence[Size]], Node], type: TensorType, along: int
) -> Result:
    """The scan of `element`. A long one scans the totals of its chunks first, so that chunks can run in parallel."""
    length, rows = type.shape[along], variables(type.shape[:along] + type.shape[along + 1 :])

    def place(position: Size) -> tuple[Size, ...]:
        return (*rows[:along], position, *rows[along:])

    if cursor.estimate(length) < _LONG_SCAN or cursor.estimate(type.numel) >= _FEW_ROWS * cursor.estimate(length):
        step = Var(length)
        value = build.scan(combiner, step, element(place(step)))
        return Result(type, [Update((*rows, step), place(step), build.cast(value, type.dtype))])

    chunk, step = Var(sizes.ceil_divide(length, _CHUNK)), Var(_CHUNK)
    position = chunk * _CHUNK + step
    exists = build.non_negative(length - 1 - position)
    value = guarded(element(place(position)), exists)
    identity = primitives.identity(combiner, value.dtype)
    value = build.select(exists, value, identity)
    chunked = TensorType.of(value.dtype, (*type.shape[:along], chunk.extent, *type.shape[along + 1 :]), type.device)
    totals = cursor.emit(Result(chunked, [Update((*rows, chunk), place(chunk), build.fold(combiner, step, value))]))
    carried = cursor.emit(_running(cursor, combiner, lambda at: build.read(totals, at), chunked, along))
    follows = build.non_negative(chunk - 1)
    before = build.select(follows, build.read(carried, place(chunk - 1), follows), identity)
    total = build.cast(build.apply(combiner, before, build.scan(combiner, step, value)), type.dtype)
    return Result(type, [Update((*rows, chunk, step), place(position), total, exists)])


def _scan(op: tensor.ScanOp, cursor: _Cursor) -> Result:
    combiner, dtype = op.combiner.data, op.type.dtype
    wide = DType.F32 if dtype.is_half else DType.F64 if dtype.is_float and combiner in ("add", "mul") else dtype

    def element(at: Sequence[Size]) -> Node:
        return build.cast(build.cast(build.read(op.source, at), dtype), wide)

    return _running(cursor, combiner, element, op.type, op.dimension.data)


def _looked_up(indexing: scatter.Indexing, at: Sequence[Size]) -> tuple[list[Size], Node]:
    """The value of every slot at one point of the domain, and the mask there."""
    mask = _read(indexing.mask, at) if indexing.mask else TRUE
    found = [build.bound(_read(index, at), size, mode, mask) for index, size, mode in indexing.lookups]
    return [*at, *found], mask


def _selects_nothing(indexing: scatter.Indexing) -> bool:
    """An index that is known to be in range cannot exist for an empty dimension, whatever its count is called."""
    return any(size == 0 and mode == "given" for _, size, mode in indexing.lookups)


def _gather(op: scatter.GatherOp, cursor: _Cursor) -> Result:
    indexing = op.indexing
    if _selects_nothing(indexing):
        return Result(op.type, [], "set", 0)

    def element(at: Sequence[Size]) -> Node:
        values, mask = _looked_up(indexing, at)
        return build.select(mask, _read(indexing.data[0], values, mask), 0)

    return _tabulate(op.type, element)


def _update(op: scatter.UpdateOp, cursor: _Cursor) -> Result:
    indexing = op.indexing
    (base, source), (domain, point) = indexing.data, _points(indexing.domain)
    if 0 in indexing.domain or _selects_nothing(indexing):
        return Result(op.type, [], op.combiner.data, base.tensor)
    values, mask = _looked_up(indexing, point)
    at, value, combiner = _coordinates(base, values), _read(source, values, mask), op.combiner.data
    # Halves accumulate in an f32 copy, unless so few are updated that the copy would be most of the work.
    is_sparse = _FEW_UPDATES * cursor.estimate(sizes.product(indexing.domain)) < cursor.estimate(op.type.numel)
    if not op.type.dtype.is_half or combiner == "set" or is_sparse:
        return Result(op.type, [Update(domain, at, value, mask)], combiner, base.tensor)
    wide = TensorType.of(DType.F32, op.type.shape, op.type.device)
    update = Update(domain, at, build.cast(value, DType.F32), mask)
    return _converted(
        cursor.emit(Result(wide, [update], combiner, cursor.emit(_converted(base.tensor, wide)))), op.type
    )


def _converted(tensor: SSAValue, type: TensorType) -> Result:
    return _tabulate(type, lambda at: build.cast(build.read(tensor, at), type.dtype))


def _nonzero(op: scatter.NonzeroOp, cursor: _Cursor) -> Result:
    mask = type_of(op.mask)
    if mask.numel == 0:
        return Result(op.type, [], "set", 0)
    # Flattened in a nest of its own, where its bounds can be proven. Fusion inlines it.
    row = TensorType.of(mask.dtype, [mask.numel], mask.device)
    flattened = cursor.emit(_tabulate(row, lambda at: build.read(op.mask, unravel(at[0], mask.shape))))

    def selected(at: Sequence[Size]) -> Node:
        return build.read(flattened, at)

    flat = TensorType.of(DType.I64, [mask.numel], mask.device)
    counts = cursor.emit(_running(cursor, "add", lambda at: build.cast(selected(at), DType.I64), flat, 0))
    position = Var(mask.numel)
    # Checked, because the size comes from elsewhere in the program.
    place = build.bound(build.read(counts, [position]) - 1, op.type.shape[0], "raise", selected([position]))
    return Result(op.type, [Update((position,), (place,), build.index(position), selected([position]))])


def _spmm(op: scatter.SpmmOp, cursor: _Cursor) -> Result:
    """A CSR row is a fold, so the product is a map. COO entries come in any order, and scatter."""
    assert isinstance(op.matrix.owner, scatter.SparseOp)
    values, *indices = op.matrix.owner.operands
    (rows, columns), count, dtype = type_of(op.matrix).shape, type_of(values).shape[0], op.type.dtype
    wide, combiner = DType.F32 if dtype.is_half else dtype, op.combiner.data

    def term(entry: Size, column: Node, feature: Size) -> Node:
        element = build.read(op.dense, [build.bound(column, columns), feature])
        return build.cast(build.read(values, [entry]), wide) * build.cast(element, wide)

    def of_row(at: Sequence[Size]) -> Node:
        run = Run.of_row(indices[0], at[0], count)
        total = run.fold(combiner, lambda entry: term(entry, build.read(indices[1], [entry]), at[1]))
        return build.cast(total if combiner == "add" else build.select(run.length > 0, total, 0), dtype)

    if type_of(op.matrix).layout == "sparse_csr":
        return _tabulate(op.type, of_row)
    entry, feature = variables([count, op.type.shape[1]])
    row, column = (build.read(indices[0], [dimension, entry]) for dimension in range(2))
    update = Update((entry, feature), (build.bound(row, rows), feature), term(entry, column, feature))
    type = op.type if wide is dtype else TensorType.of(wide, op.type.shape, op.type.device)
    totals = Result(type, [update] if count != 0 else [], "add", 0)
    return totals if wide is dtype else _converted(cursor.emit(totals), op.type)


_LOWERINGS: dict[type[Operation], Callable[[Any, _Cursor], Result]] = {
    tensor.MapOp: _map,
    tensor.IotaOp: _iota,
    tensor.ViewOp: _view,
    tensor.ReshapeOp: _reshape,
    tensor.ConcatOp: _concat,
    tensor.InsertOp: _insert,
    tensor.ReduceOp: _reduce,
    tensor.ScanOp: _scan,
    scatter.GatherOp: _gather,
    scatter.UpdateOp: _update,
    scatter.NonzeroOp: _nonzero,
    scatter.SpmmOp: _spmm,
}


@dataclass(frozen=True)
class LowerToLoops(ModulePass):
    name = "lower-to-loops"

    drafts: bool = False
    """Whether the nests may stay graphs, as `nests/drafts.py` describes."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            hints = function.hints if isinstance(function, host.FuncOp) else {}
            for inner in outermost(function, tensor.TensorOp):
                _lower(inner, _Cursor(inner, hints, draft_nest if self.drafts else write_nest))
        for sparse in outermost(op, scatter.SparseOp):
            if not sparse.result.uses:
                Rewriter.erase_op(sparse)


def _lower(op: tensor.TensorOp, cursor: _Cursor) -> None:
    with at_line(line_of(op)):
        # A scatter into an empty tensor still has indices to refuse.
        is_empty = 0 in op.type.shape and not isinstance(op, scatter.UpdateOp)
        value = cursor.emit(Result(op.type, [], "set", 0) if is_empty else _LOWERINGS[type(op)](op, cursor))
    op.results[0].replace_all_uses_with(value)
    Rewriter.erase_op(op)
