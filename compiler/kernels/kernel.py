"""`kcompile.kernel`: imperative loops over the elements of tensors.

The function is interpreted twice: while tracing, over stand-ins, to learn what it writes and returns; and again when
the traced graph becomes IR.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from xdsl.ir import Block, SSAValue

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size, Symbol
from kcompile.dialects.types import DType, TensorType, type_of
from kcompile.kernels import formulas, tracing, values
from kcompile.kernels.launches import KernelInterpreter
from kcompile.kernels.memory import Buffer, View
from kcompile.kernels.values import Refusal, Scalar
from kcompile.nests import build
from kcompile.nests.scalars import at_line
from kcompile.passes.pipeline import compiling
from kcompile.trace import private, recorder
from kcompile.trace.graph import mapped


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
    values: list[SSAValue]
    """Their new values, then the tensors that it makes."""
    result: Any
    """What it returns, with slots that count the operands first, and then `values`."""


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
        run = functools.partial(self._run, bound, names)
        with tracing.refusing_at(self.line):
            tensors = {position: x for position, x in enumerate(operands) if isinstance(x, Tensor)}
            self._check_operands(tensors, names)
            moved = dict(zip(tensors, tracing.on_one_device(list(tensors.values())), strict=True))
            given = [moved.get(position, operand) for position, operand in enumerate(operands)]
            rehearsal = _Rehearsal()
            outcome = run(rehearsal.block, [rehearsal.stand_in(operand) for operand in given])
            self._check_overlap(tensors, outcome.written, names)

        types = [type_of(value) for value in outcome.values]
        made = tracing.generate(
            lambda block, _, imported: run(block, imported).values,
            (given,),
            [(getattr(torch, type.dtype.torch_name), [*map(rehearsal.traced, type.shape)]) for type in types],
            self.line,
            may_raise=True,
        )
        for position, value in zip(outcome.written, made, strict=False):
            operands[position].copy_(value)
        return mapped(
            lambda item: [*operands, *made][item.position] if isinstance(item, _Slot) else item, outcome.result
        )

    def _check_operands(self, tensors: dict[int, Tensor], names: list[str]) -> None:
        if not tensors:
            raise Refusal(f"{self.__name__} needs a tensor among its arguments, which says where it runs")
        for position, tensor in tensors.items():
            values.computed_as(formulas.dtype_of(tensor))
            if torch.is_grad_enabled() and recorder.requires_grad(tensor):
                raise Refusal(
                    f"{names[position]} requires a gradient, and a kernel has none",
                    "Pass it detached, or call under torch.no_grad(). elementwise and indexed have gradients.",
                )
            if private.is_transformed(tensor):
                raise Refusal(
                    f"{names[position]} is batched by vmap, which a kernel does not support", "Add a loop to it."
                )

    def _check_overlap(self, tensors: dict[int, Tensor], written: list[int], names: list[str]) -> None:
        for position in written:
            for other, tensor in tensors.items():
                if other != position and tracing.may_overlap(tensors[position], tensor):
                    raise Refusal(
                        f"the kernel writes to {names[position]}, whose memory overlaps that of {names[other]}",
                        "Pass the very same tensor for both, or a clone.",
                    )

    def _run(self, bound: inspect.BoundArguments, names: list[str], block: Block, operands: Sequence[Any]) -> _Outcome:
        device = next(x.type.device for x in operands if isinstance(getattr(x, "type", None), TensorType))
        interpreter = KernelInterpreter(block, device)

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
                if not isinstance(item, View):
                    return item
                if item.leading:
                    raise Refusal("a kernel returns whole tensors and numbers, not rows")
                if item.buffer not in buffers:
                    buffers[item.buffer] = len(operands) + len(made)
                    made.append(item.buffer.value)
                return _Slot(buffers[item.buffer])

            return _Outcome(list(written), made, mapped(outside, result))


class _Rehearsal:
    """Stand-ins for traced tensors and numbers, in a block that is thrown away."""

    def __init__(self) -> None:
        self.block = Block()
        self._symbols: dict[Symbol, Any] = {}

    def stand_in(self, operand: Any) -> Any:
        if isinstance(operand, torch.SymInt):
            return self._size(operand) if operand >= 0 else -self._size(-operand)
        if isinstance(operand, Tensor):
            type: Any = TensorType.of(
                formulas.dtype_of(operand), [*map(self._size, operand.shape)], str(operand.device)
            )
        else:
            type = (DType.F64 if isinstance(operand, torch.SymFloat) else DType.BOOL).scalar_type
        return self.block.insert_arg(type, len(self.block.args))

    def _size(self, size: Any) -> Size:
        if not tracing.is_dynamic(size):
            return int(size)
        known = (symbol for symbol, traced in self._symbols.items() if traced.node.expr == size.node.expr)
        symbol = next(known, Symbol(f"size{len(self._symbols)}"))
        self._symbols[symbol] = size
        return symbol

    def traced(self, size: Size) -> Any:
        def atom_value(atom: Any) -> Any:
            if isinstance(atom, Symbol):
                return self._symbols[atom]
            return _ON_TRACED_SIZES[atom.keyword](*map(self.traced, atom.operands))

        return sum(factor * math.prod(map(atom_value, atoms)) for atoms, factor in sizes.terms(size).items())


_ON_TRACED_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}
