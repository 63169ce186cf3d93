"""Branches whose arms cannot be merged: one returns None, say, or prints, or picks another function.

The function is then traced once for each path through them, and once up to each of their tests. A call runs a test's
program, and then the program of the path that it has chosen, from the start. Tests change nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Program = TypeVar("Program")


class Undecided(BaseException):
    """The trace has come to a test on data that its path does not answer."""

    def __init__(self, condition: Any) -> None:
        self.condition = condition


@dataclass(frozen=True)
class Fork(Generic[Program]):
    test: Program
    then: Program | Fork[Program]
    otherwise: Program | Fork[Program]


def programs(tree: Program | Fork[Program]) -> Iterator[Program]:
    if isinstance(tree, Fork):
        for part in (tree.test, tree.then, tree.otherwise):
            yield from programs(part)
    else:
        yield tree


def joined(tree: Program | Fork[Program], build: Callable[[Program], Callable[..., Any]]) -> Callable[..., Any]:
    """One variant from those that `build` makes of the programs."""
    if not isinstance(tree, Fork):
        return build(tree)
    test, then, otherwise = build(tree.test), joined(tree.then, build), joined(tree.otherwise, build)

    def variant(args: tuple[Any, ...], kwargs: dict[str, Any], miss: Any) -> Any:
        holds = test(args, kwargs, miss)
        return miss if holds is miss else (then if holds else otherwise)(args, kwargs, miss)

    return variant
