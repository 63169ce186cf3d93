"""This machine's processor, and the way from LLVM IR to code that runs on it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch

from kcompile.runtime import cache, private

OPENMP = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads", "omp_get_max_threads")
_LIBRARIES_PER_LINKER = 16
_MOST_COMPILERS = 4  # Compiling a module takes about three times as long as writing it.
_WORTH_A_THREAD = 100_000  # characters of IR, which take about a tenth of a second
_idle_machines: dict[Processor, list[llvm.TargetMachine]] = {}
_libraries = itertools.count()
_lock = threading.RLock()


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: frozenset[str]
    is_tuned: bool = False  # for this machine, although it has only some of its features

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_masks else 32 if "avx2" in self.features else 16

    @property
    def lanes(self) -> int:
        return self.vector_bytes // 4

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_masks(self) -> bool:
        """Whether any load or store can skip lanes at no cost."""
        return {"avx512f", "avx512bw", "avx512vl", "avx512dq"} <= self.features

    def target_machine(self) -> llvm.TargetMachine:
        _initialise()
        features = ",".join(f"+{feature}" for feature in sorted(self.features))
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, features, opt=2, reloc="pic", codemodel="small")


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@functools.cache
def host() -> Processor:
    _initialise()
    try:
        features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:
        features = frozenset()
    # A virtual machine may hide features that the processor's name implies, so the name only tunes.
    return Processor(llvm.get_process_triple(), "", features)


@functools.cache
def caches() -> dict[int, int]:
    """The bytes of data that each level holds, as Linux reports them. No core can count on more than 32 MB."""
    found = {1: 32 << 10, 2: 512 << 10, 3: 32 << 20}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            kind, level, size = ((folder / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction" and (kilobytes := int(size.removesuffix("K"))):
                found[int(level)] = min(kilobytes << 10, 32 << 20)
    return found


@functools.cache
def openmp() -> dict[str, int]:
    """The addresses of torch's OpenMP functions. Without them, kernels run on the calling thread."""
    try:
        library = ctypes.CDLL(private.EXTENSION_FILE)
        return {name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in OPENMP}
    except (OSError, AttributeError):
        return {}


def fingerprint() -> str:
    processor = host()
    found = llvm.llvm_version_info, llvm.get_host_cpu_name(), bool(openmp()), caches()
    return f"{processor.triple} {processor.name} {sorted(processor.features)} {found}"


@functools.cache
def _name_of(host: Processor) -> str:
    """Asking again would wait for llvmlite's lock, while another thread optimises a module."""
    return str(llvm.get_host_cpu_name())


def function_attributes(processor: Processor) -> str:
    tuning = f' "tune-cpu"="{_name_of(processor)}"' if processor is host() or processor.is_tuned else ""
    width = 8 * processor.vector_bytes
    # Unless it is told to, LLVM spills vectors to places that straddle two cache lines.
    tuning += "" if processor.is_arm else f' alignstack({processor.vector_bytes}) "stackrealign"'
    return f'nounwind "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}"{tuning}'


@contextlib.contextmanager
def _optimised(text: str, processor: Processor) -> Iterator[tuple[llvm.TargetMachine, llvm.ModuleRef]]:
    """The loops are vectorised, hoisted and unrolled already, so LLVM is asked only to tidy up.

    No other thread has the machine or the module's context meanwhile, which is all that LLVM asks of threads.
    """
    idle = _idle_machines.setdefault(processor, [])
    with _lock:
        machine = idle.pop() if idle else processor.target_machine()
    header = f'target triple = "{processor.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
        module.verify()
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
        _passes().run(module, builder)
        yield machine, module
    idle.append(machine)


@functools.cache
def _passes() -> Any:
    """llvmlite never frees a pass manager."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


def assembly(text: str, processor: Processor) -> str:
    with _optimised(text, processor) as (machine, module):
        return str(machine.emit_assembly(module))


def _object_file(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """`emit_object`, outside the one lock that llvmlite holds around every call."""
    library = llvm.ffi.lib
    emit = getattr(library.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
    if emit is None:
        return bytes(machine.emit_object(module))
    with llvm.ffi.OutputString() as complaint:
        if not (buffer := emit(machine, module, 1, complaint)):
            raise RuntimeError(str(complaint))
    try:
        return ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def object_file(text: str, processor: Processor) -> bytes:
    with _optimised(text, processor) as (machine, module):
        return _object_file(machine, module)


def machine_code(text: str, processor: Processor) -> bytes:
    identity = (str(llvm.llvm_version_info), processor.triple, processor.name, *sorted(processor.features))
    return cache.cached(cache.key("object", text, *identity), lambda: object_file(text, processor))


def machine_codes(texts: Iterator[str], processor: Processor) -> list[bytes]:
    """Other threads compile each module while this one writes the next, and it then compiles the short ones itself."""
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_COMPILERS)) as pool:
        started, short = [], []
        for text in texts:
            if len(text) > _WORTH_A_THREAD:
                started.append(pool.submit(machine_code, text, processor))
            else:
                short.append(text)
        return [*(machine_code(text, processor) for text in short), *(future.result() for future in started)]


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker takes 150 KB, and 9 KB for each library that it ever had. It goes with the last one that is in use."""
    return llvm.create_lljit_compiler(host().target_machine(), use_jit_link=True)


def link(objects: Sequence[bytes], symbols: Sequence[str]) -> Any:
    """Maps each symbol to its address. The code stays in memory for as long as the mapping lives."""
    with _lock:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name, address in openmp().items():
            builder.import_symbol(name, address)
        for symbol in symbols:
            builder.export_symbol(symbol)
        number = next(_libraries)
        return builder.link(_linker(number // _LIBRARIES_PER_LINKER), f"kcompile{number}")
