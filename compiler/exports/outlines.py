"""The *outline* of an argument or a result: how its tensors nest, as JSON. It has one key, which is its kind.

{"tensor": 2}                          the input or the output at this position
{"number": 2}                          a result that is the one element of this output
{"constant": ...}                      a result that is None or a string; for an argument, its `spelled` value
{"list": [...]}, {"tuple": [...]}      the outlines of the items
{"dict": [[key, ...], ...]}            the keys, each with the outline of its value
{"namedtuple": ...}, {"object": ...}   the same for fields and for attributes
null                                   an argument, or a part of one, that the function does not look at
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch

from kcompile.errors import Error, message

Outline = dict[str, Any] | None

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, torch.dtype, torch.device, torch.layout)
_CLOSED = (type, ModuleType, FunctionType, torch.nn.Module, torch.Tensor, enum.Enum)


class Mismatch(Error, TypeError):
    """An argument is not of the kind that was exported."""


def spelled(value: Any) -> str | None:
    """A constant as text that tells it from any other, if there is such a text."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    value = value.item() if isinstance(value, numpy.generic) else value
    return repr(value) if type(value) in _PLAIN else None


def opened(value: Any) -> tuple[str, dict[Any, Any]] | None:
    """The kind of a container, and its parts."""
    if isinstance(value, dict):
        return "dict", dict(value)
    if isinstance(value, tuple | list):
        return "list" if isinstance(value, list) else "tuple", dict(enumerate(value))
    if isinstance(value, _CLOSED) or type(value) in _PLAIN or not isinstance(getattr(value, "__dict__", None), dict):
        return None
    return "object", dict(vars(value))


def parts(outline: dict[str, Any]) -> dict[Any, Outline]:
    ((kind, content),) = outline.items()
    if kind in ("tensor", "number", "constant", "unknown"):
        return {}
    return dict(enumerate(content) if kind in ("list", "tuple") else content)


def step(kind: str, key: Any) -> str:
    return f".{key}" if kind in ("object", "namedtuple") else f"[{key!r}]"


def leaves(
    outline: Outline, path: str, words: tuple[str, ...]
) -> Iterator[tuple[dict[str, Any], str, tuple[str, ...]]]:
    """Each with the way to it: as Python, and as the words of a name, which leave out private attributes."""
    if outline is not None and not parts(outline):
        yield outline, path, words
    for key, part in parts(outline).items() if outline else ():
        kind = next(iter(outline or ()))
        is_private = kind == "object" and key.startswith("_") and bool(part and parts(part))
        yield from leaves(part, path + step(kind, key), words if is_private else (*words, str(key)))


def match(outline: Outline, value: Any, path: str, found: dict[int, Any]) -> None:
    """Puts the argument's tensors into `found`, by their positions."""
    if outline is None:
        return
    ((kind, content),) = outline.items()

    def refuse(expected: str, given: str) -> Mismatch:
        return Mismatch(message(f"{path} was exported as {expected}, and is {given}"))

    if kind == "tensor":
        if not isinstance(value, torch.Tensor):
            raise refuse("a tensor", f"a {type(value).__name__}")
        found[content] = value
    elif kind == "constant":
        if spelled(value) != content:
            raise refuse(f"the constant {content}", spelled(value) or f"a {type(value).__name__}")
    else:
        own, items = opened(value) or ("", {})
        if own != kind and {own, kind} != {"list", "tuple"}:
            raise refuse("an object with attributes" if kind == "object" else f"a {kind}", f"a {type(value).__name__}")
        if items.keys() != (expected := parts(outline)).keys():
            if kind in ("list", "tuple"):
                raise refuse(f"a {kind} of {len(expected)} items", f"one of {len(items)}")
            raise refuse(f"one with {list(expected)}", f"one with {list(items)}")
        for key, part in expected.items():
            match(part, items[key], path + step(kind, key), found)


def builder(outline: dict[str, Any]) -> Callable[[Sequence[torch.Tensor]], Any]:
    """What makes the result from the outputs."""
    ((kind, content),) = outline.items()
    if kind in ("tensor", "number"):
        return (lambda outputs: outputs[content]) if kind == "tensor" else lambda outputs: outputs[content].item()
    if kind == "constant":
        return lambda outputs: content
    inner = {key: builder(part) for key, part in parts(outline).items() if part}
    if kind in ("dict", "object"):
        whole: Any = dict if kind == "dict" else lambda items: SimpleNamespace(**items)
        return lambda outputs: whole({key: make(outputs) for key, make in inner.items()})
    sequence: Any = {"list": list, "tuple": tuple}.get(kind)
    sequence = sequence or collections.namedtuple("Result", inner, rename=True)._make  # type: ignore[attr-defined]
    return lambda outputs: sequence([make(outputs) for make in inner.values()])
