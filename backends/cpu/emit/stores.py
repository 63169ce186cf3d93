"""Stores for some lanes of a loop: contiguous, interleaved, scattered, and past the caches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from kcompile.backends.cpu.emit import loads
from kcompile.backends.cpu.emit.intrinsics import Core
from kcompile.backends.cpu.emit.loads import Place
from kcompile.backends.llvm.function import BITS, TRUE, Value, constant, neutral, spell_type, stored, suffix
from kcompile.dialects.types import DType


class Write(NamedTuple):
    place: Place
    value: Value
    mask: Value | None
    combiner: str


def store_lanes(code: Core, value: Value, address: str, mask: Value | None) -> None:
    if mask is None:
        code.store(value, address)
        return
    value = code.cast(value, stored(value.dtype))
    if not code.processor.has_masks and (count := code.tails.get(mask)):
        code.store(code.shuffle(value, None, range(count)), address)
        return
    if not code.processor.has_masks and value.lanes <= 64:
        loads.whole_or_apart(
            code,
            address,
            value.dtype,
            code.splat(mask, value.lanes),
            lambda: code.store(value, address),
            lambda at, lane: code.store(code.lane(value, lane), at),
        )
        return
    arguments = [value, f"ptr {address}", f"i32 {value.dtype.itemsize}", code.splat(mask, value.lanes)]
    code.call(f"llvm.masked.store.{suffix(value.dtype, value.lanes)}.p0", "void", arguments)


def write(code: Core, store: Write) -> None:
    """One element, or lanes that lie side by side."""
    place, value, mask, combiner = store
    if place.step == 0:
        address = loads.address(code, place, mask)
        total = value if combiner == "set" else code.combine(combiner, code.load(address, place.dtype), value)
        code.store(total, address)
        return
    assert place.step == 1
    of_all, mask = (mask, None) if mask is not None and mask.lanes == 1 else (None, mask)
    address, lanes = loads.address(code, place, of_all), max(place.lanes, value.lanes)
    if combiner != "set":
        value = code.combine(combiner, loads.load_lanes(code, address, place.dtype, lanes, mask), value)
    value = code.splat(value, lanes)
    if mask is None and place.streams and lanes * place.dtype.itemsize >= 32:
        stream(code, value, address, place.streams)
    else:
        store_lanes(code, value, address, mask)


def stream(code: Core, value: Value, address: str, is_large: Value) -> None:
    """Stores past the caches if the address allows, which saves reading the line first."""
    value = code.cast(value, stored(value.dtype))
    alignment = math.gcd(value.lanes * value.dtype.itemsize, code.processor.vector_bytes)
    bits = code.value(f"ptrtoint ptr {address} to i64", DType.I64)
    misaligned = code.apply("and", bits, code.apply("select", is_large, alignment - 1, constant(-1)))
    direct, cached, after = (code.new_block(name) for name in ("stream", "cached", "after"))
    code.branch(code.apply("eq", misaligned, 0), direct, cached)
    width = alignment // value.dtype.itemsize
    parts = [
        (
            code.shuffle(value, None, range(start, start + width)),
            code.element(address, value.dtype, constant(start)),
        )
        for start in range(0, value.lanes, width)
    ]
    # Unless the two kinds of store differ in more than a hint, LLVM merges them and drops it.
    for block, form in (
        (direct, f"store {{}}, ptr {{}}, align {alignment}, !nontemporal !{{{{i32 1}}}}"),
        (cached, f"store volatile {{}}, ptr {{}}, align {value.dtype.itemsize}"),
    ):
        code.block = block
        for part, at in parts:
            code.do(form.format(part, at))
        code.jump(after)
    code.block = after


def write_interleaved(code: Core, stores: Sequence[Write]) -> None:
    """Stores that together fill a range: the k-th has every n-th element from k on."""
    place, count, lanes = stores[0].place, len(stores), stores[0].place.lanes
    whole = loads.concatenate(code, [code.splat(store.value, lanes) for store in stores])
    value = code.shuffle(whole, None, [part * lanes + lane for lane in range(lanes) for part in range(count)])
    mask = place.live and code.shuffle(place.live, None, [lane for lane in range(lanes) for _ in range(count)])
    if mask and place.live in code.tails:
        code.tails[mask] = code.tails[place.live] * count
    write(code, Write(place._replace(step=1), value, mask, stores[0].combiner))


def scatter(code: Core, rows: Sequence[Sequence[tuple[int, Write]]]) -> None:
    """One lane after another, since lanes may meet; within a lane, in the order given.

    The stores of one row lie at fixed distances from the first, and share its mask.
    """
    lanes, spilled = rows[0][0][1].place.lanes, []
    for row in rows:
        addresses = loads.spill_addresses(code, row[0][1].place, row[0][1].mask)
        values = [loads.spilled(code, store.value) if store.value.lanes > 1 else None for _, store in row]
        spilled.append((addresses, values, row))
    together = min(lanes, {1: 8, 2: 4, 3: 4}.get(sum(map(len, rows)), 1))
    with code.loop(constant(0), constant(lanes), together) as start:
        for lane in (code.apply("add", start, extra) for extra in range(together)):
            for addresses, values, row in spilled:
                address = loads.spilled_address(code, addresses, lane)
                for (distance, store), memory in zip(row, values, strict=True):
                    dtype = store.value.dtype
                    value = store.value if memory is None else code.load(code.element(memory, dtype, lane), dtype)
                    place = Place(address, store.place.dtype, constant(distance), 0)
                    write(code, Write(place, value, None, store.combiner))


def accumulate_runs(code: Core, row: Sequence[tuple[int, Write]]) -> None:
    """A scatter whose index may be sorted. Lanes that form at most two runs are combined first, in registers."""
    offset, lanes = row[0][1].place.offset, row[0][1].place.lanes
    first, last = code.lane(offset, 0), code.lane(offset, lanes - 1)
    in_first = code.apply("eq", offset, first)
    in_neither = code.apply("and", code.apply("not", in_first), code.apply("ne", offset, last))
    runs, apart, after = (code.new_block(name) for name in ("runs", "apart", "after"))
    code.branch(code.any(in_neither), apart, runs)
    code.block = runs
    for distance, (place, value, _, combiner) in row:
        nothing, value = neutral(combiner, value.dtype), code.splat(value, lanes)
        for at, part in (
            (first, code.select(in_first, value, nothing)),
            (last, code.select(in_first, nothing, value)),
        ):
            there = place._replace(offset=code.apply("add", at, distance), step=0)
            write(code, Write(there, code.across_lanes(combiner, part), None, combiner))
    code.jump(after)
    code.block = apart
    scatter(code, [row])
    code.jump(after)
    code.block = after


def write_atomically(code: Core, store: Write) -> None:
    """Compare-and-swap until it holds."""
    dtype, bits = store.value.dtype, BITS[store.value.dtype.itemsize]
    with code.when(store.mask or TRUE):
        at, type = loads.address(code, store.place, None), spell_type(bits)
        seen = code.variable(code.value(f"load atomic {type}, ptr {at} monotonic, align {bits.itemsize}", bits))
        with code.repeat() as again:
            expected = code.get(seen)
            total = code.combine(store.combiner, code.cast(code.bitcast(expected, stored(dtype)), dtype), store.value)
            wanted = code.bitcast(code.cast(total, stored(dtype)), bits)
            outcome = code.register(f"cmpxchg ptr {at}, {expected}, {wanted} monotonic monotonic")
            code.set(seen, code.value(f"extractvalue {{{type}, i1}} {outcome}, 0", bits))
            again.append(code.apply("not", code.value(f"extractvalue {{{type}, i1}} {outcome}, 1", DType.BOOL)))
