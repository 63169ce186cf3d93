"""Every workload of the benchmark, and some whole models, can be profiled and are left as they were."""

import copy
import math

import pytest
import torch
from benchmark.models import MODELS, SMALL
from benchmark.workloads import WORKLOADS

import kcompile
from kcompile.compare import replicate, tensors
from kcompile.profiling import measuring, rooflines

pytestmark = pytest.mark.large


@pytest.fixture(autouse=True)
def steady_peaks(monkeypatch):
    monkeypatch.setattr(measuring, "_SECONDS", 0)
    monkeypatch.setattr(rooflines, "_bandwidth", lambda *_: 1.0)
    monkeypatch.setattr(rooflines, "_speed", lambda *_: 1.0)


def assert_plausible(profile):
    """With peaks of one a second, a share times a time is a count. These programs are far too small for a billion."""
    kernels = [row for row in profile.rows if row.kind == "kernel"]
    counts = [share * row.seconds for row in kernels for share in (row.bandwidth, row.arithmetic)]
    assert kernels and all(math.isfinite(count) and 0 <= count < 1e9 for count in counts) and sum(counts) > 0


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_workloads(workload):
    arguments = workload.make_args(0.01)
    before = replicate(arguments)
    assert_plausible(kcompile.profile(workload.fn, *arguments))
    torch.testing.assert_close(tensors(arguments), tensors(before), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gine", "dlrm", "mixtral_block"])
def test_models(name):
    scale, sizes = SMALL[name]
    model = MODELS[name].build(**sizes)
    before = copy.deepcopy(model.state_dict())
    assert_plausible(profile := kcompile.profile(model, *MODELS[name].inputs(scale)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    named = {module for row in profile.rows for module in row.modules}
    assert named and named <= dict(model.named_modules()).keys()
