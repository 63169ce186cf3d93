"""The part of the `loops` dialect in which several kernels take turns on a few rows at a time.

    %out = loops.tiles (add from 0.0) : !tensor.of<f32[N, 64], cpu> over [start, rows, E] {
      %x = loops.nest (set) : !tensor.of<f32[rows, 32], cpu> { ... loops.read %src[start + %t] ... }
      %y = loops.product %x, %w : !tensor.of<f32[rows, 64], cpu>
      %part = loops.nest (add from 0.0) : !tensor.of<f32[N, 64], cpu> { ... }
      loops.yield %part
    }

The body runs once for each *tile* of the `E` rows, with the two symbols bound to the tile's first row and its number
of rows. Its nests and products are *stages*. What a stage makes and does not yield is local to the tile. For a result
that is `set`, the body yields the tile's rows; for any other, it yields a part that is combined with the other tiles'.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from xdsl.ir import Attribute, Operation, OpResult, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, prop_def, result_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from kcompile.dialects import launches, loops, primitives, sizes, syntax
from kcompile.dialects.literals import Arguments, ArgumentsAttr, Operand
from kcompile.dialects.operations import Op
from kcompile.dialects.sizes import Size, Symbol
from kcompile.dialects.syntax import SizesAttr, require
from kcompile.dialects.types import DType, TensorType, contiguous_strides, type_of

_OPERANDS = {"aten.mm.default": 2, "aten.addmm.default": 3}


def is_product(op: Operation) -> bool:
    """Whether it is a library call that computes what a `loops.product` does."""
    count = _OPERANDS.get(getattr(op.properties.get("callee"), "data", ""))
    return count is not None and op.properties["arguments"] == ArgumentsAttr(
        Arguments(tuple(map(Operand, range(count))))
    )


def holds_rows(type: TensorType, rows: Size) -> bool:
    """Whether the tensor is so many rows of a fixed length, one after another."""
    if type.shape[:1] != (rows,) or not all(isinstance(size, int) for size in type.shape[1:]):
        return False
    return type.strides[0] == contiguous_strides(type.shape)[0] and type.is_dense


@irdl_op_definition
class ProductOp(Op):
    """`left @ right + addend`, for matrices with any strides. The addend, if there is one, has the result's sizes.

    The tile's rows are either the rows of `left`, or the dimension that is summed.
    """

    name = "loops.product"
    left = operand_def(TensorType)
    right = operand_def(TensorType)
    addend = opt_operand_def(TensorType)
    result = result_def(TensorType)

    @classmethod
    def of(cls, operands: Sequence[SSAValue], type: Attribute) -> Self:
        return cls.create(operands=operands, result_types=[type])

    @property
    def sums_rows(self) -> bool:
        return not isinstance(type_of(self.right).shape[0], int)

    def verify_(self) -> None:
        tiles, result = self.parent_op(), type_of(self.result)
        require(isinstance(tiles, TilesOp), "a product must stand directly in loops.tiles")
        assert isinstance(tiles, TilesOp)
        left, right, *addend = types = [type_of(value) for value in self.operands]
        fits = result.dtype in (DType.F32, DType.F64) and {type.data[:1] for type in types} == {result.data[:1]}
        require(fits and all(type.rank == 2 for type in (*types, result)), "a product is of f32 or f64 matrices")
        fits = left.shape[1] == right.shape[0] and result.shape == (left.shape[0], right.shape[1])
        require(fits and all(type.shape == result.shape for type in addend), "the sizes of a product must match")
        varying = [size for size in (*left.shape, right.shape[1]) if not isinstance(size, int)]
        fits = varying == [tiles.rows] and isinstance(right.shape[1], int)
        require(fits, "a product has fixed sizes, but for the tile's rows in its left factor")
        in_order = [result, *addend, *[right] * self.sums_rows]
        require(all(type.strides[1] == 1 for type in in_order), "only a fixed right factor may have gaps in its rows")
        require(not (self.sums_rows and addend), "a sum over the rows has no addend")

    def print(self, printer: Printer) -> None:
        syntax.print_values(printer, self.operands)
        printer.print_op_attributes(self.attributes)
        syntax.print_result_types(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_operand)
        attributes = parser.parse_optional_attr_dict()
        return cls.create(operands=operands, attributes=attributes, result_types=syntax.parse_result_types(parser))


@irdl_op_definition
class TilesOp(loops.CombiningOp):
    name = "loops.tiles"
    over = prop_def(SizesAttr)

    @property
    def start(self) -> Symbol:
        assert isinstance(symbol := self.over.data[0], Symbol)
        return symbol

    @property
    def rows(self) -> Symbol:
        assert isinstance(symbol := self.over.data[1], Symbol)
        return symbol

    @property
    def extent(self) -> Size:
        return self.over.data[2]

    @property
    def binds(self) -> Sequence[Size]:
        return self.over.data[:2]

    @property
    def stages(self) -> list[Operation]:
        return [op for op in self.body.block.ops if isinstance(op, loops.NestOp | ProductOp)]

    @property
    def yielded(self) -> Sequence[SSAValue]:
        assert self.body.block.last_op is not None
        return self.body.block.last_op.operands

    @property
    def local(self) -> list[SSAValue]:
        """What the stages make and the body does not yield."""
        return [value for stage in self.stages for value in stage.results if value not in self.yielded]

    def local_bytes(self, value: SSAValue, rows: int) -> int:
        return sizes.estimate(type_of(value).numel, {self.rows.name: rows}) * type_of(value).dtype.itemsize

    def verify_(self) -> None:
        super().verify_()
        named = len(self.over.data) == 3 and len({size for size in self.binds if isinstance(size, Symbol)}) == 2
        require(named and not {*self.binds} & {*sizes.symbols([self.extent])}, "tiles bind two symbols of their own")
        *ops, last = self.body.block.ops or [None]
        require(isinstance(last, loops.YieldOp), "tiles end with loops.yield")
        fits = all(isinstance(op, loops.NestOp | ProductOp | launches.ViewOp) for op in ops)
        require(fits and not any(stage.operands for stage in ops if isinstance(stage, loops.NestOp)), _STAGES)
        made = [value for stage in self.stages for value in stage.results]
        fits = len(self.yielded) == len(self.results) == len(set(self.yielded) & set(made))
        require(fits, "tiles yield one result of a stage for each of their own")
        parts = set()
        for value, result, combiner, init in zip(self.yielded, self.results, self.combiners, self.inits, strict=True):
            type = type_of(result)
            if combiner.data == "set":
                rows = TensorType.of(type.dtype, (self.rows, *type.shape[1:]), type.device, type.strides)
                fits = init is None and holds_rows(type, self.extent) and rows.lies_like(type_of(value))
                require(fits, "a result that is set takes a tile's rows, and has no start")
            else:
                parts.add(value)
                fits = type.lies_like(type_of(value)) and value.has_one_use() and _combiner(value) == combiner.data
                require(fits, "a part starts from nothing, combines as its result does, and is read by no stage")
        local = (value for value in made if value not in parts)
        require(all(holds_rows(type_of(value), self.rows) for value in local), "a local tensor holds a tile's rows")

    def print_domain(self, printer: Printer) -> None:
        printer.print_string(" over ")
        syntax.print_sizes(printer, self.over.data)

    @classmethod
    def parse_domain(cls, parser: Parser) -> dict[str, Attribute]:
        parser.parse_keyword("over")
        return {"over": SizesAttr(syntax.parse_sizes(parser))}


_STAGES = "tiles hold only views, products, and nests that start from no tensor"


def _combiner(part: SSAValue) -> str | None:
    """How a stage accumulates this result, if it does so from the combiner's identity."""
    assert isinstance(part, OpResult)
    if isinstance(stage := part.op, ProductOp):
        return "add" if stage.sums_rows else None
    assert isinstance(stage, loops.NestOp)
    combiner = stage.combiners.data[part.index].data
    is_fresh = combiner != "set" and stage.inits[part.index] == primitives.identity(combiner, type_of(part).dtype)
    return combiner if is_fresh else None


OPS = [TilesOp, ProductOp]
