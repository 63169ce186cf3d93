"""ATen ops as `tensor` and `scatter` ops. `table.py` says how to add one; the other modules hold the entries."""

from kcompile.frontend.aten import (  # noqa: F401 (importing a module enters its ops)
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
from kcompile.frontend.aten.builder import Builder, Tensor
from kcompile.frontend.aten.decompositions import decomposition
from kcompile.frontend.aten.lowering import lower

__all__ = ["Builder", "Tensor", "decomposition", "lower"]
