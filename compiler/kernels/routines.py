"""A program as a step of torch's autograd and of `vmap`.

Its gradient and its batched form are again programs, and so are steps of the same kind.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from xdsl.ir import Block, SSAValue

from kcompile.dialects import host, sizes
from kcompile.dialects.literals import Arguments
from kcompile.dialects.sizes import Size, Symbol
from kcompile.dialects.syntax import location
from kcompile.dialects.types import type_of
from kcompile.errors import CompileError, Line, message
from kcompile.kernels import tracing
from kcompile.kernels.adjoints.activity import Activity
from kcompile.kernels.adjoints.gradients import gradient, worth_keeping
from kcompile.kernels.programs import checkpoints
from kcompile.kernels.programs.batching import batched
from kcompile.kernels.programs.reading import opened
from kcompile.kernels.programs.steps import Program, Repeat, Steps, is_tensor, pruned
from kcompile.kernels.programs.writing import write_steps
from kcompile.nests.scalars import at_line
from kcompile.passes.pipeline import compiling
from kcompile.runtime.autograd import all_batched, batch_first
from kcompile.trace import recorder
from kcompile.trace.blocks import selected, spread

_ON_TRACED_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


class Extents:
    """The symbols that stand for the trace's sizes in a program."""

    def __init__(self) -> None:
        self.symbols: dict[Symbol, Any] = {}

    def size(self, size: Any) -> Size:
        if not tracing.is_dynamic(size):
            return int(size)
        known = (symbol for symbol, traced in self.symbols.items() if traced.node.expr == size.node.expr)
        symbol = next(known, Symbol(f"size{len(self.symbols)}"))
        self.symbols[symbol] = size
        return symbol

    def knows(self, size: Size) -> bool:
        return all(symbol in self.symbols for symbol in sizes.symbols([size]))

    def root(self, size: Size) -> Size:
        """Rounded down. Sizes have no roots, so it may be a new symbol."""
        if isinstance(size, int):
            return math.isqrt(size)
        return self.size(recorder.active().bound(torch.sym_int(torch.sym_sqrt(torch.sym_float(self.traced(size))))))

    def traced(self, size: Size) -> Any:
        def atom_value(atom: Any) -> Any:
            if isinstance(atom, Symbol):
                return self.symbols[atom]
            return _ON_TRACED_SIZES[atom.keyword](*map(self.traced, atom.operands))

        return sum(factor * math.prod(map(atom_value, atoms)) for atoms, factor in sizes.terms(size).items())


@dataclass(eq=False)
class Routine:
    """`program` is what it means, and `executed` what it runs: the same, but that it may give further outputs, saved
    for the gradient, or take further inputs, which it then need not compute. Neither of those has a derivative."""

    program: Program
    executed: Program
    extents: Extents
    line: Line | None
    is_derived: bool = False
    """Whether it is a gradient, which raises nothing that its kernel has not raised."""
    saved: Sequence[SSAValue] = ()
    """The further outputs, if the gradient has the same names for them."""
    in_order: bool = field(default_factory=torch.are_deterministic_algorithms_enabled)

    def __post_init__(self) -> None:
        self._gradients: dict[object, tuple[Program, list[SSAValue]]] = {}

    def __call__(self, *operands: Any) -> Sequence[Tensor]:
        return _Run.apply(self, *operands)[: len(self.program.outputs)]

    @functools.cached_property
    def _opened(self) -> Program:
        return self.program._replace(steps=list(map(opened, self.program.steps)))

    def varying(self, wanted: Sequence[bool]) -> list[bool]:
        """Which outputs depend on the inputs that are marked."""
        inputs, steps, outputs = self._opened
        return list(map(Activity(steps, selected(inputs, wanted), outputs).__contains__, outputs))

    def saving(self, wanted: Sequence[bool]) -> Routine:
        """The routine that also gives what its gradient would otherwise compute again: checkpoints, and the tensors
        between its launches."""
        if len(self.program.steps) == 1 and not isinstance(self.program.steps[0], Repeat):
            return self
        planned, steps = [], Steps()
        for step in self.program.steps:
            if isinstance(step, Repeat) and step.trips is not None and self.extents.knows(step.trips):
                room = checkpoints.room(step.variables, step.trips, self.extents.root(step.trips) + 1)
                step = replace(step, checkpoints=room)
                with at_line(step.line):
                    checkpoints.sweep(steps, step, room)
            else:
                steps.add(step)
            planned.append(step)
        routine = replace(self, program=self.program._replace(steps=planned))
        reverse, candidates = routine._derived(wanted, routine.varying(wanted))[0], worth_keeping(steps.steps)
        pruned(reverse.steps, live := set(reverse.outputs), set(candidates))
        routine.saved = [value for value in candidates if value in live]
        outputs = [*self.program.outputs, *routine.saved]
        routine.executed = Program(self.program.inputs, pruned(steps.steps, set(outputs)), outputs)
        return routine

    def _derived(self, wanted: Sequence[bool], given: Sequence[bool]) -> tuple[Program, list[SSAValue]]:
        key, program = (tuple(wanted), tuple(given)), self._opened
        if key not in self._gradients:
            inputs, outputs = selected(program.inputs, wanted), selected(program.outputs, given)
            self._gradients[key] = gradient(program, inputs, outputs, self.in_order, self.is_derived)
        return self._gradients[key]

    def gradient(self, wanted: Sequence[bool], given: Sequence[bool]) -> tuple[Routine, list[bool]]:
        """It takes the inputs, the `given` cotangents and what was saved. Also says which inputs have a gradient."""
        reverse, reached = self._derived(wanted, given)
        steps = pruned(reverse.steps, set(reverse.outputs), set(self.saved))
        executed = Program([*reverse.inputs, *self.saved], steps, reverse.outputs)
        routine = replace(self, program=reverse, executed=executed, is_derived=True, saved=())
        return routine, [value in reached for value in self.program.inputs]

    def batched(self, has_batch: Sequence[bool], size: Any) -> Routine:
        program, executed = (
            batched(each, has_batch, self.extents.size(size)) for each in (self.program, self.executed)
        )
        return replace(self, program=program, executed=executed, saved=())

    def record(self, operands: Sequence[Any]) -> list[Tensor]:
        """A gradient is given only what it needs, to any order, so that nothing else is kept for it."""
        executed, needs = self.executed, self.executed.needs
        needed = needs | {
            new for old, new in zip(self.program.inputs, executed.inputs, strict=False) if old in self.program.needs
        }
        taken = [not self.is_derived or value in needed for value in executed.inputs]
        if not any(isinstance(operand, Tensor) for operand in selected(operands, taken)):
            taken = [True] * len(taken)
        symbols = {
            symbol: size for symbol, size in self.extents.symbols.items() if symbol in needs or not self.is_derived
        }

        def lower(block: Block, types: object, imported: Sequence[Any], extents: Sequence[Size]) -> list[SSAValue]:
            known = dict(zip(selected(executed.inputs, taken), imported, strict=True))
            for value, number in known.items():
                if not isinstance(number, SSAValue):
                    constant = host.NumberOp(
                        f"builtins.{type(number).__name__}", Arguments((number,)), [], [value.type]
                    )
                    constant.location = location(self.line)
                    block.add_op(constant)
                    known[value] = constant.results[0]
            device = next(type_of(value).device for value in imported if is_tensor(value))
            with compiling():
                write_steps(executed.steps, block, known, dict(zip(symbols, extents, strict=True)), device)
            return [known[output] for output in executed.outputs]

        def again(given: Sequence[Any], _: object) -> Sequence[Tensor]:
            alone = executed._replace(inputs=selected(executed.inputs, taken))
            return replace(self, program=alone, executed=alone, saved=())(*given)

        types = map(type_of, executed.outputs)
        results = [(getattr(torch, type.dtype.torch_name), [*map(self.extents.traced, type.shape)]) for type in types]
        args = selected(operands, taken), list(symbols.values())
        return tracing.generate(lower, args, results, self.line, not self.is_derived, again)


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(routine: Routine, *operands: Any) -> tuple[Tensor, ...]:
        return tuple(routine.record(operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        routine, *operands = inputs
        operands = operands[: len(routine.program.inputs)]
        ctx.routine, ctx.count = routine, len(inputs)
        ctx.numbers = [None if isinstance(operand, Tensor) else operand for operand in operands]
        ctx.set_materialize_grads(False)
        if any(wanted := ctx.needs_input_grad[1 : 1 + len(operands)]):
            with compiling():
                varying = routine.varying(wanted)
            ctx.mark_non_differentiable(*(x for x, varies in itertools.zip_longest(output, varying) if not varies))
            tensors = [operand if isinstance(operand, Tensor) else None for operand in operands]
            ctx.save_for_backward(*tensors, *output[len(output) - len(routine.saved) :])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        routine, count = ctx.routine, len(ctx.numbers)
        given = [cotangent is not None for cotangent in cotangents[: len(routine.program.outputs)]]
        with compiling(), at_line(routine.line):
            reverse, reached = routine.gradient(ctx.needs_input_grad[1 : 1 + count], given)
            kept = ctx.saved_tensors
            operands = [number if tensor is None else tensor for tensor, number in zip(kept, ctx.numbers, strict=False)]
            found = reverse(*operands, *selected(cotangents, given), *kept[count:]) if any(reached) else []
        return None, *spread(found, reached), *[None] * (ctx.count - 1 - count)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        what = "forward-mode differentiation cannot pass through a kernel"
        raise CompileError(message(what, ctx.routine.line, ["Use reverse mode, such as jacrev in place of jacfwd."]))

    @staticmethod
    def vmap(info: Any, dimensions: tuple[int | None, ...], routine: Routine, *operands: Any) -> tuple[Any, ...]:
        moved, has_batch = batch_first(operands, dimensions[1:])
        with compiling(), at_line(routine.line):
            return all_batched(_Run.apply(routine.batched(has_batch, info.batch_size), *moved))
