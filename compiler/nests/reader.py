"""From a `loops.nest` op to a `Nest`.

A loop's variable is named by its extent and by how many loops of that extent are around it. So two nests that compute
the same thing give the same nodes, and so do two loops, one after the other, over the same row.
"""

from __future__ import annotations

from xdsl.ir import Block, Operation, SSAValue

from kcompile.dialects import loops, scalars, schedule, sizes
from kcompile.dialects.sizes import Size, Slot
from kcompile.dialects.syntax import line_of
from kcompile.dialects.types import dtype_of, type_of
from kcompile.nests import build, drafts
from kcompile.nests.nest import Nest, Result, Update
from kcompile.nests.scalars import TRUE, Carried, Coordinate, Node, Var, at_line, raises, walk

# A `case` that does not match an op's class is slow, since xDSL's ops are abstract base classes.
_COMMONEST = {scalars.ReadOp, scalars.ApplyOp, scalars.ConstantOp}


def read_nest(op: loops.NestOp) -> Nest:
    """Loops of extent 1 are left out."""
    if (held := drafts.graph_of(op)) is not None:
        return held
    results = [
        Result(type_of(result), [], combiner.data, init)
        for result, combiner, init in zip(op.results, op.combiners, op.inits, strict=True)
    ]
    nest = Nest(results, line=line_of(op))
    _Reader(nest).block(op.body.block, ())
    return nest


def evaluate(block: Block, arguments: list[Node]) -> Node:
    """What a block of scalar ops yields."""
    reader, (*ops, last) = _Reader(Nest([])), block.ops
    reader.nodes.update(zip(block.args, arguments, strict=True))
    reader.nodes.update((op.results[0], reader.scalar(op)) for op in ops)
    return reader.node(last.operands[0])


@sizes.memoised
def _filled(expressions: tuple[Size, ...], *indices: Size) -> tuple[Size, ...]:
    def index(atom: sizes.Atom) -> Size:
        return indices[atom.position] if isinstance(atom, Slot) else atom

    return tuple(sizes.substitute(size, index) for size in expressions)


class _Reader:
    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.nodes: dict[SSAValue, Node] = {}
        self.indices: dict[SSAValue, Size] = {}
        self.rows: dict[str, Node] = {}

    def node(self, value: SSAValue) -> Node:
        return self.nodes.get(value) or build.host_number(value)

    def sizes(self, op: scalars.IndexedOp) -> tuple[Size, ...]:
        indices = [self.indices[index] for index in op.indices]
        return _filled(op.sizes, *indices)

    def mask(self, op: scalars.IndexedOp) -> Node:
        return TRUE if (mask := op.mask) is None else self.node(mask)

    def block(self, block: Block, around: tuple[Var, ...]) -> None:
        for op in block.ops:
            with at_line(line_of(op)):
                if type(op) in _COMMONEST:
                    self.value(op, around)
                else:
                    self.op(op, around)

    def enter(self, op: loops.LoopOp, around: tuple[Var, ...]) -> Var | None:
        variable = Var(op.extent, sum(outer.extent == op.extent for outer in around))
        trivial = op.sizes == (1,)
        self.indices[op.variable] = 0 if trivial else variable
        self.block(op.body.block, around if trivial else (*around, variable))
        return None if trivial else variable

    def op(self, op: Operation, around: tuple[Var, ...]) -> None:
        match op:
            case loops.ForOp():
                self.enter(op, around)
            case loops.UpdateOp():
                update = Update(around, self.sizes(op), self.node(op.value), self.mask(op))
                self.nest.results[op.target.data].updates.append(update)
            case loops.FoldOp():
                limits = self.sizes(op)[1:]
                variable = self.enter(op, around)
                for total, combiner, value in zip(op.results, op.combiners, map(self.node, op.yielded), strict=True):
                    self.nodes[total] = build.fold(combiner.data, variable, value, *limits) if variable else value
                    self.keep_effect(total, self.nodes[total], around)
            case loops.WhileOp():
                carried = [Carried.new(dtype_of(start)) for start in op.operands]
                self.nodes.update(zip(op.body.block.args, carried, strict=True))
                self.block(op.body.block, around)
                assert op.body.block.last_op is not None
                condition, *nexts = map(self.node, op.body.block.last_op.operands)
                finals = build.repeat(carried, [*map(self.node, op.operands)], condition, nexts, op.is_open)
                self.nodes.update(zip(op.results, finals, strict=True))
                if not any(result.uses for result in op.results):
                    self.keep_effect(op.results[0], finals[0], around)
            case scalars.BoundOp():
                at = build.bound(self.node(op.operands[0]), op.size, op.mode.data, self.mask(op))
                self.indices[op.result] = at
                self.keep_effect(op.result, at.bound if isinstance(at, Coordinate) else TRUE, around)
            case schedule.KeepOp():
                self.rows[op.row.data] = self.node(op.value)
            case loops.YieldOp() | schedule.PrefetchOp() | schedule.PrefetchResultOp():
                pass
            case _:
                self.value(op, around)

    def value(self, op: Operation, around: tuple[Var, ...]) -> None:
        (result,) = op.results
        node = self.nodes[result] = self.scalar(op)
        self.keep_effect(result, node, around)

    def keep_effect(self, result: SSAValue, value: Node, around: tuple[Var, ...]) -> None:
        if result.first_use is None and any(map(raises, walk(value))):
            self.nest.checks.append(Update(around, (), value))

    def scalar(self, op: Operation) -> Node:
        match op:
            case scalars.ReadOp():
                return build.read(op.operands[0], self.sizes(op), self.mask(op))
            case scalars.ApplyOp() if op.function.data in ("cast", "bitcast"):
                convert = build.cast if op.function.data == "cast" else build.bitcast
                return convert(self.node(op.operands[0]), dtype_of(op.result))
            case scalars.ApplyOp():
                return build.apply(op.function.data, *map(self.node, op.operands))
            case scalars.ConstantOp():
                return build.constant(op.value.data, dtype_of(op.result))
            case scalars.IndexOp():
                return build.index(*self.sizes(op))
            case scalars.NonNegativeOp():
                return build.non_negative(*self.sizes(op))
            case scalars.CheckOp():
                value, holds, first, second = map(self.node, op.operands)
                return build.check(value, holds, op.error.data, op.message.data, first, second)
            case schedule.RecallOp():
                return self.rows[op.row.data]
        assert isinstance(op, loops.ScanOp), f"{op.name} cannot stand in a nest"
        loop = op.parent_op()
        assert isinstance(loop, loops.ForOp)
        variable, value = self.indices[loop.variable], self.node(op.value)
        return build.scan(op.combiner.data, variable, value) if isinstance(variable, Var) else value
