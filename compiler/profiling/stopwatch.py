"""Times each step of one call, as the probes of `runtime/probes.py` report them."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kcompile.profiling.graphs import made_since, results_in
from kcompile.profiling.rooflines import Work, work_of
from kcompile.runtime import probes
from kcompile.runtime.probes import Probe
from kcompile.trace import private

Key = tuple[Any, bool]  # a step, and whether it ran in the backward pass
HOST = Probe("host", "Python, guards, allocation and autograd", ())


class Stopwatch:
    """Every moment belongs to the innermost step that is running, or else to the host."""

    def __init__(self, wait: Callable[[], None], counts_work: bool) -> None:
        self.seconds: dict[Key, float] = collections.defaultdict(float)
        self.work: dict[Key, list[Work]] = collections.defaultdict(list)  # one for each call
        self.probes: dict[Any, Probe] = {}
        self._wait, self._counts_work = wait, counts_work
        self._running: list[Key] = []
        self._is_backward, self._since = False, 0.0

    @contextlib.contextmanager
    def watching(self, is_backward: bool) -> Iterator[None]:
        self._is_backward, probes.watchers[threading.get_ident()] = is_backward, self
        try:
            self._enter(HOST)
            yield
            self._leave()
        finally:
            del probes.watchers[threading.get_ident()]

    def run(self, probe: Probe, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        first = private.next_backward_node_number()
        key = self._enter(probe)
        try:
            result = function(*args, **kwargs)
        finally:
            self._leave()
        if self._counts_work:
            self.work[key].append(work_of(probe, args, kwargs, result))
        if probe.kind == "eager":  # autograd will run its backward pass, node by node
            for node in made_since(first, results_in(result))[0]:
                node.register_prehook(lambda _: self._enter(probe) and None)
                node.register_hook(lambda *_: self._leave())
        self._since = time.perf_counter()
        return result

    def _enter(self, probe: Probe) -> Key:
        self._charge()
        step = (probe.name, *probe.lines) if probe.kind == "eager" else probe  # a region has a new probe each time
        self.probes[step] = probe
        self._running.append(key := (step, self._is_backward))
        self._since = time.perf_counter()
        return key

    def _leave(self) -> None:
        self._charge()
        self._running.pop()
        self._since = time.perf_counter()

    def _charge(self) -> None:
        self._wait()
        now = time.perf_counter()
        if self._running:
            self.seconds[self._running[-1]] += now - self._since


def waiter() -> Callable[[], None]:
    """What waits until the devices in use have finished their work."""
    return torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
