"""The verifier of schedules: no two threads may update one element unguarded, and no plan may break an order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from xdsl.ir import Operation, SSAValue

from kcompile.dialects import loops, scalars, sizes
from kcompile.dialects.queries import raises
from kcompile.dialects.schedule import (
    ATTRIBUTES,
    KeepOp,
    KernelPlan,
    LoopPlan,
    OpPlan,
    Plan,
    ProductPlan,
    Sharing,
    Store,
    Tail,
    Way,
)
from kcompile.dialects.sizes import Size, Slot
from kcompile.dialects.tiles import ProductOp, TilesOp
from kcompile.dialects.types import DType, type_of

_ON_A_GPU = (Sharing.GRID, Sharing.TEAM)
_OVERWRITING = (Store.RACING, Store.ELECTED)
_PLANS: list[tuple[type, type[Plan]]] = [
    (loops.KernelOp, KernelPlan),
    (loops.LoopOp, LoopPlan),
    (ProductOp, ProductPlan),
]


def updates_in(op: Operation) -> dict[int, list[loops.UpdateOp]]:
    """By result."""
    found: dict[int, list[loops.UpdateOp]] = {}
    for update in op.walk():
        if isinstance(update, loops.UpdateOp):
            found.setdefault(update.target.data, []).append(update)
    return found


def loops_around(op: Operation) -> Iterator[loops.LoopOp]:
    """The innermost first."""
    while isinstance(parent := op.parent_op(), loops.LoopOp):
        yield (op := parent)


def meeting(loop: loops.LoopOp) -> set[int]:
    """The results in which two iterations of the loop may update one element."""
    return {target for target, updates in updates_in(loop).items() if not _stay_apart(updates, loop)}


def _stay_apart(updates: list[loops.UpdateOp], loop: loops.LoopOp) -> bool:
    if loop.extent in (0, 1) or any(loop.variable not in update.indices for update in updates):
        return loop.extent in (0, 1)
    if all(update.combiner == "set" and not update.is_indirect for update in updates):
        return True  # A nest sets an element only once, unless data says where.

    def own(update: loops.UpdateOp) -> set[tuple[int, Size]]:
        slot = Slot(list(update.indices).index(loop.variable))
        alone = (pair for pair in enumerate(update.sizes) if scalars.slots(pair[1:]) == {slot.position})
        return {(dim, sizes.substitute(at, lambda atom: Slot(0) if atom is slot else atom)) for dim, at in alone}

    # The coordinates that all the updates share must hold every digit of the loop's variable.
    digits = dict(digit for _, at in sorted(set.intersection(*map(own, updates)), key=repr) for digit in _digits(at))
    reach: Size = 1
    while reach in digits and digits[reach] is not None:
        reach = reach * (digits.pop(reach) or 1)
    return reach in digits or sizes.non_negative(reach - loop.extent)


def _digits(at: Size) -> list[tuple[Size, Size | None]]:
    """The digits `i // unit % base` that can be read back from a coordinate. The leading one has no base."""
    terms = [(abs(scale), monomial) for monomial, scale in sizes.terms(at).items() if scalars.slots(monomial)]
    found: list[tuple[Size, Size | None]] = []
    reach: Size | None = 1
    for scale, (atom, *others) in sorted(terms, key=lambda term: term[0]):
        rest, base = atom.operands if isinstance(atom, sizes.Mod) else (atom, None)
        variable, unit = rest.operands if isinstance(rest, sizes.FloorDiv) else (rest, 1)
        if others or variable is not Slot(0) or reach is None or not sizes.non_negative(scale - reach):
            return []
        found.append((unit, base))
        reach = None if base is None else scale * base
    return found


def gives_the_row(key: scalars.BoundOp, loop: loops.LoopOp) -> bool:
    """Whether all of the loop's updates of a result have this index, alone, as the same coordinate."""

    def dimension(update: loops.UpdateOp) -> int | None:
        slot = Slot(list(update.indices).index(key.result)) if key.result in update.indices else None
        return update.sizes.index(slot) if slot is not None and slot in update.sizes else None

    found = [set(map(dimension, updates)) for updates in updates_in(loop).values()]
    return all(len(dimensions) == 1 and None not in dimensions for dimensions in found)


def longest_hold(update: loops.UpdateOp) -> int:
    """Throughout how many of the loops around it the update accumulates into one element."""
    if update.combiner == "set" or (update.mask is not None and update.offset != 0):
        return 0
    moves = [any(loop.is_ancestor(index.owner) for index in update.indices) for loop in loops_around(update)]
    return [*moves, True].index(True)


def guard_of(loop: loops.LoopOp) -> SSAValue | None:
    """A mask from outside the loop without which the loop does nothing."""
    effects = [op for op in loop.walk() if isinstance(op, loops.UpdateOp | KeepOp | loops.ScanOp) or raises(op)]
    masks = {op.mask if isinstance(op, loops.UpdateOp | scalars.BoundOp) else None for op in effects}
    mask = masks.pop() if len(masks) == 1 and not loop.results else None
    return None if mask is None or loop.is_ancestor(mask.owner) else mask


def skipped_by(select: Operation) -> list[Operation]:
    """The ops that run only if a lane of the select takes their value."""
    found = [select]
    while len(found) <= OpPlan.of(select).skips and (before := found[-1].prev_op) is not None:
        found.append(before)
    return found[:0:-1]


def _may_skip(select: scalars.ApplyOp) -> bool:
    ops = skipped_by(select)
    uses = [use for op in ops for value in op.results for use in value.uses if use.operation not in ops]
    is_pure = not any(op.regions or raises(op) or isinstance(op, loops.UpdateOp | KeepOp | loops.ScanOp) for op in ops)
    return (
        select.function.data == "select"
        and is_pure
        and [(use.operation, use.index > 0) for use in uses] == [(select, True)]
    )


def complaints(kernel: loops.KernelOp) -> Iterable[tuple[Operation, object, str]]:
    """Each is an op, whether it is sound, and what is wrong with it if not."""
    for op in kernel.walk():
        kind = next((kind for ops, kind in _PLANS if isinstance(op, ops)), OpPlan)
        for name, attribute in op.attributes.items():
            known = isinstance(attribute, ATTRIBUTES[kind]) if name == "schedule" else (op, name) == (kernel, "reason")
            yield op, known, f"'{name} = {attribute}' is no schedule: write schedule = #{ATTRIBUTES[kind].name}<...>"
    plan = KernelPlan.of(kernel)
    yield kernel, len(plan.results) in (0, len(kernel.results)), "each result needs one plan"
    if isinstance(kernel, TilesOp):
        yield from (_of_tiles_on_a_gpu if plan.block else _of_tiles)(kernel, plan)
        return
    trees = [LoopPlan.of(op).threads for region in kernel.regions for op in region.ops if isinstance(op, loops.ForOp)]
    yield kernel, not plan.block or set(trees) <= {Sharing.GRID}, "a race: every block would run a loop without a grid"
    yield kernel, trees.count(Sharing.DYNAMIC) <= 1, "a kernel hands out the ranges of only one loop on demand"
    for target, updates in updates_in(kernel).items():
        result, first = plan.result(target), updates[0]
        fits = result.store is Store.PLAIN or (result.store in _OVERWRITING) == (first.combiner == "set")
        yield kernel, fits, f"a result that combines by {first.combiner} cannot be {result.store}"
        fits = result.store is Store.PLAIN or (result.store is Store.PRIVATE) != bool(plan.block)
        yield kernel, fits, f"a {'GPU' if plan.block else 'CPU'} has no {result.store} stores"
        is_sum = first.combiner == "add" and first.accessed.dtype is DType.F32
        yield kernel, is_sum or not result.wide, "only a sum of f32 can be widened"
        yield kernel, result.store is not Store.TOTAL or first.accessed.numel == 1, "a total has one element"
        yield first, result.store is not Store.ELECTED or all(u.mask for u in updates), "an election needs a mask"
        teams = {tuple(loop for loop in loops_around(u) if LoopPlan.of(loop).threads in _ON_A_GPU) for u in updates}
        is_ordered = len(teams) == 1 or result.store is not Store.PLAIN or first.combiner == "set"
        yield first, is_ordered, f"a race: nothing orders two loops of a GPU that update result {target}"
    for op in kernel.walk():
        if isinstance(op, loops.LoopOp) and "schedule" in op.attributes:
            yield from ((op, *complaint) for complaint in _of_loop(op, plan))
        elif isinstance(op, loops.UpdateOp) and "schedule" in op.attributes:
            yield op, OpPlan.of(op).held <= longest_hold(op), "an update cannot be held across a loop that moves it"
            yield op, OpPlan.of(op).way is not Way.RUNS or op.combiner != "set", "only accumulations combine in runs"
            overwrites = op.combiner == "set" and op.is_indirect
            yield op, not (OpPlan.of(op).at_once and overwrites), "overwriting scatters keep their order"
        elif isinstance(op, scalars.ReadOp) and OpPlan.of(op).way is Way.TABLE:
            yield op, isinstance(op.accessed.numel, int) and op.accessed.is_dense, "a table is dense and of fixed size"
        elif isinstance(op, scalars.ApplyOp) and OpPlan.of(op).skips:
            yield op, _may_skip(op), "a select may skip only ops without effects, which give just one of its choices"


def _of_tiles(tiles: TilesOp, plan: KernelPlan) -> Iterator[tuple[Operation, object, str]]:
    """Threads share the tiles, so one thread runs all of a stage."""
    yield tiles, plan.tile > 0, "a tile has at least one row"
    for target, (value, combiner) in enumerate(zip(tiles.yielded, tiles.combiners, strict=True)):
        result = plan.result(target)
        stores = [Store.PLAIN] if combiner.data == "set" else [Store.PRIVATE, *[Store.PLAIN] * (plan.threads == 1)]
        yield tiles, result.store in stores, f"a race: threads that share tiles need a {stores[0]} result {target}"
        is_sum = (combiner.data, type_of(value).dtype) == ("add", DType.F32) and isinstance(value.owner, loops.NestOp)
        yield tiles, is_sum or not result.wide, "only a nest's sum of f32 can be widened"
    for stage in tiles.stages:
        if isinstance(stage, ProductOp):
            product = ProductPlan.of(stage)
            covered = sum(panels.columns * panels.count for panels in product.panels)
            fits = all(0 < product.lanes <= each.columns and each.rows > 0 < each.count for each in product.panels)
            fits = fits and covered == type_of(stage.result).shape[1] if product.panels else product.lanes == 1
            yield stage, fits, "panels must cover the columns, and each must hold a vector"
            is_in_order = product.packed or product.lanes == 1 or type_of(stage.right).strides[1] == 1
            yield stage, is_in_order, "a right factor with gaps in its rows must be packed"
            yield stage, stage.sums_rows or not tiles.is_ancestor(stage.right.owner), "a weight comes from outside"
        else:
            shared = any(
                LoopPlan.of(op).threads is not Sharing.NONE for op in stage.walk() if isinstance(op, loops.LoopOp)
            )
            yield stage, not shared and "schedule" not in stage.attributes, "a stage has no threads of its own"


def _of_tiles_on_a_gpu(tiles: TilesOp, plan: KernelPlan) -> Iterator[tuple[Operation, object, str]]:
    """A block takes each tile, and all its threads run each stage."""
    yield tiles, len(plan.places) == len(tiles.local), "each local tensor needs a place in shared memory"
    parts = {value for value, combiner in zip(tiles.yielded, tiles.combiners, strict=True) if combiner.data != "set"}
    for stage in tiles.stages:
        if isinstance(stage, ProductOp):
            product, columns = ProductPlan.of(stage), type_of(stage.result).shape[1]
            fits = len(product.panels) == 1 and product.depth > 0
            fits = fits and sizes.non_negative(product.panels[0].columns * product.panels[0].count - columns)
            yield stage, fits, "one kind of panel must cover the columns, in slices of some depth"
            continue
        own = KernelPlan.of(stage)
        yield stage, own.block == plan.block, "a stage has the threads of its tile's block"
        is_guarded = all(own.result(k).store is Store.ATOMIC for k, value in enumerate(stage.results) if value in parts)
        yield stage, is_guarded, "a race: blocks combine their parts of a result by atomics"


def _of_loop(loop: loops.LoopOp, kernel: KernelPlan) -> Iterator[tuple[object, str]]:
    plan, ops, around = LoopPlan.of(loop), list(loop.body.block.ops), [*map(LoopPlan.of, loops_around(loop))]
    counts = (plan.lanes, plan.tail_lanes, plan.team, plan.strands)
    yield all(n > 0 and n.bit_count() == 1 for n in counts), "lanes, teams and strands come in powers of two"
    yield not plan.guarded or guard_of(loop) is not None, "a guarded loop does all that it does under one outer mask"
    is_fixed = not loop.is_ragged and isinstance(loop.extent, int)
    yield plan.tail is not Tail.STEP or is_fixed, "the tail's length is unknown"
    if plan.lanes > 1 and not kernel.block:
        nearest = next((outer for outer in around if outer.lanes > 1 or outer.each_lane), None)
        yield plan.each_lane or nearest is None or nearest.lanes == 1, "lanes cannot stand inside lanes"
    in_order = any(isinstance(op, loops.ScanOp) for op in ops)
    overwrites = any(isinstance(op, loops.UpdateOp) and op.combiner == "set" and op.is_indirect for op in loop.walk())
    yield plan.strands == 1 or not (in_order or overwrites), "strands would change the order of the iterations"
    if plan.threads is Sharing.NONE:
        return
    yield (plan.threads in _ON_A_GPU) == bool(kernel.block), f"this kernel's device has no {plan.threads} threads"
    if plan.threads is not Sharing.TEAM:
        is_whole = isinstance(loop, loops.ForOp) and not in_order and not loop.is_ragged
        yield is_whole, "threads share only a loops.for without scans or limits"
        # Every thread runs the loops around it.
        is_alone = all(updates_in(outer) == updates_in(loop) for outer in loops_around(loop))
        is_inner = plan.threads is Sharing.STATIC and is_alone and all(o.threads is Sharing.NONE for o in around)
        yield is_inner or not around, "a race: only static threads share an inner loop, which must hold every update"
    if plan.threads is Sharing.OWNER:
        keys = [op for op in ops if isinstance(op, scalars.BoundOp) and OpPlan.of(op).owner]
        is_owned = len(keys) == 1 and plan.lanes == 1 and gives_the_row(keys[0], loop)
        yield is_owned, "a race: owners need one bound that gives the row of every update"
        return
    for target in meeting(loop):
        is_guarded = kernel.result(target).store is not Store.PLAIN
        yield is_guarded, f"a race: two threads may update one element of result {target}, whose store is plain"
