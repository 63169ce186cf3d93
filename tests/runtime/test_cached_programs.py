"""Programs on disk. A function that is compiled anew finds them as a second process would."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from differential import assert_same, check

import kcompile
from kcompile.backends.cpu import machine
from kcompile.passes import pipeline
from kcompile.runtime import compilation
from kcompile.trace import executables


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """Lists each import of a graph, and each compilation."""
    monkeypatch.setenv("KCOMPILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(pipeline, "verify_each_pass", False)
    done, imported, load = [], executables.Imported, compilation.Compilation.load
    monkeypatch.setattr(executables, "Imported", lambda *args: done.append("import") or imported(*args))
    monkeypatch.setattr(compilation.Compilation, "load", lambda self: done.append("compile") or load(self))
    return done


class Refused(ValueError):
    pass


def network(x, w, index):
    if x.isnan().any():
        raise Refused("not a number")
    return F.gelu(x @ w)[index].sum(0) * torch.tensor([1.0, 2.0] * 4)


def double(x):
    return x * 2


def arguments(rows):
    return torch.randn(rows, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True), torch.tensor([1, 0, 1])


def test_the_second_time_nothing_is_imported_or_compiled(work):
    for expected in (["import", "compile"] * 4, []):
        work.clear()
        compiled = kcompile.compile(network)
        for rows in (4, 5, 9):
            assert_same(network, compiled, *arguments(rows), target="cpu", grad=True)
        assert work == expected
    x, w, index = arguments(6)
    with pytest.raises(kcompile.BoundsError, match=r"index 7 .*\n.*F.gelu"):
        compiled(x, w, index * 7)
    with pytest.raises(Refused):
        compiled(x * torch.nan, w, index)


def test_graphs_that_differ_in_little_are_told_apart():
    x = torch.randn(3, 3)
    for fill in (0.0, -0.0, 1, 1.0, True):
        check(lambda x, fill=fill: 1 / torch.full((3,), fill) + x, x, target="cpu")
    for table in ([1.0, 2.0, 3.0], [3.0, 2.0, 1.0]):
        check(lambda x, table=table: x * torch.tensor(table), x, target="cpu")
    for pair in ((0, 1), (1, 0), (0, 0)):
        check(lambda *both, pair=pair: both[pair[0]] - both[pair[1]] / both[0] + both[1], x, x + 1, target="cpu")
    for argument in (x, x.t(), x.double()):
        check(lambda x: x.cumsum(0), argument, target="cpu")


@pytest.mark.parametrize("body", ["x[i]", "kcompile.elementwise(double)(x)[i]"])
def test_errors_name_the_lines_of_the_source_as_it_is_now(work, body):
    for file, blank_lines, compilations in (("old.py", 0, 1), ("new.py", 5, 0)):
        work.clear()
        namespace = {"kcompile": kcompile, "double": double}
        exec(compile("\n" * blank_lines + f"def lookup(x, i): return {body}", file, "exec"), namespace)
        with pytest.raises(kcompile.BoundsError, match=f"{file}:{blank_lines + 1}"):
            kcompile.compile(namespace["lookup"])(torch.ones(2), torch.tensor([0, 2]))
        assert work.count("compile") == compilations


def test_scalar_code_is_known_by_its_ir(work):
    for gain, expected in ((2, ["import", "compile"]), (2, ["import"]), (3, ["import", "compile"])):
        work.clear()
        function = kcompile.elementwise((lambda x: x * 2) if gain == 2 else (lambda x: x * 3))
        assert function(torch.ones(2)).tolist() == [gain, gain] and work == expected


def test_strict_is_not_answered_from_a_lenient_compilation():
    x = torch.randn(40, 40)
    kcompile.compile(torch.mm)(x, x)
    with pytest.raises(kcompile.CompileError, match="strict"):
        kcompile.compile(torch.mm, strict=True)(x, x)


@pytest.mark.parametrize(("owner", "name"), [(compilation, "_versions"), (machine, "fingerprint")])
def test_an_entry_of_another_version_or_processor_is_ignored(work, monkeypatch, owner, name):
    for _ in range(2):
        kcompile.compile(torch.sin)(torch.ones(2))
        monkeypatch.setattr(owner, name, lambda: "another")
    assert work == ["import", "compile"] * 2


SCRIPT = """
import torch, kcompile
from kcompile.trace import executables
imported = executables.Imported
executables.Imported = lambda *args: print("import") or imported(*args)
function = kcompile.compile(lambda x: x[x > 1].square().sum())
for size in (3, 4):
    x = torch.arange(float(size), requires_grad=True)
    assert torch.autograd.grad(function(x), x)[0].tolist() == [0, 0, 4, 6][:size]
"""


def test_another_process_finds_them():
    for seed, expected in (("1", "import\n" * 4), ("2", "")):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment)
        assert (done.returncode, done.stdout) == (0, expected), done.stderr
