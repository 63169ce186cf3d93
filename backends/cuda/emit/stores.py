"""Every store of a kernel is made here, in the way that the schedule chose for its result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from kcompile.backends.cuda.emit import atomics
from kcompile.backends.cuda.emit.entry import Entry, Warp
from kcompile.backends.cuda.emit.intrinsics import Pointer, i32
from kcompile.backends.llvm.function import BITS, Value, neutral
from kcompile.dialects import loops
from kcompile.dialects.schedule import KernelPlan, Store
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, type_of


class Destination(NamedTuple):
    buffer: Pointer
    combiner: str
    numel: Size


class Batch(NamedTuple):
    """Names updates that one thread makes together, at constant distances from `base`."""

    target: int
    base: Size
    mask: Value


class Stores:
    def __init__(self, entry: Entry, op: loops.KernelOp, plan: KernelPlan, buffers: Sequence[SSAValue]) -> None:
        self.entry, self.size, self.plan, self.code = entry, entry.size, plan, entry.code
        code, combiners = entry.code, op.combiners if isinstance(op, loops.NestOp) else ()
        self.destinations = [
            Destination(entry.pointers[buffer], combiner.data, entry.scaled(type_of(buffer).numel))
            for buffer, combiner in zip(buffers, combiners, strict=False)
        ]
        self.totals = {k: code.variable(self.neutral(k)) for k, r in enumerate(plan.results) if r.store is Store.TOTAL}
        self.copies: dict[int, Pointer] = {}
        for target, result in enumerate(plan.results):
            if result.store is Store.SHARED:
                copy = self.copies[target] = code.shared(self.destinations[target].buffer.dtype, result.capacity)
                with code.loop(code.thread, self.count(target), code.threads) as position:
                    code.store(code.element(copy, position), [self.neutral(target)])
        if self.copies:
            code.barrier()

    def neutral(self, target: int) -> Value:
        return neutral(self.destinations[target].combiner, self.destinations[target].buffer.dtype)

    def count(self, target: int) -> Value:
        return self.code.cast(self.size(self.destinations[target].numel), DType.I32)

    def update(self, batch: Batch, updates: Sequence[tuple[int, Value]], warp: Warp | None) -> None:
        code, (target, base, mask) = self.code, batch
        buffer, combiner, _ = self.destinations[target]
        memory = self.copies.get(target, buffer)
        values = [value for _, value in updates]
        if self.plan.result(target).store in (Store.PLAIN, Store.ELECTED):
            with code.when(mask):
                self.plain(buffer, combiner, base, dict(updates), warp if mask.known and combiner == "set" else None)
            return
        if target in self.totals:
            with code.when(mask):
                for value in values:
                    code.set(self.totals[target], code.combine(combiner, code.get(self.totals[target]), value))
            return
        if warp and self.plan.result(target).runs:
            key = code.apply("select", mask, self.size(base), DType.I64.limits[0])
            ends_run, values = atomics.combine_runs(code, combiner, warp.members, key, values)
            mask = code.all_of(mask, ends_run)
        updates = [(distance, value) for (distance, _), value in zip(updates, values, strict=True)]
        with code.when(mask):
            if self.plan.result(target).vectors:
                return self.add_vectors(buffer, base, updates)
            for distance, value in updates:
                atomics.update(code, combiner, code.element(memory, self.size(base + distance)), value)

    def add_vectors(self, buffer: Pointer, base: Size, updates: Sequence[tuple[int, Value]]) -> None:
        code, sums = self.code, dict[int, Value]()
        for distance, value in updates:
            sums[distance] = code.combine("add", sums[distance], value) if distance in sums else value
        for chunk in self.entry.chunks(buffer, base, set(sums)):
            address = code.element(buffer, self.size(base + chunk.start))
            atomics.reduce(code, "add", address, [sums[distance] for distance in chunk])

    def plain(self, buffer: Pointer, combiner: str, base: Size, values: dict[int, Value], warp: Warp | None) -> None:
        code, chunks = self.code, self.entry.chunks(buffer, base, set(values))
        if records := self.entry.records(buffer, base, chunks, warp):
            records.store([values[distance] for distance in sorted(values)])
            return
        for chunk in chunks:
            address, new = code.element(buffer, self.size(base + chunk.start)), [values[distance] for distance in chunk]
            if combiner != "set":
                new = [code.combine(combiner, *pair) for pair in zip(code.load(address, len(chunk)), new, strict=True)]
            code.store(address, new)

    def finish(self) -> None:
        """Combines what the block has accumulated into the results."""
        code = self.code
        if self.totals:
            combiners = [self.destinations[target].combiner for target in self.totals]
            totals = code.reduce(
                code.team(code.threads), combiners, [code.get(total) for total in self.totals.values()]
            )
            with code.when(code.apply("eq", code.thread, i32(0))):
                for target, combiner, total in zip(self.totals, combiners, totals, strict=True):
                    atomics.update(code, combiner, self.destinations[target].buffer, total)
        if self.copies:
            code.barrier()
        for target, copy in self.copies.items():
            destination = self.destinations[target]
            bits = BITS[destination.buffer.dtype.itemsize]
            with code.loop(code.thread, self.count(target), code.threads) as position:
                (value,) = code.load(code.element(copy, position))
                with code.when(code.apply("ne", code.bitcast(value, bits), code.bitcast(self.neutral(target), bits))):
                    atomics.update(code, destination.combiner, code.element(destination.buffer, position), value)
