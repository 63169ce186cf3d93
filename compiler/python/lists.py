"""A loop over a long list of like tensors is a loop over the rows of their stack."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kcompile.python.outside import contents
from kcompile.python.sequences import Steps
from kcompile.python.session import session
from kcompile.trace.graph import same_extents
from kcompile.trace.private import FakeTensor

_KINDS = (Tensor, torch.nn.Parameter, FakeTensor)


class CannotStack(BaseException):
    """The loop has to be unrolled after all, or the copy would hide a write."""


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
