"""The processors that an export can be made for, and the code with which it finds out whether it runs on one."""

from __future__ import annotations

from dataclasses import replace

from kcompile.backends.cpu import machine
from kcompile.backends.llvm.arithmetic import Arithmetic
from kcompile.backends.llvm.function import Module, Value, constant
from kcompile.dialects.types import DType
from kcompile.errors import message
from kcompile.options import OptionError

_EBX, _ECX = 1, 2
_EXTENDED = -0x7FFFFFFF  # 0x80000001
# The levels of the x86-64 ABI, each with what it adds: a feature's leaf, register and bit in CPUID.
_X86_LEVELS: dict[str, dict[str, tuple[int, int, int]]] = {
    "x86-64": {},
    "x86-64-v2": {
        name: (1, _ECX, bit) for name, bit in {"sse3": 0, "ssse3": 9, "sse4.1": 19, "sse4.2": 20, "popcnt": 23}.items()
    },
    "x86-64-v3": {
        **{name: (1, _ECX, bit) for name, bit in {"fma": 12, "movbe": 22, "avx": 28, "f16c": 29}.items()},
        **{name: (7, _EBX, bit) for name, bit in {"bmi": 3, "avx2": 5, "bmi2": 8}.items()},
        "lzcnt": (_EXTENDED, _ECX, 5),
    },
    "x86-64-v4": {
        f"avx512{name}": (7, _EBX, bit) for name, bit in {"f": 16, "dq": 17, "cd": 28, "bw": 30, "vl": 31}.items()
    },
}
_CPUID = {name: place for level in _X86_LEVELS.values() for name, place in level.items()}
_SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE6}  # The bits of XCR0 with which the system says that it saves them.
_OSXSAVE = 27
_X86_BASE = frozenset({"64bit", "cmov", "sse", "sse2"})
_X86_NAMES = {
    "generic": "x86-64",
    **dict.fromkeys("nehalem westmere sandybridge ivybridge".split(), "x86-64-v2"),
    **dict.fromkeys("haswell broadwell skylake alderlake znver1 znver2 znver3".split(), "x86-64-v3"),
    **dict.fromkeys("skylake-avx512 cascadelake icelake-server sapphirerapids znver4 znver5".split(), "x86-64-v4"),
}


def _levels() -> dict[str, frozenset[str]]:
    host = machine.host()
    if host.is_arm:
        return {"aarch64": frozenset({"neon", "fp-armv8"})}
    if not _X86_BASE <= host.features:
        raise OptionError(message(f"exports are made for x86-64 and AArch64, and this machine is {host.triple}"))
    found, features = {}, _X86_BASE
    for name, added in _X86_LEVELS.items():
        found[name] = features = features.union(added)
    return found


def find(cpu: str | None) -> tuple[str, machine.Processor]:
    """The name of a level, and its processor. Without a name, it is the highest level of this machine."""
    host, levels = machine.host(), _levels()
    aliases = {"generic": "aarch64"} if host.is_arm else _X86_NAMES
    if cpu is None:
        *_, name = (name for k, (name, features) in enumerate(levels.items()) if not k or features <= host.features)
    elif not isinstance(cpu, str) or (name := aliases.get(cpu, cpu)) not in levels:
        details = [f"The levels are {', '.join(levels)}.", f"These names stand for one of them: {', '.join(aliases)}."]
        raise OptionError(
            message(f"cpu must be None or a level of this machine's architecture, not {cpu!r}", None, details)
        )
    return name, replace(host, features=levels[name], is_tuned=cpu is None)


def baseline_attributes(processor: machine.Processor) -> str:
    """Those of a function that must run on any processor of the architecture."""
    return "nounwind" if processor.is_arm else 'nounwind "target-cpu"="x86-64" "target-features"="+sse2"'


def define_check(module: Module, processor: machine.Processor) -> str:
    """A function that says whether the processor has the features. It asks once, since CPUID traps in a guest."""
    code, name = Arithmetic(module), "processor.suffices"
    module.symbols["processor.known"] = "@processor.known = internal global i32 0"
    known = code.value("load atomic i32, ptr @processor.known monotonic, align 4", DType.I32)
    answer = code.variable(code.apply("ne", known, 0))
    with code.when(code.apply("eq", known, 0)):
        code.set(answer, _has_features(code, processor))
        code.do(f"store atomic {code.cast(code.get(answer), DType.I32)}, ptr @processor.known monotonic, align 4")
    code.finish(f"ret {code.get(answer)}")
    code.define(name, f"internal i1 @{name}() {baseline_attributes(processor)}")
    return name


def _has_features(code: Arithmetic, processor: machine.Processor) -> Value:
    def cpuid(leaf: int, register: int) -> Value:
        quadruple, registers = "{i32, i32, i32, i32}", "={ax},={bx},={cx},={dx},{ax},{cx}"
        found = code.register(f'call {quadruple} asm sideeffect "cpuid", "{registers}"(i32 {leaf}, i32 0)')
        return code.cast(code.value(f"extractvalue {quadruple} {found}, {register}", DType.I32), DType.I64)

    def has(bits: Value, mask: int) -> Value:
        return code.apply("eq", code.apply("and", bits, mask), mask)

    masks: dict[tuple[int, int], int] = {}
    for leaf, register, bit in (_CPUID[name] for name in sorted(processor.features & _CPUID.keys())):
        masks[leaf, register] = masks.get((leaf, register), 0) | 1 << bit
    conditions = [has(cpuid(*place), mask) for place, mask in masks.items()]
    if (7, _EBX) in masks:
        conditions.append(code.apply("ge", cpuid(0, 0), 7))
    if saved := max((bits for name, bits in _SAVED_REGISTERS.items() if name in processor.features), default=0):
        are_saved = code.variable(constant(False, DType.BOOL))
        with code.when(has(cpuid(1, _ECX), 1 << _OSXSAVE)):
            found = code.register('call {i32, i32} asm sideeffect "xgetbv", "={ax},={dx},{cx}"(i32 0)')
            code.set(are_saved, has(code.value(f"extractvalue {{i32, i32}} {found}, 0", DType.I32), saved))
        conditions.append(code.get(are_saved))
    return code.all_of(*conditions)
