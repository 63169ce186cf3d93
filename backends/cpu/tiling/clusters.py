"""Which stages of a block share their tiles, and the order in which the block then runs.

Stages are taken from the last to the first, and each joins its readers, the earliest first. So a stage runs as late
as it can, and its rows need no memory if all its readers are with it. Two clusters join only if one reads the other
row by row, and nothing has to run between them. A sum over the rows that is then left alone, such as a weight's
gradient, joins a cluster that reads the same rows.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from kcompile.backends.cpu import tuning
from kcompile.backends.cpu.tiling.stages import Stage
from kcompile.dialects import host, launches, loops, sizes
from kcompile.dialects.queries import captured, sizes_in
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import TensorType


@dataclass(eq=False)
class _Cluster:
    positions: list[int]
    readers: dict[_Cluster, bool] = field(default_factory=dict)
    """What must run after it, and whether that could run in the same tiles instead."""
    sources: dict[_Cluster, None] = field(default_factory=dict)
    own: int = 0
    later: int = 0
    """A bit for each op of the cluster, and one for each op that depends on it in any way."""

    def precede(self, reader: _Cluster, is_in_step: bool) -> None:
        self.readers[reader] = is_in_step and self.readers.get(reader, True)
        reader.sources[self] = None


def _is_barrier(op: Operation) -> bool:
    """Whether later ops may rely on it without reading its results: it checks something, or gives a size its value."""
    if isinstance(op, host.CallOp) and not op.effect:
        types = [value.type for value in op.operands if isinstance(value.type, TensorType)]
        known = sizes.symbols(size for type in types for size in (*type.shape, *type.strides))
        return not set(sizes.symbols(sizes_in(op))) <= set(known)
    return not isinstance(op, loops.KernelOp | launches.ViewOp)


class _Graph:
    def __init__(self, ops: Sequence[Operation], stages: Mapping[Operation, Stage]) -> None:
        self.of = {op: _Cluster([position], own=1 << position) for position, op in enumerate(ops)}
        self.ops = ops
        barrier = None
        for op, cluster in self.of.items():
            stage = stages.get(op)
            for value, is_in_step in (stage.reads if stage else dict.fromkeys(captured(op), False)).items():
                if isinstance(source := value.owner, Operation) and source in self.of:
                    made = stages.get(source)
                    fits = bool(made and stage and made.extent == stage.extent and value not in made.totals)
                    self.of[source].precede(cluster, is_in_step and fits)
            if barrier is not None:
                barrier.precede(cluster, False)
            barrier = cluster if _is_barrier(op) else barrier
        for cluster in reversed(self.of.values()):
            for reader in cluster.readers:
                cluster.later |= reader.own | reader.later
        self.clusters = dict.fromkeys(self.of.values())

    def may_join(self, first: _Cluster, second: _Cluster) -> bool:
        if first is second or len(first.positions) + len(second.positions) > tuning.MOST_STAGES:
            return False
        if second.later & first.own or not first.readers.get(second, True):
            return False
        return not any(reader.later & second.own for reader in first.readers)

    def try_to_join(self, first: _Cluster, second: _Cluster) -> None:
        if not self.may_join(first, second):
            return
        del self.clusters[first]
        if second in first.readers:
            del first.readers[second], second.sources[first]
        for reader, is_in_step in first.readers.items():
            del reader.sources[first]
            second.precede(reader, is_in_step)
        for source in first.sources:
            source.precede(second, source.readers.pop(first))
        self.of.update((self.ops[position], second) for position in first.positions)
        second.positions = sorted(first.positions + second.positions)
        second.own |= first.own
        second.later = (first.later | second.later) & ~second.own
        for cluster in self.clusters:
            if cluster.later & second.own:
                cluster.later |= second.own | second.later

    def in_order(self) -> list[list[Operation]]:
        """Each cluster stands where its last op stood, and what depends on it waits for it."""
        waiting = {cluster: len(cluster.sources) for cluster in self.clusters}
        ready = [cluster.positions[-1] for cluster, count in waiting.items() if not count]
        heapq.heapify(ready)
        order = []
        while ready:
            cluster = self.of[self.ops[heapq.heappop(ready)]]
            order.append([self.ops[position] for position in cluster.positions])
            for reader in cluster.readers:
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, reader.positions[-1])
        assert len(order) == len(self.clusters), "clusters wait for each other"
        return order


def clustered(ops: Sequence[Operation], stages: Mapping[Operation, Stage]) -> list[list[Operation]]:
    graph = _Graph(ops, stages)
    readers = {op: [ops[each.positions[0]] for each, fits in graph.of[op].readers.items() if fits] for op in stages}
    for op in reversed(ops):
        for reader in readers.get(op, ()):
            graph.try_to_join(graph.of[op], graph.of[reader])
    sharers: dict[tuple[SSAValue, Size], list[Operation]] = {}
    for op in (op for op in ops if op in stages):
        for value in (value for value, is_in_step in stages[op].reads.items() if is_in_step):
            sharers.setdefault((value, stages[op].extent), []).append(op)
    for pair in (pair for found in sharers.values() for pair in itertools.pairwise(found)):
        if any(len(stages[op].totals) == len(op.results) and len(graph.of[op].positions) == 1 for op in pair):
            graph.try_to_join(*(graph.of[op] for op in pair))
    return graph.in_order()
