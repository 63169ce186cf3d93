"""Activation functions, and the ops that autograd uses for their gradients."""

from __future__ import annotations

import math

from kcompile.dialects.sizes import Size
from kcompile.nests.build import apply, select
from kcompile.nests.scalars import Node
from kcompile.ops.builder import Tensor
from kcompile.ops.formulas import (
    absolute,
    at_least,
    clamp,
    equal,
    exp,
    like,
    log,
    log1p,
    log_sigmoid,
    sigmoid,
    square,
    tanh,
)
from kcompile.ops.pointwise import enter
from kcompile.ops.table import Call, axis, lowers

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def _normal_share(x: Node, approximate: str) -> Node:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
        return 1 / (1 + exp(x * (square(x) * (-2 * _GELU_SCALE * _GELU_CUBIC) - 2 * _GELU_SCALE)))
    return 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


def _gelu_backward(grad: Node, x: Node, approximate: str) -> Node:
    share = _normal_share(x, approximate)
    if approximate == "tanh":
        density = share * (1 - share) * (square(x) * (6 * _GELU_SCALE * _GELU_CUBIC) + 2 * _GELU_SCALE)
    else:
        density = exp(square(x) * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (share + x * density)


def _elu(x: Node, alpha: Node, scale: Node, input_scale: Node) -> Node:
    return select(x > 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))


def _elu_backward(grad: Node, alpha: Node, scale: Node, input_scale: Node, is_result: Node, x: Node) -> Node:
    slope = select(equal(is_result, 1), x + alpha * scale, alpha * scale * exp(x * input_scale))
    return select(x <= 0, grad * input_scale * slope, grad * scale)


def _softplus_backward(grad: Node, x: Node, beta: Node, threshold: Node) -> Node:
    growth = exp(x * beta)
    return select(x * beta > threshold, grad, grad * growth / (growth + 1))


def _mish_backward(grad: Node, x: Node) -> Node:
    gate = tanh(log1p(exp(x)))
    return grad * (gate + x * sigmoid(x) * (1 - square(gate)))


def _logit(x: Node, eps: Node | None) -> Node:
    if eps is not None:
        x = select(eps < 0, x, select(x < eps, eps, select(x > 1 - eps, 1 - eps, x)))
    return log(x / (1 - x))


def _logit_backward(grad: Node, x: Node, eps: Node | None) -> Node:
    slope = grad / (x * (1 - x))
    unclamped = select((x < 0) | (x > 1), math.nan, slope)
    return unclamped if eps is None else select(eps < 0, unclamped, select((x < eps) | (x > 1 - eps), 0, slope))


def _log_sigmoid_backward(grad: Node, x: Node) -> Node:
    small = exp(-absolute(x))
    return grad * select(x < 0, 1, small) / (1 + small)


enter(
    {
        "relu": lambda x: at_least(x, 0),
        "sigmoid": sigmoid,
        "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
        "tanh_backward": lambda grad, y: grad * (1 - square(y)),
        "gelu": lambda x, approximate: x * _normal_share(x, approximate),
        "gelu_backward": _gelu_backward,
        "silu": lambda x: x / (1 + exp(-x)),
        "silu_backward": lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
        "mish": lambda x: x * tanh(log1p(exp(x))),
        "mish_backward": _mish_backward,
        "elu": _elu,
        "celu": lambda x, alpha: _elu(x, alpha, like(x, 1), 1 / alpha),
        "elu_backward": _elu_backward,
        "leaky_relu _prelu_kernel": lambda x, slope: select(x > 0, x, x * slope),
        "leaky_relu_backward": lambda grad, x, slope, is_result: select(x > 0, grad, grad * slope),
        "hardtanh": clamp,
        "hardtanh_backward": lambda grad, x, low, high: select((x <= low) | (x >= high), 0, grad),
        "hardsigmoid": lambda x: clamp(x + 3, 0, 6) / 6,
        "hardsigmoid_backward": lambda grad, x: select((x > -3) & (x < 3), grad * (1 / 6), 0),
        "hardswish": lambda x: x * clamp(x + 3, 0, 6) / 6,
        "hardswish_backward": lambda grad, x: select(x <= -3, 0, select(x < 3, grad * (x / 3 + 0.5), grad)),
        "softplus": lambda x, beta, threshold: select(x * beta > threshold, x, log1p(exp(x * beta)) / beta),
        "softplus_backward": _softplus_backward,
        "logit": _logit,
        "logit_backward": _logit_backward,
        "native_dropout_backward": lambda grad, kept, scale: grad * kept * scale,
        "threshold": lambda x, threshold, value: select(x <= threshold, value, x),
        "threshold_backward": lambda grad, x, threshold: select(x <= threshold, 0, grad),
    }
)

enter(
    {
        "hardshrink": lambda x, limit: select(absolute(x) <= limit, 0, x),
        "softshrink": lambda x, limit: select(x > limit, x - limit, select(x < -limit, x + limit, x * 0)),
        "hardshrink_backward softshrink_backward": lambda grad, x, limit: select(absolute(x) <= limit, 0, grad),
    },
    rounded=3,
)


@lowers("log_sigmoid_forward", probed=True)
def _log_sigmoid(b: Call, x: Tensor) -> tuple[Tensor, Tensor]:
    has_buffer = b.shape_of(1) == x.shape
    buffer = b.compute(x.dtype, lambda x: exp(-absolute(x)), x) if has_buffer else b.full(b.shape_of(1), 0, x.dtype)
    return b.compute(x.dtype, log_sigmoid, x), buffer


@lowers("log_sigmoid_backward")
def _log_sigmoid_gradient(b: Call, grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return b.compute(b.dtype, _log_sigmoid_backward, grad, x)


@lowers("_prelu_kernel_backward")
def _prelu_backward(b: Call, grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return (
        b.compute(b.dtype, lambda grad, x, weight: select(x > 0, grad, grad * weight), grad, x, weight),
        b.compute(b.dtype, lambda grad, x: select(x > 0, 0, grad * x), grad, x),
    )


def _halves(b: Call, x: Tensor, dim: int, half: Size) -> tuple[Tensor, Tensor]:
    return b.narrow(x, dim, 0, half), b.narrow(x, dim, half, half)


@lowers("glu")
def _glu(b: Call, x: Tensor, dim: int) -> Tensor:
    if not x.dtype.is_float:
        b.refuse(f"it takes floats, not {x.dtype.torch_name}")
    dim = axis(dim, x.rank)
    return b.compute(x.dtype, lambda value, gate: value * sigmoid(gate), *_halves(b, x, dim, b.shape[dim]))


@lowers("glu_backward")
def _glu_backward(b: Call, grad: Tensor, x: Tensor, dim: int) -> Tensor:
    dim = axis(dim, x.rank)
    value, gate = _halves(b, x, dim, grad.shape[dim])
    gate = b.compute(x.dtype, sigmoid, gate)
    to_value = b.compute(x.dtype, lambda grad, gate: grad * gate, grad, gate)
    to_gate = b.compute(x.dtype, lambda grad, value, gate: (1 - gate) * gate * value * grad, grad, value, gate)
    return b.concat([to_value, to_gate], dim)
