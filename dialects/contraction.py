"""`tensor.contract`: a matrix product, or a batch of them, that reads its operands through their views.

    %y = tensor.contract (i, j, k < 128) %x[i, k] * %w[j, k + 128] + %bias : !tensor.of<f32[E, 64], cpu>

The variables are the result's, and then the one that is summed. The last two of the result's are the row and the
column; any before them run over a batch. The addend is optional, and broadcasts as in torch.
"""

from __future__ import annotations

from typing import Self

from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from kcompile.dialects import sizes, syntax
from kcompile.dialects.accesses import Access, Variables, may_equal, parse_access
from kcompile.dialects.scalars import slots
from kcompile.dialects.sizes import Size
from kcompile.dialects.syntax import SizesAttr, require
from kcompile.dialects.tensor import TensorOp, parse_type
from kcompile.dialects.types import DType, TensorType, type_of


@irdl_op_definition
class ContractOp(TensorOp):
    """Sums in any order, in f32 or f64."""

    name = "tensor.contract"
    left = operand_def(TensorType)
    right = operand_def(TensorType)
    addend = opt_operand_def(TensorType)
    extent = prop_def(SizesAttr)
    coordinates = prop_def(ArrayAttr[SizesAttr])

    @classmethod
    def of(cls, left: Access, right: Access, inner: Size, addend: SSAValue | None, type: Attribute) -> Self:
        properties: dict[str, Attribute] = {
            "extent": SizesAttr((inner,)),
            "coordinates": ArrayAttr([SizesAttr(left.at), SizesAttr(right.at)]),
        }
        operands = [left.tensor, right.tensor, *([] if addend is None else [addend])]
        return cls.create(operands=operands, result_types=[type], properties=properties)

    @property
    def inner(self) -> Size:
        """The extent of the variable that is summed."""
        return self.extent.data[0]

    @property
    def factors(self) -> tuple[Access, Access]:
        left, right = self.coordinates
        return Access(self.left, left.data), Access(self.right, right.data)

    def verify_(self) -> None:
        super().verify_()
        self.verify_same_dtype(self.operands)
        shape = self.type.shape
        require(self.type.dtype in (DType.F32, DType.F64), "a contraction is of f32 or f64")
        require(len(shape) in (2, 3), "a contraction gives a matrix or a batch of matrices")
        for access, others in zip(self.factors, (len(shape) - 1, len(shape) - 2), strict=True):
            access.verify(len(shape) + 1)
            require(others not in slots(access.at), "the left factor has no column, and the right one no row")
        given = () if self.addend is None else type_of(self.addend).shape
        pairs = zip(given[::-1], shape[::-1], strict=False)
        fits = len(given) <= len(shape) and all(size == 1 or may_equal(size, wanted) for size, wanted in pairs)
        require(fits, f"an addend of sizes {list(given)} does not broadcast to {list(shape)}")

    def print(self, printer: Printer) -> None:
        left, right = self.factors
        variables = Variables.fresh(self.type.rank + 1, (*left.at, *right.at, self.inner))
        printer.print_string(f" ({', '.join(variables.names)} < {sizes.spell(self.inner)}) ")
        printer.print_list(self.factors, lambda access: variables.print_access(printer, access), " * ")
        if self.addend is not None:
            printer.print_string(" + ")
            printer.print_ssa_value(self.addend)
        syntax.print_result_types(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        parser.parse_punctuation("(")
        variables = Variables(parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_identifier))
        parser.parse_punctuation("<")
        inner = syntax.parse_size(parser)
        parser.parse_punctuation(")")
        left = variables.resolved(parse_access(parser))
        parser.parse_punctuation("*")
        right = variables.resolved(parse_access(parser))
        addend = parser.parse_operand() if parser.parse_optional_punctuation("+") else None
        return cls.of(left, right, inner, addend, parse_type(parser))
