"""Writes a host program as the source of one flat Python function, so that a call interprets no IR.

No text of the user's reaches the source: names, messages and constants are bound as objects.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from xdsl.ir import Block, Operation, SSAValue

from kcompile import failures
from kcompile.backend import Runner
from kcompile.dialects import host, launches, literals, sizes
from kcompile.dialects.sizes import Expr, Size, Symbol
from kcompile.dialects.types import DType, TensorType, dtype_of, type_of
from kcompile.host.kernels import Kernel, device_of, source_line
from kcompile.runtime import library

_NUMBERS = {DType.BOOL: "bool", DType.I64: "int", DType.F64: "float"}


class Devices:
    """What the names of devices in the IR stand for when the program runs."""

    def __init__(self, runners: Mapping[str, Runner], real: Callable[[str], torch.device]) -> None:
        self.runners = runners
        self.real = real

    def running_ahead(self, names: Sequence[str] | None = None) -> list[Runner]:
        return [
            runner for name, runner in self.runners.items() if runner.runs_ahead and (names is None or name in names)
        ]


def build(
    function: host.FuncOp, launchers: Mapping[Operation, tuple[Kernel, Callable[..., Any]]], devices: Devices
) -> Callable[..., tuple[Any, ...]]:
    writer = _Writer(launchers, devices)
    arguments = function.body.block.args
    with writer.indented(f"def run({', '.join(map(writer.name, arguments))}):"):
        writer.bind_from_types(arguments)
        writer.block(function.body.block)
    exec(compile("\n".join(writer.lines), "<kcompile host program>", "exec"), writer.globals)
    # Without the cycle through its globals, a dropped program frees its code at once.
    return writer.globals.pop("run")


class _Writer:
    def __init__(self, launchers: Mapping[Operation, tuple[Kernel, Callable[..., Any]]], devices: Devices) -> None:
        self.launchers = launchers
        self.devices = devices
        self.globals: dict[str, Any] = {"div": lambda a, b: a // (b or 1), "mod": lambda a, b: a % (b or 1)}
        self.lines: list[str] = []
        self.depth = 0
        self.names: dict[object, str] = {}
        self.bound: set[Symbol] = set()

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self.depth += 1
        bound = set(self.bound)
        yield
        self.bound = bound
        self.depth -= 1

    def name(self, value: object) -> str:
        return self.names.setdefault(value, f"{'n' if isinstance(value, Symbol) else 'v'}{len(self.names)}")

    def constant(self, value: object) -> str:
        name = f"c{len(self.globals)}"
        self.globals[name] = value
        return name

    def size(self, size: Size) -> str:
        return sizes.spell(size, self.name)

    def sizes(self, values: Sequence[Size]) -> str:
        return f"({''.join(f'{self.size(size)}, ' for size in values)})"

    def names_of(self, values: Sequence[SSAValue]) -> str:
        return "".join(f"{self.name(value)}, " for value in values)

    def assign(self, targets: Sequence[SSAValue], values: Sequence[SSAValue]) -> None:
        self.line(f"{self.names_of(targets)} = {self.names_of(values)}" if targets else "pass")

    def bind_from_types(self, values: Sequence[SSAValue]) -> None:
        for value in values:
            if isinstance(type := value.type, TensorType):
                for method, found in (("size", type.shape), ("stride", type.data.strides or ())):
                    for dimension, size in enumerate(found):
                        if isinstance(size, Symbol) and size not in self.bound:
                            self.bound.add(size)
                            self.line(f"{self.name(size)} = {self.name(value)}.{method}({dimension})")

    def block(self, block: Block) -> None:
        for op in block.ops:
            if not isinstance(op, host.YieldOp):
                self.op(op)

    def literal(self, value: Any, operands: Sequence[SSAValue]) -> str:
        match value:
            case tuple():
                return f"[{', '.join(self.literal(item, operands) for item in value)}]"
            case literals.Operand(position):
                return self.name(operands[position])
            case literals.TorchName(name):
                return self.constant(getattr(torch, name))
            case literals.Device(name):
                return self.constant(self.devices.real(name))
        return self.size(value) if isinstance(value, Expr) else self.constant(value)

    def invocation(self, callee: object, op: host.CallOp | host.NumberOp) -> str:
        arguments = op.arguments.data
        spelled = [self.literal(value, op.operands) for value in arguments.positional]
        if arguments.keywords:
            pairs = (f"{self.constant(key)}: {self.literal(value, op.operands)}" for key, value in arguments.keywords)
            spelled.append(f"**{{{', '.join(pairs)}}}")
        return f"{self.constant(callee)}({', '.join(spelled)})"

    def raise_failure(self, expression: str) -> None:
        self.line(f"if failure := {expression}: raise failure")

    @functools.singledispatchmethod
    def op(self, op: Operation) -> None:
        raise AssertionError(f"{op.name} cannot stand in a host program")

    @op.register
    def _(self, op: launches.AllocOp) -> None:
        type = type_of(op.result)
        size = type.numel * type.dtype.itemsize
        allocate = self.devices.runners[type.device].allocator(size if isinstance(size, int) else None)
        dtype = self.constant(getattr(torch, type.dtype.torch_name))
        layout = f"{self.sizes(type.shape)}, {self.sizes(type.strides)}"
        self.line(f"{self.name(op.result)} = {self.constant(allocate)}({layout}, {dtype})")

    @op.register
    def _(self, op: launches.FreeOp) -> None:
        self.line(f"del {self.names_of(op.operands)}")

    @op.register
    def _(self, op: launches.ViewOp) -> None:
        type = type_of(op.result)
        layout = f"{self.sizes(type.shape)}, {self.sizes(type.strides)}, {self.size(op.offset)}"
        self.line(f"{self.name(op.result)} = {self.constant(library.view)}({self.name(op.base)}, {layout})")

    @op.register
    def _(self, op: launches.LaunchOp) -> None:
        kernel, launcher = self.launchers[op]
        arguments = ", ".join(map(self.name, (*kernel.tensors, *kernel.numbers, *kernel.symbols)))
        self.line(f"failure = {self.constant(launcher)}({arguments})")

    @op.register
    def _(self, op: host.CallOp) -> None:
        values = (*op.operands, *op.results)
        ahead = self.devices.running_ahead(
            [value.type.device for value in values if isinstance(value.type, TensorType)]
        )
        for runner in ahead:
            self.raise_failure(f"{self.constant(runner.before_library_call)}()")
        with self.indented("try:"):
            call = self.invocation(library.caller(op.callee.data), op)
            self.line(f"{self.names_of(op.results)} = {call}" if op.results else call)
            self.line(f"failure = {' or '.join(f'{self.constant(r.after_library_call)}()' for r in ahead) or None}")
        with self.indented("except Exception as error:"):
            self.line("failure = error")
        if not isinstance(op.next_op, launches.CheckOp):
            self.conform(op)

    @op.register
    def _(self, op: launches.CheckOp) -> None:
        checked = op.prev_op
        assert isinstance(checked, host.CallOp | launches.LaunchOp)
        name = checked.callee.data if isinstance(checked, host.CallOp) else f"kernel {checked.sym_name.data}"
        self.line(f"if failure: raise {self.constant(failures.Blame(name, source_line(op)))}(failure)")
        if isinstance(checked, host.CallOp):
            self.conform(checked)

    def conform(self, op: host.CallOp) -> None:
        """Kernels trust types, so a library's result is made to lie as its type says, or refused."""
        self.bind_from_types(op.results)
        for result in op.results:
            if isinstance(type := result.type, TensorType) and type.layout == "strided":
                expected = library.Expected(
                    getattr(torch, type.dtype.torch_name),
                    self.devices.real(type.device),
                    op.callee.data,
                    source_line(op),
                )
                layout = f"{self.sizes(type.shape)}, {self.sizes(type.strides)}"
                self.line(f"{self.name(result)} = {self.constant(expected.conform)}({self.name(result)}, {layout})")

    @op.register
    def _(self, op: launches.WaitOp) -> None:
        for runner in self.devices.running_ahead():
            self.raise_failure(f"{self.constant(runner.wait)}()")

    @op.register
    def _(self, op: host.NumberOp) -> None:
        module, _, function = op.callee.data.partition(".")
        (result,) = op.results
        with self.indented("try:"):
            call = self.invocation(getattr(importlib.import_module(module), function), op)
            self.line(f"{self.name(result)} = {_NUMBERS[dtype_of(result)]}({call})")
        with self.indented("except Exception as error:"):
            self.line(f"raise {self.constant(failures.Blame(op.callee.data, source_line(op)))}(error)")

    @op.register
    def _(self, op: host.ItemOp) -> None:
        self.line(f"{self.name(op.result)} = {_NUMBERS[dtype_of(op.result)]}({self.name(op.tensor)}.item())")

    @op.register
    def _(self, op: host.BindOp) -> None:
        symbol, site = self.name(op.symbol), failures.Site("value", "a size cannot be negative: {0}", source_line(op))
        self.bound.add(op.symbol)
        self.line(f"{symbol} = {self.name(op.value)}")
        self.line(f"if {symbol} < 0: raise {self.constant(site)}({symbol})")

    @op.register
    def _(self, op: host.RequireOp) -> None:
        site = self.constant(failures.Site(op.error.data, op.message.data, source_line(op)))
        self.line(f"if not {self.name(op.condition)}: raise {site}({self.names_of(op.shown)})")

    @op.register
    def _(self, op: host.IfOp) -> None:
        for header, region in ((f"if {self.name(op.condition)}:", op.then), ("else:", op.otherwise)):
            with self.indented(header):
                self.block(region.block)
                self.assign(op.results, host.yielded(region))
        self.bind_from_types(op.results)

    @op.register
    def _(self, op: host.WhileOp) -> None:
        again, carried = self.name(op), op.body.block.args
        self.line(f"{again}, {self.names_of(carried)} = {self.names_of(op.operands)}")
        with self.indented(f"while {again}:"):
            self.block(op.body.block)
            self.line(f"{again}, {self.names_of(carried)} = {self.names_of(host.yielded(op.body))}")
        self.assign(op.results, carried)

    @op.register
    def _(self, op: host.ReturnOp) -> None:
        self.line(f"return ({self.names_of(op.operands)})")


def devices_used(function: host.FuncOp) -> list[str]:
    """The devices that the program allocates on, launches on or calls a library on."""
    names = []
    for op in function.walk():
        if isinstance(op, launches.LaunchOp):
            names.append(device_of(op.kernel))
        elif isinstance(op, launches.AllocOp | host.CallOp):
            names += [value.type.device for value in (*op.operands, *op.results) if isinstance(value.type, TensorType)]
    return list(dict.fromkeys(names))
