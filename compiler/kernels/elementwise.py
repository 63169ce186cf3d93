"""`kcompile.elementwise`: a function of scalars, lifted over broadcast tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kcompile.dialects.types import DType
from kcompile.kernels import formulas, tracing, values
from kcompile.kernels.evaluation import evaluate
from kcompile.kernels.formulas import Formula, Subscript, Terms
from kcompile.kernels.statements import Interpreter
from kcompile.kernels.values import Refusal, Scalar
from kcompile.nests import build
from kcompile.nests.scalars import Carried


def elementwise(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Lifts a function of scalars over tensors, which broadcast. The options are those of `compile`."""
    return functools.partial(elementwise, **options) if function is None else _Elementwise(function, options)


class _Elementwise(tracing.LiftedFunction):
    def traced(self, *args: Any, **kwargs: Any) -> Any:
        bound = self.bind(args, kwargs)
        tensors = tracing.on_one_device([x for x in (*bound.args, *bound.kwargs.values()) if isinstance(x, Tensor)])
        if not tensors:
            return self.__wrapped__(*args, **kwargs)
        spread = iter(zip(tensors, torch.broadcast_tensors(*tensors), strict=True))
        shape = tuple(torch.broadcast_shapes(*(x.shape for x in tensors)))
        at = tuple(Subscript(Carried.new(DType.I64)) for _ in shape)
        has_wide_floats = any(x.dim() and x.is_floating_point() for x in tensors)
        terms, interpreter = Terms(), Interpreter()

        def element(argument: Any) -> Any:
            if not isinstance(argument, Tensor):
                return tuple(map(terms.number, argument)) if type(argument) in (tuple, list) else terms.number(argument)
            original, tensor = next(spread)
            is_weak = has_wide_floats and not original.dim() and original.is_floating_point()
            node = terms.element(tensor, at)
            return Scalar(build.cast(node, DType.F64), weak=True) if is_weak else Scalar(node)

        def lifted(value: Any, annotation: Any) -> Tensor:
            if not values.is_number(value):
                raise Refusal(f"{self.__name__} returns {values.describe(value)}, not a number or a tuple of numbers")
            result = _annotated(values.scalar(value), annotation, "the result")
            dtype = torch.int64 if annotation in (int, "int") else formulas.result_dtype(result, tensors)
            node = build.cast(result.node, values.computed_as(formulas.dtype_of(dtype)))
            indices = {subscript.node: (0, size) for subscript, size in zip(at, shape, strict=True)}
            formula = Formula(indices, terms.numbers, terms.accesses, interpreter.concluded(node), at, shape, self.line)
            return evaluate(formula, *terms.tensors).to(dtype)

        with tracing.refusing_at(self.line):
            for name, argument in bound.arguments.items():
                parameter = bound.signature.parameters[name]
                if parameter.kind is parameter.VAR_KEYWORD:
                    raise Refusal(f"**{name} is not available in scalar code")
                if parameter.kind is parameter.VAR_POSITIONAL:
                    bound.arguments[name] = tuple(map(element, argument))
                else:
                    bound.arguments[name] = _annotated(element(argument), parameter.annotation, name)
            result = interpreter.call_other(self.__wrapped__, list(bound.args), bound.kwargs)
            if isinstance(result, tuple):
                return tuple(lifted(item, None) for item in result)
            return lifted(result, bound.signature.return_annotation)


def _annotated(value: Any, annotation: Any, name: str) -> Any:
    if not isinstance(value, Scalar):
        return value
    if annotation in (float, "float"):
        return values.as_float(value)
    if annotation in (int, "int"):
        if values.is_float(value):
            raise Refusal(f"{name} is annotated as int, but is a float")
        return Scalar(values.integer(value, name))
    return value
