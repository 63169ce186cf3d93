"""The kernel of `loops.group`: a stable counting sort, in which each thread counts and places one range of the keys."""

from __future__ import annotations

from kcompile.backends.cpu.emit.frame import SITE, Frame, padded_bytes
from kcompile.backends.llvm.function import Value, constant
from kcompile.dialects import loops
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, dtype_of, type_of


def scratch(group: loops.KernelOp, threads: Size) -> Size:
    return threads * padded_bytes(type_of(group.results[0]).numel, dtype_of(group.results[0]))


def emit(frame: Frame) -> None:
    code, group = frame.code, frame.kernel.op
    assert isinstance(group, loops.GroupOp)
    offsets, order = (frame.pointers[buffer] for buffer in frame.kernel.launch.buffers)
    keys, dtype = type_of(group.keys), dtype_of(group.offsets)
    groups, each = frame.extent(type_of(group.offsets).shape[0] - 1), frame.extent(scratch(group, 1))
    stride, memory = frame.extent(keys.strides[0]), frame.scratch()

    def counters(thread: Value) -> str:
        return code.element(memory, DType.U8, code.apply("mul", thread, each))

    def key_at(position: Value) -> tuple[Value, Value]:
        address = code.element(frame.pointers[group.keys], keys.dtype, code.apply("mul", position, stride))
        given = code.cast(code.load(address, keys.dtype), DType.I64)
        return given, code.bounded(group.mode.data, given, groups)

    def count(key: Value) -> Value:
        address = code.element(mine, dtype, key)
        before = code.load(address, dtype)
        code.store(code.apply("add", before, 1), address)
        return before

    mine, share = counters(frame.thread), frame.share_of(frame.extent(keys.shape[0]), 1)
    code.call("llvm.memset.p0.i64", "void", [f"ptr {mine}", "i8 0", each, "i1 false"])
    with frame.phase(), code.loop(*share) as position:
        given, key = key_at(position)
        frame.fail_if(group, code.binary("icmp uge", key, groups), given, groups)
        count(key)
    frame.barrier()
    with code.when(code.apply("eq", frame.argument(SITE), 0)):
        with frame.on_first_thread():
            total = code.variable(constant(0, dtype))
            with code.loop(constant(0), groups) as key:
                code.store(code.get(total), code.element(offsets, dtype, key))
                with code.loop(constant(0), frame.threads) as thread:
                    address, before = code.element(counters(thread), dtype, key), code.get(total)
                    code.set(total, code.apply("add", before, code.load(address, dtype)))
                    code.store(before, address)
            code.store(code.get(total), code.element(offsets, dtype, groups))
        frame.barrier()
        with code.loop(*share) as position:
            place = code.cast(count(key_at(position)[1]), DType.I64)
            code.store(code.cast(position, dtype), code.element(order, dtype, place))
