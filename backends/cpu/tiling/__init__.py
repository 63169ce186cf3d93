"""`cpu-tile-rows`: runs small matrix products, and the nests around them, on a few rows at a time in one kernel.

Expects fused nests, with the products as library calls between them. Leaves a `loops.tiles` for each cluster of stages
that holds a product. A tensor that only its cluster reads becomes local to a tile, and so never leaves the cache. A
product that has no stage beside it stays a library call, unless its weight is very small.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from kcompile.backends.cpu import tuning
from kcompile.backends.cpu.tiling.clusters import clustered
from kcompile.backends.cpu.tiling.stages import Stage, Tile, nest_stage, product_stage
from kcompile.dialects import host, launches, loops, sizes
from kcompile.dialects.queries import outermost, sizes_in
from kcompile.dialects.syntax import SizesAttr
from kcompile.dialects.tiles import TilesOp, is_product
from kcompile.dialects.types import type_of
from kcompile.nests.reader import read_nest

_REASON = "it is a result, or something needs more of it than a tile's rows"
_StageOf = Callable[[Operation, Mapping[str, int]], Stage | None]
_Pays = Callable[[Sequence[Operation], Mapping[Operation, Stage]], bool]


@dataclass(frozen=True)
class TileRows(ModulePass):
    name = "cpu-tile-rows"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        tile_rows(op, _stage, _pays)


def tile_rows(op: ModuleOp, stage_of: _StageOf, pays: _Pays) -> None:
    """A target says which ops can be stages, and which clusters of them are worth a kernel."""
    for block in dict.fromkeys(call.parent for call in outermost(op, host.CallOp) if is_product(call)):
        assert block is not None and block.last_op is not None
        _tile_block(block, host.hints_around(block.last_op), stage_of, pays)


def _stage(op: Operation, hints: Mapping[str, int]) -> Stage | None:
    return nest_stage(op, read_nest(op), hints) if isinstance(op, loops.NestOp) else product_stage(op, hints)


def _tile_block(block: Block, hints: Mapping[str, int], stage_of: _StageOf, pays: _Pays) -> None:
    ops = [op for op in block.ops if op is not block.last_op and not isinstance(op, host.WriteOp)]
    stages = {op: stage for op in ops if is_product(op) and (stage := stage_of(op, hints))}
    extents, end = {stage.extent for stage in stages.values()}, ops[-1].next_op
    for op in ops:
        if isinstance(op, loops.NestOp) and any(
            isinstance(loop, loops.ForOp) and loop.extent in extents for loop in op.body.block.ops
        ):
            stages.update({op: stage} if (stage := stage_of(op, hints)) else {})
    order = clustered(ops, stages)
    chosen = [cluster for cluster in order if pays(cluster, stages)]
    if not chosen:
        return
    assert end is not None
    for op in (op for cluster in order for op in cluster):
        block.insert_op_before(block.detach_op(op), end)
    # From the last, so that no stage has been read before what it reads is replaced.
    for cluster in reversed(chosen):
        _replace([stages[op] for op in cluster], block)


def _pays(cluster: Sequence[Operation], stages: Mapping[Operation, Stage]) -> bool:
    first, *others = cluster
    if others or first not in stages or not is_product(first):
        return bool(others) and any(map(is_product, cluster))
    weight = type_of(first.results[0] if stages[first].totals else first.operands[-1])
    return sizes.estimate(weight.numel, {}) * weight.dtype.itemsize <= tuning.largest_lone_weight()


def _is_needed(value: SSAValue, inside: set[Operation]) -> bool:
    """Whether an op outside of these uses the value or a view of it."""
    for user in (use.operation for use in value.uses):
        if isinstance(user, launches.ViewOp) and user.parent is value.owner.parent:
            if _is_needed(user.result, inside):
                return True
        elif user not in inside:
            return True
    return False


def _erase_views_of(value: SSAValue) -> None:
    for view in [use.operation for use in value.uses]:
        assert view.parent is not None
        _erase_views_of(view.results[0])
        view.parent.erase_op(view)


def _replace(stages: Sequence[Stage], block: Block) -> None:
    taken = {symbol.name for stage in stages for symbol in sizes.symbols(sizes_in(stage.op))}
    suffix = next(
        suffix for count in range(len(taken) + 1) if not {"start" + (suffix := "_" * count), "rows" + suffix} & taken
    )
    tile = Tile(sizes.Symbol("start" + suffix), sizes.Symbol("rows" + suffix), Block(), {})
    inside = {op for stage in stages for op in stage.op.walk()}
    kept, totals = [], {value: total for stage in stages for value, total in stage.totals.items()}
    for stage in stages:
        tile.block.add_op(written := stage.write(tile))
        written.location = stage.op.location
        tile.local.update(zip(stage.op.results, written.results, strict=True))
        kept += [value for value in stage.op.results if value in totals or _is_needed(value, inside)]
    tile.block.add_op(loops.YieldOp.create(operands=[tile.local[value] for value in kept]))
    combiners = [totals[value][0] if value in totals else "set" for value in kept]
    inits = [totals[value][1] if value in totals else None for value in kept]
    over = SizesAttr((tile.start, tile.rows, stages[0].extent))
    tiles = TilesOp.of([value.type for value in kept], combiners, inits, tile.block, over=over)
    tiles.location, tiles.attributes["reason"] = stages[-1].op.location, StringAttr(_REASON)
    block.insert_op_before(tiles, stages[-1].op)
    for value, result in zip(kept, tiles.results, strict=True):
        value.replace_all_uses_with(result)
    views = {value.owner: None for stage in stages for value in stage.op.operands}
    for stage in reversed(stages):
        for value in stage.op.results:
            _erase_views_of(value)
        block.erase_op(stage.op)
    for view in views:
        if isinstance(view, launches.ViewOp) and view.parent is block and not view.result.uses:
            block.erase_op(view)
