"""A model of how the CPU's kernels scale with threads: it counts the work in their schedules, and times nothing.

PYTHONPATH=examples python -m benchmark.scaling [--scale 10]

The unit is one iteration of an innermost loop, or one element that is filled, packed, counted or merged. Each kernel
gets as many of the threads as its schedule asks for. They are taken to share a loop evenly, and memory to keep up.
"""

import argparse
import math
import warnings
from typing import NamedTuple

from xdsl.parser import Parser

import kcompile
from benchmark import edge_kernels, tables, workloads
from kcompile.backends.cpu.schedule.sharing import iterations
from kcompile.dialects import host, loops, sizes
from kcompile.dialects.schedule import KernelPlan, LoopPlan, Sharing, Store
from kcompile.dialects.tiles import ProductOp, TilesOp
from kcompile.dialects.types import type_of
from kcompile.passes import pipeline

TEAMS = (2, 16, 64)


class Work(NamedTuple):
    shared: float = 0
    """What the threads divide among them."""
    each: float = 0
    """What every thread does, however many there are."""
    serial: float = 0

    def __add__(self, other):
        return Work(*map(sum, zip(self, other, strict=True)))


def _work(kernel, hints):
    def count(size):
        return sizes.estimate(size, hints)

    if isinstance(kernel, loops.GroupOp):
        # Keys are counted and placed. Each thread's counters are cleared, summed, and turned into places.
        return Work(2 * count(type_of(kernel.keys).numel), 3 * count(type_of(kernel.offsets).numel))
    plan, work = KernelPlan.of(kernel), Work()
    for target, (result, init) in enumerate(zip(kernel.results, kernel.inits, strict=True)):
        elements = count(type_of(result).numel)
        is_private = plan.result(target).store is Store.PRIVATE
        work += Work(each=2 * elements) if is_private else Work(elements * isinstance(init, int | float))
    if isinstance(kernel, TilesOp):
        whole = hints | {kernel.rows.name: count(kernel.extent)}
        for stage in kernel.stages:
            if not isinstance(stage, ProductOp):
                work += Work(_work(stage, whole).serial)
                continue
            left, right = type_of(stage.left), type_of(stage.right)
            work += Work(sizes.estimate(left.numel * right.shape[1], whole), 0 if stage.sums_rows else right.numel)
        return work
    for tree in (op for op in kernel.body.block.ops if isinstance(op, loops.ForOp)):
        sharings = {LoopPlan.of(op).threads for op in tree.walk() if isinstance(op, loops.LoopOp)} - {Sharing.NONE}
        steps = _iterations(tree, count)
        work += Work(steps, count(tree.extent) * (Sharing.OWNER in sharings)) if sharings else Work(serial=steps)
    return work


def _iterations(tree, count):
    """A ragged loop's extent is that of all rows together, and is repeated for each element of a row."""

    def repeats(loop):
        outer = loop.parent_op()
        return 1 if outer is tree else count(outer.extent) * repeats(outer)

    ragged = [op for op in tree.walk() if isinstance(op, loops.LoopOp) and op.is_ragged]
    return count(iterations(tree)) + sum(count(op.extent) * (repeats(op) - 1) for op in ragged)


def model(function, args, teams=TEAMS):
    """For each team: the total work, and that of the longest thread, both over the work of one thread alone."""
    module = Parser(pipeline.context(), kcompile.emit(function, "host", *args)).parse_module()
    kernels = [op for op in module.walk() if isinstance(op, loops.KernelOp) and not isinstance(op.parent_op(), TilesOp)]
    found = {team: [0, 0] for team in (1, *teams)}
    for kernel in kernels:
        hints = dict(host.hints_around(kernel))
        work, most = _work(kernel, hints), sizes.estimate(KernelPlan.of(kernel).threads, hints)
        for team, totals in found.items():
            threads = max(min(team, most), 1)
            totals[0] += work.shared + threads * work.each + work.serial
            totals[1] += work.shared / threads + work.each + work.serial
    return {team: tuple(part / found[1][0] for part in found[team]) for team in teams}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=10.0)
    scale = parser.parse_args().scale
    warnings.simplefilter("ignore")
    programs = {each.name: (each.fn, each.make_args) for each in workloads.WORKLOADS if each.family == "irregular"}
    programs["edge_mlp"] = edge_kernels.edge_mlp, lambda scale: edge_kernels.edge_mlp_args(math.ceil(200_000 * scale))
    rows = []
    for name, (function, make_args) in programs.items():
        found = model(function, make_args(scale))
        rows.append(
            [name, *(cell for total, longest in found.values() for cell in (f"{total:.2f}", f"1/{1 / longest:.1f}"))]
        )
    print(tables.table(["workload", *(f"{what}, {team}" for team in TEAMS for what in ("total", "longest"))], rows))


if __name__ == "__main__":
    main()
