"""The settings of torch that a function may change for a while. A trace changes them for real, and puts them back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

Modes = tuple[Any, ...]


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(depth: int) -> None:
    while (found := _autocast_depth()) != depth:
        torch.autocast_increment_nesting() if found < depth else torch.autocast_decrement_nesting()
    if not depth:
        torch.clear_autocast_cache()


_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    *(
        (functools.partial(get, device), functools.partial(set, device))
        for device in ("cpu", "cuda")
        for get, set in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
    ),
    (_autocast_depth, _set_autocast_depth),
]

MANAGERS = (torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.autocast)  # they change nothing else


def current() -> Modes:
    return tuple(get() for get, _ in _SETTINGS)


def restore(modes: Modes) -> None:
    for (get, set), value in zip(_SETTINGS, modes, strict=True):
        if get() != value:
            set(value)


def repeat(before: Modes, after: Modes) -> None:
    """Makes the changes that a trace made. The depth is not guarded, so it moves by as much."""
    wanted = [new if new != old else now for old, new, now in zip(before, after, current(), strict=True)]
    restore((*wanted[:-1], _autocast_depth() + after[-1] - before[-1]))
