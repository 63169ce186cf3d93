"""Views as steps from a storage's root tensor, and how a write through one reaches the root."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kcompile.trace.graph import Meta, Value

aten = torch.ops.aten

Emit = Callable[[Any, tuple[Any, ...], Meta], Value]  # op, arguments, result


@dataclass(frozen=True, eq=False)
class View:
    """`op(parent, *args)`, which looks like `meta`."""

    op: Any
    args: tuple[Any, ...]
    meta: Meta


IDENTITIES = {aten.detach.default, aten.alias.default, aten.lift_fresh.default}

RESHAPES = {
    aten.view.default,
    aten._unsafe_view.default,
    aten._reshape_alias.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
}

SPLITS = {
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
}

_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
    aten.as_strided.default: aten.as_strided_scatter.default,
}

# For a view that loses nothing: the op and arguments that undo it, given its own arguments and its parent.
_INVERSES: dict[Any, Callable[[tuple[Any, ...], Meta], tuple[Any, ...]]] = {
    **dict.fromkeys(RESHAPES, lambda args, parent: (aten.view.default, list(parent.shape))),
    aten.t.default: lambda args, parent: (aten.t.default,),
    aten.transpose.int: lambda args, parent: (aten.transpose.int, *args),
    aten.permute.default: lambda args, parent: (aten.permute.default, inverse_order(args[0])),
    aten.view.dtype: lambda args, parent: (aten.view.dtype, parent.dtype),
    aten.view_as_real.default: lambda args, parent: (aten.view_as_complex.default,),
    aten.view_as_complex.default: lambda args, parent: (aten.view_as_real.default,),
    aten._conj.default: lambda args, parent: (aten._conj.default,),
    aten._neg_view.default: lambda args, parent: (aten._neg_view.default,),
}


def _select_scatter(base: torch.Tensor, row: torch.Tensor, dim: int, index: Any) -> torch.Tensor:
    """torch's batching rule takes no symbol for the index, and a loop's is one."""
    place = torch.full((1,), index, dtype=torch.int64, device=base.device)
    return aten.index_put(base, [*[None] * (dim % base.dim()), place], row.unsqueeze(dim).to(base.dtype))


BATCHED: dict[Any, Callable[..., Any]] = {
    aten.view.default: aten.reshape.default,
    aten.select_scatter.default: _select_scatter,
}
"""What stands in for a recorded op when `vmap` runs it again."""


def is_view(op: Any) -> bool:
    return op.is_view or op in RESHAPES or op in SPLITS


def is_invertible(chain: Sequence[View]) -> bool:
    return all(view.op in _SCATTERS or view.op in _INVERSES for view in chain)


def inverse_order(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=lambda position: order[position] % len(order))


def steps(op: Any, args: tuple[Any, ...], results: Sequence[Meta]) -> list[View]:
    """A step for each result of a view op. `args` lacks the tensor."""
    if op is aten.unbind.int:
        dim = args[0] if args else 0
        return [View(aten.select.int, (dim, index), meta) for index, meta in enumerate(results)]
    if op in SPLITS:
        dim, start, pieces = args[1] if len(args) > 1 else 0, 0, []
        for meta in results:
            pieces.append(View(aten.slice.Tensor, (dim, start, start + meta.shape[dim]), meta))
            start = start + meta.shape[dim]
        return pieces
    if op in RESHAPES:
        return [View(aten.view.default, (list(results[0].shape),), results[0])]
    return [View(op, args, results[0])]


def strided(root: Meta, order: list[int], view: Meta, offset: Any) -> tuple[View, ...]:
    """Steps to any view of a dense root, whose dimensions lie in memory in `order`: flatten it, then stride."""
    ordered = root.reshaped([root.shape[dim] for dim in order])
    flat = root.reshaped([math.prod(root.shape)])
    return (
        View(aten.permute.default, (order,), ordered),
        View(aten.view.default, (list(flat.shape),), flat),
        View(aten.as_strided.default, (list(view.shape), list(view.strides), offset), view),
    )


def read(emit: Emit, root: Value, chain: Sequence[View]) -> Value:
    for view in chain:
        root = emit(view.op, (root, *view.args), view.meta)
    return root


def write(emit: Emit, root: Value, chain: Sequence[View], value: Value) -> Value:
    """The root after `value` is stored into the view at the end of `chain`."""
    if not chain:
        return value
    view, parent = chain[0], root.meta
    if len(chain) > 1:
        value = write(emit, read(emit, root, [view]), chain[1:], value)
    if view.op in _SCATTERS:
        return emit(_SCATTERS[view.op], (root, value, *view.args), parent.dense())
    op, *args = _INVERSES[view.op](view.args, parent)
    return emit(op, (value, *args), parent.dense())


def has_history_of(tensor: torch.Tensor, root: torch.Tensor) -> bool:
    """Whether taking the view again gives the same gradient. A custom Function may return a view, too."""
    node = tensor.grad_fn
    if node is not None and not root.requires_grad:
        return False
    while node is not None and node is not root.grad_fn and getattr(node, "variable", None) is not root:
        if isinstance(node, torch.autograd.function.BackwardCFunction) or len(node.next_functions) != 1:
            return False
        node = node.next_functions[0][0]
    return True
