"""What a profile says about a launch or a library call besides its time, as plain values that the disk cache keeps.

Work is counted from a kernel's loops, as expressions in the symbols of its launch, which are named `n0`, `n1` and so
on. It is an estimate: masks are not looked at, and the body of a `while` counts once.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from kcompile.dialects import host, launches, loops, scalars, sizes
from kcompile.dialects.primitives import PRIMITIVES
from kcompile.dialects.queries import walk
from kcompile.dialects.sizes import Size
from kcompile.dialects.syntax import module_of
from kcompile.dialects.tiles import ProductOp, TilesOp
from kcompile.dialects.types import TensorType, dtype_of, type_of
from kcompile.host.kernels import Kernel, source_lines

_Around = tuple[tuple[Any, Size], ...]  # the loops around an op: each one's variable, and its number of iterations
_ARITHMETIC = -1  # stands beside the positions of a kernel's tensors


def of_call(op: host.CallOp) -> tuple[Any, ...]:
    return "library", op.callee.data, list(map(tuple, source_lines([op]))), _modules([op])


def of_kernel(kernel: Kernel) -> tuple[Any, ...]:
    """The arguments of `runtime.probes.Probe`."""
    counter = _Counter(kernel)
    for region in kernel.op.regions:
        counter.block(region.block, ())
    filled = [at for at, init in enumerate(kernel.op.inits) if isinstance(init, bool | int | float)]
    counts = {at: counter.spelled(terms) for at, terms in counter.counts.items() if at not in filled}
    accesses = [counts.get(at) for at in range(len(kernel.tensors))]
    working = (op for op in walk(kernel.op) if isinstance(op, scalars.AccessOp | scalars.ApplyOp | ProductOp))
    lines, modules = list(map(tuple, kernel.lines)), _modules(working) or _modules([kernel.op])
    return "kernel", kernel.name, lines, modules, len(kernel.symbols), counts.get(_ARITHMETIC, "0"), accesses


def _modules(ops: Iterable[Operation]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(module_of, ops))))


class _Counter:
    def __init__(self, kernel: Kernel) -> None:
        self.op = kernel.op
        self.positions = {tensor: at for at, tensor in enumerate(kernel.tensors)}
        self.counts: dict[int, dict[tuple[Size, ...], int]] = collections.defaultdict(collections.Counter)
        self.names: dict[Any, str] = {symbol: f"n{at}" for at, symbol in enumerate(kernel.symbols)}
        if isinstance(self.op, TilesOp):  # as if one tile held all the rows
            self.names |= {self.op.start: "0", self.op.rows: f"({sizes.spell(self.op.extent, self.names.__getitem__)})"}

    def spelled(self, terms: dict[tuple[Size, ...], int]) -> str:
        def product(factors: tuple[Size, ...]) -> str:
            return "".join(f" * max({sizes.spell(size, self.names.__getitem__)}, 0)" for size in factors)

        return f"sum([{', '.join(f'{count}{product(factors)}' for factors, count in terms.items())}])"

    def block(self, block: Block, around: _Around) -> None:
        factors = tuple(trips for _, trips in around)
        for op in block.ops:
            if isinstance(op, scalars.ApplyOp):
                self.counts[_ARITHMETIC][factors] += PRIMITIVES[op.function.data].cost * dtype_of(op.result).is_float
            elif isinstance(op, ProductOp):
                self.counts[_ARITHMETIC][(*type_of(op.left).shape, type_of(op.right).shape[1])] += 1
                for operand in op.operands:
                    self.access(operand, type_of(operand).shape)
            elif isinstance(op, loops.ResultAccessOp):
                if op.kernel is self.op:
                    self.counts[op.target.data][factors] += 1
            elif isinstance(op, scalars.ReadOp):
                self.access(op.operands[0], factors)
            for region in op.regions:
                self.block(region.block, _inside(op, around) if isinstance(op, loops.LoopOp) else around)

    def access(self, tensor: SSAValue, factors: tuple[Size, ...]) -> None:
        """A tensor that is local to a tile is not in memory."""
        while tensor not in self.positions and isinstance(tensor.owner, launches.ViewOp):
            tensor = tensor.owner.base
        if tensor in self.positions:
            self.counts[self.positions[tensor]][factors] += 1


def _inside(loop: loops.LoopOp, around: _Around) -> _Around:
    """A loop between limits from data, as over a node's edges, shares its extent among the loops that choose them."""
    start, stop = loop.limits
    if not scalars.slots([stop - start]):
        return *around, (loop.variable, stop - start)
    sources = set(_sources(loop.operands))
    if any(isinstance(value.owner, scalars.BoundOp) for value in sources):
        around = tuple(pair for pair in around if pair[0] not in sources)
    return *around, (loop.variable, loop.extent)


def _sources(values: Iterable[SSAValue]) -> Iterator[SSAValue]:
    seen, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            yield value
            if isinstance(value.owner, Operation) and not isinstance(value.type, TensorType):
                pending += value.owner.operands
