"""The ops that are left to torch's own decompositions: rare ones, for which those are exact."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._decomp import decomposition_table

from kcompile.frontend.aten.lowering import name_of

DECOMPOSED = frozenset(
    """
    mvlgamma renorm multi_margin_loss multilabel_margin_loss_forward _weight_norm_interface block_diag rot90
    """.split()
)


def decomposition(op: Any) -> Callable[..., Any] | None:
    """A Python function of tensors that does what the op does, or gives NotImplemented."""
    return decomposition_table.get(op) if name_of(op) in DECOMPOSED else None
