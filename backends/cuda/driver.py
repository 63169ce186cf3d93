"""The thin layer between the backend and a GPU. It is all that differs between "cuda" and "cuda-sim"."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Protocol, TypeAlias

import torch

from kcompile.backend import Allocator

# Every parameter of a kernel has 8 bytes, since nothing below this layer checks their sizes.
Argument: TypeAlias = torch.Tensor | int | float
Launcher: TypeAlias = Callable[..., None]  # takes the number of blocks, and then the arguments


class DriverError(Exception):
    """CUDA returned a status other than success."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class Driver(Hashable, Protocol):
    takes_addresses: bool  # whether a launcher is given each tensor's address in its place

    def multiprocessors(self, device: torch.device) -> int: ...

    def load(self, ptx: str, name: str, device: torch.device, threads: int, layout: str) -> Launcher:
        """Loads a kernel whose parameters `struct` spells so. It runs in torch's current stream of the device."""

    def allocator(self, device: torch.device) -> Allocator:
        """What makes the tensors that kernels will fill."""

    def mailbox(self, words: int) -> torch.Tensor:
        """Zeroed int64 memory that kernels can write and the host can read without waiting for them."""

    def wait(self, device: torch.device, every_stream: bool = False) -> None:
        """Returns when the work in the current stream is done."""

    def take_error(self) -> int:
        """Clears and returns the status that this thread's launches through torch's CUDA runtime have left."""

    def capturing(self, device: torch.device) -> bool:
        """Whether the device's current stream is recording a CUDA graph."""
