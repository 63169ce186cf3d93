"""The reverse of a nest is a nest, with the same loops: each read becomes an update that adds to a cotangent.

So it is fused, vectorised and shared between threads like any other, and a gather's reverse is an ordinary scatter.
Nothing is saved: an iteration computes again what it needs, and a sequential loop in it carries its own Jacobian.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.kernels.adjoints.activity import Activity
from kcompile.kernels.adjoints.cotangents import Backward, Cotangents, cotangent_type
from kcompile.kernels.adjoints.normal_form import has_rivals, jacobian
from kcompile.kernels.derivatives import Partials
from kcompile.kernels.programs.steps import Launch, placeholder
from kcompile.kernels.slopes import Slope, total
from kcompile.kernels.values import computed_as
from kcompile.nests import build
from kcompile.nests.nest import Nest, Result, Update, tabulate
from kcompile.nests.rewriting import first_variable, substitute
from kcompile.nests.scalars import (
    TRUE,
    Apply,
    Final,
    Fold,
    Node,
    NonNegative,
    Read,
    Var,
    While,
    bounds_in,
    conjuncts,
    walk,
)

_Seed = tuple[tuple[Var, ...], Node, Slope]
"""Some loops, a node inside them, and its cotangent."""
_Place = tuple[tuple[Var, ...], tuple[Size, ...]]
"""The loops and the coordinates of an update."""
_NO_RANK = DType.I64.limits[1]


def reverse_launch(backward: Backward, launch: Launch) -> None:
    seeds: list[_Seed] = []
    starts: list[tuple[SSAValue, Result | SSAValue]] = []
    for output, result in zip(launch.outputs, launch.nest.results, strict=True):
        if (given := backward.cotangents.pop(output, None)) is None:
            continue
        rest: Result | SSAValue = given
        wins: Sequence[Node] = [TRUE] * len(result.updates)
        if has_rivals(result):
            wins, rest = _elect(backward, output, result, given)
        elif result.combiner == "set":
            zero = build.constant(0, computed_as(result.type.dtype))
            rest = Result(cotangent_type(output), [replace(each, value=zero) for each in result.updates], "set", given)
        for update, won in zip(result.updates, wins, strict=True):
            seeds.append((update.loops, update.value, Slope.read(given, update.coordinates, update.mask).where(won)))
        if isinstance(result.init, SSAValue) and result.init in backward.activity:
            starts.append((result.init, rest))

    sweep = _Sweep(backward.activity)
    sweep.through((), seeds)

    def give_starts(are_read: bool) -> None:
        for start, rest in starts:
            if (start in sweep.terms) == are_read:
                backward.give(start, backward.compute(rest) if isinstance(rest, Result) else rest)

    # The others come last, so that they can be cleared in place.
    give_starts(are_read=True)
    results = [_sum(tensor, terms, backward.cotangents.get(tensor)) for tensor, terms in sweep.terms.items()]
    outputs = [placeholder(result.type) for result in results]
    backward.add(Launch(Nest(results), outputs))
    backward.cotangents.update(zip(sweep.terms, outputs, strict=True))
    give_starts(are_read=False)


def _elect(backward: Backward, output: SSAValue, result: Result, given: SSAValue) -> tuple[list[Node], Result]:
    """Whether each update's term is the one that was kept; and the cotangent of the start.

    Each term has a rank. The last one that is set wins, and the first one that is extreme; before all comes the start.
    """
    dtype, is_set = computed_as(result.type.dtype), result.combiner == "set"

    def matches(term: Node, at: Sequence[Size], mask: Node = TRUE) -> Node:
        term, kept = build.cast(term, dtype), build.cast(build.read(output, at, mask), dtype)
        return build.apply("eq", term, kept) | build.apply("ne", term, term)

    def start_rank(at: Sequence[Size]) -> Node:
        if is_set or not isinstance(result.init, SSAValue):
            return build.constant(-1 if is_set else _NO_RANK, DType.I64)
        return build.select(matches(build.read(result.init, at), at), build.constant(-1, DType.I64), _NO_RANK)

    claims = []
    for position, update in enumerate(result.updates):
        rank: Size = 0
        for loop in update.loops:
            rank = rank * loop.extent + loop
        mask = update.mask if is_set else update.mask & matches(update.value, update.coordinates, update.mask)
        claims.append(replace(update, value=build.index(rank * len(result.updates) + position), mask=mask))
    ranks = backward.type(DType.I64, *result.type.shape)
    start = backward.compute(tabulate(ranks, start_rank))
    winners = backward.compute(Result(ranks, claims, "max" if is_set else "min", start))
    wins = [
        build.apply("eq", build.read(winners, update.coordinates, update.mask), claim.value)
        for update, claim in zip(result.updates, claims, strict=True)
    ]
    rest = tabulate(
        cotangent_type(output), lambda at: build.select(build.read(winners, at) < 0, build.read(given, at), 0)
    )
    return wins, rest


def _sum(tensor: SSAValue, terms: dict[_Place, list[Slope]], start: SSAValue | None) -> Result:
    """Where each element has one term and there is nothing to add to, the terms are simply stored."""
    type, totals = cotangent_type(tensor), {place: total(terms[place]) for place in _by_rows(terms)}
    loops, _ = next(iter(totals))
    row = [size for size in type.shape[len(loops) :] if isinstance(size, int)]
    if start is None and (*(loop.extent for loop in loops), *row) == type.shape:
        if sizes.product(row) == len(totals):
            if totals.keys() == {(loops, (*loops, *at)) for at in itertools.product(*map(range, row))}:
                return Result(type, [Update(*place, each.or_zero) for place, each in totals.items()])
    return Result(type, [_addition(*place, each) for place, each in totals.items()], "add", start or 0.0)


def _by_rows(places: Iterable[_Place]) -> list[_Place]:
    """The elements of a row together and in order, so that a scatter finds its address once."""
    rows: dict[object, list[_Place]] = defaultdict(list)
    for loops, at in places:
        rows[loops, tuple(None if isinstance(each, int) else each for each in at)].append((loops, at))
    return [place for row in rows.values() for place in sorted(row, key=lambda place: _constants(place[1]))]


def _constants(coordinates: Sequence[Size]) -> list[int]:
    return [at for at in coordinates if isinstance(at, int)]


def _addition(loops: tuple[Var, ...], coordinates: tuple[Size, ...], term: Slope) -> Update:
    """While the element stays the same, adding zeros in a register is cheaper than skipping stores. The conditions
    that may keep the coordinates in range stay."""
    moving = frozenset().union(*map(sizes.free, coordinates))
    guards = [guard for bound in bounds_in(*coordinates) for guard in conjuncts(bound.mask)]
    inner, outer = term.split(lambda each: each.free <= moving or each in guards or isinstance(each, NonNegative))
    return Update(loops, coordinates, inner.or_zero, outer)


class _Sweep:
    def __init__(self, activity: Activity) -> None:
        self.activity = activity
        self.jacobians: dict[While, list[Partials]] = {}
        self.terms: dict[SSAValue, dict[_Place, list[Slope]]] = defaultdict(lambda: defaultdict(list))
        """For each tensor that is read: by loops and coordinates, what is added to its cotangent."""

    def through(self, loops: tuple[Var, ...], seeds: Sequence[_Seed]) -> dict[Node, Slope]:
        """Reverses the body of the last of these loops. Gives the cotangents that it leaves to the loop around it.

        Those are summed first, so that what was computed once is reversed once. But a read is reversed where it is
        used, which saves a pass; and the outermost loop leaves nothing, since its sums must be shared by threads.
        """
        cotangents, deeper = Cotangents(self.activity), defaultdict(list)
        for seed in seeds:
            if len(seed[0]) > len(loops):
                deeper[seed[0][len(loops)]].append(seed)
            else:
                cotangents.add(*seed[1:])
        for loop, group in deeper.items():
            self._enter(loops, loop, group, cotangents)

        left = {}
        for level in _levels(cotangents.terms):
            folds: dict[Var, list[_Seed]] = defaultdict(list)
            for node in level:
                if (term := cotangents.pop(node)) is None:
                    continue
                if len(loops) > 1 and loops[-1] not in node.free and not _is_element(node):
                    left[node] = term
                elif isinstance(node, Read):
                    self.terms[node.tensor][loops, node.coordinates].append(term.where(node.mask))
                elif isinstance(node, Fold):
                    loop = first_variable(node.variable.extent, loops)
                    folds[loop].append(((*loops, loop), substitute(node.value, {node.variable: loop}), term))
                elif isinstance(node, Final):
                    if node.loop not in self.jacobians:
                        self.jacobians[node.loop] = jacobian(node.loop, self.activity)
                    for source, slope in self.jacobians[node.loop][node.position].items():
                        cotangents.add(source, term._replace(value=term.value * slope.value).where(slope.mask))
                else:
                    assert isinstance(node, Apply)
                    cotangents.pass_on(node, term)
            for loop, group in folds.items():
                self._enter(loops, loop, group, cotangents)
        # Renaming the variable of a fold may have made new nodes.
        rest = [(loops, node, total(terms)) for node, terms in cotangents.terms.items()]
        for node, term in self.through(loops, rest).items() if rest else ():
            left[node] = total([left[node], term]) if node in left else term
        return left

    def _enter(self, loops: tuple[Var, ...], loop: Var, seeds: Sequence[_Seed], cotangents: Cotangents) -> None:
        for node, term in self.through((*loops, loop), seeds).items():
            varying, steady = term.split(lambda condition: loop not in condition.free)
            ever = build.fold("max", loop, varying.mask) if varying.conditions else build.non_negative(loop.extent - 1)
            cotangents.add(node, Slope(build.fold("add", loop, varying.or_zero)).where(steady & ever))


def _is_element(node: Node) -> bool:
    return _is_element(node.operands[0]) if getattr(node, "function", None) == "cast" else isinstance(node, Read)


def _levels(roots: Iterable[Node]) -> list[list[Node]]:
    """Each node before its operands, grouped by how many folds lie below it. A level's folds can share their loops."""
    heights: dict[Node, int] = {}
    levels: dict[int, list[Node]] = defaultdict(list)
    for node in walk(*roots):
        heights[node] = max(map(heights.__getitem__, node.operands), default=0) + isinstance(node, Fold)
        levels[heights[node]].append(node)
    return [levels[height][::-1] for height in sorted(levels, reverse=True)]
