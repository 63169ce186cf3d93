"""Recognises a variable that a loop only accumulates into, so that its iterations may run in any order."""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

from kcompile.dialects import primitives
from kcompile.nests import build
from kcompile.nests.scalars import FALSE, TRUE, Apply, Node

_COMBINERS = {"add": "add", "sub": "add", "mul": "mul", "max": "max", "min": "min", "or": "max", "and": "min"}
_FLAGS: dict[Node, str] = {TRUE: "max", FALSE: "min"}  # `found = True` accumulates too
_KEEPS_THE_GREATER = {"gt": True, "ge": True, "lt": False, "le": False}


class Increment(NamedTuple):
    combiner: str
    term: Node


def increment(new: Node, old: Node, carried: Set[Node]) -> Increment | None:
    """How `new` comes from `old`, if by combining it with a term that needs nothing `carried`."""
    combiner = _combiner(new, old)
    term = combiner and _term(new, old, combiner, carried, {})
    return Increment(combiner, term) if combiner and term else None


def _combiner(new: Node, old: Node) -> str | None:
    while isinstance(new, Apply):
        if new.function != "select":
            return _COMBINERS.get(new.function)
        if record := _record(new, old):
            return record[0]
        if flag := next((side for side in new.operands[1:] if side in _FLAGS), None):
            return _FLAGS[flag]
        new = next((side for side in new.operands[1:] if side is not old and old in side.free), old)
    return None


def _record(node: Apply, old: Node) -> tuple[str, Node, Node] | None:
    """`if x > best: best = x` as a combiner, `best` and `x`."""
    condition, challenger, holder = node.operands
    if not isinstance(condition, Apply) or condition.function not in _KEEPS_THE_GREATER or old not in holder.free:
        return None
    if condition.operands not in ((challenger, holder), (holder, challenger)):
        return None
    is_greater = _KEEPS_THE_GREATER[condition.function] == (condition.operands[0] is challenger)
    return "max" if is_greater else "min", holder, challenger


def _term(new: Node, old: Node, combiner: str, carried: Set[Node], done: dict[Node, Node | None]) -> Node | None:
    identity = build.constant(primitives.identity(combiner, old.dtype), old.dtype)

    def of(node: Node) -> Node | None:
        if node not in done:
            done[node] = _term(node, old, combiner, carried, done)
        return done[node]

    def combined(rest: Node, term: Node) -> Node | None:
        earlier = of(rest) if term.free.isdisjoint(carried) else None
        return earlier and (term if earlier is identity else build.apply(combiner, earlier, term))

    if new is old:
        return identity
    if not isinstance(new, Apply):
        return new if _FLAGS.get(new) == combiner else None
    if new.function == "select":
        condition, *sides = new.operands
        if (record := _record(new, old)) and record[0] == combiner:
            # A comparison with NaN is false, so NaN never takes the record.
            return combined(record[1], build.select(build.apply("eq", record[2], record[2]), record[2], identity))
        then, otherwise = map(of, sides) if condition.free.isdisjoint(carried) else (None, None)
        return then and otherwise and build.select(condition, then, otherwise)
    if _COMBINERS.get(new.function) != combiner:
        return None
    left, right = new.operands
    if new.function == "sub":
        return combined(left, -right)
    return combined(left, right) or combined(right, left)
