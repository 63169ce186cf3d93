"""What passes and backends ask of an op and of everything inside it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar

from xdsl.ir import Block, Operation, SSAValue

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


class Captures(dict[Operation, list[SSAValue]]):
    """`captured`, which remembers each branch and loop of the host, and so looks into the innermost of many only once.

    An answer is as of the first time that it was asked for, less the values that have since been erased.
    """

    def __missing__(self, op: Operation) -> list[SSAValue]:
        if op.name not in ("host.if", "host.while"):
            return captured(op)
        used = dict.fromkeys(op.operands)
        for block in (region.block for region in op.regions):
            found = (value for inner in block.ops for value in self[inner])
            used.update((value, None) for value in found if _block_of(value) not in (block, None))
        return self.setdefault(op, list(used))


def _block_of(value: SSAValue) -> Block | None:
    return value.owner if isinstance(value.owner, Block) else value.owner.parent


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
    found, pending = [], [region.block.first_op for region in reversed(op.regions)]
    while pending:
        if (inner := pending.pop()) is None:
            continue
        pending.append(inner.next_op)
        if isinstance(inner, kind):
            found.append(inner)
        elif inner.regions and not isinstance(inner, loops.KernelOp):
            pending += [region.block.first_op for region in reversed(inner.regions)]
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
