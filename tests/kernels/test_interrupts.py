"""Ctrl-C ends a loop that would never end. A process of its own keeps a failure from hanging the tests."""

import subprocess
import sys

import torch

import kcompile

ENDLESS = """
import os, signal, threading, torch, kcompile

@kcompile.elementwise
def steps(n):
    count = 0
    while n != 1:
        n, count = n // 2 if n % 2 == 0 else 3 * n + 1, count + 1
    return count

@kcompile.kernel
def chase(links, out):
    for i in kcompile.prange(len(out)):
        at = i
        while links[at] >= 0:
            at = links[at]
        out[i] = at

signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_num_threads(2)
threes, links, out = torch.full((50_000,), 3), torch.full((50_000,), -1), torch.zeros(50_000, dtype=torch.int64)
for run, data, stuck in (lambda: steps(threes), threes, 0), (lambda: (chase(links, out), out)[1], links, 49_999):
    before, kept = run().clone(), data[-1].item()
    data[-1] = stuck  # the last element, which another thread than the main one may take
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        run()
    except KeyboardInterrupt:
        data[-1] = kept
        print("interrupted", torch.equal(run(), before))
"""


def test_an_endless_loop_is_interrupted(tmp_path):
    (tmp_path / "endless.py").write_text(ENDLESS)
    done = subprocess.run([sys.executable, tmp_path / "endless.py"], capture_output=True, text=True, timeout=60)
    assert done.stdout == "interrupted True\n" * 2, done.stderr


def test_a_loop_with_a_known_end_does_not_look():
    def counted(x, n):
        for _ in range(n):
            x = x * x
        return x

    def open_ended(x, n):
        while x < n:
            x = x * x
        return x

    def looks(function):
        code = kcompile.emit(kcompile.elementwise(function), "llvm", torch.rand(99), torch.ones(99, dtype=torch.int64))
        return "load atomic" in code

    assert looks(open_ended) and not looks(counted)
