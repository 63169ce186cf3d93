"""Instructions by which the threads of a warp exchange registers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kcompile.backends.simulator.registers import Array, Decoder, Frame, Step, parts, require


def _ballot(frame: Frame, votes: Array) -> Array:
    """For each thread, the mask of the running lanes in its warp that vote yes."""
    table = np.zeros(frame.wave.warps * 32, bool)
    table[frame["%slot"]] = votes
    return np.packbits(table, bitorder="little").view("u4")[frame["%slot"] >> 5]


def _converged(frame: Frame, members: Array) -> None:
    if frame.whole and frame.wave.warps * 32 == frame.wave.size and (members == 0xFFFFFFFF).all():
        return
    running = _ballot(frame, np.ones(1, bool))
    require(members & ~running == 0, "divergent warp", "Its mask names lanes that do not execute the instruction.")
    require(members & frame["%lanemask_eq"] != 0, "divergent warp", "Its mask leaves out the thread itself.")


def _shuffle(decoder: Decoder) -> Step:
    mode = decoder.take("up", "down", "bfly", "idx")
    if not (mode and decoder.take("sync")):
        raise decoder.unknown()
    target, *valid = parts(decoder.operands[0])
    write, flags = decoder.writer(target, "b32"), [decoder.writer(operand, "pred") for operand in valid]
    value, delta, limits, mask = (decoder.reader(operand, "b32") for operand in decoder.operands[1:])

    def step(frame: Frame) -> None:
        members = mask(frame)
        _converged(frame, members)
        slot, lane = frame["%slot"], frame["%laneid"].view("i4")
        b, c = delta(frame).view("i4") & 31, limits(frame).view("i4")
        segment = c >> 8 & 31
        first = lane & segment
        last = first | c & 31 & ~segment
        if mode == "idx":
            source = first | b & ~segment
        else:
            source = lane - b if mode == "up" else lane + b if mode == "down" else lane ^ b
        inside = source >= last if mode == "up" else source <= last
        source = np.where(inside, source, lane)
        require(members >> source.view("u4") & 1 != 0, "divergent warp", "It reads a lane outside its mask.")
        table = np.empty(frame.wave.warps * 32, "u4")
        table[slot] = value(frame)
        write(frame, table[slot - lane + source])
        for flag in flags:
            flag(frame, inside)

    return step


_VOTES: dict[str, Callable[[Array, Array], Array]] = {
    "ballot": lambda yes, members: yes,
    "any": lambda yes, members: yes != 0,
    "all": lambda yes, members: yes == members,
    "uni": lambda yes, members: (yes == 0) | (yes == members),
}


def _vote(decoder: Decoder) -> Step:
    mode = decoder.take(*_VOTES)
    if not (mode and decoder.take("sync")):
        raise decoder.unknown()
    write = decoder.writer(decoder.operands[0], decoder.type)
    votes, mask = decoder.reader(decoder.operands[1], "pred"), decoder.reader(decoder.operands[2], "b32")

    def step(frame: Frame) -> None:
        members = mask(frame)
        _converged(frame, members)
        write(frame, _VOTES[mode](_ballot(frame, votes(frame)) & members, members))

    return step


INSTRUCTIONS: dict[str, Callable[[Decoder], Step]] = {"shfl": _shuffle, "vote": _vote}
