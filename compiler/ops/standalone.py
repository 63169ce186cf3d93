"""Entries for an export, which has no library to call. Elsewhere torch's library is as fast, or faster.

Two calls remain, for which the backend has routines of its own: products of f32 and f64 matrices, and a stable
`argsort` of rows of i64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from kcompile.dialects import host, sizes
from kcompile.dialects.accesses import unravel
from kcompile.dialects.literals import Arguments, Operand
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.nests import build
from kcompile.nests.build import apply, cast, select
from kcompile.nests.scalars import Node
from kcompile.ops import contractions, selection
from kcompile.ops.builder import At, Domain, Scalar, Tensor, replaced, widened
from kcompile.ops.formulas import equal, is_nan
from kcompile.ops.table import Call, Entry, axis, decline_unless, lowers

WITHOUT_LIBRARY: dict[str, Entry] = {}
_lowers = functools.partial(lowers, table=WITHOUT_LIBRARY)

_GREATEST = 2**63 - 1


# ---- products


@_lowers("mm bmm")
def _mm(b: Call, left: Tensor, right: Tensor) -> Tensor:
    """Halves are multiplied in f32."""
    if not left.dtype.is_float or left.dtype is not right.dtype or 0 in (*left.shape, *right.shape):
        return contractions.product(b, left, right)
    return contractions.contract(b, *(b.cast(x, widened(x.dtype)) for x in (left, right)))


@_lowers("mv")
def _mv(b: Call, matrix: Tensor, vector: Tensor) -> Tensor:
    return b.reshape(contractions.product(b, matrix, b.reshape(vector, [vector.numel, 1])), matrix.shape[:1])


@_lowers("addmm addmv baddbmm addbmm", probed=True)
def _add_product(b: Call, base: Tensor, left: Tensor, right: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    product = (_mv if b.name == "addmv" else _mm)(b, left, right)
    return contractions.blended(b, base, b.sum(product, [0]) if b.name == "addbmm" else product, beta, alpha)


@_lowers("convolution")
def _convolution(
    b: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    steps: At,
    pads: At,
    gaps: At,
    is_transposed: bool,
    *rest: int,
) -> Tensor:
    """For each group, the weights times a matrix that has a column for each window."""
    groups, window, places = rest[-1], weight.shape[2:], b.shape[2:]
    decline_unless(not is_transposed and x.dtype is weight.dtype)
    steps, pads, gaps = ([*given] * len(window) if len(given) == 1 else given for given in (steps, pads, gaps))
    channels, rows = weight.shape[1], weight.shape[0] // groups

    def place(at: At) -> At:
        group, channel, *within = at[: 2 + len(window)]
        image, *position = at[2 + len(window) :]
        spots = zip(position, within, steps, pads, gaps, strict=True)
        return [image, group * channels + channel, *(p * step + w * gap - pad for p, w, step, pad, gap in spots)]

    windows = b.view(x, (groups, channels, *window, x.shape[0], *places), place, fill=0)
    inner, columns = channels * sizes.product(window), x.shape[0] * sizes.product(places)
    product = _mm(b, b.reshape(weight, (groups, rows, inner)), b.reshape(windows, (groups, inner, columns)))
    result = b.permute(b.reshape(product, (weight.shape[0], x.shape[0], *places)), [1, 0, *range(2, x.rank)])
    return b.compute(b.dtype, lambda x, y: x + y, result, b.along(bias, 1, x.rank)) if bias else result


# ---- sorts


def _key(x: Node) -> Node:
    """An i64 in the order of a sort, for which a NaN is the greatest and the zeros are equal."""
    if not x.dtype.is_float:
        return cast(x, DType.I64)
    wide = cast(x, DType.F64)
    bits = build.bitcast(wide, DType.I64)
    return select(is_nan(wide), _GREATEST, select(bits < 0, -apply("and", bits, _GREATEST), bits))


def _order(b: Call, x: Tensor, dim: int, descending: bool = False) -> Tensor:
    """What `argsort` gives."""
    last = [*range(dim), *range(dim + 1, x.rank), dim]
    keys = b.permute(b.map(lambda x: apply("not", _key(x)) if descending else _key(x), x), last)
    rows = b.reshape(keys, (sizes.product(keys.shape[:-1]), x.shape[dim]))
    arguments = Arguments((Operand(0),), (("stable", True),))
    call = host.CallOp("aten.argsort.stable", arguments, [rows.value], [b.tensor_type(DType.I64, rows.shape)])
    return b.permute(b.reshape(Tensor(b.add(call)[0]), keys.shape), [last.index(k) for k in range(x.rank)])


def _taken(b: Call, x: Tensor, dim: int, order: Tensor) -> Tensor:
    domain = Domain(order.shape)
    return b.gather(domain, x, replaced(domain.at, dim, domain.look(order, domain.at, x.shape[dim])))


def _ranked(b: Call, x: Tensor, dim: int, descending: bool, start: Size = 0, count: Size | None = None) -> list[Tensor]:
    """The values and the positions of `count` elements in sorted order, or of all."""
    if not x.rank:
        return [x, b.full([], 0, DType.I64)]
    dim = axis(dim, x.rank)
    order = _order(b, x, dim, descending)
    order = order if count is None else b.narrow(order, dim, start, count)
    return [_taken(b, x, dim, order), order]


@_lowers("sort")
def _sort(b: Call, x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    return _ranked(b, x, dim, descending)


@_lowers("sort.stable")
def _stable_sort(b: Call, x: Tensor, stable: bool | None, dim: int, descending: bool) -> list[Tensor]:
    return _ranked(b, x, dim, descending)


def _length(x: Tensor, dim: int) -> Size:
    return x.shape[axis(dim, x.rank)] if x.rank else 1


@_lowers("topk")
def _topk(b: Call, x: Tensor, k: Size, dim: int, largest: bool, in_order: bool) -> list[Tensor]:
    b.expect(_length(x, dim), "ge", k, "there are {0} elements to choose {1} from")
    return _ranked(b, x, dim, largest, 0, k)


@_lowers("kthvalue")
def _kthvalue(b: Call, x: Tensor, k: Size, dim: int, keep: bool) -> list[Tensor]:
    b.expect(_length(x, dim), "ge", k, "there are {0} elements to choose number {1} from")
    b.expect(k, "ge", 1, "k is {0}, and counts from {1}")
    return _ranked(b, x, dim, False, k - 1, 1)


@_lowers("median.dim nanmedian.dim")
def _median(b: Call, x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    """`median` gives a row's first NaN, and `nanmedian` leaves the NaNs out."""
    x = x if x.rank else b.reshape(x, [1])
    dim, length = axis(dim, x.rank), _length(x, dim)
    b.expect(length, "ge", 1, "there are {0} elements, and a median needs {1}")
    numbers = b.sum(b.map(lambda x: ~is_nan(cast(x, DType.F64)), x), [dim], keep=True)

    def rank(numbers: Node) -> Node:
        middle = apply("shr", apply("max", numbers - 1, 0), 1)
        return middle if b.name == "nanmedian" else select(numbers < build.index(length), numbers, middle)

    position = _taken(b, _order(b, x, dim), dim, b.map(rank, numbers))
    return [_taken(b, x, dim, position), position]


@_lowers("median nanmedian")
def _median_of_all(b: Call, x: Tensor) -> Tensor:
    if x.numel == 0 and x.dtype.is_float:
        return b.full([], math.nan, x.dtype)
    return _median(b, b.reshape(x, [x.numel]), 0, False)[0]


@_lowers("_unique2")
def _unique(b: Call, x: Tensor, in_order: bool, with_inverse: bool, with_counts: bool) -> list[Tensor]:
    values, order = _ranked(b, b.reshape(x, [x.numel]), 0, False)
    found, inverse, counts = selection.unique_consecutive(b, values, with_inverse, with_counts, None)
    if with_inverse:
        domain = Domain(order.shape)
        at = [domain.look(order, domain.at, x.numel)]
        inverse = b.update("set", domain, b.full(order.shape, 0, DType.I64), at, inverse, domain.at)
    return [found, inverse, counts]


@_lowers("unique_dim")
def _unique_slices(b: Call, x: Tensor, dim: int, in_order: bool, with_inverse: bool, with_counts: bool) -> list[Tensor]:
    """One stable sort for each element of a slice, from the last, as for the two ends of edges."""
    dim = axis(dim, x.rank)
    others: Sequence[Size] = replaced(x.shape, dim)
    length, width, count = x.shape[dim], sizes.product(others), b.shape[dim]
    decline_unless(isinstance(width, int) and 0 < width <= 16 and length != 0 and not x.dtype.is_half)
    assert isinstance(width, int)

    def column(k: int) -> Tensor:
        at = list(unravel(k, others))
        return b.view(x, [length], lambda along: [*at[:dim], along[0], *at[dim:]])

    order = b.iota(length)
    for k in reversed(range(width)):
        order = _taken(b, order, 0, _order(b, _taken(b, column(k), 0, order), 0))
    is_first = b.map(lambda at: equal(at, 0), b.iota(length))
    for values in (_taken(b, column(k), 0, order) for k in range(width)):
        before = b.view(values, [length], lambda at: [at[0] - 1], fill=0)
        is_first = b.map(lambda is_first, x, before: is_first | ~equal(x, before), is_first, values, before)
    starts, ranks, counts = selection.runs_from(b, is_first, count)
    domain = Domain([length])
    at = [domain.look(order, domain.at, length)]
    inverse = b.update("set", domain, b.full([length], 0, DType.I64), at, ranks, domain.at)
    extras = [x if b.shape_of(k) == x.shape else b.full([0], 0, DType.I64) for k, x in enumerate((inverse, counts), 1)]
    return [selection.index_select(b, x, dim, _taken(b, order, 0, starts)), *extras]


@_lowers("isin.Tensor_Tensor")
def _isin(b: Call, x: Tensor, choices: Tensor, unique: bool, invert: bool) -> Tensor:
    decline_unless(x.dtype is choices.dtype)
    edges = _ranked(b, b.reshape(choices, [choices.numel]), 0, False)[0]
    keys, wanted = b.map(_key, edges), b.map(_key, x)
    first, stop = (selection.bisected(b, keys, wanted, right, DType.I64) for right in (False, True))
    found = b.map(lambda x, first, stop: (first < stop) & ~is_nan(cast(x, DType.F64)), x, first, stop)
    return b.map(lambda found: ~found, found) if invert else found
