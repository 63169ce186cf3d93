"""A program over a batch, for `vmap`. Nests gain a loop, and any other program runs once for each sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from kcompile.dialects import loops
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import type_of
from kcompile.kernels.programs.steps import Launch, Program, Step, Steps, Verbatim, placeholder, stacked
from kcompile.nests import build
from kcompile.nests.nest import Nest, Update, tabulate
from kcompile.nests.reader import read_nest
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import Node, Read, Var, at_line


def batched(program: Program, has_batch: Sequence[bool], size: Size) -> Program:
    """The outputs, and the inputs that `has_batch` marks, gain a first dimension."""
    wide = {x: placeholder(stacked(type_of(x), size)) for x, has in zip(program.inputs, has_batch, strict=False) if has}
    inputs, steps = [wide.get(x, x) for x in program.inputs], Steps()
    nests = list(filter(None, map(_nest_of, program.steps)))
    if len(nests) < len(program.steps):
        return Program(inputs, steps.steps, _one_by_one(steps, program, wide, size))
    widener = _Widener(steps, wide, Var(size))
    for nest, step in zip(nests, program.steps, strict=True):
        with at_line(nest.line):
            widener.launch(nest, step.results)
    return Program(inputs, steps.steps, list(map(widener.tensor, program.outputs)))


def _nest_of(step: Step) -> Nest | None:
    if isinstance(step, Verbatim) and isinstance(step.op, loops.NestOp):
        return read_nest(step.op)
    return step.nest if isinstance(step, Launch) else None


def _one_by_one(steps: Steps, program: Program, wide: dict[SSAValue, SSAValue], size: Size) -> list[SSAValue]:
    def one_sample(inner: Steps, sample: Size, stacks: Sequence[SSAValue]) -> list[SSAValue]:
        for value in filter(program.needs.__contains__, wide):
            inner.fetch(wide[value], sample, value)
        inner.add(*program.steps)
        return [inner.push(stack, sample, output) for stack, output in zip(stacks, program.outputs, strict=True)]

    return steps.repeat(size, [steps.filled(stacked(type_of(x), size)) for x in program.outputs], one_sample)


class _Widener:
    def __init__(self, steps: Steps, wide: dict[SSAValue, SSAValue], sample: Var) -> None:
        self.steps, self.wide, self.sample = steps, wide, sample
        self.rewrite = Rewrite(hook=self._read)

    def tensor(self, value: SSAValue) -> SSAValue:
        type = stacked(type_of(value), self.sample.extent)
        return self.wide.get(value) or self.steps.compute(tabulate(type, lambda at: build.read(value, at[1:])))

    def launch(self, nest: Nest, outputs: Sequence[SSAValue]) -> None:
        results = [
            replace(
                result,
                type=stacked(result.type, self.sample.extent),
                updates=list(map(self._update, result.updates)),
                init=self.tensor(result.init) if isinstance(result.init, SSAValue) else result.init,
            )
            for result in nest.results
        ]
        checks = [replace(self._update(check), coordinates=()) for check in nest.checks]
        self.wide.update((output, placeholder(result.type)) for output, result in zip(outputs, results, strict=True))
        self.steps.add(Launch(Nest(results, checks), [self.wide[output] for output in outputs]))

    def _update(self, update: Update) -> Update:
        new = self.rewrite.update(update, (self.sample, *update.loops))
        return replace(new, coordinates=(self.sample, *new.coordinates))

    def _read(self, node: Node) -> Node | None:
        if not isinstance(node, Read) or node.tensor not in self.wide:
            return None
        at = (self.sample, *map(self.rewrite.size, node.coordinates))
        return build.read(self.wide[node.tensor], at, self.rewrite(node.mask))
