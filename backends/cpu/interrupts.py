"""Ctrl-C for kernels whose loops may never end.

Python's own handler only notes a signal, for the main thread to act on once the kernel has returned. So while such a
kernel runs, a handler of ours stands in front. It marks the kernel as failed, which each thread sees at its next step.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` takes microseconds to look for an enum
import ctypes
import functools
import signal
import threading
from collections.abc import Callable
from typing import Any

from kcompile.backends.cpu import machine

_INTERRUPTED = -1  # in the first slot of the block of arguments, where a failed check would put its number
_WATCHING = f"""
@nowhere = internal global i64 0
@running = internal global ptr @nowhere
declare ptr @PyOS_setsig(i32, ptr)
declare i32 @PyErr_SetInterruptEx(i32)

define internal void @on_signal(i32 %signal) {{
  %block = load atomic ptr, ptr @running seq_cst, align 8
  call i32 @PyErr_SetInterruptEx(i32 %signal)
  store atomic i64 {_INTERRUPTED}, ptr %block seq_cst, align 8
  ret void
}}

define i64 @watching(ptr %kernel, ptr %block) {{
  store atomic ptr %block, ptr @running seq_cst, align 8
  %before = call ptr @PyOS_setsig(i32 {signal.SIGINT:d}, ptr @on_signal)
  %site = call i64 %kernel(ptr %block)
  call ptr @PyOS_setsig(i32 {signal.SIGINT:d}, ptr %before)
  store atomic ptr @nowhere, ptr @running seq_cst, align 8
  ret i64 %site
}}
"""


@functools.cache
def _library() -> Any:
    return machine.link([machine.machine_code(_WATCHING, machine.host())], ["watching"])


def interruptible(entry: Callable[[bytes], int]) -> Callable[[bytes], int]:
    """A kernel's entry point, which Ctrl-C ends. A handler of the program's own may want it to go on, so it does."""
    watching = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p)(_library()["watching"])

    def run(block: bytes) -> int:
        is_main = threading.get_ident() == threading.main_thread().ident
        if not is_main or _signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return entry(block)
        if (site := watching(entry, block)) == _INTERRUPTED:
            raise KeyboardInterrupt  # Python has normally raised its own by now
        return site

    return run
