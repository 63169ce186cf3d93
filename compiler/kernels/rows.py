"""Short rows of tensors as small vectors and matrices, and the variables that hold those.

`x[i]` is a part of its tensor, as in torch, until it is computed with: then its elements are read.
"""

from __future__ import annotations

import ast
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy
import torch
from xdsl.ir import Block, SSAValue

from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, TensorType
from kcompile.kernels import formulas, library, matrices, values
from kcompile.kernels.expressions import Method
from kcompile.kernels.matrices import Matrix
from kcompile.kernels.memory import View
from kcompile.kernels.paths import Local, either
from kcompile.kernels.tensors import TensorInterpreter
from kcompile.kernels.values import Refusal, Scalar, truth
from kcompile.nests import build
from kcompile.nests.nest import Nest, Result, Update
from kcompile.nests.scalars import FALSE, TRUE
from kcompile.nests.writer import write_nest

_IN_A_TENSOR = frozenset(["a tensor"])
# On a whole tensor these are meant for any length, which a kernel would have to compile anew.
_REDUCTIONS = ("sum", "prod", "any", "all", "amax", "amin")
_ELEMENTWISE = {abs, *(function for function in library.BY_FUNCTION if library.takes_tensors(function))}


class NeedsValues(Exception):
    """Paths give a variable different rows, so it must hold their elements. The argument names it, for `as_values`."""


def _is_array(value: Any) -> bool:
    return isinstance(value, Matrix) or (isinstance(value, View) and bool(value.shape))


def _short(shape: Sequence[Size]) -> list[int] | None:
    """The shape, if it is one that a small matrix can have."""
    known = [size for size in shape if isinstance(size, int)]
    return known if len(known) == len(shape) and 0 < math.prod(known) <= matrices.LARGEST else None


def _is_short(view: View) -> bool:
    return _short(view.shape) is not None


def _matrices_in(value: Any) -> Iterator[Matrix]:
    if isinstance(value, tuple):
        yield from itertools.chain.from_iterable(map(_matrices_in, value))
    elif isinstance(value, Matrix):
        yield value


class RowInterpreter(TensorInterpreter):
    def __init__(self, block: Block, device: str, as_values: set[object]) -> None:
        super().__init__(block, device)
        self.as_values = as_values

    # ---- reading and writing rows

    def _places(self, view: View) -> tuple[list[int], Iterator[tuple[int, ...]]]:
        if (shape := _short(view.shape)) is None:
            raise Refusal(
                f"{view.buffer.name} needs more subscripts: a kernel computes on elements, and on rows of 1 to "
                f"{matrices.LARGEST} of them",
                "Write a loop.",
            )
        return shape, numpy.ndindex(*shape)

    def value_of(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.value_of, value))
        if not isinstance(value, View):
            return value
        shape, places = self._places(value)
        read = Matrix.of([self.subscript(value, place) for place in places], shape)
        return replace(read, origins=_IN_A_TENSOR) if shape else read

    def _chosen(self, value: Any) -> Any:
        """A value that is to meet others in a select."""
        if isinstance(value, View) and value.shape and _is_short(value):
            return self.value_of(value)
        return tuple(map(self._chosen, value)) if isinstance(value, tuple) else value

    def held(self, name: str, value: Any) -> Any:
        return self._chosen(value) if (self.frames[-1].definition, name) in self.as_values else value

    def conflicted(self, name: str) -> None:
        if (variable := (self.frames[-1].definition, name)) not in self.as_values:
            raise NeedsValues(variable)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = truth(self.evaluate(node.test))
        kept: Callable[[Any], Any] = (lambda value: value) if condition in (TRUE, FALSE) else self._chosen
        return self.branch(condition, lambda: kept(self.evaluate(node.body)), lambda: kept(self.evaluate(node.orelse)))

    def _write(self, view: View, value: Any, combiner: str) -> None:
        if not view.shape:
            return super()._write(view, value, combiner)
        shape, places = self._places(view)
        for place, part in zip(places, matrices.spread(self.value_of(value), shape), strict=True):
            super()._write(self._narrowed(view, place), part, combiner)
        return None

    def _overwrite(self, view: View, source: Any) -> View:
        is_row = view.leading or isinstance(source, Matrix) or (isinstance(source, View) and source.leading)
        if not is_row:
            return super()._overwrite(view, source)
        self._write(view, source, "set")
        return view

    def _clone(self, view: View) -> Any:
        if view.leading or (any(self.independent.values()) and _is_short(view)):
            return self._applied(matrices.METHODS["clone"], view)
        return super()._clone(view)

    def _new_tensor(self, type: TensorType, fill: Any, is_typed: bool) -> Any:
        """A short one that the iterations of a `prange` make is a variable of theirs."""
        if not any(self.independent.values()) or not (shape := _short(type.shape)):
            return super()._new_tensor(type, fill, is_typed)
        fill = _typed(fill, type.dtype) if is_typed or not type.dtype.is_float else values.as_float(fill)
        return Matrix.of([fill] * math.prod(shape), shape)

    def stored(self, matrix: Matrix) -> SSAValue:
        nodes, _ = values.promoted(*matrix.parts)
        updates = [Update((), place, node) for place, node in zip(numpy.ndindex(matrix.shape), nodes, strict=True)]
        type = TensorType.of(nodes[0].dtype, matrix.shape, self.device)
        return self.emit(write_nest(Nest([Result(type, updates)])))[0]

    # ---- operations

    def iterated(self, iterable: Any) -> Any:
        return (
            tuple(map(iterable.view, iterable.elements)) if isinstance(iterable, Matrix) else super().iterated(iterable)
        )

    def subscript(self, container: Any, key: Any) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        if isinstance(container, View):
            leading = tuple(itertools.takewhile(values.is_number, keys))
            row, rest = self._narrowed(container, leading), keys[len(leading) :]
            if _is_short(row) and any(item != slice(None) for item in rest):
                return self.subscript(self.value_of(row), rest)
        if not isinstance(container, Matrix):
            return super().subscript(container, key)
        dim = next((dim for dim, item in enumerate(keys) if isinstance(item, Scalar)), None)
        if dim is None:
            return container.view(_picked(container.elements, keys))
        if dim >= len(container.shape) or any(item is None for item in keys):
            raise Refusal(f"these subscripts do not fit sizes {list(container.shape)}")
        count = container.shape[dim]
        choices = tuple(self.subscript(container, (*keys[:dim], at, *keys[dim + 1 :])) for at in range(count))
        return super().subscript(choices, keys[dim])

    def attribute(self, owner: Any, name: str) -> Any:
        if not _is_array(owner):
            return super().attribute(owner, name)
        is_view = isinstance(owner, View)
        if is_view and name == "new_tensor":
            dtype = self.attribute(owner, "dtype")
            return Method(functools.partial(self._applied, matrices.METHODS["clone"], dtype=dtype))
        if is_view and (name == "clone" or not _is_short(owner) or (name in _REDUCTIONS and not owner.leading)):
            return super().attribute(owner, name)
        if name in ("T", "mT"):
            return matrices.METHODS["t"](self, self.value_of(owner))
        if name in matrices.METHODS:
            return Method(functools.partial(self._applied, matrices.METHODS[name], owner))
        if name in library.METHODS and name != "item":
            return Method(functools.partial(self._on_each, library.METHODS[name], owner))
        return owner.shape if name == "shape" and not is_view else super().attribute(owner, name)

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if function in matrices.FUNCTIONS:
            applied = functools.partial(self._applied, matrices.FUNCTIONS[function])
        elif function in _ELEMENTWISE and any(map(_is_array, (*args, *kwargs.values()))):
            applied = functools.partial(self._on_each, library.BY_FUNCTION[function])
        elif function in (torch.zeros_like, torch.ones_like) and args and isinstance(args[0], Matrix):
            fill = int(function is torch.ones_like)
            return matrices.each(lambda x: values.computed(lambda _, new: new, x, fill), args[0])
        else:
            return super().call(function, args, kwargs)
        return super().call(Method(applied, function.__name__), args, kwargs)

    def _applied(self, function: Callable[..., Any], *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
        """A small matrix has no device, so that is not looked at."""
        kwargs.pop("device", None)
        result = function(self, *self.value_of(args), **kwargs)
        return matrices.each(lambda x: _typed(x, formulas.dtype_of(dtype)), result) if dtype else result

    def _on_each(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = {key: value for key, value in (*enumerate(args), *kwargs.items()) if value is not None}

        def one(*parts: Any) -> Any:
            own = dict(zip(given, map(values.scalar, parts) if len(parts) == 1 else parts, strict=True))
            return function(self, *map(own.get, range(len(args))), **{key: own.get(key) for key in kwargs})

        return matrices.each(one, *map(self.value_of, given.values()))

    # ---- changing a variable's matrix

    def assign(self, target: ast.expr, value: Any) -> None:
        subscripts: list[ast.expr] = []
        root = target
        while isinstance(root, ast.Subscript):
            subscripts.insert(0, root.slice)
            root = root.value
        if not subscripts or not isinstance(root, ast.Name) or not isinstance(old := self.lookup(root.id), Matrix):
            return super().assign(target, value)
        self._check_unshared(root.id, old)
        places: Any = Matrix.of(range(len(old.parts)), old.shape)
        for subscript in subscripts:
            places = self.subscript(places, self.evaluate(subscript))
        places, parts = matrices.elements_of(places), list(old.parts)
        for place, new in zip(places.flat, matrices.spread(self.value_of(value), places.shape), strict=True):
            for position, part in enumerate(parts):
                holds = truth(values.operate(self, ast.Eq, place, position))
                if holds is not FALSE:
                    kept = _like(new, part)
                    parts[position] = kept if holds is TRUE else either(holds, kept, part)
        self.path[self.local(root.id)] = old.with_parts(parts)
        return None

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name) and isinstance(old := self.lookup(node.target.id), Matrix):
            self._check_unshared(node.target.id, old)
        super().visit_AugAssign(node)

    def _check_unshared(self, name: str, matrix: Matrix) -> None:
        """In torch, whatever shares its memory would change with it."""
        sharing = [
            key.name
            for key, value in self.path.variables.items()
            if isinstance(key, Local) and key != self.local(name)
            if any(other.origins & matrix.origins for other in _matrices_in(value))
        ]
        for other in [*matrix.origins & _IN_A_TENSOR, *sharing]:
            raise Refusal(
                f"{name} is changed in place, but may share its elements with {other}",
                f"Take a .clone() first, or write {name} = {name} + ...",
            )


def _picked(elements: numpy.ndarray, keys: tuple[Any, ...]) -> Any:
    if not all(type(key) is int or key is None or (isinstance(key, slice) and _is_constant(key)) for key in keys):
        raise Refusal("a small vector or matrix takes integers and constant slices as subscripts")
    try:
        return elements[keys]
    except IndexError as error:
        raise Refusal(str(error)) from None


def _is_constant(part: slice) -> bool:
    return values.is_known((part.start, part.stop, part.step))


def _typed(value: Any, dtype: DType) -> Scalar:
    return Scalar.element(build.cast(values.scalar(value).node, dtype))


def _like(new: Any, old: Any) -> Any:
    """An element keeps its kind, as in a tensor."""
    return values.as_float(new) if values.is_float(old) else _typed(new, values.scalar(old).node.dtype)
