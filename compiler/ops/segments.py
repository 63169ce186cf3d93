"""Reductions over runs of rows: embedding bags and `segment_reduce`. Each run is a fold whose limits are loaded."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.nests import build
from kcompile.nests.build import cast, select
from kcompile.nests.runs import Run
from kcompile.nests.scalars import TRUE, Node
from kcompile.ops.builder import At, Scalar, Tensor, replaced, scalar, widened
from kcompile.ops.formulas import equal, maximum, unequal
from kcompile.ops.reductions import is_chosen
from kcompile.ops.selection import owners
from kcompile.ops.table import Call, axis, decline_unless, lowers

_SUM, _MEAN, _MAX = range(3)
_INDICES = (DType.I32, DType.I64)
_COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "max": "max", "min": "min"}


class _Bags(NamedTuple):
    ids: Tensor
    offsets: Tensor
    rows: Size
    padding: Size

    def run(self, bag: Size) -> Run:
        """The last bag ends with the ids, unless there is an offset for its end."""
        count, start = self.ids.shape[0], cast(self.offsets.read([bag]), DType.I64)
        is_first = build.non_negative(-bag)
        start = build.check(start, ~is_first | equal(start, 0), "value", "the first offset must be 0, not {0}", start)
        has_end = build.non_negative(self.offsets.shape[0] - 2 - bag)
        stop = select(has_end, cast(self.offsets.read([bag + 1], has_end), DType.I64), build.index(count))
        return Run.between(start, stop, count)

    def counts(self, position: Size) -> Node:
        if self.padding == -1:
            return TRUE
        return unequal(cast(self.ids.read([position]), DType.I64), build.index(self.padding))

    def row(self, position: Size) -> Size:
        return build.bound(self.ids.read([position]), self.rows)

    def size(self, bag: Size) -> Node:
        run = self.run(bag)
        return run.length if self.padding == -1 else run.fold("add", lambda at: cast(self.counts(at), DType.I64))


@lowers("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    b: Call,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: Size,
) -> list[Tensor]:
    decline_unless(table.dtype.is_float and ids.dtype in _INDICES and offsets.dtype in _INDICES)
    decline_unless(table.rank == 2 and ids.rank == offsets.rank == 1 and (not weights or weights.dtype is table.dtype))
    bags, wide = _Bags(ids, offsets, table.shape[0], padding), widened(table.dtype)

    def entry(position: Size, column: Size) -> Node:
        value = cast(table.read([bags.row(position), column]), wide)
        value = value * cast(weights.read([position]), wide) if weights else value
        return select(bags.counts(position), value, -math.inf if mode == _MAX else 0)

    def pooled(at: At) -> Node:
        bag, column = at
        total = bags.run(bag).fold("max" if mode == _MAX else "add", lambda position: entry(position, column))
        if mode == _MAX:
            return select(bags.size(bag) > 0, total, 0)
        return total / cast(maximum(bags.size(bag), 1), wide) if mode == _MEAN else total

    def winner(at: At) -> Node:
        bag, column = at

        def candidate(position: Size) -> Node:
            wins = bags.counts(position) & is_chosen(entry(position, column), output.read(at))
            return select(wins, build.index(position), build.index(ids.shape[0]))

        exists = bags.size(bag) > 0
        position = build.bound(bags.run(bag).fold("min", candidate), ids.shape[0], "clamp", exists)
        return select(exists, ids.read([position], exists), 0)

    output = b.tabulate(table.dtype, b.shape, pooled)
    # Only torch's own gradient uses the other results, and only those that its mode needs.
    others = [b.full(b.shape_of(result), 0, DType.I64) for result in (1, 2, 3)]
    if b.name == "_embedding_bag":
        if b.shape_of(1) == ids.shape:
            others[0] = owners(b, b.narrow(offsets, 0, 0, b.shape[0]), ids.shape[0])
        if mode != _SUM:
            lengths = b.tabulate(DType.I64, b.shape[:1], lambda at: bags.size(at[0]))
            others[1] = b.view(lengths, b.shape_of(2), lambda at: at, fill=0)
        if mode == _MAX:
            others[2] = b.tabulate(DType.I64, b.shape, winner)
    return [output, *others]


def _offsets(b: Call, lengths: Tensor) -> Tensor:
    last = lengths.rank - 1
    shape = replaced(lengths.shape, last, lengths.shape[last] + 1)
    return b.view(b.scan("add", lengths, last, DType.I64), shape, lambda at: replaced(at, last, at[last] - 1), fill=0)


def _segment(offsets: Tensor, at: At, count: Size) -> Run:
    """The dimensions before the reduced one have offsets of their own."""
    dim = offsets.rank - 1
    return Run.between(offsets.read(at[: dim + 1]), offsets.read((*at[:dim], at[dim] + 1)), count)


@lowers("segment_reduce")
def _segment_reduce(
    b: Call,
    x: Tensor,
    reduction: str,
    lengths: Tensor | None,
    indices: Any,
    offsets: Tensor | None,
    dim: int,
    unsafe: bool,
    initial: Scalar | None,
) -> Tensor:
    limits, dim, wide = offsets or lengths, axis(dim, x.rank), widened(x.dtype)
    reduction = {"amax": "max", "amin": "min"}.get(reduction, reduction)
    if limits is None or reduction not in _COMBINERS:
        b.refuse("it needs lengths or offsets, and one of sum, mean, prod, max and min")
    decline_unless(x.dtype.is_float and limits.dtype in _INDICES and limits.rank == dim + 1 and indices is None)
    bounds, combiner, count = offsets or _offsets(b, limits), _COMBINERS[reduction], x.shape[dim]

    def element(at: At) -> Node:
        run = _segment(bounds, at, count)
        total = run.fold(combiner, lambda position: cast(x.read(replaced(at, dim, position)), wide))
        if initial is not None:
            total = build.apply(combiner, total, scalar(initial, wide))
        if reduction == "mean":
            total = total / cast(run.length if initial is None else maximum(run.length, 1), wide)
        if offsets or unsafe:
            return total
        end, wanted = bounds.read((*at[:dim], bounds.shape[dim] - 1)), build.index(count)
        return build.check(total, equal(end, wanted), "value", "the lengths add up to {0}, not {1}", end, wanted)

    return b.tabulate(x.dtype, b.shape, element)
