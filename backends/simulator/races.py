"""Finds data races in a record of accesses.

Two accesses race if they touch the same byte from different threads, at least one writes, they are not both atomic, and
no barrier of their block lies between them. Only barriers order accesses here: fences and flags do not.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kcompile.backends.simulator.parser import Instruction
from kcompile.backends.simulator.registers import Array


class Kind(enum.Enum):
    READ = "read"
    WRITE = "write"
    ATOMIC_READ = "atomic read"
    ATOMIC_WRITE = "atomic write"


class Access(NamedTuple):
    """One instruction's access to one buffer, by many threads."""

    kind: Kind
    offsets: Array
    width: int
    threads: Array  # numbered through the whole grid
    instruction: Instruction


class Party(NamedTuple):
    access: Access
    thread: int


_CONFLICTS = {Kind.WRITE: set(Kind), Kind.ATOMIC_WRITE: {Kind.READ}}


def find_race(accesses: Sequence[Access], size: int, together: int) -> tuple[Party, Party] | None:
    """Two accesses that conflict, of which neither is known to be first.

    Accesses are in order within each run of `together` threads: 1 between two barriers, and a block across them.
    """
    kinds = {access.kind for access in accesses}
    for writing, opposed in _CONFLICTS.items():
        if writing not in kinds or not opposed & kinds:
            continue
        writes = [access for access in accesses if access.kind is writing]
        others = [access for access in accesses if access.kind in opposed]
        cell = min(access.width for access in writes + others)
        # If a cell has several writers, then whichever is left as its owner, the others differ from it.
        race = _clash(writes, others, size, cell, together)
        if race is None and writing not in opposed:
            race = _clash(others, writes, size, cell, together)
        if race:
            return race
    return None


def _cells(accesses: Sequence[Access], cell: int) -> tuple[Array, Array, Array]:
    """Every cell touched, the thread that touched it, and where each access's entries end."""
    cells, threads = [], []
    for access in accesses:
        first, count = access.offsets // cell, access.width // cell
        cells.append(first if count == 1 else (first[:, None] + np.arange(count)).ravel())
        threads.append(access.threads if count == 1 else access.threads.repeat(count))
    return np.concatenate(cells), np.concatenate(threads), np.cumsum([len(part) for part in cells])


def _clash(
    owners: Sequence[Access], others: Sequence[Access], size: int, cell: int, together: int
) -> tuple[Party, Party] | None:
    owned, owning_threads, owned_ends = _cells(owners, cell)
    touched, threads, ends = _cells(others, cell)
    table = np.empty(size // cell + 1, np.int64)  # only the pages that are touched cost anything
    table[touched] = -1
    table[owned] = np.arange(len(owned))
    owner = table[touched]
    racing = (owner >= 0) & (owning_threads[owner] // together != threads // together)
    if not racing.any():
        return None
    second = racing.argmax()
    first = owner[second]
    return (
        Party(owners[int(np.searchsorted(owned_ends, first, "right"))], int(owning_threads[first])),
        Party(others[int(np.searchsorted(ends, second, "right"))], int(threads[second])),
    )
