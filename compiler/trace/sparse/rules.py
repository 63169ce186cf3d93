"""The torch functions that take or make sparse tensors, by name. A rule sees and gives a `Matrix` for each."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from kcompile.ops import sparse as lowerings
from kcompile.trace import private, recorder
from kcompile.trace.built import built
from kcompile.trace.graph import leaves, mapped, same_extents
from kcompile.trace.sparse import structure
from kcompile.trace.sparse.matrix import COO, CSC, CSR, Matrix, Sparse
from kcompile.trace.sparse.products import dots, layout_name, spgemm, spmm
from kcompile.trace.sparse.structure import added_to, as_coo, coalesced, coo, coordinates, settled, transposed

_Function = TypeVar("_Function", bound=Callable[..., Any])
_RULES: dict[str, Callable[..., Any]] = {}
# What torch calls the operands that rules take by position, in the order that they come in.
_OPERAND_NAMES = ("input", "self", "mat", "sparse", "mat1", "mat2", "vec", "dense", "other", "exponent", "weight")
_AUTOCAST = frozenset("mm mv matmul __matmul__ linalg_matmul bmm linear addmm _sparse_mm _sparse_addmm".split())


def _rule(names: str) -> Callable[[_Function], _Function]:
    def enter(function: _Function) -> _Function:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return enter


def _refuse(what: str) -> NoReturn:
    raise recorder.active().refusal(
        f"{what} cannot be compiled", "Convert with .to_dense(), work on .values(), or do this outside the function."
    )


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    if name in ("untyped_storage", "stride", "storage_offset"):
        _refuse("a use of a sparse tensor's memory, or a branch or loop on tensor values that assigns one,")
    if name not in _RULES or kwargs.get("out") is not None:
        _refuse(f"{name}{' with out=' if name in _RULES else ''} on a sparse tensor")
    args = (*args, *(kwargs[key] for key in _OPERAND_NAMES if key in kwargs))
    kwargs = {key: item for key, item in kwargs.items() if key not in _OPERAND_NAMES}
    try:
        inspect.signature(_RULES[name]).bind(*args, **kwargs)
    except TypeError:
        _refuse(f"{name} with these arguments on a sparse tensor")
    args, kwargs = mapped(lambda item: item.matrix if isinstance(item, Sparse) else item, (tuple(args), kwargs))
    if function not in CONSTRUCTORS and name not in ("to", "type_as"):
        _show_devices(name, [item for item in leaves((args, kwargs)) if isinstance(item, Matrix | Tensor)])
    if name in _AUTOCAST and any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        args, kwargs = mapped(_autocast, (args, kwargs))
    result = _RULES[name](*args, **kwargs)
    return Sparse.of(result) if isinstance(result, Matrix) else result


def _autocast(operand: Any) -> Any:
    """In the dtype that autocast gives a dense product of such a tensor."""
    if isinstance(operand, Matrix):
        return operand.holding(_autocast(operand.values))
    if not isinstance(operand, Tensor) or not operand.is_floating_point():
        return operand
    empty = operand.new_empty((0, 0))
    return operand.to(torch.mm(empty, empty).dtype)


def _show_devices(name: str, operands: list[Matrix | Tensor]) -> None:
    """An op on several devices is also recorded whole, for the device verifier to refuse under its own name."""
    operands = [x for x in operands if isinstance(x, Matrix) or x.dim() or x.device.type != "cpu"]
    tensors = [x.values if isinstance(x, Matrix) else x for x in operands]
    if len({tensor.device for tensor in tensors}) < 2:
        return

    described = [(layout_name(x), x.shape, x.values, *x.indices) if isinstance(x, Matrix) else x for x in operands]
    built(lowerings.whole, (tensors[0], name, *described), tensors[0].dtype, ())


# ---- what a tensor is

_RULES.update(
    shape=lambda a: torch.Size(a.shape),
    size=lambda a, dim=None: torch.Size(a.shape) if dim is None else a.shape[dim],
    numel=lambda a: math.prod(a.shape),
    __len__=lambda a: a.shape[0],
    layout=lambda a: a.layout,
    is_sparse=lambda a: a.layout is COO,
    is_sparse_csr=lambda a: a.layout is CSR,
    is_coalesced=lambda a: _only(a, COO).is_coalesced,
    sparse_dim=lambda a: a.sparse_dim,
    dense_dim=lambda a: a.values.dim() - 1,
    _nnz=lambda a: settled(a).nnz,
    _values=lambda a: settled(a).values.detach(),
    _indices=lambda a: settled(_only(a, COO)).indices[0],
    values=lambda a: _entries(a).values,
    indices=lambda a: _entries(_only(a, COO)).indices[0],
    crow_indices=lambda a: _only(a, CSR).indices[0],
    col_indices=lambda a: _only(a, CSR).indices[1],
    ccol_indices=lambda a: _only(a, CSC).indices[0],
    row_indices=lambda a: _only(a, CSC).indices[1],
    **dict.fromkeys(["dim", "ndim", "ndimension"], lambda a: len(a.shape)),
)
for _name in ("dtype", "device", "is_cuda", "is_cpu", "is_meta", "requires_grad"):
    _RULES[_name] = functools.partial(lambda name, a: getattr(a.values, name), _name)
for _name in ("is_floating_point", "is_complex"):
    _RULES[_name] = functools.partial(lambda name, a: getattr(a.values, name)(), _name)


def _only(a: Matrix, layout: torch.layout) -> Matrix:
    if a.layout is not layout:
        raise RuntimeError(f"this needs a tensor of layout {layout}, not {a.layout}")
    return a


def _entries(a: Matrix) -> Matrix:
    if not a.is_coalesced:
        raise RuntimeError("an uncoalesced tensor has no values or indices: call .coalesce() first")
    return settled(a)


# ---- making and converting


def _given(data: Any, dtype: torch.dtype | None, device: Any) -> Tensor:
    return data.to(device, dtype) if isinstance(data, Tensor) else torch.tensor(data, dtype=dtype, device=device)


def _made(matrix: Matrix, options: dict[str, Any]) -> Matrix:
    structure.check_parts(matrix)
    if options.get("check_invariants"):
        coordinates(matrix)
    return matrix.holding(matrix.values.detach().requires_grad_()) if options.get("requires_grad") else matrix


@_rule("sparse_coo_tensor")
def _coo_tensor(indices: Any, values: Any = None, size: Any = None, **options: Any) -> Matrix:
    if values is None:
        _refuse("a sparse tensor without indices and values")
    values = _given(values, options.get("dtype"), options.get("device"))
    indices = _given(indices, torch.int64, values.device)
    size = (*(row.max().item() + 1 for row in indices.unbind()), *values.shape[1:]) if size is None else size
    return _made(Matrix(COO, tuple(size), values, (indices,), *[bool(options.get("is_coalesced"))] * 2), options)


@_rule("sparse_compressed_tensor")
def _compressed_tensor(
    compressed_indices: Any, plain_indices: Any, values: Any, size: Any = None, **options: Any
) -> Matrix:
    layout, values = options.get("layout"), _given(values, options.get("dtype"), options.get("device"))
    if layout not in (CSR, CSC):
        _refuse(f"a tensor of layout {layout}")
    pointers, plain = (_given(index, None, values.device) for index in (compressed_indices, plain_indices))
    if pointers.dtype != plain.dtype or plain.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"the indices must be both int32 or both int64, not {pointers.dtype} and {plain.dtype}")
    if size is None:
        size = (pointers.size(0) - 1, plain.max().item() + 1)[:: 1 if layout is CSR else -1]
    return _made(Matrix(layout, tuple(size), values, (pointers, plain)), options)


@_rule("sparse_csr_tensor")
def _csr_tensor(crow_indices: Any, col_indices: Any, values: Any, size: Any = None, **options: Any) -> Matrix:
    return _compressed_tensor(crow_indices, col_indices, values, size, **options, layout=CSR)


@_rule("sparse_csc_tensor")
def _csc_tensor(ccol_indices: Any, row_indices: Any, values: Any, size: Any = None, **options: Any) -> Matrix:
    return _compressed_tensor(ccol_indices, row_indices, values, size, **options, layout=CSC)


@_rule("to_sparse")
def _to_sparse(a: Matrix | Tensor, sparse_dim: int | None = None, *, layout: Any = None, **options: Any) -> Matrix:
    if any(option is not None for option in options.values()):
        _refuse(f"to_sparse with {' and '.join(options)}")
    if isinstance(a, Tensor):
        a = structure.from_dense(a, a.dim() if sparse_dim is None else sparse_dim)
    return structure.converted(a, layout or COO)


@_rule("to_dense")
def _to_dense(a: Matrix, *, masked_grad: bool | None = None) -> Tensor:
    return added_to(a.values.new_zeros(a.shape), a)


@_rule("t T mT")
def _t(a: Matrix) -> Matrix:
    return transposed(a, -1, -2) if len(a.shape) > 1 else a


@_rule("index_select")
def _index_select(a: Matrix, dim: int, index: Tensor) -> Matrix:
    if not isinstance(index, Tensor) or index.dim() != 1 or index.dtype is not torch.int64:
        raise IndexError("index_select() on a sparse tensor takes a dense 1-D index of int64")
    a, dim = _only(a, COO), range(len(a.shape))[dim]
    if dim < a.sparse_dim:
        return structure.selected(a, dim, index)
    shape = (*a.shape[:dim], index.size(0), *a.shape[dim + 1 :])
    values = settled(a).values.index_select(dim - a.sparse_dim + 1, index)
    return replace(settled(a), shape=shape, values=values, is_coalesced=False)


def _cast(name: str, a: Matrix, *args: Any, **kwargs: Any) -> Matrix:
    args = tuple(item.values if isinstance(item, Matrix) else item for item in args)
    values = getattr(a.values, name)(*args, **kwargs)
    return replace(a, values=values, indices=tuple(index.to(values.device) for index in a.indices))


_RULES.update(
    to_sparse_csr=functools.partial(_to_sparse, layout=CSR),
    to_sparse_csc=functools.partial(_to_sparse, layout=CSC),
    coalesce=lambda a: replace(_only(a, COO), is_coalesced=True),
    transpose=lambda a, dim0, dim1: transposed(a, dim0, dim1),
    clone=lambda a: replace(a, values=a.values.clone(), indices=tuple(index.clone() for index in a.indices)),
    sparse_mask=lambda dense, mask: settled(mask).holding(structure.sampled(dense, settled(mask))),
)
for _name in "to type_as cuda cpu detach double float half bfloat16 long int bool".split():
    _RULES[_name] = functools.partial(_cast, _name)


# ---- pointwise


def _on_values(name: str, a: Matrix, *args: Any, **kwargs: Any) -> Matrix:
    """A function that keeps zero. Entries at one place must be added up before it."""
    if kwargs.pop("inplace", False):
        _refuse(f"{name} in place on a sparse tensor")
    a = coalesced(a)
    return a.holding(getattr(torch, name)(a.values, *args, **kwargs))


for _name in (
    "abs asin asinh atan atanh ceil deg2rad erf erfinv expm1 floor frac isinf isnan isneginf isposinf log1p nan_to_num"
    " rad2deg relu round sgn sign signbit sin sinh sqrt square tan tanh trunc"
).split():
    _RULES[_name] = functools.partial(_on_values, _name)


@_rule("pow __pow__")
def _pow(a: Matrix, exponent: Any) -> Matrix:
    if isinstance(exponent, Matrix | Tensor) or exponent == 0:
        _refuse("a sparse tensor to a power that is a tensor or zero")
    return _on_values("pow", a, exponent)


@_rule("neg negative __neg__")
def _neg(a: Matrix) -> Matrix:
    return a.holding(-a.values)


def _same_sizes(a: Matrix, other: Matrix | Tensor) -> None:
    if not same_extents(a.shape, other.shape):
        _refuse(f"broadcasting a sparse tensor of sizes {list(a.shape)} with one of {list(other.shape)}")
    if isinstance(other, Matrix) and (other.layout is not a.layout or other.sparse_dim != a.sparse_dim):
        _refuse("combining sparse tensors of different layouts")


@_rule("mul multiply __mul__ __rmul__")
def _mul(a: Any, other: Any) -> Matrix:
    a, other = (a, other) if isinstance(a, Matrix) else (other, a)
    if not isinstance(other, Matrix):
        return a.holding(
            a.values * (structure.sampled(other, a) if isinstance(other, Tensor) and other.dim() else other)
        )
    _same_sizes(a, other)
    if all(mine is theirs for mine, theirs in zip(a.indices, other.indices, strict=True)):
        a, other = (coalesced(a),) * 2 if a is other else (a, other)
        if a.is_sorted:
            return a.holding(a.values * other.values)
    left, right = (coalesced(replace(as_coo(x), is_coalesced=False)) for x in (a, other))
    # A last key beyond all others gives every search a place to land.
    wanted, present = structure.keys(left), torch.nn.functional.pad(structure.keys(right), (0, 1), value=2**62)
    found = torch.searchsorted(present, wanted)
    is_shared = present[found] == wanted
    values = left.values[is_shared] * right.values[found[is_shared]]
    return structure.converted(replace(left, values=values, indices=(left.indices[0][:, is_shared],)), a.layout)


@_rule("div divide true_divide __truediv__")
def _div(a: Any, other: Any) -> Matrix:
    if isinstance(other, Matrix) or (isinstance(other, Tensor) and other.dim()):
        raise RuntimeError("a sparse tensor can only be divided by a number")
    return a.holding(a.values / other)


@_rule("add __add__")
def _add(a: Any, other: Any, *, alpha: Any = 1) -> Matrix | Tensor:
    if not isinstance(other, Matrix):
        if a.layout is COO or not isinstance(other, Tensor):
            raise RuntimeError("add(sparse, dense) is not supported: use add(dense, sparse)")
        return _add(other * alpha, a)
    if not isinstance(a, Matrix | Tensor):
        raise RuntimeError("a number cannot be added to a sparse tensor")
    _same_sizes(other, a)
    other = other if alpha == 1 else other.holding(other.values * alpha)
    if isinstance(a, Tensor):
        dtype = torch.result_type(a, other.values)
        return added_to(a.to(dtype), other.holding(other.values.to(dtype)))
    if all(mine is theirs for mine, theirs in zip(a.indices, other.indices, strict=True)):
        return a.holding(a.values + other.values)
    places = [torch.cat(pair) for pair in zip(coordinates(a), coordinates(other), strict=True)]
    joined = coo(a.shape, places, torch.cat([a.values, other.values]), False, a.is_coalesced and other.is_coalesced)
    return structure.converted(joined, a.layout)


@_rule("sub subtract __sub__")
def _sub(a: Any, other: Any, *, alpha: Any = 1) -> Matrix | Tensor:
    return _add(a, other, alpha=-alpha)


@_rule("add_ __iadd__")
def _add_in_place(dense: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    if isinstance(dense, Matrix):
        _refuse("adding to a sparse tensor in place")
    total = _add(dense, other, alpha=alpha)
    assert isinstance(total, Tensor)
    if not torch.can_cast(total.dtype, dense.dtype):
        raise RuntimeError(f"result type {total.dtype} can't be cast to the output type {dense.dtype}")
    return dense.copy_(total)


# ---- products


@_rule("mm spmm dsmm _sparse_mm")
def _mm(left: Any, right: Any, reduce: str = "sum") -> Any:
    if not isinstance(right, Matrix):
        return spmm(left, right, reduce)
    if reduce != "sum":
        raise RuntimeError(f"reduce={reduce!r} needs a dense second operand")
    return spgemm(left, right) if isinstance(left, Matrix) else spmm(transposed(right, 0, 1), left.t()).t()


@_rule("bmm")
def _bmm(left: Any, right: Any) -> Tensor:
    """As one product, whose sparse matrix has the batch along its diagonal."""
    if isinstance(right, Matrix) or _only(left, COO).sparse_dim != 3 or len(left.shape) != 3:
        _refuse("bmm of anything but a COO tensor of 3 sparse dimensions and a dense tensor")
    (count, rows, inner), (batch, row, column) = left.shape, coordinates(left)
    if right.dim() != 3 or not same_extents((count, inner), right.shape[:2]):
        raise RuntimeError(f"sizes {list(left.shape)} and {list(right.shape)} do not multiply")
    blocks = coo((count * rows, count * inner), [batch * rows + row, batch * inner + column], left.values, False, False)
    return spmm(blocks, right.flatten(0, 1)).unflatten(0, (count, rows))


@_rule("mv")
def _mv(matrix: Any, vector: Any) -> Tensor:
    if isinstance(vector, Matrix):
        _refuse("a product with a sparse vector")
    return spmm(matrix, vector[:, None])[:, 0]


@_rule("matmul __matmul__ linalg_matmul")
def _matmul(left: Any, right: Any) -> Any:
    if isinstance(right, Tensor) and right.dim() == 1:
        return _mv(left, right)
    if isinstance(left, Tensor) and left.dim() != 2:
        return _mm(left.reshape(-1, left.size(-1)), right).reshape(*left.shape[:-1], right.shape[1])
    if isinstance(right, Tensor) and right.dim() > 2:
        columns = right.movedim(-2, 0)
        return spmm(left, columns.flatten(1)).reshape(left.shape[0], *columns.shape[1:]).movedim(0, -2)
    return _mm(left, right)


@_rule("linear")
def _linear(x: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    product = _matmul(x, _t(weight) if isinstance(weight, Matrix) else weight.t())
    if isinstance(product, Matrix):
        _refuse("linear of two sparse tensors")
    return product if bias is None else product + bias


def _blended(base: Any, product: Any, beta: Any, alpha: Any) -> Tensor:
    """With a `beta` of zero, eager ignores even a NaN in the base."""
    if isinstance(base, Matrix) or isinstance(product, Matrix):
        _refuse("addmm with a sparse input or with two sparse factors")
    if base.dtype != product.dtype:
        raise RuntimeError(f"the operands must have one dtype, not {base.dtype} and {product.dtype}")
    base = base.expand_as(product)
    return product * alpha if beta == 0 else torch.add(base * beta, product, alpha=alpha)


@_rule("addmm _sparse_addmm")
def _addmm(base: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _blended(base, _mm(mat1, mat2), beta, alpha)


@_rule("addmv")
def _addmv(base: Any, mat: Any, vec: Any, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _blended(base, _mv(mat, vec), beta, alpha)


@_rule("sparse_sampled_addmm")
def _sampled_addmm(pattern: Matrix, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Matrix:
    fits = mat1.dim() == mat2.dim() == 2 and same_extents(
        (*pattern.shape, mat1.size(1)), (mat1.size(0), *mat2.shape[::-1])
    )
    if not fits or mat1.dtype != mat2.dtype:
        raise RuntimeError(f"sampled_addmm of sizes {list(pattern.shape)}, {list(mat1.shape)} and {list(mat2.shape)}")
    return pattern.holding(_blended(pattern.values, dots(_only(pattern, CSR), mat1, mat2.t()), beta, alpha))


# ---- reductions


def _summed(a: Matrix, dim: Any, keepdim: bool, dtype: torch.dtype | None) -> Matrix:
    rank = len(a.shape)
    dims = {d % rank for d in ([dim] if isinstance(dim, int) else dim or range(rank))}
    shape = [1 if d in dims else size for d, size in enumerate(a.shape) if keepdim or d not in dims]
    places = [index * int(d not in dims) for d, index in enumerate(coordinates(a)) if keepdim or d not in dims]
    values = a.values.to(dtype or a.values.new_zeros(()).sum().dtype)
    dense = [d - a.sparse_dim + 1 for d in dims if d >= a.sparse_dim]
    return coo(shape, places, values.sum(dense, keepdim, dtype=values.dtype) if dense else values, False, True)


@_rule("sum")
def _sum(a: Matrix, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Matrix | Tensor:
    if dim is None:
        coordinates(a)
        return a.values.sum(dtype=dtype)
    if a.layout is not COO and not keepdim:
        raise RuntimeError("a sum over dimensions of a compressed sparse tensor needs keepdim=True")
    return structure.converted(_summed(a, dim, keepdim, dtype), a.layout)


@_rule("_sparse_sum")
def _sparse_sum(a: Matrix, dim: Any = None, *, dtype: torch.dtype | None = None) -> Matrix | Tensor:
    if dim is None:
        return _sum(a, dtype=dtype)
    total = _summed(_only(a, COO), dim, False, dtype)
    return total if total.sparse_dim else _to_dense(total)


def _softmax(is_log: bool, a: Matrix, dim: int, dtype: torch.dtype | None = None) -> Matrix:
    """Over the entries alone: what is not stored counts as minus infinity."""
    a = coalesced(_only(a, COO))
    values, dim = a.values.to(dtype or a.values.dtype), range(len(a.shape))[dim]
    if dim >= a.sparse_dim:
        return a.holding((torch.log_softmax if is_log else torch.softmax)(values, dim - a.sparse_dim + 1))
    others = [d for d in range(a.sparse_dim) if d != dim]
    places, shape = coordinates(a), [a.shape[d] for d in others]
    pools = structure.keys(replace(a, shape=tuple(shape)), [places[d] for d in others] or [places[0] * 0])
    zeros = values.new_zeros((math.prod(shape), *values.shape[1:]))
    wide = pools.reshape(-1, *[1] * (values.dim() - 1)).expand_as(values)
    peaks = torch.full_like(zeros, -torch.inf).scatter_reduce(0, wide, values.detach(), "amax")
    shifted = values - peaks.index_select(0, pools)
    totals = zeros.index_add(0, pools, shifted.exp()).index_select(0, pools)
    return a.holding(shifted - totals.log() if is_log else shifted.exp() / totals)


_RULES.update(_sparse_softmax=functools.partial(_softmax, False), _sparse_log_softmax=functools.partial(_softmax, True))

CONSTRUCTORS = {
    *(torch.sparse_coo_tensor, torch.sparse_csr_tensor, torch.sparse_csc_tensor, torch.sparse_compressed_tensor),
    *(Tensor.to_sparse, Tensor.to_sparse_csr, Tensor.to_sparse_csc),
}
"""The functions that have a rule though no operand is sparse."""


def _row_pointers(function: Any, input: Tensor, size: Any, *, out_int32: bool = False, **options: Any) -> Tensor:
    """torch's own takes no symbol for the size."""
    if options or input.dim() != 1 or input.dtype not in (torch.int32, torch.int64):
        return function(input, size, out_int32=out_int32, **options)
    return structure.pointers_of(input.long(), size).to(torch.int32 if out_int32 else torch.int64)


RULES: dict[Any, Callable[..., Any]] = {private.row_pointers: _row_pointers}
"""What stands in for the functions that work on a sparse tensor's dense parts."""
