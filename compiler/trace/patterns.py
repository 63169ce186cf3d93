"""Where the zeros are in the tensors that a function holds, such as Clebsch-Gordan coefficients.

A program may skip those zeros. It still reads the other values on each call, so only the pattern must be guarded.
"""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from kcompile.trace import private
from kcompile.trace.graph import Value

_LARGEST = 1 << 22  # elements: each call reads them all, which at this size takes about a millisecond
_MOST_ENTRIES = 1 << 17  # each is a row of a table in the program

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class Pattern:
    def __init__(self, tensor: Tensor) -> None:
        self._seen, self._is_zero = tensor.detach().clone(), tensor == 0
        self.places: np.ndarray = (~self._is_zero).nonzero().T.cpu().numpy()
        """The coordinates of the non-zeros, with a row for each dimension."""
        self.digest = hashlib.sha256(self.places.tobytes()).digest()
        self.device, self.is_relied_on = tensor.device, False

    def holds_for(self, tensor: Tensor) -> bool:
        """Whether a tensor of the same sizes and strides has no other non-zeros. Most often its bytes are the same."""
        seen = self._seen
        if seen.is_cpu and seen.stride() == tensor.stride() and not tensor.is_neg():
            if _memcmp(seen.data_ptr(), tensor.data_ptr(), seen.nbytes) == 0:
                return True
        with private.on_real_tensors():
            return not ((tensor != 0) & self._is_zero).any()


class Together:
    """Guards several patterns at once, since each answer from a GPU is a wait for it."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        with private.eagerly():
            self._is_zero = torch.cat([pattern._is_zero.flatten() for pattern in patterns])

    def hold_for(self, *tensors: Tensor) -> bool:
        with private.on_real_tensors():
            return not torch.cat([tensor.flatten() for tensor in tensors]).logical_and(self._is_zero).any()


class Patterns:
    def __init__(self) -> None:
        self.found: dict[Value, Pattern | None] = {}
        self._offered: dict[Value, tuple[Tensor, Callable[[bytes], object]]] = {}

    def offer(self, value: Value, real: Tensor, has_changed: Callable[[bytes], object] = lambda digest: False) -> None:
        """`has_changed` tells, from a pattern's digest, whether an earlier compilation saw another."""
        self._offered[value] = real, has_changed

    def of(self, value: Value) -> Pattern | None:
        """Its pattern, if at least half of it is zeros."""
        if value in self._offered:
            real, has_changed = self._offered.pop(value)
            with private.eagerly():
                pattern = Pattern(real) if _is_sparse(real) else None
            self.found[value] = None if pattern is None or has_changed(pattern.digest) else pattern
        return self.found.get(value)

    def close(self) -> dict[Value, Pattern]:
        """The patterns that must be guarded. No other is relied on from now on."""
        relied_on = {value: pattern for value, pattern in self.found.items() if pattern and pattern.is_relied_on}
        self.found, self._offered = dict(relied_on), {}
        return relied_on


def _is_sparse(tensor: Tensor) -> bool:
    if tensor.is_meta or not tensor.is_floating_point() or tensor.itemsize < 4 or tensor.numel() > _LARGEST:
        return False
    if tensor.dim() < 2:
        return False
    return 0 < int(torch.count_nonzero(tensor)) <= min(tensor.numel() // 2, _MOST_ENTRIES)
