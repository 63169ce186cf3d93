"""Rewrites launches, with the same results, into the few forms that have a reverse.

- A fold of `max` or `min` becomes a search for the winner, which has no derivative, and the value there.
- A result whose terms compete, or are multiplied, gets a launch of its own, which reads them from tensors.
- A nest becomes a procedure if it has a product to differentiate, or a sequential loop with a large Jacobian.
- A product, or an extreme, that the iterations of a procedure share makes it run in order. Multiplying the factors
  before and after each one is exact to any order, where dividing the product by it fails at zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from kcompile.dialects import primitives
from kcompile.dialects.types import DType
from kcompile.kernels.adjoints.activity import Activity
from kcompile.kernels.derivatives import Partials, through_loop
from kcompile.kernels.memory import revealed
from kcompile.kernels.programs import bodies
from kcompile.kernels.programs.bodies import Store
from kcompile.kernels.programs.reading import read_procedure
from kcompile.kernels.programs.steps import Launch, Procedure, Repeat, Step, Steps, placeholder
from kcompile.kernels.programs.writing import write_procedure
from kcompile.kernels.slopes import Slope
from kcompile.nests import build
from kcompile.nests.nest import Nest, Result, Update
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import Carried, Final, Fold, Node, Var, While, at_line, bounds_in
from kcompile.nests.writer import write_nest

# A partial derivative costs less to carry than a variable. A tape is not vectorised, and costs 40 times the loop.
_MOST_PARTIALS = 96


def has_rivals(result: Result) -> bool:
    """Whether an element keeps just one of several terms."""
    if result.combiner != "set":
        return result.combiner in ("max", "min")
    scatters = any(update.is_scatter for update in result.updates)
    return scatters and (len(result.updates) > 1 or not _is_one_to_one(result.updates[0]))


def _is_one_to_one(update: Update) -> bool:
    plain = [at for at in update.coordinates if not any(bound.free for bound in bounds_in(at))]
    return set(update.loops) <= set().union(*(revealed(at, update.loops) for at in plain))


class NormalForm(Steps):
    def __init__(self, activity: Activity, in_order: bool) -> None:
        """With `in_order` no procedure is parallel, since atomic sums come out in any order."""
        super().__init__()
        self.activity, self.in_order = activity, in_order

    def of(self, steps: Sequence[Step]) -> list[Step]:
        for step in steps:
            if not any(result in self.activity for result in step.results):
                self.add(step)
            elif isinstance(step, Repeat):
                self.add(replace(step, body=NormalForm(self.activity, self.in_order).of(step.body)))
            elif isinstance(step, Launch):
                with at_line(step.nest.line):
                    self._launch(step)
            else:
                assert isinstance(step, Procedure)
                self._procedure(step)
        return self.steps

    def _procedure(self, procedure: Procedure) -> None:
        stores = [each for each in bodies.statements_in(procedure.body) if isinstance(each, Store)]
        if any(store.combiner not in ("set", "add") and store.tensor in self.activity for store in stores):
            procedure = read_procedure(write_procedure(procedure), procedure.results, in_order=True)
        self.add(procedure)

    def _launch(self, launch: Launch) -> None:
        plain: dict[SSAValue, Result] = {}
        later: dict[SSAValue, Result] = {}
        others = [output for output in launch.outputs if output not in self.activity]
        if others:
            self.add(launch.giving(others))
        for output, result in zip(launch.outputs, launch.nest.results, strict=True):
            if output in others:
                continue
            if result.combiner != "mul" and not has_rivals(result):
                plain[output] = result
                continue
            later[output] = replace(result, updates=[])
            for update in result.updates:
                type = self.type(result.type.dtype, *(loop.extent for loop in update.loops))
                plain[terms := placeholder(type)] = Result(type, [replace(update, coordinates=update.loops)], "set", 0)
                later[output].updates.append(replace(update, value=build.read(terms, update.loops)))
        self._plain(plain)
        for output, result in later.items():
            if result.combiner == "mul":
                self._as_procedures({output: result}, in_order=True)
            else:
                self.compute(replace(result, updates=list(map(self._from_memory, result.updates))), output)

    def _from_memory(self, update: Update) -> Update:
        """The winner is found by comparing terms with the result, so both must come from the very same numbers. A
        procedure, though empty, keeps fusion from computing them twice, with sums in two orders."""
        [terms] = Nest([], [Update((), (), update.value)]).tensors_read()
        stored = placeholder(terms.type)
        self.add(Procedure(Var(1), [], {stored: terms}))
        return replace(update, value=build.read(stored, update.loops))

    def _plain(self, results: dict[SSAValue, Result]) -> None:
        nodes = [node for node in Nest(list(results.values())).nodes() if isinstance(node, Final | Fold)]
        loops = [node for node in nodes if node in self.activity]

        def searched(node: Node) -> Node | None:
            if isinstance(node, Fold) and node in loops and node.combiner in ("max", "min"):
                return _at_the_winner(node, rewrite(node.value))
            return None

        rewrite = Rewrite(hook=searched)
        results = {key: replace(each, updates=list(map(rewrite.update, each.updates))) for key, each in results.items()}
        whiles = dict.fromkeys(node.loop for node in loops if isinstance(node, Final))
        has_products = any(isinstance(node, Fold) and node.combiner == "mul" for node in loops)
        if has_products or not all(_is_narrow(loop, self.activity) for loop in whiles):
            self._as_procedures(results, self.in_order)
        elif results:
            self.add(Launch(Nest(list(results.values())), list(results)))

    def _as_procedures(self, results: dict[SSAValue, Result], in_order: bool) -> None:
        """One for each outermost loop."""
        starts = [
            result.init if isinstance(result.init, SSAValue) else self.filled(result.type, result.init or 0)
            for result in results.values()
        ]
        trees = list(dict.fromkeys(update.loops[:1] for result in results.values() for update in result.updates))
        for tree in trees:
            parts = [
                replace(result, init=start, updates=[update for update in result.updates if update.loops[:1] == tree])
                for result, start in zip(results.values(), starts, strict=True)
            ]
            starts = list(results) if tree is trees[-1] else [placeholder(output.type) for output in results]
            self.add(read_procedure(write_nest(Nest(parts)), starts, in_order))


def jacobian(loop: While, activity: Activity) -> list[Partials]:
    """Of each final value, by each active node that the loop takes from outside or reads."""
    return through_loop(loop, lambda node: {node: Slope(build.constant(1, node.dtype))} if node in activity else {})


def _is_narrow(loop: While, activity: Activity) -> bool:
    """Whether it depends on few numbers, which are the same in each trip. Its Jacobian then needs no tape."""
    entries = [node for partials in jacobian(loop, activity) for node in partials]
    return len(entries) <= _MOST_PARTIALS and all(node.free <= loop.free for node in entries)


def _at_the_winner(fold: Fold, term: Node) -> Node:
    """The first extreme term, or the first NaN."""
    extent, identity = fold.variable.extent, build.constant(primitives.identity(fold.combiner, fold.dtype), fold.dtype)

    def at(position: Node, exists: Node) -> Node:
        return Rewrite({fold.variable: build.bound(position, extent, "clamp", exists)}, exists)(term)

    running, trips = bodies.counting(build.index(extent))
    best, winner = Carried.new(fold.dtype), Carried.new(DType.I64)
    rival = at(trips.inside, running.inside)
    wins = build.apply("eq", best, best) & ~(rival <= best if fold.combiner == "max" else rival >= best)
    *_, found = build.repeat(
        [running.inside, trips.inside, best, winner],
        [running.start, trips.start, identity, trips.start],
        running.inside,
        [running.next, trips.next, build.select(wins, rival, best), build.select(wins, trips.inside, winner)],
    )
    exists = build.non_negative(extent - 1)
    return build.select(exists, at(found, exists), identity)
