"""Keeps the memory of a gradient from growing with the number of time steps, where checkpoints alone would not.

A loop inside a procedure has a tape as long as it runs. If it carries state and may be long, it is cut into chunks of
bounded work, which a loop of the host repeats; and that loop is checkpointed.

A loop of the host saves the tensors that each trip reads. Of a history such as `x[t, i]`, that should be one row.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects.builtin import i1
from xdsl.ir import SSAValue

from kcompile.dialects import host, sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, type_of
from kcompile.kernels.adjoints.activity import Activity
from kcompile.kernels.adjoints.tapes import loops_with_state
from kcompile.kernels.programs import bodies
from kcompile.kernels.programs.bodies import Load, Loop, Statement, Store, Variable, carrying
from kcompile.kernels.programs.steps import Launch, Procedure, Repeat, Step, Steps, placeholder
from kcompile.nests import build
from kcompile.nests.nest import Result, Update, tabulate
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import Apply, Carried, Coordinate, Node, Read, Var, at_line, conjuncts

# The work of a chunk is counted in trips of loops. Each parallel iteration makes enough to repay storing its variables,
# all together enough to repay the launches, and several for each element that a checkpoint copies.
_TRIPS_PER_ITERATION, _TRIPS_PER_CHUNK, _TRIPS_PER_ELEMENT = 64, 1 << 14, 4


def bounded(steps: Sequence[Step], activity: Activity, changing: frozenset[SSAValue] = frozenset()) -> list[Step]:
    """The steps, with the same results. `changing` are the tensors that the loops around them change."""
    found = Steps()
    for step in steps:
        if isinstance(step, Repeat):
            own = [*(each.inside for each in step.variables), *(x for inner in step.body for x in inner.results)]
            found.add(replace(step, body=bounded(step.body, activity, changing.union(own))))
        elif isinstance(step, Launch):
            by_rows = _by_rows(found, changing)
            results = [replace(each, updates=list(map(by_rows.update, each.updates))) for each in step.nest.results]
            found.add(Launch(replace(step.nest, results=results), step.outputs))
        elif isinstance(step, Procedure):
            stateful = loops_with_state(step, activity)
            cuts = [isinstance(each, Loop) and each in stateful and _may_be_long(each, step) for each in step.body]
            with at_line(step.line):
                _in_chunks(found, replace(step, body=bodies.rewritten(step.body, _by_rows(found, changing))), cuts)
        else:
            found.add(step)
    return found.steps


def _by_rows(steps: Steps, changing: frozenset[SSAValue]) -> Rewrite:
    """Where a whole launch reads one row of a tensor, it reads a copy of that row."""

    @functools.cache
    def row(tensor: SSAValue, subscript: Node) -> SSAValue:
        type = type_of(tensor)
        length, *shape = type.shape
        exists = build.non_negative(length - 1)
        at = build.bound(
            build.select(subscript < 0, subscript + build.index(length), subscript), length, "clamp", exists
        )
        return steps.compute(tabulate(steps.type(type.dtype, *shape), lambda on: build.read(tensor, (at, *on), exists)))

    def from_row(node: Node) -> Node | None:
        if not isinstance(node, Read) or node.tensor not in changing or len(node.coordinates) < 2:
            return None
        first, *rest = node.coordinates
        if not isinstance(first, Coordinate) or first.bound.value.free:
            return None
        return build.read(row(node.tensor, first.bound.value), list(map(rewrite.size, rest)), rewrite(node.mask))

    rewrite = Rewrite(hook=from_row)
    return rewrite


def _budget(loop: Loop, procedure: Procedure) -> Size:
    """The trips that one parallel iteration makes in a chunk."""
    loaded = dict.fromkeys(each.tensor for each in bodies.statements_in(loop.body) if isinstance(each, Load))
    trips = _TRIPS_PER_CHUNK + _TRIPS_PER_ELEMENT * sum(type_of(tensor).numel for tensor in loaded)
    return _TRIPS_PER_ITERATION + trips // sizes.maximum(procedure.loop.extent, 1)


def _most_trips(loop: Loop) -> Size | None:
    """Its own and those of the loops in it, if each counts from one size to another."""
    inner = [_most_trips(each) for each in loop.body if isinstance(each, Loop)]
    for test in conjuncts(loop.variables[0].next):
        for start, inside, next, _ in loop.variables:
            if isinstance(test, Apply) and test.function in ("lt", "gt") and test.operands[0] is next:
                first, last = build.as_size(start), build.as_size(test.operands[1])
                if first is None or last is None or None in inner or getattr(next, "function", None) != "add":
                    continue
                distance = sizes.greatest(last - first if test.function == "lt" else first - last)
                if next.operands[0] is inside and build.as_size(next.operands[1]) and distance is not None:
                    return distance * (1 + sum(filter(None, inner)))
    return None


def _may_be_long(loop: Loop, procedure: Procedure) -> bool:
    trips = _most_trips(loop)
    is_short = trips is not None and sizes.non_negative(_budget(loop, procedure) - trips)
    return not is_short and loop.condition is loop.variables[0].inside


def _in_chunks(steps: Steps, procedure: Procedure, cuts: Sequence[bool]) -> None:
    """Makes three of the procedure at each statement that `cuts` marks: before that loop, its chunks, and after."""
    if not any(cuts):
        return steps.add(procedure)
    position, own = cuts.index(True), (procedure.loop,)
    before, loop, after = procedure.body[:position], procedure.body[position], procedure.body[position + 1 :]
    assert isinstance(loop, Loop)
    entered = loop.variables[0].start

    def cells(nodes: Sequence[Node]) -> list[SSAValue]:
        return [placeholder(steps.type(node.dtype, procedure.loop.extent)) for node in nodes]

    def piece(into: Steps, body: Sequence[Statement], starts: dict[SSAValue, SSAValue]) -> dict[SSAValue, SSAValue]:
        touched = {each.tensor for each in bodies.statements_in(body) if not isinstance(each, Loop)}
        names = {tensor: placeholder(tensor.type) for tensor in starts if tensor in touched}
        into.add(replace(procedure, body=body, starts={key: starts[key] for key in names}).renamed(names))
        return starts | names

    # A loop that is not entered may be given NaN from a branch that was not taken, so its starts are not stored.
    defined = list(bodies.defined_by(before))
    kept, state = cells(defined), cells([variable.inside for variable in loop.variables])
    stores = [Store(node, cell, own) for node, cell in zip(defined, kept, strict=True)]
    stores += [Store(each.start, cell, own, entered) for each, cell in zip(loop.variables, state, strict=True)]
    blank = {cell: steps.filled(type_of(cell)) for cell in (*kept, *state)}
    values = piece(steps, [*before, *stores], procedure.starts | blank)
    known = {node: build.read(values.pop(cell), own) for node, cell in zip(defined, kept, strict=True)}
    recall = Rewrite(hook=known.get)

    chunk, insides = Steps(), {tensor: placeholder(tensor.type) for tensor in values}
    body = _chunk(loop, state, own, steps.named(_budget(loop, procedure)))
    nexts = piece(chunk, bodies.rewritten(body, recall), insides)
    variables = {
        tensor: Variable(values[tensor], insides[tensor], nexts[tensor], placeholder(tensor.type))
        for tensor in values
        if nexts[tensor] is not insides[tensor]
    }
    goes_on = _any(chunk, nexts[state[0]])
    steps.add(Repeat(_any(steps, values[state[0]]), list(variables.values()), chunk.steps, goes_on))
    values |= {tensor: variable.final for tensor, variable in variables.items()}

    for each, cell in zip(loop.variables, state, strict=True):
        known[each.final] = build.select(recall(entered), build.read(values[cell], own), recall(each.start))
    starts = {tensor: values[tensor] for tensor in procedure.starts}
    return _in_chunks(
        steps, replace(procedure, body=bodies.rewritten(after, recall), starts=starts), cuts[position + 1 :]
    )


def _chunk(loop: Loop, state: Sequence[SSAValue], own: tuple[Var], budget: Size) -> list[Statement]:
    loads = [Load(Carried.new(type_of(cell).dtype), cell, own) for cell in state]
    running, *others = (
        carrying(load.result, each.inside, each.next) for load, each in zip(loads, loop.variables, strict=True)
    )
    unfinished, work = carrying(running.start, Carried.new(DType.BOOL), running.next), Carried.new(DType.I64)
    body, done = _counting_work(loop.body, work + 1)
    running = running._replace(next=running.next & (done < build.index(budget)))
    variables = [running, *others, unfinished, carrying(build.constant(0, DType.I64), work, done)]
    stores = [Store(each.final, cell, own) for each, cell in zip([unfinished, *others], state, strict=True)]
    return [*loads, replace(loop, variables=variables, body=body), *stores]


def _counting_work(body: Sequence[Statement], work: Node) -> tuple[list[Statement], Node]:
    """The statements, and `work` with the trips of their loops added."""
    found = []
    for statement in body:
        if isinstance(statement, Loop):
            so_far = Carried.new(DType.I64)
            inner, done = _counting_work(statement.body, so_far + 1)
            counted = carrying(work, so_far, done)
            statement, work = replace(statement, variables=[*statement.variables, counted], body=inner), counted.final
        found.append(statement)
    return found, work


def _any(steps: Steps, flags: SSAValue) -> SSAValue:
    at = (Var(type_of(flags).shape[0]),)
    cell = steps.compute(Result(steps.type(DType.BOOL), [Update(at, (), build.read(flags, at))], "max", False))
    return steps.host(host.ItemOp(cell, i1))
