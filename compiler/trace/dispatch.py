"""The dispatch mode that turns ATen ops into the recorder's nodes. It sits below autograd and above fake tensors.

Fake tensors supply sizes, strides, dtypes and most of eager's refusals. A view becomes a step from its parent, and an
op in place becomes its functional twin and a write.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kcompile import limits
from kcompile.trace import devices, generators, private, repeats, schemas, strides, transfers, views
from kcompile.trace.graph import Constant, Meta, Value, leaves, mapped, same_extents
from kcompile.trace.overlap import check_writable
from kcompile.trace.recorder import PLAIN_TYPES, Recorder, active
from kcompile.trace.storages import Alias
from kcompile.trace.symbols import SYMBOLIC, is_unbacked, settled, symbols_in

aten = torch.ops.aten

_DEVICE = torch.ops.prim.device.default
_QUERIES = {
    _DEVICE,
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

_COPIES = {aten.clone.default, aten._to_copy.default, aten.copy.default, aten.lift_fresh_copy.default}

# The position of `dim`, which their fake implementations get wrong if it is negative.
_UNIQUE_DIMS = {aten.unique_dim.default: 1, aten.unique_dim_consecutive.default: 1, aten.unique_consecutive.default: 3}
_CPU = torch.device("cpu")


def _ctc_loss(log_probs: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    steps, batch, _classes = log_probs.shape
    states = active().symbols.unbacked(int, least=1)  # twice the longest target, and one
    return log_probs.new_empty(batch), log_probs.new_empty((batch, steps, states))


def _bincount(tensor: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    """torch 2.11 promises integers even with weights."""
    counts = aten.bincount.default(tensor, weights, minlength)
    if weights is None or counts.is_floating_point():
        return counts
    return counts.new_empty(counts.shape, dtype=torch.float32 if weights.dtype is torch.float32 else torch.float64)


def _unique(op: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """torch 2.11 promises the inverse and the counts in the values' dtype."""
    values, *others = op(*args, **kwargs)
    return values, *(other.new_empty(other.shape, dtype=torch.int64) for other in others)


def _running_extreme(tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return tensor.new_empty(tensor.shape), tensor.new_empty(tensor.shape, dtype=torch.int64)


_REARRANGING = {aten.squeeze.default, aten.squeeze.dim, aten.unsqueeze.default, aten.t.default, aten.transpose.int}

# What stands in for an op that fake tensors cannot run, or whose fake result cannot be used.
_MISSING_FAKES: dict[Any, Callable[..., Any]] = {
    **{op: functools.partial(_unique, op) for op in (aten._unique2.default, *_UNIQUE_DIMS)},
    aten.bincount.default: _bincount,
    aten.cummax.default: _running_extreme,
    aten.cummin.default: _running_extreme,
    aten._ctc_loss.Tensor: _ctc_loss,
    aten._ctc_loss_backward.Tensor: lambda gradient, log_probs, *_: log_probs.new_empty(log_probs.shape),
    aten._efficientzerotensor.default: aten.zeros.default,
}


class Dispatch(private.TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE and type(args[0]) is private.FakeTensor:
            return args[0].device  # autograd asks several times for each op
        kwargs = kwargs or {}
        if self.recorder.is_paused or func in _QUERIES or func.namespace == "profiler":
            return func(*args, **kwargs)
        if any(kind not in PLAIN_TYPES for kind in types):
            return NotImplemented
        with private.without_torch_function(), self.recorder.at(self.recorder.line()):
            if func is aten.lift_fresh.default and not isinstance(args[0], private.FakeTensor):
                return self._constant(args[0])
            self.recorder.note_line()
            self.recorder.draws += schemas.is_random(func)
            return self._dispatch(func, *mapped(self._adopt_late, (args, kwargs)))

    def _adopt_late(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        self.recorder.differentiating |= item.requires_grad
        if self.recorder.belongs_to(item, self.recorder.scope):
            return item
        with self:
            adopted = self.recorder.adopt(item)
        if adopted is not item and item.requires_grad and torch.is_grad_enabled():
            raise self.recorder.refusal(
                "a tensor that needs a gradient reached an op in a way that tracing cannot follow"
            )
        return adopted

    def _dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if schemas.is_expanded(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op is aten.native_batch_norm.default and args[5] and args[3] is not None:
            op = aten._native_batch_norm_legit.default  # the same, with a schema that admits to its writes
        if op is aten._to_copy.default and not isinstance(args[0], Tensor):  # vmap casts a scalar operand so
            return self._compute(aten.scalar_tensor.default, args, {"dtype": kwargs["dtype"], "device": _CPU})
        if op is aten.copy_.default and _is_same_view(*args[:2]):
            return args[0]  # as in `x[a:b] += y`, which assigns the view that it has just updated
        if op in _UNIQUE_DIMS and len(args) > (at := _UNIQUE_DIMS[op]) and args[at] is not None and args[at] < 0:
            args = (*args[:at], args[at] + args[0].dim(), *args[at + 1 :])
        if op is aten.unique_consecutive.default and len(args) > 3 and args[3] is not None:
            args = (
                args[0],
                True,
                True,
                args[3],
            )  # along a dimension, the fake gives both even if the real one does not
        if torch.Tag.inplace_view in op.tags:
            return self._view_in_place(op, args, kwargs)
        if op._schema.is_mutable:
            return self._mutate(op, args, kwargs)
        if views.is_view(op):
            return self._view(op, args, kwargs)
        return self._compute(op, args, kwargs)

    def _infer(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, set[Any]]:
        """Runs an op on fake tensors. Also gives the symbols that it made up for what depends on data."""
        inferences = self.recorder.inferences
        key = None if op in _MISSING_FAKES else inferences.key(op, args, kwargs)
        if (result := inferences.recall(key, args)) is not None:
            return result, set()
        fresh = self.recorder.symbols.pending_fresh_unbacked_symbols
        fresh.clear()
        assumed: list[torch.SymBool] = []
        with self.recorder.symbols.collecting(assumed):
            result = _MISSING_FAKES.get(op, op)(*self._on_one_device(op, args), **kwargs)
        self.recorder.symbols.in_use |= bool(fresh)
        for condition in assumed:
            if not symbols_in([condition]) & set(fresh):
                self.recorder.assume(condition)
        if key is not None and not fresh and not assumed:
            inferences.remember(key, op, args, kwargs, result)
        return result, set(fresh)

    def _on_one_device(self, op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Mixed devices are for the verifier to judge, so that there is one rule and one message."""
        places = [item.device for item in leaves(args) if isinstance(item, Tensor)]
        if len(set(places)) < 2 or op is aten.copy.default:
            return args
        device = next((device for device in places if device.type != "cpu"), places[0])

        def moved(item: Any) -> Any:
            if isinstance(item, Tensor) and item.device != device:
                return self.recorder.fake(replace(Meta.of(item), device=device))
            return item

        return mapped(moved, args)

    def _compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with repeats.counting_once(self.recorder.scope, self.recorder.read, op, args):
            result, fresh = self._infer(op, args, kwargs)
        items = list(leaves(result))
        if items and not any(isinstance(item, (Tensor, *SYMBOLIC)) for item in items) and result is not None:
            return result  # known without the data
        if any(isinstance(item, Tensor) and item.layout != torch.strided for item in items):
            raise self.recorder.refusal(f"{op.overloadpacket.__name__} gives a layout that cannot be compiled")
        if op.overloadpacket not in _FILLS and op not in _COPIES:
            result = strides.as_in_eager(self.recorder, op, args, kwargs, result)
            items = list(leaves(result))
        metas = [Meta.of(item) if isinstance(item, Tensor) else item for item in items if result is not None]
        if any(isinstance(meta, Meta) and len(meta.shape) > limits.RANK for meta in metas):
            raise self.recorder.refusal(f"a tensor has more than {limits.RANK} dimensions")
        if self._is_copy(op, args, metas):
            self.recorder.own(result, self.recorder.read(args[1] if op is aten.copy.default else args[0]))
            return result
        operands = [item for item in leaves((args, kwargs)) if isinstance(item, Tensor)]
        if op.overloadpacket in _FILLS and not isinstance(args[-1] if len(args) > 1 else None, Tensor):
            fill = args[-1] if _FILLS[op.overloadpacket] is None else _FILLS[op.overloadpacket]
            op, args, kwargs = _full(metas[0], fill)
        produced = symbols_in(leaves([meta.shape if isinstance(meta, Meta) else meta for meta in metas]))
        args, kwargs = self._operands(args, kwargs)
        if metas and isinstance(first := metas[0], Meta) and devices.shown(first.device).type == "cuda":
            args, kwargs = transfers.with_literals_on(first.device, self.recorder, op, args, kwargs)
        node = self.recorder.emit(op, args, kwargs, metas, fresh & produced)
        self.recorder.symbols.expect(node.binds, _counted(operands, items))
        if schemas.has_effect(node) or len({operand.meta.device for operand in node.operands}) > 1:
            self.recorder.scope.effects.append(node)
        values = iter(node.results)

        def owned(item: Any) -> Any:
            value = next(values, None)
            if isinstance(item, Tensor):
                item = self.recorder.fake(Meta.of(item)) if any(item is operand for operand in operands) else item
                self.recorder.own(item, value)  # type: ignore[arg-type]
            return item

        return mapped(owned, result)

    def _operands(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values = self.recorder.values((args, kwargs))
        return mapped(lambda item: generators.draw_from(item) if isinstance(item, torch.Generator) else item, values)

    @staticmethod
    def _is_copy(op: Any, args: tuple[Any, ...], results: list[Any]) -> bool:
        if op not in _COPIES:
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
        tensor = aten.lift_fresh.default(real) if number is not None else self.recorder.fake(meta)
        target, args, kwargs = (Constant(kept, is_literal=True), (), {}) if number is None else _full(meta, number)
        value = self.recorder.emit(target, args, kwargs, [meta]).results[0]
        self.recorder.patterns.offer(value, kept)
        self.recorder.own(tensor, value)
        return tensor

    def _view(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parent = self.recorder.alias(args[0])
        result, fresh = self._infer(op, args, kwargs)
        tensors = list(leaves(result))
        if op in views.IDENTITIES:
            chains = [parent.chain]
        elif op is aten.as_strided.default:
            chains = [self.recorder.strided_chain(parent.storage, result)]
        else:
            rest = mapped(settled, schemas.positional(op, args, kwargs)[1:])
            chains = [(*parent.chain, step) for step in views.steps(op, rest, [Meta.of(item) for item in tensors])]
        for tensor, chain in zip(tensors, chains, strict=True):
            alias = self.recorder.aliases[id(tensor)] = Alias(tensor, parent.storage, chain)
            if chain is parent.chain:
                alias.value, alias.writes = parent.value, parent.writes
            elif len(chain) == len(parent.chain) + 1 and op is not aten.as_strided.default:
                step = chain[-1]
                binds = fresh & symbols_in(step.meta.shape)
                node = self.recorder.emit(step.op, (self.recorder.read(args[0]), *step.args), {}, [step.meta], binds)
                alias.value, alias.writes = node.results[0], parent.storage.writes
                if any(map(is_unbacked, step.args)) and schemas.has_effect(node):
                    self.recorder.scope.effects.append(node)
        return result

    def _view_in_place(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        tensor, twin = args[0], schemas.functional_twin(op)
        if op is aten.detach_.default:
            return tensor
        if any(entry.tensor is tensor for entry in self.recorder.scope.inputs):
            raise self.recorder.refusal(
                f"{op.overloadpacket.__name__} changes the shape or strides of an input in place",
                "Assign the result of the op without the underscore.",
            )
        if twin is not None and views.is_view(twin):
            storage = self.recorder.alias(tensor).storage
            users = sum(other.storage is storage for other in self.recorder.aliases.values())
            is_alone = users == 1 and not storage.possible_aliases and storage.spoiled is None
            view = self._view(twin, args, kwargs)
            op(*args, **kwargs)
            self.recorder.aliases[id(tensor)] = replace(self.recorder.alias(view), tensor=tensor)
            if is_alone and tensor is storage.root and storage.scope is self.recorder.scope and twin in _REARRANGING:
                # As `vector @ matrix` leaves its result. Later views are then views of the tensor as it now is.
                value = self.recorder.read(view)
                del self.recorder.aliases[id(view)]
                self.recorder.own(tensor, value)
        elif op.overloadpacket in (aten.resize_, aten.resize_as_):
            self._resize(op, args, kwargs)
        else:
            raise self.recorder.refusal(f"{op.overloadpacket.__name__} cannot be compiled: it swaps a tensor's memory")
        return tensor

    def _resize(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensor = args[0]
        before, storage = Meta.of(tensor), self.recorder.alias(tensor).storage
        was_empty = tensor.numel() == 0
        op(*args, **kwargs)
        after = Meta.of(tensor)
        if was_empty:
            self.recorder.own(tensor, self.recorder.emit(*_full(after, 0), [after]).results[0])
        elif not same_extents(before.shape, after.shape):
            self.recorder.aliases[id(tensor)] = Alias(tensor, storage, self.recorder.strided_chain(storage, tensor))

    def _mutate(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments, names = schemas.named(op, args, kwargs), schemas.written_names(op)
        written = [item for item in leaves([arguments.get(name) for name in names]) if item is not None]
        check_writable(op, written, arguments)
        before = [Meta.of(tensor) for tensor in written]
        twin = schemas.functional_twin(op)
        if op is aten._native_batch_norm_legit.default:
            *returned, mean, variance = self._compute(aten._native_batch_norm_legit_functional.default, args, kwargs)
            result, values = tuple(returned), [self.recorder.read(mean), self.recorder.read(variance)]
        elif twin is not None:
            computed = self._dispatch(twin, args, {key: item for key, item in kwargs.items() if key not in names})
            values = [self.recorder.read(item) for item in leaves(computed)]
            self._check_in_place(op, args, kwargs, written, values)
            result = self._returned(op, arguments)
            is_cast = any(value.meta.dtype != meta.dtype for value, meta in zip(values, before, strict=True))
            if is_cast and names[0] in kwargs and torch.Tag.pointwise not in twin.tags:
                # Some ops compute in the dtype of `out`, some cast to it and some refuse it. Only eager knows which.
                result, values = self._mutate_copies(op, args, kwargs, written)
        else:
            result, values = self._mutate_copies(op, args, kwargs, written)
        for tensor, meta, value in zip(written, before, values, strict=True):
            if same_extents(meta.shape, tensor.shape):
                self.recorder.write(tensor, value)
            elif any(entry.storage is self.recorder.alias(tensor).storage for entry in self.recorder.scope.inputs):
                raise self.recorder.refusal("out= resizes an input", "Give it the result's shape before the call.")
            else:
                self.recorder.own(tensor, value)
                self.recorder.write(tensor, value)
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
        operands, options = self._operands(args, kwargs)
        result, _ = self._infer(op, args, kwargs)
        own = [item for item in leaves(result) if isinstance(item, Tensor) and all(item is not w for w in written)]
        node = self.recorder.emit(
            schemas.on_copies(op), operands, options, [Meta.of(tensor).dense() for tensor in (*own, *written)]
        )
        self.recorder.scope.effects.append(node)
        for tensor, value in zip(own, node.results, strict=False):
            self.recorder.own(tensor, value)
        return result, node.results[len(own) :]


def _counted(operands: list[Tensor], results: list[Any]) -> list[Any]:
    """The sizes of the tensor whose data decides how large the op's result is, if it does."""
    masks = [operand for operand in operands if operand.dtype is torch.bool]
    return list((masks or operands)[0].shape) if operands and isinstance(next(iter(results), None), Tensor) else []


def _is_same_view(first: Tensor, second: Any) -> bool:
    if not isinstance(second, Tensor) or private.storage_identity(first) != private.storage_identity(second):
        return False
    kinds = [(item.dtype, item.is_conj(), item.is_neg()) for item in (first, second)]
    extents = [(*item.shape, *item.stride(), item.storage_offset()) for item in (first, second)]
    return kinds[0] == kinds[1] and same_extents(*extents)


def _full(meta: Meta, fill: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    return aten.full.default, (list(meta.shape), fill), {"dtype": meta.dtype, "device": meta.device}
