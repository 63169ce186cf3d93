"""Symbolic numbers that remember their arithmetic.

Every tensor with a symbolic size has torch multiply and compare its sizes and strides, many times over and always the
same few. Each such step goes through sympy. Here equal integers and conditions are one node, so a step that has been
taken before is a look-up. All is forgotten whenever something is learnt about a symbol.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kcompile.trace.private import SymNode

_OF_NUMBERS = "add sub mul mod int_floordiv neg sym_min sym_max eq ne lt le gt ge and_ or_ sym_not wrap_int wrap_bool"
_OF_LAYOUTS = """
is_contiguous is_channels_last_contiguous_2d is_channels_last_contiguous_3d is_channels_last_strides_2d
is_channels_last_strides_3d is_non_overlapping_and_dense_indicator
"""


class SharedNode(SymNode):
    """Its `shape_env` has `answers`, which it replaces to forget them, and `nodes`."""

    shape_env: Any
    _answers: object = None

    def _refresh(self) -> None:
        self._present = super().expr
        self._integer = int(self._present) if self._present.is_Integer else None
        self._answers = self.shape_env.answers

    @property
    def expr(self) -> Any:
        if self._answers is not self.shape_env.answers:
            self._refresh()
        return self._present

    def maybe_as_int(self) -> int | None:
        if self._answers is not self.shape_env.answers:
            self._refresh()
        return self._integer


def shared(node: Any) -> Any:
    """The one node that is like this one. Floats are left alone, since equal ones may differ, as zeros do."""
    if type(node) is not SymNode or node.pytype is float:
        return node
    symbols: Any = node.shape_env
    found = symbols.nodes.setdefault((node._expr, node.pytype, node.hint, node.constant), node)
    found.__class__ = SharedNode
    return found


def _remembering(name: str, takes_lists: bool) -> Callable[..., Any]:
    inherited = getattr(SymNode, name)

    def method(self: SharedNode, *operands: Any) -> Any:
        answers, key = self.shape_env.answers, (name, self, *(map(tuple, operands) if takes_lists else operands))
        found = answers.get(key)
        if found is None:
            found = answers[key] = shared(inherited(self, *operands))
        return found

    return method


for _name in (*_OF_NUMBERS.split(), *_OF_LAYOUTS.split()):
    setattr(SharedNode, _name, _remembering(_name, _name.startswith("is_")))
