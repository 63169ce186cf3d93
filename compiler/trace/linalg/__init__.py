"""Linear algebra on small matrices as generated code. Larger ones stay torch's own calls.

Each entry of `RULES` stands in for a torch function above autograd, because torch's own gradients go through LAPACK's
factors. The gradients here are written in these same functions, so they fuse and can be differentiated again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcompile import ops as aten
from kcompile.ops import linalg as kernels
from kcompile.trace.built import built
from kcompile.trace.graph import contiguous_strides, same_extents
from kcompile.trace.linalg import covariance
from kcompile.trace.private import guard_or_false

LARGEST = 4


def _product(left: Tensor, right: Tensor) -> Tensor:
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)


def _inverse_gradient(cotangent: Tensor, result: Tensor, x: Tensor) -> Sequence[Tensor]:
    return [-_product(result.mT, _product(cotangent, result.mT))]


def _solve_gradient(cotangent: Tensor, result: Tensor, x: Tensor, sides: Tensor) -> Sequence[Tensor]:
    to_sides = _Small.apply(_SOLVE, x.mT, cotangent)
    return [-_product(to_sides, result.mT).sum_to_size(x.shape), to_sides.sum_to_size(sides.shape)]


def _determinant_gradient(cotangent: Tensor, result: Tensor, x: Tensor) -> Sequence[Tensor]:
    """The cofactors, which need no inverse and so are right for a singular matrix too."""
    size = x.size(-1)
    if size == 1:
        return [cotangent[..., None, None]]
    left_out, kept = torch.arange(size, device=x.device), torch.arange(size - 1, device=x.device)
    others = kept + (kept >= left_out[:, None])
    minors = _Small.apply(_DETERMINANT, x[..., others[:, None, :, None], others[None, :, None, :]])
    return [cotangent[..., None, None] * minors * (1 - 2 * ((left_out[:, None] + left_out) % 2))]


def _cholesky_gradient(cotangent: Tensor, lower: Tensor, x: Tensor) -> Sequence[Tensor]:
    triangle, inverse = _product(lower.mT, cotangent).tril(), _Small.apply(_INVERSE, lower)
    return [_product(inverse.mT, _product(0.5 * (triangle + triangle.tril(-1).mT), inverse))]


class _Kind(NamedTuple):
    kernel: Callable[..., aten.Tensor]
    gradient: Callable[..., Sequence[Tensor]]


_INVERSE = _Kind(kernels.inverse, _inverse_gradient)
_SOLVE = _Kind(kernels.solve, _solve_gradient)
_DETERMINANT = _Kind(kernels.determinant, _determinant_gradient)
_CHOLESKY = _Kind(kernels.cholesky, _cholesky_gradient)


class _Small(torch.autograd.Function):
    @staticmethod
    def forward(kind: _Kind, *operands: Tensor) -> Tensor:
        def again(*operands: Tensor) -> Tensor:
            return _Small.apply(kind, *operands)

        batch, dtype = torch.broadcast_shapes(*(x.shape[:-2] for x in operands)), operands[0].dtype
        if kind.kernel is kernels.determinant:
            return built(kind.kernel, operands, dtype, batch, again)
        # Eager's results are LAPACK's: column by column.
        rows, columns = operands[-1].shape[-2:]
        *outer, column_stride, row_stride = contiguous_strides((*batch, columns, rows))
        return built(kind.kernel, operands, dtype, (*batch, rows, columns), again, (*outer, row_stride, column_stride))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.gradient = inputs[0].gradient
        ctx.save_for_backward(output, *inputs[1:])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradient(cotangent, *ctx.saved_tensors)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], kind: _Kind, *operands: Tensor) -> tuple[Tensor, int]:
        moved = [x[None] if dim is None else x.movedim(dim, 0) for x, dim in zip(operands, dims[1:], strict=True)]
        rank = max(x.dim() for x in moved)
        return _Small.apply(kind, *(x[(slice(None), *[None] * (rank - x.dim()))] for x in moved)), 0


def _is_small(x: Any, *others: Any) -> bool:
    """Whether these are tensors of one float dtype, of which the first holds small square matrices."""
    if not all(isinstance(item, Tensor) and item.dtype == x.dtype for item in (x, *others)):
        return False
    is_square = x.dtype in (torch.float32, torch.float64) and x.dim() >= 2 and guard_or_false(x.size(-1) == x.size(-2))
    return is_square and any(guard_or_false(x.size(-1) == size) for size in range(1, LARGEST + 1))


def _fixed(x: Tensor) -> Tensor:
    """With the sizes of its matrices as constants."""
    return x.view(*x.shape[:-2], int(x.size(-1)), int(x.size(-1)))


def _by_position(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """With the tensors that were given by name among the positional arguments."""
    named = [name for name in ("input", "A", "B") if name in kwargs]
    return (*args, *map(kwargs.get, named)), {key: item for key, item in kwargs.items() if key not in named}


def _of_one(kind: _Kind) -> Callable[..., Tensor]:
    def rule(function: Any, *args: Any, **kwargs: Any) -> Tensor:
        args, kwargs = _by_position(args, kwargs)
        is_plain = len(args) == 1 and not kwargs and _is_small(*args)
        return _Small.apply(kind, _fixed(args[0])) if is_plain else function(*args, **kwargs)

    return rule


def _cholesky(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    args, kwargs = _by_position(args, kwargs)
    if len(args) != 1 or kwargs.keys() - {"upper"} or not _is_small(*args):
        return function(*args, **kwargs)
    x = _fixed(args[0])
    return _Small.apply(_CHOLESKY, x.mT).mT.clone() if kwargs.get("upper") else _Small.apply(_CHOLESKY, x)


def _solve(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    args, kwargs = _by_position(args, kwargs)
    if len(args) != 2 or kwargs.keys() - {"left"} or not _is_small(*args) or not args[1].dim():
        return function(*args, **kwargs)
    x, sides, is_left = _fixed(args[0]), args[1], kwargs.get("left", True)
    is_vector = sides.dim() == 1 or same_extents(sides.shape, x.shape[:-1])
    columns = sides[..., None] if is_vector else sides if is_left else sides.mT
    if (
        (is_vector and not is_left)
        or not guard_or_false(columns.size(-2) == x.size(-1))
        or guard_or_false(columns.size(-1) == 0)
    ):
        return function(*args, **kwargs)
    solved = _Small.apply(_SOLVE, x if is_left else x.mT, columns)
    return solved[..., 0] if is_vector else solved if is_left else solved.mT


RULES: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys([torch.linalg.inv, torch.inverse, Tensor.inverse], _of_one(_INVERSE)),
    **dict.fromkeys([torch.linalg.det, torch.det, Tensor.det], _of_one(_DETERMINANT)),
    **dict.fromkeys([torch.linalg.cholesky, torch.cholesky, Tensor.cholesky], _cholesky),
    torch.linalg.solve: _solve,
    **dict.fromkeys([torch.cov, Tensor.cov], covariance.cov),
    **dict.fromkeys([torch.corrcoef, Tensor.corrcoef], covariance.corrcoef),
}
