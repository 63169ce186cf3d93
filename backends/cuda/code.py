"""The kernels of one program as LLVM IR and PTX, and what has to be worked out on the host to launch each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from kcompile.backend import Code, Kernel, Runner
from kcompile.backends.cuda import libdevice, ptx, tuning
from kcompile.backends.cuda.driver import Driver
from kcompile.backends.cuda.emit.accesses import GpuMemory
from kcompile.backends.cuda.emit.copies import Copy, SymbolicIndices
from kcompile.backends.cuda.emit.entry import Entry, Unit
from kcompile.backends.cuda.emit.loops import GpuLoops
from kcompile.backends.cuda.emit.stores import Stores
from kcompile.backends.cuda.launching import Entrance
from kcompile.backends.cuda.runner import CudaRunner, Launchable, Sort
from kcompile.backends.llvm.emitter import Emitter
from kcompile.dialects import loops, schedule, sizes
from kcompile.dialects.schedule import KernelPlan, LoopPlan, ResultPlan, Store
from kcompile.dialects.sizes import Size, Symbol
from kcompile.dialects.types import dtype_of, type_of
from kcompile.host.kernels import source_line


class CudaCode(Code):
    def __init__(self, kernels: Sequence[Kernel], arch: str, connect: Callable[[], Driver], checks: str):
        self.kernels, self.connect, self.checks = kernels, connect, checks
        self.program = _Module(arch, libdevice.find())
        ours = (kernel for kernel in kernels if KernelPlan.of(kernel.op).sort is not schedule.Sort.LIBRARY)
        self.entrances = {kernel: self.program.add(kernel, assumes=True) for kernel in ours}

    def text(self, stage: str) -> str:
        return ptx.with_header(str(self.program.unit), self.program.arch) if stage == "llvm" else self.program.ptx()

    def load(self, device: torch.device) -> Runner:
        self.program.ptx()
        return CudaRunner(self.connect(), device, self.checks, [*map(self.launchable, self.kernels)])

    def launchable(self, kernel: Kernel) -> Launchable | Sort:
        if kernel not in self.entrances:
            return Sort()
        arch, library = self.program.arch, self.program.library

        def general() -> Entrance:
            return _Module(arch, library).add(kernel, assumes=False)

        return Launchable(kernel.name, source_line(kernel.launch), kernel.faults(), self.entrances[kernel], general)


class _Module:
    def __init__(self, arch: str, library: Path | None) -> None:
        self.arch, self.library = arch, library
        self.unit = Unit(library is not None)
        self.ptx = functools.cache(lambda: ptx.from_llvm(str(self.unit), arch, library))

    def add(self, kernel: Kernel, assumes: bool) -> Entrance:
        """Without `assumes`, the kernel is right for any sizes and addresses: no vectors, no shared copies."""
        plan = KernelPlan.of(kernel.op)
        if not assumes:
            results = (ResultPlan(Store.ATOMIC, runs=r.runs) if r.store is Store.SHARED else r for r in plan.results)
            plan = replace(plan, results=tuple(results), multiples=())
        entry = Entry(self.unit, kernel, plan.block, {m.symbol: m.factor for m in plan.multiples} if assumes else None)
        indices, stores = SymbolicIndices(entry), Stores(entry, plan)
        emitter = Emitter(entry.code, entry, indices, GpuMemory(indices, stores), GpuLoops(indices, assumes))
        emitter.block(kernel.op.regions[0].block, [Copy(dict(entry.numbers), team=entry.code.team(plan.block))])
        entry.locate(kernel.op)
        stores.finish()
        entry.finish()
        rounds = max((result.rounds for result in plan.results), default=1)
        grids = [(op.extent, LoopPlan.of(op)) for op in kernel.op.regions[0].ops if isinstance(op, loops.ForOp)]
        steps = [(extent, plan.block // loop.team * (loop.lanes if assumes else 1) * rounds) for extent, loop in grids]
        pointers = list(entry.pointers.values())
        return Entrance(
            entry.name,
            self.ptx,
            plan.block,
            len(kernel.tensors),
            [float if dtype_of(number).is_float else int for number in kernel.numbers],
            kernel.symbols,
            bool(kernel.sites),
            [sizes.ceil_divide(*pair) for pair in steps],
            tuning.RESIDENT_THREADS // plan.block * (1 if rounds > 1 else tuning.WAVES),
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
