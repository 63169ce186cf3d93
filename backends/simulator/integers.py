"""Integer, bit and move instructions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kcompile.backends.simulator.parser import Group
from kcompile.backends.simulator.registers import TYPES, UNSIGNED, Array, Decoder, Frame, Step

CARRY = "%carry"


def _bits(value: Array) -> int:
    return value.dtype.itemsize * 8


def _unsigned(value: Array) -> Array:
    return value.view(UNSIGNED[_bits(value)])


def _wide(a: Array, b: Array) -> Array:
    wide = np.dtype(f"{a.dtype.kind}{a.dtype.itemsize * 2}")
    return a.astype(wide) * b.astype(wide)


def _high(a: Array, b: Array) -> Array:
    if _bits(a) < 64:
        return (_wide(a, b) >> _bits(a)).astype(a.dtype)
    x, y = _unsigned(a), _unsigned(b)
    x0, x1, y0, y1 = x & 0xFFFFFFFF, x >> 32, y & 0xFFFFFFFF, y >> 32
    middle = x1 * y0 + (x0 * y0 >> 32)
    high = (x1 * y1 + (middle >> 32) + ((middle & 0xFFFFFFFF) + x0 * y1 >> 32)).view(a.dtype)
    return high - b * (a < 0) - a * (b < 0)


def _divide(a: Array, b: Array) -> Array:
    """Rounds towards zero. A GPU does not trap on a zero divisor; it gives all ones."""
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _amount(shift: Array, value: Array) -> Array:
    return np.minimum(shift, _bits(value)).astype(value.dtype)


def _bit_matrix(value: Array) -> Array:
    """A row for each thread, with its lowest bit first."""
    return np.unpackbits(np.ascontiguousarray(value).view("u1").reshape(len(value), -1), axis=1, bitorder="little")


def _length(value: Array) -> Array:
    """The number of bits up to the highest one that is set."""
    return (_bit_matrix(value) * np.arange(1, _bits(value) + 1, dtype="u4")).max(axis=1)


def _reverse(value: Array) -> Array:
    return np.packbits(_bit_matrix(value)[:, ::-1], axis=1, bitorder="little").view(value.dtype)[:, 0]


def _extract(value: Array, start: Array, length: Array) -> Array:
    start, length = _amount(start & 0xFF, value), _amount(length & 0xFF, value)
    spare = _bits(value) - length
    return np.where(length == 0, np.zeros_like(value), value >> start << spare >> spare)


def _insert(field: Array, base: Array, start: Array, length: Array) -> Array:
    start, length = _amount(start & 0xFF, base), _amount(length & 0xFF, base)
    mask = (np.ones_like(base) << length) - 1 << start
    return base & ~mask | field << start & mask


def _joined(low: Array, high: Array) -> Array:
    return high.astype("u8") << 32 | low


def _permute(a: Array, b: Array, selector: Array) -> Array:
    pool, result = _joined(a, b), np.zeros(1, "u4")
    for k in range(4):
        choice = selector >> 4 * k
        byte = (pool >> (choice & 7) * 8 & 0xFF).astype("u4")
        result = result | np.where(choice & 8, (byte >> 7) * 0xFF, byte) << 8 * k
    return result


def _select(a: Array, b: Array, predicate: Array) -> Array:
    return np.where(predicate, a, b)


def _truth_table(a: Array, b: Array, c: Array, table: Array) -> Array:
    result = a & b & c & 0
    for row in range(8):
        if table[0] >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


# name: (function, result type, operand types), where "t" stands for the instruction's own type
_PLAIN: dict[str, tuple[Callable[..., Array], str, str]] = {
    "and": (np.bitwise_and, "t", "t t"),
    "or": (np.bitwise_or, "t", "t t"),
    "xor": (np.bitwise_xor, "t", "t t"),
    "not": (np.invert, "t", "t"),
    "neg": (np.negative, "t", "t"),
    "abs": (np.abs, "t", "t"),
    "min": (np.minimum, "t", "t t"),
    "max": (np.maximum, "t", "t t"),
    "div": (_divide, "t", "t t"),
    "rem": (np.fmod, "t", "t t"),
    "shl": (lambda a, n: a << _amount(n, a), "t", "t u32"),
    "shr": (lambda a, n: a >> _amount(n, a), "t", "t u32"),
    "popc": (lambda a: _bit_matrix(a).sum(axis=1, dtype="u4"), "u32", "t"),
    "clz": (lambda a: _bits(a) - _length(a), "u32", "t"),
    "brev": (_reverse, "t", "t"),
    "bfe": (_extract, "t", "t u32 u32"),
    "bfi": (_insert, "t", "t t u32 u32"),
    "prmt": (_permute, "t", "t t t"),
    "lop3": (_truth_table, "t", "t t t u32"),
    "selp": (_select, "t", "t t pred"),
}


def _plain(decoder: Decoder) -> Step:
    function, result, sources = _PLAIN[decoder.name]
    if decoder.name in ("min", "max") and decoder.take("relu"):
        return decoder.apply(lambda a, b: np.maximum(function(a, b), 0), decoder.type, decoder.type, decoder.type)
    return decoder.apply(function, *(decoder.type if word == "t" else word for word in [result, *sources.split()]))


def _sum(decoder: Decoder) -> Step:
    """add, sub, mul and mad, with the carry flag where they read or write it."""
    type_ = result = decoder.type
    name = decoder.name.removesuffix("c")
    combine = np.subtract if name == "sub" else np.add
    product: Callable[..., Array] | None = None
    if name in ("mul", "mad"):
        half = decoder.take("lo", "hi", "wide")
        if not half:
            raise decoder.unknown()
        products: dict[str, Callable[..., Array]] = {"lo": np.multiply, "hi": _high, "wide": _wide}
        product = products[half]
        result = f"{type_[0]}{int(type_[1:]) * 2}" if half == "wide" else type_
        if name == "mul":
            return decoder.apply(product, result, type_, type_)
    sources = [type_, type_, result] if product else [type_, type_]
    reads_carry, writes_carry = name != decoder.name, decoder.take("cc")
    if not (reads_carry or writes_carry):
        return decoder.apply((lambda a, b, c: product(a, b) + c) if product else combine, result, *sources)
    write = decoder.writer(decoder.operands[0], f"u{result[1:]}")
    readers = [decoder.reader(operand, source) for operand, source in zip(decoder.operands[1:], sources, strict=True)]

    def step(frame: Frame) -> None:
        *factors, last = (read(frame) for read in readers)
        a, b = _unsigned(product(*factors) if product else factors[0]), _unsigned(last)
        partial = combine(a, b)
        total = combine(partial, frame[CARRY].astype(a.dtype)) if reads_carry else partial
        if writes_carry:
            frame[CARRY] = (a < b) | (total > partial) if name == "sub" else (partial < a) | (total < partial)
        write(frame, total)

    return step


def _funnel_shift(decoder: Decoder) -> Step:
    left, clamp = decoder.take("l", "r") == "l", decoder.take("clamp", "wrap") == "clamp"

    def shift(low: Array, high: Array, amount: Array) -> Array:
        amount = np.minimum(amount, 32) if clamp else amount & 31
        return (_joined(low, high) << amount >> 32 if left else _joined(low, high) >> amount).astype("u4")

    return decoder.apply(shift, "b32", "b32", "b32", "u32")


def _find_bit(decoder: Decoder) -> Step:
    as_shift = decoder.take("shiftamt")

    def find(value: Array) -> Array:
        length = _length(np.where(value < 0, ~value, value))
        return np.where(length > 0, _bits(value) - length, length - 1) if as_shift else length - 1

    return decoder.apply(find, "u32", decoder.type)


def _move(decoder: Decoder) -> Step:
    target, source = decoder.operands
    group = target if isinstance(target, Group) else source
    if not isinstance(group, Group):
        return decoder.apply(lambda value: value, decoder.type, decoder.type)
    whole = TYPES[decoder.type]
    bits = whole.itemsize * 8 // len(group.items)
    if group is target:
        read, writers = decoder.reader(source, decoder.type), [decoder.writer(item, f"b{bits}") for item in group.items]

        def unpack(frame: Frame) -> None:
            value = read(frame)
            for k, write in enumerate(writers):
                write(frame, (value >> k * bits).astype(UNSIGNED[bits]))

        return unpack
    write, readers = decoder.writer(target, decoder.type), [decoder.reader(item, f"b{bits}") for item in group.items]
    zero = np.zeros(1, whole)
    return lambda frame: write(
        frame, sum((read(frame).astype(whole) << k * bits for k, read in enumerate(readers)), zero)
    )


def _convert_address(decoder: Decoder) -> Step:
    """The state spaces do not overlap here, so an address is the same in its own and in the generic one."""
    decoder.take("to")
    decoder.take("global", "shared", "local", "const")
    return _move(decoder)


INSTRUCTIONS: dict[str, Callable[[Decoder], Step]] = {
    **dict.fromkeys(_PLAIN, _plain),
    **dict.fromkeys(("add", "addc", "sub", "subc", "mul", "mad", "madc"), _sum),
    "shf": _funnel_shift,
    "bfind": _find_bit,
    "mov": _move,
    "cvta": _convert_address,
}
