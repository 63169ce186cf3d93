"""Stores for some lanes of a loop: contiguous, interleaved, scattered, and past the caches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from kcompile.backends.cpu.emit.loads import Accesses, Place
from kcompile.backends.llvm.function import Value, constant, stored, suffix
from kcompile.dialects import primitives
from kcompile.dialects.syntax import Number
from kcompile.dialects.types import DType


class Store(NamedTuple):
    place: Place
    value: Value
    mask: Value | None
    combiner: str


class Stores(Accesses):
    streamed: frozenset[str] = frozenset()
    streams = constant(False, DType.BOOL)
    """The buffers that may be stored past the caches, and whether this launch is large enough for it."""

    def store_lanes(self, value: Value, address: str, mask: Value | None) -> None:
        if mask is None:
            self.store(value, address)
            return
        value = self.cast(value, stored(value.dtype))
        if not self.processor.has_masks and (count := self.tails.get(mask)):
            self.store(self.shuffle(value, None, range(count)), address)
            return
        if not self.processor.has_masks and value.lanes <= 64:
            self.whole_or_apart(
                address,
                value.dtype,
                self.splat(mask, value.lanes),
                lambda: self.store(value, address),
                lambda at, lane: self.store(self.lane(value, lane), at),
            )
            return
        arguments = [value, f"ptr {address}", f"i32 {value.dtype.itemsize}", self.splat(mask, value.lanes)]
        self.call(f"llvm.masked.store.{suffix(value.dtype, value.lanes)}.p0", "void", arguments)

    def write(self, store: Store) -> None:
        """One element, or lanes that lie side by side."""
        place, value, mask, combiner = store
        if place.step == 0:
            address = self.address(place, mask)
            total = value if combiner == "set" else self.combine(combiner, self.load(address, place.dtype), value)
            self.store(total, address)
            return
        assert place.step == 1
        of_all, mask = (mask, None) if mask is not None and mask.lanes == 1 else (None, mask)
        address, lanes = self.address(place, of_all), max(self.lanes, value.lanes)
        if combiner != "set":
            value = self.combine(combiner, self.load_lanes(address, place.dtype, lanes, mask), value)
        value = self.splat(value, lanes)
        if mask is None and place.pointer in self.streamed and lanes * place.dtype.itemsize >= 32:
            self.stream(value, address)
        else:
            self.store_lanes(value, address, mask)

    def stream(self, value: Value, address: str) -> None:
        """Stores past the caches if the address allows, which saves reading the line first."""
        value = self.cast(value, stored(value.dtype))
        alignment = math.gcd(value.lanes * value.dtype.itemsize, self.processor.vector_bytes)
        bits = self.value(f"ptrtoint ptr {address} to i64", DType.I64)
        misaligned = self.apply("and", bits, self.apply("select", self.streams, alignment - 1, constant(-1)))
        direct, cached, after = (self.new_block(name) for name in ("stream", "cached", "after"))
        self.branch(self.apply("eq", misaligned, 0), direct, cached)
        width = alignment // value.dtype.itemsize
        parts = [
            (
                self.shuffle(value, None, range(start, start + width)),
                self.element(address, value.dtype, constant(start)),
            )
            for start in range(0, value.lanes, width)
        ]
        # Unless the two kinds of store differ in more than a hint, LLVM merges them and drops it.
        for block, form in (
            (direct, f"store {{}}, ptr {{}}, align {alignment}, !nontemporal !{{{{i32 1}}}}"),
            (cached, f"store volatile {{}}, ptr {{}}, align {value.dtype.itemsize}"),
        ):
            self.block = block
            for part, at in parts:
                self.do(form.format(part, at))
            self.jump(after)
        self.block = after

    def write_interleaved(self, stores: Sequence[Store]) -> None:
        """Stores that together fill a range: the k-th has every n-th element from k on."""
        first, count, lanes = stores[0], len(stores), self.lanes
        whole = self.concatenate([self.splat(store.value, lanes) for store in stores])
        value = self.shuffle(whole, None, [part * lanes + lane for lane in range(lanes) for part in range(count)])
        mask = self.live and self.shuffle(self.live, None, [lane for lane in range(lanes) for _ in range(count)])
        if mask and self.live in self.tails:
            self.tails[mask] = self.tails[self.live] * count
        self.write(Store(first.place._replace(step=1), value, mask, first.combiner))

    def scatter(self, rows: Sequence[Sequence[tuple[int, Store]]]) -> None:
        """One lane after another, since lanes may meet; within a lane, in the order given.

        The stores of one row lie at fixed distances from the first, and share its mask.
        """
        lanes, spilled = self.lanes, []
        for row in rows:
            addresses = self.spill_addresses(row[0][1].place, row[0][1].mask)
            values = [self.spilled(store.value) if store.value.lanes > 1 else None for _, store in row]
            spilled.append((addresses, values, row))
        together = min(lanes, {1: 8, 2: 4, 3: 4}.get(sum(map(len, rows)), 1))
        with self.loop(constant(0), constant(lanes), together) as start:
            for lane in (self.apply("add", start, extra) for extra in range(together)):
                for addresses, values, row in spilled:
                    address = self.spilled_address(addresses, lane)
                    for (distance, store), memory in zip(row, values, strict=True):
                        dtype = store.value.dtype
                        value = store.value if memory is None else self.load(self.element(memory, dtype, lane), dtype)
                        place = Place(address, store.place.dtype, constant(distance), 0)
                        self.write(Store(place, value, None, store.combiner))

    def accumulate_runs(self, row: Sequence[tuple[int, Store]]) -> None:
        """A scatter whose index may be sorted. Lanes that form at most two runs are combined first, in registers."""
        offset = row[0][1].place.offset
        first, last = self.lane(offset, 0), self.lane(offset, self.lanes - 1)
        in_first = self.apply("eq", offset, first)
        in_neither = self.apply("and", self.apply("not", in_first), self.apply("ne", offset, last))
        runs, apart, after = (self.new_block(name) for name in ("runs", "apart", "after"))
        self.branch(self.any(in_neither), apart, runs)
        self.block = runs
        for distance, (place, value, _, combiner) in row:
            neutral = constant(neutral_element(combiner, value.dtype), value.dtype)
            value = self.splat(value, self.lanes)
            for at, part in (
                (first, self.select(in_first, value, neutral)),
                (last, self.select(in_first, neutral, value)),
            ):
                there = place._replace(offset=self.apply("add", at, distance), step=0)
                self.write(Store(there, self.across_lanes(combiner, part), None, combiner))
        self.jump(after)
        self.block = apart
        self.scatter([row])
        self.jump(after)
        self.block = after


def neutral_element(combiner: str, dtype: DType) -> Number:
    """Unlike 0.0, -0.0 leaves the sign of a zero alone."""
    return -0.0 if combiner == "add" and dtype.is_float else primitives.identity(combiner, dtype)
