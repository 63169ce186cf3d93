"""Looks through the nests that compute nothing, and drops those that repeat an earlier one.

A view, a broadcast, a fill or an `arange` becomes arithmetic on the coordinates of whoever reads it, so that later
passes see the memory that is really read. A fill that a result starts from becomes a number. A view that is needed as
a tensor becomes a `host.view`, unless a kernel can just as well write it in the first place.

In a chain of reshapes, each coordinate holds several of the one before, and so they grow exponentially. A view whose
coordinates have become heavy stays a nest, and the chain starts afresh from its result.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from kcompile.dialects import host, loops
from kcompile.dialects.queries import outermost
from kcompile.dialects.types import type_of
from kcompile.nests import drafts, patches, transforms
from kcompile.nests.nest import Nest, Result, Update
from kcompile.nests.reader import read_nest
from kcompile.nests.rewriting import Rewrite, element_of
from kcompile.nests.scalars import TRUE, Apply, Constant, HostNumber, Index, Node, Read, is_heavy


@dataclass(frozen=True)
class InlineViews(ModulePass):
    name = "inline-views"
    takes_drafts = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        views: dict[SSAValue, Update] = {}
        alone: list[SSAValue] = []
        maps: set[SSAValue] = set()
        computed: dict[object, SSAValue] = {}

        def hook(node: Node) -> Node | None:
            if not isinstance(node, Read) or node.tensor not in views:
                return None
            return element_of(views[node.tensor], [*map(rewrite.size, node.coordinates)], rewrite(node.mask))

        rewrite = Rewrite(hook=hook)
        for nest_op in outermost(op, loops.NestOp):
            nest = read_nest(nest_op)
            if _look_through(nest, views, rewrite):
                nest_op = drafts.redraft(nest_op, nest)
            for value, result in zip(nest_op.results, nest.results, strict=True):
                if (twin := computed.setdefault((nest_op.parent, _essence(result)), value)) is not value:
                    value.replace_all_uses_with(twin)
                elif result.is_map:
                    maps.add(value)
                    if _computes_nothing(source := result.updates[0].value) and not is_heavy(source.expressions):
                        views[value] = result.updates[0]
                        if len(nest.results) == 1 and not nest.checks:
                            alone.append(value)
        for view in reversed(alone):
            _keep_as_view(view, views[view], maps)


def _look_through(nest: Nest, views: dict[SSAValue, Update], rewrite: Rewrite) -> bool:
    changed = False
    for result in nest.results:
        if isinstance(result.init, SSAValue) and result.init in views:
            source = views[result.init]
            if isinstance(source.value, Constant):
                result.init, changed = source.value.value, True
            elif isinstance(read := source.value, Read) and read.coordinates == source.coordinates:
                if type_of(read.tensor).shape == result.type.shape and read.mask is TRUE:
                    result.init, changed = read.tensor, True
    for target, result in enumerate(nest.results):
        if mapped := patches.as_map(result):
            nest.results[target], changed = mapped, True
    if any(tensor in views for tensor in nest.tensors_read()):
        transforms.rewrite_nest(nest, lambda update: [(rewrite, update.loops)])
        changed = True
    return changed


def _essence(result: Result) -> object:
    updates = tuple((update.loops, update.coordinates, update.value, update.mask) for update in result.updates)
    init = result.init if isinstance(result.init, SSAValue) else repr(result.init)
    return result.type, result.combiner, init, updates


def _computes_nothing(node: Node) -> bool:
    if isinstance(node, Apply) and node.function == "cast" and isinstance(node.operands[0], HostNumber):
        return True
    if isinstance(node, Read):
        return node.operands == (TRUE,)
    return isinstance(node, Constant | HostNumber | Index) and not node.operands


def _keep_as_view(value: SSAValue, update: Update, maps: set[SSAValue]) -> None:
    op = value.owner
    assert isinstance(op, loops.NestOp)
    users = [use.operation for use in value.uses]
    if not users:
        Rewriter.erase_op(op)
        return
    view = transforms.as_view(update, type_of(value))
    if view is None:
        return
    if not all(isinstance(user, host.CallOp | host.ItemOp | loops.GroupOp) for user in users):
        type = type_of(view.result)
        is_whole = view.offset == 0 and type.lies_like(type_of(value)) and type.numel == type_of(view.base).numel
        if not is_whole or view.base in maps or not isinstance(view.base.owner, Operation):
            view.erase()
            return
    view.location = op.location
    Rewriter.replace_op(op, view)
