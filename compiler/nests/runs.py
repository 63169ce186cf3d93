"""Runs of positions whose limits are loaded: the rows of a CSR matrix, embedding bags, segments."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xdsl.ir import SSAValue

from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, type_of
from kcompile.nests import build
from kcompile.nests.scalars import Node, Var


class Run(NamedTuple):
    """The positions from `start` up to `stop`, among `total` in all."""

    start: Size
    stop: Size
    total: Size

    @staticmethod
    def between(start: Node, stop: Node, total: Size) -> Run:
        """Checks that two offsets are in order and in range."""
        start, stop = build.cast(start, DType.I64), build.cast(stop, DType.I64)
        stop = build.check(stop, start <= stop, "bounds", "offsets must not decrease, but {1} follows {0}", start, stop)
        return Run(build.bound(start, total + 1), build.bound(stop, total + 1), total)

    @staticmethod
    def of_row(pointers: SSAValue, row: Size, total: Size) -> Run:
        """A row of a compressed matrix, whose pointers must also cover all of its entries."""
        ends = (0, type_of(pointers).shape[0] - 1, row, row + 1)
        first, last, start, stop = (build.cast(build.read(pointers, [at]), DType.I64) for at in ends)
        covers = build.apply("eq", first, 0) & build.apply("eq", last, build.index(total))
        complaint = "the row pointers run from {0} to {1}, not from 0 to the number of entries"
        return Run.between(build.check(start, covers, "bounds", complaint, first, last), stop, total)

    @property
    def length(self) -> Node:
        return build.index(self.stop) - build.index(self.start)

    def fold(self, combiner: str, value: Callable[[Size], Node]) -> Node:
        position = Var(self.total)
        if self.total == 0:
            return build.fold(combiner, position, value(position))
        return build.fold(combiner, position, value(position), self.start, self.stop)
