"""Living in a long process: the profiler, the GIL, running out of memory, and leaks."""

import contextlib
import gc
import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from differential import assert_same

import kcompile
from kcompile.backends.cpu import machine

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def gather(x, index):
    return (x[index] * 2).sum(0), x + 1


def test_kernels_show_by_name_in_the_profiler():
    compiled, arguments = kcompile.compile(gather), (torch.randn(500, 8), torch.randint(500, (900,)))
    compiled(*arguments)
    with torch.profiler.profile() as profile:
        compiled(*arguments)
    names = {kernel.name for kernel in kcompile.explain(compiled, *arguments).kernels}
    assert names and names <= {event.name for event in profile.events()}


def test_other_threads_run_while_a_kernel_does(set_threads):
    """Only another thread that runs during the launch can see some of the elements updated and not the others."""
    set_threads(1)
    compiled = kcompile.compile(lambda x: x.copy_(x + 1 + x.sin().exp().floor() * 0))
    x = torch.zeros(1 << 22)
    compiled(x)
    elements, seen = x.numpy(), threading.Event()

    def watch():
        while not seen.is_set():
            # Nothing between the two reads lets go of the GIL.
            first, last = elements[0], elements[-1]
            if first != last:
                seen.set()
            time.sleep(0)

    watcher = threading.Thread(target=watch)
    watcher.start()
    overlapped = any(compiled(x) is x and seen.is_set() for _ in range(300))
    seen.set()
    watcher.join()
    assert overlapped


def test_running_out_of_memory_leaves_the_function_usable():
    def outer(x):
        return x[:, None] * x

    compiled = kcompile.compile(outer)
    assert_same(outer, compiled, torch.randn(300), target="cpu")
    # The result would be larger than the address space.
    with pytest.raises(RuntimeError, match="allocate"):
        compiled(torch.zeros(1).expand(1 << 27))
    assert_same(outer, compiled, torch.randn(300), target="cpu")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@on_linux
def test_a_hundred_thousand_calls_leak_nothing():
    compiled, x = kcompile.compile(gather), torch.randn(50, 8)
    good, bad = torch.randint(50, (90,)), torch.full((90,), 50)

    def use(calls):
        for call in range(calls):
            with contextlib.suppress(kcompile.BoundsError):
                compiled(x, good if call % 10 else bad)
        gc.collect()
        return sys.getallocatedblocks(), resident_bytes(), sys.getrefcount(x)

    before, after = use(2000), use(100_000)
    assert after[0] - before[0] < 1000 and after[1] - before[1] < 1 << 20 and after[2] == before[2]


def is_executable(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        start, stop = (int(end, 16) for end in span.split("-"))
        if start <= address < stop:
            return "x" in permissions
    return False


@on_linux
def test_the_code_of_a_dropped_function_is_freed(monkeypatch):
    addresses, link = [], machine.link

    def recording_link(code, symbols):
        library = link(code, symbols)
        addresses.append(library[symbols[0]])
        return library

    monkeypatch.setattr(machine, "link", recording_link)
    compiled = kcompile.compile(gather)
    compiled(torch.randn(5, 3, requires_grad=True), torch.tensor([1, 2]))[0].sum().backward()
    assert len(addresses) == 2 and all(map(is_executable, addresses))
    del compiled
    gc.collect()
    assert not any(map(is_executable, addresses))
