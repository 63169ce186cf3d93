"""What a call does after its program has run: rebuilding the results, and replaying changes to Python state."""

from __future__ import annotations

import contextvars
import copy
import functools
import itertools
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kcompile.errors import CompileError, message
from kcompile.python import outside
from kcompile.python.bytecode import NULL
from kcompile.python.collecting import Collected, split
from kcompile.python.frames import Frame, Generator
from kcompile.python.guards import tuple_of
from kcompile.python.inputs import Inputs, Lifted, is_lazy_view
from kcompile.python.protocols import MISSING
from kcompile.python.sequences import Cursor, Steps
from kcompile.python.session import session
from kcompile.python.stand_ins import Identity, Quote, Range, Text, Token
from kcompile.python.state import IS_IMMUTABLE, Holder, attributes_of, base_of, fill, items_of, new_tuple, slots_of
from kcompile.python.world import APPENDED, DELETED, EQUATABLE, SINGULAR, VIEWS, Shadow, dict_behind, is_field
from kcompile.trace import private, sparse
from kcompile.trace.graph import Meta, Value
from kcompile.trace.storages import Storage
from kcompile.trace.symbols import SYMBOLIC, Printer, is_unbacked
from kcompile.trace.views import View, has_history_of

_CONSTANTS = (*SINGULAR, *EQUATABLE, range, type, ModuleType)
# Objects that are made from their parts, which are these attributes.
_PARTS: dict[type, tuple[Any, tuple[str, ...]]] = {
    MethodType: (MethodType, ("__func__", "__self__")),
    slice: (slice, ("start", "stop", "step")),
    Range: (range, ("start", "stop", "step")),
    Token: (contextvars.ContextVar.set, ("var", "value")),
    Identity: (id, ("of",)),
    super: (super, ("__thisclass__", "__self__")),
    functools.partial: (
        lambda func, args, named: functools.partial(func, *args, **named),
        ("func", "args", "keywords"),
    ),
    Text: (lambda function, args, kwargs: function(*args, **kwargs), ("function", "args", "kwargs")),
}


class Results:
    """Writes the lines that follow the run, in which output `k` of the program is the variable `o{k}`."""

    def __init__(self, inputs: Inputs, is_final: bool) -> None:
        """Unless the trace is final, it has stopped for a region, and frames and iterators may leave it too."""
        self.inputs, self.recorder, self.world, self.is_final = inputs, inputs.recorder, inputs.world, is_final
        self.hooked: Any = None  # the tensor that the region puts a hook on
        self.outputs: list[Any] = []  # traced tensors and numbers
        self.writes: dict[Value, Value] = {}  # inputs that the program itself overwrites
        self.written: list[Lifted] = []
        self.copied: list[Lifted] = []  # inputs that the call overwrites afterwards, for autograd to see
        self.varying: dict[str, Any] = {}  # by expression: the dimensions that change, or True for a number
        self._keeps_iterators = not is_final
        self._constant = self.world.guards.constant
        self._updates: list[str] = []
        self._lines: list[str] = []
        self._names: dict[int, tuple[str, Any]] = {}
        self._tensors: dict[Storage, list[tuple[str, Tensor]]] = defaultdict(list)

    def replay(self, deferred: list[Any]) -> None:
        """The effects of the trace on its inputs and on Python's state."""
        for item in self.inputs.lifted:
            self._update_input(item)
        for shadow in self.world.written:
            for key, value in shadow.stores.items() if isinstance(shadow, Shadow) else ():
                self._lines.append(self._store(shadow, key, value))  # type: ignore[arg-type]
        self._keeps_iterators = True  # any object may hold the originals, so they catch up with their copies
        for iterator, place in self.world.iterators.values():
            self._lines.append(f"vars({place.expression}).update({self.expression(_fields_of(iterator))})")
        self._keeps_iterators = not self.is_final
        for token in session().tokens:
            self.expression(token)
        for call in deferred:
            function, args, kwargs = map(self.expression, call)
            self._lines.append(f"{function}(*{args}, **{kwargs})")

    def lines(self) -> list[str]:
        """They define all that the expressions so far mention."""
        if not self.inputs.is_transformed and any(map(self._hides_an_alias, self._tensors)):
            session().assumed_at |= session().aliasing_at
        for _, tensor in itertools.chain(*self._tensors.values()):
            session().ask_whether_on_tape(tensor)
        tensors = [line for storage, group in self._tensors.items() for line in self._tensors_in(storage, group)]
        return [*self._updates, *tensors, *self._lines]

    def _output(self, item: Any) -> str:
        self.outputs.append(item)
        return f"o{len(self.outputs) - 1}"

    # ---- inputs

    def _update_input(self, item: Lifted) -> None:
        entry, variable = item.entry, item.place.expression
        if entry.storage.spoiled:
            raise entry.storage.spoiled
        if item.gradient is not ... and entry.tensor.grad is not item.gradient:
            self._lines.append(f"{variable}.grad = {self.expression(entry.tensor.grad)}")
        if item.required_grad and not entry.leaf.requires_grad:
            self._lines.append(f"{variable}.requires_grad_(False)")
        if self.recorder.alias(entry.tensor).storage is not entry.storage:
            if entry.storage.writes:
                raise CompileError(message(f"{item.place.path} is written to, and is also given other `.data`"))
            self.copied.append(item)
            self._lines.append(f"{variable}.data = {self.expression(entry.tensor.detach())}")
        if not entry.storage.writes:
            return
        if item.real is not None and is_lazy_view(item.real):
            raise CompileError(
                message(f"{item.place.path} is written to, but is a lazy conjugate, negative or zero view")
            )
        self.written.append(item)
        is_on_tape = entry.has_new_history
        if is_on_tape or self.inputs.is_transformed:
            self.copied.append(item)
            mode = "enable_grad" if is_on_tape else "no_grad"
            self._updates.append(f"with torch.{mode}(): {variable}.copy_({self._output(entry.tensor)})")
        else:
            self.writes[entry.value] = self.recorder.read(entry.tensor)
            views = [place.expression for place, _, _, whole in self.inputs.views if whole is item]
            self._updates.append(f"{self._constant(private.bump_versions)}({tuple_of([variable, *views])})")

    def _store(self, shadow: Shadow, key: Any, value: Any) -> str:
        target, is_deleted = shadow.place.expression, value is DELETED
        if key is APPENDED:
            return f"{self._constant(shadow.kind.extend)}({target}, {self.expression(value)})"
        rest = [] if is_deleted or shadow.kind is set and not is_field(key) else [self.expression(value)]
        if is_field(key):
            return f"{self._constant(key.__delete__ if is_deleted else key.__set__)}({', '.join([target, *rest])})"
        method: Any
        if shadow.is_class:
            method = type.__delattr__ if is_deleted else type.__setattr__
        elif shadow.kind is set:
            method = set.discard if is_deleted else set.add
        else:
            method, rest = (shadow.kind.pop, ["None"]) if is_deleted else (shadow.kind.__setitem__, rest)
        return f"{self._constant(method)}({', '.join([target, self.expression(key), *rest])})"

    # ---- Python values

    def expression(self, value: Any) -> str:
        kind, world = type(value), self.world
        if kind is Quote:
            return value.place.expression
        if id(value) in world.iterators:
            return world.iterators[id(value)][1].expression
        if id(value) in world.originals or id(value) in world.shadows:
            shadow = world.originals[id(value)][1] if id(value) in world.originals else world.shadows[id(value)]
            self._note_varying(shadow.place.expression, value)
            return shadow.variable if value is shadow.contents else shadow.place.expression
        if kind not in _PARTS and (issubclass(kind, _CONSTANTS) or value is NULL or value is MISSING):
            return self._constant(value)
        if kind is tuple:
            return tuple_of(map(self.expression, value))
        if id(value) in session().callbacks:
            return self.expression(session().callbacks[id(value)][1])
        if isinstance(value, Tensor) and (item := self.inputs.of(value := self.recorder.adopt(value))):
            return item.place.expression
        if id(value) not in self._names:
            self._names[id(value)] = f"r{len(self._names)}", value
            self._define(self._names[id(value)][0], value)
            self._note_varying(self._names[id(value)][0], value)
        return self._or_an_input(value, self._names[id(value)][0])

    def _note_varying(self, expression: str, value: Any) -> None:
        if isinstance(value, private.FakeTensor):
            self.varying[expression] = {dim for dim, size in enumerate(value.shape) if isinstance(size, SYMBOLIC)}
        elif not self.is_final and (
            type(value) in SYMBOLIC or isinstance(value, outside.BUFFERS) and outside.is_changing(value)
        ):
            self.varying[expression] = True

    def _or_an_input(self, value: Any, expression: str) -> str:
        """Where a branch hands on an input untouched, eager returns that very tensor."""
        if not isinstance(value, private.FakeTensor) or self.inputs.is_transformed:
            return expression
        for condition, origin in session().origins(value)[1:]:
            if id(origin) in self.world.originals:
                expression = f"({self.expression(origin)} if {self.expression(condition)} else {expression})"
        return expression

    def _define(self, name: str, value: Any) -> None:
        kind, expression, constant = type(value), self.expression, self._constant
        if kind in SYMBOLIC:
            number = self._output(value) if is_unbacked(value) else Printer(self.recorder.symbols).number(value)
            number = (
                f"{constant(self.world.kinds[id(value)][1])}({number})" if id(value) in self.world.kinds else number
            )
            return self._updates.append(f"{name} = {number}")
        if isinstance(value, Tensor):
            return self._tensor(name, value)
        if kind is Token and value not in session().tokens:
            return self._assign(name, "None")  # it has been used up
        if kind in _PARTS:
            make, parts = _PARTS[kind]
            self._assign(name, f"{constant(make)}({', '.join(expression(getattr(value, part)) for part in parts)})")
            return self._attributes(name, value) if kind is functools.partial else None
        if kind is Collected and value.is_whole and value.stands_for is tuple:
            return self._assign(name, f"{expression(value.rows)}.unbind()")
        if kind is Collected and value.is_whole:
            rows = f"{constant(split)}({expression(value.rows)}, {value.holds_numbers})"
            return self._assign(name, f"{expression(value.earlier)} + {rows}")
        if kind is Collected:
            return self._assign(name, f"{constant(value.stands_for)}({expression(tuple(value))})")
        if kind in (Frame, Generator, Cursor, Steps) and self._keeps_iterators:
            return self._assign(name, f"{constant(kind)}(**{expression(_fields_of(value))})")
        if kind in VIEWS:
            return self._assign(name, f"{constant(VIEWS[kind])}({expression(dict_behind(value))})")
        if issubclass(kind, weakref.ref) and value() is not None:
            return self._assign(name, f"{constant(weakref.ref)}({expression(value())})")
        return self._function(name, value) if kind is FunctionType else self._object(name, value)

    def _assign(self, name: str, expression: str) -> None:
        self._lines.append(f"{name} = {expression}")

    def _tensor(self, name: str, value: Tensor) -> None:
        if not isinstance(value, private.FakeTensor):
            self._assign(name, self._composite(value))
        elif private.is_transformed(value):
            raise CompileError(message("a tensor escapes from vmap or grad"))
        else:
            self._tensors[self.recorder.alias(value).storage].append((name, value))
        if id(value) in session().world.kinds:
            self._assign(name, f"{name}.as_subclass({self._constant(session().world.kinds[id(value)][1])})")
        if attributes := session().attributes.get(id(value), (value, None))[1]:
            self._lines.append(f"vars({name}).update({self.expression(attributes)})")

    def _function(self, name: str, function: FunctionType) -> None:
        """Its cells may hold the function itself, so they are filled last."""
        cells = [
            cell for cell in function.__closure__ or () if not self.world.is_outer(cell) and id(cell) not in self._names
        ]
        for cell in cells:
            self._names[id(cell)] = f"r{len(self._names)}", cell
            self._assign(self._names[id(cell)][0], f"{self._constant(CellType)}()")
        code, namespace = self._constant(function.__code__), self._constant(function.__globals__)
        self._assign(
            name,
            f"{self._constant(FunctionType)}({code}, {namespace}, closure={self.expression(function.__closure__)})",
        )
        for part in ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__doc__"):
            self._assign(f"{name}.{part}", self.expression(getattr(function, part)))
        for cell in cells:
            self._attributes(self._names[id(cell)][0], cell)
        self._attributes(name, function)

    def _object(self, name: str, value: Any) -> None:
        """Puts an object together from what it holds. No code of the user's runs again, not even `__init__`."""
        kind, constant = type(value), self._constant
        session().escaped.update([] if base_of(kind) in (tuple, frozenset) else [id(value)])
        base = next(item for item in kind.__mro__ if _is_written_in_c(item))
        if base_of(kind) in (tuple, frozenset):
            make = new_tuple if base_of(kind) is tuple else frozenset.__new__
            self._assign(name, f"{constant(make)}({constant(kind)}, {self.expression(tuple(items_of(value)))})")
        elif issubclass(kind, BaseException):
            self._assign(name, f"{constant(base.__new__)}({constant(kind)}, *{self.expression(value.args)})")
            self._lines += [f"{name}.__cause__ = {self.expression(value.__cause__)}"] if value.__cause__ else []
        elif base in (
            object,
            SimpleNamespace,
            CellType,
            dict,
            OrderedDict,
            defaultdict,
            list,
            deque,
            set,
        ) and kind not in (Generator, Cursor):
            self._assign(name, f"{constant(base.__new__)}({constant(kind)})")
        else:
            return self._as_copy_would(name, value)
        if base in (deque, defaultdict):
            arguments = ((), value.maxlen) if base is deque else (value.default_factory,)
            self._lines.append(f"{constant(base.__init__)}({name}, *{self.expression(arguments)})")
        if base_of(kind) in (dict, OrderedDict, list, deque, set) and (found := Holder(value).read()):
            items = found.items() if isinstance(value, dict) else found if base is set else found.values()
            self._lines.append(f"{constant(fill)}({name}, {self.expression(tuple(items))})")
        return self._attributes(name, value)

    def _attributes(self, name: str, value: Any) -> None:
        for slot, item in Holder(value, slots_of(type(value))).read().items():
            self._lines.append(f"{self._constant(slot.__set__)}({name}, {self.expression(item)})")
        if attributes := attributes_of(value):
            self._lines.append(f"{self._constant(attributes_of)}({name}).update({self.expression(attributes)})")

    def _composite(self, value: Tensor) -> str:
        if isinstance(value, sparse.Sparse):
            form, *parts = sparse.leaving(value)
            return f"{self._constant(sparse.assemble)}({self._constant(form)}, *{self.expression(tuple(parts))})"
        raise CompileError(message(f"a {type(value).__name__} cannot leave a compiled function"))

    def _as_copy_would(self, name: str, value: Any) -> None:
        if isinstance(value, (Iterator, torch.Generator, torch.autograd.graph.Node)):
            what = f"a {type(value).__name__} cannot be returned or stored by a compiled function"
            raise CompileError(message(what, details=["Use tensors, numbers, containers and plain objects."]))
        try:
            make, args, state, items, pairs = (*value.__reduce_ex__(4), None, None, None)[:5]
        except (TypeError, RuntimeError):  # a lock or a handle, made on first use: there is just the one
            return self._assign(name, self._constant(value))
        self._lines.append(f"{name} = {self._constant(make)}(*{self.expression(args)})")
        parts = self.expression((state, items and list(items), pairs and list(pairs)))
        return self._lines.append(f"{self._constant(_fill)}({name}, *{parts})")

    # ---- tensors

    def _hides_an_alias(self, storage: Storage) -> bool:
        """Whether eager's result shares memory with an input or another result, on some paths of a merged branch."""
        is_view = storage.may_be_a_view or any(tensor is not storage.root for _, tensor in self._tensors[storage])
        inputs = [item.entry.storage for item in self.inputs.lifted] if is_view else []
        return any(other in self._tensors or other in inputs for other in storage.possible_aliases)

    def _tensors_in(self, storage: Storage, group: list[tuple[str, Tensor]]) -> Iterator[str]:
        """Results that share memory with an input or with each other are views of it, as in eager."""
        source = next((item for item in self.inputs.lifted if item.entry.storage is storage), None)
        base = source and source.place.expression
        is_reshaped = not private.guard_or_false(storage.root.dim() == len(storage.meta.shape))
        for name, tensor in group:
            stands_alone = source is None and len(group) == 1 and Meta.of(tensor).memory_order() is not None
            # A leaf, or a view that others were computed from, has its own place on the tape.
            is_own = (
                tensor.requires_grad
                and tensor is not storage.root
                and (tensor.is_leaf or self._is_read_through(tensor))
            )
            if (
                stands_alone
                or is_reshaped
                or self.recorder.alias(storage.root).chain
                or not (is_own or has_history_of(tensor, storage.root))
            ):
                yield f"{name} = {self._output(tensor)}"
                continue
            base = base or self._output(storage.root)
            expression = base if tensor.requires_grad == storage.root.requires_grad else f"{base}.detach()"
            chain = self.recorder.alias(tensor).chain
            for view in chain:
                expression = self._view(expression, view, base)
            if tensor is not storage.root and expression == base:
                expression = f"{base}.view_as({base})"
            if is_own:
                yield f"{name} = {self._output(tensor)}"
            yield f"{name}.data = {expression}" if is_own else f"{name} = {expression}"

    def _is_read_through(self, view: Tensor) -> bool:
        """Between segments only a hook could tell, and the next may write to the view and to its base."""
        if self.inputs.is_transformed or not (self.is_final or view is self.hooked):
            return False
        own = self.recorder.alias(view).storage
        others = [tensor for storage, group in self._tensors.items() if storage is not own for _, tensor in group]
        return view.grad_fn in private.nodes_behind(others)

    def _view(self, parent: str, view: View, base: str) -> str:
        def argument(item: Any) -> str:
            return f"[{', '.join(map(argument, item))}]" if isinstance(item, list) else self.expression(item)

        args = list(map(argument, view.args))
        if view.op is torch.ops.aten.as_strided.default:
            args[2] += f" + {base}.storage_offset()"
        return f"{self._constant(view.op)}({', '.join([parent, *args])})"


def _is_written_in_c(kind: type) -> bool:
    return bool(kind.__flags__ & IS_IMMUTABLE) or type(vars(kind).get("__new__")) is BuiltinFunctionType


def _fields_of(value: Any) -> dict[str, Any]:
    """What a stopped frame or iterator needs to go on."""
    fields = {name: item for name, item in vars(value).items() if name not in ("scope", "parked")}
    if type(value) is Frame:
        instructions = value.layout.instructions
        handler = instructions[value.at].handler
        live = instructions[value.pc].live | (handler.live if handler else frozenset()) if value.pc >= 0 else ()
        fields["locals"] = {name: value.locals[name] for name in sorted(live) if name in value.locals}
        session().world.namespace(value.globals)
    return fields


def _fill(target: Any, state: Any, items: Any, pairs: Any) -> None:
    copy._reconstruct(None, None, lambda: target, (), state, items, pairs)  # type: ignore[attr-defined]
