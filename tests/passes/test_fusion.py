"""The fusion contract of docs/fusion.md: how many kernels, how much memory, and which errors survive."""

import pytest
import torch
import torch.nn.functional as F
from differential import check, check_raises, on_target

import kcompile


def rows():
    return [torch.randn(24, 80)]


def table_and_index():
    return [torch.randn(50, 8), torch.randint(50, (70,))]


def edges():
    return [torch.randn(50, 4), torch.randint(50, (300,)), torch.randint(50, (300,))]


def deposit(grid, cells, weight):
    for shift in range(4):
        grid = grid.index_add(0, (cells + shift) % len(grid), weight[:, shift])
    return grid


def two_hops(x, src, dst):
    for _ in range(2):
        x = torch.zeros_like(x).index_add(0, dst, x[src])
    return x


ONE_KERNEL = {
    "pointwise chain": (lambda x: F.gelu(x * 2 + 1).sigmoid().clamp(0.2, 0.9), rows),
    "views": (lambda x: x.t().flip(0)[1:, ::2].reshape(-1, 4) * 2, rows),
    "concatenation": (lambda x: torch.cat([x * 2, -x], 1).exp(), rows),
    "softmax": (lambda x: (x * 0.5).softmax(1), rows),
    "layer norm": (lambda x: F.layer_norm(x + 1, (80,)).relu(), rows),
    "several results": (lambda x: (x + 1, x.exp(), x.sum(1)), rows),
    "gather into a reduction": (lambda x, i: (x[i] * x[i.flip(0)]).sum(1), table_and_index),
    "gather into a scatter": (lambda x, src, dst: torch.zeros_like(x).index_add(0, dst, x[src] * 2), edges),
    "chained scatters": (
        lambda cells, weight: deposit(weight.new_zeros(64), cells, weight),
        lambda: [torch.randint(64, (500,)), torch.randn(500, 4)],
    ),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_without_temporaries(name, target):
    function, make_arguments = ONE_KERNEL[name]
    arguments = make_arguments()
    compiled = check(function, *arguments, target=target, kernels=1)
    if target == "cpu":
        assert kcompile.explain(compiled, *arguments).temporary_bytes == 0


def test_a_scatter_is_complete_before_it_is_read(target):
    check(two_hops, *edges(), target=target, kernels=2)


def test_a_library_call_divides_kernels_and_says_so():
    explanation = kcompile.explain(lambda x: (x.exp() @ x.t()).relu(), kcompile.spec("f32[2048,2048]"))
    assert (len(explanation.kernels), len(explanation.library_calls)) == (2, 1)
    assert "aten.mm" in explanation.kernels[0].reason


def test_a_costly_map_that_is_read_many_times_is_stored():
    def function(x, y):
        return x[:, None] + y.exp().sin().tanh()

    explanation = kcompile.explain(function, kcompile.spec("f32[4096]"), kcompile.spec("f32[4096]"))
    assert (len(explanation.kernels), explanation.temporary_bytes) == (2, 4 * 4096)


def test_what_nothing_uses_is_not_computed():
    def function(x):
        x.exp().sum()
        return x + 1

    assert "exp" not in kcompile.emit(function, "loops", torch.randn(9))


def test_repeated_stencils_do_not_grow_exponentially():
    def smooth(x):
        for _ in range(12):
            x = (x.roll(1) + x + x.roll(-1)) / 3
        return x

    check(smooth, torch.randn(1000), target="cpu")
    assert kcompile.emit(smooth, "loops", torch.randn(1000)).count("\n") < 3000


NARROWED = {
    "sliced": lambda x, i: x[i][:1],
    "strided": lambda x, i: x[i][::2] + 1,
    "one element": lambda x, i: x[i][0, 0] * 2,
    "gathered again": lambda x, i: x[i][i[:5] * 0],
    "diagonal": lambda x, i: x[i].diagonal() + 1,
    "unused": lambda x, i: (x[i], x + 1)[1],
    "shape only": lambda x, i: torch.ones_like(x[i]),
    "not chosen": lambda x, i: torch.where(x.new_ones(70, 1, dtype=torch.bool), x[0], x[i]),
    "anded with false": lambda x, i: (x[i] > 0) & x.new_zeros(8, dtype=torch.bool),
    "padded and cut": lambda x, i: torch.cat([x[i], x])[70:] + 1,
    "inside a sliced reduction": lambda x, i: x[i].sum(1)[:3],
    "overwritten": lambda x, i: x[i].fill_(1),
    "unused scatter": lambda x, i: (x.index_add(0, i, x.new_ones(70, 8)), x + 1)[1],
    "sliced scatter": lambda x, i: x.index_fill(0, i, 1.0)[:1] + 1,
    "division": lambda x, i: (100 // (i - 50))[:1],
}


@pytest.mark.parametrize("name", NARROWED)
def test_a_check_survives_when_its_value_is_not_needed(name, target):
    x, index = table_and_index()
    check(NARROWED[name], x, index, target=target)
    index[33] = 50
    check_raises(NARROWED[name], x, index, target=target, match="index 50 .* size 50|by zero|ZeroDivision")


def test_a_check_of_a_grouped_scatter_survives_narrowing():
    def function(x, src, dst):
        return torch.zeros_like(x).index_add(0, dst, x[src])[:3] + 1

    x, src, dst = torch.randn(500, 64), torch.randint(500, (2000,)), torch.randint(3, 500, (2000,))
    check(function, x, src, dst, target="cpu")
    src[1234] = 500
    check_raises(function, x, src, dst, target="cpu", error=kcompile.BoundsError, match="index 500")


def test_many_pieces_are_one_kernel(target):
    pieces = [torch.randn(9, 20) for _ in range(24)]
    check(lambda *pieces: torch.stack([piece * 2 for piece in pieces]).relu(), *pieces, target=target, kernels=1)


def test_a_one_hot_tensor_is_not_stored(target):
    def pick(x, label):
        return (torch.zeros_like(x).scatter(1, label[:, None], 2.0) * x).sum(1)

    x, label = torch.randn(30, 50), torch.randint(50, (30,))
    check(pick, x, label, target=target, kernels=1)
    label[7] = 50
    check_raises(pick, x, label, target=target, error=kcompile.BoundsError, match="index 50 ")


def test_a_size_that_is_found_twice_is_one_size(target):
    def pool(x, index):
        totals = [x.new_zeros(int(index.max()) + 1, 4).index_add(0, index, part) for part in (x, x * x)]
        return torch.cat(totals, 1)

    check(pool, torch.randn(300, 4), torch.arange(300) // 7, target=target, kernels=3)


@pytest.mark.parametrize("largest", [7, 9])
def test_a_size_taken_for_constant_is_still_checked(target, largest):
    def table(cells):
        return torch.bincount(cells).reshape(3, 3)

    check(table, torch.arange(600) % 9, target=target)
    check_raises(table, torch.arange(600) % (largest + 1), target=target)


def test_a_kernel_moves_up_to_share_a_pass_over_its_operand(target):
    def gradients(x):
        return x.sum(0).half(), x * x.sum(1, keepdim=True)

    check(gradients, torch.randn(600, 40), target=target, kernels=2)


def test_scatters_that_are_added_share_a_destination(target):
    def ends(weight, src, dst):
        return weight.new_zeros(100).index_add(0, src, weight) + weight.new_zeros(100).index_add(0, dst, weight * 2)

    check(ends, torch.randn(300), *torch.randint(100, (2, 300)), target=target, kernels=1)


def test_a_scatter_that_is_added_and_returned_stays_apart(target):
    def ends(weight, src, dst):
        out = weight.new_zeros(100).index_add(0, src, weight)
        return out, out + out, out + weight.new_zeros(100).index_add(0, dst, weight)

    check(ends, torch.randn(300), *torch.randint(100, (2, 300)), target=target)


@pytest.mark.parametrize("exponent", [1.5, -1.5, 2.5, -2.5])
def test_half_powers_are_roots(target, exponent):
    x = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, -2.0, 1.0, 1e-30, 1e-14, 3.7, 1e14, 1e30])
    check(lambda x: x**exponent, x, target=target)


def test_scatters_that_join_keep_the_numbers_that_they_need(target):
    shifted = kcompile.indexed("y[i] = x[wrap(i + s)] + x[clamp(i - s)]", target=target)
    for length, shift in ((9, 2), (13, 6)):
        x = on_target(torch.randn(length), target).requires_grad_()
        at = torch.arange(length, device=x.device)
        expected = x[(at + shift) % length] + x[(at - shift).clamp(min=0)]
        gradients = [torch.autograd.grad(y.square().sum(), x) for y in (shifted(x=x, s=shift), expected)]
        torch.testing.assert_close(*gradients)
