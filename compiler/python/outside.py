"""Handing traced values to code that the interpreter does not follow. All that such code could look at is guarded."""

from __future__ import annotations

import array
import copy
import dis
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor

from kcompile.python.collecting import Collected
from kcompile.python.frames import Generator, machine
from kcompile.python.guards import Origin, Place
from kcompile.python.sequences import Cursor
from kcompile.python.session import call, session
from kcompile.python.stand_ins import STRINGS, Identity, Quote, Range, Text
from kcompile.python.state import Holder, attributes_of, base_of, fill, fingerprint, items_of, like, slots_of
from kcompile.python.world import DELETED, VIEWS, Shadow
from kcompile.trace import private
from kcompile.trace.symbols import SYMBOLIC, kind_of
from kcompile.trace.user_code import Author, author_of, is_opaque

ATOMS = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, range, type(...)}
BUFFERS = (numpy.ndarray, numpy.generic, bytearray, array.array, memoryview)
_CALLED_BY_C = ("__hash__", "__eq__", "__lt__", "__index__", "__int__", "__float__", "__repr__", "__str__", "__array__")
_KEYS = 6  # that an outer dict may have been asked for before it is asked in eager
_LENGTHS = 3  # that a list may have had before what takes it whole runs in eager


def concrete(value: Any) -> Any:
    """The string, number or range that a stand-in has in this call, which is then guarded."""
    kind = type(value)
    if kind is Quote:
        guards = session().world.guards
        guards.expect_value(f"{{}} == {guards.constant(value.value)}", value.place, value.value)
        return value.value
    if kind is Text and any(frame.instruction.is_doomed for frame in machine().frames):
        return worded(value)  # all that is left to do is to raise
    if kind is Text:
        return Handover(keeps_symbols=False, wraps=False).call(value.function, value.args, value.kwargs)
    if kind is Range:
        return range(*map(int, (value.start, value.stop, value.step)))
    return kind_of(value)(value) if kind in SYMBOLIC else value


def key(value: Any) -> Any:
    """A value that can be hashed and compared by a dict or a set."""
    value, world = concrete(value), session().world
    if type(value) in ATOMS:
        return value
    if issubclass(type(value), tuple):
        return like(value, list(map(key, items_of(value))))
    if type(type(value).__hash__) is FunctionType and not isinstance(value, Tensor):
        Handover(keeps_symbols=False, wraps=False).plain(value)
    world.distinguish(value)
    return value


def dictionary(owner: Any) -> dict[str, Any] | None:
    """The `__dict__` of an object."""
    world = session().world
    original = world.originals[id(owner)][1] if id(owner) in world.originals else world.shadow(owner)
    if original is None and isinstance(owner, Tensor):
        if id(owner) not in session().attributes:
            session().attributes[id(owner)] = owner, {}
            world.written.append(Holder(session().attributes[id(owner)][1]))
        return session().attributes[id(owner)][1]
    if original is None or (real := attributes_of(original.object)) is None:
        return attributes_of(owner)
    if not original.has_read_attributes:
        is_plain = type(type(original.object).__getattribute__) is not FunctionType
        spelled = "{}.__dict__" if is_plain else f"{world.guards.constant(attributes_of)}({{}})"
        world.read(real, original.place.inner("", spelled.format(original.place.expression)))
        world.shadows[id(real)].are_attributes = original.has_read_attributes = True
    return real


def lookup(mapping: Any, name: Any) -> Any:
    """An item of a dict, outer or not, or `DELETED`."""
    shadow = session().world.shadows.get(id(mapping))
    return dict.get(mapping, name, DELETED) if shadow is None else shadow.load(name)


def contents(container: Any, with_values: bool = True) -> Any:
    """A container of the trace's own with what an outer one holds now. Any other value is given back."""
    if (view := session().world.views.get(id(container))) is not None:
        method = VIEWS[type(container)]
        return method(contents(view[1], with_values=method.__name__ != "keys"))
    shadow = session().world.shadows.get(id(container))
    if shadow is None or shadow.kind in (None, tuple, frozenset) or shadow.is_class:
        return container
    kind = dict if type(container) is MappingProxyType else type(container)
    made = shadow.kind.__new__(kind)
    if shadow.kind in (list, deque):
        shadow.kind.__init__(made, shadow.items_now(), *([container.maxlen] if shadow.kind is deque else []))
    else:
        keys = shadow.keys_now()
        fill(made, keys if shadow.kind is set else [(k, shadow.load(k) if with_values else None) for k in keys])
    if (attributes := dictionary(container)) is not None and attributes_of(container):
        vars(made).update(contents(attributes))
    return made


def observed(function: Any, args: Any, kwargs: dict[str, Any], path: str | None = None) -> Any:
    """What a function gives outside any trace. The guard calls it too, and checks what the trace does with that."""
    world = session().world
    (real, spelled), (values, named) = (world.as_key(key(tuple(part))) for part in (args, kwargs.values()))
    expression = f"{world.guards.constant(function)}(*{spelled}"
    expression += f", **dict(zip({world.guards.constant(tuple(kwargs))}, {named})))" if kwargs else ")"
    if world.on_access and not (function.__module__ or "torch").startswith("torch"):
        world.on_access()
    identity = (function, tuple((type(x), x if type(x) in ATOMS else id(x)) for x in (*real, *values)), *kwargs)
    if identity not in world.observations:
        with session().outside():
            value = function(*real, **dict(zip(kwargs, values, strict=True)))
        shown = ", ".join(repr(item) if type(item) in ATOMS else "..." for item in real)
        place = Place(path or f"{getattr(function, '__name__', 'a call')}({shown})", expression)
        world.observations[identity] = world.read(value, place), real, values
    return world.observations[identity][0]


def is_changing(value: Any) -> bool:
    """Whether an outer array, or the length of an outer list, is data: guarding it would compile for every call."""
    world = session().world
    if (shadow := world.shadows.get(id(value))) is None:
        return False
    if issubclass(type(value), BUFFERS):
        is_written = any(item.entry.storage.writes for item in session().inputs.lifted if "numpy" in item.place.path)
        has_changed = world.history.note((shadow.place.path, "contents"), hash(fingerprint(value)))
        return bool(shadow.place.origin is Origin.DATA or has_changed or is_written or id(value) in world.varying)
    lengths = type(value) is list and world.history.note((shadow.place.path, "length"), len(value))
    return bool(lengths) and len(set(lengths)) >= _LENGTHS  # type: ignore[arg-type]


def is_any_key(value: Any) -> bool:
    """Whether a string or an integer has had so many values, as the key of a cache does, that it is data."""
    world = session().world
    if type(value) is Quote:
        values = world.history.note((value.place.path, "key"), value.value)
    elif type(value) is torch.SymInt and value.node.expr in world.paths:
        values = world.history.note((world.paths[value.node.expr], "key"), value.node.hint)
    else:
        return type(value) is tuple and any(list(map(is_any_key, value)))
    return len(set(values or ())) > _KEYS


def is_lazy(value: Any, within: tuple[int, ...] = ()) -> bool:
    """Whether a value is, or holds, one that differs from call to call."""
    kind = type(value)
    if kind in ATOMS or id(value) in within:
        return False
    if kind in VIEWS:
        return is_lazy(list(contents(value)), within)
    if base_of(kind) is None:
        return kind in (*SYMBOLIC, *STRINGS, Range, Identity, Collected) or isinstance(value, Tensor)
    within, value = (*within, id(value)), contents(value)
    return any(
        is_lazy(item, within) for item in [*items_of(value), *(dict.values(value) if isinstance(value, dict) else ())]
    )


def frozen(value: Any, leaf: Callable[[Any], Any] | None = None) -> Any:
    """A copy that later writes leave alone, to be formatted after the run."""
    value = contents(value)
    if type(value) in (list, tuple, torch.Size) and not (leaf and type(value) is torch.Size):
        return type(value)([frozen(item, leaf) for item in value])
    if type(value) in (dict, torch.Size):
        return {k: frozen(v, leaf) for k, v in value.items()} if type(value) is dict else frozen(list(value), leaf)
    if leaf is not None:
        return leaf(value)
    return session().recorder.frozen(value) if isinstance(value, Tensor) else value


class _Blank:
    def __init__(self, text: str) -> None:
        self.text = text

    def __format__(self, specification: str = "") -> str:
        return self.text

    __repr__ = __format__


def worded(value: Any) -> Any:
    """For the message of an error, with blanks for the values that the trace does not have."""
    if isinstance(value, Tensor):
        return _Blank("<a tensor>")
    if type(value) in SYMBOLIC:
        return _Blank("<a number>")
    if type(value) is not Text:
        return concrete(value)
    args, kwargs = frozen((value.args, value.kwargs), worded)
    try:
        return Handover(keeps_symbols=False, wraps=False).call(value.function, args, kwargs)
    except TypeError:  # "%d" takes no blank
        return str(args[0])


def callback(function: Any) -> Callable[..., Any]:
    """What a library can call, for the interpreter to follow."""
    tracing = session()

    def called(*args: Any, **kwargs: Any) -> Any:
        if session() is None:
            return function(*args, **kwargs)
        return Handover(keeps_symbols=True, wraps=True).plain(call(function, *args, **kwargs))

    if type(function) in (FunctionType, MethodType):
        functools.update_wrapper(called, function, updated=())
    tracing.callbacks[id(called)] = called, function
    return called


def is_followed(function: Any) -> bool:
    """Whether calling this runs Python that a trace has to see."""
    kind = type(function)
    if kind is MethodType or kind is functools.partial:
        parts = (function.__func__, function.__self__) if kind is MethodType else (function.func, *function.args)
        return any(map(is_followed, parts))
    if kind is not FunctionType:
        method = None if issubclass(kind, type) else inspect.getattr_static(kind, "__call__", None)
        return hasattr(kind, "is_traced") or type(method) is FunctionType and is_followed(method)
    if id(function) in session().callbacks or author_of(function.__code__.co_filename) is not Author.MACHINERY:
        return True
    held = [item for cell in function.__closure__ or () for item in Holder(cell).read().values()]
    return any(is_followed(item) for item in held if item is not function)


class Handover:
    """The arguments of one call. Torch takes symbols. `wraps` has the interpreter follow what is called back."""

    def __init__(self, keeps_symbols: bool, wraps: bool) -> None:
        self.keeps_symbols, self.wraps, self.world = keeps_symbols, wraps, session().world
        self.may_run_eagerly = True  # rather than compile again for each content of an array
        self.arrays: list[Any] = []
        self._copies: list[tuple[Any, Holder, dict[Any, Any]]] = []
        self._seen: dict[int, Any] = {}

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "a call")
        try:
            result = function(*map(self.plain, args), **{name: self.plain(item) for name, item in kwargs.items()})
        except ValueError as error:
            if self.arrays and "read-only" in str(error):
                session().eagerly(name, is_clean=False)
            raise
        for original, holder, before in self._copies:
            after = holder.read()
            if list(before) != list(after) or any(before[key] is not after[key] for key in before):
                if self.world.is_outer(original):
                    session().eagerly(name, is_clean=False)
                Holder(original).restore(after)
        if isinstance(result, numpy.ndarray) and any(numpy.may_share_memory(result, item) for item in self.arrays):
            session().eagerly(name, is_clean=False)
        return result

    def plain(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS or issubclass(kind, (Tensor, type, ModuleType)) or (kind in SYMBOLIC and self.keeps_symbols):
            return value
        if kind in (*SYMBOLIC, *STRINGS, Range):
            return concrete(value)
        if kind is slice:
            return slice(*map(self.plain, (value.start, value.stop, value.step)))
        if kind in (Cursor, Generator):
            return map(self.plain, value)
        if issubclass(kind, tuple):
            return like(value, list(map(self.plain, items_of(value))))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, value
            self._seen[id(value)] = value, self._object(value)
        return self._seen[id(value)][1]

    def _object(self, value: Any) -> Any:
        kind, shadow = type(value), self.world.shadows.get(id(value))
        if shadow is not None and self.may_run_eagerly and is_changing(value):
            session().eagerly(f"a use of {shadow.place.path}", is_clean=False)
        if kind in VIEWS:
            return VIEWS[kind](self.plain(VIEWS[kind].__objclass__(contents(value).mapping)))
        if issubclass(kind, BaseException) and shadow is None:
            value.args = Handover(keeps_symbols=False, wraps=False).plain(value.args)
        if kind is Collected:
            return self.plain(value.data)
        if base_of(kind) not in (None, frozenset) or (kind is MappingProxyType and shadow):
            return self._container(value)
        if callable(value) and is_followed(value):
            code = self.world.shadows.get(id(value.__func__ if kind is MethodType else value))
            if code is not None and not self.wraps:
                self.world.pin(code)
            return callback(value) if self.wraps else value
        if shadow is not None and issubclass(kind, BUFFERS):
            return self._buffer(shadow)
        if shadow is not None and issubclass(kind, torch.Generator):
            session().recorder.outer_generators.add(private.generator_identity(value))
        if shadow is not None and issubclass(kind, Iterator) and self.may_run_eagerly:
            refuse_iterator(shadow)
        if shadow is not None and (is_opaque(value) or not (kind.__dictoffset__ or slots_of(kind))):
            self.world.pin(shadow)
        elif not is_opaque(value) and kind is not FunctionType:
            self._attributes(value)
        return value

    def _container(self, value: Any) -> Any:
        holder = Holder(own := contents(value))
        before = holder.read()
        after = {key: self.plain(item) for key, item in before.items()}
        if own is value and all(after[key] is before[key] for key in before):
            return value
        if own is value:
            holder = Holder(own := holder.base.__new__(type(value)))
            (attributes_of(own) if attributes_of(value) else {}).update(attributes_of(value) or {})  # type: ignore[union-attr]
        holder.restore(after)
        self._copies.append((value, holder, after))
        return own

    def _buffer(self, shadow: Shadow) -> Any:
        guards, value = self.world.guards, shadow.object
        condition = (
            f"{guards.constant(fingerprint)}({shadow.place.expression}) == {guards.constant(fingerprint(value))}"
        )
        guards.expect(condition, f"the contents of {shadow.place.path} changed")
        if self.world.on_access:
            self.world.on_access()
        if not isinstance(value, numpy.ndarray):
            return value.toreadonly() if type(value) is memoryview else copy.copy(value)
        self.arrays.append(view := value.view())
        view.flags.writeable = False
        return view

    def _attributes(self, value: Any) -> None:
        """The callee looks into the real object, so each value in it is guarded, and none may be waiting."""
        for name in _CALLED_BY_C:
            if type(method := getattr(type(value), name, None)) is FunctionType:
                guard_reads_of(method)
        shadow, attributes = self.world.shadows.get(id(value)), dictionary(value)
        items = [] if shadow is None else [shadow.load(slot) for slot in slots_of(type(value))]
        if shadow is None and attributes is not None:
            attributes.update({name: concrete(item) for name, item in attributes.items() if type(item) in STRINGS})
        settle([*items, attributes], self._seen)


def settle(values: list[Any], seen: dict[int, Any]) -> None:
    """Guards all that can be reached from these values, for code that reads the real ones."""
    handover, world = Handover(keeps_symbols=False, wraps=False), session().world
    handover._seen, handover.may_run_eagerly = seen, False
    for value in values:
        handover.plain(value)
    for shadow in world.written:
        if isinstance(shadow, Shadow) and shadow.stores and id(shadow.object) in seen:
            session().eagerly(f"a use of {shadow.place.path}", is_clean=False)


def guard_reads_of(function: FunctionType, seen: dict[int, Any] | None = None, is_own: bool = False) -> None:
    """For a function that runs, or is compiled, without the interpreter: guards each name that its code mentions.

    `is_own` says that the trace has made the function, so that only its globals are from outside.
    """
    world, seen = session().world, {} if seen is None else seen
    if author_of(function.__code__.co_filename) is not Author.USER or id(function.__code__) in seen:
        return
    seen[id(function.__code__)] = function
    if not world.is_outer(function) and not is_own and not any(map(world.is_outer, function.__closure__ or ())):
        world.pinned(function, function.__qualname__)
    opcodes = [item for code in _codes(call(getattr, function, "__code__")) for item in dis.get_instructions(code)]
    names = {item.argval for item in opcodes if item.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    namespace = namespace_of(function)
    loaded = [item.argval for item in opcodes if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    values = [lookup(namespace, name) for name in loaded if name.isidentifier()]  # pytest adds others
    cells: tuple[CellType, ...] = () if is_own else call(getattr, function, "__closure__") or ()
    values += [call(getattr, cell, "cell_contents", None) for cell in cells]
    values += [call(getattr, function, name) for name in ("__defaults__", "__kwdefaults__")]
    for value in values:  # it grows
        if type(value) is FunctionType:
            guard_reads_of(value, seen, not world.is_outer(value))
        elif isinstance(value, (type, ModuleType)) and id(value) not in seen:
            seen[id(value)] = value
            values += [call(getattr, value, name) for name in names if name in vars(value)]
    settle([value for value in values if value is not DELETED], seen)
    for shadow in (world.shadows.get(id(item)) for item in (namespace, *cells)):
        if shadow is not None and (
            shadow.stores.keys() & {item.argval for item in opcodes} or shadow.object is not namespace and shadow.stores
        ):
            session().eagerly(function.__name__, is_clean=False)


def is_stateless(function: Any) -> bool:
    """For a function that torch calls later, unseen: whether all that it mentions is code, and it stores nothing."""
    if type(function) is not FunctionType:
        return False
    opcodes = [item for code in _codes(function.__code__) for item in dis.get_instructions(code)]
    names = {item.argval for item in opcodes if item.opname == "LOAD_GLOBAL"}
    values = [function.__globals__[name] for name in names & function.__globals__.keys()]
    values += [item for cell in function.__closure__ or () for item in Holder(cell).read().values()]
    has_effects = "print" in names or any(item.opname in ("STORE_ATTR", "STORE_GLOBAL") for item in opcodes)
    return not has_effects and all(isinstance(item, ModuleType) or callable(item) for item in values)


def namespace_of(function: FunctionType) -> dict[str, Any]:
    world = session().world
    namespace = world.namespace(function.__globals__)
    if (shadow := world.shadows.get(id(function))) is not None and not shadow.is_pinned:
        condition = f"{shadow.place.expression}.__globals__ is {world.guards.constant(namespace)}"
        world.guards.expect(condition, f"{shadow.place.path} is another function")
    return namespace


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, CodeType) else ()


def refuse_iterator(shadow: Shadow) -> None:
    """After an eager region it may be one that the function has made itself."""
    if session().is_resumed:
        session().eagerly("next", is_clean=False)
    raise session().recorder.refusal(
        f"{shadow.place.path} is an iterator, which compiling would use up",
        "Take its items outside the compiled function, and pass those in.",
    )
