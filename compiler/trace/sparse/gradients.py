"""Sparse gradients of dense tensors, such as that of an embedding with `sparse=True`.

Within the trace such a gradient is an ordinary scatter into zeros, so it can meet any other, and the recorder notes its
entries. A gradient that leaves the program having met only what keeps it sparse in eager leaves as those entries. The
scatter is then dead, and nothing has the size of the table.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcompile.trace.graph import Meta, Value
from kcompile.trace.recorder import active

aten = torch.ops.aten

_SCALINGS = {aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, aten.neg.default}


class Entries(NamedTuple):
    """Those of a COO tensor. Several may be at one place."""

    indices: Tensor
    values: Tensor


def scattered(like: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """The sparse gradient of `like` that has these entries, for a `backward` method to return."""
    recorder = active()
    if recorder.is_per_sample or recorder.scope is not recorder.root or not recorder.root.closed:
        raise recorder.refusal(
            "a sparse gradient cannot be taken inside the function, under vmap, or through a loop on tensor values",
            "Look the rows up before the loop, call backward() outside, or use sparse=False.",
        )
    dense = torch.zeros_like(like).index_put(tuple(indices.unbind()), values, accumulate=True)
    recorder.sparse_gradients[recorder.read(dense)] = Entries(indices, values)
    return dense


def _entries(item: Any, keeps_history: bool) -> list[Entries] | None:
    """The terms of a gradient. None if it is dense."""
    recorder = active()
    if not isinstance(item, Value) or item.node is None:
        return None
    if item in recorder.sparse_gradients:
        return [recorder.sparse_gradients[item]]
    op, args = item.node.target, item.node.args
    if op is aten.add.Tensor and not item.node.kwargs:
        first = _entries(args[0], keeps_history)
        second = first and _entries(args[1], keeps_history)
        return first + second if first and second else None
    if op not in (aten.clone.default, *_SCALINGS):
        return None
    terms = _entries(args[0], keeps_history)
    if terms is None or op not in _SCALINGS:
        return terms
    if keeps_history and item.node.operands[1:]:
        raise recorder.refusal("create_graph cannot take a sparse gradient through a product with a tensor")

    def sampled(factor: Any, at: Tensor) -> Any:
        if not isinstance(factor, Value):
            return factor
        whole = recorder.holding(factor)
        return whole.expand(item.meta.shape)[tuple(at.unbind())] if whole.dim() else whole

    return [Entries(at, op(values, *(sampled(factor, at) for factor in args[1:]))) for at, values in terms]


def take_apart(results: list[Any], layouts: list[Meta | None], keeps_history: bool) -> dict[int, tuple[int, ...]]:
    """Puts its values in the place of each result that is sparse, and appends its indices and sizes.

    Gives the positions of those, by the result's.
    """
    recorder, found = active(), {}
    for position, result in enumerate(list(results) if recorder.sparse_gradients else ()):
        with torch.set_grad_enabled(keeps_history):
            terms = _entries(recorder.read(result), keeps_history) if isinstance(result, Tensor) else None
            if terms is None:
                continue
            indices, values = _joined(terms)
        results[position], layouts[position] = values, Meta.of(values).reshaped(values.shape)
        found[position] = tuple(range(len(results), len(results) + 1 + result.dim()))
        results += [indices, *result.shape]
        layouts += [Meta.of(indices).reshaped(indices.shape), *[None] * result.dim()]
    return found


def _joined(terms: Sequence[Entries]) -> Entries:
    if len({term.indices.size(0) for term in terms}) > 1:
        raise RuntimeError("sparse gradients of one tensor must have the same number of sparse dimensions")
    return Entries(torch.cat([term.indices for term in terms], 1), torch.cat([term.values for term in terms]))
