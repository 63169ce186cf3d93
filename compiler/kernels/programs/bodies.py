"""The body of a procedure as a list of statements, which is easier to reverse than a chain of effects.

Statements define placeholders, and all other computation is in nodes over those. A `Loop` runs its body once more than
its condition holds, as `loops.while` does. That last run stores nothing, and reads only what exists.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from xdsl.ir import SSAValue

from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.nests import build
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import TRUE, Carried, Node, bounds_in


@dataclass(frozen=True, eq=False)
class Load:
    result: Carried
    tensor: SSAValue
    coordinates: tuple[Size, ...]
    mask: Node = TRUE

    @property
    def roots(self) -> tuple[Node, ...]:
        return (*bounds_in(*self.coordinates), self.mask)


@dataclass(frozen=True, eq=False)
class Store:
    """One that combines may meet those of other iterations."""

    value: Node
    tensor: SSAValue
    coordinates: tuple[Size, ...]
    mask: Node = TRUE
    combiner: str = "set"

    @property
    def roots(self) -> tuple[Node, ...]:
        return (*bounds_in(*self.coordinates), self.mask, self.value)


class Variable(NamedTuple):
    """What a loop carries: nodes in a procedure, and tensors or numbers on the host."""

    start: Any
    inside: Any
    next: Any
    final: Any


@dataclass(frozen=True, eq=False)
class Loop:
    condition: Node
    variables: Sequence[Variable]
    body: Sequence[Statement]
    is_open: bool = False

    @property
    def roots(self) -> tuple[Node, ...]:
        """What it needs before it starts."""
        return tuple(variable.start for variable in self.variables)

    @property
    def defined(self) -> list[Node]:
        """The placeholders that have a value for each run of the body."""
        return [*(variable.inside for variable in self.variables), *defined_by(self.body)]


Statement: TypeAlias = Load | Store | Loop


def carrying(start: Node, inside: Node, next: Node) -> Variable:
    return Variable(start, inside, next, Carried.new(inside.dtype))


def counting(count: Node, guard: Node = TRUE) -> tuple[Variable, Variable]:
    """The variables of a loop of `count` trips: whether it runs, and how many trips it has made."""
    running, trips = Carried.new(DType.BOOL), Carried.new(DType.I64)
    return (
        carrying(guard & (count > 0), running, trips + 1 < count),
        carrying(build.constant(0, DType.I64), trips, trips + 1),
    )


def defined_by(body: Sequence[Statement]) -> Iterator[Node]:
    for statement in body:
        if isinstance(statement, Load):
            yield statement.result
        elif isinstance(statement, Loop):
            yield from (variable.final for variable in statement.variables)


def statements_in(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from statements_in(statement.body)


def roots_in(body: Sequence[Statement]) -> Iterator[Node]:
    for statement in statements_in(body):
        yield from statement.roots
        if isinstance(statement, Loop):
            yield from (statement.condition, *(variable.next for variable in statement.variables))


def rewritten(body: Sequence[Statement], rewrite: Rewrite) -> list[Statement]:
    def new(old: Statement) -> Statement:
        if isinstance(old, Loop):
            variables = [each._replace(start=rewrite(each.start), next=rewrite(each.next)) for each in old.variables]
            return Loop(rewrite(old.condition), variables, rewritten(old.body, rewrite), old.is_open)
        moved = replace(old, coordinates=tuple(map(rewrite.size, old.coordinates)), mask=rewrite(old.mask))
        return replace(moved, value=rewrite(moved.value)) if isinstance(moved, Store) else moved

    return list(map(new, body))


def pruned(body: Sequence[Statement], live: set[Any]) -> list[Statement]:
    """What it takes to make the `live` tensors. `live` gains the other tensors and the placeholders that this needs."""
    while True:
        count = len(live)
        kept = _live_statements(body, live)
        if len(live) == count:
            return kept


def _live_statements(body: Sequence[Statement], live: set[Any]) -> list[Statement]:
    kept: list[Statement] = []
    for statement in reversed(body):
        if isinstance(statement, Loop):
            variables = [each for each in statement.variables if each.final in live or each.inside in live]
            live.update(*(each.next.free for each in variables))
            statement = replace(statement, variables=variables, body=_live_statements(statement.body, live))
            if not variables and not statement.body:
                continue
            live.update(statement.condition.free)
        elif (statement.result if isinstance(statement, Load) else statement.tensor) in live:
            live.add(statement.tensor)
        else:
            continue
        live.update(*(root.free for root in statement.roots))
        kept.append(statement)
    return kept[::-1]
