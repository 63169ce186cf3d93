"""The `scatter` dialect: whole-tensor ops whose accesses depend on data.

    %rows = scatter.gather (i < E, j < 64) %x[k, j] with k = wrap %src[i] < N : !tensor.of<f32[E, 64], cpu>
    %sums = scatter.update add (i < E, j < 64) %base[k, j] from %rows[i, j] with k = raise %dst[i] < N
        : !tensor.of<f32[N, 64], cpu>

An op runs over a domain of its own, so index, source and destination may all differ in shape. Each `with` reads an
integer, bounds it as `loops.bound` does, and names it. With `if` and a mask, nothing is read, checked or written where
the mask is false.
"""

from __future__ import annotations

from typing import ClassVar, NamedTuple, Self

from xdsl.dialects.builtin import ArrayAttr, StringAttr
from xdsl.ir import Attribute, Dialect, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, var_operand_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from kcompile.dialects import sizes, syntax
from kcompile.dialects.accesses import Access, Variables, may_match, parse_access
from kcompile.dialects.primitives import COMBINERS, INTEGERS
from kcompile.dialects.scalars import BOUND_MODES
from kcompile.dialects.sizes import Size
from kcompile.dialects.syntax import SizesAttr, require
from kcompile.dialects.tensor import TensorOp, parse_type
from kcompile.dialects.types import DType, TensorType, dtype_of, type_of


class Lookup(NamedTuple):
    """An index that is read, then bounded below `size`."""

    index: Access
    size: Size
    mode: str


class Indexing(NamedTuple):
    """The variables of the domain are the first slots; the lookups are the next ones."""

    domain: tuple[Size, ...]
    data: tuple[Access, ...]
    lookups: tuple[Lookup, ...]
    mask: Access | None = None

    @property
    def accesses(self) -> tuple[Access, ...]:
        return (*self.data, *(lookup.index for lookup in self.lookups), *([self.mask] if self.mask else []))


class IndexingOp(TensorOp):
    """Its operands are `DATA` tensors, the index of each lookup, and perhaps a mask."""

    DATA: ClassVar[int]
    inputs = var_operand_def(TensorType)
    domain = prop_def(SizesAttr)
    coordinates = prop_def(ArrayAttr[SizesAttr])
    limits = prop_def(SizesAttr)
    modes = prop_def(ArrayAttr[StringAttr])

    @classmethod
    def of(cls, indexing: Indexing, type: Attribute, **properties: Attribute) -> Self:
        accesses = indexing.accesses
        properties |= {
            "domain": SizesAttr(indexing.domain),
            "coordinates": ArrayAttr(SizesAttr(access.at) for access in accesses),
            "limits": SizesAttr(tuple(lookup.size for lookup in indexing.lookups)),
            "modes": ArrayAttr(StringAttr(lookup.mode) for lookup in indexing.lookups),
        }
        return cls.create(operands=[access.tensor for access in accesses], result_types=[type], properties=properties)

    @property
    def indexing(self) -> Indexing:
        accesses = [Access(tensor, at.data) for tensor, at in zip(self.operands, self.coordinates, strict=True)]
        modes = [mode.data for mode in self.modes]
        lookups = tuple(map(Lookup, accesses[self.DATA :], self.limits.data, modes))
        masks = accesses[self.DATA + len(lookups) :]
        return Indexing(self.domain.data, tuple(accesses[: self.DATA]), lookups, masks[0] if masks else None)

    def verify_(self) -> None:
        super().verify_()
        domain, data, lookups, mask = self.indexing
        self.verify_same_dtype([access.tensor for access in data])
        for access in data:
            access.verify(len(domain) + len(lookups))
        for lookup in lookups:
            lookup.index.verify(len(domain))
            require(dtype_of(lookup.index.tensor) in INTEGERS, "an index must be an integer")
            require(lookup.mode in BOUND_MODES, f"unknown mode '{lookup.mode}'")
        if mask:
            mask.verify(len(domain))
            require(dtype_of(mask.tensor) is DType.BOOL, "a mask must be a bool")

    def print(self, printer: Printer) -> None:
        domain, data, lookups, mask = indexing = self.indexing
        expressions = [*domain, *self.limits.data, *(size for access in indexing.accesses for size in access.at)]
        variables = Variables.fresh(len(domain) + len(lookups), expressions)
        ranges = (f"{name} < {sizes.spell(extent)}" for name, extent in zip(variables.names, domain, strict=False))
        printer.print_string(f" ({', '.join(ranges)}) ")
        printer.print_list(data, lambda access: variables.print_access(printer, access), " from ")
        for name, lookup in zip(variables.names[len(domain) :], lookups, strict=True):
            printer.print_string(f" with {name} = {lookup.mode} ")
            variables.print_access(printer, lookup.index)
            printer.print_string(f" < {sizes.spell(lookup.size)}")
        if mask:
            printer.print_string(" if ")
            variables.print_access(printer, mask)
        syntax.print_result_types(printer, self)

    @classmethod
    def parse_indexing(cls, parser: Parser) -> Indexing:
        variables = Variables()

        def parse_limit() -> Size:
            parser.parse_punctuation("<")
            return syntax.parse_size(parser)

        def parse_range() -> Size:
            variables.declare(parser)
            return parse_limit()

        domain = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_range)
        data, lookups = [parse_access(parser)], []
        if cls.DATA == 2:
            parser.parse_keyword("from")
            data.append(parse_access(parser))
        while parser.parse_optional_keyword("with"):
            variables.declare(parser)
            parser.parse_punctuation("=")
            mode = parser.parse_identifier()
            lookups.append(Lookup(variables.resolved(parse_access(parser)), parse_limit(), mode))
        mask = variables.resolved(parse_access(parser)) if parser.parse_optional_keyword("if") else None
        return Indexing(tuple(domain), tuple(map(variables.resolved, data)), tuple(lookups), mask)


@irdl_op_definition
class GatherOp(IndexingOp):
    """One element of the source for each point of the domain. It is zero where the mask is false."""

    name = "scatter.gather"
    DATA: ClassVar[int] = 1

    def verify_(self) -> None:
        super().verify_()
        require(may_match(self.domain.data, self.type.shape), "the result of a gather has the sizes of its domain")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.of(cls.parse_indexing(parser), parse_type(parser))


@irdl_op_definition
class UpdateOp(IndexingOp):
    """The base, with one element of the source combined into it for each point of the domain.

    Where several points `set` one element, the last wins on the CPU and in deterministic mode.
    """

    name = "scatter.update"
    DATA: ClassVar[int] = 2
    combiner = prop_def(StringAttr)

    def verify_(self) -> None:
        super().verify_()
        combiner = self.combiner.data
        require(combiner in ("set", *COMBINERS), f"unknown combiner '{combiner}'")
        require(may_match(type_of(self.operands[0]).shape, self.type.shape), "a scatter keeps the sizes of its base")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.combiner.data}")
        super().print(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        combiner = StringAttr(parser.parse_identifier())
        return cls.of(cls.parse_indexing(parser), parse_type(parser), combiner=combiner)


@irdl_op_definition
class NonzeroOp(TensorOp):
    """The positions, in row-major order, at which a mask is true. The result's size must be their number."""

    name = "scatter.nonzero"
    mask = operand_def(TensorType)

    @classmethod
    def of(cls, mask: SSAValue, type: Attribute) -> Self:
        return cls.create(operands=[mask], result_types=[type])

    def verify_(self) -> None:
        super().verify_()
        require(dtype_of(self.mask) is DType.BOOL, "a mask must be a bool")
        require(self.type.rank == 1 and self.type.dtype is DType.I64, "positions are one row of i64")

    def print(self, printer: Printer) -> None:
        syntax.print_values(printer, self.operands)
        syntax.print_result_types(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.of(parser.parse_operand(), parse_type(parser))


Scatter = Dialect("scatter", [GatherOp, UpdateOp, NonzeroOp])
