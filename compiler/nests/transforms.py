"""Changes to the loops of updates that keep their meaning, the errors that they raise included."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import type_of
from kcompile.nests import build
from kcompile.nests.nest import Nest, Update
from kcompile.nests.rewriting import Rewrite, first_variable
from kcompile.nests.scalars import (
    FALSE,
    Apply,
    Final,
    Fold,
    Node,
    NonNegative,
    Read,
    Scan,
    Var,
    bounds_in,
    raises,
    walk,
)

# A split may copy a loop's body. Past this many pieces, splitting goes on only while they stay small.
_MOST_PIECES = 12
_MOST_SPLITS = 256
_MOST_FOLD_PIECES = 6


def effects(update: Update) -> list[Node]:
    """The nodes that `update` must compute because they can raise: checks, and the inner loops that hold checks."""
    loops, found = set(update.loops), []
    holds_one: set[Node] = set()
    for node in walk(*update.roots):
        if raises(node) or not holds_one.isdisjoint(node.operands):
            if node.free <= loops and (raises(node) or isinstance(node, Fold | Final)):
                found.append(node)
            else:
                holds_one.add(node)
    return found


def check_of(node: Node, loops: Sequence[Var]) -> Update:
    return Update(tuple(loop for loop in loops if loop in node.free), (), node, line=node.line)


def lost_checks(before: Iterable[Node], after: Update) -> list[Update]:
    """Checks for what can raise in `before` and was simplified out of `after`."""
    wanted = [effect for node in before for effect in effects(Update(after.loops, (), node))]
    present = set(walk(*after.roots)) if wanted else set()
    return [check_of(node, after.loops) for node in dict.fromkeys(wanted) if node not in present]


def rewrite_nest(nest: Nest, pieces: Callable[[Update], Iterable[tuple[Rewrite, tuple[Var, ...]] | None]]) -> None:
    """Replaces each update by its pieces: a rewrite and new loops, or None for the update as it is."""
    lost: list[Update] = []

    def change(update: Update) -> Iterator[Update]:
        for piece in pieces(update):
            if piece is None:
                yield update
                continue
            rewrite, loops = piece
            new = rewrite.update(update, loops)
            kept = [] if new.mask is FALSE else [new]
            lost.extend(lost_checks(map(rewrite, effects(update)), new if kept else Update(loops, (), FALSE)))
            yield from kept

    nest.transform(lambda update: list(change(update)))
    nest.checks = [check for check in (*nest.checks, *lost) if effects(check)]


def reloop(update: Update, values: Mapping[Var, Size], loops: Sequence[Var]) -> tuple[Rewrite, tuple[Var, ...]]:
    """The piece of `update` where its variables have `values`, in terms of `loops`, which get their shared names."""
    names: dict[Var, Size] = {}
    named: list[Var] = []
    for loop in loops:
        if loop.extent != 1:
            named.append(first_variable(loop.extent, named))
        names[loop] = 0 if loop.extent == 1 else named[-1]
    rename = Rewrite(names)
    return Rewrite({old: rename.size(values.get(old, old)) for old in update.loops}), tuple(named)


def reordered(update: Update, loops: Sequence[Var]) -> Update:
    rewrite, named = reloop(update, {}, loops)
    return rewrite.update(update, named)


def _in_place_of(loops: Sequence[Var], old: Var, new: Sequence[Var]) -> list[Var]:
    return [variable for loop in loops for variable in (new if loop is old else [loop])]


def expressions(updates: Iterable[Update]) -> Iterator[Size]:
    """The size expressions in the updates, with each access as its offset in memory."""
    updates = list(updates)
    for node in walk(*(root for update in updates for root in update.roots)):
        if isinstance(node, Read):
            yield type_of(node.tensor).offset(node.coordinates)
        else:
            yield from node.expressions


def scanned(update: Update) -> set[Var]:
    return {node.variable for node in walk(*update.roots) if isinstance(node, Scan)}


# ---- Reshapes: a loop over `i` that reads at `i // 3` and `i % 3` is two loops. ----


def reshape_factor(found: Iterable[Size], loops: Sequence[Var]) -> tuple[Var, Size] | None:
    """A loop, and a factor of its extent by which one of the expressions divides it."""
    for size in found:
        for atom in sizes.atoms(size) if isinstance(size, sizes.Expr) else ():
            if isinstance(atom, sizes.FloorDiv | sizes.Mod):
                numerator, divisor = atom.operands
                for loop in loops:
                    divides = loop in sizes.free(numerator) and sizes.exact_quotient(loop.extent, divisor) is not None
                    if divides and loop.extent != divisor and sizes.slope(numerator, loop) == 1:
                        return loop, divisor
    return None


def factored(update: Update, loop: Var, factor: Size) -> tuple[Rewrite, tuple[Var, ...]] | None:
    if loop not in update.loops:
        return None
    outer, inner = Var(loop.extent // factor), Var(factor)
    return reloop(update, {loop: outer * factor + inner}, _in_place_of(update.loops, loop, [outer, inner]))


def merged(update: Update, outer: Var, inner: Var) -> tuple[Rewrite, tuple[Var, ...]]:
    """The piece in which two neighbouring loops are one."""
    both = Var(outer.extent * inner.extent)
    loops = _in_place_of([loop for loop in update.loops if loop is not inner], outer, [both])
    return reloop(update, {outer: both // inner.extent, inner: both % inner.extent}, loops)


# ---- Concatenations and borders: a loop whose mask changes at one point is two loops without it. ----


def _breakpoints(update: Update, thinnest: int) -> dict[Var, list[Size]]:
    nodes = walk(*update.roots)
    in_order = {node.variable for node in nodes if isinstance(node, Scan | Fold)}
    masks = [node.mask for node in nodes if isinstance(node, Read)]
    masks += [node.operands[0] for node in nodes if isinstance(node, Apply) and node.function == "select"]
    found: dict[Var, dict[Size, None]] = {}
    for node in walk(update.mask, *masks):
        if not isinstance(node, NonNegative) or len(node.free) != 1 or node.operands:
            continue
        (loop,) = node.free
        slope = sizes.slope(node.size, loop)
        if loop not in update.loops or loop in in_order or slope not in (1, -1):
            continue
        point = loop - node.size if slope == 1 else node.size + loop + 1
        pieces = (point, loop.extent - point)
        is_long = not isinstance(loop.extent, int) or loop.extent > 4 * thinnest
        is_border = is_long and any(isinstance(piece, int) and piece < thinnest for piece in pieces)
        if all(map(sizes.non_negative, pieces)) and not (is_border and loop is update.loops[-1]):
            found.setdefault(loop, {})[point] = None
    for loop in update.loops[-1:]:
        for point in _turning_points(nodes, loop) if thinnest and loop not in in_order else ():
            found.setdefault(loop, {})[point] = None
    return {loop: list(found[loop]) for loop in update.loops if loop in found}


def _turning_points(nodes: Sequence[Node], loop: Var) -> Iterator[Size]:
    """Where a clamped or reflected coordinate changes direction. Between them, lanes read side by side."""
    places = (at for node in nodes if isinstance(node, Read) for at in node.coordinates if loop in sizes.free(at))
    for atom in dict.fromkeys(atom for at in places for atom in sizes.atoms(at)):
        if isinstance(atom, sizes.Min | sizes.Max) and atom.free == {loop}:
            gap = atom.operands[0] - atom.operands[1]
            if isinstance(slope := sizes.slope(gap, loop), int) and slope and not bounds_in(gap):
                point = sizes.ceil_divide((slope * loop - gap) * (1 if slope > 0 else -1), abs(slope))
                if sizes.within(point - 1, loop.extent - 1):
                    yield point


def _middle(points: Sequence[Size]) -> Size:
    """Halving keeps the work for a concatenation of many pieces near linear."""
    return sorted(points, key=lambda point: sizes.estimate(point, {}))[len(points) // 2]


def _breakpoint(update: Update, thinnest: int) -> tuple[Var, Size] | None:
    return next(((loop, _middle(points)) for loop, points in _breakpoints(update, thinnest).items()), None)


def split_at_masks(nest: Nest, thinnest: int = 0) -> None:
    """Splits every loop where a mask on its variable alone changes, so that each piece reads only what it needs.

    An innermost loop keeps a border under `thinnest` as a mask, and with it the alignment of its stores.
    """
    # Overwriting scatters depend on the order of their iterations.
    if any(update.is_scatter for result in nest.results if result.combiner == "set" for update in result.updates):
        return
    points: dict[Update, tuple[Var, Size] | None] = {}
    most_nodes = 3 * len(nest.nodes())
    for _ in range(_MOST_SPLITS):
        points = {
            update: points[update] if update in points else _breakpoint(update, thinnest) for update in nest.updates
        }
        found = [(update.loops[: update.loops.index(at[0]) + 1], at[1]) for update, at in points.items() if at]
        if not found or (len(points) >= _MOST_PIECES and len(nest.nodes()) > most_nodes):
            return
        shared, point = min(found, key=lambda item: len(item[0]))
        rewrite_nest(nest, functools.partial(_halves, shared, point))


def _halves(shared: tuple[Var, ...], point: Size, update: Update) -> Iterator[tuple[Rewrite, tuple[Var, ...]] | None]:
    """The update's pieces before and after `point` in the last of the `shared` loops, if it stands in them."""
    loop = shared[-1]
    if update.loops[: len(shared)] != shared or loop in scanned(update):
        yield None
        return
    for start, extent in ((0, point), (point, loop.extent - point)):
        part = Var(extent)
        yield reloop(update, {loop: part + start}, _in_place_of(update.loops, loop, [part]))


# ---- Unrolling ----


def unroll_loops(nest: Nest, chosen: Callable[[Update, Var], bool]) -> None:
    """Unrolls the loops of constant extent that are `chosen`."""

    def pieces(update: Update) -> Iterator[tuple[Rewrite, tuple[Var, ...]] | None]:
        unrolled = {
            loop: range(loop.extent) for loop in update.loops if isinstance(loop.extent, int) and chosen(update, loop)
        }
        if not unrolled:
            yield None
            return
        rest = [loop for loop in update.loops if loop not in unrolled]
        for point in itertools.product(*unrolled.values()):
            yield reloop(update, dict(zip(unrolled, point, strict=True)), rest)

    rewrite_nest(nest, pieces)


def unroll_and_jam(nest: Nest, loop: Var, factor: int) -> None:
    """Runs `factor` iterations of `loop` together, inside the loops that were inside it."""
    steps, left = loop.extent // factor, loop.extent % factor

    def pieces(update: Update) -> Iterator[tuple[Rewrite, tuple[Var, ...]] | None]:
        if loop not in update.loops:
            yield None
            return
        step, rest = Var(steps), Var(left)
        for position in range(factor):
            yield reloop(update, {loop: step * factor + position}, _in_place_of(update.loops, loop, [step]))
        if left != 0:
            yield reloop(update, {loop: steps * factor + rest}, _in_place_of(update.loops, loop, [rest]))

    rewrite_nest(nest, pieces)


def combine_updates(nest: Nest) -> None:
    """Makes one of the updates that an iteration accumulates into one element, as unrolling leaves them."""
    for result in nest.results:
        if result.combiner == "set" or result.type.dtype.is_half:
            continue
        alike: dict[object, list[Update]] = {}
        for update in result.updates:
            alike.setdefault((update.loops, update.coordinates, update.mask), []).append(update)
        combine = functools.partial(build.apply, result.combiner)
        result.updates = [
            replace(group[0], value=functools.reduce(combine, (update.value for update in group)))
            for group in alike.values()
        ]


def rewrite_folds(nest: Nest, change: Callable[[Fold], Node | None]) -> None:
    """Replaces each fold, inner ones first, by `change(fold)` unless that is None."""
    if not any(isinstance(node, Fold) for node in nest.nodes()):
        return

    def hook(node: Node) -> Node | None:
        if not isinstance(node, Fold):
            return None
        limits = rewrite.size(node.start), rewrite.size(node.stop)
        rebuilt = build.fold(node.combiner, node.variable, rewrite(node.value), *limits)
        return (change(rebuilt) if isinstance(rebuilt, Fold) else None) or rebuilt

    rewrite = Rewrite(hook=hook)
    rewrite_nest(nest, lambda update: [(rewrite, update.loops)])


def walk_as_one(found: Iterable[Size], outer: Var, inner: Var) -> bool:
    """Whether two loops appear in the expressions only as `outer * extent + inner`."""
    steps = ((sizes.slope(size, outer), sizes.slope(size, inner)) for size in found)
    return all(short is not None and long == short * inner.extent for long, short in steps)


def merged_fold(fold: Fold) -> Node | None:
    """A fold right around another as one fold, if they walk memory as one."""
    inner = fold.value
    if not isinstance(inner, Fold) or inner.combiner != fold.combiner or fold.is_ragged or inner.is_ragged:
        return None
    both = {fold.variable, inner.variable}
    if len(both) < 2 or any(isinstance(node, Fold) and node.free & both for node in walk(inner.value)):
        return None
    if not walk_as_one(expressions([Update((), (), inner.value)]), fold.variable, inner.variable):
        return None
    length = inner.variable.extent
    flat = first_variable(fold.variable.extent * length, fold.free)
    return build.fold(
        fold.combiner, flat, Rewrite({fold.variable: flat // length, inner.variable: flat % length})(inner.value)
    )


def split_fold(fold: Fold, thinnest: int) -> Node | None:
    """A fold over a concatenation as a fold over each piece, or None where that would lose a check."""
    variable, outer = fold.variable, tuple(fold.free)
    whole = Update((variable,), (), fold.value)
    points = [] if fold.is_ragged else _breakpoints(whole, thinnest).get(variable, [])
    if not 0 < len(points) < _MOST_FOLD_PIECES:
        return None
    point, totals, checks = _middle(points), [], effects(Update((*outer, variable), (), fold.value))
    for start, extent in ((0, point), (point, variable.extent - point)):
        part = first_variable(extent, fold.free)
        at = Rewrite({variable: part + start if extent != 1 else start})
        if checks and lost_checks(map(at, checks), Update((*outer, part), (), at(fold.value))):
            return None
        total = build.fold(fold.combiner, part, at(fold.value))
        totals.append((split_fold(total, thinnest) if isinstance(total, Fold) else None) or total)
    return build.apply(fold.combiner, *totals)


def unrolled_fold(fold: Fold) -> Node | None:
    """The fold as straight-line code, or None where that would lose a check."""
    assert isinstance(fold.variable.extent, int) and not fold.is_ragged
    total = None
    checks = effects(Update((*fold.free, fold.variable), (), fold.value))
    for position in range(fold.variable.extent):
        at = Rewrite({fold.variable: position})
        value = at(fold.value)
        if checks and lost_checks(map(at, checks), Update(tuple(fold.free), (), value)):
            return None
        total = value if total is None else build.apply(fold.combiner, total, value)
    assert total is not None
    # A sum starts from +0.0, which a sum of negative zeros must show.
    return total + 0.0 if fold.combiner == "add" and fold.dtype.is_float else total
