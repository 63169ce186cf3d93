"""What every CPU kernel has: one block of arguments, a team of threads, and a way to report a failed check.

The launcher packs 8-byte slots: the header below, then the kernel's tensors, numbers and symbols. The kernel returns
0, or the number of the site that failed plus one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from xdsl.ir import Operation, SSAValue

from kcompile.backend import Kernel
from kcompile.backends.cpu import machine, marks
from kcompile.backends.cpu.emit.intrinsics import ProcessorArithmetic
from kcompile.backends.llvm.arithmetic import Arithmetic
from kcompile.backends.llvm.function import BasicBlock, Module, Value, constant, spell_type, stored
from kcompile.dialects import sizes
from kcompile.dialects.sizes import Atom, Size
from kcompile.dialects.types import DType, dtype_of

SITE, FIRST, SECOND, NEXT_RANGE, THREADS, SCRATCH, HEADER = range(7)


def is_threaded(kernel: Kernel) -> bool:
    most = marks.most_threads(kernel.op)
    return bool(machine.openmp()) and not (isinstance(most, int) and most <= 1)


class Frame(ProcessorArithmetic):
    """The function that each thread of the team runs."""

    def __init__(self, module: Module, kernel: Kernel, processor: machine.Processor) -> None:
        super().__init__(module, processor)
        self.kernel = kernel
        self.is_threaded = is_threaded(kernel)
        self.sites = {op: number for number, op in enumerate(kernel.sites, start=1)}
        self.pointers: dict[SSAValue, str] = {tensor: f"%t{number}" for number, tensor in enumerate(kernel.tensors)}
        self.values: dict[SSAValue, Value] = {}
        self.symbols: dict[Atom, Value] = {}
        first = HEADER + len(kernel.tensors)
        for slot, number in enumerate(kernel.numbers, start=first):
            dtype = dtype_of(number)
            self.values[number] = self.cast(self.argument(slot, DType.F64 if dtype.is_float else DType.I64), dtype)
        for slot, symbol in enumerate(kernel.symbols, start=first + len(kernel.numbers)):
            self.symbols[symbol] = self.argument(slot)
        self.thread = Value("%thread", DType.I64) if self.is_threaded else constant(0)
        self.threads = Value("%threads", DType.I64) if self.is_threaded else constant(1)
        self.abandon = self.new_block("abandon")
        """Where a thread goes after a failed check."""
        self.abandon.terminator = "ret void"
        self.nowhere = self.allocate("[64 x i64]")
        """What a masked access touches instead."""

    def slot(self, number: int) -> str:
        return self.register(f"getelementptr i64, ptr %block, i64 {number}")

    def argument(self, slot: int, dtype: DType = DType.I64) -> Value:
        return self.load(self.slot(slot), dtype)

    def scratch(self) -> str:
        return self.register(f"load ptr, ptr {self.slot(SCRATCH)}")

    def extent(self, size: Size) -> Value:
        return self.size(size, self.symbols.__getitem__)

    def element(self, pointer: str, dtype: DType, offset: Value) -> str:
        """The address of an element, or a vector of them."""
        return self.register(f"getelementptr {spell_type(stored(dtype))}, ptr {pointer}, {offset}")

    def load(self, address: str, dtype: DType, lanes: int = 1) -> Value:
        type = spell_type(stored(dtype), lanes)
        return self.cast(self.value(f"load {type}, ptr {address}, align {dtype.itemsize}", stored(dtype), lanes), dtype)

    def store(self, value: Value, address: str) -> None:
        self.do(f"store {self.cast(value, stored(value.dtype))}, ptr {address}, align {value.dtype.itemsize}")

    def fail_if(self, bad: Value, site: Operation, first: Value, second: Value) -> None:
        """Records the first lane that is bad, unless another thread was quicker, and gives up the present work."""
        failed, record, fine = self.new_block("failed"), self.new_block("record"), self.new_block("fine")
        self.branch(self.any(bad), failed, fine, is_rare=True)
        self.block = failed
        claim = self.register(f"cmpxchg ptr {self.slot(SITE)}, i64 0, i64 {self.sites[site]} monotonic monotonic")
        self.branch(self.value(f"extractvalue {{i64, i1}} {claim}, 1", DType.BOOL), record, self.abandon)
        self.block = record
        lane: Value | int = 0
        if bad.lanes > 1:
            bits = self.register(f"bitcast {bad} to i{bad.lanes}")
            zeros = self.call(f"llvm.cttz.i{bad.lanes}", f"i{bad.lanes}", [f"i{bad.lanes} {bits}", "i1 true"])
            wide = zeros if bad.lanes == 64 else self.register(f"zext i{bad.lanes} {zeros} to i64")
            lane = Value(wide, DType.I64)
        for slot, shown in ((FIRST, first), (SECOND, second)):
            self.store(self.lane(shown, lane), self.slot(slot))
        self.jump(self.abandon)
        self.block = fine

    @contextlib.contextmanager
    def phase(self) -> Iterator[None]:
        """Work that a failed check skips the rest of. The thread carries on after it, since others may wait for it."""
        outer, after = self.abandon, self.new_block("phase_end")
        self.abandon = after
        yield
        self.jump(after)
        self.abandon, self.block = outer, after

    def barrier(self) -> None:
        if self.is_threaded:
            with self.when(self.apply("gt", self.threads, 1)):
                self.call("GOMP_barrier", "void", [])

    def on_first_thread(self) -> contextlib.AbstractContextManager[None]:
        return self.when(self.apply("eq", self.thread, 0)) if self.is_threaded else contextlib.nullcontext()

    def share_of(self, extent: Value, multiple: int) -> tuple[Value, Value]:
        """This thread's part of a range. Only the last part can end between two multiples."""
        if not self.is_threaded:
            return constant(0), extent
        each = self.binary("mul", self.threads, multiple)
        length = self.binary(
            "mul", self.binary("udiv", self.apply("add", extent, self.apply("sub", each, 1)), each), multiple
        )
        start = self.apply("min", self.apply("mul", length, self.thread), extent)
        return start, self.apply("min", self.apply("add", start, length), extent)

    def close(self) -> None:
        """Defines the kernel's entry point, around this function."""
        name, count = self.kernel.name, len(self.kernel.tensors)
        attributes = machine.function_attributes(self.processor)
        self.finish("ret void")
        tensors = "".join(f", ptr noalias %t{number}" for number in range(count))
        self.define(
            f"{name}.body", f"internal void @{name}.body(ptr %block, i64 %thread, i64 %threads{tensors}) {attributes}"
        )

        def call_body(code: Arithmetic, thread: Value, threads: Value) -> None:
            slots = (code.register(f"getelementptr i64, ptr %block, i64 {HEADER + number}") for number in range(count))
            pointers = [f"ptr {code.register(f'load ptr, ptr {slot}')}" for slot in slots]
            code.call(f"{name}.body", "void", ["ptr %block", thread, threads, *pointers])

        entry = Arithmetic(self.module)
        done: BasicBlock = entry.new_block("done")
        if self.is_threaded:
            member = Arithmetic(self.module)
            numbers = (Value(member.call(query, "i32", []), DType.I32) for query in machine.OPENMP[2:])
            call_body(member, *(member.cast(number, DType.I64) for number in numbers))
            member.finish("ret void")
            member.define(f"{name}.member", f"internal void @{name}.member(ptr %block) {attributes}")
            wanted = entry.value(
                f"load i64, ptr {entry.register(f'getelementptr i64, ptr %block, i64 {THREADS}')}", DType.I64
            )
            team, alone = entry.new_block("team"), entry.new_block("alone")
            entry.branch(entry.apply("gt", wanted, 1), team, alone)
            entry.block = team
            entry.call(
                "GOMP_parallel", "void", [f"ptr @{name}.member", "ptr %block", entry.cast(wanted, DType.I32), "i32 0"]
            )
            entry.jump(done)
            entry.block = alone
        call_body(entry, constant(0), constant(1))
        entry.jump(done)
        entry.block = done
        entry.finish(f"ret {entry.value('load i64, ptr %block', DType.I64)}")
        entry.define(name, f"i64 @{name}(ptr %block) {attributes}")


def padded_bytes(elements: Size, dtype: DType) -> Size:
    """The room for one thread's copy: whole pairs of cache lines, so that no two threads share one."""
    return sizes.ceil_divide(elements * dtype.itemsize, 128) * 128
