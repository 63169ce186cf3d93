"""The format on disk: what is written where, what is refused, and that version 1 stays readable."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kcompile
from kcompile import spec

VERSION_1 = Path(__file__).parents[1] / "released" / "export_v1"


def released(data, total, scale):
    """What `released/export_v1` was made from, with "f32[N,2]", "i64[E]", "f32[]" and 0.5, for the cpu "x86-64"."""
    if total < 0:
        raise ValueError("the total is negative")
    rows = data["x"][data["index"]] @ torch.tensor([[1.0, 2.0], [3.0, 4.0]]) * scale
    total += rows.sum()
    return {"rows": rows, "rest": (rows[rows > 4], [len(rows) // 2, None])}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(VERSION_1, tmp_path / "copy"))


def test_version_1_still_loads():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        with pytest.raises(kcompile.BackendUnavailable, match="was exported for x86_64"):
            kcompile.load(VERSION_1)
        return
    exported, data = kcompile.load(VERSION_1), {"x": torch.arange(10.0).view(5, 2), "index": torch.tensor([4, 0, 0])}
    result = exported(data, total := torch.tensor(1.0), 0.5)
    assert result["rows"].tolist() == [[17.5, 26], [1.5, 2], [1.5, 2]] and total == 51.5
    assert result["rest"][0].tolist() == [17.5, 26] and result["rest"][1] == [1, None]
    assert torch.equal(result["rows"], released(data, total, 0.5)["rows"])
    with pytest.raises(ValueError, match="the total is negative"):
        exported(data, -total, 0.5)
    with pytest.raises(kcompile.BoundsError, match="index 5"):
        exported(data | {"index": torch.tensor([5, 0])}, total, 0.5)


@pytest.mark.large
def test_loading_needs_no_source_no_tracer_and_no_compiler(tmp_path):
    kcompile.export(lambda x: x.cumsum(0), tmp_path, spec("i64[N]"))
    script = (
        f"import sys, torch, kcompile; print(kcompile.load({str(tmp_path)!r})(torch.arange(4)).tolist());"
        "print([name for name in sys.modules if name.startswith(('kcompile.trace', 'kcompile.python'))])"
    )
    said = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PATH": ""}, text=True)
    assert said == "[0, 1, 3, 6]\n[]\n"


def edited(**changes):
    return lambda data: json.dumps(json.loads(data) | changes).encode()


@pytest.mark.parametrize(
    "file, change, text",
    [
        ("model.o", lambda data: data[:-1], "model.o is truncated"),
        ("model.o", lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], "model.o has been altered"),
        ("model.h", lambda data: data + b"\n", "model.h has been altered"),
        ("model.o", None, "model.o is missing"),
        ("manifest.json", lambda data: data[: len(data) // 2], "manifest.json is truncated or damaged"),
        ("manifest.json", lambda data: data.replace(b"float32", b"float16"), "manifest.json has been altered"),
        ("manifest.json", edited(version=2), "version 2 of the format, and this kcompile reads up to version 1"),
        ("manifest.json", edited(version="1"), "manifest.json has been altered"),
        ("manifest.json", lambda data: b"[]", "is not an export"),
        ("manifest.json", None, "is not an export: it has no manifest.json"),
    ],
)
def test_a_damaged_export_is_refused(copy, file, change, text):
    path = copy / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(kcompile.Error, match=text):
        kcompile.load(copy)


def test_an_export_replaces_only_an_export(copy, tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "manifest.json").write_text('{"files": {}}')
    (copy / "main.c").write_text("mine")
    for folder, text in (other, "is not an export"), (copy, "holds main.c"), (copy / "main.c", "is a file"):
        before = contents(other), contents(copy)
        with pytest.raises(FileExistsError, match=text):
            kcompile.export(torch.neg, folder, torch.ones(2))
        assert (contents(other), contents(copy)) == before
    (copy / "main.c").unlink()
    (link := tmp_path / "link").symlink_to(copy)
    kcompile.export(torch.neg, link, torch.ones(2), name="other")
    assert sorted(contents(copy)) == ["manifest.json", "other.h", "other.o"]
    assert sorted(os.listdir(tmp_path)) == ["copy", "link", "other"]
    assert kcompile.load(link)(torch.ones(2)).tolist() == [-1, -1]


def test_a_failed_write_leaves_what_was_there(copy, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    for folder in copy, tmp_path / "new":
        with pytest.raises(OSError, match="No space"):
            kcompile.export(torch.neg, folder, torch.ones(2))
    assert os.listdir(tmp_path) == ["copy"] and contents(copy) == contents(VERSION_1)
