"""Products of a sparse matrix with dense and sparse ones, and their gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kcompile.ops import sparse as lowerings
from kcompile.trace import private
from kcompile.trace.built import built
from kcompile.trace.recorder import requires_grad
from kcompile.trace.sparse.matrix import COO, CSC, CSR, Matrix
from kcompile.trace.sparse.structure import as_coo, converted, coo, coordinates, merged, runs

_COMBINERS = {"sum": "add", "amax": "max", "amin": "min"}


def layout_name(matrix: Matrix) -> str:
    return str(matrix.layout).removeprefix("torch.")


def _by_rows(matrix: Matrix, x: Tensor, reduce: str) -> Tensor:
    """The product as one op, which has no gradient."""

    def again(x: Tensor, combiner: str, layout: str, shape: Any, values: Tensor, *indices: Tensor) -> Tensor:
        return _by_entries(Matrix(matrix.layout, tuple(shape), values, indices), x, reduce)

    args = (x, _COMBINERS[reduce], layout_name(matrix), matrix.shape, matrix.values, *matrix.indices)
    return built(lowerings.spmm, args, x.dtype, (matrix.shape[0], x.size(1)), again)


def _by_entries(matrix: Matrix, x: Tensor, reduce: str) -> Tensor:
    """The product in ordinary ops, which `vmap` and autograd know."""
    rows, columns = coordinates(matrix)
    terms = matrix.values[:, None] * x.index_select(0, columns)
    zeros = terms.new_zeros(matrix.shape[0], x.size(1))
    if reduce == "sum":
        return zeros.index_add(0, rows, terms)
    # The first of several best terms takes the whole gradient, as in eager.
    wide, count = rows[:, None].expand_as(terms), matrix.nnz
    best = zeros.scatter_reduce(0, wide, terms.detach(), reduce, include_self=False)
    positions = torch.arange(count, device=rows.device)[:, None]
    candidates = torch.where((terms == best.index_select(0, rows)) | terms.isnan(), positions, count)
    first = torch.full_like(zeros, count, dtype=torch.int64).scatter_reduce(0, wide, candidates, "amin")
    return zeros.index_add(0, rows, torch.where(first.index_select(0, rows) == positions, terms, 0))


def dots(matrix: Matrix, left: Tensor, right: Tensor) -> Tensor:
    """For each entry (i, j), the dot product of row i of `left` and row j of `right`."""
    rows, columns = coordinates(matrix)
    return (left.index_select(0, rows) * right.index_select(0, columns)).sum(1, dtype=left.dtype)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: torch.layout, shape: Any, x: Tensor, values: Tensor, *indices: Tensor) -> Tensor:
        ctx.layout, ctx.shape = layout, shape
        ctx.save_for_backward(x, values, *indices)
        return _by_rows(Matrix(layout, shape, values, indices), x, "sum")

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        x, values, *indices = ctx.saved_tensors
        matrix = Matrix(ctx.layout, ctx.shape, values, tuple(indices))
        to_x = to_values = None
        if ctx.needs_input_grad[2]:
            rows, columns = coordinates(matrix)
            to_x = torch.zeros_like(x).index_add(0, columns, values[:, None] * cotangent.index_select(0, rows))
        if ctx.needs_input_grad[3]:
            to_values = dots(matrix, cotangent, x)
        return None, None, to_x, to_values, *[None] * len(indices)


def _check_factors(left: Matrix, right: Matrix | Tensor) -> None:
    ranks = [len(left.shape), len(right.shape)]
    if ranks != [2, 2] or any(isinstance(x, Matrix) and x.sparse_dim != 2 for x in (left, right)):
        raise RuntimeError(f"a sparse product takes two matrices, not {ranks[0]} and {ranks[1]} dimensions")
    if left.dtype != right.dtype or left.dtype is torch.bool:
        raise RuntimeError(f"a sparse product needs numbers of one dtype, not {left.dtype} and {right.dtype}")
    private.check(
        left.shape[1] == right.shape[0], lambda: f"sizes {list(left.shape)} and {list(right.shape)} do not multiply"
    )


def spgemm(left: Matrix, right: Matrix) -> Matrix:
    """Pairs each entry (i, k) with those of row k, and leaves adding up the terms to the coalescing."""
    _check_factors(left, right)
    is_by_rows, right = left.layout is right.layout is CSR, converted(right, CSR)
    (rows, inner), (_, columns), pointers = coordinates(left), coordinates(right), right.indices[0].long()
    stops = pointers.index_select(0, inner + 1)
    mine, theirs = runs(stops, stops - pointers.index_select(0, inner))
    places = rows.index_select(0, mine), columns.index_select(0, theirs)
    terms = left.values.index_select(0, mine) * right.values.index_select(0, theirs)
    product = coo((left.shape[0], right.shape[1]), places, terms, False, True)
    if is_by_rows and terms.is_cpu:  # eager's rows are not sorted, which shows when their indices are read
        product = merged(product, places, keeps_order=True)
    return product if left.layout is COO else converted(product, CSR)


def spmm(matrix: Matrix, x: Tensor, reduce: str = "sum") -> Tensor:
    _check_factors(matrix, x)
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    if reduce not in (*_COMBINERS, "mean") or (reduce != "sum" and matrix.layout is not CSR):
        raise RuntimeError(f"reduce must be sum or, for CSR, mean, amax or amin; not {reduce!r}")
    if reduce == "mean":
        return spmm(matrix, x) / matrix.indices[0].diff().clamp(min=1)[:, None]
    matrix = as_coo(matrix) if matrix.layout is CSC else matrix
    is_differentiated = torch.is_grad_enabled() and (requires_grad(x) or requires_grad(matrix.values))
    if private.transforms_active() or x.is_complex() or (is_differentiated and reduce != "sum"):
        return _by_entries(matrix, x, reduce)
    if is_differentiated:
        return _Sum.apply(matrix.layout, matrix.shape, x, matrix.values, *matrix.indices)
    return _by_rows(matrix, x, reduce)
