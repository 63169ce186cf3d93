"""Adds a loop's sparse contributions straight into its totals, as the gradients of a table or of stacked weights are.

    while (%total = zeros) {                              while (%total = zeros) {
      %part = if %c { zeros }                               %next = if %c { %total }
              else { scatter into zeros }        becomes            else { scatter into %total }
      %next = %total + %part                              }
    }

Expects nests as they were lowered. A step then costs as much as its part, and not as much as the whole total. A total
that starts from +0.0 never holds -0.0, so leaving out the addition of a zero changes no bit.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from kcompile.dialects import host, loops, primitives
from kcompile.dialects.queries import walk
from kcompile.dialects.syntax import line_of
from kcompile.dialects.types import type_of
from kcompile.nests import build
from kcompile.nests.nest import Nest, Result, tabulate
from kcompile.nests.reader import read_nest
from kcompile.nests.scalars import Apply, Node, Read, at_line
from kcompile.nests.writer import replace_nest, write_nest


@dataclass(frozen=True)
class AccumulateInPlace(ModulePass):
    name = "accumulate-in-place"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for loop in [inner for inner in walk(op) if isinstance(inner, host.WhileOp)]:
            for position, (start, total) in enumerate(zip(loop.starts, loop.body.block.args, strict=True), start=1):
                following = _uncopied(host.yielded(loop.body)[position])
                if total.has_one_use() and _is_zeros(start) and (part := _added_to(total, following)):
                    if (summed := _onto(total, part, loop.body.block)) is not None:
                        Rewriter.replace_op(following.owner, [], [summed])  # type: ignore[arg-type]


def _result(value: SSAValue) -> Result | None:
    if not isinstance(op := value.owner, loops.NestOp) or len(op.results) != 1:
        return None
    return None if (nest := read_nest(op)).checks else nest.results[0]


def _element(value: SSAValue) -> tuple[Node, list[SSAValue | None]] | None:
    """A map's element, and for that and each of its operands, the tensor whose same element it is, if any."""
    if (result := _result(value)) is None or not result.is_map:
        return None
    node, at = result.updates[0].value, result.updates[0].coordinates

    def source(item: Node) -> SSAValue | None:
        is_same = isinstance(item, Read) and item.coordinates == at and item.tensor.type == value.type
        return item.tensor if isinstance(item, Read) and is_same else None

    return node, list(map(source, (node, *node.operands)))


def _uncopied(value: SSAValue) -> SSAValue:
    found = _element(value) if value.has_one_use() else None
    return _uncopied(source) if found and (source := found[1][0]) and source.has_one_use() else value


def _is_zeros(value: SSAValue) -> bool:
    if (found := _element(value)) is None:
        return False
    return _is_zeros(source) if (source := found[1][0]) else found[0] is build.constant(0, found[0].dtype)


def _added_to(total: SSAValue, value: SSAValue) -> SSAValue | None:
    node, sources = _element(value) or (None, [])
    is_sum = isinstance(node, Apply) and node.function == "add" and node.dtype in primitives.FLOATS
    return sources[2] if is_sum and sources[1] is total else None


def _onto(total: SSAValue, part: SSAValue, block: Block) -> SSAValue | None:
    """`total + part`, by a change to what makes the part, for its one user. None if there is no cheaper way."""
    if _is_zeros(part):
        return total
    source = _uncopied(part)
    if not source.has_one_use() or source.type != total.type or not isinstance(source, OpResult):
        return None
    if source.op.parent is not block:  # It may have been made before the loop.
        return None
    if isinstance(source.op, host.IfOp):
        for region in source.op.regions:
            end = region.block.last_op
            assert end is not None
            own = end.operands[source.index]
            end.operands[source.index] = _onto(total, own, region.block) or _sum(total, own, end)
        return source
    result = _result(source)
    if result is None or not isinstance(result.init, SSAValue) or not _is_zeros(result.init):
        return None
    is_one_patch = result.combiner == "set" and len(result.updates) == 1 and not result.updates[0].is_scatter
    if result.combiner != "add" and not is_one_patch:
        return None
    assert isinstance(source.op, loops.NestOp)
    return replace_nest(
        source.op, Nest([replace(result, combiner="add", init=total)], line=line_of(source.op))
    ).results[0]


def _sum(total: SSAValue, part: SSAValue, before: Operation) -> SSAValue:
    with at_line(line_of(before.parent_op() or before)):
        op = write_nest(Nest([tabulate(type_of(total), lambda at: build.read(total, at) + build.read(part, at))]))
    Rewriter.insert_op(op, InsertPoint.before(before))
    return op.results[0]
