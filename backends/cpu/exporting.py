"""A whole program as one object file: its kernels, its host program, its weights and its C interface."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from kcompile.backend import Kernel
from kcompile.backends.cpu import CpuBackend, machine
from kcompile.backends.cpu.code import CpuCode
from kcompile.backends.cpu.emit.intrinsics import Core
from kcompile.backends.cpu.native import entry, products, sorting
from kcompile.backends.cpu.native.program import Memory, Program
from kcompile.backends.llvm.function import Module, constant
from kcompile.dialects import host, launches
from kcompile.dialects.sizes import Symbol
from kcompile.dialects.types import DType, dtype_of
from kcompile.errors import CompileError, message
from kcompile.host.interface import Interface
from kcompile.host.kernels import source_line
from kcompile.runtime.host_code import host_ops

_ROUTINES = {**dict.fromkeys(products.CALLEES, products.multiply), sorting.CALLEE: sorting.argsort}
_MOST_WEIGHTS = 2**31 - 2**26  # Code reaches its data with signed offsets of 32 bits.
_ALIGNMENT = 64


@dataclass
class ExportBackend(CpuBackend):
    """Schedules for a processor that need not be this machine's."""

    level: str = ""
    processor: machine.Processor = field(default_factory=machine.host)

    def schedule(self) -> Sequence[ModulePass]:
        steps: Sequence[Any] = super().schedule()
        return [replace(step, vector_bytes=self.processor.vector_bytes) for step in steps]

    def object_file(
        self, interface: Interface, function: host.FuncOp, guards: host.FuncOp, given: Mapping[SSAValue, Any]
    ) -> bytes:
        """`given` has, for each argument of the function, its `Parameter`, its bytes or the `Symbol` that it is."""
        ops = list(host_ops(function.body.block))
        for op in ops:
            if isinstance(op, host.CallOp) and not _has_routine(op):
                what = f"{op.callee.data} is computed by torch's library here, so it cannot be exported"
                is_random = torch.Tag.nondeterministic_seeded in operator.attrgetter(op.callee.data)(torch.ops).tags
                remedy = "An export draws no random numbers. For a module with dropout, call .eval() first."
                details = [*[remedy] * is_random, "docs/export.md says which ops can be exported."]
                raise CompileError(message(what, source_line(op), details))
        kernels = [Kernel(op, function.hints) for op in ops if isinstance(op, launches.LaunchOp)]
        module, symbols = Module(self.processor.features), list[str]()
        for part in CpuCode(kernels, self.processor).modules(symbols):
            module.symbols |= part.symbols
        launched = {kernel.launch: (kernel, symbol) for kernel, symbol in zip(kernels, symbols, strict=True)}
        program = Program(Core(module, self.processor), launched, _ROUTINES)
        body = entry.Body(program, interface, function)
        body.check_sizes(guards)
        program.values |= {value: program.size(item) for value, item in given.items() if isinstance(item, Symbol)}
        weights = _weights(program, {value: item for value, item in given.items() if isinstance(item, memoryview)})
        inputs = {item.name: value for value, item in given.items() if not isinstance(item, Symbol | memoryview)}
        body.check_buffers([inputs[parameter.name] for parameter in interface.inputs])
        body.run()
        body.close(self.level)
        return _with_weights(module, self.processor, weights, {interface.run, interface.release})


def _has_routine(op: host.CallOp) -> bool:
    if op.callee.data in products.CALLEES:
        dtypes = {dtype_of(value) for value in (*op.operands, *op.results)}
        return not op.arguments.data.keywords and dtypes in ({DType.F32}, {DType.F64})
    return op.callee.data == sorting.CALLEE


def _weights(program: Program, tensors: Mapping[SSAValue, memoryview]) -> bytearray:
    """All of them in one piece, after room for a mark. Equal ones share their bytes."""
    data, starts = bytearray(_ALIGNMENT), dict[bytes, int]()
    for value, content in tensors.items():
        if (digest := hashlib.sha256(content).digest()) not in starts:
            starts[digest] = len(data)
            data += content
            data += bytes(-len(data) % _ALIGNMENT)
        program.values[value] = Memory(program.code.element("@weights", DType.U8, constant(starts[digest])))
    if len(data) > _MOST_WEIGHTS:
        raise CompileError(message(f"the weights take {len(data):,} bytes, and an export holds {_MOST_WEIGHTS:,}"))
    return data


def _with_weights(module: Module, processor: machine.Processor, weights: bytearray, shown: set[str]) -> bytes:
    """LLVM is given zeros after a mark, since parsing the weights as text would take longer than compiling."""
    mark = hashlib.sha256(str(module).encode()).hexdigest()
    rest = f"[{len(weights) - len(mark)} x i8]"
    start = f'<{{[{len(mark)} x i8] c"{mark}", {rest} zeroinitializer}}>'
    kind = f"internal externally_initialized constant <{{[{len(mark)} x i8], {rest}}}>"
    module.symbols["weights"] = f"@weights = {kind} {start}, align {_ALIGNMENT}"
    # Kernels are hidden, so that the exports in one program cannot clash.
    for name, text in module.symbols.items():
        if (
            text.startswith("define ")
            and not text.startswith(("define internal", "define private"))
            and name not in shown
        ):
            module.symbols[name] = text.replace("define ", "define internal ", 1)
    code = bytearray(machine.object_file(str(module), processor))
    at = code.index(mark.encode())
    code[at : at + len(weights)] = weights
    return bytes(code)
