"""Times several callables against each other, for `kcompile --bench` and the benchmark."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

from kcompile.timing import duration, seconds

__all__ = ["duration", "race", "seconds"]

_ROUNDS = 5
# A batch of calls lasts at least this long, so that reading the clock and waiting for a GPU do not count.
_BATCH_SECONDS = 1e-3


def race(calls: Mapping[str, Callable[[], object]], budget: float = 0.3, device: str = "cpu") -> dict[str, float]:
    """The median seconds of each call, run for about `budget` seconds. They take turns, to share the noise."""
    counts = {}
    for name, call in calls.items():
        counts[name] = max(1, round(_BATCH_SECONDS / min(seconds(call, 1, device), seconds(call, 1, device))))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            deadline = time.perf_counter() + budget / _ROUNDS
            samples[name].append(seconds(call, counts[name], device))
            while time.perf_counter() < deadline:
                samples[name].append(seconds(call, counts[name], device))
    return {name: statistics.median(times) for name, times in samples.items()}
