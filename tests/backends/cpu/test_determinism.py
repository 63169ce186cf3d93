"""In deterministic mode, the bits of a result do not depend on the number of threads."""

import pytest
import torch
from differential import assert_same

import kcompile


@pytest.fixture(autouse=True)
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def scatters(index, rows):
    """Into private copies, with and without a start, and in a second loop of the same kernel."""
    wide = rows.new_zeros(50_000, 8).index_add(0, index, rows)
    return wide, rows[:97, 0].index_add(0, index % 97, rows[:, 1]), rows.square().sum(), rows.sum(0)


def edge_network(index, rows, x, first, second):
    """Tiles, with a scatter and the gradients of weights."""
    messages = torch.tanh(torch.tanh(rows @ first + x[index.flip(0)]) @ second)
    loss = torch.zeros_like(x).index_add(0, index, messages).square().sum()
    return loss, *torch.autograd.grad(loss, (x, first, second))


def arguments_of(function, count):
    if function is scatters:
        return torch.randint(50_000, (100 * count,)), torch.randn(100 * count, 8)
    leaves = torch.randn(300, 24), torch.randn(8, 24) / 3, torch.randn(24, 24) / 5
    return torch.randint(300, (count,)), torch.randn(count, 8), *(leaf.requires_grad_() for leaf in leaves)


@pytest.mark.parametrize("function", [scatters, edge_network])
def test_any_number_of_threads_gives_the_same_bits(function, set_threads, guarded):
    compiled = kcompile.compile(function)
    for count in (5000, 5003, 7):
        arguments, found = arguments_of(function, count), []
        for threads in (1, 2, 3, 20):
            set_threads(threads)
            found.append(compiled(*arguments))
        assert all(torch.equal(a, b) for other in found[1:] for a, b in zip(found[0], other, strict=True))
        for ours, eager in zip(found[0], function(*arguments), strict=True):
            assert (ours - eager).norm() <= 1e-5 * eager.norm()
    assert "in_parts" in kcompile.emit(function, "host", *arguments_of(function, 5000))


def test_a_bad_index_raises_on_any_team(set_threads):
    def function(index, rows):
        return rows.new_zeros(100).index_add(0, index, rows)

    compiled, rows = kcompile.compile(function), torch.randint(9, (200_000,)).float()
    good = torch.randint(100, (200_000,))
    for threads in (1, 3):
        set_threads(threads)
        with pytest.raises(IndexError, match="100"):
            compiled(good.index_fill(0, torch.tensor(150_000), 100), rows)
        assert_same(function, compiled, good, rows, target="cpu", tol=0)
