"""Remembers what a call can reach and change, so that it can be run many times and leave no trace.

That is the tensors with their gradients, the containers, the attributes of the user's objects, the globals that the
user's code names, and the generators of random numbers. The inner state of Python's own library is left alone.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor

from kcompile.python.compiled import Compiled
from kcompile.python.state import ABSENT, IS_IMMUTABLE, Holder, attributes_of, base_of, items_of, slots_of
from kcompile.trace import private
from kcompile.trace.user_code import is_installed, is_library_module, is_opaque

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_WITH_ATTRIBUTES = (Tensor, torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
# How to read and set the state of each kind of generator.
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    torch.Generator: (lambda item: item.get_state(), lambda item, state: item.set_state(state)),
    numpy.random.RandomState: (lambda item: item.get_state(False), lambda item, state: item.set_state(state)),
    numpy.random.Generator: (
        lambda item: item.bit_generator.state,
        lambda item, state: setattr(item.bit_generator, "state", state),
    ),
}


class Snapshot:
    def __init__(self, *roots: Any) -> None:
        self.tensors: list[_Contents] = []
        self._undo: list[Callable[[], Any]] = []
        self._modules: dict[ModuleType, None] = {}  # the user's own, in which `settings.calls += 1` may happen
        self._names: set[str] = set()
        self._variables: set[tuple[int, str]] = set()
        generators = [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
        self._undo.append(functools.partial(random.setstate, random.getstate()))
        self._undo.append(functools.partial(numpy.random.set_state, numpy.random.get_state(legacy=False)))
        seen, pending = {}, [*roots, *generators]
        while pending:
            while pending:
                if type(item := pending.pop()) not in _PLAIN and id(item) not in seen:
                    seen[id(item)] = item
                    pending += self._visit(item)
            for module in self._modules:
                pending += self._globals(vars(module), self._names & vars(module).keys())

    def restore(self, is_thorough: bool = True) -> None:
        """Some writes to a tensor, such as batch norm's, leave its version alone. Only a thorough pass finds those."""
        for undo in self._undo:
            undo()
        for tensor in self.tensors:
            tensor.restore(is_thorough)

    def _visit(self, item: Any) -> Iterator[Any]:
        """Remembers the item's own state, and gives what it leads to."""
        kind = type(item)
        if issubclass(kind, Compiled):
            yield item.__wrapped__
        elif kind is MethodType:
            yield from (item.__func__, item.__self__)
        elif kind is functools.partial:
            yield from (item.func, item.args, item.keywords)
        elif kind in (staticmethod, classmethod, property):
            yield item.fget if kind is property else item.__func__
        elif kind is FunctionType:
            yield from item.__closure__ or ()
            if not is_library_module(item.__globals__.get("__name__")):
                self._names |= (names := set(_names_in(item.__code__)))
                yield from (item.__defaults__, item.__kwdefaults__, vars(item))
                yield from self._globals(item.__globals__, names)
        elif kind is CellType:
            yield from self._hold(Holder(item))
        elif issubclass(kind, ModuleType):
            if not (is_library_module(item.__name__) or is_installed(vars(item).get("__file__") or "")):
                self._modules[item] = None
        elif issubclass(kind, type):
            yield from item.__bases__
            if not (is_library_module(item.__module__) or item.__flags__ & IS_IMMUTABLE):
                self._undo.append(functools.partial(_restore_class, item, dict(vars(item))))
                yield from (value for name, value in vars(item).items() if name != "__init__")
        else:
            yield from self._instance(item)

    def _instance(self, item: Any) -> Iterator[Any]:
        kind = type(item)
        if issubclass(kind, Tensor):
            self.tensors.append(_Contents(item))
            yield self.tensors[-1].gradient
        elif issubclass(kind, numpy.ndarray) and item.flags.writeable:
            self._undo.append(functools.partial(numpy.copyto, item, item.copy()))
        elif base_of(kind) in (tuple, frozenset):
            yield from items_of(item)
        elif base_of(kind):
            yield from self._hold(Holder(item))
        for generator, (read, write) in _GENERATORS.items():
            if issubclass(kind, generator):
                self._undo.append(functools.partial(write, item, read(item)))
        is_users = not (is_library_module(kind.__module__) or is_opaque(item))
        if is_users or issubclass(kind, (*_WITH_ATTRIBUTES, SimpleNamespace)):
            yield from (kind, attributes_of(item))
            if slots := slots_of(kind):
                yield from self._hold(Holder(item, slots))

    def _hold(self, holder: Holder) -> Iterable[Any]:
        self._undo.append(functools.partial(_restore, holder, contents := holder.read()))
        return contents.values()

    def _globals(self, variables: dict[str, Any], names: Iterable[str]) -> Iterator[Any]:
        for name in names:
            if (id(variables), name) not in self._variables and not name.startswith("__"):
                self._variables.add((id(variables), name))
                self._undo.append(functools.partial(Holder(variables).set, name, value := variables.get(name, ABSENT)))
                yield value


class _Contents:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.requires_grad, self.is_leaf = tensor, tensor.requires_grad, tensor.is_leaf
        self.gradient = tensor.grad if tensor.is_leaf else None
        self.version = None if tensor.is_inference() else tensor._version
        self.data = tensor.data
        self.has_memory = tensor.layout is torch.strided and not tensor.is_meta and type(self.data) is Tensor
        self.copy = self._memory().clone() if self.has_memory else self.data.clone()
        self.geometry = (tensor.shape, tensor.stride(), tensor.storage_offset()) if self.has_memory else ()
        self.is_written = False

    def _memory(self) -> Tensor:
        """As integers, so that a NaN equals itself, and with each element that was expanded only once."""
        data, bits = self.data, {1: torch.uint8, 2: torch.int16, 4: torch.int32}
        data = data.conj() if data.is_conj() else data
        once = data[tuple(slice(None if stride else 1) for stride in data.stride())]
        once = torch.view_as_real(once) if once.is_complex() else once
        return once if once.is_neg() else once.view(bits.get(once.element_size(), torch.int64))

    def restore(self, is_thorough: bool) -> None:
        tensor = self.tensor
        if self.is_leaf:
            if not tensor.is_leaf and (base := tensor._base) is not None:  # torch cannot detach a view in place
                private.swap_tensors(tensor, base.detach_().as_strided(*self.geometry))
            elif not tensor.is_leaf:
                tensor.detach_()
            if tensor.requires_grad != self.requires_grad:
                tensor.requires_grad_(self.requires_grad)
            if tensor.grad is not self.gradient:
                tensor.grad = self.gradient
        is_bumped = self.version is not None and tensor._version != self.version
        with torch.inference_mode(self.version is None), torch.no_grad():
            if self.has_memory:
                if not tensor.is_set_to(self.data) and tensor.numel():
                    tensor.data = self.data
                if is_thorough and not self.is_written:
                    self.is_written = not torch.equal(self._memory(), self.copy)
                if self.is_written or is_bumped:
                    self._memory().copy_(self.copy)
            elif is_bumped:
                tensor.copy_(self.copy)
        if is_bumped and self.version is not None:
            private.set_versions((tensor,), (self.version,))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _restore(holder: Holder, contents: dict[Any, Any]) -> None:
    now = holder.read()
    if list(map(id, now.values())) != list(map(id, contents.values())) or list(now) != list(contents):
        holder.restore(contents)


def _restore_class(kind: type, members: dict[str, Any]) -> None:
    for name in [name for name in vars(kind) if name not in members and not name.startswith("__")]:
        delattr(kind, name)
    for name, value in members.items():
        if vars(kind).get(name, ABSENT) is not value:
            setattr(kind, name, value)
