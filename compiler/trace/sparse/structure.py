"""Where a sparse tensor's entries lie: checked coordinates, coalescing, and conversions between layouts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kcompile.errors import BoundsError, message
from kcompile.ops import sparse as lowerings
from kcompile.trace import private, recorder
from kcompile.trace.built import built
from kcompile.trace.sparse.matrix import COO, CSC, CSR, Form, Matrix, Sparse
from kcompile.trace.symbols import is_unbacked

# A counting sort takes memory for every value that a key can have.
_MOST_COUNTED_KEYS = 1 << 22


def check_parts(matrix: Matrix) -> None:
    """The sizes of the parts. What the indices hold is checked where they are used."""
    if matrix.layout is COO:
        (indices,) = matrix.indices
        expected = [(indices.size(0), matrix.sparse_dim, "rows of indices"), (indices.size(1), matrix.nnz, "indices")]
    else:
        if len(matrix.shape) != 2 or matrix.values.dim() != 1:
            raise recorder.active().refusal(
                "a compressed sparse tensor with batches or dense dimensions cannot be compiled"
            )
        pointers, plain = matrix.indices
        expected = [(pointers.size(0), _lines(matrix) + 1, "pointers"), (plain.size(0), matrix.nnz, "indices")]
    for found, wanted, what in expected:
        if is_unbacked(found) or is_unbacked(wanted):
            private.check(found == wanted)
        elif found != wanted:
            complaint = f"a sparse tensor has {int(found)} {what} where its sizes need {int(wanted)}"
            raise BoundsError(message(complaint, recorder.active().line()))


def stand_in(form: Form, parts: Sequence[Tensor]) -> Sparse:
    """For an argument, from the traced parts that `split` lists."""
    outline, values, *indices = parts
    matrix = Matrix(form.layout, tuple(outline.shape), values, tuple(indices), form.is_coalesced, form.is_coalesced)
    check_parts(matrix)
    return Sparse.of(matrix)


def _lines(matrix: Matrix) -> Any:
    """The size of the compressed dimension."""
    return matrix.shape[0 if matrix.layout is CSR else 1]


def coordinates(matrix: Matrix) -> list[Tensor]:
    """A row of checked int64 for each sparse dimension."""

    def checked(index: Tensor, size: Any) -> Tensor:
        return built(lowerings.bounded, (index, size), torch.int64, [matrix.nnz])

    if matrix.layout is COO:
        return [checked(index, size) for index, size in zip(matrix.indices[0].unbind(), matrix.shape, strict=False)]
    pointers, plain = matrix.indices
    lines = built(lowerings.expanded, (pointers, matrix.nnz), torch.int64, [matrix.nnz])
    return (
        [lines, checked(plain, matrix.shape[1])] if matrix.layout is CSR else [checked(plain, matrix.shape[0]), lines]
    )


def keys(matrix: Matrix, places: Sequence[Tensor] | None = None) -> Tensor:
    """Each entry's row-major position in the sparse dimensions."""
    flat = matrix.values.new_zeros(matrix.nnz, dtype=torch.int64)
    for index, size in zip(places or coordinates(matrix), matrix.shape, strict=False):
        flat = flat * size + index
    return flat


def coo(shape: Sequence[Any], places: Sequence[Tensor], values: Tensor, is_sorted: bool, is_coalesced: bool) -> Matrix:
    indices = torch.stack(list(places)) if places else values.new_zeros((0, values.size(0)), dtype=torch.int64)
    return Matrix(COO, tuple(shape), values, (indices,), is_sorted, is_coalesced)


def _order(places: Sequence[Tensor], shape: Sequence[Any], count: Any) -> Tensor:
    """The permutation that sorts entries by their coordinates: one stable pass for each, from the last."""
    order = torch.arange(count, device=places[0].device)
    for index, size in reversed(list(zip(places, shape, strict=False))):
        index = index.index_select(0, order)
        if is_unbacked(size) or size <= _MOST_COUNTED_KEYS:
            order = order.index_select(0, built(lowerings.counting_order, (index, size), torch.int64, [count]))
        else:
            order = order.index_select(0, index.argsort(stable=True))
    return order


def coalesced(matrix: Matrix) -> Matrix:
    """The same tensor, with its entries sorted and the duplicates among them added up."""
    if matrix.is_sorted or (not is_unbacked(matrix.nnz) and matrix.nnz < 2):
        return replace(matrix, is_sorted=True, is_coalesced=True)
    if not matrix.sparse_dim:
        return coo(matrix.shape, [], matrix.values.sum(0, keepdim=True, dtype=matrix.values.dtype), True, True)
    active = recorder.active()
    key = active.scope, matrix.layout, *(active.read(private.physical(active.adopt(x))) for x in matrix.indices)
    if key not in matrix.sortings:
        places = coordinates(matrix)
        matrix.sortings[key] = places, *_sorting(matrix, places, keeps_order=False)
    return _summed(matrix, *matrix.sortings[key])


def merged(matrix: Matrix, places: Sequence[Tensor], keeps_order: bool) -> Matrix:
    """With the duplicates added up. The entries are sorted, or else stay in the order in which each first appears."""
    return _summed(matrix, places, *_sorting(matrix, places, keeps_order))


def _sorting(matrix: Matrix, places: Sequence[Tensor], keeps_order: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The entries in sorted order, the first at each place, and the place of each sorted one."""
    order = _order(places, matrix.shape, matrix.nnz)
    flat = keys(matrix, places).index_select(0, order)
    is_first = flat != F.pad(flat, (1, -1), value=-1)
    firsts, slots = order[is_first], is_first.cumsum(0) - 1
    if keeps_order:
        ranks = torch.zeros_like(order).index_fill(0, firsts, 1).cumsum(0).index_select(0, firsts) - 1
        firsts, slots = firsts.index_copy(0, ranks, firsts), ranks.index_select(0, slots)
    return order, firsts, slots


def _summed(matrix: Matrix, places: Sequence[Tensor], order: Tensor, firsts: Tensor, slots: Tensor) -> Matrix:
    zeros = matrix.values.new_zeros((firsts.size(0), *matrix.values.shape[1:]))
    values = zeros.index_add(0, slots, matrix.values.index_select(0, order))
    return coo(matrix.shape, [index.index_select(0, firsts) for index in places], values, True, True)


def settled(matrix: Matrix) -> Matrix:
    """With the entries that eager would have."""
    return coalesced(matrix) if matrix.is_coalesced else matrix


def as_coo(matrix: Matrix) -> Matrix:
    if matrix.layout is COO:
        return matrix
    return coo(matrix.shape, coordinates(matrix), matrix.values, *[matrix.layout is CSR] * 2)


def transposed(matrix: Matrix, first: int, second: int) -> Matrix:
    rank = len(matrix.shape)
    if not all(-max(rank, 1) <= dim < max(rank, 1) for dim in (first, second)):
        raise IndexError(f"a sparse tensor of {rank} dimensions has no dimensions {first} and {second}")
    if rank < 2 or first % rank == second % rank:
        return matrix
    swap = {first % rank: second % rank, second % rank: first % rank}
    order = [swap.get(dim, dim) for dim in range(rank)]
    shape = tuple(matrix.shape[dim] for dim in order)
    if matrix.layout is not COO:
        return replace(matrix, layout=CSC if matrix.layout is CSR else CSR, shape=shape)
    if max(swap) >= matrix.sparse_dim:
        raise RuntimeError("the dimensions of a sparse tensor that are transposed must both be sparse")
    rows = matrix.indices[0].unbind()
    return coo(shape, [rows[dim] for dim in order[: matrix.sparse_dim]], matrix.values, False, False)


def converted(matrix: Matrix, layout: torch.layout) -> Matrix:
    if layout is matrix.layout or layout is COO:
        return matrix if layout is matrix.layout else as_coo(matrix)
    if layout is CSC:
        return transposed(converted(transposed(matrix, 0, 1), CSR), 0, 1)
    if layout is not CSR or len(matrix.shape) != 2 or matrix.sparse_dim != 2:
        raise recorder.active().refusal(f"this conversion of a sparse tensor to {layout} cannot be compiled")
    matrix = coalesced(as_coo(matrix))
    rows, columns = coordinates(matrix)
    return Matrix(CSR, matrix.shape, matrix.values, (pointers_of(rows, matrix.shape[0]), columns))


def pointers_of(rows: Tensor, count: Any) -> Tensor:
    """Where each of `count` rows starts among these sorted ones, and where the last ends."""
    return rows.new_zeros(count + 1).index_add(0, rows + 1, torch.ones_like(rows)).cumsum(0)


def selected(matrix: Matrix, dim: int, index: Tensor) -> Matrix:
    """`index_select` along a sparse dimension of a COO tensor. An entry is copied once for each time it is named."""
    places, size = coordinates(matrix), matrix.shape[dim]
    wanted = built(lowerings.bounded, (torch.where(index < 0, index + size, index), size), torch.int64, index.shape)
    counts = wanted.new_zeros(size).index_add(0, places[dim], torch.ones_like(places[dim]))
    owner, sorted_at = runs(counts.cumsum(0).index_select(0, wanted), counts.index_select(0, wanted))
    entries = _order([places[dim]], [size], matrix.nnz).index_select(0, sorted_at)
    places = [owner if other == dim else place.index_select(0, entries) for other, place in enumerate(places)]
    shape = (*matrix.shape[:dim], index.size(0), *matrix.shape[dim + 1 :])
    return coo(shape, places, matrix.values.index_select(0, entries), False, False)


def runs(stops: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """For each position in each of these runs: the number of the run, and the position."""
    owner = torch.repeat_interleave(counts)
    return owner, torch.arange(owner.size(0), device=owner.device) + (stops - counts.cumsum(0)).index_select(0, owner)


def from_dense(dense: Tensor, sparse_dim: int) -> Matrix:
    if not min(dense.dim(), 1) <= sparse_dim <= dense.dim() or not dense.dim():
        raise recorder.active().refusal(
            f"a tensor of {dense.dim()} dimensions cannot have {sparse_dim} sparse ones here"
        )
    kept = dense != 0
    kept = kept.flatten(sparse_dim).any(-1) if sparse_dim < dense.dim() else kept
    places = kept.nonzero().unbind(1)
    return coo(dense.shape, places, dense[places], True, True)


def added_to(dense: Tensor, matrix: Matrix) -> Tensor:
    """`dense + matrix`, where both have one shape and dtype."""
    places = coordinates(matrix)
    if not places:
        return dense + matrix.values.sum(0, dtype=dense.dtype)
    return dense.index_put(tuple(places), matrix.values, accumulate=True)


def sampled(dense: Tensor, matrix: Matrix) -> Tensor:
    """The elements of `dense`, which broadcasts to the matrix, at its entries."""
    spread, places = dense.expand(matrix.shape), coordinates(matrix)
    return spread[tuple(places)] if places else spread.expand(matrix.nnz, *matrix.shape)


def leaving(sparse: Sparse) -> tuple[Any, ...]:
    """The arguments of `assemble` for a tensor that a call returns."""
    with private.enable_python_dispatcher():  # the number of entries may come from data
        matrix = settled(sparse.matrix)
    return Form(matrix.layout, matrix.is_coalesced), matrix.shape, matrix.values, *matrix.indices
