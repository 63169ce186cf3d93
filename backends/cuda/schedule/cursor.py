"""The place in the program where one nest is being scheduled."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from kcompile.backends.cuda import tuning
from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, TensorType
from kcompile.nests.nest import Nest, Result
from kcompile.nests.scalars import Fold, Var, bounds_in


@dataclass
class Cursor:
    op: Operation
    device: str
    hints: Mapping[str, int]
    deterministic: bool
    arch: int  # as in sm_90
    schedule: Callable[[Cursor, Nest], Sequence[SSAValue]]
    largest_team: int = tuning.LARGEST_TEAM
    settled: set[Size] = field(default_factory=set)  # extents of folds over partial results, which stay whole

    def emit(self, *results: Result) -> Sequence[SSAValue]:
        """Schedules a further nest, to run before this one."""
        return self.schedule(self, Nest(list(results)))

    def insert(self, op: Operation) -> Sequence[SSAValue]:
        assert self.op.parent is not None
        self.op.parent.insert_op_before(op, self.op)
        return op.results

    def temporary(self, dtype: DType, shape: Iterable[Size]) -> TensorType:
        return TensorType.of(dtype, list(shape), self.device)

    def estimate(self, size: Size) -> int:
        return sizes.estimate(size, self.hints)

    def count(self, variables: Iterable[object]) -> int:
        """About how many iterations these loops make together."""
        return math.prod(self.estimate(variable.extent) for variable in variables if isinstance(variable, Var))

    def length(self, fold: Fold) -> int:
        """About how many iterations the fold makes. Rows with loaded starts are taken to share the extent out."""
        if bounds_in(fold.start, fold.stop):
            rows = self.count(frozenset().union(*(bound.free for bound in bounds_in(fold.start))))
            return max(1, self.estimate(fold.variable.extent) // max(rows, 1))
        return max(1, self.estimate(fold.stop - fold.start))
