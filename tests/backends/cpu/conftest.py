"""Fixtures that vary what the CPU backend finds: the instruction set, the threads, and what lies around its buffers."""

import math
from dataclasses import replace

import pytest
import torch

from kcompile.backends.cpu import machine, memory

SSE2 = {"64bit", "cmov", "sse", "sse2"}
OLDER = {"avx2": SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c"}, "sse2": SSE2}
MARGIN, POISON = 512, 0xFB


class Widest(machine.Processor):
    """Has AVX-512's schedules, which LLVM then builds from whatever instructions there are."""

    has_masks = True


@pytest.fixture(params=["widest", *OLDER])
def processor(request, monkeypatch):
    host = machine.host()
    if request.param == "widest":
        chosen = Widest(host.triple, host.name, host.features) if "avx2" in host.features else host
    elif OLDER[request.param] <= host.features:
        chosen = replace(host, features=frozenset(OLDER[request.param]))
    else:
        pytest.skip(f"this processor cannot run {request.param}")
    monkeypatch.setattr(machine, "host", lambda: chosen)
    return chosen


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def guarded(monkeypatch):
    """Results, temporaries and scratch memory start as rubbish, between margins that must stay as they are."""
    blocks = []

    def empty(shape, strides, dtype):
        block = torch.full((math.prod(shape) * dtype.itemsize + 2 * MARGIN,), POISON, dtype=torch.uint8)
        blocks.append(block)
        return torch.empty(0, dtype=dtype).set_(block.untyped_storage(), MARGIN // dtype.itemsize, shape, strides)

    monkeypatch.setattr(memory, "allocator", lambda size: empty)
    yield
    assert blocks, "nothing was allocated through the guard"
    for block in blocks:
        assert (block[:MARGIN] == POISON).all() and (block[-MARGIN:] == POISON).all(), "a kernel wrote outside a buffer"
