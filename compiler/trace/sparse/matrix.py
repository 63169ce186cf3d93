"""A sparse tensor as dense parts: taking a real one apart, standing in for it, and putting one together."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcompile.trace import private

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
_INDEX_NAMES = {COO: ("_indices",), CSR: ("crow_indices", "col_indices"), CSC: ("ccol_indices", "row_indices")}
LAYOUTS = tuple(_INDEX_NAMES)


@dataclass(frozen=True, eq=False)
class Matrix:
    """`indices` are those of COO, or the pointers and then the plain indices. Only COO may have any rank."""

    layout: torch.layout
    shape: tuple[Any, ...]
    values: Tensor
    indices: tuple[Tensor, ...]
    is_sorted: bool = True
    """Whether the entries are in order, and none has the coordinates of another."""
    is_coalesced: bool = True
    """What eager would say. The sort that makes it true waits until something looks at the entries."""
    sortings: dict[Any, Any] = field(default_factory=dict, kw_only=True)
    """How its indices sort, by scope. Copies share this, so that indices and values have one sort and one length."""

    @property
    def sparse_dim(self) -> int:
        return len(self.shape) - (self.values.dim() - 1)

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def nnz(self) -> Any:
        return self.values.size(0)

    def holding(self, values: Tensor) -> Matrix:
        return replace(self, values=values)


class Sparse(Tensor):
    """What traced code sees. The tensor itself is empty: every function of it goes to `rules.call`."""

    matrix: Matrix

    @staticmethod
    def of(matrix: Matrix) -> Sparse:
        with private.eagerly():
            tensor = torch.empty(0, device="cpu").as_subclass(Sparse)
        tensor.matrix = matrix
        return tensor

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """Tells the recorder that this is no input in its own right."""
        return [], None


class Form(NamedTuple):
    """All that a compilation assumes of a sparse argument, beyond what it does of the parts."""

    layout: torch.layout
    is_coalesced: bool


def split(real: Any) -> tuple[Form | None, tuple[Tensor, ...]]:
    """The parts: an empty outline that has the sizes, the values, the indices. Every call runs this on its argument."""
    layout = real.layout if isinstance(real, Tensor) else None
    if layout not in _INDEX_NAMES:
        return None, ()
    outline = torch.empty_strided(real.shape, [0] * real.dim(), dtype=torch.uint8, device=real.device)
    is_coalesced = layout is not COO or real.is_coalesced()
    if real.requires_grad:
        # Only the values of a coalesced tensor have a gradient.
        with torch.enable_grad():
            real, is_coalesced = real.coalesce() if layout is COO else real, True
            values = real.values()
    else:
        values = real._values() if layout is COO else real.values()
    return Form(layout, is_coalesced), (outline, values, *(getattr(real, name)() for name in _INDEX_NAMES[layout]))


def part_names(path: str, layout: torch.layout) -> list[str]:
    """The values go by the name of the whole, which is what an error about its device should show."""
    return [f"{path}.shape", path, *(f"{path}.{name.strip('_')}()" for name in _INDEX_NAMES[layout])]


def described_parts(
    path: str, layout: torch.layout, dtype: torch.dtype, shape: tuple[Any, ...], count: Any
) -> list[tuple[str, torch.dtype, tuple[Any, ...]]]:
    """The name, dtype and sizes of each part of a spec that has `count` entries."""
    index_shapes = [(len(shape), count)] if layout is COO else [(sum(shape[:1]) + 1,), (count,)]
    kinds = [(torch.uint8, shape), (dtype, (count,)), *((torch.int64, sizes) for sizes in index_shapes)]
    return [(name, *kind) for name, kind in zip(part_names(path, layout), kinds, strict=True)]


def assemble(form: Form, shape: tuple[int, ...], values: Tensor, *indices: Tensor) -> Tensor:
    if form.layout is COO:
        return torch.sparse_coo_tensor(
            indices[0], values, shape, is_coalesced=form.is_coalesced, check_invariants=False
        )
    pointers, plain = (index.contiguous() for index in indices)
    return torch.sparse_compressed_tensor(pointers, plain, values, shape, layout=form.layout, check_invariants=False)
