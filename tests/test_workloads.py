"""Every workload of the benchmark, small, as generated code alone."""

import pytest
import torch
from benchmark.contest import with_gradients
from benchmark.workloads import MUTATES, NO_BACKWARD, WORKLOADS
from differential import check

SCALE = 0.002


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_forward(workload, target):
    with torch.no_grad():
        check(workload.fn, *workload.make_args(SCALE), target=target)


@pytest.mark.parametrize(
    "workload", [w for w in WORKLOADS if w.name not in NO_BACKWARD], ids=lambda workload: workload.name
)
def test_gradients(workload, target):
    args = with_gradients(workload.make_args(SCALE), MUTATES.get(workload.name, ()))
    check(workload.fn, *args, target=target, grad=True)
