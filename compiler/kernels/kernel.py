"""`kcompile.kernel`: imperative loops over the elements of tensors.

The function is interpreted while tracing, over stand-ins. That gives a program, which is differentiated and batched as
autograd and `vmap` ask, and written out when the traced graph becomes IR.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from xdsl.ir import Block, SSAValue

from kcompile.dialects import sizes
from kcompile.dialects.types import DType, TensorType
from kcompile.kernels import formulas, tracing, values
from kcompile.kernels.launches import KernelInterpreter
from kcompile.kernels.matrices import Matrix
from kcompile.kernels.memory import Buffer, View
from kcompile.kernels.programs.reading import read_steps
from kcompile.kernels.programs.steps import Program
from kcompile.kernels.routines import Extents, Routine
from kcompile.kernels.rows import NeedsValues
from kcompile.kernels.values import Refusal, Scalar
from kcompile.nests import build
from kcompile.nests.scalars import at_line
from kcompile.passes.pipeline import compiling
from kcompile.trace import recorder
from kcompile.trace.blocks import Operands
from kcompile.trace.devices import shown
from kcompile.trace.graph import Meta, mapped


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compiles loops over the elements of tensors. The options are those of `compile`."""
    return functools.partial(kernel, **options) if function is None else _Kernel(function, options)


@dataclass(frozen=True)
class _Slot:
    """Stands for the tensor, symbolic number or result at this position."""

    position: int


@dataclass
class _Outcome:
    written: list[int]
    """The positions of the operands that the kernel changes."""
    program: Program
    """Its outputs are their new values, then the tensors that it makes."""
    result: Any
    """What it returns, with slots that count the operands first, and then the outputs."""


class _Kernel(tracing.LiftedFunction):
    def traced(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self.bind(args, kwargs)
        operands: list[Any] = []
        names: list[str] = []

        def slot(name: str, item: Any) -> Any:
            if not isinstance(item, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
                return item
            if not any(item is operand for operand in operands):
                operands.append(item)
                names.append(name)
            return _Slot(next(position for position, operand in enumerate(operands) if operand is item))

        for name, argument in bound.arguments.items():
            bound.arguments[name] = mapped(functools.partial(slot, name), argument)
        extents = Extents()
        with tracing.refusing_at(self.line):
            tensors = {position: x for position, x in enumerate(operands) if isinstance(x, Tensor)}
            self._check_operands(tensors)
            moved = dict(zip(tensors, tracing.on_one_device(list(tensors.values())), strict=True))
            given = [moved.get(position, operand) for position, operand in enumerate(operands)]
            outcome = self._interpret(bound, names, given, extents)
            self._check_overlap(tensors, outcome.written, names)

        routine = Routine(outcome.program, outcome.program, extents, self.line)
        given = [operand for operand in given if not isinstance(operand, torch.SymInt)]
        wanted = [torch.is_grad_enabled() and isinstance(x, Tensor) and recorder.requires_grad(x) for x in given]
        if any(wanted):
            with at_line(self.line):
                routine, given = routine.saving(wanted), Operands.private_copies(given)
        made = routine(*given)
        for position, value in zip(outcome.written, made, strict=False):
            operands[position].copy_(value)
        return mapped(
            lambda item: [*operands, *made][item.position] if isinstance(item, _Slot) else item, outcome.result
        )

    def _check_operands(self, tensors: dict[int, Tensor]) -> None:
        if not tensors:
            raise Refusal(f"{self.__name__} needs a tensor among its arguments, which says where it runs")
        for tensor in tensors.values():
            values.computed_as(formulas.dtype_of(tensor))

    def _check_overlap(self, tensors: dict[int, Tensor], written: list[int], names: list[str]) -> None:
        for position in written:
            for other, tensor in tensors.items():
                if other != position and tracing.may_overlap(tensors[position], tensor):
                    raise Refusal(
                        f"the kernel writes to {names[position]}, whose memory overlaps that of {names[other]}",
                        "Pass the very same tensor for both, or a clone.",
                    )

    def _interpret(
        self, bound: inspect.BoundArguments, names: list[str], given: list[Any], extents: Extents
    ) -> _Outcome:
        device = next(str(shown(x.device)) for x in given if isinstance(x, Tensor))
        as_values: set[object] = set()
        while True:
            interpreter = KernelInterpreter(Block(), device, as_values)
            try:
                return self._run(bound, names, interpreter, [_stand_in(x, interpreter.ir, extents) for x in given])
            except NeedsValues as needs:
                as_values.add(needs.args[0])

    def _run(
        self, bound: inspect.BoundArguments, names: list[str], interpreter: KernelInterpreter, operands: Sequence[Any]
    ) -> _Outcome:
        def inside(name: str, operand: Any) -> Any:
            if not isinstance(operand, SSAValue):
                return operand if values.is_number(operand) else values.of_size(operand)
            if isinstance(operand.type, TensorType):
                return View(interpreter.buffer(name, operand))
            number = build.host_number(operand)
            return Scalar(number, weak=number.dtype.is_float)

        given = [inside(name, operand) for name, operand in zip(names, operands, strict=True)]
        args, kwargs = mapped(lambda x: given[x.position] if isinstance(x, _Slot) else x, (bound.args, bound.kwargs))
        with at_line(self.line), compiling():
            result = interpreter.call_other(self.__wrapped__, list(args), kwargs)
            interpreter.commit()
            buffers = {item.buffer: position for position, item in enumerate(given) if isinstance(item, View)}
            written = {
                position: buffer for buffer, position in buffers.items() if buffer.value is not operands[position]
            }
            made = [buffer.value for buffer in written.values()]

            def outside(item: Any) -> Any:
                if values.is_number(item):
                    item = View(Buffer("a result", interpreter.cells([values.scalar(item).node])[0]))
                if isinstance(item, Matrix):
                    item = View(Buffer("a result", interpreter.stored(item)))
                if not isinstance(item, View):
                    return item
                if item.leading:
                    raise Refusal("a kernel returns whole tensors and numbers, not rows")
                if item.buffer not in buffers:
                    buffers[item.buffer] = len(operands) + len(made)
                    made.append(item.buffer.value)
                return _Slot(buffers[item.buffer])

            result = mapped(outside, result)
            steps = read_steps(interpreter.ir, interpreter.trips)
            return _Outcome(list(written), Program(interpreter.ir.args, steps, made), result)


def _stand_in(operand: Any, block: Block, extents: Extents) -> Any:
    """A size for a traced integer, and otherwise a new argument of the block."""
    if isinstance(operand, torch.SymInt):
        return extents.size(operand) if operand >= 0 else -extents.size(-operand)
    if isinstance(operand, Tensor):
        meta = Meta.of(operand)
        shape, order = [*map(extents.size, operand.shape)], meta.memory_order() or list(range(operand.dim()))
        strides = [sizes.product(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape))]
        type: Any = TensorType.of(formulas.dtype_of(operand), shape, str(meta.device), strides)
    else:
        type = (DType.F64 if isinstance(operand, torch.SymFloat) else DType.BOOL).scalar_type
    return block.insert_arg(type, len(block.args))
