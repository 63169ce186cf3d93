"""The thin layer between the backend and a GPU. It is all that differs between "cuda" and "cuda-sim"."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import torch

# Every parameter of a kernel has 8 bytes, since nothing below this layer checks their sizes.
Argument: TypeAlias = torch.Tensor | int | float
Launcher: TypeAlias = Callable[[int, int, Sequence[Argument]], None]  # blocks, threads in each, arguments


class DriverError(Exception):
    """CUDA returned a status other than success."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class Driver(Protocol):
    def multiprocessors(self, device: torch.device) -> int: ...

    def load(self, ptx: str, name: str, device: torch.device) -> Launcher:
        """Loads a kernel. The result launches it on that device, in torch's current stream."""

    def fresh(self, tensor: torch.Tensor) -> torch.Tensor:
        """Is told of each allocation that kernels have yet to fill, and returns it."""

    def mailbox(self, words: int) -> torch.Tensor:
        """Zeroed int64 memory that kernels can write and the host can read without waiting for them."""

    def wait(self, device: torch.device, every_stream: bool = False) -> None:
        """Returns when the work in the current stream is done."""

    def take_error(self) -> int:
        """Clears and returns the status that this thread's launches through torch's CUDA runtime have left."""

    def capturing(self) -> bool:
        """Whether the current stream is recording a CUDA graph."""
