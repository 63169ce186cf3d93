"""`profile`. The original, the compiled function, and the compiled function under a stopwatch take turns.

Each figure is the least of its rounds: a slow model has only a few, and other work on the machine can only add time.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from kcompile import api
from kcompile.compare import replicate
from kcompile.errors import CompileError, Line, message
from kcompile.exports.loading import Loaded
from kcompile.profiling.graphs import made_since, results_in
from kcompile.profiling.results import Profile, Row
from kcompile.profiling.rooflines import Peaks
from kcompile.profiling.snapshots import Snapshot
from kcompile.profiling.stopwatch import Key, Stopwatch, waiter
from kcompile.python import modes
from kcompile.trace import private
from kcompile.trace.user_code import is_installed
from kcompile.trees import leaves, mapped

_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 2.0, 3, 200


def profile(function: Any, /, *args: Any, **kwargs: Any) -> Profile:
    """Measures each kernel, library call and eager region of a call, and of its backward pass if it has one.

    It runs the call several times, compiled and in eager, and puts back what the call changes.
    """
    ours, theirs = _both_forms(function)
    call = _Call(ours, theirs, args, kwargs)
    with torch.autograd.set_multithreading_enabled(False):  # a stopwatch watches one thread
        try:
            call.seconds(ours)  # this compiles it
            counted = call.watched(ours, counts_work=True)
            call.snapshot.restore()
            totals: dict[Any, list[float]] = {form: [] for form in (ours, theirs) if form is not None}
            if theirs is not None:
                call.seconds(theirs)
                call.snapshot.restore()
            watches: list[Stopwatch] = []
            deadline = time.perf_counter() + _SECONDS
            while len(watches) < (_MOST_ROUNDS if time.perf_counter() < deadline else _FEWEST_ROUNDS):
                for form in reversed(totals):
                    totals[form].append(call.seconds(form))
                watches.append(call.watched(ours))
        finally:
            call.snapshot.restore()
    peaks = Peaks()
    rows = [_row(key, counted, watches, peaks) for key in counted.seconds]
    on_gpu = [work.device for found in counted.work.values() for work in found if work.device.type != "cpu"]
    threads = torch.get_num_threads()
    machine = str(on_gpu[0]) if on_gpu else f"{threads} thread{'s' * (threads != 1)}"
    if call.is_simulated:
        machine = "a simulator, whose times say nothing of a GPU"
    named = function if theirs is None else theirs
    name = str(getattr(named, "__name__", type(named).__name__))
    eager_seconds = min(totals[theirs]) if theirs is not None else None
    rows.sort(key=lambda row: -row.seconds)
    return Profile(name, rows, min(totals[ours]), eager_seconds, machine)


def _both_forms(function: Any) -> tuple[Any, Any]:
    """The compiled function and the original. Scalar code has no original that takes tensors."""
    if isinstance(function, Loaded):
        what = "a loaded export is one call of machine code, and cannot be profiled"
        raise CompileError(message(what, details=["Profile the function that was exported."]))
    if isinstance(function, api.CompiledModule):
        return function, function.__wrapped__
    if hasattr(function, "as_compiled"):
        return function, None
    compiled, bound = api.unwrapped(function)
    if isinstance(function, torch.nn.Module) and not bound:
        return api.compile(function), function
    return (function, MethodType(compiled.__wrapped__, *bound)) if bound else (compiled, compiled.__wrapped__)


class _Call:
    def __init__(self, ours: Any, theirs: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.snapshot, self.modes = Snapshot(ours, theirs, args, kwargs), modes.current()
        self.is_simulated = api.unwrapped(ours)[0].options.target == "cuda-sim"

    def seconds(self, function: Any) -> float:
        times: list[float] = []

        @contextlib.contextmanager
        def timed(is_backward: bool) -> Any:
            wait = waiter()
            wait()
            start = time.perf_counter()
            yield
            wait()
            times.append(time.perf_counter() - start)

        self._run(function, timed)
        return sum(times)

    def watched(self, function: Any, counts_work: bool = False) -> Stopwatch:
        watch = Stopwatch(waiter(), counts_work)
        self._run(function, watch.watching)
        return watch

    def _run(self, function: Any, measured: Callable[[bool], Any]) -> None:
        args = [_without_history(item) for item in self.args]
        kwargs = {key: _without_history(item) for key, item in self.kwargs.items()}
        first = private.next_backward_node_number()
        try:
            with measured(False):
                result = function(*args, **kwargs)
            results = [item for item in results_in(result) if made_since(first, [item])[0]]
            gradients = [torch.ones_like(item) if item.layout is torch.strided else item.detach() for item in results]
            if ends := made_since(first, results)[1]:
                # The function may have differentiated itself, as a training step does, and freed its graph.
                with _unless_freed(), measured(True):
                    torch.autograd.grad(results, ends, gradients, allow_unused=True)
        finally:
            modes.restore(self.modes)
            self.snapshot.restore(is_thorough=False)


@contextlib.contextmanager
def _unless_freed() -> Any:
    try:
        yield
    except RuntimeError as error:
        if "backward through the graph a second time" not in str(error):
            raise


class _NewHistory(torch.autograd.Function):
    """Gives a tensor a history without touching its memory, so that it may be written in place."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor


def _without_history(argument: Any) -> Any:
    """An op in place would become a part of the caller's graph for good, so such an argument is copied."""

    def has_history(item: Any) -> bool:
        return isinstance(item, Tensor) and item.grad_fn is not None

    def copied(item: Any) -> Any:
        if not has_history(item):
            return item
        with torch.enable_grad():
            return _NewHistory.apply(replicate(item.detach()), torch.empty(0, requires_grad=True))

    is_plain = type(argument) in (list, tuple, dict) or isinstance(argument, Tensor)
    return mapped(copied, argument) if is_plain and any(map(has_history, leaves(argument))) else argument


def _row(key: Key, counted: Stopwatch, watches: Sequence[Stopwatch], peaks: Peaks) -> Row:
    probe, work = counted.probes[key[0]], counted.work.get(key, [])
    seconds = min(watch.seconds.get(key, 0.0) for watch in watches)
    shares: Sequence[float | None] = (None, None)
    if probe.kind in ("kernel", "library") and seconds:
        shares = [sum(times) / seconds for times in zip(*map(peaks.seconds, work), strict=True)]
    lines = sorted(
        (Line(*line) for line in probe.lines), key=lambda line: (line.file[0] == "<", is_installed(line.file))
    )
    return Row(probe.kind, probe.name, seconds, key[1], len(work) or 1, lines, list(probe.modules), *shares)
