"""Real tensors become inputs of the trace: with which sizes symbolic, and under which guards."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kcompile import limits
from kcompile.errors import Error, message
from kcompile.python import counts
from kcompile.python.guards import Origin, Place
from kcompile.python.history import Boldness, extent_key
from kcompile.python.world import World
from kcompile.specs import Spec
from kcompile.trace import private, sparse
from kcompile.trace.devices import Target, traced
from kcompile.trace.graph import Constant, Graph, Meta, contiguous_strides
from kcompile.trace.overlap import span
from kcompile.trace.patterns import Together
from kcompile.trace.recorder import Recorder, requires_grad
from kcompile.trace.storages import Input
from kcompile.trace.symbols import SYMBOLIC, Printer

_NAMED_SIZE_HINT = 4096  # named sizes of specs count up from here: large enough to be scheduled as real work
_SHORT = 4  # a trailing dimension up to this, as of a point or a quaternion, is not expected to change


@dataclass(eq=False)
class Lifted:
    """An input of the trace and where each call finds it."""

    place: Place
    real: Tensor | None  # None for a spec
    entry: Input
    required_grad: bool
    gradient: Any = ...  # the traced `.grad` that it began with, once the function has looked
    spec: Spec | None = None


class Inputs:
    def __init__(
        self, recorder: Recorder, world: World, target: Target, is_dynamic: bool, shared: list[set[str]]
    ) -> None:
        """The tensors at the paths of a group in `shared` are traced as views of one input: all their memory."""
        self.recorder, self.world, self.target = recorder, world, target
        self.guards, self.history, self.is_dynamic, self.shared = world.guards, world.history, is_dynamic, shared
        self.lifted: list[Lifted] = []
        self.views: list[tuple[Place, Tensor, Tensor, Lifted]] = []  # place, real, traced, whole storage
        self.has_subclasses = False
        self.is_transformed = private.transforms_active()
        self._traced: dict[int, tuple[Tensor, Tensor]] = {}
        self._sizes: dict[Any, Any] = {}
        self._checks: list[tuple[Place, Tensor, Meta]] = []
        self._hints = itertools.count(_NAMED_SIZE_HINT, 64)

    def lift(self, real: Tensor) -> Tensor:
        if isinstance(real, sparse.Sparse):
            return real
        if id(real) not in self._traced:
            scope, self.recorder.scope = self.recorder.scope, self.recorder.root
            try:
                with private.without_torch_function():
                    self._traced[id(real)] = real, self._lift(real)
            finally:
                self.recorder.scope = scope
        return self._traced[id(real)][1]

    def lift_if_possible(self, real: Tensor) -> Tensor:
        """A tensor that cannot be compiled is refused only when an op takes it."""
        with private.without_torch_function():
            return real if self._problem(real) else self.lift(real)

    def of(self, tensor: Tensor) -> Lifted | None:
        return next((item for item in self.lifted if item.entry.tensor is tensor), None)

    def _lift(self, real: Tensor) -> Tensor:
        constant, shadow = self.guards.constant, self.world.shadow(real) or self.world.pinned(real, "a tensor")
        place = shadow.place
        self.has_subclasses |= type(real) not in (Tensor, torch.nn.Parameter)
        if problem := self._problem(real):
            raise self.recorder.refusal(f"{place.path} {problem[0]}", *problem[1:])
        if not private.is_transformed(real) and real.layout == torch.strided and _lacks_memory(real):
            what = f"{place.path} has no memory for its elements: its storage has been freed or resized"
            raise Error(message(what, self.recorder.line()))
        if real.layout != torch.strided:
            return self._lift_sparse(real, place)
        if self.recorder.root.closed:
            self.world.pin(shadow)
            return self.recorder.emit_traced(Constant(real.detach()), (), {}, [Meta.of(real)])[1][0]
        meta = self._meta(real, place)
        group = next((group for group in self.shared if place.path in group), None)
        if group is not None:
            return self._view_of_storage(real, place, meta, group)
        if is_lazy_view(real):
            place = replace(place, expression=f"{constant(_resolved)}({place.expression})")
        return self._add(place, real, meta).entry.tensor

    def _lift_sparse(self, real: Tensor, place: Place) -> Tensor:
        """Its dense parts are the inputs."""
        guards = self.guards
        with private.on_real_tensors():
            form, parts = sparse.split(real)
        assert form is not None
        if self.recorder.root.closed:
            raise self.recorder.refusal(f"{place.path} is sparse, and only the backward pass reads it")
        pair = guards.let(replace(place, expression=f"{guards.constant(sparse.split)}({place.expression})")).expression
        guards.expect(f"{pair}[0] == {guards.constant(form)}", f"the layout of {place.path} changed")
        places = [
            Place(path, f"{pair}[1][{k}]", place.origin)
            for k, path in enumerate(sparse.part_names(place.path, real.layout))
        ]
        lifted = [self._add(at, part, self._meta(part, at)) for at, part in zip(places, parts, strict=True)]
        return sparse.stand_in(form, [item.entry.tensor for item in lifted])

    def _problem(self, real: Tensor) -> tuple[str, ...]:
        if torch.nn.parameter.is_lazy(real):
            return "has no sizes yet", "Call a lazy module once before compiling it."
        problems = {
            f"a {type(real).__name__}, a subclass of Tensor that changes what ops do": private.overrides_ops(
                type(real)
            ),
            "nested or quantized": real.is_nested or real.is_quantized,
            f"of layout {real.layout}": real.layout not in (torch.strided, *sparse.LAYOUTS),
            f"of more than {limits.RANK} dimensions": not real.is_nested and real.dim() > limits.RANK,
        }
        return tuple(f"is {text}, which cannot be compiled" for text, is_present in problems.items() if is_present)[:1]

    def _add(self, place: Place, real: Tensor | None, meta: Meta, needs_grad: bool = False) -> Lifted:
        is_leaf = real is None or (real.is_leaf and not self.is_transformed)
        if real is not None:
            # A batched tensor does not show whether its batch needs a gradient, so no guard could tell.
            needs_grad = requires_grad(real) or (private.is_transformed(real) and real.is_floating_point())
        entry = self.recorder.add_input(meta, needs_grad, writable=not is_leaf)
        entry.value.name = place.path
        if real is not None and place.origin is Origin.STATE and not needs_grad and not self.is_transformed:
            self.recorder.patterns.offer(entry.value, real, functools.partial(self.history.note, (place.path, "zeros")))
        self.lifted.append(Lifted(place, real, entry, needs_grad))
        return self.lifted[-1]

    # ---- sizes

    def _meta(self, real: Tensor, place: Place) -> Meta:
        key = (place.path, real.dim())
        shape = tuple(self._size(real, place, dim) for dim in range(real.dim()))
        meta = Meta(real.dtype, shape, self._strides(real, shape, key), self.target.of_argument(real.device))
        self._checks.append((place, real, meta))
        return meta.dense() if private.is_transformed(real) else meta

    def _size(self, real: Tensor, place: Place, dim: int) -> Any:
        value, name = real.size(dim), extent_key(place.path, real.dim(), "size", dim)
        if value in (self.history.counts or ()) and self._may_count(real, place, dim):
            self.history.presume(name, str(value))
        values = self.history.note(name, value)
        if not (self.is_dynamic and value > 1 and (values or self._is_likely_to_change(real, place, dim))):
            return value
        # Sizes that have always been equal share a symbol, until that has cost a compilation.
        key = values if values and self.history.boldness is Boldness.NONE else (place.expression, dim)
        if key not in self._sizes:
            self._sizes[key] = self.recorder.symbols.size(value)
            self.world.paths[self._sizes[key].node.expr] = f"{place.path}.size({dim})"
        return self._sizes[key]

    @staticmethod
    def _may_count(real: Tensor, place: Place, dim: int) -> bool:
        is_parameter = isinstance(real, torch.nn.Parameter)
        return place.origin is not Origin.STATE and not is_parameter and (dim == 0 or not real.is_floating_point())

    def foresee(self) -> None:
        """Starts the trace again if it has shown that some sizes of the arguments are likely to change."""
        if self.history.counts is not None or not self.is_dynamic or self.is_transformed:
            return
        found = counts.counts_in(self.recorder)
        reals = [(item.real, item.place) for item in self.lifted if item.real is not None]
        with private.without_torch_function():
            sizes = [
                size for real, at in reals for dim, size in enumerate(real.shape) if self._may_count(real, at, dim)
            ]
        if not found.isdisjoint(sizes):
            self.history.counts = found
            raise counts.Foreseen

    def _is_likely_to_change(self, real: Tensor, place: Place, dim: int) -> bool:
        if id(real) in self.world.varying:
            return dim in self.world.varying[id(real)]
        boldness = [Boldness.NONE, self.history.boldness, Boldness.ALL][place.origin]
        return may_change(real, dim, boldness)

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
                self._sizes[item] = self.recorder.symbols.size(self.history.typical.get(item) or next(self._hints))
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
        lifted = self._add(place, None, meta, spec.requires_grad)
        lifted.spec = spec
        return lifted.entry.tensor

    # ---- shared memory

    def _view_of_storage(self, real: Tensor, place: Place, meta: Meta, group: set[str]) -> Tensor:
        guards, variable = self.guards, place.expression
        whole = next((whole for other, _, _, whole in self.views if other.path in group), None)
        if whole is None:
            with private.on_real_tensors():
                memory = _whole_storage(real)
            inner = guards.let(Place(f"the memory of {place.path}", f"{guards.constant(_whole_storage)}({variable})"))
            whole = self._add(inner, memory, self._meta(memory, inner))
            self.recorder.whole_storages.add(whole.entry.storage)
        assert whole.real is not None
        if not _is_view_of(real, whole.real):
            raise self.recorder.refusal(
                f"{place.path} overlaps {whole.place.path}, which is written to, but is not a plain view of it",
                "Clone one of them before the call.",
            )
        is_view = f"{guards.constant(_is_view_of)}({variable}, {whole.place.expression})"
        guards.expect(is_view, f"{place.path} no longer shares {whole.place.path}")
        position = place.inner(".storage_offset()", f"{variable}.storage_offset()")
        offset: Any = real.storage_offset()
        if self.history.note((place.path, "offset"), offset) and self.is_dynamic:
            offset = self.recorder.symbols.number(offset)
            private.require(offset >= 0)
            guards.let(position, str(offset.node.expr))
        else:
            guards.expect_value(f"{{}} == {offset}", position, offset)
        with torch.enable_grad():
            view = whole.entry.tensor.as_strided(meta.shape, meta.strides, offset)
        self.views.append((place, real, view, whole))
        return view

    # ---- `.grad`

    def expose_gradient(self, item: Lifted) -> None:
        if item.gradient is ... and item.real is not None:
            with private.without_torch_function():
                place = item.place.inner(".grad", f"{item.place.expression}.grad")
                item.gradient = item.entry.tensor.grad = self.world.read(item.real.grad, place)

    # ---- guards

    def guard(self, graph: Graph | None) -> None:
        """Checks the tensors, and gives the size symbols their values. Call it outside the trace."""
        guards, constant, printer = self.guards, self.guards.constant, Printer(self.recorder.symbols)
        for shadow in self.world.shadows.values():
            if isinstance(shadow.object, Tensor) and id(shadow.object) not in self._traced:
                guards.expect_value(f"type({{}}) is {constant(type(shadow.object))}", shadow.place, shadow.object)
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
        expected = [(place, _facts(real, known(meta.shape), known(meta.strides))) for place, real, meta in self._checks]
        guards.expect(f"{constant(guard.check)}({tensors})", functools.partial(_difference, expected))
        bound: set[Any] = set()
        comparisons = []
        for place, _, meta in self._checks:
            for field, name, extents in ((".shape", "size", meta.shape), (".stride()", "stride", meta.strides)):
                symbolic = [(dim, item) for dim, item in enumerate(extents) if isinstance(item, SYMBOLIC)]
                found = symbolic and guards.let(place.inner(field, place.expression + field)).expression
                for dim, extent in symbolic:
                    at, symbol = place.inner(f".{name}({dim})", f"{found}[{dim}]"), extent.node._expr
                    if symbol.is_Symbol and symbol not in bound:
                        bound.add(symbol)
                        guards.let(at, str(symbol))
                    else:
                        comparisons.append((at, symbol))
        for at, size in comparisons:
            guards.expect(
                f"{at.expression} == {printer.doprint(size)}", f"the size {at.path} is no longer {self.spelled(size)}"
            )
        patterns, on_gpus = self.recorder.patterns.close(), dict[torch.device, list[Any]]()
        for item in self.lifted if graph is not None else ():
            meta, variable = item.entry.value.meta, item.place.expression
            is_read = graph.uses(item.entry.value) or item.entry.value in patterns  # type: ignore[union-attr]
            if is_read and not self.is_transformed and all(size != 0 for size in meta.shape):
                span = printer.number(1 + sum((a - 1) * b for a, b in zip(meta.shape, meta.strides, strict=True)))
                needed = f"({variable}.storage_offset() + {span}) * {meta.dtype.itemsize}"
                guards.expect(
                    f"{variable}.untyped_storage().nbytes() >= {needed}", f"{item.place.path} lost its memory"
                )
            if (pattern := patterns.get(item.entry.value)) and pattern.device.type != "cpu":
                on_gpus.setdefault(pattern.device, []).append((pattern, variable, item.place.path))
            elif pattern:
                guards.expect(f"{constant(pattern.holds_for)}({variable})", f"a zero of {item.place.path} changed")
        for kept, variables, paths in (zip(*entries, strict=True) for entries in on_gpus.values()):
            hold = constant(Together(kept).hold_for)
            guards.expect(f"{hold}({', '.join(variables)})", f"a zero of {' or '.join(paths)} changed")

    def spelled(self, expression: Any) -> str:
        """A size or a condition, as the user would write it."""
        return Printer(self.recorder.symbols, lambda symbol: self.world.paths.get(symbol, "a stride")).doprint(
            expression
        )


def may_change(real: Tensor, dim: int, boldness: Boldness = Boldness.ALL) -> bool:
    if dim == 0 or not (real.is_floating_point() or real.is_complex()):
        return boldness >= Boldness.COUNTS
    return boldness is Boldness.ALL and real.size(dim) > _SHORT


def _facts(real: Tensor, shape: Any, strides: Any) -> dict[str, Any]:
    facts = {name: getattr(real, name) for name in ("dtype", "device", "layout", "requires_grad")}
    return {"class": type(real).__name__, **facts, "size": shape, "stride": strides}


def _difference(expected: list[tuple[Place, dict[str, Any]]], evaluate: Callable[[str], Any]) -> str:
    """Why the guard on the tensors has failed. Sizes that are symbols are None, and match any."""
    for place, facts in expected:
        if not isinstance(real := evaluate(place.expression), Tensor):
            return f"{place.path} is no longer a tensor"
        for name, now in _facts(real, list(real.shape), real.layout == torch.strided and list(real.stride())).items():
            before = facts[name]
            if isinstance(before, list) and len(before) == len(now):
                before = [new if old is None else old for old, new in zip(before, now, strict=True)]
            if before != now:
                return f"the {name} of {place.path} changed from {before} to {now}"
    return "two tensors are now one, or one is of another kind, as in inference mode"


def _lacks_memory(tensor: Tensor) -> bool:
    if not tensor.numel() or tensor.is_meta or is_lazy_view(tensor):
        return False
    return tensor.untyped_storage().nbytes() < (tensor.storage_offset() + span(tensor)) * tensor.itemsize


def is_lazy_view(tensor: Tensor) -> bool:
    """Whether the memory holds other values than the tensor does."""
    return tensor.is_conj() or tensor.is_neg() or private.is_zero_tensor(tensor)


def _resolved(tensor: Tensor) -> Tensor:
    """The same values at the same strides, in memory."""
    if private.is_zero_tensor(tensor):
        return tensor.new_zeros(span(tensor)).as_strided(tensor.shape, tensor.stride())
    flat = tensor.as_strided((span(tensor) if tensor.numel() else 0,), (1,))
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
