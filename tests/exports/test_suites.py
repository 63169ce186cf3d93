"""The programs of the other suites, exported: each gives eager's values, or is refused for a reason that is known."""

import random

import pytest
import torch
from benchmark.workloads import WORKLOADS
from cases import CASES
from fuzz.programs import write
from fuzz.steps import STEPS

import kcompile
from kcompile.compare import differences, replicate

pytestmark = pytest.mark.large


def own_copies(args):
    """An export takes tensors that share no memory."""
    return [x.detach().clone() if torch.is_tensor(x) and x.layout is torch.strided else x for x in args]


def is_exported(loaded, function, args, dynamic, tol=None):
    try:
        exported = loaded(kcompile.compile(function, dynamic=dynamic), *replicate(args))
    except kcompile.CompileError as refusal:
        assert "cannot be exported" in str(refusal) or "is sparse" in str(refusal) or "C cannot pass" in str(refusal)
        print(refusal)
        return False
    found = differences(function, exported, own_copies(args), tol=tol)
    # An export's results are new tensors in row-major order.
    assert not [line for line in found if "memory" not in line and "stride" not in line]
    return True


@pytest.mark.parametrize("first", [0, 50, 100])
def test_random_programs(loaded, first):
    count = 0
    for seed in range(first, first + 50):
        choose = random.Random(seed).choice
        program = write(choose, STEPS, choose([False, False, True]))
        if not program.raises:
            print(program)
            count += is_exported(loaded, program.function(), list(program.arguments.values()), seed % 2 == 0)
    assert count > 30


def test_cases(loaded):
    cases = [case for case in CASES if not case.raises]
    count = sum(is_exported(loaded, case.fn, own_copies(case.make_args()), False, case.tol) for case in cases)
    assert count > 0.8 * len(cases)


def test_workloads(loaded):
    count = sum(is_exported(loaded, workload.fn, workload.make_args(0.05), True) for workload in WORKLOADS)
    assert count > 0.8 * len(WORKLOADS)
