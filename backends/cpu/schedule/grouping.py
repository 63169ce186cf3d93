"""Turns a scatter of rows into a gather: sorts the index once, then folds each destination row in registers.

    out[dst[e], f] += v[e, f]     becomes     offsets, order = group(dst)
                                              out[n, f] = init[n, f] + sum(v[order[k], f] for k in group n)

The result is a map: threads share it without conflicts, it is written once, and it fuses with what reads it. Scatters
over one index share the sort. Rows are combined in their order in the index, as eager does on one thread.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from kcompile.backends.cpu import tuning
from kcompile.backends.cpu.tiling.stages import follows_a_product
from kcompile.dialects import host, loops, primitives, scalars, sizes
from kcompile.dialects.host import hints_around
from kcompile.dialects.queries import outermost, runs_on
from kcompile.dialects.syntax import line_of
from kcompile.dialects.types import DType, TensorType
from kcompile.nests import build, transforms
from kcompile.nests.nest import Nest, Result, Update, tabulate
from kcompile.nests.reader import read_nest
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import TRUE, Bound, Constant, Coordinate, Node, Read, Var, at_line, bounds_in
from kcompile.nests.sorted_rows import given
from kcompile.nests.writer import replace_nest, write_nest


class _Rows(NamedTuple):
    """A scatter whose only data coordinate is `key`, in `dimension`, and depends on `edge` alone."""

    update: Update
    dimension: int
    key: Bound
    edge: Var
    was_nested: bool
    """Whether the index has several dimensions."""


@dataclass(frozen=True)
class GroupScatters(ModulePass):
    name = "cpu-group-scatters"
    takes_drafts = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        scatters: dict[object, list[tuple[loops.NestOp, Nest, _Rows]]] = {}
        for nest_op in outermost(op, loops.NestOp):
            if len(nest_op.results) == 1 and nest_op.combiners.data[0].data != "set" and runs_on(nest_op, "cpu"):
                nest = read_nest(nest_op)
                # Tiles take the rows in their own order, and then need no tensor of them all.
                if (rows := _as_rows(nest.results[0])) and not follows_a_product(nest_op, nest):
                    if not _may_touch_few_rows(nest_op, rows):
                        scatters.setdefault((nest_op.parent, rows.key), []).append((nest_op, nest, rows))
        for found in scatters.values():
            first, hints = found[0][0], hints_around(found[0][0])
            if not any(_pays(rows, nest.results[0], hints) for _, nest, rows in found):
                continue
            # With the index sorted, a count is the length of a group.
            # And short rows, such as a softmax's for each head, can then be summed where they are needed.
            chosen = [
                (op, rows)
                for op, nest, rows in found
                if _row_bytes(rows, nest.results[0], hints) >= tuning.NARROWEST_FOLDED_ROW or _counts(op, rows)
            ]
            with at_line(line_of(first)):
                group = _group(chosen[0][1], chosen[0][0])
            for nest_op, _ in chosen:
                # An earlier replacement may have changed what this one reads.
                nest = read_nest(nest_op)
                rows = _as_rows(nest.results[0])
                assert rows is not None
                with at_line(nest.line):
                    replace_nest(nest_op, Nest([_gathered(rows, nest.results[0], group)], nest.checks))


def _may_touch_few_rows(op: loops.NestOp, rows: _Rows) -> bool:
    """Whether it updates a tensor in place, and a later call may reach only a few of its rows. A gather visits all."""
    is_always_dense = sizes.non_negative(tuning.MOST_ROWS_PER_KEY * rows.edge.extent - rows.key.size)
    return isinstance(op.inits[0], SSAValue) and not is_always_dense and _outlasts_the_block(op.results[0])


def _outlasts_the_block(value: SSAValue) -> bool:
    """Whether it is written to an argument or carried round a loop, perhaps after more updates in place."""
    return any(
        isinstance(user := use.operation, host.WriteOp)
        or (isinstance(user, host.YieldOp) and isinstance(user.parent_op(), host.WhileOp | host.IfOp))
        or (isinstance(user, loops.NestOp) and any(map(_outlasts_the_block, user.results)))
        for use in value.uses
    )


def _counts(op: loops.NestOp, rows: _Rows) -> bool:
    return (
        op.combiners.data[0].data == "add" and isinstance(rows.update.value, Constant) and rows.update.value.value == 1
    )


def _with_flat_index(update: Update) -> Update:
    """With one loop over an index of several dimensions, such as a batch of tokens."""
    keys = {loop for key in bounds_in(*update.coordinates) for loop in key.free}
    pairs = (pair for pair in itertools.pairwise(update.loops) if keys.issuperset(pair))
    if (pair := next(pairs, None)) is None:
        return update
    rewrite, merged = transforms.merged(update, *pair)
    return _with_flat_index(rewrite.update(update, merged))


def _as_rows(result: Result) -> _Rows | None:
    if len(result.updates) != 1 or result.type.dtype not in primitives.ORDERED:
        return None
    update = _with_flat_index(result.updates[0])
    keyed = [(dimension, at) for dimension, at in enumerate(update.coordinates) if isinstance(at, Coordinate)]
    if len(keyed) != 1 or update.mask is not TRUE:
        return None
    dimension, key = keyed[0][0], keyed[0][1].bound
    if len(key.free) != 1 or key.mask is not TRUE or key.mode not in scalars.RAISING_MODES:
        return None
    (edge,) = key.free
    others = [
        (at, size)
        for number, (at, size) in enumerate(zip(update.coordinates, result.type.shape, strict=True))
        if number != dimension and size != 1
    ]
    whole = all(isinstance(at, Var) and at.extent == size for at, size in others)
    fits = whole and {edge, *(at for at, _ in others)} == set(update.loops) and len(others) + 1 == len(update.loops)
    rows = _Rows(update, dimension, key, edge, update is not result.updates[0])
    return rows if fits and key.size == result.type.shape[dimension] else None


def _row_bytes(rows: _Rows, result: Result, hints: Mapping[str, int]) -> int:
    return sizes.estimate(result.type.strides[rows.dimension], hints) * result.type.dtype.itemsize


def _pays(rows: _Rows, result: Result, hints: Mapping[str, int]) -> bool:
    row_bytes = _row_bytes(rows, result, hints)
    groups, keys = sizes.estimate(rows.key.size, hints), sizes.estimate(rows.edge.extent, hints)
    is_large = not isinstance(rows.key.size, int) or (
        groups * row_bytes >= tuning.smallest_sorted_destination() and groups >= 64
    )
    # What the keys of one row of an index share, as a point's neighbours do, sorting would scatter.
    if rows.was_nested and keys > tuning.MOST_ROWS_PER_KEY * groups:
        return False
    return row_bytes >= tuning.NARROWEST_SORTED_ROW and is_large and groups <= tuning.MOST_ROWS_PER_KEY * keys


def _group(rows: _Rows, before: loops.NestOp) -> loops.GroupOp:
    count, device = rows.edge.extent, "cpu"
    value = rows.key.value
    value = (
        value.operands[0] if getattr(value, "function", "") == "cast" and isinstance(value.operands[0], Read) else value
    )
    keys = Result(TensorType.of(value.dtype, [count], device), [Update((rows.edge,), (rows.edge,), value)])
    keys_op = transforms.as_view(keys.updates[0], keys.type) or write_nest(Nest([keys]))
    dtype = DType.I32 if isinstance(count, int) and count < 1 << 31 else DType.I64
    types = [TensorType.of(dtype, [size], device) for size in (rows.key.size + 1, count)]
    group = loops.GroupOp.create(
        operands=keys_op.results, result_types=types, properties={"mode": StringAttr(rows.key.mode)}
    )
    keys_op.location = group.location = before.location
    group.attributes["reason"] = StringAttr("it sorts the index of a scatter, which then needs no atomics")
    Rewriter.insert_op([keys_op, group], InsertPoint.before(before))
    return group


def _gathered(rows: _Rows, result: Result, group: loops.GroupOp) -> Result:
    count = rows.edge.extent

    def element(at: tuple[Var, ...]) -> Node:
        row, position = at[rows.dimension], Var(count)
        start, stop = (given(group.offsets, row + extra, count + 1) for extra in (0, 1))
        values = {old: new for old, new in zip(rows.update.coordinates, at, strict=True) if isinstance(old, Var)}
        term = Rewrite({**values, rows.edge: given(group.order, position, count)})(rows.update.value)
        if result.combiner == "add" and isinstance(term, Constant) and term.value == 1:
            total = build.cast(build.index(stop - start), term.dtype)
        else:
            total = build.fold(result.combiner, position, term, start, stop)
        assert result.init is not None
        init = (
            build.read(result.init, at)
            if isinstance(result.init, SSAValue)
            else build.constant(result.init, total.dtype)
        )
        if init is build.constant(primitives.identity(result.combiner, total.dtype), total.dtype):
            return total
        return build.select(build.non_negative(stop - start - 1), build.apply(result.combiner, init, total), init)

    return tabulate(result.type, element)
