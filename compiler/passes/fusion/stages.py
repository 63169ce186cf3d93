"""The stages of a block: one for each result of a nest and each check, in the form that fusion decides on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from xdsl.ir import Block, SSAValue

from kcompile.dialects import loops, primitives, sizes
from kcompile.dialects.types import TensorType, type_of
from kcompile.nests import build, transforms
from kcompile.nests.nest import Nest, Result, Update
from kcompile.nests.reader import read_nest
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import Apply, Fold, Node, Place, Read, Var, at_line, walk
from kcompile.passes.fusion.costs import Estimator

# With more terms for each element, one long sum would round worse than two, and save little.
_FEW_TERMS = 32

RAGGED = 1
"""Among a stage's sources, the bit for having a fold with limits."""


@dataclass(eq=False)
class Stage:
    value: SSAValue | None
    """None for a check."""
    result: Result | None
    updates: list[Update]
    position: int
    line: Place
    device: str
    is_map: bool = False
    sources: int = 0
    """A bit for each tensor that it reads, itself or through maps."""
    is_absorbed: bool = False

    def absorb(self) -> list[Update]:
        """Gives its updates up to a later stage."""
        updates, self.updates, self.is_absorbed = self.updates, [], True
        return updates


class Stages:
    def __init__(self, costs: Estimator) -> None:
        self.costs = costs
        self.by_value: dict[SSAValue, Stage] = {}
        self._bits: dict[SSAValue, int] = {}

    def bit(self, tensor: SSAValue) -> int:
        return self._bits.setdefault(tensor, 2 << len(self._bits))

    def of(self, op: loops.NestOp, position: int, device: str) -> list[Stage]:
        nest = read_nest(op)
        stages = [self.check(check, position, device) for check in nest.checks]
        for value, result in zip(op.results, nest.results, strict=True):
            if result.is_map and (total := self._sum_of_scatters(result)):
                stages.append(self._add(value, total, position, nest.line))
            elif result.is_map:
                stages += self._split_off_reductions(value, result, position, nest.line)
            else:
                stages.append(self._add(value, self._chained(result), position, nest.line))
        return stages

    def check(self, update: Update, position: int, device: str) -> Stage:
        stage = Stage(None, None, [update], position, update.line, device)
        self._find_sources(stage)
        return stage

    def _add(self, value: SSAValue, result: Result, position: int, line: Place) -> Stage:
        stage = Stage(value, result, result.updates, position, line, result.type.device, result.is_map)
        self._find_sources(stage)
        self.by_value[value] = stage
        if stage.is_map:
            self.costs.add_map(value, result.updates[0])
        return stage

    def _find_sources(self, stage: Stage) -> None:
        for node in Nest([], stage.updates).nodes():
            if isinstance(node, Read):
                producer = self.by_value.get(node.tensor)
                stage.sources |= self.bit(node.tensor) | (producer.sources if producer and producer.is_map else 0)
            elif isinstance(node, Fold) and node.is_ragged:
                stage.sources |= RAGGED

    def _chained(self, result: Result) -> Result:
        """Takes over the updates of the scatter that `result` starts from, if nothing else sees that one."""
        first = self.by_value.get(result.init) if isinstance(result.init, SSAValue) else None
        if first is None or first.result is None or first.value is None or not first.value.has_one_use():
            return result
        if (
            result.combiner == "set"
            or first.result.combiner != result.combiner
            or not (first.updates and result.updates)
        ):
            return result
        # Only loops that run as one are worth it: apart, each scatter can have the strategy that suits it.
        if first.updates[0].loops[:1] != result.updates[0].loops[:1]:
            return result
        return replace(result, updates=[*first.absorb(), *result.updates], init=first.result.init)

    def _sum_of_scatters(self, result: Result) -> Result | None:
        """Two scatters into zeros that are then added, as for a tensor that was gathered twice, as one scatter."""
        (update,) = result.updates
        if not isinstance(total := update.value, Apply) or total.function != "add":
            return None
        parts = []
        for read in dict.fromkeys(total.operands):
            if not isinstance(read, Read) or read.coordinates != update.coordinates or not read.tensor.has_one_use():
                return None
            part = self.by_value.get(read.tensor)
            if part and part.result and (part.result.combiner, part.result.init) == ("add", 0) and part.updates:
                parts += [part] if part.result.type.shape == result.type.shape else []
        updates = [update for part in parts for update in part.updates]
        if len(parts) < 2 or not all(each.is_scatter and each.loops[:1] == updates[0].loops[:1] for each in updates):
            return None
        terms = sum(self.costs.iterations(each.loops) for each in updates)
        if terms > _FEW_TERMS * self.costs.count(result.type.numel):
            return None
        updates = [update for part in parts for update in part.absorb()]
        return Result(result.type, updates, "add", 0.0 if result.type.dtype.is_float else 0)

    def _split_off_reductions(self, value: SSAValue, result: Result, position: int, line: Place) -> Iterator[Stage]:
        """A reduction of columns, or of everything, accumulates into a result: as a fold it would not be parallel."""
        (update,) = result.updates
        totals: dict[Node, Node] = {}
        for fold in _outermost_folds(update):
            kept = [loop for loop in update.loops if loop in fold.free]
            reduced, term = _unnest(fold)
            if fold.is_ragged or set(reduced) & set(kept) or not self._accumulates(kept, reduced, term):
                continue
            whole = fold is update.value and len(kept) == len(update.loops)
            type = (
                result.type if whole else TensorType.of(fold.dtype, [loop.extent for loop in kept], result.type.device)
            )
            order = self.by_stride([*kept, *reduced], term)
            steps = Update(order, update.coordinates if whole else tuple(kept), term, line=fold.line)
            start = primitives.identity(fold.combiner, fold.dtype)
            total = value if whole else loops.NestOp.of([type], ["set"], [None], Block()).results[0]
            yield self._add(
                total, Result(type, [transforms.reordered(steps, order)], fold.combiner, start), position, line
            )
            if whole:
                return
            with at_line(fold.line):
                totals[fold] = build.read(total, kept)
        if totals:
            result = replace(result, updates=[Rewrite(hook=totals.get).update(update)])
        yield self._add(value, result, position, line)

    def _accumulates(self, kept: list[Var], reduced: list[Var], term: Node) -> bool:
        machine, rows, length = self.costs.machine, self.costs.iterations(kept), self.costs.iterations(reduced)
        # A length that changes may grow.
        may_grow = not all(isinstance(loop.extent, int) for loop in reduced)
        if may_grow and (not kept or self.by_stride([*kept, *reduced], term)[-1] in kept):
            return True
        if (
            rows < machine.few_rows
            and length > rows
            and self.costs.work(Update((*kept, *reduced), (), term)) > machine.much_work
        ):
            return True
        if length <= machine.short_fold:
            return False
        if not kept:
            return length > machine.short_total
        return self.by_stride([*kept, *reduced], term)[-1] in kept and length > machine.short_column

    def by_stride(self, variables: list[Var], value: Node) -> tuple[Var, ...]:
        """The order of loops that walks the largest tensor that `value` reads as it lies in memory."""
        reads = [node for node in walk(value) if isinstance(node, Read)]
        if not reads:
            return tuple(variables)
        largest = max(reads, key=lambda read: self.costs.iterations(read.free))
        return order_by_offset(variables, type_of(largest.tensor).offset(largest.coordinates), self.costs)


def order_by_offset(variables: list[Var], offset: sizes.Size, costs: Estimator) -> tuple[Var, ...]:
    """Longest step first. A variable without a plain step stays where it is."""
    steps = {variable: sizes.slope(offset, variable) for variable in variables}
    plain = {
        variable: abs(sizes.estimate(step, costs.hints)) for variable, step in steps.items() if step not in (None, 0)
    }
    ordered = iter(sorted(plain, key=lambda variable: -plain[variable]))
    return tuple(next(ordered) if variable in plain else variable for variable in variables)


def _outermost_folds(update: Update) -> list[Fold]:
    folds, pending, seen = [], [update.value], set()
    while pending:
        node = pending.pop()
        if node in seen or not node.free <= set(update.loops):
            continue
        seen.add(node)
        if isinstance(node, Fold):
            folds.append(node)
        else:
            pending += node.operands
    return folds


def _unnest(fold: Fold) -> tuple[list[Var], Node]:
    variables, term = [fold.variable], fold.value
    while isinstance(term, Fold) and term.combiner == fold.combiner and not term.is_ragged:
        if term.variable in variables:
            break
        variables, term = [*variables, term.variable], term.value
    return variables, term
