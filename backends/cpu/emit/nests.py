"""A whole nest: starting its results, running its loops on the team, and merging the threads' private copies."""

from __future__ import annotations

from collections.abc import Callable

from kcompile.backends.cpu import marks
from kcompile.backends.cpu.emit.frame import padded_bytes
from kcompile.backends.cpu.emit.loops import Body
from kcompile.backends.cpu.emit.stores import neutral_element
from kcompile.backends.llvm.function import Value, constant
from kcompile.dialects import loops, scalars
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, type_of

# With a 32 MB cache, storing past it halves the time of a 40 MB copy, and adds a third to that of an 8 MB one.
_STREAMED_BYTES = 28 << 20


def _copies(nest: loops.NestOp) -> dict[int, tuple[Size, DType]]:
    """For each private result, where it starts in a thread's scratch memory and its dtype there; -1 is the end."""
    found: dict[int, tuple[Size, DType]] = {}
    start: Size = 0
    for target in marks.targets(nest, "private"):
        type = type_of(nest.results[target])
        found[target] = start, DType.F64 if target in marks.targets(nest, "wide") else type.dtype
        start += padded_bytes(type.numel, found[target][1])
    return {**found, -1: (start, DType.U8)}


def scratch(nest: loops.NestOp) -> tuple[Size, int]:
    """The bytes of scratch memory for each thread, and how many threads need none."""
    # The first thread accumulates right in the result, unless that is too narrow.
    return _copies(nest)[-1][0], 0 if marks.targets(nest, "wide") else 1


class NestEmitter(Body):
    def emit_kernel(self) -> None:
        nest = self.kernel.op
        assert isinstance(nest, loops.NestOp)
        self.nest, self.copies = nest, _copies(nest)
        self.start()
        self.start_results()
        self.choose_streams()
        trees = [op for op in nest.body.block.ops if isinstance(op, loops.ForOp | loops.UpdateOp)]
        shares_results = any(
            combiner.data != "set" and target not in self.copies for target, combiner in enumerate(nest.combiners)
        )
        for op in nest.body.block.ops:
            if op not in trees:
                self.any_op(op)
                continue
            if shares_results and op is not trees[0]:
                self.barrier()
            with self.phase():
                if any(marks.sharing(inner) for inner in op.walk()):
                    self.any_op(op)
                    continue
                with self.on_first_thread():
                    if isinstance(op, loops.UpdateOp):
                        self.write_all([(op, store) for store in [self.update(op)] if store])
                    else:
                        self.any_op(op)
        if self.streamed:
            self.do("fence seq_cst")
        self.merge_copies()

    def choose_streams(self) -> None:
        """A kernel that moves more than the caches hold gains nothing from leaving its results in them."""
        buffers, tensors = self.kernel.launch.buffers, self.kernel.tensors
        moved = sum(type_of(tensor).numel * type_of(tensor).dtype.itemsize for tensor in tensors)
        if "avx2" not in self.processor.features or (isinstance(moved, int) and moved < _STREAMED_BYTES):
            return
        read = {op.operands[0] for op in self.nest.walk() if isinstance(op, scalars.ReadOp)}
        largest = max(map(self.kernel.bytes_of, tensors), default=0)
        self.streamed = frozenset(
            self.pointers[buffer]
            for buffer, init in zip(buffers, self.nest.inits, strict=True)
            if init is None and buffer not in read and 4 * self.kernel.bytes_of(buffer) >= largest
        )
        self.streams = self.apply("ge", self.extent(moved), _STREAMED_BYTES)

    def copy_of(self, target: int, thread: Value) -> str:
        each, spared = scratch(self.nest)
        start = self.apply("mul", self.apply("sub", thread, spared), self.extent(each))
        return self.element(self.scratch(), DType.U8, self.apply("add", start, self.extent(self.copies[target][0])))

    def start_results(self) -> None:
        self.destinations = []
        is_first, must_wait = self.apply("eq", self.thread, 0), False
        for target, (buffer, init) in enumerate(zip(self.kernel.launch.buffers, self.nest.inits, strict=True)):
            pointer, dtype = self.pointers[buffer], type_of(buffer).dtype
            count = self.extent(type_of(buffer).numel)
            number = init if isinstance(init, int | float) else None
            if target not in self.copies:
                if number is not None:
                    self.fill(pointer, constant(number, dtype), *self.share_of(count, 64))
                    must_wait = True
            elif (kept_as := self.copies[target][1]) is not dtype:
                pointer, dtype = self.copy_of(target, self.thread), kept_as
                self.fill(pointer, constant(-0.0, dtype), constant(0), count)
            else:
                combiner = self.nest.combiners.data[target].data
                neutral = constant(neutral_element(combiner, dtype), dtype)
                pointer = self.register(f"select {is_first}, ptr {pointer}, ptr {self.copy_of(target, self.thread)}")
                if number is None:
                    self.fill(pointer, neutral, constant(0), self.apply("select", is_first, 0, count))
                else:
                    self.fill(pointer, self.select(is_first, constant(number, dtype), neutral), constant(0), count)
            self.destinations.append((pointer, dtype))
        if must_wait:
            self.barrier()

    def in_vectors(self, start: Value, stop: Value, step: Callable[[Value, int], None], count: int | None) -> None:
        lanes = self.processor.vector_bytes // 4
        end = start
        if count is None or count >= lanes:
            end = self.apply("add", start, self.apply("and", self.apply("sub", stop, start), -lanes))
            with self.loop(start, end, lanes) as position:
                step(position, lanes)
        if count is None or count % lanes:
            with self.loop(end, stop) as position:
                step(position, 1)

    def fill(self, pointer: str, value: Value, start: Value, stop: Value) -> None:
        def step(position: Value, lanes: int) -> None:
            self.store(self.splat(value, lanes), self.element(pointer, value.dtype, position))

        self.in_vectors(start, stop, step, None if stop.known is None else int(stop.known))

    def merge_copies(self) -> None:
        wide = marks.targets(self.nest, "wide")
        targets = [target for target in marks.targets(self.nest, "private") if self.is_threaded or target in wide]
        if targets:
            self.barrier()
        for target in targets:
            count = type_of(self.nest.results[target]).numel
            share = self.share_of(self.extent(count), 64)
            self.in_vectors(*share, self.merger(target, target in wide), count if isinstance(count, int) else None)

    def merger(self, target: int, is_wide: bool) -> Callable[[Value, int], None]:
        buffer, init, kept_as = self.kernel.launch.buffers[target], self.nest.inits[target], self.copies[target][1]
        dtype, combiner = type_of(buffer).dtype, self.nest.combiners.data[target].data
        first_copy = self.copy_of(target, constant(0))
        each = self.extent(scratch(self.nest)[0])

        def step(position: Value, lanes: int) -> None:
            address = self.element(self.pointers[buffer], dtype, position)
            if is_wide and isinstance(init, int | float):
                total = self.variable(constant(init, kept_as, lanes))
            else:
                total = self.variable(self.cast(self.load(address, dtype, lanes), kept_as))
            with self.loop(constant(0 if is_wide else 1), self.threads) as thread:
                copy = self.element(first_copy, DType.U8, self.apply("mul", thread, each))
                part = self.load(self.element(copy, kept_as, position), kept_as, lanes)
                self.set(total, self.combine(combiner, self.get(total), part))
            self.store(self.cast(self.get(total), dtype), address)

        return step
