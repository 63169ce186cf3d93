"""Matrix products of any sizes and strides, for where there is no library to call.

A *task* is a range of rows by one panel of the columns. It packs the panel a slice of the inner dimension at a time,
and multiplies with the function that tiles use. A panel that is not full goes through a buffer of its thread's.
"""

from __future__ import annotations

import functools
from typing import Any

from kcompile.backends.cpu import launching, tuning
from kcompile.backends.cpu.emit.intrinsics import Core
from kcompile.backends.cpu.emit.products import multiplier
from kcompile.backends.cpu.native import teams
from kcompile.backends.cpu.native.program import Program
from kcompile.backends.llvm.function import Value, constant
from kcompile.dialects import host, sizes
from kcompile.dialects.schedule import Panels
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, TensorType, type_of

CALLEES = tuple(f"aten.{name}.default" for name in ("mm", "addmm", "bmm", "baddbmm"))

_DEPTH = tuning.PRODUCT_SLICE
_MOST_ROWS = 960  # Packing a panel, element by element, then takes a twentieth of the time of multiplying by it.
_ROW_STEP = 24  # Blocks of 4, 6 and 8 rows all divide it.
_MATRICES = ("left", "right", "addend", "result")


def multiply(program: Program, op: host.CallOp) -> None:
    code, result = program.code, type_of(op.results[0])
    *addend, left, right = op.operands
    program.define(op.results[0])
    batch, rows, columns = (1, *result.shape)[-3:]
    extents = {"batch": batch, "rows": rows, "columns": columns, "inner": type_of(left).shape[-1]}
    arguments: dict[str, Value | str] = {key: program.size(size) for key, size in extents.items()}
    for key, value in zip(_MATRICES, (left, right, addend[0] if addend else None, op.results[0]), strict=True):
        strides = (0, 0, 1) if value is None else _strides(type_of(value))
        arguments[key] = "null" if value is None else program.values[value].data
        arguments |= {f"{key}_{dim}": program.size(stride) for dim, stride in enumerate(strides)}
    lanes, panels = _shape(code, result.dtype, columns)
    name = f"routine.product.{result.dtype.value}.{panels.columns}.{lanes}"
    if name not in code.module.symbols:
        with teams.routine(code, name, arguments) as (inner, given):
            _Product(inner, given, result.dtype, lanes, panels).write()
    most = sizes.product(extents.values()) // (lanes * tuning.WORK_PER_THREAD)
    each = (_DEPTH + _MOST_ROWS) * panels.columns * result.dtype.itemsize
    with program.team(most, launching.TEAM * each) as (threads, scratch):
        teams.launch(program, name, threads, scratch, arguments)


def _strides(type: TensorType) -> list[Size]:
    """Along the batch, the rows and the columns, with broadcasting."""
    return [0, 0, 0, *(0 if size == 1 else step for size, step in zip(type.shape, type.strides, strict=True))][-3:]


def _shape(code: Core, dtype: DType, columns: Size) -> tuple[int, Panels]:
    """The lanes, and the block that is summed in registers. Panels share a known number of columns evenly."""
    lanes = code.processor.vector_bytes // dtype.itemsize
    registers = 32 if code.processor.has_masks or code.processor.is_arm else 16
    across = registers // 8
    if isinstance(columns, int):
        lanes = min(lanes, 1 << max(columns, 1).bit_length() - 1)
        vectors = max(-(-columns // lanes), 1)
        across = -(-vectors // -(-vectors // across))
    return lanes, Panels(min((registers - 1) // across - 1, tuning.MOST_BLOCK_ROWS), across * lanes, 1)


class _Product:
    def __init__(self, code: Core, given: Any, dtype: DType, lanes: int, panels: Panels) -> None:
        self.code, self.given, self.dtype, self.lanes, self.panels = code, given, dtype, lanes, panels
        self.width = constant(panels.columns)
        each = (_DEPTH + _MOST_ROWS) * panels.columns
        self.packed = code.element(given.scratch, dtype, code.apply("mul", given.thread, each))
        self.buffer = code.element(self.packed, dtype, constant(_DEPTH * panels.columns))

    def ceil_divide(self, count: Value, step: Value | int) -> Value:
        code = self.code
        return code.binary("udiv", code.apply("sub", code.apply("add", count, step), 1), step)

    def at(self, matrix: str, *coordinates: Value) -> str:
        code = self.code
        terms = (code.apply("mul", at, getattr(self.given, f"{matrix}_{dim}")) for dim, at in enumerate(coordinates))
        offset = functools.reduce(functools.partial(code.apply, "add"), terms)
        return code.element(getattr(self.given, matrix), self.dtype, offset)

    def write(self) -> None:
        """The rows are cut into a multiple of the threads, unless there are panels enough to share out."""
        code, given = self.code, self.given
        panels = self.ceil_divide(given.columns, self.width)
        others, ranges = code.apply("mul", panels, given.batch), self.ceil_divide(given.rows, _MOST_ROWS)
        is_even = code.apply("eq", code.binary("urem", others, given.threads), 0)
        are_plenty = code.apply("or", is_even, code.apply("ge", others, code.apply("mul", given.threads, 8)))
        ranges = code.select(
            are_plenty, ranges, code.apply("mul", self.ceil_divide(ranges, given.threads), given.threads)
        )
        steps = self.ceil_divide(given.rows, code.apply("mul", code.apply("max", ranges, 1), _ROW_STEP))
        length = code.apply("mul", steps, _ROW_STEP)
        with teams.tasks(code, given, code.apply("mul", others, ranges)) as task:
            outer, column = code.binary("udiv", task, panels), code.binary("urem", task, panels)
            row = code.apply("mul", code.binary("urem", outer, ranges), length)
            with code.when(code.apply("lt", row, given.rows)):
                rows = code.apply("min", code.apply("sub", given.rows, row), length)
                self.task(code.binary("udiv", outer, ranges), row, rows, code.apply("mul", column, self.width))

    def task(self, batch: Value, row: Value, rows: Value, column: Value) -> None:
        code, given, one = self.code, self.given, constant(1)
        columns = code.apply("min", code.apply("sub", given.columns, column), self.width)
        is_full = code.apply("eq", columns, self.width)
        is_direct = code.all_of(is_full, code.apply("eq", given.result_2, 1), code.apply("eq", given.addend_2, 1))
        has_addend = code.value(f"icmp ne ptr {given.addend}, null", DType.BOOL)
        result, addend = (self.at(matrix, batch, row, column) for matrix in ("result", "addend"))

        def either(condition: Value, then: str, otherwise: str) -> str:
            return code.register(f"select {condition}, ptr {then}, ptr {otherwise}")

        with code.when(code.all_of(has_addend, code.apply("not", is_direct))):
            self.fill(self.buffer, rows, columns, addend, given.addend_1, given.addend_2)
        sums, sums_down = either(is_direct, result, self.buffer), code.select(is_direct, given.result_1, self.width)
        start = either(has_addend, either(is_direct, addend, self.buffer), "null")
        start_down = code.select(is_direct, given.addend_1, self.width)
        # With no inner dimension, one empty slice still stores the addend or zeros.
        with code.loop(constant(0), code.apply("max", given.inner, 1), _DEPTH) as k:
            depth, is_first = code.apply("min", code.apply("sub", given.inner, k), _DEPTH), code.apply("eq", k, 0)
            self.fill(self.packed, depth, columns, self.at("right", batch, k, column), given.right_1, given.right_2)
            arguments = [
                *(rows, depth, f"ptr {self.at('left', batch, row, k)}", given.left_1, given.left_2),
                *(f"ptr {self.packed}", self.width),
                *(f"ptr {either(is_first, start, sums)}", code.select(is_first, start_down, sums_down)),
                *(f"ptr {sums}", sums_down),
            ]
            code.call(multiplier(code, self.dtype, self.lanes, self.panels), "void", arguments)
        with code.when(code.apply("not", is_direct)):
            self.copy(rows, columns, (result, given.result_1, given.result_2), (self.buffer, self.width, one))

    def fill(self, panel: str, rows: Value, columns: Value, source: str, down: Value, across: Value) -> None:
        """Columns that the source lacks are zeros, since stale denormals would slow the sums down."""
        code = self.code
        with code.when(code.apply("lt", columns, self.width)):
            size = code.apply("mul", rows, self.panels.columns * self.dtype.itemsize)
            code.call("llvm.memset.p0.i64", "void", [f"ptr {panel}", "i8 0", size, "i1 false"])
        self.copy(rows, columns, (panel, self.width, constant(1)), (source, down, across))

    def copy(self, rows: Value, columns: Value, *matrices: tuple[str, Value, Value]) -> None:
        """From the second matrix to the first: in vectors as far as both have their rows in one piece."""
        code, dtype, zero = self.code, self.dtype, constant(0)

        def move(row: Value, column: Value, lanes: int) -> None:
            to, source = (
                code.element(
                    start, dtype, code.apply("add", code.apply("mul", row, down), code.apply("mul", column, across))
                )
                for start, down, across in matrices
            )
            code.store(code.load(source, dtype, lanes), to)

        are_dense = code.all_of(*(code.apply("eq", across, 1) for _, _, across in matrices))
        end = code.apply("select", are_dense, code.apply("and", columns, -self.lanes), 0)
        with code.when(are_dense), code.loop(zero, rows) as row, code.loop(zero, end, self.lanes) as column:
            move(row, column, self.lanes)
        with code.loop(end, columns) as column, code.loop(zero, rows) as row:
            move(row, column, 1)
