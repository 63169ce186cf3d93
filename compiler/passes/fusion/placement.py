"""Which kernel a stored stage goes into: one that shares its outer loop and an operand, if their order allows."""

from __future__ import annotations

import math

from xdsl.ir import Operation, SSAValue

from kcompile.dialects import host, sizes
from kcompile.dialects.types import type_of
from kcompile.nests import transforms
from kcompile.nests.nest import Update
from kcompile.nests.scalars import Var
from kcompile.passes.fusion.groups import Group
from kcompile.passes.fusion.stages import RAGGED, Stage, Stages, order_by_offset


class Placement:
    def __init__(self, stages: Stages, written: set[SSAValue]) -> None:
        self.stages = stages
        self.costs = stages.costs
        self.written = written
        self.groups: list[Group] = []
        """From the last to run to the first."""
        self._pinned = 0
        """So many of them, from the start of that list, are known to be pinned."""
        self.readers: dict[SSAValue, dict[Group, None]] = {}
        self.needed: dict[SSAValue, tuple[int, str]] = {}
        """What must exist as a value, by which position, and why."""
        self.overwritten: dict[SSAValue, int] = {}
        """The tensors that a result could update in place, and where."""
        self.next_product = math.inf
        """The position of the next product that may run in tiles. A stage that moved past it could not share them."""

    def store(self, stage: Stage, reason: str) -> None:
        updates = [self.arranged(stage, update) for update in stage.updates]
        # Scans and overwriting scatters run in an order that other stages should not be held to.
        overwrites = stage.result is not None and stage.result.combiner == "set"
        is_closed = any(transforms.scanned(update) or (overwrites and update.is_scatter) for update in updates)
        group = None if is_closed else self.kernel_to_join(stage, updates)
        if group is None:
            group = Group(stage.position, stage.device, self.readers, reason, is_closed)
            self.groups.append(group)
        elif group.outer_loop is not None:
            updates = [_led_by(update, group.outer_loop) for update in updates]
        group.add(stage, updates)
        if stage.value is not None:
            if stage.value in group.reads:
                group.inline(stage)
            self.pin_readers(stage.value)
        if stage.result is not None and isinstance(init := stage.result.init, SSAValue):
            earliest = min(self.needed.get(init, (math.inf,))[0], group.position)
            self.needed[init] = int(earliest), "a scatter starts from it"
            group.is_pinned = True
            is_argument = not isinstance(init.owner, Operation) and isinstance(init.owner.parent_op(), host.FuncOp)
            if init in self.written or not is_argument:
                self.overwritten[init] = group.position

    def pin_all(self) -> None:
        for group in self.groups[self._pinned :]:
            group.is_pinned = True
        self._pinned = len(self.groups)

    def pin_readers(self, tensor: SSAValue) -> None:
        for group in self.readers.get(tensor, ()):
            group.is_pinned = True

    def arranged(self, stage: Stage, update: Update) -> Update:
        """The update with its loops in the order of memory, and split as the reshapes in it ask."""
        order = update.loops
        if transforms.scanned(update):
            return update
        if stage.result is not None and stage.result.combiner == "set" and not update.is_scatter:
            order = order_by_offset(list(order), stage.result.type.offset(update.coordinates), self.costs)
        update = transforms.reordered(update, order)
        while factor := transforms.reshape_factor(transforms.expressions([update]), update.loops):
            update = _factored(update, *factor)
        return update

    def kernel_to_join(self, stage: Stage, updates: list[Update]) -> Group | None:
        """The stage runs as late as that kernel, or the kernel, if nothing holds it, as early as the stage."""
        outer = {update.loops[0] if update.loops else None for update in updates}
        if len(outer) != 1:
            return None
        readers = set(self.readers.get(stage.value, ())) if stage.value else set()
        deadline = self.needed[stage.value][0] if stage.value in self.needed else math.inf
        is_small = self.costs.iterations(updates[0].loops) <= self.costs.machine.few_iterations
        too_late = False
        for number in reversed(range(len(self.groups))):
            if too_late and number < self._pinned:
                break
            group = self.groups[number]
            too_late = too_late or group.position >= deadline or self.blocks_update_in_place(stage, group.position)
            shares = bool(group.sources & stage.sources & ~RAGGED) and group.position < self.next_product
            is_related = group in readers or shares
            if (is_related or (is_small and not too_late)) and not (too_late and group.is_pinned):
                fits = self.has_room(group, stage) and ({group.outer_loop} == outer or self.align(group, stage, *outer))
                if fits and (group not in readers or self.is_read_in_step(stage, group)):
                    if too_late:
                        self.groups.remove(group)
                        self.groups.append(group)
                        group.position = stage.position
                    return group
            too_late = too_late or group in readers
        return None

    def has_room(self, group: Group, stage: Stage) -> bool:
        if group.is_closed or group.is_full or group.device != stage.device:
            return False
        # A kernel that reads a tensor cannot also update it in place.
        own = stage.result.init if stage.result else None
        if isinstance(own, SSAValue) and group.sources & self.stages.bit(own):
            return False
        inits = [result.init for result in group.nest.results if isinstance(result.init, SSAValue)]
        return not any(init in self.overwritten and stage.sources & self.stages.bit(init) for init in inits)

    def align(self, group: Group, stage: Stage, outer: Var | None) -> bool:
        """Whether one outer loop is the other flattened with an inner one. If the group's is, it is split again."""
        theirs = group.outer_loop
        # The rows and the entries of a ragged loop divide each other only by chance.
        if outer is None or theirs is None or (group.sources | stage.sources) & RAGGED:
            return False
        if min(self.costs.count(outer.extent), self.costs.count(theirs.extent)) < self.costs.machine.few_iterations:
            return False
        if (factor := sizes.exact_quotient(theirs.extent, outer.extent)) is not None:
            group.restructure(lambda update: transforms.factored(update, theirs, factor))
            return group.outer_loop is outer
        return sizes.exact_quotient(outer.extent, theirs.extent) is not None

    def is_read_in_step(self, stage: Stage, group: Group) -> bool:
        """Whether the group can compute the map for itself at no cost, in the iteration that also stores it."""
        if not stage.is_map or stage.value not in group.reads or stage.result is None:
            return False
        outer, uses = group.outer_loop, group.reads[stage.value].items()
        in_step = all(outer is None or outer in read.coordinates for read, _ in uses)
        is_read_elsewhere = stage.value in self.needed or len(self.readers[stage.value]) > 1
        times = sum(self.costs.evaluations(read, around) for read, around in uses)
        return in_step and is_read_elsewhere and times <= 2 * self.costs.count(stage.result.type.numel)

    def blocks_update_in_place(self, stage: Stage, position: int) -> bool:
        """Whether running the stage at `position` would cost a copy of a larger tensor that it reads."""
        return any(
            stage.position <= at <= position
            and stage.sources & self.stages.bit(tensor)
            and 2 * sum(self.costs.iterations(update.loops) for update in stage.updates)
            <= self.costs.count(type_of(tensor).numel)
            for tensor, at in self.overwritten.items()
        )


def _factored(update: Update, loop: Var, factor: sizes.Size) -> Update:
    piece = transforms.factored(update, loop, factor)
    return update if piece is None else piece[0].update(update, piece[1])


def _led_by(update: Update, outer: Var) -> Update:
    """The update with `outer` split off its first loop."""
    first = update.loops[0]
    return update if first is outer else _factored(update, first, first.extent // outer.extent)
