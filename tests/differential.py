"""Checks of a function against eager torch, for tests that take the `target` fixture.

def test_relu(target):
    check(lambda x: x.relu(), torch.randn(37), target=target, kernels=1)
"""

import contextlib

import pytest
import torch
from device_slips import mark, watching

import kcompile
from kcompile.compare import differences, replicate
from kcompile.errors import Error


def on_target(value, target):
    """Tests write CPU tensors. A GPU gets copies, and so does the simulator, which notes them. A module is moved."""
    if not target.startswith("cuda"):
        return value
    device = "cuda" if target == "cuda" else "cpu"
    if isinstance(value, torch.nn.Module):
        mark(value.to(device).state_dict(keep_vars=True) | dict(value.named_buffers()))
        return value
    return mark(replicate(value, device=device))


def check(fn, *args, target, kwargs=None, tol=None, grad=False, kernels=None, strict=True, **options):
    """Compile `fn`, assert that it does what eager does, and return the compiled function.

    `grad` compares gradients too, and `options` go to the compiler. `kernels` is the number of launches to expect
    on the CPU; a GPU schedule adds fills and second stages.
    """
    compiled = kcompile.compile(fn, target=target, strict=strict, **options)
    assert_same(fn, compiled, *args, target=target, kwargs=kwargs, tol=tol, grad=grad)
    if kernels is not None and target == "cpu":
        explanation = kcompile.explain(compiled, *on_target(args, target), **on_target(kwargs or {}, target))
        assert len(explanation.kernels) == kernels, str(explanation)
    return compiled


def assert_same(eager, compiled, *args, target, kwargs=None, tol=None, grad=False):
    """Assert that a function that is already compiled does what `eager` does: one step of a call sequence."""
    args, kwargs = on_target((args, kwargs or {}), target)
    if isinstance(eager, torch.nn.Module):
        on_target(eager, target)
    with watching(eager, args, kwargs) if target == "cuda-sim" else contextlib.nullcontext():
        found = differences(eager, compiled, args, kwargs, tol=tol, grad=grad)
    assert not found, "\n".join(found)


def check_raises(fn, *args, target, error=Error, match=None, strict=True, **options):
    """Assert that eager refuses these arguments and that the compiled function raises `error`, and return it."""
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError)):
        fn(*replicate(args))
    compiled = kcompile.compile(fn, target=target, strict=strict, **options)
    with pytest.raises(error, match=match) as raised:
        compiled(*on_target(replicate(args), target))
    return raised.value


def geometry(tensor):
    """The strides that matter: those of dimensions with several elements."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]
