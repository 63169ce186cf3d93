"""Windows that slide over the last dimensions: pooling, forward and backward, and im2col with its inverse."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kcompile.dialects import primitives, sizes
from kcompile.dialects.accesses import ravel, unravel
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.nests import build
from kcompile.nests.build import cast, select
from kcompile.nests.nest import variables
from kcompile.nests.scalars import TRUE, Node
from kcompile.ops.builder import At, Domain, Tensor, scalar, widened
from kcompile.ops.formulas import is_nan
from kcompile.ops.reductions import is_chosen
from kcompile.ops.table import Call, decline_unless, lowers

# A window of up to 3 by 3 is written out, which leaves the loop over the output innermost.
_LARGEST_UNROLLED = 9


class _Window(NamedTuple):
    """In one dimension: at most `taps` positions, `step` apart, from `start` and before `stop`."""

    start: Size
    stop: Size
    taps: Size
    step: Size = 1


_Windows = Callable[[int, Size], _Window]
"""From a spatial dimension and a coordinate in it."""


def _each(values: At, rank: int) -> At:
    return values if len(values) == rank else [values[0]] * rank


def _spatial_rank(b: Call) -> int:
    return 3 if "3d" in b.name else 2


def _sliding(rank: int, kernel: At, stride: At, padding: At, dilation: At = (1,)) -> _Windows:
    kernel, stride, padding, dilation = (_each(each, rank) for each in (kernel, stride or kernel, padding, dilation))

    def window(dim: int, at: Size) -> _Window:
        start = at * stride[dim] - padding[dim]
        return _Window(start, start + kernel[dim] * dilation[dim], kernel[dim], dilation[dim])

    return window


def _adaptive(covered: At, count: At) -> _Windows:
    """`count` windows that cover these sizes evenly."""
    decline_unless(0 not in (*covered, *count))

    def window(dim: int, at: Size) -> _Window:
        size, parts = covered[dim], count[dim]
        taps = size // parts if size % parts == 0 else sizes.ceil_divide(size, parts) + 1
        return _Window(at * size // parts, sizes.ceil_divide((at + 1) * size, parts), taps)

    return window


def _over(combiner: str, x: Tensor, at: At, rank: int, windows: _Windows, value: Callable[[At, Node], Node]) -> Node:
    """Combines `value(spatial coordinates, element)` over the elements of `x` in the window of output `at`."""
    spans = [windows(dim, coordinate) for dim, coordinate in enumerate(at[-rank:])]

    def tap(steps: At) -> Node:
        place = [span.start + step * span.step for span, step in zip(spans, steps, strict=True)]
        inside: Node = TRUE
        for position, span, size in zip(place, spans, x.shape[-rank:], strict=True):
            inside &= build.in_range(position, size) & build.non_negative(span.stop - 1 - position)
        found = value(place, cast(x.read((*at[:-rank], *place), inside), widened(x.dtype)))
        return select(inside, found, primitives.identity(combiner, found.dtype))

    counts = [span.taps for span in spans if isinstance(span.taps, int)]
    if len(counts) == rank and math.prod(counts) <= _LARGEST_UNROLLED:
        taps = map(tap, itertools.product(*map(range, counts)))
        return functools.reduce(functools.partial(build.apply, combiner), taps)
    steps = variables([span.taps for span in spans])
    total = tap(steps)
    for step in reversed(steps):
        total = build.fold(combiner, step, total)
    return total


def _maxima(b: Call, x: Tensor, windows: _Windows) -> tuple[Tensor, Tensor]:
    decline_unless(x.dtype is not DType.BOOL)
    rank = _spatial_rank(b)
    best = b.tabulate(x.dtype, b.shape, lambda at: _over("max", x, at, rank, windows, lambda place, value: value))

    def position(at: At) -> Node:
        """Eager keeps the first of equal numbers but the last NaN, so the position of a NaN is counted downwards."""

        def candidate(place: At, value: Node) -> Node:
            flat = build.index(ravel(place, x.shape[-rank:]))
            return select(is_chosen(value, best.read(at)), select(is_nan(value), ~flat, flat), DType.I64.limits[1])

        found = _over("min", x, at, rank, windows, candidate)
        return select(found < 0, ~found, found)

    return best, b.tabulate(DType.I64, b.shape, position)


@lowers("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(b: Call, x: Tensor, kernel: At, stride: At, padding: At, dilation: At, ceil: bool) -> Sequence[Tensor]:
    return _maxima(b, x, _sliding(_spatial_rank(b), kernel, stride, padding, dilation))


@lowers("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(b: Call, x: Tensor, shape: At) -> Sequence[Tensor]:
    decline_unless(x.dtype.is_float)
    rank = _spatial_rank(b)
    return _maxima(b, x, _adaptive(x.shape[-rank:], b.shape[-rank:]))


def _to_positions(b: Call, combiner: str, values: Tensor, positions: Tensor) -> Tensor:
    rank, domain = _spatial_rank(b), Domain(values.shape)
    flat = domain.look(positions, domain.at, sizes.product(b.shape[-rank:]))
    at = (*domain.at[:-rank], *unravel(flat, b.shape[-rank:]))
    return b.update(combiner, domain, b.full(b.shape, 0, b.dtype), at, values, domain.at)


@lowers(
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward"
    " adaptive_max_pool2d_backward adaptive_max_pool3d_backward"
)
def _max_pool_backward(b: Call, grad: Tensor, *others: Any) -> Tensor:
    return _to_positions(b, "add", grad, others[-1])


@lowers("max_unpool2d max_unpool3d")
def _max_unpool(b: Call, x: Tensor, positions: Tensor, *options: Any) -> Tensor:
    decline_unless(x.dtype.is_float and positions.dtype is DType.I64 and positions.shape == x.shape)
    return _to_positions(b, "set", x, positions)


def _averages(b: Call, x: Tensor, windows: _Windows, divisor: Callable[[At], Size]) -> Tensor:
    decline_unless(x.dtype.is_float)
    rank = _spatial_rank(b)

    def element(at: At) -> Node:
        total = _over("add", x, at, rank, windows, lambda place, value: value)
        return total / scalar(divisor(at[-rank:]), total.dtype)

    return b.tabulate(x.dtype, b.shape, element)


def _shares(b: Call, grad: Tensor, windows: _Windows, divisor: Callable[[At], Size]) -> Tensor:
    """The gradient of averages. The `windows` hold, for each input, the outputs that it is a part of."""

    def share(place: At, value: Node) -> Node:
        return value / scalar(divisor(place), value.dtype)

    return b.tabulate(b.dtype, b.shape, lambda at: _over("add", grad, at, _spatial_rank(b), windows, share))


def _divisor(windows: _Windows, shape: At, padding: At, override: Size | None) -> Callable[[At], Size]:
    """The number of elements in a window, with those that lie within `padding` of the input."""

    def count(at: At) -> Size:
        spans = [windows(dim, coordinate) for dim, coordinate in enumerate(at)]
        return sizes.product(
            sizes.minimum(span.stop, size + pad) - sizes.maximum(span.start, -pad)
            for span, size, pad in zip(spans, shape, _each(padding, len(at)), strict=True)
        )

    return count if override is None else lambda at: override


@lowers("avg_pool2d avg_pool3d")
def _avg_pool(
    b: Call, x: Tensor, kernel: At, stride: At, padding: At, ceil: bool, counts_padding: bool, override: Size | None
) -> Tensor:
    rank = _spatial_rank(b)
    windows = _sliding(rank, kernel, stride, padding)
    return _averages(b, x, windows, _divisor(windows, x.shape[-rank:], padding if counts_padding else [0], override))


@lowers("avg_pool2d_backward avg_pool3d_backward")
def _avg_pool_backward(b: Call, grad: Tensor, x: Tensor, kernel: At, stride: At, padding: At, *options: Any) -> Tensor:
    rank, (_, counts_padding, override) = _spatial_rank(b), options
    kernel, stride, padding = (_each(each, rank) for each in (kernel, stride or kernel, padding))

    def containing(dim: int, at: Size) -> _Window:
        padded, step = at + padding[dim], stride[dim]
        return _Window((padded - kernel[dim]) // step + 1, padded // step + 1, sizes.ceil_divide(kernel[dim], step))

    windows = _sliding(rank, kernel, stride, padding)
    return _shares(
        b, grad, containing, _divisor(windows, x.shape[-rank:], padding if counts_padding else [0], override)
    )


@lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_avg_pool(b: Call, x: Tensor, shape: At) -> Tensor:
    rank = _spatial_rank(b)
    windows = _adaptive(x.shape[-rank:], b.shape[-rank:])
    return _averages(b, x, windows, _divisor(windows, x.shape[-rank:], [0], None))


@lowers("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_avg_pool_backward(b: Call, grad: Tensor, x: Tensor) -> Tensor:
    rank = _spatial_rank(b)
    inputs, outputs = x.shape[-rank:], grad.shape[-rank:]
    return _shares(b, grad, _adaptive(outputs, inputs), _divisor(_adaptive(inputs, outputs), inputs, [0], None))


def _block_counts(image: At, kernel: At, dilation: At, padding: At, stride: At) -> list[Size]:
    return [(image[d] + 2 * padding[d] - dilation[d] * (kernel[d] - 1) - 1) // stride[d] + 1 for d in range(2)]


@lowers("im2col")
def _im2col(b: Call, x: Tensor, kernel: At, dilation: At, padding: At, stride: At) -> Tensor:
    decline_unless(x.dtype.is_float)
    blocks = _block_counts(x.shape[-2:], kernel, dilation, padding, stride)

    def place(at: At) -> At:
        (channel, *tap), block = unravel(at[-2], (x.shape[-3], *kernel)), unravel(at[-1], blocks)
        return (*at[:-2], channel, *(block[d] * stride[d] + tap[d] * dilation[d] - padding[d] for d in range(2)))

    return b.view(x, b.shape, place, fill=0)


@lowers("col2im")
def _col2im(b: Call, x: Tensor, image: At, kernel: At, dilation: At, padding: At, stride: At) -> Tensor:
    decline_unless(x.dtype.is_float)
    blocks, taps = _block_counts(image, kernel, dilation, padding, stride), variables(kernel)

    def element(at: At) -> Node:
        offsets = [at[d - 2] + padding[d] - taps[d] * dilation[d] for d in range(2)]
        hits: Node = TRUE
        block = [offset // step for offset, step in zip(offsets, stride, strict=True)]
        for d in range(2):
            hits &= build.in_range(block[d], blocks[d]) & build.non_negative(-(offsets[d] % stride[d]))
        row, column = ravel((at[-3], *taps), (b.shape[-3], *kernel)), ravel(block, blocks)
        hits &= build.in_range(column, x.shape[-1])
        term = select(hits, cast(x.read((*at[:-3], row, column), hits), widened(x.dtype)), 0)
        return build.fold("add", taps[0], build.fold("add", taps[1], term))

    return b.tabulate(x.dtype, b.shape, element)
