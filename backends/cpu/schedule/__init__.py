"""The CPU's schedule, as passes over kernels that stand in their launches.

`cpu-schedule` shapes a nest's loops and gives them lanes and threads, and `cpu-plan-tiles` does so for tiles of rows.
`cpu-plan-loops` and `cpu-plan-accesses` then say how each loop ends and accumulates, and how each access reaches
memory. In deterministic mode, `cpu-fix-parts` follows. `tuning` holds the constants of them all.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from kcompile.backend import Kernel
from kcompile.backends.cpu import machine
from kcompile.backends.cpu.schedule import accesses, choosing, loop_plans, sharing, tiles
from kcompile.dialects.host import hints_around
from kcompile.dialects.launches import LaunchOp
from kcompile.dialects.queries import outermost, runs_on


@dataclass(frozen=True)
class _KernelPass(ModulePass):
    vector_bytes: int | None = None
    """The default is this machine's."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for launch in [launch for launch in outermost(op, LaunchOp) if runs_on(launch.kernel, "cpu")]:
            self.plan(Kernel(launch, hints_around(launch)), self.vector_bytes or machine.host().vector_bytes)

    def plan(self, kernel: Kernel, vector_bytes: int) -> None:
        raise NotImplementedError


class ScheduleCpu(_KernelPass):
    name, plan = "cpu-schedule", staticmethod(choosing.plan)


class PlanTiles(_KernelPass):
    name, plan = "cpu-plan-tiles", staticmethod(tiles.plan)


class PlanLoops(_KernelPass):
    name, plan = "cpu-plan-loops", staticmethod(loop_plans.plan)


class PlanAccesses(_KernelPass):
    name, plan = "cpu-plan-accesses", staticmethod(accesses.plan)


@dataclass(frozen=True)
class FixParts(ModulePass):
    name = "cpu-fix-parts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for launch in [launch for launch in outermost(op, LaunchOp) if runs_on(launch.kernel, "cpu")]:
            sharing.fix_parts(launch.kernel)


PASSES = (ScheduleCpu, PlanTiles, PlanLoops, PlanAccesses)
