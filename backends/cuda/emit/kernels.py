"""The body of a kernel: one nest or procedure for the whole grid, or a block's tiles, stage after stage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from kcompile.backends.cuda.emit import products
from kcompile.backends.cuda.emit.accesses import GpuMemory
from kcompile.backends.cuda.emit.copies import Copy, SymbolicIndices
from kcompile.backends.cuda.emit.entry import Entry
from kcompile.backends.cuda.emit.intrinsics import i32
from kcompile.backends.cuda.emit.loops import GpuLoops
from kcompile.backends.cuda.emit.stores import Stores
from kcompile.backends.llvm.emitter import Emitter
from kcompile.backends.llvm.function import constant
from kcompile.dialects import launches, loops
from kcompile.dialects.schedule import KernelPlan, ResultPlan, Store
from kcompile.dialects.tiles import ProductOp, TilesOp
from kcompile.dialects.types import DType, dtype_of, type_of


def plan_of(op: loops.KernelOp, assumes: bool) -> KernelPlan:
    """Without `assumes`, the kernel is right for any sizes and addresses: no vectors, no shared copies."""
    plan = KernelPlan.of(op)
    if assumes:
        return plan
    results = (ResultPlan(Store.ATOMIC, runs=r.runs) if r.store is Store.SHARED else r for r in plan.results)
    return replace(plan, results=tuple(results), multiples=())


def emit(entry: Entry, allows_tf32: bool) -> None:
    op, buffers = entry.kernel.op, entry.kernel.launch.buffers
    if isinstance(op, TilesOp):
        _tiles(entry, op, buffers, allows_tf32)
    else:
        _whole(entry, op, buffers)
    entry.finish()


def _whole(entry: Entry, op: loops.KernelOp, buffers: Sequence[SSAValue]) -> None:
    code, assumes = entry.code, entry.multiples is not None
    indices, stores = SymbolicIndices(entry), Stores(entry, op, plan_of(op, assumes), buffers)
    emitter = Emitter(code, entry, indices, GpuMemory(indices, stores), GpuLoops(indices, assumes))
    emitter.block(op.regions[0].block, [Copy(dict(entry.numbers), team=code.team(code.threads))])
    entry.locate(op)
    stores.finish()


def _tiles(entry: Entry, op: TilesOp, buffers: Sequence[SSAValue], allows_tf32: bool) -> None:
    """Each block has one tile. Out of a loop over several, LLVM would hoist every stage's addresses into registers."""
    code, plan, pointers = entry.code, KernelPlan.of(op), entry.pointers
    places = dict(zip(op.local, plan.places, strict=True))
    scratch = max((products.scratch_bytes(stage) for stage in op.stages if isinstance(stage, ProductOp)), default=0)
    size = max((place + op.local_bytes(value, plan.tile) for value, place in places.items()), default=0)
    shared = code.shared(DType.U8, scratch + size)
    for value, place in places.items():
        pointers[value] = code.element(shared, i32(scratch + place))._replace(dtype=dtype_of(value))
    start = code.apply("mul", code.cast(code.block_number, DType.I64), plan.tile)
    # To a stage, the block is the whole grid.
    code.block_number, code.blocks_in_grid = i32(0), i32(1)
    extent = entry.size(entry.scaled(op.extent))
    with code.when(code.apply("lt", start, extent)):
        entry.leaves |= {
            op.start: start,
            op.rows: code.apply("min", code.apply("sub", extent, start), constant(plan.tile)),
        }
        for value, buffer, combiner in zip(op.yielded, buffers, op.combiners, strict=True):
            offset = op.start * type_of(buffer).strides[0] if combiner.data == "set" else 0
            pointers[value] = entry.part_of(pointers[buffer], offset)
        for inner in op.body.block.ops:
            entry.locate(inner)
            if isinstance(inner, launches.ViewOp):
                pointers[inner.result] = code.element(pointers[inner.base], entry.size(entry.scaled(inner.offset)))
            elif isinstance(inner, ProductOp):
                products.emit(entry, inner, shared, allows_tf32)
                code.barrier()
            elif isinstance(inner, loops.NestOp):
                _whole(entry, inner, inner.results)
                code.barrier()
