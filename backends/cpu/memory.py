"""Memory for results and temporaries.

Page faults cost more than most kernels: writing 64 MB takes about six times as long into fresh pages as into used
ones. So large blocks ask for huge pages, and are used again once nothing refers to them.
"""

from __future__ import annotations

import collections
import ctypes
import math
import mmap
import os
import sys
import threading
from collections.abc import Sequence

import torch

from kcompile.backend import Allocator
from kcompile.runtime import private

# Below this, malloc reuses memory by itself.
_SMALLEST_POOLED = 128 << 10
_POOL_BYTES = 512 << 20
_POOL_BLOCKS = 32
# A block that this many requests have passed over belongs to sizes that are gone, or to the user for good.
_PATIENCE = 64
_HUGE_PAGE = 2 << 20

_empty: Allocator = private.empty_on_cpu


def _advise_huge_pages(address: int, size: int) -> None:
    if size >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


class _Allocation:
    def __init__(self, storage: torch.UntypedStorage, used_at: int) -> None:
        self.storage = storage
        self.address, self.size = storage.data_ptr(), storage.nbytes()
        self.used_at = used_at

    def is_idle(self) -> bool:
        """No tensor and no Python name refers to the storage, and nobody has resized it or shared it."""
        return (
            private.users_of(self.storage) == 1
            and sys.getrefcount(self.storage) == 2
            and (self.storage.data_ptr(), self.storage.nbytes()) == (self.address, self.size)
            and self.storage.resizable()
            and not self.storage.is_shared()
        )


class _Pool:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.blocks: list[_Allocation] = []
        """The least recently used first."""
        self.requests = 0
        self.sizes: collections.deque[int] = collections.deque(maxlen=_PATIENCE)
        """Of the last requests that found no block."""
        self.lock = threading.Lock()

    def empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_POOLED:
            return _empty(shape, strides, dtype)
        with self.lock:
            self.requests += 1
            # The sizes must match exactly, or saving the tensor would save what an earlier one held too.
            block = next((block for block in reversed(self.blocks) if block.size == size and block.is_idle()), None)
            if block is None:
                return self._fresh(shape, strides, dtype, size)
            block.used_at = self.requests
            self.blocks.remove(block)
            self.blocks.append(block)
            with private.below_autograd():
                return _empty((0,), (1,), dtype).set_(block.storage, 0, shape, strides)

    def _fresh(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, size: int) -> torch.Tensor:
        blocks = self.blocks
        while blocks and (
            len(blocks) >= _POOL_BLOCKS
            or self.requests - blocks[0].used_at > _PATIENCE
            or sum(block.size for block in blocks) + size > _POOL_BYTES
        ):
            del blocks[0]
        tensor = _empty(shape, strides, dtype)
        _advise_huge_pages(tensor.data_ptr(), size)
        # A size that has not come before may not come again, and its block should go when its tensor does.
        if size <= _POOL_BYTES and size in self.sizes:
            blocks.append(_Allocation(tensor.untyped_storage(), self.requests))
        self.sizes.append(size)
        return tensor


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.clear)


def release() -> None:
    """Forgets every block, so that each is freed as soon as nothing else refers to it."""
    with _pool.lock:
        _pool.blocks.clear()


def allocator(size: int | None) -> Allocator:
    return _empty if size is not None and size < _SMALLEST_POOLED else _pool.empty
