"""Concatenations and borders: a loop whose mask changes at one point is two loops without it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import type_of
from kcompile.nests import build
from kcompile.nests.nest import Nest, Update
from kcompile.nests.rewriting import Rewrite, first_variable
from kcompile.nests.scalars import (
    TRUE,
    Apply,
    Fold,
    Node,
    NonNegative,
    Read,
    Scan,
    Var,
    bounds_in,
    conjuncts,
    walk,
)
from kcompile.nests.transforms import effects, in_place_of, lost_checks, reloop, rewrite_nest, scanned

# A split may copy a loop's body. Past this many pieces, splitting goes on only while they stay small.
_MOST_PIECES = 12
_MOST_SPLITS = 256
_MOST_FOLD_PIECES = 6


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
        for point in _turning_points(nodes, loop) if loop not in in_order else ():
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


def split_at_masks(nest: Nest, thinnest: int) -> None:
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
        yield reloop(update, {loop: part + start}, in_place_of(update.loops, loop, [part]))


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


def loosen_masks(nest: Nest) -> None:
    """Where the outer loops' part of a mask keeps a read in range, drops the rest, so that all lanes share the mask."""
    innermost = {update.loops[-1] for update in nest.updates if update.loops}

    def loosened(node: Node) -> Node | None:
        if not isinstance(node, Read) or bounds_in(*node.coordinates) or innermost.isdisjoint(node.mask.free):
            return None
        facts = [part for part in conjuncts(node.mask) if isinstance(part, NonNegative) and not part.operands]
        facts = [fact for fact in facts if innermost.isdisjoint(fact.free)]
        if any(build.open_claims(node.coordinates, type_of(node.tensor).shape, [fact.size for fact in facts])):
            return None
        return build.read(node.tensor, node.coordinates, functools.reduce(operator.and_, facts, TRUE))

    if any(isinstance(node, Read) and loosened(node) for node in nest.nodes()):
        rewrite = Rewrite(hook=loosened)
        rewrite_nest(nest, lambda update: [(rewrite, update.loops)])
