"""Turns each outermost loop of a kernel into a launch, trying the fastest form first:

1. a nest, if the iterations are independent but for accumulating, whether the loop says `prange` or not;
2. for a `prange`, a procedure whose iterations run in parallel;
3. a procedure that runs on one thread;
4. if there is a `prange` or work on whole tensors inside, a loop on the host around the launches of its body.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import i1, i64
from xdsl.ir import Block, Operation, SSAValue

from kcompile.dialects import host, primitives, sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, TensorType
from kcompile.kernels import paths, procedures, values
from kcompile.kernels.accumulators import Increment, increment
from kcompile.kernels.iterables import Range
from kcompile.kernels.memory import Buffer, Element, NeedsHost, Ordered, Retry, Unordered, stored_type
from kcompile.kernels.paths import Conflict, Key, Local, Path, Unset
from kcompile.kernels.programs.steps import new_symbol
from kcompile.kernels.rows import RowInterpreter
from kcompile.kernels.statements import Carrier
from kcompile.kernels.values import Refusal, Scalar
from kcompile.nests import build
from kcompile.nests.nest import Result, Update
from kcompile.nests.scalars import FALSE, TRUE, Carried, Node, Var
from kcompile.nests.writer import write_nest

_LOST = Conflict("is set by each iteration of a prange, so it has no value after the loop")


class _Dependent(Exception):
    """An iteration needs an earlier one. The argument says how."""


class _Accumulated(NamedTuple):
    """What an independent loop does to the variables from before it."""

    entry: Path
    variables: dict[Key, Any]
    steps: dict[Node, tuple[Node, Increment]]
    """For each placeholder in `variables`: its value before the loop, and what one iteration adds."""

    @property
    def increments(self) -> list[Increment]:
        return list(dict.fromkeys(step for _, step in self.steps.values()))

    def after(self, totals: Sequence[Node]) -> Path:
        """The path after the loop, given the total of each increment."""
        total = dict(zip(self.increments, totals, strict=True))

        def final(old: Node) -> Node:
            before, step = self.steps.get(old, (old, None))
            return build.apply(step.combiner, before, total[step]) if step else before

        finals = {key: paths.with_nodes(value, final) for key, value in self.variables.items()}
        return Path(self.entry.active, self.entry.variables | finals)


class KernelInterpreter(RowInterpreter):
    def __init__(self, block: Block, device: str, as_values: set[object]) -> None:
        super().__init__(block, device, as_values)
        self.trips: dict[Operation, Size] = {}
        """Of the loops on the host, where sizes tell."""

    def unrolls(self, steps: Range) -> bool:
        return self.launch is not None and not steps.parallel and super().unrolls(steps)

    @contextmanager
    def _undone_on(self, *errors: type[Exception]) -> Iterator[None]:
        """Leaves the interpreter as it was if one of these is raised."""
        returns = self.frames[-1].returns
        path, effects, copies, count = self.path.where(TRUE), self.effects, self.copies, len(returns)
        updates = self.launch.updates if isinstance(self.launch, Unordered) else []
        logged = len(updates)
        try:
            yield
        except errors:
            self.path, self.effects, self.copies = path, effects, copies
            del returns[count:], updates[logged:]
            raise

    @contextmanager
    def _launching(self, launch: Unordered | Ordered) -> Iterator[None]:
        self.launch = launch
        try:
            with self._undone_on(Retry, _Dependent, NeedsHost):
                yield
        finally:
            self.launch = None

    # ---- choosing

    def range_loop(self, node: ast.For, steps: Range, carrier: Carrier | None = None) -> None:
        def in_order(carrier: Carrier) -> None:
            super(KernelInterpreter, self).range_loop(node, steps, carrier)

        if self.launch is None:
            self._outermost_range(node, steps, in_order)
            return
        if steps.parallel and isinstance(self.launch, Ordered) and not self.launch.parallel:
            raise NeedsHost
        try:
            with self._undone_on(_Dependent):
                self._inner_independent(node, steps)
        except _Dependent:
            in_order(self._inner_carrier())

    def _outermost_range(self, node: ast.For, steps: Range, in_order: Callable[[Carrier], None]) -> None:
        self.commit()
        count = _count(steps)
        if count is None and steps.parallel:
            count = self._count_from_data(steps)
        if count == 0:
            return
        try:
            self._as_nest(node, steps, count)
        except (Retry, _Dependent):
            # Atomic sums come out in any order.
            if not steps.parallel or torch.are_deterministic_algorithms_enabled():
                leaves = any(isinstance(inner, ast.Break | ast.Return) for inner in ast.walk(node))
                self._in_order(in_order, None if leaves else count)
                return
            try:
                self._as_procedure(lambda launch: self._parallel_body(launch, node, steps, count))
            except _Dependent as dependent:
                raise Refusal(
                    f"the iterations of a prange must be independent, but {dependent.args[0]}",
                    "Use range, or accumulate with +=, *=, min or max and read the total after the loop.",
                ) from None

    def while_loop(self, node: ast.While, carrier: Carrier) -> None:
        if self.launch is None:
            self.commit()
            self._in_order(lambda outermost: super(KernelInterpreter, self).while_loop(node, outermost))
        else:
            super().while_loop(node, self._inner_carrier())

    def _inner_carrier(self) -> Carrier:
        return _Totalling() if self.independent else Carrier()

    def _in_order(self, run: Callable[[Carrier], None], trips: Size | None = None) -> None:
        try:
            self._as_procedure(lambda launch: run(_OnOneThread(self, launch)))
        except NeedsHost:
            run(_OnTheHost(self, trips))

    def _count_from_data(self, steps: Range) -> Size:
        start, stop, step = (values.integer(limit, "a limit") for limit in (steps.start, steps.stop, steps.step))
        count = build.select(self.path.active, build.apply("max", -build.apply("floordiv", start - stop, step), 0), 0)
        symbol = new_symbol()
        self.emit(host.BindOp(self.emit(host.ItemOp(self.cells([count])[0], i64))[0], symbol))
        return symbol

    # ---- independent loops

    def _independent(self, node: ast.For, steps: Range, loop: Var) -> _Accumulated:
        """Interprets the body once, for all iterations. `effects` are left as those of one iteration."""
        if not steps.parallel and not all(self.path.has(self.local(name)) for name in self.read_after(node)):
            raise _Dependent("what follows the loop needs its last iteration")
        entry, effects, carrier = self.path, self.effects, Carrier()
        updates = self.launch.updates if isinstance(self.launch, Unordered) else []
        logged = len(updates)

        def trial() -> Path:
            del updates[logged:]
            self.effects = effects
            self.assign(node.target, steps.at(self, Scalar(build.index(loop))))
            exits = self.iteration(node, lambda: self.block(node.body))
            if exits.breaks or exits.returns:
                raise _Dependent("break or return leaves the loop")
            if isinstance(self.launch, Unordered):
                self.launch.end_iteration(loop, entry.active)
            return self.path

        self.independent[loop] = steps.parallel
        try:
            carried, end = self.settle(entry, {}, carrier, trial)
        finally:
            del self.independent[loop]

        roots = [self.effects, *(root for _, _, update in updates[logged:] for root in update.roots)]
        observed, placeholders = frozenset().union(*(root.free for root in roots)), set(carrier.carried)
        accumulated = _Accumulated(entry, {}, {})
        for key, value in carried.items():
            olds, news = [item.node for item in paths.scalars_in(value)], paths.nodes_like(end[key], value)
            found = [increment(new, old, placeholders) for new, old in zip(news, olds, strict=True)]
            is_set_anew = all(new.free.isdisjoint(placeholders) for new in news) or isinstance(key, Unset)
            if observed.isdisjoint(olds) and olds and all(found):
                accumulated.variables[key] = value
                befores = paths.nodes_like(entry[key], value)
                accumulated.steps.update(zip(olds, zip(befores, filter(None, found), strict=True), strict=True))
            elif observed.isdisjoint(olds) and is_set_anew and steps.parallel and not isinstance(key, Element):
                accumulated.variables[key] = False if isinstance(key, Unset) else _LOST
            else:
                raise _Dependent(f"{_name(key)} carries a value from one to the next")
        return accumulated

    def _inner_independent(self, node: ast.For, steps: Range) -> None:
        launch, count, effects = self.launch, _count(steps), self.effects
        if count is None:
            raise _Dependent("its limits come from data")
        if count == 0:
            return
        loop = Var(count)
        progress = launch.accesses if isinstance(launch, Ordered) else len(launch.updates) if launch else 0
        accumulated = self._independent(node, steps, loop)
        if isinstance(launch, Ordered) and launch.accesses != progress:
            raise _Dependent("it reads or writes memory that changes")
        if self.effects is not effects:
            if isinstance(launch, Unordered) and len(launch.updates) != progress:
                launch.updates.append((None, "set", Update((*self.independent, loop), (), self.effects)))
                self.effects = effects
            else:
                self.effects = effects & build.fold("min", loop, self.effects)
        self.path = accumulated.after([build.fold(combiner, loop, term) for combiner, term in accumulated.increments])

    def _as_nest(self, node: ast.For, steps: Range, count: Size | None) -> None:
        if count is None:
            raise _Dependent("its limits come from data")
        launch, loop = Unordered(self), Var(count)
        with self._launching(launch):
            accumulated = self._independent(node, steps, loop)
            if self.effects is not TRUE:
                launch.updates.append((None, "set", Update((loop,), (), self.effects)))
            found = accumulated.increments
            totals = [
                Result(
                    self.cell_type(term.dtype),
                    [Update((loop,), (), term, accumulated.entry.active)],
                    combiner,
                    primitives.identity(combiner, term.dtype),
                )
                for combiner, term in found
            ]
            nest, buffers = launch.nest(totals)
        self.effects = TRUE
        results = self.emit(write_nest(nest))
        for buffer, value in zip(buffers, results, strict=False):
            buffer.value = value
        self.path = accumulated.after([build.read(cell, ()) for cell in results[len(buffers) :]])

    # ---- procedures

    def _as_procedure(self, run: Callable[[Ordered], None]) -> None:
        launch = Ordered(self)
        while True:
            launch.begin()
            try:
                with self._launching(launch):
                    return run(launch)
            except Retry:
                continue

    def run_procedure(self, launch: Ordered, loop: Var, kept: Sequence[Node]) -> list[SSAValue]:
        """Emits the launch. Gives, for each kept node, a tensor of its value in each iteration."""
        for node in kept:
            blank = self.filled(TensorType.of(node.dtype, (loop.extent,), self.device), build.constant(0, node.dtype))
            launch.keep(node, Buffer("a result", blank), (loop,))
        types = [stored_type(buffer) for buffer in launch.written]
        results = self.emit(procedures.write(loop, self.effects, types, [buffer.value for buffer in launch.written]))
        for buffer, value in zip(launch.written, results, strict=True):
            buffer.value = value
        self.effects = TRUE
        return list(results[len(results) - len(kept) :])

    def _parallel_body(self, launch: Ordered, node: ast.For, steps: Range, count: Any) -> None:
        loop = launch.parallel = Var(count)
        self.effects = procedures.after(TRUE, build.index(loop))
        accumulated = self._independent(node, steps, loop)
        found = accumulated.increments
        shares = self.run_procedure(launch, loop, [_where(accumulated.entry.active, step.term) for step in found])
        folds = [
            build.fold(step.combiner, loop, build.read(share, (loop,)))
            for step, share in zip(found, shares, strict=True)
        ]
        self.path = accumulated.after([build.read(cell, ()) for cell in self.cells(folds)] if folds else [])


def _where(condition: Node, value: Node) -> Node:
    """What is stored for a branch that is not taken gets a gradient of zero, which must not meet an infinite slope."""
    return build.select(condition, value, 0) if value.dtype.is_float else value


def _unless_skipped(active: Node, starts: list[Node], finals: Sequence[Node]) -> list[Node]:
    """The values after a loop whose variables went through `_where`."""
    pairs = zip(starts, finals, strict=True)
    return [build.select(active, final, start) if start.dtype.is_float else final for start, final in pairs]


def _name(key: Key) -> str:
    return key.name if isinstance(key, Local) else "an element"


def _count(steps: Range) -> Size | None:
    """How many iterations a range has, if that follows from sizes alone."""
    start, stop = (build.as_size(values.integer(limit, "a limit")) for limit in (steps.start, steps.stop))
    if start is None or stop is None or isinstance(steps.step, Scalar) or sizes.free(stop - start):
        return None
    distance = stop - start if steps.step > 0 else start - stop
    return sizes.maximum(sizes.ceil_divide(distance, abs(steps.step)), 0)


class _Totalling(Carrier):
    """Counts what it only accumulates from nothing, and adds that afterwards, so that a loop around it sees a total."""

    def finals(self, starts: list[Node], nexts: list[Node]) -> list[Node]:
        totals: dict[int, str] = {}
        for position, (old, new) in enumerate(zip(self.carried, nexts, strict=True)):
            step = increment(new, old, {old})
            is_continued = any(isinstance(each, Carried) for each in starts[position].free)
            others = [*nexts[:position], *nexts[position + 1 :]]
            if position and step and is_continued and not any(old in other.free for other in others):
                totals[position] = step.combiner
        blank = list(starts)
        for position, combiner in totals.items():
            dtype = starts[position].dtype
            blank[position] = build.constant(primitives.identity(combiner, dtype), dtype)
        finals = super().finals(blank, nexts)
        for position, combiner in totals.items():
            finals[position] = build.apply(combiner, starts[position], finals[position])
        return finals


class _OnOneThread(Carrier):
    """An outermost sequential loop is a launch of its own, and what it leaves is kept in tensors."""

    def __init__(self, interpreter: KernelInterpreter, launch: Ordered) -> None:
        self.interpreter, self.launch, self.loop = interpreter, launch, Var(1)
        self.active = interpreter.path.active
        if launch.written:
            interpreter.effects = procedures.after(TRUE, build.index(self.loop))

    def finals(self, starts: list[Node], nexts: list[Node]) -> list[Node]:
        interpreter, (_, *finals) = self.interpreter, super().finals(starts, nexts)
        finals = [_where(self.active, final) for final in finals]
        if not self.launch.written:
            return _unless_skipped(
                self.active, starts, [FALSE, *(build.read(cell, ()) for cell in interpreter.cells(finals))]
            )
        # The effects are among the final values, so keeping those runs every store.
        interpreter.effects = TRUE
        kept = interpreter.run_procedure(self.launch, self.loop, finals)
        return _unless_skipped(self.active, starts, [FALSE, *(build.read(cell, (0,)) for cell in kept)])


class _OnTheHost(Carrier):
    """The host repeats the launches of the body. The variables stay on the device, and only the condition is read."""

    IS_NODE = False

    def __init__(self, interpreter: KernelInterpreter, trips: Size | None) -> None:
        self.interpreter, self.outer, self.trips = interpreter, interpreter.ir, trips
        self.active = interpreter.path.active
        self.before = {buffer: buffer.value for buffer in interpreter.buffers}

    def begin(self) -> None:
        interpreter = self.interpreter
        if interpreter.ir is not self.outer:
            interpreter.ir.drop_all_references()
        interpreter.ir = Block(arg_types=[stored_type(buffer) for buffer in self.before])
        interpreter.buffers = list(self.before)
        for buffer, argument in zip(self.before, interpreter.ir.args, strict=True):
            buffer.value = argument

    def placeholder(self, dtype: DType) -> Node:
        body = self.interpreter.ir
        return build.read(body.insert_arg(self.interpreter.cell_type(dtype), len(body.args)), ())

    def inside(self, running: Node) -> Node:
        return TRUE

    def _cells_and_condition(self, nodes: list[Node]) -> tuple[Sequence[SSAValue], SSAValue]:
        cells = self.interpreter.cells(nodes)
        return cells, self.interpreter.emit(host.ItemOp(cells[0], i1))[0]

    def finals(self, starts: list[Node], nexts: list[Node]) -> list[Node]:
        interpreter, body = self.interpreter, self.interpreter.ir
        cells, goes_on = self._cells_and_condition(nexts)
        changed = []
        for (buffer, outside), argument in zip(self.before.items(), list(body.args), strict=False):
            if buffer.value is argument:
                argument.replace_all_uses_with(outside)
                body.erase_arg(argument)
                buffer.value = outside
            else:
                changed.append(buffer)
        interpreter.emit(host.YieldOp([goes_on, *(buffer.value for buffer in changed), *cells]))

        interpreter.ir, interpreter.buffers = self.outer, list(self.before)
        cells, enters = self._cells_and_condition([_where(self.active, start) for start in starts])
        loop = host.WhileOp(enters, [*(self.before[buffer] for buffer in changed), *cells], body)
        results = interpreter.emit(loop)
        if self.trips is not None:
            interpreter.trips[loop] = self.trips
        for buffer, value in zip(changed, results, strict=False):
            buffer.value = value
        return _unless_skipped(self.active, starts, [build.read(cell, ()) for cell in results[len(changed) :]])
