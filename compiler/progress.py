"""Tells the user about a compilation: a status line while a long one runs, and a log record when any has finished.

The compiler only names its stages and counts their items. A thread of its own draws the line, so that the clock on it
keeps running through a long pass.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

PATIENCE = 2.0  # seconds before a compilation is worth a line on the terminal
_REFRESH = 0.2
_LOG = logging.getLogger("kcompile")
_T = TypeVar("_T")


@dataclass
class _Stage:
    name: str
    count: Callable[[], str]


class _Compilation:
    def __init__(self, name: str, reason: str) -> None:
        self.name, self.reason = name, reason
        self.start = self._since = time.perf_counter()
        self.stage = _Stage("other", lambda: "")
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.lookups: list[bool] = []

    def switch(self, stage: _Stage) -> _Stage:
        """Gives the stage that it leaves."""
        left, now = self.stage, time.perf_counter()
        self.seconds[left.name] += now - self._since
        self.stage, self._since = stage, now
        return left

    def log(self, outcome: str) -> None:
        total = time.perf_counter() - self.start
        stages = {name: seconds for name, seconds in self.seconds.items() if name != "other"}
        times = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in stages.items())
        hits, lookups = sum(self.lookups), len(self.lookups)
        cache = f"{hits} of {lookups} found in the disk cache" if lookups else "not looked up in the disk cache"
        facts = {"reason": self.reason, "seconds": total, "stages": stages, "cache_hits": hits}
        _LOG.info("%s %s in %.2f s (%s; %s): %s", outcome, self.name, total, times, cache, self.reason, extra=facts)


class _Local(threading.local):
    current: _Compilation | None = None


_local = _Local()


@contextlib.contextmanager
def compilation(name: str, reason: str) -> Iterator[None]:
    """One that starts inside another is a part of it."""
    if _local.current is not None:
        yield
        return
    current = _local.current = _Compilation(name, reason)
    outcome = "failed to compile"
    try:
        with _shown(current) if _has_audience(sys.stderr) else contextlib.nullcontext():
            yield
        outcome = "compiled"
    finally:
        _local.current = None
        current.log(outcome)


@contextlib.contextmanager
def stage(name: str, count: Callable[[], str] = str) -> Iterator[None]:
    """`count` says how far the stage has come. Another thread calls it."""
    current = _local.current
    outer = current and current.switch(_Stage(name, count))
    try:
        yield
    finally:
        if current and outer:
            current.switch(outer)


def counted(items: Collection[_T], noun: str) -> Iterator[_T]:
    """The items, with the position of the one in hand as the count of the stage that is under way."""
    for position, item in enumerate(items, 1):
        if _local.current is not None:
            _local.current.stage.count = functools.partial("{} {} of {}".format, noun, position, len(items))
        yield item


def note_lookup(is_hit: bool) -> None:
    """Of a whole program, in the disk cache."""
    if _local.current is not None:
        _local.current.lookups.append(is_hit)


def _has_audience(stream: Any) -> bool:
    if os.environ.get("KCOMPILE_PROGRESS") == "0":
        return False
    if type(stream).__module__.startswith("ipykernel."):
        return True
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):  # there is none, or it is closed
        return False


@contextlib.contextmanager
def _shown(current: _Compilation) -> Iterator[None]:
    done = threading.Event()
    painter = threading.Thread(target=_paint, args=(current, sys.stderr, done), name="kcompile progress", daemon=True)
    painter.start()
    try:
        yield
    finally:
        done.set()
        painter.join()


def _paint(current: _Compilation, stream: Any, done: threading.Event) -> None:
    def text() -> str:
        now, name = current.stage, "".join(filter(str.isprintable, current.name))
        doing = "" if now.name == "other" else f": {now.name}, {now.count()}".removesuffix(", ")
        return f"kcompile: compiling {name} [{time.perf_counter() - current.start:.0f} s]{doing}"

    if not done.wait(PATIENCE):
        with _status_line()(desc=text(), file=stream, bar_format="{desc}", leave=False, dynamic_ncols=True) as line:
            while not done.wait(_REFRESH):
                line.set_description_str(text())


@functools.cache
def _status_line() -> Any:
    """tqdm's own lock would fix the start method of `multiprocessing`, and its monitor would outlive the line."""
    from tqdm import tqdm

    return type("StatusLine", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
