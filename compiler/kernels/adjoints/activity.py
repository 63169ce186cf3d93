"""Which values are *active*: they vary with the inputs, and the outputs vary with them. Only those get a cotangent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xdsl.ir import SSAValue

from kcompile.dialects.types import dtype_of
from kcompile.kernels.programs import bodies
from kcompile.kernels.programs.bodies import Load, Loop, Variable
from kcompile.kernels.programs.steps import Launch, Procedure, Repeat, Step, is_tensor, steps_in
from kcompile.nests.scalars import Apply, Final, Fold, Node, Read, While


def _is_float(vertex: Any) -> bool:
    return vertex.dtype.is_float if isinstance(vertex, Node) else is_tensor(vertex) and dtype_of(vertex).is_float


def _operands(vertex: Any) -> Sequence[Any]:
    if isinstance(vertex, Read):
        return [vertex.tensor]
    if isinstance(vertex, Final):
        return [vertex.loop.carried[vertex.position]]
    return vertex.operands if isinstance(vertex, Apply | Fold) else ()


def _reached(roots: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]) -> dict[Any, None]:
    found: dict[Any, None] = {}
    pending = list(roots)
    while pending:
        if (vertex := pending.pop()) not in found and _is_float(vertex):
            found[vertex] = None
            pending += neighbours(vertex)
    return found


class Activity:
    """Holds tensors and nodes. A placeholder that is defined in several places is active if it is in one of them."""

    def __init__(self, steps: Sequence[Step], inputs: Iterable[SSAValue], outputs: Iterable[SSAValue]) -> None:
        self._sources: dict[Any, list[Any]] = defaultdict(list)
        for step in steps_in(steps):
            self._add(step)
        readers: dict[Any, list[Any]] = defaultdict(list)

        def sources(vertex: Any) -> Sequence[Any]:
            found = [*self._sources.get(vertex, ()), *_operands(vertex)]
            for source in found:
                readers[source].append(vertex)
            return found

        useful = _reached(outputs, sources)
        active = _reached(filter(useful.__contains__, inputs), readers.__getitem__)
        self._known = {vertex: vertex in active for vertex in useful}
        self.tensors = list(filter(is_tensor, active))

    def __contains__(self, vertex: Any) -> bool:
        """A node that has been made since is active if an operand is."""
        if vertex not in self._known:
            self._known[vertex] = _is_float(vertex) and any(map(self.__contains__, _operands(vertex)))
        return self._known[vertex]

    def _add(self, step: Step) -> None:
        sources = self._sources
        if isinstance(step, Launch):
            for output, result in zip(step.outputs, step.nest.results, strict=True):
                sources[output] += [result.init, *(update.value for update in result.updates)]
            for node in step.nest.nodes():
                if isinstance(node, While):
                    for inside, *values in zip(node.carried, node.starts, node.nexts, strict=True):
                        sources[inside] += values
        elif isinstance(step, Repeat):
            self._carry(step.variables)
        elif isinstance(step, Procedure):
            for output, start in step.starts.items():
                sources[output].append(start)
            for statement in bodies.statements_in(step.body):
                if isinstance(statement, Loop):
                    self._carry(statement.variables)
                elif isinstance(statement, Load):
                    sources[statement.result].append(statement.tensor)
                else:
                    sources[statement.tensor].append(statement.value)

    def _carry(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            self._sources[variable.inside] += [variable.start, variable.next]
            self._sources[variable.final].append(variable.inside)
