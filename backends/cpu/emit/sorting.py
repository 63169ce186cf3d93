"""The kernel of `loops.group`: a stable counting sort, in which each thread counts and places one range of the keys.

In between, each thread turns the counters of one range of the groups into places. So no step runs on one thread alone.
"""

from __future__ import annotations

from kcompile.backends.cpu.emit.frame import SITE, Frame, padded_bytes
from kcompile.backends.llvm.function import Value, constant
from kcompile.dialects import loops
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, dtype_of, type_of


def scratch(group: loops.KernelOp, threads: Size) -> Size:
    """A counter for each group and thread. The one after a thread's last holds the keys in its range of the groups."""
    return threads * padded_bytes(type_of(group.results[0]).numel, dtype_of(group.results[0]))


def emit(frame: Frame) -> None:
    code, group = frame.code, frame.kernel.op
    assert isinstance(group, loops.GroupOp)
    offsets, order = (frame.pointers[buffer] for buffer in frame.kernel.launch.buffers)
    keys, dtype = type_of(group.keys), dtype_of(group.offsets)
    groups, each = frame.extent(type_of(group.offsets).shape[0] - 1), frame.extent(scratch(group, 1))
    memory, strides = frame.scratch(), {vector: frame.extent(type_of(vector).strides[0]) for vector in group.operands}

    def counter(thread: Value, key: Value) -> str:
        return code.element(code.element(memory, DType.U8, code.apply("mul", thread, each)), dtype, key)

    def element(operand: int, position: Value) -> Value:
        vector = group.operands[operand]
        offset = code.apply("mul", position, strides[vector])
        return code.load(code.element(frame.pointers[vector], dtype_of(vector), offset), dtype_of(vector))

    def key_at(position: Value) -> tuple[Value, Value]:
        given = code.cast(element(0, position), DType.I64)
        return given, code.bounded(group.mode.data, given, groups)

    def count(key: Value) -> Value:
        address = code.element(mine, dtype, key)
        before = code.load(address, dtype)
        code.store(code.apply("add", before, 1), address)
        return before

    def add(address: str) -> Value:
        before = code.get(total)
        code.set(total, code.apply("add", before, code.load(address, dtype)))
        return before

    mine, total = counter(frame.thread, constant(0)), code.variable(constant(0, dtype))
    positions, own_groups = frame.share_of(frame.extent(keys.shape[0]), 1), frame.share_of(groups, 32)
    code.call("llvm.memset.p0.i64", "void", [f"ptr {mine}", "i8 0", each, "i1 false"])
    with frame.phase(), code.loop(*positions) as position:
        given, key = key_at(position)
        frame.fail_if(group, code.binary("icmp uge", key, groups), given, groups)
        count(key)
    frame.barrier()
    with code.when(code.apply("eq", frame.argument(SITE), 0)):
        if frame.is_threaded:
            with code.when(code.apply("lt", code.apply("add", frame.thread, 1), frame.threads)):
                with code.loop(constant(0), frame.threads) as thread, code.loop(*own_groups) as key:
                    add(counter(thread, key))
                code.store(code.get(total), counter(frame.thread, groups))
            frame.barrier()
            code.set(total, constant(0, dtype))
            with code.loop(constant(0), frame.thread) as thread:
                add(counter(thread, groups))
        with code.loop(*own_groups) as key:
            code.store(code.get(total), code.element(offsets, dtype, key))
            with code.loop(constant(0), frame.threads) as thread:
                code.store(add(address := counter(thread, key)), address)
        with frame.on_first_thread():
            code.store(code.cast(frame.extent(keys.shape[0]), dtype), code.element(offsets, dtype, groups))
        frame.barrier()
        with code.loop(*positions) as position:
            place = code.cast(count(key_at(position)[1]), DType.I64)
            placed = code.cast(position, dtype) if group.carried is None else element(1, position)
            code.store(placed, code.element(order, dtype_of(group.order), place))
