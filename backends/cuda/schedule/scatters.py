"""Decides how each result is stored, and in deterministic mode takes the races out of scatters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue

from kcompile.backends.cuda import tuning
from kcompile.backends.cuda.schedule.cursor import Cursor
from kcompile.dialects import loops, primitives, sizes
from kcompile.dialects.accesses import ravel, unravel
from kcompile.dialects.schedule import KernelPlan, ResultPlan, Sort, Store
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, type_of
from kcompile.nests import build
from kcompile.nests.nest import Nest, Result, Update, tabulate, variables
from kcompile.nests.rewriting import substitute
from kcompile.nests.scalars import Fold, Node, Scan, Var, at_line, raises, walk


def _filled(result: Result) -> Result:
    assert result.init is not None and not isinstance(result.init, SSAValue)
    value = build.constant(result.init, result.type.dtype)
    return tabulate(result.type, lambda at: value)


def fill(cursor: Cursor, results: Sequence[Result]) -> None:
    """A GPU cannot wait for all its threads inside a kernel, so a result that starts as a number is filled before."""
    for result, tensor in zip(results, cursor.emit(*map(_filled, results)) if results else (), strict=True):
        result.init = tensor


def fill_starts(cursor: Cursor, nest: Nest) -> None:
    pending = []
    for position, result in enumerate(nest.results):
        if result.init is not None and not isinstance(result.init, SSAValue) and 0 not in result.type.shape:
            if result.updates:
                pending.append(result)
            else:
                nest.results[position] = _filled(result)
    fill(cursor, pending)


def _reaches_each_once(update: Update) -> bool:
    """Whether every loop has a coordinate to itself."""
    own = {v for at in update.coordinates for v in update.loops if sizes.free(at) == {v} and sizes.slope(at, v)}
    return own == set(update.loops)


def is_contended(result: Result) -> bool:
    if result.combiner == "set":
        return any(update.is_scatter and not _reaches_each_once(update) for update in result.updates)
    return len(result.updates) > 1 or not all(map(_reaches_each_once, result.updates))


def depends_on_order(result: Result) -> bool:
    return result.type.dtype.is_float and result.combiner in ("add", "mul")


def _terms(result: Result, hints: Mapping[str, int]) -> int:
    """About how many updates each element gets."""
    updates = sum(sizes.product(loop.extent for loop in update.loops) for update in result.updates)
    return sizes.estimate(updates, hints) // max(sizes.estimate(result.type.numel, hints), 4)


def is_crowded(result: Result, hints: Mapping[str, int]) -> bool:
    """Whether so many updates go to so few elements that they would queue for them."""
    size = sizes.estimate(result.type.numel, hints) * result.type.dtype.itemsize
    is_small = result.type.numel != 1 and 0 < size <= tuning.SHARED_BYTES and result.type.dtype.itemsize >= 4
    return is_small and result.combiner != "set" and _terms(result, hints) >= tuning.UPDATES_PER_ELEMENT


def _suits_shared_memory(result: Result) -> bool:
    """Its atomics are for integers of 32 bits. Any other spins in a loop of compare-and-swap."""
    dtype = result.type.dtype
    return not dtype.is_float if result.combiner == "add" else result.combiner != "mul" and dtype.itemsize == 4


def spread(cursor: Cursor, nest: Nest) -> dict[int, Callable[[SSAValue], Result]]:
    """Gives a crowded result that shared memory does not suit copies in global memory, whose atomics are native.

    Returns, by the position of each such result, what merges its copies.
    """
    merges: dict[int, Callable[[SSAValue], Result]] = {}
    for position, result in enumerate(nest.results):
        if is_contended(result) and is_crowded(result, cursor.hints) and not _suits_shared_memory(result):
            nest.results[position] = _copies_of(cursor, result)
            merges[position] = functools.partial(_merged, result)
    return merges


def _copies_of(cursor: Cursor, result: Result) -> Result:
    most = min(tuning.COPIES, sizes.power_of_two(_terms(result, cursor.hints) / tuning.WARP))
    count = sizes.maximum(sizes.minimum(most, tuning.SPREAD_ELEMENTS // sizes.maximum(result.type.numel, 1)), 1)
    # Each element takes many terms, which a sum in f32 would lose.
    dtype = DType.F64 if result.combiner == "add" else result.type.dtype
    updates = []
    for update in result.updates:
        copy = update.loops[0] // tuning.WARP % count if update.loops else 0
        updates.append(replace(update, coordinates=(copy, *update.coordinates), value=build.cast(update.value, dtype)))
    start = -0.0 if result.combiner == "add" else primitives.identity(result.combiner, dtype)
    return Result(cursor.temporary(dtype, (count, *result.type.shape)), updates, result.combiner, start)


def _merged(result: Result, copies: SSAValue) -> Result:
    def element(at: tuple[Var, ...]) -> Node:
        assert result.init is not None
        copy, dtype = Var(type_of(copies).shape[0]), result.type.dtype
        part = build.read(copies, (copy, *at))
        start = build.read(result.init, at) if isinstance(result.init, SSAValue) else build.constant(result.init, dtype)
        total = build.apply(result.combiner, build.cast(start, part.dtype), build.fold(result.combiner, copy, part))
        if result.combiner != "add":
            return total
        # A fold starts from +0.0, which would change a -0.0 that nothing was added to.
        is_touched = build.cast(build.apply("ne", build.bitcast(part, DType.I64), DType.I64.limits[0]), DType.I32)
        return build.select(build.fold("max", copy, is_touched) > 0, build.cast(total, dtype), start)

    return tabulate(result.type, element)


def choose_stores(cursor: Cursor, nest: Nest, elected: set[Result]) -> dict[Result, ResultPlan]:
    plans, room = {}, tuning.SHARED_BYTES
    for result in nest.results:
        numel, dtype = result.type.numel, result.type.dtype
        capacity = numel if isinstance(numel, int) else max(2 * cursor.estimate(numel), 1024)
        if result in elected or not is_contended(result):
            plans[result] = ResultPlan(Store.ELECTED if result in elected else Store.PLAIN)
        elif result.combiner == "set":
            plans[result] = ResultPlan(Store.RACING)
        elif numel == 1 and not dtype.is_half:
            plans[result] = ResultPlan(Store.TOTAL, rounds=tuning.ROUNDS)
        elif is_crowded(result, cursor.hints) and _suits_shared_memory(result) and capacity * dtype.itemsize <= room:
            plans[result] = ResultPlan(Store.SHARED, capacity=capacity)
            room -= capacity * dtype.itemsize
        else:
            plans[result] = atomic(cursor, result)
    return plans


def atomic(cursor: Cursor, result: Result) -> ResultPlan:
    adds_floats = result.combiner == "add" and result.type.dtype.is_float and result.type.dtype.itemsize <= 4
    return ResultPlan(Store.ATOMIC, vectors=adds_floats and cursor.arch >= 90)


def grouped(cursor: Cursor, keys: SSAValue, groups: Size) -> tuple[SSAValue, SSAValue]:
    """The offsets of the groups and the order of the keys, which must be known to be in range."""
    types = [cursor.temporary(DType.I64, [groups + 1]), keys.type]
    sort = loops.GroupOp.create(operands=[keys], result_types=types, properties={"mode": StringAttr("raise")})
    KernelPlan.amend(sort, sort=Sort.LIBRARY)
    sort.location = cursor.op.location
    offsets, order = cursor.insert(sort)
    return offsets, order


def make_repeatable(cursor: Cursor, nest: Nest) -> set[Result]:
    """Rewrites the results that depend on the order of threads. Returns those that are then stored by one thread."""
    elected = set()
    for result in filter(is_contended, nest.results):
        if result.combiner == "set":
            result.updates = [_last_only(cursor, result, update) for update in result.updates]
            elected.add(result)
        elif depends_on_order(result):
            *earlier, last = result.updates
            for update in earlier:
                (result.init,) = cursor.emit(replace(result, updates=[_gathered(cursor, result, update)]))
            result.updates = [_gathered(cursor, result, last)]
    return elected


def _last_only(cursor: Cursor, result: Result, update: Update) -> Update:
    """A kernel before this one finds the last iteration that reaches each element."""
    with at_line(update.line):
        turn = build.index(ravel(update.loops, [variable.extent for variable in update.loops]))
        type = cursor.temporary(DType.I64, result.type.shape)
        (winners,) = cursor.emit(Result(type, [replace(update, value=turn)], "max", -1))
        wins = build.apply("eq", build.read(winners, update.coordinates, update.mask), turn)
        return replace(update, mask=update.mask & wins)


def _gathered(cursor: Cursor, result: Result, update: Update) -> Update:
    """Sorts the iterations by the element that they reach, so that each element can fold its own.

    A loop that only copies itself into a coordinate, like the features of a graph's messages, stays out of the sort.
    """
    shape, coordinates = result.type.shape, update.coordinates

    def passes_through(dimension: int) -> bool:
        at, others = coordinates[dimension], coordinates[:dimension] + coordinates[dimension + 1 :]
        is_whole = isinstance(at, Var) and at.extent == shape[dimension]
        return is_whole and at not in update.mask.free.union(*map(sizes.free, others))

    keyed = [dimension for dimension in range(len(shape)) if not passes_through(dimension)]
    sorted_loops = tuple(
        v for v in update.loops if v not in {coordinates[d] for d in range(len(shape)) if d not in keyed}
    )
    extents, keyed_shape = [variable.extent for variable in sorted_loops], [shape[dimension] for dimension in keyed]
    count, groups = sizes.product(extents), sizes.product(keyed_shape)
    with at_line(update.line):
        key = build.select(
            update.mask, build.index(ravel([coordinates[d] for d in keyed], keyed_shape)), build.index(groups)
        )
        keys = Result(
            cursor.temporary(DType.I64, [count]), [Update(sorted_loops, (ravel(sorted_loops, extents),), key)]
        )
        value, needs = update.value, walk(update.value)
        if any(isinstance(node, Fold | Scan) or raises(node) for node in needs):
            # Sorted order would repeat the folds, break the scans, and skip the checks of masked iterations.
            type = cursor.temporary(value.dtype, (variable.extent for variable in update.loops))
            key_tensor, values = cursor.emit(keys, Result(type, [Update(update.loops, update.loops, value)]))
            value = build.read(values, update.loops)
        else:
            (key_tensor,) = cursor.emit(keys)
        offsets, order = grouped(cursor, key_tensor, groups + 1)  # the last group holds what is masked

        elements, place = variables(keyed_shape), Var(count)
        group = ravel(elements, keyed_shape)
        start, stop = (build.bound(build.read(offsets, [group + k]), count + 1, "given") for k in (0, 1))
        iteration = unravel(build.bound(build.read(order, [place]), count, "given"), extents)
        term = substitute(value, dict(zip(sorted_loops, iteration, strict=True)))
        wide = DType.F32 if value.dtype.is_half else value.dtype
        total = build.cast(build.fold(result.combiner, place, build.cast(term, wide), start, stop), value.dtype)
        chosen: dict[int, Size] = dict(zip(keyed, elements, strict=True))
        at = tuple(chosen.get(dimension, coordinates[dimension]) for dimension in range(len(shape)))
        return Update(tuple(v for v in at if isinstance(v, Var)), at, total, build.non_negative(stop - start - 1))
