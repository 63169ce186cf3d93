"""Loss functions, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.nests import build
from kcompile.nests.build import cast, select
from kcompile.nests.scalars import Node
from kcompile.ops.builder import Domain, Scalar, Tensor, scalar, widened
from kcompile.ops.formulas import (
    absolute,
    at_least,
    equal,
    exp,
    log,
    log1p,
    log_sigmoid,
    sign,
    square,
    unequal,
)
from kcompile.ops.table import Call, decline_unless, lowers

_NONE, _MEAN, _SUM = range(3)


def _reduced(b: Call, losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    return b.mean(losses, range(losses.rank)) if reduction == _MEAN else b.sum(losses)


def _loss(formula: Callable[..., Node], b: Call, x: Tensor, target: Tensor, reduction: int, *options: Scalar) -> Tensor:
    # Eager's soft margin is several ops, whose exponential overflows in f16.
    decline_unless(b.name != "soft_margin_loss" or b.dtype is not DType.F16)
    return _reduced(b, b.compute(b.dtype, formula, x, target, *options), reduction)


def _loss_backward(
    slope: Callable[..., Node], b: Call, grad: Tensor, x: Tensor, target: Tensor, reduction: int, *options: Any
) -> Tensor:
    def element(grad: Node, count: Node, *operands: Node) -> Node:
        return slope(*operands) * (grad / count)

    return b.compute(b.dtype, element, grad, x.numel if reduction == _MEAN else 1, x, target, *options)


def _smooth_l1(x: Node, target: Node, beta: Node) -> Node:
    gap = absolute(x - target)
    return select(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta)


def _huber(x: Node, target: Node, delta: Node) -> Node:
    gap = absolute(x - target)
    return select(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))


def _soft_margin_slope(x: Node, target: Node) -> Node:
    growth = exp(-x * target)
    return -target * growth / (1 + growth)


# The loss of one element, and its derivative.
_ELEMENTWISE: dict[str, tuple[Callable[..., Node], Callable[..., Node]]] = {
    "mse_loss": (lambda x, target: square(x - target), lambda x, target: 2 * (x - target)),
    "smooth_l1_loss": (
        _smooth_l1,
        lambda x, target, beta: select(absolute(x - target) >= beta, sign(x - target), (x - target) / beta),
    ),
    "huber_loss": (
        _huber,
        lambda x, target, delta: select(absolute(x - target) > delta, delta * sign(x - target), x - target),
    ),
    "soft_margin_loss": (lambda x, target: log1p(exp(-x * target)), _soft_margin_slope),
}
for _name, (_formula, _slope) in _ELEMENTWISE.items():
    lowers(_name, probed=True)(functools.partial(_loss, _formula))
    lowers(f"{_name}_backward")(functools.partial(_loss_backward, _slope))


@lowers("binary_cross_entropy", probed=True)
def _binary_cross_entropy(b: Call, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    def element(x: Node, target: Node, weight: Node) -> Node:
        valid = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
        loss = (target - 1) * at_least(log1p(-x), -100) - target * at_least(log(x), -100)
        return build.check(loss * weight, valid, "value", "binary_cross_entropy takes values between 0 and 1")

    return _reduced(b, b.compute(b.dtype, element, x, b.reshape(target, x.shape), weight or 1), reduction)


@lowers("binary_cross_entropy_backward")
def _binary_cross_entropy_backward(
    b: Call, grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    def slope(x: Node, target: Node, weight: Node) -> Node:
        return (x - target) / at_least((1 - x) * x, 1e-12) * weight

    return _loss_backward(slope, b, grad, x, b.reshape(target, x.shape), reduction, weight or 1)


@lowers("binary_cross_entropy_with_logits", probed=True)
def _binary_cross_entropy_with_logits(
    b: Call, x: Tensor, target: Tensor, weight: Tensor | None, positive_weight: Tensor | None, reduction: int
) -> Tensor:
    def element(x: Node, target: Node, weight: Node, positive: Node) -> Node:
        gain = log_sigmoid(x) * ((positive - 1) * target + 1) if positive_weight else log_sigmoid(x)
        return ((1 - target) * x - gain) * weight

    return _reduced(b, b.compute(b.dtype, element, x, target, weight or 1, positive_weight or 1), reduction)


def _classes(b: Call, x: Tensor, target: Tensor, ignored: Size) -> tuple[Domain, Size, Tensor]:
    """The domain of the targets that count, each one's class, and which they are."""
    counts = b.map(lambda target: unequal(cast(target, DType.I64), scalar(ignored, DType.I64)), target)
    domain = Domain(target.shape)
    domain.restrict(counts, domain.at)
    return domain, domain.look(target, domain.at, x.shape[min(x.rank - 1, 1)]), counts


@lowers("nll_loss_forward nll_loss2d_forward")
def _nll_loss(
    b: Call, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Size
) -> tuple[Tensor, Tensor]:
    decline_unless(x.dtype.is_float and target.dtype in (DType.I64, DType.U8))
    decline_unless(weight is None or weight.dtype is x.dtype)
    if x.rank == 1:
        target = b.reshape(target, [])
    domain, label, counts = _classes(b, x, target, ignored)
    picked = b.gather(domain, x, (*domain.at[:1], label, *domain.at[1:]))
    weights = b.gather(domain, b.reshape(weight, [weight.numel]), [label]) if weight else counts
    losses = b.compute(widened(x.dtype), lambda picked, weight: 0 - picked * weight, picked, weights)
    if reduction == _NONE and x.rank > 1:
        return losses, b.full([], 0, x.dtype)
    total, total_weight = b.sum(losses), b.sum(weights)
    if reduction == _MEAN:
        total = b.compute(x.dtype, lambda total, weight: total / weight, total, total_weight)
    return total, total_weight


@lowers("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    b: Call,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: Size,
    total_weight: Tensor,
) -> Tensor:
    """A comparison with each class, not a scatter, so that it fuses into the gradient of the softmax before it."""
    dim = min(x.rank - 1, 1)
    spread = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
    target, grad = b.reshape(target, spread), b.reshape(grad, spread if grad.numel != 1 else [])
    domain, label, counts = _classes(b, x, target, ignored)
    weights = b.gather(domain, b.reshape(weight, [weight.numel]), [label]) if weight else 1
    divisor = total_weight if reduction == _MEAN else 1
    slopes = b.compute(b.dtype, lambda grad, weight, divisor: -grad / divisor * weight, grad, weights, divisor)

    def element(slope: Node, counts: Node, target: Node, label: Node) -> Node:
        return select(counts & equal(cast(target, DType.I64), label), slope, 0)

    return b.map(element, slopes, counts, target, b.iota(x.shape[dim], x.rank - dim - 1))
