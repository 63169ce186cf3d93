"""Iterators over what has a length, as plain data: a loop over one can be rolled, and a trace can stop inside it."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kcompile.python.frames import machine
from kcompile.python.stand_ins import Range
from kcompile.trace.recorder import active
from kcompile.trace.symbols import is_unbacked


@dataclass(eq=False)
class Steps:
    """A sequence that a loop can take by index.

    kind         parts
    "items"      a list, a tuple, a string or a range
    "rows"       a tensor, and a dimension
    "reversed"   steps
    "enumerate"  steps, and the first count
    "zip"        steps for each member of an item
    """

    kind: str
    parts: tuple[Any, ...]

    def count(self) -> Any:
        first = self.parts[0]
        if self.kind == "items":
            return length(first) if type(first) is Range else machine().call(raw_length, first)
        if self.kind == "rows":
            return first.size(self.parts[1])
        return functools.reduce(torch.sym_min, (part.count() for part in self.parts if type(part) is Steps))

    def item(self, index: Any) -> Any:
        first, kind = self.parts[0], self.kind
        if kind == "items" and type(first) in (range, Range):
            is_natural = (
                not is_unbacked(first.step) and first.step < 0 and not is_unbacked(first.stop) and first.stop >= -1
            )
            return position(first.start + index * first.step) if is_natural else first.start + index * first.step
        if kind == "items":
            return machine().call(raw_item, first, index)
        if kind == "rows":
            return machine().call(Tensor.select, first, self.parts[1], index)
        if kind == "reversed":
            return first.item(position(first.count() - 1 - index))
        if kind == "enumerate":
            return index + self.parts[1], first.item(index)
        return tuple(part.item(index) for part in self.parts)

    def leaves(self) -> list[Steps]:
        inner = [leaf for part in self.parts if type(part) is Steps for leaf in part.leaves()]
        return inner or [self]

    @property
    def takes_symbols(self) -> bool:
        return all(isinstance(leaf.parts[0], (range, Range, Tensor)) for leaf in self.leaves())


@dataclass(eq=False)
class Cursor:
    steps: Steps
    index: Any = 0
    is_private: bool = False  # only one `for` can see it
    scope: Any = None  # of the trace, where it was made

    def __iter__(self) -> Cursor:
        return self

    def __next__(self) -> Any:
        return machine().call(step, self)


def step(cursor: Cursor) -> Any:
    if cursor.index >= cursor.steps.count():
        raise StopIteration
    cursor.index += 1
    return cursor.steps.item(cursor.index - 1)


def raw_length(items: Any) -> int:
    """As a subclass's own iterator has it."""
    return next(kind for kind in (list, tuple, type(items)) if isinstance(items, kind)).__len__(items)


def raw_item(items: Any, index: int) -> Any:
    return next(kind for kind in (list, tuple, type(items)) if isinstance(items, kind)).__getitem__(items, index)


def length(numbers: Range) -> Any:
    step = operator.index(numbers.step)
    span = numbers.stop - numbers.start if step > 0 else numbers.start - numbers.stop
    count = (span + abs(step) - 1) // abs(step)
    return torch.sym_max(count, 0) if is_unbacked(count) else count if count > 0 else 0


def position(number: Any) -> Any:
    """A number that is known not to be negative."""
    return active().bound(number) if is_unbacked(number) else number
