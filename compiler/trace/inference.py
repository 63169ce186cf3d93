"""What fake tensors have answered, so that an op on operands that look the same is not worked out again.

With a symbol among its sizes, one addition costs fake tensors a millisecond of reasoning, and a model runs thousands
of ops on a few dozen shapes. torch's own cache gives up on sizes that come from data.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcompile.trace import private, views
from kcompile.trace.symbols import Symbols
from kcompile.trees import leaves

aten = torch.ops.aten

_PLAIN = (bool, int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_ANY_FLOAT = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar}


class _Unrepeatable(Exception):
    """The op may depend on more of an argument than can be written down here."""


class _Result(NamedTuple):
    layout: tuple[Any, Any, Any, torch.dtype, torch.device]
    """Sizes, strides, offset, dtype and device."""
    is_view: bool


@cache
def _goes_by_looks(op: Any) -> bool:
    """Whether the op's result depends on nothing but its operands' sizes, strides, dtypes and devices."""
    reads_data = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags)
    is_plain = op.namespace == "aten" and not op._schema.is_mutable and "strided" not in op.name()
    return is_plain and (not reads_data or op is aten.index.Tensor)


def _extent(size: Any) -> Hashable:
    return size if type(size) is int else private.expression_of(size)


def _looks(op: Any, item: Any) -> tuple[Any, ...]:
    kind = type(item)
    if kind is private.FakeTensor:
        is_mask = op is aten.index.Tensor and item.dtype in (torch.bool, torch.uint8)
        if is_mask or not private.is_ordinary_fake(item):
            raise _Unrepeatable
        extents = *item.shape, *item.stride(), 0 if torch.Tag.pointwise in op.tags else item.storage_offset()
        return item.dtype, item.fake_device, *map(_extent, extents)
    if kind in _PLAIN:
        return kind, item
    if kind is float:
        return kind, None if op in _ANY_FLOAT else item
    if kind is torch.SymInt:
        return kind, _extent(item)
    if isinstance(item, (list, tuple)):
        return tuple([_looks(op, inner) for inner in item])
    raise _Unrepeatable


class Inferences:
    def __init__(self, mode: private.FakeTensorMode, symbols: Symbols) -> None:
        self._mode, self._symbols = mode, symbols
        self._known: dict[Hashable, Any] = {}

    def key(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable | None:
        """It covers what is known of the symbols, so that nothing learnt in a branch is used after it."""
        if not _goes_by_looks(op):
            return None
        try:
            return op, _looks(op, (*args, *kwargs.items())), self._symbols.knowledge(), torch.get_default_dtype()
        except _Unrepeatable:
            return None

    def recall(self, key: Hashable, args: tuple[Any, ...]) -> Any:
        """New fake tensors like those that the op gave before, or None."""

        def made(result: _Result) -> Tensor:
            return private.new_fake(self._mode, *result.layout, args[0] if result.is_view else None)

        known = self._known.get(key)
        return None if known is None else type(known)(map(made, known)) if type(known) in (list, tuple) else made(known)

    def remember(self, key: Hashable, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        operands = [item for item in leaves((args, kwargs)) if isinstance(item, Tensor)]
        storages = list(map(private.storage_identity, operands))

        def described(item: Any) -> _Result:
            if type(item) is not private.FakeTensor or not private.is_ordinary_fake(item) or item.requires_grad:
                raise _Unrepeatable
            storage, offset = private.storage_identity(item), item.storage_offset()
            if views.is_view(op):
                is_usual = storage == storages[0] and item is not args[0] and item.dtype == args[0].dtype
            else:
                is_usual = storage not in storages and type(offset) is int and offset == 0
                storages.append(storage)
            if not is_usual:
                raise _Unrepeatable
            return _Result((item.shape, item.stride(), offset, item.dtype, item.fake_device), views.is_view(op))

        with contextlib.suppress(_Unrepeatable):
            is_several = type(result) in (list, tuple)
            self._known[key] = type(result)(map(described, result)) if is_several else described(result)
