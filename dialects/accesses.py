"""What the `tensor` and `scatter` ops share: tensors indexed by the variables of a domain, as in `%x[j, i + 1]`.

In an attribute the variables are `Slot`s, numbered in the order that they are declared.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer

from kcompile.dialects import sizes, syntax
from kcompile.dialects.scalars import slots
from kcompile.dialects.sizes import Atom, Size, Slot, Symbol
from kcompile.dialects.syntax import require
from kcompile.dialects.types import TensorType, type_of


class Access(NamedTuple):
    tensor: SSAValue
    at: tuple[Size, ...]

    def verify(self, variables: int) -> None:
        require(len(self.at) == type_of(self.tensor).rank, "an access needs one coordinate for each dimension")
        require(slots(self.at) <= {*range(variables)}, "a coordinate uses a variable that is not declared before it")


def parse_access(parser: Parser) -> Access:
    """Its variables are still symbols: see `Variables.resolved`."""
    tensor = parser.parse_operand()
    return Access(tensor, syntax.parse_sizes(parser))


def ravel(coordinates: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major position of an element."""
    position: Size = 0
    for coordinate, size in zip(coordinates, shape, strict=True):
        position = position * size + coordinate
    return position


def unravel(position: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
    """The coordinates of the element at this row-major position, which lies inside the shape."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(position % size if size != 0 else 0)
        position = position // size if size != 0 else 0
    return (position, *reversed(coordinates)) if shape else ()


def broadcast(coordinates: Sequence[Size], shape: Sequence[Size]) -> tuple[Size, ...]:
    """Where a tensor of this shape is read when it broadcasts to one that is read at these coordinates."""
    trailing = coordinates[len(coordinates) - len(shape) :]
    return tuple(0 if size == 1 else coordinate for coordinate, size in zip(trailing, shape, strict=True))


def may_equal(one: Size, other: Size) -> bool:
    """False only where two sizes differ for certain. The front end may know more about symbols than the IR says."""
    return isinstance(one - other, sizes.Expr) or one == other


def may_match(one: Sequence[Size], other: Sequence[Size]) -> bool:
    return len(one) == len(other) and all(map(may_equal, one, other))


def verify_computable(values: Iterable[SSAValue]) -> None:
    for value in values:
        type = value.type
        usable = isinstance(type, TensorType) and type.dtype.is_computable and type.layout == "strided"
        require(usable, "this op takes and gives strided tensors of the dtypes that kernels compute on")


class Variables:
    """The names of an op's variables, while it is printed or parsed."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names = list(names)

    @classmethod
    def fresh(cls, count: int, expressions: Iterable[Size]) -> Variables:
        taken = {symbol.name for symbol in sizes.symbols(expressions)}
        candidates = itertools.chain("ijklmn", (f"i{number}" for number in itertools.count(6)))
        return cls(list(itertools.islice((name for name in candidates if name not in taken), count)))

    def declare(self, parser: Parser) -> None:
        self.names.append(parser.parse_identifier())

    def resolved(self, access: Access) -> Access:
        """A parsed access, with a slot for each name that has been declared."""

        def slot(atom: Symbol) -> Size:
            return Slot(self.names.index(atom.name)) if atom.name in self.names else atom

        return Access(access.tensor, tuple(sizes.substitute(size, slot) for size in access.at))

    def print_access(self, printer: Printer, access: Access) -> None:
        def name(atom: Atom) -> str:
            return self.names[atom.position] if isinstance(atom, Slot) else str(atom)

        printer.print_ssa_value(access.tensor)
        printer.print_string(f"[{', '.join(sizes.spell(size, name) for size in access.at)}]")
