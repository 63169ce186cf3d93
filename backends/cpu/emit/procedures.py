"""The kernel of `loops.procedure`: threads take ranges of iterations, and run the ops of each in order."""

from __future__ import annotations

from xdsl.ir import Operation

from kcompile.backends.cpu import marks
from kcompile.backends.cpu.emit.loops import Body
from kcompile.backends.cpu.emit.stores import Store
from kcompile.backends.llvm.function import Value, constant, stored
from kcompile.dialects import loops
from kcompile.dialects.procedures import LoadOp, ProcedureOp, StoreOp
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType

_BITS = {1: DType.U8, 2: DType.I16, 4: DType.I32, 8: DType.I64}
# Waking a thread costs about a microsecond, which takes this many iterations to earn if they have no loop inside.
_STRAIGHT_ITERATIONS_PER_THREAD = 2048


def schedule(procedure: ProcedureOp) -> None:
    loop = procedure.loop
    has_loops = any(isinstance(op, loops.WhileOp | loops.FoldOp) for op in loop.walk())
    marks.set_sharing(loop, "dynamic")
    marks.set_most_threads(procedure, loop.extent if has_loops else loop.extent // _STRAIGHT_ITERATIONS_PER_THREAD)


def scratch(procedure: ProcedureOp) -> tuple[Size, int]:
    return 0, 0


class ProcedureEmitter(Body):
    def emit_kernel(self) -> None:
        self.start()
        self.emit(self.kernel.op.regions[0].block)

    def op(self, op: Operation) -> None:  # type: ignore[override]
        if not isinstance(op, LoadOp | StoreOp):
            super().op(op)
            return
        place = self.place(op, self.pointers[self.kernel.launch.buffers[op.target.data]], op.accessed.dtype)
        if isinstance(op, LoadOp):
            self.values[op.result] = self.read(place, self.mask(op))
        elif op.combiner.data == "set" or not self.is_threaded:
            self.write(Store(place, self.values[op.value], self.mask(op), op.combiner.data))
        else:
            with self.when(self.mask(op) or constant(True, DType.BOOL)):
                self.combine_atomically(op.combiner.data, self.address(place, None), self.values[op.value])

    def combine_atomically(self, combiner: str, address: str, value: Value) -> None:
        """Compare-and-swap until it holds."""
        dtype, bits = value.dtype, _BITS[value.dtype.itemsize]
        type = constant(0, bits).type
        seen = self.variable(self.value(f"load atomic {type}, ptr {address} monotonic, align {bits.itemsize}", bits))
        again, after = self.new_block("swap"), self.new_block("swapped")
        self.jump(again)
        self.block = again
        expected = self.get(seen)
        total = self.combine(combiner, self.cast(self.bitcast(expected, stored(dtype)), dtype), value)
        wanted = self.bitcast(self.cast(total, stored(dtype)), bits)
        outcome = self.register(f"cmpxchg ptr {address}, {expected}, {wanted} monotonic monotonic")
        self.set(seen, self.value(f"extractvalue {{{type}, i1}} {outcome}, 0", bits))
        self.branch(self.value(f"extractvalue {{{type}, i1}} {outcome}, 1", DType.BOOL), after, again)
        self.block = after
