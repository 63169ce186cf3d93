"""A loop over a long list of like tensors is a loop over the rows of their stack."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterable, Sequence
from inspect import isclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from kcompile.python import objects
from kcompile.python.collecting import Appender
from kcompile.python.outside import contents
from kcompile.python.sequences import Steps
from kcompile.python.session import session
from kcompile.trace.graph import same_extents
from kcompile.trace.private import FakeTensor
from kcompile.trees import leaves

_KINDS = (Tensor, torch.nn.Parameter, FakeTensor)
_SHARED = {"shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "T", "mT", "real", "imag"}
_ABOUT_THE_OBJECT = {setattr, delattr, hasattr, vars, id, hash, type, operator.is_, operator.is_not}


class CannotStack(BaseException):
    """The loop has to be unrolled after all, or the program could tell a row from the list's own tensor."""


def stacked(steps: Steps, short: int) -> Steps | None:
    """The same steps over tensors, if each list has more than `short` items, or changes its length."""
    if not session().may_stack or not all(
        leaf.takes_symbols or _is_worth(leaf.parts[0], short) for leaf in steps.leaves()
    ):
        return None
    return _over_rows(steps)


def _is_worth(items: Any, short: int) -> bool:
    if type(items) not in (list, tuple):
        return False
    world = session().world
    shadow = world.shadows.get(id(items)) if type(items) is list else None
    if shadow is not None and shadow.stores or not items or not all(type(item) in _KINDS for item in items):
        return False
    has_changed = shadow is not None and world.history.note((shadow.place.path, "length"), len(items))
    with session().outside():
        return bool(len(items) > short or has_changed and len(items) > 1) and _are_alike(items)


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    facts = [(item.dtype, item.device, item.layout, item.requires_grad) for item in tensors]
    is_one_kind = all(fact == facts[0] for fact in facts) and facts[0][2] is torch.strided
    return is_one_kind and all(same_extents(item.shape, tensors[0].shape) and item.is_contiguous() for item in tensors)


def _stack(tensors: Sequence[Tensor]) -> Tensor | None:
    return torch.stack(tensors) if all(type(item) in _KINDS for item in tensors) and _are_alike(tensors) else None  # type: ignore[arg-type]


def _over_rows(steps: Any) -> Any:
    if type(steps) is not Steps or steps.takes_symbols:
        return steps
    if steps.kind != "items":
        return Steps(steps.kind, tuple(map(_over_rows, steps.parts)))
    tracing, items = session(), steps.parts[0]
    if id(items) not in tracing.stacked:
        if type(items) is list and (shadow := tracing.world.shadows.get(id(items))) is not None:
            with tracing.outside():
                real = _stack(items)
            spelled = f"{tracing.world.guards.constant(_stack)}({shadow.place.expression})"
            tracing.stacked[id(items)] = items, tracing.world.read(real, shadow.place.inner("[:]", spelled))
        else:
            return Steps("rows", (tracing.stacked.setdefault(object(), (items, torch.stack(contents(items))))[1], 0))
    return Steps("rows", (tracing.stacked[id(items)][1], 0))


def check_call(function: Any, args: Sequence[Any]) -> None:
    """A row has the values of its item, but not its identity, its class, its gradient or its attributes."""
    if not any(id(item) in session().rows for item in args) or type(function) is FunctionType:
        return
    if function is getattr:
        can_tell = args[1] not in _SHARED and type(getattr(Tensor, args[1], None)) not in objects.METHODS
    elif function is isinstance:
        can_tell = any(kind is not Tensor and issubclass(kind, Tensor) for kind in leaves(args[1]) if isclass(kind))
    elif any(function is item for item in _ABOUT_THE_OBJECT):
        can_tell = all(item is not None for item in args) or function is setattr
    else:
        can_tell = isinstance(args[0], (dict, set, frozenset, list, deque, Appender))
    if can_tell:
        raise CannotStack


def check_exit(kept: Iterable[Any], is_early: bool) -> None:
    """Of a step. No row may outlive the loop, and items that it never comes to must get no gradient."""
    rows = session().rows
    if any(id(item) in rows for item in kept) or is_early and any(row.requires_grad for row in rows.values()):
        raise CannotStack


def check_unwritten() -> None:
    """The stack is a copy, so neither it nor an input that may be in the list can be written to."""
    tracing = session()
    recorder, tensors = (
        tracing.recorder,
        [item for items, stack in tracing.stacked.values() for item in (*items, stack)],
    )
    storages = [recorder.aliases[id(item)].storage for item in tensors if id(item) in recorder.aliases]
    storages += [item.entry.storage for item in tracing.inputs.lifted if tracing.stacked]
    if any(storage.writes or storage.spoiled for storage in storages):
        raise CannotStack
