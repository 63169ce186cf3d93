"""Flat Python functions, written line by line. Values reach them as named constants, never as text."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kcompile.trace.symbols import MODULES


@dataclass
class Place:
    """Where a value is. `path` is what the user would write, `expression` what the guard evaluates."""

    path: str
    expression: str
    name: str | None = None  # of the variable or attribute
    store: Callable[[Any], None] | None = None


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = dict(MODULES)
        self._constants: dict[int, str] = {}
        self._serials = itertools.count()

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (bool, int):
            return repr(value)
        if id(value) not in self._constants:
            name = self._constants[id(value)] = f"c{len(self._constants)}"
            self.namespace[name] = value
        return self._constants[id(value)]

    def variable(self, expression: str) -> str:
        name = f"v{next(self._serials)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def function(self, parameters: str, lines: list[str]) -> Callable[..., Any]:
        text = "\n    ".join([f"def generated({parameters}):", *lines])
        exec(compile(text, "<kcompile call>", "exec"), self.namespace)
        return self.namespace.pop("generated")


def tuple_of(items: Any) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
