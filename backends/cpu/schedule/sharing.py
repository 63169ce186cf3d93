"""Chooses how threads share a kernel. No element is ever updated atomically.

Threads split a loop whose iterations write apart. Where they may meet, each thread accumulates into a private copy, if
the destination is small beside the work; or each takes the iterations whose destination row it owns. The number of
threads is worked out at each launch, from the sizes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from xdsl.ir import Operation

from kcompile.backends.cpu import marks
from kcompile.dialects import loops, scalars, sizes
from kcompile.dialects.accesses import ravel
from kcompile.dialects.sizes import Size, Slot
from kcompile.dialects.types import DType, type_of

# Waking the team costs about as much as this many instructions.
_WORK_PER_THREAD = 30_000
_BRIEF = 10_000
# For each element of a private copy, in instructions: filling it, and merging it from another core's cache.
_COPY_COST = 2
_ENOUGH_STEPS = 16
# Copies in f64 of this many elements stay in the first-level cache, where they cost no more than f32 ones.
_FEW_ELEMENTS = 1024
_MANY_TERMS = 256
# Any index may have a hub. For single numbers and points, f64 costs at most 7% up to this many elements.
_SOME_ELEMENTS, _SOME_TERMS, _POINT = 1 << 18, 4, 4
_KEYS_PER_THREAD = 8192


def share_sort(group: loops.GroupOp) -> None:
    # One thread goes through every thread's counters.
    keys, groups = type_of(group.keys).numel, type_of(group.offsets).numel
    marks.set_most_threads(group, sizes.minimum(keys // _KEYS_PER_THREAD, 2 * keys // groups))


def share_nest(nest: loops.NestOp, hints: Mapping[str, int], cost: float) -> None:
    trees = [op for op in nest.body.block.ops if isinstance(op, loops.ForOp)]
    extents = [inner.extent for inner in nest.walk() if isinstance(inner, loops.LoopOp)]
    is_fixed = all(isinstance(extent, int) for extent in extents)
    wide = _long_sums(nest, hints)
    private = set(wide)
    if is_fixed and cost < _BRIEF and not any(isinstance(op, loops.WhileOp) for op in nest.walk()):
        marks.set_brief(nest)
    if not is_fixed or cost >= 2 * _WORK_PER_THREAD:
        for tree in sorted(trees, key=lambda tree: -sizes.estimate(_iterations(tree), hints)):
            private.update(_share_tree(tree, nest, hints, cost, private))
    if any(marks.sharing(loop) for loop in nest.walk()):
        # The estimate is for the hinted sizes; the work grows as the iterations do.
        iterations: Size = sum(_iterations(tree) for tree in trees)
        per_thread = max(int(_WORK_PER_THREAD * max(sizes.estimate(iterations, hints), 1) / max(cost, 1)), 1)
        copied: Size = sum(type_of(nest.results[target]).numel for target in private)
        most = iterations // per_thread
        if copied != 0:
            most = sizes.minimum(most, most * int(_WORK_PER_THREAD / _COPY_COST) // (copied + 1))
        marks.set_most_threads(nest, most)
    marks.set_targets(nest, "private", list(private))
    marks.set_targets(nest, "wide", wide)


def _iterations(loop: loops.LoopOp) -> Size:
    inner = [op for op in loop.body.block.ops if isinstance(op, loops.LoopOp)]
    whole = [_iterations(op) for op in inner if op.limits == (0, op.extent)]
    ragged = sum(op.extent for op in loop.walk() if isinstance(op, loops.LoopOp) and op.limits != (0, op.extent))
    return loop.extent * (sum(whole) or 1) + (ragged if isinstance(loop.parent_op(), loops.NestOp) else 0)


def _updates(op: Operation) -> list[loops.UpdateOp]:
    return [inner for inner in op.walk() if isinstance(inner, loops.UpdateOp)]


def _long_sums(nest: loops.NestOp, hints: Mapping[str, int]) -> list[int]:
    """Eager sums f32 in cascades; to be as accurate, we sum in f64."""
    sums = {
        update.target.data: update
        for update in _updates(nest)
        if update.combiner == "add" and update.accessed.dtype is DType.F32
    }
    return [
        target
        for target, update in sums.items()
        if isinstance(nest.inits[target], int | float)
        and (_crowds(update, hints) if update.is_indirect else _repeats(update))
    ]


def _crowds(update: loops.UpdateOp, hints: Mapping[str, int]) -> bool:
    """Whether a scatter puts so many terms into so few elements that their order could show in an f32 sum."""
    elements, terms, loop = sizes.estimate(update.accessed.numel, hints), 1, update.parent_op()
    while isinstance(loop, loops.ForOp):
        terms, loop = terms * sizes.estimate(loop.extent, hints), loop.parent_op()
    is_keyed_last = any(
        isinstance(update.indices[at].owner, scalars.BoundOp) for at in scalars.slots(update.sizes[-1:])
    )
    if is_keyed_last or sizes.estimate(update.accessed.shape[-1], hints) <= _POINT:
        if elements <= _SOME_ELEMENTS and terms >= max(_SOME_TERMS * elements, 8 * _MANY_TERMS):
            return True
    return elements <= _FEW_ELEMENTS and terms >= _MANY_TERMS * elements


def _repeats(update: loops.UpdateOp) -> bool:
    loop = update.parent_op()
    while isinstance(loop, loops.ForOp) and loop.variable in update.indices:
        loop = loop.parent_op()
    return isinstance(loop, loops.ForOp)


def _chain(tree: loops.ForOp) -> Iterator[loops.ForOp]:
    """The loops that hold all of the tree's updates and may run in any order, outermost first."""
    loop = tree
    while not any(isinstance(op, loops.ScanOp) for op in loop.body.block.ops):
        yield loop
        inside = [op for op in loop.body.block.ops if isinstance(op, loops.ForOp | loops.UpdateOp)]
        if len(inside) != 1 or not isinstance(inside[0], loops.ForOp) or marks.lanes(loop) > 1:
            return
        loop = inside[0]


def _own_dimensions(update: loops.UpdateOp, loop: loops.ForOp) -> tuple[int, ...] | None:
    """Those in which each iteration has coordinates of its own: the loop's variable, or all of its digits."""
    if loop.variable not in update.indices:
        return None
    position = list(update.indices).index(loop.variable)
    if Slot(position) in update.sizes:
        return (update.sizes.index(Slot(position)),)
    own = tuple(dimension for dimension, at in enumerate(update.sizes) if list(scalars.slots([at])) == [position])
    flat = ravel(
        [update.sizes[dimension] for dimension in own], [update.accessed.shape[dimension] for dimension in own]
    )
    return own if sizes.recombine(flat) is Slot(position) else None


def _meeting(loop: loops.ForOp) -> set[int]:
    """The results in which two iterations of the loop may update one element."""
    places: dict[int, set[object]] = {}
    for update in _updates(loop):
        is_map = update.combiner == "set" and not update.is_indirect
        places.setdefault(update.target.data, set()).add("map" if is_map else _own_dimensions(update, loop))
    return {target for target, found in places.items() if len(found) > 1 or None in found}


def _share_tree(
    tree: loops.ForOp, nest: loops.NestOp, hints: Mapping[str, int], cost: float, private: set[int]
) -> set[int]:
    """Marks a loop of the tree, if any can be shared. Returns the results that this makes private."""
    options = []
    for depth, loop in enumerate(_chain(tree)):
        meeting = _meeting(loop)
        copied = sum(sizes.estimate(type_of(nest.results[target]).numel, hints) for target in meeting - private)
        if any(nest.combiners.data[target].data == "set" for target in meeting) or 2 * _COPY_COST * copied > cost:
            continue
        steps = sizes.estimate(loop.extent, hints) / marks.lanes(loop)
        enough = steps >= _ENOUGH_STEPS or (depth == 0 and not isinstance(loop.extent, int) and steps >= 2)
        options.append((not enough, 0 if enough else -steps, depth, loop, meeting))
    outermost_will_do = bool(options) and options[0][3] is tree
    if (not outermost_will_do and _share_by_owner(tree)) or not options:
        return set()
    *_, loop, meeting = min(options, key=lambda option: option[:3])
    is_uneven = any(
        isinstance(op, loops.WhileOp) or (isinstance(op, loops.FoldOp) and op.limits != (0, op.extent))
        for op in loop.walk()
    )
    # Which thread takes what must not vary where it changes the order of a sum.
    is_first = loop is tree and not any(marks.sharing(op) == "dynamic" for op in nest.walk())
    marks.set_sharing(loop, "dynamic" if is_uneven and is_first and not meeting else "static")
    return meeting


def _share_by_owner(tree: loops.ForOp) -> bool:
    """Pays only for rows: a thread that skips an iteration has still read its index."""
    updates = _updates(tree)
    if marks.lanes(tree) > 1 or not any(isinstance(op, loops.ForOp) for op in tree.body.block.ops):
        return False
    for key in tree.body.block.ops:
        if isinstance(key, loops.LoopOp | loops.UpdateOp):
            break
        if isinstance(key, scalars.BoundOp) and all(key.result in update.indices for update in updates):
            rows = {
                (u.target.data, u.sizes.index(slot))
                if (slot := Slot(list(u.indices).index(key.result))) in u.sizes
                else None
                for u in updates
            }
            if None not in rows and len(rows) == len({update.target.data for update in updates}):
                marks.set_sharing(tree, "owner")
                marks.set_sharing(key, "owner")
                return True
    return False
