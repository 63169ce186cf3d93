"""Long random chains of views: the answer is eager's, and the IR grows no faster than the chain."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from differential import check

import kcompile

STEPS = 36
# Without a bound on coordinates, a dozen steps make millions.
CHARACTERS_FOR_A_STEP = 2_500


def reshape(rng, shape):
    left, sizes = math.prod(shape), []
    for _ in range(rng.randint(1, 3)):
        sizes.append(rng.choice([size for size in range(1, 13) if left % size == 0][-3:]))
        left //= sizes[-1]
    order = rng.sample(range(len(sizes) + 1), len(sizes) + 1)
    return lambda x: x.reshape(*sizes, left).permute(order)


def shuffle(rng, shape):
    groups = rng.choice([size for size in range(1, 7) if shape[0] % size == 0][-2:])
    return lambda x: x.unflatten(0, (groups, -1)).transpose(0, 1).flatten(0, 1)


def pad(rng, shape):
    mode = rng.choice(["reflect", "replicate", "constant"] if shape[-1] > 2 else ["replicate"])
    return lambda x: F.pad(x.reshape(1, -1, shape[-1]), (2, 1), mode)[0, :, 1:-2].reshape(shape)


def turn(rng, shape):
    dim, shift = rng.randrange(len(shape)), rng.randint(1, 5)
    return rng.choice([lambda x: x.flip(dim), lambda x: x.roll(shift, dim)])


def compute(rng, shape):
    return lambda x: x + 1


def run(seed, target, grad):
    rng, x = random.Random(seed), torch.randn(12, 7, 10)
    steps, shape = [], x.shape
    for make in rng.choices([reshape, shuffle, pad, turn, compute], [5, 1, 1, 1, 2], k=STEPS):
        steps.append(make(rng, shape))
        shape = steps[-1](torch.zeros(shape)).shape

    def chain(x):
        for step in steps:
            x = step(x)
        return x * 2

    compiled = check(chain, x.requires_grad_(grad), target=target, grad=grad)
    assert len(kcompile.emit(compiled, "loops", x)) < CHARACTERS_FOR_A_STEP * STEPS


@pytest.mark.parametrize("seed", [1])
def test_the_ir_of_a_chain_of_views_stays_short(seed, target):
    run(seed, target, grad=seed == 0)


@pytest.mark.large
@pytest.mark.parametrize("seed", [0, *range(2, 42)])
def test_many_chains(seed, target):
    run(seed, target, grad=seed % 2 == 0)
