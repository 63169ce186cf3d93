"""Whether a read visits every element of a map that a check depends on, so that inlining keeps the check whole."""

from __future__ import annotations

from collections.abc import Container

from kcompile.dialects import loops, sizes
from kcompile.dialects.sizes import Atom, Size
from kcompile.dialects.types import contiguous_strides, type_of
from kcompile.nests.nest import Update
from kcompile.nests.scalars import TRUE, Coordinate, Node, Read, Var
from kcompile.passes.fusion.costs import Nesting


def covers(read: Read, around: Nesting, update: Update, check: Node, never_zero: Container[Size]) -> bool:
    pairs = [(own, at) for own, at in zip(update.coordinates, read.coordinates, strict=True) if own in check.free]
    extents = [own.extent for own, _ in pairs if isinstance(own, Var)]
    flat = sizes.recombine(sum(at * step for (_, at), step in zip(pairs, contiguous_strides(extents), strict=True)))
    digits = [(sizes.slope(flat, atom), _values(atom, around)) for atom in sizes.factors(flat) if atom.free]
    whole = [(step, count) for step, count in digits if step is not None and count is not None]
    if read.mask is not TRUE or len(whole) < len(digits) or sizes.span(whole) != sizes.product(extents):
        return False
    others = [
        loop for loop in (*around.loops, *(fold.variable for fold in around.folds)) if loop not in sizes.free(flat)
    ]
    ragged = {fold.variable for fold in around.folds if fold.is_ragged}
    return all(loop not in ragged and _runs(loop, never_zero, around) for loop in others)


def _runs(loop: Var, never_zero: Container[Size], around: Nesting) -> bool:
    if isinstance(loop.extent, int):
        return loop.extent > 0
    # With no groups to walk, the grouping itself has refused every key.
    rows = any(loop in sizes.free(fold.start) for fold in around.folds)
    return rows or all(symbol in never_zero for symbol in sizes.symbols([loop.extent]))


def _values(atom: Atom, around: Nesting) -> Size | None:
    """The n such that `atom` takes every value below n."""
    ragged = {fold.variable: fold for fold in around.folds if fold.is_ragged}
    if isinstance(atom, Var):
        return None if atom in ragged else atom.extent
    # The order of a grouping is a permutation, and walking every group visits all of it.
    order = _element_of_group(atom)
    if order is None or order.coordinates[0] not in ragged:
        return None
    offsets = _element_of_group(ragged[order.coordinates[0]].start)
    if offsets is None or not isinstance(row := offsets.coordinates[0], Var) or row in ragged:
        return None
    return type_of(order.tensor).shape[0] if row.extent + 1 == type_of(offsets.tensor).shape[0] else None


def _element_of_group(at: Size) -> Read | None:
    if not isinstance(at, Coordinate):
        return None
    read = next((node for node in (at.bound.value, *at.bound.value.operands) if isinstance(node, Read)), None)
    return read if read and isinstance(read.tensor.owner, loops.GroupOp) and at.bound.mask is TRUE else None
