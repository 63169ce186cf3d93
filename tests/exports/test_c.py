"""Exports as C, C++ and Fortran see them: linked into programs that have no Python."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kcompile
from kcompile import spec
from kcompile.backends.cpu import machine
from kcompile.backends.cpu.native import processors
from kcompile.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "export"
OPENMP = ("-Wl,--no-as-needed", "-fopenmp")


def first(x, index):
    sums = torch.zeros_like(x).index_add(0, index, x)
    kept = sums[sums > 0]
    steps = torch.zeros(())
    while steps < 1:
        kept, steps = kept * 2, steps + 1
    return sums, kept, kept.argsort()


def second(x, count):
    if count <= 0:
        raise AssertionError("%s %n is not 100%")
    total = x.sum() * torch.ones(count.item()).sort().values.sum()
    x *= 2 if len(x) % 2 == 0 else 3
    return total


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    kcompile.export(first, folder / "first", spec("f32[N]"), spec("i64[N]"), name="first")
    kcompile.export(second, folder / "second", spec("f64[N]"), spec("i64[]"), name="second", cpu="generic")
    return [folder / "first", folder / "second"]


@pytest.mark.parametrize("flags", [(), OPENMP], ids=["alone", "openmp"])
def test_a_caller_is_clean_under_the_sanitizer(both, build, flags):
    """No global and no stack excuses a leak, so it also shows that `release` frees what was kept."""
    wraps = "-Wl,--wrap=aligned_alloc,--wrap=malloc"
    program = build(Path(__file__).with_name("caller.c"), both, "-fsanitize=address", "-pthread", wraps, *flags)
    (suppressed := program.with_name("suppressed")).write_text("leak:libgomp\n")
    leaks = f"use_globals=0:use_stacks=0:use_registers=0:suppressions={suppressed}:print_suppressions=0"
    options = {"ASAN_OPTIONS": "detect_leaks=1", "LSAN_OPTIONS": leaks, "OMP_NUM_THREADS": "3"}
    done = subprocess.run(program, env=os.environ | options, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_object_shows_two_functions_and_needs_only_libc(both, build, tmp_path):
    (source := tmp_path / "empty.c").write_text('#include "first.h"\n#include "second.h"\n#include "first.h"\n')
    library = build(
        source, both, "-shared", "-std=c99", "-pedantic", "-Wl,--no-undefined,-z,text", "-nodefaultlibs", "-lc"
    )
    listed = subprocess.run(["nm", "-D", "--defined-only", library], capture_output=True, text=True, check=True).stdout
    assert re.findall(r" [A-Z] (\w+)", listed) == ["first_release", "first_run", "second_release", "second_run"]


def test_kernels_use_openmp_if_it_is_linked_in(both, build, tmp_path):
    (source := tmp_path / "count.c").write_text(
        '#include <stdlib.h>\n#include "first.h"\nint main(void) {\n'
        "  enum { N = 400000 }; static float x[N]; static int64_t index[N];\n"
        '  return first_run(N, x, index, 0, 0, 0, 0, 0, 0) || system("ls /proc/$PPID/task | wc -l");\n}\n'
    )
    environment = os.environ | {"OMP_NUM_THREADS": "3"}
    threads = [int(subprocess.check_output(build(source, both, *flags), env=environment)) for flags in ((), OPENMP)]
    assert threads == [1, 3]


@pytest.mark.skipif(machine.host().is_arm, reason="every AArch64 processor has what an export uses")
def test_a_processor_that_lacks_a_feature(build, tmp_path, monkeypatch):
    monkeypatch.setitem(processors._CPUID, "popcnt", (1, 2, 16))  # a bit that is reserved, and so never set
    kcompile.export(lambda x: x + 1, tmp_path / "export", spec("f32[]"), cpu="x86-64-v2")
    (source := tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "model.h"\nint main(void) {\n  float x = 0, y; char text[1024];\n'
        "  return model_run(&x, &y, text) != KCOMPILE_PROCESSOR || puts(text) < 0;\n}\n"
    )
    said = subprocess.check_output(build(source, [tmp_path / "export"]), text=True)
    assert said.startswith("model was exported for x86-64-v2, and this processor lacks")


def test_a_users_names_stay_text(build, tmp_path):
    keys = ["*/ #error /*", "a\\\n#error", "??/", "é\0", "int", "x y", "x_y", "", 7]

    def function(new, NULL, message, size_N, label):
        return {key: new[key] + NULL + message + size_N + len(label) for key in keys}

    x, label = spec("f32[N]"), '*/ "\n#error'
    kcompile.export(function, tmp_path / "export", dict.fromkeys(keys, x), x, x, x, label, name="int")
    (source := tmp_path / "main.cpp").write_text(
        '#include <cstddef>\n#include "int.h"\nint main() { int_release(); }\n'
    )
    build(source, [tmp_path / "export"], "-trigraphs", compiler="g++")
    args = {key: torch.randn(3) for key in keys}, *torch.randn(3, 3), label
    torch.testing.assert_close(kcompile.load(tmp_path / "export")(*args), function(*args))


@pytest.mark.parametrize("source, compiler", [("springs.cpp", "g++"), ("springs.f90", "gfortran")])
def test_the_short_examples(source, compiler, build, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    flags = [
        "--export",
        str(tmp_path / "springs"),
        "--name",
        "springs",
        "--arg",
        "f64[N,3]",
        "i64[2,E]",
        "--size",
        "N=9",
    ]
    assert main([str(EXAMPLES / "springs.py"), *flags]) == 0
    program = build(EXAMPLES / source, [tmp_path / "springs"], compiler=compiler)
    assert subprocess.check_output(program, text=True) == "step 0: energy 1.000000\nstep 100: energy 0.000000\n"
