"""Writes host ops as one LLVM function, which allocates, launches kernels, branches and loops.

The function has a `%record`, as `workspace` describes it. A check that fails puts its site and the values to show
there, and leaves the function. A tensor counts as one user of its block from its definition to its `host.free`, or to
the end of its region.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from kcompile.backend import Kernel
from kcompile.backends.cpu import launching
from kcompile.backends.cpu.emit import frame
from kcompile.backends.cpu.emit.intrinsics import Core
from kcompile.backends.cpu.native import workspace
from kcompile.backends.cpu.native.numbers import Numbers, Unsupported
from kcompile.backends.llvm.function import Value, constant, spell_type
from kcompile.dialects import host, launches, literals, sizes
from kcompile.dialects.sizes import Atom, Expr, Size, Symbol
from kcompile.dialects.types import DType, TensorType, dtype_of, type_of
from kcompile.errors import CompileError, message
from kcompile.failures import Site
from kcompile.host.kernels import source_line

_MOST_BYTES = 2.0**56  # More than any address space holds, and far from where 64 bits wrap around.
_LITERALS = {bool: DType.BOOL, int: DType.I64, float: DType.F64}


class Memory(NamedTuple):
    """Where a tensor's first element is, and the block that holds it: null if that is not the workspace's."""

    data: str
    block: str = "null"


class Check(NamedTuple):
    site: Site
    shown: tuple[DType, ...]


class Program:
    """`kernels` has the kernel of each launch, and the symbol of its code. `routines` stand in for library calls."""

    def __init__(
        self,
        code: Core,
        kernels: Mapping[launches.LaunchOp, tuple[Kernel, str]],
        routines: Mapping[str, Callable[[Program, host.CallOp], None]],
        from_outside: Callable[[Atom], Value] | None = None,
    ) -> None:
        """`from_outside` gives the value of a symbol that is not in `sizes`, and that no op has bound."""
        self.code, self.kernels, self.routines = code, kernels, routines
        self._from_outside = from_outside and functools.cache(from_outside)
        self.checks = [Check(Site("memory", "there is not enough memory for {0} more bytes", None), (DType.I64,))]
        """Site n is the check at n - 1."""
        self.values: dict[SSAValue, Any] = {}
        self.sizes: dict[Size, Value] = {}
        self.destinations: dict[SSAValue, str] = {}
        """Memory that an allocation takes in place of a block, unless the pointer is null."""
        self.failed = code.new_block("failed")
        self.failed.terminator = "ret void"
        self.threads = code.load(self.slot(workspace.THREADS), DType.I64)
        self._frames: dict[int, str] = {}

    # ---- failing

    def slot(self, number: int, record: str = "%record") -> str:
        return self.code.register(f"getelementptr i64, ptr {record}, i64 {number}")

    def fail_if(self, bad: Value, site: Site, *shown: Value) -> None:
        with self._leaving_if(bad):
            self.checks.append(Check(site, tuple(value.dtype for value in shown)))
            self._report(constant(len(self.checks)), shown)

    @contextlib.contextmanager
    def _leaving_if(self, bad: Value) -> Iterator[None]:
        code = self.code
        leaving, fine = code.new_block("leaving"), code.new_block("fine")
        code.branch(bad, leaving, fine, is_rare=True)
        code.block = leaving
        yield
        code.jump(self.failed)
        code.block = fine

    def _report(self, site: Value, shown: Sequence[Value]) -> None:
        self.code.store(site, self.slot(workspace.SITE))
        for number, value in enumerate(shown, workspace.SHOWN):
            self.code.store(self.widened(value), self.slot(number))

    def widened(self, number: Value) -> Value:
        return self.code.cast(number, DType.F64 if number.dtype.is_float else DType.I64)

    @property
    def record_slots(self) -> int:
        return workspace.SHOWN + max(len(check.shown) for check in self.checks)

    # ---- sizes

    def size(self, size: Size) -> Value:
        if size not in self.sizes:
            self.sizes[size] = self.code.size(size, self._symbol)
        return self.sizes[size]

    def _symbol(self, symbol: Atom) -> Value:
        return self._from_outside(symbol) if self._from_outside and symbol not in self.sizes else self.sizes[symbol]

    def bytes(self, size: Size) -> Value:
        """A count of bytes, or -1 if it is so large that it may have wrapped around."""
        code = self.code
        if isinstance(size, int):
            return constant(size if size < _MOST_BYTES else -1)
        bound = constant(0.0, DType.F64)
        for monomial, coefficient in size.terms.items():
            factors = [code.apply("abs", code.cast(self.size(atom), DType.F64)) for atom in monomial]
            term = functools.reduce(
                functools.partial(code.apply, "mul"), factors, constant(abs(coefficient), DType.F64)
            )
            bound = code.apply("add", bound, term)
        return code.apply("select", code.apply("lt", bound, _MOST_BYTES), self.size(size), -1)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Code that may not run, so that nothing after it can use the sizes that it works out."""
        outer = dict(self.sizes)
        yield
        self.sizes = outer

    # ---- memory

    def is_null(self, pointer: str) -> Value:
        return self.code.value(f"icmp eq ptr {pointer}, null", DType.BOOL)

    def allocate(self, size: Value) -> Memory:
        block = self.code.call("workspace.allocate", "ptr", ["ptr %record", size])
        fine = self.code.new_block("fine")
        self.code.branch(self.is_null(block), self.failed, fine, is_rare=True)
        self.code.block = fine
        return Memory(block, block)

    def define(self, tensor: SSAValue) -> Memory:
        """Gives the tensor new memory."""
        code, type = self.code, type_of(tensor)
        size = self.bytes(type.numel * type.dtype.itemsize)
        if (given := self.destinations.get(tensor)) is None:
            memory = self.allocate(size)
        else:
            cells = self.cells([tensor])
            self.put(cells, [Memory(given)])
            with code.when(self.is_null(given)):
                self.put(cells, [self.allocate(size)])
            (memory,) = self.take(cells)
        self.values[tensor] = memory
        return memory

    def count(self, memory: Any, change: int) -> None:
        if isinstance(memory, Memory) and memory.block != "null":
            self.code.call("workspace.count", "void", ["ptr %record", f"ptr {memory.block}", constant(change)])

    def copy(self, destination: str, source: str, size: Value) -> None:
        arguments = [f"ptr {destination}", f"ptr {source}", size, "i1 false"]
        self.code.call("llvm.memcpy.p0.p0.i64", "void", arguments)

    # ---- values that pass from one region to another

    def cells(self, values: Sequence[SSAValue]) -> list[Any]:
        code = self.code
        return [
            Memory(code.allocate("ptr", 8), code.allocate("ptr", 8))
            if isinstance(value.type, TensorType)
            else Value(code.allocate(spell_type(dtype_of(value)), 8), dtype_of(value))
            for value in values
        ]

    def put(self, cells: Sequence[Any], items: Sequence[Any]) -> None:
        for cell, item in zip(cells, items, strict=True):
            if isinstance(cell, Memory):
                for address, pointer in zip(cell, item, strict=True):
                    self.code.do(f"store ptr {pointer}, ptr {address}")
            else:
                self.code.do(f"store {item}, ptr {cell.ref}")

    def take(self, cells: Sequence[Any]) -> list[Any]:
        code = self.code
        return [
            Memory(*(code.register(f"load ptr, ptr {address}") for address in cell))
            if isinstance(cell, Memory)
            else code.value(f"load {cell.type}, ptr {cell.ref}", cell.dtype)
            for cell in cells
        ]

    def block(self, block: Block) -> list[Any]:
        """Returns what the block yields, each as one more user of its memory."""
        *ops, terminator = block.ops
        held: dict[SSAValue, None] = dict.fromkeys(block.args)
        for op in ops:
            self.op(op)
            held |= dict.fromkeys(op.results)
            for freed in op.operands if isinstance(op, launches.FreeOp) else ():
                del held[freed]
        for value in terminator.operands:
            if value in held:
                del held[value]
            else:
                self.count(self.values[value], 1)
        for value in held:
            self.count(self.values.get(value), -1)
        return [self.values[value] for value in terminator.operands]

    # ---- launching

    def frame(self, threads: Value, scratch: Memory, arguments: Sequence[object]) -> str:
        """The block that a kernel takes. Each argument prints as a type of 8 bytes and a value."""
        header: list[object] = [constant(0)] * frame.HEADER
        header[frame.THREADS], header[frame.SCRATCH] = threads, f"ptr {scratch.data}"
        room = sizes.power_of_two(frame.HEADER + len(arguments))
        if room not in self._frames:
            self._frames[room] = self.code.allocate(f"[{room} x i64]")
        for number, item in enumerate([*header, *arguments]):
            self.code.do(f"store {item}, ptr {self.slot(number, self._frames[room])}")
        return self._frames[room]

    @contextlib.contextmanager
    def team(self, most: Size, scratch: Size) -> Iterator[tuple[Value, Memory]]:
        """The threads for a launch, and its scratch memory, in whose size `launching.TEAM` stands for their number."""
        code, memory = self.code, Memory("null")
        threads = constant(1) if most == 1 else code.apply("max", code.apply("min", self.threads, self.size(most)), 1)
        if scratch != 0:
            with self.scope():
                self.sizes[launching.TEAM] = threads
                memory = self.allocate(self.bytes(scratch))
        yield threads, memory
        self.count(memory, -1)

    @functools.singledispatchmethod
    def op(self, op: Operation) -> None:
        assert isinstance(op, launches.CheckOp | launches.WaitOp), f"{op.name} cannot stand in a host program"

    @op.register
    def _(self, op: launches.LaunchOp) -> None:
        code, (kernel, symbol) = self.code, self.kernels[op]
        arguments = [
            *(f"ptr {self.values[tensor].data}" for tensor in kernel.tensors),
            *(self.widened(self.values[number]) for number in kernel.numbers),
            *map(self.size, kernel.symbols),
        ]
        with self.team(*launching.needs(kernel)) as (threads, scratch):
            block = self.frame(threads, scratch, arguments)
            site = Value(code.call(symbol, "i64", [f"ptr {block}"]), DType.I64)
        if faults := kernel.faults():
            with self._leaving_if(code.apply("ne", site, 0)):
                shown = [code.load(self.slot(number, block), DType.I64) for number in (frame.FIRST, frame.SECOND)]
                self._report(code.apply("add", site, len(self.checks)), shown)
            self.checks += [Check(fault, (DType.I64, DType.I64)) for fault in faults]

    @op.register
    def _(self, op: host.CallOp) -> None:
        self.routines[op.callee.data](self, op)

    @op.register
    def _(self, op: launches.AllocOp) -> None:
        self.define(op.result)

    @op.register
    def _(self, op: launches.FreeOp) -> None:
        for tensor in op.operands:
            self.count(self.values[tensor], -1)

    @op.register
    def _(self, op: launches.ViewOp) -> None:
        base = self.values[op.base]
        self.count(base, 1)
        self.values[op.result] = Memory(
            self.code.element(base.data, dtype_of(op.base), self.size(op.offset)), base.block
        )

    # ---- numbers

    @op.register
    def _(self, op: host.NumberOp) -> None:
        def operand(item: Any) -> Value:
            if isinstance(item, literals.Operand):
                return self.values[op.operands[item.position]]
            if isinstance(item, Expr):
                return self.size(item)
            if type(item) not in _LITERALS or type(item) is int and not -(2**63) <= item < 2**63:
                raise Unsupported
            return constant(item, _LITERALS[type(item)])

        line, (result,) = source_line(op), op.results
        numbers = Numbers(self.code, lambda bad, text: self.fail_if(bad, Site("value", text, line)))
        try:
            if op.arguments.data.keywords:
                raise Unsupported
            operands = list(map(operand, op.arguments.data.positional))
            self.values[result] = numbers.call(op.callee.data, operands, dtype_of(result))
        except Unsupported:
            what = f"this use of {op.callee.data} on a Python number needs Python, so it cannot be exported"
            raise CompileError(message(what, line, ["Compute it on a tensor."])) from None

    @op.register
    def _(self, op: host.ItemOp) -> None:
        element = self.code.load(self.values[op.tensor].data, dtype_of(op.tensor))
        numbers = Numbers(self.code, lambda bad, text: self.fail_if(bad, Site("value", text, source_line(op))))
        self.values[op.result] = numbers.converted(self.widened(element), dtype_of(op.result))

    @op.register
    def _(self, op: host.BindOp) -> None:
        value = self.sizes[op.symbol] = self.values[op.value]
        self.fail_if(
            self.code.apply("lt", value, 0), Site("value", "a size cannot be negative: {0}", source_line(op)), value
        )

    @op.register
    def _(self, op: host.RequireOp) -> None:
        site, shown = Site(op.error.data, op.message.data, source_line(op)), map(self.values.__getitem__, op.shown)
        self.fail_if(self.code.apply("not", self.values[op.condition]), site, *shown)

    # ---- control flow

    @op.register
    def _(self, op: host.IfOp) -> None:
        """A size that the arms give the results leaves through a cell, as the results do."""
        code, cells = self.code, self.cells(op.results)
        places: dict[Atom, tuple[int, int]] = {}
        for position, result in enumerate(op.results):
            for dim, size in enumerate(result.type.shape if isinstance(result.type, TensorType) else ()):
                if isinstance(size, Symbol) and size not in self.sizes:
                    places.setdefault(size, (position, dim))
        size_cells = [Value(code.allocate("i64", 8), DType.I64) for _ in places]
        arms, after = [code.new_block("arm"), code.new_block("arm")], code.new_block("after")
        code.branch(self.values[op.condition], arms[0], arms[1])
        for code.block, region in zip(arms, op.regions, strict=True):
            with self.scope():
                self.put(cells, self.block(region.block))
                yielded = host.yielded(region)
                self.put(size_cells, [self.size(type_of(yielded[at]).shape[dim]) for at, dim in places.values()])
            code.jump(after)
        code.block = after
        self.values.update(zip(op.results, self.take(cells), strict=True))
        self.sizes.update(zip(places, self.take(size_cells), strict=True))

    @op.register
    def _(self, op: host.WhileOp) -> None:
        starts = [self.values[value] for value in op.operands]
        for start in starts:
            self.count(start, 1)
        self.values.update(zip(op.results, self.loop(op, starts)[1:], strict=True))

    def loop(self, op: host.WhileOp, starts: Sequence[Any], may_go_on: Callable[..., Value] | None = None) -> list[Any]:
        """From the first condition and values to the last. `may_go_on` can end the loop while its condition holds."""
        code, cells = self.code, self.cells(op.operands)
        self.put(cells, starts)
        with code.when(starts[0]), code.repeat() as again, self.scope():
            self.values.update(zip(op.body.block.args, self.take(cells[1:]), strict=True))
            self.put(cells, following := self.block(op.body.block))
            again.append(code.all_of(following[0], may_go_on(following)) if may_go_on else following[0])
        return self.take(cells)
