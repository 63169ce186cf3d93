"""Real tensors become inputs of the trace: with which sizes symbolic, and under which guards."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kcompile import limits
from kcompile.python.history import History, extent_key
from kcompile.python.watch import Watch
from kcompile.specs import Spec
from kcompile.trace import private, sparse
from kcompile.trace.devices import Target, traced
from kcompile.trace.generated import Place
from kcompile.trace.graph import Constant, Meta, contiguous_strides
from kcompile.trace.recorder import Recorder, requires_grad
from kcompile.trace.storages import Input
from kcompile.trace.symbols import SYMBOLIC, Printer

_NAMED_SIZE_HINT = 4096  # named sizes of specs count up from here: large enough to be scheduled as real work


@dataclass(eq=False)
class Lifted:
    """An input of the trace and where each call finds it."""

    place: Place
    real: Tensor | None  # None for a spec
    entry: Input
    required_grad: bool
    gradient: Any = ...  # the traced `.grad` that it began with, once the function has looked


class Inputs:
    watch: Watch

    def __init__(
        self, recorder: Recorder, history: History, target: Target, is_dynamic: bool, shared: list[set[str]]
    ) -> None:
        """The tensors at the paths of a group in `shared` are traced as views of one input: all their memory."""
        self.recorder, self.history, self.target = recorder, history, target
        self.is_dynamic, self.shared = is_dynamic, shared
        self.lifted: list[Lifted] = []
        self.views: list[tuple[Place, Tensor, Tensor, Lifted]] = []  # place, real, traced, whole storage
        self.is_transformed = private.transforms_active()
        self._traced: dict[int, tuple[Tensor, Tensor]] = {}
        self._sparse: list[tuple[Place, Tensor]] = []
        self._sizes: dict[Any, Any] = {}
        self._checks: list[tuple[Place, Tensor, Meta]] = []
        self._hints = itertools.count(_NAMED_SIZE_HINT, 64)

    def lift(self, real: Tensor) -> Tensor:
        if isinstance(real, sparse.Sparse):
            return real
        if id(real) not in self._traced:
            with private.without_torch_function():
                self._traced[id(real)] = real, self._lift(real)
        return self._traced[id(real)][1]

    def real_of(self, tensor: Tensor) -> Place | None:
        """The place of the real tensor that this one stands for."""
        places = [(item.place, item.entry.tensor) for item in self.lifted] + [(v[0], v[2]) for v in self.views]
        return next((place for place, stand_in in places + self._sparse if stand_in is tensor), None)

    def expect(self, tensor: Tensor, condition: str) -> None:
        """If the tensor is an input or stands in for one, guards a condition on it, in which `{}` is the tensor."""
        scope: Any = self.recorder.scope
        while scope is not None:
            tensor, scope = scope.outer_of(tensor), scope.parent
        if place := self.watch.tensors[id(tensor)][0] if id(tensor) in self.watch.tensors else self.real_of(tensor):
            self.watch.expect(condition.format(place.expression))

    def _lift(self, real: Tensor) -> Tensor:
        constant = self.watch.source.constant
        place = self.watch.tensors[id(real)][0] if id(real) in self.watch.tensors else Place("a tensor", constant(real))
        self._check_supported(real, place.path)
        if real.layout != torch.strided:
            return self._lift_sparse(real, place)
        if self.recorder.root.closed:
            self.watch.expect(f"{place.expression} is {constant(real)}")
            return self.recorder.emit_traced(Constant(real.detach()), (), {}, [Meta.of(real)])[1][0]
        meta = self._meta(real, place)
        group = next((group for group in self.shared if place.path in group), None)
        if group is not None:
            return self._view_of_storage(real, place, meta, group)
        if real.is_conj() or real.is_neg():
            place = replace(place, expression=f"{constant(_resolved)}({place.expression})")
        entry = self._add(place, real, meta).entry
        entry.tensor.__dict__.update(vars(real), _is_param=isinstance(real, torch.nn.Parameter))
        return entry.tensor

    def _lift_sparse(self, real: Tensor, place: Place) -> Tensor:
        """Its dense parts are the inputs."""
        source = self.watch.source
        with private.on_real_tensors():
            form, parts = sparse.split(real)
        assert form is not None
        if self.recorder.root.closed:
            raise self.recorder.refusal(f"{place.path} is sparse, and only the backward pass reads it")
        pair = source.variable(f"{source.constant(sparse.split)}({place.expression})")
        self.watch.expect(f"{pair}[0] == {source.constant(form)}")
        places = [Place(path, f"{pair}[1][{k}]") for k, path in enumerate(sparse.part_names(place.path, real.layout))]
        lifted = [self._add(at, part, self._meta(part, at)) for at, part in zip(places, parts, strict=True)]
        self._sparse.append((place, sparse.stand_in(form, [item.entry.tensor for item in lifted])))
        return self._sparse[-1][1]

    def _check_supported(self, real: Tensor, path: str) -> None:
        if torch.nn.parameter.is_lazy(real):
            raise self.recorder.refusal(f"{path} has no sizes yet", "Call a lazy module once before compiling it.")
        problems = {
            f"a {type(real).__name__}, a subclass of Tensor that changes what ops do": _overrides_ops(type(real)),
            "nested or quantized": real.is_nested or real.is_quantized,
            f"of layout {real.layout}": real.layout not in (torch.strided, *sparse.LAYOUTS),
            f"of more than {limits.RANK} dimensions": not real.is_nested and real.dim() > limits.RANK,
        }
        for problem in (problem for problem, is_present in problems.items() if is_present):
            raise self.recorder.refusal(f"{path} is {problem}, which cannot be compiled")

    def _add(self, place: Place, real: Tensor | None, meta: Meta, needs_grad: bool = False) -> Lifted:
        is_leaf = real is None or (real.is_leaf and not self.is_transformed)
        if real is not None:
            # A batched tensor does not show whether its batch needs a gradient, so no guard could tell.
            needs_grad = requires_grad(real) or (private.is_transformed(real) and real.is_floating_point())
        entry = self.recorder.add_input(meta, needs_grad, writable=not is_leaf)
        entry.value.name = place.path
        self.lifted.append(Lifted(place, real, entry, needs_grad))
        return self.lifted[-1]

    # ---- sizes

    def _meta(self, real: Tensor, place: Place) -> Meta:
        key = (place.path, real.dim())
        shape = tuple(self._size(extent_key(*key, "size", dim), size) for dim, size in enumerate(real.shape))
        meta = Meta(real.dtype, shape, self._strides(real, shape, key), self.target.of_argument(real.device))
        self._checks.append((place, real, meta))
        return meta.dense() if private.is_transformed(real) else meta

    def _size(self, key: Any, value: int) -> Any:
        values = self.history.note(key, value)
        if not (values and self.is_dynamic and value > 1):
            return value
        if values not in self._sizes:
            self._sizes[values] = self.recorder.symbols.size(value)
        return self._sizes[values]

    def _strides(self, real: Tensor, shape: tuple[Any, ...], key: tuple[str, int]) -> tuple[Any, ...]:
        """Where a dimension steps over all of another, its stride is a product. Any other stride is its own number."""
        strides: list[Any] = list(real.stride())
        products: dict[int, Any] = {1: 1}
        for dim in sorted(range(real.dim()), key=lambda dim: (real.stride(dim), real.size(dim) != 1, -dim)):
            stride = real.stride(dim)
            own = self.history.note(extent_key(*key, "stride", dim), stride)
            if stride in products:
                strides[dim] = products[stride]
            elif own and self.is_dynamic and stride > 1:
                strides[dim] = self.recorder.symbols.size(stride)
            if stride and real.size(dim) > 1:
                products[stride * real.size(dim)] = strides[dim] * shape[dim]
        return tuple(strides)

    def from_spec(self, spec: Spec, place: Place) -> Tensor:
        def size(item: int | str) -> Any:
            if isinstance(item, str) and item not in self._sizes:
                self._sizes[item] = self.recorder.symbols.size(next(self._hints))
                self.recorder.symbols.names[self._sizes[item].node.expr] = item
            return self._sizes[item] if isinstance(item, str) else item

        if len(spec.sizes) > limits.RANK:
            raise self.recorder.refusal(f"{place.path} has a rank that cannot be compiled")
        shape = tuple(map(size, spec.sizes))
        strides = contiguous_strides(shape) if spec.strides is None else tuple(map(size, spec.strides))
        device = traced(spec.device) if spec.device else self.target.of_argument(torch.device("cpu"))
        if spec.layout != torch.strided:
            count = self.recorder.symbols.size(next(self._hints))
            parts = []
            for path, dtype, sizes in sparse.described_parts(place.path, spec.layout, spec.dtype, shape, count):
                part = Meta(dtype, sizes, contiguous_strides(sizes), device)
                needs_grad = spec.requires_grad and dtype.is_floating_point
                parts.append(self._add(replace(place, path=path), None, part, needs_grad).entry.tensor)
            return sparse.stand_in(sparse.Form(spec.layout, True), parts)
        meta = Meta(spec.dtype, shape, strides, device)
        return self._add(place, None, meta, spec.requires_grad).entry.tensor

    # ---- shared memory

    def _view_of_storage(self, real: Tensor, place: Place, meta: Meta, group: set[str]) -> Tensor:
        source, variable = self.watch.source, place.expression
        whole = next((whole for other, _, _, whole in self.views if other.path in group), None)
        if whole is None:
            with private.on_real_tensors():
                memory = _whole_storage(real)
            inner = Place(
                f"the memory of {place.path}", source.variable(f"{source.constant(_whole_storage)}({variable})")
            )
            whole = self._add(inner, memory, self._meta(memory, inner))
            self.recorder.whole_storages.add(whole.entry.storage)
        assert whole.real is not None
        if not _is_view_of(real, whole.real):
            raise self.recorder.refusal(
                f"{place.path} overlaps {whole.place.path}, which is written to, but is not a plain view of it",
                "Clone one of them before the call.",
            )
        self.watch.expect(f"{source.constant(_is_view_of)}({variable}, {whole.place.expression})")
        offset: Any = real.storage_offset()
        if self.history.note((place.path, "offset"), offset) and self.is_dynamic:
            offset = self.recorder.symbols.number(offset)
            torch._check(offset >= 0)
            source.lines.append(f"{offset.node.expr} = {variable}.storage_offset()")
        else:
            self.watch.expect(f"{variable}.storage_offset() == {offset}")
        with torch.enable_grad():
            view = whole.entry.tensor.as_strided(meta.shape, meta.strides, offset)
        self.views.append((place, real, view, whole))
        return view

    # ---- `.grad`

    def expose_gradient(self, tensor: Tensor) -> None:
        item = next((item for item in self.lifted if item.entry.tensor is tensor), None)
        if item is None or item.gradient is not ... or item.real is None:
            return
        with private.without_torch_function():
            if not item.real.is_leaf:
                raise self.recorder.refusal(
                    f"this needs the gradient of {item.place.path}, whose history lies outside the compiled function",
                    "Call backward() outside, on what the function returns.",
                )
            gradient = item.real.grad
            self.watch.expect(f"{item.place.expression}.is_leaf")
            self.watch.visit(gradient, Place(f"{item.place.path}.grad", f"{item.place.expression}.grad"))
            item.gradient = tensor.grad = None if gradient is None else self.lift(gradient)

    def expose_all_gradients(self) -> None:
        for item in list(self.lifted):
            if item.required_grad:
                self.expose_gradient(item.entry.tensor)

    # ---- guards

    def guards(self) -> Iterator[str]:
        """The lines that check the tensors and give the size symbols their values. Call it outside the trace."""
        constant, printer = self.watch.source.constant, Printer(self.recorder.symbols)
        for place, real in self.watch.tensors.values():
            if id(real) not in self._traced:
                yield f"if type({place.expression}) is not {constant(type(real))}: return MISS"
        if not self._checks:
            return

        def known(extents: tuple[Any, ...]) -> Any:
            return [None if isinstance(extent, SYMBOLIC) else extent for extent in extents]

        guard = private.TensorGuards(
            *(real for _, real, _ in self._checks),
            dynamic_dims_sizes=[known(meta.shape) for _, _, meta in self._checks],
            dynamic_dims_strides=[known(meta.strides) for _, _, meta in self._checks],
        )
        tensors = ", ".join(place.expression for place, _, _ in self._checks)
        yield f"if not {constant(guard.check)}({tensors}): return MISS"
        bound: set[Any] = set()
        comparisons: list[str] = []
        for place, _, meta in self._checks:
            for field, extents in ((".shape", meta.shape), (".stride()", meta.strides)):
                symbolic = [(dim, item) for dim, item in enumerate(extents) if isinstance(item, SYMBOLIC)]
                if symbolic:
                    yield f"extents = {place.expression}{field}"
                for dim, extent in symbolic:
                    symbol = extent.node._expr
                    name = str(symbol) if symbol.is_Symbol and symbol not in bound else f"extent{len(comparisons)}"
                    yield f"{name} = extents[{dim}]"
                    if name != str(symbol):
                        comparisons.append(f"if {name} != {printer.doprint(symbol)}: return MISS")
                    bound.add(symbol)
        yield from comparisons


def _overrides_ops(kind: type) -> bool:
    return any(
        "__torch_dispatch__" in vars(base) or "__torch_function__" in vars(base)
        for base in kind.__mro__
        if base not in torch.nn.Parameter.__mro__
    )


def _resolved(tensor: Tensor) -> Tensor:
    """The same values at the same strides, without a lazy conjugation or negation."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.as_strided((span if tensor.numel() else 0,), (1,))
    return flat.resolve_conj().resolve_neg().as_strided(tensor.shape, tensor.stride())


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None or tensor._base.dtype != tensor.dtype else tensor._base


def _whole_storage(tensor: Tensor) -> Tensor:
    source = _base(tensor) if tensor.requires_grad and _base(tensor).requires_grad else tensor
    return source.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def _is_view_of(tensor: Tensor, whole: Tensor) -> bool:
    """Whether `whole.as_strided` gives the tensor's values, and its gradient too."""
    if private.storage_identity(tensor) != private.storage_identity(whole) or tensor.dtype != whole.dtype:
        return False
    is_on_tape = torch.is_grad_enabled() and (tensor.requires_grad or whole.requires_grad)
    return not is_on_tape or (_base(tensor) is _base(whole) and tensor.requires_grad == whole.requires_grad)
