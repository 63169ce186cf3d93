"""The reverse of a procedure is a procedure, in which each parallel iteration runs its own statements backwards.

Each tensor that is stored to has a *shadow*, its cotangent. The reverse of a load adds to the shadow, and that of a
store takes from it. The values that this needs come from *tapes*, ordinary tensors which the procedure fills as it runs
forwards once more. Only loaded values, variables of loops and counts of trips are taped, and only those that are used.

A tape has an entry for each run of the body that it belongs to. Inside a loop, that number comes from data. So a first
pass only counts, and the running sum of its counts tells each parallel iteration where its entries begin.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from xdsl.ir import SSAValue

from kcompile.dialects.sizes import Size, Symbol
from kcompile.dialects.types import DType, type_of
from kcompile.kernels.adjoints.activity import Activity
from kcompile.kernels.adjoints.cotangents import Backward, Cotangents, cotangent_type
from kcompile.kernels.programs import bodies
from kcompile.kernels.programs.bodies import Load, Loop, Statement, Store, Variable, carrying
from kcompile.kernels.programs.steps import Procedure, Step, Steps, new_symbol, placeholder
from kcompile.kernels.slopes import Slope
from kcompile.kernels.values import computed_as
from kcompile.nests import build
from kcompile.nests.nest import Result, Update, tabulate
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import Apply, Carried, Node, Read, Var, walk


def _counter() -> Carried:
    return Carried.new(DType.I64)


@dataclass(eq=False)
class _Scope:
    """The body of the procedure, or of one of its loops."""

    length: Size
    """Of its tapes."""
    loop: Loop | None = None
    tapes: dict[Node, SSAValue] = field(default_factory=dict)
    first: Carried = field(default_factory=_counter)
    """The entry at which this run of the loop begins."""
    made: Carried = field(default_factory=_counter)
    """How many trips it has made so far, going forwards."""
    trips: Carried = field(default_factory=_counter)
    remaining: Carried = field(default_factory=_counter)
    """How many trips are still to be reversed."""
    running: Carried = field(default_factory=lambda: Carried.new(DType.BOOL))

    @property
    def trip(self) -> Node:
        """The one that is being reversed. The idle run that ends the reverse loop replays that of the forward one."""
        return build.select(self.running, self.remaining + -1, self.trips)


def reverse_procedure(backward: Backward, procedure: Procedure) -> list[Step]:
    """Gives the steps that take the procedure's place in the forward pass."""
    reverser = _Reverser(backward, procedure)
    return _Taper(Steps(), procedure, reverser.run()).run()


def loops_with_state(procedure: Procedure, activity: Activity) -> set[Loop]:
    """The loops that would tape floats, themselves or in a loop inside them."""
    scopes = _Reverser(Backward(activity), procedure).run()
    taping = {loop for loop, scope in scopes.items() if any(node.dtype.is_float for node in scope.tapes)}
    return {loop for loop in scopes if loop and not taping.isdisjoint(bodies.statements_in([loop]))}


class _Reverser:
    def __init__(self, backward: Backward, procedure: Procedure) -> None:
        self.backward, self.procedure, self.activity = backward, procedure, backward.activity
        top = _Scope(procedure.loop.extent)
        self.scopes: dict[Loop | None, _Scope] = {None: top}
        self.homes = dict.fromkeys(bodies.defined_by(procedure.body), top)
        """The scope of each placeholder of the forward pass."""
        self.rewrite = Rewrite(hook=self._recalled)
        self.starts: dict[SSAValue, SSAValue] = {}
        self.sums: dict[SSAValue, SSAValue] = {}
        """The cotangents of the tensors that are only read."""
        self.shares: list[tuple[Read, SSAValue]] = []
        """For an element that all iterations read, what each adds to its cotangent. Atomic sums would queue for it."""
        accesses = [each for each in bodies.statements_in(procedure.body) if not isinstance(each, Loop)]
        changed = {each.tensor for each in accesses if isinstance(each, Load) or each.combiner == "set"}
        self.shadows = {tensor: backward.take(tensor) for tensor in procedure.starts if tensor in self.activity}
        self.shadows |= {tensor: self._target(start) for tensor, start in self.shadows.items() if tensor in changed}

    def _target(self, start: SSAValue) -> SSAValue:
        self.starts[target := placeholder(cotangent_type(start))] = start
        return target

    def run(self) -> dict[Loop | None, _Scope]:
        backward, procedure, loop = self.backward, self.procedure, self.procedure.loop
        body = self._reversed(procedure.body, Cotangents(self.activity), [], None)
        reverse = Procedure(loop, body, self.starts).giving(self.starts)
        backward.add(replace(reverse, body=bodies.rewritten(reverse.body, self.rewrite)))
        backward.cotangents.update(self.sums)
        for tensor, shadow in self.shadows.items():
            backward.give(procedure.starts[tensor], shadow)
        for read, shares in self.shares:
            update = Update((loop,), read.coordinates, build.read(shares, (loop,)), read.mask)
            summed = Result(cotangent_type(read.tensor), [update], "add", backward.take(read.tensor))
            backward.cotangents[read.tensor] = backward.compute(summed)
        return self.scopes

    # ---- the values of the forward pass

    def _recalled(self, node: Node) -> Node | None:
        scope = self.homes.get(node)
        if scope is None:
            return None
        position: Size = self.procedure.loop
        if scope.loop is not None:
            if node is scope.loop.condition:
                return scope.running
            if counted := self._counted(node, scope):
                return self.rewrite(counted)
            position = build.bound(self.rewrite(scope.first + scope.trip), scope.length, "clamp")
        scope.tapes[node] = placeholder(self.backward.type(node.dtype, scope.length))
        return build.read(scope.tapes[node], (position,))

    def _counted(self, node: Node, scope: _Scope) -> Node | None:
        """An integer that goes up in equal steps needs no tape."""
        assert scope.loop is not None
        for start, inside, next, _ in scope.loop.variables:
            if inside is node and node.dtype is DType.I64 and isinstance(next, Apply) and next.operands[0] is node:
                if next.function in ("add", "sub") and next.operands[1].free.isdisjoint(scope.loop.defined):
                    return build.apply(next.function, start, scope.trip * next.operands[1])
        return None

    # ---- statements

    def _reversed(
        self, body: Sequence[Statement], cotangents: Cotangents, ends: Sequence[Node], local: set[Node] | None
    ) -> list[Statement]:
        """`ends` are computed after the body. A node that needs nothing `local` keeps its cotangent, for outside."""
        order: dict[Statement | Node, None] = {}
        for statement in body:
            inner = bodies.roots_in([statement]) if isinstance(statement, Loop) else statement.roots
            order.update(dict.fromkeys((*walk(*inner), statement)))
        order.update(dict.fromkeys(walk(*ends)))
        found: list[Statement] = []
        for item in reversed(order):
            if isinstance(item, Loop):
                found += self._loop(item, cotangents)
            elif isinstance(item, Store):
                found += self._store(item, cotangents)
            elif isinstance(item, Load):
                if term := cotangents.pop(item.result):
                    shadow, mask = self.shadows[item.tensor], term.where(item.mask).mask
                    found.append(Store(term.value, shadow, item.coordinates, mask, "add"))
            elif isinstance(item, Apply | Read) and (local is None or not local.isdisjoint(item.free)):
                if term := cotangents.pop(item):
                    if isinstance(item, Read):
                        found.append(self._read(item, term.where(item.mask)))
                    else:
                        cotangents.pass_on(item, term)
        return found

    def _read(self, read: Read, term: Slope) -> Store:
        backward, loop = self.backward, self.procedure.loop
        if not read.free and loop.extent != 1:
            shares = self._target(backward.filled(backward.type(term.value.dtype, loop.extent)))
            self.shares.append((read, shares))
            return Store(term.or_zero, shares, (loop,))
        if read.tensor not in self.sums:
            self.sums[read.tensor] = self._target(backward.take(read.tensor))
        return Store(term.value, self.sums[read.tensor], read.coordinates, term.mask, "add")

    def _store(self, store: Store, cotangents: Cotangents) -> list[Statement]:
        if (shadow := self.shadows.get(store.tensor)) is None:
            return []
        if shadow not in self.starts:
            cotangents.add(store.value, Slope.read(shadow, store.coordinates, store.mask))
            return []
        taken = Load(Carried.new(type_of(shadow).dtype), shadow, store.coordinates, store.mask)
        cotangents.add(store.value, Slope(taken.result).where(store.mask))
        cleared = Store(build.constant(0, taken.result.dtype), shadow, store.coordinates, store.mask)
        return [taken, cleared] if store.combiner == "set" else [taken]

    def _loop(self, loop: Loop, outer: Cotangents) -> list[Statement]:
        """It carries each cotangent with a flag, which says whether anything has been added to it."""
        scope = self.scopes[loop] = _Scope(new_symbol(), loop)
        self.homes |= dict.fromkeys((scope.first, scope.trips), self.homes[loop.variables[0].final])
        self.homes |= dict.fromkeys(loop.defined, scope)
        inner, carried = Cotangents(self.activity), []
        variables = [
            carrying(scope.trips > 0, scope.running, scope.remaining > 1),
            carrying(scope.trips, scope.remaining, scope.remaining + -1),
        ]

        def carry(node: Node, start: Slope, value: Node, flag: Node, next: Slope) -> None:
            variables.extend([carrying(start.value, value, next.value), carrying(start.mask, flag, next.mask)])
            outer.add(node, Slope(variables[-2].final, (variables[-1].final,)))

        for variable in loop.variables:
            if variable.inside in self.activity:
                value, flag = _cotangent_variables(variable.inside)
                inner.add(variable.next, Slope(value, (scope.running, flag)))
                carried.append((variable, outer.pop(variable.final) or Slope.absent(value.dtype), value, flag))
        body = self._reversed(loop.body, inner, [variable.next for variable in loop.variables], set(loop.defined))
        for variable, start, value, flag in carried:
            carry(variable.start, start, value, flag, inner.pop(variable.inside) or Slope.absent(value.dtype))
        for node in list(inner.terms):
            (value, flag), term = _cotangent_variables(node), inner.pop(node)
            assert term is not None
            carry(node, Slope.absent(value.dtype), value, flag, Slope(value + term.or_zero, (flag | term.mask,)))
        return [Loop(scope.running, variables, body, loop.is_open)]


def _cotangent_variables(node: Node) -> tuple[Carried, Carried]:
    return Carried.new(computed_as(node.dtype)), Carried.new(DType.BOOL)


class _Taper:
    """Writes the forward procedure that also fills the tapes."""

    def __init__(self, steps: Steps, procedure: Procedure, scopes: dict[Loop | None, _Scope]) -> None:
        self.steps, self.procedure, self.scopes = steps, procedure, scopes
        self.per_iteration = steps.type(DType.I64, procedure.loop.extent)
        self.cursors = {
            scope: placeholder(self.per_iteration) for scope in scopes.values() if scope.loop and scope.tapes
        }
        """The next free entry of each parallel iteration."""

    def run(self) -> list[Step]:
        steps, procedure = self.steps, self.procedure
        body = self._taping(procedure.body, self.scopes[None], procedure.loop)
        starts = dict(procedure.starts)
        if self.cursors:
            zeros = {cursor: steps.filled(self.per_iteration) for cursor in self.cursors.values()}
            counter = replace(procedure, body=body, starts=starts | zeros).giving(zeros)
            counts = {tensor: placeholder(tensor.type) for tensor in counter.starts}
            steps.add(counter.renamed(counts))
            starts |= {cursor: self._beginnings(counts[cursor], scope) for scope, cursor in self.cursors.items()}
        for scope in self.scopes.values():
            starts |= {tape: steps.filled(type_of(tape)) for tape in scope.tapes.values()}
        steps.add(replace(procedure, body=body, starts=starts))
        return steps.steps

    def _beginnings(self, counts: SSAValue, scope: _Scope) -> SSAValue:
        """Also gives the length of the scope's tapes its value."""
        steps, each = self.steps, Var(self.procedure.loop.extent)
        count = build.read(counts, (each,))
        assert isinstance(scope.length, Symbol)
        steps.size(steps.compute(Result(steps.type(DType.I64), [Update((each,), (), count)], "add", 0)), scope.length)
        sums = steps.compute(Result(self.per_iteration, [Update((each,), (each,), build.scan("add", each, count))]))
        return steps.compute(tabulate(self.per_iteration, lambda at: build.read(sums, at) - build.read(counts, at)))

    def _taping(self, body: Sequence[Statement], scope: _Scope, position: Size) -> list[Statement]:
        found: list[Statement] = []
        for statement in body:
            found += self._loop(statement) if isinstance(statement, Loop) else [statement]
        return [*found, *(Store(node, tape, (position,)) for node, tape in scope.tapes.items())]

    def _loop(self, loop: Loop) -> list[Statement]:
        scope, own = self.scopes[loop], (self.procedure.loop,)
        trips = Variable(build.constant(0, DType.I64), scope.made, scope.made + 1, scope.trips)
        body = self._taping(loop.body, scope, build.bound(scope.first + scope.made, scope.length))
        taping = replace(loop, variables=[*loop.variables, trips], body=body)
        if (cursor := self.cursors.get(scope)) is None:
            return [taping]
        return [Load(scope.first, cursor, own), taping, Store(scope.first + scope.trips + 1, cursor, own)]
