"""`nn.TransformerEncoder` as eager runs it for inference.

There it packs a padded batch into a nested tensor, and pads the result with zeros again. Under a trace torch takes its
ordinary path, which computes values at the padded positions too.
"""

from __future__ import annotations

import operator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

ORDINARY: Any = torch.nn.TransformerEncoder.forward
_PARTS = ("self_attn.in_proj_", "self_attn.out_proj.", "norm1.", "norm2.", "linear1.", "linear2.")
_WEIGHTS = operator.attrgetter(*(part + name for part in _PARTS for name in ("weight", "bias")))


def _packs(encoder: Any, src: Tensor) -> bool:
    """torch's own conditions, but for those on the masks."""
    first = encoder.layers[0]
    if not torch.backends.mha.get_fastpath_enabled() or not getattr(encoder, "use_nested_tensor", False):
        return False
    if first.training or src.dim() != 3 or torch.is_autocast_enabled():
        return False
    return not (torch.is_grad_enabled() and any(item.requires_grad for item in (src, *_WEIGHTS(first))))


def encoder_forward(
    self: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """The interpreter follows this in place of `TransformerEncoder.forward`."""
    given = src_key_padding_mask
    if given is None or mask is not None or not _packs(self, src):
        return ORDINARY(self, src, mask, given, is_causal)
    # A sequence is as long as it has unpadded positions. If the check finds one after a padded one, nothing is packed.
    is_padded = given.bool()
    is_past_the_end = torch.arange(given.size(1), device=given.device) >= (~is_padded).sum(1, keepdim=True)
    is_packed = (is_past_the_end == is_padded).all() | (not getattr(self, "mask_check", True))
    is_dropped = is_past_the_end & is_packed
    hidden = -torch.inf if given.is_floating_point() else True
    padding = given.masked_fill(is_packed, 0).masked_fill(is_dropped, hidden)
    layers = SimpleNamespace(layers=self.layers, norm=None, use_nested_tensor=False)
    output = ORDINARY(layers, src, None, padding, False).masked_fill(is_dropped[..., None], 0)
    return output if self.norm is None else self.norm(output)
