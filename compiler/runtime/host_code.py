"""Writes a host program as the source of one flat Python function, so that a call interprets no IR.

No text of the user's reaches the source: names, messages and constants are bound as objects. Each is written down as a
*recipe* of plain values, so that another process can link the same code without the IR.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import keyword
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from xdsl.ir import Block, Operation, SSAValue

from kcompile import failures
from kcompile.backend import Runner
from kcompile.dialects import host, launches, literals, sizes
from kcompile.dialects.queries import device_of
from kcompile.dialects.sizes import Expr, Size, Symbol
from kcompile.dialects.types import DType, TensorType, dtype_of, type_of
from kcompile.errors import Line
from kcompile.host import work
from kcompile.host.kernels import Kernel, source_line
from kcompile.runtime import library, private, probes

Recipe = tuple[Any, ...]  # a kind, which `link` knows how to make, and its arguments
Loops = Mapping[str, Mapping[Any, Sequence[Any]]]  # for each device, its `Code.loops`

_NUMBERS = {DType.BOOL: "bool", DType.I64: "int", DType.F64: "float"}
_DEEPEST_BRANCH = 40  # Python refuses more than 100 levels of indentation.


def write(
    function: host.FuncOp, kernels: Mapping[str, Sequence[Kernel]], running_ahead: Collection[str], loops: Loops
) -> tuple[CodeType, list[Recipe]]:
    """`kernels` are those of each device, in the order of its runner's launchers, and so are `loops`."""
    writer, block = _Writer(kernels, running_ahead, loops), function.body.block
    with contextlib.ExitStack() as stack:
        arguments = ", ".join(map(writer.name, block.args))
        stack.enter_context(writer.indented(f"def run({arguments}):"))
        writer.line(probes.entrance(arguments))
        if any(isinstance(op, host.CallOp | launches.ViewOp) for op in host_ops(block)):
            # The graph holds autocast's casts already, and gradients are taken outside.
            stack.enter_context(writer.indented("with below_autograd(), without_autocast():"))
        writer.bind_from_types(block.args)
        with writer.indented("try:") if running_ahead else contextlib.nullcontext():
            writer.block(block)
        if running_ahead:
            with writer.indented("except BaseException:"):
                for hook in writer.hooks("abandon"):
                    writer.line(f"if failure := {hook}: raise failure")
                writer.line("raise")
    return compile("\n".join(writer.lines), "<kcompile host program>", "exec"), writer.recipes


def link(
    code: CodeType, recipes: Sequence[Recipe], runners: Mapping[str, Runner], real: Callable[[str], torch.device]
) -> Callable[..., tuple[Any, ...]]:
    """`real` says where the tensors are that the IR has on a device."""
    makers: dict[str, Callable[..., Any]] = {
        "value": lambda value: value,
        "attribute": lambda module, name: getattr(importlib.import_module(module), name),
        "device": real,
        "op": lambda callee, probe: library.operation(callee),
        "launcher": lambda device, position, probe: runners[device].launchers[position],
        "loop": lambda device, position, carried: runners[device].loops[position],
        "allocator": lambda device, size: runners[device].allocator(size),
        "hook": lambda device, name: getattr(runners[device], name),
        "site": lambda error, text, line: failures.Site(error, text, line and Line(*line)),
        "blame": lambda name, line: failures.Blame(name, line and Line(*line)),
        "conform": lambda dtype, device, callee, line: (
            library.Expected(getattr(torch, dtype), real(device), callee, line and Line(*line)).conform
        ),
    }
    namespace = {f"c{position}": makers[kind](*arguments) for position, (kind, *arguments) in enumerate(recipes)}
    namespace |= {"below_autograd": private.below_autograd, "without_autocast": private.without_autocast}
    namespace |= {
        "view": library.view,
        "flattened": library.flattened,
        **sizes.FUNCTIONS,
    }
    namespace |= probes.names(code, namespace, recipes)
    exec(code, namespace)
    # Without the cycle through its globals, a dropped program frees its code at once.
    return namespace.pop("run")


def host_ops(block: Block) -> Iterator[Operation]:
    """In order, with those inside branches and loops, and without those inside kernels."""
    pending = [iter(block.ops)]
    while pending:
        if (op := next(pending[-1], None)) is None:
            pending.pop()
            continue
        yield op
        if isinstance(op, host.IfOp | host.WhileOp):
            pending += [iter(region.block.ops) for region in reversed(op.regions)]


def _place(op: Operation) -> tuple[str, int] | None:
    line = source_line(op)
    return line and (line.file, line.number)


class _Writer:
    def __init__(self, kernels: Mapping[str, Sequence[Kernel]], running_ahead: Collection[str], loops: Loops) -> None:
        self.launches = {
            kernel.launch: (kernel, device, position)
            for device, found in kernels.items()
            for position, kernel in enumerate(found)
        }
        self.loops = {
            op: (outside, device, position)
            for device, found in loops.items()
            for position, (op, outside) in enumerate(found.items())
        }
        self.running_ahead = running_ahead
        self.recipes: list[Recipe] = []
        self.lines: list[str] = []
        self.depth = 0
        self.arm: str | None = None  # what holds in the arm that is being written, if it has been flattened
        self.names: dict[object, str] = {}
        self.bound: set[Symbol] = set()

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def indented(self, header: str, arm: str | None = None) -> Iterator[None]:
        self.line(header)
        self.depth += 1
        outer, self.arm = (set(self.bound), self.arm), arm
        yield
        self.bound, self.arm = outer
        self.depth -= 1

    def name(self, value: object) -> str:
        return self.names.setdefault(value, f"{'n' if isinstance(value, Symbol) else 'v'}{len(self.names)}")

    def constant(self, *recipe: Any) -> str:
        self.recipes.append(recipe)
        return f"c{len(self.recipes) - 1}"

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
                return self.constant("attribute", "torch", name)
            case literals.Device(name):
                return self.constant("device", name)
        if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
            return repr(value)
        return self.size(value) if isinstance(value, Expr) else self.constant("value", value)

    def invocation(self, callee: str, op: host.CallOp | host.NumberOp) -> str:
        arguments = op.arguments.data
        spelled = [self.literal(value, op.operands) for value in arguments.positional]
        for key, value in arguments.keywords:
            literal, is_plain = self.literal(value, op.operands), key.isidentifier() and not keyword.iskeyword(key)
            spelled.append(f"{key}={literal}" if is_plain else f"**{{{self.constant('value', key)}: {literal}}}")
        return f"{callee}({', '.join(spelled)})"

    def attempt(self, statement: str, name: str, op: Operation) -> None:
        self.line(f"try: {statement}")
        self.line(f"except Exception as error: raise {self.constant('blame', name, _place(op))}(error)")

    def hooks(self, name: str, op: Operation | None = None) -> list[str]:
        """Calls on the runners that run ahead, of the devices that `op` touches or else of all."""
        types = [value.type for value in (*op.operands, *op.results)] if op else []
        devices = {type.device for type in types if isinstance(type, TensorType)} if op else self.running_ahead
        return [f"{self.constant('hook', device, name)}()" for device in self.running_ahead if device in devices]

    @functools.singledispatchmethod
    def op(self, op: Operation) -> None:
        raise AssertionError(f"{op.name} cannot stand in a host program")

    @op.register
    def _(self, op: launches.AllocOp) -> None:
        type = type_of(op.result)
        size = type.numel * type.dtype.itemsize
        allocate = self.constant("allocator", type.device, size if isinstance(size, int) else None)
        dtype = self.constant("attribute", "torch", type.dtype.torch_name)
        self.line(f"{self.name(op.result)} = {allocate}({self.sizes(type.shape)}, {self.sizes(type.strides)}, {dtype})")

    @op.register
    def _(self, op: launches.FreeOp) -> None:
        self.line(f"del {self.names_of(op.operands)}")

    @op.register
    def _(self, op: launches.ViewOp) -> None:
        type = type_of(op.result)
        layout = f"{self.sizes(type.shape)}, {self.sizes(type.strides)}, {self.size(op.offset)}"
        self.line(f"{self.name(op.result)} = view({self.name(op.base)}, {layout})")

    @op.register
    def _(self, op: launches.LaunchOp) -> None:
        kernel, device, position = self.launches[op]
        arguments = ", ".join(map(self.name, (*kernel.tensors, *kernel.numbers, *kernel.symbols)))
        self.line(f"failure = {self.constant('launcher', device, position, work.of_kernel(kernel))}({arguments})")

    @op.register
    def _(self, op: host.CallOp) -> None:
        for hook in self.hooks("before_library_call", op):
            self.line(f"if failure := {hook}: raise failure")
        call = self.invocation(self.constant("op", op.callee.data, work.of_call(op)), op)
        if library.gives_one_tensor(op.callee.data) and op.results:
            call = f"{self.name(op.results[0])} = {call}"
        elif op.results:
            call = f"{self.names_of(op.results)} = flattened({call})"
        self.attempt(call, op.callee.data, op)

    @op.register
    def _(self, op: launches.CheckOp) -> None:
        checked = op.prev_op
        if isinstance(checked, host.CallOp):
            for hook in self.hooks("after_library_call", checked):
                self.line(
                    f"if failure := {hook}: raise {self.constant('blame', checked.callee.data, _place(op))}(failure)"
                )
            self.conform(checked)
        else:
            assert isinstance(checked, launches.LaunchOp)
            blame = self.constant("blame", f"kernel {checked.sym_name.data}", _place(op))
            self.line(f"if failure: raise {blame}(failure)")

    def conform(self, op: host.CallOp) -> None:
        """Kernels trust types, so a library's result is made to lie as its type says, or refused."""
        self.bind_from_types(op.results)
        for result in op.results:
            if isinstance(type := result.type, TensorType) and type.layout == "strided":
                name, shape, strides = self.name(result), self.sizes(type.shape), self.sizes(type.strides)
                conform = self.constant("conform", type.dtype.torch_name, type.device, op.callee.data, _place(op))
                statement = f"{name} = {conform}({name}, {shape}, {strides})"
                if library.gives_plain_tensors(op.callee.data) and not getattr(torch, type.dtype.torch_name).is_complex:
                    dtype = self.constant("attribute", "torch", type.dtype.torch_name)
                    differs = f"{name}.stride() != {strides} or {name}.shape != {shape} or {name}.dtype is not {dtype}"
                    statement = f"if {differs}: {statement}"
                self.line(statement)

    @op.register
    def _(self, op: launches.WaitOp) -> None:
        for hook in self.hooks("wait"):
            self.line(f"if failure := {hook}: raise failure")

    @op.register
    def _(self, op: host.NumberOp) -> None:
        (result,), call = op.results, self.invocation(self.constant("attribute", *op.callee.data.split(".")), op)
        self.attempt(f"{self.name(result)} = {_NUMBERS[dtype_of(result)]}({call})", op.callee.data, op)

    @op.register
    def _(self, op: host.ItemOp) -> None:
        self.line(f"{self.name(op.result)} = {_NUMBERS[dtype_of(op.result)]}({self.name(op.tensor)}.item())")

    @op.register
    def _(self, op: host.BindOp) -> None:
        symbol, site = (
            self.name(op.symbol),
            self.constant("site", "value", "a size cannot be negative: {0}", _place(op)),
        )
        self.bound.add(op.symbol)
        self.line(f"{symbol} = {self.name(op.value)}")
        self.line(f"if {symbol} < 0: raise {site}({symbol})")

    @op.register
    def _(self, op: host.RequireOp) -> None:
        site = self.constant("site", op.error.data, op.message.data, _place(op))
        self.line(f"if not {self.name(op.condition)}: raise {site}({self.names_of(op.shown)})")

    @op.register
    def _(self, op: host.IfOp) -> None:
        condition, outer = self.name(op.condition), self.arm
        arms: list[tuple[str, str | None]] = [(f"if {condition}:", None), ("else:", None)]
        if outer is not None:  # these arms stand beside the one that holds them, which then goes on
            self.line("pass")
            self.depth -= 1
        if outer is not None or self.depth > _DEEPEST_BRANCH:
            then, otherwise = self.name(op.then), self.name(op.otherwise)
            self.line(f"{then}, {otherwise} = ({condition}, not {condition}) if {outer or True} else (False, False)")
            arms = [(f"if {then}:", then), (f"if {otherwise}:", otherwise)]
        for (header, arm), region in zip(arms, op.regions, strict=True):
            with self.indented(header, arm):
                self.block(region.block)
                self.assign(op.results, host.yielded(region))
        if outer is not None:
            self.line(f"if {outer}:")
            self.depth += 1
        self.bind_from_types(op.results)

    @op.register
    def _(self, op: host.WhileOp) -> None:
        again, carried = self.name(op), op.body.block.args
        self.line(f"{again}, {self.names_of(carried)} = {self.names_of(op.operands)}")
        if op in self.loops:  # What the runner leaves undone, the lines after it do.
            outside, *place = self.loops[op]
            state = f"{again}, {self.names_of(carried)}"
            self.line(f"{state} = {self.constant('loop', *place, 1 + len(carried))}({state}{self.names_of(outside)})")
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
    for op in host_ops(function.body.block):
        if isinstance(op, launches.LaunchOp):
            names.append(device_of(op.kernel))
        elif isinstance(op, launches.AllocOp | host.CallOp):
            names += [value.type.device for value in (*op.operands, *op.results) if isinstance(value.type, TensorType)]
    return list(dict.fromkeys(names))
