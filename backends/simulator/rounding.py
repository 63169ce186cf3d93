"""The two things of IEEE arithmetic that NumPy lacks: a fused multiply-add and directed rounding.

libdevice depends on both: with `a * b + c` in place of FMA its sine is wrong by millions of ulps.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from kcompile.backends.simulator.registers import Array

_FMA = """
declare {type} @llvm.fma.{name}({type}, {type}, {type})
define void @fma_{name}(ptr %rows, i64 %n) {{
entry:
  %b = getelementptr {type}, ptr %rows, i64 %n
  %c = getelementptr {type}, ptr %b, i64 %n
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %pa = getelementptr {type}, ptr %rows, i64 %i
  %pb = getelementptr {type}, ptr %b, i64 %i
  %pc = getelementptr {type}, ptr %c, i64 %i
  %x = load {type}, ptr %pa
  %y = load {type}, ptr %pb
  %z = load {type}, ptr %pc
  %r = call {type} @llvm.fma.{name}({type} %x, {type} %y, {type} %z)
  store {type} %r, ptr %pa
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %n
  br i1 %more, label %loop, label %done
done:
  ret void
}}
"""
_SET_ROUNDING = """
declare void @llvm.set.rounding(i32)
define void @set_rounding(i32 %mode) {
  call void @llvm.set.rounding(i32 %mode)
  ret void
}
"""
_MODES = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}  # as llvm.set.rounding numbers them


class _Native(NamedTuple):
    engine: Any  # owns the code
    fma: dict[int, Any]  # by element size
    set_rounding: Any


@functools.cache
def _native() -> _Native:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    text = _FMA.format(type="float", name="f32") + _FMA.format(type="double", name="f64") + _SET_ROUNDING
    machine = llvm.Target.from_default_triple().create_target_machine(features=llvm.get_host_cpu_features().flatten())
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text, llvm.create_context()), machine)
    engine.finalize_object()
    loop = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    fma = {size: loop(engine.get_function_address(f"fma_f{size * 8}")) for size in (4, 8)}
    return _Native(engine, fma, ctypes.PYFUNCTYPE(None, ctypes.c_int)(engine.get_function_address("set_rounding")))


def fma(a: Array, b: Array, c: Array) -> Array:
    rows = np.empty((3, max(len(a), len(b), len(c))), a.dtype)
    rows[0], rows[1], rows[2] = a, b, c
    _native().fma[a.dtype.itemsize](rows.ctypes.data, rows.shape[1])
    return rows[0]


def rounded(function: Callable[..., Array], mode: str) -> Callable[..., Array]:
    """The function, run with the processor in a PTX rounding mode."""
    if mode in ("", "rn"):
        return function

    def directed(*operands: Array) -> Array:
        set_rounding = _native().set_rounding
        try:
            set_rounding(_MODES[mode])
            return function(*operands)
        finally:
            set_rounding(_MODES["rn"])

    return directed
