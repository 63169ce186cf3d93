import importlib.metadata
import re
import sys

import torch

from kcompile.cli import doctor


def test_versions_and_targets_are_reported(capsys):
    assert doctor.main() == 0
    report = capsys.readouterr().out
    for package in ("torch", "xdsl", "llvmlite"):
        assert importlib.metadata.version(package) in report
    assert re.search(r"target cpu +works", report) and re.search(r"target cuda-sim +works", report)
    assert bool(re.search(r"target cuda +works", report)) == torch.cuda.is_available()


def test_each_fault_comes_with_its_remedy(capsys, monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.44.0" if name == "llvmlite" else version(name))
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setenv("KCOMPILE_LIBDEVICE", "/nowhere/libdevice.bc")
    assert doctor.main() == 1
    report = capsys.readouterr().out
    assert 'pip install "llvmlite>=0.47"' in report and 'pip install "kcompile[cuda1' in report
    assert "names no file: /nowhere/libdevice.bc" in report
