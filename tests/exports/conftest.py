"""Fixtures that export a function and load it, and that build and run a C program around exports."""

import itertools
import shutil
import subprocess

import pytest

import kcompile


@pytest.fixture
def loaded(tmp_path):
    serials = itertools.count()

    def export_and_load(function, *args, **options):
        kcompile.export(function, folder := tmp_path / f"export{next(serials)}", *args, **options)
        return kcompile.load(folder)

    return export_and_load


@pytest.fixture
def build(tmp_path):
    def build_program(source, folders, *flags, compiler="gcc"):
        if shutil.which(compiler) is None:
            pytest.skip(f"there is no {compiler}")
        parts = [part for folder in folders for part in (f"-I{folder}", *folder.glob("*.o"))]
        command = [compiler, "-Wall", "-Wextra", "-Werror", source, *parts, "-lm", *flags, "-o", tmp_path / "program"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0 and not done.stderr, done.stderr
        return tmp_path / "program"

    return build_program
