"""The straight-line ops of the `loops` dialect: what one iteration computes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import IndexType, StringAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AnyAttr,
    VarConstraint,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from kcompile.dialects import primitives, sizes, syntax
from kcompile.dialects.formats import FormattedOp, untyped
from kcompile.dialects.operations import Op
from kcompile.dialects.sizes import Size, Slot
from kcompile.dialects.syntax import NumberAttr, SizesAttr, require
from kcompile.dialects.types import INDEX, DType, TensorType, dtype_of, is_scalar, type_of

RAISING_MODES = ("raise", "wrap")
BOUND_MODES = (*RAISING_MODES, "clamp", "given")
ERRORS = ("bounds", "value", "assertion", "linalg")
"""The kinds of error that a check can raise."""

_BOOL, _I64 = DType.BOOL.scalar_type, DType.I64.scalar_type
SAME = VarConstraint("T", AnyAttr())
"""For an operand and a result of one type."""


def slots(expressions: Iterable[Size]) -> set[int]:
    return {atom.position for size in expressions for atom in sizes.atoms(size) if isinstance(atom, Slot)}


def _is_mask(value: SSAValue) -> bool:
    return value.type is not INDEX and value.type == _BOOL


class IndexedOp(Op):
    """An op with size expressions. Its operands are `LEADING` values, the indices that its slots name, and a mask."""

    LEADING: ClassVar[int] = 0
    inputs = var_operand_def()
    at = prop_def(SizesAttr)

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.at.data

    @property
    def indices(self) -> Sequence[SSAValue]:
        rest = (*self.operands,)[self.LEADING :]
        return rest[:-1] if rest and _is_mask(rest[-1]) else rest

    @property
    def mask(self) -> SSAValue | None:
        rest = (*self.operands,)[self.LEADING :]
        return rest[-1] if rest and _is_mask(rest[-1]) else None

    def verify_(self) -> None:
        indices = self.indices
        require(
            all(isinstance(index.type, IndexType) for index in indices) and slots(self.sizes) <= {*range(len(indices))},
            "a coordinate may use only loop variables and results of loops.bound",
        )

    def print_ending(self, printer: Printer) -> None:
        """The mask, and the op's plan."""
        if self.mask is not None:
            printer.print_string(" if ")
            printer.print_ssa_value(self.mask)
        printer.print_op_attributes(self.attributes)

    @classmethod
    def parse_ending(
        cls, parser: Parser, operands: Sequence[SSAValue], types: Sequence[Attribute], **properties: Attribute
    ) -> Self:
        operands = [*operands, parser.parse_operand()] if parser.parse_optional_keyword("if") else operands
        attributes = parser.parse_optional_attr_dict()
        return cls.create(operands=operands, result_types=types, properties=properties, attributes=attributes)


class AccessOp(IndexedOp):
    """An op that touches one element of a tensor. `sizes` are the coordinates."""

    LEADING: ClassVar[int] = 1

    @property
    def accessed(self) -> TensorType:
        return type_of(self.operands[0])

    @property
    def is_indirect(self) -> bool:
        """Whether data says where it goes: a gather or a scatter."""
        return any(isinstance(index.owner, BoundOp) for index in self.indices)

    @property
    def offset(self) -> Size:
        return self.accessed.offset(self.sizes)

    def verify_(self) -> None:
        super().verify_()
        require(len(self.sizes) == self.accessed.rank, "an access needs one coordinate for each dimension")
        strided = self.accessed.dtype.is_computable and self.accessed.layout == "strided"
        require(strided, "kernels access only strided tensors of the dtypes that they compute on")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.operands[0])
        syntax.print_sizes(printer, self.sizes, self.indices)
        self.print_ending(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        tensor = parser.parse_operand()
        if not isinstance(tensor.type, TensorType) or not tensor.type.dtype.is_computable:
            parser.raise_error("expected a tensor of a dtype that kernels compute on")
        indices: list[SSAValue] = []
        at = SizesAttr(syntax.parse_sizes(parser, indices))
        types = [dtype_of(tensor).scalar_type] if cls.get_irdl_definition().results else []
        return cls.parse_ending(parser, [tensor, *indices], types, at=at)


@irdl_op_definition
class ReadOp(AccessOp):
    """One element. Where the mask is false nothing is read, and the value is arbitrary."""

    name = "loops.read"
    result = result_def()


@irdl_op_definition
class BoundOp(IndexedOp):
    """Makes an integer into an index below a size. Where the mask is false it gives 0 and checks nothing.

    raise: anything else is a BoundsError.     wrap: the same, but -1 is the last element.
    clamp: the nearest index.                  given: in range as the compiler made it; see `trust`.
    """

    name = "loops.bound"
    LEADING: ClassVar[int] = 1
    result = result_def(IndexType)
    mode = prop_def(StringAttr)

    @property
    def size(self) -> Size:
        return self.sizes[0]

    def verify_(self) -> None:
        require(self.mode.data in BOUND_MODES, f"unknown mode '{self.mode.data}'")
        require(self.operands[0].type == _I64, "indices are compared at 64 bits")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.mode.data} ")
        printer.print_ssa_value(self.operands[0])
        printer.print_string(f" < {sizes.spell(self.size)}")
        self.print_ending(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        mode, value = StringAttr(parser.parse_identifier()), parser.parse_operand()
        parser.parse_punctuation("<")
        return cls.parse_ending(parser, [value], [INDEX], mode=mode, at=SizesAttr((syntax.parse_size(parser),)))


class _ExpressionOp(IndexedOp):
    DTYPE: ClassVar[DType]
    result = result_def()

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        syntax.print_size(printer, self.sizes[0], self.operands)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        indices: list[SSAValue] = []
        at = SizesAttr((syntax.parse_size(parser, indices),))
        return cls.create(operands=indices, result_types=[cls.DTYPE.scalar_type], properties={"at": at})


@irdl_op_definition
class IndexOp(_ExpressionOp):
    """The value of a size expression, as an i64."""

    name = "loops.index"
    DTYPE: ClassVar[DType] = DType.I64


@irdl_op_definition
class NonNegativeOp(_ExpressionOp):
    """Whether a size expression is at least 0. As a mask, it proves coordinates in range."""

    name = "loops.non_negative"
    DTYPE: ClassVar[DType] = DType.BOOL


@irdl_op_definition
class ConstantOp(FormattedOp):
    name = "loops.constant"
    result = result_def()
    value = prop_def(NumberAttr)
    assembly_format = "custom<Bare>($value) attr-dict `:` type($result)"

    def verify_(self) -> None:
        require(is_scalar(self.result.type), "a constant must be a scalar")


@irdl_op_definition
class ApplyOp(FormattedOp):
    """One of `primitives.PRIMITIVES`."""

    name = "loops.apply"
    arguments = var_operand_def()
    result = result_def()
    function = prop_def(StringAttr)
    assembly_format = untyped("custom<Bare>($function) `(` $arguments `)` attr-dict `:` type($result)")

    def verify_(self) -> None:
        require(all(is_scalar(value.type) for value in (*self.operands, self.result)), "a function takes scalars")
        dtypes = [dtype_of(operand) for operand in self.operands]
        complaint = primitives.complaint(self.function.data, dtypes, dtype_of(self.result))
        require(complaint is None, complaint or "")


@irdl_op_definition
class CheckOp(FormattedOp):
    """Passes `value` on, and raises `error` unless `holds`. In the message, `{0}` and `{1}` show two integers."""

    name = "loops.check"
    value = operand_def(SAME)
    holds = operand_def(_BOOL)
    first = operand_def(_I64)
    second = operand_def(_I64)
    result = result_def(SAME)
    error = prop_def(StringAttr)
    message = prop_def(StringAttr)
    assembly_format = untyped(
        "$value `,` $holds `else` custom<Bare>($error) $message `(` $first `,` $second `)` attr-dict"
    )

    def verify_(self) -> None:
        require(self.error.data in ERRORS, f"unknown error '{self.error.data}'")


OPS = (ReadOp, BoundOp, IndexOp, NonNegativeOp, ConstantOp, ApplyOp, CheckOp)
