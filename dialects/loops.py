"""The `loops` dialect: a kernel as a pure nest of loops that yields updates to its results.

    %out = loops.nest (add from 0.0) : !tensor.of<f32[N], cpu> {
      loops.for %e < E {
        %0 = loops.read %dst[%e]
        %1 = loops.bound raise %0 < N
        %2 = loops.read %w[%e]
        loops.update 0[%1], %2
      }
    }

A body cannot store, and never sees its nest's results. Its scalar ops are in `scalars.py`. How it runs is
said in the `schedule` dialect.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import ArrayAttr, IntAttr, NoneType, StringAttr, UnitAttr
from xdsl.ir import Attribute, Block, Dialect, Operation, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, NoTerminator

from kcompile.dialects import scalars, syntax
from kcompile.dialects.formats import FormattedOp, untyped
from kcompile.dialects.operations import Op
from kcompile.dialects.primitives import COMBINERS, ORDERED
from kcompile.dialects.scalars import AccessOp, IndexedOp
from kcompile.dialects.sizes import Size
from kcompile.dialects.syntax import Number, NumberAttr, SizesAttr, require
from kcompile.dialects.types import INDEX, DType, TensorType, dtype_of, type_of

_UNIT, _NONE = UnitAttr(), NoneType()


@functools.lru_cache(maxsize=64)
def _names(*names: str) -> ArrayAttr[StringAttr]:
    return ArrayAttr(map(StringAttr, names))


class KernelOp(FormattedOp):
    """An op that becomes one launch. It reads the tensors and numbers that it, or any op inside it, has as operands."""

    @property
    def inits(self) -> Sequence[SSAValue | Number | None]:
        """What each result holds before the kernel runs: a tensor, a number everywhere, or nothing in particular."""
        return [None] * len(self.results)

    @property
    def binds(self) -> Sequence[Size]:
        """The symbols that get their values inside the kernel, and not from its launch."""
        return ()


class CombiningOp(KernelOp):
    """Each result has a combiner and a start. Without a start, the body must `set` every element."""

    tensors = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    combiners = prop_def(ArrayAttr[StringAttr])
    starts = prop_def(ArrayAttr[NumberAttr | NoneType | UnitAttr])
    """A unit stands for the next operand."""
    body = region_def("single_block")

    @classmethod
    def of(
        cls,
        types: Sequence[Attribute],
        combiners: Sequence[str],
        inits: Sequence[SSAValue | Number | None],
        body: Block,
        **domain: Attribute,
    ) -> Self:
        starts = [
            _UNIT if isinstance(init, SSAValue) else _NONE if init is None else NumberAttr(init) for init in inits
        ]
        return cls.create(
            operands=[init for init in inits if isinstance(init, SSAValue)],
            result_types=types,
            properties={"combiners": _names(*combiners), "starts": ArrayAttr(starts), **domain},
            regions=[Region(body)],
        )

    @property
    def inits(self) -> Sequence[SSAValue | Number | None]:
        tensors = iter(self.operands)
        return [
            next(tensors) if isinstance(start, UnitAttr) else start.data if isinstance(start, NumberAttr) else None
            for start in self.starts
        ]

    def verify_(self) -> None:
        require(len(self.combiners) == len(self.starts) == len(self.results), "each result needs one combiner")
        for result, combiner, init in zip(self.results, self.combiners, self.inits, strict=True):
            require(combiner.data in ("set", *COMBINERS), f"unknown combiner '{combiner.data}'")
            require(combiner.data == "set" or init is not None, "a result that accumulates needs a start")
            if isinstance(init, SSAValue):
                same = type_of(init).data[:2] == type_of(result).data[:2]
                require(same, "a result and its start must have the same dtype and sizes")

    def print(self, printer: Printer) -> None:
        def print_result(result: tuple[StringAttr, SSAValue | Number | None]) -> None:
            combiner, init = result
            printer.print_string(combiner.data if init is None else f"{combiner.data} from ")
            if isinstance(init, SSAValue):
                printer.print_ssa_value(init)
            elif init is not None:
                printer.print_string(syntax.spell_number(init))

        printer.print_string(" ")
        with printer.in_parens():
            printer.print_list(zip(self.combiners, self.inits, strict=True), print_result)
        syntax.print_result_types(printer, self)
        self.print_domain(printer)
        syntax.print_body(printer, self, self.body)

    def print_domain(self, printer: Printer) -> None:
        """What stands between the types and the body."""

    @classmethod
    def parse_domain(cls, parser: Parser) -> dict[str, Attribute]:
        return {}

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def parse_result() -> tuple[str, SSAValue | Number | None]:
            combiner = parser.parse_identifier()
            if not parser.parse_optional_keyword("from"):
                return combiner, None
            return combiner, parser.parse_optional_operand() or syntax.parse_number(parser)

        results = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_result)
        types, domain = syntax.parse_result_types(parser), cls.parse_domain(parser)
        attributes, body = syntax.parse_body(parser)
        combiners, inits = [result[0] for result in results], [result[1] for result in results]
        op = cls.of(types, combiners, inits, body.detach_block(0), **domain)
        op.attributes = attributes
        return op


@irdl_op_definition
class NestOp(CombiningOp):
    name = "loops.nest"
    traits = traits_def(NoTerminator())


class LoopOp(IndexedOp):
    """A loop whose variable is always below `extent`. It covers all of that, or `from` one index `to` another."""

    body = region_def("single_block")

    @property
    def extent(self) -> Size:
        return self.sizes[0]

    @property
    def limits(self) -> tuple[Size, Size]:
        return (self.sizes[1], self.sizes[2]) if len(self.sizes) == 3 else (0, self.extent)

    @property
    def is_ragged(self) -> bool:
        return self.limits != (0, self.extent)

    def has_tail(self, lanes: int) -> bool:
        return lanes > 1 and (self.is_ragged or self.extent % lanes != 0)

    @property
    def variable(self) -> SSAValue:
        return self.body.block.args[0]

    def verify_(self) -> None:
        super().verify_()
        require(not scalars.slots([self.extent]), "an extent cannot depend on an index")

    def print_loop(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.variable)
        for keyword, size in zip((" < ", " from ", " to "), self.sizes, strict=False):
            printer.print_string(keyword)
            syntax.print_size(printer, size, self.operands)
        syntax.print_result_types(printer, self)
        syntax.print_body(printer, self, self.body)

    @classmethod
    def parse_loop(cls, parser: Parser, properties: dict[str, Attribute]) -> Self:
        variable = parser.parse_argument(expect_type=False).resolve(INDEX)
        parser.parse_punctuation("<")
        operands: list[SSAValue] = []
        at = [syntax.parse_size(parser, operands)]
        if parser.parse_optional_keyword("from"):
            at.append(syntax.parse_size(parser, operands))
            parser.parse_keyword("to")
            at.append(syntax.parse_size(parser, operands))
        types = syntax.parse_result_types(parser)
        attributes, body = syntax.parse_body(parser, [variable])
        properties = {**properties, "at": SizesAttr(tuple(at))}
        return cls.create(
            operands=operands, result_types=types, properties=properties, attributes=attributes, regions=[body]
        )


@irdl_op_definition
class ForOp(LoopOp):
    """Iterations may run in any order, but those that `set` one element keep theirs."""

    name = "loops.for"
    traits = traits_def(NoTerminator())

    def print(self, printer: Printer) -> None:
        self.print_loop(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.parse_loop(parser, {})


@irdl_op_definition
class FoldOp(LoopOp):
    """Combines what each iteration yields, in any order, starting from each combiner's identity."""

    name = "loops.fold"
    totals = var_result_def()
    combiners = prop_def(ArrayAttr[StringAttr])

    @property
    def yielded(self) -> Sequence[SSAValue]:
        assert self.body.block.last_op is not None
        return self.body.block.last_op.operands

    def verify_(self) -> None:
        super().verify_()
        require(len(self.combiners) == len(self.results), "each result needs one combiner")
        require(all(combiner.data in COMBINERS for combiner in self.combiners), "unknown combiner")
        require([value.type for value in self.yielded] == list(self.result_types), "a fold yields its result types")
        require(all(dtype_of(total) in ORDERED for total in self.results), "a fold cannot accumulate in f16 or bf16")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" ({', '.join(combiner.data for combiner in self.combiners)})")
        self.print_loop(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        combiners = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parser.parse_identifier)
        return cls.parse_loop(parser, {"combiners": ArrayAttr(map(StringAttr, combiners))})


@irdl_op_definition
class ScanOp(FormattedOp):
    """The combination of `value` over the iterations so far, this one included, of the loop that holds this op."""

    name = "loops.scan"
    value = operand_def(scalars.SAME)
    result = result_def(scalars.SAME)
    combiner = prop_def(StringAttr)
    assembly_format = untyped("custom<Bare>($combiner) $value attr-dict")

    def verify_(self) -> None:
        require(self.combiner.data in COMBINERS, "unknown combiner")
        require(isinstance(self.parent_op(), ForOp), "a scan must stand directly in a loops.for")


@irdl_op_definition
class WhileOp(Op):
    """Carries scalars. The body yields a condition and the next values, which are taken only while it holds."""

    name = "loops.while"
    starts = var_operand_def()
    finals = var_result_def()
    body = region_def("single_block")
    open = opt_prop_def(UnitAttr)

    @property
    def is_open(self) -> bool:
        """Whether it may never end, so that a backend should let the user interrupt it."""
        return self.open is not None

    def verify_(self) -> None:
        block = self.body.block
        assert block.last_op is not None
        carried = [value.type for value in self.operands]
        require(list(block.arg_types) == carried == list(self.result_types), "a while keeps the types that it carries")
        yielded = [value.type for value in block.last_op.operands]
        require(yielded == [DType.BOOL.scalar_type, *carried], "a while yields a condition and the next values")

    def print(self, printer: Printer) -> None:
        printer.print_string(" open" * self.is_open)
        syntax.print_carried(printer, self.body.block.args, self.operands)
        syntax.print_body(printer, self, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        marks = {"open": UnitAttr()} if parser.parse_optional_keyword("open") else {}
        arguments, starts = syntax.parse_carried(parser)
        attributes, body = syntax.parse_body(parser, arguments)
        types = [start.type for start in starts]
        return cls.create(operands=starts, result_types=types, properties=marks, attributes=attributes, regions=[body])


@irdl_op_definition
class YieldOp(FormattedOp):
    name = "loops.yield"
    values = var_operand_def()
    traits = traits_def(IsTerminator())
    assembly_format = untyped("$values attr-dict")


class ResultAccessOp(AccessOp):
    """Touches an element of the kernel's result number `target`. One that stores has its value first."""

    target = prop_def(IntAttr)

    @property
    def value(self) -> SSAValue:
        return self.operands[0]

    @property
    def kernel(self) -> KernelOp:
        op: Operation | None = self.parent_op()
        while isinstance(op, ForOp):
            op = op.parent_op()
        require(isinstance(op, NestOp), "an update must stand in a nest, outside any fold or while")
        assert isinstance(op, NestOp)
        return op

    @property
    def accessed(self) -> TensorType:
        return type_of(self.kernel.results[self.target.data])

    def verify_(self) -> None:
        kind = self.kernel.name.removeprefix("loops.")
        require(0 <= self.target.data < len(self.kernel.results), f"the {kind} has no result {self.target.data}")
        super().verify_()
        fits = all(
            value.type == self.accessed.dtype.scalar_type for value in (*self.operands[: self.LEADING], *self.results)
        )
        require(fits, "the value must have its result's dtype")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.target.data}")
        syntax.print_sizes(printer, self.sizes, self.indices)
        for value in self.operands[: self.LEADING]:
            printer.print_string(", ")
            printer.print_ssa_value(value)
        syntax.print_result_types(printer, self)
        self.print_ending(printer)

    @classmethod
    def parse(cls, parser: Parser, **properties: Attribute) -> Self:
        indices: list[SSAValue] = []
        properties |= {"target": IntAttr(parser.parse_integer()), "at": SizesAttr(syntax.parse_sizes(parser, indices))}
        values = [parser.parse_operand()] if cls.LEADING and parser.parse_punctuation(",") else []
        types = syntax.parse_result_types(parser)
        return cls.parse_ending(parser, [*values, *indices], types, **properties)


@irdl_op_definition
class UpdateOp(ResultAccessOp):
    """Combines a value into the element, where the mask holds."""

    name = "loops.update"

    @property
    def combiner(self) -> str:
        nest = self.kernel
        assert isinstance(nest, NestOp)
        return nest.combiners.data[self.target.data].data


@irdl_op_definition
class GroupOp(KernelOp):
    """A stable counting sort: positions `order[offsets[k]:offsets[k + 1]]` of `keys` hold the key k.

    `mode` is that of `loops.bound`: every key is checked against the number of groups. Where something is `carried`,
    `order` holds its elements at those positions, in place of the positions. Only the CPU's passes ask for that.
    """

    name = "loops.group"
    keys = operand_def(TensorType)
    carried = opt_operand_def(TensorType)
    offsets = result_def(TensorType)
    order = result_def(TensorType)
    mode = prop_def(StringAttr)
    assembly_format = untyped(
        "custom<Bare>($mode) $keys (`carrying` $carried^)? attr-dict `:` type($offsets) `,` type($order)"
    )

    def verify_(self) -> None:
        keys, offsets, order = (type_of(value) for value in (self.keys, self.offsets, self.order))
        require(keys.rank == offsets.rank == 1 and order.shape == keys.shape, "a group sorts one row of keys")
        fits = self.carried is None or type_of(self.carried).data[:2] == order.data[:2]
        require(fits, "what a group carries has the dtype and the length of its order")
        require(self.mode.data in scalars.RAISING_MODES, "a group must check its keys")


Loops = Dialect("loops", [NestOp, ForOp, FoldOp, ScanOp, WhileOp, YieldOp, UpdateOp, GroupOp, *scalars.OPS])
