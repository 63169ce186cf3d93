"""A nest whose body is still a graph.

A program has one small nest for each of its thousands of ops, and every pass up to fusion only wants their graphs.
Writing those as scalar ops and reading them back would take longer than the passes do. So a *draft* is a `loops.nest`
whose body is one op, which holds the graph and uses the values in it. `read_nest` gives that graph as it is, and
`write_out` turns a draft into an ordinary nest, for code that looks at the ops.
"""

from __future__ import annotations

from dataclasses import replace

from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import irdl_op_definition, prop_def, var_operand_def

from kcompile.dialects import loops, sizes
from kcompile.dialects.formats import FormattedOp
from kcompile.dialects.queries import outermost
from kcompile.dialects.syntax import SizesAttr, line_of, location
from kcompile.dialects.types import type_of
from kcompile.nests import build, transforms
from kcompile.nests.nest import Nest, Result, Update
from kcompile.nests.rewriting import Rewrite, shared_variables
from kcompile.nests.scalars import Fold, HostNumber, Node, Read, Scan, Var, While, at_line
from kcompile.nests.writer import replace_nest, write_nest


@irdl_op_definition
class DraftOp(FormattedOp):
    """Its operands are what the graph reads, as it is called now; `named` is what the graph calls them."""

    name = "loops.draft"
    inputs = var_operand_def()
    symbols = prop_def(SizesAttr)

    def hold(self, update: Update | None, named: tuple[SSAValue, ...]) -> None:
        self.update, self.named = update, named

    def drop_all_references(self) -> None:
        """The table of interned nodes leads to the IR, so IR that led back to the nodes would never be freed."""
        super().drop_all_references()
        self.hold(None, ())


def _draft_in(op: Operation) -> DraftOp | None:
    first = op.regions[0].block.first_op if type(op) is loops.NestOp else None
    return first if type(first) is DraftOp else None


def is_draft(op: Operation) -> bool:
    return _draft_in(op) is not None


@sizes.memoised
def _symbols(*expressions: sizes.Size) -> SizesAttr:
    return SizesAttr(tuple(sizes.symbols(expressions)))


def _held(update: Update) -> DraftOp | None:
    """None unless reading the written nest would give this very graph, with these names for its loop variables."""
    values: list[SSAValue] = []
    expressions = [*update.coordinates, *(loop.extent for loop in update.loops)]
    pending: list[tuple[Node, tuple[Var, ...]]] = [(root, update.loops) for root in update.roots]
    seen: set[Node] = set()
    while pending:
        node, around = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        expressions += node.expressions
        if isinstance(node, Read | HostNumber):
            values.append(node.tensor if isinstance(node, Read) else node.value)
        elif isinstance(node, Fold):
            while around and around[-1] not in node.free:
                around = around[:-1]
            around = (*around, node.variable)
            if node.is_ragged or around != shared_variables(*(loop.extent for loop in around)):
                return None
        elif isinstance(node, Scan | While):
            return None
        pending += [(operand, around) for operand in node.operands]
    draft = DraftOp.create(operands=values, properties={"symbols": _symbols(*expressions)})
    draft.hold(update, tuple(values))
    return draft


def draft_nest(nest: Nest) -> loops.NestOp:
    """As `write_nest`, which it is for all but a nest of one update."""
    if len(nest.results) != 1 or len((result := nest.results[0]).updates) != 1 or nest.checks:
        return write_nest(nest)
    (update,) = result.updates
    if update.loops != shared_variables(*(loop.extent for loop in update.loops)):
        if transforms.scanned(update):
            return write_nest(nest)
        update = transforms.reordered(update, update.loops)
    if (draft := _held(update if update.line else replace(update, line=nest.line))) is None:
        return write_nest(nest)
    op = loops.NestOp.of([result.type], [result.combiner], [result.init], Block([draft]))
    op.location = location(nest.line)
    return op


def redraft(old: loops.NestOp, nest: Nest) -> loops.NestOp:
    """As `replace_nest`, but a draft stays one, and keeps its result so that the graphs that read it stay right."""
    if not is_draft(old):
        return replace_nest(old, nest)
    return _refilled(old, draft_nest(nest))


def _refilled(old: loops.NestOp, new: loops.NestOp) -> loops.NestOp:
    old.body.erase_block(old.body.block)
    old.body.add_block(new.body.detach_block(new.body.block))
    old.operands, old.properties = new.operands, new.properties
    new.erase()
    return old


def graph_of(op: loops.NestOp) -> Nest | None:
    """None if the op is no draft."""
    if (draft := _draft_in(op)) is None:
        return None
    assert draft.update is not None
    if (current := tuple(draft.operands)) != draft.named:
        draft.hold(_rebound(draft.update, dict(zip(draft.named, current, strict=True))), current)
    result = Result(type_of(op.results[0]), [draft.update], op.combiners.data[0].data, op.inits[0])
    return Nest([result], line=line_of(op))


def _rebound(update: Update, values: dict[SSAValue, SSAValue]) -> Update:
    def hook(node: Node) -> Node | None:
        if isinstance(node, Read):
            with at_line(node.line):
                return build.read(values[node.tensor], [*map(rewrite.size, node.coordinates)], rewrite(node.mask))
        return build.host_number(values[node.value]) if isinstance(node, HostNumber) else None

    rewrite = Rewrite(hook=hook)
    return rewrite.update(update)


def write_out(op: Operation) -> None:
    """Gives `op`, and every draft inside it, a body of scalar ops."""
    for nest_op in [op] if isinstance(op, loops.NestOp) else outermost(op, loops.NestOp):
        if (nest := graph_of(nest_op)) is not None:
            _refilled(nest_op, write_nest(nest))
