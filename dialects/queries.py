"""What passes and backends ask of an op and of everything inside it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar

from xdsl.ir import Operation, SSAValue

from kcompile.dialects import loops, scalars, schedule
from kcompile.dialects.literals import ArgumentsAttr
from kcompile.dialects.sizes import Expr, Size
from kcompile.dialects.syntax import SizesAttr
from kcompile.dialects.types import TensorType

_OpT = TypeVar("_OpT", bound=Operation)


def walk(op: Operation) -> list[Operation]:
    """`op.walk()`, whose generators hand each op up through every level around it: slow in a long chain of `elif`s."""
    found, pending = [], [op]
    while pending:
        found.append(inner := pending.pop())
        for region in reversed(inner.regions):
            block = region.last_block
            while block is not None:
                last = block.last_op
                while last is not None:
                    pending.append(last)
                    last = last.prev_op
                block = block.prev_block
    return found


def captured(op: Operation) -> list[SSAValue]:
    """The values from outside that `op`, or anything inside it, uses."""
    if not op.regions:
        return list(dict.fromkeys(op.operands))
    inside: set[SSAValue] = set()
    used: dict[SSAValue, None] = {}
    for inner in walk(op):
        used.update(dict.fromkeys(inner.operands))
        inside.update(inner.results)
        for region in inner.regions:
            inside.update(argument for block in region.blocks for argument in block.args)
    return [value for value in used if value not in inside]


def sizes_in(op: Operation) -> Iterator[Size]:
    """Every size expression that `op`, or anything inside it, depends on."""
    for inner in walk(op):
        for value in (*inner.operands, *inner.results):
            if isinstance(value.type, TensorType):
                yield from (*value.type.shape, *value.type.strides)
        for attribute in (*inner.properties.values(), *inner.attributes.values()):
            if isinstance(attribute, SizesAttr):
                yield from attribute.data
            elif isinstance(attribute, schedule.ATTRIBUTES[schedule.KernelPlan]):
                yield attribute.data.threads
            elif isinstance(attribute, ArgumentsAttr):
                yield from (leaf for leaf in attribute.data.leaves() if isinstance(leaf, Expr))


def outermost(op: Operation, kind: type[_OpT]) -> list[_OpT]:
    """The ops of this kind inside `op`, in program order. It looks into no kernel."""
    found = []
    for inner in (inner for region in op.regions for inner in region.block.ops):
        if isinstance(inner, kind):
            found.append(inner)
        elif not isinstance(inner, loops.KernelOp):
            found += outermost(inner, kind)
    return found


def device_of(kernel: Operation) -> str:
    """Where a kernel runs: all its tensors are on one device."""
    values = kernel.results or captured(kernel)
    return next((value.type.device for value in values if isinstance(value.type, TensorType)), "cpu")


def runs_on(kernel: Operation, device_type: str) -> bool:
    return device_of(kernel).partition(":")[0] == device_type


def raises(op: Operation) -> bool:
    if isinstance(op, scalars.BoundOp):
        return op.mode.data in scalars.RAISING_MODES
    return isinstance(op, scalars.CheckOp | loops.GroupOp)
