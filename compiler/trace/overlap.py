"""Tensors that share memory: which inputs do, and which writes eager refuses because of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kcompile.trace import private
from kcompile.trace.graph import Meta
from kcompile.trees import leaves

aten = torch.ops.aten

_TOLERATE_EXPANDED = {aten.fill_, aten.zero_, aten.masked_fill_, aten.index_fill_, aten.index_put_}
_REFUSE_ANY_OVERLAP = {
    aten.cat,
    aten.gather,
    aten.index_select,
    aten.take,
    aten.put_,
    aten.index_add_,
    aten.index_copy_,
    aten.index_put_,
    aten.scatter_,
    aten.scatter_add_,
    aten.scatter_reduce_,
}


def span(tensor: Tensor) -> Any:
    """The number of elements from the first to the last that the tensor reaches."""
    if tensor.is_contiguous() or tensor.numel() == 0:
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def overlapping(tensors: Sequence[Tensor], written: frozenset[int]) -> list[list[tuple[int, int]]]:
    """The groups of real tensors whose memory overlaps and of which one is `written`.

    A member is its position and its distance in bytes from the start of the group.
    """
    ranges = []
    for position, tensor in enumerate(map(private.physical, tensors)):
        start = tensor.data_ptr()
        ranges.append((start, start + span(tensor) * tensor.itemsize, position))
    ranges.sort()
    groups: list[list[tuple[int, int]]] = []
    first = last = 0
    for start, end, position in ranges:
        if start == end or not start:
            continue
        if start >= last:
            first = start
            groups.append([])
        groups[-1].append((position, start - first))
        last = max(last, end)
    return [group for group in groups if len(group) > 1 and any(position in written for position, _ in group)]


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements of a real tensor may be at one address."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += (size - 1) * stride
    return False


def check_writable(op: Any, written: Sequence[Tensor], arguments: dict[str, Any]) -> None:
    """Raises as eager does where the result of a write would depend on the order of its elements."""
    known, operands = private.statically_known_true, [item for item in leaves(arguments) if isinstance(item, Tensor)]
    if op is aten.index_put_.default and (mask := _only_mask(arguments)) is not None:
        op, operands = aten.masked_fill_.Scalar, [mask]
    for tensor in written:
        geometry = list(zip(tensor.shape, tensor.stride(), strict=True))
        if known(tensor.numel() == 0):
            continue
        if op.overloadpacket not in _TOLERATE_EXPANDED and any(known(n > 1) and known(s == 0) for n, s in geometry):
            raise RuntimeError(
                "unsupported operation: more than one element of the written-to tensor refers to a single memory "
                "location. Please clone() the tensor before performing the operation."
            )
        refuses_any = op.overloadpacket in _REFUSE_ANY_OVERLAP
        if refuses_any or op in (aten.copy_.default, aten.masked_fill_.Scalar) or torch.Tag.pointwise in op.tags:
            is_read_too = refuses_any and sum(other is tensor for other in operands) > 1
            if is_read_too or any(other is not tensor and _collide(tensor, other, refuses_any) for other in operands):
                raise RuntimeError(
                    "unsupported operation: some elements of the input tensor and the written-to tensor refer to a "
                    "single memory location. Please clone() the tensor before performing the operation."
                )


def _only_mask(arguments: dict[str, Any]) -> Tensor | None:
    """The mask of `x[mask] = number`. Eager runs that as `masked_fill_`, which may write to its own mask."""
    indices, values = [index for index in arguments["indices"] if index is not None], arguments["values"]
    is_fill = not arguments.get("accumulate") and values.is_cpu and private.statically_known_true(values.numel() == 1)
    return indices[0] if is_fill and len(indices) == 1 and indices[0].dtype in (torch.bool, torch.uint8) else None


def _collide(first: Tensor, second: Tensor, even_if_equal: bool) -> bool:
    if private.storage_identity(first) != private.storage_identity(second):
        return False
    holds = private.guard_or_false
    if not all(Meta.of(tensor).memory_order() is not None and holds(tensor.numel() > 0) for tensor in (first, second)):
        return False  # eager does not look further either
    a, b = first.storage_offset(), second.storage_offset()
    if holds(a == b) and holds(first.numel() == second.numel()):
        return even_if_equal or any(holds(x != y) for x, y in zip(first.stride(), second.stride(), strict=False))
    return holds(a < b + second.numel()) and holds(b < a + first.numel())
