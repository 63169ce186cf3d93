"""Random programs against eager torch. For a long run: pytest tests/fuzz -m large --hypothesis-seed=N."""

import contextlib
import math
import random
from unittest import mock

import pytest
import torch
from differential import assert_same, check_raises, geometry, on_target
from fuzz.programs import write
from fuzz.steps import STEPS
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kcompile
from kcompile.compare import replicate

patient = settings(database=None, deadline=None, suppress_health_check=list(HealthCheck))
MODES = ["plain", "dynamic", "gradients"]


GUARD_BYTES, POISON = 256, 0xA5


@contextlib.contextmanager
def guarded_memory():
    """Every buffer of the CPU backend starts poisoned, and lies between guard bytes that must stay so."""
    blocks = []

    def empty(shape, strides, dtype):
        blocks.append(torch.full((math.prod(shape) * dtype.itemsize + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8))
        inside = blocks[-1].untyped_storage()[GUARD_BYTES : len(blocks[-1]) - GUARD_BYTES]
        return torch.empty(0, dtype=dtype).set_(inside, 0, shape, strides)

    with mock.patch("kcompile.backends.cpu.memory.allocator", lambda size: empty):
        yield
    for block in blocks:
        assert (block[:GUARD_BYTES] == POISON).all() and (block[-GUARD_BYTES:] == POISON).all(), "a stray store"


def make_sizes_dynamic(compiled, arguments, target):
    """A size becomes dynamic once it has changed, whether or not the program makes sense at the other size."""
    other = [x.new_zeros([size + 2 * (size > 1) for size in x.shape]) for x in arguments]
    with contextlib.suppress(RuntimeError, IndexError, ValueError):
        compiled(*on_target(other, target))


def with_gradients(function, arguments):
    """The arguments, requiring gradients if eager can then differentiate the program to finite numbers."""
    wanting = [x.requires_grad_(x.dtype in (torch.float32, torch.float64)) for x in replicate(arguments)]
    with contextlib.suppress(RuntimeError):
        trial = replicate(wanting)
        torch.autograd.backward([result.sum() for result in function(*trial) if result.requires_grad])
        if all(x.isfinite().all() and (x.grad is None or x.grad.isfinite().all()) for x in trial):
            return wanting
    return arguments


@guarded_memory()
def check_program(program, mode, target):
    function, arguments = program.function(), list(program.arguments.values())
    if program.raises:
        check_raises(function, *arguments, target=target, error=(RuntimeError, IndexError), strict=False)
        return
    compiled = kcompile.compile(function, target=target)
    if mode == "dynamic":
        make_sizes_dynamic(compiled, arguments, target)
    if mode == "gradients":
        arguments = with_gradients(function, arguments)
    assert_same(function, compiled, *arguments, target=target, grad=True)
    ours, eagers = (run(*on_target(replicate(arguments), target)) for run in (compiled, function))
    assert list(map(geometry, ours)) == list(map(geometry, eagers))


def check_chosen(choose, target):
    # The simulator takes too long over large tensors.
    is_large = target != "cuda-sim" and choose([False, False, True])
    program = write(choose, STEPS, is_large)
    print(program)
    check_program(program, choose(MODES), target)


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.large) for first in (50, 100, 150))])
def test_seeded_programs(first, target):
    """Not drawn by hypothesis, whose seeded examples also depend on which modules have been imported."""
    for seed in range(first, first + 50):
        check_chosen(random.Random(seed).choice, target)


@pytest.mark.large
@settings(patient, max_examples=20_000)
@given(data=st.data())
def test_many_programs(data, target):
    check_chosen(lambda items: items[data.draw(st.integers(0, len(items) - 1))], target)
