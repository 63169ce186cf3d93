"""The words that torch's CPU generator would give next, made a vector at a time.

That generator is the Mersenne Twister MT19937, which torch steps once for each word. Its state is the last 624 words of
a sequence in which a word depends only on words at least 227 places before it, so the sequence can be extended in
lanes. `random_words` does that, and leaves the generator where torch would have left it.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kcompile.backends.cpu import machine
from kcompile.backends.cpu.emit.intrinsics import Core
from kcompile.backends.llvm.function import Module, Value, constant
from kcompile.dialects.types import DType

CALLEE = "kcompile_cpu.random_words.default"

_WORDS, _MIDDLE, _MATRIX = 624, 397, 0x9908B0DF - (1 << 32)
_LANES = 16  # They divide the state.
# The start of `Generator.get_state()`. `left` is one more than the words that are yet to be used.
_STATE = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", _WORDS)])
_lock = threading.Lock()


@functools.cache
def _extender() -> tuple[Callable[[int, int], None], Any]:
    """A function that appends so many words to the state at an address, and what keeps its code alive."""
    code = Core(Module(), machine.host())
    with code.loop(constant(0), Value("%count", DType.I64), _LANES) as position:
        first, second, middle, new = (
            code.element("%words", DType.I32, code.apply("add", position, ahead)) for ahead in (0, 1, _MIDDLE, _WORDS)
        )
        high, low = code.load(first, DType.I32, _LANES), code.load(second, DType.I32, _LANES)
        mixed = code.apply("or", code.apply("and", high, -1 << 31), code.apply("and", low, (1 << 31) - 1))
        odd = code.apply("and", code.apply("neg", code.apply("and", low, 1)), _MATRIX)
        twisted = code.apply("xor", code.binary("lshr", mixed, 1), odd)
        code.store(code.apply("xor", code.load(middle, DType.I32, _LANES), twisted), new)
    code.finish("ret void")
    code.define("extend", f"void @extend(ptr %words, i64 %count) {machine.function_attributes(code.processor)}")
    library = machine.link([machine.machine_code(str(code.module), code.processor)], ["extend"])
    return ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library["extend"]), library


def _fields(state: torch.Tensor) -> np.ndarray:
    return state.numpy()[: _STATE.itemsize].view(_STATE)


def random_words(count: int, generator: torch.Generator = torch.default_generator) -> torch.Tensor:
    """The words before their tempering, which a kernel does as it reads them."""
    with _lock:
        while count:
            state = generator.get_state()
            (fields,) = _fields(state)
            before = fields.tobytes()
            used = _WORDS + 1 - int(fields["left"])
            last = (used + count - 1) // _WORDS * _WORDS
            words = torch.empty(last + _WORDS, dtype=torch.int32, device="cpu")
            sequence = words.numpy().view(np.uint32)
            sequence[:_WORDS] = fields["words"]
            _extender()[0](words.data_ptr(), last)
            fields["words"], fields["next"] = sequence[last:], used + count - last
            fields["left"] = _WORDS + 1 - int(fields["next"])
            # Another thread may have drawn from the generator meanwhile.
            if _fields(generator.get_state()).tobytes() == before:
                generator.set_state(state)
                return words[used : used + count]
    return torch.empty(0, dtype=torch.int32, device="cpu")


_LIBRARY = torch.library.Library("kcompile_cpu", "DEF")
_LIBRARY.define("random_words(SymInt count) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_LIBRARY.impl("random_words", random_words, "CompositeExplicitAutograd")
