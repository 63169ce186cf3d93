"""Gradients of loop kernels, against autograd over the same loops in Python and against finite differences."""

import kernel_constructs as constructs
import pytest
import torch
from differential import on_target
from kernel_constructs import CONSTRUCTS
from kernel_derivatives import derivatives, leaves, pure
from torch.testing import assert_close

import kcompile


def each_construct(*quick):
    """All but the `quick` ones are large."""
    marked = [pytest.param(f, marks=() if f in quick else pytest.mark.large, id=f.__name__) for f in CONSTRUCTS]
    return pytest.mark.parametrize("function", marked)


def assert_agrees(function, args, order, target="cpu", **tolerances):
    args = on_target(args, target)
    found = derivatives(kcompile.kernel(function, target=target), args, order)
    assert_close(found, derivatives(function, args, order), **tolerances)


@each_construct(*CONSTRUCTS)
def test_autograd_agrees(function):
    assert_agrees(function, CONSTRUCTS[function](), order=1)


@each_construct(constructs.ragged_scatter)
def test_autograd_agrees_twice(function, target):
    assert_agrees(function, CONSTRUCTS[function](), order=2, target=target)


@each_construct(constructs.gathers)
def test_finite_differences_agree(function):
    compiled, args = pure(kcompile.kernel(function)), leaves(CONSTRUCTS[function]())
    assert torch.autograd.gradcheck(compiled, args)
    assert torch.autograd.gradgradcheck(compiled, args)


@pytest.mark.large
@pytest.mark.parametrize("function", [constructs.gathers, constructs.multiplies_shared, constructs.time_steps])
def test_third_derivatives(function):
    assert_agrees(function, CONSTRUCTS[function](), order=3)


@each_construct(constructs.accumulates)
def test_vmap(function, target):
    args = on_target(CONSTRUCTS[function](), target)
    batch = [torch.stack([x, x * 0.9, x * 1.1]) if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    dims = tuple(None if x is y else 0 for x, y in zip(batch, args, strict=True))

    def looped(*batch):
        samples = [[x if dim is None else x[n] for x, dim in zip(batch, dims, strict=True)] for n in range(3)]
        return tuple(map(torch.stack, zip(*(pure(function)(*sample) for sample in samples), strict=True)))

    mapped = torch.vmap(pure(kcompile.kernel(function, target=target)), dims)
    assert_close(derivatives(mapped, batch, 1), derivatives(looped, batch, 1))
