"""Giving results eager's strides where fake tensors give others.

Fake tensors are right about contiguous operands. For any other layout each kernel of torch has habits of its own, such
as keeping an image channels-last. So the real op is asked: it runs once, on small tensors that lie as the operands do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kcompile.trace import private, schemas
from kcompile.trace.graph import Meta, contiguous_strides
from kcompile.trace.recorder import Recorder, requires_grad
from kcompile.trace.symbols import SYMBOLIC, Symbols
from kcompile.trees import leaves, mapped

aten = torch.ops.aten

# Sizes are cut to each of these in turn, until the op's other arguments, such as a padding, fit them.
_CUTS = (3, 16, math.inf)
_MOST_ELEMENTS = 1 << 24  # of a stand-in: a spec's sizes need not fit in memory
_ALWAYS_CONTIGUOUS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.normal}
_ALIKE_ON_ALL_DEVICES = {aten.index, aten.nonzero}  # and so are the pointwise ops


class _Layout(NamedTuple):
    """A tensor's type, with a likely value for each symbol."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor, symbols: Symbols) -> _Layout:
        shape, strides = (tuple(_likely(item, symbols) for item in part) for part in (tensor.shape, tensor.stride()))
        return _Layout(tensor.dtype, shape, strides)

    @property
    def order(self) -> list[int]:
        """The dimensions that have several elements, from the outermost."""
        return sorted((dim for dim, size in enumerate(self.shape) if size > 1), key=lambda dim: -self.strides[dim])

    def stand_in(self, cut: float, is_index: bool) -> Tensor:
        """It has gaps and repeats where this layout has."""
        shape, strides = [int(min(size, cut)) for size in self.shape], [0] * len(self.shape)
        step = dense = 1
        for dim in sorted(range(len(shape)), key=lambda dim: (self.strides[dim], self.shape[dim])):
            if self.strides[dim]:
                strides[dim] = step = step + (self.strides[dim] != dense)
                step, dense = step * max(shape[dim], 1), self.strides[dim] * max(self.shape[dim], 1)
        if step > _MOST_ELEMENTS:
            raise ValueError
        fill = 0 if is_index and self.dtype in (torch.int32, torch.int64) else 1
        return torch.full((step,), fill, dtype=self.dtype, device="cpu").as_strided(shape, strides)


def _likely(item: Any, symbols: Symbols) -> Any:
    if not isinstance(item, SYMBOLIC):
        return item
    if item.node.hint is not None:
        return symbols.hint(item)
    return symbols.estimate(item) if isinstance(item, torch.SymInt) else 1


def _is_row_major(layout: _Layout) -> bool:
    return layout.strides == contiguous_strides(layout.shape)


def _orders(op: Any, arguments: Any, wanted: Sequence[_Layout]) -> list[list[int]] | None:
    """How the real op's results lie. None if no stand-ins suit it."""
    is_index = torch.Tag.pointwise not in op.tags and op.overloadpacket not in (aten.floor_divide, aten.nonzero)
    for cut in _CUTS:
        try:
            with private.eagerly(), private.no_python_dispatcher(), private.without_autocast():
                args, kwargs = mapped(lambda item, cut=cut: item(cut, is_index) if callable(item) else item, arguments)  # type: ignore[misc]
                results = [item for item in leaves(op(*args, **kwargs)) if isinstance(item, Tensor)]
                found = [_Layout(item.dtype, tuple(item.shape), item.stride()).order for item in results]
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        if len(found) == len(wanted) and all(set(a) >= set(b.order) for a, b in zip(found, wanted, strict=True)):
            return [[dim for dim in a if dim in b.order] for a, b in zip(found, wanted, strict=True)]
    return None


def as_in_eager(recorder: Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    """The fake result of an op that is no view, or one like it with eager's strides."""
    results = [item for item in leaves(result) if isinstance(item, Tensor)]
    if op.namespace != "aten" or all(item.dim() < 2 for item in results) or private.running_backward_node():
        return result
    layout = functools.partial(_Layout.of, symbols=recorder.symbols)
    given, faked = list(leaves((args, kwargs))), list(map(layout, results))
    if all(map(_is_row_major, [*faked, *(layout(item) for item in given if isinstance(item, Tensor))])):
        return result
    is_alike = torch.Tag.pointwise in op.tags or op.overloadpacket in _ALIKE_ON_ALL_DEVICES
    orders = None
    if op.overloadpacket in _ALWAYS_CONTIGUOUS:
        orders = [sorted(item.order) for item in faked]
    elif (is_alike or results[0].is_cpu) and not schemas.is_random(op) and "device" not in kwargs:
        described = mapped(
            lambda item: layout(item).stand_in if isinstance(item, Tensor) else _likely(item, recorder.symbols),
            (args, kwargs),
        )
        orders = _orders(op, described, faked)
    if orders is None:
        return result
    remaining = iter(zip(faked, orders, strict=True))

    def laid_out(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        (present, order), meta = next(remaining), Meta.of(item)
        if order == present.order and (meta.memory_order() is not None or op is not aten.nonzero.default):
            return item
        order = [dim for dim in range(item.dim()) if dim not in order] + order
        strides = dict(zip(order, contiguous_strides([meta.shape[dim] for dim in order]), strict=True))
        return recorder.fake(replace(meta, strides=tuple(strides[dim] for dim in range(item.dim()))))

    return mapped(laid_out, result)


def _along_one_dimension(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For symbolic sizes torch resamples by indexing, which keeps a layout that its kernel does not."""
    result = function(input, *args, **kwargs)
    return result.contiguous() if input.dim() == 3 and kwargs.get("mode") != "area" else result


def _max_pool1d(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The CPU has a kernel of its own for when there is no gradient, and fake tensors never take it."""
    result = function(input, *args, **kwargs)
    has_own_kernel = isinstance(result, Tensor) and input.is_cpu and not requires_grad(result)
    return result.contiguous() if has_own_kernel else result


RULES: dict[Any, Callable[..., Any]] = {
    F.interpolate: _along_one_dimension,
    **dict.fromkeys([F.max_pool1d, torch.max_pool1d], _max_pool1d),
}
"""Functions that choose their op, and so their layout, by whether the tensors are real."""
