"""`torch.compile(model, backend="kcompile")`, found through torch's `torch_dynamo_backends` entry point.

Dynamo's graph is an ordinary function of tensors and numbers, so it is compiled as one. Its nodes remember the
user's lines, and those are what errors and `explain` show.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kcompile.api import compile
from kcompile.errors import Line
from kcompile.python import functions
from kcompile.python.history import extent_key, number_key
from kcompile.trace.recorder import active
from kcompile.trace.user_code import Author, author_of

_FRAME = re.compile(r'File "(.+)", line (\d+)')


class _Graph:
    """Runs the nodes of a graph."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.module, self.__name__ = module, "graph"
        self.floats = {node for node in module.graph.find_nodes(op="placeholder") if _is_wrapped_float(node)}

    def __call__(self, *args: Any) -> Any:
        values: dict[torch.fx.Node, Any] = dict(zip(self.module.graph.find_nodes(op="placeholder"), args, strict=True))
        for node in self.module.graph.nodes:
            if node.op != "placeholder":
                operands, options = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                with active().at(_line_of(node)):
                    values[node] = self._function(node)(*operands, **options)
        return values[node]

    def _function(self, node: Any) -> Callable[..., Any]:
        if node.op == "call_function":
            return functions.callee(node.target)
        if node.op == "call_method" and node.args[0] in self.floats:
            return lambda number: number
        if node.op == "call_method":
            return lambda owner, *args, **kwargs: getattr(owner, node.target)(*args, **kwargs)
        if node.op == "output":
            return lambda results: tuple(results) if isinstance(results, (list, tuple)) else results
        found = operator.attrgetter(node.target)(self.module)
        return found if node.op == "call_module" else lambda: found


def _is_wrapped_float(node: Any) -> bool:
    """Dynamo passes a Python float that may change as a tensor, and unwraps it in the graph."""
    if not getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False):
        return False
    return all(user.op == "call_method" and user.target == "item" for user in node.users)


def _line_of(node: torch.fx.Node) -> Line | None:
    lines = [Line(file, int(number)) for file, number in _FRAME.findall(node.stack_trace or "")]
    return next((line for line in reversed(lines) if author_of(line.file) is Author.USER), None)


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """`options` are those of `kcompile.compile`. torch's `mode` tunes its own compiler, and means nothing here."""
    compiled = compile(_Graph(graph), **options or {})
    # What Dynamo has seen change need not be compiled as a constant first.
    for position, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        example, path = node.meta.get("example_value"), f"args[{position}]"
        if isinstance(example, torch.SymInt):
            compiled.history.presume(number_key(path, int), str(example))
        for dim, size in enumerate(example.shape if isinstance(example, torch.Tensor) else ()):
            if isinstance(size, torch.SymInt):
                compiled.history.presume(extent_key(path, example.dim(), "size", dim), str(size))
    wrapped = [node in compiled.__wrapped__.floats for node in graph.graph.find_nodes(op="placeholder")]
    if not any(wrapped):
        return compiled
    return lambda *args: compiled(
        *(arg.item() if is_float else arg for arg, is_float in zip(args, wrapped, strict=True))
    )
