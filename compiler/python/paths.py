"""What branches and loops share: tracing a path that may not run, and joining its tensors to those outside."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from kcompile.python.bytecode import RESULT
from kcompile.python.frames import Frame
from kcompile.python.session import session
from kcompile.python.state import ABSENT, Slot, Snapshot, Unmergeable, Variables, items_of
from kcompile.trace import private
from kcompile.trace.graph import Meta, same_extents
from kcompile.trace.recorder import NeedsWholeTensors, active
from kcompile.trace.regions import NUMBER_DTYPES
from kcompile.trace.storages import Input, Scope, Storage
from kcompile.trace.symbols import NUMBERS, is_unbacked, kind_of, symbols_in
from kcompile.trace.user_code import is_opaque

# While some paths through a frame wait for others, these variables say where each is, and hold the stack.
AT, STACK = ".at", ".stack"


def is_flag(slot: Slot) -> bool:
    return (slot.variable or "").startswith(AT)


def truth(value: Any) -> Any:
    """A bool where the value is known. Otherwise a condition: a symbolic bool, or a 0-dim bool tensor."""
    if value is True or value is False:
        return bool(value)
    if isinstance(value, Tensor):
        value = active().adopt(value)
        if not private.guard_or_false(value.numel() == 1):
            if not is_unbacked(value.numel()):
                amount = "no values" if value.numel() == 0 else "more than one value"
                raise RuntimeError(f"Boolean value of Tensor with {amount} is ambiguous")
            private.require(value.numel() == 1)
        if getattr(value, "constant", None) is not None:
            return bool(value.item())
        return value.reshape(()).bool().clone()
    if is_unbacked(value):
        condition = value if isinstance(value, torch.SymBool) else value != 0
        if private.statically_known_true(condition) or private.statically_known_true(torch.sym_not(condition)):
            return private.statically_known_true(condition)
        return condition
    return bool(value)


def negated(condition: Any) -> Any:
    return ~condition if isinstance(condition, Tensor) else torch.sym_not(condition)


def snapshot(frame: Frame) -> Snapshot:
    return Snapshot(frame, session().world.written, session().world.is_outer)


def opens(container: Any) -> bool:
    """Whether a container may be rebuilt. One that outlives the call keeps its identity."""
    return isinstance(container, tuple) or not (session().world.is_outer(container) or is_opaque(container))


def waiting(frame: Frame) -> dict[int, Any]:
    """Where the frame's paths are waiting, each with the condition that it is the one taken."""
    flags = {name: flag for name, flag in frame.locals.items() if name.startswith(AT) and flag is not False}
    return {int(name.removeprefix(AT)): flag for name, flag in flags.items()}


def is_read(slot: Slot, frame: Frame, positions: Iterable[int]) -> bool:
    """Whether the code from one of these positions on may read a slot."""
    instructions = [frame.layout.instructions[pc] for pc in positions]
    if type(slot.holder) is not Variables:
        is_own_cell = slot.variable in frame.layout.cells and frame.locals.get(slot.variable) is slot.holder.target
        return not is_own_cell or any(item.op != "return" for item in instructions)
    if slot.key.startswith(STACK):
        return any(int(slot.key.removeprefix(STACK)) < frame.parked[item.pc][0] for item in instructions)
    return is_flag(slot) or any(slot.key in item.live for item in instructions)


def as_tensor(number: Any, like: Meta) -> Tensor:
    return torch.full(like.shape, number, dtype=like.dtype, device=like.device)


def per_sample(like: Tensor, *numbers: Any) -> Meta:
    """The tensor that holds any of these numbers under vmap. A float is as wide as the widest argument."""
    kinds, dtype = set(map(kind_of, numbers)), torch.get_default_dtype()
    if any(entry.value.meta.dtype is torch.float64 for entry in active().root.inputs):
        dtype = torch.float64
    return Meta(dtype if float in kinds else torch.int64 if int in kinds else torch.bool, (), (), Meta.of(like).device)


def fits(number: Any, like: Meta) -> bool:
    return torch.can_cast(NUMBER_DTYPES[kind_of(number)], like.dtype)


def describe(value: Any) -> str:
    if isinstance(value, (Tensor, Meta)):
        meta = value if isinstance(value, Meta) else Meta.of(value)
        return f"a tensor of {str(meta.dtype).removeprefix('torch.')} and shape {list(meta.shape)}"
    if isinstance(value, (list, tuple)):
        return f"a {type(value).__name__} of {len(items_of(value))}"
    if isinstance(value, NUMBERS):
        return "a number"
    return "unassigned" if value is ABSENT else "None" if value is None else f"a {type(value).__name__}"


def check_alike(first: Meta, second: Meta, sizes_may_differ: bool = False) -> None:
    is_same_kind = (first.dtype, first.device, len(first.shape)) == (second.dtype, second.device, len(second.shape))
    if not (is_same_kind and (sizes_may_differ or same_extents(first.shape, second.shape))):
        raise Unmergeable(f"{describe(first)} on one path and {describe(second)} on another")


def check_plain(tensor: Tensor) -> None:
    """A tensor that a branch or loop gives is a new one, which would lose these."""
    tracing = session()
    original = tracing.world.originals.get(id(tensor))
    is_subclass = original is not None and type(original[1].object) not in (Tensor, torch.nn.Parameter)
    if is_subclass or id(tensor) in tracing.world.kinds or tracing.attributes.get(id(tensor), (None, None))[1]:
        raise Unmergeable("a tensor of a subclass, or with attributes")


def check_escapes(meta: Meta, scope: Scope, own: Iterable[Any] = ()) -> None:
    if symbols_in(meta.shape) & (scope.definitions.keys() | symbols_in(own)):
        raise Unmergeable("a tensor whose size is found inside the loop")


def storage_of(tensor: Tensor) -> Storage:
    return active().alias(private.physical(tensor)).storage


def written(scopes: Sequence[Scope]) -> list[Tensor]:
    """The outer tensors that any of these paths writes to."""
    found: dict[int, Tensor] = {}
    for scope in scopes:
        entries = list(scope.adopted.values())
        for entry in entries:
            assert entry.outer is not None
            if entry.storage.spoiled:
                storage_of(entry.outer).spoiled = entry.storage.spoiled
            if entry.storage.writes:
                _check_unshared(entry, entries)
                found[id(entry.outer)] = entry.outer
    return list(found.values())


def _check_unshared(entry: Input, entries: Sequence[Input]) -> None:
    storages = [storage_of(other.outer) for other in entries if other.outer is not None]
    if storages.count(storages[entries.index(entry)]) > 1:
        if not active().retakes_views:
            raise NeedsWholeTensors
        raise active().refusal(
            "a branch or loop on tensor values writes to a tensor, and also uses a view of it taken outside",
            "Take the view inside the branch or loop.",
        )


def write_back(outer: Tensor, final: Tensor, scopes: Sequence[Scope]) -> None:
    """Stores what a branch or loop left in a tensor. It joins the tape only if it did so inside."""
    entries = [scope.adopted[id(outer)] for scope in scopes]
    with torch.set_grad_enabled(any(entry.has_new_history for entry in entries)):
        outer.copy_(final)


def link_aliases(results: Sequence[Any], sources: Callable[[int], Iterable[Storage]]) -> None:
    """Notes which storages each result may really be. Results that share a source may be each other."""
    by_source: dict[Storage, list[Storage]] = {}
    for position, result in enumerate(results):
        if isinstance(result, Tensor):
            for source in sources(position):
                by_source.setdefault(source, [source]).append(storage_of(result))
    linked: dict[Storage, None] = {}
    for source, group in by_source.items():
        members = dict.fromkeys([*group, *source.possible_aliases])
        if members.keys() <= linked.keys():
            continue  # In a chain of `elif`s, nearly every source has the same members.
        linked = members
        for member in members:
            member.possible_aliases.update(members)
            del member.possible_aliases[member]


def source_of(tensor: Tensor, scope: Scope) -> Storage:
    """The storage of a path's tensor; for one that stands in for an outer tensor, or views it, the outer storage."""
    return _outside(storage_of(tensor), scope)


def sources_of(tensor: Tensor, scope: Scope) -> list[Storage]:
    """Its source, and those that it has on some of the paths inside this one."""
    return [_outside(storage, scope) for storage in (storage_of(tensor), *storage_of(tensor).possible_aliases)]


def _outside(storage: Storage, scope: Scope) -> Storage:
    outer = next((entry.outer for entry in scope.adopted.values() if entry.storage is storage), None)
    return storage if outer is None else storage_of(outer)


def assign(slot: Slot, value: Any) -> None:
    slot.holder.set(slot.key, value)


def give_up_on(slot: Slot, reason: Unmergeable) -> None:
    """Unbinds a variable that has no one form. Often nothing reads it; if something does, the reason is shown."""
    is_named = (slot.variable or "").isidentifier()
    subject = "the result" if slot.variable == RESULT else "this value" if slot.variable and not is_named else str(slot)
    refusal = active().refusal(
        f"{subject} is {reason}",
        "Which path runs depends on tensor values, so all paths must give it one type, dtype and number of dimensions.",
    )
    if not is_named:
        raise refusal
    session().unbound.setdefault(slot.variable, refusal)
    assign(slot, ABSENT)
