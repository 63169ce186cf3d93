"""Writes a nest whose shape is final, with its plans."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import starmap

from xdsl.ir import Block, Operation

from kcompile.backends.cuda import tuning
from kcompile.backends.cuda.schedule import folds, teams, traffic
from kcompile.backends.cuda.schedule.cursor import Cursor
from kcompile.backends.cuda.tuning import BLOCK, WARP
from kcompile.dialects import loops, scalars, sizes
from kcompile.dialects.schedule import KernelPlan, LoopPlan, Multiple, ResultPlan, Sharing, Store
from kcompile.nests.nest import Nest, Result, Update
from kcompile.nests.scalars import Apply, Fold, Node, Read, Scan, Var
from kcompile.nests.writer import Tuning, write_nest


@dataclass
class _Group:
    """What is decided for one outermost loop, or for what stands outside them all."""

    team: int
    lanes: set[Var]
    widths: dict[Var, int]
    skewed: set[Var] = field(default_factory=set)
    unrolled: set[Var] = field(default_factory=set)

    def cells(self, variable: Var) -> int:
        """How many iterations of a loop of constant extent each lane makes."""
        width = self.widths.get(variable, 1)
        assert isinstance(variable.extent, int)
        extent = variable.extent - variable.extent % width * (variable in self.skewed)
        return -(-extent // (width * self.team)) * width


def write_planned(cursor: Cursor, nest: Nest, stores: dict[Result, ResultPlan]) -> loops.NestOp:
    contended = {
        result for result in nest.results if stores[result].store in (Store.ATOMIC, Store.SHARED, Store.RACING)
    }
    multiples: dict[str, int] = {}
    groups: dict[Var, _Group] = {}
    runs: set[Result] = set()
    layouts = []
    for updates in teams.groups(nest):
        layout = teams.Layout(cursor, nest, updates)
        layout.flatten()
        layouts.append(layout)
        groups[layout.rows[0]] = group = _decide(layout, contended, stores, multiples)
        if group.team == 1:
            runs |= _with_runs(layout, contended)
    threads = max((group.team for group in groups.values() if group.team > WARP), default=BLOCK)
    threads = threads if len(nest.nodes()) <= tuning.LIGHT_KERNEL else min(threads, BLOCK)
    for layout in layouts:
        group = groups[layout.rows[0]]
        group.team = threads if group.team > WARP else group.team
        group.unrolled = {variable for variable in group.lanes if _is_short(layout, group, variable)}

    variables: dict[Operation, Var] = {}
    op = write_nest(nest, Tuning(keeps=_Keeper(list(groups.values())), written=variables.__setitem__))
    _plan(op.body.block, _outside(cursor, nest, threads, multiples), groups, variables)
    _overlap_lookups(op)
    results = [replace(stores[result], runs=result in runs) for result in nest.results]
    results = [
        replace(r, rounds=tuning.ROUNDS + tuning.ROUNDS * r.capacity // threads) if r.capacity else r for r in results
    ]
    KernelPlan.amend(op, block=threads, results=tuple(results), multiples=tuple(starmap(Multiple, multiples.items())))
    return op


def _decide(
    layout: teams.Layout, contended: set[Result], stores: dict[Result, ResultPlan], multiples: dict[str, int]
) -> _Group:
    """Where the GPU has no vector atomics they stay scalar, since those of a warp are fastest side by side."""
    atomic = {result for result in contended if stores[result].vectors}
    scalar = {v for a in layout.accesses if a.tensor in contended - atomic for v in sizes.free(a.offset)}
    scalar |= {node.variable for node in layout.nodes if isinstance(node, Fold) and node.is_ragged}
    widths, skewed = {}, set()
    for variable in sorted(set(layout.lanes or layout.rows) - scalar, key=lambda variable: variable.order):
        width = partial(traffic.vector_width, layout.cursor, variable, layout.nodes, layout.accesses, multiples)
        widths[variable] = width(not layout.lanes, atomic)
        if layout.lanes and widths[variable] < 4 and (wider := width(True, atomic, layout.rows[0])) > widths[variable]:
            widths[variable] = wider
            skewed.add(variable)
    return _Group(layout.team(widths), layout.lanes, widths, skewed)


def _outside(cursor: Cursor, nest: Nest, threads: int, multiples: dict[str, int]) -> _Group:
    outside = [fold for fold in folds.outer_folds(list(nest.updates)) if not fold.free]
    updates = [Update((), (), fold) for fold in outside]
    nodes, accesses = traffic.nodes_of(updates), traffic.accesses(nest, updates)
    ragged = {fold.variable for fold in outside if fold.is_ragged}
    whole = dict.fromkeys(fold.variable for fold in outside if fold.variable not in ragged)
    widths = {variable: traffic.vector_width(cursor, variable, nodes, accesses, multiples, False) for variable in whole}
    return _Group(threads, {*whole, *ragged}, widths)


def _with_runs(layout: teams.Layout, contended: set[Result]) -> set[Result]:
    """The accumulating results of which neighbouring threads may well update the same element."""
    stores = [access for access in layout.accesses if access.tensor in contended]
    moving = {access.tensor for access in stores if traffic.stride(layout.cursor, access.offset, layout.rows[0])}
    return {r for r in contended - moving if r.combiner != "set" and any(access.tensor is r for access in stores)}


def _is_short(layout: teams.Layout, group: _Group, variable: Var) -> bool:
    """Whether a lane's part of the loop can be written out, which lets a row stay in registers."""
    if not isinstance(variable.extent, int) or layout.inside(variable):
        return False
    ordered = (node for node in layout.nodes if isinstance(node, Scan) or (isinstance(node, Fold) and node.is_ragged))
    fits = group.cells(variable) <= tuning.STEPS * group.widths.get(variable, 1)
    return fits and not any(node.variable is variable for node in ordered)


class _Keeper:
    """Keeps what is read or computed in one pass over a short row for the next, while there are registers for it."""

    def __init__(self, groups: list[_Group]) -> None:
        self.groups, self.room = groups, tuning.KEPT_CELLS

    def __call__(self, node: Node, variable: Var) -> bool:
        owners = [group for group in self.groups if variable in group.lanes]
        if not isinstance(node, Read | Apply) or not owners or any(variable not in group.unrolled for group in owners):
            return False
        cells = max(group.cells(variable) for group in owners) * max(node.dtype.itemsize // 4, 1)
        if cells > self.room:
            return False
        self.room -= cells
        return True


def _plan(block: Block, group: _Group, groups: dict[Var, _Group], variables: dict[Operation, Var]) -> None:
    """Of the loops that a group would share out, those that stand inside no other one are."""
    for op in block.ops:
        if not isinstance(op, loops.LoopOp):
            continue
        variable = variables[op]
        if variable in groups:
            team, lanes = groups[variable].team, groups[variable].widths.get(variable, 1)
            records = tuning.MOST_RECORD_VECTORS if team == 1 else 0
            LoopPlan.amend(op, threads=Sharing.GRID, team=team, lanes=lanes, records=records)
            _plan(op.body.block, groups[variable], groups, variables)
        elif variable in group.lanes:
            lanes = group.widths.get(variable, 1)
            LoopPlan.amend(
                op,
                threads=Sharing.TEAM,
                lanes=lanes,
                unrolled=variable in group.unrolled,
                skewed=variable in group.skewed,
            )
        else:
            _plan(op.body.block, group, groups, variables)


def _overlap_lookups(nest: loops.NestOp) -> None:
    """A step of a fold that loads an index and then what it points to would wait for memory twice."""
    for fold in (op for op in nest.walk() if isinstance(op, loops.FoldOp)):
        ops, plan = list(fold.body.block.ops), LoopPlan.of(fold)
        is_short = len(ops) <= tuning.SHORT_STEP and not any(op.regions or isinstance(op, loops.ScanOp) for op in ops)
        if is_short and not (plan.unrolled or plan.skewed) and any(isinstance(op, scalars.BoundOp) for op in ops):
            LoopPlan.amend(fold, in_flight=tuning.STEPS)
