"""Loops of an ordinary call that run in native code, since a solver's kernels are as brief as Python's launches.

A loop's function takes a record, its *state* and a number of steps, so that Python gets a turn for its signals now and
then. The state has the condition, the carried values, and then what the loop reads from outside. Python's own form of
the loop follows in the host program, and takes over for the profiler and for integers that grow large.
"""

from __future__ import annotations

import ctypes
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from xdsl.ir import Operation, SSAValue

from kcompile.backend import Kernel
from kcompile.backends.cpu import launching, machine, memory, tuning
from kcompile.backends.cpu.emit.intrinsics import Core
from kcompile.backends.cpu.native import numbers, workspace
from kcompile.backends.cpu.native.program import Memory, Program
from kcompile.backends.llvm.function import Module, Value, constant
from kcompile.dialects import host, launches, sizes
from kcompile.dialects.queries import captured
from kcompile.dialects.sizes import Atom
from kcompile.dialects.types import DType, TensorType, dtype_of, type_of
from kcompile.errors import Line
from kcompile.failures import Site
from kcompile.runtime.host_code import host_ops

FREE = "loops.free"
_SLICE = 0.005  # Seconds. Until a slice of the loop takes this long, the next has four times as many steps.
_FORMATS = {DType.BOOL: "?7x", DType.I64: "q", DType.F64: "d"}
_LIMIT = 1 << numbers.SMALL_BITS


def eligible(kernels: Sequence[Kernel]) -> list[host.WhileOp]:
    """The loops around these kernels that need nothing of Python's, and whose every step comes to an end."""
    own, found = {kernel.launch: kernel for kernel in kernels}, dict[host.WhileOp, Mapping[str, int]]()
    for kernel in kernels:
        around = kernel.launch.parent_op()
        while isinstance(around, host.IfOp):
            around = around.parent_op()
        if isinstance(around, host.WhileOp):
            found[around] = kernel.hints
    return [loop for loop, hints in found.items() if _suits(list(host_ops(loop.body.block)), own, hints)]


def _suits(ops: Sequence[Operation], kernels: Mapping[launches.LaunchOp, Kernel], hints: Mapping[str, int]) -> bool:
    allocated = 0
    for op in ops:
        if isinstance(op, host.CallOp | host.WhileOp):
            return False
        if isinstance(op, launches.LaunchOp) and (op not in kernels or launching.may_never_end(kernels[op])):
            return False
        if any(isinstance(x.type, TensorType) and x.type.device != "cpu" for x in (*op.operands, *op.results)):
            return False
        if isinstance(op, launches.AllocOp):
            allocated += sizes.estimate(type_of(op.result).numel, hints) * dtype_of(op.result).itemsize
    return allocated <= tuning.LARGEST_NATIVE_STEP and numbers.never_fail(ops)


def define_free(module: Module, processor: machine.Processor) -> None:
    workspace.define(module, processor.triple, "nounwind", parks=False)
    code = Core(module, processor)
    first = code.register(f"load ptr, ptr {code.element('%record', DType.I64, constant(workspace.BLOCKS))}")
    code.call("workspace.sweep", "ptr", [f"ptr {first}", constant(0)])
    code.finish("ret void")
    code.define(FREE, f"void @{FREE}(ptr %record) nounwind")


def write(
    code: Core, name: str, loop: host.WhileOp, kernels: Mapping[launches.LaunchOp, tuple[Kernel, str]]
) -> tuple[list[Any], tuple[Any, ...]]:
    """Returns the values and symbols that the loop reads from outside, and the plain arguments of `runner`."""
    entry, formats, outside = code.block, list[str](), list[Any]()

    def place(item: SSAValue | Atom, is_carried: bool = False) -> Any:
        """The next cell of the state. A carried tensor also has a slot for its block."""
        address = code.element("%state", DType.I64, constant(struct.calcsize("".join(formats)) // 8))
        if isinstance(item, Atom) or not isinstance(item.type, TensorType):
            formats.append(_FORMATS[dtype := DType.I64 if isinstance(item, Atom) else dtype_of(item)])
            return Value(address, dtype)
        formats.append("P8x" if is_carried else "P")
        return Memory(address, code.element(address, DType.I64, constant(1))) if is_carried else address

    def read(item: SSAValue | Atom) -> Any:
        outside.append(item)
        with code.at(entry):
            cell = place(item)
            return Memory(code.register(f"load ptr, ptr {cell}")) if isinstance(cell, str) else program.take([cell])[0]

    def may_go_on(following: Sequence[Any]) -> Value:
        code.set(steps, left := code.apply("sub", code.get(steps), 1))
        integers = (item for item in following if isinstance(item, Value) and item.dtype is DType.I64)
        small = (code.binary("icmp ult", code.apply("abs", item), _LIMIT) for item in integers)
        return code.all_of(code.apply("gt", left, 0), *small)

    program, cells = Program(code, kernels, {}, read), [place(value, is_carried=True) for value in loop.operands]
    used = (value for op in loop.body.block.ops for value in captured(op))
    program.values |= {value: read(value) for value in dict.fromkeys(used) if not loop.is_ancestor(value.owner)}
    steps = code.variable(Value("%steps", DType.I64))
    program.put(cells, program.loop(loop, program.take(cells), may_go_on))
    code.finish("ret void")
    attributes = f"noinline optnone {machine.function_attributes(code.processor)}"
    code.define(name, f"void @{name}(ptr %record, ptr %state, i64 %steps) {attributes}")
    checks = [
        (site.error, site.message, site.line and tuple(site.line), "".join(map(_FORMATS.__getitem__, shown)))
        for site, shown in program.checks
    ]
    return outside, (name, formats, len(cells), program.record_slots, checks)


def runner(
    library: Any, name: str, formats: Sequence[str], carried: int, slots: int, checks: Sequence[tuple[Any, ...]]
) -> Callable[..., Sequence[Any]]:
    """From the state to the condition and the carried values, as far as native code has taken them."""
    advance = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(library[name])
    free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(library[FREE])
    whole, changing = struct.Struct("".join(formats)), struct.Struct("".join(formats[:carried]))
    record_type, state_type = ctypes.c_int64 * slots, ctypes.c_int64 * (whole.size // 8)
    is_tensor = [format.startswith("P") for format in formats]
    integers = [position for position, format in enumerate(formats) if format == "q"]
    counters = [position for position in integers if position < carried]

    def run(*given: Any) -> Sequence[Any]:
        if not given[0] or any(abs(given[k]) >= _LIMIT for k in integers):
            return given[:carried]
        record, state, steps = record_type(), state_type(), 1
        record[workspace.THREADS] = torch.get_num_threads()
        whole.pack_into(state, 0, *(x.data_ptr() if is_one else x for x, is_one in zip(given, is_tensor, strict=True)))
        try:
            while True:
                start = time.perf_counter()
                advance(record, state, steps)
                if site := record[workspace.SITE]:
                    error, text, line, shown = checks[site - 1]
                    raise Site(error, text, line and Line(*line))(
                        *struct.unpack_from(shown, record, 8 * workspace.SHOWN)
                    )
                found = changing.unpack_from(state)
                if not found[0] or any(abs(found[k]) >= _LIMIT for k in counters):
                    return [_moved(given[k], item) if is_tensor[k] else item for k, item in enumerate(found)]
                steps *= 4 if time.perf_counter() - start < _SLICE else 1
        finally:
            free(record)

    vars(run)["library"] = library  # The code lasts as long as this does.
    return run


def _moved(start: torch.Tensor, address: int) -> torch.Tensor:
    """A carried tensor, which lies as its start does, wherever the last step has left it."""
    if address == start.data_ptr() or not start.numel():
        return start
    tensor = memory.allocator(None)(tuple(start.shape), start.stride(), start.dtype)
    ctypes.memmove(tensor.data_ptr(), address, tensor.nbytes)
    return tensor
