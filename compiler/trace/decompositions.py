"""Ops that are traced as other ops: rare ones for which torch's own decomposition is exact, and `_foreach` ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from kcompile.trace import private, schemas

DECOMPOSED = frozenset(
    """
    _unsafe_masked_index _unsafe_masked_index_put_accumulate _weight_norm_interface block_diag multi_margin_loss
    multilabel_margin_loss_forward mvlgamma renorm rot90 tril_indices triu_indices
    """.split()
)

_FOR_EACH: dict[str, Callable[..., torch.Tensor]] = {
    **{
        name: getattr(torch, name)
        for name in """
        abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp lgamma log log10
        log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc
        """.split()
    },
    "addcdiv": lambda x, first, second, value=1: torch.addcdiv(x, first, second, value=value),
    "addcmul": lambda x, first, second, value=1: torch.addcmul(x, first, second, value=value),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": torch.linalg.vector_norm,
}


def _for_each(function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    count = max(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def _scores(query: torch.Tensor, key: torch.Tensor, is_causal: bool, mask: Any, scale: float) -> torch.Tensor:
    scores = query @ key.mT * scale
    if is_causal:
        scores = scores.masked_fill(~scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    return scores if mask is None else scores + mask


def _for_each_query(query: torch.Tensor, *others: torch.Tensor) -> list[torch.Tensor]:
    """In at least f32, and with a head for each of the query's, where several of those share one."""
    wide, heads = torch.promote_types(query.dtype, torch.float32), query.size(1)
    return [x.to(wide).repeat_interleave(heads // x.size(1), 1) for x in (query, *others)]


def _attention(
    *args: Any, dropout_p: float = 0.0, is_causal: bool = False, attn_mask: Any = None, scale: float | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """As in eager, a row that is wholly masked gives zeros. The op takes no dropout."""
    query, key, value = _for_each_query(*args[:3])
    is_causal, scale = args[4] if len(args) > 4 else is_causal, query.size(-1) ** -0.5 if scale is None else scale
    scores = _scores(query, key, is_causal, attn_mask, scale)
    total = scores.logsumexp(-1, keepdim=True)
    is_masked = total == -math.inf
    return scores.softmax(-1).masked_fill(is_masked, 0) @ value, total.masked_fill(is_masked, 0)


def _attention_backward(*args: Any, attn_mask: Any = None, scale: float | None = None) -> list[torch.Tensor]:
    (gradient, query, key, value, output), (total, _, is_causal) = _for_each_query(*args[:5]), args[5:]
    scale = query.size(-1) ** -0.5 if scale is None else scale
    weights = (_scores(query, key, is_causal, attn_mask, scale) - total[..., None]).exp()
    of_scores = weights * (gradient @ value.mT - (gradient * output).sum(-1, keepdim=True)) * scale
    shared = (of_scores.mT @ query, weights.mT @ gradient)
    return [of_scores @ key, *(x.unflatten(1, (args[2].size(1), -1)).sum(2) for x in shared)]


# For an export. Elsewhere torch's library is faster.
_WITHOUT_LIBRARY: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "_euclidean_dist": lambda x, y: (x[..., :, None, :] - y[..., None, :, :]).square().sum(-1).sqrt(),
}


def decomposition(op: Any, has_library: bool = True) -> Callable[..., Any] | None:
    """A Python function of tensors that does what the op does, or gives NotImplemented."""
    name = schemas.described(op).name
    if not has_library and name in _WITHOUT_LIBRARY:
        return _WITHOUT_LIBRARY[name]
    if name.startswith("_foreach_"):
        function = _FOR_EACH.get(name.removeprefix("_foreach_").partition(".")[0])
        return functools.partial(_for_each, function) if function else None
    return private.decomposition_of(op) if name in DECOMPOSED else None
