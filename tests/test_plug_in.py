"""The backend in examples/python_backend, found through its entry point, and the copy of it that was released."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from differential import check, check_raises

import kcompile
from kcompile import backend

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "examples" / "python_backend"
SHARED_TESTS = ["tests/python/test_cases.py", "tests/passes/test_buffers.py", "tests/passes/test_fusion.py"]


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """Writes the metadata that installing the package would, which needs no network."""
    project = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]
    metadata = tmp_path / f"kcompile_python-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    entries = [f"{name} = {path}\n" for name, path in project["entry-points"]["kcompile.backends"].items()]
    (metadata / "entry_points.txt").write_text("[kcompile.backends]\n" + "".join(entries))
    for path in (tmp_path, PACKAGE):
        monkeypatch.syspath_prepend(path)
        monkeypatch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)
    monkeypatch.setattr(backend, "_registered", {})


def gather(x, index):
    return x[index] * 2


def test_the_released_plug_in_passes_the_shared_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "released"), prepend=os.pathsep)
    command = [sys.executable, "-m", "pytest", "-q", "--targets=python", "-k", "python", *SHARED_TESTS]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr


def test_a_plug_in_sees_no_schedule():
    arguments = torch.randn(500_000), torch.randint(9, (500_000,))
    assert "#schedule." in kcompile.emit(kcompile.compile(gather, target="cpu"), "host", *arguments)
    assert "#schedule." not in kcompile.emit(kcompile.compile(gather, target="python"), "host", *arguments)


def test_its_costs_decide_what_is_fused():
    import kcompile_python

    class FreeLaunches(kcompile_python.PythonBackend):
        def costs(self):
            return backend.Costs(launch=0, cached_byte=0, streamed_byte=0)

    def outer(x):
        return x[:, None] * x.exp()

    kcompile.register_backend("free launches", FreeLaunches)
    compiled = [check(outer, torch.randn(6), target=target) for target in ("python", "free launches")]
    assert [len(kcompile.explain(each, torch.randn(6)).kernels) for each in compiled] == [1, 2]


def test_its_own_stage_can_be_emitted():
    arguments = torch.randn(5, requires_grad=True), torch.tensor([4, -1, 0])
    compiled = check(gather, *arguments, target="python", grad=True)
    assert "def gather_map_0(" in kcompile.emit(compiled, "python", *arguments)


def test_bounds_and_devices_are_checked_for_it():
    x, error = torch.randn(5), kcompile.BoundsError
    check_raises(gather, x, torch.tensor([7]), target="python", error=error, match=r"index 7 .* size 5\n.*x\[index\]")
    with pytest.raises(kcompile.DeviceError, match="meta"):
        kcompile.compile(gather, target="python")(x.to("meta"), torch.tensor([0]))


def test_a_failed_launch_names_the_users_line():
    import kcompile_python

    class Unplugged(kcompile_python.PythonCode):
        def load(self, device):
            return kcompile_python.PythonRunner([lambda *arguments: RuntimeError("no power")] * len(self.kernels))

    class UnpluggedBackend(kcompile_python.PythonBackend):
        def generate(self, kernels):
            return Unplugged(kernels)

    kcompile.register_backend("unplugged", UnpluggedBackend)
    with pytest.raises(kcompile.LaunchError, match=r"gather_map_0 failed: no power\n.*x\[index\]"):
        kcompile.compile(gather, target="unplugged")(torch.randn(5), torch.tensor([0]))


def test_an_unknown_target_lists_the_plug_ins():
    with pytest.raises(kcompile.BackendUnavailable, match="cuda-sim, python"):
        kcompile.compile(gather, target="pyhton")
