"""`torch.compile(model, backend="kcompile")`, found through torch's `torch_dynamo_backends` entry point.

Dynamo's graph is an ordinary function of tensors and numbers, so it is compiled as one. Its nodes remember the
user's lines, and those are what errors and `explain` show.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kcompile.api import compile
from kcompile.errors import Line
from kcompile.frontend import functions
from kcompile.frontend.recorder import active
from kcompile.frontend.user_code import Author, author_of

_FRAME = re.compile(r'File "(.+)", line (\d+)')


class _Interpreter(torch.fx.Interpreter):
    def run_node(self, n: torch.fx.Node) -> Any:
        lines = [Line(file, int(number)) for file, number in _FRAME.findall(n.stack_trace or "")]
        with active().at(next((line for line in reversed(lines) if author_of(line.file) is Author.USER), None)):
            return super().run_node(n)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return functions.callee(target)(*args, **kwargs)


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """`options` are those of `kcompile.compile`. torch's `mode` tunes its own compiler, and means nothing here."""

    def forward(*args: Any) -> Any:
        interpreter = _Interpreter(graph)
        interpreter.extra_traceback = False
        return interpreter.run(*args)

    return compile(forward, **options or {})
