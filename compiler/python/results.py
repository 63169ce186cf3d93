"""What a call does after its program has run: rebuilding the results, and replaying changes to Python state."""

from __future__ import annotations

import copy
import enum
from collections import defaultdict
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from kcompile.errors import CompileError, message
from kcompile.python.collecting import Collected, split
from kcompile.python.inputs import Inputs, Lifted
from kcompile.python.session import session
from kcompile.python.state import ABSENT, SEQUENCES, Holder
from kcompile.trace import private, sparse
from kcompile.trace.generated import tuple_of
from kcompile.trace.graph import Meta, Value
from kcompile.trace.storages import Storage
from kcompile.trace.symbols import SYMBOLIC, Printer, is_unbacked
from kcompile.trace.views import View, has_history_of

_IMMUTABLE = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, type, enum.Enum, BuiltinFunctionType),
    *(ModuleType, torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Results:
    """Writes the lines that follow the run, in which output `k` of the program is the variable `o{k}`."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.recorder, self.watch = inputs, inputs.recorder, inputs.watch
        self.outputs: list[Any] = []  # traced tensors and numbers
        self.writes: dict[Value, Value] = {}  # inputs that the program itself overwrites
        self.written: list[Lifted] = []
        self.copied: list[Lifted] = []  # inputs that the call overwrites afterwards, for autograd to see
        self._constant = self.watch.source.constant
        self._updates: list[str] = []
        self._lines: list[str] = []
        self._names: dict[int, tuple[str, Any]] = {}
        self._tensors: dict[Storage, list[tuple[str, Tensor]]] = defaultdict(list)

    def test_lines(self, condition: Any) -> list[str]:
        self.written = [item for item in self.inputs.lifted if item.entry.storage.writes]
        return [f"return {self.expression(condition)}"]

    def lines(
        self, returned: Any, deferred: list[Any], changes: list[tuple[Holder, Any, Any]], error: BaseException | None
    ) -> list[str]:
        for item in self.inputs.lifted:
            self._update_input(item)
        for holder, before, after in changes:
            self._replay(holder, before, after)
        for call in deferred:
            function, args, kwargs = map(self.expression, call)
            self._lines.append(f"{function}(*{args}, **{kwargs})")
        if error is not None:
            self._lines.append(f"raise {self._constant(error.with_traceback(None))}.with_traceback(None)")
        self._lines.append(f"return {self.expression(returned)}")
        if not self.inputs.is_transformed and any(map(self._hides_an_alias, self._tensors)):
            session().assumed_at |= session().aliasing_at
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
        self._set_attributes(variable, entry.tensor, vars(item.real) if item.real is not None else {})
        if not entry.storage.writes:
            return
        if item.real is not None and (item.real.is_conj() or item.real.is_neg()):
            raise CompileError(message(f"{item.place.path} is written to, but is a lazy conjugate or negative view"))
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

    def _set_attributes(self, variable: str, tensor: Tensor, before: dict[str, Any]) -> None:
        """Those that the program has given a tensor."""
        for name, value in list(vars(tensor).items()):
            if before.get(name, ABSENT) is not value and not private.is_fake_attribute(name):
                self._lines.append(f"setattr({variable}, {self._constant(name)}, {self.expression(value)})")

    def _replay(self, holder: Holder, before: dict[Any, Any], after: dict[Any, Any]) -> None:
        target, keys = self.watch.variables[id(holder.target)], holder.changes(before, after)
        if isinstance(holder.target, SEQUENCES) and before.keys() < after.keys() and min(keys) >= len(before):
            self._lines.append(f"{target}.extend({self.expression([after[key] for key in keys])})")
            return
        bound = f"{self._constant(Holder)}({target}, {self._constant(holder.keys)})"
        if not holder.is_resizable_by_key:
            self.watch.inspect(holder.target)
            self._lines.append(f"{bound}.restore({self.expression(after)})")
            return
        for key in keys:
            self._lines.append(f"{bound}.set({self.expression(key)}, {self.expression(after.get(key, ABSENT))})")

    # ---- Python values

    def expression(self, value: Any) -> str:
        if isinstance(value, SYMBOLIC):
            return self._output(value) if is_unbacked(value) else Printer(self.recorder.symbols).number(value)
        if isinstance(value, _IMMUTABLE):
            return self._constant(value)
        if self.watch.knows(value):
            return self.watch.variables[id(value)]
        if type(value) is tuple:
            return tuple_of(map(self.expression, value))
        if isinstance(value, Tensor):
            value = self.recorder.adopt(value)
            if place := self.inputs.real_of(value):
                return place.expression
        if id(value) not in self._names:
            self._names[id(value)] = f"r{len(self._names)}", value
            self._define(self._names[id(value)][0], value)
        return self._or_an_input(value, self._names[id(value)][0])

    def _or_an_input(self, value: Any, expression: str) -> str:
        """Where a branch hands on an input untouched, eager returns that very tensor."""
        if not isinstance(value, private.FakeTensor) or self.inputs.is_transformed:
            return expression
        for condition, origin in session().origins(value)[1:]:
            if place := self.inputs.real_of(origin):
                expression = f"({place.expression} if {self.expression(condition)} else {expression})"
        return expression

    def _define(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            if not isinstance(value, private.FakeTensor):
                self._lines.append(f"{name} = {self._composite(value)}")
            elif private.is_transformed(value):
                raise CompileError(message("a tensor escapes from vmap or grad"))
            elif value.retains_grad:
                raise CompileError(message("retain_grad() cannot be compiled: a result gets no gradient from another"))
            else:
                self._tensors[self.recorder.alias(value).storage].append((name, value))
                self._set_attributes(name, value, {})
        elif isinstance(value, Collected) and value.is_whole:
            earlier, rows = self.expression(value.earlier), self.expression(value.rows)
            self._lines.append(f"{name} = {earlier} + {self._constant(split)}({rows}, {value.holds_numbers})")
        elif type(value) in (list, Collected):
            self._lines.append(f"{name} = [{', '.join(map(self.expression, value))}]")
        elif type(value) is dict:
            pairs = [f"{self.expression(key)}: {self.expression(item)}" for key, item in value.items()]
            self._lines.append(f"{name} = {{{', '.join(pairs)}}}")
        elif isinstance(value, tuple):
            make = self._constant(getattr(type(value), "_make", type(value)))
            self._lines.append(f"{name} = {make}({self.expression(tuple(value))})")
        elif isinstance(value, FunctionType) and not value.__closure__:
            self._lines.append(f"{name} = {self._constant(value)}")
        else:
            self._reconstruct(name, value)

    def _composite(self, value: Tensor) -> str:
        if isinstance(value, sparse.Sparse):
            form, *parts = sparse.leaving(value)
            return f"{self._constant(sparse.assemble)}({self._constant(form)}, *{self.expression(tuple(parts))})"
        raise CompileError(message(f"a {type(value).__name__} cannot leave a compiled function"))

    def _reconstruct(self, name: str, value: Any) -> None:
        """Builds any other object as `copy` would."""
        if isinstance(value, (FunctionType, Iterator)):
            what = f"a {type(value).__name__} cannot be returned or stored by a compiled function"
            raise CompileError(message(what, details=["Use tensors, numbers, containers and plain objects."]))
        try:
            make, args, state, items, pairs = (*value.__reduce_ex__(4), None, None, None)[:5]
        except (TypeError, RuntimeError):  # a lock or a handle, made on first use: there is just the one
            self._lines.append(f"{name} = {self._constant(value)}")
            return
        self._lines.append(f"{name} = {self._constant(make)}(*{self.expression(args)})")
        parts = self.expression((state, items and list(items), pairs and list(pairs)))
        self._lines.append(f"{self._constant(_fill)}({name}, *{parts})")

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
            if (
                stands_alone
                or is_reshaped
                or self.recorder.alias(storage.root).chain
                or not has_history_of(tensor, storage.root)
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
            if tensor.requires_grad and tensor.is_leaf and not storage.root.requires_grad:
                expression += ".requires_grad_()"
            yield f"{name} = {expression}"

    def _view(self, parent: str, view: View, base: str) -> str:
        def argument(item: Any) -> str:
            return f"[{', '.join(map(argument, item))}]" if isinstance(item, list) else self.expression(item)

        args = list(map(argument, view.args))
        if view.op is torch.ops.aten.as_strided.default:
            args[2] += f" + {base}.storage_offset()"
        return f"{self._constant(view.op)}({', '.join([parent, *args])})"


def _fill(target: Any, state: Any, items: Any, pairs: Any) -> None:
    copy._reconstruct(None, None, lambda: target, (), state, items, pairs)  # type: ignore[attr-defined]
