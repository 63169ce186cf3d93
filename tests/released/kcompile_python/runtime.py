"""What the kernels' source refers to. Values are NumPy scalars; NumPy has no bf16, so that is kept as its bits."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from kcompile.dialects.primitives import MATHS
from kcompile.dialects.types import DType

TYPES = {
    dtype: np.uint16 if dtype is DType.BF16 else np.dtype(dtype.torch_name).type
    for dtype in DType
    if dtype.is_computable
}
_OF_TORCH = {getattr(torch, dtype.torch_name): np.dtype(type) for dtype, type in TYPES.items()}


def array(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's memory. `Tensor.numpy` would leave the user's tensor unable to be resized."""
    dtype = _OF_TORCH[tensor.dtype]
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    interface = {"data": (tensor.data_ptr(), False), "shape": tuple(tensor.shape), "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "typestr": dtype.str, "version": 3}))


def cast(value: Any, dtype: str) -> Any:
    if type(value) is np.uint16:
        value = np.uint32(int(value) << 16).view(np.float32)
    if dtype == "bf16":
        bits = int(np.float32(value).view(np.uint32))
        return np.uint16(0x7FC0 if value != value else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return np.array(value).astype(TYPES[DType(dtype)])[()]


def div(left: int, right: int) -> int:
    """In a size. A divisor is 0 only around a loop that does not run."""
    return left // (right or 1)


def mod(left: int, right: int) -> int:
    return left % (right or 1)


def combine(combiner: str, total: Any, value: Any, dtype: str) -> Any:
    if dtype == "bf16":
        return cast(FUNCTIONS[combiner](cast(total, "f32"), cast(value, "f32")), dtype)
    return FUNCTIONS[combiner](total, value)


def _from_torch(name: str) -> Callable[..., Any]:
    function = getattr(torch, name)
    return lambda *operands: type(operands[0])(function(*map(torch.tensor, operands)).item())


def _from_numpy(name: str) -> Callable[..., Any] | None:
    return getattr(np, {"pow": "power"}.get(name, name), None)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg abs xor floordiv mod eq ne lt le gt ge".split()},
    **{name: getattr(np, name) for name in "sqrt copysign floor ceil trunc".split()},
    **{name: _from_numpy(name) or _from_torch(name) for name in MATHS},
    "max": np.maximum,
    "min": np.minimum,
    "div": operator.truediv,
    "fma": lambda a, b, c: type(a)(np.longdouble(a) * b + c),
    "round": np.rint,
    "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "select": lambda condition, then, otherwise: then if condition else otherwise,
}


def group(keys: np.ndarray, wraps: bool, offsets: np.ndarray, order: np.ndarray) -> int | None:
    """Does what `loops.group` asks, or returns a key that is out of range."""
    count, given = len(offsets) - 1, keys.astype(np.int64)
    keys = np.where(wraps & (given < 0), given + count, given)
    if len(bad := given[(keys < 0) | (keys >= count)]):
        return int(bad[0])
    order[:] = np.argsort(keys, kind="stable")
    offsets[:] = np.searchsorted(keys[order], np.arange(count + 1))
    return None
