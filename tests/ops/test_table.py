"""A case for each family of entries. A family is one compiled function, since compiling is most of the time taken."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from differential import assert_same, check, check_raises
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

import kcompile
from kcompile import ops as aten
from kcompile.dialects import host
from kcompile.dialects.literals import Arguments, Operand
from kcompile.dialects.types import DType, TensorType
from kcompile.ops.table import TABLE
from kcompile.passes.pipeline import context
from kcompile.passes.verify_devices import VerifyDevices

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.5, -3.0, 7.25, 1e-3, 90.0, -90.0, math.inf, -math.inf, math.nan]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def pairs(values, dtype):
    return torch.tensor(list(itertools.product(values, values)), dtype=dtype).T.contiguous().unbind()


def each(functions):
    return lambda *args: {name: function(*args) for name, function in functions.items()}


def named(owner, names):
    return {name: getattr(owner, name) for name in names.split()}


UNARY = {
    **named(torch, "abs acos acosh asin asinh atan atanh ceil cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1"),
    **named(torch, "floor frac isinf isnan isneginf isposinf lgamma log log10 log1p log2 logit nan_to_num neg angle"),
    **named(torch, "reciprocal round rsqrt sigmoid sign signbit sin sinc sinh sqrt tan tanh trunc logical_not"),
    **{f"pow {power}": lambda x, power=power: x**power for power in (0, 2, 3, 7, -1, -6, 0.5, -0.5, 1.7)},
    "entr": torch.special.entr,
}
ACTIVATIONS = {
    **named(F, "celu elu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu selu silu softplus"),
    **named(F, "softshrink sigmoid tanh"),
    "gelu": lambda x: F.gelu(x.clamp(-99, 99)),
    "gelu tanh": lambda x: F.gelu(x.clamp(-9, 9), approximate="tanh"),
    "threshold": lambda x: F.threshold(x, 0.5, 2),
}
BINARY = {
    **named(torch, "add sub mul div floor_divide fmod remainder maximum minimum fmax fmin atan2 hypot copysign pow"),
    **named(
        torch, "eq ne lt le gt ge logical_and logical_or logical_xor logaddexp logaddexp2 xlogy heaviside nextafter"
    ),
    "lerp": lambda x, y: torch.lerp(x, y, 0.75),
    "clamp": lambda x, y: x.clamp(y, y + 1),
}
ON_INTEGERS = {
    **named(torch, "add sub mul div maximum minimum gcd lcm bitwise_and bitwise_or bitwise_xor lt"),
    **named(torch, "bitwise_left_shift bitwise_right_shift pow"),
    "floor_divide": lambda x, y: x // (y | 1),
    "remainder": lambda x, y: x % (y | 1),
    "cube": lambda x, y: x**3 - x.sign() * ~y,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_unary(target, dtype):
    check(each(UNARY), torch.tensor(SPECIAL, dtype=dtype), target=target)


def test_activations(target):
    check(each(ACTIVATIONS), torch.tensor(SPECIAL), target=target)
    check(
        lambda x: torch.stack([f(row) for f, row in zip(ACTIVATIONS.values(), x, strict=True)]),
        (3 * randn(len(ACTIVATIONS), 9)).requires_grad_(),
        target=target,
        grad=True,
    )


def test_binary(target):
    check(each(BINARY), *pairs(SPECIAL, torch.float32), target=target)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integers(target, dtype):
    check(each(ON_INTEGERS), *pairs([0, 1, -1, 2, -3, 7, 70, 127, -127], dtype), target=target)


def test_promotion_and_rounding_are_exact(target):
    def mixed(half, small, flag, single):
        return (
            half * 0.1,
            half + 0.1,
            half / 3,
            half == 0.1,
            half + single[0],
            small + 300,
            small * half,
            flag + flag,
            small > 2.5,
        )

    half = torch.cat([randn(40) * 50, torch.tensor([0.1])]).half()
    check(mixed, half, torch.arange(41, dtype=torch.uint8) * 6, half > 0, randn(41), target=target, tol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda n: (n > 0) - (n > 1),
        lambda n: n.softmax(0),
        lambda n: n.var(),
        lambda n: n.float() & n,
        lambda n: n**-1,
        lambda n: F.gelu(n),
        lambda n: n.to(torch.uint8).masked_fill(n > 0, 300),
        lambda n: torch.full_like(n, math.inf),
    ],
)
def test_dtypes_that_eager_refuses(function):
    check_raises(function, torch.arange(4), target="cpu", error=RuntimeError)


FAMILIES = {
    "views": lambda x: [
        x.permute(2, 0, 3, 1).reshape(7, -1)[1::2, -9:] + 1,
        x.flip(0, 3).roll((1, -2), (1, 2)),
        x.repeat(2, 1, 1, 2).unfold(3, 3, 2).diagonal(1, 2, 3) + 1,
        torch.cat([x, x[:, :1].expand(2, 3, 7, 6)], 1).tril(-1),
        x[0, 0].diag_embed(1),
        x.diagonal_scatter(x[..., 0, :5], 1, 2, 3).slice_scatter(x[..., :3], 3, step=2),
        F.pixel_shuffle(x, 2),
    ],
    "padding": lambda x: [F.pad(x, (2, -1, 0, 3), mode) for mode in ("constant", "reflect", "replicate")],
    "reductions": lambda x: [
        *(x.sum((0, 2)), x.prod(3), x.mean(1, True), x.amax((1, 3)), *x.min(2), x.argmax(), *torch.std_mean(x, 1)),
        *(x.logsumexp(2), x.norm(3, 1), (x > 1).any(0), x.cumsum(2), *x.cummax(3), *x.topk(2, 1, largest=False)),
    ],
    "normalisation": lambda x: [
        x.softmax(1),
        x.log_softmax(-1),
        F.layer_norm(x, (6,), x[0, 0, 0], x[0, 0, 1]),
        F.group_norm(x, 2, x[0, :, 0, 0]),
        F.batch_norm(x, None, None, x[0, :, 0, 0], x[1, :, 0, 0], training=True),
    ],
    "losses": lambda x: [
        *(
            loss(x[0], x[1].detach().sigmoid())
            for loss in (F.mse_loss, F.huber_loss, F.smooth_l1_loss, F.soft_margin_loss)
        ),
        F.binary_cross_entropy(x[0].sigmoid(), x[1].detach().sigmoid(), reduction="sum"),
        F.binary_cross_entropy_with_logits(x[0], x[1].detach().sigmoid(), reduction="none"),
        F.cross_entropy(x, x.argmin(1)),
    ],
    "pooling": lambda x: [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, (4, 3), 2, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(x, (3, 4)),
        F.adaptive_max_pool3d(x, 2),
        F.unfold(x, 2, 2, 1),
    ],
    "resampling": lambda x: [
        F.interpolate(x, (9, 4), mode="bilinear"),
        F.interpolate(x, scale_factor=1.5, mode="nearest"),
        F.interpolate(x[0], 11, mode="linear", align_corners=True),
        F.grid_sample(x.detach(), x.detach()[:, 0].reshape(2, 7, 3, 2), align_corners=False),
    ],
    "contractions": lambda x: [
        torch.einsum("bcik,bcjk->bcij", x, x),
        x[..., :3] @ x.detach()[0, 0, :3, :3],
        torch.linalg.cross(x[..., :3], x[..., 3:]),
        x[0, 0] @ x[1, 1, 1],
        torch.cdist(x[0], x[1]),
        torch.pdist(x[0, 0].detach()),
    ],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_family(target, family):
    x = randn(2, 4, 7, 6).requires_grad_(target == "cpu")
    check(FAMILIES[family], x, target=target, grad=x.requires_grad)


def test_ties_and_nans_in_a_window_and_in_topk(target):
    x = torch.tensor([1.0, 1, math.nan, math.nan, -math.inf, -math.inf, 2, math.inf]).repeat(1, 2, 1)

    def choose(x):
        return F.max_pool2d(x, 2, return_indices=True), x.topk(3).values, x.topk(8, largest=False).values, x.cummin(2)

    check(choose, x, target=target)


def test_a_long_scan(target):
    check(lambda x: (x.cumsum(0), (x > 0).nonzero()), randn(20_011), target=target)


def test_counting(target):
    def count(x, n):
        return (
            x.histc(7, -1, 2),
            n.unique_consecutive(return_inverse=True, return_counts=True),
            torch.bucketize(x, n.float()),
        )

    check(count, randn(50), torch.tensor([-1, -1, 0, 2, 2, 2]), target=target)


def test_foreach_ops_fuse(target):
    def step(weights, gradients):
        torch._foreach_mul_(weights, 0.9)
        torch._foreach_addcdiv_(weights, gradients, torch._foreach_exp(gradients), [0.5, 2.0])

    check(step, [randn(5), randn(2, 3)], [randn(5, seed=1), randn(2, 3, seed=1)], target=target)


def test_views_of_sizes_that_change():
    def views(x, k):
        return (
            x[-k:, k - 3] + 1,
            x.roll(k, 0),
            x.reshape(-1, x.size(0)) + 1,
            torch.cat([x[:k], x[k:]]),
            F.pad(x, (k, 1)),
        )

    compiled = kcompile.compile(views, strict=True)
    for rows, k in [(5, 2), (6, 4), (9, 5), (4, 7), (8, 1)]:
        assert_same(views, compiled, randn(rows, rows + 3), k, target="cpu")


def test_split_points_in_a_tensor():
    check(
        lambda x, points: [piece + 1 for piece in x.tensor_split(points, 1)],
        randn(2, 9),
        torch.tensor([2, -3, 20]),
        target="cpu",
    )


def test_shuffles_of_sizes_that_change():
    def shuffles(x):
        return F.channel_shuffle(x, 2), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)

    compiled = kcompile.compile(shuffles, strict=True)
    for step in (1, 2, 3):
        assert_same(shuffles, compiled, randn(2, 4 * step, 2 + 4 * step, 6 * step + 8), target="cpu")


def overload(name):
    namespace, _, rest = name.rpartition("::")
    packet, _, variant = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), variant or "default")


def test_no_entry_can_escape_the_device_check():
    """Each op of the table, on each mix of devices, stays a call, which the one verifier refuses."""
    transfers, tried = {"copy", "_to_copy"}, 0
    for op in map(overload, TABLE.keys() - transfers):
        kinds = [str(parameter.type) for parameter in op._schema.arguments]
        count = min(sum("Tensor" in kind for kind in kinds), 4)
        for devices in itertools.product(["cpu", "cuda:0"], repeat=count):
            if len(set(devices)) < 2:
                continue
            block = Block(arg_types=[TensorType.of(DType.F32, [2, 2], device) for device in devices])
            types, tensors = [block.args[0].type], itertools.cycle(block.args)
            args = [next(tensors) if "Tensor" in kind else 0 for kind in kinds]
            assert aten.lower(block, None, op, args, {}, types) is None and block.is_empty
            call = host.CallOp(str(op), Arguments(tuple(map(Operand, range(count)))), block.args, types)
            block.add_ops([call, host.ReturnOp(call.results)])
            with pytest.raises(kcompile.DeviceError, match="needs its operands on one device"):
                VerifyDevices("cuda:0").apply(context(), ModuleOp([host.FuncOp("f", block, "abcd"[:count], {})]))
            tried += 1
    assert tried > len(TABLE)


@pytest.mark.parametrize(("dtype", "huge"), [(torch.float32, 3e38), (torch.float64, 1.7e308)])
def test_a_variance_overflows_only_where_eagers_does(dtype, huge):
    root, inf = huge**0.5, torch.inf
    rows = [[huge] * 6, [root / 2, -root / 2] * 3, [0] * 5 + [root / 1.1], [1e6, 1e6 + 1] * 3, [1] * 5 + [inf]]
    rows += [[0] * 5 + [2 * root], [root, -root, 0] * 2, [huge, -huge, 0] * 2] * (dtype is torch.float32)
    x = torch.tensor(rows[:1] + rows[2:] if dtype is torch.float64 else rows, dtype=dtype)
    check(lambda x: (x.var(1), x.std(1), *torch.var_mean(x.t(), 0, correction=0)), x, target="cpu")
