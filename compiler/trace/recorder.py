"""The state of a trace: its nodes, its scopes, and what each traced tensor holds.

A traced tensor is a fake one, which has no contents. The recorder adds them: each storage holds a graph value, a view
is read by replaying its steps, and a write replaces the storage's value. So the graph is functional.
"""

from __future__ import annotations

import bisect
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kcompile import limits
from kcompile.errors import CompileError, Line, message
from kcompile.trace import private, repeats, views
from kcompile.trace.graph import (
    Bind,
    Control,
    Meta,
    Node,
    Output,
    Require,
    Value,
    leaves,
    mapped,
    same_extents,
)
from kcompile.trace.inference import Inferences
from kcompile.trace.patterns import Patterns
from kcompile.trace.storages import Alias, Input, Scope, Storage
from kcompile.trace.symbols import Symbols, settled, symbols_in
from kcompile.trace.user_code import user_line

aten = torch.ops.aten

PLAIN_TYPES = (private.FakeTensor, Tensor, torch.nn.Parameter)
_local = threading.local()


class NeedsWholeStorage(BaseException):
    """The trace addresses an input's memory directly, and must start again with all of that memory as the input."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage


class NeedsWholeTensors(BaseException):
    """A branch or loop writes to memory that it sees through two tensors. It must take their views itself."""


def current() -> Recorder | None:
    """The recorder that is tracing on this thread."""
    return getattr(_local, "recorder", None)


def active() -> Recorder:
    return _local.recorder


class Recorder:
    def __init__(self) -> None:
        # Every fake tensor leads to the symbols, and autograd's tape holds tensors where the collector cannot look.
        weak = weakref.proxy(self)
        self.symbols = Symbols(lambda condition: weak.assume(condition))
        self.fake_mode = private.FakeTensorMode(shape_env=self.symbols, allow_fallback_kernels=True)
        self.fake_mode.cache_enabled = False  # measured: its keys cost more than it saves
        self.inferences = Inferences(self.fake_mode, self.symbols)
        self.root = self.scope = Scope(None)
        self.lift: Callable[[Tensor], Tensor] | None = None  # makes a real tensor an input of the root
        self.module: Callable[[], str] = str  # gives the path of the `nn.Module` that is running
        self.whole_storages: set[Storage] = set()  # inputs that are all the memory of some real tensors
        self.retakes_views = False  # a view enters a branch or loop as the tensor that it is a view of
        self.outer_generators: set[int] = set()  # the identities of those that outlive the call
        self.generator_states: dict[int, Tensor] = {}
        self.kept: list[Any] = []  # what must live as long as the compiled program
        self.fixed_line: Line | None = None
        self.differentiating = False
        self.is_strict = False  # library calls will be refused, so a rule that has the choice makes none
        self.count = self.draws = 0  # of nodes, and of those that are random
        self.sparse_gradients: dict[Value, Any] = {}  # the entries of those that eager would hold as sparse tensors
        self.patterns = Patterns()
        self.aliases: dict[int, Alias] = {}
        self._storages: dict[int, Storage] = {}
        self._order = itertools.count()
        self._hides_vmap = private.vmap_active()
        self.is_paused = False
        self._tape_numbers: list[int] = []
        self._tape_lines: list[Line | None] = []

    # ---- entering and leaving

    @contextmanager
    def recording(self) -> Iterator[None]:
        outer, _local.recorder = current(), self
        try:
            with self.fake_mode, private.replaying_views(True), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            _local.recorder = outer

    @contextmanager
    def suspended(self) -> Iterator[None]:
        _local.recorder = None
        try:
            yield
        finally:
            _local.recorder = self

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ops make fake tensors, but no nodes."""
        before, self.is_paused = self.is_paused, True
        try:
            with private.without_torch_function():
                yield
        finally:
            self.is_paused = before

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        outer = self.scope, self._hides_vmap
        self.scope, self._hides_vmap = scope, self.is_per_sample
        try:
            with private.without_transforms(), self.symbols.local_facts():
                yield scope
        finally:
            self.scope, self._hides_vmap = outer

    @property
    def is_per_sample(self) -> bool:
        """Whether what is being traced will be batched. Only tensors can then differ between samples."""
        return self._hides_vmap or private.vmap_active()

    @contextmanager
    def at(self, line: Line | None) -> Iterator[None]:
        before, self.fixed_line = self.fixed_line, line
        try:
            yield
        finally:
            self.fixed_line = before

    def line(self) -> Line | None:
        """The user's line. In a backward pass, the forward line whose derivative is being taken."""
        if self.fixed_line is not None:
            return self.fixed_line
        node = private.running_backward_node()
        if node is not None:
            position = bisect.bisect_right(self._tape_numbers, node._sequence_nr())
            if position < len(self._tape_lines):
                return self._tape_lines[position]
        return (line := user_line()) and line.within(self.module())

    def note_line(self) -> None:
        """Remembers the line of the op that is being recorded, for the backward node that autograd has made for it."""
        self._tape_numbers.append(private.next_backward_node_number())
        self._tape_lines.append(self.fixed_line)

    def refusal(self, what: str, *details: str) -> CompileError:
        return CompileError(message(what, self.line(), details))

    # ---- tensors

    def fake(self, meta: Meta) -> Tensor:
        with self.paused(), private.without_transforms():
            return torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=meta.device)

    def holding(self, value: Value, meta: Meta | None = None) -> Tensor:
        """A new traced tensor with these contents."""
        tensor = self.fake(meta or value.meta)
        self.own(tensor, value)
        return tensor

    def add_input(self, meta: Meta, requires_grad: bool, outer: Tensor | None = None, writable: bool = True) -> Input:
        value = Value(meta)
        leaf = tensor = self.holding(value)
        if requires_grad:
            self.differentiating = True
            with self.paused(), private.without_transforms(), torch.enable_grad():
                leaf.requires_grad_()
                if writable:
                    tensor = _Writable.apply(leaf, self.fake(meta))
                    self.own(tensor, value)
        with private.without_torch_function():
            entry = Input(outer, leaf, tensor, value, self.alias(tensor).storage, tensor.grad_fn)
        self.scope.inputs.append(entry)
        return entry

    def adopt(self, tensor: Tensor) -> Tensor:
        """The tensor that stands for this one in the current scope."""
        if self.is_paused:
            return tensor
        inner = private.physical(tensor)
        if isinstance(inner, private.FakeTensor):
            if inner.fake_mode is not self.fake_mode:
                raise self.refusal("a tensor from an earlier trace was kept, in a cache, and is used again")
            if self.alias(inner).storage.scope is self.scope:
                return tensor
        elif type(inner) not in PLAIN_TYPES and hasattr(inner, "__tensor_flatten__"):
            return tensor
        scope = self.scope
        if id(tensor) not in scope.adopted:
            if scope is self.root and self.lift and not isinstance(inner, private.FakeTensor):
                return self.lift(tensor)
            if scope.closed or scope.parent is None:
                raise self.refusal("a tensor is used outside the branch, loop or function that could supply it")
            self.scope = scope.parent
            try:
                outer = self.adopt(tensor)
            finally:
                self.scope = scope
            if id(outer) not in scope.views and id(outer) not in scope.adopted and self._can_retake(outer):
                scope.views[id(outer)] = outer, self._retaken(outer)
            if id(outer) in scope.views:
                return scope.views[id(outer)][1]
            if id(outer) not in scope.adopted:
                needs_grad = requires_grad(outer) or id(outer) in scope.differentiated
                scope.adopted[id(outer)] = self.add_input(Meta.of(outer), needs_grad, outer)
            return scope.adopted[id(outer)].tensor
        return scope.adopted[id(tensor)].tensor

    def _can_retake(self, view: Tensor) -> bool:
        if not self.retakes_views or private.is_transformed(view):
            return False
        root = self.alias(view).storage.root
        with private.without_torch_function():
            return view is not root and not self.alias(root).chain and views.has_history_of(view, root)

    def _retaken(self, view: Tensor) -> Tensor:
        alias = self.alias(view)
        tensor = self.adopt(alias.storage.root)
        with private.without_torch_function(), private.without_transforms(), torch.enable_grad():
            tensor = aten.alias(tensor) if view.requires_grad else tensor.detach()
            for step in alias.chain:
                tensor = step.op(tensor, *step.args)
        return tensor

    def frozen(self, items: Any) -> Any:
        """The items, with tensors replaced by copies that later writes leave alone."""
        return mapped(lambda item: self.adopt(item).detach().clone() if isinstance(item, Tensor) else item, items)

    def belongs_to(self, tensor: Tensor, scope: Scope) -> bool:
        inner = private.physical(tensor)
        return getattr(inner, "fake_mode", None) is self.fake_mode and self.alias(inner).storage.scope is scope

    def alias(self, tensor: Tensor) -> Alias:
        found = self.aliases.get(id(tensor))
        if found is None:
            # torch made this tensor without dispatching, so all that is known is where it points.
            storage = self._storages.get(private.storage_identity(tensor))
            if storage is None:
                raise self.refusal("a tensor was made in a way that tracing cannot follow")
            found = self.aliases[id(tensor)] = Alias(tensor, storage, self.strided_chain(storage, tensor))
        return found

    def read(self, tensor: Tensor) -> Value:
        alias = self.alias(tensor)
        storage = alias.storage
        if storage.spoiled:
            raise storage.spoiled
        if storage.on_first_read:
            action, storage.on_first_read = storage.on_first_read, None
            action()
        if alias.value is None or alias.writes != storage.writes:
            alias.value, alias.writes = views.read(self._emit_one, storage.value, alias.chain), storage.writes
        return alias.value

    def write(self, tensor: Tensor, value: Value) -> None:
        alias, meta = self.alias(tensor), Meta.of(tensor)
        storage, chain = alias.storage, alias.chain
        if value.meta.dtype != meta.dtype:
            value = self.emit(aten._to_copy.default, (value,), {"dtype": meta.dtype}, [meta.dense()]).results[0]
        if not views.is_invertible(chain):
            chain = self.strided_chain(storage, tensor)
        storage.value = views.write(self._emit_one, storage.value, chain, value)
        storage.writes += 1
        alias.value, alias.writes = value, storage.writes
        self.fake_mode.epoch += 1  # forgets which `item` and `nonzero` results are known
        for other in storage.possible_aliases:
            other.spoiled = self.refusal(
                "this writes to a tensor that is the same as another on some paths through a branch or loop only",
                "Clone it there, or write out of place: y = y + 1 for y += 1.",
            )

    def output(self, item: Any) -> Value | Output:
        """What a graph of the current scope gives for a tensor or a number."""
        if isinstance(item, Tensor):
            return self.read(self.adopt(item))
        return Output(item, {symbol: self.scope.definitions.get(symbol) for symbol in symbols_in([item])})

    def next_order(self) -> int:
        """A number above the order of every node so far, and below that of every later one."""
        return next(self._order)

    def own(self, tensor: Tensor, value: Value) -> None:
        with private.without_torch_function():
            storage = Storage(self.scope, tensor, Meta.of(tensor), tensor.storage_offset(), value)
            self._storages[private.storage_identity(tensor)] = storage
        self.aliases[id(tensor)] = Alias(tensor, storage)

    def strided_chain(self, storage: Storage, tensor: Tensor) -> tuple[views.View, ...]:
        root, meta = storage.meta, Meta.of(tensor)
        with private.without_torch_function():
            offset = tensor.storage_offset() - storage.offset
        if same_extents((*root.shape, *root.strides, 0), (*meta.shape, *meta.strides, offset)):
            return ()
        order = root.memory_order()
        if order is None or root.dtype != meta.dtype:
            raise NeedsWholeStorage(storage)
        return views.strided(root, order, meta, offset)

    # ---- nodes

    def emit(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: Sequence[Any], binds: Any = ()
    ) -> Node:
        """Adds a node. A `Meta` among the results becomes a value; `binds` are the symbols that the node defines."""
        if (key := repeats.key(target, args, kwargs, results)) in self.scope.repeatable:
            return self.scope.repeatable[key]
        self.count += 1
        if self.count > limits.OPS:
            raise self.refusal(
                f"the function runs more than {limits.OPS:,} torch ops",
                "Compile a part of it, or write the repetition as `for i in range(n)` over tensors of fixed shapes.",
            )
        node = Node(target, args, kwargs, self.line(), next(self._order), binds=frozenset(binds))
        node.results = [Value(item, node) if isinstance(item, Meta) else item for item in results]
        if self.symbols.in_use:
            shapes = [value.meta.shape for value in (*node.values, *node.operands)]
            used = symbols_in(leaves((args, kwargs, shapes)))
            for graph in target.graphs if isinstance(target, Control) else ():
                used |= graph.free_symbols
            definitions = self.scope.definitions
            node.needs = {symbol: definitions.get(symbol) for symbol in used - node.binds}
            definitions.update(dict.fromkeys(node.binds, node))
        if key is not None:
            self.scope.repeatable[key] = node
        return node

    def emit_traced(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: Sequence[Any], binds: Any = ()
    ) -> tuple[Node, list[Any]]:
        """`emit`, from traced tensors to traced tensors."""
        node = self.emit(target, self.values(args), self.values(kwargs), results, binds)
        return node, [self.holding(item) if isinstance(item, Value) else item for item in node.results]

    def require(self, condition: Any, error: type[BaseException], text: str) -> None:
        if isinstance(condition, Tensor):
            with private.without_transforms(), private.without_torch_function():
                condition = private.physical(condition)
                condition = self.read(condition.all() if condition.dim() else condition)
        self.scope.effects.append(self.emit(Require(error, text), (condition,), {}, []))

    def assume(self, condition: torch.SymBool) -> None:
        target = Require(RuntimeError, "a size or number that comes from data does not fit this operation", True)
        self.scope.effects.append(self.emit(target, (condition,), {}, []))

    def bound(self, number: Any) -> Any:
        """A new symbol for a number that is known not to be negative."""
        symbol = self.symbols.unbacked(int, least=0)
        self.emit(Bind(), (number,), {}, [symbol], symbols_in([symbol]))
        return symbol

    def _emit_one(self, op: Any, args: tuple[Any, ...], meta: Meta) -> Value:
        return self.emit(op, args, {}, [meta]).results[0]

    def values(self, arguments: Any) -> Any:
        return mapped(lambda item: self.read(item) if isinstance(item, Tensor) else settled(item), arguments)


class _Writable(torch.autograd.Function):
    """Gives `twin` the history of a copy of `leaf`, whatever its strides."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, twin: Tensor) -> Tensor:
        ctx.mark_dirty(twin)
        ctx.set_materialize_grads(False)
        return twin

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def requires_grad(tensor: Tensor) -> bool:
    """Whether a gradient can reach the tensor, at any level of `vmap` and `grad`."""
    with private.without_torch_function():
        return any(layer.requires_grad for layer in private.layers(tensor))
