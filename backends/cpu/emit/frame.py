"""What every CPU kernel has: one block of arguments, a team of threads, and a way to report a failed check.

The launcher packs 8-byte slots: the header below, then the kernel's tensors, numbers and symbols. The kernel returns
0, or the number of the site that failed plus one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from xdsl.ir import Operation, SSAValue

from kcompile.backend import Kernel
from kcompile.backends.cpu import machine, tuning
from kcompile.backends.cpu.emit.intrinsics import Core
from kcompile.backends.llvm.arithmetic import Arithmetic
from kcompile.backends.llvm.function import BasicBlock, Module, Value, constant
from kcompile.dialects import sizes
from kcompile.dialects.schedule import KernelPlan, LoopPlan, Sharing
from kcompile.dialects.sizes import Atom, Size
from kcompile.dialects.types import DType, dtype_of

SITE, FIRST, SECOND, NEXT_RANGE, THREADS, SCRATCH, HEADER = range(7)


def is_threaded(kernel: Kernel) -> bool:
    most = KernelPlan.of(kernel.op).threads
    return not isinstance(most, int) or most > 1


class Frame:
    """The function that each thread of the team runs."""

    def __init__(self, module: Module, kernel: Kernel, processor: machine.Processor) -> None:
        self.code = code = Core(module, processor)
        self.kernel = kernel
        self.is_threaded = is_threaded(kernel)
        self.sites = {op: number for number, op in enumerate(kernel.sites, start=1)}
        self.pointers: dict[SSAValue, str] = {tensor: f"%t{number}" for number, tensor in enumerate(kernel.tensors)}
        self.numbers: dict[SSAValue, Value] = {}
        self.symbols: dict[Atom, Value] = {}
        first = HEADER + len(kernel.tensors)
        for slot, number in enumerate(kernel.numbers, start=first):
            dtype = dtype_of(number)
            self.numbers[number] = code.cast(self.argument(slot, DType.F64 if dtype.is_float else DType.I64), dtype)
        for slot, symbol in enumerate(kernel.symbols, start=first + len(kernel.numbers)):
            self.symbols[symbol] = self.argument(slot)
        self.thread = Value("%thread", DType.I64) if self.is_threaded else constant(0)
        self.threads = Value("%threads", DType.I64) if self.is_threaded else constant(1)
        self.abandon = code.new_block("abandon")
        """Where a thread goes after a failed check."""
        self.abandon.terminator = "ret void"
        self.rounds = _Rounds(self) if self.is_threaded and KernelPlan.of(kernel.op).in_parts else None

    def slot(self, number: int) -> str:
        return self.code.register(f"getelementptr i64, ptr %block, i64 {number}")

    def argument(self, slot: int, dtype: DType = DType.I64) -> Value:
        return self.code.load(self.slot(slot), dtype)

    def scratch(self) -> str:
        return self.code.register(f"load ptr, ptr {self.slot(SCRATCH)}")

    def extent(self, size: Size) -> Value:
        return self.code.size(size, self.symbols.__getitem__)

    def locate(self, op: Operation) -> None:
        """Machine code carries no lines."""

    def fail_if(self, site: Operation, bad: Value, first: Value, second: Value) -> None:
        """Records the first lane that is bad, unless another thread was quicker, and gives up the present work."""
        code = self.code
        failed, record, fine = code.new_block("failed"), code.new_block("record"), code.new_block("fine")
        code.branch(code.any(bad), failed, fine, is_rare=True)
        code.block = failed
        claim = code.register(f"cmpxchg ptr {self.slot(SITE)}, i64 0, i64 {self.sites[site]} monotonic monotonic")
        code.branch(code.value(f"extractvalue {{i64, i1}} {claim}, 1", DType.BOOL), record, self.abandon)
        code.block = record
        lane: Value | int = 0
        if bad.lanes > 1:
            bits = code.register(f"bitcast {bad} to i{bad.lanes}")
            zeros = code.call(f"llvm.cttz.i{bad.lanes}", f"i{bad.lanes}", [f"i{bad.lanes} {bits}", "i1 true"])
            wide = zeros if bad.lanes == 64 else code.register(f"zext i{bad.lanes} {zeros} to i64")
            lane = Value(wide, DType.I64)
        for slot, shown in ((FIRST, first), (SECOND, second)):
            code.store(code.lane(shown, lane), self.slot(slot))
        code.jump(self.abandon)
        code.block = fine

    def stop_if_asked(self) -> None:
        """Gives up the present work once the kernel has failed, on any thread or by Ctrl-C."""
        code, fine = self.code, self.code.new_block("fine")
        site = code.value(f"load atomic i64, ptr {self.slot(SITE)} monotonic, align 8", DType.I64)
        code.branch(code.apply("ne", site, 0), self.abandon, fine, is_rare=True)
        code.block = fine

    @contextlib.contextmanager
    def phase(self) -> Iterator[None]:
        """Work that a failed check skips the rest of. The thread carries on after it, since others may wait for it."""
        code = self.code
        outer, after = self.abandon, code.new_block("phase_end")
        self.abandon = after
        with self.in_turn():
            yield
        code.jump(after)
        self.abandon, code.block = outer, after

    def in_turn(self) -> contextlib.AbstractContextManager[None]:
        """Around all that a kernel in parts writes."""
        return self.rounds.present() if self.rounds else contextlib.nullcontext()

    def barrier(self) -> None:
        if self.rounds:
            self.rounds.barriers += 1
        elif self.is_threaded:
            _wait(self.code)

    def on_first_thread(self) -> contextlib.AbstractContextManager[None]:
        return self.code.when(self.code.apply("eq", self.thread, 0)) if self.is_threaded else contextlib.nullcontext()

    def share_of(self, extent: Value, multiple: int) -> tuple[Value, Value]:
        """This thread's part of a range. Only the last part can end between two multiples."""
        code = self.code
        if not self.is_threaded:
            return constant(0), extent
        each = code.binary("mul", self.threads, multiple)
        length = code.binary(
            "mul", code.binary("udiv", code.apply("add", extent, code.apply("sub", each, 1)), each), multiple
        )
        start = code.apply("min", code.apply("mul", length, self.thread), extent)
        return start, code.apply("min", code.apply("add", start, length), extent)

    @contextlib.contextmanager
    def range_of(self, plan: LoopPlan, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """The part of a loop that this thread runs."""
        code, sharing = self.code, plan.threads if self.is_threaded else Sharing.NONE
        if sharing is not Sharing.DYNAMIC:
            yield self.share_of(stop, plan.lanes) if sharing is Sharing.STATIC else (start, stop)
            return
        steps = code.binary("udiv", stop, code.apply("mul", self.threads, tuning.RANGES_PER_THREAD * plan.lanes))
        length = code.apply("mul", code.apply("add", steps, 1), plan.lanes)
        take, work, done = code.new_block("take"), code.new_block("work"), code.new_block("done")
        code.jump(take)
        code.block = take
        first = code.value(f"atomicrmw add ptr {self.slot(NEXT_RANGE)}, {length} monotonic", DType.I64)
        code.branch(code.apply("lt", first, stop), work, done)
        code.block = work
        yield first, code.apply("min", code.apply("add", first, length), stop)
        code.jump(take)
        code.block = done

    def close(self) -> None:
        """Defines the kernel's entry point, around this function."""
        code = self.code
        name, count = self.kernel.name, len(self.kernel.tensors)
        attributes = machine.function_attributes(code.processor)
        if self.rounds:
            self.rounds.close()
        code.finish("ret void")
        tensors = "".join(f", ptr noalias %t{number}" for number in range(count))
        code.define(
            f"{name}.body", f"internal void @{name}.body(ptr %block, i64 %thread, i64 %threads{tensors}) {attributes}"
        )
        define_entry(code.module, name, count, self.is_threaded, attributes)


def _wait(code: Core) -> None:
    with code.when(code.apply("gt", Value("%threads", DType.I64), 1)):
        code.call("GOMP_barrier", "void", [])


def parts(kernel: Operation, team: Size) -> Size:
    """How many threads the kernel takes there to be, when so many run it."""
    plan = KernelPlan.of(kernel)
    return sizes.maximum(plan.threads, 1) if plan.in_parts else team


class _Rounds:
    """Runs a kernel that is cut into a fixed number of parts, on a team of any size, with the same bits.

    Each thread stands in for several. It goes through the whole body once for each of them and each stretch between
    two barriers, and does only what belongs to that stretch.
    """

    def __init__(self, frame: Frame) -> None:
        self.code, self.barriers, self.loops = frame.code, 0, contextlib.ExitStack()
        code, first, team = frame.code, frame.thread, frame.threads
        frame.threads = frame.extent(parts(frame.kernel.op, 1))
        self.stretch = code.variable(constant(0))
        self.again = self.loops.enter_context(code.repeat())
        self.parts = contextlib.ExitStack()
        frame.thread = self.parts.enter_context(code.loop(first, frame.threads, team))

    def present(self) -> contextlib.AbstractContextManager[None]:
        return self.code.when(self.code.apply("eq", self.code.get(self.stretch), self.barriers))

    def close(self) -> None:
        code = self.code
        self.parts.close()
        _wait(code)
        code.set(self.stretch, following := code.apply("add", code.get(self.stretch), 1))
        self.again.append(code.apply("le", following, self.barriers))
        self.loops.close()


def define_entry(module: Module, name: str, count: int, is_threaded: bool, attributes: str) -> None:
    """The function that runs `NAME.body`, with the block's first `count` arguments, on each thread of the team."""

    def call_body(code: Arithmetic, thread: Value, threads: Value) -> None:
        slots = (code.register(f"getelementptr i64, ptr %block, i64 {HEADER + number}") for number in range(count))
        pointers = [f"ptr {code.register(f'load ptr, ptr {slot}')}" for slot in slots]
        code.call(f"{name}.body", "void", ["ptr %block", thread, threads, *pointers])

    entry = Arithmetic(module)
    done: BasicBlock = entry.new_block("done")
    if is_threaded:
        member = Arithmetic(module)
        numbers = (Value(member.call(query, "i32", []), DType.I32) for query in machine.OPENMP[2:4])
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
