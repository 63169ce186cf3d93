"""A kernel's entry point: its parameters, the size expressions over them, and its checks.

The parameters are those of `Kernel`: tensors, numbers, symbols. A kernel that can fail takes three more: a word that
the first thread to fail claims, the mailbox that this thread fills in, and the number of the kernel's first site.
Last come a multiplier and a shift for each size that the kernel divides by.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from kcompile.backend import Kernel
from kcompile.backends.cuda import alignment, ptx
from kcompile.backends.cuda.emit import atomics, interleaving
from kcompile.backends.cuda.emit.intrinsics import SHARED, Pointer, Thread, i32
from kcompile.backends.cuda.emit.line_table import LineTable
from kcompile.backends.llvm.function import Module, Value, constant, spell_type
from kcompile.dialects import scalars, sizes
from kcompile.dialects.sizes import Atom, Size, Symbol
from kcompile.dialects.tiles import TilesOp
from kcompile.dialects.types import DType, dtype_of
from kcompile.host.kernels import source_line
from kcompile.nests.scalars import Var


class Warp(NamedTuple):
    """Says that the lanes in `members`, the first of the warp, are here together, with consecutive values of `unit`."""

    members: Value
    unit: Size
    records: int  # the most vectors in a record that they move together


class Unit:
    """An LLVM module of kernels."""

    def __init__(self, has_libdevice: bool) -> None:
        self.module, self.lines, self.has_libdevice = Module(frozenset({"fma"})), LineTable(), has_libdevice
        self.annotations: list[str] = []

    def annotate(self, node: str) -> None:
        self.annotations.append(self.lines.node(node))

    def __str__(self) -> str:
        return f"{self.module}\n!nvvm.annotations = !{{{', '.join(self.annotations)}}}\n{self.lines}"


class Entry:
    """`multiples` are factors of symbols to rely on; None to rely on nothing, not even on the alignment of pointers."""

    def __init__(self, unit: Unit, kernel: Kernel, threads: int, multiples: Mapping[str, int] | None) -> None:
        self.unit, self.kernel, self.multiples = unit, kernel, multiples
        self.name = ptx.entry_name(kernel.name)
        self.code = code = Thread(unit.module, self.name, threads, unit.has_libdevice, self.reciprocal)
        self.subprogram = unit.lines.function(self.name)
        self.parameters: list[str] = []
        self.pointers = {
            tensor: self.pointer(dtype_of(tensor), is_written=position < len(kernel.launch.buffers))
            for position, tensor in enumerate(kernel.tensors)
        }
        self.numbers: dict[SSAValue, Value] = {
            number: code.cast(self.number(DType.F64 if dtype_of(number).is_float else DType.I64), dtype_of(number))
            for number in kernel.numbers
        }
        self.leaves: dict[Atom, Value] = {
            symbol: code.binary("udiv", self.number(DType.I64), self.factor(symbol)) for symbol in kernel.symbols
        }
        read = {op.operands[0] for op in kernel.op.walk() if isinstance(op, scalars.ReadOp)}
        self.in_place = {self.pointers[buffer] for buffer in kernel.launch.buffers if buffer in read}
        self.indices: dict[tuple[Value, Size], Var] = {}
        self.alignments: dict[Pointer, int] = {}  # in bytes, for the tensors that are accessed by vectors
        self.wholes: dict[Pointer, Pointer] = {}
        self.reciprocals: dict[Size, tuple[Value, Value]] = {}
        if kernel.sites:
            self.failure = [code.variable(start) for start in (i32(0), constant(0), constant(0))]
            self.claim, self.mailbox = (
                self.pointer(DType.I32, is_written=True),
                self.pointer(DType.I64, is_written=True),
            )
            self.first_site = self.number(DType.I64)

    def pointer(self, dtype: DType, is_written: bool) -> Pointer:
        """Tensors may overlap only if none of them is written, which is all that `noalias` asks.

        But it lets LLVM move accesses across a barrier, and in tiles a thread reads what others have written.
        """
        name = f"%p{len(self.parameters)}"
        promises = "noalias readonly " if not is_written else "" if isinstance(self.kernel.op, TilesOp) else "noalias "
        self.parameters.append(f"ptr addrspace(1) {promises}{name}")
        return Pointer(name, dtype)

    def number(self, dtype: DType) -> Value:
        name = f"%p{len(self.parameters)}"
        self.parameters.append(f"{spell_type(dtype)} {name}")
        return Value(name, dtype)

    def locate(self, op: Operation) -> None:
        self.code.annotation = self.unit.lines.annotation(self.subprogram, source_line(op))

    def finish(self) -> None:
        code = self.code
        if self.kernel.sites:
            self.report()
        code.finish("ret void")
        # LLVM 20 reads only the annotation, and later versions turn it into the attribute.
        self.unit.annotate(f'!{{ptr @{self.name}, !"maxntidx", i32 {code.threads}}}')
        # Without this, ptxas spills registers to fit more blocks on a multiprocessor.
        self.unit.annotate(f'!{{ptr @{self.name}, !"minctasm", i32 1}}')
        code.define(self.name, f"ptx_kernel void @{self.name}({', '.join(self.parameters)}) !dbg {self.subprogram}")

    # ---- Sizes ----

    def factor(self, symbol: Symbol) -> int:
        return self.multiples.get(symbol.name, 1) if self.multiples else 1

    def scaled(self, size: Size) -> Size:
        """Inside the kernel a symbol stands for its value over its factor, which shows the factor to the algebra."""
        if not self.multiples:
            return size
        return sizes.substitute(size, lambda atom: atom * self.factor(atom) if isinstance(atom, Symbol) else atom)

    def reciprocal(self, divisor: Size) -> tuple[Value, Value] | None:
        """The host works these out for a size that it knows, since a GPU has no instruction that divides integers."""
        if isinstance(divisor, int) or divisor.free or set(self.kernel.op.binds) & set(sizes.symbols([divisor])):
            return None

        def unscaled(symbol: Symbol) -> Size:
            return symbol // self.factor(symbol)

        if (divisor := sizes.substitute(divisor, unscaled)) not in self.reciprocals:
            self.reciprocals[divisor] = self.number(DType.I64), self.number(DType.I64)
        return self.reciprocals[divisor]

    def index(self, value: Value, extent: Size) -> Size:
        """An atom for a value that is not negative, and is below the extent wherever it is used."""
        if value.known is not None:
            return int(value.known)
        if (value, extent) not in self.indices:
            variable = self.indices[value, extent] = Var(extent)
            self.leaves[variable] = value
        return self.indices[value, extent]

    def size(self, size: Size) -> Value:
        def leaf(atom: Atom) -> Value:
            value = self.leaves[atom]
            return value if value.dtype is DType.I64 else self.code.convert("zext", value, DType.I64)

        return self.code.size(size, leaf)

    def part_of(self, whole: Pointer, offset: Size) -> Pointer:
        """For an offset that keeps the alignment of vectors."""
        self.wholes[part := self.code.element(whole, self.size(offset))] = whole
        return part

    def chunks(self, pointer: Pointer, base: Size, distances: set[int]) -> list[range]:
        """The accesses that reach these elements. Notes what they need of the pointer."""
        if self.multiples is None:
            return [range(distance, distance + 1) for distance in sorted(distances)]
        found = alignment.chunks(base, distances, pointer.dtype.itemsize)
        if (widest := max(map(len, found))) > 1 and pointer.space != SHARED:
            pointer = self.wholes.get(pointer, pointer)
            self.alignments[pointer] = max(self.alignments.get(pointer, 1), widest * pointer.dtype.itemsize)
        return found

    def records(
        self, pointer: Pointer, base: Size, chunks: Sequence[range], warp: Warp | None
    ) -> interleaving.Records | None:
        """How the warp accesses these chunks together, if it can. In place, an element must stay with its thread."""
        if (
            warp is None
            or pointer in self.in_place
            or not isinstance(warp.unit, Var)
            or sizes.free(base) != {warp.unit}
        ):
            return None
        if len(chunks) > warp.records or not interleaving.applies(
            chunks, sizes.slope(base, warp.unit), pointer.dtype.itemsize
        ):
            return None
        own = self.code.element(pointer, self.size(base + chunks[0].start))
        return interleaving.Records(self.code, warp.members, own, len(chunks), len(chunks[0]))

    # ---- Checks ----

    def stop_if_asked(self) -> None:
        """The host cannot reach a kernel that is running."""

    def fail_if(self, op: Operation, failed: Value, first: Value, second: Value) -> None:
        """The thread notes its first failure and goes on, since a trap would end CUDA for the whole process.

        Without a branch here, the loads on both sides of a check can be in flight together.
        """
        code, number = self.code, self.kernel.sites.index(op)
        if (noted := f"note {number} {failed} {first} {second}") in code.known:
            return
        code.known[noted] = ""
        is_first = code.all_of(failed, code.apply("eq", code.get(self.failure[0]), 0))
        for variable, value in zip(self.failure, (i32(number + 1), first, second), strict=True):
            code.set(variable, code.select(is_first, value, code.get(variable)))

    def report(self) -> None:
        code = self.code
        count, first, second = map(code.get, self.failure)
        with code.when(code.apply("ne", count, 0), is_rare=True):
            with code.when(code.apply("eq", atomics.modify(code, "xchg", self.claim, i32(1)), 0)):
                site = code.apply("add", self.first_site, code.cast(code.apply("sub", count, 1), DType.I64))
                for word, value in ((1, first), (2, second)):
                    code.store(code.element(self.mailbox, constant(word)), [value])
                code.do("fence seq_cst")  # the host may be looking, and takes the site to mean that the rest is there
                code.do(f"store volatile {site}, {self.mailbox}, align 8")
