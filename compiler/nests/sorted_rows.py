"""Folds over the groups of a `loops.group`, in which the index that was sorted is the group's own row.

sum(w[dst[order[k]]] * v[order[k]] for k in group n)     is     sum(w[n] * v[order[k]] for k in group n)
"""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import SSAValue

from kcompile.dialects import launches, loops, scalars, sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import type_of
from kcompile.nests import build
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import TRUE, Apply, Bound, Coordinate, Fold, Node, Read, bounds_in


class Vector(NamedTuple):
    """Elements of a tensor that lie evenly apart."""

    tensor: SSAValue
    start: Size
    step: Size


class Ordered(NamedTuple):
    """The read `vector[group.order[position]]`."""

    group: loops.GroupOp
    vector: Vector
    position: Size

    @property
    def is_key(self) -> bool:
        keys = self.group.keys
        base, start = (view.base, view.offset) if isinstance(view := keys.owner, launches.ViewOp) else (keys, 0)
        return self.vector == (base, start, type_of(keys).strides[0])


def given(tensor: SSAValue, at: Size, limit: Size) -> Size:
    """An index that the compiler made, and that needs no check."""
    return build.bound(build.read(tensor, [at]), limit, "given")


def _loaded(at: Size | Node) -> Read | None:
    """The element that an index is, but for a cast from a narrower integer."""
    node = at.bound if isinstance(at, Coordinate) else at
    value = node.value if isinstance(node, Bound) and node.mask is TRUE else None
    if isinstance(value, Apply) and value.function == "cast" and not value.operands[0].dtype.is_float:
        value = value.operands[0]
    return value if isinstance(value, Read) and value.mask is TRUE else None


def ordered(read: Node | None) -> Ordered | None:
    if not isinstance(read, Read) or read.mask is not TRUE or len(bounds := bounds_in(*read.coordinates)) != 1:
        return None
    place = _loaded(bounds[0])
    if place is None or not isinstance(group := place.tensor.owner, loops.GroupOp):
        return None
    # A check on a position outlives the reads through it, and would still need the order.
    if place.tensor is not group.order or group.carried is not None or bounds[0].mode in scalars.RAISING_MODES:
        return None
    edge, offset = Coordinate(bounds[0]), type_of(read.tensor).offset(read.coordinates)
    start = sizes.substitute(offset, lambda atom: 0 if atom is edge else atom)
    second = sizes.substitute(offset, lambda atom: 1 if atom is edge else atom)
    if sizes.free(start) or sizes.free(second) or offset != start + (second - start) * edge:
        return None
    return Ordered(group, Vector(read.tensor, start, second - start), place.coordinates[0])


def with_its_own_row(fold: Fold) -> Node | None:
    """None unless the fold runs over one whole group."""
    if (first := _loaded(fold.start)) is None or not isinstance(group := first.tensor.owner, loops.GroupOp):
        return None
    (row,) = first.coordinates
    if first.tensor is not group.offsets or fold.stop != given(group.offsets, row + 1, fold.variable.extent + 1):
        return None

    def hook(node: Node) -> Node | None:
        if isinstance(node, Fold) and node.variable is fold.variable:
            return node  # The same name means a position in another group there.
        if not isinstance(node, Bound) or node.mode not in scalars.RAISING_MODES:
            return None
        found = ordered(_loaded(node))
        if found is None or (found.group, found.position) != (group, fold.variable) or not found.is_key:
            return None
        # The sort must have checked it at least as strictly.
        if node.size + 1 != type_of(group.offsets).numel or group.mode.data not in ("raise", node.mode):
            return None
        return row.bound if isinstance(row, Coordinate) else build.index(row)

    return build.fold(fold.combiner, fold.variable, Rewrite(hook=hook)(fold.value), fold.start, fold.stop)
