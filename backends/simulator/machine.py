"""Runs a launch: its blocks in waves, and within a wave always the threads that are furthest behind."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch

from kcompile.backends.simulator.counters import Counters
from kcompile.backends.simulator.faults import Fault, SanitizerError
from kcompile.backends.simulator.instructions import Kernel
from kcompile.backends.simulator.memory import Buffer, Memory
from kcompile.backends.simulator.parser import Instruction
from kcompile.backends.simulator.races import Access, find_race
from kcompile.backends.simulator.registers import SPECIAL, UNSIGNED, Array, Frame

Argument: TypeAlias = torch.Tensor | int | float | bytes
Dimensions: TypeAlias = tuple[int, int, int]

# Enough threads to hide NumPy's cost per call, and few enough for a register to stay in the cache.
_WAVE_THREADS = 1 << 15
_MAX_GRID, _MAX_BLOCK, _MAX_SHARED = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 48 << 10


def launch(
    kernel: Kernel,
    grid: Sequence[int],
    block: Sequence[int],
    arguments: Sequence[Argument],
    shared_bytes: int = 0,
    counters: Counters | None = None,
    seed: int = 0,
) -> None:
    """Runs the kernel on CPU tensors. The seed decides in which order simultaneous atomics arrive.

    Arguments are packed as CuPy packs them: a number takes 8 bytes, so narrower parameters must be given as bytes.
    """
    run = Launch(kernel, _three(grid), _three(block), shared_bytes, counters, seed)
    run.check_sizes()
    run.bind(arguments)
    per_wave = max(1, _WAVE_THREADS // run.block_size)
    with np.errstate(all="ignore"):
        for first in range(0, math.prod(grid), per_wave):
            Wave(run, first, min(per_wave, math.prod(grid) - first)).run()
    if run.intervals > 1:
        for buffer in run.memory.storages.values():
            run.check_races(buffer, buffer.earlier, run.block_size)


def _three(sizes: Sequence[int]) -> Dimensions:
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


class Launch:
    def __init__(
        self, kernel: Kernel, grid: Dimensions, block: Dimensions, shared: int, counters: Counters | None, seed: int
    ) -> None:
        self.kernel, self.grid, self.block, self.dynamic_shared = kernel, grid, block, shared
        self.counters, self.seed = counters, seed
        self.block_size = math.prod(block)
        self.memory = Memory()
        self.parameters: dict[str, bytes] = {}
        self.intervals = 0  # stretches between barriers and waves so far

    def error(self, kind: str, instruction: Instruction | None, *details: str) -> SanitizerError:
        line = instruction.line if instruction else None
        quoted = [f"PTX: {' '.join(instruction.text.split())}"] if instruction else []
        return SanitizerError(f"{kind} in kernel {self.kernel.name}", line, [*details, *quoted])

    def who(self, thread: int) -> str:
        return f"thread {thread % self.block_size} of block {thread // self.block_size}"

    def check_sizes(self) -> None:
        static = sum(variable.size or 0 for variable in self.kernel.variables.values() if variable.space == "shared")
        sizes, limits = (*self.grid, *self.block, self.block_size), (*_MAX_GRID, *_MAX_BLOCK, self.kernel.max_threads)
        if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
            allowed = f"A grid may be up to {_MAX_GRID}, and a block of this kernel {self.kernel.max_threads} threads."
            raise self.error("illegal launch", None, f"The grid is {self.grid} and the block {self.block}.", allowed)
        if static + self.dynamic_shared > _MAX_SHARED:
            detail = f"It needs {static + self.dynamic_shared} bytes of shared memory, and may have {_MAX_SHARED}."
            raise self.error("illegal launch", None, detail)

    def bind(self, arguments: Sequence[Argument]) -> None:
        expected = self.kernel.parameters
        if len(arguments) != len(expected):
            raise self.error("illegal launch", None, f"It takes {len(expected)} arguments, not {len(arguments)}.")
        for number, (parameter, value) in enumerate(zip(expected, arguments, strict=True)):
            if isinstance(value, torch.Tensor):
                value = self.memory.map_tensor(value, number)
            if not isinstance(value, bytes):
                value = struct.pack("?" if isinstance(value, bool) else "d" if isinstance(value, float) else "q", value)
            if len(value) != parameter.size:
                detail = f"Argument {number} has {len(value)} bytes, and its parameter {parameter.size}."
                raise self.error("illegal launch", None, detail)
            self.parameters[parameter.name] = value

    def check_races(self, buffer: Buffer, accesses: list[Access], together: int) -> None:
        if race := find_race(accesses, len(buffer.data), together):
            first, second = race
            window = next(window for window in self.memory.windows.values() if window.buffer is buffer)
            elsewhere = f", at {first.access.instruction.line}" if first.access.instruction.line else ""
            raise self.error(
                "data race",
                second.access.instruction,
                f"The {second.access.kind.value} of {window.name} ({window.space}) by {self.who(second.thread)}",
                f"races with the {first.access.kind.value} by {self.who(first.thread)}{elsewhere}.",
            )


class Wave:
    """Consecutive blocks of a launch that run side by side."""

    def __init__(self, launch: Launch, first: int, blocks: int) -> None:
        self.launch, self.first, self.blocks = launch, first, blocks
        self.memory, self.parameters, self.counters = launch.memory, launch.parameters, launch.counters
        self.size = blocks * launch.block_size
        self.warps = blocks * -(-launch.block_size // 32)
        self.registers: dict[str, Array] = {}
        self.private: set[str] = set()  # registers whose array nothing else refers to, so it can be updated in place
        self.ready: dict[int, list[Array]] = {0: [self.fetch("%lane")]}  # threads, by the block that they run next
        self.waiting: dict[int, list[Array]] = {}  # threads, by the barrier that they have reached
        self.random: np.random.Generator | None = None
        for address, variable in launch.kernel.variables.items():
            copies = {"shared": blocks, "local": self.size}.get(variable.space)
            if copies or not first:
                size = launch.dynamic_shared if variable.size is None else variable.size
                self.memory.map_variable(variable.name, variable.space, address, size, copies or 1, variable.initial)

    def fetch(self, name: str) -> Array:
        if name not in self.registers:
            if name in _DERIVED:
                self.registers[name] = _DERIVED[name](self)
            elif name in SPECIAL:
                self.registers[name] = self.coordinate(*name.split("."))
            else:  # LLVM leaves a register unwritten where its value cannot matter
                return np.zeros(1, UNSIGNED[self.launch.kernel.register_bits[name]])
        return self.registers[name]

    def coordinate(self, name: str, axis: str) -> Array:
        sizes, k = self.launch.block if name.endswith("tid") else self.launch.grid, "xyz".index(axis)
        if name.startswith("%n"):
            return np.array([sizes[k]])
        flat = self.fetch("%rank") if name == "%tid" else self.fetch("%block") + self.first
        return flat // math.prod(sizes[:k]) % sizes[k]

    def arrival(self, count: int) -> Array:
        """An order for simultaneous atomics, of which a GPU promises none."""
        self.random = self.random or np.random.default_rng([self.launch.seed, self.first])
        return self.random.permutation(count)

    def run(self) -> None:
        while self.ready:
            while self.ready:
                at = min(self.ready)
                self.advance(at, _united(self.ready.pop(at)))
            self.end_interval()
            self.release()

    def advance(self, at: int, lanes: Array) -> None:
        """Runs the threads until they part, wait, exit, or would overtake others."""
        frame, exports = Frame(self, lanes), set()
        while True:
            block = self.launch.kernel.blocks[at]
            for step, instruction in block.steps:
                try:
                    step(frame)
                except Fault as fault:
                    where = f"In {self.launch.who(int(frame['%thread'][fault.position]))}."
                    raise self.launch.error(fault.kind, instruction, where, fault.detail) from None
            exports |= block.exports
            if not block.successors:
                return
            targets = {block.successors[0]: lanes}
            if block.condition and block.successors[0] != block.successors[1]:
                taken = block.condition(frame)
                count = np.count_nonzero(taken)
                if count == 0:
                    targets = {block.successors[1]: lanes}
                elif count < len(taken):
                    targets = {block.successors[0]: lanes[taken], block.successors[1]: lanes[~taken]}
            if block.barrier or len(targets) > 1 or (self.ready and min(targets) >= min(self.ready)):
                break
            (at,) = targets
        self.save(frame, exports)
        if block.barrier:
            self.waiting.setdefault(at, []).append(lanes)
        else:
            for target, threads in targets.items():
                self.ready.setdefault(target, []).append(threads)

    def save(self, frame: Frame, names: set[str]) -> None:
        if frame.whole:
            self.registers.update((name, frame[name]) for name in names)
            self.private.clear()
            return
        for name in names:
            value = frame[name]
            if name not in self.private:
                old = self.registers.get(name)
                self.registers[name] = np.full(self.size, 0 if old is None else old, value.dtype)
                self.private.add(name)
            self.registers[name][frame.lanes] = value

    def end_interval(self) -> None:
        self.launch.intervals += 1
        for window in self.memory.windows.values():
            buffer = window.buffer
            if buffer.recent:
                self.launch.check_races(buffer, buffer.recent, 1)
                if window.space == "global":
                    buffer.earlier += buffer.recent
                buffer.recent = []

    def release(self) -> None:
        """Every thread has exited or stands at a barrier. Those of a block must all stand at the same one."""
        for at, groups in self.waiting.items():
            lanes, block, size = _united(groups), self.launch.kernel.blocks[at], self.launch.block_size
            arrived = np.bincount(lanes // size)
            if len(partial := ((arrived > 0) & (arrived < size)).nonzero()[0]):
                members = np.arange(partial[0] * size, (partial[0] + 1) * size)
                absent = self.launch.who(int(np.setdiff1d(members, lanes)[0]) + self.first * size)
                detail = f"{arrived[partial[0]]} of {size} threads wait at the barrier; {absent} does not reach it."
                raise self.launch.error("divergent barrier", block.barrier, detail)
            self.ready.setdefault(block.successors[0], []).append(lanes)
        self.waiting = {}


# What instructions need to know about a thread, besides PTX's special registers. A slot is 32 * warp + lane.
_DERIVED: dict[str, Callable[[Wave], Array]] = {
    "%lane": lambda wave: np.arange(wave.size),
    "%thread": lambda wave: wave.fetch("%lane") + wave.first * wave.launch.block_size,
    "%block": lambda wave: wave.fetch("%lane") // wave.launch.block_size,
    "%rank": lambda wave: wave.fetch("%lane") % wave.launch.block_size,
    "%slot": lambda wave: wave.fetch("%block") * (wave.warps // wave.blocks * 32) + wave.fetch("%rank"),
    "%laneid": lambda wave: (wave.fetch("%rank") & 31).astype("u4"),
    "%warpid": lambda wave: wave.fetch("%rank") >> 5,
    "%lanemask_eq": lambda wave: np.uint32(1) << wave.fetch("%laneid"),
    "%lanemask_lt": lambda wave: wave.fetch("%lanemask_eq") - 1,
    "%lanemask_le": lambda wave: wave.fetch("%lanemask_eq") * 2 - 1,
    "%lanemask_ge": lambda wave: ~wave.fetch("%lanemask_lt"),
    "%lanemask_gt": lambda wave: ~wave.fetch("%lanemask_le"),
}


def _united(groups: list[Array]) -> Array:
    return groups[0] if len(groups) == 1 else np.sort(np.concatenate(groups), kind="stable")
