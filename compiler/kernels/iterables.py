"""What a loop of scalar code runs over without being unrolled: a range, and the views of one that built-ins give."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kcompile.dialects import sizes
from kcompile.kernels import values
from kcompile.kernels.values import Checker, Construct, truth
from kcompile.nests import build


@dataclass(frozen=True)
class Range(Construct):
    DESCRIPTION = "a range"

    start: Any
    stop: Any
    step: Any
    parallel: bool
    item: Callable[[Any], Any] = lambda position: position
    """What a loop's variable is at each step, as when iterating over a tensor."""

    @property
    def known(self) -> range | None:
        limits = (self.start, self.stop, self.step)
        return range(*limits) if values.is_known(limits) else None

    def count(self, checker: Checker) -> Any:
        """How many steps it has; not above 0 if it has none."""
        if self.known is not None:
            return len(self.known)
        low, high, step = self.start, self.stop, self.step
        if isinstance(step, int) and step < 0:
            low, high, step = high, low, -step
        behind = values.operate(checker, ast.FloorDiv, values.operate(checker, ast.Sub, low, high), step)
        return values.operate(checker, ast.Sub, 0, behind)

    def at(self, checker: Checker, position: Any) -> Any:
        """The item after so many steps."""
        distance = values.operate(checker, ast.Mult, position, self.step)
        return self.item(values.operate(checker, ast.Add, self.start, distance))


def _least(first: Any, second: Any) -> Any:
    mine, theirs = (build.as_size(values.scalar(count).node) for count in (first, second))
    if mine is None or theirs is None:
        return values.computed("min", first, second)
    return values.of_size(sizes.minimum(mine, theirs))


def _zipped(checker: Checker, *ranges: Range, strict: bool = False) -> Range:
    counts = [steps.count(checker) for steps in ranges]
    count = functools.reduce(_least, counts)
    for other in counts if strict else ():
        is_equal = truth(values.operate(checker, ast.Eq, other, count))
        checker.require(is_equal, "value", "the arguments of zip differ in length")
    parallel = any(steps.parallel for steps in ranges)
    return Range(0, count, 1, parallel, lambda position: tuple(steps.at(checker, position) for steps in ranges))


def _enumerated(checker: Checker, steps: Range, start: Any = 0) -> Range:
    def item(position: Any) -> tuple[Any, Any]:
        return values.operate(checker, ast.Add, start, position), steps.at(checker, position)

    return Range(0, steps.count(checker), 1, steps.parallel, item)


def _reversed(checker: Checker, steps: Range) -> Range:
    last = values.operate(checker, ast.Sub, steps.count(checker), 1)
    return Range(last, -1, -1, steps.parallel, functools.partial(steps.at, checker))


ON_RANGES: dict[Any, Callable[..., Range]] = {zip: _zipped, enumerate: _enumerated, reversed: _reversed}
