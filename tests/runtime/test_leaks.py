import gc

import pytest
import torch

import kcompile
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
