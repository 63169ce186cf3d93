"""`cpu-draw-in-lanes`: turns a library call that draws uniform numbers, or a mask for dropout, into a map.

    %m = host.call effect "aten.rand.default"([N])    becomes    %w = host.call effect "kcompile_cpu.random_words..."(N)
                                                                 %m = loops.nest ... tempered(%w[i]) * 2^-24

The map fuses with its readers, and gives the very numbers that eager draws, in a tenth of the time. Some builds of
torch draw in another way, so each kind of call is first tried on a generator of our own, and otherwise left alone.
"""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from kcompile.backends.cpu import tuning, twister
from kcompile.dialects import host
from kcompile.dialects.literals import Arguments
from kcompile.dialects.queries import outermost
from kcompile.dialects.syntax import line_of
from kcompile.dialects.types import DType, TensorType, type_of
from kcompile.nests import build
from kcompile.nests.nest import Nest, tabulate
from kcompile.nests.scalars import Node, Var, at_line
from kcompile.nests.writer import write_nest

_UNIFORM, _MASK = {"aten.rand.default", "aten.rand_like.default"}, "kcompile_on_copies.aten_bernoulli__float.default"
# Each step of the tempering xors a word with itself, shifted to the left by so much, under a mask.
_TEMPERING = ((-11, (1 << 21) - 1), (7, 0x9D2C5680), (15, 0xEFC60000), (-18, (1 << 14) - 1))


@dataclass(frozen=True)
class DrawInLanes(ModulePass):
    name = "cpu-draw-in-lanes"
    takes_drafts = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for call in list(outermost(op, host.CallOp)):
            if call.callee.data in (*_UNIFORM, _MASK) and dict(call.arguments.data.keywords).get("generator") is None:
                _draw(call)


def _draw(call: host.CallOp) -> None:
    type, is_mask = type_of(call.results[0]), call.callee.data == _MASK
    chance = (*call.arguments.data.positional, dict(call.arguments.data.keywords).get("p", 0.5))[1] if is_mask else 0.5
    if not (type.device == "cpu" and type.is_dense and isinstance(chance, int | float) and 0 <= chance <= 1):
        return
    is_few = isinstance(type.numel, int) and type.numel < tuning.FEWEST_DRAWS
    if is_few or not (is_mask or type.dtype in (DType.F32, DType.F64)) or not _draws_as_we_do():
        return
    each = 2 if is_mask or type.dtype is DType.F64 else 1
    count = each * type.numel
    words = host.CallOp(twister.CALLEE, Arguments((count,)), [], [TensorType.of(DType.I32, [count], "cpu")], True)
    words.location = call.location

    def element(at: tuple[Var, ...]) -> Node:
        """Elements are drawn in the order of memory."""
        high, *low = (_tempered(build.read(words.results[0], [each * type.offset(at) + k])) for k in range(each))
        if not low:
            return build.cast(high & (1 << 24) - 1, DType.F32) * 2.0**-24
        unsigned = build.cast(low[0] ^ 1 << 31, DType.F64) + 2.0**31
        uniform = build.cast(high & (1 << 21) - 1, DType.F64) * 2.0**-21 + unsigned * 2.0**-53
        return build.cast(uniform < chance, type.dtype) if is_mask else uniform

    with at_line(line_of(call)):
        Rewriter.replace_op(call, [words, write_nest(Nest([tabulate(type, element)]))])


def _tempered(word: Node) -> Node:
    for shift, mask in _TEMPERING:
        word = word ^ build.apply("shl" if shift > 0 else "shr", word, abs(shift)) & mask
    return word


@functools.cache
def _draws_as_we_do() -> bool:
    """Asks on another thread, where no mode or transform of the caller's is active."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_agrees).result()


def _agrees() -> bool:
    count, theirs, ours = 700, torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)

    def uniform(each: int) -> Any:
        words = twister.random_words(each * count, ours).numpy().view(np.uint32).astype(np.uint64)
        for shift, mask in _TEMPERING:
            words ^= (words << shift if shift > 0 else words >> -shift) & mask
        bits, whole = (24, words) if each == 1 else (53, words[::2] << 32 | words[1::2])
        return whole % (1 << bits) * 2.0**-bits

    pairs = [
        (torch.rand(count, dtype=torch.float32, generator=theirs), uniform(1)),
        (torch.rand(count, dtype=torch.float64, generator=theirs), uniform(2)),
        (torch.empty(count).bernoulli_(0.3, generator=theirs), uniform(2) < 0.3),
    ]
    return all(np.array_equal(a.numpy(), b) for a, b in pairs) and theirs.get_state().equal(ours.get_state())
