"""What a backend is told about a launch: its arguments, its source lines and the checks that can fail in it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from kcompile import failures
from kcompile.dialects import loops, scalars, sizes
from kcompile.dialects.launches import LaunchOp
from kcompile.dialects.queries import captured, device_of, raises, sizes_in, walk
from kcompile.dialects.sizes import Size, Symbol
from kcompile.dialects.syntax import line_of
from kcompile.dialects.types import TensorType, type_of
from kcompile.errors import Line


def source_line(op: Operation) -> Line | None:
    line = line_of(op)
    return None if line is None else Line(*line)


def source_lines(ops: Iterable[Operation]) -> list[Line]:
    return sorted({line for op in ops if (line := source_line(op))})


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

    @property
    def device(self) -> str:
        return device_of(self.op)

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
        return [symbol for symbol in sizes.symbols(sizes_in(self.launch)) if symbol not in self.op.binds]

    @functools.cached_property
    def lines(self) -> list[Line]:
        return source_lines(walk(self.op))

    @functools.cached_property
    def sites(self) -> list[Operation]:
        """The ops that can raise. A failing kernel records which, and two integers: for a bound, index and size."""
        return [op for op in walk(self.op) if raises(op)]

    def faults(self) -> list[failures.Site]:
        """For each site, what makes its exception from the two integers. These do not keep the IR alive."""
        return [
            failures.Site(op.error.data, op.message.data, source_line(op))
            if isinstance(op, scalars.CheckOp)
            else failures.Site("bounds", failures.OUT_OF_RANGE, source_line(op))
            for op in self.sites
        ]

    @property
    def moved_bytes(self) -> Size:
        return sum(type_of(tensor).numel * type_of(tensor).dtype.itemsize for tensor in self.tensors)

    def bytes_of(self, tensor: SSAValue) -> int:
        return sizes.estimate(type_of(tensor).numel, self.hints) * type_of(tensor).dtype.itemsize
