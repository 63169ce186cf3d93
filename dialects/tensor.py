"""The `tensor` dialect: whole-tensor ops whose accesses do not depend on data.

    %t = tensor.view (i, j) %x[j, i] : !tensor.of<f32[64, N], cpu>
    %e = tensor.map (%a = %t) : !tensor.of<f32[64, N], cpu> {
      %0 = loops.apply exp(%a) : f32
      tensor.yield %0
    }
    %s = tensor.reduce add %e over [1] : !tensor.of<f32[64], cpu>

Tensors are values: a view is a new tensor, and whether it is ever copied is for fusion to decide.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import IntAttr, StringAttr
from xdsl.ir import Attribute, Block, Dialect, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator

from kcompile.dialects import scalars, sizes, syntax
from kcompile.dialects.accesses import Access, Variables, may_equal, may_match, parse_access, verify_computable
from kcompile.dialects.formats import FormattedOp, untyped
from kcompile.dialects.primitives import COMBINERS
from kcompile.dialects.sizes import Size
from kcompile.dialects.syntax import Number, NumberAttr, SizesAttr, require
from kcompile.dialects.types import DType, TensorType, dtype_of, type_of

SCALAR_OPS = (scalars.ApplyOp, scalars.ConstantOp, scalars.IndexOp, scalars.NonNegativeOp, scalars.CheckOp)


class TensorOp(FormattedOp):
    """An op of this dialect or of `scatter`: it gives one tensor."""

    result = result_def(TensorType)

    @property
    def type(self) -> TensorType:
        return type_of(self.results[0])

    def verify_(self) -> None:
        verify_computable((*self.operands, *self.results))

    def verify_same_dtype(self, operands: Sequence[SSAValue]) -> None:
        require(all(dtype_of(operand) is self.type.dtype for operand in operands), f"{self.name} keeps the dtype")


class UnaryOp(TensorOp):
    """An op that its one operand and its result's type describe in full."""

    @classmethod
    def of(cls, operand: SSAValue, type: Attribute) -> Self:
        return cls.create(operands=[operand], result_types=[type])


def parse_type(parser: Parser) -> Attribute:
    parser.parse_punctuation(":")
    return parser.parse_type()


@irdl_op_definition
class YieldOp(FormattedOp):
    name = "tensor.yield"
    value = operand_def()
    traits = traits_def(IsTerminator())
    assembly_format = untyped("$value attr-dict")


@irdl_op_definition
class MapOp(TensorOp):
    """A scalar function of its operands' elements, which broadcast as in torch. The body may use host numbers."""

    name = "tensor.map"
    inputs = var_operand_def(TensorType)
    body = region_def("single_block")

    @classmethod
    def of(cls, inputs: Sequence[SSAValue], body: Block, type: Attribute) -> Self:
        return cls.create(operands=inputs, result_types=[type], regions=[Region(body)])

    def verify_(self) -> None:
        super().verify_()
        block, shape = self.body.block, self.type.shape
        for operand in self.operands:
            given = type_of(operand).shape
            pairs = zip(given[::-1], shape[::-1], strict=False)
            fits = len(given) <= len(shape) and all(size == 1 or may_equal(size, wanted) for size, wanted in pairs)
            require(fits, f"an operand of sizes {list(given)} does not broadcast to {list(shape)}")
        elements = [dtype_of(operand).scalar_type for operand in self.operands]
        require(list(block.arg_types) == elements, "the body of a map takes one element of each operand")
        *computing, last = block.ops
        require(all(isinstance(op, SCALAR_OPS) for op in computing), "the body of a map computes on scalars alone")
        yields = isinstance(last, YieldOp) and last.value.type == self.type.dtype.scalar_type
        require(yields, "a map yields one element of its result")

    def print(self, printer: Printer) -> None:
        syntax.print_carried(printer, self.body.block.args, self.operands)
        syntax.print_result_types(printer, self)
        syntax.print_body(printer, self, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        arguments, inputs = syntax.parse_carried(parser)
        for argument in arguments:
            if not isinstance(argument.type, TensorType) or not argument.type.dtype.is_computable:
                parser.raise_error("expected tensors of dtypes that kernels compute on")
            argument.type = argument.type.dtype.scalar_type
        type = parse_type(parser)
        _, body = syntax.parse_body(parser, arguments)
        return cls.of(inputs, body.detach_block(0), type)


@irdl_op_definition
class IotaOp(TensorOp):
    """Each element is its own coordinate along one dimension."""

    name = "tensor.iota"
    dimension = prop_def(IntAttr)
    assembly_format = "`along` custom<Bare>($dimension) attr-dict `:` type($result)"

    @classmethod
    def of(cls, dimension: int, type: Attribute) -> Self:
        return cls.create(result_types=[type], properties={"dimension": IntAttr(dimension)})

    def verify_(self) -> None:
        require(self.type.dtype is DType.I64, "coordinates are i64")
        require(0 <= self.dimension.data < self.type.rank, f"there is no dimension {self.dimension.data}")


@irdl_op_definition
class ViewOp(TensorOp):
    """The source at coordinates computed from the result's: a slice, a transpose, an expansion, a roll.

    With `else` and a number, the coordinates may leave the source, and that number lies all around it.
    """

    name = "tensor.view"
    source = operand_def(TensorType)
    at = prop_def(SizesAttr)
    fill = opt_prop_def(NumberAttr)

    @classmethod
    def of(cls, access: Access, fill: Number | None, type: Attribute) -> Self:
        properties: dict[str, Attribute] = {"at": SizesAttr(access.at)}
        if fill is not None:
            properties["fill"] = NumberAttr(fill)
        return cls.create(operands=[access.tensor], result_types=[type], properties=properties)

    @property
    def access(self) -> Access:
        return Access(self.operands[0], self.at.data)

    def verify_(self) -> None:
        super().verify_()
        self.verify_same_dtype(self.operands)
        self.access.verify(self.type.rank)

    def print(self, printer: Printer) -> None:
        variables = Variables.fresh(self.type.rank, self.at.data)
        printer.print_string(f" ({', '.join(variables.names)}) ")
        variables.print_access(printer, self.access)
        if self.fill is not None:
            printer.print_string(f" else {syntax.spell_number(self.fill.data)}")
        syntax.print_result_types(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        variables = Variables(parser.parse_comma_separated_list(parser.Delimiter.PAREN, parser.parse_identifier))
        access = variables.resolved(parse_access(parser))
        fill = syntax.parse_number(parser) if parser.parse_optional_keyword("else") else None
        return cls.of(access, fill, parse_type(parser))


@irdl_op_definition
class ReshapeOp(UnaryOp):
    """The same elements in row-major order, with other sizes."""

    name = "tensor.reshape"
    source = operand_def(TensorType)
    assembly_format = untyped("$source attr-dict `:` type($result)")

    def verify_(self) -> None:
        super().verify_()
        self.verify_same_dtype(self.operands)
        require(may_equal(type_of(self.source).numel, self.type.numel), "a reshape keeps the number of elements")


@irdl_op_definition
class ConcatOp(TensorOp):
    name = "tensor.concat"
    pieces = var_operand_def(TensorType)
    dimension = prop_def(IntAttr)
    assembly_format = untyped("$pieces `along` custom<Bare>($dimension) attr-dict `:` type($result)")

    @classmethod
    def of(cls, pieces: Sequence[SSAValue], dimension: int, type: Attribute) -> Self:
        return cls.create(operands=pieces, result_types=[type], properties={"dimension": IntAttr(dimension)})

    def verify_(self) -> None:
        super().verify_()
        self.verify_same_dtype(self.operands)
        along, shape = self.dimension.data, self.type.shape
        require(0 <= along < len(shape), f"there is no dimension {along}")
        shapes = [type_of(piece).shape for piece in self.operands]
        others = shape[:along] + shape[along + 1 :]
        agree = all(len(each) == len(shape) and may_match(each[:along] + each[along + 1 :], others) for each in shapes)
        require(agree, "the pieces must have the result's sizes in every other dimension")
        require(may_equal(sum(each[along] for each in shapes), shape[along]), "the pieces must fill the result")


@irdl_op_definition
class InsertOp(TensorOp):
    """`base` with `piece` in the place of a slice, which has a start and a step in each dimension."""

    name = "tensor.insert"
    piece = operand_def(TensorType)
    base = operand_def(TensorType)
    starts = prop_def(SizesAttr)
    steps = prop_def(SizesAttr)

    @classmethod
    def of(
        cls, piece: SSAValue, base: SSAValue, starts: Sequence[Size], steps: Sequence[Size], type: Attribute
    ) -> Self:
        properties: dict[str, Attribute] = {"starts": SizesAttr(tuple(starts)), "steps": SizesAttr(tuple(steps))}
        return cls.create(operands=[piece, base], result_types=[type], properties=properties)

    def verify_(self) -> None:
        super().verify_()
        self.verify_same_dtype(self.operands)
        piece, shape = type_of(self.piece).shape, self.type.shape
        require(may_match(type_of(self.base).shape, shape), "an insert keeps the sizes of its base")
        ranks = {len(piece), len(self.starts.data), len(self.steps.data)}
        require(ranks == {len(shape)}, "the piece, the starts and the steps must have the rank of the base")
        require(not any(sizes.non_negative(-step) for step in self.steps.data), "a step must be positive")
        for length, start, step, size in zip(piece, self.starts.data, self.steps.data, shape, strict=True):
            overruns = sizes.non_negative(length - 1) and sizes.non_negative(start + (length - 1) * step - size)
            require(not overruns, "the piece must lie inside the base")

    def print(self, printer: Printer) -> None:
        syntax.print_values(printer, [self.piece])
        printer.print_string(" into")
        syntax.print_values(printer, [self.base])
        syntax.print_sizes(printer, self.starts.data)
        if any(step != 1 for step in self.steps.data):
            printer.print_string(" steps ")
            syntax.print_sizes(printer, self.steps.data)
        syntax.print_result_types(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        piece = parser.parse_operand()
        parser.parse_keyword("into")
        base, starts = parse_access(parser)
        steps = syntax.parse_sizes(parser) if parser.parse_optional_keyword("steps") else (1,) * len(starts)
        return cls.of(piece, base, starts, steps, parse_type(parser))


@irdl_op_definition
class ReduceOp(TensorOp):
    """Converts to the result's dtype and combines, in any order. f16 and bf16 accumulate in f32.

    The result either lacks all the reduced dimensions, or keeps them all with size 1.
    """

    name = "tensor.reduce"
    source = operand_def(TensorType)
    combiner = prop_def(StringAttr)
    over = prop_def(SizesAttr)
    assembly_format = untyped("custom<Bare>($combiner) $source `over` custom<Bare>($over) attr-dict `:` type($result)")

    @classmethod
    def of(cls, combiner: str, source: SSAValue, dimensions: Sequence[Size], type: Attribute) -> Self:
        properties = {"combiner": StringAttr(combiner), "over": SizesAttr(tuple(dimensions))}
        return cls.create(operands=[source], result_types=[type], properties=properties)

    @property
    def dimensions(self) -> list[int]:
        return [dimension for dimension in range(type_of(self.source).rank) if dimension in self.over.data]

    def verify_(self) -> None:
        super().verify_()
        require(self.combiner.data in COMBINERS, f"unknown combiner '{self.combiner.data}'")
        dimensions, shape = self.dimensions, type_of(self.source).shape
        require(len(dimensions) == len(self.over.data), "a reduction names dimensions of its operand, each once")
        kept = [1 if dimension in dimensions else size for dimension, size in enumerate(shape)]
        dropped = [size for dimension, size in enumerate(shape) if dimension not in dimensions]
        fits = may_match(self.type.shape, kept) or may_match(self.type.shape, dropped)
        require(fits, f"the result must have sizes {dropped} or {kept}")


@irdl_op_definition
class ScanOp(TensorOp):
    """Converts to the result's dtype, and combines each element with those before it. Floats add up in f64."""

    name = "tensor.scan"
    source = operand_def(TensorType)
    combiner = prop_def(StringAttr)
    dimension = prop_def(IntAttr)
    assembly_format = untyped(
        "custom<Bare>($combiner) $source `along` custom<Bare>($dimension) attr-dict `:` type($result)"
    )

    @classmethod
    def of(cls, combiner: str, source: SSAValue, dimension: int, type: Attribute) -> Self:
        properties = {"combiner": StringAttr(combiner), "dimension": IntAttr(dimension)}
        return cls.create(operands=[source], result_types=[type], properties=properties)

    def verify_(self) -> None:
        super().verify_()
        require(self.combiner.data in COMBINERS, f"unknown combiner '{self.combiner.data}'")
        require(0 <= self.dimension.data < self.type.rank, f"there is no dimension {self.dimension.data}")
        require(may_match(type_of(self.source).shape, self.type.shape), "a scan keeps the sizes")


Tensor = Dialect(
    "tensor",
    [MapOp, YieldOp, IotaOp, ViewOp, ReshapeOp, ConcatOp, InsertOp, ReduceOp, ScanOp],
    [TensorType, SizesAttr, NumberAttr],
)
