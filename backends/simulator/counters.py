"""Counts of the memory traffic that decides a kernel's speed on a GPU."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kcompile.backends.simulator.registers import Array

SECTOR = 32


def _distinct(values: Array) -> Array:
    """Several times faster than np.unique on addresses, which are nearly in order."""
    ordered = np.sort(values, kind="stable")
    return ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])]


@dataclass
class Counters:
    """One launch. A request is one instruction of one warp; bytes and sectors are counted once in each request."""

    kernel: str
    blocks: int
    threads: int
    bytes_read: int = 0
    bytes_written: int = 0
    sectors: int = 0
    global_atomics: int = 0
    shared_atomics: int = 0
    bank_conflicts: int = 0  # the extra passes that shared-memory requests take

    def count_global(self, warps: Array, offsets: Array, width: int, writes: bool) -> None:
        distinct = _distinct(warps << 44 | offsets)
        self.sectors += len(_distinct(distinct // SECTOR))
        if writes:
            self.bytes_written += len(distinct) * width
        else:
            self.bytes_read += len(distinct) * width

    def count_shared(self, slots: Array, offsets: Array, width: int) -> None:
        """A pass serves one word from each of 32 banks. Wide accesses go by halves or quarters of a warp."""
        words = max(width // 4, 1)
        requests = slots // (32 // words)
        distinct = _distinct(((requests << 32 | offsets // 4)[:, None] + np.arange(words)).ravel())
        load = np.bincount((distinct >> 32) * 32 + distinct % 32, minlength=(int(requests.max()) + 1) * 32)
        self.bank_conflicts += int(np.maximum(load.reshape(-1, 32).max(axis=1) - 1, 0).sum())


def sector_use(launches: Iterable[Counters]) -> float:
    """The share of the bytes in the sectors touched that were asked for."""
    used = touched = 0
    for launch in launches:
        used += launch.bytes_read + launch.bytes_written
        touched += launch.sectors * SECTOR
    return used / touched if touched else 1.0


def table(launches: Iterable[Counters]) -> str:
    """A row for each launch."""
    rows = [("kernel", "grid", "read", "written", "sectors", "used", "atomics", "shared atomics", "bank conflicts")]
    for c in launches:
        traffic = (f"{c.bytes_read:,}", f"{c.bytes_written:,}", f"{c.sectors:,}", f"{sector_use([c]):.0%}")
        contention = (f"{c.global_atomics:,}", f"{c.shared_atomics:,}", f"{c.bank_conflicts:,}")
        rows.append((c.kernel, f"{c.blocks}x{c.threads}", *traffic, *contention))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )
