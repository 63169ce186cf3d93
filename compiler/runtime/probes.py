"""Lets `kcompile.profile` and `torch.profiler` see each step of a host program.

An ordinary call pays for one test, at the program's start. While a profiler is on, that test hands the call to a twin
of the program: the same code, with a `Probe` around each launch and library call.
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, SimpleNamespace
from typing import Any, Protocol

import torch


class Watcher(Protocol):
    def run(self, probe: Probe, function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...


watchers: dict[int, Watcher] = {}
"""By the thread whose calls each one measures."""


@dataclass(frozen=True, eq=False)
class Probe:
    """A step of a call. `host/work.py` describes those of a program."""

    kind: str
    name: str
    lines: Sequence[tuple[str, int]]
    modules: Sequence[str] = ()
    symbols: int = 0  # how many of a launcher's arguments, which come last
    operations: str = "0"
    accesses: Sequence[str | None] = ()  # for each tensor of a kernel; None if all of it is touched

    @functools.cached_property
    def label(self) -> str:
        return f"{self.name} ({brief(self.lines)})"

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (watcher := watchers.get(threading.get_ident())) is not None:
            return watcher.run(self, function, args, kwargs)
        if self.kind != "kernel" or not torch.autograd.profiler._is_profiler_enabled:
            return function(*args, **kwargs)
        with torch.profiler.record_function(self.name), torch.profiler.record_function(self.label):
            return function(*args, **kwargs)


def brief(lines: Sequence[tuple[str, int]]) -> str:
    """As in `model.py:3,4 layers.py:17`."""
    files = itertools.groupby(lines, lambda line: line[0])
    return " ".join(f"{os.path.basename(file)}:{','.join(str(line[1]) for line in group)}" for file, group in files)


def entrance(arguments: str) -> str:
    """The first line of a host program."""
    return f"if watchers or profiler._is_profiler_enabled: return twin()({arguments})"


def names(code: CodeType, namespace: dict[str, Any], recipes: Sequence[tuple[Any, ...]]) -> dict[str, Any]:
    """What `entrance` reads. The recipe of a launcher or an op ends with the arguments of its probe."""
    twin = functools.cache(functools.partial(_twin, code, dict(namespace), recipes))
    return {"watchers": watchers, "profiler": torch.autograd.profiler, "twin": twin}


def _twin(code: CodeType, namespace: dict[str, Any], recipes: Sequence[tuple[Any, ...]]) -> Callable[..., Any]:
    namespace = namespace | {"watchers": (), "profiler": SimpleNamespace(_is_profiler_enabled=False)}
    for position, (kind, *arguments) in enumerate(recipes):
        if kind in ("launcher", "op"):
            namespace[f"c{position}"] = functools.partial(Probe(*arguments[-1]).run, namespace[f"c{position}"])
        elif kind == "loop":  # machine code would run all its launches unseen, so it is left to the lines after it
            namespace[f"c{position}"] = functools.partial(_untouched, arguments[-1])
    exec(code, namespace)
    return namespace.pop("run")


def _untouched(count: int, *values: Any) -> tuple[Any, ...]:
    return values[:count]
