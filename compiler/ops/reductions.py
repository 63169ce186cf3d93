"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from kcompile.dialects import sizes
from kcompile.dialects.types import DType
from kcompile.nests.build import cast, select
from kcompile.nests.scalars import Node
from kcompile.ops.builder import Scalar, Tensor, widened
from kcompile.ops.formulas import (
    absolute,
    equal,
    exp,
    is_infinite,
    is_nan,
    log,
    maximum,
    sqrt,
    square,
    unequal,
)
from kcompile.ops.pointwise import power
from kcompile.ops.table import Call, Decline, axes, axis, lowers

Dims = int | Sequence[int] | None


@lowers("sum.dim_IntList prod.dim_int", probed=True)
def _total(b: Call, x: Tensor, dims: Dims, keep: bool, *dtype: Any) -> Tensor:
    return b.reduce("add" if b.name == "sum" else "mul", x, axes(dims, x.rank), keep, b.dtype)


@lowers("sum prod", probed=True)
def _grand_total(b: Call, x: Tensor, dtype: Any) -> Tensor:
    return _total(b, x, None, False)


@lowers("nansum", probed=True)
def _nansum(b: Call, x: Tensor, dims: Dims, keep: bool, dtype: Any) -> Tensor:
    numbers = b.compute(x.dtype, lambda x: select(is_nan(x), 0, x), x)
    return b.reduce("add", numbers, axes(dims, x.rank), keep, b.dtype)


@lowers("mean.dim", probed=True)
def _mean(b: Call, x: Tensor, dims: Dims, keep: bool, dtype: Any) -> Tensor:
    return b.mean(x if x.dtype is b.dtype else b.cast(x, widened(b.dtype)), axes(dims, x.rank), keep)


@lowers("mean", probed=True)
def _grand_mean(b: Call, x: Tensor, dtype: Any) -> Tensor:
    return _mean(b, x, None, False, dtype)


@lowers("any any.dim any.dims all all.dim all.dims", probed=True)
def _truth(b: Call, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    # Here, unlike in a sum, an empty list names no dimension.
    reduced = [] if dims == [] or dims == () else axes(dims, x.rank)
    return b.reduce("max" if b.name == "any" else "min", x, reduced, keep, DType.BOOL)


@lowers("count_nonzero count_nonzero.dim_IntList", probed=True)
def _count_nonzero(b: Call, x: Tensor, dims: Dims) -> Tensor:
    return b.sum(b.cast(x, DType.BOOL), axes(dims, x.rank))


def extreme(b: Call, combiner: str, x: Tensor, dims: Sequence[int], keep: bool) -> Tensor:
    for dim in dims:
        b.expect(x.shape[dim], "ge", 1, "there is no greatest or least of {0} elements")
    return b.reduce(combiner, x, dims, keep)


@lowers("amax amin max min", probed=True)
def _extreme(b: Call, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    return extreme(b, b.name[-3:], x, axes(dims, x.rank), keep)


@lowers("aminmax", probed=True)
def _both_extremes(b: Call, x: Tensor, dim: int | None, keep: bool) -> list[Tensor]:
    return [extreme(b, combiner, x, axes(dim, x.rank), keep) for combiner in ("min", "max")]


def position_dtype(count: sizes.Size) -> DType:
    """Positions in 32 bits fill as many vector lanes as the f32 values beside them."""
    return DType.I32 if isinstance(count, int) and count < 2**30 else DType.I64


def is_chosen(x: Node, best: Node) -> Node:
    """A NaN beats every number, in a minimum too."""
    x, best = cast(x, widened(x.dtype)), cast(best, widened(best.dtype))
    return equal(x, best) | is_nan(x)


def _extreme_and_position(b: Call, combiner: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    if not x.rank:
        return x, b.full([], 0, DType.I64)
    dim = axis(dim, x.rank)
    best, dtype = extreme(b, combiner, x, [dim], True), position_dtype(x.shape[dim])

    def candidate(x: Node, best: Node, position: Node) -> Node:
        return select(is_chosen(x, best), cast(position, dtype), dtype.limits[1])

    return best, b.reduce("min", b.map(candidate, x, best, b.iota(x.shape[dim], x.rank - dim - 1)), [dim], True)


@lowers("max.dim min.dim", probed=True)
def _extreme_along(b: Call, x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    return _extreme_and_position(b, b.name, x, dim)


@lowers("argmax argmin", probed=True)
def _position_of_extreme(b: Call, x: Tensor, dim: int | None, keep: bool) -> Tensor:
    return _extreme_and_position(b, b.name[-3:], b.reshape(x, [x.numel]) if dim is None else x, dim or 0)[1]


@lowers("var.correction std.correction var_mean.correction std_mean.correction")
def _variance(b: Call, x: Tensor, dims: Dims, correction: Scalar | None, keep: bool) -> Tensor | list[Tensor]:
    if not x.dtype.is_float:
        b.refuse(f"it takes floats, not {x.dtype.torch_name}")
    reduced = axes(dims, x.rank)
    count = sizes.product(x.shape[dim] for dim in reduced)

    # Like eager, this accumulates in f64 and never sums the values themselves, so neither overflows before the other.
    # Deviations are taken from a centre. Their sum, the drift, measures how far that is from the mean.
    shape = [1 if dim in reduced else size for dim, size in enumerate(x.shape)]
    first = b.view(x, shape, lambda at: at, fill=0)
    centre = b.compute(DType.F64, lambda first: select(is_infinite(first), 0, first), first)

    def deviations() -> Tensor:
        return b.compute(DType.F64, lambda x, centre: x - centre, x, centre)

    def recentred() -> Tensor:
        return b.compute(DType.F64, lambda centre, drift: centre + drift, centre, b.mean(deviations(), reduced, True))

    def spread(squares: Node, drift: Node, count: Node, correction: Node) -> Node:
        exact = select(is_infinite(squares) & ~is_infinite(drift), squares, squares - drift * (drift / count))
        variance = maximum(exact, 0) / maximum(count - correction, 0)
        return sqrt(variance) if b.name.startswith("std") else variance

    # Any element is centre enough where f64 has digits to spare, and then one pass does.
    mean = recentred()
    centre = mean if x.dtype is DType.F64 else centre
    squares, drift = (b.sum(terms, reduced, keep=True) for terms in (b.map(square, deviations()), deviations()))
    result = b.compute(DType.F64, spread, squares, drift, count, 1 if correction is None else correction)
    return [result, mean] if b.name.endswith("mean") else result


@lowers("logsumexp", probed=True)
def _logsumexp(b: Call, x: Tensor, dims: Dims, keep: bool) -> Tensor:
    reduced, wide = axes(dims, x.rank), widened(b.dtype)
    peak = b.reduce("max", x, reduced, True, wide)
    peak = b.map(lambda peak: select(is_infinite(peak), 0, peak), peak)
    total = b.sum(b.compute(wide, lambda x, peak: exp(x - peak), x, peak), reduced, keep=True)
    return b.compute(b.dtype, lambda total, peak: log(total) + peak, total, peak)


def norm(b: Call, x: Tensor, order: Scalar, dims: Sequence[int], keep: bool) -> Tensor:
    """Not yet rounded to f16 or bf16."""
    if not isinstance(order, int | float):
        raise Decline
    wide = widened(b.dtype)
    if order in (math.inf, -math.inf):
        return extreme(b, "max" if order == math.inf else "min", b.compute(wide, absolute, x), dims, keep)
    if order == 0:
        return b.sum(b.compute(wide, lambda x: unequal(x, 0), x), dims, keep)
    if all(x.shape[dim] == 1 for dim in dims):
        return b.sum(b.compute(wide, absolute, x), dims, keep)
    powers = b.compute(wide, lambda x, exponent: power(x if order == 2 else absolute(x), exponent), x, order)
    return b.compute(wide, power, b.sum(powers, dims, keep), 1 / order)


@lowers("linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype", probed=True)
def _vector_norm(
    b: Call, x: Tensor, order: Scalar | None, dims: Dims = None, keep: bool = False, *dtype: Any
) -> Tensor:
    return norm(b, x, 2 if order is None else order, axes(dims, x.rank), keep)


@lowers("norm.Scalar norm.ScalarOpt_dtype", probed=True)
def _whole_norm(b: Call, x: Tensor, order: Scalar | None, *dtype: Any) -> Tensor:
    return _vector_norm(b, x, order)


@lowers("dist", probed=True)
def _dist(b: Call, x: Tensor, y: Tensor, order: Scalar) -> Tensor:
    return _vector_norm(b, b.compute(b.dtype, lambda x, y: x - y, x, y), order)


@lowers("trace", probed=True)
def _trace(b: Call, x: Tensor) -> Tensor:
    diagonal = b.view(x, [sizes.minimum(*x.shape)], lambda at: (at[0], at[0]))
    return b.reduce("add", diagonal, [0], False, b.dtype)


@lowers("cumsum cumprod", probed=True)
def _running_total(b: Call, x: Tensor, dim: int, dtype: Any) -> Tensor:
    return b.scan("add" if b.name == "cumsum" else "mul", x, axis(dim, x.rank), b.dtype) if x.rank else x


@lowers("cummax cummin", probed=True)
def _running_extreme(b: Call, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    if not x.rank:
        return x, b.full([], 0, DType.I64)
    dim = axis(dim, x.rank)
    best, positions = b.scan(b.name[-3:], x, dim), b.iota(x.shape[dim], x.rank - dim - 1)
    records = b.map(lambda x, best, position: select(is_chosen(x, best), position, 0), x, best, positions)
    return best, b.scan("max", records, dim)
