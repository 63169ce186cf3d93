"""Decides a block's stages from the last to the first, and writes the kernels that come of it."""

from __future__ import annotations

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Operation, SSAValue

from kcompile.dialects import host, launches, loops, sizes
from kcompile.dialects.queries import Captures, device_of, sizes_in
from kcompile.dialects.tiles import is_product
from kcompile.dialects.types import TensorType
from kcompile.nests import transforms
from kcompile.nests.nest import Update
from kcompile.nests.rewriting import at_element
from kcompile.nests.scalars import Fold, Read, is_heavy, walk
from kcompile.nests.writer import write_nest
from kcompile.passes.fusion import coverage
from kcompile.passes.fusion.costs import Estimator, Nesting
from kcompile.passes.fusion.groups import Group
from kcompile.passes.fusion.placement import Placement
from kcompile.passes.fusion.stages import Stage, Stages

# The code, in nodes, that inlining one map may copy. This keeps compile time linear.
_MOST_COPIED = 600
_MOST_FOLDS = 4
_PURE = host.NumberOp | host.ItemOp | launches.ViewOp


def fuse_block(block: Block, costs: Estimator, captures: Captures) -> None:
    for op in block.ops:
        if isinstance(op, host.IfOp | host.WhileOp):
            for region in op.regions:
                fuse_block(region.block, costs, captures)
    # Across blocks nothing is inlined.
    costs.of_maps.clear()
    _Planner(block, costs, captures).run()
    costs.of_maps.clear()


def _grows_heavy(update: Update, reads: list[Read]) -> bool:
    """Coordinates multiply in length where both the map and a read of it divide, clamp or reflect them."""
    reads = [read for read in reads if any(map(sizes.weight, read.coordinates))]
    own = [size for node in walk(update.value) for size in node.expressions if sizes.weight(size)] if reads else []
    return is_heavy(at_element(update, read.coordinates).size(size) for read in reads for size in own)


class _Planner:
    def __init__(self, block: Block, costs: Estimator, captures: Captures) -> None:
        self.block, self.captures = block, captures
        self.costs = costs
        self.ops = list(block.ops)
        self.stages = Stages(costs)
        self.placement = Placement(self.stages, {op.argument for op in self.ops if isinstance(op, host.WriteOp)})
        self.readers, self.needed = self.placement.readers, self.placement.needed
        self.symbols: set[sizes.Symbol] = set()
        function = host.function_around(block.parent_op())
        arguments = function.body.block.args if function else ()
        # The front end compiles again for a size of 0.
        self.never_zero = {size for a in arguments if isinstance(a.type, TensorType) for size in a.type.shape}

    def run(self) -> None:
        staged = {
            op: self.stages.of(op, position, device_of(op))
            for position, op in enumerate(self.ops)
            if isinstance(op, loops.NestOp)
        }
        has_binds = any(isinstance(op, host.BindOp) for op in self.ops)
        dead: list[Operation] = []
        for position, op in reversed(list(enumerate(self.ops))):
            if isinstance(op, loops.NestOp):
                is_live = any([self.decide(stage) for stage in reversed(staged[op])])
            else:
                is_live = self.keep(op, position)
            if is_live and has_binds and not isinstance(op, host.BindOp):
                self.symbols.update(sizes.symbols(sizes_in(op)))
            if isinstance(op, loops.NestOp) or not is_live:
                dead.append(op)
        self.write(dead)

    def keep(self, op: Operation, position: int) -> bool:
        is_used = any(result in self.needed or self.readers.get(result) for result in op.results)
        if isinstance(op, _PURE) and not is_used and not any(self.reads_number(result) for result in op.results):
            return False
        if isinstance(op, host.BindOp) and op.symbol not in self.symbols:
            return False
        if isinstance(op, host.ReturnOp | host.YieldOp | host.WriteOp):
            reason = "it is a result"
        else:
            reason = f"{op.callee.data if isinstance(op, host.CallOp) else op.name} needs it as a tensor"
        self.needed.update(dict.fromkeys(self.captures[op], (position, reason)))
        if self.costs.machine.tiles_rows and is_product(op):
            self.placement.next_product = position
        for result in op.results:
            self.placement.pin_readers(result)
        if not isinstance(op, loops.KernelOp | launches.ViewOp):
            # Later kernels may need a number or a size from here, or rely on what it checks.
            self.placement.pin_all()
        return True

    def reads_number(self, value: SSAValue) -> bool:
        """Whether a nest uses this number."""
        return not isinstance(value.type, TensorType) and any(
            use.operation.dialect_name() == "loops" for use in value.uses
        )

    def decide(self, stage: Stage) -> bool:
        """Returns whether anything of the stage is left in the program."""
        if stage.value is None:
            self.placement.store(stage, "it only checks")
            return True
        groups = sorted(self.readers.get(stage.value, ()), key=lambda group: group.position)
        if not groups and stage.value not in self.needed:
            return stage.is_absorbed or self.keep_checks(stage, [])
        reason = self.needed[stage.value][1] if stage.value in self.needed else self.reason_to_store(stage, groups)
        if reason is not None:
            self.placement.store(stage, reason)
            return True
        uses = [pair for group in groups for pair in group.reads[stage.value].items()]
        for group in groups:
            group.inline(stage)
        self.keep_checks(stage, uses)
        return True

    def keep_checks(self, stage: Stage, uses: list[tuple[Read, Nesting]]) -> bool:
        lost = [
            transforms.check_of(check, update.loops)
            for update in stage.updates
            for check in transforms.effects(update)
            if not any(coverage.covers(read, around, update, check, self.never_zero) for read, around in uses)
        ]
        for check in lost:
            self.placement.store(self.stages.check(check, stage.position, stage.device), "it only checks")
        return bool(lost)

    def reason_to_store(self, stage: Stage, groups: list[Group]) -> str | None:
        assert stage.value is not None and stage.result is not None
        if not stage.is_map:
            is_scatter = any(update.is_scatter for update in stage.updates)
            return f"{'a scatter' if is_scatter else 'it'} is complete only when its whole loop has run"
        if self.placement.blocks_update_in_place(stage, groups[-1].position):
            return "it reads a tensor that is then updated in place"
        cost, type = self.costs.of_maps[stage.value], stage.result.type
        if cost.folds and len(groups) == 1:
            self.put_rows_outermost(stage, groups[0])
        uses = [pair for group in groups for pair in group.reads[stage.value].items()]
        too_long = any(group.is_long for group in groups)
        # Each pass over a row computes again all that came before it, so a chain of them is cut now and then.
        in_a_pass = any(around.folds or around.loops[-1] in read.free for read, around in uses if around.loops)
        too_long = too_long or (in_a_pass and cost.folds > 2 and any(group.folds >= _MOST_FOLDS for group in groups))
        if too_long or (len(uses) - 1) * cost.nodes > _MOST_COPIED * (4 if len(uses) == 2 else 1):
            return "inlining it would make the code too long"
        if _grows_heavy(stage.updates[0], [read for read, _ in uses]):
            return "inlining it would make its coordinates too long"
        machine, elements, moved = self.costs.machine, self.costs.count(type.numel), self.costs.element(type)
        # Storing computes each element once, and so does the first read that is inlined.
        inlined, stored = 0.0, machine.launch + elements * (cost.arithmetic + cost.memory + moved)
        for group in groups:
            fresh: float = elements
            for read, around in group.reads[stage.value].items():
                times = self.costs.evaluations(read, around)
                inlined += times * cost.arithmetic * self.scalar_penalty(read, around)
                if self.costs.is_gather(read):
                    inlined += times * max(cost.reads * machine.gather, cost.memory)
                    stored += times * machine.gather
                    continue
                # What one kernel reads again is still in its cache.
                first = min(times, fresh)
                inlined += first * cost.memory + (times - first) * (cost.reads + cost.gathers * machine.gather)
                stored += first * moved + times - first
                fresh -= first
        return None if inlined <= stored else "computing it again at each read would cost more than storing it"

    def scalar_penalty(self, read: Read, around: Nesting) -> float:
        """Inside a ragged fold, what does not vary along the row runs one element or head at a time."""
        in_ragged = any(fold.is_ragged and fold.variable in read.free for fold in around.folds)
        if not in_ragged or len(around.loops) < 2 or around.loops[-1] in read.free:
            return 1
        is_per_head = len(around.loops) > 2 and around.loops[-2] in read.free
        shape, machine = tuple(loop.extent for loop in around.loops[-2:]), self.costs.machine
        return 1 if is_per_head and shape in machine.head_shapes else machine.scalar

    def put_rows_outermost(self, stage: Stage, group: Group) -> None:
        """A softmax down a middle dimension runs that loop innermost, so that its folds run once."""
        assert stage.value is not None
        updates = list(group.nest.updates)
        if len(updates) != 1 or group.is_closed or not all(result.init is None for result in group.nest.results):
            return
        loops_ = updates[0].loops
        rows = [loop for loop in loops_ if any(loop in read.free for read in group.reads[stage.value])]
        order = [*rows, *(loop for loop in loops_ if loop not in rows)]
        in_folds = any(around.folds for around in group.reads[stage.value].values())
        is_fold = isinstance(stage.updates[0].value, Fold) or not in_folds
        if (
            rows
            and tuple(order) != loops_
            and is_fold
            and loops_[-1] in rows
            and self.costs.iterations(order[len(rows) :]) <= self.costs.machine.short_column
        ):
            group.restructure(lambda update: transforms.reloop(update, {}, order))

    def write(self, dead: list[Operation]) -> None:
        replacements: list[tuple[SSAValue, SSAValue]] = []
        for group in reversed(self.placement.groups):
            nest = group.finish()
            if not nest.results and not nest.checks:
                continue
            op = write_nest(nest)
            if group.reason:
                op.attributes["reason"] = StringAttr(group.reason)
            self.block.insert_op_before(op, self.ops[group.position])
            replacements += zip(group.values, op.results, strict=True)
        for old, new in replacements:
            old.replace_all_uses_with(new)
        for replaced in dead:
            self.block.erase_op(replaced)
