"""Costs that belong to no workload: importing, the first compilation, one tiny call, and long functions."""

import subprocess
import sys
from functools import partial

import torch

import kcompile
from benchmark.contest import OURS, PEERS
from kcompile.cli.timing import race, seconds

_IMPORT = """
import time, torch
start = time.perf_counter()
import kcompile
print(time.perf_counter() - start)
"""

_FIRST_COMPILATION = """
import sys, time, torch, kcompile, propagate
compile = {"kcompile": kcompile.compile, "torch.compile": torch.compile}[sys.argv[1]]
inputs = [tensor.to(sys.argv[2]) for tensor in propagate.get_inputs(100, 1000)]
start = time.perf_counter()
compile(propagate.propagate.__wrapped__)(*inputs)
print(time.perf_counter() - start)
"""


def _in_a_new_process(code, *argv):
    done = subprocess.run([sys.executable, "-c", code, *argv], capture_output=True, text=True)
    return float(done.stdout) if done.returncode == 0 else None


def _tiny(x):
    return (x * 2 + 1).relu()


def _chain(x, blocks):
    """Ten ops a block, with a reduction in each. No block repeats another, and a loop over a list is unrolled."""
    for factor in [1 + 1 / (block + blocks) for block in range(blocks)]:
        y = (x * factor + 0.5).tanh()
        x = (y - y.mean(1, keepdim=True)).abs() * 0.5 + x.sigmoid() - 0.25
    return x


def _chain_compile_seconds(ops, device):
    fn, x = partial(_chain, blocks=ops // 10), torch.randn(64, 64, device=device)
    compiled = kcompile.compile(fn)
    elapsed = seconds(lambda: compiled(x), device=device)
    torch.testing.assert_close(compiled(x), fn(x))
    return elapsed


def before_any_compilation(options):
    """What must be measured while the disk caches are cold."""
    compilers = [OURS, *(peer for peer in options.peers if peer != "eager")]
    return {
        "import_seconds": _in_a_new_process(_IMPORT),
        "first_compile_seconds": {
            name: _in_a_new_process(_FIRST_COMPILATION, name, options.device) for name in compilers
        },
    }


def after_the_first_compilation(options):
    x = torch.randn(16, device=options.device)
    contenders = {name: PEERS[name](_tiny) for name in ("eager", *options.peers)} | {OURS: kcompile.compile(_tiny)}
    for fn in contenders.values():
        torch.testing.assert_close(fn(x), _tiny(x))
    return {
        "call_seconds": race({name: partial(fn, x) for name, fn in contenders.items()}, device=options.device),
        "chain_compile_seconds": [_chain_compile_seconds(ops, options.device) for ops in (100, 1000)],
    }


def warm_up(options):
    """Pays each compiler's one-time costs, so that they do not count against the first workload."""
    x = torch.randn(64, 64, device=options.device, requires_grad=True)
    for make in (kcompile.compile, *(PEERS[peer] for peer in options.peers)):
        make(partial(_chain, blocks=1))(x).sum().backward()
