"""Refuses a program that would compute on a tensor from the wrong device.

It expects the front end's IR, and changes nothing. It knows no op by name but the transfers, and looks at every
tensor that any op takes, so a new op cannot lack its check. The rules:

- The tensors of one op are on one device. (The front end has already moved the CPU scalars and CPU indices that
  eager lets into an op on another device.)
- An argument that is not on the target may only be viewed, transferred or returned, unless it is a CPU scalar.
- What the function makes itself is computed on the target, or on the CPU.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from kcompile.dialects import host, scatter, syntax, tensor
from kcompile.dialects.types import TensorType, type_of
from kcompile.errors import DeviceError, Line, message

_TRANSFERS = {"aten._to_copy.default", "aten.copy.default"}
# Calls for which eager wants some operands, such as lengths, on the CPU whatever the device of the others.
_MIXED_BY_DESIGN = {"aten._ctc_loss.Tensor", "aten._ctc_loss_backward.Tensor"}
_VIEWS = (tensor.ViewOp, tensor.ReshapeOp, scatter.SparseOp)
_HANDING_ON = (host.ReturnOp, host.YieldOp, host.WriteOp)


@dataclass(frozen=True)
class VerifyDevices(ModulePass):
    name = "verify-devices"

    target: str = "cpu"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, host.FuncOp):
                _Verifier(function, self.target).run(function.body.block)


class _Verifier:
    def __init__(self, function: host.FuncOp, target: str) -> None:
        self.target = target
        arguments = zip(function.body.block.args, function.names, strict=True)
        self.names: dict[SSAValue, str] = {value: name.data for value, name in arguments}
        self.stray: tuple[Operation, list[SSAValue]] | None = None

    def run(self, block: Block) -> None:
        self._visit(block)
        # An op that mixes devices tells the user more, so it is reported first, wherever it is.
        if self.stray:
            op, values = self.stray
            what = f"{_name_of(op)} would compute on {type_of(values[0]).device}, but the target is {self.target}"
            advice = f'Move {self._names(values)} with .to("{self.target}"), or compile for another target.'
            raise _error(op, what, [self._whereabouts(values), advice])

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, host.IfOp | host.WhileOp):
                for region in op.regions:
                    self._visit(region.block)
            elif isinstance(op, _VIEWS):
                if op.operands[0] in self.names:
                    self.names[op.results[0]] = self.names[op.operands[0]]
            elif not isinstance(op, _HANDING_ON) and _callee(op) not in _TRANSFERS | _MIXED_BY_DESIGN:
                self._check(op)

    def _check(self, op: Operation) -> None:
        operands = list(dict.fromkeys(_tensors_read(op)))
        results = [] if isinstance(op, host.CallOp) and operands else [r for r in op.results if _is_tensor(r)]
        if len({type_of(value).device for value in (*operands, *results)}) > 1:
            raise self._mixed(op, [*operands, *results])
        strays = [value for value in operands or results if self._is_stray(value)]
        if strays and (self.stray is None or not any(value in self.names for value in self.stray[1])):
            self.stray = op, strays

    def _is_stray(self, value: SSAValue) -> bool:
        type = type_of(value)
        is_given = self.names.get(value, host.CONSTANT) != host.CONSTANT
        return type.device != self.target and (type.device != "cpu" or (is_given and type.rank > 0))

    def _mixed(self, op: Operation, values: list[SSAValue]) -> DeviceError:
        for position, value in enumerate(values):
            self.names.setdefault(value, "the result" if value in op.results else f"operand {position + 1}")
        devices = [type_of(value).device for value in values]
        home = self.target if self.target in devices else devices[0]
        away = [value for value, device in zip(values, devices, strict=True) if device != home]
        advice = f'Move {self._names(away)} with .to("{home}").'
        return _error(op, f"{_name_of(op)} needs its operands on one device", [self._whereabouts(values), advice])

    def _names(self, values: list[SSAValue]) -> str:
        return " and ".join(dict.fromkeys(self.names.get(value, "its operand") for value in values))

    def _whereabouts(self, values: list[SSAValue]) -> str:
        def describe(value: SSAValue) -> str:
            type = type_of(value)
            layout = "" if type.layout == "strided" else f" ({type.layout})"
            return f"{self.names.get(value, 'a tensor made here')}{layout} is on {type.device}"

        return ", ".join(dict.fromkeys(map(describe, values)))


def _is_tensor(value: SSAValue) -> bool:
    return isinstance(value.type, TensorType)


def _tensors_read(op: Operation) -> Iterator[SSAValue]:
    """Its operands, and those of the ops in its regions."""
    for inner in op.walk() if op.regions else (op,):
        yield from filter(_is_tensor, inner.operands)


def _callee(op: Operation) -> str | None:
    return op.callee.data if isinstance(op, host.CallOp) else None


def _name_of(op: Operation) -> str:
    callee = _callee(op)
    return callee.split(".")[1] if callee else "this operation"


def _error(op: Operation, what: str, details: list[str]) -> DeviceError:
    line = syntax.line_of(op)
    return DeviceError(message(what, line and Line(*line), details))
