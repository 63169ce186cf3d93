"""Small vectors and matrices in the variables of a kernel. Each element is a number of its own, and so a register."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
import torch

from kcompile.kernels import library, values
from kcompile.kernels.values import Checker, Construct, Refusal, Scalar, truth
from kcompile.nests import build

LARGEST = 64
"""In elements. Each operation is written out for every one of them."""
# Cofactors take n! products, and lose accuracy where elimination would pivot.
_LARGEST_INVERSE = 4


@dataclass(frozen=True, eq=False)
class Matrix(Construct):
    """Of any rank above 0. It is never changed: assigning to an element gives its variable a new one."""

    DESCRIPTION = "a small vector or matrix"

    elements: numpy.ndarray
    origins: frozenset[object] = field(default_factory=lambda: frozenset([object()]))
    """The memory that it might lie in if it were a tensor. Two that share some would see each other's changes."""

    @staticmethod
    def of(parts: Sequence[Any], shape: Sequence[int]) -> Any:
        """A number, if the shape is empty."""
        if len(parts) > LARGEST or not parts:
            raise Refusal(f"a small vector or matrix has 1 to {LARGEST} elements, not {len(parts)}", "Write a loop.")
        for part in parts:
            values.scalar(part)
        return Matrix(numpy.array(parts, dtype=object).reshape(shape)) if shape else parts[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    @property
    def parts(self) -> tuple[Any, ...]:
        return tuple(self.elements.flat)

    def with_parts(self, parts: Sequence[Any]) -> Matrix:
        return replace(Matrix.of(parts, self.shape), origins=self.origins)

    def view(self, elements: Any) -> Any:
        """Some of its elements, rearranged."""
        return replace(self, elements=elements) if isinstance(elements, numpy.ndarray) else elements

    def operate(self, checker: Checker, kind: type[ast.AST], *operands: Any) -> Any:
        if kind is ast.MatMult:
            return _matmul(checker, *operands)
        if kind is ast.Not:
            truth(self)
        return each(functools.partial(values.operate, checker, kind), *operands)


def elements_of(value: Any) -> numpy.ndarray:
    """Of a matrix, a number, or nested tuples of those."""
    if isinstance(value, Matrix):
        return value.elements
    if not isinstance(value, tuple):
        values.scalar(value)
        return numpy.array(value, dtype=object)
    rows = list(map(elements_of, value))
    if len({row.shape for row in rows}) != 1:
        raise Refusal("the rows of a small matrix must have one length, which is not 0")
    return numpy.stack(rows)


def _new(elements: numpy.ndarray) -> Any:
    """Integers that stand beside floats become floats, as in one tensor."""
    parts = list(elements.flat)
    if values.is_float(*parts):
        parts = [values.as_float(part) if isinstance(part, Scalar) else float(part) for part in parts]
    return Matrix.of(parts, elements.shape)


def _spell(*shapes: Sequence[int]) -> str:
    return " and ".join(str(list(shape)) for shape in shapes)


def spread(value: Any, shape: Sequence[int]) -> list[Any]:
    """The elements of a value that is broadcast to this shape."""
    elements = elements_of(value)
    try:
        return list(numpy.broadcast_to(elements, shape).flat)
    except ValueError:
        raise Refusal(f"sizes {_spell(elements.shape)} do not broadcast to {_spell(shape)}") from None


def each(function: Callable[..., Any], *operands: Any) -> Any:
    """A function of numbers, applied to operands that broadcast."""
    shapes = [elements_of(operand).shape for operand in operands]
    try:
        shape = numpy.broadcast_shapes(*shapes)
    except ValueError:
        raise Refusal(f"sizes {_spell(*shapes)} do not broadcast") from None
    return Matrix.of(list(map(function, *(spread(operand, shape) for operand in operands))), shape)


# ---- linear algebra


def _sum(checker: Checker, terms: Any) -> Any:
    first, *rest = terms
    return functools.reduce(functools.partial(values.operate, checker, ast.Add), rest or [0], first)


def _times(checker: Checker, left: Any, right: Any) -> Any:
    return values.operate(checker, ast.Mult, left, right)


def _matmul(checker: Checker, left: Any, right: Any) -> Any:
    a, b = elements_of(left), elements_of(right)
    if not (0 < a.ndim < 3 and 0 < b.ndim < 3) or a.shape[-1] != b.shape[0]:
        raise Refusal(f"sizes {_spell(a.shape, b.shape)} cannot be multiplied")
    pairs = itertools.product(a.reshape(-1, len(b)), b.reshape(len(b), -1).T)
    sums = [_sum(checker, map(functools.partial(_times, checker), row, column)) for row, column in pairs]
    return Matrix.of(sums, (*a.shape[:-1], *b.shape[1:]))


def _vectors(name: str, *operands: Any) -> list[numpy.ndarray]:
    found = list(map(elements_of, operands))
    if any(elements.ndim != 1 for elements in found):
        raise Refusal(f"{name} takes vectors, not sizes {_spell(*(elements.shape for elements in found))}")
    return found


def _dot(checker: Checker, left: Any, right: Any) -> Any:
    _vectors("dot", left, right)
    return _matmul(checker, left, right)


def _outer(checker: Checker, left: Any, right: Any) -> Any:
    a, b = _vectors("outer", left, right)
    return Matrix.of([_times(checker, x, y) for x in a for y in b], (len(a), len(b)))


def _cross(checker: Checker, left: Any, right: Any, dim: int = -1) -> Any:
    a, b = _vectors("cross", left, right)
    if (len(a), len(b)) != (3, 3) or dim not in (0, -1):
        raise Refusal(f"cross takes vectors of 3 elements, not sizes {_spell(a.shape, b.shape)}")
    rows = numpy.stack([a, b])
    return Matrix.of([_expanded(checker, rows[:, [(k + 1) % 3, (k + 2) % 3]]) for k in range(3)], (3,))


def _norm(checker: Checker, value: Any) -> Scalar:
    """At zero its derivative is zero, as in torch."""
    square = _sum(checker, (_times(checker, part, part) for part in elements_of(value).flat))
    return values.on_floats(lambda x: build.select(build.apply("eq", x, 0), 0, build.apply("sqrt", x)), square)


def _square(name: str, value: Any, largest: int = _LARGEST_INVERSE) -> numpy.ndarray:
    elements = elements_of(value)
    if elements.ndim != 2 or len(set(elements.shape)) != 1 or len(elements) > largest:
        raise Refusal(f"{name} takes a square matrix of at most {largest} rows, not sizes {_spell(elements.shape)}")
    return elements


def _cofactor(checker: Checker, elements: numpy.ndarray, row: int, column: int) -> Any:
    minor = _expanded(checker, numpy.delete(numpy.delete(elements, row, 0), column, 1))
    return values.operate(checker, ast.USub, minor) if (row + column) % 2 else minor


def _expanded(checker: Checker, elements: numpy.ndarray) -> Any:
    """The determinant, along the first row."""
    if len(elements) < 2:
        return elements[0, 0] if len(elements) else 1
    return _sum(checker, (_times(checker, x, _cofactor(checker, elements, 0, k)) for k, x in enumerate(elements[0])))


def _inverse(checker: Checker, value: Any) -> Any:
    elements = _square("inverse", value)
    determinant, places = values.as_float(_expanded(checker, elements)), range(len(elements))
    node = checker.checked(determinant.node, truth(determinant), "linalg", "a small matrix is singular")
    scale = values.operate(checker, ast.Div, 1, replace(determinant, node=node))
    parts = [_times(checker, _cofactor(checker, elements, column, row), scale) for row in places for column in places]
    return Matrix.of(parts, elements.shape)


def _transposed(checker: Checker, value: Any, first: int = 0, second: int = -1) -> Any:
    if not isinstance(value, Matrix) or len(value.shape) > 2:
        raise Refusal("only a small vector or matrix can be transposed")
    return value.view(value.elements.swapaxes(first, second))


def _reducing(name: str) -> Callable[..., Any]:
    def reduce(checker: Checker, value: Any, dim: int | None = None) -> Any:
        elements = elements_of(value)
        elements = elements.ravel() if dim is None else numpy.moveaxis(elements, dim, -1)
        rows = elements.reshape(-1, elements.shape[-1])
        return Matrix.of([library.BY_NAME[name](checker, tuple(row)) for row in rows], elements.shape[:-1])

    return reduce


def _eye(checker: Checker, size: int) -> Any:
    if not isinstance(size, int):
        raise Refusal("the size of a small matrix must be constant")
    return Matrix.of([float(row == column) for row in range(min(size, LARGEST)) for column in range(size)], [size] * 2)


def _diagonal(checker: Checker, value: Any) -> Any:
    elements = elements_of(value)
    return _new(elements.diagonal() if elements.ndim == 2 else numpy.diag(_vectors("diag", value)[0]))


# Each takes the checker, then the arguments.
METHODS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("matmul", "mm", "mv"), _matmul),
    **dict.fromkeys(("t", "transpose"), _transposed),
    **{name: _reducing(name) for name in ("sum", "prod", "any", "all")},
    "amax": _reducing("max"),
    "amin": _reducing("min"),
    "dot": _dot,
    "outer": _outer,
    "cross": _cross,
    "norm": _norm,
    "det": lambda checker, value: _expanded(checker, _square("det", value)),
    "inverse": _inverse,
    "trace": lambda checker, value: _sum(checker, _square("trace", value, LARGEST).diagonal()),
    "diag": _diagonal,
    "clone": lambda checker, value: _new(elements_of(value)),
}

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, name): function for name, function in METHODS.items()},
    **{getattr(torch.linalg, name): METHODS[name] for name in ("matmul", "cross", "norm", "det")},
    torch.linalg.vector_norm: _norm,
    torch.linalg.inv: _inverse,
    torch.linalg.solve: lambda checker, matrix, right: _matmul(checker, _inverse(checker, matrix), right),
    torch.stack: lambda checker, rows, dim=0: _new(numpy.moveaxis(elements_of(rows), 0, dim)),
    torch.tensor: METHODS["clone"],
    torch.eye: _eye,
}
