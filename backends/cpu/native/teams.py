"""Routines that stand in for library calls: functions that a team of threads runs, on a block as kernels take one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from kcompile.backends.cpu import machine
from kcompile.backends.cpu.emit import frame
from kcompile.backends.cpu.emit.intrinsics import Core
from kcompile.backends.cpu.native.program import Memory, Program
from kcompile.backends.llvm.function import Value, constant
from kcompile.dialects.types import DType


def launch(program: Program, name: str, threads: Value, scratch: Memory, arguments: Mapping[str, Value | str]) -> None:
    """An argument is an i64 or, as a string, an address."""
    spelled = [f"ptr {item}" if isinstance(item, str) else item for item in arguments.values()]
    program.code.call(name, "i64", [f"ptr {program.frame(threads, scratch, spelled)}"])


@contextlib.contextmanager
def routine(caller: Core, name: str, arguments: Mapping[str, Value | str]) -> Iterator[tuple[Core, Any]]:
    """Defines what each thread runs. Gives its code, and its arguments beside `thread`, `threads` and `scratch`."""
    code = Core(caller.module, caller.processor)

    def read(slot: int, is_address: bool) -> Value | str:
        at = code.element("%block", DType.I64, constant(slot))
        return code.register(f"load ptr, ptr {at}") if is_address else code.load(at, DType.I64)

    found = {key: read(slot, isinstance(item, str)) for slot, (key, item) in enumerate(arguments.items(), frame.HEADER)}
    team = {key: Value(f"%{key}", DType.I64) for key in ("thread", "threads")}
    yield code, SimpleNamespace(**found, **team, scratch=read(frame.SCRATCH, True))
    code.finish("ret void")
    attributes = machine.function_attributes(code.processor)
    code.define(f"{name}.body", f"internal void @{name}.body(ptr %block, i64 %thread, i64 %threads) {attributes}")
    frame.define_entry(code.module, name, 0, True, attributes)


@contextlib.contextmanager
def tasks(code: Core, given: Any, count: Value) -> Iterator[Value]:
    """A loop over this thread's share of the tasks."""
    ends = (code.apply("mul", count, code.apply("add", given.thread, step)) for step in (0, 1))
    with code.loop(*(code.binary("udiv", end, given.threads) for end in ends)) as task:
        yield task
