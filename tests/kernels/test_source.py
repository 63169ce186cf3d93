"""Scalar code is compiled from the text of the function that is loaded, and from no other."""

import ast
import importlib.util
import linecache
import os

import pytest
import torch

import kcompile
from kcompile.kernels.source import definition_of


def loaded(path, text):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    exec(compile(text, path, "exec"), vars(module))
    return module


def edit(path, text):
    path.write_text(text)
    os.utime(path, (1, 1))
    linecache.clearcache()


EDITS = [
    ("return x + 1", "return x - 1"),
    ("return x + 1", "return x + 1."),
    ("return x * 0.0", "return x *-0.0"),
    ("return x and y", "return x  or y"),
    ("return x if     y else 2", "return x if not y else 2"),
    ("while x:\n        break\n    return y", "while x:\n        pass \n    return y"),
    ("if x:\n        y = 1\n        x = 2\n    return x", "if x:\n        y = 1\n    x     = 2\n    return x"),
    ("assert x > 0\n    return y", "assert x < 0\n    return y"),
    ("return (lambda: x * 2)()", "return (lambda: x * 3)()"),
    ("return x", "return x +"),
]


@pytest.mark.parametrize(("before", "after"), EDITS)
def test_an_edited_function_is_not_trusted(before, after, tmp_path):
    module = loaded(tmp_path / "edited.py", f"def f(x, y):\n    {before}\n")
    assert definition_of(module.f.__code__, vars(module)).name == "f"
    edit(tmp_path / "edited.py", f"def f(x, y):\n    {after}\n")
    assert definition_of(module.f.__code__, vars(module)) is None


def test_the_source_is_kept_from_decoration(tmp_path):
    text = "import kcompile\ndef helper(x):\n    return x + 1\nf = kcompile.elementwise(lambda x: helper(x) * 2)\n"
    first = loaded(tmp_path / "kept.py", text)
    second = loaded(tmp_path / "kept.py", text.replace("+ 1", "+ 10"))
    edit(tmp_path / "kept.py", text.replace("+", "-"))
    assert [module.f(torch.tensor([3])).item() for module in (first, second)] == [8, 26]


def test_a_file_edited_before_decoration_is_refused(tmp_path):
    module = loaded(tmp_path / "late.py", "def f(x):\n    return x and 2\n")
    edit(tmp_path / "late.py", "def f(x):\n    return x  or 2\n")
    with pytest.raises(kcompile.CompileError, match="has changed since it was imported"):
        kcompile.elementwise(module.f)(torch.tensor([3]))


def test_lambdas_on_one_line_are_told_apart():
    one, two, outer = (lambda: 1), (lambda: 2), (lambda: lambda: 3)
    found = [ast.unparse(definition_of(f.__code__, globals())) for f in (one, two, outer, outer())]
    assert found == ["lambda: 1", "lambda: 2", "lambda: lambda: 3", "lambda: 3"]


def test_assertions_that_pytest_rewrote_are_found():
    def f(x):
        assert x > 0 and x.real, "positive"

    assert isinstance(definition_of(f.__code__, globals()).body[0], ast.Assert)


def test_a_notebook_cell_is_found(monkeypatch):
    cell, namespace = "import math\ndef f(x):\n    return math.sin(x)\nawait later\n", {}
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(cell), None, cell.splitlines(True), "<cell 1>"))
    for statement in ast.parse(cell).body[:2]:
        exec(compile(ast.Module([statement], []), "<cell 1>", "exec"), namespace)
    assert definition_of(namespace["f"].__code__, namespace).name == "f"
