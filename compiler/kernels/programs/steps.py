"""A program: the steps of the host, over placeholders for tensors, numbers and sizes.

Steps are pure and are never changed, so one may stand in several programs, or in two loops of one. Wherever it stands,
it defines the same placeholders, until the end of that list of steps. The devices in its types mean nothing: it is
written for that of its operands.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from xdsl.dialects.builtin import i1, i64
from xdsl.ir import Attribute, Block, Operation, SSAValue

from kcompile.dialects import host, loops, sizes
from kcompile.dialects.literals import Arguments
from kcompile.dialects.queries import captured, sizes_in
from kcompile.dialects.sizes import Size, Symbol
from kcompile.dialects.syntax import location
from kcompile.dialects.types import DType, TensorType, dtype_of, type_of
from kcompile.kernels.programs import bodies
from kcompile.kernels.programs.bodies import Loop, Statement, Variable
from kcompile.nests import build
from kcompile.nests.nest import Nest, Result, Update, tabulate, variables
from kcompile.nests.scalars import HostNumber, Node, Place, Read, Var, current_line, walk

_serials = itertools.count()


def placeholder(type: Attribute) -> SSAValue:
    return Block(arg_types=[type]).args[0]


def new_symbol() -> Symbol:
    return Symbol(f"steps{next(_serials)}")


def is_tensor(value: Any) -> bool:
    return isinstance(getattr(value, "type", None), TensorType)


def symbols_of(values: Iterable[SSAValue]) -> set[Symbol]:
    return set(sizes.symbols(size for value in values if is_tensor(value) for size in type_of(value).shape))


def _needed_by(nodes: Iterable[Node], expressions: Iterable[Size]) -> set[Any]:
    nodes = list(nodes)
    return {
        *(node.tensor for node in nodes if isinstance(node, Read)),
        *(node.value for node in nodes if isinstance(node, HostNumber)),
        *sizes.symbols([*expressions, *(size for node in nodes for size in node.expressions)]),
    }


class Step:
    @property
    def results(self) -> Sequence[Any]:
        """The values and symbols that it defines."""
        raise NotImplementedError

    @functools.cached_property
    def needs(self) -> set[Any]:
        """The values and symbols from before it."""
        raise NotImplementedError

    @property
    def must_run(self) -> bool:
        return False

    def giving(self, wanted: Collection[Any]) -> Step:
        """The least of it that gives these results."""
        return self


@dataclass(eq=False)
class Verbatim(Step):
    """An op as it is. A kernel of the user's runs even if nothing needs its results, since it may raise."""

    op: Operation

    @property
    def results(self) -> Sequence[Any]:
        return [self.op.symbol] if isinstance(self.op, host.BindOp) else self.op.results

    @functools.cached_property
    def needs(self) -> set[Any]:
        return {*captured(self.op), *sizes.symbols(sizes_in(self.op))}.difference(self.results)

    @property
    def must_run(self) -> bool:
        return isinstance(self.op, loops.KernelOp)


@dataclass(eq=False)
class Launch(Step):
    nest: Nest
    outputs: Sequence[SSAValue]

    @property
    def results(self) -> Sequence[Any]:
        return self.outputs

    @functools.cached_property
    def needs(self) -> set[Any]:
        nest = self.nest
        at = [size for update in nest.updates for size in (*update.coordinates, *(v.extent for v in update.loops))]
        starts = {result.init for result in nest.results if isinstance(result.init, SSAValue)}
        return _needed_by(nest.nodes(), at) | starts | symbols_of(self.outputs)

    @property
    def must_run(self) -> bool:
        return bool(self.nest.checks)

    def giving(self, wanted: Collection[Any]) -> Step:
        keeps = [output in wanted for output in self.outputs]
        nest = replace(self.nest, results=list(itertools.compress(self.nest.results, keeps)))
        return self if all(keeps) else Launch(nest, list(itertools.compress(self.outputs, keeps)))


@dataclass(eq=False)
class Procedure(Step):
    """Runs `body` for each value of `loop`, in parallel. `starts` has the start of each tensor that it stores to."""

    loop: Var
    body: Sequence[Statement]
    starts: dict[SSAValue, SSAValue]
    line: Place = field(default_factory=current_line)

    @property
    def results(self) -> Sequence[Any]:
        return list(self.starts)

    @functools.cached_property
    def needs(self) -> set[Any]:
        accesses = [each for each in bodies.statements_in(self.body) if not isinstance(each, Loop)]
        at = [self.loop.extent, *(size for access in accesses for size in access.coordinates)]
        return _needed_by(walk(*bodies.roots_in(self.body)), at) | {*self.starts.values()} | symbols_of(self.starts)

    def giving(self, wanted: Collection[Any]) -> Procedure:
        live = set(wanted)
        body = bodies.pruned(self.body, live)
        return replace(
            self, body=body, starts={tensor: self.starts[tensor] for tensor in self.starts if tensor in live}
        )

    def renamed(self, names: Mapping[SSAValue, SSAValue]) -> Procedure:
        """With other placeholders for its results."""

        def renamed(statement: Statement) -> Statement:
            if isinstance(statement, Loop):
                return replace(statement, body=list(map(renamed, statement.body)))
            return replace(statement, tensor=names[statement.tensor])

        starts = {names[tensor]: start for tensor, start in self.starts.items()}
        return replace(self, body=list(map(renamed, self.body)), starts=starts)


class Checkpoints(NamedTuple):
    """Where a loop of the host leaves what its reverse pass starts from."""

    most: Size
    """The loop makes at most this many trips."""
    capacity: Size
    """How many checkpoints there is room for."""
    stacks: dict[SSAValue, SSAValue]
    """For each variable, its values at the checkpoints."""
    trips: SSAValue


@dataclass(eq=False)
class Repeat(Step):
    """A loop of the host, as `host.while`."""

    condition: SSAValue
    variables: Sequence[Variable]
    body: Sequence[Step]
    goes_on: SSAValue
    line: Place = field(default_factory=current_line)
    trips: Size | None = None
    """How many it makes if it is entered, where sizes tell."""
    checkpoints: Checkpoints | None = None
    """Room that the forward pass fills, so that the reverse pass need not run the whole loop first."""

    @property
    def results(self) -> Sequence[Any]:
        return [variable.final for variable in self.variables]

    @functools.cached_property
    def captures(self) -> set[Any]:
        """What its body needs from outside."""
        found = free(self.body, [self.goes_on, *(variable.next for variable in self.variables)])
        return found.difference(variable.inside for variable in self.variables)

    @functools.cached_property
    def needs(self) -> set[Any]:
        return self.captures | {self.condition, *(each.start for each in self.variables)} | symbols_of(self.results)

    @property
    def must_run(self) -> bool:
        return any(step.must_run for step in self.body)

    def variables_for(self, values: Collection[Any]) -> list[Variable]:
        """Those that it takes to have these values of its body in every trip."""
        kept: list[Variable] = []
        while True:
            pruned(self.body, live := {*values, *(each.next for each in kept)})
            more = [each for each in self.variables if each.inside in live]
            if len(more) == len(kept):
                return kept
            kept = more

    def giving(self, wanted: Collection[Any]) -> Step:
        kept = self.variables_for([self.goes_on, *(each.inside for each in self.variables if each.final in wanted)])
        return replace(self, variables=kept, body=pruned(self.body, {self.goes_on, *(each.next for each in kept)}))


class Program(NamedTuple):
    inputs: Sequence[SSAValue]
    steps: Sequence[Step]
    outputs: Sequence[SSAValue]

    @property
    def needs(self) -> set[Any]:
        return free(self.steps, self.outputs) | symbols_of(self.outputs)


def free(steps: Sequence[Step], outputs: Iterable[Any]) -> set[Any]:
    """What the steps and the outputs need, and the steps do not define."""
    found = set(outputs)
    for step in reversed(steps):
        found = found.difference(step.results) | step.needs
    return found


def pruned(steps: Sequence[Step], live: set[Any], given: Collection[Any] = ()) -> list[Step]:
    """The steps that make what is `live` and not `given`. `live` is left with what they need from elsewhere."""
    kept = []
    for step in reversed(steps):
        wanted = {result for result in step.results if result in live and result not in given}
        if wanted or step.must_run:
            kept.append(step.giving(wanted))
            live -= wanted
            live |= kept[-1].needs
    return kept[::-1]


def steps_in(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Repeat):
            yield from steps_in(step.body)


def stacked(type: TensorType, length: Size) -> TensorType:
    return TensorType.of(type.dtype, (length, *type.shape), type.device, (type.numel, *type.strides))


class Steps:
    """Builds a list of steps."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def add(self, *steps: Step) -> None:
        self.steps += steps

    def type(self, dtype: DType, *shape: Size) -> TensorType:
        return TensorType.of(dtype, shape)

    def as_tensor(self, value: SSAValue) -> TensorType:
        """The type of a tensor, or of the cell that holds a number."""
        return type_of(value) if is_tensor(value) else self.type(dtype_of(value))

    # ---- launches

    def compute(self, result: Result, output: SSAValue | None = None) -> SSAValue:
        output = output or placeholder(result.type)
        self.add(Launch(Nest([result]), [output]))
        return output

    def filled(self, type: TensorType, number: Any = 0) -> SSAValue:
        return self.compute(tabulate(type, lambda _: build.constant(number, type.dtype)))

    def push(self, stack: SSAValue, position: Size, value: SSAValue) -> SSAValue:
        """The stack with a tensor or a number at this position."""
        at = variables(type_of(stack).shape[1:])
        element = build.read(value, at) if is_tensor(value) else build.host_number(value)
        return self.compute(Result(type_of(stack), [Update(at, (position, *at), element)], "set", stack))

    def fetch(self, stack: SSAValue, position: Size, into: SSAValue) -> SSAValue:
        """Defines `into` as the tensor or the number at this position."""
        row = tabulate(self.as_tensor(into), lambda at: build.read(stack, (position, *at)))
        if is_tensor(into):
            return self.compute(row, into)
        self.add(Rename(self.host(host.ItemOp(self.compute(row), into.type)), into))
        return into

    # ---- the host's own work

    def host(self, op: Operation) -> Any:
        op.location = location(current_line())
        self.add(Verbatim(op))
        return self.steps[-1].results[0]

    def number(self, size: Size) -> SSAValue:
        return self.host(host.NumberOp("builtins.int", Arguments((size,)), [], [i64]))

    def is_below(self, size: Size, limit: Size) -> SSAValue:
        return self.host(host.NumberOp("operator.lt", Arguments((size, limit)), [], [i1]))

    def size(self, value: SSAValue, symbol: Symbol | None = None) -> Symbol:
        """An integer of the host, or the one in a cell, as a size."""
        number = self.host(host.ItemOp(value, i64)) if is_tensor(value) else value
        return self.host(host.BindOp(number, symbol or new_symbol()))

    def named(self, size: Size) -> Size:
        """A symbol in place of a long expression."""
        return size if isinstance(size, int | Symbol) else self.size(self.number(size))

    def repeat(
        self,
        count: Size,
        starts: Sequence[SSAValue],
        body: Callable[[Steps, Symbol, Sequence[SSAValue]], Sequence[SSAValue]],
        insides: Sequence[SSAValue] | None = None,
    ) -> list[SSAValue]:
        """A loop of `count` trips. `body` takes its steps, the trip and the variables, and gives their next values."""
        inner, counter = Steps(), placeholder(i64)
        insides = insides or [placeholder(start.type) for start in starts]
        trip = inner.size(counter)
        nexts = [*body(inner, trip, insides), inner.number(trip + 1)]
        triples = zip([*starts, self.number(0)], [*insides, counter], nexts, strict=True)
        carried = [Variable(start, inside, next, placeholder(inside.type)) for start, inside, next in triples]
        goes_on = inner.is_below(trip + 1, count)
        self.add(Repeat(self.is_below(0, count), carried, inner.steps, goes_on))
        return [variable.final for variable in carried[:-1]]


@dataclass(eq=False)
class Rename(Step):
    """Gives a number a second placeholder."""

    old: SSAValue
    new: SSAValue

    @property
    def results(self) -> Sequence[Any]:
        return [self.new]

    @functools.cached_property
    def needs(self) -> set[Any]:
        return {self.old}
