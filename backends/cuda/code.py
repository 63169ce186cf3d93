"""The kernels of one program as LLVM IR and PTX, and what has to be worked out on the host to launch each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from kcompile import progress
from kcompile.backend import Code, Kernel, Runner
from kcompile.backends.cuda import launching, libdevice, ptx, tuning
from kcompile.backends.cuda.driver import Driver
from kcompile.backends.cuda.emit import kernels
from kcompile.backends.cuda.emit.entry import Entry, Unit
from kcompile.backends.cuda.launching import Entrance
from kcompile.backends.cuda.runner import CudaRunner, Launchable, Sort
from kcompile.dialects import loops, schedule, sizes
from kcompile.dialects.schedule import KernelPlan, LoopPlan, ProductPlan
from kcompile.dialects.sizes import Size, Symbol
from kcompile.dialects.tiles import ProductOp, TilesOp
from kcompile.dialects.types import dtype_of, type_of
from kcompile.host.kernels import source_line


class CudaCode(Code):
    def __init__(self, kernels: Sequence[Kernel], arch: str, connect: Callable[[], Driver], checks: str):
        self.kernels, self.connect, self.checks = kernels, connect, checks
        self.program = _Module(arch, libdevice.find())
        counted = progress.counted(kernels, "kernel")
        ours = (kernel for kernel in counted if KernelPlan.of(kernel.op).sort is not schedule.Sort.LIBRARY)
        self.entrances = {kernel: self.program.add(kernel, True, launching.allows_tf32()) for kernel in ours}

    def text(self, stage: str) -> str:
        return ptx.with_header(str(self.program.unit), self.program.arch) if stage == "llvm" else self.program.ptx()

    def load(self, device: torch.device) -> Runner:
        self.program.ptx()
        return CudaRunner(self.connect(), device, self.checks, [*map(self.launchable, self.kernels)])

    def launchable(self, kernel: Kernel) -> Launchable | Sort:
        if kernel not in self.entrances:
            return Sort()
        arch, library = self.program.arch, self.program.library

        def other(assumes: bool, tf32: bool) -> Entrance:
            return _Module(arch, library).add(kernel, assumes, tf32)

        return Launchable(kernel.name, source_line(kernel.launch), kernel.faults(), self.entrances[kernel], other)


class _Module:
    def __init__(self, arch: str, library: Path | None) -> None:
        self.arch, self.library = arch, library
        self.unit = Unit(library is not None)
        self.ptx = functools.cache(lambda: ptx.from_llvm(str(self.unit), arch, library))

    def add(self, kernel: Kernel, assumes: bool, tf32: bool) -> Entrance:
        op, plan = kernel.op, kernels.plan_of(kernel.op, assumes)
        entry = Entry(self.unit, kernel, plan.block, {m.symbol: m.factor for m in plan.multiples} if assumes else None)
        kernels.emit(entry, tf32)
        rounds = max((result.rounds for result in plan.results), default=1)
        grids = [(loop.extent, LoopPlan.of(loop)) for loop in op.regions[0].ops if isinstance(loop, loops.ForOp)]
        steps = [(extent, plan.block // loop.team * (loop.lanes if assumes else 1) * rounds) for extent, loop in grids]
        steps += [(op.extent, plan.tile)] if isinstance(op, TilesOp) else []
        has_a_choice = any(
            isinstance(each, ProductOp) and ProductPlan.of(each).tensor_cores for each in op.regions[0].ops
        )
        pointers = list(entry.pointers.values())
        return Entrance(
            entry.name,
            self.ptx,
            plan.block,
            assumes,
            tf32 if has_a_choice else None,
            len(kernel.tensors),
            [float if dtype_of(number).is_float else int for number in kernel.numbers],
            kernel.symbols,
            bool(kernel.sites),
            [sizes.ceil_divide(*pair) for pair in steps],
            None
            if isinstance(op, TilesOp)
            else tuning.RESIDENT_THREADS // plan.block * (1 if rounds > 1 else tuning.WAVES),
            _violations(kernel, plan),
            [(pointers.index(pointer), size) for pointer, size in entry.alignments.items()],
            list(entry.reciprocals),
        )


def _violations(kernel: Kernel, plan: KernelPlan) -> list[Size]:
    """Expressions that are all 0 where the plan's assumptions about sizes hold."""
    remainders = [Symbol(multiple.symbol) % multiple.factor for multiple in plan.multiples]
    copies = [
        (buffer, r.capacity) for buffer, r in zip(kernel.launch.buffers, plan.results, strict=False) if r.capacity
    ]
    return remainders + [sizes.maximum(type_of(buffer).numel - capacity, 0) for buffer, capacity in copies]
