"""The table of ATen ops that become generated code, and what an entry may call on.

An entry takes a `Call`, then the op's arguments in the order of its schema with the defaults filled in, and gives the
op's results. They are converted to the dtypes, sizes and strides that torch expects, so an entry need not repeat those
rules. It raises `Decline` for a case that it leaves to the library.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from xdsl.ir import Block

from kcompile.dialects import host, scatter, sizes
from kcompile.dialects.accesses import may_equal
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, TensorType
from kcompile.errors import CompileError, Line, message
from kcompile.nests.scalars import Place
from kcompile.ops.builder import Builder, Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Decline(Exception):
    """These arguments have no lowering."""


class Entry(NamedTuple):
    function: Callable[..., Any]
    probed: bool


TABLE: dict[str, Entry] = {}
"""By name and overload, as in "add.Tensor". The default overload is the bare name."""


def lowers(names: str, probed: bool = False, table: dict[str, Entry] = TABLE) -> Callable[[_Function], _Function]:
    """Enters a function for each of these overloads.

    Fake tensors miss some of eager's refusals, above all of dtypes. A `probed` op is first run on real tensors whose
    sizes are cut to 1, which suits an op whose other arguments do not depend on the sizes.
    """

    def enter(function: _Function) -> _Function:
        for name in names.split():
            assert name not in table, f"{name} has two entries"
            table[name] = Entry(function, probed)
        return function

    return enter


def decline_unless(condition: object) -> None:
    if not condition:
        raise Decline


def axis(dim: int, rank: int) -> int:
    """`dim`, counted from the front. A 0-dim tensor takes 0 and -1."""
    decline_unless(isinstance(dim, int) and -max(rank, 1) <= dim < max(rank, 1))
    return dim % max(rank, 1)


def axes(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """The dimensions that a reduction names: all of them if it names none."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({axis(dim, rank) for dim in listed}) if rank else []


class Call(Builder):
    """A builder for one call of an op, which knows the types of its results."""

    def __init__(
        self,
        block: Block,
        line: Place,
        name: str,
        types: Sequence[TensorType | None],
        binds: Collection[Size],
    ) -> None:
        first = next(type for type in types if type is not None)
        super().__init__(block, line, first.device)
        self.name, self.types = name, types
        self.dtype, self.shape = first.dtype, first.shape
        self.unbound = set(binds)

    def shape_of(self, result: int) -> tuple[Size, ...]:
        type = self.types[result]
        decline_unless(type)
        assert type is not None
        return type.shape

    def refuse(self, why: str) -> NoReturn:
        raise CompileError(message(f"{self.name}: {why}", Line(*self.line) if self.line else None))

    def expect(self, size: Size, relation: str, other: Size, why: str) -> None:
        """Refuses unless `size` is "eq" or "ge" `other`: now if that is known, else when the program runs."""
        if size == other or (relation == "ge" and sizes.non_negative(size - other)):
            return
        if not may_equal(size, other):
            self.refuse(why.format(size, other))
        self.require(size, relation, other, f"{self.name}: {why}")

    def measure(self, size: Size, count: Tensor | Size) -> None:
        """Makes `size` the value of `count`: by binding it if it is this call's own symbol, else by a check."""
        value = self.item(count) if isinstance(count, Tensor) else self.number("builtins.int", DType.I64, count)
        if size in self.unbound:
            self.unbound.remove(size)
            self.add(host.BindOp(value, size))
        else:
            self.require(value, "eq", size, f"{self.name}: the data gives a size of {{0}} where {{1}} is needed")

    def found_before(self, mask: Tensor) -> list[Tensor]:
        """The `positions` of this mask that earlier ops have taken."""
        ops = (use.operation for use in mask.value.uses)
        return [Tensor(op.result) for op in ops if isinstance(op, scatter.NonzeroOp) and op.parent is self.block]

    def positions(self, mask: Tensor, count: Size) -> Tensor:
        """Where, in row-major order, the mask is true. There are `count` such places."""
        for found in self.found_before(mask):
            if found.shape == (count,):
                return found
        self.measure(count, self.sum(mask))
        return Tensor(self.add(scatter.NonzeroOp.of(mask.value, self.tensor_type(DType.I64, [count])))[0])
