"""Matrix products in a tile, as calls of small functions that all the kernels of a module share.

Each function multiplies any number of rows by one panel of the right factor, with strides as arguments. It takes a
block of rows at a time, and sums a slice of the inner dimension for the whole block in registers. Where too few rows
are left for a block, the last row stands in for the missing ones, and is stored several times with the same value.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import SSAValue

from kcompile.backends.cpu import machine, tuning
from kcompile.backends.cpu.emit import loads
from kcompile.backends.cpu.emit.frame import Frame
from kcompile.backends.cpu.emit.intrinsics import Core
from kcompile.backends.llvm.function import Value, constant
from kcompile.dialects import sizes
from kcompile.dialects.schedule import Panels, ProductPlan
from kcompile.dialects.sizes import Size
from kcompile.dialects.tiles import ProductOp
from kcompile.dialects.types import DType, dtype_of, type_of


class _Run(NamedTuple):
    """Panels of one kind: where they start among the columns, and where in a row of the packed factor."""

    panels: Panels
    column: int
    packed_column: int
    packed_width: int


def _runs(op: ProductOp) -> Iterator[_Run]:
    plan, column, packed = ProductPlan.of(op), 0, 0
    for panels in plan.panels or [Panels(count=sizes.estimate(type_of(op.result).shape[1], {}))]:
        width = -(-panels.columns // plan.lanes) * plan.lanes
        yield _Run(panels, column, packed, width)
        column, packed = column + panels.count * panels.columns, packed + panels.count * width


def packed_elements(op: ProductOp) -> Size:
    width = sum(run.panels.count * run.packed_width for run in _runs(op))
    return width * type_of(op.right).shape[0] if ProductPlan.of(op).packed else 0


def _panels(frame: Frame, op: ProductOp, packed: str) -> Iterator[tuple[_Run, Value, str]]:
    """Emits a loop over each run. Gives the present panel's first column, and its place in the packed factor."""
    code, inner = frame.code, frame.extent(type_of(op.right).shape[0])
    for run in _runs(op):
        with code.loop(constant(0), constant(run.panels.count)) as panel:
            column = code.apply("add", code.apply("mul", panel, run.panels.columns), run.column)
            before = code.apply("add", code.apply("mul", panel, run.packed_width), run.packed_column)
            yield run, column, code.element(packed, dtype_of(op.result), code.apply("mul", before, inner))


def _from_column(frame: Frame, matrix: SSAValue, column: Value) -> tuple[str, Value]:
    """A matrix from this column on, as the arguments of a call: its address, and the stride of its rows."""
    down, across = map(frame.extent, type_of(matrix).strides)
    address = frame.code.element(frame.pointers[matrix], dtype_of(matrix), frame.code.apply("mul", column, across))
    return f"ptr {address}", down


def pack(frame: Frame, op: ProductOp, packed: str) -> None:
    right = type_of(op.right)
    lanes = ProductPlan.of(op).lanes
    is_transposed = right.strides[0] == 1 != right.strides[1] and sizes.non_negative(right.shape[0] - lanes)
    inner, across = frame.extent(right.shape[0]), frame.extent(right.strides[1])
    for run, column, panel in _panels(frame, op, packed):
        if is_transposed:
            name = _transposer(frame.code, right.dtype, lanes, run.panels.columns)
        else:
            name = _packer(frame.code, right.dtype, lanes if right.strides[1] == 1 else 1, run.panels.columns)
        source = [*_from_column(frame, op.right, column), across]
        frame.code.call(name, "void", [inner, *source, f"ptr {panel}", constant(run.packed_width)])


def multiply(frame: Frame, op: ProductOp, packed: str) -> None:
    """A product that sums the tile's rows adds to what its result holds."""
    plan, left, addend = ProductPlan.of(op), type_of(op.left), op.result if op.sums_rows else op.addend
    arguments = [*map(frame.extent, left.shape), f"ptr {frame.pointers[op.left]}", *map(frame.extent, left.strides)]
    for run, column, panel in _panels(frame, op, packed):
        right = (f"ptr {panel}", constant(run.packed_width)) if plan.packed else _from_column(frame, op.right, column)
        added = ("ptr null", constant(0)) if addend is None else _from_column(frame, addend, column)
        name = multiplier(frame.code, left.dtype, plan.lanes, run.panels)
        frame.code.call(name, "void", [*arguments, *right, *added, *_from_column(frame, op.result, column)])


def _define(code: Core, name: str, parameters: str) -> None:
    """A parameter whose name starts with a capital letter is an address."""
    code.finish("ret void")
    spelled = ", ".join(f"{'ptr' if word[0].isupper() else 'i64'} %{word}" for word in parameters.split())
    code.define(name, f"internal void @{name}({spelled}) noinline {machine.function_attributes(code.processor)}")


def _number(name: str) -> Value:
    return Value(f"%{name}", DType.I64)


def _stepped(code: Core, address: str, dtype: DType, steps: Value, stride: str) -> str:
    return code.element(address, dtype, code.apply("mul", steps, _number(stride)))


def _vectors(columns: int, lanes: int) -> list[Value]:
    """Where each starts in a row of a panel. The last may overlap the one before it."""
    return [constant(min(column, columns - lanes)) for column in range(0, columns, lanes)]


def _packer(caller: Core, dtype: DType, lanes: int, columns: int) -> str:
    name = f"product.pack.{dtype.value}.{columns}.{lanes}"
    if name in caller.module.symbols:
        return name
    code = Core(caller.module, caller.processor)

    def copy(k: Value, column: Value) -> None:
        source = _stepped(code, _stepped(code, "%Right", dtype, column, "across"), dtype, k, "down")
        code.store(
            code.load(source, dtype, lanes), _stepped(code, code.element("%Panel", dtype, column), dtype, k, "width")
        )

    if lanes == 1:
        with code.loop(constant(0), constant(columns)) as column, code.loop(constant(0), _number("inner")) as k:
            copy(k, column)
    else:
        with code.loop(constant(0), _number("inner")) as k:
            for column in _vectors(columns, lanes):
                copy(k, column)
    _define(code, name, "inner Right down across Panel width")
    return name


def _transposer(caller: Core, dtype: DType, lanes: int, columns: int) -> str:
    """A packer for a linear layer's weight. The last square in each direction may overlap the one before it."""
    name = f"product.transpose.{dtype.value}.{columns}.{lanes}"
    if name in caller.module.symbols:
        return name
    code = Core(caller.module, caller.processor)
    with (
        code.loop(constant(0), constant(columns), lanes) as i,
        code.loop(constant(0), _number("inner"), lanes) as j,
    ):
        column = code.apply("min", i, columns - lanes)
        k = code.apply("min", j, code.apply("sub", _number("inner"), lanes))
        source, target = code.element("%Right", dtype, k), code.element("%Panel", dtype, column)
        places = (_stepped(code, source, dtype, code.apply("add", column, n), "across") for n in range(lanes))
        for n, row in enumerate(loads.deinterleaved(code, [code.load(at, dtype, lanes) for at in places])):
            code.store(row, _stepped(code, target, dtype, code.apply("add", k, n), "width"))
    _define(code, name, "inner Right down across Panel width")
    return name


def multiplier(caller: Core, dtype: DType, lanes: int, panels: Panels) -> str:
    name = f"product.{dtype.value}.{panels.rows}x{panels.columns}.{lanes}"
    if name in caller.module.symbols:
        return name
    code = Core(caller.module, caller.processor)
    columns = _vectors(panels.columns, lanes)
    last = code.apply("sub", _number("rows"), 1)

    def along(row: str) -> list[str]:
        return [code.element(row, dtype, column) for column in columns]

    def block(first: Value, terms: tuple[Value, Value], addend: str, addend_down: Value) -> None:
        rows = [code.apply("min", code.apply("add", first, row), last) for row in range(panels.rows)]
        starts = [code.apply("mul", row, _number("left_down")) for row in rows]
        sums = [[code.variable(constant(0.0, dtype, lanes)) for _ in columns] for _ in rows]
        with code.loop(*terms) as k:
            right = [code.load(at, dtype, lanes) for at in along(_stepped(code, "%Right", dtype, k, "right_down"))]
            left = _stepped(code, "%Left", dtype, k, "left_across")
            for start, totals in zip(starts, sums, strict=True):
                factor = code.splat(code.load(code.element(left, dtype, start), dtype), lanes)
                for vector, total in zip(right, totals, strict=True):
                    code.set(total, code.intrinsic("fmuladd", factor, vector, code.get(total)))
        # The addend may be the result, and both rows and vectors may overlap, so all loads come before any store.
        with code.when(code.value(f"icmp ne ptr {addend}, null", DType.BOOL)):
            for row, totals in zip(rows, sums, strict=True):
                added = code.element(addend, dtype, code.apply("mul", row, addend_down))
                for at, total in zip(along(added), totals, strict=True):
                    code.set(total, code.apply("add", code.get(total), code.load(at, dtype, lanes)))
        for row, totals in zip(rows, sums, strict=True):
            for at, total in zip(along(_stepped(code, "%Result", dtype, row, "result_down")), totals, strict=True):
                code.store(code.get(total), at)

    # With no inner dimension, one empty slice still stores the addend or zeros.
    with code.loop(constant(0), code.apply("max", _number("inner"), 1), tuning.PRODUCT_SLICE) as k:
        terms = k, code.apply("min", code.apply("add", k, tuning.PRODUCT_SLICE), _number("inner"))
        is_first = code.apply("eq", k, 0)
        addend = code.register(f"select {is_first}, ptr %Addend, ptr %Result")
        addend_down = code.select(is_first, _number("addend_down"), _number("result_down"))
        with code.loop(constant(0), _number("rows"), panels.rows) as first:
            block(first, terms, addend, addend_down)
    _define(code, name, "rows inner Left left_down left_across Right right_down Addend addend_down Result result_down")
    return name
