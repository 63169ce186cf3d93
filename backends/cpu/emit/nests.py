"""A whole nest: starting its results, running its loops on the team, and merging the threads' private copies."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from kcompile.backends.cpu.emit.accesses import VectorMemory
from kcompile.backends.cpu.emit.frame import Frame, padded_bytes, parts
from kcompile.backends.cpu.emit.lanes import LaneIndices, VectorStep
from kcompile.backends.cpu.emit.loads import Place
from kcompile.backends.cpu.emit.loops import VectorLoops
from kcompile.backends.llvm.emitter import Emitter
from kcompile.backends.llvm.function import Value, constant, neutral
from kcompile.dialects import loops
from kcompile.dialects.schedule import KernelPlan, LoopPlan, Sharing, Store
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, type_of


def _copies(nest: loops.KernelOp) -> dict[int, tuple[Size, DType]]:
    """For each private result, where it starts in a thread's scratch memory and its dtype there; -1 is the end."""
    found: dict[int, tuple[Size, DType]] = {}
    start: Size = 0
    for target, result in enumerate(KernelPlan.of(nest).results):
        if result.store is not Store.PRIVATE:
            continue
        type = type_of(nest.results[target])
        found[target] = start, DType.F64 if result.wide else type.dtype
        start += padded_bytes(type.numel, found[target][1])
    return {**found, -1: (start, DType.U8)}


def _spared(nest: loops.KernelOp) -> int:
    """How many threads need no copies: the first accumulates right in the result, unless that is too narrow."""
    return 0 if any(result.wide for result in KernelPlan.of(nest).results) else 1


def scratch(nest: loops.KernelOp, threads: Size) -> Size:
    """The bytes of scratch memory for a team of so many threads."""
    return _copies(nest)[-1][0] * (parts(nest, threads) - _spared(nest))


def emit(frame: Frame) -> None:
    """Also serves a procedure, which has no results to start or merge."""
    kernel, plan = frame.kernel.op, KernelPlan.of(frame.kernel.op)
    results, indices = Results(frame), LaneIndices(frame)
    memory = VectorMemory(indices, results.start())
    emitter, steps = Emitter(frame.code, frame, indices, memory, VectorLoops(memory)), [VectorStep(frame.numbers)]
    ops = list(kernel.regions[0].block.ops)
    trees = [op for op in ops if isinstance(op, loops.ForOp | loops.UpdateOp)]
    combiners = kernel.combiners if isinstance(kernel, loops.NestOp) else ()
    shares_results = any(how.data != "set" and target not in results.copies for target, how in enumerate(combiners))
    for op in ops:
        if op not in trees:
            emitter.op(op, steps)
            continue
        if shares_results and op is not trees[0]:
            frame.barrier()
        is_shared = any(inner.regions and LoopPlan.of(inner).threads is not Sharing.NONE for inner in op.walk())
        with frame.phase(), contextlib.nullcontext() if is_shared else frame.on_first_thread():
            memory.update([op], steps) if isinstance(op, loops.UpdateOp) else emitter.op(op, steps)
    if plan.stream_from:
        frame.code.do("fence seq_cst")
    results.merge_copies()


class Results:
    """Starts a kernel's results, and merges the threads' private copies of them."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.code, self.kernel, self.nest = frame, frame.code, frame.kernel, frame.kernel.op
        self.plan, self.copies = KernelPlan.of(self.nest), _copies(self.nest)

    def combiner(self, target: int) -> str:
        assert isinstance(self.nest, loops.CombiningOp)
        return self.nest.combiners.data[target].data

    def copy_of(self, target: int, thread: Value) -> str:
        code = self.code
        each, spared = self.copies[-1][0], _spared(self.nest)
        start = code.apply("mul", code.apply("sub", thread, spared), self.frame.extent(each))
        return code.element(
            self.frame.scratch(), DType.U8, code.apply("add", start, self.frame.extent(self.copies[target][0]))
        )

    def start(self) -> list[Place]:
        """Returns where this thread keeps each result."""
        code, places = self.code, []
        is_first, must_wait = code.apply("eq", self.frame.thread, 0), False
        for target, (buffer, init) in enumerate(zip(self.kernel.launch.buffers, self.nest.inits, strict=True)):
            pointer, dtype = self.frame.pointers[buffer], type_of(buffer).dtype
            count = self.frame.extent(type_of(buffer).numel)
            number = init if isinstance(init, int | float) else None
            if target not in self.copies:
                if number is not None:
                    self.start_with(pointer, constant(number, dtype), *self.frame.share_of(count, 64))
                    must_wait = True
            elif (kept_as := self.copies[target][1]) is not dtype:
                pointer, dtype = self.copy_of(target, self.frame.thread), kept_as
                self.start_with(pointer, constant(-0.0, dtype), constant(0), count)
            else:
                nothing = neutral(self.combiner(target), dtype)
                pointer = code.register(
                    f"select {is_first}, ptr {pointer}, ptr {self.copy_of(target, self.frame.thread)}"
                )
                if number is None:
                    self.start_with(pointer, nothing, constant(0), code.apply("select", is_first, 0, count))
                else:
                    first = code.select(is_first, constant(number, dtype), nothing)
                    self.start_with(pointer, first, constant(0), count)
            places.append(Place(pointer, dtype))
        if must_wait:
            self.frame.barrier()
        least = self.plan.stream_from
        is_large = code.apply("ge", self.frame.extent(self.kernel.moved_bytes), least) if least else None
        return [at._replace(streams=is_large) if self.plan.result(k).streamed else at for k, at in enumerate(places)]

    def start_with(self, pointer: str, value: Value, start: Value, stop: Value) -> None:
        with self.frame.in_turn():
            self.fill(pointer, value, start, stop)

    def in_vectors(self, start: Value, stop: Value, step: Callable[[Value, int], None], count: int | None) -> None:
        code, lanes, end = self.code, self.code.processor.lanes, start
        if count is None or count >= lanes:
            end = code.apply("add", start, code.apply("and", code.apply("sub", stop, start), -lanes))
            with code.loop(start, end, lanes) as position:
                step(position, lanes)
        if count is None or count % lanes:
            with code.loop(end, stop) as position:
                step(position, 1)

    def fill(self, pointer: str, value: Value, start: Value, stop: Value) -> None:
        code = self.code

        def step(position: Value, lanes: int) -> None:
            code.store(code.splat(value, lanes), code.element(pointer, value.dtype, position))

        self.in_vectors(start, stop, step, None if stop.known is None else int(stop.known))

    def merge_copies(self) -> None:
        targets = [k for k in self.copies if k >= 0 and (self.frame.is_threaded or self.plan.result(k).wide)]
        if targets:
            self.frame.barrier()
        for target in targets:
            count = type_of(self.nest.results[target]).numel
            share = self.frame.share_of(self.frame.extent(count), 64)
            merge = self.merger(target, self.plan.result(target).wide)
            with self.frame.in_turn():
                self.in_vectors(*share, merge, count if isinstance(count, int) else None)

    def merger(self, target: int, is_wide: bool) -> Callable[[Value, int], None]:
        code = self.code
        buffer, init, kept_as = self.kernel.launch.buffers[target], self.nest.inits[target], self.copies[target][1]
        dtype, combiner = type_of(buffer).dtype, self.combiner(target)
        first_copy = self.copy_of(target, constant(0))
        each = self.frame.extent(self.copies[-1][0])

        def step(position: Value, lanes: int) -> None:
            address = code.element(self.frame.pointers[buffer], dtype, position)
            if is_wide and isinstance(init, int | float):
                total = code.variable(constant(init, kept_as, lanes))
            else:
                total = code.variable(code.cast(code.load(address, dtype, lanes), kept_as))
            with code.loop(constant(0 if is_wide else 1), self.frame.threads) as thread:
                copy = code.element(first_copy, DType.U8, code.apply("mul", thread, each))
                part = code.load(code.element(copy, kept_as, position), kept_as, lanes)
                code.set(total, code.combine(combiner, code.get(total), part))
            code.store(code.cast(code.get(total), dtype), address)

        return step
