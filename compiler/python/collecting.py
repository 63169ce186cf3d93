"""`results.append(h)` in a loop that stays a loop: the rows go into one tensor, which `torch.stack` takes whole."""

from __future__ import annotations

import sys
from collections import UserList
from collections.abc import Callable
from functools import cached_property
from types import CellType
from typing import Any

import torch
from torch import Tensor

from kcompile.python.frames import Frame
from kcompile.python.state import field_of
from kcompile.trace.private import guard_or_false


def private_lists(frame: Frame) -> list[str]:
    """The variables of a parked frame that hold the only reference to a list, so that nothing can see it swapped."""
    return [
        name for name in frame.locals if type(_value(frame, name)) is list and sys.getrefcount(_value(frame, name)) == 2
    ]


def _value(frame: Frame, name: str) -> Any:
    value = frame.locals[name]
    return field_of(value, vars(CellType)["cell_contents"]) if type(value) is CellType else value


class Appender:
    """Stands in for the list while a step is traced. Any other use of it fails, and the loop is unrolled instead."""

    def __init__(self, latest: Tensor | None) -> None:
        self.items: list[Any] = []
        self.reads_back, self._latest = False, latest

    def append(self, item: Any) -> None:
        self.items.append(item)

    def extend(self, items: Any) -> None:
        self.items += items

    def __iadd__(self, items: Any) -> Appender:
        self.extend(items)
        return self

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int or index != -1 or not (self.items or self._latest is not None):
            raise TypeError("the list is read inside the loop")
        self.reads_back |= not self.items
        return self.items[-1] if self.items else self._latest

    def __bool__(self) -> bool:
        raise TypeError("the list is read inside the loop")


class Collected(UserList[Any]):
    """The list after the loop: what it held before, then the rows of a tensor, split only if they are asked for."""

    def __init__(
        self, earlier: Any = (), rows: Any = None, holds_numbers: bool = False, stands_for: type = list
    ) -> None:
        """It stands for a tuple if the rows are those of `unbind`."""
        self.stands_for = stands_for
        self.earlier, self.rows, self.holds_numbers = list(earlier), rows, holds_numbers

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        if self.stands_for is tuple:
            return list(self.rows.unbind())
        return self.earlier if self.rows is None else [*self.earlier, *map(self.row, range(self.rows.size(0)))]

    @property
    def is_whole(self) -> bool:
        return self.rows is not None and "data" not in vars(self)

    def row(self, index: Any) -> Any:
        return self.rows[index].item() if self.holds_numbers else self.rows[index]

    def size(self) -> Any:
        """`len`, which may be symbolic."""
        return len(self.earlier) + self.rows.size(0) if self.is_whole else len(self.data)

    def __getitem__(self, index: Any) -> Any:
        if self.is_whole and type(index) is int and index == -1 and guard_or_false(self.rows.size(0) > 0):
            return self.row(-1)
        is_reversal = isinstance(index, slice) and index == slice(None, None, -1)
        if self.is_whole and is_reversal and not self.holds_numbers and self.stands_for is list:
            return Collected((), torch.cat(self.pieces(0, stacks=True)).flip(0))
        return self.stands_for(self.data[index]) if isinstance(index, slice) else self.data[index]

    def __copy__(self) -> Collected:
        return Collected(self.data)

    def pieces(self, dim: int, stacks: bool) -> list[Tensor]:
        """Tensors to concatenate along `dim`."""
        if self.holds_numbers or not self.is_whole:
            return [item.unsqueeze(dim) if stacks else item for item in self.data]
        earlier = [item.unsqueeze(dim) if stacks else item for item in self.earlier]
        if stacks:
            return [*earlier, self.rows.movedim(0, dim)]
        dim = range(self.rows.dim() - 1)[dim]
        return [*earlier, self.rows.movedim(0, dim).flatten(dim, dim + 1)]


def split(rows: Tensor, holds_numbers: bool) -> list[Any]:
    """The items of a collected list that a call returns."""
    return rows.tolist() if holds_numbers else [row.clone() for row in rows]


def joining(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`torch.stack` or `torch.cat`, for a list that may have been collected."""

    def join(*args: Any, **kwargs: Any) -> Tensor:
        if not args or not isinstance(args[0], Collected):
            return function(*args, **kwargs)
        dim = args[1] if len(args) > 1 else kwargs.pop("dim", kwargs.pop("axis", 0))
        return torch.cat(args[0].pieces(dim, function is torch.stack), dim, **kwargs).contiguous()

    return join


def stacking_rows(items: Any, **kwargs: Any) -> Tensor:
    """`torch.vstack`."""
    if not isinstance(items, Collected) or not items.is_whole:
        return torch.vstack(list(items), **kwargs)
    rows = items.rows.reshape(items.rows.size(0), -1) if items.rows.dim() < 3 else items.rows.flatten(0, 1)
    return torch.vstack([*items.earlier, rows], **kwargs)
