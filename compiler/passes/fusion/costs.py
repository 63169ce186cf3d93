"""What computing a map again costs, against storing it. The unit is that of the target's `Costs`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from kcompile.backend import Costs
from kcompile.dialects import sizes
from kcompile.dialects.primitives import PRIMITIVES
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import TensorType, type_of
from kcompile.nests.nest import Update
from kcompile.nests.scalars import Apply, Fold, Node, NonNegative, Read, Var, While, bounds_in, walk

# The size seen first says little about the sizes to come, so a symbol counts as at least this.
_LEAST_SYMBOL = 256
_WHILE_TRIPS = 16  # A bisection of 65,536 entries.
_LARGEST_CONE = 48  # Past this many tensors a map's cost is one total, which keeps the time to compile linear.


class Nesting(NamedTuple):
    """Where a node stands: in these loops of an update, inside these folds, and chosen where these are at least 0."""

    loops: tuple[Var, ...]
    folds: tuple[Fold, ...] = ()
    conditions: tuple[Size, ...] = ()

    def of_operands(self, node: Node) -> list[tuple[Node, Nesting]]:
        uses = [self] * len(node.operands)
        if isinstance(node, Fold):
            uses[-1] = self._replace(folds=(*self.folds, node))
        elif isinstance(node, Apply) and node.function == "select" and isinstance(node.operands[0], NonNegative):
            margin = node.operands[0].size
            uses[1:] = (self._replace(conditions=(*self.conditions, side)) for side in (margin, -margin - 1))
        return list(zip(node.operands, uses, strict=True))


class Cost(NamedTuple):
    """Of one element of a map, with all the maps that it reads inlined."""

    arithmetic: float = 0
    memory: float = 0
    reads: float = 0
    nodes: float = 0
    """About how long its code is."""
    folds: float = 0
    gathers: float = 0
    """Those of the reads that are no cheaper for finding their element in the cache."""

    def scaled(self, share: float, copies: int) -> Cost:
        if share == copies == 1:
            return self
        arithmetic, memory, reads, nodes, folds, gathers = self
        return Cost(arithmetic * share, memory * share, reads * share, nodes * copies, folds, gathers * share)


def _total(costs: Iterable[Cost]) -> Cost:
    # Long chains of stencils grow without end; past the cap, the answer is the same.
    return Cost(*(min(sum(parts), 1e9) for parts in zip(*costs, strict=True)))


class Estimator:
    def __init__(self, hints: Mapping[str, int], machine: Costs) -> None:
        self.machine = machine
        self.hints = {name: max(hint, _LEAST_SYMBOL) if hint > 64 else hint for name, hint in hints.items()}
        self.of_maps: dict[SSAValue, Cost] = {}
        self._cones: dict[SSAValue, dict[object, Cost]] = {}
        """What each tensor behind a map adds to its cost, so that one reached along two paths counts once."""
        self._counts: dict[Size, int] = {}

    def count(self, size: Size) -> int:
        if size not in self._counts:
            self._counts[size] = max(sizes.estimate(size, self.hints), 1)
        return self._counts[size]

    def iterations(self, variables: Iterable[object]) -> int:
        return math.prod(self.count(variable.extent) for variable in variables if isinstance(variable, Var))

    def trips(self, fold: Fold) -> float:
        """A ragged fold shares its extent among all the rows that its limits depend on."""
        rows = self.iterations(sizes.free(fold.start) | sizes.free(fold.stop))
        return max(self.count(fold.variable.extent) / rows, 1)

    def element(self, type: TensorType) -> float:
        """Of moving one element of a stored tensor."""
        is_cached = self.count(type.numel) * type.dtype.itemsize <= self.machine.cache_bytes
        return type.dtype.itemsize * (self.machine.cached_byte if is_cached else self.machine.streamed_byte)

    def is_gather(self, read: Read) -> bool:
        """Whether neighbouring elements of the reader are not neighbours in what it reads."""
        type = type_of(read.tensor)
        varying = [
            (self.count(stride), at) for at, stride in zip(read.coordinates, type.strides, strict=True) if at != 0
        ]
        return bool(varying) and bool(bounds_in(min(varying, key=lambda pair: pair[0])[1]))

    def add_map(self, value: SSAValue, update: Update) -> None:
        cone = self._cone(value, update)
        self.of_maps[value] = _total(cone.values())
        self._cones[value] = cone if len(cone) <= _LARGEST_CONE else {value: self.of_maps[value]}

    def work(self, update: Update) -> float:
        """Of running the whole update, with all the maps that it reads inlined."""
        cost = _total(self._cone(update, update).values())
        return self.iterations(update.loops) * (cost.arithmetic + cost.memory)

    def _cone(self, value: object, update: Update) -> dict[object, Cost]:
        nodes = walk(update.value)
        trips = {node.variable: self.trips(node) for node in nodes if isinstance(node, Fold)}
        elements = self.iterations(update.loops)
        repeats = _WHILE_TRIPS if any(isinstance(node, While) for node in nodes) else 1
        arithmetic = 0.0
        reads: dict[tuple[SSAValue, bool], list[float]] = {}
        for node in nodes:
            if isinstance(node, Apply | Read | Fold):
                share = self._times(node, trips) / elements
                if isinstance(node, Read):
                    reads.setdefault((node.tensor, self.is_gather(node)), []).append(share)
                else:
                    cost = trips[node.variable] if isinstance(node, Fold) else PRIMITIVES[node.function].cost * repeats
                    arithmetic += share * cost
        cone: dict[object, Cost] = {value: Cost(arithmetic, nodes=len(nodes), folds=len(trips))}
        for (tensor, is_gather), shares in reads.items():
            if is_gather or tensor not in self.of_maps:
                moved = self.machine.gather * sum(shares) if is_gather else self.element(type_of(tensor)) * max(shares)
                cone[value if is_gather else None, tensor] = Cost(
                    memory=moved, reads=sum(shares), gathers=is_gather * sum(shares)
                )
                continue
            share, copies = sum(shares), len(shares)
            for key, part in self._cones[tensor].items():
                part = part.scaled(share, copies)
                if cone.setdefault(key, part) < part:
                    cone[key] = part
        return cone

    def _times(self, node: Node, trips: Mapping[Var, float]) -> float:
        variables = [variable for variable in node.free if isinstance(variable, Var)]
        return math.prod(trips.get(variable) or self.count(variable.extent) for variable in variables)

    def evaluations(self, read: Read, around: Nesting) -> float:
        """How often a read runs once it is hoisted as far as it can be."""
        loops, folds, conditions = around
        needed, total = set(read.free), 1.0
        is_ragged = False
        for fold in reversed(folds):
            if fold.variable in needed:
                needed = needed - {fold.variable} | fold.free
                total, is_ragged = total * self.trips(fold), is_ragged or fold.is_ragged
        depth = max((depth + 1 for depth, loop in enumerate(loops) if loop in needed), default=0)
        total *= math.prod(self.chosen(loop, conditions) for loop in loops[:depth])
        if is_ragged and depth == len(loops) > 1 and loops[-1] not in read.free:
            # The innermost loop becomes the lanes of a vector, around the fold.
            total /= min(self.count(loops[-1].extent), self.machine.widest_row)
        return total

    def chosen(self, loop: Var, conditions: Sequence[Size]) -> int:
        """How many iterations meet the conditions: a piece of a concatenation gets a loop of its own."""
        start, stop = 0, self.count(loop.extent)
        for margin in (margin for margin in conditions if sizes.free(margin) == {loop} and not bounds_in(margin)):
            slope, at_zero = sizes.slope(margin, loop), sizes.estimate(margin, self.hints)
            start = max(start, -at_zero) if slope == 1 else start
            stop = min(stop, at_zero + 1) if slope == -1 else stop
        return max(stop - start, 1)
