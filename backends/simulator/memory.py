"""The simulated address space, which checks every access.

Each pointer argument and each variable gets a window of its own, far from the others, so an access that runs off one
tensor is caught even where another lies next to it in the host's memory.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch

from kcompile.backends.simulator.faults import Fault
from kcompile.backends.simulator.races import Access
from kcompile.backends.simulator.registers import Array

POISON = 0x7F  # as a float16 it is NaN and as anything wider it is huge, so an unwritten result stands out too
_WIDEST = 32  # the most bytes that one thread accesses at once

# Shared and local addresses must fit in 32 bits, so variables get narrow windows and arguments wide ones.
_VARIABLE_BITS, _ARGUMENT_BITS = 22, 44

_written: weakref.WeakKeyDictionary[torch.UntypedStorage, Array] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Buffer:
    data: Array  # bytes
    written: Array | None  # a flag for each byte; None if all were written before
    recent: list[Access] = field(default_factory=list)  # since the last barrier
    earlier: list[Access] = field(default_factory=list)


@dataclass(eq=False)
class Window:
    name: str
    space: str
    buffer: Buffer
    address: int
    size: int
    start: int = 0  # of the window in the buffer
    stride: int = 0  # between the copies of blocks, for shared memory, or of threads, for local memory
    element: int = 4
    own: Array | None = None  # for a view with gaps, which elements of its span it has


def variable_address(number: int) -> int:
    return (2 * number + 3) << _VARIABLE_BITS - 1


def _key(address: int) -> int:
    return address >> _ARGUMENT_BITS << _ARGUMENT_BITS or address >> _VARIABLE_BITS


def _padded(size: int) -> int:
    return -(-size // _WIDEST) * _WIDEST


def _bytes_of(storage: torch.UntypedStorage) -> tuple[int, Array]:
    """The storage's memory, grown to aligned ends so that it can be viewed at any width, and its address."""
    first = storage.data_ptr() // _WIDEST * _WIDEST
    size = _padded(storage.data_ptr() + storage.nbytes() - first)
    if not size:
        return first, np.zeros(_WIDEST, "u1")
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (first, False)}
    return first, np.asarray(SimpleNamespace(__array_interface__=interface))


def mark_uninitialised(tensor: torch.Tensor) -> None:
    """Makes it an error to read the tensor's storage before it is written, by a kernel or by torch."""
    storage = tensor.untyped_storage()
    first, data = _bytes_of(storage)
    start = storage.data_ptr() - first
    data[start : start + storage.nbytes()] = POISON
    _written[storage] = np.zeros(len(data), bool)


def _span(tensor: torch.Tensor) -> tuple[int, Array | None]:
    """How many elements lie from the tensor's first to its last, and which are its own if not all are."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel(), None
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    own = np.zeros(span, bool)  # only the pages that are marked cost anything
    np.lib.stride_tricks.as_strided(own, tuple(tensor.shape), tensor.stride())[...] = True
    return span, None if span <= tensor.numel() and own.all() else own


class Memory:
    """What one launch can address."""

    def __init__(self) -> None:
        self.windows: dict[int, Window] = {}
        self.storages: dict[int, Buffer] = {}

    def map_tensor(self, tensor: torch.Tensor, number: int) -> int:
        """Returns the address by which the kernel knows the tensor: aligned just as the real one is."""
        storage = tensor.untyped_storage()
        first, data = _bytes_of(storage)
        written = _written.get(storage)
        if written is not None and len(written) != len(data):  # resized since
            written = None
        buffer = self.storages.setdefault(storage.data_ptr(), Buffer(data, written))
        span, own = _span(tensor)
        element, pointer = tensor.element_size(), tensor.data_ptr()
        address = ((2 * number + 3) << _ARGUMENT_BITS - 1) + pointer % 256
        start = pointer - first if span else 0
        window = Window(f"argument {number}", "global", buffer, address, span * element, start, 0, element, own)
        self.windows[_key(address)] = window
        return address

    def map_variable(self, name: str, space: str, address: int, size: int, copies: int, initial: bytes) -> None:
        """Shared and local variables start unwritten, in one copy for each block or thread."""
        private = space in ("shared", "local")
        data = np.full(_padded(size) * copies, POISON if private else 0, "u1")
        data[: len(initial)] = np.frombuffer(initial, "u1")
        buffer = Buffer(data, np.zeros(len(data), bool) if private else None)
        self.windows[_key(address)] = Window(name, space, buffer, address, size, 0, _padded(size) * private)

    def locate(self, addresses: Array, width: int, atomic: bool) -> Iterator[tuple[Window, Array | slice, Array]]:
        """Yields each window that is addressed, which threads address it, and their offsets in it."""
        window = self.windows.get(_key(int(addresses[0])))
        if window and window.size >= width:
            offsets = addresses - np.uint64(window.address)
            if offsets.max() <= window.size - width and window.own is None:
                if int(np.bitwise_or.reduce(addresses)) % width == 0:
                    yield window, slice(None), offsets.view(np.int64)
                    return
        wide = addresses >> _ARGUMENT_BITS << _ARGUMENT_BITS
        keys = np.where(wide, wide, addresses >> _VARIABLE_BITS)
        for key in np.unique(keys):
            (positions,) = (keys == key).nonzero()
            window = self.windows.get(int(key))
            if window is None:
                detail = f"The address {int(addresses[positions[0]]):#x} is in no argument or variable."
                raise Fault("out-of-bounds access", int(positions[0]), detail)
            offsets = (addresses[positions] - np.uint64(window.address)).view(np.int64)
            _check(window, positions, offsets, width, atomic)
            yield window, positions, offsets


def owned_bytes(window: Window, offsets: Array, width: int) -> Array:
    """For each access, which of its bytes are the window's."""
    places = offsets[:, None] + np.arange(width)
    owned = (places >= 0) & (places < window.size)
    if window.own is not None:
        owned &= window.own[np.where(owned, places // window.element, 0)]
    return owned


def _check(window: Window, positions: Array, offsets: Array, width: int, atomic: bool) -> None:
    # A GPU has no atomics narrower than a word. One may reach past narrow elements if it changes nothing there.
    owned = owned_bytes(window, offsets, width)
    inside = owned.any(axis=1) if atomic and window.element < width == 4 else owned.all(axis=1)
    aligned = (offsets + window.address) % width == 0
    for kind, right in (("out-of-bounds access", inside), ("misaligned access", aligned)):
        if not right.all():
            k = right.argmin()
            layout = f"{window.size} bytes" + (", with gaps" if window.own is not None else "")
            detail = f"It accesses {width} bytes at offset {offsets[k]} of {window.name} ({window.space}, {layout})."
            raise Fault(kind, int(positions[k]), detail)
