"""Gathers and scatters. Each takes the indices that eager takes: only `x[i]`, take, put and index_fill wrap."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kcompile.dialects import primitives, scalars, sizes, tensor
from kcompile.dialects.accesses import broadcast, unravel
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.nests.build import apply, cast, select
from kcompile.nests.scalars import Node
from kcompile.ops.builder import At, Domain, Scalar, Tensor, common_shape, replaced, scalar, widened
from kcompile.ops.formulas import unequal
from kcompile.ops.pointwise import as_tensor, where
from kcompile.ops.table import Call, axis, decline_unless, lowers

_COMBINERS = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}
_MASKS = (DType.BOOL, DType.U8)

_Target = Callable[[Domain], At]
"""Adds the lookups of a scatter to its domain, and gives the coordinates that it writes."""


def _ranked(b: Call, x: Tensor) -> Tensor:
    """These ops treat a 0-dim tensor as a row of one element."""
    return x if x.rank else b.reshape(x, [1])


# ---- along one dimension, with an index for each element


@lowers("gather", probed=True)
def _gather(b: Call, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if index.numel == 0:
        return b.full(b.shape, 0, x.dtype)
    x, index = _ranked(b, x), _ranked(b, index)
    dim, domain = axis(dim, x.rank), Domain(index.shape)
    return b.gather(domain, x, replaced(domain.at, dim, domain.look(index, domain.at, x.shape[dim])))


def _repeated(index: Tensor) -> set[int]:
    """The dimensions along which the index is an expansion, and so does not change."""
    op = index.value.owner
    return {*range(index.rank)} - scalars.slots(op.at.data) if isinstance(op, tensor.ViewOp) else set()


def _reduced_into(
    b: Call,
    base: Tensor,
    source: Tensor,
    shape: At,
    target: _Target,
    uniform: set[int],
    reduction: str,
    include_self: bool,
) -> Tensor:
    """Scatters `source` over a domain of this shape. Along the `uniform` dimensions all elements are hit alike."""
    combiner, wide = _COMBINERS[reduction], widened(base.dtype) if reduction == "mean" else base.dtype
    start = b.cast(base, wide) if include_self else b.full(base.shape, primitives.identity(combiner, wide), wide)
    domain = Domain(shape)
    total = b.update(combiner, domain, start, target(domain), source, domain.at[: source.rank])
    if include_self and reduction != "mean":
        return total

    def collapsed(shape: At) -> At:
        return [1 if dim in uniform else size for dim, size in enumerate(shape)]

    domain = Domain(collapsed(shape))
    zeros, one = b.full(collapsed(base.shape), 0, DType.I64), b.full([], 1, DType.I64)
    hits = b.update("add", domain, zeros, target(domain), one, ())

    def element(total: Node, hits: Node, base: Node) -> Node:
        if reduction == "mean":
            count = apply("max", hits + int(include_self), 1)
            is_float = base.dtype.is_float
            total = total / cast(count, wide) if is_float else apply("floordiv", cast(total, DType.I64), count)
        return select(hits > 0, cast(total, base.dtype), base)

    return b.map(element, total, hits, base)


@lowers("scatter_reduce.two", probed=True)
def _scatter_reduce(
    b: Call, base: Tensor, dim: int, index: Tensor, source: Tensor | Scalar, reduction: str | None, include_self: bool
) -> Tensor:
    if index.numel == 0:
        return base
    base, index = _ranked(b, base), _ranked(b, index)
    dim = axis(dim, base.rank)
    source = _ranked(b, source) if isinstance(source, Tensor) else b.full([], source, base.dtype)
    for other, length in enumerate(index.shape):
        if source.rank:
            b.expect(
                source.shape[other], "ge", length, f"in dimension {other} the source has {{0}} and the index {{1}}"
            )
        if other != dim:
            b.expect(base.shape[other], "ge", length, f"in dimension {other} the input has {{0}} and the index {{1}}")

    def target(domain: Domain) -> At:
        return replaced(domain.at, dim, domain.look(index, domain.at, base.shape[dim]))

    if reduction is None:
        domain = Domain(index.shape)
        return b.update("set", domain, base, target(domain), source, domain.at[: source.rank])
    uniform = {other for other in _repeated(index) - {dim} if index.shape[other] == base.shape[other]}
    return _reduced_into(b, base, source, index.shape, target, uniform, reduction, include_self)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce", probed=True)
def _scatter(
    b: Call, base: Tensor, dim: int, index: Tensor, source: Tensor | Scalar, reduction: str | None = None
) -> Tensor:
    return _scatter_reduce(b, base, dim, index, source, reduction, True)


@lowers("scatter_add", probed=True)
def _scatter_add(b: Call, base: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter_reduce(b, base, dim, index, source, "sum", True)


# ---- along one dimension, with an index for each slice


def _slices(index: Tensor, dim: int, size: Size, mode: str, domain: Domain) -> At:
    return replaced(domain.at, dim, domain.look(index, [domain.at[dim]], size, mode))


@lowers("index_select", probed=True)
def index_select(b: Call, x: Tensor, dim: int, index: Tensor, mode: str = "raise") -> Tensor:
    x, index = _ranked(b, x), _ranked(b, index)
    dim = axis(dim, x.rank)
    domain = Domain(replaced(x.shape, dim, index.numel))
    return b.gather(domain, x, _slices(index, dim, x.shape[dim], mode, domain))


def _slice_source(b: Call, base: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    source = _ranked(b, source)
    if source.rank != base.rank:
        b.refuse(f"the source has {source.rank} dimensions and the input has {base.rank}")
    for other, size in enumerate(replaced(base.shape, dim, index.numel)):
        b.expect(source.shape[other], "eq", size, f"in dimension {other} the source has size {{0}}, not {{1}}")
    return source


@lowers("index_reduce", probed=True)
def index_reduce(
    b: Call, base: Tensor, dim: int, index: Tensor, source: Tensor, reduction: str, include_self: bool = True
) -> Tensor:
    base, index = _ranked(b, base), _ranked(b, index)
    dim = axis(dim, base.rank)
    source = _slice_source(b, base, dim, index, source)
    target = functools.partial(_slices, index, dim, base.shape[dim], "raise")
    return _reduced_into(b, base, source, source.shape, target, {*range(base.rank)} - {dim}, reduction, include_self)


@lowers("index_add", probed=True)
def _index_add(b: Call, base: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Scalar) -> Tensor:
    if alpha != 1:
        source = b.compute(base.dtype, lambda source, alpha: source * alpha, source, alpha)
    return index_reduce(b, base, dim, index, source, "sum")


@lowers("index_copy", probed=True)
def _index_copy(b: Call, base: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    base, index = _ranked(b, base), _ranked(b, index)
    dim = axis(dim, base.rank)
    source = _slice_source(b, base, dim, index, source)
    domain = Domain(source.shape)
    return b.update("set", domain, base, _slices(index, dim, base.shape[dim], "raise", domain), source, domain.at)


@lowers("index_fill.int_Scalar index_fill.int_Tensor", probed=True)
def _index_fill(b: Call, base: Tensor, dim: int, index: Tensor, value: Tensor | Scalar) -> Tensor:
    base, index = _ranked(b, base), _ranked(b, index)
    dim = axis(dim, base.rank)
    domain = Domain(replaced(base.shape, dim, index.numel))
    at = _slices(index, dim, base.shape[dim], "wrap", domain)
    return b.update("set", domain, base, at, as_tensor(b, value, base.dtype), ())


@lowers("embedding")
def _embedding(b: Call, table: Tensor, ids: Tensor, *options: Any) -> Tensor:
    decline_unless(ids.dtype in (DType.I32, DType.I64) and table.rank == 2)
    domain = Domain(b.shape)
    return b.gather(domain, table, (domain.look(ids, domain.at[:-1], table.shape[0]), domain.at[-1]))


@lowers("embedding_dense_backward")
def _embedding_backward(b: Call, grad: Tensor, ids: Tensor, rows: Size, padding: Size, by_frequency: bool) -> Tensor:
    if by_frequency:
        domain = Domain(ids.shape)
        row = domain.look(ids, domain.at, rows)
        counts = b.update("add", domain, b.full([rows], 0, DType.I64), [row], b.full([], 1, DType.I64), ())
        counts = b.reshape(b.gather(domain, counts, [row]), (*ids.shape, 1))
        grad = b.compute(widened(grad.dtype), lambda grad, count: grad / count, grad, counts)
    domain = Domain(grad.shape)
    if padding != -1:
        domain.restrict(b.map(lambda id: unequal(id, scalar(padding, id.dtype)), ids), domain.at[:-1])
    at = (domain.look(ids, domain.at[:-1], rows), domain.at[-1])
    return b.update("add", domain, b.full(b.shape, 0, b.dtype), at, grad, domain.at)


# ---- into the flattened tensor


@lowers("take", probed=True)
def _take(b: Call, x: Tensor, index: Tensor) -> Tensor:
    domain = Domain(index.shape)
    return b.gather(domain, x, unravel(domain.look(index, domain.at, x.numel, "wrap"), x.shape))


@lowers("put", probed=True)
def _put(b: Call, base: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    b.expect(source.numel, "eq", index.numel, "the source has {0} elements and the index has {1}")
    domain = Domain(index.shape)
    at = unravel(domain.look(index, domain.at, base.numel, "wrap"), base.shape)
    return b.update("add" if accumulate else "set", domain, base, at, b.reshape(source, index.shape), domain.at)


# ---- x[i, :, mask]


class _Subscript(NamedTuple):
    """An index into `width` dimensions from `dim` on. Only a mask, as its positions, covers several."""

    positions: Tensor
    dim: int
    width: int
    mode: str


def _layout(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[tuple[Tensor, int, int]], list[int], int]:
    """Each index with its first dimension and width; the other dimensions; how many of those lead the result."""
    placed, dim = [], 0
    for index in indices:
        width = index.rank if index and index.dtype in _MASKS else 1
        if index:
            decline_unless(width and index.dtype in (*_MASKS, DType.I32, DType.I64))
            placed.append((index, dim, width))
        dim += width
    decline_unless(placed and dim <= x.rank)
    covered = [dim + step for _, dim, width in placed for step in range(width)]
    adjacent = covered[-1] - covered[0] + 1 == len(covered)
    return placed, [dim for dim in range(x.rank) if dim not in covered], covered[0] if adjacent else 0


def _subscripts(b: Call, x: Tensor, placed: Sequence[tuple[Tensor, int, int]], count: Size) -> list[_Subscript]:
    """`count` is how many elements the mask selects, if there is one.

    The other indices must then be single, or be known to have that length, as in `x[mask, labels[mask]]`.
    """
    subscripts = []
    for index, dim, width in placed:
        if index.dtype in _MASKS:
            fitting = [(), (1,), *(found.shape for found in b.found_before(index))]
            others = [other for other, place, _ in placed if place != dim]
            decline_unless(all(other.shape in fitting and other.dtype not in _MASKS for other in others))
            _expect_mask_fits(b, x, index, dim)
            subscripts.append(_Subscript(b.positions(b.cast(index, DType.BOOL), count), dim, width, "given"))
        else:
            subscripts.append(_Subscript(index, dim, width, "wrap"))
    return subscripts


def _expect_mask_fits(b: Call, x: Tensor, mask: Tensor, dim: int) -> None:
    for length, size in zip(mask.shape, x.shape[dim:], strict=False):
        b.expect(length, "eq", size, "the mask has size {0} where the tensor has {1}")


def _subscripted(x: Tensor, subscripts: Sequence[_Subscript], kept: Sequence[int], leading: int) -> tuple[Domain, At]:
    """The domain of `x[subscripts]`, and the coordinates in `x` of each point."""
    shared, others = common_shape(subscript.positions.shape for subscript in subscripts), [x.shape[dim] for dim in kept]
    domain = Domain((*others[:leading], *shared, *others[leading:]))
    end = leading + len(shared)
    at = dict(zip(kept, (*domain.at[:leading], *domain.at[end:]), strict=True))
    for index, dim, width, mode in subscripts:
        spanned = x.shape[dim : dim + width]
        position = domain.look(index, broadcast(domain.at[leading:end], index.shape), sizes.product(spanned), mode)
        at.update(enumerate(unravel(position, spanned), dim))
    return domain, [at[dim] for dim in range(x.rank)]


@lowers("index.Tensor _unsafe_index.Tensor")
def _index(b: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    placed, kept, leading = _layout(x, indices)
    count = b.shape[leading] if leading < len(b.shape) else 1
    domain, at = _subscripted(x, _subscripts(b, x, placed, count), kept, leading)
    return b.gather(domain, x, at)


@lowers("index_put _index_put_impl _unsafe_index_put")
def _index_put(
    b: Call, base: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, *unsafe: bool
) -> Tensor:
    placed, kept, leading = _layout(base, indices)
    mask, first, width = placed[0]
    is_masked = any(index.dtype in _MASKS for index, _, _ in placed)
    if values.dtype is not base.dtype and not (is_masked and values.numel == 1 and not accumulate):
        b.refuse(f"the values are {values.dtype.torch_name}, but the tensor is {base.dtype.torch_name}")
    trailing = len(kept) - leading
    count = values.shape[-trailing - 1] if values.rank > trailing else 1
    if is_masked and count == 1 and len(placed) > 1:
        found = [found for index, _, _ in placed for found in b.found_before(index)]
        decline_unless(found)
        count = found[0].numel
    elif is_masked and count == 1:
        # Every selected place gets the same values, so nothing needs counting.
        _expect_mask_fits(b, base, mask, first)
        _expect_broadcast(b, values, (*base.shape[:first], 1, *base.shape[first + width :]))
        padded = ((1,) * (len(kept) + 1) + values.shape)[-len(kept) - 1 :]
        values = b.reshape(values, replaced(padded, first, *[1] * width))
        if accumulate:
            values = b.compute(base.dtype, lambda base, value: base + value, base, values)
        return where(b, b.reshape(mask, (*mask.shape, *[1] * trailing)), values, base)
    domain, at = _subscripted(base, _subscripts(b, base, placed, count), kept, leading)
    _expect_broadcast(b, values, domain.shape)
    values = b.reshape(values, values.shape[max(values.rank - len(domain.shape), 0) :])
    return b.update("add" if accumulate else "set", domain, base, at, values, broadcast(domain.at, values.shape))


def _expect_broadcast(b: Call, values: Tensor, shape: At) -> None:
    for length, size in zip(values.shape[::-1], (*shape[::-1], *[1] * values.rank), strict=False):
        if length != 1:
            b.expect(length, "eq", size, "the values have size {0} where the indexed tensor has {1}")
