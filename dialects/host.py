"""The `host` dialect: what the calling thread does between kernels.

The front end emits functions, control flow, arithmetic on numbers and library calls; the ops of `launches.py` come
later. A symbol is bound by `host.bind`, or by the first type that has it alone as a size or a stride, among the
function's arguments and the results of calls and branches.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Self

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntAttr, StringAttr, UnitAttr, i1, i64
from xdsl.ir import Attribute, Block, Dialect, Operation, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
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
from xdsl.traits import IsolatedFromAbove, IsTerminator
from xdsl.utils.exceptions import VerifyException

from kcompile.dialects import launches, literals, loops, races, syntax, trust
from kcompile.dialects.formats import FormattedOp, untyped
from kcompile.dialects.literals import Arguments, ArgumentsAttr
from kcompile.dialects.operations import Op
from kcompile.dialects.scalars import ERRORS
from kcompile.dialects.sizes import Size, Symbol
from kcompile.dialects.syntax import SizesAttr, require
from kcompile.dialects.types import NUMBER_TYPES, TensorType, type_of

NUMBER_BUILTINS = ("bool", "int", "float", "abs", "min", "max", "round", "pow")
CONSTANT = "a constant"  # the name of an argument that the program itself holds


def yielded(region: Region) -> Sequence[SSAValue]:
    """The operands of the region's terminator."""
    terminator = region.block.last_op
    assert terminator is not None
    return terminator.operands


def _alike(given: Sequence[SSAValue], expected: Sequence[Attribute], with_sizes: bool) -> bool:
    def essence(type: Attribute) -> object:
        if isinstance(type, TensorType):
            return type.dtype, type.device, type.shape if with_sizes else type.rank
        return type

    return [essence(value.type) for value in given] == [essence(type) for type in expected]


@irdl_op_definition
class FuncOp(Op):
    """A compiled function. Arguments that it writes to overlap no other argument, nor themselves.

    `names` are what errors call the arguments; `hints` are the values of the symbols on the call that was compiled.
    """

    name = "host.func"
    sym_name = prop_def(StringAttr)
    names = prop_def(ArrayAttr[StringAttr])
    size_hints = prop_def(DictionaryAttr)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove())

    def __init__(self, name: str, body: Block, names: Sequence[str], hints: Mapping[str, int]) -> None:
        properties: dict[str, Attribute] = {
            "sym_name": StringAttr(name),
            "names": ArrayAttr(map(StringAttr, names)),
            "size_hints": DictionaryAttr({symbol: IntAttr(value) for symbol, value in hints.items()}),
        }
        super().__init__(properties=properties, regions=[Region(body)])

    @property
    def hints(self) -> dict[str, int]:
        return {symbol: value.data for symbol, value in self.size_hints.data.items() if isinstance(value, IntAttr)}

    def verify_(self) -> None:
        block = self.body.block
        require(len(self.names) == len(block.args), "each argument needs one name")
        takes = all(isinstance(type, TensorType) or type in NUMBER_TYPES for type in block.arg_types)
        require(takes, "a function takes tensors, i1, i64 and f64")
        require(isinstance(block.last_op, ReturnOp), "a function ends with host.return")
        of_kernels = [races.complaints(op) for op in self.walk() if isinstance(op, loops.KernelOp)]
        for op, is_sound, complaint in itertools.chain(*of_kernels, trust.complaints(self)):
            if not is_sound:
                op.emit_error(complaint, VerifyException(complaint))

    def print(self, printer: Printer) -> None:
        def print_argument(argument: tuple[SSAValue, StringAttr]) -> None:
            value, name = argument
            printer.print_ssa_value(value)
            if name.data != value.name_hint:
                printer.print_string(" ")
                printer.print_string_literal(name.data)
            printer.print_string(": ")
            printer.print_attribute(value.type)

        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name.data)
        with printer.in_parens():
            printer.print_list(zip(self.body.block.args, self.names, strict=False), print_argument)
        if self.hints:
            printer.print_string(f" hints({', '.join(f'{name} = {value}' for name, value in self.hints.items())})")
        syntax.print_body(printer, self, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def parse_argument() -> tuple[Parser.Argument, str]:
            argument = parser.parse_argument(expect_type=False)
            name = parser.parse_optional_str_literal()
            parser.parse_punctuation(":")
            return argument.resolve(parser.parse_type()), argument.name.text[1:] if name is None else name

        def parse_hint() -> tuple[str, int]:
            symbol = parser.parse_identifier()
            parser.parse_punctuation("=")
            return symbol, parser.parse_integer()

        name = parser.parse_symbol_name().data
        arguments = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_argument)
        hinted = parser.parse_optional_keyword("hints")
        hints = dict(parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_hint)) if hinted else {}
        attributes, body = syntax.parse_body(parser, [argument for argument, _ in arguments])
        op = cls(name, body.detach_block(0), [name for _, name in arguments], hints)
        op.attributes = attributes
        return op


def function_around(op: Operation | None) -> FuncOp | None:
    while op is not None and type(op) is not FuncOp:
        op = op.parent.parent.parent if op.parent is not None and op.parent.parent is not None else None
    return op


def hints_around(op: Operation) -> dict[str, int]:
    function = function_around(op)
    return function.hints if function else {}


class _TerminatorOp(FormattedOp):
    values = var_operand_def()
    assembly_format = untyped("$values attr-dict")

    def __init__(self, values: Sequence[SSAValue]) -> None:
        super().__init__(operands=[values])


@irdl_op_definition
class ReturnOp(_TerminatorOp):
    """Distinct values share no memory, with each other or with an argument."""

    name = "host.return"
    traits = traits_def(IsTerminator())


@irdl_op_definition
class YieldOp(_TerminatorOp):
    name = "host.yield"
    traits = traits_def(IsTerminator())


@irdl_op_definition
class IfOp(Op):
    """Runs one of two regions. What it yields is copied where its strides are not the result's."""

    name = "host.if"
    condition = operand_def(i1)
    outputs = var_result_def()
    then = region_def("single_block")
    otherwise = region_def("single_block")
    assembly_format = "$condition (`:` type($outputs)^)? attr-dict-with-keyword $then `else` $otherwise"

    def __init__(self, condition: SSAValue, types: Sequence[Attribute], then: Block, otherwise: Block) -> None:
        super().__init__(operands=[condition], result_types=[types], regions=[Region(then), Region(otherwise)])

    def verify_(self) -> None:
        agree = all(_alike(yielded(region), self.result_types, with_sizes=False) for region in self.regions)
        require(agree, "both branches must yield the dtypes, ranks and devices of the results")


@irdl_op_definition
class WhileOp(Op):
    """Runs its body while the condition holds. The body yields the next condition, then the next values.

    The results have the types of the body's arguments. A value with other strides is copied on its way in.
    """

    name = "host.while"
    condition = operand_def(i1)
    starts = var_operand_def()
    finals = var_result_def()
    body = region_def("single_block")

    def __init__(self, condition: SSAValue, starts: Sequence[SSAValue], body: Block) -> None:
        super().__init__(operands=[condition, starts], result_types=[body.arg_types], regions=[Region(body)])

    def verify_(self) -> None:
        carried = list(self.body.block.arg_types)
        require(_alike(self.starts, carried, with_sizes=True), "a while starts with the types that it carries")
        keeps = _alike(yielded(self.body), [i1, *carried], with_sizes=True)
        require(keeps, "a while yields a condition, then values of the types that it carries")

    def print(self, printer: Printer) -> None:
        syntax.print_values(printer, [self.condition])
        syntax.print_carried(printer, self.body.block.args, self.starts)
        syntax.print_result_types(printer, self)
        syntax.print_body(printer, self, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        condition = parser.parse_operand()
        arguments, starts = syntax.parse_carried(parser)
        for argument, type in zip(arguments, syntax.parse_result_types(parser), strict=False):
            argument.type = type
        _, body = syntax.parse_body(parser, arguments)
        return cls(condition, starts, body.detach_block(0))


class _InvokeOp(Op):
    inputs = var_operand_def()
    outputs = var_result_def()
    callee = prop_def(StringAttr)
    arguments = prop_def(ArgumentsAttr)
    effect = opt_prop_def(UnitAttr)

    def __init__(
        self,
        callee: str,
        arguments: Arguments,
        operands: Sequence[SSAValue],
        types: Sequence[Attribute],
        effect: bool = False,
    ) -> None:
        properties = {
            "callee": StringAttr(callee),
            "arguments": ArgumentsAttr(arguments),
            "effect": UnitAttr() if effect else None,
        }
        super().__init__(operands=[operands], result_types=[types], properties=properties)

    def print(self, printer: Printer) -> None:
        printer.print_string(" effect " if self.effect else " ")
        printer.print_string_literal(self.callee.data)
        literals.print_arguments(printer, self.arguments.data, self.operands)
        syntax.print_result_types(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        effect, callee = parser.parse_optional_keyword("effect") is not None, parser.parse_str_literal()
        operands: list[SSAValue] = []
        arguments = literals.parse_arguments(parser, operands)
        return cls(callee, arguments, operands, syntax.parse_result_types(parser), effect)


@irdl_op_definition
class CallOp(_InvokeOp):
    """A library call: an overload under `torch.ops`, such as "aten.mm.default", that mutates no operand.

    The results are the tensors and numbers that it returns, flattened, without its Nones. Calls with an `effect`,
    such as random ones, are never dropped and keep their order.
    """

    name = "host.call"

    def verify_(self) -> None:
        require(self.callee.data.count(".") == 2, "a callee is spelled namespace.op.overload")


@irdl_op_definition
class NumberOp(_InvokeOp):
    """Python's arithmetic on numbers: "operator.add", "math.sqrt", "builtins.float".

    A constant or a size becomes a value through "builtins.int", "builtins.float" or "builtins.bool".
    """

    name = "host.number"

    def verify_(self) -> None:
        module, _, function = self.callee.data.partition(".")
        known = module in ("operator", "math") or (module == "builtins" and function in NUMBER_BUILTINS)
        require(known and function.isidentifier() and function[0] != "_", f"unknown function '{self.callee.data}'")
        numbers = all(type in NUMBER_TYPES for type in (*self.operand_types, *self.result_types))
        require(numbers and len(self.results) == 1, "host.number takes numbers and gives one")


@irdl_op_definition
class ItemOp(FormattedOp):
    """The one element of a tensor, as a number. It waits for the device."""

    name = "host.item"
    tensor = operand_def(TensorType)
    result = result_def()
    assembly_format = untyped("$tensor attr-dict `:` type($result)")

    def __init__(self, tensor: SSAValue, type: Attribute) -> None:
        super().__init__(operands=[tensor], result_types=[type])

    def verify_(self) -> None:
        require(type_of(self.tensor).numel == 1, "only a tensor of one element has an item")
        require(self.result.type in NUMBER_TYPES, "an item is an i1, an i64 or an f64")


@irdl_op_definition
class BindOp(Op):
    """Gives a symbol its value, from here to the end of the block. A negative value is an error."""

    name = "host.bind"
    value = operand_def(i64)
    bound = prop_def(SizesAttr)

    def __init__(self, value: SSAValue, symbol: Size) -> None:
        super().__init__(operands=[value], properties={"bound": SizesAttr((symbol,))})

    @property
    def symbol(self) -> Symbol:
        (symbol,) = self.bound.data
        assert isinstance(symbol, Symbol)
        return symbol

    def verify_(self) -> None:
        require(isinstance(self.bound.data[0], Symbol), "only a symbol can be bound")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.bound.data[0]!r} =")
        syntax.print_values(printer, self.operands)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        symbol = syntax.parse_size(parser)
        parser.parse_punctuation("=")
        return cls(parser.parse_operand(), symbol)


@irdl_op_definition
class RequireOp(FormattedOp):
    """Raises `error` unless the condition holds. `{0}`, `{1}`... in the message show the further operands.

    No op after it runs before it.
    """

    name = "host.require"
    condition = operand_def(i1)
    shown = var_operand_def()
    error = prop_def(StringAttr)
    message = prop_def(StringAttr)
    assembly_format = untyped("$condition `else` custom<Bare>($error) $message `(` $shown `)` attr-dict")

    def __init__(self, condition: SSAValue, error: str, message: str, shown: Sequence[SSAValue] = ()) -> None:
        properties = {"error": StringAttr(error), "message": StringAttr(message)}
        super().__init__(operands=[condition, shown], properties=properties)

    def verify_(self) -> None:
        require(self.error.data in ERRORS, f"unknown error '{self.error.data}'")


@irdl_op_definition
class WriteOp(FormattedOp):
    """The final value of an argument that the function mutates. Only other writes and the return may follow."""

    name = "host.write"
    argument = operand_def(TensorType)
    value = operand_def(TensorType)
    assembly_format = untyped("$argument `,` $value attr-dict")

    def __init__(self, argument: SSAValue, value: SSAValue) -> None:
        super().__init__(operands=[argument, value])

    def verify_(self) -> None:
        function = self.parent_op()
        is_argument = isinstance(function, FuncOp) and self.argument in function.body.block.args
        require(is_argument, "only a function can write, and only to its arguments")
        require(_alike([self.value], [self.argument.type], with_sizes=True), "a write keeps dtype, sizes and device")
        require(isinstance(self.next_op, WriteOp | ReturnOp), "writes come last")


Host = Dialect(
    "host",
    [FuncOp, ReturnOp, YieldOp, IfOp, WhileOp, CallOp, NumberOp, ItemOp, BindOp, RequireOp, WriteOp, *launches.OPS],
    [ArgumentsAttr],
)
