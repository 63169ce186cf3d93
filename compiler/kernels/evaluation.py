"""A formula as a step of torch's autograd and of `vmap`.

The gradient of a formula with respect to one of its accesses is again a formula, whose target is that access. So
torch's autograd gets derivatives of any order, and each becomes a nest that fuses like any other.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kcompile.dialects.types import DType
from kcompile.kernels.derivatives import Tangents
from kcompile.kernels.formulas import Formula, Subscript
from kcompile.kernels.instances import record
from kcompile.kernels.slopes import Slope
from kcompile.nests import build
from kcompile.nests.scalars import Carried, Node, at_line


def evaluate(formula: Formula, *operands: Tensor) -> Tensor:
    """The formula's result, as a step of the function that is being traced."""
    return _Evaluate.apply(formula, *operands)


class _Evaluate(torch.autograd.Function):
    @staticmethod
    def forward(formula: Formula, *operands: Tensor) -> Tensor:
        return record(formula, operands, functools.partial(evaluate, formula))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.formula, *operands = inputs
        if ctx.formula.start is not None:
            # The start is overwritten next, and no derivative reads it.
            operands[ctx.formula.start] = output.new_empty(())
        ctx.save_for_backward(*operands)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        formula, operands = ctx.formula, list(ctx.saved_tensors)
        totals: list[Tensor | None] = [None] * len(operands)
        with at_line(formula.line):
            weighted, seed, further = _SEEDS[formula.combiner](replace(formula, start=None), operands, gradient)
            for element, access in formula.accesses.items():
                if ctx.needs_input_grad[1 + access.operand] and (tangent := _tangent(formula.value, element, seed)):
                    operand, total = operands[access.operand], totals[access.operand]
                    term = replace(
                        weighted,
                        value=tangent,
                        target=access.subscripts,
                        shape=tuple(operand.shape),
                        combiner="add",
                        mask=weighted.mask & access.mask,
                    )
                    share = evaluate(term, *operands, *further).to(operand.dtype)
                    totals[access.operand] = share if total is None else total + share
        if formula.start is not None:
            totals[formula.start] = gradient
        return None, *totals

    @staticmethod
    def vmap(info: Any, dimensions: tuple[int | None, ...], formula: Formula, *operands: Tensor) -> tuple[Tensor, int]:
        batch = Subscript(Carried.new(DType.I64))
        moved = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(operands, dimensions[1:], strict=True)]
        if formula.start is not None and dimensions[1 + formula.start] is None:
            moved[formula.start] = moved[formula.start].expand(info.batch_size, *formula.shape)
        accesses = {
            element: access._replace(subscripts=(batch, *access.subscripts))
            for element, access in formula.accesses.items()
            if dimensions[1 + access.operand] is not None
        }
        batched = replace(
            formula,
            indices={batch.node: (0, info.batch_size), **formula.indices},
            accesses={**formula.accesses, **accesses},
            target=(batch, *formula.target),
            shape=(info.batch_size, *formula.shape),
        )
        return evaluate(batched, *moved), 0


def _tangent(value: Node, element: Node, seed: Node) -> Node | None:
    """A tangent is linear in its seed, so seeding it with the result's gradient gives the element's."""
    slope = Tangents({element: {element: Slope(build.cast(seed, element.dtype))}})(value).get(element)
    return slope.or_zero if slope else None


# For each combiner: a formula that can read what it needs, the gradient of one `value`, and the further operands.
_Seeded = tuple[Formula, Node, list[Tensor]]


def _seed_of_sum(formula: Formula, operands: list[Tensor], gradient: Tensor) -> _Seeded:
    return *formula.reading(len(operands), formula.value.dtype), [gradient]


def _seed_of_extreme(formula: Formula, operands: list[Tensor], gradient: Tensor) -> _Seeded:
    """Ties share the gradient evenly, as in `amax`."""
    dtype, best = formula.value.dtype, evaluate(formula, *operands).detach()
    winners, extreme = formula.reading(len(operands), dtype)
    winners = replace(winners, mask=formula.mask & build.apply("eq", formula.value, extreme), combiner="add")
    count = evaluate(replace(winners, value=build.constant(1, dtype)), *operands, best)
    return *winners.reading(len(operands) + 1, dtype), [best, gradient / count.clamp(min=1)]


def _seed_of_product(formula: Formula, operands: list[Tensor], gradient: Tensor) -> _Seeded:
    """The product of the other factors, which cannot be had by dividing where one is zero."""
    value, dtype = formula.value, formula.value.dtype
    is_zero = build.apply("eq", value, 0)
    nonzeros = evaluate(replace(formula, value=build.select(is_zero, 1, value)), *operands)
    zeros = evaluate(replace(formula, value=build.cast(is_zero, dtype), combiner="add"), *operands)
    # This sum is zero, but its derivative is what makes the second derivatives right.
    vanishing = evaluate(replace(formula, value=build.select(is_zero, value, 0), combiner="add"), *operands)
    further = [gradient * nonzeros, zeros, vanishing]
    elements = []
    for position in range(len(further)):
        formula, element = formula.reading(len(operands) + position, dtype)
        elements.append(element)
    scaled, count, total = elements
    other_zeros = count - build.cast(is_zero, dtype)
    others = build.select(other_zeros < 1, 1, build.select(other_zeros < 2, total - build.select(is_zero, value, 0), 0))
    return formula, scaled / build.select(is_zero, 1, value) * others, further


_SEEDS = {"add": _seed_of_sum, "max": _seed_of_extreme, "min": _seed_of_extreme, "mul": _seed_of_product}
