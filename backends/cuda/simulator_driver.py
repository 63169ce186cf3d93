"""The driver layer for the simulator."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence

import torch

from kcompile.backend import Allocator
from kcompile.backends.cuda.driver import Argument, Launcher
from kcompile.backends.simulator import instructions, machine, memory
from kcompile.backends.simulator.counters import Counters
from kcompile.backends.simulator.faults import InvalidPtx, SanitizerError
from kcompile.errors import LaunchError, Line, message

_load = functools.lru_cache(256)(instructions.load)


class SimulatorDriver:
    """A small GPU whose memory is the host's, and whose launches finish before they return."""

    takes_addresses = False

    def __init__(self) -> None:
        self.seed = 0  # decides the order of atomics
        self.counted: list[Counters] | None = None
        self.lock = threading.Lock()  # two launches that share a tensor must not interleave

    def multiprocessors(self, device: torch.device) -> int:
        """Few, so that inputs of a test's size make blocks go round their loops."""
        return 4

    def load(self, ptx: str, name: str, device: torch.device, threads: int, layout: str) -> Launcher:
        try:
            return functools.partial(self.launch, _load(ptx)[name], threads)
        except InvalidPtx as error:
            raise LaunchError(message(f"cannot load kernel {name}", None, [str(error)])) from None

    def launch(self, kernel: instructions.Kernel, threads: int, blocks: int, *arguments: Argument) -> None:
        counters = None
        if self.counted is not None:
            counters = Counters(kernel.name, blocks, threads)
            self.counted.append(counters)
        try:
            with self.lock:
                machine.launch(kernel, (blocks,), (threads,), arguments, counters=counters, seed=self.seed)
        except SanitizerError as error:
            raise LaunchError(message(error.what, error.line and Line(*error.line), error.details)) from None

    def allocator(self, device: torch.device) -> Allocator:
        def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            memory.mark_uninitialised(tensor)
            return tensor

        return allocate

    def mailbox(self, words: int) -> torch.Tensor:
        return torch.zeros(words, dtype=torch.int64, device="cpu")

    def wait(self, device: torch.device, every_stream: bool = False) -> None:
        pass

    def take_error(self) -> int:
        return 0

    def capturing(self, device: torch.device) -> bool:
        return False

    @contextlib.contextmanager
    def counting(self) -> Iterator[list[Counters]]:
        """Gives a list that gains the counters of each launch. Counting about doubles the time of a launch."""
        previous, self.counted = self.counted, []
        try:
            yield self.counted
        finally:
            self.counted = previous


SIMULATOR = SimulatorDriver()
