"""`torch.compile(model, backend="kcompile")`, found through torch's `torch_dynamo_backends` entry point.

Dynamo's graph is an ordinary function of tensors and numbers, so it is compiled as one. Its nodes remember the
user's lines, and those are what errors and `explain` show.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kcompile.api import compile
from kcompile.errors import Line
from kcompile.python import protocols
from kcompile.python.history import extent_key, number_key
from kcompile.python.session import call, session
from kcompile.trace.recorder import active
from kcompile.trace.user_code import Author, author_of
from kcompile.trees import mapped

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
                operands, options = mapped(lambda item: _filled(item, values), (node.args, node.kwargs))
                with active().at(_line_of(node)):
                    values[node] = call(self._function(node), *operands, **options)
        return values[node]

    def _function(self, node: Any) -> Callable[..., Any]:
        if node.op == "call_function":
            return node.target
        if node.op == "call_method" and node.args[0] in self.floats:
            return protocols.same
        if node.op == "call_method":
            return functools.partial(protocols.call_named, node.target)
        if node.op == "output":
            return tuple if isinstance(node.args[0], (list, tuple)) else protocols.same
        module = session().world.pinned(self.module, "graph").object
        found = call(protocols.get_attributes, (node.target,), module)
        return found if node.op == "call_module" else functools.partial(protocols.same, found)


def _filled(item: Any, values: dict[torch.fx.Node, Any]) -> Any:
    return torch.fx.map_arg(item, values.__getitem__)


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
    compiled.history.counts = frozenset()  # Dynamo gives another graph when a size changes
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
