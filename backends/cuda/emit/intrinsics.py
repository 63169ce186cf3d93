"""The code of one GPU thread: who it is, its memory accesses, and how it works with the others of its team."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kcompile.backends.cuda.tuning import WARP
from kcompile.backends.llvm.arithmetic import Arithmetic
from kcompile.backends.llvm.function import BITS, Module, Value, constant, spell_type, stored
from kcompile.dialects import primitives, sizes
from kcompile.dialects.sizes import Atom, Size
from kcompile.dialects.types import DType

GLOBAL, SHARED = 1, 3

_IMPURE = ("load", "atomicrmw", "cmpxchg", "call i32 @llvm.nvvm.shfl", "call i32 @llvm.nvvm.vote", "call {")


class Pointer(NamedTuple):
    """Prints as an operand."""

    ref: str
    dtype: DType
    space: int = GLOBAL

    def __str__(self) -> str:
        return f"ptr addrspace({self.space}) {self.ref}"


class Team(NamedTuple):
    """`size` neighbouring threads: a power of two, and either part of a warp or the whole block."""

    size: int
    rank: Value  # of this thread in it, as an i32


def i32(value: int) -> Value:
    return constant(value, DType.I32)


class Thread(Arithmetic):
    """Emits each pure instruction once where an earlier one dominates it.

    That is how the iterations that a thread takes together come to share whatever is the same for all of them.
    """

    def __init__(
        self,
        module: Module,
        name: str,
        threads: int,
        has_libdevice: bool,
        reciprocal: Callable[[Size], tuple[Value, Value] | None],
    ) -> None:
        super().__init__(module)
        self.name, self.threads, self.has_libdevice, self.reciprocal = name, threads, has_libdevice, reciprocal
        self.known: ChainMap[str, str] = ChainMap()
        self.thread, self.block_number, self.blocks_in_grid = (
            Value(self.call(f"llvm.nvvm.read.ptx.sreg.{register}.x", "i32", []), DType.I32)
            for register in ("tid", "ctaid", "nctaid")
        )
        self.call("llvm.assume", "void", [self.binary("icmp ult", self.thread, threads)])
        self.warp_lane = self.binary("and", self.thread, WARP - 1)

    def register(self, instruction: str) -> str:
        if instruction.startswith(_IMPURE):
            return super().register(instruction)
        if instruction not in self.known:
            self.known[instruction] = super().register(instruction)
        return self.known[instruction]

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextlib.contextmanager
    def when(self, condition: Value, is_rare: bool = False) -> Iterator[None]:
        if condition.known:
            yield
            return
        with super().when(condition, is_rare), self.scope():
            yield

    @contextlib.contextmanager
    def loop(self, start: Value, stop: Value, step: int | Value = 1) -> Iterator[Value]:
        with self.scope(), super().loop(start, stop, step) as position:
            yield position

    @contextlib.contextmanager
    def repeat(self) -> Iterator[list[Value]]:
        with super().repeat() as again, self.scope():
            yield again

    # ---- Where a GPU's arithmetic differs ----

    def maths(self, function: str, *operands: Value) -> Value:
        if not self.has_libdevice:
            return super().maths(function, *operands)
        first = operands[0]
        symbol = f"__nv_{function}{'f' if first.dtype is DType.F32 else ''}"
        return Value(self.call(symbol, first.type, operands), first.dtype)

    def bounded(self, mode: str, value: Value, size: Value) -> Value:
        if mode != "wrap":
            return super().bounded(mode, value, size)
        return self.select(self.apply("lt", value, 0), self.apply("add", value, size), value)

    def _atom(self, atom: Atom, leaf: Callable[[Atom], Value], dtype: DType) -> Value:
        """Multiplies where it would divide by a size that is known at the launch; see `launching.reciprocal`."""
        if not isinstance(atom, sizes.FloorDiv | sizes.Mod) or not (given := self.reciprocal(atom.operands[1])):
            return super()._atom(atom, leaf, dtype)
        numerator, divisor = (self.size(operand, leaf, dtype) for operand in atom.operands)
        multiplier, shift = given
        # Rounding down, a negative number's quotient is the complement of its complement's.
        sign = constant(0) if sizes.non_negative(atom.operands[0]) else self.binary("ashr", numerator, 63)
        doubled = self.binary("shl", self.binary("xor", numerator, sign), 1)
        high = Value(self.call("llvm.nvvm.mulhi.ull", "i64", [doubled, multiplier]), DType.I64)
        quotient = self.binary("xor", self.binary("lshr", high, shift), sign)
        if isinstance(atom, sizes.FloorDiv):
            return quotient
        return self.binary("sub", numerator, self.binary("mul", quotient, self.apply("max", divisor, 1)))

    def _round_to_half(self, value: Value, dtype: DType) -> Value:
        format = "half" if dtype is DType.F16 else "bfloat"
        return self.value(f"bitcast {format} {self.register(f'fptrunc {value} to {format}')} to i16", dtype)

    def combine(self, combiner: str, total: Value, value: Value) -> Value:
        """Commutative even on zeros of both signs, so that the lanes of a team end with the very same bits."""
        if combiner in ("max", "min") and total.dtype in primitives.FLOATS:
            return self.intrinsic(f"{combiner}imum", total, value)
        return super().combine(combiner, total, value)

    # ---- Memory ----

    def shared(self, dtype: DType, count: int) -> Pointer:
        symbol = f"{self.name}_shared{len(self.module.symbols)}"
        array = f"[{count} x {spell_type(stored(dtype))}]"
        self.module.symbols[symbol] = f"@{symbol} = internal addrspace({SHARED}) global {array} undef, align 16"
        return Pointer(f"@{symbol}", dtype, SHARED)

    def element(self, base: Pointer, offset: Value) -> Pointer:
        return base._replace(ref=self.register(f"getelementptr {spell_type(stored(base.dtype))}, {base}, {offset}"))

    def load(self, address: Pointer, count: int = 1) -> list[Value]:
        """Consecutive elements, aligned to their total size."""
        dtype = stored(address.dtype)
        loaded = self.value(f"load {spell_type(dtype, count)}, {address}, align {count * dtype.itemsize}", dtype, count)
        return [self.cast(self.lane(loaded, k), address.dtype) for k in range(count)]

    def load_if(self, mask: Value, address: Pointer, count: int = 1) -> list[Value]:
        """Zeros where the mask is false."""
        if mask.known:
            return self.load(address, count)
        cells = [self.variable(constant(0, address.dtype)) for _ in range(count)]
        with self.when(mask):
            for cell, value in zip(cells, self.load(address, count), strict=True):
                self.set(cell, value)
        return [self.get(cell) for cell in cells]

    def pack(self, values: Sequence[Value]) -> Value:
        if len(values) == 1:
            return values[0]
        packed = Value("poison", values[0].dtype, len(values))
        for k, value in enumerate(values):
            packed = packed._replace(ref=self.register(f"insertelement {packed}, {value}, i32 {k}"))
        return packed

    def store(self, address: Pointer, values: Sequence[Value]) -> None:
        dtype = stored(address.dtype)
        packed = self.pack([self.cast(value, dtype) for value in values])
        self.do(f"store {packed}, {address}, align {len(values) * dtype.itemsize}")

    # ---- Teams ----

    def barrier(self) -> None:
        self.call("llvm.nvvm.barrier0", "void", [])

    def team(self, size: int) -> Team:
        return Team(size, self.binary("and", self.thread, size - 1) if size > 1 else i32(0))

    def members(self, size: int) -> Value:
        """The mask of the aligned run of `size` lanes that this thread is in."""
        if size >= WARP:
            return i32(-1)
        return self.binary("shl", i32((1 << size) - 1), self.binary("and", self.warp_lane, -size))

    def exchange(self, mode: str, value: Value, amount: Value, members: Value, width: int = WARP) -> Value:
        """PTX's shfl, for a value of any type, within runs of `width` lanes."""
        dtype = value.dtype
        limits = i32((WARP - width) << 8 | (0 if mode == "up" else WARP - 1))

        def word(part: Value) -> Value:
            return Value(
                self.call(f"llvm.nvvm.shfl.sync.{mode}.i32", "i32", [members, part, amount, limits]), DType.I32
            )

        if dtype is DType.BOOL:
            return self.cast(word(self.cast(value, DType.I32)), dtype)
        bits = self.bitcast(value, BITS[dtype.itemsize])
        moved = self.cast(word(self.cast(bits, DType.I32)), bits.dtype)
        if dtype.itemsize == 8:
            high = self.cast(word(self.cast(self.binary("lshr", bits, 32), DType.I32)), DType.I64)
            moved = self.binary("or", self.binary("and", moved, 0xFFFFFFFF), self.binary("shl", high, 32))
        return self.bitcast(moved, dtype)

    def ballot(self, vote: Value, members: Value) -> Value:
        return Value(self.call("llvm.nvvm.vote.ballot.sync", "i32", [members, vote]), DType.I32)

    def reduce(self, team: Team, combiners: Sequence[str], values: Sequence[Value]) -> list[Value]:
        """Combines each value over the team. Every member gets the totals."""
        width = min(team.size, WARP)
        totals = [self._butterfly(*pair, width, self.members(width)) for pair in zip(combiners, values, strict=True)]
        if team.size <= WARP:
            return totals
        pairs = zip(combiners, self._from_each_warp(totals), strict=True)
        return [self._butterfly(*pair, team.size // WARP, i32(-1)) for pair in pairs]

    def _butterfly(self, combiner: str, value: Value, width: int, members: Value) -> Value:
        for level in reversed(range(width.bit_length() - 1)):
            value = self.combine(combiner, value, self.exchange("bfly", value, i32(1 << level), members))
        return value

    def _from_each_warp(self, values: Sequence[Value]) -> list[Value]:
        """Gives lane k of every warp what the last lane of warp k has, k wrapping round at the number of warps."""
        warps = self.threads // WARP
        arrays = [self.shared(value.dtype, warps) for value in values]
        with self.when(self.apply("eq", self.warp_lane, WARP - 1)):
            for array, value in zip(arrays, values, strict=True):
                self.store(self.element(array, self.binary("udiv", self.thread, WARP)), [value])
        self.barrier()
        found = [self.load(self.element(array, self.binary("and", self.thread, warps - 1)))[0] for array in arrays]
        self.barrier()  # before a later round of an enclosing loop overwrites the arrays
        return found

    def scan_from(self, combiner: str, value: Value, distance: Value, width: int, members: Value) -> Value:
        """Combines the value with those of the `distance` lanes before this one."""
        for level in range(width.bit_length() - 1):
            before = self.exchange("up", value, i32(1 << level), members, width)
            value = self.select(self.apply("ge", distance, 1 << level), self.combine(combiner, before, value), value)
        return value

    def scan(self, team: Team, combiner: str, value: Value) -> tuple[Value, Value]:
        """The combination of the values of the members up to this one, and that of them all."""

        def in_warp(value: Value, width: int, members: Value) -> tuple[Value, Value]:
            running = self.scan_from(combiner, value, self.binary("and", self.thread, width - 1), width, members)
            return running, self.exchange("idx", running, i32(width - 1), members, width)

        running, total = in_warp(value, min(team.size, WARP), self.members(team.size))
        if team.size <= WARP:
            return running, total
        of_warps, total = in_warp(self._from_each_warp([running])[0], team.size // WARP, i32(-1))
        warp = self.binary("udiv", self.thread, WARP)
        before = self.exchange("idx", of_warps, self.apply("sub", warp, 1), i32(-1))
        return self.select(self.apply("eq", warp, 0), running, self.combine(combiner, before, running)), total
