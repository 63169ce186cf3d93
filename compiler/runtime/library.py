"""Library calls at run time: finding the op, flattening what it returns, and holding that to its declared type."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kcompile import errors


def overload(callee: str) -> Any:
    namespace, name, variant = callee.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), variant)


def _flatten(result: Any) -> Iterator[Any]:
    if isinstance(result, tuple | list):
        for item in result:
            yield from _flatten(item)
    elif result is not None:
        yield result


def caller(callee: str) -> Callable[..., Sequence[Any]]:
    """The op, returning a flat sequence. The graph holds autocast's casts already, and gradients are taken outside."""
    op = overload(callee)

    def call(*args: Any, **kwargs: Any) -> Sequence[Any]:
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            result = op(*args, **kwargs)
        return (result,) if isinstance(result, torch.Tensor) else tuple(_flatten(result))

    return call


def view(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    """`base`'s memory, in a tensor that autograd does not know as a view."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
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
