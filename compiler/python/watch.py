"""Everything outside the trace that the traced code can read, and the checks that it is still the same.

The watch learns which code runs from `sys.settrace`, and which names that code uses from its bytecode. From the
arguments, globals and cells it follows every attribute with such a name and every item of a container. Each place
reached becomes a line of the guard. The watch also swaps rewritten code into the functions that it reaches, and
symbols into the places of numbers that have changed before; `restore` undoes both.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy
import torch

from kcompile.api import Compiled
from kcompile.errors import CompileError, message
from kcompile.python import names, reflection
from kcompile.python.history import History, number_key
from kcompile.python.rewrite import rewritten
from kcompile.python.sourceless import redirected
from kcompile.python.state import SEQUENCES, Holder, is_bookkeeping
from kcompile.specs import Spec
from kcompile.trace import private
from kcompile.trace.generated import Place, Source
from kcompile.trace.symbols import Symbols
from kcompile.trace.user_code import Author, author_of, is_library_module, is_opaque, user_line

_EQUATABLE = (str, bytes, complex, range, frozenset, torch.device, numpy.generic, numpy.dtype)
_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
# Library code that branches on tensor values, and so is rewritten like the user's.
_DISTRIBUTIONS = os.path.dirname(torch.distributions.__file__)
_VALIDATORS: tuple[Any, ...] = (
    torch.distributions.Distribution.__init__,
    torch.distributions.Distribution._validate_sample,
)


class Watch:
    def __init__(self, history: History, symbols: Symbols | None, on_spec: Callable[[Spec, Place], Any]) -> None:
        """Without `symbols`, every number is taken as a constant."""
        self.source = Source()
        self.tensors: dict[int, tuple[Place, torch.Tensor]] = {}
        self.holders: list[tuple[Holder, dict[Any, Any]]] = []
        self.variables: dict[int, str] = {}
        self.sourceless: set[str] = set()  # the files of code that could not be rewritten
        self._history, self._symbols, self._on_spec = history, symbols, on_spec
        self._kept: list[Any] = []  # so that no id in `variables` is used again
        self._usage = names.Usage()
        self._entered: dict[CodeType, set[int]] = {}  # with the ids of the globals that it ran in
        self._original_code: dict[FunctionType, CodeType] = {}
        self._is_importing = False
        self._undo: list[Callable[[], None]] = []
        self._unreplayable: list[tuple[str, Any, Any]] = []  # each with its path and its fingerprint
        self._namespaces: dict[int, dict[str, Callable[[], None]]] = {}

    # ---- the trace

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        """The function for `sys.settrace`."""
        code = frame.f_code
        author = author_of(code.co_filename)
        if author is Author.MACHINERY or self._is_importing:
            return None
        if code.co_name == "_find_and_load":
            return self._importing(frame)
        namespace = frame.f_globals if author is Author.USER else None
        if id(namespace) not in self._entered.get(code, ()):
            with private.without_torch_function():
                self._enter(code, namespace)
        return None

    def _importing(self, frame: FrameType) -> Callable[..., Any]:
        """An import happens once, and for real: it is neither watched nor traced."""
        context = contextlib.ExitStack()
        context.enter_context(private.on_real_tensors())
        self._is_importing, frame.f_trace_lines = True, False

        def on_event(frame: FrameType, event: str, argument: Any) -> Callable[..., Any]:
            if event == "return":
                self._is_importing = False
                context.close()
            return on_event

        return on_event

    def _enter(self, code: CodeType, namespace: dict[str, Any] | None) -> None:
        self._entered.setdefault(code, set()).add(id(namespace))
        self._usage.announce(code)
        self._usage.use(names.attributes(code))
        if namespace is None:
            self._usage.inspect(code.co_names)
            if code is torch.nn.Module._call_impl.__code__:
                for name, hooks in vars(torch.nn.modules.module).items():
                    if name.startswith("_global_") and name.endswith(("ward_hooks", "ward_pre_hooks")):
                        self.visit(hooks, Place(name, self.source.constant(hooks)))
            if code.co_filename.startswith(_DISTRIBUTIONS):
                for function in _VALIDATORS:
                    self._rewrite(function)
            return
        found = names.names(code)
        self._usage.inspect(found.inspected)
        unread = self._namespace(namespace)
        by_string = [name for name in code.co_consts if type(name) is str] if "globals" in found.globals else []
        for name in dict.fromkeys([*found.globals, *by_string]):
            if name in namespace:
                unread.pop(name, lambda: None)()
            else:  # a builtin, which a new global would hide
                self.expect(f"{self.source.constant(name)} not in {self.variables[id(namespace)]}")
        if "globals" in found.globals:
            for name in filter(self._usage.attributes.__contains__, list(unread)):
                unread.pop(name, lambda: None)()
        for name in filter(sys.modules.__contains__, found.imports):
            self.visit(sys.modules[name], Place(name, self.source.constant(sys.modules[name])))
        if _ANY_ATTRIBUTE & set(code.co_names):
            self._usage.use(["*"])

    def interpreted(self, function: FunctionType) -> CodeType:
        """Guards what a function reads, though it is compiled from its source and never run. Gives its own code."""
        if not self.knows(function):
            self.visit(function, Place(function.__name__, self.source.constant(function)))
        pending = [function.__code__]
        while pending:
            self._enter(code := pending.pop(), function.__globals__)
            pending += [item for item in code.co_consts if isinstance(item, CodeType)]
        return self._original_code.get(function, function.__code__)

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()

    def check_unreplayable(self) -> None:
        for path, item, before in self._unreplayable:
            if reflection.fingerprint(item) == before:
                continue
            if isinstance(item, (*reflection.BUFFERS, torch.Generator)):
                what, advice = f"the function changes {path}, which it would do only once", "Do that outside it."
            else:
                what = "the function draws from Python's or NumPy's random numbers, which would be drawn only once"
                advice = "Use torch's random ops, or draw outside and pass the result in."
            raise CompileError(message(what, details=[advice]))

    def generators(self) -> list[torch.Generator]:
        return [item for _, item, _ in self._unreplayable if isinstance(item, torch.Generator)]

    def inspect(self, container: Any) -> None:
        """Guards the contents of a list that was taken to be only appended to."""
        self._usage.announce(("alias", id(container)))

    def uses(self, *attributes: str) -> bool:
        return not self._usage.attributes.isdisjoint(attributes)

    def knows(self, item: Any) -> bool:
        return id(item) in self.variables

    @staticmethod
    def is_users(function: Any) -> bool:
        return isinstance(function, FunctionType) and author_of(function.__code__.co_filename) is Author.USER

    def expect(self, condition: str) -> None:
        self.source.lines.append(f"if not ({condition}): return MISS")

    # ---- values

    def visit(self, value: Any, place: Place) -> None:
        constant, expression = self.source.constant, place.expression
        if type(value) in (int, float, numpy.float64, numpy.int64):
            return self._number(value, place)
        if value is None or isinstance(value, (bool, torch.dtype)):
            return self.expect(f"{expression} is {constant(value)}")
        if isinstance(value, _EQUATABLE):
            self._usage.use([value] if type(value) is str else [])
            return self.expect(f"type({expression}) is {constant(type(value))} and {expression} == {constant(value)}")
        if isinstance(value, Spec):
            return self._substitute(place, value, self._on_spec(value, place))
        if self.knows(value) and not isinstance(value, tuple):
            for item in (value, *(dict.values(value) if isinstance(value, dict) else ())):
                self.inspect(item)  # under this name, anything may be done with it
            if self.variables[id(value)] != expression:
                self.expect(f"{expression} is {self.variables[id(value)]}")
            return None
        if not expression.isidentifier():
            place = Place(place.path, self.source.variable(expression), place.name, place.store)
        self._kept.append(value)
        if not isinstance(value, tuple):
            self.variables[id(value)] = place.expression
        return self._object(value, place)

    def _number(self, value: Any, place: Place) -> None:
        kind = float if isinstance(value, float) else int
        variable = self.source.variable(place.expression)
        self.expect(f"type({variable}) is {self.source.constant(type(value))}")
        has_changed = self._history.note(number_key(place.path, kind), value)
        is_ordinary = math.isfinite(value) if kind is float else abs(value) < 2**62
        if has_changed and is_ordinary and self._symbols is not None and place.store:
            number = self._symbols.number(kind(value))
            self.source.lines.append(f"{number.node.expr} = {kind.__name__}({variable})")
            self.expect(f"math.isfinite({variable})" if kind is float else f"{-(2**62)} < {variable} < {2**62}")
            self._substitute(place, value, number)
        elif kind is float and (value == 0 or value != value):
            self.expect(f"repr({variable}) == {self.source.constant(repr(value))}")
        else:
            self.expect(f"{variable} == {self.source.constant(value)}")

    def _substitute(self, place: Place, old: Any, new: Any) -> None:
        store = place.store
        if store is None:
            raise CompileError(message(f"{place.path} is a spec, which can only be an argument or an item of one"))
        store(new)
        self._undo.append(lambda: store(old))

    def _object(self, value: Any, place: Place) -> None:
        constant, variable = self.source.constant, place.expression
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = place, value
            if vars(value):
                self._attributes_of(value, place)
            return None
        if isinstance(value, FunctionType):
            return self._function(value, place)
        if isinstance(value, (type, ModuleType, BuiltinFunctionType, *reflection.GENERATORS)) or is_opaque(value):
            return self._singular(value, place)
        self.expect(f"type({variable}) is {constant(type(value))}")
        if isinstance(value, reflection.BUFFERS):
            self._unreplayable.append((place.path, value, contents := reflection.fingerprint(value)))
            return self.expect(f"{constant(reflection.fingerprint)}({variable}) == {constant(contents)}")
        if isinstance(value, Iterator):
            raise CompileError(
                message(
                    f"{place.path} is an iterator, which compiling would use up",
                    user_line(),
                    ["Take its items outside the compiled function, and pass those in."],
                )
            )
        self.visit(type(value), Place(type(value).__qualname__, constant(type(value))))
        for field in reflection.fields(value):
            self.visit(getattr(value, field), Place(f"{place.path}.{field}", f"{variable}.{field}"))
        if read := reflection.reader(value):
            self.visit(read(value), Place(place.path, f"{constant(read)}({variable})"))
        is_container = isinstance(value, (tuple, dict, set, *SEQUENCES))
        if is_container:
            self._container(value, place)
        if not self._attributes_of(value, place) and not is_container and not reflection.fields(value):
            self.expect(f"{variable} is {constant(value)}")
        return None

    def _singular(self, value: Any, place: Place) -> None:
        """What is guarded by identity."""
        variable = self.variables[id(value)] = self.source.constant(value)
        if isinstance(value, BuiltinFunctionType):  # a bound one is made anew at each lookup
            self.expect(f"{place.expression} == {variable}")
        elif place.expression != variable:
            self.expect(f"{place.expression} is {variable}")
        owner = getattr(value, "__self__", None) if isinstance(value, BuiltinFunctionType) else value
        owner = reflection.generator_behind(owner)
        if isinstance(owner, (dict, set, *SEQUENCES)):
            self.visit(owner, Place(place.path, f"{variable}.__self__"))
        if isinstance(owner, reflection.GENERATORS):
            self._unreplayable.append((place.path, owner, reflection.fingerprint(owner)))
        if value is os or value is os.getenv:
            check = f"{self.source.constant(os.environ._data)} == {self.source.constant(dict(os.environ._data))}"  # type: ignore[attr-defined]
            self._usage.when_used(("environ", "getenv"), lambda: self.expect(check))
        elif isinstance(value, ModuleType) and not _is_library(value):
            for name in list(unread := self._namespace(vars(value))):
                self._usage.when_used((name,), lambda name=name: unread.pop(name, lambda: None)())  # type: ignore[misc]
        elif isinstance(value, type) and not is_library_module(value.__module__):
            self._expect_no_new_attributes(value, variable)
            self._items(Holder(value, ()), Place(place.path, f"{variable}.__dict__"), by_name=True)
            for base in value.__bases__:
                self.visit(base, Place(base.__qualname__, self.source.constant(base)))
        elif type(value).__module__.startswith("kcompile") and hasattr(value, "__wrapped__"):
            self.visit(value.__wrapped__, Place(place.path, f"{variable}.__wrapped__"))
            if isinstance(value, Compiled):
                self._dict_of(value, Place(place.path, variable))

    def _expect_no_new_attributes(self, kind: type, variable: str) -> None:
        with contextlib.suppress(TypeError):
            copyreg._slotnames(kind)  # type: ignore[attr-defined]  # or the first copy or pickle would add one
        self.expect(f"len({variable}.__dict__) == {len(vars(kind))}")

    def _function(self, function: FunctionType, place: Place) -> None:
        variable, code = place.expression, function.__code__
        self.expect(f"{variable}.__code__ is {self.source.constant(code)}")
        if not self.is_users(function):
            self._closure(function, place)  # it may be a decorator around the user's code
            return
        if variable not in self.source.namespace:
            self.expect(f"{variable}.__globals__ is {self.source.constant(function.__globals__)}")
        self._rewrite(function)
        if function.__code__ in self._entered:
            self._closure(function, place)
        else:
            self._usage.wait([function.__code__], lambda: self._closure(function, place))

    def _rewrite(self, function: FunctionType) -> None:
        code = function.__code__
        if function in self._original_code:
            return
        if (new := rewritten(function)) is None:
            self.sourceless.add(code.co_filename)
            new = redirected(code, function.__globals__)
        function.__code__, self._original_code[function] = new, code
        self._undo.append(lambda: setattr(function, "__code__", code))

    def _closure(self, function: FunctionType, place: Place) -> None:
        variable = place.expression
        for field in ("__defaults__", "__kwdefaults__"):
            if getattr(function, field) and self.is_users(function):
                self.visit(getattr(function, field), Place(f"{place.path}.{field}", f"{variable}.{field}"))
        for position, (name, cell) in enumerate(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        ):
            holder = Holder(cell, name=name)
            if self.knows(cell):
                self.expect(f"{variable}.__closure__[{position}] is {self.variables[id(cell)]}")
            elif contents := holder.read():
                self._kept.append(cell)
                cell_variable = self.variables[id(cell)] = self.source.variable(f"{variable}.__closure__[{position}]")
                path = name if place.path == function.__name__ else f"{place.path}.{name}"
                self.visit(
                    contents[0], Place(path, f"{cell_variable}.cell_contents", name, functools.partial(holder.set, 0))
                )
                self.holders.append((holder, holder.read()))
        if self.is_users(function) and (vars(function) or function.__name__ in function.__code__.co_freevars):
            self._dict_of(function, place)
        elif self.is_users(function):  # it may be given its first attribute
            self._usage.when_used((function.__name__,), lambda: self._dict_of(function, place))

    def _namespace(self, namespace: dict[str, Any]) -> dict[str, Callable[[], None]]:
        """For each global that no code has read yet, what to do when some does."""
        if id(namespace) not in self._namespaces:
            unread = self._namespaces[id(namespace)] = {}
            variable = self.variables[id(namespace)] = self.source.constant(namespace)
            holder = Holder(namespace)
            holder.writable = self._usage.attributes
            for name, value in holder.read().items():
                path = name if namespace.get("__name__") == "__main__" else f"{namespace.get('__name__')}.{name}"
                if self._history.knows(path) and isinstance(value, (int, float, tuple)):
                    self._item(holder, name, value, path, variable, True)
                else:
                    unread[name] = functools.partial(self._item, holder, name, value, path, variable, False)
            self.holders.append((holder, holder.read()))
        return self._namespaces[id(namespace)]

    # ---- objects with contents

    def _attributes_of(self, value: Any, place: Place) -> bool:
        slots = reflection.slots(value)
        if slots:
            self._items(Holder(value, slots), place, by_name=True)
        return self._dict_of(value, place) or bool(slots)

    def _dict_of(self, value: Any, place: Place) -> bool:
        contents = getattr(value, "__dict__", None)
        if isinstance(contents, dict) and not self.knows(contents):
            variable = self.variables[id(contents)] = self.source.variable(f"{place.expression}.__dict__")
            self.expect(f"len({variable}) == {len(contents)}")
            self._items(Holder(contents), Place(place.path, variable), by_name=True)
        return isinstance(contents, dict)

    def _container(self, value: Any, place: Place) -> None:
        constant, variable = self.source.constant, place.expression
        if isinstance(value, tuple):
            return self._tuple(value, place)
        holder = Holder(value, name=place.path)
        if isinstance(value, SEQUENCES) and self._may_be_a_log(value, place):
            # While the code only appends to a list, what it holds already makes no difference.
            contents = holder.read()
            self.holders.append((holder, contents))
            events = [("contents", place.name), ("alias", id(value))]
            self._usage.wait(events, lambda: self._sequence(holder, contents, place, may_store=False))
            return None
        if isinstance(value, SEQUENCES):
            self._sequence(holder, holder.read(), place, may_store=True)
        elif isinstance(value, set):
            self.expect(f"{variable} == {constant(frozenset(value))}")
            self._keys(value, place)
        elif not value:
            self.expect(f"not {variable}")
        else:
            self.expect(f"list({variable}) == {constant(list(value))}")
            self._keys(value, place)
            if not reflection.is_long_and_plain(dict.values(value)):
                return self._items(holder, place, by_name=False)
            self._expect_items(f"dict.values({variable})", dict.values(value))
        return self.holders.append((holder, holder.read()))

    def _may_be_a_log(self, items: Any, place: Place) -> bool:
        """No code has looked into the list yet, and it has not shown that it keeps its length."""
        key = place.path, len
        is_new, has_changed = not self._history.knows(key), self._history.note(key, len(items))
        return bool(place.name and place.name not in self._usage.inspected and (is_new or has_changed))

    def _keys(self, keys: Iterable[Any], place: Place) -> None:
        """The guard has seen that they are the same. Those that are objects may still have changed inside."""
        for key in keys:
            if hasattr(key, "__dict__") and not isinstance(key, torch.Tensor):
                self.visit(key, Place(f"a key of {place.path}", self.source.constant(key)))

    def _expect_items(self, expression: str, items: Any) -> None:
        constant = self.source.constant
        self.expect(f"{constant(reflection.typed)}({expression}) == {constant(reflection.typed(items))}")

    def _sequence(self, holder: Holder, contents: dict[int, Any], place: Place, may_store: bool) -> None:
        if reflection.is_long_and_plain(contents.values()):
            return self._expect_items(place.expression, contents.values())
        self.expect(f"len({place.expression}) == {len(contents)}")
        for index, item in contents.items():
            self._item(holder, index, item, f"{place.path}[{index}]", place.expression, may_store)
        return None

    def _tuple(self, value: tuple[Any, ...], place: Place) -> None:
        if reflection.is_long_and_plain(value):
            return self._expect_items(place.expression, value)
        self.expect(f"len({place.expression}) == {len(value)}")
        items = list(value)

        def store(index: int, item: Any) -> None:
            assert place.store is not None
            items[index] = item
            is_original = all(new is old for new, old in zip(items, value, strict=True))
            place.store(value if is_original else getattr(type(value), "_make", type(value))(items))

        for index, item in enumerate(value):
            inner = Place(f"{place.path}[{index}]", f"{place.expression}[{index}]")
            inner.store = place.store and functools.partial(store, index)
            self.visit(item, inner)
        return None

    def _items(self, holder: Holder, place: Place, by_name: bool) -> None:
        """Visits a dict's items now; or, `by_name`, each attribute once some code uses its name."""
        for key, value in holder.read().items():
            if not by_name:
                is_hidden = place.name in _MODULE_INTERNALS and isinstance(key, str)
                path = f"{place.path.rpartition('.')[0]}.{key}" if is_hidden else f"{place.path}[{key!r}]"
                self._item(
                    holder, key, value, path, place.expression, True, place.name if type(value) is list else None
                )
                continue
            path = f"{place.path}.{key}"
            if is_bookkeeping(key) and not isinstance(value, FunctionType):
                continue
            if is_bookkeeping(key) or key in self._usage.attributes or self._history.knows(path):
                self._item(holder, key, value, path, place.expression, True)
                continue
            is_data = not isinstance(holder.target, type) and key not in _MODULE_INTERNALS
            action = functools.partial(self._item, holder, key, value, path, place.expression, False)
            self._usage.when_used((key, "*") if is_data else (key,), action)
        self.holders.append((holder, holder.read()))

    def _item(
        self, holder: Holder, key: Any, value: Any, path: str, container: str, may_store: bool, name: str | None = None
    ) -> None:
        """Once a holder's contents are on record, putting a symbol into it would look like the program's doing."""
        self._history.note(path)
        is_slot = holder.keys is not None and not isinstance(holder.target, type)
        known = self.source.constant(key)
        expression = f"getattr({container}, {known})" if is_slot else f"{container}[{known}]"
        store = functools.partial(holder.set, key) if may_store else None
        is_attribute = isinstance(key, str) and (path.endswith(f".{key}") or path == key)
        self.visit(value, Place(path, expression, key if is_attribute else name, store))


def _is_library(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    return author_of(file) is not Author.USER if file else is_library_module(module.__name__)
