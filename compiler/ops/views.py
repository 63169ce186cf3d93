"""Ops that move elements without looking at them: views, their inverses, joins and padding."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.nests.build import cast, select
from kcompile.ops.builder import At, Domain, Scalar, Tensor, replaced, scalar
from kcompile.ops.formulas import equal
from kcompile.ops.table import Call, axis, decline_unless, lowers

_NO_END = 2**62


def _with_copies(names: str) -> str:
    """Each view op has a twin, such as "squeeze_copy.dim", which is the same on values."""
    parts = (name.partition(".") for name in names.split())
    return " ".join(f"{name}{dot}{overload} {name}_copy{dot}{overload}" for name, dot, overload in parts)


@lowers(_with_copies("view squeeze squeeze.dim squeeze.dims unsqueeze _reshape_alias") + " _unsafe_view")
def _reshape(b: Call, x: Tensor, *sizes: Any) -> Tensor:
    return b.reshape(x, b.shape)


@lowers(_with_copies("expand"))
def _expand(b: Call, x: Tensor, *sizes: Any) -> Tensor:
    return b.expand(x, b.shape)


@lowers(_with_copies("permute"))
def _permute(b: Call, x: Tensor, order: Sequence[int]) -> Tensor:
    return b.permute(x, [axis(dim, x.rank) for dim in order])


@lowers(_with_copies("transpose.int t"))
def transpose(b: Call, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    swap = {axis(first, x.rank): axis(second, x.rank), axis(second, x.rank): axis(first, x.rank)}
    return b.permute(x, [swap.get(dim, dim) for dim in range(x.rank)])


def _first(start: Size | None, size: Size) -> Size:
    """Where a slice that is not empty begins."""
    if start is None or size == 0:
        return 0
    if sizes.non_negative(start):
        return start
    return sizes.maximum(start + size, 0) if sizes.non_negative(-start - 1) else sizes.maximum(start, -size) % size


def _position(b: Call, index: Size, size: Size) -> Size:
    """An index that may count from the end."""
    if isinstance(index, int):
        return index if index >= 0 else index + size
    message = "an index of {0} is out of bounds: the limit is {1}"
    b.require(index, "lt", size, message, "bounds")
    if sizes.non_negative(index):
        return index
    b.require(index, "ge", -size, message, "bounds")
    return index % size if size != 0 else 0


def _slice_length(size: Size, start: Size | None, end: Size | None, step: Size) -> Size:
    def clamped(limit: Size) -> Size:
        if sizes.non_negative(limit):
            return sizes.minimum(limit, size)
        if sizes.non_negative(-limit - 1):
            return sizes.maximum(limit + size, 0)
        # The second term is `size` for a negative limit, and 0 otherwise.
        return sizes.minimum(sizes.maximum(limit + size * sizes.minimum(sizes.maximum(-limit, 0), 1), 0), size)

    last = size if end is None or (isinstance(end, int) and end >= _NO_END) else clamped(end)
    return sizes.ceil_divide(sizes.maximum(last - clamped(start or 0), 0), step)


@lowers(_with_copies("slice.Tensor"))
def _slice(b: Call, x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    dim = axis(dim, x.rank)
    length = b.shape[dim]
    if length in b.unbound:
        b.measure(length, _slice_length(x.shape[dim], start, end, step))
    return b.narrow(x, dim, _first(start, x.shape[dim]), length, step)


@lowers("narrow_copy")
def _narrow(b: Call, x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    return _slice(b, x, dim, start, None, 1)


@lowers(_with_copies("select.int"))
def _select(b: Call, x: Tensor, dim: int, index: Size) -> Tensor:
    dim = axis(dim, x.rank)
    position = _position(b, index, x.shape[dim])
    return b.view(x, b.shape, lambda at: (*at[:dim], position, *at[dim:]))


@lowers("split_copy.Tensor split_with_sizes_copy split.Tensor split_with_sizes")
def _split(b: Call, x: Tensor, lengths: Any, dim: int) -> list[Tensor]:
    dim = axis(dim, x.rank)
    lengths = [b.shape_of(piece)[dim] for piece in range(len(b.types))]
    starts = itertools.accumulate(lengths, initial=0)
    return [b.narrow(x, dim, start, length) for start, length in zip(starts, lengths, strict=False)]


@lowers(_with_copies("unbind.int"))
def _unbind(b: Call, x: Tensor, dim: int) -> list[Tensor]:
    return [_select(b, x, dim, index) for index in range(len(b.types))]


@lowers("slice_scatter")
def _slice_scatter(
    b: Call, base: Tensor, piece: Tensor, dim: int, start: Size | None, end: Size | None, step: Size
) -> Tensor:
    dim = axis(dim, base.rank)
    shape = replaced(base.shape, dim, _slice_length(base.shape[dim], start, end, step))
    _expect_shape(b, piece, shape)
    if piece.shape == base.shape:
        return piece
    return b.insert(base, piece, dim, _first(start, base.shape[dim]), step)


def _expect_shape(b: Call, piece: Tensor, shape: At) -> None:
    """Symbolic sizes are left out: they come from a write through a view, which torch has checked."""
    pairs = zip(piece.shape, shape, strict=False)
    if piece.rank != len(shape) or any(isinstance(one - other, int) and one != other for one, other in pairs):
        b.refuse(f"the source has sizes {list(piece.shape)}, but the slice has {list(shape)}")


@lowers("select_scatter")
def _select_scatter(b: Call, base: Tensor, piece: Tensor, dim: int, index: Size) -> Tensor:
    dim = axis(dim, base.rank)
    _expect_shape(b, piece, replaced(base.shape, dim))
    if isinstance(index, int):
        b.expect(base.shape[dim], "ge", max(index + 1, -index), "a dimension of size {0} lacks the index")
    piece = b.reshape(piece, (*piece.shape[:dim], 1, *piece.shape[dim:]))
    return b.insert(base, piece, dim, _position(b, index, base.shape[dim]))


@lowers("slice_backward")
def _slice_backward(b: Call, grad: Tensor, shape: At, dim: int, start: Size, end: Size, step: Size) -> Tensor:
    return _slice_scatter(b, b.full(b.shape, 0, b.dtype), grad, dim, start, end, step)


@lowers("select_backward")
def _select_backward(b: Call, grad: Tensor, shape: At, dim: int, index: Size) -> Tensor:
    return _select_scatter(b, b.full(b.shape, 0, b.dtype), grad, dim, index)


def _on_diagonal(at: At, offset: Size, first: int, second: int) -> At:
    """From the coordinates of `x.diagonal(offset, first, second)` to those of `x`."""
    rank, others = len(at) + 1, iter(at)
    steps = {axis(first, rank): sizes.maximum(-offset, 0), axis(second, rank): sizes.maximum(offset, 0)}
    return [at[-1] + steps[dim] if dim in steps else next(others) for dim in range(rank)]


@lowers(_with_copies("diagonal"))
def _diagonal(b: Call, x: Tensor, offset: Size, first: int, second: int) -> Tensor:
    return b.view(x, b.shape, lambda at: _on_diagonal(at, offset, first, second))


@lowers("diagonal_scatter")
def _diagonal_scatter(b: Call, base: Tensor, piece: Tensor, offset: Size, first: int, second: int) -> Tensor:
    first, second = axis(first, base.rank), axis(second, base.rank)
    rows, columns = base.shape[first] - sizes.maximum(-offset, 0), base.shape[second] - sizes.maximum(offset, 0)
    others = [size for dim, size in enumerate(base.shape) if dim not in (first, second)]
    _expect_shape(b, piece, [*others, sizes.maximum(sizes.minimum(rows, columns), 0)])
    domain = Domain(piece.shape)
    return b.update("set", domain, base, _on_diagonal(domain.at, offset, first, second), piece, domain.at)


@lowers("diag_embed")
def _diag_embed(b: Call, x: Tensor, offset: Size, first: int, second: int) -> Tensor:
    rank = len(b.shape)
    first, second = axis(first, rank), axis(second, rank)

    def place(at: At) -> At:
        others = (coordinate for dim, coordinate in enumerate(at) if dim not in (first, second))
        return (*others, at[first] - sizes.maximum(-offset, 0))

    rows, columns = (b.iota(b.shape[dim], rank - dim - 1) for dim in (first, second))
    spread = b.view(x, b.shape, place, fill=0)
    return b.map(lambda x, i, j: select(equal(j - i, scalar(offset, DType.I64)), x, 0), spread, rows, columns)


@lowers("diagonal_backward")
def _diagonal_backward(b: Call, grad: Tensor, shape: At, offset: Size, first: int, second: int) -> Tensor:
    return _diag_embed(b, grad, offset, first, second)


def _strided(at: At, strides: At, offset: Size | None) -> At:
    return [sum(coordinate * stride for coordinate, stride in zip(at, strides, strict=True)) + (offset or 0)]


@lowers("as_strided")
def _as_strided(b: Call, memory: Tensor, shape: At, strides: At, offset: Size | None) -> Tensor:
    decline_unless(memory.rank == 1)
    return b.view(memory, b.shape, lambda at: _strided(at, strides, offset))


@lowers("as_strided_scatter")
def _as_strided_scatter(b: Call, memory: Tensor, piece: Tensor, shape: At, strides: At, offset: Size | None) -> Tensor:
    decline_unless(memory.rank == 1)
    _expect_shape(b, piece, shape)
    # Where the elements overlap, the order of the stores matters: only an index keeps it.
    places = b.view(b.iota(memory.numel), piece.shape, lambda at: _strided(at, strides, offset))
    domain = Domain(piece.shape)
    return b.update("set", domain, memory, [domain.look(places, domain.at, memory.numel)], piece, domain.at)


@lowers(_with_copies("unfold"))
def _unfold(b: Call, x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    dim = axis(dim, x.rank)
    return b.view(x, b.shape, lambda at: replaced(at[:-1], dim, at[dim] * step + at[-1]) if x.rank else ())


@lowers("unfold_backward")
def _unfold_backward(b: Call, grad: Tensor, shape: At, dim: int, size: Size, step: Size) -> Tensor:
    if not b.shape:
        return b.sum(grad)
    dim, domain = axis(dim, len(b.shape)), Domain(grad.shape)
    at = replaced(domain.at[:-1], dim, domain.at[dim] * step + domain.at[-1])
    return b.update("add", domain, b.full(b.shape, 0, b.dtype), at, grad, domain.at)


@lowers("flip")
def _flip(b: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = {axis(dim, x.rank) for dim in dims}
    return b.view(x, x.shape, lambda at: [x.shape[d] - 1 - at[d] if d in flipped else at[d] for d in range(x.rank)])


@lowers("roll")
def _roll(b: Call, x: Tensor, shifts: At, dims: Sequence[int]) -> Tensor:
    if x.numel == 0:
        return x
    if not dims:
        x, dims = b.reshape(x, [x.numel]), [0]
    for shift, dim in zip(shifts, dims, strict=True):
        dim = axis(dim, x.rank)
        size = x.shape[dim]
        moved = shift % sizes.maximum(size, 1)
        if moved != 0:
            x = b.concat([b.narrow(x, dim, size - moved, moved), b.narrow(x, dim, 0, size - moved)], dim)
            x = b.narrow(x, dim, 0, size)
    return b.reshape(x, b.shape)


@lowers("repeat")
def _repeat(b: Call, x: Tensor, repeats: At) -> Tensor:
    if 0 in b.shape:
        return b.full(b.shape, 0, x.dtype)

    def place(at: At) -> At:
        trailing = zip(at[len(at) - x.rank :], repeats[len(at) - x.rank :], x.shape, strict=True)
        return [coordinate if count == 1 else coordinate % size for coordinate, count, size in trailing]

    return b.view(x, b.shape, place)


@lowers("cat")
def _cat(b: Call, pieces: Sequence[Tensor], dim: int) -> Tensor:
    dim = axis(dim, len(b.shape))
    # Eager skips a tensor of sizes [0], whatever the rank of the others.
    kept = [b.cast(piece, b.dtype) for piece in pieces if piece.shape != (0,) and piece.shape[dim] != 0]
    return b.concat(kept, dim) if kept else b.full(b.shape, 0, b.dtype)


@lowers("stack")
def _stack(b: Call, pieces: Sequence[Tensor], dim: int) -> Tensor:
    dim = axis(dim, len(b.shape))
    return b.concat([b.reshape(b.cast(x, b.dtype), (*x.shape[:dim], 1, *x.shape[dim:])) for x in pieces], dim)


def _before_padding(at: At, padding: At, shape: At, fold: Callable[[Size, Size], Size]) -> At:
    """`padding` has the widths before and after each dimension, from the last one backwards."""
    widths = {len(shape) - 1 - pair: padding[2 * pair] for pair in range(len(padding) // 2)}
    return [fold(at[dim] - widths[dim], size) if dim in widths else at[dim] for dim, size in enumerate(shape)]


@lowers("constant_pad_nd")
def _constant_pad(b: Call, x: Tensor, padding: At, value: Scalar) -> Tensor:
    def padded(x: Tensor, fill: Any) -> Tensor:
        return b.view(x, b.shape, lambda at: _before_padding(at, padding, x.shape, lambda at, size: at), fill)

    if isinstance(value, int | float):
        decline_unless(x.dtype.is_float or x.dtype.limits[0] <= value <= x.dtype.limits[1])
        return padded(x, value)
    inside = padded(b.full(x.shape, True, DType.BOOL), False)
    return b.map(lambda inside, x: select(inside, x, cast(scalar(value, DType.F64), x.dtype)), inside, padded(x, 0))


def _reflected(at: Size, size: Size) -> Size:
    mirrored = sizes.maximum(at, -at)
    return _clamped(sizes.minimum(mirrored, 2 * (size - 1) - mirrored), size)


def _clamped(at: Size, size: Size) -> Size:
    return sizes.minimum(sizes.maximum(at, 0), size - 1)


def _edge_pad(fold: Callable[[Size, Size], Size], b: Call, x: Tensor, padding: At) -> Tensor:
    return b.view(x, b.shape, lambda at: _before_padding(at, padding, x.shape, fold))


def _edge_pad_backward(fold: Callable[[Size, Size], Size], b: Call, grad: Tensor, x: Tensor, padding: At) -> Tensor:
    domain = Domain(grad.shape)
    at = _before_padding(domain.at, padding, x.shape, fold)
    return b.update("add", domain, b.full(b.shape, 0, b.dtype), at, grad, domain.at)


for _kind, _fold in (("reflection", _reflected), ("replication", _clamped)):
    for _rank in (1, 2, 3):
        lowers(f"{_kind}_pad{_rank}d")(functools.partial(_edge_pad, _fold))
        lowers(f"{_kind}_pad{_rank}d_backward")(functools.partial(_edge_pad_backward, _fold))


def _rearranged(b: Call, x: Tensor, outer: int, split: At, order: Sequence[int]) -> Tensor:
    """Splits the dimensions after the first `outer` ones, and permutes the parts."""
    parts = b.reshape(x, (*x.shape[:outer], *split))
    return b.reshape(b.permute(parts, [*range(outer), *(outer + dim for dim in order)]), b.shape)


@lowers("pixel_shuffle")
def _pixel_shuffle(b: Call, x: Tensor, factor: int) -> Tensor:
    return _rearranged(b, x, x.rank - 3, (b.shape[-3], factor, factor, *x.shape[-2:]), (0, 3, 1, 4, 2))


@lowers("pixel_unshuffle")
def _pixel_unshuffle(b: Call, x: Tensor, factor: int) -> Tensor:
    return _rearranged(b, x, x.rank - 3, (x.shape[-3], b.shape[-2], factor, b.shape[-1], factor), (0, 2, 4, 1, 3))


@lowers("channel_shuffle")
def _channel_shuffle(b: Call, x: Tensor, groups: Size) -> Tensor:
    return _rearranged(b, x, 1, (groups, x.shape[1] // groups, *x.shape[2:]), (1, 0, *range(2, x.rank)))
