"""A tensor as one formula over indices: the form that `elementwise` and `indexed` share.

result[target] = combination, over all values of the indices where the mask holds, of value
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcompile.dialects.types import DType
from kcompile.errors import Line
from kcompile.kernels.values import Scalar, computed_as
from kcompile.nests.scalars import TRUE, Carried, Node

Extent = Any  # an int or a torch.SymInt


class Subscript(NamedTuple):
    node: Node
    fits: bool = True
    """Whether it is known to be in range wherever its mask holds. Otherwise it is checked."""


class Access(NamedTuple):
    operand: int
    subscripts: tuple[Subscript, ...]
    mask: Node = TRUE


@dataclass(frozen=True, eq=False)
class Formula:
    """The nodes are built on placeholders, which the three mappings explain."""

    indices: Mapping[Node, tuple[Extent, Extent]]
    """The first value of each index, and how many it takes."""
    numbers: Mapping[Node, Any]
    accesses: Mapping[Node, Access]
    value: Node
    target: tuple[Subscript, ...]
    shape: tuple[Extent, ...]
    line: Line | None
    combiner: str = "add"
    mask: Node = TRUE
    start: int | None = None
    """The operand that a sum is added to."""

    def reading(self, operand: int, dtype: DType) -> tuple[Formula, Node]:
        """This formula, able to read a further operand where it writes its result; and that element."""
        element = Carried.new(dtype)
        return replace(self, accesses={**self.accesses, element: Access(operand, self.target, self.mask)}), element


class Terms:
    """Makes the placeholders of a formula that is being built."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: dict[Node, Any] = {}
        self._elements: dict[Access, Node] = {}

    @property
    def accesses(self) -> dict[Node, Access]:
        return {element: access for access, element in self._elements.items()}

    def element(self, tensor: Tensor, subscripts: Sequence[Subscript], mask: Node = TRUE) -> Node:
        access = Access(self.position(tensor), tuple(subscripts), mask)
        if access not in self._elements:
            self._elements[access] = Carried.new(computed_as(dtype_of(tensor)))
        return self._elements[access]

    def position(self, tensor: Tensor) -> int:
        if not any(tensor is known for known in self.tensors):
            self.tensors.append(tensor)
        return next(position for position, known in enumerate(self.tensors) if known is tensor)

    def number(self, value: Any) -> Any:
        """A number that may be one of the trace's symbols, as scalar code takes it."""
        dtype = _SYMBOL_DTYPES.get(type(value))
        if dtype is None:
            return value
        placeholder = Carried.new(dtype)
        self.numbers[placeholder] = value
        return Scalar(placeholder, weak=dtype.is_float)


_SYMBOL_DTYPES: dict[type, DType] = {torch.SymInt: DType.I64, torch.SymFloat: DType.F64, torch.SymBool: DType.BOOL}
_DTYPES = {getattr(torch, dtype.torch_name): dtype for dtype in DType}


def dtype_of(tensor: Tensor | torch.dtype) -> DType:
    return _DTYPES[tensor.dtype if isinstance(tensor, Tensor) else tensor]


def result_dtype(value: Scalar, operands: Sequence[Tensor]) -> torch.dtype:
    """What torch would give: the common dtype of the operands of the value's kind, where there are any."""
    dtype = value.node.dtype
    if dtype is DType.BOOL:
        return torch.bool
    alike = [x for x in operands if x.is_floating_point() == dtype.is_float and x.dtype != torch.bool]
    alike = [x for x in alike if x.dim()] or alike
    if alike:
        return functools.reduce(torch.promote_types, (x.dtype for x in alike))
    return torch.get_default_dtype() if dtype.is_float else torch.int64
