"""What a backend is told about a launch: its arguments, its source lines and the checks that can fail in it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from kcompile import failures
from kcompile.dialects import host, loops, scalars, sizes
from kcompile.dialects.launches import LaunchOp
from kcompile.dialects.literals import ArgumentsAttr
from kcompile.dialects.sizes import Expr, Size, Symbol
from kcompile.dialects.syntax import SizesAttr, line_of
from kcompile.dialects.types import TensorType, type_of
from kcompile.errors import Line


def source_line(op: Operation) -> Line | None:
    line = line_of(op)
    return None if line is None else Line(*line)


def source_lines(ops: Iterable[Operation]) -> list[Line]:
    return sorted({line for op in ops if (line := source_line(op))})


def captured(op: Operation) -> list[SSAValue]:
    """The values from outside that `op`, or anything inside it, uses."""
    if not op.regions:
        return list(dict.fromkeys(op.operands))
    inside: set[SSAValue] = set()
    used: dict[SSAValue, None] = {}
    for inner in op.walk():
        used.update(dict.fromkeys(inner.operands))
        inside.update(inner.results)
        inside.update(argument for region in inner.regions for block in region.blocks for argument in block.args)
    return [value for value in used if value not in inside]


def sizes_in(op: Operation) -> Iterator[Size]:
    """Every size expression that `op`, or anything inside it, depends on."""
    for inner in op.walk():
        for value in (*inner.operands, *inner.results):
            if isinstance(value.type, TensorType):
                yield from (*value.type.shape, *value.type.strides)
        for attribute in (*inner.properties.values(), *inner.attributes.values()):
            if isinstance(attribute, SizesAttr):
                yield from attribute.data
            elif isinstance(attribute, ArgumentsAttr):
                yield from (leaf for leaf in attribute.data.leaves() if isinstance(leaf, Expr))


def nests_in(op: Operation) -> list[loops.NestOp]:
    """Every nest inside `op`, in program order."""
    found = []
    for inner in (inner for region in op.regions for inner in region.block.ops):
        if isinstance(inner, loops.NestOp):
            found.append(inner)
        elif not isinstance(inner, loops.KernelOp):
            found += nests_in(inner)
    return found


def hints_around(op: Operation) -> dict[str, int]:
    function: Operation | None = op
    while function is not None and not isinstance(function, host.FuncOp):
        function = function.parent_op()
    return {} if function is None else function.hints


def device_of(kernel: Operation) -> str:
    """Where a kernel runs: all its tensors are on one device."""
    values = kernel.results or captured(kernel)
    return next((value.type.device for value in values if isinstance(value.type, TensorType)), "cpu")


def runs_on(kernel: Operation, device_type: str) -> bool:
    return device_of(kernel).partition(":")[0] == device_type


@dataclass(eq=False)
class Kernel:
    launch: LaunchOp
    hints: Mapping[str, int]

    @property
    def name(self) -> str:
        """Made of ASCII letters, digits and underscores, and unique in its program."""
        return self.launch.sym_name.data

    @property
    def op(self) -> loops.KernelOp:
        return self.launch.kernel

    @functools.cached_property
    def _captured(self) -> list[SSAValue]:
        return captured(self.launch)

    @functools.cached_property
    def tensors(self) -> list[SSAValue]:
        """The buffers of the results, in order, then the other tensors that it reads."""
        return [value for value in self._captured if isinstance(value.type, TensorType)]

    @functools.cached_property
    def numbers(self) -> list[SSAValue]:
        return [value for value in self._captured if not isinstance(value.type, TensorType)]

    @functools.cached_property
    def symbols(self) -> list[Symbol]:
        return sizes.symbols(sizes_in(self.launch))

    @functools.cached_property
    def lines(self) -> list[Line]:
        return source_lines(self.op.walk())

    @functools.cached_property
    def sites(self) -> list[Operation]:
        """The ops that can raise. A failing kernel records which, and two integers: for a bound, index and size."""
        return [op for op in self.op.walk() if raises(op)]

    def faults(self) -> list[failures.Site]:
        """For each site, what makes its exception from the two integers. These do not keep the IR alive."""
        return [
            failures.Site(op.error.data, op.message.data, source_line(op))
            if isinstance(op, scalars.CheckOp)
            else failures.Site("bounds", failures.OUT_OF_RANGE, source_line(op))
            for op in self.sites
        ]

    def bytes_of(self, tensor: SSAValue) -> int:
        return sizes.estimate(type_of(tensor).numel, self.hints) * type_of(tensor).dtype.itemsize


def raises(op: Operation) -> bool:
    if isinstance(op, scalars.BoundOp):
        return op.mode.data in scalars.RAISING_MODES
    return isinstance(op, scalars.CheckOp | loops.GroupOp)
