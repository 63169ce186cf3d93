"""Compiled functions in torch's autograd."""

import pytest
import torch
import torch.nn.functional as F
import train_graph_network
from differential import assert_same, check
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import kcompile

INDEX = torch.tensor([2, 0, 2, 1, 2])
SOURCE = torch.tensor([[0.3, -1.2], [0.8, 0.4], [-0.6, 1.7], [1.1, -0.9], [0.2, 0.7]], dtype=torch.float64)
ZEROED = SOURCE * torch.tensor([[1, 1], [0, 1], [0, 1], [0, 0], [0, 0]])


def doubles(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def propagate(x, src, dst, w):
    return torch.zeros_like(x).index_add(0, dst, x[src] * w[:, None]).relu()


def wide(index, like):
    return index[:, None].expand_as(like)


FAMILIES = {
    "index": lambda base, src: base[INDEX] * src,
    "gather": lambda base, src: base.gather(0, wide(INDEX, src)) * src,
    "index_add": lambda base, src: base.index_add(0, INDEX, src * src, alpha=2),
    "index_put": lambda base, src: base.index_put((INDEX,), src, accumulate=True).sin(),
    "scatter": lambda base, src: base.scatter(0, wide(INDEX[:2], src[:2]), src[:2]).exp(),
    "scatter_from_larger_source": lambda base, src: base.scatter_add(0, INDEX[:3, None], src).exp(),
    **{
        f"scatter_{how}": lambda base, src, how=how: base.scatter_reduce(0, wide(INDEX, src), src, how).square()
        for how in ("sum", "prod", "mean", "amax", "amin")
    },
    "mask": lambda base, src: src[src > 0].square().sum() * base,
    "reductions": lambda base, src: src.var(0) * base.amax(0) + src.logsumexp(0) * base.prod(0) + src.norm(dim=0),
    "softmax": lambda base, src: F.layer_norm(src.softmax(0), (2,), base[0], base[1]).cumsum(0),
    "product_with_zeros": lambda base, src: (src * (INDEX != 1)[:, None]).prod(0) * base,
    "segment_reduce": lambda base, src: torch.segment_reduce(src * src, "sum", lengths=INDEX[:4]).exp(),
    **{
        f"segment_{how}": lambda base, src, how=how: torch.segment_reduce(src, how, offsets=INDEX[1:4].cumsum(0)).exp()
        for how in ("mean", "max", "prod")
    },
    **{
        f"embedding_bag_{how}": lambda base, src, how=how: F.embedding_bag(INDEX, base, INDEX[1:3], mode=how).sin()
        for how in ("mean", "max")
    },
    "scatter_prod_with_zeros": lambda base, src: base.scatter_reduce(0, wide(INDEX, src), src - ZEROED, "prod"),
    "embedding_bag": lambda base, src: F.embedding_bag(
        INDEX, base, INDEX[1:3], mode="sum", per_sample_weights=src[:, 0]
    ).sin(),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_first_and_second_derivatives(name):
    compiled, args = kcompile.compile(FAMILIES[name]), (doubles(3, 2), SOURCE.clone().requires_grad_())
    assert gradcheck(compiled, args)
    assert gradgradcheck(compiled, args, fast_mode=True)


def test_message_passing_saves_nothing_of_edges_by_features(target):
    args = torch.randn(9, 16, requires_grad=True), torch.randint(9, (50,)), torch.randint(9, (50,)), torch.rand(50)
    compiled, sizes = check(propagate, *args, target=target, grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        compiled(*(arg.to("cuda" if target == "cuda" else "cpu") for arg in args))
    assert sizes and max(sizes) <= 9 * 16


def test_explain_and_emit_show_the_backward_pass():
    x = torch.randn(8, requires_grad=True)
    assert len(kcompile.explain(torch.sin, x).kernels) == 2
    assert "sin_backward" in kcompile.emit(torch.sin, "tensor", x)


def test_gradients_with_changing_sizes():
    compiled = kcompile.compile(propagate)
    for nodes, edges in [(5, 7), (6, 9), (8, 20), (3, 11)]:
        args = doubles(nodes, 3), torch.randint(nodes, (edges,)), torch.randint(nodes, (edges,)), doubles(edges)
        assert_same(propagate, compiled, *args, target="cpu", grad=True)
    assert gradgradcheck(compiled, args, fast_mode=True)
    assert kcompile.compilations(compiled) == 2


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.gain * gradient, None


def test_custom_functions_no_grad_and_detach():
    weight, reverse = torch.randn(4, requires_grad=True), Reverse.apply

    def program(x):
        with torch.no_grad():
            scale = x.abs().max()
        y = x * x.detach() / scale
        with torch.no_grad():
            y.clamp_(max=0.1)
        return y + Reverse.apply(weight, 3.0) * reverse(weight, 5.0), Reverse.apply(x, 2.0)

    x, gradients = torch.randn(4, requires_grad=True), []
    for function in (program, kcompile.compile(program)):
        gradients.append(torch.autograd.grad(sum(function(x)).sum(), (x, weight)))
    torch.testing.assert_close(*gradients)


def test_in_place_on_an_input_with_history():
    def scale(h, w):
        h[1:].mul_(w)
        return h.sin()

    def program(function):
        return lambda x, w: function(h := x * 2, w) + h

    assert_same(program(scale), program(kcompile.compile(scale)), doubles(4), doubles(3), target="cpu", grad=True)


def test_an_unused_result_sends_no_nan_back():
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    used, _ = kcompile.compile(lambda x: (x * 2, x.sqrt()))(x)
    assert torch.autograd.grad(used.sum(), x)[0].tolist() == [2, 2]


def test_a_saved_input_that_was_modified_raises():
    x = torch.randn(3, requires_grad=True) * 1
    y = kcompile.compile(lambda x: x * x)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_dropout_keeps_its_mask():
    x = torch.ones(64, requires_grad=True)
    y = kcompile.compile(lambda x: F.dropout(x * x, 0.5))(x)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close((first, torch.autograd.grad(first.sum(), x)[0]), (2 * y, 2 * y))


def test_training_on_forces(target):
    def forces(positions, stiffness):
        def energy(p):
            return (stiffness * (p[1:] - p[:-1]).norm(dim=1) ** 3).sum()

        positions = positions.detach().requires_grad_()
        (slope,) = torch.autograd.grad(energy(positions), positions, create_graph=True)
        return slope.square().sum() + torch.func.grad(energy)(positions).sum(0)

    check(forces, torch.randn(5, 3), torch.rand(4, requires_grad=True), target=target, grad=True)


def test_transforms_around_a_compiled_function():
    def model(w, x):
        return (x @ w).tanh().square().sum(0)

    compiled, w, batch = kcompile.compile(model), torch.randn(3, 2), torch.randn(4, 5, 3)
    transforms = [
        lambda f: torch.vmap(f, (None, 0))(w, batch),
        lambda f: torch.func.grad(lambda w: f(w, batch[0]).sum())(w),
        lambda f: torch.func.vjp(f, w, batch[0])[1](torch.ones(2)),
        lambda f: torch.func.jacrev(f)(w, batch[0]),
        lambda f: torch.vmap(torch.func.grad(lambda w, x: f(w, x).sum()), (None, 0))(w, batch),
        lambda f: torch.func.grad(lambda w: torch.vmap(f, (None, 1))(w, batch).sum())(w),
    ]
    for transform in transforms:
        torch.testing.assert_close(transform(compiled), transform(model))


def test_checkpointing_around_and_inside():
    def block(x):
        return x.exp().sum(0).sin()

    compiled = kcompile.compile(lambda x: checkpoint(block, x, use_reentrant=True))
    assert_same(block, lambda x: checkpoint(compiled, x, use_reentrant=False), doubles(3, 2), target="cpu", grad=True)


def test_a_whole_training_step():
    def make():
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))

        def step(x):
            loss = net(x).square().mean()
            loss.backward()
            with torch.no_grad():
                for parameter in net.parameters():
                    parameter -= 0.1 * parameter.grad
                    parameter.grad = None
            return loss.detach()

        return net, step

    (net, eager), (ours, step), x = make(), make(), torch.randn(6, 3)
    step = kcompile.compile(step)
    torch.testing.assert_close([step(x) for _ in range(3)], [eager(x) for _ in range(3)])
    torch.testing.assert_close(ours.state_dict(), net.state_dict())


def test_an_error_in_backward_points_at_the_forward_line():
    def lookup(table, ids):
        return table[ids] * 2

    ids = torch.tensor([0, 1])
    result = kcompile.compile(lookup)(torch.randn(3, requires_grad=True), ids)
    ids.data[1] = 7
    with pytest.raises(kcompile.BoundsError, match=r"return table\[ids\] \* 2"):
        result.sum().backward()


def test_a_hook_with_a_side_effect_runs_in_the_backward_pass():
    seen = []

    def spy(x):
        (y := x * 2).register_hook(lambda gradient: seen.append(gradient))
        return y.sin()

    result = kcompile.compile(spy)(x := doubles(3))
    assert not seen
    result.sum().backward()
    torch.testing.assert_close(seen, [(x.detach() * 2).cos()])


def test_forward_mode_is_refused():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(kcompile.CompileError, match="forward-mode"):
        kcompile.compile(torch.sin)(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def test_the_training_example_follows_eager(capsys):
    train_graph_network.main(nodes=200, steps=20)
    losses = [float(line.split()[2]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert losses[-1] < losses[0] / 2


def test_a_tensor_without_a_gradient_gains_one_in_place():
    def decay(total, rows):
        for step in range(20):
            total.mul_(0.9).add_(rows[step] * rows[step + 1])
        return total

    check(decay, torch.zeros(3), torch.randn(21, 3, requires_grad=True), target="cpu", grad=True)


def test_cotangents_in_any_layout():
    x = torch.randn(2, 3, 4, requires_grad=True)
    result = kcompile.compile(lambda x: x.transpose(0, 2).sin())(x)
    for cotangent in (torch.randn(4, 3, 2), torch.randn(2, 3, 4).transpose(0, 2), torch.randn(4, 3, 4)[..., ::2]):
        (gradient,) = torch.autograd.grad(result, x, cotangent, retain_graph=True)
        torch.testing.assert_close(gradient, cotangent.transpose(0, 2) * x.cos())
