"""What the dialects' assembly formats share: source lines, size expressions, numbers and regions."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from xdsl.dialects.builtin import UNKNOWN_LOC, FileLineColLoc, IntAttr, LocationAttr, NameLoc, StringAttr
from xdsl.ir import Attribute, Block, Data, Operation, Region, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from kcompile.dialects import sizes
from kcompile.dialects.operations import Concrete
from kcompile.dialects.sizes import Size, Slot, Symbol

Number: TypeAlias = bool | int | float

_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "div": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "min": sizes.minimum,
    "max": sizes.maximum,
}


class _NotedLine(tuple[str, int]):
    module: str


def location(line: tuple[str, int] | None) -> LocationAttr:
    """The location of a (file, line number). If the pair has a `module`, the user's `nn.Module`, that names it."""
    return UNKNOWN_LOC if line is None else _location(*line, getattr(line, "module", ""))


@functools.lru_cache(maxsize=4096)
def _location(file: str, number: int, module: str) -> LocationAttr:
    place = FileLineColLoc(StringAttr(file), IntAttr(number), IntAttr(0))
    return NameLoc(StringAttr(module), place) if module else place


def line_of(op: Operation) -> tuple[str, int] | None:
    """What `location` turns back into the op's."""
    place = op.location
    if type(place) is NameLoc and type(inner := place.location) is FileLineColLoc:
        line = _NotedLine((inner.filename.data, inner.line.data))
        line.module = place.desc.data
        return line
    return (place.filename.data, place.line.data) if type(place) is FileLineColLoc else None


def module_of(op: Operation) -> str:
    return op.location.desc.data if type(op.location) is NameLoc else ""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise VerifyException(complaint)


def parse_size(parser: AttrParser, operands: list[SSAValue] | None = None) -> Size:
    """An expression such as `%i * 64 + div(N, 2)`. Each SSA value joins `operands` and becomes a `Slot`."""

    def factor() -> Size:
        if parser.parse_optional_punctuation("-"):
            return -factor()
        if parser.parse_optional_punctuation("("):
            inner = parse_size(parser, operands)
            parser.parse_punctuation(")")
            return inner
        if (number := parser.parse_optional_integer(allow_boolean=False, allow_negative=False)) is not None:
            return number
        if operands is not None and isinstance(parser, Parser) and (value := parser.parse_optional_operand()):
            if value not in operands:
                operands.append(value)
            return Slot(operands.index(value))
        name = parser.parse_identifier()
        if name not in (*_FUNCTIONS, "operand") or not parser.parse_optional_punctuation("("):
            return Symbol(name)
        if name == "operand":
            position = parser.parse_integer(allow_boolean=False, allow_negative=False)
            parser.parse_punctuation(")")
            return Slot(position)
        left = parse_size(parser, operands)
        parser.parse_punctuation(",")
        right = parse_size(parser, operands)
        parser.parse_punctuation(")")
        if name in ("div", "mod") and isinstance(right, int) and right <= 0:
            parser.raise_error("a divisor must be positive")
        return _FUNCTIONS[name](left, right)

    def term() -> Size:
        value = factor()
        while parser.parse_optional_punctuation("*"):
            value = value * factor()
        return value

    total = term()
    while sign := parser.parse_optional_punctuation("+") or parser.parse_optional_punctuation("-"):
        total = total + term() if sign == "+" else total - term()
    return total


def parse_sizes(parser: AttrParser, operands: list[SSAValue] | None = None) -> tuple[Size, ...]:
    return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: parse_size(parser, operands)))


def print_size(printer: Printer, size: Size, operands: Sequence[SSAValue] | None = None) -> None:
    text = sizes.spell(size)
    if operands is None:
        printer.print_string(text)
        return
    for position, piece in enumerate(re.split(r"\boperand\((\d+)\)", text)):
        if position % 2:
            printer.print_ssa_value(operands[int(piece)])
        else:
            printer.print_string(piece)


def print_sizes(printer: Printer, values: Sequence[Size], operands: Sequence[SSAValue] | None = None) -> None:
    with printer.in_square_brackets():
        printer.print_list(values, lambda size: print_size(printer, size, operands))


def parse_optional_number(parser: AttrParser) -> Number | None:
    """`true`, `3`, `-0.5`, `inf`, `-inf` or `nan`."""
    if (flag := parser.parse_optional_boolean()) is not None:
        return flag
    negative = parser.parse_optional_punctuation("-") is not None
    word = parser.parse_optional_keyword_in(("inf", "nan"))
    value = float(word) if word else parser.parse_number() if negative else parser.parse_optional_number()
    return -value if negative and value is not None else value


def parse_number(parser: AttrParser) -> Number:
    return parser.expect(lambda: parse_optional_number(parser), "expected a number")


def spell_number(value: Number) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    # MLIR's floats need a point before the exponent.
    return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))


def print_operands(printer: Printer, values: Sequence[SSAValue]) -> None:
    with printer.in_parens():
        printer.print_list(values, printer.print_ssa_value)


def parse_operands(parser: Parser) -> list[SSAValue]:
    return parser.parse_comma_separated_list(parser.Delimiter.PAREN, parser.parse_operand)


def print_values(printer: Printer, values: Sequence[SSAValue]) -> None:
    if values:
        printer.print_string(" ")
        printer.print_list(values, printer.print_ssa_value)


def print_carried(printer: Printer, arguments: Sequence[SSAValue], starts: Sequence[SSAValue]) -> None:
    """`(%x = %x0, %n = %n0)`."""

    def print_pair(pair: tuple[SSAValue, SSAValue]) -> None:
        printer.print_list(pair, printer.print_ssa_value, " = ")

    printer.print_string(" ")
    with printer.in_parens():
        printer.print_list(zip(arguments, starts, strict=True), print_pair)


def parse_carried(parser: Parser) -> tuple[list[Parser.Argument], list[SSAValue]]:
    def parse_pair() -> tuple[Parser.Argument, SSAValue]:
        argument = parser.parse_argument(expect_type=False)
        parser.parse_punctuation("=")
        start = parser.parse_operand()
        return argument.resolve(start.type), start

    pairs = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_pair)
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def print_result_types(printer: Printer, op: Operation) -> None:
    if op.results:
        printer.print_string(" : ")
        printer.print_list(op.result_types, printer.print_attribute)


def parse_result_types(parser: Parser) -> list[Attribute]:
    if not parser.parse_optional_punctuation(":"):
        return []
    return parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)


def print_body(printer: Printer, op: Operation, region: Region) -> None:
    """The op's attributes, then a region whose arguments have been printed already."""
    printer.print_op_attributes(op.attributes, print_keyword=True)
    printer.print_string(" ")
    printer.print_region(region, print_entry_block_args=False, print_empty_block=False)


def parse_body(parser: Parser, arguments: Sequence[Parser.Argument] = ()) -> tuple[dict[str, Attribute], Region]:
    attributes = parser.parse_optional_attr_dict_with_keyword()
    region = parser.parse_region(arguments)
    if not region.blocks:
        region.add_block(Block(arg_types=[argument.type for argument in arguments]))
    return dict(attributes.data) if attributes else {}, region


@irdl_attr_definition
class SizesAttr(Data[tuple[Size, ...]], metaclass=Concrete):
    name = "tensor.sizes"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[Size, ...]:
        with parser.in_angle_brackets():
            return parse_sizes(parser)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_sizes(printer, self.data)


@irdl_attr_definition
class NumberAttr(Data[Number]):
    name = "tensor.number"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Number:
        with parser.in_angle_brackets():
            return parse_number(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{spell_number(self.data)}>")
