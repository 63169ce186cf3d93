"""LLVM IR to PTX.

LLVM's NVPTX backend meets what it cannot lower by ending the process, and what it cannot resolve by saying nothing. So
everything is checked against lists of what is known to work: the architecture, the symbols, and the intrinsics.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path

import llvmlite.binding as llvm
import torch

from kcompile.errors import BackendUnavailable, CompileError, message
from kcompile.runtime import cache

TRIPLE = "nvptx64-nvidia-cuda"
DEFAULT_ARCH = "sm_80"

# With the CUDA version that a driver must support to load their PTX. All are known to LLVM 20 and later.
ARCHITECTURES = {
    70: (9, 0),
    75: (10, 0),
    80: (11, 0),
    86: (11, 1),
    89: (11, 8),
    90: (11, 8),
    100: (12, 7),
    120: (12, 8),
}

# Parameters of 8 bytes that a kernel may have, and may have from PTX 8.1, for which the driver must support CUDA 12.1.
_FEW_PARAMETERS, _MOST_PARAMETERS = 512, 4095

_SAFE_INTRINSIC = re.compile(
    r"llvm\.(?:(?:sqrt|fabs|floor|ceil|trunc|rint|nearbyint|round|roundeven|copysign|fma|fmuladd|minnum|maxnum|minimum"
    r"|maximum|abs|smin|smax|umin|umax|ctpop|ctlz|cttz|fshl|fshr|bitreverse|fptosi\.sat|fptoui\.sat|expect|is\.fpclass"
    r"|[su](?:add|sub|mul)\.with\.overflow|[su](?:add|sub)\.sat|lifetime\.(?:start|end))\.|assume$|nvvm\.)"
)
_SYMBOL = re.compile(r'^(define|declare)\b[^@\n]*@"?([^"(\n]*)"?\(', re.M)
_VECTOR_ATOMIC = re.compile(r'asm sideeffect "red\.\S*\.v\d')  # these came with PTX 8.1 too
_UNSAFE_INSTRUCTION = re.compile(r"^\s*%\S+ = (frem|atomicrmw \w+ ptr[^,]*, <|[su](?:div|rem) i128)", re.M)


def architecture(requested: str) -> str:
    """The newest known architecture whose PTX runs on the requested one."""
    match = re.fullmatch(r"sm_(\d{2,3})[af]?", requested) if isinstance(requested, str) else None
    known = [number for number in ARCHITECTURES if match and number <= int(match[1])]
    if not known:
        choices = ", ".join(f"sm_{number}" for number in ARCHITECTURES)
        raise CompileError(
            message(f"cannot compile for the architecture {requested!r}", None, [f"Choose from {choices}."])
        )
    return f"sm_{max(known)}"


def architecture_for(device: str, requested: str | None) -> str:
    """Unless one is requested, the device's, if there is one. Emitting PTX needs neither a device nor CuPy."""
    if (
        requested is None
        and torch.cuda.is_available()
        and (torch.device(device).index or 0) < torch.cuda.device_count()
    ):
        requested = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    return architecture(DEFAULT_ARCH if requested is None else requested)


def entry_name(text: str) -> str:
    """A name that both LLVM and ptxas accept, whatever the user called the function."""
    return "k_" + re.sub(r"[^A-Za-z0-9_]", "_", text)[:80]


@functools.cache
def _machine(arch: str, features: str = "") -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(TRIPLE).create_target_machine(cpu=architecture(arch), features=features, opt=2)


def with_header(body: str, arch: str) -> str:
    """The layout must be in the text: set after parsing, it comes too late for the alignment of accesses."""
    return f'target triple = "{TRIPLE}"\ntarget datalayout = "{_machine(arch).target_data}"\n\n{body}'


def from_llvm(body: str, arch: str, libdevice: Path | None = None) -> str:
    """The PTX of a module, given without its target lines. libdevice is linked if the module calls it."""
    _require_lowerable(body)
    library = libdevice if "@__nv_" in body else None
    text = with_header(body, arch)
    stamp = (str(library), library.stat().st_size, library.stat().st_mtime_ns) if library else None
    key = cache.key(text, architecture(arch), _features(text, arch), str(llvm.llvm_version_info), str(stamp))
    return cache.cached(key, lambda: _compile(text, arch, library).encode()).decode()


def _require_lowerable(body: str) -> None:
    for _, name in _SYMBOL.findall(body):
        if not (
            _SAFE_INTRINSIC.match(name) if name.startswith("llvm.") else re.fullmatch(r"[A-Za-z_][\w.]*", name, re.A)
        ):
            raise CompileError(f"the GPU backend cannot compile a call of {name}")
    if match := _UNSAFE_INSTRUCTION.search(body):
        raise CompileError(f"the GPU backend cannot compile the LLVM instruction {match[1].split()[0]}")


def _features(text: str, arch: str) -> str:
    """Asks for no newer PTX than the kernels need. One older than the architecture's own would end the process."""
    count = max((listed.count(",") + 1 for listed in re.findall(r"^define ptx_kernel .*", text, re.M)), default=0)
    if count > _MOST_PARAMETERS:
        what = f"a kernel would have {count} tensors and sizes, and one on a GPU can have {_MOST_PARAMETERS}"
        raise CompileError(message(what, None, ["Stack the tensors outside the function."]))
    is_older = ARCHITECTURES[int(architecture(arch).removeprefix("sm_"))] < (12, 1)
    return "+ptx81" if is_older and (count > _FEW_PARAMETERS or _VECTOR_ATOMIC.search(text)) else ""


def _compile(text: str, arch: str, libdevice: Path | None) -> str:
    machine, context = _machine(arch, _features(text, arch)), llvm.create_context()
    module = llvm.parse_assembly(text, context)
    module.verify()
    if libdevice:
        _link(module, libdevice, context)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = False  # ptxas unrolls, and knows the machine
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    ptx = machine.emit_assembly(module)
    if missing := re.findall(r"^\.extern \.func\s+(?:\([^)]*\)\s*)?([\w$.]+)", ptx, re.M):
        raise CompileError(f"the kernel calls {', '.join(missing)}, which nothing defines for the GPU")
    return ptx


def _link(module: llvm.ModuleRef, path: Path, context: llvm.ContextRef) -> None:
    wanted = sorted(function.name for function in module.functions if function.name.startswith("__nv_"))
    module.link_in(llvm.parse_bitcode(_excerpt(path, tuple(wanted), module.data_layout), context))
    for function in module.functions:
        if function.linkage == llvm.Linkage.linkonce_odr:
            function.linkage = "internal"


@functools.lru_cache(256)
def _excerpt(path: Path, names: tuple[str, ...], layout: str) -> bytes:
    """The bitcode of these functions and what they call. Parsing all of libdevice takes longer than most kernels."""
    context = llvm.create_context()
    try:
        library = llvm.parse_bitcode(path.read_bytes(), context)
    except (OSError, RuntimeError) as error:
        raise BackendUnavailable(message(f"cannot read libdevice at {path}", None, [str(error).strip()])) from None
    for function in library.functions:
        if not function.is_declaration:
            function.linkage = "linkonce_odr"  # the linker then takes only what is declared on the other side
    excerpt = llvm.parse_assembly("".join(f"declare void @{name}()\n" for name in names), context)
    for module in (library, excerpt):
        module.triple, module.data_layout = TRIPLE, layout
    excerpt.link_in(library)
    return excerpt.as_bitcode()
