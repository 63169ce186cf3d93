"""Sparse tensors while tracing. One is its dense parts, and each op on it is a rule over those, above autograd.

So gradients, `vmap`, branches and fusion need to know nothing of layouts. `matrix.py` has the stand-in and its way in
and out of a call, `structure.py` the conversions, `products.py` the products, and `rules.py` the table of ops.
"""

from kcompile.trace.sparse.matrix import LAYOUTS, Form, Sparse, assemble, described_parts, part_names, split
from kcompile.trace.sparse.rules import CONSTRUCTORS, RULES, call
from kcompile.trace.sparse.structure import leaving, stand_in

__all__ = [
    "CONSTRUCTORS",
    "LAYOUTS",
    "RULES",
    "Form",
    "Sparse",
    "assemble",
    "call",
    "described_parts",
    "leaving",
    "part_names",
    "split",
    "stand_in",
]
