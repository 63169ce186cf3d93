"""The functions that an export shows to C, around its host program. `host/interface.py` describes them.

`NAME_run` is compiled for any processor of the architecture. It checks the features, opens a workspace, calls the body,
and turns a failed check into a status and a message. The body checks the arguments and runs the program.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from kcompile import errors, failures
from kcompile.backends.cpu import machine
from kcompile.backends.cpu.native import processors, workspace
from kcompile.backends.cpu.native.program import Check, Memory, Program
from kcompile.backends.llvm.arithmetic import Arithmetic
from kcompile.backends.llvm.function import Module, Value, constant
from kcompile.dialects import host, launches
from kcompile.dialects.sizes import Symbol
from kcompile.dialects.types import DType, type_of
from kcompile.failures import Site
from kcompile.host.interface import MESSAGE_SIZE, Interface, Parameter, Status

_DECLARATIONS = (
    "void @GOMP_parallel(ptr, ptr, i32, i32)",
    "void @GOMP_barrier()",
    *(f"i32 @{x}()" for x in machine.OPENMP[2:]),
)


class _Buffer(NamedTuple):
    parameter: Parameter
    pointer: str
    size: Value


def _size_pointers(position: int, output: Parameter) -> dict[int, str]:
    return {dim: f"%out{position}.{dim}" for dim, size in enumerate(output.shape) if size is None}


def _parameters(interface: Interface) -> list[str]:
    found = [f"i64 %size{k}" for k in range(len(interface.sizes))]
    found += [f"ptr %in{k}" for k in range(len(interface.inputs))]
    for k, output in enumerate(interface.outputs):
        found += [f"ptr {pointer}" for pointer in (f"%out{k}", *_size_pointers(k, output).values())]
    return found


class Body:
    """Its methods write the body in their order."""

    def __init__(self, program: Program, interface: Interface, function: host.FuncOp) -> None:
        self.program, self.code, self.interface, self.function = program, program.code, interface, function
        self.returned = host.yielded(function.body)

    def check_sizes(self, guards: host.FuncOp) -> None:
        program = self.program
        for k, name in enumerate(self.interface.sizes):
            size = program.sizes[Symbol(name)] = Value(f"%size{k}", DType.I64)
            program.fail_if(
                self.code.apply("lt", size, 0), Site("size", f"the size {name} is negative: {{0}}", None), size
            )
        first = len(program.checks)
        program.block(guards.body.block)
        program.checks[first:] = [Check(site._replace(error="size"), shown) for site, shown in program.checks[first:]]

    def check_buffers(self, inputs: Sequence[SSAValue]) -> None:
        """Kernels take it that no tensor overlaps one that they write."""
        program, code = self.program, self.code
        read, written = list[_Buffer](), list[_Buffer]()
        for k, (parameter, value) in enumerate(zip(self.interface.inputs, inputs, strict=True)):
            program.values[value] = Memory(f"%in{k}")
            if parameter.is_read:
                buffer = self._buffer(parameter, f"%in{k}", value)
                is_missing = code.all_of(program.is_null(buffer.pointer), code.apply("ne", buffer.size, 0))
                program.fail_if(is_missing, Site("argument", f"{parameter.name} is NULL", None))
                (written if parameter.is_written else read).append(buffer)
        for k, (parameter, value) in enumerate(zip(self.interface.outputs, self.returned, strict=True)):
            if not parameter.is_allocated:
                written.append(self._buffer(parameter, f"%out{k}", value))
        for position, buffer in enumerate(written):
            self._check_apart(buffer, [*read, *written[:position]])

    def _buffer(self, parameter: Parameter, pointer: str, value: SSAValue) -> _Buffer:
        program, type = self.program, type_of(value)
        size = program.bytes(type.numel * type.dtype.itemsize)
        site = Site("size", f"these sizes make {parameter.name} larger than any memory", None)
        program.fail_if(self.code.apply("lt", size, 0), site)
        return _Buffer(parameter, pointer, size)

    def _check_apart(self, buffer: _Buffer, others: Sequence[_Buffer]) -> None:
        code, overlaps = self.code, constant(False, DType.BOOL)

        def ends(item: _Buffer) -> tuple[Value, Value]:
            start = code.value(f"ptrtoint ptr {item.pointer} to i64", DType.I64)
            return start, code.apply(
                "add", start, code.apply("select", self.program.is_null(item.pointer), 0, item.size)
            )

        start, stop = ends(buffer)
        for first, last in map(ends, others):
            shares = code.apply("lt", code.apply("max", start, first), code.apply("min", stop, last))
            overlaps = code.apply("or", overlaps, shares)
        site = Site("argument", f"{buffer.parameter.name} is written to, and overlaps another argument", None)
        self.program.fail_if(overlaps, site)

    def run(self) -> None:
        """A result is computed in the caller's memory if it is an allocation of its own, and else copied there."""
        program, code = self.program, self.code
        outputs = list(enumerate(zip(self.interface.outputs, self.returned, strict=True)))
        for k, (parameter, value) in outputs:
            whole = value.owner.base if isinstance(value.owner, launches.ViewOp) else value
            if not parameter.is_allocated:
                program.destinations[whole] = f"%out{k}"
        results = program.block(self.function.body.block)
        for k, (parameter, value) in outputs:
            type, pointer = type_of(value), f"%out{k}"
            size = program.size(type.numel * type.dtype.itemsize)
            for dim, address in _size_pointers(k, parameter).items():
                extent = program.size(type.shape[dim])
                with code.when(code.apply("not", program.is_null(address))):
                    code.store(extent, address)
            is_elsewhere = code.value(f"icmp ne ptr {pointer}, {results[k].data}", DType.BOOL)
            with code.when(code.all_of(code.apply("not", program.is_null(pointer)), is_elsewhere)):
                if parameter.is_allocated:
                    pointer = code.call("malloc", "ptr", [code.apply("max", size, 1)])
                    program.fail_if(program.is_null(pointer), program.checks[workspace.OUT_OF_MEMORY - 1].site, size)
                    code.do(f"store ptr {pointer}, ptr %out{k}")
                program.copy(pointer, results[k].data, size)

    def close(self, level: str) -> None:
        """The body runs once for a whole program of kernels, so optimising it would only cost time."""
        code, interface = self.code, self.interface
        parameters = ", ".join(["ptr %record", *_parameters(interface)])
        code.finish("ret void")
        attributes = machine.function_attributes(code.processor)
        code.define("export.body", f"internal void @export.body({parameters}) noinline optnone {attributes}")
        _define_run(self.program, interface, level)
        release = f"define void @{interface.release}() {processors.baseline_attributes(code.processor)}"
        code.module.symbols[interface.release] = f"{release} {{\n  call void @workspace.release()\n  ret void\n}}"


def _define_run(program: Program, interface: Interface, level: str) -> None:
    module, processor = program.code.module, program.code.processor
    code, attributes = Arithmetic(module), processors.baseline_attributes(processor)
    workspace.define(module, processor.triple, attributes)
    module.symbols |= {
        name: f"declare extern_weak {text}" for name, text in zip(machine.OPENMP, _DECLARATIONS, strict=True)
    }
    what = f"{interface.name} was exported for {level}, and this processor lacks some of its instructions"
    program.checks.append(
        Check(Site("processor", errors.message(what, None, ["Export it with a lower cpu."]), None), ())
    )
    record = code.allocate(f"[{program.record_slots} x i64]", 8)

    def slot(number: int) -> str:
        return code.register(f"getelementptr i64, ptr {record}, i64 {number}")

    def is_there(pointer: str) -> Value:
        return code.value(f"icmp ne ptr {pointer}, null", DType.BOOL)

    def clear_outputs(frees: bool) -> None:
        for pointer in (f"%out{k}" for k, output in enumerate(interface.outputs) if output.is_allocated):
            with code.when(is_there(pointer)):
                if frees:
                    code.call("free", "void", [f"ptr {code.register(f'load ptr, ptr {pointer}')}"])
                code.do(f"store ptr null, ptr {pointer}")

    clear_outputs(frees=False)
    code.do(f"store i64 {len(program.checks)}, ptr {slot(workspace.SITE)}")
    with code.when(Value(code.call(processors.define_check(module, processor), "i1", []), DType.BOOL)):
        code.do(f"store i64 1, ptr {slot(workspace.THREADS)}")
        with code.when(code.all_of(*(is_there(f"@{name}") for name in machine.OPENMP))):
            threads = code.cast(Value(code.call("omp_get_max_threads", "i32", []), DType.I32), DType.I64)
            code.do(f"store {threads}, ptr {slot(workspace.THREADS)}")
        code.call("workspace.open", "void", [f"ptr {record}"])
        code.call("export.body", "void", [f"ptr {record}", *_parameters(interface)])
        code.call("workspace.close", "void", [f"ptr {record}"])
    _define_status(module, program.checks, attributes)
    status = Value(code.call("export.status", "i32", [f"ptr {record}", "ptr %message"]), DType.I32)
    with code.when(code.apply("ne", status, 0)):
        clear_outputs(frees=True)
    code.finish(f"ret {status}")
    code.define(
        interface.run, f"i32 @{interface.run}({', '.join([*_parameters(interface), 'ptr %message'])}) {attributes}"
    )


def _define_status(module: Module, checks: Sequence[Check], attributes: str) -> None:
    """The function that writes the message for a record's site, and returns its status."""
    code, serials = Arithmetic(module), itertools.count()
    module.symbols["snprintf"] = "declare i32 @snprintf(ptr, i64, ptr, ...)"
    room = code.apply("select", code.value("icmp eq ptr %message, null", DType.BOOL), 0, constant(MESSAGE_SIZE))

    def text(words: str) -> str:
        data, name = words.encode(errors="backslashreplace").replace(b"\0", b"\\0") + b"\0", f"text.{next(serials)}"
        escaped = "".join(f"\\{byte:02X}" for byte in data)
        module.symbols[name] = f'@{name} = private unnamed_addr constant [{len(data)} x i8] c"{escaped}"'
        return f"ptr @{name}"

    def load(slot: int, dtype: DType) -> Value:
        at = code.register(f"getelementptr i64, ptr %record, i64 {slot}")
        return code.value(f"load {'double' if dtype.is_float else 'i64'}, ptr {at}", dtype)

    def answer(status: Status, check: Check) -> str:
        arguments: list[object] = []

        def fill(position: int) -> str:
            dtype = check.shown[position]
            value = load(workspace.SHOWN + position, DType.F64 if dtype.is_float else DType.I64)
            if dtype is not DType.BOOL:
                arguments.append(value)
                return "%.15g" if dtype.is_float else "%lld"
            word = code.register(f"select {code.apply('ne', value, 0)}, {text('True')}, {text('False')}")
            arguments.append(f"ptr {word}")
            return "%s"

        with code.at(block := code.new_block("site")):
            form = failures.filled(check.site.message.replace("%", "%%"), len(check.shown), fill)
            place = errors.message("", check.site.line).replace("%", "%%")
            spelled = ", ".join(map(str, ["ptr %message", room, text(form + place), *arguments]))
            code.do(f"call i32 (ptr, i64, ptr, ...) @snprintf({spelled})")
            code.finish(f"ret i32 {status:d}")
        return f"label %{block.label}"

    labels = {check: answer(Status[check.site.error.upper()], check) for check in dict.fromkeys(checks)}
    cases = " ".join(f"i64 {site}, {labels[check]}" for site, check in enumerate(checks, 1))
    fine = answer(Status.OK, Check(Site("", "", None), ()))
    code.finish(f"switch {load(workspace.SITE, DType.I64)}, {fine} [{cases}]")
    code.define("export.status", f"internal i32 @export.status(ptr %record, ptr %message) {attributes}")
