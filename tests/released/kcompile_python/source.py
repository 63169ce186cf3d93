"""Writes a kernel as a Python function. It returns None, or the exception of the check that failed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

from xdsl.ir import Block, Operation, SSAValue

from kcompile.dialects import loops, primitives, procedures, scalars, sizes
from kcompile.dialects.sizes import Size, Slot
from kcompile.dialects.syntax import Number
from kcompile.dialects.types import DType, dtype_of
from kcompile.host.kernels import Kernel


def source_of(kernel: Kernel) -> str:
    writer = _Writer(kernel)
    with writer.indented(f"def {kernel.name}({writer.listed([*kernel.tensors, *kernel.numbers, *kernel.symbols])}):"):
        for number in kernel.numbers:
            writer.assign(number, f"cast({writer.name(number)}, '{dtype_of(number)}')")
        writer.op(kernel.op)
        writer.line("return None")
    return "\n".join(writer.lines) + "\n"


def _constant(value: Number, dtype: DType) -> str:
    return f"cast({f'float({str(value)!r})' if isinstance(value, float) else value}, '{dtype}')"


def _accumulator(dtype: DType) -> DType:
    """One running f32 sum would be less accurate than eager's."""
    return DType.F64 if dtype.is_float else dtype


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.depth = 0
        self.names: dict[object, str] = {}
        self.destinations = [self.name(buffer) for buffer in kernel.launch.buffers]

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self.depth += 1
        length = len(self.lines)
        yield
        if len(self.lines) == length:
            self.line("pass")
        self.depth -= 1

    def name(self, value: object) -> str:
        return self.names.setdefault(value, f"v{len(self.names)}")

    def listed(self, values: Iterable[object]) -> str:
        return ", ".join(map(self.name, values))

    def assign(self, value: object, expression: str) -> None:
        self.line(f"{self.name(value)} = {expression}")

    def size(self, op: scalars.IndexedOp, size: Size) -> str:
        return sizes.spell(size, lambda atom: self.name(op.indices[atom.position] if isinstance(atom, Slot) else atom))

    def element(self, array: str, op: scalars.AccessOp) -> str:
        return f"{array}[{', '.join(self.size(op, at) for at in op.sizes) or '()'}]"

    def masked(self, op: scalars.IndexedOp, otherwise: str | None = None) -> contextlib.AbstractContextManager[None]:
        if op.mask is None:
            return contextlib.nullcontext()
        if otherwise:
            self.assign(op.results[0], otherwise)
        return self.indented(f"if {self.name(op.mask)}:")

    def fail_if(self, condition: str, op: Operation, first: str, second: str) -> None:
        self.line(f"if {condition}: return faults[{self.kernel.sites.index(op)}]({first}, {second})")

    def block(self, block: Block) -> None:
        for op in block.ops:
            self.op(op)

    @functools.singledispatchmethod
    def op(self, op: Operation) -> None:
        assert isinstance(op, loops.YieldOp), f"the Python backend cannot run {op.name}"

    # ---- Kernels ----

    @op.register
    def _(self, op: loops.NestOp) -> None:
        widened = {}
        for target, (buffer, init) in enumerate(zip(self.kernel.launch.buffers, op.inits, strict=True)):
            if isinstance(init, int | float):
                self.line(f"{self.name(buffer)}[...] = {_constant(init, dtype_of(buffer))}")
            if dtype_of(buffer) is DType.F32 and op.combiners.data[target].data == "add":
                widened[buffer] = self.destinations[target] = f"sums{target}"
                self.line(f"sums{target} = {self.name(buffer)}.astype(np.float64)")
        self.block(op.body.block)
        for buffer, sums in widened.items():
            self.line(f"{self.name(buffer)}[...] = {sums}")

    @op.register
    def _(self, op: procedures.ProcedureOp) -> None:
        self.block(op.body.block)

    @op.register
    def _(self, op: loops.GroupOp) -> None:
        self.line(f"bad = group({self.name(op.keys)}, {op.mode.data == 'wrap'}, {', '.join(self.destinations)})")
        self.fail_if("bad is not None", op, "bad", f"len({self.destinations[0]}) - 1")

    # ---- Loops ----

    def loop(self, op: loops.LoopOp) -> contextlib.AbstractContextManager[None]:
        limits = ", ".join(self.size(op, limit) for limit in op.limits)
        return self.indented(f"for {self.name(op.variable)} in range({limits}):")

    def start_total(self, result: SSAValue, combiner: str) -> None:
        dtype = _accumulator(dtype_of(result))
        self.assign((result, "total"), _constant(primitives.identity(combiner, dtype), dtype))

    def take_in(self, result: SSAValue, combiner: str, value: SSAValue) -> None:
        self.assign((result, "total"), f"FUNCTIONS['{combiner}']({self.listed([(result, 'total'), value])})")

    def read_total(self, result: SSAValue) -> None:
        self.assign(result, f"cast({self.name((result, 'total'))}, '{dtype_of(result)}')")

    @op.register
    def _(self, op: loops.ForOp) -> None:
        for scan in op.body.block.ops:
            if isinstance(scan, loops.ScanOp):
                self.start_total(scan.result, scan.combiner.data)
        with self.loop(op):
            self.block(op.body.block)

    @op.register
    def _(self, op: loops.ScanOp) -> None:
        self.take_in(op.result, op.combiner.data, op.value)
        self.read_total(op.result)

    @op.register
    def _(self, op: loops.FoldOp) -> None:
        for result, combiner in zip(op.results, op.combiners, strict=True):
            self.start_total(result, combiner.data)
        with self.loop(op):
            self.block(op.body.block)
            for result, combiner, value in zip(op.results, op.combiners, op.yielded, strict=True):
                self.take_in(result, combiner.data, value)
        for result in op.results:
            self.read_total(result)

    @op.register
    def _(self, op: loops.WhileOp) -> None:
        block = op.body.block
        assert block.last_op is not None
        condition, *nexts = block.last_op.operands
        self.line(f"[{self.listed(block.args)}] = [{self.listed(op.operands)}]")
        with self.indented("while True:"):
            self.block(block)
            self.line(f"if not {self.name(condition)}: break")
            self.line(f"[{self.listed(block.args)}] = [{self.listed(nexts)}]")
        self.line(f"[{self.listed(op.results)}] = [{self.listed(block.args)}]")

    # ---- Memory ----

    @op.register
    def _(self, op: scalars.ReadOp | procedures.LoadOp) -> None:
        array = self.name(op.operands[0]) if isinstance(op, scalars.ReadOp) else self.destinations[op.target.data]
        with self.masked(op, otherwise=f"{array}.dtype.type()"):
            self.assign(op.result, self.element(array, op))

    @op.register
    def _(self, op: loops.UpdateOp | procedures.StoreOp) -> None:
        combiner = op.combiner if isinstance(op, loops.UpdateOp) else op.combiner.data
        element, value = self.element(self.destinations[op.target.data], op), self.name(op.value)
        total = value if combiner == "set" else f"combine('{combiner}', {element}, {value}, '{op.accessed.dtype}')"
        with self.masked(op):
            self.line(f"{element} = {total}")

    # ---- Scalars ----

    @op.register
    def _(self, op: scalars.BoundOp) -> None:
        given, index, size = self.name(op.operands[0]), self.name(op.result), self.size(op, op.size)
        forms = {
            "wrap": f"int({given}) + ({size} if {given} < 0 else 0)",
            "clamp": f"max(min(int({given}), {size} - 1), 0)",
        }
        with self.masked(op, otherwise="0"):
            self.assign(op.result, forms.get(op.mode.data, f"int({given})"))
            if op.mode.data in scalars.RAISING_MODES:
                self.fail_if(f"not 0 <= {index} < {size}", op, given, size)

    @op.register
    def _(self, op: scalars.CheckOp) -> None:
        self.fail_if(f"not {self.name(op.holds)}", op, self.name(op.first), self.name(op.second))
        self.assign(op.result, self.name(op.value))

    @op.register
    def _(self, op: scalars.ConstantOp) -> None:
        self.assign(op.result, _constant(op.value.data, dtype_of(op.result)))

    @op.register
    def _(self, op: scalars.IndexOp) -> None:
        self.assign(op.result, f"np.int64({self.size(op, op.sizes[0])})")

    @op.register
    def _(self, op: scalars.NonNegativeOp) -> None:
        self.assign(op.result, f"np.bool_({self.size(op, op.sizes[0])} >= 0)")

    @op.register
    def _(self, op: scalars.ApplyOp) -> None:
        operands, dtype = self.listed(op.operands), dtype_of(op.result)
        forms = {"cast": f"cast({operands}, '{dtype}')", "bitcast": f"{operands}.view(TYPES['{dtype}'])"}
        self.assign(op.result, forms.get(op.function.data, f"FUNCTIONS['{op.function.data}']({operands})"))
