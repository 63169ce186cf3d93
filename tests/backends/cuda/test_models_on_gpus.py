"""Whole models on a GPU or its simulator: eager's outputs and gradients, and kernels that spill no register."""

import pytest
import torch
from benchmark.models import IN_FLOAT64, MODELS, SMALL
from benchmark.sass import assemble, tool
from differential import assert_same

import kcompile
from kcompile.backends.cuda.simulator_driver import SIMULATOR

pytestmark = pytest.mark.large


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model(gpu, name, arch, request, monkeypatch):
    scale, sizes = SMALL.get(name, (0.02, {}))
    torch.set_default_dtype(torch.float64 if name in IN_FLOAT64 else torch.float32)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    texts, load = set(), SIMULATOR.load
    monkeypatch.setattr(SIMULATOR, "load", lambda ptx, *rest: texts.add(ptx) or load(ptx, *rest))
    model, args = MODELS[name].build(**sizes), MODELS[name].inputs(scale)
    args = [arg.to("cuda") if gpu == "cuda" and hasattr(arg, "to_dict") else arg for arg in args]  # a batch of graphs
    compiled = kcompile.compile(model, target=gpu, arch=arch, dynamic=True)
    assert_same(model, compiled, *args, target=gpu, grad=getattr(model, "training", True) or name not in SMALL)
    assert texts or gpu == "cuda"
    assert not tool("ptxas") or [assemble(text, arch).spilled for text in texts] == [0] * len(texts)
