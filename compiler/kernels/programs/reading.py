"""From the IR that the interpreter wrote to steps and statements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from xdsl.ir import Block, Operation, SSAValue

from kcompile.dialects import host, loops, primitives, procedures, scalars
from kcompile.dialects.sizes import Size
from kcompile.dialects.syntax import line_of
from kcompile.dialects.types import DType, dtype_of, type_of
from kcompile.kernels import values
from kcompile.kernels.programs.bodies import Load, Loop, Statement, Store, Variable, carrying, counting
from kcompile.kernels.programs.steps import Launch, Procedure, Repeat, Step, Verbatim
from kcompile.nests import build, reader
from kcompile.nests.nest import Nest
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import TRUE, Carried, Check, Node, Var, at_line


def read_steps(block: Block, trips: Mapping[Operation, Size]) -> list[Step]:
    steps: list[Step] = []
    for op in block.ops:
        if isinstance(op, host.WhileOp):
            goes_on, *nexts = host.yielded(op.body)
            variables = list(map(Variable, op.starts, op.body.block.args, nexts, op.results))
            body = read_steps(op.body.block, trips)
            steps.append(Repeat(op.condition, variables, body, goes_on, line_of(op), trips.get(op)))
        elif not isinstance(op, host.YieldOp):
            steps.append(Verbatim(op))
    return steps


def opened(step: Step) -> Step:
    """The step in a form that can be transformed. Its checks are left out, since it has run before and passed them."""
    if isinstance(step, Repeat):
        return replace(step, body=list(map(opened, step.body)))
    if isinstance(step, Launch):
        return Launch(_unchecked(step.nest), step.outputs)
    if isinstance(step, Verbatim) and isinstance(step.op, loops.NestOp):
        return Launch(_unchecked(reader.read_nest(step.op)), step.op.results)
    if isinstance(step, Verbatim) and isinstance(step.op, procedures.ProcedureOp):
        return read_procedure(step.op, step.op.results, in_order=False)
    return step


def _unchecked(nest: Nest) -> Nest:
    rewrite: Rewrite = Rewrite(hook=lambda node: rewrite(node.operands[0]) if isinstance(node, Check) else None)
    results = [replace(result, updates=list(map(rewrite.update, result.updates))) for result in nest.results]
    return Nest(results, line=nest.line)


def read_procedure(op: loops.KernelOp, outputs: Sequence[SSAValue], in_order: bool) -> Procedure:
    """A procedure, or a nest with at most one outermost loop and a tensor as each start. Inner loops run in order."""
    statements = _StatementReader(outputs, in_order)
    statements.block(op.regions[0].block, ())
    starts = dict(zip(outputs, op.operands, strict=True))
    return Procedure(statements.parallel or Var(1), statements.body, starts, line_of(op))


class _StatementReader(reader._Reader):
    def __init__(self, outputs: Sequence[SSAValue], in_order: bool) -> None:
        super().__init__(Nest([]))
        self.outputs, self.in_order = outputs, in_order
        self.parallel: Var | None = None
        self.body: list[Statement] = []
        self.guard: Node = TRUE
        """False in the last, idle run of a loop that was a `loops.for` or a `loops.fold`."""

    def mask(self, op: scalars.IndexedOp) -> Node:
        return self.guard & super().mask(op)

    def keep_effect(self, *_: object) -> None:
        pass

    def op(self, op: Operation, around: tuple[Var, ...]) -> None:
        match op:
            case scalars.CheckOp():
                self.nodes[op.result] = self.node(op.value)
            case procedures.LoadOp():
                self.nodes[op.result] = self._load(op)
            case procedures.StoreOp():
                self._store(op, op.combiner.data)
            case loops.UpdateOp():
                self._store(op, op.combiner)
            case loops.ForOp() if isinstance(op.parent_op(), loops.KernelOp) and (op.extent == 1 or not self.in_order):
                self.parallel = self.indices[op.variable] = Var(op.extent)
                self.block(op.body.block, ())
            case loops.LoopOp():
                self._counted(op)
            case loops.WhileOp():
                self._while(op)
            case _:
                super().op(op, around)

    def _load(self, op: loops.ResultAccessOp) -> Carried:
        tensor = self.outputs[op.target.data]
        result = Carried.new(type_of(tensor).dtype)
        self.body.append(Load(result, tensor, self.sizes(op), self.mask(op)))
        return result

    def _store(self, op: loops.ResultAccessOp, combiner: str) -> None:
        value = self.node(op.value)
        if self.in_order and combiner not in ("set", "add"):
            operands = [build.cast(node, values.computed_as(value.dtype)) for node in (self._load(op), value)]
            value, combiner = build.cast(build.apply(combiner, *operands), value.dtype), "set"
        self.body.append(Store(value, self.outputs[op.target.data], self.sizes(op), self.mask(op), combiner))

    def _inner(self, block: Block, guard: Node) -> list[Statement]:
        outer, self.body, self.guard = (self.body, self.guard), [], guard
        self.block(block, ())
        body, (self.body, self.guard) = self.body, outer
        return body

    def _counted(self, op: loops.LoopOp) -> None:
        running, trips = counting(build.index(op.extent), self.guard)
        self.indices[op.variable] = build.bound(trips.inside, op.extent, "clamp", running.inside)
        body, totals = self._inner(op.body.block, running.inside), []
        if isinstance(op, loops.FoldOp):
            for result, combiner, term in zip(op.results, op.combiners, map(self.node, op.yielded), strict=True):
                start = build.constant(primitives.identity(combiner.data, term.dtype), term.dtype)
                total = Carried.new(term.dtype)
                with at_line(line_of(op)):
                    totals.append(carrying(start, total, build.apply(combiner.data, total, term)))
                self.nodes[result] = totals[-1].final
        self.body.append(Loop(running.inside, [running, trips, *totals], body))

    def _while(self, op: loops.WhileOp) -> None:
        insides = [Carried.new(dtype_of(start)) for start in op.operands]
        self.nodes.update(zip(op.body.block.args, insides, strict=True))
        body = self._inner(op.body.block, self.guard)
        condition, *nexts = map(self.node, host.yielded(op.body))
        starts = list(map(self.node, op.operands))
        if condition is insides[0] and condition.dtype is DType.BOOL:
            starts[0] &= self.guard
        else:
            condition &= self.guard
        variables = list(map(carrying, starts, insides, nexts))
        self.nodes.update((result, variable.final) for result, variable in zip(op.results, variables, strict=True))
        self.body.append(Loop(condition, variables, body, op.is_open))
