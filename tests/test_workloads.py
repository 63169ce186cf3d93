"""Every workload of the benchmark, as generated code alone.

On the CPU they are large enough for threads and sorts, and the size from which stores are streamed shrinks with them.
"""

import pytest
import torch
from benchmark.contest import with_gradients
from benchmark.workloads import MUTATES, NO_BACKWARD, WORKLOADS
from differential import check

import kcompile
from kcompile.backends.cpu import machine, tuning

SCALE, SLOW_SCALE = 0.1, 0.002
# What the schedule of each must show, so that these tests cannot come to miss it.
MECHANISMS = {
    "gcn_propagate": ["sort = counting", "threads = dynamic"],
    "pagerank_step": ["store = private", "strands = 4"],
    "lj_forces": ["way = rows", "way = runs"],
    "column_sums": ["wide"],
    "bias_gelu": ["threads = static", "streamed"],
}


@pytest.fixture
def scale(target, monkeypatch):
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads, 2))
    monkeypatch.setattr(tuning, "streamed_bytes", lambda: 1 << 20)
    yield SCALE if target in ("cpu", "cuda") else SLOW_SCALE
    torch.set_num_threads(threads)


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_forward(workload, target, scale):
    arguments = workload.make_args(scale)
    with torch.no_grad():
        compiled = check(workload.fn, *arguments, target=target)
        if target == "cpu" and workload.name in MECHANISMS and "avx2" in machine.host().features:
            schedule = kcompile.emit(compiled, "host", *arguments)
            assert not [mechanism for mechanism in MECHANISMS[workload.name] if mechanism not in schedule]


@pytest.mark.parametrize(
    "workload", [w for w in WORKLOADS if w.name not in NO_BACKWARD], ids=lambda workload: workload.name
)
def test_gradients(workload, target, scale):
    args = with_gradients(workload.make_args(scale), MUTATES.get(workload.name, ()))
    check(workload.fn, *args, target=target, grad=True)
