"""Random numbers in a counted loop that needs a gradient.

The backward pass runs each step again, and must see the same numbers. So a loop of its own draws them first, in the
same order, and the steps read them from its results.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kcompile.trace import blocks, regions
from kcompile.trace.graph import Control, Graph, Node, Value
from kcompile.trace.recorder import active
from kcompile.trace.storages import Scope
from kcompile.trace.symbols import symbols_in

aten = torch.ops.aten

_READ_ONLY_THE_LAYOUT = {aten.rand_like.default, aten.randn_like.default}


def hoist(scope: Scope, index: Any, steps: Any) -> None:
    """Moves the draws out of a loop's body, unless one depends on what the loop computes."""
    recorder, draws = active(), [node for node in scope.effects if node.is_random]
    if not draws or any(isinstance(node.target, Control) or len(node.values) != 1 for node in draws):
        return
    models = list(dict.fromkeys(node.args[0] for node in draws if node.target in _READ_ONLY_THE_LAYOUT))
    values = [node.values[0] for node in draws]
    graph = Graph([index, *models], values, draws)
    reads_a_model = any(
        set(node.operands) & set(models) for node in graph.nodes if node.target not in _READ_ONLY_THE_LAYOUT
    )
    if graph.missing or reads_a_model or any(map(recorder.symbols.is_unbacked, graph.free_symbols)):
        return
    if symbols_in(size for value in values for size in value.meta.shape) - graph.free_symbols:
        return

    def step(position: Any, *stacks: Tensor) -> list[Any]:
        operands = [
            torch.empty_strided(v.meta.shape, v.meta.dense().strides, dtype=v.meta.dtype, device=v.meta.device)
            for v in models
        ]
        drawn = blocks.replay(blocks.Block(scope, [], graph, []), [position, *operands])
        return [True, *(stack.select_scatter(row, 0, position) for stack, row in zip(stacks, drawn, strict=True))]

    with torch.no_grad():
        empty = [regions.zeros(value.meta.reshaped((steps, *value.meta.shape))) for value in values]
        _, *stacks = regions.loop_of(steps, True, step, empty, [])
    with recorder.inside(scope):
        for node, stack in zip(draws, stacks, strict=True):
            _become_row(node, recorder.read(recorder.adopt(stack)), index)
    scope.effects = [node for node in scope.effects if node not in draws]


def _become_row(node: Node, stack: Value, index: Any) -> None:
    node.target, node.args, node.kwargs = aten.select.int, (stack, 0, index), {}
    node.needs = dict.fromkeys(symbols_in([index, *stack.meta.shape]))
