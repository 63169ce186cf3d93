"""Runs a loop of the host in segments, and keeps its variables from the start of each.

With about √n segments for n trips, the checkpoints and the record of one segment each hold about √n states.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects.builtin import f64, i1, i64
from xdsl.ir import SSAValue

from kcompile.dialects import host, sizes
from kcompile.dialects.literals import Arguments, Operand
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, type_of
from kcompile.kernels.programs.bodies import Variable
from kcompile.kernels.programs.steps import Checkpoints, Repeat, Steps, placeholder, stacked
from kcompile.nests import build
from kcompile.nests.nest import tabulate

# A checkpoint that is larger than this many records of a trip, as a whole history is, is taken less often.
_IMBALANCE = 8


def room(variables: Sequence[Variable], most: Size, count: Size) -> Checkpoints:
    steps = Steps()
    stacks = {each.inside: placeholder(stacked(steps.as_tensor(each.inside), count)) for each in variables}
    return Checkpoints(most, count, stacks, placeholder(steps.type(DType.I64)))


def room_for(steps: Steps, loop: Repeat, state: Size, record: Size) -> Checkpoints:
    """For a loop with `state` elements in a checkpoint, and `record` saved for each trip of a segment."""
    is_balanced = sizes.estimate(state, {}) <= _IMBALANCE * sizes.estimate(record, {})
    if loop.checkpoints and is_balanced:
        return loop.checkpoints
    most = _counted(steps, loop) if loop.trips is None else loop.trips
    weighted = most if is_balanced else most * record // sizes.maximum(state, 1)
    return room(loop.variables, most, _root(steps, weighted) + 1)


def _root(steps: Steps, number: Size) -> Size:
    if isinstance(number, int):
        return math.isqrt(number)
    root = steps.host(host.NumberOp("math.sqrt", Arguments((number,)), [], [f64]))
    return steps.size(steps.host(host.NumberOp("builtins.int", Arguments((Operand(0),)), [root], [i64])))


def _counted(steps: Steps, loop: Repeat) -> Size:
    """A number of trips that comes from data. As much of the loop runs as decides it."""
    inner, counter = Steps(), placeholder(i64)
    trips = Variable(steps.number(0), counter, inner.number(inner.size(counter) + 1), placeholder(i64))
    renamed = [each._replace(final=placeholder(each.final.type)) for each in loop.variables]
    steps.add(replace(loop, variables=[*renamed, trips], body=[*loop.body, *inner.steps]).giving({trips.final}))
    return steps.size(trips.final)


def segment_length(steps: Steps, kept: Checkpoints) -> Size:
    return steps.named(sizes.maximum(sizes.ceil_divide(kept.most, kept.capacity), 1))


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
