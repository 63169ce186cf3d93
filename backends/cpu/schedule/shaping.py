"""The shapes in which a nest's loops could run on the processor.

Loops are split where a concatenation or a border changes, short ones are unrolled, and neighbours that walk memory as
one are merged.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kcompile.backends.cpu import tuning
from kcompile.backends.cpu.neighbours import WIDEST_ROW
from kcompile.backends.cpu.schedule import skipping
from kcompile.dialects import sizes
from kcompile.dialects.types import type_of
from kcompile.nests import splitting, transforms
from kcompile.nests.nest import Nest, Update
from kcompile.nests.scalars import TRUE, Bound, Fold, Node, Read, Scan, Var, bounds_in, walk


def shapes(nest: Nest, hints: Mapping[str, int]) -> Iterator[Nest]:
    """The ways to shape the loops that are worth costing."""
    _accumulate_flags(nest)
    _share_addresses(nest)
    transforms.rewrite_folds(nest, lambda fold: splitting.split_fold(fold, tuning.THINNEST_BORDER))
    transforms.rewrite_folds(nest, transforms.divided_afterwards)
    splitting.split_at_masks(nest, tuning.THINNEST_BORDER)
    splitting.loosen_masks(nest)
    skipping.expose_masks(nest)
    transforms.rewrite_folds(nest, transforms.merged_fold)
    _merge_loops(nest)
    extents = [loop.extent for update in nest.updates for loop in update.loops]
    extents += [node.variable.extent for node in nest.nodes() if isinstance(node, Fold)]
    shortish = any(isinstance(extent, int) and tuning.SHORT < extent <= tuning.SHORTISH for extent in extents)
    ways = [(tuning.SHORT, False), *[(tuning.SHORTISH, False)] * shortish]
    heads = [loop.extent for update in nest.updates for loop in update.loops[1:-1]]
    if any(isinstance(extent, int) and extent <= tuning.MOST_HEADS for extent in heads):
        if any(isinstance(node, Fold) and node.is_ragged for node in nest.nodes()):
            # First, since the other shapes look good enough, though they walk the indices once for each head.
            ways.insert(0, (tuning.MOST_HEADS, True))
    if pair := _heads_and_width(nest):
        shaped = replace(nest, results=[copy.copy(result) for result in nest.results])
        _unroll_folds(shaped, tuning.SHORT)
        _merge(shaped, *pair)
        yield shaped
    for longest, jams in ways:
        shaped = replace(nest, results=[copy.copy(result) for result in nest.results])
        _unroll(shaped, longest, jams)
        _merge_loops(shaped)
        _merge_outer_loops(shaped, hints)
        yield shaped
    if across := _transposed(nest):
        shaped = replace(nest, results=[copy.copy(result) for result in nest.results])
        transforms.unroll_and_jam(shaped, *across)
        _merge_outer_loops(shaped, hints)
        yield shaped


def _accumulate_flags(nest: Nest) -> None:
    """Setting flags is an `or`, which unlike an overwriting scatter can run in any order, and on threads."""
    for result in nest.results:
        sets_flags = all(update.is_scatter and update.value is TRUE for update in result.updates)
        if result.combiner == "set" and result.init is not None and result.updates and sets_flags:
            result.combiner = "max"


def _share_addresses(nest: Nest) -> None:
    """Where each element works out at length where to gather from, a loop over channels that share that goes inside."""
    updates, nodes = list(nest.updates), nest.nodes()
    if len(updates) != 1 or not nest.results or not nest.results[0].is_map or len(updates[0].loops) < 2:
        return
    *outer, innermost = updates[0].loops
    places = [bound for node in nodes if isinstance(node, Read) for bound in bounds_in(*node.coordinates)]
    address = [node for node in walk(*places) if innermost in node.free]
    if len(address) < tuning.WORTH_SHARING or any(isinstance(node, Fold) for node in nodes):
        return
    shared = [loop for loop in outer if not any(loop in node.free for node in address)]
    order = [*(loop for loop in updates[0].loops if loop not in shared), *shared]
    transforms.rewrite_nest(nest, lambda update: [transforms.reloop(update, {}, order)])


def _transposed(nest: Nest) -> tuple[Var, int] | None:
    """An outer loop that a read follows while the innermost jumps, and how much of it fills a cache line.

    With that much unrolled, the read becomes whole lines and a transposition in registers.
    """
    updates, nodes = list(nest.updates), nest.nodes()
    if any(update.is_scatter for update in updates) or any(isinstance(node, Scan | Fold) for node in nodes):
        return None
    for update in (update for update in updates if len(update.loops) > 1):
        for read in walk(*update.roots):
            if not isinstance(read, Read) or read.operands != (TRUE,) or update.loops[-1] not in read.free:
                continue
            offset = type_of(read.tensor).offset(read.coordinates)
            along = [loop for loop in update.loops if sizes.slope(offset, loop) == 1]
            factor = min(64 // read.dtype.itemsize, WIDEST_ROW)
            while factor * len(nodes) > tuning.MOST_JAMMED_NODES:
                factor //= 2
            if (
                along
                and along[0] is not update.loops[-1]
                and factor > 1
                and not sizes.non_negative(factor - 1 - along[0].extent)
            ):
                return along[0], factor
    return None


def _heads_and_width(nest: Nest) -> tuple[Var, Var] | None:
    """Two innermost loops around a ragged fold, of which the first alone decides some of its values.

    As one loop, they walk the indices once, and those values are computed for several heads in one vector. What is
    stored for each head, as for a backward pass, stays in a loop over the heads alone.
    """
    nodes, updates = nest.nodes(), list(nest.updates)
    if any(update.is_scatter for update in updates) or not any(isinstance(n, Fold) and n.is_ragged for n in nodes):
        return None
    for heads, width in dict.fromkeys(update.loops[1:] for update in updates if len(update.loops) == 3):
        users = [update for update in updates if heads in update.loops or width in update.loops]
        is_innermost = all(update.loops[1:] in ((heads, width), (heads,)) for update in users)
        if is_innermost and (heads.extent, width.extent) in tuning.HEAD_SHAPES:
            is_scanned = any(transforms.scanned(update) & {heads, width} for update in users)
            if not is_scanned and not any(isinstance(node, Bound) and node.free & {heads, width} for node in nodes):
                return heads, width
    return None


def _unroll_folds(nest: Nest, longest: int) -> None:
    def fold(node: Fold) -> Node | None:
        extent, inside = node.variable.extent, walk(node.value)
        if (
            not isinstance(extent, int)
            or extent > longest
            or node.is_ragged
            or extent * len(inside) > tuning.MOST_UNROLLED_NODES
        ):
            return None
        return None if _repeats_a_long_fold(node.variable, inside) else transforms.unrolled_fold(node)

    transforms.rewrite_folds(nest, fold)


def _unroll(nest: Nest, longest: int, jams: bool) -> None:
    """With `jams`, the innermost loop stays for the lanes, and the copies of its folds come to share one loop."""
    _unroll_folds(nest, tuning.SHORT if jams else longest)
    nodes = nest.nodes()
    overwrites = any(
        update.is_scatter for result in nest.results if result.combiner == "set" for update in result.updates
    )
    if any(isinstance(node, Scan) for node in nodes) or (jams and overwrites):
        return
    # Whether a loop is unrolled depends on the loops alone, so that updates which shared an iteration still do.
    chosen: dict[tuple[Var, ...], list[Var]] = {}
    for order in {update.loops for update in nest.updates}:
        chosen[order], copies = [], 1
        for loop in reversed(order[1 : -1 if jams else None]):
            varying = sum(loop in node.free for node in nodes)
            if isinstance(loop.extent, int) and 0 < loop.extent <= longest and not _repeats_a_long_fold(loop, nodes):
                if copies * loop.extent <= 32 and copies * loop.extent * varying <= tuning.MOST_UNROLLED_NODES:
                    copies *= loop.extent
                    chosen[order].append(loop)
                    continue
            if overwrites or longest <= tuning.SHORT:
                break
    transforms.unroll_loops(nest, lambda update, loop: loop in chosen[update.loops])


def _repeats_a_long_fold(variable: Var, nodes: list[Node]) -> bool:
    """Whether unrolling would make copies of a long fold that share no memory, and only compete for registers."""
    for fold in nodes:
        if isinstance(fold, Fold) and variable in sizes.free(fold.start) | sizes.free(fold.stop):
            return True
        if isinstance(fold, Fold) and variable in fold.free and not fold.is_ragged:
            reads = [node for node in walk(fold.value) if isinstance(node, Read) and fold.variable in node.free]
            steps = [sizes.slope(type_of(read.tensor).offset(read.coordinates), variable) for read in reads]
            if sizes.non_negative(fold.variable.extent - tuning.LONG_FOLD) and not {0, 1} & set(steps):
                return True
    return False


def _neighbours(nest: Nest) -> Iterator[tuple[Var, Var, list[Update]]]:
    """Pairs of loops, one right inside the other, that every update has both or neither of."""
    updates = list(nest.updates)
    for outer, inner in dict.fromkeys(
        pair for update in updates for pair in zip(update.loops, update.loops[1:], strict=False)
    ):
        if inner.extent == 0:
            continue
        users = [update for update in updates if outer in update.loops or inner in update.loops]
        if all((outer, inner) in zip(update.loops, update.loops[1:], strict=False) for update in users):
            if not any(transforms.scanned(update) & {outer, inner} for update in users):
                yield outer, inner, users


def _stored(nest: Nest, updates: list[Update]) -> list[sizes.Size]:
    """The offsets that these updates store at."""
    pairs = ((result, update) for result in nest.results for update in result.updates if update in updates)
    return [result.type.offset(update.coordinates) for result, update in pairs]


def _merge(nest: Nest, outer: Var, inner: Var) -> None:
    transforms.rewrite_nest(
        nest, lambda update: [transforms.merged(update, outer, inner) if inner in update.loops else None]
    )


def _merge_loops(nest: Nest) -> None:
    """Merges loops that appear only as `outer * extent + inner`."""
    for outer, inner, users in _neighbours(nest):
        shadows = any(isinstance(node, Fold) and node.variable in (outer, inner) for node in nest.nodes())
        if not shadows and transforms.walk_as_one(
            (*_stored(nest, users), *transforms.expressions(users)), outer, inner
        ):
            _merge(nest, outer, inner)
            _merge_loops(nest)
            return


def _merge_outer_loops(nest: Nest, hints: Mapping[str, int]) -> None:
    if any(result.combiner != "set" for result in nest.results):
        return
    for outer, inner, users in _neighbours(nest):
        is_outermost = all(update.loops[0] is outer and len(update.loops) > 2 for update in users)
        hoists = any(isinstance(node, Fold) and outer in node.free and inner not in node.free for node in nest.nodes())
        if is_outermost and not hoists and sizes.estimate(outer.extent, hints) < tuning.ENOUGH_TO_SHARE:
            has_the_lanes = any(sizes.slope(offset, inner) == 1 for offset in _stored(nest, users))
            if not has_the_lanes and not any(update.is_scatter for update in users):
                _merge(nest, outer, inner)
                _merge_outer_loops(nest, hints)
                return
