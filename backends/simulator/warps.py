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


def _multiply_matrices(decoder: Decoder) -> Step:
    """mma of 16 by 8 and 8 by 8 in TF32. Lane 4 * g + t holds elements of row or column g, at places that t gives."""
    is_known = all(map(decoder.take, ("sync", "aligned", "m16n8k8", "row", "col")))
    if not is_known or decoder.types != ["f32", "tf32", "tf32", "f32"]:
        raise decoder.unknown()
    writers = [decoder.writer(part, "f32") for part in parts(decoder.operands[0])]
    readers = [[decoder.reader(part, "b32") for part in parts(operand)] for operand in decoder.operands[1:]]

    def step(frame: Frame) -> None:
        _converged(frame, np.array([0xFFFFFFFF], "u4"))
        # By register, warp, g and t.
        a, b, c = (
            np.stack([frame.spread(read(frame)) for read in each]).reshape(len(each), -1, 8, 4) for each in readers
        )
        a, b = ((bits & 0xFFFFE000).view("f4").astype("f8") for bits in (a, b))
        left, right = np.block([[a[0], a[2]], [a[1], a[3]]]), np.block([b[0], b[1]])
        product = left @ right.swapaxes(1, 2)
        for k, write in enumerate(writers):
            own = product[:, k // 2 * 8 : k // 2 * 8 + 8, k % 2 :: 2]
            write(frame, (own + c[k].view("f4")).astype("f4").ravel())

    return step


INSTRUCTIONS: dict[str, Callable[[Decoder], Step]] = {"shfl": _shuffle, "vote": _vote, "mma": _multiply_matrices}
