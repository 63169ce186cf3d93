"""A function compiles for CUDA tensors to the same steps as for the simulator, so that the simulator's tests count."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from differential import check

import kcompile
from kcompile.trace.patterns import Pattern, Together

SCRIPT = Path(__file__).with_name("with_fake_cuda.py")
PROBES, arguments, steps = map(runpy.run_path(str(SCRIPT)).get, ("PROBES", "arguments", "steps"))


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_cuda_tensors_trace_as_the_simulators_do():
    found = json.loads(subprocess.run([sys.executable, SCRIPT], stdout=subprocess.PIPE, check=True).stdout)
    # To draw what eager draws there, dropout is the one kernel that eager calls on a GPU.
    assert found.pop("dropout")[1] == ["aten.native_dropout.default"]
    assert found == {name: steps(PROBES[name], "cuda-sim") for name in found}


@pytest.mark.parametrize("name", [name for name in PROBES if name != "dropout"])
def test_the_probes_give_eagers_answer(gpu, name):
    check(PROBES[name], *arguments(), target=gpu, strict=False)


def test_a_list_index_stays_on_the_device_for_the_backward_pass():
    x = torch.randn(5, 4, requires_grad=True)
    assert not kcompile.explain(kcompile.compile(lambda x: x[[0, 2]].sin(), target="cuda"), x).library_calls


def test_literals_may_be_computed_with_on_the_cpu():
    def scaled(x):
        return x * (torch.tensor([1.0, 2.0]) - torch.tensor([3.0, 5.0])).sum()

    assert kcompile.explain(kcompile.compile(scaled, target="cuda"), torch.ones(3)).kernels


def test_a_literal_that_eager_would_not_move_is_still_refused():
    with pytest.raises(kcompile.DeviceError):
        kcompile.explain(kcompile.compile(lambda x: x + torch.tensor([1.0, 2.0]), target="cuda"), torch.ones(2))


@pytest.mark.parametrize("value, holds", [(0.0, True), (1e-30, False), (torch.nan, False)])
def test_the_zeros_of_several_tensors_are_guarded_together(value, holds):
    first, second = torch.eye(3), torch.eye(4, dtype=torch.float64).triu().t()
    guard = Together([Pattern(first), Pattern(second)])
    first[0, 0], second[3, 1] = 5, value
    assert guard.hold_for(first, second) == holds
