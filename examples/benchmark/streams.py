"""Measures one whole model, in a process of its own, over a stream of inputs whose sizes keep changing.

Five inputs warm each contender up, with cold caches. Ours are checked against eager, gradients too, and may take three
compilations. Steps are then timed, in turns, on three new inputs. A step is the forward and the backward pass, or the
forward pass alone for a module in eval mode.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

import kcompile
from benchmark import memory
from benchmark.contest import OURS, PEERS, first_line
from benchmark.models import MODELS
from kcompile.cli.timing import race, seconds
from kcompile.compare import tensors

FAMILY = "models"
MOST_COMPILATIONS = 3
WARMING, _TIMED = 5, 3
# Over all outputs, and over all gradients. Single elements differ by more, where rounding flips a ReLU or a maximum.
_RELATIVE_ERROR = 2e-3
# glibc keeps freed memory, in huge pages, so that eager's page faults do not flatter us.
_TUNABLES = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000:glibc.malloc.hugetlb=1"
ENVIRONMENT = {"GLIBC_TUNABLES": _TUNABLES, "PYTHONWARNINGS": "ignore", "TRANSFORMERS_VERBOSITY": "error"}


class _Lost(BaseException):
    """A contender drops out. A compiler's `except Exception` must not catch this."""


def _floats(tree):
    return [tensor for tensor in tensors(tree) if tensor.is_floating_point()]


class Contender:
    """A model of its own, with the same weights as every other contender's."""

    def __init__(self, build, wrap, device):
        torch.manual_seed(0)
        model = build()
        self.weights = list(model.to(device).parameters()) if isinstance(model, torch.nn.Module) else []
        self.trains, self.call = getattr(model, "training", True), wrap(model)

    def step(self, args):
        outputs = _floats(self.call(*args))
        leaves = [tensor for tensor in _floats(args) + self.weights if tensor.requires_grad]
        for leaf in leaves:
            leaf.grad = None
        if self.trains:
            sum((output - 0.5).square().mean() for output in outputs if output.requires_grad).backward()
        return outputs, leaves

    def steps(self, stream):
        for args in stream:
            self.step(args)

    def peak_bytes(self, args, device):
        """Of one step, with the gradients that it leaves."""
        for weight in self.weights:
            weight.grad = None
        return memory.peak_bytes(partial(self.step, args), device)

    def observe(self, args, into):
        """Appends all outputs as one vector, and all gradients as another."""
        torch.manual_seed(1)
        outputs, leaves = self.step(args)
        gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense() for leaf in leaves]
        into += [torch.cat([t.detach().flatten() for t in part]).double() for part in (outputs, gradients) if part]


@contextlib.contextmanager
def _within(patience):
    def give_up(*_):
        raise _Lost(f"not warm after {patience} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(patience)
    try:
        yield
    finally:
        signal.alarm(0)


def warm(contender, stream, eager, device):
    """The seconds that the first steps take. With `eager`, they are checked against it."""
    spent = 0.0
    for args in stream:
        got, expected = [], []
        spent += seconds(partial(contender.observe, args, got), device=device)
        if eager is None:
            continue
        eager.observe(args, expected)
        for ours, theirs in zip(got, expected, strict=True):
            if not (ours - theirs).norm() <= _RELATIVE_ERROR * theirs.norm():
                raise _Lost(f"WRONG: relative error {(ours - theirs).norm() / theirs.norm():.0e}")
        if kcompile.compilations(contender.call) > MOST_COMPILATIONS:
            raise _Lost("compiles again for each input")
    return spent


def _products_seconds(eager, args, device):
    """What eager's matrix products would take at the speed of a large one."""
    with FlopCounterMode(display=False) as counter:
        counter.mod_tracker.__exit__()  # Its hooks break autograd.grad inside forward.
        try:
            eager.step(args)
        finally:
            counter.mod_tracker.__enter__()
    square = torch.rand(1024, 1024, device=device)
    fastest = min(seconds(partial(torch.mm, square, square), device=device) for _ in range(5))
    return counter.get_total_flops() / (2 * 1024**3) * fastest


def draw(model, seed, scale, device):
    def moved(item):
        if isinstance(item, (tuple, list)):
            return type(item)(map(moved, item))
        if isinstance(item, dict):
            return {key: moved(value) for key, value in item.items()}
        if torch.is_tensor(item):
            return item.detach().to(device).requires_grad_(item.requires_grad)
        return item.to(device) if hasattr(item, "to") else item

    torch.manual_seed(seed)
    return moved(model.inputs(scale))


def _heat(name, peers, device, threads, scale, budget, patience):
    torch.set_num_threads(threads)
    model = MODELS[name]
    eager = Contender(model.build, PEERS["eager"], device)
    stream = [draw(model, seed, scale, device) for seed in range(WARMING + _TIMED)]
    warming, timed = stream[:WARMING], stream[WARMING:]
    eager.steps(warming)  # TorchScript optimises during its first calls.
    ready, heat = {"eager": eager}, {"warm_seconds": {}, "notes": {}}
    for who, wrap in ({OURS: kcompile.compile} | {peer: PEERS[peer] for peer in peers if peer != "eager"}).items():
        try:
            with _within(patience):
                contender = Contender(model.build, wrap, device)
                heat["warm_seconds"][who] = warm(contender, warming, eager if who == OURS else None, device)
            ready[who] = contender
        except _Lost as reason:
            heat["notes"][who] = str(reason)
        except Exception as error:  # Whatever a contender raises is its result.
            heat["notes"][who] = f"cannot compile: {first_line(error)}"
    times = race({who: partial(contender.steps, timed) for who, contender in ready.items()}, budget, device)
    heat["seconds"] = {who: time / _TIMED for who, time in times.items()}
    if OURS in ready:
        heat["compilations"] = kcompile.compilations(ready[OURS].call)
    heat["peak_bytes"] = {who: ready[who].peak_bytes(timed[0], device) for who in ("eager", OURS) if who in ready}
    with contextlib.suppress(RuntimeError):  # The counter does not know every op.
        heat["products_seconds"] = _products_seconds(eager, timed[0], device)
    return heat


def environment(folder):
    """For a process whose disk caches are in this folder."""
    caches = {"KCOMPILE_CACHE_DIR": f"{folder}/kcompile", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
    return os.environ | ENVIRONMENT | caches


def measure(entry, options):
    row = {"name": entry.name, "family": entry.family}
    request = [
        entry.name,
        options.peers,
        options.device,
        options.threads,
        options.scale,
        options.seconds,
        options.patience,
    ]
    with tempfile.TemporaryDirectory(prefix="kcompile-benchmark-") as cold:
        kept = {"TORCHINDUCTOR_CACHE_DIR": str(options.peer_cache)} if options.peer_cache else {}
        command = [sys.executable, "-m", __name__, json.dumps(request)]
        done = subprocess.run(command, env=environment(cold) | kept, capture_output=True, text=True)
    if done.returncode == 0:
        return row | json.loads(done.stdout.splitlines()[-1])
    last_words = done.stderr.strip().rpartition("\n")[2]
    return row | {
        "step": {"seconds": {}, "notes": {OURS: f"the process ended with status {done.returncode}: {last_words}"}}
    }


if __name__ == "__main__":
    try:
        print(json.dumps({"step": _heat(*json.loads(sys.argv[1]))}))
    except ModuleNotFoundError as missing:
        print(json.dumps({"skipped": f"needs {missing.name}: pip install '.[bench]'"}))
