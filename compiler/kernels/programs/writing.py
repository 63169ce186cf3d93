"""From a program to IR, for given operands and sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from kcompile.dialects import host
from kcompile.dialects.procedures import ProcedureOp
from kcompile.dialects.queries import walk
from kcompile.dialects.sizes import Size, Symbol
from kcompile.dialects.syntax import location
from kcompile.dialects.types import DType, TensorType, type_of
from kcompile.kernels import procedures, values
from kcompile.kernels.memory import revealed
from kcompile.kernels.programs import bodies
from kcompile.kernels.programs.bodies import Load, Loop, Statement
from kcompile.kernels.programs.steps import Launch, Procedure, Rename, Repeat, Step, Verbatim, new_symbol
from kcompile.nests import build
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import FALSE, TRUE, Carried, Node, at_line
from kcompile.nests.writer import write_nest
from kcompile.passes.unify_sizes import replace_symbols


def write_steps(
    steps: Sequence[Step], block: Block, known: dict[SSAValue, SSAValue], symbols: Mapping[Symbol, Size], device: str
) -> None:
    """`known` gives the value of each placeholder, and gains those that the steps define."""
    symbols = dict(symbols)
    for step in steps:
        if isinstance(step, Rename):
            known[step.new] = known[step.old]
            continue
        if isinstance(step, Repeat):
            op: Operation = _write_loop(step, known, symbols, device)
        else:
            op = _op_of(step)
            if isinstance(op, host.BindOp):
                symbols[op.symbol] = new_symbol()
            for inner in walk(op):
                if any(operand in known for operand in inner.operands):
                    inner.operands = [known.get(operand, operand) for operand in inner.operands]
            _retype(op, symbols, device)
        block.add_op(op)
        known.update(zip(step.results, op.results, strict=False))


def _retype(op: Operation, symbols: Mapping[Symbol, Size], device: str) -> None:
    if symbols:
        replace_symbols([op], symbols)
    for value in (*op.results, *(argument for region in op.regions for argument in region.block.args)):
        if isinstance(type := value.type, TensorType) and type.device != device:
            Rewriter.replace_value_with_new_type(value, TensorType(type.data._replace(device=device)))


def _op_of(step: Step) -> Operation:
    if isinstance(step, Verbatim):
        return step.op.clone()
    if isinstance(step, Launch):
        return write_nest(step.nest)
    assert isinstance(step, Procedure)
    return write_procedure(step)


def _write_loop(
    loop: Repeat, known: Mapping[SSAValue, SSAValue], symbols: Mapping[Symbol, Size], device: str
) -> Operation:
    body = Block(arg_types=[variable.inside.type for variable in loop.variables])
    op = host.WhileOp(known[loop.condition], [known[variable.start] for variable in loop.variables], body)
    op.location = location(loop.line)
    _retype(op, symbols, device)
    inside = {**known, **{variable.inside: arg for variable, arg in zip(loop.variables, body.args, strict=True)}}
    write_steps(loop.body, body, inside, symbols, device)
    body.add_op(host.YieldOp([inside[loop.goes_on], *(inside[variable.next] for variable in loop.variables)]))
    return op


def write_procedure(procedure: Procedure) -> ProcedureOp:
    with at_line(procedure.line):
        effects = _Chain(procedure).after(procedures.after(TRUE, build.index(procedure.loop)), procedure.body)
        types = list(map(type_of, procedure.starts))
        op = procedures.write(procedure.loop, effects, types, list(procedure.starts.values()))
    op.location = location(procedure.line)
    return op


class _Chain:
    """Threads statements through a chain of effects."""

    def __init__(self, procedure: Procedure) -> None:
        self.targets = {tensor: target for target, tensor in enumerate(procedure.starts)}
        self.nodes: dict[Node, Node] = {}
        self.rewrite = Rewrite(hook=self.nodes.get)
        telling: dict[SSAValue, set[tuple[int, Size]]] = {}
        for access in bodies.statements_in(procedure.body):
            if not isinstance(access, Loop):
                own = {pair for pair in enumerate(access.coordinates) if revealed(pair[1], [procedure.loop])}
                telling[access.tensor] = own & telling.get(access.tensor, own)
        self.unshared = {tensor for tensor, own in telling.items() if own or procedure.loop.extent == 1}
        """The tensors in which no two iterations meet, so that nothing need be atomic."""

    def after(self, effects: Node, body: Sequence[Statement]) -> Node:
        for statement in body:
            if isinstance(statement, Loop):
                effects = self._loop(effects, statement)
                continue
            dtype, mask = type_of(statement.tensor).dtype, self.rewrite(statement.mask)
            place = self.targets[statement.tensor], tuple(map(self.rewrite.size, statement.coordinates)), mask
            old = build.constant(0, dtype) if mask is FALSE else procedures.load(effects, dtype, *place)
            if isinstance(statement, Load):
                self.nodes[statement.result], effects = old, procedures.after(effects, old)
            elif mask is not FALSE:
                value, combiner = self.rewrite(statement.value), statement.combiner
                if combiner != "set" and statement.tensor in self.unshared:
                    operands = [build.cast(node, values.computed_as(dtype)) for node in (old, value)]
                    value, combiner = build.cast(build.apply(combiner, *operands), dtype), "set"
                effects = procedures.store(effects, value, combiner, *place)
        return effects

    def _loop(self, effects: Node, loop: Loop) -> Node:
        so_far, starts = Carried.new(DType.BOOL), [self.rewrite(variable.start) for variable in loop.variables]
        inner = self.after(so_far, loop.body)
        *finals, effects = build.repeat(
            [*(variable.inside for variable in loop.variables), so_far],
            [*starts, effects],
            self.rewrite(loop.condition),
            [*(self.rewrite(variable.next) for variable in loop.variables), inner],
            loop.is_open,
        )
        self.nodes.update((variable.final, final) for variable, final in zip(loop.variables, finals, strict=True))
        return effects
