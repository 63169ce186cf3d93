"""The straight-line ops of the `loops` dialect: what one iteration computes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import IndexType, StringAttr
from xdsl.ir import SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, prop_def, result_def, var_operand_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from kcompile.dialects import primitives, sizes, syntax
from kcompile.dialects.sizes import Size, Slot
from kcompile.dialects.syntax import NumberAttr, SizesAttr, require
from kcompile.dialects.types import INDEX, DType, TensorType, dtype_of, is_scalar, type_of

RAISING_MODES = ("raise", "wrap")
BOUND_MODES = (*RAISING_MODES, "clamp", "given")
ERRORS = ("bounds", "value", "assertion", "linalg")
"""The kinds of error that a check can raise."""

_BOOL, _I64 = DType.BOOL.scalar_type, DType.I64.scalar_type


def slots(expressions: Iterable[Size]) -> set[int]:
    return {atom.position for size in expressions for atom in sizes.atoms(size) if isinstance(atom, Slot)}


# Schedules and emitters ask for the same few offsets again and again.
_offset = functools.lru_cache(maxsize=1024)(TensorType.offset)


class IndexedOp(IRDLOperation):
    """An op with size expressions. Its operands are `LEADING` values, the indices that its slots name, and a mask."""

    LEADING: ClassVar[int] = 0
    inputs = var_operand_def()
    at = prop_def(SizesAttr)

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.at.data

    @property
    def indices(self) -> Sequence[SSAValue]:
        return self.operands[self.LEADING : len(self.operands) - (self.mask is not None)]

    @property
    def mask(self) -> SSAValue | None:
        if len(self.operands) > self.LEADING and self.operands[-1].type == _BOOL:
            return self.operands[-1]
        return None

    def verify_(self) -> None:
        indices = self.indices
        require(
            all(isinstance(index.type, IndexType) for index in indices) and slots(self.sizes) <= {*range(len(indices))},
            "a coordinate may use only loop variables and results of loops.bound",
        )

    def print_mask(self, printer: Printer) -> None:
        if self.mask is not None:
            printer.print_string(" if ")
            printer.print_ssa_value(self.mask)

    @staticmethod
    def parse_mask(parser: Parser) -> list[SSAValue]:
        return [parser.parse_operand()] if parser.parse_optional_keyword("if") else []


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
        return _offset(self.accessed, self.sizes)

    def verify_(self) -> None:
        super().verify_()
        require(len(self.sizes) == self.accessed.rank, "an access needs one coordinate for each dimension")
        strided = self.accessed.dtype.is_computable and self.accessed.layout == "strided"
        require(strided, "kernels access only strided tensors of the dtypes that they compute on")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.operands[0])
        syntax.print_sizes(printer, self.sizes, self.indices)
        self.print_mask(printer)

    @classmethod
    def parse_access(cls, parser: Parser, gives_value: bool) -> Self:
        tensor = parser.parse_operand()
        if not isinstance(tensor.type, TensorType) or not tensor.type.dtype.is_computable:
            parser.raise_error("expected a tensor of a dtype that kernels compute on")
        indices: list[SSAValue] = []
        at = SizesAttr(syntax.parse_sizes(parser, indices))
        types = [dtype_of(tensor).scalar_type] if gives_value else []
        return cls.create(
            operands=[tensor, *indices, *cls.parse_mask(parser)], result_types=types, properties={"at": at}
        )


@irdl_op_definition
class ReadOp(AccessOp):
    """One element. Where the mask is false nothing is read, and the value is arbitrary."""

    name = "loops.read"
    result = result_def()

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.parse_access(parser, gives_value=True)


@irdl_op_definition
class PrefetchOp(AccessOp):
    """A hint that this element will be read soon. It never faults, wherever it points."""

    name = "loops.prefetch"

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.parse_access(parser, gives_value=False)


@irdl_op_definition
class BoundOp(IndexedOp):
    """Makes an integer into an index below a size. Where the mask is false it gives 0 and checks nothing.

    raise: anything else is a BoundsError.     wrap: the same, but -1 is the last element.
    clamp: the nearest index.                  given: the compiler made the value, and it is in range.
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
        self.print_mask(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        mode, value = StringAttr(parser.parse_identifier()), parser.parse_operand()
        parser.parse_punctuation("<")
        properties = {"mode": mode, "at": SizesAttr((syntax.parse_size(parser),))}
        return cls.create(operands=[value, *cls.parse_mask(parser)], result_types=[INDEX], properties=properties)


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
class ConstantOp(IRDLOperation):
    name = "loops.constant"
    result = result_def()
    value = prop_def(NumberAttr)

    def verify_(self) -> None:
        require(is_scalar(self.result.type), "a constant must be a scalar")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {syntax.spell_number(self.value.data)}")
        syntax.print_result_types(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        value = NumberAttr(syntax.parse_number(parser))
        return cls.create(result_types=syntax.parse_result_types(parser), properties={"value": value})


@irdl_op_definition
class ApplyOp(IRDLOperation):
    """One of `primitives.PRIMITIVES`."""

    name = "loops.apply"
    arguments = var_operand_def()
    result = result_def()
    function = prop_def(StringAttr)

    def verify_(self) -> None:
        require(all(is_scalar(value.type) for value in (*self.operands, self.result)), "a function takes scalars")
        dtypes = [dtype_of(operand) for operand in self.operands]
        complaint = primitives.complaint(self.function.data, dtypes, dtype_of(self.result))
        require(complaint is None, complaint or "")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.function.data}")
        syntax.print_operands(printer, self.operands)
        syntax.print_result_types(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        function, operands = StringAttr(parser.parse_identifier()), syntax.parse_operands(parser)
        types = syntax.parse_result_types(parser)
        return cls.create(operands=operands, result_types=types, properties={"function": function})


@irdl_op_definition
class CheckOp(IRDLOperation):
    """Passes `value` on, and raises `error` unless `holds`. In the message, `{0}` and `{1}` show two integers."""

    name = "loops.check"
    value = operand_def()
    holds = operand_def(_BOOL)
    first = operand_def(_I64)
    second = operand_def(_I64)
    result = result_def()
    error = prop_def(StringAttr)
    message = prop_def(StringAttr)

    def verify_(self) -> None:
        require(self.error.data in ERRORS, f"unknown error '{self.error.data}'")

    def print(self, printer: Printer) -> None:
        syntax.print_values(printer, self.operands[:2])
        printer.print_string(f" else {self.error.data} ")
        printer.print_string_literal(self.message.data)
        syntax.print_operands(printer, self.operands[2:])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = syntax.parse_values(parser)
        parser.parse_keyword("else")
        properties = {"error": StringAttr(parser.parse_identifier()), "message": StringAttr(parser.parse_str_literal())}
        operands += syntax.parse_operands(parser)
        return cls.create(operands=operands, result_types=[value.type for value in operands[:1]], properties=properties)


@irdl_op_definition
class KeepOp(IRDLOperation):
    """Remembers this iteration's value, so that a later loop of the same extent need not compute it again."""

    name = "loops.keep"
    value = operand_def()
    row = prop_def(StringAttr)

    def print(self, printer: Printer) -> None:
        syntax.print_values(printer, self.operands)
        printer.print_string(f" in {self.row.data}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        value = parser.parse_operand()
        parser.parse_keyword("in")
        return cls.create(operands=[value], properties={"row": StringAttr(parser.parse_identifier())})


@irdl_op_definition
class RecallOp(IRDLOperation):
    """What `loops.keep` put in this row at the same iteration of an earlier loop."""

    name = "loops.recall"
    result = result_def()
    row = prop_def(StringAttr)

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.row.data}")
        syntax.print_result_types(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        row = StringAttr(parser.parse_identifier())
        return cls.create(result_types=syntax.parse_result_types(parser), properties={"row": row})


OPS = (ReadOp, PrefetchOp, BoundOp, IndexOp, NonNegativeOp, ConstantOp, ApplyOp, CheckOp, KeepOp, RecallOp)
