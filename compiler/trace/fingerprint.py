"""The key of a graph in the disk cache: all that importing it reads, as text."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable
from typing import Any

import sympy
import torch

from kcompile.trace.graph import Bind, Constant, Control, Generated, Graph, Meta, Node, Output, Require, Value
from kcompile.trace.private import OpOverload
from kcompile.trace.symbols import SYMBOLIC, Symbols, qualified

_SPELLED_BY_REPR = (type(None), bool, int, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_LOCATION = re.compile(r'(?<=\()"([^"\\]*)":(\d+)(?=:\d+\)+$)', re.MULTILINE)


class Opaque(Exception):
    """The graph holds code or an object, whose meaning no text tells."""


class Fingerprint:
    """Also finds the constants and the user's error types, in the order in which importing meets them.

    Source lines count only by their order in `lines`: a file may have been edited elsewhere, and torch_geometric
    generates its modules under new names in every process.
    """

    def __init__(self, symbols: Symbols) -> None:
        self.constants: list[torch.Tensor] = []
        self.errors: dict[str, type[BaseException]] = {}
        self.lines: dict[tuple[str, int], int] = {}
        self._symbols = symbols
        self._numbers: dict[Value, int] = {}
        self._expression = functools.cache(sympy.srepr)

    def facts(self) -> str:
        """What is known of the symbols. Importing may use any of it, and tracing a decomposition may add to it."""
        symbols = self._symbols
        ranges = [(symbol, limits.lower, limits.upper) for symbol, limits in symbols.var_to_range.items()]
        checks = [check.expr for found in symbols.deferred_runtime_asserts.values() for check in found]
        formulas = [(symbol, qualified(function), given) for symbol, (function, given) in symbols.formulas.items()]
        hints = [(symbols.estimate_symbol(symbol), symbols.names.get(symbol)) for symbol, _, _ in ranges]
        hints = [item for item, (symbol, _, _) in zip(hints, ranges, strict=True) if symbol.is_integer]
        return self.of([symbols.conditions(), ranges, checks, formulas, hints])

    def of(self, item: Any) -> str:
        if type(item) in _SPELLED_BY_REPR:
            return repr(item)
        if isinstance(item, Value):
            if item in self._numbers:
                return f"%{self._numbers[item]}"
            self._numbers[item] = len(self._numbers)
            return self._joined("value", (item.meta, item.name))
        if isinstance(item, (list, tuple)):
            return self._joined("", item)
        if isinstance(item, Meta):
            return self._joined(f"{item.dtype} {item.device}", (*item.shape, *item.strides))
        if isinstance(item, SYMBOLIC):
            return f"{type(item).__name__} {self._expression(item.node.expr)}"
        if isinstance(item, Node):
            notes = [*sorted(map(str, item.binds)), getattr(item.line, "module", "")]
            return self._joined(
                self._target(item), (item.args, list(item.kwargs.items()), item.results, self._line(item.line), notes)
            )
        if type(item) is float:
            return f"{item!r}{'-' if math.copysign(1, item) < 0 else '+'}"
        if isinstance(item, sympy.Basic):
            return self._expression(item)
        if isinstance(item, Output):
            return self.of(item.number)
        if isinstance(item, Graph):
            return self._joined("graph", (item.inputs, item.nodes, item.outputs))
        raise Opaque

    def of_ir(self, text: str) -> str:
        return _LOCATION.sub(lambda found: f"line({self._line((found[1], int(found[2])))}", text)

    def _line(self, line: tuple[str, int] | None) -> int | None:
        return line and self.lines.setdefault((line[0], line[1]), len(self.lines))

    def _joined(self, head: str, items: Iterable[Any]) -> str:
        return f"{head}({','.join(map(self.of, items))})"

    def _target(self, node: Node) -> str:
        target = node.target
        if isinstance(target, OpOverload):
            return _op(target)
        if isinstance(target, Control):
            return self._joined(type(target).__name__, target.graphs)
        if isinstance(target, Require):
            self.errors |= target.own_error
            return self._joined("require", (target.error is AssertionError, target.text, target.is_assumption))
        if isinstance(target, Generated) and target.key is not None:
            return target.key
        if isinstance(target, Constant):
            self.constants.append(target.tensor)
        elif not isinstance(target, Bind):
            raise Opaque
        return type(target).__name__


@functools.cache
def _op(op: OpOverload) -> str:
    """A user's op may be defined otherwise in another process."""
    return f"{op._schema}{op.tags}"
