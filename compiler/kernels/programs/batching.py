"""A program over a batch, for `vmap`."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from kcompile.dialects.sizes import Size
from kcompile.dialects.types import type_of
from kcompile.kernels.programs.steps import Program, Steps, placeholder, stacked


def batched(program: Program, has_batch: Sequence[bool], size: Size) -> Program:
    """The outputs, and the inputs that `has_batch` marks, gain a first dimension."""
    wide = {x: placeholder(stacked(type_of(x), size)) for x, has in zip(program.inputs, has_batch, strict=False) if has}
    steps = Steps()

    def one_sample(inner: Steps, sample: Size, stacks: Sequence[SSAValue]) -> list[SSAValue]:
        for value in filter(program.needs.__contains__, wide):
            inner.fetch(wide[value], sample, value)
        inner.add(*program.steps)
        return [inner.push(stack, sample, output) for stack, output in zip(stacks, program.outputs, strict=True)]

    outputs = steps.repeat(size, [steps.filled(stacked(type_of(x), size)) for x in program.outputs], one_sample)
    return Program([wide.get(x, x) for x in program.inputs], steps.steps, outputs)
