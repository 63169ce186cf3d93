"""Tiles of rows: each thread packs the weights, and then runs every stage on one tile after another of its range.

A thread's packed weights and local tensors lie in its *workspace*, which follows the private copies in scratch memory.
"""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue

from kcompile.backends.cpu.emit import nests, products
from kcompile.backends.cpu.emit.accesses import VectorMemory
from kcompile.backends.cpu.emit.frame import Frame, padded_bytes, parts
from kcompile.backends.cpu.emit.lanes import LaneIndices, VectorStep
from kcompile.backends.cpu.emit.loads import Place
from kcompile.backends.cpu.emit.loops import VectorLoops
from kcompile.backends.llvm.emitter import Emitter
from kcompile.backends.llvm.function import constant
from kcompile.dialects import launches, loops, sizes
from kcompile.dialects.queries import captured
from kcompile.dialects.schedule import KernelPlan, ProductPlan
from kcompile.dialects.sizes import Size
from kcompile.dialects.tiles import ProductOp, TilesOp
from kcompile.dialects.types import DType, dtype_of, type_of


def _base(value: SSAValue) -> SSAValue:
    return _base(value.owner.base) if isinstance(value.owner, launches.ViewOp) else value


def _workspace(tiles: TilesOp) -> tuple[dict[Operation | SSAValue, int], int]:
    """Where each product's packed weight and each local tensor starts, and the bytes in all.

    A local tensor takes the place of the latest one of its size that no stage will read again, which is still cached.
    """
    starts: dict[Operation | SSAValue, int] = {}
    hints, end = {tiles.rows.name: KernelPlan.of(tiles).tile}, 0
    last_use = {_base(value): stage for stage in tiles.stages for value in (*stage.results, *captured(stage))}
    taken: dict[SSAValue, int] = {}
    free: dict[int, list[int]] = {}
    for stage in tiles.stages:
        if isinstance(stage, ProductOp):
            starts[stage] = end
            end += sizes.estimate(padded_bytes(products.packed_elements(stage), dtype_of(stage.result)), hints)
        for value in (value for value in stage.results if value not in tiles.yielded):
            size = taken[value] = sizes.estimate(padded_bytes(type_of(value).numel, dtype_of(value)), hints)
            starts[value], end = (free[size].pop(), end) if free.get(size) else (end, end + size)
        for dead in [value for value in taken if last_use[value] is stage]:
            free.setdefault(taken.pop(dead), []).append(starts[dead])
    return starts, end


def scratch(tiles: TilesOp, threads: Size) -> Size:
    return nests.scratch(tiles, threads) + parts(tiles, threads) * _workspace(tiles)[1]


def emit(frame: Frame) -> None:
    code, tiles, results = frame.code, frame.kernel.op, nests.Results(frame)
    assert isinstance(tiles, TilesOp)
    places, tile = dict(zip(tiles.yielded, results.start(), strict=True)), KernelPlan.of(tiles).tile
    starts, each = _workspace(tiles)
    frame.symbols[sizes.Slot(0)] = frame.threads
    own = code.apply("add", frame.extent(nests.scratch(tiles, sizes.Slot(0))), code.apply("mul", frame.thread, each))
    workspace = code.element(frame.scratch(), DType.U8, own)
    addresses = {key: code.element(workspace, DType.U8, constant(start)) for key, start in starts.items()}
    for op in tiles.stages:
        if isinstance(op, ProductOp) and ProductPlan.of(op).packed and not op.sums_rows:
            with frame.in_turn():
                products.pack(frame, op, addresses[op])
    totals = {value for value, combiner in zip(tiles.yielded, tiles.combiners, strict=True) if combiner.data != "set"}
    first, stop = frame.share_of(frame.extent(tiles.extent), 1)
    with frame.phase(), code.loop(first, stop, tile) as start:
        frame.symbols[tiles.start] = start
        frame.symbols[tiles.rows] = code.apply("min", code.apply("sub", stop, start), tile)

        def place(value: SSAValue) -> Place:
            if value in totals:
                return places[value]
            if value not in places:
                return Place(addresses[value], dtype_of(value))
            offset = frame.extent(tiles.start * type_of(value).strides[0])
            return Place(code.element(places[value].pointer, dtype_of(value), offset), dtype_of(value))

        for op in tiles.body.block.ops:
            if isinstance(op, launches.ViewOp):
                frame.pointers[op.result] = code.element(
                    frame.pointers[op.base], dtype_of(op.base), frame.extent(op.offset)
                )
                continue
            destinations = [*map(place, op.results)]
            frame.pointers.update(zip(op.results, (at.pointer for at in destinations), strict=True))
            if isinstance(op, ProductOp):
                if op.sums_rows and ProductPlan.of(op).packed:
                    products.pack(frame, op, addresses[op])
                products.multiply(frame, op, addresses[op])
            elif isinstance(op, loops.NestOp):
                for value, init, at in zip(op.results, op.inits, destinations, strict=True):
                    if value not in totals and isinstance(init, int | float):
                        results.fill(
                            at.pointer, constant(init, at.dtype), constant(0), frame.extent(type_of(value).numel)
                        )
                _run(frame, op, destinations)
    results.merge_copies()


def _run(frame: Frame, nest: loops.NestOp, destinations: list[Place]) -> None:
    indices = LaneIndices(frame)
    memory = VectorMemory(indices, destinations)
    emitter = Emitter(frame.code, frame, indices, memory, VectorLoops(memory))
    emitter.block(nest.body.block, [VectorStep(dict(frame.numbers))])
