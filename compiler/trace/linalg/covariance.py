"""`cov` and `corrcoef`, whose own code in torch reads the data to decide on a warning, and so cannot be traced."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kcompile.trace import private


def cov(
    function: Any, input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    if input.dim() > 2 or input.dtype is torch.bool:
        raise RuntimeError(f"cov(): expected numbers in at most 2 dimensions, not {input.dtype} in {input.dim()}")
    rows = input if input.dim() == 2 else input.reshape(1, -1)
    weights = rows.new_ones(rows.size(1), dtype=torch.int64)
    for name, given, is_float in (("fweights", fweights, False), ("aweights", aweights, True)):
        if given is not None:
            if given.dim() > 1 or given.numel() != rows.size(1) or given.is_floating_point() != is_float:
                raise RuntimeError(f"cov(): {name} needs {'a float' if is_float else 'an integer'} for each column")
            private.check((given >= 0).all().item(), lambda name=name: f"cov(): {name} cannot be negative")
            weights = weights * given
    total = weights.sum()
    if fweights is not None or aweights is not None:
        private.check(total.ne(0).item() if rows.size(1) else True, lambda: "cov(): the weights sum to zero")
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    return (centred @ (centred * weights).mH / (total - lost).clamp(min=0)).squeeze()


def corrcoef(function: Any, input: Tensor) -> Tensor:
    covariance = cov(function, input)
    if not covariance.dim():
        return covariance / covariance
    deviations = covariance.diagonal().real.sqrt()
    ratios = covariance / deviations[:, None] / deviations
    if ratios.is_complex():
        return torch.complex(ratios.real.clamp(-1, 1), ratios.imag.clamp(-1, 1))
    return ratios.clamp(-1, 1)
