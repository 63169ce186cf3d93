"""`cpu-read-in-order`: expects fused nests, and simplifies the indices inside each fold over a group of a sort.

    offsets, order = group(dst)                                   offsets, col = group(dst, carrying src)
    sum(w[dst[order[k]]] * x[src[order[k]]] for k in group n)  => sum(w[n] * x[col[k]] for k in group n)

The index that was sorted is the group's own row, so what it gathers leaves the fold. If the order then serves only to
read one other vector, the sort moves that vector's elements instead, and the folds read them one after another.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from kcompile.backends.cpu.schedule.grouping import given
from kcompile.dialects import launches, loops, scalars, sizes
from kcompile.dialects.queries import outermost, runs_on, sizes_in
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import TensorType, type_of
from kcompile.nests import build, transforms
from kcompile.nests.nest import Nest
from kcompile.nests.reader import read_nest
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import TRUE, Apply, Bound, Coordinate, Fold, Node, Read, bounds_in
from kcompile.nests.writer import replace_nest


class _Vector(NamedTuple):
    """Elements of a tensor that lie evenly apart."""

    tensor: SSAValue
    start: Size
    step: Size


@dataclass(frozen=True)
class ReadInOrder(ModulePass):
    name = "cpu-read-in-order"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for group in [group for group in outermost(op, loops.GroupOp) if runs_on(group, "cpu")]:
            found: set[_Vector | None] = set()
            for user in _users(group):
                if isinstance(user, loops.NestOp) and user.parent is group.parent:
                    transforms.rewrite_folds(nest := read_nest(user), functools.partial(_with_its_own_row, group))
                    found |= _read_through(group, nest)
                    replace_nest(user, nest)
                else:
                    found.add(None)
            if len(found) == 1 and (vector := found.pop()) and _is_ready(vector, group):
                _carry(group, vector)


def _users(group: loops.GroupOp) -> list[Operation]:
    """The kernels, and the ops of the host, that use its order."""

    def outer(op: Operation) -> Operation:
        parent = op.parent_op()
        return outer(parent) if isinstance(parent, loops.KernelOp | loops.LoopOp | loops.WhileOp) else op

    return list(dict.fromkeys(outer(use.operation) for use in group.order.uses))


def _loaded(at: Size | Node) -> Read | None:
    """The element that an index is, but for a cast from a narrower integer."""
    node = at.bound if isinstance(at, Coordinate) else at
    value = node.value if isinstance(node, Bound) and node.mask is TRUE else None
    if isinstance(value, Apply) and value.function == "cast" and not value.operands[0].dtype.is_float:
        value = value.operands[0]
    return value if isinstance(value, Read) and value.mask is TRUE else None


def _through(group: loops.GroupOp, read: Node | None) -> tuple[_Vector, Size] | None:
    """If the read is `vector[order[position]]`: that vector, and the position."""
    if not isinstance(read, Read) or read.mask is not TRUE or len(bounds := bounds_in(*read.coordinates)) != 1:
        return None
    if (place := _loaded(bounds[0])) is None or place.tensor is not group.order:
        return None
    if bounds[0].mode in scalars.RAISING_MODES:  # A check outlives its reads, and would still need the order.
        return None
    edge, offset = Coordinate(bounds[0]), type_of(read.tensor).offset(read.coordinates)
    start = sizes.substitute(offset, lambda atom: 0 if atom is edge else atom)
    second = sizes.substitute(offset, lambda atom: 1 if atom is edge else atom)
    if sizes.free(start) or sizes.free(second) or offset != start + (second - start) * edge:
        return None
    return _Vector(read.tensor, start, second - start), place.coordinates[0]


def _with_its_own_row(group: loops.GroupOp, fold: Fold) -> Node | None:
    if (first := _loaded(fold.start)) is None or first.tensor is not group.offsets:
        return None
    (row,), view = first.coordinates, group.keys.owner
    if fold.stop != given(group.offsets, row + 1, fold.variable.extent + 1):
        return None
    base, start = (view.base, view.offset) if isinstance(view, launches.ViewOp) else (group.keys, 0)
    key = _Vector(base, start, type_of(group.keys).strides[0]), fold.variable

    def hook(node: Node) -> Node | None:
        if not isinstance(node, Bound) or node.mode not in scalars.RAISING_MODES:
            return None
        # The sort must have checked it at least as strictly.
        is_checked = node.size + 1 == type_of(group.offsets).numel and group.mode.data in ("raise", node.mode)
        if not is_checked or _through(group, _loaded(node)) != key:
            return None
        return row.bound if isinstance(row, Coordinate) else build.index(row)

    return build.fold(fold.combiner, fold.variable, Rewrite(hook=hook)(fold.value), fold.start, fold.stop)


def _read_through(group: loops.GroupOp, nest: Nest) -> set[_Vector | None]:
    """The vectors that the nest reads through the order, and None if it has any other use for that."""
    found: set[_Vector | None] = set()
    pending, seen = [root for update in nest.updates for root in update.roots], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if through := _through(group, node):
            found.add(through[0])
            pending += bounds_in(through[1])
        elif isinstance(node, Read) and node.tensor is group.order:
            found.add(None)
        else:
            pending += node.operands
    return found


def _is_ready(vector: _Vector, group: loops.GroupOp) -> bool:
    """Whether the vector exists, and its sizes are known, before the sort."""
    known = sizes.symbols((*type_of(vector.tensor).shape, *type_of(vector.tensor).strides, *sizes_in(group)))
    if not sizes.non_negative(vector.step) or not set(sizes.symbols(vector[1:])) <= set(known):
        return False
    op: Operation | None = group
    while op is not None and op is not vector.tensor.owner:
        op = op.next_op
    return op is None


def _carry(group: loops.GroupOp, vector: _Vector) -> None:
    dtype, shape = type_of(vector.tensor).dtype, type_of(group.keys).shape
    view = launches.ViewOp(vector.tensor, vector.start, TensorType.of(dtype, shape, "cpu", [vector.step]))
    types = [group.offsets.type, TensorType.of(dtype, shape, "cpu")]
    new = loops.GroupOp.create(
        operands=[group.keys, view.result], result_types=types, properties=group.properties, attributes=group.attributes
    )
    view.location = new.location = group.location
    Rewriter.insert_op([view, new], InsertPoint.before(group))

    def hook(node: Node) -> Node | None:
        return build.read(new.order, [rewrite.size(through[1])]) if (through := _through(group, node)) else None

    rewrite = Rewrite(hook=hook)
    for user in _users(group):
        assert isinstance(user, loops.NestOp)
        transforms.rewrite_nest(nest := read_nest(user), lambda update: [(rewrite, update.loops)])
        replace_nest(user, nest)
    group.offsets.replace_all_uses_with(new.offsets)
    Rewriter.erase_op(group)
