"""A stable sort of rows of i64 keys, for where there is no library to call. It gives the positions in sorted order.

Each row is merged bottom-up, as pairs of a key and its position, between two buffers. Threads share the rows.
"""

from __future__ import annotations

from typing import Any

from kcompile.backends.cpu import launching, tuning
from kcompile.backends.cpu.emit.intrinsics import Core
from kcompile.backends.cpu.native import teams
from kcompile.backends.cpu.native.program import Program
from kcompile.backends.llvm.function import Value, constant
from kcompile.dialects import host, sizes
from kcompile.dialects.types import DType, type_of

CALLEE = "aten.argsort.stable"
_NAME = "routine.argsort"


def argsort(program: Program, op: host.CallOp) -> None:
    (keys,), (order,) = op.operands, op.results
    rows, length = type_of(keys).shape
    program.define(order)
    arguments: dict[str, Value | str] = {"rows": program.size(rows), "length": program.size(length)}
    for key, value in (("keys", keys), ("order", order)):
        down, across = map(program.size, type_of(value).strides)
        arguments |= {key: program.values[value].data, f"{key}_down": down, f"{key}_across": across}
    if _NAME not in program.code.module.symbols:
        with teams.routine(program.code, _NAME, arguments) as (code, given):
            _write(code, given)
    most = sizes.minimum(rows, rows * length * 16 // tuning.WORK_PER_THREAD)
    with program.team(most, launching.TEAM * length * 32) as (threads, scratch):
        teams.launch(program, _NAME, threads, scratch, arguments)


def _write(code: Core, given: Any) -> None:
    zero, length = constant(0), given.length
    mine = code.element(given.scratch, DType.I64, code.apply("mul", code.apply("mul", given.thread, length), 4))

    def pair(position: Value, part: int = 0) -> str:
        """The second buffer starts at the position `length`."""
        return code.element(mine, DType.I64, code.apply("add", code.apply("mul", position, 2), part))

    def element(matrix: str, row: Value, position: Value) -> str:
        down, across = getattr(given, f"{matrix}_down"), getattr(given, f"{matrix}_across")
        offset = code.apply("add", code.apply("mul", row, down), code.apply("mul", position, across))
        return code.element(getattr(given, matrix), DType.I64, offset)

    def merge(source: Value, destination: Value, start: Value, run: Value) -> None:
        middle = code.apply("min", code.apply("add", start, run), length)
        stop = code.apply("min", code.apply("add", middle, run), length)
        lefts, rights = code.variable(start), code.variable(middle)
        with code.loop(start, stop) as position:
            left, right = code.get(lefts), code.get(rights)
            inside = (left, code.apply("min", right, code.apply("sub", stop, 1)))
            first, second = (code.load(pair(code.apply("add", source, at)), DType.I64) for at in inside)
            is_due = code.apply("or", code.apply("lt", second, first), code.apply("ge", left, middle))
            takes_right = code.all_of(code.apply("lt", right, stop), is_due)
            taken = code.apply("add", source, code.select(takes_right, right, left))
            code.store(code.load(pair(taken), DType.I64, 2), pair(code.apply("add", destination, position)))
            step = code.cast(takes_right, DType.I64)
            code.set(rights, code.apply("add", right, step))
            code.set(lefts, code.apply("sub", code.apply("add", left, 1), step))

    with teams.tasks(code, given, given.rows) as row:
        with code.loop(zero, length) as position:
            code.store(code.load(element("keys", row, position), DType.I64), pair(position))
            code.store(position, pair(position, 1))
        runs, sources = code.variable(constant(1)), code.variable(zero)
        with code.repeat() as again:
            run, source = code.get(runs), code.get(sources)
            doubled, destination = code.apply("mul", run, 2), code.apply("sub", length, source)
            with code.loop(zero, length, doubled) as start:
                merge(source, destination, start, run)
            code.set(runs, doubled)
            code.set(sources, destination)
            again.append(code.apply("lt", doubled, length))
        with code.loop(zero, length) as position:
            found = code.load(pair(code.apply("add", code.get(sources), position), 1), DType.I64)
            code.store(found, element("order", row, position))
