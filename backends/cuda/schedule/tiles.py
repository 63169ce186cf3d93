"""Plans a `loops.tiles`: the rows in a tile, each stage's threads, and where in shared memory its results lie.

A tensor that finds no room there becomes a result of the tiles, which only the block that wrote its rows reads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from kcompile.backends.cuda import alignment, tuning
from kcompile.backends.cuda.schedule import folds, reductions, scatters, teams
from kcompile.backends.cuda.schedule.cursor import Cursor
from kcompile.backends.cuda.schedule.plans import write_planned
from kcompile.dialects import launches, loops, sizes
from kcompile.dialects.queries import captured
from kcompile.dialects.schedule import KernelPlan, Panels, ProductPlan, ResultPlan, Store
from kcompile.dialects.syntax import line_of
from kcompile.dialects.tiles import ProductOp, TilesOp
from kcompile.dialects.types import DType, TensorType, type_of
from kcompile.nests.nest import Result
from kcompile.nests.reader import read_nest
from kcompile.nests.scalars import at_line


def plan(cursor: Cursor, op: TilesOp) -> None:
    # An odd number of rows and an odd start keep the plans from assuming that either is a multiple of a vector.
    inside = replace(cursor, hints={**cursor.hints, op.start.name: 1, op.rows.name: 63}, largest_team=tuning.WARP)
    for stage in op.stages:
        if isinstance(stage, loops.NestOp):
            with at_line(line_of(stage)):
                _plan_nest(inside, stage, op)
    tile, places = _layout(op, cursor.estimate(op.extent))
    for stage in op.stages:
        if isinstance(stage, ProductOp):
            _plan_product(stage, tile, cursor.arch)
    multiples = {
        each for stage in op.stages if isinstance(stage, loops.NestOp) for each in KernelPlan.of(stage).multiples
    }
    new = _with_results(cursor, op, [value for value in op.local if value not in places])
    KernelPlan.amend(
        new,
        block=tuning.BLOCK,
        tile=tile,
        results=tuple(ResultPlan(Store.PLAIN if each.data == "set" else Store.ATOMIC) for each in new.combiners),
        multiples=tuple(sorted(multiples, key=lambda each: (each.symbol, each.factor))),
        places=tuple(places[value] for value in new.local),
    )


def _plan_nest(cursor: Cursor, op: loops.NestOp, tiles: TilesOp) -> None:
    nest = read_nest(op)
    totals = {value for value, combiner in zip(tiles.yielded, tiles.combiners, strict=True) if combiner.data != "set"}
    stores = {}
    for value, result in zip(op.results, nest.results, strict=True):
        kind = result.combiner, result.init
        if reductions.is_reduction(result):
            reductions.convert(result)
        if value in totals:
            result.combiner, result.init = kind
        stores[result] = scatters.atomic(cursor, result) if value in totals else ResultPlan()
    teams.unroll_tiny_loops(nest)
    folds.flatten(nest)
    Rewriter.replace_op(op, write_planned(cursor, nest, stores))


def _last_readers(op: TilesOp) -> dict[SSAValue, int]:
    last = {}
    for position, stage in enumerate(op.stages):
        for value in (*stage.results, *captured(stage)):
            last[value.owner.base if isinstance(value.owner, launches.ViewOp) else value] = position
    return last


def _places(op: TilesOp, tile: int) -> dict[SSAValue, int]:
    """The first gap that is large enough, for each tensor in turn."""
    last, local, places = _last_readers(op), set(op.local), dict[SSAValue, int]()
    taken: dict[SSAValue, range] = {}
    for position, stage in enumerate(op.stages):
        taken = {value: span for value, span in taken.items() if last[value] >= position}
        for value in (value for value in stage.results if value in local):
            size, first = op.local_bytes(value, tile), 0
            for span in sorted(taken.values(), key=lambda span: span.start):
                if span.start - first < size:
                    first = -(-span.stop // alignment.VECTOR_BYTES) * alignment.VECTOR_BYTES
                else:
                    break
            if first + size <= tuning.SHARED_BYTES:
                places[value], taken[value] = first, range(first, first + size)
    return places


def _layout(op: TilesOp, rows: int) -> tuple[int, dict[SSAValue, int]]:
    """The larger a tile, the less often a weight is read. But every multiprocessor needs some, and they should fit."""
    tile = tuning.LARGEST_TILE
    while tile > tuning.SMALLEST_TILE and rows < tile * tuning.ENOUGH_TILES:
        tile //= 2
    if tile == tuning.LARGEST_TILE and len(_places(op, tile)) < len(op.local):
        tile //= 2
    return tile, _places(op, tile)


def _plan_product(op: ProductOp, tile: int, arch: int) -> None:
    """The block computes a panel at a time, of which each thread sums up to 4 by 4 elements in registers."""
    type = type_of(op.result)
    rows, columns = (sizes.estimate(size, {}, unknown=tile) for size in type.shape)
    height = min(max(sizes.power_of_two(rows), tuning.SMALLEST_TILE), tuning.LARGEST_TILE)
    width = min(max(sizes.power_of_two(columns), 8), 16 * tuning.BLOCK // height, tuning.WIDEST_PANEL)
    is_short = sizes.estimate(type_of(op.right).shape[0], {}, unknown=tile) <= 8
    ProductPlan.amend(
        op,
        panels=(Panels(height, width, -(-columns // width)),),
        depth=8 if is_short or type.dtype is DType.F64 else 16,
        tensor_cores=type.dtype is DType.F32 and arch >= 80,
        vectors=op.sums_rows and type.dtype is DType.F32 and arch >= 90,
    )


def _with_results(cursor: Cursor, op: TilesOp, further: Sequence[SSAValue]) -> TilesOp:
    """Also has a kernel before this one fill the starts that are numbers."""
    whole = [type_of(value) for value in further]
    types = [TensorType.of(each.dtype, (op.extent, *each.shape[1:]), each.device, each.strides) for each in whole]
    results = [Result(type_of(value), [], init=init) for value, init in zip(op.results, op.inits, strict=True)]
    scatters.fill(cursor, [result for result in results if isinstance(result.init, int | float)])
    yielded, body = [*op.yielded, *further], op.body.detach_block(0)
    assert body.last_op is not None
    Rewriter.replace_op(body.last_op, loops.YieldOp.create(operands=yielded))
    combiners = [*(combiner.data for combiner in op.combiners), *["set"] * len(further)]
    inits = [*(result.init for result in results), *[None] * len(further)]
    new = TilesOp.of([*op.result_types, *types], combiners, inits, body, over=op.over)
    new.location, new.attributes = op.location, op.attributes
    Rewriter.replace_op(op, new, new.results[: len(op.results)])
    return new
