"""Changes to the loops of updates that keep their meaning, the errors that they raise included."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from kcompile.dialects import launches, sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import TensorType, type_of
from kcompile.nests import build
from kcompile.nests.nest import Nest, Update
from kcompile.nests.rewriting import Rewrite, first_variable
from kcompile.nests.scalars import (
    FALSE,
    TRUE,
    Apply,
    Final,
    Fold,
    Node,
    Read,
    Scan,
    Var,
    raises,
    walk,
)


def effects(update: Update) -> list[Node]:
    """The nodes that `update` must compute because they can raise: checks, and the inner loops that hold checks."""
    loops, found = set(update.loops), []
    holds_one: set[Node] = set()
    for node in update.nodes:
        if raises(node) or not holds_one.isdisjoint(node.operands):
            if node.free <= loops and (raises(node) or isinstance(node, Fold | Final)):
                found.append(node)
            else:
                holds_one.add(node)
    return found


def check_of(node: Node, loops: Sequence[Var]) -> Update:
    return Update(tuple(loop for loop in loops if loop in node.free), (), node, line=node.line)


def lost_checks(before: Iterable[Node], after: Update) -> list[Update]:
    """Checks for what can raise in `before` and was simplified out of `after`."""
    wanted = [effect for node in before for effect in effects(Update(after.loops, (), node))]
    present = set(after.nodes) if wanted else set()
    return [check_of(node, after.loops) for node in dict.fromkeys(wanted) if node not in present]


def rewrite_nest(nest: Nest, pieces: Callable[[Update], Iterable[tuple[Rewrite, tuple[Var, ...]] | None]]) -> None:
    """Replaces each update by its pieces: a rewrite and new loops, or None for the update as it is."""
    lost: list[Update] = []

    def change(update: Update) -> Iterator[Update]:
        for piece in pieces(update):
            if piece is None:
                yield update
                continue
            rewrite, loops = piece
            new = rewrite.update(update, loops)
            kept = [] if new.mask is FALSE else [new]
            lost.extend(lost_checks(map(rewrite, effects(update)), new if kept else Update(loops, (), FALSE)))
            yield from kept

    nest.transform(lambda update: list(change(update)))
    nest.checks = [check for check in (*nest.checks, *lost) if effects(check)]


def reloop(update: Update, values: Mapping[Var, Size], loops: Sequence[Var]) -> tuple[Rewrite, tuple[Var, ...]]:
    """The piece of `update` where its variables have `values`, in terms of `loops`, which get their shared names."""
    names: dict[Var, Size] = {}
    named: list[Var] = []
    for loop in loops:
        if loop.extent != 1:
            named.append(first_variable(loop.extent, named))
        names[loop] = 0 if loop.extent == 1 else named[-1]
    rename = Rewrite(names)
    return Rewrite({old: rename.size(values.get(old, old)) for old in update.loops}), tuple(named)


def reordered(update: Update, loops: Sequence[Var]) -> Update:
    rewrite, named = reloop(update, {}, loops)
    return rewrite.update(update, named)


def in_place_of(loops: Sequence[Var], old: Var, new: Sequence[Var]) -> list[Var]:
    return [variable for loop in loops for variable in (new if loop is old else [loop])]


def expressions(updates: Iterable[Update]) -> Iterator[Size]:
    """The size expressions in the updates, with each access as its offset in memory."""
    updates = list(updates)
    for node in walk(*(root for update in updates for root in update.roots)):
        if isinstance(node, Read):
            yield type_of(node.tensor).offset(node.coordinates)
        else:
            yield from node.expressions


def scanned(update: Update) -> set[Var]:
    return {node.variable for node in update.nodes if isinstance(node, Scan)}


# ---- Reshapes: a loop over `i` that reads at `i // 3` and `i % 3` is two loops. ----


def reshape_factor(found: Iterable[Size], loops: Sequence[Var]) -> tuple[Var, Size] | None:
    """A loop, and a factor of its extent by which one of the expressions divides it."""
    for size in found:
        for atom in sizes.atoms(size) if isinstance(size, sizes.Expr) else ():
            if isinstance(atom, sizes.FloorDiv | sizes.Mod):
                numerator, divisor = atom.operands
                for loop in loops:
                    divides = loop in sizes.free(numerator) and sizes.exact_quotient(loop.extent, divisor) is not None
                    if divides and loop.extent != divisor and sizes.slope(numerator, loop) == 1:
                        return loop, divisor
    return None


def factored(update: Update, loop: Var, factor: Size) -> tuple[Rewrite, tuple[Var, ...]] | None:
    if loop not in update.loops:
        return None
    outer, inner = Var(loop.extent // factor), Var(factor)
    return reloop(update, {loop: outer * factor + inner}, in_place_of(update.loops, loop, [outer, inner]))


def merged(update: Update, outer: Var, inner: Var) -> tuple[Rewrite, tuple[Var, ...]]:
    """The piece in which two neighbouring loops are one."""
    both = Var(outer.extent * inner.extent)
    loops = in_place_of([loop for loop in update.loops if loop is not inner], outer, [both])
    return reloop(update, {outer: both // inner.extent, inner: both % inner.extent}, loops)


# ---- Unrolling ----


def unroll_loops(nest: Nest, chosen: Callable[[Update, Var], bool]) -> None:
    """Unrolls the loops of constant extent that are `chosen`."""

    def pieces(update: Update) -> Iterator[tuple[Rewrite, tuple[Var, ...]] | None]:
        unrolled = {
            loop: range(loop.extent) for loop in update.loops if isinstance(loop.extent, int) and chosen(update, loop)
        }
        if not unrolled:
            yield None
            return
        rest = [loop for loop in update.loops if loop not in unrolled]
        for point in itertools.product(*unrolled.values()):
            yield reloop(update, dict(zip(unrolled, point, strict=True)), rest)

    rewrite_nest(nest, pieces)


def unroll_and_jam(nest: Nest, loop: Var, factor: int) -> None:
    """Runs `factor` iterations of `loop` together, inside the loops that were inside it."""
    steps, left = loop.extent // factor, loop.extent % factor

    def pieces(update: Update) -> Iterator[tuple[Rewrite, tuple[Var, ...]] | None]:
        if loop not in update.loops:
            yield None
            return
        step, rest = Var(steps), Var(left)
        for position in range(factor):
            yield reloop(update, {loop: step * factor + position}, in_place_of(update.loops, loop, [step]))
        if left != 0:
            yield reloop(update, {loop: steps * factor + rest}, in_place_of(update.loops, loop, [rest]))

    rewrite_nest(nest, pieces)


def combine_updates(nest: Nest) -> None:
    """Makes one of the updates that an iteration accumulates into one element, as unrolling leaves them."""
    for result in nest.results:
        if result.combiner == "set" or result.type.dtype.is_half:
            continue
        alike: dict[object, list[Update]] = {}
        for update in result.updates:
            alike.setdefault((update.loops, update.coordinates, update.mask), []).append(update)
        combine = functools.partial(build.apply, result.combiner)
        result.updates = [
            replace(group[0], value=functools.reduce(combine, (update.value for update in group)))
            for group in alike.values()
        ]


def rewrite_folds(nest: Nest, change: Callable[[Fold], Node | None]) -> None:
    """Replaces each fold, inner ones first, by `change(fold)` unless that is None."""
    if not any(isinstance(node, Fold) for node in nest.nodes()):
        return

    def hook(node: Node) -> Node | None:
        if not isinstance(node, Fold):
            return None
        limits = rewrite.size(node.start), rewrite.size(node.stop)
        rebuilt = build.fold(node.combiner, node.variable, rewrite(node.value), *limits)
        return (change(rebuilt) if isinstance(rebuilt, Fold) else None) or rebuilt

    rewrite = Rewrite(hook=hook)
    rewrite_nest(nest, lambda update: [(rewrite, update.loops)])


def walk_as_one(found: Iterable[Size], outer: Var, inner: Var) -> bool:
    """Whether two loops appear in the expressions only as `outer * extent + inner`."""
    steps = ((sizes.slope(size, outer), sizes.slope(size, inner)) for size in found)
    return all(short is not None and long == short * inner.extent for long, short in steps)


def merged_fold(fold: Fold) -> Node | None:
    """A fold right around another as one fold, if they walk memory as one."""
    inner = fold.value
    if not isinstance(inner, Fold) or inner.combiner != fold.combiner or fold.is_ragged or inner.is_ragged:
        return None
    both = {fold.variable, inner.variable}
    if len(both) < 2 or any(isinstance(node, Fold) and node.free & both for node in walk(inner.value)):
        return None
    if not walk_as_one(expressions([Update((), (), inner.value)]), fold.variable, inner.variable):
        return None
    length = inner.variable.extent
    flat = first_variable(fold.variable.extent * length, fold.free)
    return build.fold(
        fold.combiner, flat, Rewrite({fold.variable: flat // length, inner.variable: flat % length})(inner.value)
    )


def divided_afterwards(fold: Fold) -> Node | None:
    """A sum weighted by a softmax, `sum(e / z * v)`, as `sum(e * v) / z`, which shares its loop with `z = sum(e)`.

    The weights must be exponentials from which a maximum has been taken away, so that the sum cannot overflow sooner.
    """
    if fold.combiner != "add" or not isinstance(term := fold.value, Apply) or term.function != "mul":
        return None

    def beside(combiner: str, node: Node) -> list[Fold]:
        folds = (other for other in walk(node) if isinstance(other, Fold) and other.combiner == combiner)
        return [other for other in folds if (other.start, other.stop) == (fold.start, fold.stop)]

    for weight, value in (term.operands, term.operands[::-1]):
        if isinstance(weight, Apply) and weight.function == "div" and fold.variable not in weight.operands[1].free:
            raised, total = weight.operands
            is_bounded = isinstance(raised, Apply) and raised.function == "exp" and beside("max", raised)
            if is_bounded and any(other.value is raised for other in beside("add", total)):
                whole = build.fold("add", fold.variable, raised * value, fold.start, fold.stop)
                return build.select(build.non_negative(fold.stop - fold.start - 1), whole / total, 0.0)
    return None


def unrolled_fold(fold: Fold) -> Node | None:
    """The fold as straight-line code, or None where that would lose a check."""
    assert isinstance(fold.variable.extent, int) and not fold.is_ragged
    is_sum = fold.combiner == "add" and fold.dtype.is_float
    # A sum starts from +0.0, which a sum of negative zeros must show.
    total: Node | None = build.constant(0.0, fold.dtype) if is_sum else None
    checks = effects(Update((*fold.free, fold.variable), (), fold.value))
    for position in range(fold.variable.extent):
        at = Rewrite({fold.variable: position})
        value = at(fold.value)
        if checks and lost_checks(map(at, checks), Update(tuple(fold.free), (), value)):
            return None
        if is_sum and total is not None and isinstance(value, Apply) and value.function == "mul":
            total = build.apply("fma", *value.operands, total)
        else:
            total = value if total is None else build.apply(fold.combiner, total, value)
    return total


def as_view(update: Update, type: TensorType) -> launches.ViewOp | None:
    """The map as a view of the tensor that it reads, if strides can say what it does."""
    if not isinstance(read := update.value, Read) or read.operands != (TRUE,):
        return None
    offset = type_of(read.tensor).offset(read.coordinates)
    strides = [
        sizes.slope(offset, at) if isinstance(at, sizes.Atom) else stride
        for at, stride in zip(update.coordinates, type.strides, strict=True)
    ]
    known = [
        stride for stride in strides if stride is not None and not sizes.free(stride) and sizes.non_negative(stride)
    ]
    if len(known) < len(strides):
        return None
    start = Rewrite(dict.fromkeys(update.loops, 0)).size(offset)
    return launches.ViewOp(read.tensor, start, TensorType.of(type.dtype, type.shape, type.device, known))
