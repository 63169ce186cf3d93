"""Whole models, unmodified: exported from one batch, and run on batches of other sizes."""

import export_mace
import pytest
import torch
from benchmark.models import MODELS

import kcompile
from kcompile.compare import tensors

TINY_MACE = dict(width=8, depth=1, max_ell=1, correlation=2)
SMALL = {
    "schnet_md": dict(width=8, depth=1, gaussians=4),
    "mace_md": TINY_MACE,
    **dict.fromkeys(["gine", "gatv2", "rgcn", "edgeconv"], dict(depth=1)),
}
OTHERS = ["meshgraphnet", "fem_solve", "mpm", "dlrm", "dimenet", "GCNConv", "GATConv", "GPT-2", "Llama"]


def check(loaded, name, scales, **sizes):
    model, inputs = MODELS[name].build(**sizes), MODELS[name].inputs
    if isinstance(model, torch.nn.Module):
        model.eval().requires_grad_(False)
    exported = loaded(kcompile.compile(model, dynamic=True), *inputs(scales[0]))
    for args in map(inputs, scales[1:]):
        for ours, theirs in zip(tensors(exported(*args)), tensors(model(*args)), strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@pytest.mark.parametrize("name", [x if x == "gine" else pytest.param(x, marks=pytest.mark.large) for x in SMALL])
def test_small_models(loaded, name):
    check(loaded, name, (0.4, 0.25, 0.5), **SMALL[name])


@pytest.mark.large
@pytest.mark.parametrize("name", [*SMALL, *OTHERS])
def test_whole_models(loaded, name, build, tmp_path):
    check(loaded, name, (1.0, 0.5, 1.25))
    (source := tmp_path / "main.c").write_text('#include "model.h"\nint main(void) { model_release(); }\n')
    build(source, [tmp_path / "export0"], "-nodefaultlibs", "-lc")


@pytest.mark.large
def test_molecular_dynamics_from_c(tmp_path, request, capsys):
    torch.set_default_dtype(torch.float64)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    export_mace.main(tmp_path, steps=50, flags=("-fsanitize=address",), width=16)
    assert "The last forces differ" in capsys.readouterr().out
