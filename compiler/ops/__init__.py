"""ATen ops as `tensor` and `scatter` ops. `table.py` says how to add one; the other modules hold the entries."""

from kcompile.ops import (  # noqa: F401 (importing a module enters its ops)
    activations,
    contractions,
    creation,
    indexing,
    losses,
    normalisation,
    pointwise,
    pooling,
    reductions,
    resampling,
    segments,
    selection,
    special,
    views,
)
from kcompile.ops.builder import Builder, Tensor
from kcompile.ops.lowering import Operator, lower

__all__ = ["Builder", "Operator", "Tensor", "lower"]
