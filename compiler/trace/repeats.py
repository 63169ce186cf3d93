"""Index arithmetic that a function repeats, as each layer of a graph network does, is recorded once.

Every layer then reads the same masks and indices, with the same symbols for their lengths. So they are computed,
checked, sorted and saved once. Floats are left alone: sharing them would keep large tensors alive for longer.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kcompile.trace import private
from kcompile.trace.graph import Meta, Value
from kcompile.trace.storages import Scope
from kcompile.trace.symbols import SYMBOLIC

aten = torch.ops.aten

_SELECTIONS = {aten.index.Tensor, aten.nonzero.default}


def key(target: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any]) -> Hashable | None:
    """What two ops that give the same integers or booleans have in common. None for any other op."""
    if not results or any(not isinstance(meta, Meta) or meta.dtype.is_floating_point for meta in results):
        return None
    if getattr(target, "namespace", None) != "aten" or torch.Tag.nondeterministic_seeded in target.tags:
        return None
    layouts = [(meta.shape, meta.strides, meta.dtype, meta.device) for meta in results]
    return target, _spelled((args, tuple(kwargs.items()), layouts))


def _spelled(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return tuple(map(_spelled, item))
    if isinstance(item, SYMBOLIC):
        return type(item), item.node.expr
    # The spelling tells 1 from 1.0 and True, and 0.0 from -0.0.
    return repr(item) if isinstance(item, int | float | complex) else item


@contextmanager
def counting_once(scope: Scope, read: Callable[[Tensor], Value], op: Any, args: Sequence[Any]) -> Iterator[None]:
    """Around the inference of a selection: masks with the same contents select the same number of elements.

    A backward pass gets symbols of its own, since it may be traced after the forward function has been compiled.
    """
    if op not in _SELECTIONS or private.running_backward_node() is not None:
        yield
        return
    operands = args[1] if op is aten.index.Tensor else args
    masks = [(item, read(item)) for item in operands if item is not None and item.dtype is torch.bool]
    for mask, value in masks:
        if value in scope.counts:
            private.set_selected_count(mask, scope.counts[value])
    yield
    for mask, value in masks:
        if isinstance(count := private.selected_count(mask), torch.SymInt):
            scope.counts[value] = count
