"""Turns scatters of rows into gathers, where the atomics that it saves would cost more than a sort of their index.

    out[dst[e], f] += v[e, f]     becomes     offsets, order = group(dst)
                                              out[n, f] += sum(v[order[k], f] for k in group n)

All the scatters over one index in a block share its sort, so the layers of a network pay for it together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from kcompile.backends.cuda import tuning
from kcompile.backends.cuda.schedule import scatters
from kcompile.backends.cuda.schedule.cursor import Cursor
from kcompile.dialects import loops, primitives, scalars, sizes
from kcompile.dialects.accesses import unravel
from kcompile.dialects.host import hints_around
from kcompile.dialects.queries import outermost, runs_on
from kcompile.dialects.schedule import KernelPlan
from kcompile.dialects.types import DType
from kcompile.nests import build
from kcompile.nests.nest import Nest, Result, Update
from kcompile.nests.reader import read_nest
from kcompile.nests.rewriting import Rewrite, first_variable, substitute
from kcompile.nests.scalars import TRUE, Bound, Coordinate, Final, Fold, Node, Scan, Var, at_line, bounds_in


def _with_a_flat_index(update: Update) -> list[Update]:
    """With one loop for those that the first coordinate's index runs over."""
    free = frozenset().union(*(bound.free for bound in bounds_in(*update.coordinates[:1])))
    if len(over := [loop for loop in update.loops if loop in free]) < 2:
        return [update]
    extents, others = [loop.extent for loop in over], [loop for loop in update.loops if loop not in free]
    flat = first_variable(sizes.product(extents), others)
    return [Rewrite(dict(zip(over, unravel(flat, extents), strict=True))).update(update, (flat, *others))]


def _key(nest: Nest) -> Bound | None:
    """The index that gives the first coordinate of every update, if the other loops give the others."""
    if any(isinstance(node, Fold | Scan | Final) for node in nest.nodes()):
        return None
    nest.transform(_with_a_flat_index)
    updates = [update for result in nest.results for update in result.updates]
    firsts = {update.coordinates[0] if update.coordinates else None for update in updates}
    if len(firsts) != 1 or not isinstance(first := firsts.pop(), Coordinate):
        return None
    key = first.bound
    if len(key.free) != 1 or key.mask is not TRUE or key.mode not in scalars.RAISING_MODES:
        return None

    def is_a_row(update: Update) -> bool:
        others = update.coordinates[1:]
        is_whole = frozenset().union(*map(sizes.free, others)) == set(update.loops) - key.free
        return is_whole and update.mask is TRUE and not bounds_in(*others)

    accumulates = all(r.combiner != "set" and r.type.dtype in primitives.ORDERED for r in nest.results)
    return key if accumulates and all(map(is_a_row, updates)) else None


def _named(key: Bound) -> Node:
    """The same node for every nest that has this index."""
    (edge,) = key.free
    return substitute(key, {edge: Var(edge.extent, 0)})


def _saving(nest: Nest, key: Bound, hints: Mapping[str, int]) -> int:
    """The bytes that atomics would move and a gather does not. A row that has left the cache is read and written."""
    (edge,) = key.free
    edges, rows = (sizes.estimate(size, hints) for size in (edge.extent, key.size))
    updates = ((result.type.dtype.itemsize, update) for result in nest.results for update in result.updates)
    row = sum(
        size * sizes.estimate(sizes.product(v.extent for v in u.loops if v is not edge), hints) for size, u in updates
    )
    if row < tuning.NARROWEST_SORTED_ROW:
        return 0
    return max(edges - rows, 0) * row * (1 if rows * row <= tuning.ATOMIC_CACHE_BYTES else 2)


def worth_sorting(module: ModuleOp, deterministic: bool) -> set[Operation]:
    """To repeat bit for bit, a sum of floats is sorted whatever it costs."""
    found: dict[tuple[object, Node], dict[Operation, int]] = defaultdict(dict)
    chosen: set[Operation] = set()
    for op in outermost(module, loops.NestOp):
        may_be = op.results and all(combiner.data != "set" for combiner in op.combiners) and runs_on(op, "cuda")
        if not may_be or KernelPlan.of(op).block or (key := _key(nest := read_nest(op))) is None:
            continue
        if deterministic:
            is_single = all(len(result.updates) == 1 for result in nest.results)
            chosen |= {op} if is_single and any(map(scatters.depends_on_order, nest.results)) else set()
        elif saving := _saving(nest, key, hints_around(op)):
            found[op.parent, _named(key)][op] = saving
    for (_, named), savings in found.items():
        (edge,) = named.free
        keys = sizes.estimate(edge.extent, hints_around(next(iter(savings))))
        chosen |= (
            set(savings) if sum(savings.values()) > tuning.SORT_BYTES + tuning.SORT_BYTES_FOR_A_KEY * keys else set()
        )
    return chosen


def gather(cursor: Cursor, nest: Nest, sorts: dict[object, tuple[SSAValue, SSAValue]]) -> None:
    """`sorts` has the offsets and the order of the indices that have been sorted so far."""
    key = _key(nest)
    assert key is not None
    (edge,) = key.free
    if (name := (cursor.op.parent, _named(key))) not in sorts:
        with at_line(key.line):
            checked = Update((edge,), (edge,), build.index(Coordinate(key)))
            (keys,) = cursor.emit(Result(cursor.temporary(DType.I64, [edge.extent]), [checked]))
        sorts[name] = scatters.grouped(cursor, keys, key.size)
    offsets, order = sorts[name]
    row, place = Var(key.size), Var(edge.extent)
    start, stop = (build.bound(build.read(offsets, [row + k]), edge.extent + 1, "given") for k in (0, 1))
    in_order = Rewrite({edge: build.bound(build.read(order, [place]), edge.extent, "given")})
    for result in nest.results:
        updates = []
        for update in result.updates:
            with at_line(update.line):
                total = build.fold(result.combiner, place, in_order(update.value), start, stop)
            others = tuple(loop for loop in update.loops if loop is not edge)
            mask = build.non_negative(stop - start - 1)
            updates.append(Update((row, *others), (row, *update.coordinates[1:]), total, mask, update.line))
        result.updates = updates
        _without_a_fill(result)


def _without_a_fill(result: Result) -> None:
    """A result that starts as a number, and whose every element has one update, is a map."""
    (update, *others), init = result.updates, result.init
    if others or init is None or isinstance(init, SSAValue):
        return
    if replace(result, init=None, updates=[replace(update, mask=TRUE)]).is_map and all(
        size == getattr(at, "extent", 1) for at, size in zip(update.coordinates, result.type.shape, strict=True)
    ):
        start = build.constant(init, result.type.dtype)
        value = build.select(update.mask, build.apply(result.combiner, start, update.value), start)
        result.updates, result.combiner, result.init = [replace(update, value=value, mask=TRUE)], "set", None
