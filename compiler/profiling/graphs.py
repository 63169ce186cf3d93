"""The part of autograd's graph that one call has made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from kcompile.compare import leaves
from kcompile.trace import private


def results_in(value: Any) -> list[Tensor]:
    """The tensors with a history in a result: in its containers, and in the attributes of the objects there."""
    found = [leaf for _, leaf in leaves(value)]
    found += [leaf for item in found if not isinstance(item, Tensor) for _, leaf in leaves(_attributes(item))]
    return list({id(item): item for item in found if isinstance(item, Tensor) and item.grad_fn is not None}.values())


def _attributes(item: Any) -> Any:
    return None if callable(item) else getattr(item, "__dict__", None)


def made_since(first: int, results: Sequence[Tensor]) -> tuple[list[Any], list[GradientEdge]]:
    """The nodes behind the results that were made since the one numbered `first`, and the edges to any others."""
    numbers = range(first, private.next_backward_node_number())
    nodes: dict[Any, None] = {}
    ends: dict[GradientEdge, None] = {}
    pending: list[Any] = [(result.grad_fn, result.output_nr) for result in results]
    while pending:
        node, output = pending.pop()
        if node is not None and node._sequence_nr() not in numbers:
            ends[GradientEdge(node, output)] = None
        elif node is not None and node not in nodes:
            nodes[node] = None
            pending += node.next_functions
    return list(nodes), list(ends)
