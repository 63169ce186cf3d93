"""The `kcompile` command, called in this process on files in a scratch folder."""

import subprocess
import sys

import pytest

from kcompile.cli import main

SCALE = """\
import torch

def helper(x):
    return x * 2

def scale(x, index, shift=0.5):
    return (helper(x)[index] + shift).sum(1)

def get_inputs():
    return [torch.randn(5, 3), torch.tensor([4, 0])]

if __name__ == "__main__":
    raise SystemExit("the main block ran")
"""

MODEL = """\
import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, 100)
        self.norm = torch.nn.BatchNorm1d(100)

    def forward(self, x):
        y = self.norm(self.linear(x)).relu()  # <b>not markup</b>
        return y - y.mean(0).sort().values

def get_init_inputs():
    return [64]

def get_inputs():
    return [torch.randn(32, 64)]
"""


@pytest.fixture
def kcompile(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(source, *flags, name="program.py"):
        (tmp_path / name).write_bytes(source if isinstance(source, bytes) else source.encode())
        try:
            status = main([name, *flags])
        except SystemExit as exit:
            status = exit.code
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run


def test_explain_is_the_default(kcompile):
    status, output = kcompile(SCALE)
    assert status == 0 and "1 kernel" in output and "program.py:7" in output


def test_a_module_object_and_inputs_that_are_yielded(kcompile):
    source = "import torch\nnet = torch.nn.Tanh()\ndef get_inputs():\n    yield torch.randn(3)\n"
    assert kcompile(source, "--run") == (0, "net on cpu matches eager\n")


def test_run_and_bench(kcompile):
    status, output = kcompile(SCALE, "--bench")
    assert status == 0 and "scale on cpu matches eager" in output and "x as fast" in output


def test_the_simulator_shows_its_counts(kcompile):
    status, output = kcompile(SCALE, "--run", "--target", "cuda-sim")
    assert status == 0 and "matches eager" in output and "sectors" in output


def test_a_difference_fails_the_run(kcompile, monkeypatch):
    monkeypatch.setattr("kcompile.compile", lambda function, **options: lambda *args: function(*args) + 1)
    status, output = kcompile(SCALE, "--run")
    assert status == 1 and "DIFFERS" in output


def test_described_arguments(kcompile, tmp_path):
    arguments = ["--arg", "f32[N,4]", "--arg", "i64[E]", "shift=2"]
    assert kcompile(SCALE, *arguments, "--emit", "ptx", "--arch", "sm_90", "-o", "out.ptx") == (0, "")
    assert ".target sm_90" in (tmp_path / "out.ptx").read_text()
    assert kcompile(SCALE, *arguments, "--size", "N=3", "--run")[0] == 0
    status, output = kcompile(SCALE, "--arg", "f32[3,4]", "i64[99]<4", "--run")
    assert status == 1 and "BoundsError" in output and "program.py:7" in output


def test_a_model_and_its_report(kcompile, tmp_path):
    status, output = kcompile(MODEL, "--run", "--report", "out.html")
    assert status == 0 and "gradients included" in output
    page = (tmp_path / "out.html").read_text()
    assert "&lt;b&gt;not markup" in page and "loops.nest" in page and "library call" in page
    assert "Fusion stops here" in page and 'id="time"' not in page


def test_a_profile_and_its_picture(kcompile, tmp_path, monkeypatch):
    monkeypatch.setattr("kcompile.profiling.measuring._SECONDS", 0)
    status, output = kcompile(MODEL, "--profile", "--report", "out.html")
    assert status == 0 and "forward and backward" in output and "in eager" in output
    page = (tmp_path / "out.html").read_text()
    assert 'id="time"' in page and "of peak arithmetic" in page and "The slowest modules" in page
    assert "&lt;b&gt;not markup" in page and " loc(" not in page


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + SCALE.replace("\n", "\r\n").replace("    ", "\t").encode(),
        SCALE.replace("scale", "größe").replace("index", "位置").encode(),
        ("# coding: latin-1\n# é\n" + SCALE).encode("latin-1"),
    ],
    ids=["windows", "unicode", "latin-1"],
)
def test_files_as_people_save_them(kcompile, saved):
    status, output = kcompile(saved, "--run", name="my módel (1).py")
    assert status == 0 and "matches eager" in output


def test_a_neighbouring_file_is_found_from_anywhere(tmp_path):
    (tmp_path / "neighbour.py").write_text(SCALE)
    (tmp_path / "program.py").write_text("from neighbour import *\n")
    command = [sys.executable, "-m", "kcompile.cli", str(tmp_path / "program.py"), "--fn", "scale", "--run"]
    assert "matches eager" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("source", "flags", "complaint"),
    [
        ("def f(x):\n    return x +\n", [], "SyntaxError: invalid syntax\n  program.py:2"),
        ("import torch\nimport nowhere\n", [], "No module named 'nowhere'\n  program.py:2"),
        (SCALE.replace("x * 2", "x * two"), [], "program.py:4"),
        (SCALE.replace("torch.randn(5, 3)", "torch.randn(-5)"), [], "program.py:10"),
        (SCALE.encode("utf-16"), [], "Save it as UTF-8"),
        (("#\n# é\n" + SCALE).encode("latin-1"), [], "program.py:2 is not valid UTF-8"),
        ("import sys\nsys.exit(0)\n", [], "exits while it is being loaded"),
        ("", [], "defines no function"),
        ("def f(x): pass\ndef g(x): pass\n", [], "defines f, g. Choose one with --fn"),
        ("def f(x): pass\n", [], "has no get_inputs()"),
        (SCALE, ["--fn", "scal"], "has no scal"),
        (SCALE, ["--arg", "f32[3]"], "missing a required argument: 'index'\n  program.py:6"),
        (SCALE, ["--arg", "f33[3]"], "the dtype must be one of"),
        (SCALE, ["--arg", "three"], "expected a tensor such as"),
        (SCALE, ["--size", "N=3"], "no --arg has a size"),
        (SCALE, ["--target", "tpu"], "there is no target 'tpu'"),
        (SCALE, ["--emit", "llvm", "-o", "program.py"], "would be overwritten"),
        (SCALE, ["--emit", "llvm", "-o", "no/such/folder"], "No such file or directory"),
        (MODEL, ["--strict"], "program.py:1"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) and "import" not in value else "",
)
def test_a_mistake_gets_a_short_message(kcompile, source, flags, complaint):
    status, output = kcompile(source, *flags)
    assert status and complaint in output and "Traceback" not in output


FORCES = """\
import torch

def forces(x):
    energy = x.exp().sum()
    return energy, -torch.autograd.grad(energy, x)[0]

def get_inputs():
    return [torch.randn(5, 3, requires_grad=True)]
"""


def test_a_function_that_takes_its_own_gradient_runs_and_is_timed(kcompile):
    status, output = kcompile(FORCES, "--bench")
    assert status == 0 and "forces on cpu matches eager\n" in output and "x as fast" in output
