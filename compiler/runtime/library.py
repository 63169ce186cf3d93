"""Library calls at run time: finding the op, flattening what it returns, and holding that to its declared type."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kcompile import errors
from kcompile.runtime import private


def _overload(callee: str) -> Any:
    try:
        return operator.attrgetter(callee)(torch.ops)
    except AttributeError:
        what = f"the program calls {callee}, which this process has not defined"
        raise errors.CompileError(errors.message(what, details=["Import the library that defines it."])) from None


def operation(callee: str) -> Callable[..., Any]:
    """The op without its Python wrapper."""
    return _overload(callee).op


def gives_one_tensor(callee: str) -> bool:
    return [str(result.type) for result in private.results_of(_overload(callee))] == ["Tensor"]


def gives_plain_tensors(callee: str) -> bool:
    """Whether the real results are known to be on the promised device, and no lazy negations."""
    return callee.startswith("aten.") and all(item.alias_info is None for item in private.results_of(_overload(callee)))


def flattened(result: Any) -> list[Any]:
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in flattened(item)]
    return [] if result is None else [result]


def view(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return base.as_strided(shape, strides, int(base.storage_offset()) + offset if all(shape) else 0)


class Expected(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    callee: str
    line: errors.Line | None

    def conform(self, result: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
        if result.shape != shape or result.dtype is not self.dtype or result.device.type != self.device.type:
            what = f"{self.callee} returned another tensor than its fake implementation promised"
            details = [
                f"promised {self.dtype} {list(shape)} on {self.device}",
                f"returned {result.dtype} {list(result.shape)} on {result.device}",
            ]
            raise errors.LaunchError(errors.message(what, self.line, details))
        if result.stride() == strides and not (result.is_conj() or result.is_neg()):
            return result
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=result.device).copy_(result)
