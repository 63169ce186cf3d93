"""What a launch needs besides the kernel's arguments, whether Python makes it or native code."""

from __future__ import annotations

from typing import Any

from kcompile.backend import Kernel
from kcompile.backends.cpu.emit import frame, nests, sorting, tiles
from kcompile.dialects import loops, sizes
from kcompile.dialects.schedule import KernelPlan, Sort
from kcompile.dialects.sizes import Size
from kcompile.dialects.tiles import TilesOp

TEAM = sizes.Slot(0)
"""The number of threads that a launch gets: as many as there are and it can use, and at least one."""


def kind(kernel: Kernel) -> Any:
    """The module that can `emit` the kernel, and knows its `scratch` memory."""
    if isinstance(kernel.op, TilesOp):
        return tiles
    return sorting if KernelPlan.of(kernel.op).sort is Sort.COUNTING else nests


def may_never_end(kernel: Kernel) -> bool:
    return any(isinstance(op, loops.WhileOp) and op.is_open for op in kernel.op.walk())


def needs(kernel: Kernel) -> tuple[Size, Size]:
    """The most threads that the kernel can use, and its bytes of scratch memory in terms of `TEAM`."""
    if not frame.is_threaded(kernel):
        return 1, kind(kernel).scratch(kernel.op, 1)
    return KernelPlan.of(kernel.op).threads, kind(kernel).scratch(kernel.op, TEAM)
