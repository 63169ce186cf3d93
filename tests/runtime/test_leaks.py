import gc

import pytest
import torch

import kcompile
from kcompile.dialects.operations import Op
from kcompile.trace.graph import Node
from kcompile.trace.private import FakeTensor


def straight(x):
    return (x * 2).sin().sum()


def branching(x):
    y = x + 1
    if x.sum() > 0:
        y.add_(x * x)
    while y.sum() > 1:
        y = y * x.sigmoid()
    return y[y > 0].sum()


def traced_objects():
    for _ in range(3):  # what a tape held is garbage only once the tape has gone
        gc.collect()
    return sum(type(item) in (Node, FakeTensor) for item in gc.get_objects())


@pytest.mark.parametrize("function", [straight, branching])
def test_a_dropped_function_leaves_nothing_of_its_trace(function):
    before, x = traced_objects(), torch.ones(3, requires_grad=True)
    torch.autograd.grad(kcompile.compile(function)(x), x)
    assert traced_objects() <= before


def test_the_ir_is_garbage_once_it_is_compiled():
    """At the first collection: what survives that is walked by every later one."""
    gc.collect()
    before = sum(issubclass(type(item), Op) for item in gc.get_objects())
    compiled = kcompile.compile(lambda x, index: (x[index] * 2).sum(1).sin())
    compiled(torch.randn(9, 4), torch.tensor([3, 1, 8]))
    gc.collect()
    assert sum(issubclass(type(item), Op) for item in gc.get_objects()) <= before
