"""Which sizes of a first call will be different in the next.

A first compilation takes sizes as constants, and a stream of inputs then pays for another: seconds, for a model.
A long program that scatters works on a graph, a mesh or particles, and the numbers of those are rarely the same twice.
They are only the lengths of outer loops, so little is lost if they are.
"""

from __future__ import annotations

import torch

from kcompile.trace.graph import Graph, Node
from kcompile.trace.recorder import Recorder

aten = torch.ops.aten

LONG = 128
"""In ops of the forward pass. With its gradient, a shorter program compiles again in about a second."""
_LEAST = 33  # Up to here a loop may be unrolled, or fit a few vectors exactly.
_SCATTERS = {aten.index_add, aten.index_put, aten.index_reduce, aten.scatter_add, aten.scatter_reduce}
_GATHERS = {aten.index, aten.index_select, aten.gather}


class Foreseen(BaseException):
    """The trace must start again, with symbols for the arguments' sizes that are among the history's `counts`."""


def counts_in(recorder: Recorder) -> frozenset[int]:
    """The lengths of the indices so far, and of what they index. Empty until one has scattered."""
    values = [alias.storage.value for alias in recorder.aliases.values()]
    nodes = [node for node in Graph([], values).nodes if _kind(node) in _SCATTERS | _GATHERS]
    if not any(_kind(node) in _SCATTERS for node in nodes):
        return frozenset()
    shapes = (value.meta.shape for node in nodes for value in node.operands)
    lengths = (max(shape) for shape in shapes if shape and all(type(size) is int for size in shape))
    return frozenset(length for length in lengths if length >= _LEAST)


def _kind(node: Node) -> object:
    return getattr(node.target, "overloadpacket", None)
