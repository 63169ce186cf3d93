"""`cpu-plan-tiles`: chooses the rows in a tile, the registers of each product, the lanes of each nest, and threads."""

from __future__ import annotations

import itertools

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from kcompile.backend import Kernel
from kcompile.backends.cpu import machine, tuning
from kcompile.backends.cpu.schedule import choosing, sharing
from kcompile.dialects import loops, schedule, sizes
from kcompile.dialects.schedule import KernelPlan, Panels, ProductPlan, ResultPlan, Store
from kcompile.dialects.tiles import ProductOp, TilesOp
from kcompile.dialects.types import type_of
from kcompile.nests.reader import read_nest


def plan(kernel: Kernel, vector_bytes: int) -> None:
    if not isinstance(tiles := kernel.op, TilesOp):
        return
    tile, extent = _rows_in_a_tile(tiles), sizes.estimate(tiles.extent, kernel.hints)
    hints, cost = {**kernel.hints, tiles.start.name: 0, tiles.rows.name: tile}, 0.0
    wide: set[SSAValue] = set()
    for stage in tiles.stages:
        if isinstance(stage, ProductOp):
            cost += _plan_product(stage, vector_bytes, hints)
            continue
        assert isinstance(stage, loops.NestOp)
        scheduled, instructions = choosing.cheapest(read_nest(stage), hints, vector_bytes)
        Rewriter.replace_op(stage, scheduled)
        cost += instructions
        wide.update(scheduled.results[k] for k in sharing.long_sums(scheduled, {**hints, tiles.rows.name: extent}))
    for op in list(tiles.walk()):
        # What a stage has just written is in the cache.
        if isinstance(op, schedule.PrefetchOp) and tiles.is_ancestor(op.operands[0].owner):
            Rewriter.erase_op(op)
    parts = [value for value, combiner in zip(tiles.yielded, tiles.combiners, strict=True) if combiner.data != "set"]
    threads = tiles.extent // max(int(tuning.WORK_PER_THREAD * tile / max(cost, 1)), 2 * tuning.TILE_STEP)
    if copied := sum(type_of(value).numel for value in parts):
        threads = sizes.minimum(threads, tiles.extent * int(cost / tile / tuning.COPY_COST) // (copied + 1))
    results = [ResultPlan(Store.PRIVATE, value in wide) if value in parts else ResultPlan() for value in tiles.yielded]
    KernelPlan.amend(
        tiles, tile=tile, threads=threads if machine.openmp() else 1, results=tuple(results) if parts else ()
    )


def _rows_in_a_tile(tiles: TilesOp) -> int:
    """As many as leave what any one product reads and writes of them in the cache."""
    products = [stage for stage in tiles.stages if isinstance(stage, ProductOp)]
    types = [[type_of(value) for value in (*op.operands, op.result)] for op in products]
    row_bytes = [
        sum(
            sizes.estimate(type.numel, {tiles.rows.name: 1}) * type.dtype.itemsize
            for type in used
            if tiles.rows in type.shape
        )
        for used in types
    ]
    steps = tuning.tile_bytes() // max(row_bytes, default=1) // tuning.TILE_STEP
    return min(max(steps, 1) * tuning.TILE_STEP, tuning.LARGEST_TILE)


def _plan_product(op: ProductOp, vector_bytes: int, hints: dict[str, int]) -> float:
    """Returns about how many instructions it takes for a tile.

    A block's sums, one row of its panel and one element of the left factor fill the registers. With 16 of them, that
    is 6 rows of 2 vectors; with 32, it is 6 rows of 4. A last vector that would not be full overlaps the one before.
    """
    result = type_of(op.result)
    columns = sizes.estimate(result.shape[1], hints)
    registers = 32 if vector_bytes == 64 or machine.host().is_arm else 16
    lanes = min(vector_bytes // result.dtype.itemsize, 1 << columns.bit_length() - 1)
    vectors = -(-columns // lanes)
    count = -(-vectors // 4) if registers == 32 else max(vectors // 2, 1)
    widths = [(vectors + panel) // count * lanes for panel in range(count)]
    widths[-1] -= vectors * lanes - columns
    panels = []
    for width, alike in itertools.groupby(widths):
        across = -(-width // lanes)
        panels.append(Panels(min((registers - 1) // across - 1, tuning.MOST_BLOCK_ROWS), width, len(list(alike))))
    crowds = sizes.estimate(type_of(op.right).strides[0], hints) * result.dtype.itemsize % tuning.CROWDED_STRIDE == 0
    ProductPlan.amend(op, lanes=lanes, panels=tuple(panels), packed=not op.sums_rows or crowds)
    return sizes.estimate(type_of(op.left).numel, hints) * vectors
