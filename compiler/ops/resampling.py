"""Interpolation: upsampling, forward and backward, and grid sampling. An output is a weighted sum of a few taps."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.nests import build
from kcompile.nests.build import apply, cast, select
from kcompile.nests.nest import Result, Update, variables
from kcompile.nests.scalars import TRUE, Node
from kcompile.ops.builder import At, Scalar, Tensor, replaced, scalar, widened
from kcompile.ops.formulas import absolute, at_least, clamp, equal, floor, like
from kcompile.ops.table import Call, decline_unless, lowers

_KEYS = -0.75  # the free parameter of torch's cubic kernel


class _Tap(NamedTuple):
    """In one dimension: a position, as a whole float, and its weight."""

    position: Node
    weight: Node


def _nearest(source: Node) -> list[_Tap]:
    return [_Tap(floor(source), like(source, 1))]


def _linear(source: Node) -> list[_Tap]:
    low = floor(source)
    return [_Tap(low, 1 - (source - low)), _Tap(low + 1, source - low)]


def _cubic(source: Node) -> list[_Tap]:
    def near(x: Node) -> Node:
        return ((_KEYS + 2) * x - (_KEYS + 3)) * x * x + 1

    def far(x: Node) -> Node:
        return ((_KEYS * x - 5 * _KEYS) * x + 8 * _KEYS) * x - 4 * _KEYS

    low = floor(source)
    t = source - low
    weights = (far(t + 1), near(t), near(1 - t), far(2 - t))
    return [_Tap(low + offset, weight) for offset, weight in enumerate(weights, -1)]


def _corners(taps: Sequence[Sequence[_Tap]], shape: At) -> Iterator[tuple[Sequence[_Tap], list[Size], Node]]:
    """Each choice of one tap in every dimension, with its clamped coordinates and its weight."""
    for corner in itertools.product(*taps):
        place = [build.bound(tap.position, size, "clamp") for tap, size in zip(corner, shape, strict=True)]
        yield corner, place, functools.reduce(operator.mul, (tap.weight for tap in corner))


def _upsampling_taps(
    name: str, at: Size, size: Size, count: Size, aligned: bool, factor: Scalar | None, dtype: DType
) -> list[_Tap]:
    """Output `at` of `count`, from an input of this size. The floats round as in eager, which decides the taps."""
    position = scalar(at, dtype)
    if aligned:
        scale = scalar(size - 1, dtype) / at_least(scalar(count - 1, dtype), 1)
    elif factor is None or factor == 0:
        scale = scalar(size, dtype) / scalar(count, dtype)
    else:
        scale = cast(1 / scalar(factor, DType.F64), dtype)
    if "nearest" in name:
        return _nearest(cast(scale * (position + 0.5 if "exact" in name else position), DType.F32))
    source = scale * position if aligned else scale * (position + 0.5) - 0.5
    if "cubic" in name:
        return _cubic(source)
    return _linear(select(equal(build.index(size), build.index(count)), position, at_least(source, 0)))


def _copies(b: Call, dim: int, size: Size, count: Size, options: Sequence[Any]) -> int | None:
    """How often each element is just repeated. By a power of two, eager's floats are exact."""
    copies = next((factor for factor in (2, 4, 8) if count == factor * size), None)
    return copies if "nearest" in b.name and options[dim - 2] in (None, copies) else None


def _upsampled_taps(
    b: Call, dim: int, at: At, size: Size, count: Size, options: Sequence[Any]
) -> Iterator[tuple[At, Node]]:
    """Where in the input, and with what weights, an element that is resampled along `dim` alone comes from."""
    aligned, factors = (False, options) if "nearest" in b.name else (options[0], options[1:])
    wide = widened(b.dtype) if b.dtype.is_float else DType.F32
    for tap in _upsampling_taps(b.name, at[dim], size, count, aligned, factors[dim - 2], wide):
        yield replaced(at, dim, build.bound(tap.position, size, "clamp")), cast(tap.weight, widened(b.dtype))


_UPSAMPLINGS = [
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
]


@lowers(" ".join(_UPSAMPLINGS))
def _upsample(b: Call, x: Tensor, shape: At, *options: Any) -> Tensor:
    decline_unless(x.dtype.is_float or (x.dtype is DType.U8 and "nearest" in b.name))

    def along(x: Tensor, dim: int) -> Tensor:
        if copies := _copies(b, dim, x.shape[dim], b.shape[dim], options):
            return b.view(x, replaced(x.shape, dim, b.shape[dim]), lambda at: replaced(at, dim, at[dim] // copies))

        def element(at: At) -> Node:
            taps = _upsampled_taps(b, dim, at, x.shape[dim], b.shape[dim], options)
            return functools.reduce(operator.add, (x.read(place) * weight for place, weight in taps))

        return b.tabulate(x.dtype, replaced(x.shape, dim, b.shape[dim]), element)

    # Only the last dimension needs a gather, so it goes first, while there are few rows.
    return b.cast(functools.reduce(along, reversed(range(2, x.rank)), b.cast(x, widened(x.dtype))), x.dtype)


@lowers(" ".join(f"{name}_backward" for name in _UPSAMPLINGS))
def _upsample_backward(b: Call, grad: Tensor, outputs: At, inputs: At, *options: Any) -> Tensor:
    def along(grad: Tensor, dim: int) -> Tensor:
        if copies := _copies(b, dim, b.shape[dim], grad.shape[dim], options):
            return b.sum(b.reshape(grad, replaced(grad.shape, dim, b.shape[dim], copies)), [dim + 1])
        at = variables(grad.shape)
        taps = _upsampled_taps(b, dim, at, b.shape[dim], grad.shape[dim], options)
        updates = [Update(at, tuple(place), grad.read(at) * weight) for place, weight in taps]
        return b.nest(Result(b.tensor_type(grad.dtype, replaced(grad.shape, dim, b.shape[dim])), updates, "add", 0))

    return functools.reduce(along, range(2, grad.rank), b.cast(grad, widened(b.dtype)))


def _reflected(source: Node, size: Node, aligned: bool) -> Node:
    low, span = (0.0, size - 1) if aligned else (-0.5, size)
    distance = absolute(source - low)
    rest, is_even = apply("fmod", distance, span), equal(apply("fmod", floor(distance / span), 2), 0)
    return clamp(select(span > 0, select(is_even, rest, span - rest) + low, 0), 0, size - 1)


_PADDINGS: list[Callable[[Node, Node, bool], Node]] = [
    lambda source, size, aligned: source,
    lambda source, size, aligned: select(source > 0, select(source < size - 1, source, size - 1), 0),
    _reflected,
]
"""By torch's number for the mode: zeros, border, reflection."""


def _sampling_taps(point: Node, size: Node, mode: int, padding: int, aligned: bool) -> list[_Tap]:
    """`mode` is torch's number: bilinear, nearest, bicubic."""
    source = (point + 1) * ((size - 1) / 2) if aligned else (point + 1) * (size / 2) - 0.5
    pad = _PADDINGS[padding]
    if mode == 2:
        return [_Tap(pad(tap.position, size, aligned), tap.weight) for tap in _cubic(source)]
    source = pad(source, size, aligned)
    return _nearest(apply("round", source)) if mode == 1 else _linear(source)


@lowers("grid_sampler_2d grid_sampler_3d")
def _grid_sample(b: Call, x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    decline_unless(x.dtype in (DType.F32, DType.F64) and grid.dtype is x.dtype and (mode != 2 or x.rank == 4))
    spatial = x.shape[2:]

    def element(at: At) -> Node:
        # The grid lists a point's coordinates from the last dimension backwards.
        points = [grid.read((at[0], *at[2:], component)) for component in reversed(range(len(spatial)))]
        limits = [scalar(size, x.dtype) for size in spatial]
        taps = [_sampling_taps(point, size, mode, padding, aligned) for point, size in zip(points, limits, strict=True)]
        terms = []
        for corner, place, weight in _corners(taps, spatial):
            inside: Node = TRUE
            for tap, size in zip(corner, limits, strict=True):
                inside &= (tap.position >= 0) & (tap.position < size)
            terms.append(select(inside, x.read((*at[:2], *place)), 0) * weight)
        return functools.reduce(operator.add, terms)

    return b.tabulate(x.dtype, b.shape, element)
