"""Choosing what a forward pass saves, and what its backward pass computes again.

Elementwise ops, views and gathers fuse into the backward kernels and give the same bits again, so they may be
recomputed. Anything else may not: a reduction could round differently, and flip a comparison with a saved maximum.
Among the possible sets of saved values, a minimum cut finds the one of fewest bytes. That is why message passing
keeps the nodes' features and the edges' indices, and never their edges-by-features product.

Where products run in tiles, one that widens many short rows may be recomputed too, and the cut then pays for its
arithmetic. It may round differently, so this is done only if nothing compares it or makes an integer of it.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Sequence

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

_PRODUCTS = {aten.mm.default, aten.addmm.default}
_STEPS = {aten.floor, aten.ceil, aten.round, aten.trunc, aten.sign, aten.sgn, aten.frac, aten.remainder, aten.fmod}
_FEWEST_ROWS = 2048  # Fewer stay in the cache until the backward pass.
_MULTIPLICATIONS_PER_SAVE = 32  # With AVX2, so many take as long as writing an element and reading it back.


def is_recomputable(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        return isinstance(op, Constant)
    if op.namespace != "aten" or node.is_random or node.binds:
        return False
    return torch.Tag.pointwise in op.tags or views.is_view(op) or op.overloadpacket in _CHEAP


def _cheap_products(joint: Graph, boundary: int, symbols: Symbols) -> dict[Node, float]:
    """The products that may be recomputed, each with what that costs beside saving it."""
    costs, decisive = {}, set()
    for node in reversed(joint.nodes):
        if node.target in _PRODUCTS and node.order < boundary:
            rows, inner = node.args[-2].meta.shape
            is_thin = isinstance(inner, int) and inner < _MULTIPLICATIONS_PER_SAVE and node.values[0] not in decisive
            if is_thin and symbols.estimate(rows) >= _FEWEST_ROWS and node.values[0].meta.dtype.itemsize >= 4:
                costs[node] = inner / _MULTIPLICATIONS_PER_SAVE
        if node.order > boundary or node in costs or is_recomputable(node):
            is_exact = any(not value.meta.dtype.is_floating_point or value in decisive for value in node.values)
            is_step = getattr(node.target, "overloadpacket", None) in _STEPS or "rounding_mode" in node.kwargs
            if is_exact or is_step or not isinstance(node.target, OpOverload) or node.binds:
                decisive.update(node.operands)
    return costs


def saved_values(
    forward: Graph, joint: Graph, boundary: int, overwritten: Collection[Value], symbols: Symbols, tiles_rows: bool
) -> list[Value]:
    """`joint` computes gradients from the forward inputs and cotangents. Its nodes after `boundary` are backward's."""
    inputs = {item for item in forward.inputs if isinstance(item, Value)}

    def is_forward(value: Value) -> bool:
        return value in inputs or (value.node is not None and value.node.order < boundary)

    used = [operand for node in joint.nodes if node.order > boundary for operand in node.operands]
    needed = [value for value in (*used, *joint.outputs) if isinstance(value, Value) and is_forward(value)]
    returned = set(needed).intersection(output for output in forward.outputs if isinstance(output, Value))
    flow, products = _Flow(), _cheap_products(joint, boundary, symbols) if tiles_rows else {}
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
        flow.add((value, "in"), (value, "out"), size + 1 + is_view)  # saving a view takes a copy
        if value in inputs or value.node is None or not (value.node in products or is_recomputable(value.node)):
            flow.sources.add((value, "in"))
            continue
        if value.node in products:
            flow.sources.add(value.node)
            flow.add(value.node, (value, "in"), int(size * products[value.node]))
        for operand in value.node.operands:
            flow.add((operand, "out"), (value, "in"), math.inf)
            if operand not in values:
                values[operand] = None
                pending.append(operand)
    after = flow.sinks_side([(value, "out") for value in needed])
    return [value for value in values if (value, "in") not in after and (value, "out") in after]


class _Flow:
    """A minimum cut, by augmenting paths from one sink after another.

    Each search ends at the nearest value that cannot be recomputed, and no later one enters what a failed one has
    seen. So the work grows with the size of the graph, where a general algorithm's grows with its square.
    """

    def __init__(self) -> None:
        self.sources: set[Hashable] = set()
        self._room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)  # by an edge's head, and then its tail

    def add(self, tail: Hashable, head: Hashable, capacity: float) -> None:
        self._room[head][tail] = capacity
        self._room[tail].setdefault(head, 0)

    def sinks_side(self, sinks: Sequence[Hashable]) -> set[Hashable]:
        cut_off: set[Hashable] = set()
        for sink in sinks:
            while sink not in cut_off:
                heads: dict[Hashable, Hashable] = {sink: None}
                queue = deque([sink])
                while queue and queue[0] not in self.sources:
                    head = queue.popleft()
                    for tail, room in self._room[head].items():
                        if room and tail not in heads and tail not in cut_off:
                            heads[tail] = head
                            queue.append(tail)
                if queue:
                    self._augment(queue[0], heads)
                else:
                    cut_off.update(heads)
        return cut_off

    def _augment(self, tail: Hashable, heads: dict[Hashable, Hashable]) -> None:
        path = []
        while (head := heads[tail]) is not None:
            path.append((tail, head))
            tail = head
        amount = min(self._room[head][tail] for tail, head in path)
        for tail, head in path:
            self._room[head][tail] -= amount
            self._room[tail][head] += amount
