"""The gradient of a program, and the reverse of a loop of the host.

Such a loop is reversed a segment at a time, from the last. A segment runs forwards again from its checkpoint, and
stacks what the reverse of each trip reads; then its trips are reversed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import TensorType, type_of
from kcompile.kernels.adjoints.activity import Activity
from kcompile.kernels.adjoints.cotangents import Backward, cotangent_type
from kcompile.kernels.adjoints.long_loops import bounded
from kcompile.kernels.adjoints.nests import reverse_launch
from kcompile.kernels.adjoints.normal_form import NormalForm
from kcompile.kernels.adjoints.tapes import reverse_procedure
from kcompile.kernels.programs import checkpoints
from kcompile.kernels.programs.steps import (
    Launch,
    Procedure,
    Program,
    Repeat,
    Step,
    Steps,
    is_tensor,
    placeholder,
    pruned,
    stacked,
    symbols_of,
)
from kcompile.nests import build
from kcompile.nests.nest import tabulate
from kcompile.nests.scalars import at_line


def gradient(
    program: Program, wanted: Sequence[SSAValue], given: Sequence[SSAValue], in_order: bool, is_derived: bool
) -> tuple[Program, list[SSAValue]]:
    """From the inputs of an opened program and a cotangent for each `given` output, to the gradients of those `wanted`
    inputs that have one; and which those are. A program that `is_derived` has had its long loops cut already."""
    steps = NormalForm(Activity(program.steps, wanted, given), in_order).of(program.steps)
    if not is_derived:
        steps = bounded(steps, Activity(steps, wanted, given))
    backward = Backward(Activity(steps, wanted, given))
    seeds = [placeholder(output.type) for output in given]
    for output, seed in zip(given, seeds, strict=True):
        if output in backward.activity:
            backward.give(output, _converted(backward, seed, cotangent_type(output)))
    forward = _reverse(backward, steps)
    reached = [value for value in wanted if value in backward.activity]
    outputs = [_converted(backward, backward.take(value), type_of(value)) for value in reached]
    steps = pruned([*forward, *backward.steps], set(outputs))
    return Program([*program.inputs, *seeds], steps, outputs), reached


def _converted(steps: Steps, tensor: SSAValue, type: TensorType) -> SSAValue:
    if type_of(tensor).dtype is type.dtype:
        return tensor
    return steps.compute(tabulate(type, lambda at: build.cast(build.read(tensor, at), type.dtype)))


def _reverse(backward: Backward, steps: Sequence[Step]) -> list[Step]:
    """Gives the forward steps that the reverse ones go with."""
    forward: list[Sequence[Step]] = []
    for step in reversed(steps):
        forward.append([step])
        if not any(result in backward.cotangents for result in step.results):
            continue
        if isinstance(step, Launch):
            with at_line(step.nest.line):
                reverse_launch(backward, step)
        elif isinstance(step, Procedure):
            with at_line(step.line):
                forward[-1] = reverse_procedure(backward, step)
        else:
            assert isinstance(step, Repeat)
            with at_line(step.line):
                forward[-1] = _reverse_loop(backward, step)
    return [step for steps in reversed(forward) for step in steps]


def worth_keeping(steps: Sequence[Step]) -> list[SSAValue]:
    """The tensors that these steps make from other tensors, unless the steps also decide their sizes."""
    local = {result for step in steps for result in step.results}
    return [
        result
        for step in steps
        for result in step.results
        if is_tensor(result) and local.isdisjoint(symbols_of([result]))
        if not isinstance(step, Launch) or any(is_tensor(need) or need in local for need in step.needs)
    ]


def _reverse_loop(backward: Backward, loop: Repeat) -> list[Step]:
    activity, forward = backward.activity, Steps()

    # One trip, from the cotangents `before` to those `after`. It adds to those of what the loop only reads.
    moving = [each for each in loop.variables if each.inside in activity]
    steady = [value for value in activity.tensors if value in loop.captures]
    totals = [*(backward.take(each.final) for each in moving), *map(backward.take, steady)]
    before = [placeholder(cotangent_type(value)) for value in (*(each.inside for each in moving), *steady)]
    trip = Backward(activity)
    trip.cotangents.update(zip(steady, before[len(moving) :], strict=True))
    for each, cotangent in zip(moving, before, strict=False):
        trip.give(each.next, cotangent)
    taping = _reverse(trip, loop.body)
    after = [*(trip.take(each.inside) for each in moving), *map(trip.take, steady)]
    insides, live = [each.inside for each in loop.variables], set(after)
    candidates = [*insides, *worth_keeping(taping)]
    reverse = pruned([*taping, *trip.steps], live, set(candidates))
    saved = [value for value in candidates if value in live]

    state = replace(loop, body=taping).variables_for(saved)
    elements = [sum(forward.as_tensor(x).numel for x in xs) for xs in ([each.inside for each in state], saved)]
    kept = checkpoints.room_for(forward, loop, *elements)
    checkpoints.sweep(forward, loop, kept)
    length, trips = checkpoints.segment_length(backward, kept), backward.size(kept.trips)
    segments = backward.named(sizes.ceil_divide(trips, length))

    def record(steps: Steps, position: Size, values: Sequence[SSAValue]) -> list[SSAValue]:
        stacks = dict(zip(saved, values[len(insides) :], strict=True))
        for step in (None, *taping):
            steps.add(*[step] if step else [])
            for value in filter(stacks.__contains__, step.results if step else insides):
                stacks[value] = steps.push(stacks[value], position, value)
        return [*(each.next for each in loop.variables), *stacks.values()]

    def segment(steps: Steps, done: Size, values: Sequence[SSAValue]) -> list[SSAValue]:
        number, stacks = segments - 1 - done, values[len(before) :]
        count = steps.named(sizes.minimum(length, trips - number * length))
        starts = [steps.fetch(kept.stacks[inside], number, placeholder(inside.type)) for inside in insides]
        carried = [*insides, *(placeholder(stack.type) for stack in stacks)]
        stacks = steps.repeat(count, [*starts, *stacks], record, carried)[len(insides) :]

        def replay(inner: Steps, undone: Size, _: Sequence[SSAValue]) -> list[SSAValue]:
            for value, stack in zip(saved, stacks, strict=True):
                inner.fetch(stack, count - 1 - undone, value)
            inner.add(*reverse)
            return after

        return [*steps.repeat(count, values[: len(before)], replay, before), *stacks]

    empty = [backward.filled(stacked(backward.as_tensor(value), length)) for value in saved]
    totals = backward.repeat(segments, [*totals, *empty], segment)[: len(before)]
    backward.cotangents.update(zip(steady, totals[len(moving) :], strict=True))
    for each, cotangent in zip(moving, totals, strict=False):
        backward.give(each.start, cotangent)
    return forward.steps
