"""The state of the trace's own objects: variables, attributes and the items of containers.

An arm of a branch and a loop's body are traced although they may not run, so what they change is read, undone and
merged. Nothing here calls a method of the user's.
"""

from __future__ import annotations

import array
import dataclasses
import enum
import functools
import random
import threading
from collections import OrderedDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy
import torch

from kcompile.python.frames import Frame
from kcompile.trace.private import on_real_tensors
from kcompile.trace.symbols import NUMBERS
from kcompile.trace.user_code import is_opaque


class Absent(enum.Enum):
    """An unbound variable, or a missing key."""

    ABSENT = enum.auto()


ABSENT = Absent.ABSENT
IS_IMMUTABLE = 1 << 8  # a flag of the types that are written in C
CONTAINERS = (OrderedDict, dict, list, deque, set, tuple, frozenset)


def _state_of(generator: torch.Generator) -> bytes:
    with on_real_tensors():
        return generator.get_state().numpy().tobytes()


_FINGERPRINTS: dict[type, Callable[[Any], Any]] = {
    random.Random: lambda generator: generator.getstate(),
    numpy.random.RandomState: lambda generator: (generator.get_state()[1].tobytes(), generator.get_state()[2:]),
    numpy.random.Generator: lambda generator: repr(generator.bit_generator.state),
    torch.Generator: _state_of,
    numpy.ndarray: lambda items: (items.shape, items.dtype, items.tobytes()),
    numpy.generic: lambda number: (number.dtype, number.tobytes()),
    **dict.fromkeys([bytearray, array.array, memoryview], lambda items: memoryview(items).tobytes()),
}


def fingerprint(item: Any) -> Any:
    """A value that changes when the state of a generator of random numbers, or of an array, does."""
    return next(read(item) for kind, read in _FINGERPRINTS.items() if issubclass(type(item), kind))


def base_of(kind: type) -> Any:
    """The built-in container that a class derives from, if any."""
    return next(base for base in CONTAINERS if issubclass(kind, base)) if issubclass(kind, CONTAINERS) else None


def items_of(container: Any) -> list[Any]:
    """A dict's are its keys."""
    return list(base_of(type(container)).__iter__(container))


def like(sequence: Any, items: list[Any]) -> Any:
    """A list or a tuple of the same class with these items: itself, if it has them."""
    if all(new is old for new, old in zip(items, items_of(sequence), strict=True)):
        return sequence
    return items if type(sequence) is list else new_tuple(type(sequence), items)


def new_tuple(kind: Any, items: Iterable[Any]) -> Any:
    return kind(items) if kind is torch.Size or hasattr(kind, "n_fields") else tuple.__new__(kind, items)


def slots_of(kind: type) -> list[MemberDescriptorType]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if type(member) is MemberDescriptorType]


def attributes_of(item: Any) -> dict[str, Any] | None:
    if issubclass(type(item), threading.local):
        return item.__dict__
    return object.__getattribute__(item, "__dict__") if type(item).__dictoffset__ else None


class Holder:
    """A cell, a container, or given `keys` those slots of an object, seen as a mapping."""

    def __init__(self, target: Any, keys: Collection[Any] | None = None, name: str = "") -> None:
        self.target, self.keys, self.name = target, keys, name
        self.base: Any = None if keys is not None else base_of(type(target))
        if type(target) is CellType:
            self.keys = [vars(CellType)["cell_contents"]]

    def read(self) -> dict[Any, Any]:
        if self.keys is not None:
            return {key: value for key in self.keys if (value := field_of(self.target, key)) is not ABSENT}
        if self.base is set:
            return dict.fromkeys(items_of(self.target))
        return dict(self.base.items(self.target) if self.is_resizable_by_key else enumerate(items_of(self.target)))

    def initial(self, key: Any) -> Any:
        """The value of a key that `read` leaves out."""
        return ABSENT

    def set(self, key: Any, value: Any) -> None:
        if self.keys is None and value is ABSENT:
            self.base.pop(self.target, key, None)
        elif self.keys is None:
            self.base.__setitem__(self.target, key, value)
        elif value is not ABSENT:
            key.__set__(self.target, value)
        elif field_of(self.target, key) is not ABSENT:
            key.__delete__(self.target)

    def restore(self, contents: dict[Any, Any]) -> None:
        if self.keys is not None:
            for key in self.keys:
                self.set(key, contents.get(key, ABSENT))
        else:
            self.base.clear(self.target)
            fill(
                self.target,
                contents.items() if self.is_resizable_by_key else contents if self.base is set else contents.values(),
            )

    @property
    def is_resizable_by_key(self) -> bool:
        return self.base not in (list, deque, set)


class Variables(Holder):
    """The locals of a frame."""


def field_of(owner: Any, descriptor: Any) -> Any:
    try:
        return descriptor.__get__(owner)
    except (AttributeError, ValueError):
        return ABSENT


def fill(container: Any, items: Iterable[Any]) -> None:
    """A dict takes pairs."""
    base = base_of(type(container))
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, items)


class Slot(NamedTuple):
    holder: Holder
    key: Any

    @property
    def variable(self) -> str | None:
        return self.key if type(self.holder) is Variables else self.holder.name or None

    def __str__(self) -> str:
        return f"`{self.variable or getattr(self.key, '__name__', self.key)}`"


class Unmergeable(Exception):
    """Two values have no common form. The text says how they differ."""


class CannotUndo(Exception):
    """A path that may not run has drawn from a generator of Python's or NumPy's, or has written to an array."""


class Snapshot:
    """The state that a frame can reach. `shared` is the growing list of what holds the stores to the outside."""

    def __init__(self, frame: Frame, shared: list[Holder], is_outer: Callable[[Any], bool]) -> None:
        self.frame, self._shared, self._is_outer = frame, shared, is_outer
        self._before: dict[Holder, dict[Any, Any]] = {}
        self._seen: set[int] = set()
        self._fingerprints: list[tuple[Any, Any]] = []
        self.variables = Variables(frame.locals)
        for name, cell in frame.locals.items():
            self._reach(self._hold_cell(cell, name) if type(cell) is CellType else [])
        for holder in (self.variables, *shared):
            self._reach(self._hold(holder))

    def before(self, slot: Slot) -> Any:
        contents = self._before[slot.holder]
        return contents[slot.key] if slot.key in contents else slot.holder.initial(slot.key)

    def reaches(self, identities: Iterable[int]) -> bool:
        return not self._seen.isdisjoint(identities)

    def slots(self) -> Iterator[Slot]:
        return (Slot(holder, key) for holder, contents in self._before.items() for key in contents)

    def undo(self) -> tuple[dict[Slot, Any], list[Holder]]:
        """Restores the state. Gives the values that it replaced, and the lists and sets that had changed size."""
        for holder in self._shared:
            self._before.setdefault(holder, {})
        changes, resized = {}, []
        for holder, before in self._before.items():
            after = holder.read()
            if keys := [key for key in before | after if before.get(key, ABSENT) is not after.get(key, ABSENT)]:
                resized += [holder] if not holder.is_resizable_by_key and before.keys() != after.keys() else []
                changes.update({Slot(holder, key): after.get(key, ABSENT) for key in keys})
                holder.restore(before)
        if any(fingerprint(item) != before for item, before in self._fingerprints):
            raise CannotUndo
        return changes, resized

    def _reach(self, pending: list[Any]) -> None:
        while pending:
            kind = type(item := pending.pop())
            if issubclass(kind, (*NUMBERS, str, ModuleType, torch.Tensor)) or id(item) in self._seen:
                continue
            self._seen.add(id(item))
            if self._is_outer(item) or issubclass(kind, type):
                continue
            if kind is FunctionType:
                for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                    pending += self._hold_cell(cell, name)
            elif kind is MethodType:
                pending += [item.__func__, item.__self__]
            elif kind is functools.partial:
                pending += [item.func, item.args, item.keywords]
            elif issubclass(kind, tuple(_FINGERPRINTS)):
                self._fingerprints.append((item, fingerprint(item)))
            elif base := base_of(kind):
                pending += items_of(item) if base in (tuple, frozenset) else self._hold(Holder(item))
            if not is_opaque(item) or issubclass(kind, UserList) or hasattr(kind, "append"):
                pending += self._hold(Holder(item, slots)) if (slots := slots_of(kind)) else []
                pending += [attributes] if (attributes := attributes_of(item)) is not None else []

    def _hold_cell(self, cell: CellType, name: str) -> list[Any]:
        if id(cell) in self._seen or self._is_outer(cell):
            return []
        self._seen.add(id(cell))
        return self._hold(Holder(cell, name=name))

    def _hold(self, holder: Holder) -> list[Any]:
        self._before[holder] = holder.read()
        return list(self._before[holder].values())


def _is_record(value: Any) -> bool:
    kind = type(value)
    return dataclasses.is_dataclass(kind) and not base_of(kind) and bool(kind.__dictoffset__)


def _with_fields(record: Any, fields: dict[str, Any]) -> Any:
    made = object.__new__(type(record))
    vars(made).update(fields)
    return made


def combine(first: Any, second: Any, differing: Callable[[Any, Any], Any], opens: Callable[[Any], bool]) -> Any:
    """A structure like both, with `differing(a, b)` for each pair of leaves that are not the same.

    `opens` says which containers may be looked into and rebuilt.
    """
    if first is second:
        return first
    kind = type(first)
    if kind is type(second) and opens(first) and opens(second):
        if (kind is list or issubclass(kind, tuple)) and len(items_of(first)) == len(items_of(second)):
            pairs = zip(items_of(first), items_of(second), strict=True)
            return like(first, [combine(a, b, differing, opens) for a, b in pairs])
        if kind is dict and list(first) == list(second):
            return {key: combine(first[key], second[key], differing, opens) for key in first}
        if _is_record(first):
            return _with_fields(first, combine(vars(first), vars(second), differing, opens))
    if kind is type(second) and isinstance(first, (bool, int, float, str, bytes, torch.dtype, torch.device, range)):
        if repr(first) == repr(second):
            return first
    return differing(first, second)


def transform(value: Any, leaf: Callable[[Any], Any], opens: Callable[[Any], bool]) -> Any:
    """`value` with `leaf` applied to what `combine` takes for leaves."""
    if opens(value):
        if type(value) is list or issubclass(type(value), tuple):
            return like(value, [transform(item, leaf, opens) for item in items_of(value)])
        if type(value) is dict:
            pairs = {key: transform(item, leaf, opens) for key, item in value.items()}
            return value if all(pairs[key] is value[key] for key in value) else pairs
        if _is_record(value):
            fields = transform(vars(value), leaf, opens)
            return value if fields is vars(value) else _with_fields(value, fields)
    return leaf(value)
