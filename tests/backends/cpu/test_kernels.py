"""Kernels large enough for threads and vectors, with sizes that leave tails, on each instruction set."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from differential import assert_same

import kcompile
from kcompile.backends.cpu import machine


def quarters(*shape, dtype=torch.float32):
    """These sum exactly, in any order."""
    return (torch.randint(-12, 13, shape) / 4).to(dtype)


def integers(*shape, dtype=torch.int64):
    return torch.randint(-100, 100, shape).to(dtype)


def laplacian(x):
    padded = F.pad(x, (1, 1, 1, 1))
    return padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2] - 4 * x


PROGRAMS = {
    "maths": (lambda x: x.sin() * x.exp() + x.tanh().floor(), lambda: [torch.randn(100_003)]),
    "halves": (
        lambda a, b: (a * a + 1, b * b + a.bfloat16()),
        lambda: [torch.randn(90_001).half(), torch.randn(90_001).bfloat16()],
    ),
    "small integers": (
        lambda a, b: ((a * a) >> 2, a // (b.abs() + 1), a > b),
        lambda: [integers(150_011, dtype=torch.int8), integers(150_011, dtype=torch.int16)],
    ),
    "strides": (lambda x: x[::3] + x.flip(0)[::3] + x[1::3].round(), lambda: [quarters(300_021)]),
    "transpose": (lambda x, y: x + y.t(), lambda: [quarters(301, 433), quarters(433, 301)]),
    "rows of three": (
        lambda p, v: (torch.linalg.cross(p, v), (p * v).sum(1)),
        lambda: [quarters(50_001, 3), quarters(50_001, 3)],
    ),
    "border": (laplacian, lambda: [quarters(307, 419)]),
    "concatenation": (lambda x, y: torch.cat([x, y * 2, x], 1), lambda: [quarters(2003, 37), quarters(2003, 5)]),
    "softmax": (lambda x: (x.softmax(1), x.softmax(0)), lambda: [torch.randn(211, 333)]),
    "totals": (lambda x: (x.sum(), x.amax(), (x > 2).sum(), x.argmin()), lambda: [quarters(500_009)]),
    "columns": (lambda x: (x.sum(0), x.amin(0), x.sum(1)), lambda: [quarters(3001, 77, dtype=torch.float64)]),
    "few long rows": (lambda x: (x.sum(1), x.argmax(1)), lambda: [quarters(3, 100_003)]),
    "scans": (lambda x: (x.cumsum(0), x.cumsum(1)), lambda: [quarters(401, 259)]),
    "gathers": (
        lambda x, i: (x[i], x[i, 0]),
        lambda: [quarters(9001, 37), torch.randint(-9001, 9001, (10_007,))],
    ),
    "in place": (lambda x, y: x[:, 1:].mul_(y).add_(1) * 2, lambda: [quarters(1001, 131), quarters(130)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_same_as_eager(name, processor, set_threads, guarded):
    function, make_arguments = PROGRAMS[name]
    compiled, arguments = kcompile.compile(function, strict=True), make_arguments()
    for threads in (1, 2, 5):
        set_threads(threads)
        assert_same(function, compiled, *arguments, target="cpu")


def test_every_tail_of_a_changing_size(processor, set_threads, guarded):
    def function(x):
        return x * 2 + 1, x.sum(1), x.amax(0), x.sum()

    set_threads(5)
    compiled = kcompile.compile(function, strict=True)
    for rows, columns in [(700, 300), *((2 + 31 * count % 67, count) for count in range(2, 70)), (901, 1001)]:
        assert_same(function, compiled, quarters(rows, columns), target="cpu")
    assert kcompile.compilations(compiled) == 2


def test_every_f16_converts_as_in_eager(processor):
    def function(halves, floats):
        return halves.float(), floats.half()

    halves = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.float16)
    # Each f16, each tie between two of them, and the floats beside those.
    bits = halves.float().view(torch.int32)[:, None] + torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001], dtype=torch.int32)
    floats = torch.cat([bits.view(torch.float32).flatten(), torch.arange(-4096, 4096) * 2.0**-26, halves.float() * 3])
    assert_same(function, kcompile.compile(function, strict=True), halves, floats, target="cpu", tol=0)


def test_without_openmp_kernels_run_on_the_calling_thread(monkeypatch):
    monkeypatch.setattr(machine, "openmp", dict)
    function, make_arguments = PROGRAMS["columns"]
    compiled, arguments = kcompile.compile(function, strict=True), make_arguments()
    assert "GOMP" not in kcompile.emit(compiled, "llvm", *arguments)
    assert_same(function, compiled, *arguments, target="cpu")


@pytest.mark.parametrize("name", ["maths", "halves", "softmax", "gathers"])
def test_neon_code_uses_vectors_and_calls_only_openmp(name, monkeypatch):
    arm = replace(machine.host(), triple="aarch64-unknown-linux-gnu", features=frozenset({"neon", "fp-armv8"}))
    monkeypatch.setattr(machine, "host", lambda: arm)
    monkeypatch.setattr(machine.llvm, "get_host_cpu_name", lambda: "neoverse-n1")
    function, make_arguments = PROGRAMS[name]
    assembly = kcompile.emit(function, "asm", *make_arguments())
    called = {line.split()[1] for line in assembly.splitlines() if line.split()[:1] == ["bl"]}
    assert {symbol for symbol in called if f"\n{symbol}:" not in assembly} <= set(machine.OPENMP)
    assert re.search(r"\.4s\b|\bq\d+,", assembly)
