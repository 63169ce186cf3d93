"""The objects that were there before the call: each read of one is guarded, and each store waits until after the run.

The trace holds the real objects, and never changes them. What it stores goes into their `Shadow`s, where later reads
find it. A read gives a symbol for a number that has changed before, and a traced tensor for a real one.
"""

from __future__ import annotations

import enum
import gc
import math
import pathlib
import re
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor

from kcompile.python.bytecode import NULL
from kcompile.python.frames import Frame, Generator
from kcompile.python.guards import Guards, Origin, Place, same, tuple_of
from kcompile.python.history import Boldness, History, number_key
from kcompile.python.layout import Layout
from kcompile.python.protocols import MISSING
from kcompile.python.sequences import Cursor, Steps
from kcompile.python.stand_ins import Identity, Quote, Range
from kcompile.python.state import ABSENT, IS_IMMUTABLE, Holder, attributes_of, base_of, field_of, items_of, like
from kcompile.specs import Spec
from kcompile.trace import private
from kcompile.trace.symbols import SYMBOLIC, Symbols
from kcompile.trace.user_code import Author, author_of, is_library_module

DELETED: Any = enum.Enum("Deleted", "DELETED").DELETED  # type: ignore[attr-defined]  # a key's value in a shadow
APPENDED = "the items that were appended"  # the key for them in the shadow of a list

VIEWS = {
    type(getattr(kind(), name)()): getattr(kind, name)
    for kind in (dict, OrderedDict)
    for name in ("keys", "values", "items")
}
_NUMBERS = (int, float, numpy.float64, numpy.int64)
EQUATABLE = (
    *(str, bytes, complex, int, float, frozenset, torch.device, numpy.generic, numpy.dtype, pathlib.PurePath),
    re.Pattern,
)
SINGULAR = (
    *(type(None), type(...), bool, enum.Enum, torch.dtype, torch.layout, torch.memory_format, CodeType, Layout),
    *(type(NotImplemented), BuiltinFunctionType, type(list.append), type(list.__len__), type(vars(dict)["fromkeys"])),
    *(type(vars(Tensor.__base__)["grad"]), type(vars(slice)["start"]), numpy.ufunc, type(numpy.sum)),
    *(private.OpOverload, type(torch.ops.aten.add)),
)
_PLAIN = (type(None), bool, int, float, str)
_MANY = 64  # a container with more plain items than this is compared whole


class Shadow(Holder):
    """An outer object, with what the trace has read of it and stored in it.

    A key is one of a dict or a set, a position in a list, a name in a class, or a descriptor written in C.
    """

    def __init__(self, world: World, target: Any, place: Place, is_pinned: bool) -> None:
        super().__init__({})
        self.world, self.object, self.place, self.is_pinned = world, target, place, is_pinned
        self.stores: dict[Any, Any] = self.target
        self.reads: dict[Any, Any] = {}
        self.is_class = issubclass(type(target), type)
        self.kind: Any = dict if type(target) is MappingProxyType or self.is_class else base_of(type(target))
        self.contents = vars(target) if self.is_class else target
        self.variable = world.guards.constant(self.contents) if self.is_class else place.expression
        self.are_attributes, self.has_read_attributes = self.is_class, False

    def has(self, key: Any) -> bool:
        """Of a dict or a set. It does not read the value."""
        self.world.note_read(self, DELETED)
        return self.stores[key] is not DELETED if key in self.stores else self.had(key)

    def had(self, key: Any) -> bool:
        """Before the call."""
        if key in self.reads:
            return self.reads[key] is not DELETED
        real, spelled = self.world.as_key(key)
        is_there = self._raw("__contains__")(real)
        path = self.path_of(real)
        self.world.guards.expect(
            f"{spelled} {'in' if is_there else 'not in'} {self._spelled_keys()}",
            f"{path} {'is gone' if is_there else 'has appeared'}",
        )
        return is_there

    def load(self, key: Any) -> Any:
        value = self.stores[key] if key in self.stores else self.initial(key)
        self.world.note_read(self, value)
        return value

    def initial(self, key: Any) -> Any:
        if key not in self.reads:
            self.reads[key] = self._first_read(key)
        return self.reads[key]

    def store(self, key: Any, value: Any) -> None:
        self.world.note_store(self)
        self.stores[key] = value

    def _first_read(self, key: Any) -> Any:
        world, guards = self.world, self.world.guards
        if key is APPENDED:
            return ()
        if is_field(key):
            expression = f"{guards.constant(key.__get__)}({self.place.expression})"
            name = "" if type(self.object) is CellType else f".{key.__name__}"
            if (
                key.__name__.isidentifier()
                and getattr(type(self.object), key.__name__) is key
                and type(self.object).__flags__ & IS_IMMUTABLE
            ):
                expression = f"{self.place.expression}.{key.__name__}"
            if (value := field_of(self.object, key)) is ABSENT:
                missing = f"{guards.constant(field_of)}({self.place.expression}, {guards.constant(key)})"
                guards.expect(f"{missing} is {guards.constant(ABSENT)}", f"{self.place.path}{name} has appeared")
                return DELETED
            return world.read(value, self.place.inner(name, expression))
        real, spelled = world.as_key(key)
        if self.kind not in (list, deque) and (self.kind is set or not self._raw("__contains__")(real)):
            return True if self.had(key) else DELETED
        is_exact = type(self.contents) in (self.kind, MappingProxyType)
        lookup = f"{guards.constant(self.kind.__getitem__)}({self.variable}, {spelled})"
        if not is_exact and hasattr(type(self.contents), "__missing__"):
            self.had(key)
        place = Place(self.path_of(real), f"{self.variable}[{spelled}]" if is_exact else lookup, self.place.origin)
        return world.read(self._raw("__getitem__")(real), place, pins=self.is_class)

    def _raw(self, name: str) -> Any:
        is_proxy = type(self.contents) is MappingProxyType
        return getattr(MappingProxyType if is_proxy else self.kind, name).__get__(self.contents)

    def _spelled_keys(self) -> str:
        if type(self.contents) in (self.kind, MappingProxyType):
            return self.variable
        return f"{self.world.guards.constant(set if self.kind is set else self.kind.keys)}({self.variable})"

    def path_of(self, key: Any) -> str:
        owner, _, last = self.place.path.rpartition(".")
        if type(key) is str and (self.are_attributes or last in ("_parameters", "_buffers", "_modules")):
            return f"{self.place.path if self.are_attributes else owner}.{key}".removeprefix(".")
        return f"{self.place.path}[{repr(key) if type(key) in _PLAIN else f'a {type(key).__name__}'}]"

    # ---- the whole of a container

    def length(self, may_vary: bool = False) -> Any:
        """As it was before the call."""
        self.world.note_read(self, DELETED)
        place = Place(f"len({self.place.path})", f"{self.world.guards.constant(self.kind.__len__)}({self.variable})")
        if type(self.contents) in (self.kind, MappingProxyType):
            place = replace(place, expression=f"len({self.variable})")
        count = self._raw("__len__")()
        if may_vary:
            return self.world.read(count, place)
        self.world.guards.expect_value(f"{{}} == {count}", place, count)
        return count

    def is_filled(self) -> bool:
        self.world.note_read(self, DELETED)
        is_filled, is_exact = self._raw("__len__")() > 0, type(self.contents) is self.kind
        spelled = (
            self.variable
            if is_exact
            else f"{self.world.guards.constant(self._raw('__len__').__objclass__.__len__)}({self.variable})"
        )
        self.world.guards.expect(
            spelled if is_filled else f"not {spelled}",
            f"{self.place.path} is {'now' if is_filled else 'no longer'} empty",
        )
        return is_filled

    def rename(self, path: str) -> None:
        self.place = replace(self.place, path=path)

    def keys_now(self) -> list[Any]:
        world, constant = self.world, self.world.guards.constant
        real = list(self._raw("__iter__")())
        place = Place(f"the keys of {self.place.path}", f"list({self._spelled_keys()})")
        world.note_read(self, DELETED)
        if all(type(key) is str for key in real):
            world.guards.expect_value(f"{{}} == {constant(real)}", place, real)
            keys = real
        elif all(map(_is_plain, real)):
            world.guards.expect_value(f"{constant(same)}({{}}, {constant(real)})", place, real)
            keys = real
        else:
            self.length()
            place = world.guards.let(place)
            keys = [
                world.key(world.read(key, place.inner(f"[{k}]", f"{place.expression}[{k}]")))
                for k, key in enumerate(real)
            ]
        return [
            key
            for key in dict.fromkeys([*keys, *self.stores])
            if self.stores.get(key) is not DELETED and not is_field(key)
        ]

    def items_now(self) -> list[Any]:
        """Of a list or a deque."""
        real = items_of(self.object)
        if len(real) > _MANY and all(type(item) in _PLAIN for item in real):
            constant = self.world.guards.constant
            spelled = f"{constant(items_of)}({self.variable})"
            self.world.guards.expect(f"{constant(same)}({spelled}, {constant(real)})", f"{self.place.path} changed")
            self.reads = dict(enumerate(real)) | self.reads
        items = [*map(self.load, range(self.length())), *self.load(APPENDED)]
        return list(deque(items, self.object.maxlen)) if self.kind is deque else items


def dict_behind(view: Any) -> Any:
    """`view.mapping` gives only a proxy."""
    return next(item for item in gc.get_referents(view) if isinstance(item, dict))


def is_field(key: Any) -> bool:
    return type(key) in (type(vars(slice)["start"]), type(vars(FunctionType)["__code__"]))


def _is_plain(value: Any) -> bool:
    """Whether a value holds nothing that can change."""
    if issubclass(type(value), tuple):
        return not attributes_of(value) and all(map(_is_plain, items_of(value)))
    return type(value) in _PLAIN or type(value) in (torch.dtype, bytes)


class World:
    lift: Callable[[Tensor], Tensor]
    key: Callable[[Any], Any]  # makes a traced value fit to be hashed

    def __init__(self, history: History, symbols: Symbols | None, varying: dict[int, Any]) -> None:
        """Without `symbols`, every number is a constant. `varying` has the ids of numbers that are known to change."""
        self.guards, self.history, self.varying = Guards(), history, varying
        self.shadows: dict[int, Shadow] = {}
        self.written: list[Holder] = []
        self.originals: dict[int, tuple[Any, Shadow]] = {}  # of the tensors and tuples that stand for outer ones
        self.kinds: dict[int, tuple[Any, type]] = {}  # by id, tensors and symbols that stand for another class
        self.views: dict[int, tuple[Any, Any]] = {}  # by id, views of outer dicts, each with its dict
        self.iterators: dict[int, tuple[Any, Place]] = {}  # by id, the copies of those that an earlier trace has left
        self.made: dict[int, Any] = {}  # classes that the trace has defined
        self.on_access: Callable[[], None] | None = None  # called when mutable state is read or written
        self.on_spec: Callable[[Any, Place], Any] | None = None
        self.paths: dict[Any, str] = {}  # of symbols
        self.observations: dict[Any, tuple[Any, ...]] = {}  # the results of calls that the guard makes too
        self._symbols = symbols
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._distinguished: dict[type, None] = {}
        self._numbers: dict[str, Any] = {}

    def is_outer(self, value: Any) -> bool:
        return id(value) in self.shadows

    def shadow(self, value: Any) -> Shadow | None:
        """Classes and modules are outer ones however the trace has come by them."""
        found = self.shadows.get(id(value))
        if found is None and issubclass(type(value), (type, ModuleType)) and id(value) not in self.made:
            return self.pinned(value, value.__qualname__ if isinstance(value, type) else value.__name__)
        return found

    def pinned(self, value: Any, path: str) -> Shadow:
        """An object that every call will use again."""
        if id(value) not in self.shadows:
            self.shadows[id(value)] = Shadow(self, value, Place(path, self.guards.constant(value)), True)
        return self.pin(self.shadows[id(value)])

    def namespace(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The globals of a function."""
        name = variables.get("__name__", "")
        self.pinned(variables, "" if name == "__main__" else str(name)).are_attributes = True
        return variables

    def pin(self, shadow: Shadow) -> Shadow:
        if not shadow.is_pinned:
            shadow.is_pinned, constant = True, self.guards.constant(shadow.object)
            self.guards.expect(f"{shadow.place.expression} is {constant}", f"{shadow.place.path} is another object")
        return shadow

    def note_read(self, shadow: Shadow, value: Any) -> None:
        """Code, and the constants of libraries, are not what a program changes between the two passes."""
        if self.on_access is None or (callable(value) or isinstance(value, ModuleType)) and type(value) is not Tensor:
            return
        is_code = shadow.is_class or type(shadow.object) is FunctionType or isinstance(shadow.object, ModuleType)
        name = shadow.contents.get("__name__") if type(shadow.contents) is dict and shadow.are_attributes else None
        if shadow.is_class:
            name = shadow.object.__module__
        is_namespace = shadow.are_attributes and value is DELETED and (is_code or name is not None)
        if not (is_library_module(name) or is_namespace or (is_code and not shadow.is_class)):
            self.on_access()

    def note_store(self, shadow: Shadow) -> None:
        if self.on_access is not None:
            self.on_access()
        if shadow not in self.written:
            self.written.append(shadow)
            self.distinguish(shadow.object)

    def distinguish(self, value: Any) -> None:
        """The trace relies on this object's not being another that it has reached."""
        if id(value) in self.shadows:
            self._distinguished[type(value)] = None

    def guard_distinctness(self) -> None:
        """A store through one name would show through the other."""
        for kind in self._distinguished:
            group = [item for item in self.shadows.values() if type(item.object) is kind]
            if any(not item.is_pinned for item in group) and len(group) > 1:
                identities = ", ".join(f"id({item.place.expression})" for item in group)
                self.guards.expect(f"len({{{identities}}}) == {len(group)}", f"two {kind.__name__}s are now one object")

    def as_key(self, value: Any) -> tuple[Any, str]:
        """The real object that a traced key stands for, and how a call spells it."""
        if type(value) is Identity:
            real, spelled = self.as_key(value.of)
            return id(real), f"id({spelled})"
        if id(value) in self.originals:
            value = self.originals[id(value)][1].object
        if id(value) in self.shadows:
            return value, self.shadows[id(value)].place.expression
        if type(value) is tuple and not _is_plain(value):
            pairs = list(map(self.as_key, value))
            return tuple(real for real, _ in pairs), tuple_of(spelled for _, spelled in pairs)
        return value, self.guards.constant(value)

    def fields(self, item: Any, place: Place, *names: str) -> Iterator[Any]:
        """Of an object that cannot change."""
        return (self.read(getattr(item, name), place.inner(f".{name}", f"{place.expression}.{name}")) for name in names)

    # ---- reading

    def read(self, value: Any, place: Place, pins: bool = False) -> Any:
        """What the trace holds for a value from outside. `pins` takes code to be the same object on every call."""
        guards, constant, kind = self.guards, self.guards.constant, type(value)
        if kind in _NUMBERS:
            return self._number(value, place)
        owner = value.__self__ if kind in (BuiltinFunctionType, type([].__len__)) else None
        is_bound = (
            owner is not None and not isinstance(owner, (ModuleType, type)) and hasattr(type(owner), value.__name__)
        )
        if not is_bound and (issubclass(kind, (*SINGULAR, type, ModuleType)) or value is NULL or value is MISSING):
            guards.expect_value(f"{{}} {'==' if kind is BuiltinFunctionType else 'is'} {constant(value)}", place, value)
            return value
        if id(value) in self.shadows or id(value) in self._copies:
            known = self.shadows[id(value)].place if id(value) in self.shadows else self._copies[id(value)][0]
            if known.expression != place.expression:
                guards.expect(f"{place.expression} is {known.expression}", f"{place.path} is no longer {known.path}")
            return self._copies[id(value)][1] if id(value) in self._copies else value
        if kind is FunctionType and not value.__closure__ and author_of(value.__code__.co_filename) is not Author.USER:
            pins = True
        if pins and (callable(value) or hasattr(kind, "__get__")) and not issubclass(kind, Tensor):
            guards.expect(f"{place.expression} is {constant(value)}", f"{place.path} is another object")
            return self.pinned(value, place.path).object
        place = guards.let(place)
        if issubclass(kind, tuple) and _is_plain(value) and not self._has_changed(value, place):
            guards.expect_value(f"{{}} is {constant(value)} or {constant(same)}({{}}, {constant(value)})", place, value)
            return value
        if not issubclass(kind, Tensor):
            guards.expect_value(f"type({{}}) is {constant(kind)}", place, value)
        if kind is str:
            return Quote(value, place)
        if kind in VIEWS:
            owner = self.read(dict_behind(value), place.inner("", f"{constant(dict_behind)}({place.expression})"))
            self.views[id(value)] = value, owner
            return value
        is_data = issubclass(kind, numpy.generic) and (place.origin is Origin.DATA or id(value) in self.varying)
        if issubclass(kind, EQUATABLE) and not is_data:
            guards.expect_value(f"{constant(same)}({{}}, {constant(value)})", place, value)
            if not (issubclass(kind, (int, float, str, bytes)) and kind.__dictoffset__):
                return value
        if is_bound:
            guards.expect_value(f"{{}}.__name__ == {constant(value.__name__)}", place, value)
            return MethodType(getattr(type(owner), value.__name__), *self.fields(value, place, "__self__"))
        if kind in _VALUES:
            return _VALUES[kind](self, value, place)
        if kind is Spec and self.on_spec:
            return self.on_spec(value, place)
        if issubclass(kind, (torch.nn.Module, torch.nn.Parameter, FunctionType)):
            place = replace(place, origin=Origin.STATE)
        shadow = self.shadows[id(value)] = Shadow(self, value, place, False)
        if issubclass(kind, Tensor):
            if (copy := self.lift(value)) is value:
                return value
        elif issubclass(kind, tuple):
            raw = place.expression if kind is tuple else f"{constant(items_of)}({place.expression})"
            items = guards.let(replace(place, expression=raw))
            guards.expect(f"len({items.expression}) == {len(items_of(value))}", f"the length of {place.path} changed")
            places = (items.inner(f"[{k}]", f"{items.expression}[{k}]") for k in range(len(items_of(value))))
            copy = like(value, list(map(self.read, items_of(value), places)))
        else:
            return value
        if copy is value:
            return value
        self._copies[id(value)], self.originals[id(copy)] = (place, copy), (copy, shadow)
        return copy

    def _has_changed(self, value: Any, place: Place) -> bool:
        """Whether a number within a plain tuple is to be a symbol, or a string may pass through."""
        if issubclass(type(value), tuple):
            items = items_of(value)
            places = (place.inner(f"[{k}]", "") for k in range(len(items)))
            return len(items) <= _MANY and any(list(map(self._has_changed, items, places)))
        return self._varies(value, place) if type(value) in _NUMBERS else type(value) is str and place.origin > 0

    def _varies(self, value: Any, place: Place) -> bool:
        kind = float if isinstance(value, float) else int
        has_changed = self.history.note(number_key(place.path, kind), value)
        is_count = kind is int and value > 1 and place.origin and self.history.boldness >= Boldness.COUNTS
        is_ordinary = math.isfinite(value) if kind is float else abs(value) < 2**62
        is_likely = has_changed or is_count or place.origin is Origin.DATA or self.varying.get(id(value)) is True
        return bool(is_likely and is_ordinary and self._symbols is not None)

    def _number(self, value: Any, place: Place) -> Any:
        if place.expression in self._numbers:
            return self._numbers[place.expression]
        guards, constant, kind = self.guards, self.guards.constant, float if isinstance(value, float) else int
        spelled, place, number = place.expression, guards.let(place), value
        condition = f"{{}} == {constant(value)}"
        if self._varies(value, place) and self._symbols is not None:
            number = self._symbols.number(kind(value))
            self.paths[number.node.expr] = place.path
            self.kinds.update({id(number): (number, type(value))} if type(value) is not kind else {})
            condition = "math.isfinite({})" if kind is float else f"{-(2**62)} < {{}} < {2**62}"
        elif kind is float and (value == 0 or value != value):
            condition = f"repr({{}}) == {constant(repr(value))}"
        guards.expect_value(f"type({{}}) is {constant(type(value))} and {condition}", place, value)
        if number is not value:
            guards.let(replace(place, expression=f"{kind.__name__}({place.expression})"), str(number.node.expr))
        self._numbers[spelled] = number
        return number

    def _range(self, value: range, place: Place) -> Any:
        parts = list(self.fields(value, place, "start", "stop", "step"))
        return Range(*parts) if any(isinstance(part, SYMBOLIC) for part in parts) else value

    def _own(self, value: Any, place: Place) -> Any:
        """A frame or an iterator that an earlier trace has left. The trace goes on with a copy."""
        copy = object.__new__(type(value))
        self._copies[id(value)] = place, copy
        self.observations[id(value)] = (value,)  # so that its id stays its own
        for name, item in vars(value).items():
            inner = self.guards.let(place.inner(f".{name}", f"{place.expression}.{name}"))
            if name == "globals":
                self.guards.expect(f"{inner.expression} is {self.guards.constant(item)}", f"{inner.path} changed")
            elif name == "locals":
                self.guards.expect_value(f"list({{}}) == {self.guards.constant(list(item))}", inner, item)
                spelled = {key: f"{inner.expression}[{self.guards.constant(key)}]" for key in item}
                item = {key: self.read(item[key], place.inner(f".{key}", spelled[key])) for key in item}
            elif name == "stack":
                item = list(self.read(tuple(item), replace(inner, expression=f"tuple({inner.expression})")))
            elif name in ("pc", "at", "kind"):
                self.guards.expect_value(f"{{}} == {self.guards.constant(item)}", inner, item)
            else:
                item = self.read(item, inner)
            vars(copy)[name] = item
        if type(copy) is Generator or type(copy) is Cursor and not copy.is_private:
            self.iterators[id(copy)] = copy, place
        return copy


# Objects that the trace copies, since they have no identity to keep.
_VALUES: dict[type, Callable[[World, Any, Place], Any]] = {
    MethodType: lambda world, value, place: MethodType(*world.fields(value, place, "__func__", "__self__")),
    slice: lambda world, value, place: slice(*world.fields(value, place, "start", "stop", "step")),
    range: World._range,
    **dict.fromkeys([Frame, Generator, Cursor, Steps], World._own),
}
