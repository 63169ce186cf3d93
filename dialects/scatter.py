"""The `scatter` dialect: whole-tensor ops whose accesses depend on data.

    %rows = scatter.gather (i < E, j < 64) %x[k, j] with k = wrap %src[i] < N : !tensor.of<f32[E, 64], cpu>
    %sums = scatter.update add (i < E, j < 64) %base[k, j] from %rows[i, j] with k = raise %dst[i] < N
        : !tensor.of<f32[N, 64], cpu>

An op runs over a domain of its own, so index, source and destination may all differ in shape. Each `with` reads an
integer, bounds it as `loops.bound` does, and names it. With `if` and a mask, nothing is read, checked or written where
the mask is false.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

from xdsl.dialects.builtin import ArrayAttr, StringAttr
from xdsl.ir import Attribute, Dialect, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def, var_operand_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from kcompile.dialects import sizes, syntax
from kcompile.dialects.accesses import Access, Variables, may_match, parse_access, verify_computable
from kcompile.dialects.formats import FormattedOp, untyped
from kcompile.dialects.primitives import COMBINERS, INTEGERS
from kcompile.dialects.scalars import BOUND_MODES
from kcompile.dialects.sizes import Size
from kcompile.dialects.syntax import SizesAttr, require
from kcompile.dialects.tensor import TensorOp, UnaryOp, parse_type
from kcompile.dialects.types import DType, TensorType, dtype_of, type_of

_INDEX_RANKS = {"sparse_coo": [2], "sparse_csr": [1, 1], "sparse_csc": [1, 1]}
_SPMM_COMBINERS = {"sparse_coo": ("add",), "sparse_csr": ("add", "max", "min")}


class Lookup(NamedTuple):
    """An index that is read, then bounded below `size`."""

    access: Access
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
        return (*self.data, *(lookup.access for lookup in self.lookups), *([self.mask] if self.mask else []))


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
            lookup.access.verify(len(domain))
            require(dtype_of(lookup.access.tensor) in INTEGERS, "an index must be an integer")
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
            variables.print_access(printer, lookup.access)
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

    Where several points `set` one element, the last wins on the CPU and in deterministic mode. f16 and bf16 may
    accumulate in f32.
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
class NonzeroOp(UnaryOp):
    """The positions, in row-major order, at which a mask is true. The result's size must be their number."""

    name = "scatter.nonzero"
    mask = operand_def(TensorType)
    assembly_format = untyped("$mask attr-dict `:` type($result)")

    def verify_(self) -> None:
        super().verify_()
        require(dtype_of(self.mask) is DType.BOOL, "a mask must be a bool")
        require(self.type.rank == 1 and self.type.dtype is DType.I64, "positions are one row of i64")


@irdl_op_definition
class SparseOp(FormattedOp):
    """A sparse tensor from its values, and then its COO indices, or its pointers and plain indices. It checks none."""

    name = "scatter.sparse"
    parts = var_operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = untyped("$parts attr-dict `:` type($result)")

    @classmethod
    def of(cls, parts: Sequence[SSAValue], type: Attribute) -> Self:
        return cls.create(operands=parts, result_types=[type])

    def verify_(self) -> None:
        type, parts = type_of(self.result), [type_of(part) for part in self.operands]
        require(type.layout in _INDEX_RANKS, "the result must have a sparse layout")
        ranks = _INDEX_RANKS[type.layout]
        fits = [part.rank for part in parts[1:]] == ranks and all(part.dtype in INTEGERS for part in parts[1:])
        require(fits, f"{type.layout} takes values, then integer tensors of ranks {ranks}")
        require(parts[0].dtype is type.dtype, "a sparse tensor has the dtype of its values")
        require(all(part.device == type.device for part in parts), "a sparse tensor is on the device of its parts")


@irdl_op_definition
class SpmmOp(TensorOp):
    """A sparse matrix times a dense one. The terms of a CSR row may also combine by max or min; no terms give 0."""

    name = "scatter.spmm"
    matrix = operand_def(TensorType)
    dense = operand_def(TensorType)
    combiner = prop_def(StringAttr)
    assembly_format = untyped("custom<Bare>($combiner) $matrix `,` $dense attr-dict `:` type($result)")

    @classmethod
    def of(cls, combiner: str, matrix: SSAValue, dense: SSAValue, type: Attribute) -> Self:
        return cls.create(operands=[matrix, dense], result_types=[type], properties={"combiner": StringAttr(combiner)})

    def verify_(self) -> None:
        verify_computable([self.dense, self.result])
        self.verify_same_dtype(self.operands)
        matrix, dense = type_of(self.matrix), type_of(self.dense)
        require(isinstance(self.matrix.owner, SparseOp), "the matrix must come from scatter.sparse")
        known = _SPMM_COMBINERS.get(matrix.layout, ())
        require(self.combiner.data in known, f"{matrix.layout} has no product that combines by {self.combiner.data}")
        ends = (*matrix.shape, *dense.shape[1:]), (*self.type.shape[:1], *dense.shape[:1], *self.type.shape[1:])
        require(matrix.rank == dense.rank == 2 and may_match(*ends), "the sizes do not multiply")


Scatter = Dialect("scatter", [GatherOp, UpdateOp, NonzeroOp, SparseOp, SpmmOp])
