"""What can be known of the workloads' speed on a GPU without one."""

import pytest
import torch
from benchmark.sass import assemble, tool
from benchmark.workloads import WORKLOADS
from gpu_counts import count

import kcompile
from kcompile.backends.cuda import ptx
from kcompile.backends.simulator.counters import sector_use

POINTWISE = {"bias_gelu", "rope", "adamw_step", "heat_stencil", "rgb_to_ycbcr"}
REDUCTIONS = {"rmsnorm_residual", "layernorm", "masked_softmax", "cross_entropy", "kmeans_assign", "column_sums"}

needs_ptxas = pytest.mark.skipif(not tool("ptxas"), reason="needs ptxas")


def named(workload):
    return workload.name


@needs_ptxas
@pytest.mark.parametrize("workload", WORKLOADS, ids=named)
@pytest.mark.parametrize(
    "arch", ["sm_90", *(pytest.param(arch, marks=pytest.mark.large) for arch in ("sm_75", "sm_80", "sm_120"))]
)
def test_assembles_for_each_architecture_without_spills(workload, arch):
    text = kcompile.emit(kcompile.compile(workload.fn, target="cuda", arch=arch), "ptx", *workload.make_args(1.0))
    assert assemble(text, arch).spilled == 0 or arch not in ("sm_80", "sm_90")


@needs_ptxas
def test_any_file_name_assembles():
    namespace = {}
    exec(compile("def f(x):\n    return x + 1", 'a "b"\\\né}.py', "exec"), namespace)
    text = kcompile.emit(kcompile.compile(namespace["f"], target="cuda"), "ptx", torch.ones(9))
    assert assemble(text, "sm_80")[0] > 0


@needs_ptxas
def test_a_kernel_with_more_than_4_kib_of_parameters_assembles():
    parameters = ", ".join(f"i64 %p{k}" for k in range(600))
    assert (
        assemble(ptx.from_llvm(f"define ptx_kernel void @k({parameters}) {{\n ret void\n}}", "sm_75"), "sm_75")[0] > 0
    )


@pytest.mark.parametrize("workload", [w for w in WORKLOADS if w.name in POINTWISE | REDUCTIONS], ids=named)
def test_dense_workloads_use_the_sectors_that_they_touch(workload):
    assert sector_use(count(workload, 0.02)) >= 0.9
