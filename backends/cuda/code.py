"""The kernels of one program as LLVM IR and PTX, and what has to be worked out on the host to launch each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from kcompile.backend import Code, Kernel, Runner
from kcompile.backends.cuda import libdevice, ptx
from kcompile.backends.cuda.attributes import KernelPlan, LoopPlan, Store
from kcompile.backends.cuda.driver import Driver
from kcompile.backends.cuda.emit.entry import Entry, Unit
from kcompile.backends.cuda.emit.loops import NestEmitter
from kcompile.backends.cuda.emit.procedures import ProcedureEmitter
from kcompile.backends.cuda.runner import CudaRunner, Entrance, Launchable, Sort
from kcompile.dialects import loops, sizes
from kcompile.dialects.procedures import ProcedureOp
from kcompile.dialects.sizes import Atom, Size, Symbol
from kcompile.dialects.types import type_of
from kcompile.host.kernels import source_line

_THREADS_ON_A_MULTIPROCESSOR = 2048


class CudaCode(Code):
    def __init__(self, kernels: Sequence[Kernel], arch: str, connect: Callable[[], Driver], checks: str):
        self.kernels, self.connect, self.checks = kernels, connect, checks
        self.program = _Module(arch, libdevice.find())
        self.entrances = {k: self.program.add(k, assumes=True) for k in kernels if not isinstance(k.op, loops.GroupOp)}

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
        nest, plan = kernel.op, KernelPlan.of(kernel.op)
        assert isinstance(nest, loops.NestOp | ProcedureOp)
        if not assumes:
            stores: list[Store] = [Store.ATOMIC if store is Store.SHARED else store for store in plan.stores]
            plan = replace(plan, stores=stores, copies={}, multiples={})
        entry = Entry(self.unit, kernel, plan.threads, plan.multiples if assumes else None)
        emitter = ProcedureEmitter if isinstance(nest, ProcedureOp) else NestEmitter
        emitter(entry, nest, plan, vectors=assumes).emit()
        entry.finish()
        pointers = list(entry.pointers.values())
        return Entrance(
            entry.name,
            self.ptx,
            plan.threads,
            _evaluator(_blocks(nest, plan, assumes), kernel),
            _evaluator(_violations(kernel, plan), kernel),
            [(pointers.index(pointer), size) for pointer, size in entry.alignments.items()],
            _blocks_on_a_multiprocessor(plan),
        )


def _blocks(nest: loops.NestOp | ProcedureOp, plan: KernelPlan, vectors: bool) -> list[Size]:
    """How many blocks each outermost loop can use. Those that end with atomics of their own get more to do first."""
    rounds = max(
        [4 * (Store.TOTAL in plan.stores), *(4 + 4 * size // plan.threads for size in plan.copies.values()), 1]
    )
    roots = [(op.extent, LoopPlan.of(op)) for op in nest.body.block.ops if isinstance(op, loops.ForOp)]
    return [
        sizes.ceil_divide(extent, plan.threads // loop.team * (loop.vector if vectors else 1) * rounds)
        for extent, loop in roots
    ]


def _blocks_on_a_multiprocessor(plan: KernelPlan) -> int:
    """Several times what fits at once, so that the last blocks to finish leave little of the GPU idle."""
    resident = _THREADS_ON_A_MULTIPROCESSOR // plan.threads
    return resident if plan.copies or Store.TOTAL in plan.stores else 8 * resident


def _violations(kernel: Kernel, plan: KernelPlan) -> list[Size]:
    """Expressions that are all 0 where the plan's assumptions about sizes hold."""
    remainders = [Symbol(name) % factor for name, factor in plan.multiples.items()]
    buffers = kernel.launch.buffers
    return remainders + [sizes.maximum(type_of(buffers[k]).numel - size, 0) for k, size in plan.copies.items()]


def _evaluator(expressions: Sequence[Size], kernel: Kernel) -> Callable[[Sequence[object]], list[int]]:
    """Computes the expressions from the arguments of a launch."""
    first = len(kernel.tensors) + len(kernel.numbers)
    names: dict[Atom, str] = {symbol: f"given[{first + position}]" for position, symbol in enumerate(kernel.symbols)}
    spelled = ", ".join(sizes.spell(size, names.__getitem__) for size in expressions)
    return eval(f"lambda given: [{spelled}]", {"div": lambda a, b: a // (b or 1), "mod": lambda a, b: a % (b or 1)})
