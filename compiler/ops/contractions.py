"""Products. Those of f32 and f64 matrices are contractions; the others fuse if they are small or thin."""

from __future__ import annotations

from kcompile.dialects import sizes, tensor
from kcompile.dialects.accesses import Access
from kcompile.dialects.contraction import ContractOp
from kcompile.dialects.sizes import Slot
from kcompile.dialects.types import DType
from kcompile.nests import build
from kcompile.nests.build import apply, cast, select
from kcompile.nests.scalars import Node, Var
from kcompile.ops.builder import At, Scalar, Tensor, scalar, widened
from kcompile.ops.formulas import equal, sign
from kcompile.ops.indexing import index_select
from kcompile.ops.reductions import norm
from kcompile.ops.selection import owners
from kcompile.ops.table import Call, axis, decline_unless, lowers
from kcompile.passes.lower_contractions import SHORT_ROW, at_most, is_thin, placed


def product(b: Call, left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where both have the same batch dimensions. It is not yet rounded to f16 or bf16."""
    decline_unless(left.dtype is right.dtype and left.dtype is not DType.BOOL)
    wide, inner = widened(left.dtype), Var(left.shape[-1])

    def element(at: At) -> Node:
        *batch, row, column = at
        term = cast(left.read((*batch, row, inner)), wide) * cast(right.read((*batch, inner, column)), wide)
        return build.fold("add", inner, term)

    return b.tabulate(wide, (*left.shape[:-1], right.shape[-1]), element)


def _through_views(x: Tensor, at: At) -> Access:
    """`x[at]`, as an access to what `x` is a view of, as far as coordinates stay affine."""
    access = Access(x.value, tuple(at))
    while isinstance(view := access.tensor.owner, tensor.ViewOp) and view.fill is None:
        if any(sizes.slope(size, Slot(dim)) is None for size in view.access.at for dim in range(view.type.rank)):
            break
        access = Access(view.source, placed(view.access, access.at))
    return access


def _is_contraction(left: Tensor, right: Tensor) -> bool:
    is_empty = 0 in (*left.shape, *right.shape)
    return left.dtype is right.dtype and left.dtype in (DType.F32, DType.F64) and not is_empty


def contract(b: Call, left: Tensor, right: Tensor, addend: Tensor | None = None) -> Tensor:
    *batch, row, column, inner = map(Slot, range(left.rank + 1))
    factors = _through_views(left, (*batch, row, inner)), _through_views(right, (*batch, inner, column))
    type = b.tensor_type(left.dtype, (*left.shape[:-1], right.shape[-1]))
    return Tensor(b.add(ContractOp.of(*factors, left.shape[-1], addend.value if addend else None, type))[0])


@lowers("mm bmm")
def _mm(b: Call, left: Tensor, right: Tensor) -> Tensor:
    if _is_contraction(left, right):
        return contract(b, left, right)
    decline_unless(is_thin((*left.shape[:-1], right.shape[-1]), left.shape[-1]))
    return product(b, left, right)


@lowers("mv")
def _mv(b: Call, matrix: Tensor, vector: Tensor) -> Tensor:
    decline_unless(at_most(vector.numel, SHORT_ROW))
    return b.reshape(product(b, matrix, b.reshape(vector, [vector.numel, 1])), matrix.shape[:1])


@lowers("dot vdot", probed=True)
def _dot(b: Call, left: Tensor, right: Tensor) -> Tensor:
    return b.sum(b.compute(widened(b.dtype), lambda x, y: x * y, left, right))


def blended(b: Call, base: Tensor, terms: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    """With a `beta` of zero, eager ignores even a NaN in the base."""
    decline_unless(widened(base.dtype) is terms.dtype)

    def element(base: Node, product: Node, beta: Node, alpha: Node) -> Node:
        return select(equal(beta, 0), alpha * product, beta * base + alpha * product)

    return b.compute(b.dtype, element, base, terms, beta, alpha)


@lowers("addmm addmv baddbmm", probed=True)
def _add_product(b: Call, base: Tensor, left: Tensor, right: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    if b.name != "addmv" and _is_contraction(left, right) and base.dtype is left.dtype and beta == alpha == 1:
        return contract(b, left, right, base)
    multiply = _mv if b.name == "addmv" else _mm
    return blended(b, base, multiply(b, left, right), beta, alpha)


@lowers("addbmm", probed=True)
def _addbmm(b: Call, base: Tensor, left: Tensor, right: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    return blended(b, base, b.sum(_mm(b, left, right), [0]), beta, alpha)


@lowers("addr", probed=True)
def _addr(b: Call, base: Tensor, left: Tensor, right: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    outer = b.compute(widened(b.dtype), lambda x, y: x * y, b.along(left, 0, 2), right)
    return blended(b, b.cast(base, b.dtype), outer, beta, alpha)


@lowers("linalg_cross")
def _cross(b: Call, x: Tensor, y: Tensor, dim: int) -> Tensor:
    decline_unless(x.dtype is y.dtype and x.dtype is not DType.BOOL)
    dim = axis(dim, x.rank)
    xs, ys = ([b.narrow(vector, dim, component, 1) for component in range(3)] for vector in (x, y))
    pairs = ((1, 2), (2, 0), (0, 1))
    return b.concat(
        [b.compute(b.dtype, lambda p, q, r, s: p * q - r * s, xs[i], ys[j], xs[j], ys[i]) for i, j in pairs], dim
    )


@lowers("_pdist_forward")
def _pdist(b: Call, x: Tensor, order: Scalar) -> Tensor:
    decline_unless(x.dtype in (DType.F32, DType.F64) and 0 not in (*x.shape, *b.shape))
    count, pairs = x.shape[0], b.shape[0]
    starts = b.map(lambda row: apply("floordiv", row * (scalar(2 * count - 1, row.dtype) - row), 2), b.iota(count))
    firsts = owners(b, starts, pairs)
    skipped = index_select(b, starts, 0, firsts, "given")
    seconds = b.map(lambda pair, first, skipped: pair - skipped + first + 1, b.iota(pairs), firsts, skipped)
    gaps = b.map(lambda x, y: x - y, *(index_select(b, x, 0, rows, "given") for rows in (firsts, seconds)))
    return norm(b, gaps, order, [1], False)


def _gaps(b: Call, x: Tensor, y: Tensor) -> Tensor:
    """Each row of `x` less each row of `y`."""
    x, y = b.reshape(x, (*x.shape[:-1], 1, x.shape[-1])), b.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))
    return b.map(lambda x, y: x - y, x, y)


@lowers("_cdist_forward")
def _cdist(b: Call, x: Tensor, y: Tensor, order: Scalar, mode: int | None) -> Tensor:
    decline_unless(x.dtype is y.dtype and x.dtype in (DType.F32, DType.F64) and x.shape[-1] != 0)
    gaps = _gaps(b, x, y)
    return norm(b, gaps, order, [gaps.rank - 1], False)


@lowers("_cdist_backward")
def _cdist_backward(b: Call, grad: Tensor, x: Tensor, y: Tensor, order: Scalar, distances: Tensor) -> Tensor:
    decline_unless(order in (1, 2) and 0 not in (*x.shape, *y.shape))

    def term(gap: Node, grad: Node, distance: Node) -> Node:
        return grad * sign(gap) if order == 1 else select(equal(distance, 0), 0, gap * (grad / distance))

    terms = b.map(term, _gaps(b, x, y), *(b.reshape(each, (*each.shape, 1)) for each in (grad, distances)))
    return b.sum(terms, [terms.rank - 2])
