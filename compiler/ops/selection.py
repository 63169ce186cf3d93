"""Ops that pick elements out: by a mask, by rank, or by counting. Several have sizes that come from the data."""

from __future__ import annotations

import math
from typing import Any

from kcompile.dialects import primitives
from kcompile.dialects.accesses import unravel
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.nests import build
from kcompile.nests.build import apply, cast, select
from kcompile.nests.scalars import TRUE, Carried, Node
from kcompile.ops.builder import At, Builder, Domain, Scalar, Tensor, common_shape, replaced, scalar, widened
from kcompile.ops.formulas import equal, is_nan, maximum, minimum, unequal
from kcompile.ops.indexing import index_select
from kcompile.ops.reductions import is_chosen, position_dtype
from kcompile.ops.table import Call, axis, decline_unless, lowers

# Each place costs two passes over the row, and code that grows with the places before it.
_LARGEST_K = 8


@lowers("nonzero")
def _nonzero(b: Call, x: Tensor) -> Tensor:
    count = b.shape[0]
    positions = b.positions(b.cast(x, DType.BOOL), count)
    if x.rank < 2:
        return b.expand(b.reshape(positions, [count, 1]), b.shape)
    domain = Domain([count, 1])
    at = unravel(domain.look(positions, domain.at[:1], x.numel, "given"), x.shape)
    return b.concat([b.gather(domain, b.iota(size), [at[dim]]) for dim, size in enumerate(x.shape)], 1)


def _expect_bool(b: Call, mask: Tensor) -> None:
    if mask.dtype is not DType.BOOL:
        b.refuse(f"the mask must be bool, not {mask.dtype.torch_name}")


@lowers("masked_select")
def _masked_select(b: Call, x: Tensor, mask: Tensor) -> Tensor:
    _expect_bool(b, mask)
    shape, domain = common_shape([x.shape, mask.shape]), Domain(b.shape)
    x, positions = b.expand(x, shape), b.positions(b.expand(mask, shape), b.shape[0])
    return b.gather(domain, x, unravel(domain.look(positions, domain.at, x.numel, "given"), shape))


def _ranks(b: Call, mask: Tensor) -> Tensor:
    """For each true element of the mask, how many come before it in row-major order."""
    counts = b.scan("add", b.reshape(mask, [mask.numel]), 0, DType.I64)
    return b.reshape(b.map(lambda count: count - 1, counts), mask.shape)


@lowers("masked_scatter")
def _masked_scatter(b: Call, base: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    _expect_bool(b, mask)
    decline_unless(source.dtype is base.dtype)
    mask, domain = b.expand(mask, b.shape), Domain(b.shape)
    domain.restrict(mask, domain.at)
    taken = b.gather(domain, source, unravel(domain.look(_ranks(b, mask), domain.at, source.numel), source.shape))
    return b.map(select, mask, taken, base)


@lowers("masked_scatter_backward")
def _masked_scatter_backward(b: Call, grad: Tensor, mask: Tensor, shape: At) -> Tensor:
    mask, domain, zeros = b.expand(mask, grad.shape), Domain(grad.shape), b.full(b.shape, 0, b.dtype)
    domain.restrict(mask, domain.at)
    at = unravel(domain.look(_ranks(b, mask), domain.at, zeros.numel), b.shape)
    return b.update("set", domain, zeros, at, grad, domain.at)


@lowers("bincount")
def _bincount(b: Call, x: Tensor, weights: Tensor | None, least: Size) -> Tensor:
    decline_unless(x.rank == 1 and x.dtype in primitives.INTEGERS)
    if weights:
        decline_unless(weights.rank == 1)
        b.expect(weights.numel, "eq", x.numel, "there are {0} weights for {1} values")
    b.expect(least, "ge", 0, "minlength is {0}, below {1}")
    top = b.reduce("max", x, [0], dtype=DType.I64)
    b.measure(b.shape[0], b.map(lambda top: maximum(top + 1, scalar(least, DType.I64)), top))
    domain, zeros = Domain(x.shape), b.full(b.shape, 0, b.dtype)
    at = [domain.look(x, domain.at, b.shape[0])]
    return b.update("add", domain, zeros, at, weights or b.full([], 1, b.dtype), domain.at if weights else ())


@lowers("histc")
def _histc(b: Call, x: Tensor, bins: Size, low: Scalar, high: Scalar) -> Tensor:
    is_given = isinstance(low, int | float) and isinstance(high, int | float) and -math.inf < low < high < math.inf
    decline_unless(is_given and x.dtype in primitives.FLOATS)

    def place(x: Node, low: Node, high: Node, bins: Node) -> Node:
        return minimum((x - low) * bins / (high - low), bins - 1)

    domain = Domain(x.shape)
    domain.restrict(b.map(lambda x: (x >= scalar(low, x.dtype)) & (x <= scalar(high, x.dtype)), x), domain.at)
    at = [domain.look(b.cast(b.compute(x.dtype, place, x, low, high, bins), DType.I64), domain.at, b.shape[0], "clamp")]
    return b.update("add", domain, b.full(b.shape, 0, DType.I64), at, b.full([], 1, DType.I64), ())


def runs_from(b: Call, is_first: Tensor, count: Size) -> tuple[Tensor, Tensor, Tensor]:
    """Where each of `count` runs starts, which run each element is in, and how long each run is."""
    starts = b.positions(is_first, count)
    following = b.view(starts, [count], lambda at: [at[0] + 1], fill=-1)
    counts = b.map(lambda start, stop: select(stop < 0, build.index(is_first.numel), stop) - start, starts, following)
    return starts, _ranks(b, is_first), counts


@lowers("unique_consecutive")
def unique_consecutive(b: Call, x: Tensor, with_inverse: bool, with_counts: bool, dim: int | None) -> list[Tensor]:
    decline_unless(dim is None and x.rank and x.numel != 0 and not x.dtype.is_half)
    flat, count = b.reshape(x, [x.numel]), b.shape[0]
    before = b.view(flat, flat.shape, lambda at: [at[0] - 1], fill=0)
    is_first = b.map(lambda x, before, at: equal(at, 0) | unequal(x, before), flat, before, b.iota(x.numel))
    starts, ranks, counts = runs_from(b, is_first, count)
    extras = [(with_inverse, ranks), (with_counts, counts)]
    chosen = [extra if wanted else b.full(b.shape_of(k), 0, DType.I64) for k, (wanted, extra) in enumerate(extras, 1)]
    return [index_select(b, flat, 0, starts, "given"), *chosen]


def owners(b: Builder, starts: Tensor, count: Size) -> Tensor:
    """For each of `count` positions, the last segment that starts at or before it; -1 if none does."""
    domain = Domain(starts.shape)
    domain.restrict(b.map(lambda start: cast(start, DType.I64) < scalar(count, DType.I64), starts), domain.at)
    at = [domain.look(starts, domain.at, count, "clamp")]
    marks = b.update("add", domain, b.full([count], 0, DType.I64), at, b.full([], 1, DType.I64), ())
    return b.map(lambda started: started - 1, b.scan("add", marks, 0))


@lowers("repeat_interleave.Tensor")
def _repeat_interleave(b: Call, repeats: Tensor, size: Any) -> Tensor:
    decline_unless(repeats.rank == 1 and repeats.dtype in (DType.I32, DType.I64))

    def checked(count: Node) -> Node:
        return build.check(cast(count, DType.I64), count >= 0, "value", "a repeat cannot be negative: {0}", count)

    counts = b.map(checked, repeats)
    b.measure(b.shape[0], b.sum(counts))
    return owners(b, b.map(lambda end, count: end - count, b.scan("add", counts, 0), counts), b.shape[0])


def _next_best(b: Call, x: Tensor, dim: int, largest: bool, taken: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The best element that is not at a position already taken, and its position. A NaN is the largest."""
    length, dtype = x.shape[dim], position_dtype(x.shape[dim])
    positions = b.cast(b.iota(length, x.rank - dim - 1), dtype)
    combiner, wide = "max" if largest else "min", widened(x.dtype)

    def is_free(position: Node, taken: tuple[Node, ...]) -> Node:
        free: Node = TRUE
        for other in taken:
            free &= unequal(position, other)
        return free

    def key(x: Node, position: Node, *taken: Node) -> Node:
        competes = is_free(position, taken) & (TRUE if largest else ~is_nan(cast(x, wide)))
        return select(competes, cast(x, wide), primitives.identity(combiner, wide))

    def candidate(x: Node, best: Node, position: Node, *taken: Node) -> Node:
        # Among the smallest, a NaN comes after every number.
        late = position if largest else select(is_nan(cast(x, wide)), position + scalar(length, dtype), position)
        return select(is_free(position, taken) & is_chosen(x, best), late, dtype.limits[1])

    best = b.reduce(combiner, b.map(key, x, positions, *taken), [dim], keep=True)
    found = b.reduce("min", b.map(candidate, x, best, positions, *taken), [dim], keep=True)
    if largest or not wide.is_float:
        return best, found
    limit = scalar(length, dtype)
    value = b.map(lambda best, found: select(found < limit, best, math.nan), best, found)
    return value, b.map(lambda found: select(found < limit, found, found - limit), found)


@lowers("topk")
def _topk(b: Call, x: Tensor, k: Size, dim: int, largest: bool, in_order: bool) -> list[Tensor]:
    decline_unless(isinstance(k, int) and 0 < k <= _LARGEST_K and x.dtype is not DType.BOOL)
    if not x.rank:
        return [x, b.full([], 0, DType.I64)]
    dim = axis(dim, x.rank)
    b.expect(x.shape[dim], "ge", k, "there are {0} elements to choose {1} from")
    values: list[Tensor] = []
    positions: list[Tensor] = []
    while len(values) != k:
        value, position = _next_best(b, x, dim, largest, positions)
        values.append(value)
        positions.append(position)
    return [b.concat(values, dim), b.concat(positions, dim)]


@lowers("searchsorted.Tensor")
def _searchsorted(
    b: Call, edges: Tensor, x: Tensor, narrow: bool, right: bool, side: str | None = None, order: Tensor | None = None
) -> Tensor:
    decline_unless(order is None and edges.dtype is x.dtype and edges.rank and x.dtype is not DType.BOOL)
    decline_unless(side in (None, "right") or (side == "left" and not right))
    decline_unless(edges.rank == 1 or edges.shape[:-1] == x.shape[:-1])
    return bisected(b, edges, x, right or side == "right", b.dtype)


def bisected(b: Builder, edges: Tensor, x: Tensor, right: bool, dtype: DType) -> Tensor:
    length, wide = edges.shape[-1], widened(x.dtype)

    def element(at: At) -> Node:
        low, high = Carried.new(DType.I64), Carried.new(DType.I64)
        middle, open = apply("shr", low + high, 1), low < high
        place = replaced(at[: edges.rank - 1], edges.rank, build.bound(middle, length, "given", open))
        edge, value = cast(edges.read(place, open), wide), cast(x.read(at), wide)
        before = edge > value if right else edge >= value
        nexts = [select(before, low, middle + 1), select(before, middle, high)]
        return build.repeat([low, high], [build.index(0), build.index(length)], open, nexts)[0]

    return b.tabulate(dtype, x.shape, element) if length != 0 else b.full(x.shape, 0, dtype)


@lowers("bucketize.Tensor")
def _bucketize(b: Call, x: Tensor, edges: Tensor, narrow: bool, right: bool) -> Tensor:
    decline_unless(edges.rank == 1)
    return _searchsorted(b, edges, x, narrow, right)


@lowers("isin.Tensor_Tensor")
def _isin(b: Call, x: Tensor, choices: Tensor, unique: bool, invert: bool) -> Tensor:
    # Eager sorts when there are many choices, and so should we.
    few = isinstance(choices.numel, int) and choices.numel <= 64
    decline_unless(few and x.dtype is choices.dtype and x.dtype in primitives.NUMBERS)
    matches = b.map(equal, b.reshape(x, (*x.shape, 1)), b.reshape(choices, [choices.numel]))
    found = b.reduce("max", matches, [x.rank])
    return b.map(lambda found: ~found, found) if invert else found
