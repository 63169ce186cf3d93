"""The dispatch mode that records ATen ops, below autograd and above fake tensors, as a functional graph.

Fake tensors supply sizes, strides, dtypes and most of eager's refusals. The recorder adds contents: each storage
holds a graph value, a view is read by replaying its steps, and a write replaces the storage's value.
"""

from __future__ import annotations

import bisect
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kcompile import limits
from kcompile.errors import CompileError, Line, message
from kcompile.frontend import private, schemas, views
from kcompile.frontend.graph import (
    Bind,
    Constant,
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
from kcompile.frontend.overlap import check_writable
from kcompile.frontend.storages import Alias, Input, Scope, Storage
from kcompile.frontend.symbols import SYMBOLIC, Symbols, is_unbacked, settled, symbols_in
from kcompile.frontend.user_code import unobserved, user_line

aten = torch.ops.aten

_QUERIES = {
    torch.ops.prim.device.default,
    torch.ops.prim.layout.default,
    aten.is_same_size.default,
    aten.is_pinned.default,
    aten._has_compatible_shallow_copy_type.default,
}

# Ops that read only the metadata of their operand, with what they fill the result with (None: their last argument).
_FILLS: dict[Any, Any] = {
    **dict.fromkeys([aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor], 0),
    **dict.fromkeys([aten.empty_like, aten.new_empty, aten.new_empty_strided, aten.empty_strided], 0),
    **dict.fromkeys([aten.ones_like, aten.new_ones], 1),
    **dict.fromkeys([aten.full_like, aten.new_full, aten.fill], None),
}

_PLAIN_TYPES = (private.FakeTensor, Tensor, torch.nn.Parameter)
_local = threading.local()


class NeedsWholeStorage(BaseException):
    """The trace addresses an input's memory directly, and must start again with all of that memory as the input."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage


def current() -> Recorder | None:
    """The recorder that is tracing on this thread."""
    return getattr(_local, "recorder", None)


def active() -> Recorder:
    return _local.recorder


class Recorder(private.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.symbols = Symbols(self._assume)
        self.fake_mode = private.FakeTensorMode(shape_env=self.symbols, allow_fallback_kernels=True)
        self.fake_mode.cache_enabled = False  # measured: its keys cost more than it saves
        self.root = self.scope = Scope(None)
        self.lift: Callable[[Tensor], Tensor] | None = None  # makes a real tensor an input of the root
        self.whole_storages: set[Storage] = set()  # inputs that are all the memory of some real tensors
        self.fixed_line: Line | None = None
        self.differentiating = False
        self.count = 0
        self._aliases: dict[int, Alias] = {}
        self._storages: dict[int, Storage] = {}
        self._order = itertools.count()
        self._paused = False
        self._tape_numbers: list[int] = []
        self._tape_lines: list[Line | None] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    # ---- entering and leaving

    @contextmanager
    def recording(self) -> Iterator[None]:
        outer, _local.recorder = current(), self
        try:
            with self.fake_mode, self, private.replaying_views(True), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            _local.recorder = outer

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ops make fake tensors, but no nodes."""
        before, self._paused = self._paused, True
        try:
            with unobserved(), private.without_torch_function():
                yield
        finally:
            self._paused = before

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        outer, self.scope = self.scope, scope
        try:
            with private.without_transforms(), self.symbols.local_facts():
                yield scope
        finally:
            self.scope = outer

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
        return user_line()

    def refusal(self, what: str, *details: str) -> CompileError:
        return CompileError(message(what, self.line(), details))

    # ---- tensors

    def fake(self, meta: Meta) -> Tensor:
        with self.paused(), private.without_transforms():
            return torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=meta.device)

    def holding(self, value: Value, meta: Meta | None = None) -> Tensor:
        """A new traced tensor with these contents."""
        tensor = self.fake(meta or value.meta)
        self._own(tensor, value)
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
                    self._own(tensor, value)
        with private.without_torch_function():
            entry = Input(outer, leaf, tensor, value, self.alias(tensor).storage, tensor.grad_fn)
        self.scope.inputs.append(entry)
        return entry

    def adopt(self, tensor: Tensor) -> Tensor:
        """The tensor that stands for this one in the current scope."""
        if self._paused:
            return tensor
        inner = private.physical(tensor)
        if isinstance(inner, private.FakeTensor):
            if inner.fake_mode is not self.fake_mode:
                raise self.refusal("a tensor from an earlier trace was kept, in a cache, and is used again")
            if self.alias(inner).storage.scope is self.scope:
                return tensor
        elif type(inner) not in _PLAIN_TYPES and hasattr(inner, "__tensor_flatten__"):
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
            if id(outer) not in scope.adopted:
                scope.adopted[id(outer)] = self.add_input(Meta.of(outer), requires_grad(outer), outer)
            return scope.adopted[id(outer)].tensor
        return scope.adopted[id(tensor)].tensor

    def frozen(self, items: Any) -> Any:
        """The items, with tensors replaced by copies that later writes leave alone."""
        return mapped(lambda item: self.adopt(item).detach().clone() if isinstance(item, Tensor) else item, items)

    def belongs_to(self, tensor: Tensor, scope: Scope) -> bool:
        inner = private.physical(tensor)
        return isinstance(inner, private.FakeTensor) and self.alias(inner).storage.scope is scope

    def alias(self, tensor: Tensor) -> Alias:
        found = self._aliases.get(id(tensor))
        if found is None:
            # torch made this tensor without dispatching, so all that is known is where it points.
            storage = self._storages.get(private.storage_identity(tensor))
            if storage is None:
                raise self.refusal("a tensor was made in a way that tracing cannot follow")
            found = self._aliases[id(tensor)] = Alias(tensor, storage, self._strided_chain(storage, tensor))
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
            chain = self._strided_chain(storage, tensor)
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

    def own_order(self) -> int:
        """A number above the order of every node so far, and below that of every later one."""
        return next(self._order)

    def _own(self, tensor: Tensor, value: Value) -> None:
        with private.without_torch_function():
            storage = Storage(self.scope, tensor, Meta.of(tensor), tensor.storage_offset(), value)
            self._storages[private.storage_identity(tensor)] = storage
        self._aliases[id(tensor)] = Alias(tensor, storage)

    def _strided_chain(self, storage: Storage, tensor: Tensor) -> tuple[views.View, ...]:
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
        return node

    def emit_traced(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: Sequence[Any], binds: Any = ()
    ) -> tuple[Node, list[Any]]:
        """`emit`, from traced tensors to traced tensors."""
        node = self.emit(target, *self._values((args, kwargs)), results, binds)
        return node, [self.holding(item) if isinstance(item, Value) else item for item in node.results]

    def require(self, condition: Any, error: type[BaseException], text: str) -> None:
        if isinstance(condition, Tensor):
            with private.without_transforms(), private.without_torch_function():
                condition = private.physical(condition)
                condition = self.read(condition.all() if condition.dim() else condition)
        self.scope.effects.append(self.emit(Require(error, text), (condition,), {}, []))

    def _assume(self, condition: torch.SymBool) -> None:
        target = Require(RuntimeError, "a size or number that comes from data does not fit this operation", True)
        self.scope.effects.append(self.emit(target, (condition,), {}, []))

    def bound(self, number: Any) -> Any:
        """A new symbol for a number that is known not to be negative."""
        symbol = self.symbols.unbacked(int, least=0)
        self.emit(Bind(), (number,), {}, [symbol], symbols_in([symbol]))
        return symbol

    def _emit_one(self, op: Any, args: tuple[Any, ...], meta: Meta) -> Value:
        return self.emit(op, args, {}, [meta]).results[0]

    def _values(self, arguments: Any) -> Any:
        return mapped(lambda item: self.read(item) if isinstance(item, Tensor) else settled(item), arguments)

    # ---- dispatch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or func in _QUERIES or func.namespace == "profiler":
            return func(*args, **kwargs)
        if any(kind not in _PLAIN_TYPES for kind in types):
            return NotImplemented
        with unobserved(), private.without_torch_function(), self.at(self.line()):
            if func is aten.lift_fresh.default and not isinstance(args[0], private.FakeTensor):
                return self._constant(args[0])
            self._tape_numbers.append(private.next_backward_node_number())
            self._tape_lines.append(self.fixed_line)
            return self._dispatch(func, *mapped(self._adopt_late, (args, kwargs)))

    def _adopt_late(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        self.differentiating |= item.requires_grad
        with self:
            adopted = self.adopt(item)
        if adopted is not item and item.requires_grad and torch.is_grad_enabled():
            raise self.refusal("a tensor that needs a gradient reached an op in a way that tracing cannot follow")
        return adopted

    def _dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if schemas.is_expanded(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op is aten.native_batch_norm.default and args[5] and args[3] is not None:
            op = aten._native_batch_norm_legit.default  # the same, with a schema that admits to its writes
        if torch.Tag.inplace_view in op.tags:
            return self._view_in_place(op, args, kwargs)
        if op._schema.is_mutable:
            return self._mutate(op, args, kwargs)
        if views.is_view(op):
            return self._view(op, args, kwargs)
        return self._compute(op, args, kwargs)

    def _infer(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, set[Any]]:
        """Runs an op on fake tensors. Also gives the symbols that it made up for what depends on data."""
        fresh = self.symbols.pending_fresh_unbacked_symbols
        fresh.clear()
        assumed: list[torch.SymBool] = []
        with self.symbols.collecting(assumed):
            result = op(*self._on_one_device(op, args), **kwargs)
        self.symbols.in_use |= bool(fresh)
        for condition in assumed:
            if not symbols_in([condition]) & set(fresh):
                self._assume(condition)
        return result, set(fresh)

    def _on_one_device(self, op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Mixed devices are for the verifier to judge, so that there is one rule and one message."""
        devices = [item.device for item in leaves(args) if isinstance(item, Tensor)]
        if len(set(devices)) < 2 or op is aten.copy.default:
            return args
        device = next((device for device in devices if device.type != "cpu"), devices[0])

        def moved(item: Any) -> Any:
            if isinstance(item, Tensor) and item.device != device:
                return self.fake(replace(Meta.of(item), device=device))
            return item

        return mapped(moved, args)

    def _compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, fresh = self._infer(op, args, kwargs)
        items = list(leaves(result))
        if items and not any(isinstance(item, (Tensor, *SYMBOLIC)) for item in items) and result is not None:
            return result  # known without the data
        if any(isinstance(item, Tensor) and item.layout != torch.strided for item in items):
            raise self.refusal(f"{op.overloadpacket.__name__} makes a tensor of a layout that cannot be compiled")
        metas = [Meta.of(item) if isinstance(item, Tensor) else item for item in items if result is not None]
        if any(isinstance(meta, Meta) and len(meta.shape) > limits.RANK for meta in metas):
            raise self.refusal(f"a tensor has more than {limits.RANK} dimensions")
        if self._is_copy(op, args, metas):
            self._own(result, self.read(args[1] if op is aten.copy.default else args[0]))
            return result
        operands = [item for item in leaves((args, kwargs)) if isinstance(item, Tensor)]
        if op.overloadpacket in _FILLS and not isinstance(args[-1] if len(args) > 1 else None, Tensor):
            fill = args[-1] if _FILLS[op.overloadpacket] is None else _FILLS[op.overloadpacket]
            op, args, kwargs = _full(metas[0], fill)
        produced = symbols_in(leaves([meta.shape if isinstance(meta, Meta) else meta for meta in metas]))
        node = self.emit(op, *self._values((args, kwargs)), metas, fresh & produced)
        if schemas.has_effect(node) or len({operand.meta.device for operand in node.operands}) > 1:
            self.scope.effects.append(node)
        values = iter(node.results)

        def owned(item: Any) -> Any:
            value = next(values, None)
            if isinstance(item, Tensor):
                item = self.fake(Meta.of(item)) if any(item is operand for operand in operands) else item
                self._own(item, value)  # type: ignore[arg-type]
            return item

        return mapped(owned, result)

    @staticmethod
    def _is_copy(op: Any, args: tuple[Any, ...], results: list[Any]) -> bool:
        if op not in (aten.clone.default, aten._to_copy.default, aten.copy.default, aten.lift_fresh_copy.default):
            return False
        source, result = args[1] if op is aten.copy.default else args[0], results[0]
        if not isinstance(source, Tensor) or (source.dtype, source.device) != (result.dtype, result.device):
            return False
        return same_extents(source.shape, result.shape) and Meta.of(source).memory_order() == result.memory_order()

    def _constant(self, real: Tensor) -> Tensor:
        with private.on_real_tensors():
            kept = real.clone()
            number = kept.item() if kept.numel() == 1 and not kept.is_meta else None
        meta = Meta.of(real)
        tensor = aten.lift_fresh.default(real) if number is not None else self.fake(meta)
        call = (Constant(kept), (), {}) if number is None else _full(meta, number)
        value = self.emit(*call, [meta]).results[0]
        self._own(tensor, value)
        return tensor

    def _view(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parent = self.alias(args[0])
        result, fresh = self._infer(op, args, kwargs)
        tensors = list(leaves(result))
        if op in views.IDENTITIES:
            chains = [parent.chain]
        elif op is aten.as_strided.default:
            chains = [self._strided_chain(parent.storage, result)]
        else:
            rest = mapped(settled, schemas.positional(op, args, kwargs)[1:])
            chains = [(*parent.chain, step) for step in views.steps(op, rest, [Meta.of(item) for item in tensors])]
        for tensor, chain in zip(tensors, chains, strict=True):
            alias = self._aliases[id(tensor)] = Alias(tensor, parent.storage, chain)
            if chain is parent.chain:
                alias.value, alias.writes = parent.value, parent.writes
            elif len(chain) == len(parent.chain) + 1 and op is not aten.as_strided.default:
                step = chain[-1]
                binds = fresh & symbols_in(step.meta.shape)
                node = self.emit(step.op, (self.read(args[0]), *step.args), {}, [step.meta], binds)
                alias.value, alias.writes = node.results[0], parent.storage.writes
                if any(map(is_unbacked, step.args)) and schemas.has_effect(node):
                    self.scope.effects.append(node)
        return result

    def _view_in_place(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        tensor, twin = args[0], schemas.functional_twin(op)
        if op is aten.detach_.default:
            return tensor
        if any(entry.tensor is tensor for entry in self.scope.inputs):
            raise self.refusal(
                f"{op.overloadpacket.__name__} changes the shape or strides of an input in place",
                "Assign the result of the op without the underscore.",
            )
        if twin is not None and views.is_view(twin):
            alias = self.alias(self._view(twin, args, kwargs))
            op(*args, **kwargs)
            self._aliases[id(tensor)] = replace(alias, tensor=tensor)
        elif op.overloadpacket in (aten.resize_, aten.resize_as_):
            self._resize(op, args, kwargs)
        else:
            raise self.refusal(f"{op.overloadpacket.__name__} cannot be compiled: it swaps a tensor's memory")
        return tensor

    def _resize(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensor = args[0]
        before, storage = Meta.of(tensor), self.alias(tensor).storage
        was_empty = tensor.numel() == 0
        op(*args, **kwargs)
        after = Meta.of(tensor)
        if was_empty:
            self._own(tensor, self.emit(*_full(after, 0), [after]).results[0])
        elif not same_extents(before.shape, after.shape):
            self._aliases[id(tensor)] = Alias(tensor, storage, self._strided_chain(storage, tensor))

    def _mutate(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments, names = schemas.named(op, args, kwargs), schemas.written_names(op)
        written = [item for item in leaves([arguments.get(name) for name in names]) if item is not None]
        check_writable(op, written, [item for item in leaves((args, kwargs)) if isinstance(item, Tensor)])
        before = [Meta.of(tensor) for tensor in written]
        twin = schemas.functional_twin(op)
        if op is aten._native_batch_norm_legit.default:
            *returned, mean, variance = self._compute(aten._native_batch_norm_legit_functional.default, args, kwargs)
            result, values = tuple(returned), [self.read(mean), self.read(variance)]
        elif twin is not None:
            computed = self._dispatch(twin, args, {key: item for key, item in kwargs.items() if key not in names})
            values = [self.read(item) for item in leaves(computed)]
            self._check_in_place(op, args, kwargs, written, values)
            result = self._returned(op, arguments)
        else:
            result, values = self._mutate_copies(op, args, kwargs, written)
        for tensor, meta, value in zip(written, before, values, strict=True):
            if same_extents(meta.shape, tensor.shape):
                self.write(tensor, value)
            elif any(entry.storage is self.alias(tensor).storage for entry in self.scope.inputs):
                raise self.refusal("out= resizes an input", "Give it the result's shape before the call.")
            else:
                self._own(tensor, value)
                self.write(tensor, value)
        return result

    def _check_in_place(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Tensor], values: list[Value]
    ) -> None:
        for tensor, value in zip(written, values, strict=True):
            if op is not aten.copy_.default and not torch.can_cast(value.meta.dtype, tensor.dtype):
                raise RuntimeError(f"result type {value.meta.dtype} can't be cast to the output type {tensor.dtype}")
        self._infer(op, args, kwargs)
        for tensor, value in zip(written, values, strict=True):
            if len(value.meta.shape) != tensor.dim() or any(
                private.guard_or_false(a != b) for a, b in zip(value.meta.shape, tensor.shape, strict=True)
            ):
                raise RuntimeError(
                    f"output with shape {list(tensor.shape)} doesn't match the broadcast shape {list(value.meta.shape)}"
                )

    @staticmethod
    def _returned(op: Any, arguments: dict[str, Any]) -> Any:
        returned = [arguments[name] for name in schemas.written_names(op)][: len(op._schema.returns)]
        return tuple(returned) if len(returned) > 1 else next(iter(returned), None)

    def _mutate_copies(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Tensor]
    ) -> tuple[Any, list[Value]]:
        operands = self._values((args, kwargs))
        result, _ = self._infer(op, args, kwargs)
        own = [item for item in leaves(result) if isinstance(item, Tensor) and all(item is not w for w in written)]
        node = self.emit(schemas.on_copies(op), *operands, [Meta.of(tensor).dense() for tensor in (*own, *written)])
        self.scope.effects.append(node)
        for tensor, value in zip(own, node.results, strict=False):
            self._own(tensor, value)
        return result, node.results[len(own) :]


class _Writable(torch.autograd.Function):
    """Gives `twin` the history of a copy of `leaf`, whatever its strides."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, twin: Tensor) -> Tensor:
        ctx.mark_dirty(twin)
        ctx.set_materialize_grads(False)
        return twin

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient, None


def _full(meta: Meta, fill: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    return aten.full.default, (list(meta.shape), fill), {"dtype": meta.dtype, "device": meta.device}


def requires_grad(tensor: Tensor) -> bool:
    """Whether a gradient can reach the tensor, at any level of `vmap` and `grad`."""
    with private.without_torch_function():
        return any(layer.requires_grad for layer in private.layers(tensor))
