"""Asks for gathered and scattered rows some iterations early: the processor cannot guess where they are."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from xdsl.ir import Block, SSAValue

from kcompile.backends.cpu import tuning
from kcompile.dialects import sizes
from kcompile.dialects.types import TensorType, type_of
from kcompile.nests import build
from kcompile.nests.nest import Nest
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import (
    TRUE,
    Apply,
    Bound,
    Constant,
    Coordinate,
    Fold,
    Index,
    Node,
    NonNegative,
    Read,
    Var,
    bounds_in,
    walk,
)
from kcompile.nests.writer import Prefetch


class _Ahead(Rewrite):
    """The same address in a later iteration, which raises nothing: that iteration will."""

    def _rebuild(self, node: Node) -> Node:
        if isinstance(node, Bound):
            at = build.bound(self(node.value), node.size, "clamp")
            return at.bound if isinstance(at, Coordinate) else build.index(at)
        return super()._rebuild(node)


def _further(read: Read, elements: sizes.Size) -> Iterator[Read]:
    """So much further on in memory. A prefetch may point anywhere, so one coordinate can take the whole distance."""
    strides, at = type_of(read.tensor).strides, list(read.coordinates)
    if 1 in strides:
        at[strides.index(1)] += elements
        ahead = build.read(read.tensor, at)
        assert isinstance(ahead, Read)
        yield ahead


def _one_for_each_line(reads: Sequence[Read]) -> Iterator[Read]:
    """Of each tensor, reads that lie in different cache lines of one row. Rows that are further apart are taken to be
    those of a stencil, which an earlier iteration has read. A read with a mask may point at no page at all, and so is
    taken only for want of another.
    """
    found: dict[SSAValue, list[sizes.Size]] = {}
    for read in sorted(reads, key=lambda read: read.mask is not TRUE):
        type, taken = type_of(read.tensor), found.setdefault(read.tensor, [])
        gaps = [type.offset(read.coordinates) - other for other in taken]
        is_apart = all(isinstance(gap, int) and 64 <= abs(gap) * type.dtype.itemsize < tuning.PAGE for gap in gaps)
        if is_apart and len(taken) < tuning.MOST_PIECES:
            taken.append(type.offset(read.coordinates))
            yield read


def _own(variable: Var, roots: Sequence[Node]) -> list[Node]:
    """Without what lies in earlier folds, whose variables may have the same name."""
    inside, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in inside and variable in node.free:
            inside.add(node)
            pending += node.operands
    return [node for node in walk(*roots) if node in inside]


class Prefetcher:
    def __init__(self, nest: Nest, hints: Mapping[str, int]) -> None:
        self.hints = hints
        self.loops = {loop for update in nest.updates for loop in update.loops}
        self.inside: dict[Var, set[Var]] = {}
        for update in nest.updates:
            for depth, loop in enumerate(update.loops):
                self.inside.setdefault(loop, set()).update(update.loops[depth + 1 :])
        self.rows_asked_for: set[Read] = set()
        self.has_rows = len(self.loops) > 1 or any(isinstance(node, Fold) for node in nest.nodes())
        # A scatter's destination is looked at as if it were read, from a tensor that stands in for the result.
        self.results = Block(arg_types=[result.type for result in nest.results]).args
        self.scattered = [
            (update.loops, build.read(stand_in, update.coordinates))
            for stand_in, result in zip(self.results, nest.results, strict=True)
            for update in result.updates
            if update.is_scatter
        ]

    def __call__(self, variable: Var, roots: Sequence[Node]) -> Iterator[Prefetch]:
        for kind in (self.next_row, self.gathered_rows, self.streams):
            for read in kind(variable, roots):
                is_result = read.tensor in self.results
                yield Prefetch(self.results.index(read.tensor) if is_result else read.tensor, read.coordinates)

    def streams(self, variable: Var, roots: Sequence[Node]) -> Iterator[Read]:
        """The processor's own prefetching stops at each page's end. This makes column sums 1.8 times as fast."""
        nodes = walk(*roots)
        if self.inside.get(variable) or any(isinstance(node, Fold) for node in nodes):
            return
        reads = [node for node in reversed(nodes) if isinstance(node, Read) and variable in node.free]
        for read in _one_for_each_line(reads):
            type = type_of(read.tensor)
            if self.bytes_of(type) < 4 * tuning.SMALLEST_TENSOR or bounds_in(*read.coordinates):
                continue
            offset = type.offset(read.coordinates)
            if (jump := self.jump(read, variable)) is not None:
                yield from _further(read, tuning.JUMPS_AHEAD * jump)
                continue
            # Down a column, each iteration is in a stream of its own.
            for loop, distance in (
                (variable, tuning.STREAM_AHEAD),
                *((loop, tuning.COLUMN_AHEAD) for loop in self.inside),
            ):
                if sizes.slope(offset, loop) == 1:
                    yield from _further(read, distance // type.dtype.itemsize)
                    break

    def jump(self, read: Read, variable: Var) -> sizes.Size | None:
        """How far the next row is, if rows are short and far apart, as in a transposed view of heads."""
        type, outer = type_of(read.tensor), [loop for loop in self.inside if variable in self.inside[loop]]
        offset = type.offset(read.coordinates)
        if not outer or read.mask is not TRUE or sizes.slope(offset, variable) != 1:
            return None
        first = dict.fromkeys(read.free, 0)
        jump = Rewrite({**first, outer[-1]: 1}).size(offset) - Rewrite(first).size(offset)
        row, gap = (sizes.estimate(size, self.hints) * type.dtype.itemsize for size in (variable.extent, jump))
        return jump if row <= tuning.SHORT_ROW < gap else None

    def bytes_of(self, type: TensorType) -> float:
        """A size that changes may grow, and prefetching a small tensor costs little."""
        return type.numel * type.dtype.itemsize if isinstance(type.numel, int) else math.inf

    def next_row(self, variable: Var, roots: Sequence[Node]) -> Iterator[Read]:
        """A later pass over a row finds it in the cache and leaves the memory idle: time to fetch the next row."""
        earlier = [node for node in walk(*roots) if isinstance(node, Fold) and node.variable is variable]
        for read in dict.fromkeys(node for node in walk(*earlier) if isinstance(node, Read)):
            type, outer = type_of(read.tensor), [loop for loop in self.inside if loop in read.free - {variable}]
            offset = type.offset(read.coordinates)
            is_large = self.bytes_of(type) >= 4 * tuning.SMALLEST_TENSOR
            is_own = outer and read.free <= {*self.inside, variable} and read.operands == (TRUE,)
            if is_own and is_large and sizes.slope(offset, variable) == 1:
                row_bytes = sizes.estimate(variable.extent, self.hints) * type.dtype.itemsize
                step = sizes.slope(offset, outer[-1])
                if step is not None and row_bytes <= tuning.SMALLEST_TENSOR // 4 and read not in self.rows_asked_for:
                    self.rows_asked_for.add(read)
                    yield from _further(read, step * max(tuning.ROWS_AHEAD_BYTES // max(row_bytes, 1), 1))

    def gathered_rows(self, variable: Var, roots: Sequence[Node]) -> Iterator[Read]:
        if not self.has_rows:
            return
        nodes = _own(variable, roots)
        inner = {node.variable for node in nodes if isinstance(node, Fold)} | self.inside.get(variable, set())
        nodes += [
            read for around, read in self.scattered if variable in around and {TRUE, *roots} >= set(read.operands)
        ]
        gathers = [node for node in nodes if isinstance(node, Read) and self.is_worth_it(node, variable, inner)]
        rows = [read for read in gathers if not bounds_in(*read.coordinates[-1:])]
        if not rows:
            return
        # A read that another one's address needs is fetched twice as early.
        early = {node for read in rows for node in walk(*read.operands)}
        seen: set[Node] = set()
        for read in gathers:
            later = self.later(read, variable, tuning.DISTANCE * (2 if read in early else 1))
            if not later:
                continue
            type, along = type_of(read.tensor), [loop for loop in inner if loop in read.free]
            step = 64 // type.dtype.itemsize
            first = _Ahead({**later, **dict.fromkeys(along, 0)})
            *row, column = map(first.size, read.coordinates)
            span = sizes.estimate(sizes.product(loop.extent for loop in along), self.hints)
            for line in range(min(-(-span // step), tuning.MOST_LINES)):
                # A prefetch may point anywhere, so a row is walked through its last coordinate.
                ahead = build.read(read.tensor, [*row, column + line * step])
                if isinstance(ahead, Read) and ahead not in seen:
                    seen.add(ahead)
                    yield ahead

    def later(self, read: Read, variable: Var, distance: int) -> dict[Var, sizes.Size]:
        """The iteration about `distance` ahead. A short loop gets there by a step of the loop around it."""
        trips = max(sizes.estimate(variable.extent, self.hints), 1)
        if trips < 8 * tuning.DISTANCE and isinstance(variable.extent, int):
            keys = {loop for bound in bounds_in(*read.coordinates) for loop in bound.free}
            around = [loop for loop in self.inside if loop in keys - {variable}]
            if not around:
                return {}
            variable, distance = around[-1], -(-distance // trips)
        return {variable: sizes.minimum(variable + distance, variable.extent - 1)}

    def is_worth_it(self, read: Read, variable: Var, inner: set[Var]) -> bool:
        type, bounds = type_of(read.tensor), bounds_in(*read.coordinates)
        if not any(variable in bound.free for bound in bounds) or any(bound.free & inner for bound in bounds):
            return False
        address = walk(*bounds)
        is_plain = all(isinstance(node, Read | Bound | Apply | Constant | Index | NonNegative) for node in address)
        is_unmasked = all(node.mask is TRUE for node in address if isinstance(node, Bound))
        # Finding a single number early costs as much as reading it, so that is not done on the chance of growth.
        known_bytes = sizes.estimate(type.numel, self.hints) * type.dtype.itemsize
        is_single = bounds_in(*read.coordinates[-1:])
        is_large = (
            known_bytes >= 2 * tuning.SMALLEST_TENSOR if is_single else self.bytes_of(type) >= tuning.SMALLEST_TENSOR
        )
        return (
            is_plain and is_unmasked and is_large and type.strides[-1] == 1 and len(address) <= tuning.LONGEST_ADDRESS
        )
