"""Loads for the lanes of a loop: contiguous, strided and gathered."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from kcompile.backends.cpu.emit.intrinsics import Core
from kcompile.backends.llvm.function import Value, constant, constants, spell_type, stored, suffix
from kcompile.dialects.types import DType


class Place(NamedTuple):
    """Lane k is at `offset + k * step` elements from `pointer`. With no step, `offset` has a lane for each."""

    pointer: str
    dtype: DType
    offset: Value = constant(0)
    step: int | None = 0
    lanes: int = 1
    live: Value | None = None
    """The lanes that count, if not all do."""
    streams: Value | None = None
    """For a result that may be stored past the caches, whether this launch is large enough."""


def address(code: Core, place: Place, mask: Value | None) -> str:
    """Of a single element, or of lanes that share one mask."""
    address = code.element(place.pointer, place.dtype, place.offset)
    return address if mask is None else code.register(f"select {code.any(mask)}, ptr {address}, ptr {code.nowhere}")


def read(code: Core, place: Place, mask: Value | None) -> Value:
    if place.step == 0:
        return code.load(address(code, place, mask), place.dtype)
    if place.step == 1 and mask is not None and mask.lanes == 1:
        return load_lanes(code, address(code, place, mask), place.dtype, place.lanes, place.live)
    mask = code.both(mask, place.live)
    if place.step is None:
        return gather(code, place, mask)
    if place.step == 1:
        return load_lanes(code, address(code, place, None), place.dtype, place.lanes, mask)
    stride, lanes = abs(place.step), place.lanes
    order = [stride * (lane if place.step > 0 else lanes - 1 - lane) for lane in range(lanes)]
    lowest = place._replace(offset=code.apply("sub", place.offset, order[0]))
    if mask is None and not code.processor.has_masks:
        return code.shuffle(code.load(address(code, lowest, None), place.dtype, max(order) + 1), None, order)
    span = 1 << max(order).bit_length()
    if mask is None:
        wanted = constants([position <= max(order) for position in range(span)], DType.BOOL)
    else:
        spread = [order.index(position) if position in order else lanes for position in range(span)]
        wanted = code.shuffle(code.splat(mask, lanes), constant(False, DType.BOOL, lanes), spread)
    return code.shuffle(load_lanes(code, address(code, lowest, None), place.dtype, span, wanted), None, order)


def load_lanes(code: Core, address: str, dtype: DType, lanes: int, mask: Value | None) -> Value:
    if mask is None:
        return code.load(address, dtype, lanes)
    zero = constant(0, stored(dtype), lanes)
    if not code.processor.has_masks and (count := code.tails.get(mask)):
        return code.cast(padded(code, code.load(address, zero.dtype, count), lanes), dtype)
    if not code.processor.has_masks and lanes <= 64 and (dtype.itemsize < 4 or "avx" not in code.processor.features):
        result = code.variable(zero)

        def one(at: str, lane: Value) -> None:
            element = code.load(at, zero.dtype)
            code.set(result, code.value(f"insertelement {code.get(result)}, {element}, {lane}", zero.dtype, lanes))

        whole_or_apart(
            code,
            address,
            dtype,
            code.splat(mask, lanes),
            lambda: code.set(result, code.load(address, zero.dtype, lanes)),
            one,
        )
        return code.cast(code.get(result), dtype)
    arguments = [f"ptr {address}", f"i32 {dtype.itemsize}", code.splat(mask, lanes), zero]
    loaded = code.call(f"llvm.masked.load.{suffix(zero.dtype, lanes)}.p0", zero.type, arguments)
    return code.cast(Value(loaded, zero.dtype, lanes), dtype)


def padded(code: Core, value: Value, lanes: int) -> Value:
    """With its last lane repeated, since zeros could send maths down its slow path."""
    if value.lanes == 1:
        return code.splat(value, lanes)
    return code.shuffle(value, None, [min(lane, value.lanes - 1) for lane in range(lanes)])


def whole_or_apart(
    code: Core, address: str, dtype: DType, mask: Value, whole: Callable[[], None], one: Callable[[str, Value], None]
) -> None:
    """A masked access that the processor lacks, or is slow at. Most masks mark a border, and hold in every lane."""
    inside, outside, after = (code.new_block(name) for name in ("inside", "outside", "after"))
    code.branch(code.any(code.apply("not", mask)), outside, inside)
    code.block = inside
    whole()
    code.jump(after)
    code.block = outside
    bits = code.register(f"bitcast {mask} to i{mask.lanes}")
    left = code.variable(
        Value(bits if mask.lanes == 64 else code.register(f"zext i{mask.lanes} {bits} to i64"), DType.I64)
    )
    step = code.new_block("lane")
    code.branch(code.apply("ne", code.get(left), 0), step, after)
    code.block = step
    lanes = code.get(left)
    lane = Value(code.call("llvm.cttz.i64", "i64", [lanes, "i1 true"]), DType.I64)
    one(code.element(address, dtype, lane), lane)
    code.set(left, code.apply("and", lanes, code.apply("sub", lanes, 1)))
    code.branch(code.apply("ne", code.get(left), 0), step, after)
    code.block = after


def gather(code: Core, place: Place, mask: Value | None) -> Value:
    """One load a lane: on Zen 4 that is up to a third faster than the gather instruction."""
    is_one_register = "avx512f" in code.processor.features and place.lanes == 16 and place.dtype is DType.F32
    if mask is not None or not is_one_register:
        return gather_apart(code, place, mask)
    # Where the index is sorted or smooth, the lanes often fall within one vector's length of memory.
    # With AVX2 the test costs more than it saves.
    first = code.lane(place.offset, 0)
    after_first = code.apply("sub", place.offset, first)
    reach = code.lane(after_first, place.lanes - 1)
    is_far = code.apply("or", code.binary("icmp ugt", after_first, reach), code.binary("icmp uge", reach, place.lanes))
    result = code.variable(constant(0, place.dtype, place.lanes))
    near, far, after = (code.new_block(name) for name in ("near", "far", "after"))
    code.branch(code.any(is_far), far, near)
    code.block = near
    wanted = code.apply("le", constants(range(place.lanes), DType.I32), code.cast(reach, DType.I32))
    window = load_lanes(code, code.element(place.pointer, place.dtype, first), place.dtype, place.lanes, wanted)
    picked = code.call("llvm.x86.avx512.permvar.sf.512", window.type, [window, code.cast(after_first, DType.I32)])
    code.set(result, window._replace(ref=picked))
    code.jump(after)
    code.block = far
    code.set(result, gather_apart(code, place, None))
    code.jump(after)
    code.block = after
    return code.get(result)


def gather_apart(code: Core, place: Place, mask: Value | None) -> Value:
    addresses, value = spill_addresses(code, place, mask), constant(0, stored(place.dtype), place.lanes)
    for lane in range(place.lanes):
        element = code.load(spilled_address(code, addresses, constant(lane)), value.dtype)
        value = code.value(f"insertelement {value}, {element}, i64 {lane}", value.dtype, place.lanes)
    return code.cast(value, place.dtype)


def look_up(code: Core, place: Place, count: int) -> Value:
    """A gather from a tensor of so few elements that choosing among them all is quicker."""
    at = code.cast(place.offset, DType.I32)
    value = code.load(place.pointer, place.dtype)
    for position in range(1, count):
        entry = code.load(code.element(place.pointer, place.dtype, constant(position)), place.dtype)
        value = code.select(code.apply("eq", at, position), entry, value)
    return code.splat(value, place.lanes)


def gather_rows(code: Core, place: Place, width: int) -> list[Value]:
    """The first `width` elements at each lane's place, as one vector for each: one load a lane, then shuffles."""
    addresses, padded = spill_addresses(code, place, place.live), 1 << (width - 1).bit_length()
    rows = []
    for lane in range(place.lanes):
        address = spilled_address(code, addresses, constant(lane))
        if code.processor.has_masks and width < padded:
            wanted = constants([position < width for position in range(padded)], DType.BOOL)
            rows.append(load_lanes(code, address, place.dtype, padded, wanted))
        else:
            row = code.load(address, place.dtype, width)
            rows.append(code.shuffle(row, None, [min(position, width - 1) for position in range(padded)]))
    each, lanes = place.lanes // padded, place.lanes
    if each == 0:
        whole = concatenate(code, rows)
        return [code.shuffle(whole, None, range(position, whole.lanes, padded)) for position in range(width)]
    parts = [concatenate(code, rows[start : start + each]) for start in range(0, lanes, each)]
    return deinterleaved(code, parts)[:width]


def deinterleaved(code: Core, parts: list[Value]) -> list[Value]:
    """Of n vectors, a power of two, laid end to end: every n-th element from the first on, from the second, and so on.

    Each round takes the even elements of every pair of vectors, and then the odd ones.
    """
    for _ in range(len(parts).bit_length() - 1):
        pairs = list(zip(parts[::2], parts[1::2], strict=True))
        parts = [code.shuffle(a, b, range(odd, 2 * a.lanes, 2)) for odd in (0, 1) for a, b in pairs]
    return parts


def concatenate(code: Core, parts: list[Value]) -> Value:
    while len(parts) > 1:
        parts = [*parts, *parts[-1:] * (len(parts) % 2)]
        parts = [code.shuffle(a, b, range(2 * a.lanes)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def spill_addresses(code: Core, place: Place, mask: Value | None) -> str:
    """Each lane's address, on the stack: a load from there is cheaper than taking a vector apart."""
    lanes, offset = place.lanes, place.offset
    if place.step is not None:
        offset = code.apply("add", offset, constants([lane * place.step for lane in range(lanes)], DType.I64))
    pointers, type = code.element(place.pointer, place.dtype, offset), f"<{lanes} x ptr>"
    if mask is not None:
        idle = code.element(code.nowhere, DType.I64, constants([lane % 8 for lane in range(lanes)], DType.I64))
        pointers = code.register(f"select {mask}, {type} {pointers}, {type} {idle}")
    addresses = code.allocate(type)
    code.do(f"store volatile {type} {pointers}, ptr {addresses}, align 64")
    return addresses


def spilled(code: Core, value: Value) -> str:
    memory = code.allocate(spell_type(stored(value.dtype), value.lanes))
    code.store(value, memory)
    return memory


def spilled_address(code: Core, addresses: str, lane: Value) -> str:
    return code.register(f"load volatile ptr, ptr {code.element(addresses, DType.I64, lane)}, align 8")


def prefetch(code: Core, place: Place) -> None:
    """Into the first-level cache. On Zen 5, asking only for the second makes some kernels take half as long again."""
    if place.step in (0, 1):
        per_line = 64 // place.dtype.itemsize
        for start in range(0, place.lanes if place.step else 1, per_line):
            address = code.element(place.pointer, place.dtype, code.apply("add", place.offset, start))
            code.call("llvm.prefetch.p0", "void", [f"ptr {address}", "i32 0", "i32 3", "i32 1"])
