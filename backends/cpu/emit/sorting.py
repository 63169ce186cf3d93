"""The kernel of `loops.group`: a stable counting sort, in which each thread counts and places one range of the keys."""

from __future__ import annotations

from kcompile.backends.cpu.emit.frame import SITE, Frame, padded_bytes
from kcompile.backends.llvm.function import Value, constant
from kcompile.dialects import loops
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, dtype_of, type_of


def scratch(group: loops.GroupOp) -> tuple[Size, int]:
    return padded_bytes(type_of(group.offsets).numel, dtype_of(group.offsets)), 0


class GroupEmitter(Frame):
    def emit_kernel(self) -> None:
        group = self.kernel.op
        assert isinstance(group, loops.GroupOp)
        offsets, order = (self.pointers[buffer] for buffer in self.kernel.launch.buffers)
        keys, dtype = type_of(group.keys), dtype_of(group.offsets)
        groups, each = self.extent(type_of(group.offsets).shape[0] - 1), self.extent(scratch(group)[0])
        stride, memory = self.extent(keys.strides[0]), self.scratch()

        def counters(thread: Value) -> str:
            return self.element(memory, DType.U8, self.apply("mul", thread, each))

        def key_at(position: Value) -> tuple[Value, Value]:
            address = self.element(self.pointers[group.keys], keys.dtype, self.apply("mul", position, stride))
            given = self.cast(self.load(address, keys.dtype), DType.I64)
            if group.mode.data == "raise":
                return given, given
            return given, self.apply("add", given, self.apply("and", self.binary("ashr", given, 63), groups))

        def count(key: Value) -> Value:
            address = self.element(mine, dtype, key)
            before = self.load(address, dtype)
            self.store(self.apply("add", before, 1), address)
            return before

        mine, share = counters(self.thread), self.share_of(self.extent(keys.shape[0]), 1)
        self.call("llvm.memset.p0.i64", "void", [f"ptr {mine}", "i8 0", each, "i1 false"])
        with self.phase(), self.loop(*share) as position:
            given, key = key_at(position)
            self.fail_if(self.binary("icmp uge", key, groups), group, given, groups)
            count(key)
        self.barrier()
        with self.when(self.apply("eq", self.argument(SITE), 0)):
            with self.on_first_thread():
                total = self.variable(constant(0, dtype))
                with self.loop(constant(0), groups) as key:
                    self.store(self.get(total), self.element(offsets, dtype, key))
                    with self.loop(constant(0), self.threads) as thread:
                        address, before = self.element(counters(thread), dtype, key), self.get(total)
                        self.set(total, self.apply("add", before, self.load(address, dtype)))
                        self.store(before, address)
                self.store(self.get(total), self.element(offsets, dtype, groups))
            self.barrier()
            with self.loop(*share) as position:
                place = self.cast(count(key_at(position)[1]), DType.I64)
                self.store(self.cast(position, dtype), self.element(order, dtype, place))
