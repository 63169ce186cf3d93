"""What a function's sizes and numbers were each time it was compiled. One that has changed becomes a symbol."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any


def number_key(path: str, kind: type) -> Hashable:
    return path, kind


def extent_key(path: str, rank: int, what: str, dim: int) -> Hashable:
    return path, rank, what, dim


class History:
    def __init__(self) -> None:
        self._past: dict[Hashable, tuple[Any, ...]] = {}
        self._present: dict[Hashable, Any] = {}

    def note(self, key: Hashable, value: Any = None) -> tuple[Any, ...] | None:
        """All the values of `key`, this one last, if they differ. Keys with equal values have always been equal."""
        self._present[key] = value
        values = (*self._past.get(key, ()), value)
        return values if any(other != value for other in values) else None

    def presume(self, key: Hashable, label: str) -> None:
        """Takes `key` to have changed already. Keys with one label are taken to have been equal."""
        self._past[key] = (label,)

    def knows(self, key: Hashable) -> bool:
        return key in self._past

    def commit(self) -> None:
        for key, value in self._present.items():
            self._past[key] = (*self._past.get(key, ()), value)
        self._present = {}
