"""Choosing what a forward pass saves, and what its backward pass computes again.

Elementwise ops, views and gathers fuse into the backward kernels and give the same bits again, so they may be
recomputed. Anything else may not: a reduction could round differently, and flip a comparison with a saved maximum.
Among the possible sets of saved values, a minimum cut finds the one of fewest bytes. That is why message passing
keeps the nodes' features and the edges' indices, and never their edges-by-features product.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import networkx
import torch

from kcompile.trace import views
from kcompile.trace.graph import Constant, Graph, Node, Value
from kcompile.trace.private import OpOverload
from kcompile.trace.symbols import Symbols

aten = torch.ops.aten

_CHEAP = {
    *(aten._to_copy, aten.copy, aten.full, aten.zeros, aten.ones, aten.empty, aten.arange, aten.scalar_tensor),
    *(aten.index, aten.index_select, aten.gather, aten.embedding, aten.repeat, aten.flip, aten.roll, aten.cat),
    *(aten.stack, aten.constant_pad_nd, aten.slice_scatter, aten.select_scatter, aten.tril, aten.triu, aten.eye),
    *(aten.masked_fill, aten.floor_divide, aten.gelu, aten.elu, aten.leaky_relu, aten.hardtanh, aten.softplus),
}

# What is alive anyway costs little to keep, but something: it cannot be freed, nor changed before the backward pass.
_INPUT_DISCOUNT, _OUTPUT_DISCOUNT = 16, 32


def is_recomputable(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        return isinstance(op, Constant)
    if op.namespace != "aten" or node.is_random or node.binds:
        return False
    return torch.Tag.pointwise in op.tags or views.is_view(op) or op.overloadpacket in _CHEAP


def saved_values(
    forward: Graph, joint: Graph, boundary: int, overwritten: Collection[Value], symbols: Symbols
) -> list[Value]:
    """`joint` computes gradients from the forward inputs and cotangents. Its nodes after `boundary` are backward's."""
    inputs = {item for item in forward.inputs if isinstance(item, Value)}

    def is_forward(value: Value) -> bool:
        return value in inputs or (value.node is not None and value.node.order < boundary)

    used = [operand for node in joint.nodes if node.order > boundary for operand in node.operands]
    needed = [value for value in (*used, *joint.outputs) if isinstance(value, Value) and is_forward(value)]
    returned = set(needed).intersection(output for output in forward.outputs if isinstance(output, Value))
    flow = networkx.DiGraph()
    flow.add_nodes_from(["computed", "needed"])
    flow.add_edges_from(((value, "out"), "needed") for value in needed)
    pending, values = list(dict.fromkeys(needed)), dict.fromkeys(needed)
    while pending:
        value = pending.pop()
        size = value.meta.dtype.itemsize * math.prod(map(symbols.estimate, value.meta.shape))
        if value in returned:
            size //= _OUTPUT_DISCOUNT
        elif value in inputs and value not in overwritten:
            size //= _INPUT_DISCOUNT
        is_view = (
            value.node is not None and isinstance(value.node.target, OpOverload) and views.is_view(value.node.target)
        )
        flow.add_edge((value, "in"), (value, "out"), capacity=size + 1 + is_view)  # saving a view takes a copy
        if value in inputs or value.node is None or not is_recomputable(value.node):
            flow.add_edge("computed", (value, "in"))
            continue
        for operand in value.node.operands:
            flow.add_edge((operand, "out"), (value, "in"))
            if operand not in values:
                values[operand] = None
                pending.append(operand)
    _, (before, after) = networkx.minimum_cut(flow, "computed", "needed")
    return [value for value in values if (value, "in") in before and (value, "out") in after]
