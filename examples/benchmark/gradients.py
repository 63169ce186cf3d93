"""Races the simulations, each with its backward pass, against Warp on the CPU: `python -m benchmark.gradients`.

Results and gradients are first compared with Warp's. Each time is the least of a few runs, taken in turn.
"""

import argparse
import functools
import math
import sys
import time

import simulations
import torch
import warp

from benchmark import memory, warp_peers

# Both sum float32 in orders of their own, through up to 1,000 steps. This is the error allowed, relative to the norm.
_TOLERANCE = 5e-3


def _leaf(value):
    return torch.as_tensor(value).requires_grad_()


def _elastic_body(steps=1000):
    start, speed = simulations.falling_block(80)
    return simulations.elastic_body, warp_peers.ElasticBody, (start, _leaf(speed), _leaf(60.0), steps)


def _lennard_jones():
    x, neighbours = simulations.crystal(32)
    return simulations.lennard_jones, warp_peers.LennardJones, (_leaf(x), neighbours, _leaf(1.0), _leaf(1.0))


def _cloth():
    start, is_free, ends, lengths = simulations.sheet(100)
    return simulations.cloth, warp_peers.Cloth, (_leaf(start), is_free, ends, lengths, _leaf(500 + lengths), 200)


WORKLOADS = {"elastic_body": _elastic_body, "lennard_jones": _lennard_jones, "cloth": _cloth}


class _Ours:
    def __init__(self, kernel, args):
        self.kernel, self.args = kernel, args
        self.inputs = [arg for arg in args if getattr(arg, "requires_grad", False)]

    def forward(self):
        self.output = self.kernel(*self.args)
        return self.output.detach()

    def backward(self, cotangent):
        return torch.autograd.grad(self.output, self.inputs, cotangent)


def timed(contender, cotangent):
    """The seconds of the forward and of the backward pass."""
    began = time.perf_counter()
    contender.forward()
    middle = time.perf_counter()
    contender.backward(cotangent)
    return middle - began, time.perf_counter() - middle


def prepared(name):
    """Both contenders, compiled; a cotangent; and the largest relative difference between what they give."""
    torch.manual_seed(0)
    kernel, peer, args = WORKLOADS[name]()
    ours, theirs = _Ours(kernel, args), peer(*args)
    cotangent = torch.rand_like(ours.forward())
    found = [[each.forward().clone(), *each.backward(cotangent)] for each in (ours, theirs)]
    error = torch.stack([(mine - other).norm() / other.norm() for mine, other in zip(*found, strict=True)]).max()
    return ours, theirs, cotangent, error.item()


def race(ours, theirs, cotangent, threads, rounds):
    """The least times: of Warp, and of ours for each number of threads."""
    runs = {}
    for _ in range(rounds):
        runs.setdefault("Warp", []).append(timed(theirs, cotangent))
        for count in threads:
            torch.set_num_threads(count)
            runs.setdefault(count, []).append(timed(ours, cotangent))
    return {who: tuple(map(min, zip(*times, strict=True))) for who, times in runs.items()}


def rows(name, times):
    for who, (forward, backward) in times.items():
        label = "Warp, 1 thread" if who == "Warp" else f"kcompile, {who} thread{'s' * (who > 1)}"
        ratios = f"{backward / forward:.1f} | {sum(times['Warp']) / (forward + backward):.1f}×"
        yield f"| {name} | {label} | {forward * 1e3:.1f} | {backward * 1e3:.1f} | {ratios} |"


def peak_megabytes(steps):
    """What the elastic body's two passes add to the process."""
    kernel, _, args = _elastic_body(steps)
    run = functools.partial(timed, _Ours(kernel, args), torch.ones_like(args[0]))
    run()
    return (memory.peak_bytes(run, "cpu") or math.nan) / 1e6


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmark.gradients", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    options, threads = parser.parse_args(), sorted({1, torch.get_num_threads()})
    warp.set_device("cpu")
    table = [
        "| Workload | By | Forward, ms | Backward, ms | Backward / forward | Both, against Warp |",
        "|---" * 6 + "|",
    ]
    for name in options.only:
        ours, theirs, cotangent, error = prepared(name)
        if not error < _TOLERANCE:
            return f"{name}: kcompile and Warp differ by {error:.1e}"
        table += rows(name, race(ours, theirs, cotangent, threads, options.rounds))
    print(*table, sep="\n")
    if "elastic_body" in options.only:
        peaks = (f"{peak_megabytes(steps):.0f} MB for {steps:,} steps" for steps in (250, 1000, 4000))
        print(f"\nThe elastic body needs {', '.join(peaks)}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
