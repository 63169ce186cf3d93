"""Loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kcompile.backends.simulator import floats
from kcompile.backends.simulator.faults import Fault
from kcompile.backends.simulator.memory import POISON, Window, owned_bytes
from kcompile.backends.simulator.parser import Address, Operand, Register, Symbol
from kcompile.backends.simulator.races import Access, Kind
from kcompile.backends.simulator.registers import TYPES, Array, Decoder, Frame, Step, parts

_SCOPES = ("cta", "gpu", "sys")
_ORDERINGS = ("relaxed", "acquire", "release", "acq_rel")


class _MemoryInstruction:
    """The address of one memory instruction: resolves it, checks it, and records it for races and counters."""

    def __init__(self, decoder: Decoder, address: Operand, kind: Kind, count: int = 1) -> None:
        if not isinstance(address, Address):
            raise decoder.unknown()
        self.instruction, self.kind, self.count = decoder.instruction, kind, count
        self.atomic = kind in (Kind.ATOMIC_READ, Kind.ATOMIC_WRITE)
        self.space = decoder.take("global", "shared", "local", "const")
        self.dtype = TYPES[decoder.type]
        self.width = self.dtype.itemsize * count
        bits = address.base.bits if isinstance(address.base, Register) else 64
        self.base = decoder.reader(address.base, f"u{bits}")
        self.offset = np.array([address.offset % (1 << bits)], f"u{bits // 8}")

    def resolve(self, frame: Frame) -> Iterator[tuple[Window, Array | slice, Array]]:
        """Yields each window that is addressed, which threads address it, and their offsets in its buffer."""
        wave = frame.wave
        addresses = frame.spread((self.base(frame) + self.offset).astype("u8", copy=False))
        for window, chosen, offsets in wave.memory.locate(addresses, self.width, self.atomic):
            if self.space not in ("", window.space):
                raise Fault("out-of-bounds access", 0, f"{window.name} is not in {self.space} memory.")
            if wave.counters:
                self.count_traffic(frame, window, chosen, offsets)
            if window.stride:
                offsets = offsets + window.stride * frame["%block" if window.space == "shared" else "%lane"][chosen]
            else:
                offsets = offsets + window.start
            if window.space != "local":
                threads = frame["%thread"][chosen]
                window.buffer.recent.append(Access(self.kind, offsets, self.width, threads, self.instruction))
            yield window, chosen, offsets

    def count_traffic(self, frame: Frame, window: Window, chosen: Array | slice, offsets: Array) -> None:
        counters, slots = frame.wave.counters, frame["%slot"][chosen]
        assert counters
        atomics = len(offsets) if self.instruction.opcode.startswith(("atom", "red")) else 0
        if window.space == "shared":
            counters.count_shared(slots, offsets, self.width)
            counters.shared_atomics += atomics
        elif window.space == "global":
            writes = self.kind in (Kind.WRITE, Kind.ATOMIC_WRITE)
            counters.count_global(slots >> 5, offsets + window.start, self.width, writes)
            counters.global_atomics += atomics

    def rows(self, data: Array) -> Array:
        """A buffer, or its flags, with a row for each place that this instruction could access."""
        return data.view(f"u{self.dtype.itemsize}").reshape(-1, self.count)

    def require_written(self, frame: Frame, window: Window, chosen: Array | slice, offsets: Array) -> None:
        buffer = window.buffer
        if buffer.written is None or (self.atomic and window.element < self.dtype.itemsize):
            return
        index = offsets // self.width
        written = self.rows(buffer.written).take(index, axis=0).view(bool)
        if written.all():
            return
        # torch writes without telling the simulator, but it does replace the poison.
        stale = ~written & (self.rows(buffer.data).take(index, axis=0).view("u1") == POISON)
        stale = stale.reshape(len(index), -1, min(window.element, self.width)).all(axis=2).any(axis=1)
        if stale.any():
            k = stale.argmax()
            place = offsets[k] % window.stride if window.stride else offsets[k] - window.start
            detail = f"Nothing has written offset {place} of {window.name} ({window.space})."
            raise Fault("uninitialised read", int(np.arange(len(frame.lanes))[chosen][k]), detail)


def _parameter(decoder: Decoder) -> Step:
    target, address = decoder.operands
    if not (isinstance(address, Address) and isinstance(address.base, Symbol)):
        raise decoder.unknown()
    name, dtype = address.base.name, TYPES[decoder.type]
    writers = [decoder.writer(operand, decoder.type) for operand in parts(target)]

    def step(frame: Frame) -> None:
        values = np.frombuffer(frame.wave.parameters[name], dtype, len(writers), address.offset)
        for k, write in enumerate(writers):
            write(frame, values[k : k + 1])

    return step


def _is_atomic(decoder: Decoder) -> bool:
    decoder.take(*_SCOPES)
    return bool(decoder.take("volatile", *_ORDERINGS))


def _load(decoder: Decoder) -> Step:
    decoder.take("v2", "v4", "v8")
    if decoder.take("param"):
        return _parameter(decoder)
    decoder.take("nc", "ca", "cg", "cs")
    writers = [decoder.writer(operand, decoder.type) for operand in parts(decoder.operands[0])]
    site = _MemoryInstruction(
        decoder, decoder.operands[1], Kind.ATOMIC_READ if _is_atomic(decoder) else Kind.READ, len(writers)
    )

    def step(frame: Frame) -> None:
        values = np.empty((site.count, len(frame.lanes)), site.dtype)
        for window, chosen, offsets in site.resolve(frame):
            site.require_written(frame, window, chosen, offsets)
            values[:, chosen] = site.rows(window.buffer.data).take(offsets // site.width, axis=0).view(site.dtype).T
        for write, value in zip(writers, values, strict=True):
            write(frame, value)

    return step


def _store(decoder: Decoder) -> Step:
    decoder.take("v2", "v4", "v8")
    decoder.take("wb", "cg", "cs")
    bits = TYPES[decoder.type].itemsize * 8
    readers = [decoder.reader(operand, decoder.type) for operand in parts(decoder.operands[1])]
    site = _MemoryInstruction(
        decoder, decoder.operands[0], Kind.ATOMIC_WRITE if _is_atomic(decoder) else Kind.WRITE, len(readers)
    )
    flags = int.from_bytes(b"\1" * (bits // 8), "little")

    def step(frame: Frame) -> None:
        values = np.empty((len(frame.lanes), site.count), site.dtype)
        for k, read in enumerate(readers):
            values[:, k] = read(frame)
        for window, chosen, offsets in site.resolve(frame):
            order = frame.wave.arrival(len(offsets)) if site.atomic else slice(None)
            index = offsets[order] // site.width
            site.rows(window.buffer.data)[index] = values[chosen][order].view(f"u{bits // 8}")
            if window.buffer.written is not None:
                site.rows(window.buffer.written)[index] = flags

    return step


_UPDATES: dict[str, Any] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
}


def _in_turn(memory: Array, index: Array, values: Array, update: Callable[..., Array]) -> Array:
    """Applies the updates in their order, and returns what each found. A round takes one update of every address."""
    order = np.argsort(index, kind="stable")
    turn = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    found = np.empty_like(values)
    for chosen in np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1]):
        found[chosen] = memory[index[chosen]]
        memory[index[chosen]] = update(found[chosen], values[chosen])
    return found


def _compare_and_swap(memory: Array, index: Array, expected: Array, values: Array) -> Array:
    """In each round, first all that would change nothing take their turn, then one other for each address."""
    found = np.empty_like(values)
    pending = np.arange(len(index))
    while len(pending):
        found[pending] = memory[index[pending]]
        pending = pending[(found[pending] == expected[pending]) & (found[pending] != values[pending])]
        _, first = np.unique(index[pending], return_index=True)
        memory[index[pending[first]]] = values[pending[first]]
        pending = np.delete(pending, first)
    return found


def _require_neighbours_kept(
    site: _MemoryInstruction, window: Window, offsets: Array, before: Array, after: Array
) -> None:
    """For a word-wide atomic on narrower elements."""
    changed = (before ^ after).view("u1").reshape(len(offsets), -1) != 0
    if (changed & ~owned_bytes(window, offsets - window.start, site.width)).any():
        raise Fault("out-of-bounds access", 0, f"An atomic changes bytes next to {window.name}.")


def _atomic(decoder: Decoder) -> Step:
    _is_atomic(decoder)
    decoder.take("noftz")
    operation, type_ = decoder.take("cas", *_UPDATES), decoder.type
    if not operation:
        raise decoder.unknown()
    target, address, *sources = decoder.operands if decoder.name == "atom" else (Symbol("_"), *decoder.operands)
    count = int(decoder.take("v2", "v4", "v8")[1:] or 1) if decoder.name == "red" else 1
    site = _MemoryInstruction(decoder, address, Kind.ATOMIC_WRITE, count)
    if any(len(parts(operand)) != count for operand in sources) or (count > 1 and site.space != "global"):
        raise decoder.unknown()
    write = decoder.writer(target, type_)
    readers = [[decoder.reader(part, type_) for part in parts(operand)] for operand in sources]
    update = floats.in_format(_UPDATES[operation], type_) if type_ in floats.FORMATS else _UPDATES.get(operation)
    blind = isinstance(update, np.ufunc) and not (isinstance(target, Register) and target.name in decoder.used)

    def step(frame: Frame) -> None:
        found = np.zeros(len(frame.lanes), site.dtype)
        for window, chosen, offsets in site.resolve(frame):
            site.require_written(frame, window, chosen, offsets)
            order = frame.wave.arrival(len(offsets))
            memory = window.buffer.data.view(site.dtype)
            index = np.concatenate([offsets[order] // site.dtype.itemsize + k for k in range(count)])
            operands = [np.concatenate([frame.spread(r(frame))[chosen][order] for r in vector]) for vector in readers]
            positions, before = np.tile(np.arange(len(found))[chosen][order], count), memory[index]
            if update is None:
                found[positions] = _compare_and_swap(memory, index, *operands)
            elif blind and isinstance(update, np.ufunc):
                update.at(memory, index, operands[0])
            else:
                found[positions] = _in_turn(memory, index, operands[0], update)
            if type_ == "f32" and window.space == "global":  # the hardware's adder there has no subnormals
                memory[index] = floats.flush(memory[index])
            if window.element < site.width and window.space == "global" and type_ not in floats.FORMATS:
                _require_neighbours_kept(site, window, offsets[order], before, memory[index])
        write(frame, found)

    return step


def _fence(decoder: Decoder) -> Step:
    """Memory is always consistent here."""
    decoder.take("sc", *_ORDERINGS)
    decoder.take("gl", *_SCOPES)
    return lambda frame: None


INSTRUCTIONS: dict[str, Callable[[Decoder], Step]] = {
    "ld": _load,
    "st": _store,
    "atom": _atomic,
    "red": _atomic,
    "fence": _fence,
    "membar": _fence,
}
