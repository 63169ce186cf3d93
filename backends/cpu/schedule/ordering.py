"""`cpu-read-in-order`: expects fused nests, and simplifies the indices inside each fold over a group of a sort.

    offsets, order = group(dst)                                   offsets, col = group(dst, carrying src)
    sum(w[dst[order[k]]] * x[src[order[k]]] for k in group n)  => sum(w[n] * x[col[k]] for k in group n)

The index that was sorted is the group's own row, so what it gathers leaves the fold. If the order then serves only to
read one other vector, the sort moves that vector's elements instead, and the folds read them one after another.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from kcompile.dialects import launches, loops, sizes
from kcompile.dialects.queries import outermost, runs_on, sizes_in
from kcompile.dialects.types import TensorType, type_of
from kcompile.nests import build, transforms
from kcompile.nests.nest import Nest
from kcompile.nests.reader import read_nest
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import Node, Read, bounds_in
from kcompile.nests.sorted_rows import Vector, ordered, with_its_own_row
from kcompile.nests.writer import replace_nest


@dataclass(frozen=True)
class ReadInOrder(ModulePass):
    name = "cpu-read-in-order"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for group in [group for group in outermost(op, loops.GroupOp) if runs_on(group, "cpu")]:
            found: set[Vector | None] = set()
            for user in _users(group):
                if isinstance(user, loops.NestOp) and user.parent is group.parent:
                    transforms.rewrite_folds(nest := read_nest(user), with_its_own_row)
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


def _read_through(group: loops.GroupOp, nest: Nest) -> set[Vector | None]:
    """The vectors that the nest reads through the order, and None if it has any other use for that."""
    found: set[Vector | None] = set()
    pending, seen = [root for update in nest.updates for root in update.roots], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if (read := ordered(node)) and read.group is group:
            found.add(read.vector)
            pending += bounds_in(read.position)
        elif isinstance(node, Read) and node.tensor is group.order:
            found.add(None)
        else:
            pending += node.operands
    return found


def _is_ready(vector: Vector, group: loops.GroupOp) -> bool:
    """Whether the vector exists, and its sizes are known, before the sort."""
    known = sizes.symbols((*type_of(vector.tensor).shape, *type_of(vector.tensor).strides, *sizes_in(group)))
    if not sizes.non_negative(vector.step) or not set(sizes.symbols(vector[1:])) <= set(known):
        return False
    op: Operation | None = group
    while op is not None and op is not vector.tensor.owner:
        op = op.next_op
    return op is None


def _carry(group: loops.GroupOp, vector: Vector) -> None:
    dtype, shape = type_of(vector.tensor).dtype, type_of(group.keys).shape
    view = launches.ViewOp(vector.tensor, vector.start, TensorType.of(dtype, shape, "cpu", [vector.step]))
    types = [group.offsets.type, TensorType.of(dtype, shape, "cpu")]
    new = loops.GroupOp.create(
        operands=[group.keys, view.result], result_types=types, properties=group.properties, attributes=group.attributes
    )
    view.location = new.location = group.location
    Rewriter.insert_op([view, new], InsertPoint.before(group))

    def hook(node: Node) -> Node | None:
        read = ordered(node)
        return build.read(new.order, [rewrite.size(read.position)]) if read and read.group is group else None

    rewrite = Rewrite(hook=hook)
    for user in _users(group):
        assert isinstance(user, loops.NestOp)
        transforms.rewrite_nest(nest := read_nest(user), lambda update: [(rewrite, update.loops)])
        replace_nest(user, nest)
    group.offsets.replace_all_uses_with(new.offsets)
    Rewriter.erase_op(group)
