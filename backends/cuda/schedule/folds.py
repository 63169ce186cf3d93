"""Reshapes folds so that they can occupy a GPU: flattens nested ones, cuts up long ones, and balances ragged ones.

Partial results go through a temporary and a second kernel, not through atomics, so a reduction repeats bit for bit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from xdsl.ir import SSAValue

from kcompile.backends.cuda import tuning
from kcompile.backends.cuda.schedule.cursor import Cursor
from kcompile.dialects import primitives, sizes
from kcompile.dialects.accesses import unravel
from kcompile.dialects.sizes import Size, power_of_two
from kcompile.dialects.types import DType
from kcompile.nests import build, transforms
from kcompile.nests.nest import Nest, Result, Update, variables
from kcompile.nests.rewriting import Rewrite, substitute
from kcompile.nests.scalars import Apply, Carried, Final, Fold, Node, Scan, Var, at_line, bounds_in, raises, walk


def rewrite(nest: Nest, hook: Callable[[Node], Node | None]) -> None:
    change = Rewrite(hook=hook)
    nest.transform(lambda update: [change.update(update)])


def is_tiny(variable: Var) -> bool:
    return isinstance(variable.extent, int) and 0 < variable.extent <= tuning.TINY


def _written_out(fold: Fold) -> Node | None:
    """A sum of products becomes a chain of fused multiply-adds."""
    plain, term = transforms.unrolled_fold(fold), fold.value
    is_product = isinstance(term, Apply) and term.function == "mul" and fold.dtype in primitives.FLOATS
    if plain is None or fold.combiner != "add" or not is_product:
        return plain
    assert isinstance(fold.variable.extent, int)
    total: Node = build.constant(0.0, fold.dtype)
    for position in range(fold.variable.extent):
        total = build.apply("fma", *map(Rewrite({fold.variable: position}), term.operands), total)
    return total


def flatten(nest: Nest) -> None:
    """Writes out tiny folds, and makes one fold of directly nested ones that share a combiner."""
    joined: dict[tuple[Var, Var], Var] = {}

    def change(fold: Fold) -> Node | None:
        outer, inner = fold.variable, fold.value
        if fold.is_ragged:
            return None
        if is_tiny(outer) and not isinstance(inner, Fold):
            return _written_out(fold)
        if not isinstance(inner, Fold) or inner.is_ragged or inner.combiner != fold.combiner or inner.variable is outer:
            return None
        # What needs only the outer variable would be repeated for the inner one, or not checked if that is empty.
        hoisted = (node for node in walk(inner.value) if outer in node.free and inner.variable not in node.free)
        if any(isinstance(node, Fold | Final) or raises(node) for node in hoisted):
            return None
        extents = [outer.extent, inner.variable.extent]
        flat = joined.setdefault((outer, inner.variable), Var(sizes.product(extents)))
        values = dict(zip((outer, inner.variable), unravel(flat, extents), strict=True))
        with at_line(fold.line):
            return build.fold(fold.combiner, flat, substitute(inner.value, values))

    transforms.rewrite_folds(nest, change)


def outer_folds(updates: Sequence[Update]) -> list[Fold]:
    """The folds that stand directly in the updates' loops: they need no variable of another fold or of a while."""
    found: dict[Fold, None] = {}
    seen: set[tuple[Node, frozenset[Var]]] = set()
    pending = [(root, frozenset(update.loops)) for update in updates for root in update.roots]
    while pending:
        item = node, visible = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        if isinstance(node, Fold):
            if node.free <= visible:
                found[node] = None
            visible -= {node.variable}
        pending += [(operand, visible) for operand in node.operands]
    return list(found)


def lowest(folds: Sequence[Fold]) -> list[Fold]:
    """Those that can be computed first, in a kernel of their own: they need neither each other nor a scan."""
    return [fold for fold in folds if not any(isinstance(node, Scan) or node in folds for node in walk(*fold.operands))]


def work(cursor: Cursor, fold: Fold) -> int:
    """About how many iterations the fold makes, with those of the folds inside it."""
    inside = [node for node in walk(fold.value) if isinstance(node, Fold) and fold.variable in node.free]
    return cursor.length(fold) * max((work(cursor, node) for node in inside), default=1)


def _ordered(free: frozenset[Var], order: Sequence[Var]) -> tuple[Var, ...]:
    return tuple(sorted(free, key=order.index))


def _loop_order(nest: Nest) -> list[Var]:
    return list(dict.fromkeys(variable for update in nest.updates for variable in update.loops))


def _tabulated(cursor: Cursor, values: Sequence[tuple[tuple[Var, ...], Node]]) -> Sequence[SSAValue]:
    """Has a kernel before this one store each value, for every iteration of its loops. Only equal loops are shared."""
    results, fresh = [], {loops: variables([loop.extent for loop in loops]) for loops, _ in values}
    for loops, value in values:
        own = fresh[loops]
        update = Update(own, own, substitute(value, dict(zip(loops, own, strict=True))), line=value.line)
        results.append(Result(cursor.temporary(value.dtype, (loop.extent for loop in loops)), [update]))
    return cursor.emit(*results)


def chunk_length(fold: Fold, wanted: int) -> int:
    """From `wanted` to twice that: if possible, whole vectors that divide the extent, and so need no mask."""
    extent, lengths = fold.variable.extent, range(-(-wanted // 8) * 8, 2 * wanted, 8)
    dividing = (length for length in lengths if isinstance(extent, int) and extent % length == 0)
    return next(dividing, power_of_two(wanted))


def cut(cursor: Cursor, nest: Nest, lengths: Mapping[Fold, int], chunks_outermost: bool) -> list[Fold]:
    """Has a kernel before this one fold chunks of these lengths. Returns the folds over the chunks that are left."""
    order, partials, places = _loop_order(nest), [], []
    cuts: dict[Var, tuple[Var, Var]] = {}
    for fold, length in lengths.items():
        extent = fold.variable.extent
        chunk, step = cuts.setdefault(fold.variable, (Var(sizes.ceil_divide(extent, length)), Var(length)))
        cursor.settled.add(chunk.extent)
        position = chunk * step.extent + step
        rows = _ordered(fold.free, order)
        places.append((chunk, (chunk, *rows) if chunks_outermost else (*rows, chunk)))
        with at_line(fold.line):
            exists = build.non_negative(extent - 1 - position)
            value = Rewrite({fold.variable: position}, exists)(fold.value)
            value = build.select(exists, value, primitives.identity(fold.combiner, fold.dtype))
            partials.append((places[-1][1], build.fold(fold.combiner, step, value)))
    remaining: dict[Node, Node] = {}
    for fold, tensor, (chunk, at) in zip(lengths, _tabulated(cursor, partials), places, strict=True):
        with at_line(fold.line):
            remaining[fold] = build.fold(fold.combiner, chunk, build.read(tensor, at))
    rewrite(nest, remaining.get)
    return [fold for fold in remaining.values() if isinstance(fold, Fold)]


def precompute(cursor: Cursor, nest: Nest, folds: Sequence[Fold]) -> None:
    """Has a kernel before this one compute the folds."""
    order = _loop_order(nest)
    places = [_ordered(fold.free, order) for fold in folds]
    tensors = _tabulated(cursor, list(zip(places, folds, strict=True)))
    reads: dict[Node, Node] = dict(zip(folds, map(build.read, tensors, places), strict=True))
    rewrite(nest, reads.get)


def balance(cursor: Cursor, nest: Nest) -> None:
    """Bounds the work of one row of a fold with loaded limits, such as a hub's row of a CSR matrix.

    The entries are cut into equal chunks. A kernel before this one folds each chunk that lies within a single row, and
    notes the row. A row then walks only its two ends. Where limits are out of order, chunks just find no row.
    """
    kin: dict[tuple[Var, Size, Size], list[Fold]] = {}
    ragged = [fold for fold in outer_folds(list(nest.updates)) if bounds_in(fold.start, fold.stop)]
    for fold in lowest(ragged):
        has_one_row = len(sizes.free(fold.start)) == 1 and sizes.free(fold.start) == sizes.free(fold.stop)
        if has_one_row and cursor.estimate(fold.variable.extent) >= tuning.FEW_ENTRIES:
            kin.setdefault((fold.variable, fold.start, fold.stop), []).append(fold)
    balanced: dict[Node, Node] = {}
    for folds in kin.values():
        with at_line(folds[0].line):
            balanced |= _balanced(cursor, folds, _loop_order(nest))
    if balanced:
        rewrite(nest, balanced.get)


def _last_row_before(row: Var, start: Size, position: Size, has_rows: Node) -> Size:
    """By bisection, the last row that starts at or before the position."""
    low, high = Carried.new(DType.I64), Carried.new(DType.I64)
    middle = build.apply("shr", low + high, 1)
    probe = build.bound(middle, row.extent, "clamp", has_rows)
    is_before = Rewrite({row: probe}, has_rows)(build.index(start)) <= build.index(position)
    nexts = [build.select(is_before, middle, low), build.select(is_before, high, middle)]
    found, _ = build.repeat([low, high], [build.index(0), build.index(row.extent)], high - low > 1, nexts)
    return build.bound(found, row.extent, "clamp", has_rows)


def _balanced(cursor: Cursor, folds: Sequence[Fold], order: Sequence[Var]) -> dict[Node, Node]:
    entry, start, stop = folds[0].variable, folds[0].start, folds[0].stop
    (row,) = sizes.free(start)
    size = tuning.RAGGED_CHUNK
    chunk, step = Var(entry.extent // size), Var(size)
    has_rows = build.non_negative(row.extent - 1)
    owner = _last_row_before(row, start, chunk * size, has_rows)
    in_owner = Rewrite({row: owner, entry: chunk * size + step}, has_rows)
    is_owned = has_rows & in_owner(
        build.non_negative(chunk * size - start) & build.non_negative(stop - (chunk + 1) * size)
    )
    steps = build.bound(build.cast(is_owned, DType.I64) * size, size + 1, "given")
    others = [_ordered(fold.free - {row}, order) for fold in folds]
    totals = [build.fold(fold.combiner, step, in_owner(fold.value), 0, steps) for fold in folds]
    noted = (chunk,), build.select(is_owned, build.index(owner), -1)
    owners, *partials = _tabulated(cursor, [noted, *zip([(chunk, *rest) for rest in others], totals, strict=True)])

    piece = Var(sizes.ceil_divide(entry.extent, size))
    is_whole = build.non_negative(chunk.extent - 1 - piece)
    is_done = is_whole & build.apply("eq", build.read(owners, [piece], is_whole), build.index(row))
    end = build.select(is_done, 0, build.index(sizes.minimum(stop, (piece + 1) * size)))
    limits = sizes.maximum(start, piece * size), build.bound(end, entry.extent + 1, "given")
    balanced: dict[Node, Node] = {}
    for fold, tensor, rest in zip(folds, partials, others, strict=True):
        walked = build.fold(fold.combiner, entry, fold.value, *limits)
        value = build.select(is_done, build.read(tensor, (piece, *rest), is_done), walked)
        balanced[fold] = build.fold(fold.combiner, piece, value, start // size, sizes.ceil_divide(stop, size))
    return balanced
