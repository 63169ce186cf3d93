"""The arguments of a library call: Python values with holes for SSA operands."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from xdsl.ir import Data, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer

from kcompile.dialects import syntax
from kcompile.dialects.sizes import Expr


@dataclass(frozen=True)
class Operand:
    """The call's operand at this position."""

    position: int


@dataclass(frozen=True)
class TorchName:
    """`torch.<name>`: a dtype, a layout or a memory format."""

    name: str


@dataclass(frozen=True)
class Device:
    """A device, as tensor types spell it."""

    name: str


class Arguments(NamedTuple):
    """Each value is None, a number, a str, a size, one of the classes above, or a tuple of values."""

    positional: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()

    def leaves(self) -> Iterator[Any]:
        pending = [*self.positional, *(value for _, value in self.keywords)]
        while pending:
            value = pending.pop()
            if isinstance(value, tuple):
                pending += value
            else:
                yield value


def print_arguments(printer: Printer, arguments: Arguments, operands: Any = None) -> None:
    def print_value(value: Any) -> None:
        match value:
            case tuple():
                with printer.in_square_brackets():
                    printer.print_list(value, print_value)
            case Operand(position) if operands is not None:
                printer.print_ssa_value(operands[position])
            case Operand(position):
                printer.print_string(f"operand({position})")
            case str():
                printer.print_string_literal(value)
            case TorchName(name):
                printer.print_string(f"torch({name})")
            case Device(name):
                printer.print_string("device")
                with printer.in_parens():
                    printer.print_string_literal(name)
            case Expr():
                printer.print_string(f"size({value!r})")
            case complex():
                printer.print_string("complex")
                print_value((value.real, value.imag))
            case _:
                printer.print_string("none" if value is None else syntax.spell_number(value))

    def print_argument(argument: tuple[str, Any]) -> None:
        printer.print_string(f"set {argument[0]} = " if argument[0] else "")
        print_value(argument[1])

    with printer.in_parens():
        printer.print_list([*(("", value) for value in arguments.positional), *arguments.keywords], print_argument)


def parse_arguments(parser: AttrParser, operands: list[SSAValue]) -> Arguments:
    wrapped = {
        "operand": lambda: Operand(parser.parse_integer()),
        "torch": lambda: TorchName(parser.parse_identifier()),
        "device": lambda: Device(parser.parse_str_literal()),
        "size": lambda: syntax.parse_size(parser),
    }

    def parse_value() -> Any:
        if isinstance(parser, Parser) and (operand := parser.parse_optional_operand()):
            operands.append(operand)
            return Operand(len(operands) - 1)
        if (items := parser.parse_optional_comma_separated_list(parser.Delimiter.SQUARE, parse_value)) is not None:
            return tuple(items)
        if (text := parser.parse_optional_str_literal()) is not None:
            return text
        if keyword := parser.parse_optional_keyword_in(wrapped):
            with parser.in_parens():
                return wrapped[keyword]()
        if parser.parse_optional_keyword("complex"):
            return complex(*parse_value())
        return None if parser.parse_optional_keyword("none") else syntax.parse_number(parser)

    def parse_argument() -> tuple[str, Any]:
        if not parser.parse_optional_keyword("set"):
            return "", parse_value()
        keyword = parser.parse_identifier()
        parser.parse_punctuation("=")
        return keyword, parse_value()

    parsed = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_argument)
    return Arguments(tuple(value for name, value in parsed if not name), tuple(pair for pair in parsed if pair[0]))


@irdl_attr_definition
class ArgumentsAttr(Data[Arguments]):
    name = "host.arguments"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Arguments:
        with parser.in_angle_brackets():
            return parse_arguments(parser, [])

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_arguments(printer, self.data)
