"""A program's CPU kernels as one LLVM module, and the Python functions that launch them."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kcompile.backend import Allocator, Code, Failure, Kernel, Runner
from kcompile.backends.cpu import machine, memory
from kcompile.backends.cpu.emit import frame, nests, sorting
from kcompile.backends.llvm.function import Module
from kcompile.dialects import sizes
from kcompile.dialects.schedule import KernelPlan, Sort
from kcompile.dialects.types import dtype_of

# By whether a kernel is brief, and so keeps Python's lock.
_ENTRY = {False: ctypes.CFUNCTYPE, True: ctypes.PYFUNCTYPE}


def _kind(kernel: Kernel) -> Any:
    """The module that can `emit` the kernel, and knows its `scratch` memory."""
    return sorting if KernelPlan.of(kernel.op).sort is Sort.COUNTING else nests


class CpuCode(Code):
    def __init__(self, kernels: Sequence[Kernel], processor: machine.Processor | None = None) -> None:
        self.kernels = kernels
        self.processor = processor or machine.host()

    @functools.cached_property
    def llvm(self) -> str:
        module = Module(self.processor.features)
        for kernel in self.kernels:
            function = frame.Frame(module, kernel, self.processor)
            _kind(kernel).emit(function)
            function.close()
        return str(module)

    def text(self, stage: str) -> str:
        return self.llvm if stage == "llvm" else machine.assembly(self.llvm, self.processor)

    def scratch_bytes(self, kernel: Kernel) -> int:
        each, spared = _kind(kernel).scratch(kernel.op)
        most = sizes.estimate(KernelPlan.of(kernel.op).threads, kernel.hints)
        return sizes.estimate(each, kernel.hints) * (max(min(most, torch.get_num_threads()), 1) - spared)

    def load(self, device: torch.device) -> Runner:
        names = [kernel.name for kernel in self.kernels]
        library = machine.link(machine.machine_code(self.llvm, self.processor), names) if names else {}
        return CpuRunner([_launcher(kernel, library) for kernel in self.kernels])


class CpuRunner(Runner):
    def __init__(self, launchers: list[Callable[..., Failure]]) -> None:
        self.launchers = launchers

    def allocator(self, size: int | None) -> Allocator:
        return memory.allocator(size)


def _launcher(kernel: Kernel, library: Any) -> Callable[..., Failure]:
    """Written as source, so that a launch runs no Python loop."""
    tensors = [f"t{number}" for number in range(len(kernel.tensors))]
    numbers = [f"v{number}" for number in range(len(kernel.numbers))]
    symbols: dict[sizes.Atom, str] = {symbol: f"n{number}" for number, symbol in enumerate(kernel.symbols)}
    formats = "".join("d" if dtype_of(number).is_float else "q" for number in kernel.numbers)
    each, spared = _kind(kernel).scratch(kernel.op)
    lines, threads, scratch = [], "1", "0"
    if frame.is_threaded(kernel):
        most = sizes.spell(KernelPlan.of(kernel.op).threads, symbols.__getitem__)
        lines, threads = [f"threads = max(min(get_num_threads(), {most}), 1)"], "threads"
    if each != 0 and (threads != "1" or not spared):
        size = f"({sizes.spell(each, symbols.__getitem__)}) * ({threads} - {spared})"
        lines, scratch = [*lines, f"scratch = empty(({size},), (1,), uint8)"], "scratch.data_ptr()"
    arguments = ", ".join(
        [threads, scratch, *(f"{tensor}.data_ptr()" for tensor in tensors), *numbers, *symbols.values()]
    )
    lines += [
        f"block = pack({arguments})",
        "if profiler._is_profiler_enabled:",
        "    with record_function(name): site = entry(block)",
        "else: site = entry(block)",
        "if site: return faults[site - 1](*unpack(block))",
    ]
    namespace = {
        **sizes.FUNCTIONS,
        "get_num_threads": torch.get_num_threads,
        "empty": memory.allocator(None),
        "uint8": torch.uint8,
        "pack": struct.Struct(f"{8 * frame.THREADS}xqQ{len(tensors)}Q{formats}{len(symbols)}q").pack,
        "unpack": struct.Struct(f"{8 * frame.FIRST}x2q").unpack_from,
        "profiler": torch.autograd.profiler,
        "record_function": torch.profiler.record_function,
        "name": kernel.name,
        "entry": _ENTRY[KernelPlan.of(kernel.op).brief](ctypes.c_int64, ctypes.c_char_p)(library[kernel.name]),
        "faults": kernel.faults(),
        "library": library,
    }
    source = "\n    ".join([f"def launch({', '.join([*tensors, *numbers, *symbols.values()])}):", *lines])
    exec(compile(source, f"<kcompile launcher of {kernel.name}>", "exec"), namespace)
    return namespace.pop("launch")
