"""A seeded slice of `make conformance`: no op may do worse than docs/ops.md says."""

import random
import re
from pathlib import Path

import pytest
import torch

SLICE = 24
PARTS = 4
PAGE = (Path(__file__).parent.parent / "docs" / "ops.md").read_text()


def promised(name):
    """The status under which the manual lists the op."""
    for heading, status in (("Generated code", "generated"), ("Library calls", "library")):
        (section,) = re.findall(rf"^## {heading}$(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL)
        if f"`{name}`" in section:
            return status
    return "refused"


@pytest.mark.parametrize("part", range(PARTS))
def test_opinfo_samples(part):
    # Building torch's table of ops takes seconds, which other tests should not pay when they are collected.
    import conformance

    ops = conformance.ops(torch.float32)
    names = random.Random(0).sample(sorted(ops), SLICE)[part::PARTS]
    verdicts = {name: conformance.judge(ops[name], torch.float32, samples=2) for name in names}
    rank = conformance.STATUSES.index
    assert any(verdict and promised(name) == "generated" for name, verdict in verdicts.items())
    assert not {name: found for name, found in verdicts.items() if found and rank(found.status) > rank(promised(name))}
