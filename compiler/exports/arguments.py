"""An export's arguments, with a spec of its own in the place of each tensor, and what the trace has read of them."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from kcompile.errors import CompileError, DeviceError, message
from kcompile.exports import outlines
from kcompile.exports.outlines import Outline
from kcompile.python.inputs import may_change
from kcompile.python.world import World
from kcompile.specs import Spec


class Arguments:
    """With `is_dynamic`, the sizes of tensors that `compile(dynamic=True)` would leave free get names."""

    def __init__(self, given: Mapping[str, Any], is_dynamic: bool) -> None:
        self.is_dynamic = is_dynamic
        self.named = {size for item in _tensors(dict(given), []) if isinstance(item, Spec) for size in item.sizes}
        self.named = {size for size in self.named if isinstance(size, str)}
        """The names that the user gave."""
        self.typical: dict[str, int] = {}
        """The others, each with the size that its tensor has."""
        self.values = {name: self._replaced(value, name, False, []) for name, value in given.items()}
        self.specs: list[Spec] = []
        """Those in the outlines so far, in order."""

    def _replaced(self, value: Any, path: str, is_copy: bool, around: list[int]) -> Any:
        """The user's own containers and objects stay as they are."""
        if isinstance(value, Spec | torch.Tensor):
            return self._spec(value, path)
        if id(value) in around or not (tensors := list(_tensors(value, []))):
            return value
        if not is_copy and type(value) not in (dict, list, tuple):
            value, is_copy = copy.deepcopy(value, {id(tensor): tensor for tensor in tensors}), True
        kind, parts = outlines.opened(value) or ("", {})
        inside = [*around, id(value)]
        parts = {
            key: self._replaced(item, path + outlines.step(kind, key), is_copy, inside) for key, item in parts.items()
        }
        if kind == "tuple":
            return tuple.__new__(type(value), parts.values())
        value = value if type(value) not in (dict, list) else copy.copy(value)
        for key, item in parts.items():
            (vars(value) if kind == "object" else value)[key] = item
        return value

    def _spec(self, value: Spec | torch.Tensor, path: str) -> Spec:
        if value.device is not None and value.device.type != "cpu":
            raise DeviceError(message(f"{path} is on {value.device}, and an export runs on the CPU"))
        if value.layout != torch.strided or isinstance(value, Spec) and value.strides is not None:
            advice = "Pass the indices and the values of a sparse tensor, and assemble it in the function."
            what = f"{path} is sparse or has strides, and an export takes dense tensors in row-major order"
            raise CompileError(message(what, details=[advice] if value.layout != torch.strided else []))
        if isinstance(value, Spec):
            return replace(value)
        sizes = tuple(
            self._name(path, dim, size) if self.is_dynamic and _is_free(value, dim) else size
            for dim, size in enumerate(value.shape)
        )
        return Spec(value.dtype, sizes, None, requires_grad=value.requires_grad)

    def _name(self, path: str, dim: int, size: int) -> str:
        """After the last word of the path, as in `edge_index_1`."""
        *_, word = "size", *re.findall(r"[A-Za-z]\w*", path, re.ASCII)
        candidates = (f"{word}{count or ''}_{dim}" for count in itertools.count())
        name = next(name for name in candidates if name not in self.named and name not in self.typical)
        self.typical[name] = size
        return name

    def outline(self, value: Any, path: str, world: World, around: tuple[int, ...] = ()) -> Outline:
        """Of a value that the function has read."""
        if isinstance(value, Spec):
            self.specs.append(value)
            return {"tensor": len(self.specs) - 1}
        if (text := outlines.spelled(value)) is not None:
            return {"constant": text}
        if id(value) in around:
            return None
        kind, parts = outlines.opened(value) or ("", {})
        if not kind or not all(type(key) in (str, int) for key in parts):
            what = f"{path} is a {type(value).__name__}{' with such keys' if kind else ''}, which C cannot pass"
            advice = "Export a function that takes tensors, and finds this in a variable of its own."
            raise CompileError(message(what, details=[advice]))
        shadow = world.shadows.get(id(vars(value) if kind == "object" else value))
        if shadow is None and kind == "dict":
            return None
        read = parts if kind == "tuple" or shadow is None and kind == "list" else shadow.reads if shadow else ()
        inner = {
            key: self.outline(item, path + outlines.step(kind, key), world, (*around, id(value)))
            if key in read
            else None
            for key, item in parts.items()
        }
        return {kind: list(inner.values()) if kind in ("list", "tuple") else [list(pair) for pair in inner.items()]}

    def containers(self) -> set[int]:
        """The ids of all that the arguments are made of."""
        found: set[int] = set()
        pending = list(self.values.values())
        while pending:
            if id(value := pending.pop()) not in found and (opened := outlines.opened(value)):
                found |= {id(value), id(vars(value))} if opened[0] == "object" else {id(value)}
                pending += opened[1].values()
        return found


def _is_free(tensor: torch.Tensor, dim: int) -> bool:
    """The two rows of an index of edges are two for good."""
    is_pair = tensor.shape[:1] == (2,) and tensor.dim() == 2 and dim == 0 and not tensor.is_floating_point()
    return tensor.size(dim) > 1 and may_change(tensor, dim) and not is_pair


def _tensors(value: Any, around: list[int]) -> Iterator[Spec | torch.Tensor]:
    if isinstance(value, Spec | torch.Tensor):
        yield value
    elif id(value) not in around and (opened := outlines.opened(value)):
        for item in opened[1].values():
            yield from _tensors(item, [*around, id(value)])
