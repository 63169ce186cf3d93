"""What a function's sizes and numbers were each time it was compiled. One that has changed becomes a symbol."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from typing import Any


class Boldness(enum.IntEnum):
    """Which sizes of the arguments are symbols before they have been seen to change."""

    NONE = 0
    COUNTS = 1  # integers, leading dimensions and the sizes of indices: once sizes have twice forced a compilation
    ALL = 2  # but for short trailing dimensions, such as the 3 of a point: `dynamic=True`


def number_key(path: str, kind: type) -> Hashable:
    return path, kind


def extent_key(path: str, rank: int, what: str, dim: int) -> Hashable:
    return path, rank, what, dim


class History:
    def __init__(self, is_dynamic: bool = False) -> None:
        self.boldness = Boldness.ALL if is_dynamic else Boldness.NONE
        self.catches_errors = False  # a `try` has been seen to matter, so the ops inside one that may fail run in eager
        self.typical: dict[str, int] = {}  # the values that named sizes are traced with
        # The sizes to take for changing in the first compilation. None while the trace may still find some.
        self.counts: frozenset[int] | None = frozenset() if is_dynamic else None
        self._past: dict[Hashable, tuple[Any, ...]] = {}
        self._present: dict[Hashable, Any] = {}
        self._misses_on_sizes = 0

    def note(self, key: Hashable, value: Any = None) -> tuple[Any, ...] | None:
        """All the values of `key`, this one last, if they differ. Keys with equal values have always been equal."""
        self._present[key] = value
        values = (*self._past.get(key, ()), value)
        return values if any(other != value for other in values) else None

    def note_miss_on_sizes(self) -> None:
        self._misses_on_sizes += 1
        if self._misses_on_sizes > 1:
            self.boldness = max(self.boldness, Boldness.COUNTS)

    def presume(self, key: Hashable, label: str) -> None:
        """Takes `key` to have changed already. Keys with one label are taken to have been equal."""
        self._past[key] = (label,)

    def commit(self) -> None:
        for key, value in self._present.items():
            self._past[key] = (*self._past.get(key, ()), value)
        self._present, self.counts = {}, frozenset()
