"""Decides, for updates that share their outermost loop, which loops go over the grid and which over a team's lanes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kcompile.backends.cuda import alignment, tuning
from kcompile.backends.cuda.schedule import folds, traffic
from kcompile.backends.cuda.schedule.cursor import Cursor
from kcompile.backends.cuda.tuning import ENOUGH_THREADS, WARP
from kcompile.dialects import sizes
from kcompile.dialects.accesses import unravel
from kcompile.dialects.sizes import Size, power_of_two
from kcompile.nests import build, transforms
from kcompile.nests.nest import Nest, Update
from kcompile.nests.rewriting import Rewrite, first_variable
from kcompile.nests.scalars import TRUE, Bound, Fold, Node, Read, Scan, Var, While, bounds_in


def groups(nest: Nest) -> list[list[Update]]:
    found: dict[Var, list[Update]] = {}
    for update in nest.updates:
        if update.loops:
            found.setdefault(update.loops[0], []).append(update)
    return list(found.values())


def change(nest: Nest, changed: dict[Update, list[Update]]) -> None:
    nest.transform(lambda update: changed.get(update, [update]))


def unroll_tiny_loops(nest: Nest) -> None:
    """Writes out an innermost loop such as that over x, y and z, if its iterations share work."""

    def is_chosen(update: Update, loop: Var) -> bool:
        if len(update.loops) < 2 or loop is not update.loops[-1] or not folds.is_tiny(loop):
            return False
        nodes = traffic.nodes_of([update])
        shares = any(isinstance(node, Read | Bound) and node.free and loop not in node.free for node in nodes)
        return shares and not any(isinstance(node, Scan) and loop in node.free for node in nodes)

    for _ in range(2):  # a small matrix has two
        transforms.unroll_loops(nest, is_chosen)


def _common_loops(updates: Sequence[Update]) -> list[Var]:
    common = []
    for variables in zip(*(update.loops for update in updates), strict=False):
        if len(set(variables)) > 1:
            break
        common.append(variables[0])
    return common


class _Grid(NamedTuple):
    variable: Var
    places: dict[Var, Size]  # what each row's variable is, in terms of it
    exists: Node


class Layout:
    """`rows` go over the grid, the slowest first. The loops of `lanes` are those that a team should share."""

    def __init__(self, cursor: Cursor, nest: Nest, updates: list[Update]) -> None:
        self.cursor, self.nest = cursor, nest
        self.study(updates)
        self.votes = traffic.votes(cursor, self.accesses)
        self.rows = self.choose_rows()
        self.lengths = self.inner_lengths()
        self.lanes = self.choose_lanes()

    def study(self, updates: list[Update]) -> None:
        self.updates = updates
        self.nodes = traffic.nodes_of(updates)
        self.accesses = traffic.accesses(self.nest, updates)
        self.folds = [fold for fold in folds.outer_folds(updates) if fold.free]
        self.scanned = {node.variable for node in self.nodes if isinstance(node, Scan)}

    def choose_rows(self) -> list[Var]:
        """The shared loops, but for those across which a scan runs or the result of an inner loop is used."""
        rows = _common_loops(self.updates)
        if self.scanned:
            return rows[: min((rows.index(v) for v in self.scanned if v in rows), default=len(rows))]
        for loop in (*self.folds, *(node for node in self.nodes if isinstance(node, While) and node.free)):
            if loop.free < set(rows):
                rows = [variable for variable in rows if variable in loop.free]
        rows = self.by_speed(rows)
        return rows[:-1] if len(rows) > 1 and self.shares_a_lookup(rows[-1]) else rows

    def shares_a_lookup(self, variable: Var) -> bool:
        """Whether the loop runs along a scattered row. A lane then takes several elements for each index it checks."""
        moved = (update.coordinates for update in self.updates if variable in update.coordinates)
        scatters = any(bounds_in(*at) and all(variable not in b.free for b in bounds_in(*at)) for at in moved)
        return scatters and self.cursor.estimate(variable.extent) >= 2 * WARP

    def by_speed(self, variables: Iterable[Var]) -> list[Var]:
        """In the order of the largest access's strides, with the loop that coalesces the most bytes last."""
        ordered = list(variables)
        whole = [
            access for access in self.accesses if all(traffic.stride(self.cursor, access.offset, v) for v in ordered)
        ]
        if whole and len(ordered) > 1:
            leading = max(whole, key=lambda access: access.is_store)
            ordered.sort(key=lambda variable: -traffic.stride(self.cursor, leading.offset, variable))
        fastest = max(reversed(ordered), key=self.votes.__getitem__, default=None)
        return sorted(ordered, key=lambda variable: variable is fastest)

    def inner_lengths(self) -> dict[Var, int]:
        lengths = {
            v: self.cursor.estimate(v.extent) for update in self.updates for v in update.loops if v not in self.rows
        }
        inner = [node for node in self.nodes if isinstance(node, Fold) and node.free and node.variable not in self.rows]
        return lengths | {fold.variable: self.cursor.length(fold) for fold in inner}

    def inside(self, variable: Var) -> set[Var]:
        found = {node.variable for node in self.nodes if isinstance(node, Fold) and variable in node.free}
        for update in self.updates:
            if variable in update.loops:
                found.update(update.loops[update.loops.index(variable) + 1 :])
        return found & self.lengths.keys()

    def choose_lanes(self) -> set[Var]:
        """None where neighbouring rows are neighbours in memory, and there are enough of them to fill a warp."""
        across = self.votes[self.rows[-1]] if self.rows else 0
        is_few = self.cursor.count(self.rows) < WARP
        if self.rows and sum(self.votes[variable] for variable in self.lengths) <= across and not is_few:
            return set()
        return {v for v in self.lengths if all(self.votes[v] >= self.votes[other] for other in self.inside(v))}

    def team(self, widths: dict[Var, int]) -> int:
        """A power of two: a lane for each vector of a short row, and `STEPS` vectors for each lane of a long one."""
        if not self.lanes:
            return 1
        leading = max(sorted(self.lanes, key=lambda v: v.order), key=lambda v: (self.votes[v], self.lengths[v]))
        vectors = -(-self.lengths[leading] // widths.get(leading, 1))
        team = min(power_of_two(vectors), max(WARP, power_of_two(-(-vectors // tuning.STEPS))))
        while team < vectors and team * self.cursor.count(self.rows) < ENOUGH_THREADS:
            team *= 2
        return min(team, self.cursor.largest_team)

    def starvation(self) -> int:
        """How many times more threads the group could use; 1 if it has enough, or if each has little to do."""
        width = alignment.VECTOR_BYTES // 4
        team = self.team(dict.fromkeys(self.lanes, width))
        threads = max(self.cursor.count(self.rows) * team // (1 if self.lanes else width), 1)
        inner = (self.cursor.count(set(update.loops) - set(self.rows)) for update in self.updates)
        folded = (folds.work(self.cursor, fold) * self.cursor.count(fold.free - set(self.rows)) for fold in self.folds)
        steps = max(*inner, *folded, 1) // (team * width if self.lanes else 1)
        is_starved = steps > tuning.LONG and threads < ENOUGH_THREADS
        return max(1, min(4 * ENOUGH_THREADS // threads, steps // tuning.STEPS)) if is_starved else 1

    def separate(self) -> bool:
        """Gives updates with different loops different outermost ones, so that all their loops can be rows."""
        if self.folds or self.scanned or len({update.loops for update in self.updates}) == 1:
            return False
        fresh = {update.loops: tuple(Var(v.extent) for v in update.loops) for update in self.updates}
        rewrites = {old: Rewrite(dict(zip(old, new, strict=True))) for old, new in fresh.items()}
        change(self.nest, {u: [rewrites[u.loops].update(u, fresh[u.loops])] for u in self.updates})
        return True

    def lines(self) -> _Grid:
        grid = Var(sizes.product(variable.extent for variable in self.rows))
        return _Grid(grid, _unravelled(grid, self.rows), TRUE)

    def tiles(self) -> _Grid | None:
        """For a transpose, where two loops each run along some of the memory: a warp takes 4 by 8, a block 8 by 32."""
        if len(self.rows) < 2 or self.lengths:
            return None
        *others, across = self.rows
        down = max(others, key=self.votes.__getitem__)
        if 4 * self.votes[down] < self.votes[across] or min(self.cursor.count([v]) for v in (down, across)) < WARP:
            return None
        others.remove(down)
        counts = [sizes.ceil_divide(down.extent, 8), sizes.ceil_divide(across.extent, 32)]
        extents = [*(variable.extent for variable in others), *counts, 2, 4, 4, 8]
        grid = Var(sizes.product(extents))
        *outer, block_row, block_column, warp_row, warp_column, row, column = unravel(grid, extents)
        tiled = {down: block_row * 8 + warp_row * 4 + row, across: block_column * 32 + warp_column * 8 + column}
        in_rows, in_columns = (build.non_negative(variable.extent - 1 - at) for variable, at in tiled.items())
        return _Grid(grid, dict(zip(others, outer, strict=True)) | tiled, in_rows & in_columns)

    def flatten(self) -> None:
        """Makes one loop of the rows, and one of each plain run of inner loops."""
        grid, places, exists = self.tiles() or self.lines()
        # Rewriting renames the variables of inner loops, so what is decided about them goes by their extents.
        shared_out = {
            variable.extent: self.votes[variable] for variable in sorted(self.lanes, key=self.votes.__getitem__)
        }
        inner = {update: tuple(v for v in update.loops if v not in self.rows) for update in self.updates}
        pieces: dict[tuple[Var, ...], tuple[Rewrite, tuple[Var, ...]]] = {}
        for loops in dict.fromkeys(inner.values()):
            shared = any(other[:1] == loops[:1] and other != loops for other in inner.values())
            apart = not loops or shared or self.scanned or any(_needs_some(fold, loops) for fold in self.folds)
            values, named = dict(places), [grid]
            for run in [[loop] for loop in loops] if apart else [self.by_speed(loops)]:
                named.append(first_variable(sizes.product(loop.extent for loop in run), named))
                values |= _unravelled(named[-1], run)
                if self.lanes.intersection(run):
                    shared_out[named[-1].extent] = sum(self.votes[loop] for loop in run)
            pieces[loops] = Rewrite(values, exists), tuple(named)
        moved = [pieces[loops][0].update(update, pieces[loops][1]) for update, loops in inner.items()]
        masked = [replace(update, mask=update.mask & exists) for update in moved]
        change(self.nest, {old: [new] for old, new in zip(inner, masked, strict=True)})
        self.study(masked)
        self.rows = [grid]
        self.lengths = self.inner_lengths()
        self.lanes = {variable for variable in self.lengths if variable.extent in shared_out}
        self.votes = Counter({variable: shared_out[variable.extent] for variable in self.lanes})


def _unravelled(flat: Var, loops: Sequence[Var]) -> dict[Var, Size]:
    return dict(zip(loops, unravel(flat, [loop.extent for loop in loops]), strict=True))


def _needs_some(node: Node, loops: Sequence[Var]) -> bool:
    return 0 < len(node.free & set(loops)) < len(loops)
