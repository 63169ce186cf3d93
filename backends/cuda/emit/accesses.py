"""Reads, updates and kept rows. Those of a thread's copies that are neighbours in memory are made together."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from kcompile.backends.cuda import alignment
from kcompile.backends.cuda.emit import atomics
from kcompile.backends.cuda.emit.copies import Copy, SymbolicIndices
from kcompile.backends.cuda.emit.stores import Batch, Stores
from kcompile.backends.llvm.function import BITS, TRUE, Value, constant, spell_type, stored
from kcompile.dialects import loops, procedures, scalars, schedule
from kcompile.dialects.schedule import LoopPlan, Sharing
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, dtype_of


class GpuMemory:
    def __init__(self, indices: SymbolicIndices, stores: Stores) -> None:
        self.indices, self.entry, self.code, self.stores = indices, indices.entry, indices.code, stores
        self.buffers = list(self.entry.kernel.launch.buffers)
        self.rows: dict[tuple[str, int], str] = {}

    def access(self, op: Operation, copies: Sequence[Copy]) -> None:
        if isinstance(op, scalars.ReadOp):
            return self.read(op, copies)
        code, indices = self.code, self.indices
        for copy in copies:
            if isinstance(op, schedule.KeepOp):
                value = code.cast(copy.values[op.value], stored(dtype_of(op.value)))
                code.do(f"store {value}, {self.kept(op, value.dtype, copy)}")
            elif isinstance(op, schedule.RecallOp):
                dtype = stored(dtype_of(op.result))
                kept = code.value(f"load {spell_type(dtype)}, {self.kept(op, dtype, copy)}", dtype)
                copy.values[op.result] = code.cast(kept, dtype_of(op.result))
            elif isinstance(op, procedures.LoadOp | procedures.StoreOp):
                mask, buffer = indices.mask(op, copy), self.entry.pointers[self.buffers[op.target.data]]
                address = code.element(buffer, indices.value(op, op.offset, copy))
                if isinstance(op, procedures.LoadOp):
                    [copy.values[op.result]] = code.load_if(mask, address)
                    continue
                with code.when(mask):
                    # Even an overwriting store is atomic, since several iterations may set one flag.
                    atomics.update(code, op.combiner.data, address, copy.values[op.value])

    def read(self, op: scalars.ReadOp, copies: Sequence[Copy]) -> None:
        """Also makes the later reads of the same tensor whose coordinates are known, since they may be neighbours."""
        if op.result in copies[0].values:
            return
        tensor, known = op.operands[0], copies[0].values.keys() | copies[0].indices.keys()
        wanted: dict[tuple[Size, Value], list[tuple[int, Copy, SSAValue]]] = {}
        other: Operation | None = op
        while other is not None and not other.regions:
            if isinstance(other, scalars.ReadOp) and other.operands[0] is tensor and known >= {*other.operands[1:]}:
                for copy in self.at_an_edge(other, copies) if other.result not in known else ():
                    base, distance = alignment.split_constant(self.indices.at(other, other.offset, copy))
                    wanted.setdefault((base, self.indices.mask(other, copy)), []).append((distance, copy, other.result))
            other = other.next_op
        for (base, mask), readers in wanted.items():
            loaded = self.load(tensor, base, {distance for distance, _, _ in readers}, mask, copies[0])
            for distance, copy, result in readers:
                copy.values[result] = loaded[distance]

    def at_an_edge(self, op: scalars.ReadOp, copies: Sequence[Copy]) -> Sequence[Copy]:
        """Reads neighbours whose masks differ, as a vector where they all hold. Returns the copies that are left."""
        code, tensor = self.code, op.operands[0]
        if op.mask is None or len(copies) == 1 or tensor in self.buffers:
            return copies
        bases, distances = zip(
            *(alignment.split_constant(self.indices.at(op, op.offset, c)) for c in copies), strict=True
        )
        masks = dict(zip(distances, (self.indices.mask(op, copy) for copy in copies), strict=True))
        if len(set(bases)) > 1 or len(masks) < len(copies) or len(set(masks.values())) == 1:
            return copies
        pointer = self.entry.pointers[tensor]
        cells = {distance: code.variable(constant(0, pointer.dtype)) for distance in distances}
        for chunk in self.entry.chunks(pointer, bases[0], set(distances)):
            is_whole = code.all_of(*(masks[distance] for distance in chunk))
            ways = [(is_whole, chunk)]
            if len(chunk) > 1:
                ways += [(code.all_of(code.apply("not", is_whole), masks[k]), range(k, k + 1)) for k in chunk]
            for condition, part in ways:
                with code.when(condition):
                    address = code.element(pointer, self.entry.size(bases[0] + part.start))
                    for distance, value in zip(part, code.load(address, len(part)), strict=True):
                        code.set(cells[distance], value)
        for distance, copy in zip(distances, copies, strict=True):
            copy.values[op.result] = code.get(cells[distance])
        return ()

    def load(self, tensor: SSAValue, base: Size, distances: set[int], mask: Value, copy: Copy) -> dict[int, Value]:
        code, pointer = self.code, self.entry.pointers[tensor]
        # A team's leader may overwrite this element before the others would have read it, so it reads for them all.
        by_leader = copy.is_shared and copy.team.size > 1 and tensor in self.buffers
        mask = code.all_of(mask, self.is_leader(copy)) if by_leader else mask
        loaded: dict[int, Value] = {}
        chunks = self.entry.chunks(pointer, base, distances)
        if mask.known and (records := self.entry.records(pointer, base, chunks, copy.warp)):
            return dict(zip(sorted(distances), records.load(), strict=True))
        for chunk in chunks:
            address = code.element(pointer, self.entry.size(base + chunk.start))
            loaded.update(zip(chunk, code.load_if(mask, address, len(chunk)), strict=True))
        if by_leader:
            integer = DType.BOOL if pointer.dtype is DType.BOOL else BITS[pointer.dtype.itemsize]
            sums = code.reduce(copy.team, ["add"] * len(loaded), [code.bitcast(v, integer) for v in loaded.values()])
            return {distance: code.bitcast(bits, pointer.dtype) for distance, bits in zip(loaded, sums, strict=True)}
        return loaded

    def is_leader(self, copy: Copy) -> Value:
        return self.code.apply("eq", copy.team.rank, 0) if copy.is_shared and copy.team.size > 1 else TRUE

    def update(self, ops: Sequence[loops.UpdateOp], copies: Sequence[Copy]) -> None:
        code, batches = self.code, dict[Batch, tuple[Operation, list[tuple[int, Value]]]]()
        for op in ops:
            once = code.apply("eq", code.block_number, 0) if isinstance(op.parent_op(), loops.KernelOp) else TRUE
            for copy in copies:
                base, distance = alignment.split_constant(self.indices.at(op, op.offset, copy))
                batch = Batch(
                    op.target.data, base, code.all_of(once, self.is_leader(copy), self.indices.mask(op, copy))
                )
                batches.setdefault(batch, (op, []))[1].append((distance, copy.values[op.value]))
        for batch, (first, values) in batches.items():
            self.entry.locate(first)
            self.stores.update(batch, values, copies[0].warp)

    def kept(self, op: schedule.KeepOp | schedule.RecallOp, dtype: DType, copy: Copy) -> str:
        """Where this thread keeps this iteration's value. Unrolled, cells of whole bytes become registers."""
        loop, type, row = op.parent_op(), spell_type(dtype), (op.row.data, copy.outer)
        assert isinstance(loop, loops.LoopOp)
        plan = LoopPlan.of(loop)
        cells = loop.extent // (copy.team.size if plan.threads is Sharing.TEAM else 1) + 3 * plan.lanes
        if row not in self.rows:
            self.rows[row] = self.code.allocate(f"[{cells} x {type}]", 16)
        return f"ptr {self.code.register(f'getelementptr {type}, ptr {self.rows[row]}, {self.entry.size(copy.slot)}')}"
