"""Where the lanes of a loop are in memory, and loads from there: contiguous, strided and gathered."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xdsl.ir import SSAValue

from kcompile.backends.cpu.emit.frame import Frame
from kcompile.backends.llvm.function import Value, constant, constants, spell_type, stored, suffix
from kcompile.dialects import scalars, sizes
from kcompile.dialects.sizes import Atom, Size, Slot
from kcompile.dialects.types import DType

# Up to this stride, loading everything and picking lanes beats a gather.
LONGEST_STRIDE = 8
WIDEST_ROW = 16
LARGEST_TABLE = 8


class Place(NamedTuple):
    """Lane k is at `offset + k * step` elements from `pointer`. With no step, `offset` has a lane for each."""

    pointer: str
    dtype: DType
    offset: Value
    step: int | None


class Accesses(Frame):
    lanes = 1
    lane_variable: SSAValue | None = None
    """The variable of the loop that runs in lanes. Its value is that of the first lane."""
    live: Value | None = None
    """The lanes that count, if not all do."""
    tails: dict[Value, int]
    """The masks that are known to hold for the first so many lanes."""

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
        """Of a single element, or of lanes that share one mask."""
        address = self.element(place.pointer, place.dtype, place.offset)
        return address if mask is None else self.register(f"select {self.any(mask)}, ptr {address}, ptr {self.nowhere}")

    def read(self, place: Place, mask: Value | None) -> Value:
        if place.step == 0:
            return self.load(self.address(place, mask), place.dtype)
        if place.step == 1 and mask is not None and mask.lanes == 1:
            return self.load_lanes(self.address(place, mask), place.dtype, self.lanes, self.live)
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
        zero = constant(0, stored(dtype), lanes)
        if not self.processor.has_masks and (count := self.tails.get(mask)):
            return self.cast(self.padded(self.load(address, zero.dtype, count), lanes), dtype)
        if (
            not self.processor.has_masks
            and lanes <= 64
            and (dtype.itemsize < 4 or "avx" not in self.processor.features)
        ):
            result = self.variable(zero)

            def one(at: str, lane: Value) -> None:
                element = self.load(at, zero.dtype)
                self.set(result, self.value(f"insertelement {self.get(result)}, {element}, {lane}", zero.dtype, lanes))

            self.whole_or_apart(
                address,
                dtype,
                self.splat(mask, lanes),
                lambda: self.set(result, self.load(address, zero.dtype, lanes)),
                one,
            )
            return self.cast(self.get(result), dtype)
        arguments = [f"ptr {address}", f"i32 {dtype.itemsize}", self.splat(mask, lanes), zero]
        loaded = self.call(f"llvm.masked.load.{suffix(zero.dtype, lanes)}.p0", zero.type, arguments)
        return self.cast(Value(loaded, zero.dtype, lanes), dtype)

    def padded(self, value: Value, lanes: int) -> Value:
        """With its last lane repeated, since zeros could send maths down its slow path."""
        if value.lanes == 1:
            return self.splat(value, lanes)
        return self.shuffle(value, None, [min(lane, value.lanes - 1) for lane in range(lanes)])

    def whole_or_apart(
        self, address: str, dtype: DType, mask: Value, whole: Callable[[], None], one: Callable[[str, Value], None]
    ) -> None:
        """A masked access that the processor lacks, or is slow at. Most masks mark a border, and hold in every lane."""
        inside, outside, after = (self.new_block(name) for name in ("inside", "outside", "after"))
        self.branch(self.any(self.apply("not", mask)), outside, inside)
        self.block = inside
        whole()
        self.jump(after)
        self.block = outside
        bits = self.register(f"bitcast {mask} to i{mask.lanes}")
        left = self.variable(
            Value(bits if mask.lanes == 64 else self.register(f"zext i{mask.lanes} {bits} to i64"), DType.I64)
        )
        step = self.new_block("lane")
        self.branch(self.apply("ne", self.get(left), 0), step, after)
        self.block = step
        lanes = self.get(left)
        lane = Value(self.call("llvm.cttz.i64", "i64", [lanes, "i1 true"]), DType.I64)
        one(self.element(address, dtype, lane), lane)
        self.set(left, self.apply("and", lanes, self.apply("sub", lanes, 1)))
        self.branch(self.apply("ne", self.get(left), 0), step, after)
        self.block = after

    def gather(self, place: Place, mask: Value | None) -> Value:
        """One load a lane: on Zen 4 that is up to a third faster than the gather instruction."""
        is_one_register = "avx512f" in self.processor.features and self.lanes == 16 and place.dtype is DType.F32
        if mask is not None or not is_one_register:
            return self.gather_apart(place, mask)
        # Where the index is sorted or smooth, the lanes often fall within one vector's length of memory.
        # With AVX2 the test costs more than it saves.
        first = self.lane(place.offset, 0)
        after_first = self.apply("sub", place.offset, first)
        reach = self.lane(after_first, self.lanes - 1)
        is_far = self.apply(
            "or", self.binary("icmp ugt", after_first, reach), self.binary("icmp uge", reach, self.lanes)
        )
        result = self.variable(constant(0, place.dtype, self.lanes))
        near, far, after = (self.new_block(name) for name in ("near", "far", "after"))
        self.branch(self.any(is_far), far, near)
        self.block = near
        wanted = self.apply("le", constants(range(self.lanes), DType.I32), self.cast(reach, DType.I32))
        window = self.load_lanes(self.element(place.pointer, place.dtype, first), place.dtype, self.lanes, wanted)
        picked = self.call("llvm.x86.avx512.permvar.sf.512", window.type, [window, self.cast(after_first, DType.I32)])
        self.set(result, window._replace(ref=picked))
        self.jump(after)
        self.block = far
        self.set(result, self.gather_apart(place, None))
        self.jump(after)
        self.block = after
        return self.get(result)

    def gather_apart(self, place: Place, mask: Value | None) -> Value:
        addresses, value = self.spill_addresses(place, mask), constant(0, stored(place.dtype), self.lanes)
        for lane in range(self.lanes):
            element = self.load(self.spilled_address(addresses, constant(lane)), value.dtype)
            value = self.value(f"insertelement {value}, {element}, i64 {lane}", value.dtype, self.lanes)
        return self.cast(value, place.dtype)

    def look_up(self, place: Place, count: int) -> Value:
        """A gather from a tensor of so few elements that choosing among them all is quicker."""
        at = self.cast(place.offset, DType.I32)
        value = self.load(place.pointer, place.dtype)
        for position in range(1, count):
            entry = self.load(self.element(place.pointer, place.dtype, constant(position)), place.dtype)
            value = self.select(self.apply("eq", at, position), entry, value)
        return self.splat(value, self.lanes)

    def gather_rows(self, place: Place, width: int) -> list[Value]:
        """The first `width` elements at each lane's place, as one vector for each: one load a lane, then shuffles."""
        addresses, padded = self.spill_addresses(place, self.live), 1 << (width - 1).bit_length()
        rows = []
        for lane in range(self.lanes):
            address = self.spilled_address(addresses, constant(lane))
            if self.processor.has_masks and width < padded:
                wanted = constants([position < width for position in range(padded)], DType.BOOL)
                rows.append(self.load_lanes(address, place.dtype, padded, wanted))
            else:
                row = self.load(address, place.dtype, width)
                rows.append(self.shuffle(row, None, [min(position, width - 1) for position in range(padded)]))
        # Each round takes the even elements of every pair of vectors, then the odd ones, as in a transposition.
        each, lanes = self.lanes // padded, self.lanes
        if each == 0:
            whole = self.concatenate(rows)
            return [self.shuffle(whole, None, range(position, whole.lanes, padded)) for position in range(width)]
        parts = [self.concatenate(rows[start : start + each]) for start in range(0, lanes, each)]
        for _ in range(padded.bit_length() - 1):
            pairs = list(zip(parts[::2], parts[1::2], strict=True))
            parts = [self.shuffle(a, b, range(odd, 2 * lanes, 2)) for odd in (0, 1) for a, b in pairs]
        return parts[:width]

    def concatenate(self, parts: list[Value]) -> Value:
        while len(parts) > 1:
            parts = [*parts, *parts[-1:] * (len(parts) % 2)]
            parts = [self.shuffle(a, b, range(2 * a.lanes)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def spill_addresses(self, place: Place, mask: Value | None) -> str:
        """Each lane's address, on the stack: a load from there is cheaper than taking a vector apart."""
        lanes, offset = self.lanes, place.offset
        if place.step is not None:
            offset = self.apply("add", offset, constants([lane * place.step for lane in range(lanes)], DType.I64))
        pointers, type = self.element(place.pointer, place.dtype, offset), f"<{lanes} x ptr>"
        if mask is not None:
            idle = self.element(self.nowhere, DType.I64, constants([lane % 8 for lane in range(lanes)], DType.I64))
            pointers = self.register(f"select {mask}, {type} {pointers}, {type} {idle}")
        addresses = self.allocate(type)
        self.do(f"store volatile {type} {pointers}, ptr {addresses}, align 64")
        return addresses

    def spilled(self, value: Value) -> str:
        memory = self.allocate(spell_type(stored(value.dtype), value.lanes))
        self.store(value, memory)
        return memory

    def spilled_address(self, addresses: str, lane: Value) -> str:
        return self.register(f"load volatile ptr, ptr {self.element(addresses, DType.I64, lane)}, align 8")

    def prefetch(self, place: Place) -> None:
        """Into the second-level cache, which can wait for more lines at once than the first: a third faster."""
        if place.step in (0, 1):
            per_line = 64 // place.dtype.itemsize
            for start in range(0, self.lanes if place.step else 1, per_line):
                address = self.element(place.pointer, place.dtype, self.apply("add", place.offset, start))
                self.call("llvm.prefetch.p0", "void", [f"ptr {address}", "i32 0", "i32 2", "i32 1"])
