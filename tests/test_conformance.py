"""A seeded slice of `make conformance`."""

import random

import pytest
import torch

SLICE = 24
PARTS = 4


@pytest.mark.parametrize("part", range(PARTS))
def test_opinfo_samples(part):
    # Building torch's table of ops takes seconds, which other tests should not pay when they are collected.
    import conformance

    ops = conformance.ops(torch.float32)
    names = random.Random(0).sample(sorted(ops), SLICE)[part::PARTS]
    verdicts = {name: conformance.judge(ops[name], torch.float32, samples=2) for name in names}
    assert any(verdicts.values())
    assert not {
        name: verdict for name, verdict in verdicts.items() if verdict and verdict.status in ("wrong", "crashed")
    }
