"""A program's CPU kernels as LLVM modules, and the Python functions that launch them."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from kcompile import progress
from kcompile.backend import Allocator, Code, Failure, Kernel, Runner
from kcompile.backends.cpu import interrupts, launching, machine, memory
from kcompile.backends.cpu.emit import frame
from kcompile.backends.cpu.emit.intrinsics import Core
from kcompile.backends.cpu.native import loops
from kcompile.backends.llvm.function import Module
from kcompile.dialects import sizes
from kcompile.dialects.queries import walk
from kcompile.dialects.schedule import KernelPlan
from kcompile.dialects.types import dtype_of
from kcompile.errors import Line
from kcompile.failures import Site

# The characters of LLVM IR after which a module is handed to another thread. A short program needs none.
_MODULE_LENGTH = 200_000
# By whether a kernel is brief, and so keeps Python's lock.
_ENTRY = {False: ctypes.CFUNCTYPE, True: ctypes.PYFUNCTYPE}


class CpuCode(Code):
    def __init__(self, kernels: Sequence[Kernel], processor: machine.Processor | None = None) -> None:
        self.kernels = kernels
        self.processor = processor or machine.host()

    def _emit(self, kernel: Kernel, module: Module) -> Module:
        function = frame.Frame(module, kernel, self.processor)
        launching.kind(kernel).emit(function)
        function.close()
        return module

    @functools.cached_property
    def llvm(self) -> str:
        module = Module(self.processor.features)
        for kernel in self.kernels:
            self._emit(kernel, module)
        return str(module)

    def modules(self, symbols: list[str]) -> Iterator[Module]:
        """Kernels with the same code, as those of repeated layers have, share it. Appends each kernel's symbol.

        The longest come first, so that no thread is left with one of them at the end.
        """
        first: dict[str, str] = {}
        shared: dict[Kernel, str] = {}
        module, length = Module(self.processor.features), 0
        for kernel in progress.counted(sorted(self.kernels, key=lambda kernel: -len(walk(kernel.op))), "kernel"):
            own = self._emit(kernel, Module(self.processor.features))
            code = str(own).replace(f"@{kernel.name}", "@")
            shared[kernel] = first.setdefault(code, kernel.name)
            if shared[kernel] == kernel.name:
                module.symbols.update(own.symbols)
                length += len(code)
            if length > _MODULE_LENGTH:
                yield module
                module, length = Module(self.processor.features), 0
        symbols += [shared[kernel] for kernel in self.kernels]
        if length:
            yield module

    def text(self, stage: str) -> str:
        return self.llvm if stage == "llvm" else machine.assembly(self.llvm, self.processor)

    def scratch_bytes(self, kernel: Kernel) -> int:
        most = sizes.estimate(KernelPlan.of(kernel.op).threads, kernel.hints)
        threads = max(min(most, torch.get_num_threads()), 1)
        return sizes.estimate(launching.kind(kernel).scratch(kernel.op, threads), kernel.hints)

    def _texts(self, symbols: list[str], written: dict[Any, tuple[Any, Any]]) -> Iterator[str]:
        """The modules of the kernels, and then one for the loops, of which it notes what `loops.write` gives."""
        yield from map(str, self.modules(symbols))
        launched = {kernel.launch: (kernel, symbol) for kernel, symbol in zip(self.kernels, symbols, strict=True)}
        module = Module(self.processor.features)
        for position, op in enumerate(loops.eligible(self.kernels)):
            written[op] = loops.write(Core(module, self.processor), f"loop.{position}", op, launched)
        if written:
            loops.define_free(module, self.processor)
            yield str(module)

    @functools.cached_property
    def _compiled(self) -> tuple[tuple[Any, ...], dict[Any, Sequence[Any]]]:
        symbols, written = list[str](), dict[Any, tuple[Any, Any]]()
        objects = machine.machine_codes(self._texts(symbols, written), self.processor) if self.kernels else []
        image = objects, symbols, list(map(_launch, self.kernels)), [plain for _, plain in written.values()]
        return image, {op: outside for op, (outside, _) in written.items()}

    @property
    def loops(self) -> Mapping[Any, Sequence[Any]]:
        return self._compiled[1]

    def image(self) -> tuple[Any, ...]:
        return self._compiled[0]

    def load(self, device: torch.device) -> Runner:
        return CpuRunner(*self.image())


class CpuRunner(Runner):
    def __init__(self, objects: Sequence[bytes], symbols: Sequence[str], launches: Any, native_loops: Any) -> None:
        others = [loops.FREE, *(name for name, *_ in native_loops)] if native_loops else []
        library = machine.link(objects, [*dict.fromkeys(symbols), *others]) if launches else {}
        self.loops = [loops.runner(library, *loop) for loop in native_loops]
        self.launchers = [_launcher(library, symbol, *launch) for symbol, launch in zip(symbols, launches, strict=True)]

    def allocator(self, size: int | None) -> Allocator:
        return memory.allocator(size)


def _launch(kernel: Kernel) -> tuple[Any, ...]:
    """The arguments of `_launcher`, as plain values. It is written as source, so that a launch runs no Python loop."""
    tensors = [f"t{number}" for number in range(len(kernel.tensors))]
    numbers = [f"v{number}" for number in range(len(kernel.numbers))]
    symbols: dict[sizes.Atom, str] = {symbol: f"n{number}" for number, symbol in enumerate(kernel.symbols)}
    formats = "".join("d" if dtype_of(number).is_float else "q" for number in kernel.numbers)
    most, needed = launching.needs(kernel)
    lines, threads, scratch = [], "1", "0"
    if most != 1:
        spelled = sizes.spell(most, symbols.__getitem__)
        lines, threads = [f"threads = max(min(get_num_threads(), {spelled}), 1)"], "threads"
    if needed != 0:
        size = sizes.spell(needed, {**symbols, launching.TEAM: threads}.__getitem__)
        lines, scratch = [*lines, f"scratch = empty(({size},), (1,), uint8)"], "scratch.data_ptr()"
    arguments = ", ".join(
        [threads, scratch, *(f"{tensor}.data_ptr()" for tensor in tensors), *numbers, *symbols.values()]
    )
    lines += [
        f"block = pack({arguments})",
        "if site := entry(block): return faults[site - 1](*unpack(block))",
    ]
    source = "\n    ".join([f"def launch({', '.join([*tensors, *numbers, *symbols.values()])}):", *lines])
    code = compile(source, f"<kcompile launcher of {kernel.name}>", "exec")
    layout = f"{8 * frame.THREADS}xqQ{len(tensors)}Q{formats}{len(symbols)}q"
    faults = [(site.error, site.message, site.line and tuple(site.line)) for site in kernel.faults()]
    return code, layout, KernelPlan.of(kernel.op).brief, launching.may_never_end(kernel), faults


def _launcher(
    library: Any, symbol: str, code: Any, layout: str, is_brief: bool, is_open: bool, faults: Any
) -> Callable[..., Failure]:
    entry = _ENTRY[is_brief](ctypes.c_int64, ctypes.c_char_p)(library[symbol])
    namespace = {
        **sizes.FUNCTIONS,
        "get_num_threads": torch.get_num_threads,
        "empty": memory.allocator(None),
        "uint8": torch.uint8,
        "pack": struct.Struct(layout).pack,
        "unpack": struct.Struct(f"{8 * frame.FIRST}x2q").unpack_from,
        "entry": interrupts.interruptible(entry) if is_open else entry,
        "faults": [Site(error, text, line and Line(*line)) for error, text, line in faults],
        "library": library,
    }
    exec(code, namespace)
    return namespace.pop("launch")
