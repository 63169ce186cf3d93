"""A size from data broadcasts when it turns out to be 1."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from differential import assert_same, check_raises

import kcompile


def first(count):
    return torch.arange(5) < count


def arguments(*counts):
    return torch.randn(5, 3, requires_grad=True), torch.randn(5, 3, requires_grad=True), *map(first, counts)


def test_with_a_size_that_is_known(target):
    def meet(x, y, mask):
        picked = x[mask]
        return picked * y, torch.where(y[:, 0] > 0, picked[:, 1], 2), y.clone().add_(picked), picked.expand_as(y)

    compiled = kcompile.compile(meet, target=target, strict=True)
    for count in 5, 1:
        assert_same(meet, compiled, *arguments(count), target=target, grad=True)
    assert kcompile.compilations(compiled) == 1
    check_raises(meet, *arguments(2), target=target, error=RuntimeError, match="neither 1 nor")


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_with_another_size_from_data():
    def meet(x, y, left, right):
        pairs = x[left.nonzero()[:, 0], right.nonzero()[:, 0] % 3]
        return (
            x[left] - y[right],
            F.mse_loss(x[left], y[right], reduction="sum"),
            x[left, None] @ y[right, :, None],
            pairs,
        )

    compiled = kcompile.compile(meet)
    for counts in [*itertools.product([0, 1], repeat=2), (1, 4), (3, 1), (3, 3)]:
        assert_same(meet, compiled, *arguments(*counts), target="cpu", grad=True)
    assert kcompile.compilations(compiled) == 1
    check_raises(meet, *arguments(2, 3), target="cpu", error=RuntimeError, match="neither 1 nor", strict=False)


def test_as_an_assigned_value():
    def assign(x, y, left, right):
        masked, indexed, sliced = x.clone(), x.clone(), x.clone()
        masked[left] = indexed[torch.arange(1, 4)] = sliced[:3] = y[right]
        return masked, indexed, sliced

    compiled = kcompile.compile(assign, strict=True)
    for count in 3, 1:
        assert_same(assign, compiled, *arguments(3, count), target="cpu", grad=True)


def test_sizes_that_are_computed_alike_are_not_stretched():
    def is_stretched(function):
        return "neither 1 nor" in kcompile.emit(function, "tensor", torch.randn(50), torch.randn(50))

    assert not is_stretched(lambda x, y: x[x > 0] * y[(x > 0).nonzero()[:, 0]])
    assert is_stretched(lambda x, y: x[x > 0] * y[x > 1])


def test_a_write_that_an_expansion_would_miss_is_refused():
    def write(x, y, mask):
        picked = x.detach()[mask]
        wide = picked.expand_as(y)
        picked.zero_()
        return wide

    with pytest.raises(kcompile.CompileError, match="writes to a tensor"):
        kcompile.compile(write)(*arguments(1))
