"""Loads and stores for some lanes of a loop: contiguous, strided, gathered and scattered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from kcompile.backends.cpu.frame import Frame
from kcompile.backends.llvm.function import Value, constant, constants, spell_type, stored, suffix
from kcompile.dialects import scalars, sizes
from kcompile.dialects.sizes import Atom, Size, Slot
from kcompile.dialects.types import DType

# Up to this stride, loading everything and picking lanes beats a gather.
LONGEST_STRIDE = 8


class Place(NamedTuple):
    """Lane k is at `offset + k * step` elements from `pointer`. With no step, `offset` has a lane for each."""

    pointer: str
    dtype: DType
    offset: Value
    step: int | None


class Store(NamedTuple):
    place: Place
    value: Value
    mask: Value | None
    combiner: str


class Accesses(Frame):
    lanes = 1
    lane_variable: SSAValue | None = None
    """The variable of the loop that runs in lanes. Its value is that of the first lane."""
    live: Value | None = None
    """The lanes that count, if not all do."""

    def both(self, left: Value | None, right: Value | None) -> Value | None:
        return right if left is None else left if right is None else self.apply("and", left, right)

    def expression(self, op: scalars.IndexedOp, size: Size, first_lane: bool = False) -> Value:
        indices = op.indices

        def leaf(atom: Atom) -> Value:
            if not isinstance(atom, Slot):
                return self.symbols[atom]
            index = indices[atom.position]
            if index is self.lane_variable and not first_lane:
                return self.apply("add", self.values[index], constants(range(self.lanes), DType.I64))
            return self.values[index]

        return self.size(size, leaf)

    def step(self, op: scalars.IndexedOp, size: Size) -> int | None:
        """How much `size` grows from lane to lane, if by a constant."""
        step: Size | None = 0
        for position in scalars.slots([size]):
            index = op.indices[position]
            if self.values[index].lanes > 1:
                return None
            if index is self.lane_variable:
                step = sizes.slope(size, Slot(position))
        return step if isinstance(step, int) else None

    def place(self, op: scalars.AccessOp, pointer: str, dtype: DType, longest: int = LONGEST_STRIDE) -> Place:
        offset = op.offset
        step = self.step(op, offset)
        if step is None or abs(step) > longest:
            return Place(pointer, dtype, self.expression(op, offset), None)
        return Place(pointer, dtype, self.expression(op, offset, first_lane=True), step)

    def address(self, place: Place, mask: Value | None) -> str:
        """Of a single element."""
        address = self.element(place.pointer, place.dtype, place.offset)
        return address if mask is None else self.register(f"select {self.any(mask)}, ptr {address}, ptr {self.nowhere}")

    def read(self, place: Place, mask: Value | None) -> Value:
        if place.step == 0:
            return self.load(self.address(place, mask), place.dtype)
        mask = self.both(mask, self.live)
        if place.step is None:
            return self.gather(place, mask)
        if place.step == 1:
            return self.load_lanes(self.address(place, None), place.dtype, self.lanes, mask)
        stride, lanes = abs(place.step), self.lanes
        order = [stride * (lane if place.step > 0 else lanes - 1 - lane) for lane in range(lanes)]
        lowest = place._replace(offset=self.apply("sub", place.offset, order[0]))
        if mask is None and not self.processor.has_masks:
            return self.shuffle(self.load(self.address(lowest, None), place.dtype, max(order) + 1), None, order)
        span = 1 << max(order).bit_length()
        if mask is None:
            wanted = constants([position <= max(order) for position in range(span)], DType.BOOL)
        else:
            spread = [order.index(position) if position in order else lanes for position in range(span)]
            wanted = self.shuffle(self.splat(mask, lanes), constant(False, DType.BOOL, lanes), spread)
        return self.shuffle(self.load_lanes(self.address(lowest, None), place.dtype, span, wanted), None, order)

    def load_lanes(self, address: str, dtype: DType, lanes: int, mask: Value | None) -> Value:
        if mask is None:
            return self.load(address, dtype, lanes)
        return self._masked_load("load", "p0", f"ptr {address}", dtype, self.splat(mask, lanes))

    def gather(self, place: Place, mask: Value | None) -> Value:
        lanes = self.lanes
        addresses = self.element(place.pointer, place.dtype, place.offset)
        wanted = self.splat(mask or constant(True, DType.BOOL), lanes)
        return self._masked_load("gather", f"v{lanes}p0", f"<{lanes} x ptr> {addresses}", place.dtype, wanted)

    def _masked_load(self, kind: str, pointers: str, source: str, dtype: DType, mask: Value) -> Value:
        zero = constant(0, stored(dtype), mask.lanes)
        symbol = f"llvm.masked.{kind}.{suffix(zero.dtype, mask.lanes)}.{pointers}"
        loaded = self.call(symbol, zero.type, [source, f"i32 {dtype.itemsize}", mask, zero])
        return self.cast(Value(loaded, zero.dtype, mask.lanes), dtype)

    def store_lanes(self, value: Value, address: str, mask: Value | None) -> None:
        if mask is None:
            self.store(value, address)
            return
        value = self.cast(value, stored(value.dtype))
        arguments = [value, f"ptr {address}", f"i32 {value.dtype.itemsize}", self.splat(mask, value.lanes)]
        self.call(f"llvm.masked.store.{suffix(value.dtype, value.lanes)}.p0", "void", arguments)

    def prefetch(self, place: Place) -> None:
        if place.step in (0, 1):
            per_line = 64 // place.dtype.itemsize
            for start in range(0, self.lanes if place.step else 1, per_line):
                address = self.element(place.pointer, place.dtype, self.apply("add", place.offset, start))
                self.call("llvm.prefetch.p0", "void", [f"ptr {address}", "i32 0", "i32 3", "i32 1"])

    def write(self, store: Store) -> None:
        """One element, or lanes that lie side by side."""
        place, value, mask, combiner = store
        if place.step == 0:
            address = self.address(place, mask)
            total = value if combiner == "set" else self.combine(combiner, self.load(address, place.dtype), value)
            self.store(total, address)
            return
        assert place.step == 1
        address, lanes = self.address(place, None), max(self.lanes, value.lanes)
        if combiner != "set":
            value = self.combine(combiner, self.load_lanes(address, place.dtype, lanes, mask), value)
        self.store_lanes(self.splat(value, lanes), address, mask)

    def write_interleaved(self, stores: Sequence[Store]) -> None:
        """Stores that together fill a range: the k-th has every n-th element from k on."""
        first, count, lanes = stores[0], len(stores), self.lanes
        parts = [self.splat(store.value, lanes) for store in stores]
        while len(parts) > 1:
            parts += parts[-1:] * (len(parts) % 2)
            parts = [self.shuffle(a, b, range(2 * a.lanes)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        value = self.shuffle(parts[0], None, [part * lanes + lane for lane in range(lanes) for part in range(count)])
        mask = self.live and self.shuffle(self.live, None, [lane for lane in range(lanes) for _ in range(count)])
        self.write(Store(first.place._replace(step=1), value, mask, first.combiner))

    def scatter(self, stores: Sequence[Store]) -> None:
        """One lane after another, since lanes may meet; within a lane, in the order given."""
        lanes, spilled = self.lanes, []
        for place, value, mask, combiner in stores:
            offset = place.offset
            if place.step is not None:
                offset = self.apply("add", offset, constants([lane * place.step for lane in range(lanes)], DType.I64))
            pointers, type = self.element(place.pointer, place.dtype, offset), f"<{lanes} x ptr>"
            if mask is not None:
                idle = self.element(self.nowhere, DType.I64, constants([lane % 8 for lane in range(lanes)], DType.I64))
                pointers = self.register(f"select {mask}, {type} {pointers}, {type} {idle}")
            addresses, values = self.allocate(type), self.allocate(spell_type(stored(value.dtype), lanes))
            self.do(f"store {type} {pointers}, ptr {addresses}, align 64")
            self.store(self.splat(value, lanes), values)
            spilled.append((addresses, values, value.dtype, place.dtype, combiner))
        together = min(lanes, 4 if len(stores) <= 2 else 1)
        with self.loop(constant(0), constant(lanes), together) as start:
            for lane in (self.apply("add", start, extra) for extra in range(together)):
                for addresses, values, dtype, kept_as, combiner in spilled:
                    address = self.register(f"load ptr, ptr {self.element(addresses, DType.I64, lane)}, align 8")
                    value = self.load(self.element(values, dtype, lane), dtype)
                    self.write(Store(Place(address, kept_as, constant(0), 0), value, None, combiner))
