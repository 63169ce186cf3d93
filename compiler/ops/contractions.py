"""Products too small or too thin for a library call to repay the fusion that it blocks."""

from __future__ import annotations

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size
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

_SMALL_MATRIX = 32  # elements of the operand that a whole row is multiplied by, as in points @ rotation
_SMALL_BATCHED = 8 * 8 * 8  # multiplications for one matrix of a batch
_SHORT_ROW = 64


def _at_most(size: Size, limit: int) -> bool:
    return isinstance(size, int) and size <= limit


def _has_a_small_side(rows: Size, inner: Size, columns: Size) -> bool:
    return _at_most(inner * columns, _SMALL_MATRIX) or _at_most(rows * inner, _SMALL_MATRIX)


def _product(b: Call, left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where both have the same batch dimensions. It is not yet rounded to f16 or bf16."""
    decline_unless(left.dtype is right.dtype and left.dtype is not DType.BOOL)
    wide, inner = widened(left.dtype), Var(left.shape[-1])

    def element(at: At) -> Node:
        *batch, row, column = at
        term = cast(left.read((*batch, row, inner)), wide) * cast(right.read((*batch, inner, column)), wide)
        return build.fold("add", inner, term)

    return b.tabulate(wide, (*left.shape[:-1], right.shape[-1]), element)


@lowers("mm")
def _mm(b: Call, left: Tensor, right: Tensor) -> Tensor:
    (rows, inner), columns = left.shape, right.shape[1]
    decline_unless(
        inner == 1
        or _has_a_small_side(rows, inner, columns)
        or _at_most(rows * columns, _SMALL_MATRIX // 2)
        and not _at_most(inner, _SHORT_ROW)
    )
    return _product(b, left, right)


@lowers("bmm")
def _bmm(b: Call, left: Tensor, right: Tensor) -> Tensor:
    extents = (*left.shape[1:], right.shape[2])
    decline_unless(1 in extents or _has_a_small_side(*extents) or _at_most(sizes.product(extents), _SMALL_BATCHED))
    return _product(b, left, right)


@lowers("mv")
def _mv(b: Call, matrix: Tensor, vector: Tensor) -> Tensor:
    decline_unless(_at_most(vector.numel, _SHORT_ROW))
    return b.reshape(_product(b, matrix, b.reshape(vector, [vector.numel, 1])), matrix.shape[:1])


@lowers("dot vdot", probed=True)
def _dot(b: Call, left: Tensor, right: Tensor) -> Tensor:
    return b.sum(b.compute(widened(b.dtype), lambda x, y: x * y, left, right))


def _blended(b: Call, base: Tensor, product: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    """With a `beta` of zero, eager ignores even a NaN in the base."""
    decline_unless(widened(base.dtype) is product.dtype)

    def element(base: Node, product: Node, beta: Node, alpha: Node) -> Node:
        return select(equal(beta, 0), alpha * product, beta * base + alpha * product)

    return b.compute(b.dtype, element, base, product, beta, alpha)


@lowers("addmm addmv baddbmm", probed=True)
def _add_product(b: Call, base: Tensor, left: Tensor, right: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    multiply = {"addmm": _mm, "addmv": _mv, "baddbmm": _bmm}[b.name]
    return _blended(b, base, multiply(b, left, right), beta, alpha)


@lowers("addbmm", probed=True)
def _addbmm(b: Call, base: Tensor, left: Tensor, right: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    return _blended(b, base, b.sum(_bmm(b, left, right), [0]), beta, alpha)


@lowers("addr", probed=True)
def _addr(b: Call, base: Tensor, left: Tensor, right: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    outer = b.compute(widened(b.dtype), lambda x, y: x * y, b.along(left, 0, 2), right)
    return _blended(b, b.cast(base, b.dtype), outer, beta, alpha)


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
