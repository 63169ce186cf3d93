"""Coalesces accesses to short records, such as the three channels of a pixel.

If each thread accessed its own record, every request of the warp would use only a part of each sector. Instead the warp
accesses its records' memory in order, a chunk for each lane and round, and shuffles take the chunks to their owners.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from kcompile.backends.cuda.emit.intrinsics import Pointer, Thread, i32
from kcompile.backends.llvm.function import Value, spell_type, stored
from kcompile.dialects.types import DType


def applies(chunks: Sequence[range], step: object, itemsize: int) -> bool:
    """Whether the chunks are whole words that, from one thread to the next `step` elements on, leave no gap."""
    width, first = len(chunks[0]), chunks[0].start
    tiles = [range(first + k * width, first + (k + 1) * width) for k in range(len(chunks))]
    is_dense = list(chunks) == tiles and step == len(chunks) * width
    return is_dense and len(chunks) > 1 and width * itemsize >= 4


class Records:
    """The records of the first lanes of a warp, `members`. `own` points to this thread's: `count` chunks of `width`."""

    def __init__(self, code: Thread, members: Value, own: Pointer, count: int, width: int) -> None:
        self.code, self.members, self.own, self.count, self.width = code, members, own, count, width
        self.lanes = code.intrinsic("ctpop", members)
        self.words = width * own.dtype.itemsize // 4

    def rounds(self) -> Iterator[tuple[Value, Pointer]]:
        """The chunk of the warp's memory that this lane accesses in each round, and its address."""
        code, lane = self.code, self.code.warp_lane
        for turn in range(self.count):
            chunk = code.apply("add", code.apply("mul", self.lanes, turn), lane)
            away = code.apply("mul", code.apply("sub", chunk, code.apply("mul", lane, self.count)), self.width)
            yield chunk, code.element(self.own, away)._replace(dtype=DType.I32)

    def fetch(self, held: Sequence[Sequence[Value]], lane: Value, which: Value) -> list[Value]:
        """The words `held[which]` of another lane."""
        code, words = self.code, []
        for candidates in zip(*held, strict=True):
            first, *others = (code.exchange("idx", word, lane, self.members) for word in candidates)
            for k, other in enumerate(others, start=1):
                first = code.select(code.apply("eq", which, k), other, first)
            words.append(first)
        return words

    def retyped(self, values: Sequence[Value], dtype: DType) -> list[Value]:
        code = self.code
        count = len(values) * values[0].dtype.itemsize // dtype.itemsize
        whole = code.value(f"bitcast {code.pack(values)} to {spell_type(dtype, count)}", dtype, count)
        return [code.lane(whole, k) for k in range(count)]

    def load(self) -> list[Value]:
        code, dtype = self.code, self.own.dtype
        held = [code.load(address, self.words) for _, address in self.rounds()]
        elements = []
        for k in range(self.count):
            chunk = code.apply("add", code.apply("mul", code.warp_lane, self.count), k)
            passed = (code.apply("ge", chunk, code.apply("mul", self.lanes, n)) for n in range(1, self.count))
            turn = functools.reduce(
                lambda total, flag: code.apply("add", total, code.cast(flag, DType.I32)), passed, i32(0)
            )
            words = self.fetch(held, code.apply("sub", chunk, code.apply("mul", turn, self.lanes)), turn)
            elements += [code.cast(element, dtype) for element in self.retyped(words, stored(dtype))]
        return elements

    def store(self, values: Sequence[Value]) -> None:
        code, width = self.code, self.width
        elements = [code.cast(value, stored(value.dtype)) for value in values]
        held = [self.retyped(elements[k * width : (k + 1) * width], DType.I32) for k in range(self.count)]
        for chunk, address in self.rounds():
            owner, which = (code.binary(instruction, chunk, self.count) for instruction in ("udiv", "urem"))
            code.store(address, self.fetch(held, owner, which))
