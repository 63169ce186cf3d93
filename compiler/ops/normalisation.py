"""Softmax and the norm layers, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.nests.build import apply, select
from kcompile.nests.scalars import Node
from kcompile.ops.builder import At, Scalar, Tensor, widened
from kcompile.ops.formulas import equal, exp, log, rsqrt, square
from kcompile.ops.table import Call, axes, decline_unless, lowers

_Gradients = tuple[Tensor, Tensor, Tensor]


def _expect_floats(b: Call, x: Tensor) -> None:
    if not x.dtype.is_float:
        b.refuse(f"it takes floats, not {x.dtype.torch_name}")


def _exponentials(b: Call, x: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """The greatest element of each row, the exponentials of the distances from it, and their sum."""
    _expect_floats(b, x)
    dims, wide = axes(dim, x.rank), widened(x.dtype)
    peak = b.reduce("max", x, dims, True, wide)
    weights = b.compute(wide, lambda x, peak: exp(x - peak), x, peak)
    return peak, weights, b.sum(weights, dims, keep=True)


@lowers("_softmax")
def _softmax(b: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    _, weights, total = _exponentials(b, x, dim)
    return b.compute(b.dtype, lambda weight, total: weight * (1 / total), weights, total)


@lowers("_safe_softmax")
def _safe_softmax(b: Call, x: Tensor, dim: int, dtype: Any) -> Tensor:
    def share(peak: Node, weight: Node, total: Node) -> Node:
        return select(equal(peak, -math.inf), 0, weight * (1 / total))

    return b.compute(b.dtype, share, *_exponentials(b, b.cast(x, b.dtype), dim))


@lowers("_log_softmax")
def _log_softmax(b: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    peak, _, total = _exponentials(b, x, dim)
    return b.compute(b.dtype, lambda x, peak, log_total: x - peak - log_total, x, peak, b.map(log, total))


@lowers("_softmax_backward_data")
def _softmax_backward(b: Call, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    total = b.sum(b.compute(widened(y.dtype), lambda grad, y: grad * y, grad, y), axes(dim, y.rank), keep=True)
    return b.compute(b.dtype, lambda grad, y, total: y * (grad - total), grad, y, total)


@lowers("_log_softmax_backward_data")
def _log_softmax_backward(b: Call, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    total = b.sum(grad, axes(dim, y.rank), keep=True)
    return b.compute(b.dtype, lambda grad, y, total: grad - exp(y) * total, grad, y, total)


def _statistics(
    b: Call, x: Tensor, dims: Sequence[int], eps: Scalar, exact: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the biased variance and the reciprocal of the deviation, with the reduced dimensions kept."""
    _expect_floats(b, x)
    mean = b.cast(b.mean(b.cast(x, DType.F64) if exact else x, dims, keep=True), widened(x.dtype))
    variance = b.mean(b.compute(mean.dtype, lambda x, mean: square(x - mean), x, mean), dims, keep=True)
    return mean, variance, _reciprocal_deviation(b, variance, eps)


def _reciprocal_deviation(b: Call, variance: Tensor, eps: Scalar) -> Tensor:
    return b.compute(widened(variance.dtype), lambda variance, eps: rsqrt(variance + eps), variance, eps)


def _centred_and_scaled(x: Node, mean: Node, rstd: Node, weight: Node, *bias: Node) -> Node:
    return sum(bias, (x - mean) * rstd * weight)


def _scaled_and_shifted(x: Node, mean: Node, rstd: Node, weight: Node, bias: Node | float = 0.0) -> Node:
    """How eager rounds a batch norm, and so which side of a ReLU's kink an element falls on."""
    scale = rstd * weight
    return apply("fma", x, scale, apply("fma", -mean, scale, bias))


def _normalised(
    b: Call,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    formula: Callable[..., Node] = _centred_and_scaled,
) -> Tensor:
    for parameter in (weight, bias):
        # Eager's one mix of dtypes is f32 parameters for f16 or bf16 input.
        if parameter and parameter.dtype not in (x.dtype, widened(x.dtype)):
            b.refuse(f"the input is {x.dtype.torch_name}, but a parameter is {parameter.dtype.torch_name}")
    return b.compute(x.dtype, formula, x, mean, rstd, weight or 1, *([bias] if bias else []))


def _gradients(
    b: Call,
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    dims: Sequence[int] | None,
    shared: Sequence[int],
) -> _Gradients:
    """For the input, the weight and the bias.

    The statistics were taken over `dims`, or are constants; the parameters are `shared` along the other list.
    """
    wide = widened(x.dtype)
    normal = b.compute(wide, lambda x, mean, rstd: (x - mean) * rstd, x, mean, rstd)
    scaled = b.compute(wide, lambda grad, weight: grad * weight, grad, weight or 1)
    # Along what the statistics and the parameters both span, one pair of sums serves all three gradients.
    common = [dim for dim in shared if dims is None or dim in dims]
    plain = b.sum(grad, common, keep=True)
    tilted = b.sum(b.compute(wide, lambda grad, normal: grad * normal, grad, normal), common, keep=True)
    if dims is None:
        to_input = b.compute(x.dtype, lambda scaled, rstd: scaled * rstd, scaled, rstd)
    else:
        count, rest = sizes.product(x.shape[dim] for dim in dims), [dim for dim in dims if dim not in common]
        weighted = (b.compute(wide, lambda part, weight: part * weight, part, weight or 1) for part in (plain, tilted))
        shift, tilt = (b.compute(wide, lambda total, n: total / n, b.sum(part, rest, True), count) for part in weighted)

        def element(scaled: Node, normal: Node, shift: Node, tilt: Node, rstd: Node) -> Node:
            return (scaled - shift - normal * tilt) * rstd

        to_input = b.compute(x.dtype, element, scaled, normal, shift, tilt, rstd)
    return to_input, b.sum(tilted, shared), b.sum(plain, shared)


@lowers("native_layer_norm")
def _layer_norm(b: Call, x: Tensor, shape: At, weight: Tensor | None, bias: Tensor | None, eps: Scalar) -> list[Tensor]:
    decline_unless(0 not in shape)
    mean, _, rstd = _statistics(b, x, range(x.rank - len(shape), x.rank), eps)
    return [_normalised(b, x, mean, rstd, weight, bias), mean, rstd]


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    b: Call, grad: Tensor, x: Tensor, shape: At, mean: Tensor, rstd: Tensor, weight: Tensor | None, *unused: Any
) -> _Gradients:
    outer = x.rank - len(shape)
    return _gradients(b, grad, x, mean, rstd, weight, range(outer, x.rank), range(outer))


def _grouped(b: Call, x: Tensor, groups: int) -> Tensor:
    return b.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def _per_group(b: Call, parameter: Tensor | None, grouped: Tensor) -> Tensor | None:
    return parameter and b.reshape(parameter, (*grouped.shape[1:3], *[1] * (grouped.rank - 3)))


@lowers("native_group_norm")
def _group_norm(
    b: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    n: Size,
    c: Size,
    area: Size,
    groups: int,
    eps: Scalar,
) -> list[Tensor]:
    decline_unless(0 not in x.shape[1:])
    grouped = _grouped(b, x, groups)
    mean, _, rstd = _statistics(b, grouped, range(2, grouped.rank), eps)
    y = _normalised(b, grouped, mean, rstd, _per_group(b, weight, grouped), _per_group(b, bias, grouped))
    return [y, mean, rstd]


@lowers("native_group_norm_backward")
def _group_norm_backward(
    b: Call, grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *sizes: Any
) -> _Gradients:
    groups = sizes[3]
    grad, x = _grouped(b, grad, groups), _grouped(b, x, groups)
    mean, rstd = (b.reshape(each, (*x.shape[:2], *[1] * (x.rank - 2))) for each in (mean, rstd))
    return _gradients(b, grad, x, mean, rstd, _per_group(b, weight, x), range(2, x.rank), [0, *range(3, x.rank)])


def _per_channel(b: Call, row: Tensor, x: Tensor) -> Tensor:
    b.expect(row.numel, "eq", x.shape[1], "a parameter has {0} elements for {1} channels")
    return b.along(row, 1, x.rank)


@lowers("native_batch_norm _native_batch_norm_legit_functional")
def _batch_norm(
    b: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> list[Tensor]:
    decline_unless(x.numel != 0 and x.dtype.is_float)
    dims = [0, *range(2, x.rank)]
    running = [_per_channel(b, row, x) for row in (running_mean, running_variance) if row]
    decline_unless(all(row.dtype in (x.dtype, widened(x.dtype)) for row in running))
    if training:
        decline_unless(len(b.types) == 3 + len(running))
        # Eager takes this mean in f64.
        mean, variance, rstd = _statistics(b, x, dims, eps, exact=True)
        count = sizes.product(x.shape[dim] for dim in dims)
        unbiased = b.compute(variance.dtype, lambda variance, n: variance * n / (n - 1), variance, count)
        running = [
            b.compute(old.dtype, lambda old, new, momentum: momentum * new + (1 - momentum) * old, old, new, momentum)
            for old, new in zip(running, (mean, unbiased), strict=False)
        ]
    else:
        decline_unless(len(running) == 2)
        mean, rstd = running[0], _reciprocal_deviation(b, running[1], eps)
    weight, bias = (parameter and _per_channel(b, parameter, x) for parameter in (weight, bias))
    y = _normalised(b, x, mean, rstd, weight, bias, _scaled_and_shifted)
    saved = [b.full([0], 0, DType.F32)] * 2 if b.shape_of(1) == (0,) else [mean, rstd]
    return [y, *saved, *running][: len(b.types)]


@lowers("_native_batch_norm_legit.no_stats")
def _batch_norm_alone(b: Call, x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> list[Tensor]:
    return _batch_norm(b, x, weight, bias, None, None, *options)


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm_fixed(b: Call, *arguments: Any) -> list[Tensor]:
    x, weight, bias, mean, variance, momentum, eps = arguments
    return _batch_norm(b, x, weight, bias, mean, variance, False, momentum, eps)


@lowers("native_batch_norm_backward")
def _batch_norm_backward(
    b: Call,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    mean: Tensor,
    rstd: Tensor,
    training: bool,
    eps: Scalar,
    wanted: Sequence[bool],
) -> _Gradients:
    if not training:
        mean, rstd = running_mean, _reciprocal_deviation(b, running_variance, eps)
    dims = [0, *range(2, x.rank)]
    mean, rstd, weight = _per_channel(b, mean, x), _per_channel(b, rstd, x), weight and _per_channel(b, weight, x)
    return _gradients(b, grad, x, mean, rstd, weight, dims if training else None, dims)
