"""Python state that traced code may change: variables, attributes and the items of containers.

An arm of a branch and a loop's body are traced although they may not run, so what they change is read, undone
and merged. At the end of a trace the same is done for the whole function, and its changes are replayed on each call.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections import UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MethodWrapperType, ModuleType
from typing import Any, NamedTuple

import torch

from kcompile.python import reflection
from kcompile.trace import private
from kcompile.trace.symbols import NUMBERS
from kcompile.trace.user_code import is_opaque


class Absent(enum.Enum):
    """An unbound variable, or a missing key."""

    ABSENT = enum.auto()


ABSENT = Absent.ABSENT
SEQUENCES = (list, deque)


class Holder:
    """A cell, dict, list or set seen as a mapping; or, given `keys`, those attributes of a class or an object."""

    def __init__(self, target: Any, keys: Collection[Any] | None = None, name: str = "") -> None:
        self.target, self.keys, self.name = target, keys, name
        self.writable: Collection[Any] | None = None  # of globals, which other threads may be changing too

    def read(self) -> dict[Any, Any]:
        target = self.target
        if isinstance(target, CellType):
            try:
                return {0: target.cell_contents}
            except ValueError:
                return {}
        if isinstance(target, SEQUENCES):
            return dict(enumerate(target))
        if isinstance(target, set):
            return dict.fromkeys(target)
        if isinstance(target, type):
            return dict(vars(target))
        if self.keys is not None:
            return {key: getattr(target, key) for key in self.keys if hasattr(target, key)}
        return dict(dict.items(target))

    def changes(self, before: dict[Any, Any], after: dict[Any, Any]) -> list[Any]:
        """The keys that the traced code has changed."""
        keys = [key for key in before | after if before.get(key, ABSENT) is not after.get(key, ABSENT)]
        return [key for key in keys if not is_bookkeeping(key) and (self.writable is None or key in self.writable)]

    def set(self, key: Any, value: Any) -> None:
        target = self.target
        if isinstance(target, CellType):
            if value is not ABSENT:
                target.cell_contents = value
            elif self.read():
                del target.cell_contents
        elif self.keys is not None:
            base = type if isinstance(target, type) else object
            base.__delattr__(target, key) if value is ABSENT else base.__setattr__(target, key, value)
        elif value is ABSENT:
            target.pop(key, None)
        else:
            target[key] = value

    def restore(self, contents: dict[Any, Any]) -> None:
        if isinstance(self.target, SEQUENCES):
            self.target.clear()
            self.target.extend(contents.values())
        elif isinstance(self.target, set):
            self.target.intersection_update(contents)
            self.target.update(contents)
        else:
            for key in self.changes(contents, self.read()):
                self.set(key, contents.get(key, ABSENT))

    @property
    def is_resizable_by_key(self) -> bool:
        return not isinstance(self.target, (*SEQUENCES, set))


def is_bookkeeping(key: Any) -> bool:
    """Python's own entries, such as `__warningregistry__`."""
    return isinstance(key, str) and key.startswith("__") and key.endswith("__")


class Slot(NamedTuple):
    holder: Holder
    key: Any

    @property
    def variable(self) -> str | None:
        return self.holder.name if isinstance(self.holder.target, CellType) else None

    def __str__(self) -> str:
        return f"`{self.holder.name or self.key}`"


class Unmergeable(Exception):
    """Two values have no common form. The text says how they differ."""


class CannotUndo(BaseException):
    """A path that may not run has drawn from a generator of Python's or NumPy's, or has written to an array."""


class Snapshot:
    """The state that some functions can reach. `shared` is the growing list of what lies outside the trace."""

    def __init__(self, functions: Iterable[Any], shared: list[tuple[Holder, dict[Any, Any]]]) -> None:
        self._shared, self._known = shared, len(shared)
        self._before = {holder: holder.read() for holder, _ in shared}
        self._seen = {id(holder.target) for holder, _ in shared}
        self.iterators: list[Any] = []
        self._fingerprints: list[tuple[Any, Any]] = []
        self._reach(list(functions))

    def before(self, slot: Slot) -> Any:
        return self._before[slot.holder].get(slot.key, ABSENT)

    def slot_of(self, cell: CellType) -> Slot:
        return next(Slot(holder, 0) for holder in self._before if holder.target is cell)

    def undo(self) -> tuple[dict[Slot, Any], list[Holder]]:
        """Restores the state. Gives the values that it replaced, and the lists and sets that had changed size."""
        known = {id(holder.target): holder for holder in self._before}
        for holder, contents in self._shared[self._known :]:
            self._before[known.get(id(holder.target), holder)] = contents
        self._known = len(self._shared)
        if any(reflection.fingerprint(item) != before for item, before in self._fingerprints):
            raise CannotUndo
        changes, resized = {}, []
        for holder, before in self._before.items():
            after = holder.read()
            keys = holder.changes(before, after)
            if keys:
                resized += [holder] if not holder.is_resizable_by_key and before.keys() != after.keys() else []
                changes.update({Slot(holder, key): after.get(key, ABSENT) for key in keys})
                holder.restore(before)
        return changes, resized

    def _reach(self, pending: list[Any]) -> None:
        while pending:
            item = pending.pop()
            if isinstance(item, (*NUMBERS, str, ModuleType)) or id(item) in self._seen:
                continue
            self._seen.add(id(item))
            if isinstance(item, (torch.Tensor, type)):
                pending += self._hold(Holder(item, own)) if (own := _own_attributes(item)) else []
                continue
            if isinstance(item, UserList):
                pending.append(item.data)
            if is_opaque(item):
                continue
            if isinstance(item, FunctionType):
                for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                    if id(cell) not in self._seen:
                        self._seen.add(id(cell))
                        pending += self._hold(Holder(cell, name=name))
            elif isinstance(item, (dict, set, *SEQUENCES)):
                pending += self._hold(Holder(item))
            elif isinstance(item, tuple):
                pending += item
            elif isinstance(item, (BuiltinFunctionType, MethodWrapperType)):
                pending.append(item.__self__)
            elif isinstance(item, (*reflection.BUFFERS, *reflection.GENERATORS)):
                self._fingerprints.append((item, reflection.fingerprint(item)))
            elif isinstance(item, Iterator):
                self.iterators.append(item)
            else:
                pending += [getattr(item, name) for name in reflection.fields(item)]
                pending += self._hold(Holder(item, slots)) if (slots := reflection.slots(item)) else []
                pending += [item.__dict__] if isinstance(getattr(item, "__dict__", None), dict) else []

    def _hold(self, holder: Holder) -> Iterable[Any]:
        self._before[holder] = holder.read()
        return self._before[holder].values()


def _own_attributes(item: Any) -> list[str]:
    """Those that the traced code has given a tensor or a class of its own making. The watch holds all others."""
    is_local = "<locals>" in item.__qualname__ if isinstance(item, type) else isinstance(item, private.FakeTensor)
    return [name for name in vars(item) if not private.is_fake_attribute(name)] if is_local else []


def combine(first: Any, second: Any, differing: Callable[[Any, Any], Any], opens: Callable[[Any], bool]) -> Any:
    """A structure like both, with `differing(a, b)` for each pair of leaves that are not the same.

    `opens` says which containers may be looked into and rebuilt.
    """
    if first is second:
        return first
    kind = type(first)
    if kind is type(second) and opens(first) and opens(second):
        if isinstance(first, (list, tuple)) and len(first) == len(second):
            items = [combine(a, b, differing, opens) for a, b in zip(first, second, strict=True)]
            return kind(*items) if hasattr(first, "_fields") else kind(items)
        if kind is dict and list(first) == list(second):
            return {key: combine(first[key], second[key], differing, opens) for key in first}
        if dataclasses.is_dataclass(first) and not isinstance(first, (type, dict)) and hasattr(first, "__dict__"):
            merged = copy.copy(first)
            vars(merged).update(combine(vars(first), vars(second), differing, opens))
            return merged
    if kind is type(second) and isinstance(first, (bool, int, float, str, bytes, torch.dtype, torch.device, range)):
        if repr(first) == repr(second):
            return first
    return differing(first, second)


def transform(value: Any, leaf: Callable[[Any], Any], opens: Callable[[Any], bool]) -> Any:
    """`value` with `leaf` applied to what `combine` takes for leaves."""
    if opens(value):
        if isinstance(value, (list, tuple)):
            items = [transform(item, leaf, opens) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if type(value) is dict:
            pairs = {key: transform(item, leaf, opens) for key, item in value.items()}
            return value if all(pairs[key] is value[key] for key in value) else pairs
        if dataclasses.is_dataclass(value) and not isinstance(value, (type, dict)) and hasattr(value, "__dict__"):
            rebuilt = copy.copy(value)
            vars(rebuilt).update(transform(vars(value), leaf, opens))
            return rebuilt
    return leaf(value)
