"""The two directives that our assembly formats add to xDSL's."""

from __future__ import annotations

from typing import Any

from xdsl.dialects.builtin import IntAttr, StringAttr
from xdsl.irdl import IRDLOperation
from xdsl.irdl.declarative_assembly_format import (
    AttributeVariable,
    CustomDirective,
    ParsingState,
    PrintingState,
    TypeDirective,
    irdl_custom_directive,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from kcompile.dialects import sizes, syntax
from kcompile.dialects.operations import Op

# How each kind of attribute is parsed and spelled.
_BARE: dict[Any, tuple[Any, Any]] = {
    StringAttr: (Parser.parse_identifier, str),
    IntAttr: (Parser.parse_integer, str),
    syntax.NumberAttr: (syntax.parse_number, syntax.spell_number),
    syntax.SizesAttr: (syntax.parse_sizes, lambda values: f"[{', '.join(map(sizes.spell, values))}]"),
}


@irdl_custom_directive
class Bare(CustomDirective):
    """A property without its quotes or its kind: `add`, `3`, `-inf` or `[N, 2]`."""

    variable: AttributeVariable

    def parse(self, parser: Parser, state: ParsingState) -> None:
        kinds: Any = state.op_type.get_irdl_definition().properties[self.variable.name].constr.get_bases()
        (kind,) = kinds
        self.variable.set(state, kind(_BARE[kind][0](parser)))

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        attribute: Any = self.variable.get(op)
        state.print_whitespace(printer)
        printer.print_string(_BARE[type(attribute)][1](attribute.data))


@irdl_custom_directive
class Known(CustomDirective):
    """No text. Operands are defined before they are used, so their types need not be repeated."""

    types: TypeDirective

    def parse(self, parser: Parser, state: ParsingState) -> None:
        for position, operands in enumerate(state.operands):
            for operand in (operand for operand in operands or () if operand.operand_name not in parser.ssa_values):
                parser.raise_error("SSA value used before assignment", operand.span)
            state.operand_types[position] = [parser.ssa_values[o.operand_name][o.index].type for o in operands or ()]

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        pass


def untyped(format: str) -> str:
    """A format that leaves out the types of its operands."""
    return f"{format} custom<Known>(type(operands))"


class FormattedOp(Op):
    custom_directives = (Bare, Known)
