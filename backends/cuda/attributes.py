"""How a scheduled nest says what runs where. The schedule writes these attributes and the emitter reads them.

    loops.nest (set) : ... attributes {threads = 256, stores = ["plain"]} {
      loops.for %row < N attributes {team = 32} {
        %sum = loops.fold (add) %j < 512 : f32 attributes {lanes, vector = 4, unrolled} { ... }

An outermost `loops.for` is spread over the grid, each iteration going to a `team` of threads. All of them compute what
stands directly in it. A loop marked `lanes` is shared out among the team; any other loop is run whole by each thread.
Outside the outermost loops, the team is the block. A thread takes `vector` consecutive iterations at a time.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntegerAttr, StringAttr, UnitAttr, i64
from xdsl.ir import Attribute, Operation

from kcompile.dialects.types import DType

WARP = 32
BLOCK = 256


class Store(StrEnum):
    """How the updates of a result reach memory."""

    PLAIN = "plain"  # no two threads reach one element
    RACING = "racing"  # an overwriting scatter: one of the stores to an element wins
    ATOMIC = "atomic"
    SHARED = "shared"  # atomics on the block's copy in shared memory, which is combined in at the end
    TOTAL = "total"  # there is one element: threads accumulate in a register, and each block does one atomic


def copy_dtype(combiner: str, dtype: DType) -> DType:
    """The type of a copy in shared memory. Its elements each take many terms, which a sum in f32 would lose."""
    return DType.F64 if (combiner, dtype) == ("add", DType.F32) else dtype


@dataclass(frozen=True)
class LoopPlan:
    team: int = 1
    lanes: bool = False
    vector: int = 1
    unrolled: bool = False

    @classmethod
    def of(cls, op: Operation) -> LoopPlan:
        given = op.attributes
        return cls(
            _number(given.get("team"), 1), "lanes" in given, _number(given.get("vector"), 1), "unrolled" in given
        )

    def attach(self, op: Operation) -> None:
        op.attributes |= {
            name: IntegerAttr(n, i64) for name, n in (("team", self.team), ("vector", self.vector)) if n > 1
        }
        op.attributes |= {name: UnitAttr() for name, on in (("lanes", self.lanes), ("unrolled", self.unrolled)) if on}


@dataclass(frozen=True)
class KernelPlan:
    """`multiples` and `copies` are assumptions. A launch that breaks one runs the kernel without vectors or copies."""

    threads: int
    stores: list[Store]
    runs: list[int] = field(default_factory=list)  # results whose equal indices a warp combines before it stores
    copies: dict[int, int] = field(default_factory=dict)  # for each SHARED result, the most elements that it has
    multiples: dict[str, int] = field(default_factory=dict)  # a factor of each of these size symbols

    @classmethod
    def of(cls, op: Operation) -> KernelPlan:
        def items(name: str) -> tuple[Attribute, ...]:
            found = op.attributes.get(name)
            return found.data if isinstance(found, ArrayAttr) else ()

        stores = [Store(store.data) for store in items("stores") if isinstance(store, StringAttr)]
        shared = [target for target, store in enumerate(stores) if store is Store.SHARED]
        multiples = op.attributes.get("multiples")
        factors = multiples.data if isinstance(multiples, DictionaryAttr) else {}
        return cls(
            _number(op.attributes.get("threads"), BLOCK),
            stores,
            [_number(target, 0) for target in items("runs")],
            {target: _number(size, 0) for target, size in zip(shared, items("copies"), strict=True)},
            {name: _number(factor, 1) for name, factor in factors.items()},
        )

    def attach(self, op: Operation) -> None:
        op.attributes["threads"] = IntegerAttr(self.threads, i64)
        op.attributes["stores"] = ArrayAttr([StringAttr(store.value) for store in self.stores])
        for name, numbers in (("runs", self.runs), ("copies", list(self.copies.values()))):
            if numbers:
                op.attributes[name] = ArrayAttr([IntegerAttr(number, i64) for number in numbers])
        if self.multiples:
            op.attributes["multiples"] = DictionaryAttr(
                {name: IntegerAttr(n, i64) for name, n in self.multiples.items()}
            )


def _number(attribute: Attribute | None, default: int) -> int:
    return attribute.value.data if isinstance(attribute, IntegerAttr) else default
