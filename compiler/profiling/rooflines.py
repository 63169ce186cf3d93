"""How much work a step did, and how much the machine could have done in the same time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from kcompile import timing
from kcompile.dialects import sizes
from kcompile.runtime.probes import Probe
from kcompile.trees import leaves

_COPIED_BYTES = {"cpu": 64 << 20, "cuda": 256 << 20}  # Source and copy together must not fit the last-level cache.
_MATRIX_SIZE = {"cpu": 768, "cuda": 4096}
_TRIALS = 6


class Work(NamedTuple):
    bytes: int = 0
    operations: int = 0  # a multiply-add is one, and an exponential about twelve
    device: torch.device = torch.device("cpu")
    is_double: bool = False


class Peaks:
    """Each profile measures its own, since they change with the number of threads and with the machine's other work."""

    def __init__(self) -> None:
        self._bandwidth, self._speed = functools.cache(_bandwidth), functools.cache(_speed)

    def seconds(self, work: Work) -> tuple[float, float]:
        """Of moving the bytes, and of doing the arithmetic."""
        memory = work.bytes and work.bytes / self._bandwidth(work.device)
        return memory, work.operations and work.operations / self._speed(work.device, work.is_double)


def work_of(probe: Probe, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Work:
    tensors = [item for item in leaves((args, kwargs, result)) if isinstance(item, Tensor)]
    if probe.kind == "eager" or not tensors:
        return Work()
    elements: list[int] = list(map(_elements, tensors))
    if probe.kind == "kernel":
        names = {f"n{at}": value for at, value in enumerate(args[len(args) - probe.symbols :])} | sizes.FUNCTIONS
        operations = eval(_compiled(probe.operations), names)
        for at, accesses in enumerate(probe.accesses):
            elements[at] = min(elements[at], eval(_compiled(accesses), names)) if accesses else elements[at]
    else:
        operations = _multiply_adds(probe.name, args, kwargs, result)
    moved = sum(count * tensor.element_size() for count, tensor in zip(elements, tensors, strict=True))
    return Work(moved, operations, tensors[0].device, any(tensor.dtype is torch.float64 for tensor in tensors))


@functools.lru_cache(maxsize=256)
def _compiled(expression: str) -> Any:
    return compile(expression, "<kcompile work>", "eval")


def _elements(tensor: Tensor) -> int:
    if tensor.layout is not torch.strided:
        return tensor._nnz()
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)


def _multiply_adds(callee: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    """torch has formulas for matrix products, convolutions and attention."""
    library, name, _ = callee.split(".")
    formula = flop_registry.get(getattr(getattr(torch.ops, library), name))
    is_dense = all(item.layout is torch.strided for item in leaves(args) if isinstance(item, Tensor))
    return formula(*args, **kwargs, out_val=result) // 2 if formula and is_dense else 0


def _bandwidth(device: torch.device) -> float:
    """Bytes a second, read and written, of a large copy."""
    source, copy = torch.ones(2, _COPIED_BYTES[device.type] // 4, dtype=torch.float32, device=device)
    return 2 * source.nbytes / _fastest(lambda: copy.copy_(source), device)


def _speed(device: torch.device, is_double: bool) -> float:
    """Multiply-adds a second, of a large matrix product. On an AMD EPYC, oneDNN's is twice as fast as `torch.mm`."""
    size, dtype = _MATRIX_SIZE[device.type], torch.float64 if is_double else torch.float32
    left, right, out = torch.ones(3, size, size, dtype=dtype, device=device)
    seconds = _fastest(functools.partial(torch.mm, left, right, out=out), device)
    if device.type == "cpu" and torch.backends.mkldnn.is_available():  # it has no float64, which takes twice as long
        product = functools.partial(torch.nn.functional.linear, left.float().to_mkldnn(), right.float().to_mkldnn())
        with torch.autocast("cpu", enabled=False):
            seconds = min(seconds, _fastest(product, device) * (2 if is_double else 1))
    return size**3 / seconds


def _fastest(call: Callable[[], object], device: torch.device) -> float:
    return min(timing.seconds(call, 1, device.type) for _ in range(_TRIALS))
