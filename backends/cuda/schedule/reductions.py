"""Turns a reduction that is written as updates of its result into a map of folds, which needs no atomics."""

from __future__ import annotations

import functools

from xdsl.ir import SSAValue

from kcompile.backends.cuda.schedule import folds, traffic
from kcompile.backends.cuda.schedule.cursor import Cursor
from kcompile.dialects import primitives
from kcompile.dialects.types import DType
from kcompile.nests import build
from kcompile.nests.nest import Nest, Result, Update
from kcompile.nests.rewriting import substitute
from kcompile.nests.scalars import Fold, Node, Scan, Var, at_line


def as_folds(cursor: Cursor, nest: Nest) -> None:
    """A total that rides along with other work stays as it is, to save a pass, unless results must repeat exactly."""
    reductions = [result for result in nest.results if is_reduction(result)]
    others = {u.loops[0] for result in nest.results if result not in reductions for u in result.updates if u.loops}
    for result in reductions:
        rides_along = result.type.numel == 1 and all(update.loops[0] in others for update in result.updates)
        if cursor.deterministic or not rides_along:
            if shared := shared_folds(result):
                folds.precompute(cursor, nest, shared)
            convert(result)


def _kept(update: Update) -> tuple[Var, ...]:
    return tuple(variable for variable in update.loops if variable in update.coordinates)


def is_reduction(result: Result) -> bool:
    """Whether each update covers the result, with some of its loops as the coordinates and others to spare."""

    def reduces(update: Update) -> bool:
        whole = [at for at, size in zip(update.coordinates, result.type.shape, strict=True) if (at, size) != (0, 1)]
        extents = [size for size in result.type.shape if size != 1]
        covers = [at.extent if isinstance(at, Var) else None for at in whole] == extents
        return covers and len(set(whole)) == len(whole) < len(update.loops)

    if result.combiner == "set" or not result.updates or not all(map(reduces, result.updates)):
        return False
    return not any(isinstance(node, Scan) for node in traffic.nodes_of(result.updates))


def shared_folds(result: Result) -> list[Fold]:
    """With the kept loops outermost, a fold that does not need them all would be repeated for the others."""
    shared = {
        fold: None
        for update in result.updates
        for fold in folds.outer_folds([update])
        if fold.free - set(_kept(update)) and set(_kept(update)) - fold.free
    }
    return list(shared)


def convert(result: Result) -> None:
    first, combiner, dtype = result.updates[0], result.combiner, result.type.dtype
    wide = DType.F32 if dtype.is_half else dtype
    identity = primitives.identity(combiner, wide)
    totals: list[Node] = []
    for update in result.updates:
        with at_line(update.line):
            total = build.select(update.mask, build.cast(update.value, wide), identity)
            for variable in reversed(update.loops):
                total = total if variable in update.coordinates else build.fold(combiner, variable, total)
        pairs = zip(update.coordinates, first.coordinates, strict=True)
        totals.append(substitute(total, {own: common for own, common in pairs if isinstance(own, Var)}))
    if result.init is not None and not isinstance(result.init, SSAValue):
        totals += [build.constant(result.init, wide)] if result.init != identity else []
        result.combiner, result.init = "set", None
    with at_line(first.line):
        value = build.cast(functools.reduce(functools.partial(build.apply, combiner), totals), dtype)
        result.updates = [Update(_kept(first), first.coordinates, value)]
