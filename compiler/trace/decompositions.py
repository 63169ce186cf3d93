"""Ops that are traced as other ops: rare ones for which torch's own decomposition is exact, and `_foreach` ops."""

from __future__ import annotations

import functools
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


def decomposition(op: Any) -> Callable[..., Any] | None:
    """A Python function of tensors that does what the op does, or gives NotImplemented."""
    name = schemas.described(op).name
    if name.startswith("_foreach_"):
        function = _FOR_EACH.get(name.removeprefix("_foreach_").partition(".")[0])
        return functools.partial(_for_each, function) if function else None
    return private.decomposition_of(op) if name in DECOMPOSED else None
