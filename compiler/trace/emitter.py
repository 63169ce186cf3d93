"""Appending to one block of the IR: the types of traced tensors, and the SSA values of operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from xdsl.ir import Block, Operation, SSAValue

from kcompile import ops as table
from kcompile.dialects import host, syntax
from kcompile.dialects.literals import Arguments, Device, Operand, TorchName
from kcompile.dialects.sizes import Size, product
from kcompile.dialects.types import DType, TensorType, type_of
from kcompile.errors import CompileError, Line, message
from kcompile.trace.blocks import spread
from kcompile.trace.devices import Placement
from kcompile.trace.generators import Draw, by_number
from kcompile.trace.graph import Meta, Value
from kcompile.trace.recorder import Recorder
from kcompile.trace.scalars import NUMBER_TYPES, Scalars
from kcompile.trace.schemas import described
from kcompile.trace.symbols import SYMBOLIC, kind_of, settled

aten = torch.ops.aten

DTYPES = {getattr(torch, dtype.torch_name): dtype for dtype in DType}


def is_tensor(item: Any) -> bool:
    return isinstance(item, SSAValue) and isinstance(item.type, TensorType)


class Emitter:
    def __init__(self, recorder: Recorder, placement: Placement, block: Block, outer: Emitter | None = None) -> None:
        self.recorder, self.placement, self.block = recorder, placement, block
        self.values: dict[Value, SSAValue] = dict(outer.values) if outer else {}
        self.scalars: Scalars = Scalars(recorder.symbols, self.add, outer.scalars if outer else None)
        self._orders: dict[tuple[Any, ...], list[int] | None] = outer._orders if outer else {}
        self.line: Line | None = outer.line if outer else None

    def add(self, op: Operation) -> Operation:
        op.location = syntax.location(self.line)
        self.block.add_op(op)
        return op

    def refusal(self, what: str, *details: str) -> CompileError:
        return CompileError(message(what, self.line, details))

    def builder(self, device: str) -> table.Builder:
        return table.Builder(self.block, self.line, device)

    # ---- types

    def _type(self, meta: Meta, strides: Sequence[Size] | None) -> TensorType:
        if meta.dtype not in DTYPES:
            raise self.refusal(f"tensors of dtype {meta.dtype} cannot be compiled")
        shape = [self.scalars.size(size) for size in meta.shape]
        return TensorType.of(DTYPES[meta.dtype], shape, self.placement.name(meta.device), strides)

    def argument_type(self, meta: Meta) -> TensorType:
        return self._type(meta, [self.scalars.size(stride) for stride in meta.strides])

    def memory_order(self, meta: Meta) -> list[int] | None:
        """A model has few layouts, and reasoning about one with symbols is a quarter of importing an op."""
        key = tuple(item.node.expr if isinstance(item, SYMBOLIC) else item for item in (*meta.shape, *meta.strides))
        if key not in self._orders:
            self._orders[key] = meta.memory_order()
        return self._orders[key]

    def computed_type(self, meta: Meta) -> TensorType:
        """It has eager's strides if they are dense."""
        order, plain = self.memory_order(meta), self._type(meta, None)
        if order is None:
            return plain
        inner = {dim: order[position + 1 :] for position, dim in enumerate(order)}
        strides = [product(plain.shape[other] for other in inner[dim]) for dim in range(len(order))]
        ordered = TensorType.of(plain.dtype, plain.shape, plain.device, strides)
        return plain if ordered.lies_like(plain) else ordered

    def result_type(self, result: Any) -> Any:
        """Of a node's result: a value, a symbolic number, or None."""
        if isinstance(result, Value):
            return self.computed_type(result.meta)
        return None if result is None else NUMBER_TYPES[kind_of(result)]

    def declare(self, symbols: Any) -> list[Any]:
        """Size symbols for those that nothing has bound yet, and that the next op is to bind."""
        return [self.scalars.declare(item) for item in sorted(symbols, key=str) if not self.scalars.is_defined(item)]

    # ---- operands

    def tensor(self, value: Value) -> SSAValue:
        found = self.values[value]
        if not self.recorder.symbols.in_use or type_of(found).shape == self._type(value.meta, None).shape:
            return found
        # A check has since shown its size to equal another, which the types use from there on.
        return self.reshaped(found, self.computed_type(value.meta))

    def reshaped(self, value: SSAValue, wanted: TensorType) -> SSAValue:
        args = value, list(wanted.shape)
        results = table.lower(self.block, self.line, described(aten.view.default), args, {}, [wanted], ())
        return (results or self.call(aten.reshape.default, args, {}, [wanted]))[0]  # type: ignore[return-value]

    def laid_out(self, value: SSAValue, meta: Meta) -> SSAValue:
        wanted = self.computed_type(meta)
        if type_of(value).lies_like(wanted):
            return value
        if not wanted.dtype.is_computable:
            return self.call(aten.clone.default, (value,), {}, [wanted])[0]
        return self.builder(wanted.device).copy(table.Tensor(value), wanted).value

    def operand(self, item: Any, is_size: bool = False) -> Any:
        item = settled(item)
        if isinstance(item, Value):
            return self.tensor(item)
        if isinstance(item, torch.SymInt) and is_size:
            return self.scalars.size(item)
        return self.scalars.value(item, kind_of(item)) if isinstance(item, SYMBOLIC) else item

    def condition(self, item: Any) -> SSAValue:
        item = item if isinstance(item, SSAValue) else self.operand(item)
        return self.item(item, bool) if is_tensor(item) else self.scalars.value(item, bool)

    def item(self, tensor: SSAValue, kind: type) -> SSAValue:
        return self.add(host.ItemOp(tensor, NUMBER_TYPES[kind])).results[0]

    def call(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], types: Sequence[Any], is_effect: bool = False
    ) -> list[Any]:
        """A library call. A type of None is for a result that the op leaves out."""
        operands: list[SSAValue] = []
        if any(isinstance(item, Draw) for item in (*args, *kwargs.values())):
            op = by_number(op)

        def literal(item: Any) -> Any:
            if isinstance(item, (list, tuple)):
                return tuple(map(literal, item))
            if isinstance(item, SSAValue):
                operands.append(item)
                return Operand(len(operands) - 1)
            if isinstance(item, (torch.dtype, torch.layout, torch.memory_format)):
                return TorchName(str(item).removeprefix("torch."))
            if isinstance(item, Draw):
                return id(item)
            if isinstance(item, torch.ScriptObject):
                raise self.refusal(f"{op.overloadpacket} is given a {type(item).__name__}, which cannot be compiled")
            return Device(self.placement.name(item)) if isinstance(item, torch.device) else item

        arguments = Arguments(literal(args), tuple((key, literal(item)) for key, item in kwargs.items()))
        call = self.add(host.CallOp(str(op), arguments, operands, list(filter(None, types)), is_effect))
        return spread(call.results, list(map(bool, types)))
