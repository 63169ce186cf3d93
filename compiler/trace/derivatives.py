"""Derivatives that torch lacks, that it can only take by looking at data, or that it gives as sparse tensors.

Each entry of `RULES` stands in for a torch function while gradients are on. The value is still the function's own.
The gradient is written in ordinary ops, which fuse and which can be differentiated again.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kcompile.trace.private import guard_or_false
from kcompile.trace.recorder import requires_grad
from kcompile.trace.sparse.gradients import scattered

Gradients = Callable[..., Sequence[Tensor | None]]  # of (cotangent, result, *operands)


class _WithGradients(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(gradients: Gradients, result: Tensor, *operands: Tensor | None) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.gradients = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        found = ctx.gradients(cotangent, *ctx.saved_tensors)
        return None, None, *found, *[None] * (len(ctx.saved_tensors) - 1 - len(found))


def _with_gradients(compute: Callable[[], Tensor], gradients: Gradients, *operands: Tensor | None) -> Tensor:
    """Operands that need no gradient come last, and `gradients` may leave them out."""
    with torch.no_grad():
        result = compute()
    return _WithGradients.apply(gradients, result, *(item if item is None else item.clone() for item in operands))


def _is_differentiated(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(item, Tensor) and requires_grad(item) for item in tensors)


def _column(vector: Tensor, like: Tensor, dim: int = 0) -> Tensor:
    return vector.reshape([-1 if other == dim % like.dim() else 1 for other in range(like.dim())])


# ---- scatters


def _scatter(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Eager's gradient fails where the source is larger than the index, so the source is cut to size first."""
    named = dict(zip(("input", "dim", "index", "src", "reduce"), args, strict=False)) | kwargs
    base, dim, index, source = (named.get(name) for name in ("input", "dim", "index", "src"))
    if not isinstance(source, Tensor) or not isinstance(index, Tensor) or not _is_differentiated(base, source):
        return function(*args, **kwargs)
    for axis, size in enumerate(index.shape if source.dim() == index.dim() else ()):
        if guard_or_false(source.size(axis) > size):
            source = source.narrow(axis, 0, size)
    args, kwargs = ((*args[:3], source, *args[4:]), kwargs) if len(args) > 3 else (args, kwargs | {"src": source})
    if named.get("reduce") != "prod" or "out" in kwargs or not index.dim():
        return function(*args, **kwargs)
    assert isinstance(base, Tensor) and isinstance(dim, int)
    result = _product(base, dim, index, source, named.get("include_self", True))
    return base.copy_(result) if function is Tensor.scatter_reduce_ else result


def _product(base: Tensor, dim: int, index: Tensor, source: Tensor, include_self: bool = True) -> Tensor:
    start = base if include_self else base.scatter(dim, index, 1)

    def gradients(cotangent: Tensor, _: Tensor, start: Tensor, source: Tensor, index: Tensor) -> list[Tensor]:
        """Each factor's gradient is the product of the others. Zeros among them are counted, and never divided by."""
        parts = [
            (torch.where(item == 0, 1, item), (item == 0).long(), torch.where(item == 0, item, 0))
            for item in (start, source)
        ]
        product = _product(parts[0][0], dim, index, parts[1][0])
        count, zero = (parts[0][k].scatter_add(dim, index, parts[1][k]) for k in (1, 2))
        totals = (cotangent * product, count, zero)
        found = []
        for (scaled, zeros, value), (own, is_zero, own_zero) in zip(
            (totals, [t.gather(dim, index) for t in totals]), parts, strict=True
        ):
            others = zeros - is_zero
            found.append(scaled / own * torch.where(others == 0, 1, torch.where(others == 1, value - own_zero, 0)))
        return found

    return _with_gradients(lambda: start.scatter_reduce(dim, index, source, "prod"), gradients, start, source, index)


def _index_reduce(function: Any, base: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    named = dict(zip(("dim", "index", "source", "reduce"), args, strict=False)) | kwargs
    if (
        named.get("reduce") != "prod"
        or "out" in kwargs
        or not _is_differentiated(base, named.get("source"))
        or not base.dim()
    ):
        return function(base, *args, **kwargs)
    dim, source = named["dim"], named["source"]
    index = _column(named["index"].long(), source, dim).expand_as(source)
    result = _product(base, dim, index, source, named.get("include_self", True))
    return base.copy_(result) if function is Tensor.index_reduce_ else result


# ---- segments


def _segments(starts: Tensor, count: Any) -> Tensor:
    """For each of `count` rows: how many segments start at or before it, less one."""
    marks = starts.new_zeros(count + 1, dtype=torch.int64).index_add(
        0, starts, torch.ones_like(starts, dtype=torch.int64)
    )
    return marks[:count].cumsum(0) - 1


def _segment_reduce(function: Any, data: Tensor, reduce: str, **options: Any) -> Tensor:
    lengths, offsets, initial = options.get("lengths"), options.get("offsets"), options.get("initial")
    bounds = offsets if lengths is None else lengths
    if (
        not _is_differentiated(data)
        or bounds is None
        or bounds.dim() != 1
        or options.get("axis", 0) not in (0, -data.dim())
    ):
        return function(data, reduce, **options)

    def gradients(cotangent: Tensor, result: Tensor, data: Tensor, bounds: Tensor) -> list[Tensor]:
        edges, count = bounds if lengths is None else F.pad(bounds.cumsum(0), (1, 0)), result.size(0)
        segment = _segments(edges, data.size(0))
        is_inside = _column((segment >= 0) & (segment < count), data)
        segment = segment.clamp(0, count - 1)
        if reduce == "mean":
            cotangent = cotangent / _column(edges.diff().clamp(min=1), cotangent)
        spread = cotangent.index_select(0, segment)
        if reduce == "prod":
            spread = _product_gradient(cotangent, segment, torch.where(is_inside, data, 1), initial)
        elif reduce in ("max", "min", "amax", "amin"):
            is_inside = is_inside & ((data == result.index_select(0, segment)) | data.isnan())
            ties = torch.zeros_like(result).index_add(0, segment, is_inside.to(result.dtype)).clamp(min=1)
            spread = torch.where(spread > 0, spread / ties.index_select(0, segment), spread)  # as eager shares it
        return [torch.where(is_inside, spread, 0)]

    return _with_gradients(lambda: function(data, reduce, **options), gradients, data, bounds)


def _product_gradient(cotangent: Tensor, segment: Tensor, data: Tensor, initial: Any) -> Tensor:
    def product(data: Tensor) -> Tensor:
        start = torch.full_like(cotangent, 1 if initial is None else initial)
        return _product(start, 0, _column(segment, data).expand_as(data), data)

    return torch.func.vjp(product, data)[1](cotangent)[0]


# ---- lookups


def _sparse_rows(table: Tensor, rows: Tensor, values: Tensor, padding: int | None) -> Tensor:
    """The padding row has no entry, not even a zero: a sparse optimiser steps every row that has one."""
    if padding is not None:
        is_kept = rows != padding % table.size(0)
        rows, values = rows[is_kept], values[is_kept]
    return scattered(table, rows.long()[None], values)


def _embedding(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    if function is F.embedding:
        named = inspect.signature(F.embedding).bind(*args, **kwargs).arguments
    else:
        named = dict(zip(("weight", "indices", "padding_idx", "scale_grad_by_freq", "sparse"), args, strict=False))
        named |= kwargs
    if not named.get("sparse") or named.get("scale_grad_by_freq") or not _is_differentiated(named.get("weight")):
        return function(*args, **kwargs)
    padding = named.get("padding_idx")
    padding = None if function is torch.embedding and padding == -1 else padding

    def gradients(cotangent: Tensor, _: Tensor, table: Tensor, ids: Tensor) -> list[Tensor]:
        return [_sparse_rows(table, ids.reshape(-1), cotangent.reshape(ids.numel(), table.size(1)), padding)]

    ids = named.get("input", named.get("indices"))
    return _with_gradients(lambda: function(*args, **kwargs), gradients, named["weight"], ids)


def _gather(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    named = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
    if not named.get("sparse_grad") or not _is_differentiated(named.get("input")) or not named["input"].dim():
        return function(*args, **kwargs)

    def gradients(cotangent: Tensor, _: Tensor, source: Tensor, index: Tensor) -> list[Tensor]:
        index = index if index.dim() else index[None]
        places = [_column(torch.arange(size, device=index.device), index, dim) for dim, size in enumerate(index.shape)]
        places[named["dim"]] = index.long()
        indices = torch.stack([place.expand_as(index).reshape(-1) for place in places])
        return [scattered(source, indices, cotangent.reshape(-1))]

    return _with_gradients(lambda: function(*args, **kwargs), gradients, named["input"], named["index"])


def _embedding_bag(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    call = inspect.signature(F.embedding_bag).bind(*args, **kwargs)
    call.apply_defaults()
    named = call.arguments
    ids, table, offsets, weights = (named[name] for name in ("input", "weight", "offsets", "per_sample_weights"))
    if named["scale_grad_by_freq"] or not _is_differentiated(table, weights):
        return function(*args, **kwargs)

    def gradients(
        cotangent: Tensor, result: Tensor, table: Tensor, weights: Tensor | None, ids: Tensor, offsets: Tensor | None
    ) -> list[Tensor | None]:
        rows, bags = ids.reshape(-1), result.size(0)
        position = torch.arange(rows.size(0), device=rows.device)
        bag = position // ids.size(1) if offsets is None else _segments(offsets[:bags], rows.size(0)).clamp(min=0)
        counts = (
            torch.ones_like(rows, dtype=torch.bool)
            if named["padding_idx"] is None
            else rows != named["padding_idx"] % table.size(0)
        )
        if offsets is not None and named["include_last_offset"]:
            counts = counts & (position < offsets[-1])
        counts = counts[:, None]
        if named["mode"] == "mean":
            cotangent = cotangent / bag.new_zeros(bags, 1).index_add(0, bag, counts.long()).clamp(min=1)
        elif named["mode"] == "max":
            candidate = torch.where(
                counts & (table.index_select(0, rows) == result.index_select(0, bag)), position[:, None], rows.size(0)
            )
            wide = bag[:, None].expand_as(candidate)
            first = torch.zeros_like(result, dtype=torch.int64).scatter_reduce(
                0, wide, candidate, "amin", include_self=False
            )
            counts = first.index_select(0, bag) == position[:, None]
        spread = torch.where(counts, cotangent.index_select(0, bag), 0)
        values = spread if weights is None else spread * weights.reshape(-1, 1)
        if named["sparse"] and requires_grad(table):
            of_table = _sparse_rows(table, rows, values, named["padding_idx"])
        else:
            of_table = torch.zeros_like(table).index_add(0, rows, values)
        if weights is None:
            return [of_table]
        return [of_table, (spread * table.index_select(0, rows)).sum(1).reshape(weights.shape)]

    return _with_gradients(lambda: function(*args, **kwargs), gradients, table, weights, ids, offsets)


_SCATTERS = ("scatter", "scatter_add", "scatter_reduce")
RULES: dict[Any, Any] = {
    **{getattr(owner, name): _scatter for name in _SCATTERS for owner in (torch, Tensor)},
    **{getattr(Tensor, f"{name}_"): _scatter for name in _SCATTERS},
    torch.index_reduce: _index_reduce,
    Tensor.index_reduce: _index_reduce,
    Tensor.index_reduce_: _index_reduce,
    torch.segment_reduce: _segment_reduce,
    F.embedding_bag: _embedding_bag,
    **dict.fromkeys([F.embedding, torch.embedding], _embedding),
    **dict.fromkeys([torch.gather, Tensor.gather], _gather),
}
