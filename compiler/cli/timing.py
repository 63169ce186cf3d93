"""Times several callables against each other, for `kcompile --bench` and the benchmark."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

import torch

_ROUNDS = 5
# A batch of calls lasts at least this long, so that reading the clock and waiting for a GPU do not count.
_BATCH_SECONDS = 1e-3


def seconds(call: Callable[[], object], count: int = 1, device: str = "cpu") -> float:
    """The mean time of `count` calls, to the end of their work on the device."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize()
    return (time.perf_counter() - start) / count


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


def duration(seconds: float) -> str:
    unit, size = next((pair for pair in (("s", 1.0), ("ms", 1e-3)) if seconds >= pair[1]), ("µs", 1e-6))
    value = seconds / size
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"
