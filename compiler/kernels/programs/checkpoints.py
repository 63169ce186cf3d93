"""Runs a loop of the host in segments, and keeps its variables from the start of each.

With about √n segments for n trips, the checkpoints and the record of one segment each hold about √n states.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects.builtin import i1, i64
from xdsl.ir import SSAValue

from kcompile.dialects import host, sizes
from kcompile.dialects.literals import Arguments, Operand
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, type_of
from kcompile.kernels.programs.bodies import Variable
from kcompile.kernels.programs.steps import Checkpoints, Repeat, Steps, placeholder, stacked
from kcompile.nests import build
from kcompile.nests.nest import tabulate

# The number of segments stops growing at 2 to this power, which suits 16 million trips.
_MOST_DOUBLINGS = 12


def about_the_root(number: Size) -> Size:
    """The least power of two whose square is above the number. Sizes have no roots, so it is a sum of steps."""
    return 1 + sum(2**power * sizes.minimum(number // 4**power, 1) for power in range(_MOST_DOUBLINGS))


def room(variables: Sequence[Variable], most: Size, count: Size | None = None) -> Checkpoints:
    steps, count = Steps(), about_the_root(most) if count is None else count
    stacks = {each.inside: placeholder(stacked(steps.as_tensor(each.inside), count)) for each in variables}
    return Checkpoints(most, count, stacks, placeholder(steps.type(DType.I64)))


def counted_room(steps: Steps, loop: Repeat) -> Checkpoints:
    """Room for a loop whose number of trips comes from data. As much of it as decides that number runs first."""
    inner, counter = Steps(), placeholder(i64)
    trips = Variable(steps.number(0), counter, inner.number(inner.size(counter) + 1), placeholder(i64))
    counting = replace(loop, variables=[*loop.variables, trips], body=[*loop.body, *inner.steps], checkpoints=None)
    renamed = [each._replace(final=placeholder(each.final.type)) for each in loop.variables]
    steps.add(replace(counting, variables=[*renamed, trips]).giving({trips.final}))
    most = steps.size(trips.final)
    return room(loop.variables, most, steps.named(about_the_root(most)))


def segment_length(steps: Steps, kept: Checkpoints) -> Size:
    return steps.named(sizes.maximum(sizes.ceil_divide(kept.most, steps.named(kept.count)), 1))


def sweep(steps: Steps, loop: Repeat, kept: Checkpoints) -> None:
    """Gives the loop's own results, and defines the placeholders of `kept`."""
    length, segment, trip = segment_length(steps, kept), Steps(), Steps()
    done, counter, running = placeholder(i64), placeholder(i64), placeholder(i1)
    before = segment.size(done)
    starts = [placeholder(each.inside.type) for each in loop.variables]
    stacks = []
    for each, start in zip(loop.variables, starts, strict=True):
        final = kept.stacks[each.inside]
        stack = placeholder(final.type)
        stacks.append(
            Variable(steps.filled(type_of(final)), stack, segment.push(stack, before // length, start), final)
        )

    trip.add(*loop.body)
    made = trip.size(counter) + 1
    counted = Variable(done, counter, trip.number(made), placeholder(i64))
    still = Variable(segment.is_below(0, 1), running, loop.goes_on, placeholder(i1))
    inner = [
        each._replace(start=start, final=placeholder(start.type))
        for each, start in zip(loop.variables, starts, strict=True)
    ]
    goes_on = _both(trip, loop.goes_on, trip.is_below(made, before + length))
    segment.add(Repeat(still.start, [*inner, counted, still], trip.steps, goes_on, loop.line))

    outer = [each._replace(inside=one.start, next=one.final) for each, one in zip(loop.variables, inner, strict=True)]
    trips = Variable(steps.number(0), done, counted.final, placeholder(i64))
    steps.add(Repeat(loop.condition, [*outer, *stacks, trips], segment.steps, still.final, loop.line))
    steps.compute(tabulate(type_of(kept.trips), lambda _: build.host_number(trips.final)), kept.trips)


def _both(steps: Steps, *conditions: SSAValue) -> SSAValue:
    return steps.host(host.NumberOp("operator.and_", Arguments((Operand(0), Operand(1))), conditions, [i1]))
