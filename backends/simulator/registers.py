"""Registers, and the decoding of an instruction's modifiers and operands.

A register holds an array of unsigned integers of its width, or of bools: one element for each thread that is running,
or a single one where they all agree. Instructions never change such an array; they make a new one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kcompile.backends.simulator.faults import Fault, InvalidPtx
from kcompile.backends.simulator.parser import Group, Instruction, Not, Operand, Register, Symbol

Array: TypeAlias = NDArray[Any]

UNSIGNED: dict[int, np.dtype] = {1: np.dtype(bool)} | {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}

# NumPy has no bfloat16, so the 16-bit formats and their pairs stay bit patterns until `floats` widens them.
TYPES: dict[str, np.dtype] = {
    **{
        f"{kind}{bits}": np.dtype(f"{code}{bits // 8}") for kind, code in ("bu", "uu", "si") for bits in (8, 16, 32, 64)
    },
    "pred": UNSIGNED[1],
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    "f16": UNSIGNED[16],
    "bf16": UNSIGNED[16],
    "tf32": UNSIGNED[32],
    "f16x2": UNSIGNED[32],
    "bf16x2": UNSIGNED[32],
}


class Frame(dict[str, Array]):
    """The registers of the threads that run together, fetched from the wave's as they are first needed."""

    def __init__(self, wave: Any, lanes: Array) -> None:
        self.wave = wave  # a `machine.Wave`, which is built on this module
        self.lanes = lanes  # the threads' numbers within the wave, ascending
        self.whole = len(lanes) == wave.size

    def __missing__(self, name: str) -> Array:
        value = self.wave.fetch(name)
        if len(value) > 1 and not self.whole:
            value = value[self.lanes]
        self[name] = value
        return value

    def spread(self, value: Array) -> Array:
        """One element for each thread, even where they agree."""
        return value if len(value) == len(self.lanes) else value.repeat(len(self.lanes))


Reader: TypeAlias = Callable[[Frame], Array]
Writer: TypeAlias = Callable[[Frame, Array], None]
Step: TypeAlias = Callable[[Frame], None]

SPECIAL = {"%laneid", "%warpid", "%lanemask_lt", "%lanemask_le", "%lanemask_gt", "%lanemask_ge", "%lanemask_eq"} | {
    f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"
}


def require(condition: Array, kind: str, detail: str) -> None:
    """Raises a fault for the first thread where the condition is false."""
    if not condition.all():
        raise Fault(kind, int(condition.argmin()), detail)


class Decoder:
    """One instruction, taken apart. Whatever modifier is left when its closure is built is unknown, and an error."""

    def __init__(self, instruction: Instruction, addresses: dict[str, int], used: Collection[str]) -> None:
        self.instruction = instruction
        self.operands = instruction.operands
        self.addresses = addresses  # of variables
        self.used = used  # the registers that any instruction reads
        self.name, *rest = instruction.opcode.split(".")
        self.types = [word for word in rest if word in TYPES]
        self.modifiers = [word for word in rest if word not in TYPES]

    def unknown(self) -> InvalidPtx:
        return InvalidPtx(f"the simulator does not know the instruction {' '.join(self.instruction.text.split())!r}")

    def take(self, *choices: str) -> str:
        """Consumes the first modifier that is one of the choices; "" when there is none."""
        for word in self.modifiers:
            if word in choices:
                self.modifiers.remove(word)
                return word
        return ""

    @property
    def type(self) -> str:
        if not self.types:
            raise self.unknown()
        return self.types[-1]

    def reader(self, operand: Operand, type_: str) -> Reader:
        dtype = TYPES[type_]
        match operand:
            case Register(name, bits):
                held = UNSIGNED[bits]
                if held == dtype:
                    return itemgetter(name)
                if held.itemsize == dtype.itemsize:
                    return lambda frame: frame[name].view(dtype)
                if held.itemsize > dtype.itemsize:
                    low = UNSIGNED[dtype.itemsize * 8]
                    return lambda frame: frame[name].astype(low).view(dtype)
            case Not(predicate):
                read = self.reader(predicate, "pred")
                return lambda frame: ~read(frame)
            case Symbol(name) if name in SPECIAL:
                return lambda frame: frame[name].astype(dtype)
            case Symbol(name) if name in self.addresses:
                return self.reader(self.addresses[name], type_)
            case Symbol("WARP_SZ"):
                return self.reader(32, type_)
            case float() | int():
                if isinstance(operand, float) or type_ == "pred":
                    constant = np.array([operand], dtype)
                else:
                    bits = dtype.itemsize * 8
                    constant = np.array([operand % (1 << bits)], UNSIGNED[bits]).view(dtype)
                return lambda frame: constant
        raise self.unknown()

    def writer(self, operand: Operand, type_: str) -> Writer:
        if operand == Symbol("_"):
            return lambda frame, value: None
        if not isinstance(operand, Register):
            raise self.unknown()
        name, held, dtype = operand.name, UNSIGNED[operand.bits], TYPES[type_]
        if held == dtype:
            return lambda frame, value: frame.__setitem__(name, value)
        if held.itemsize == dtype.itemsize:
            return lambda frame, value: frame.__setitem__(name, value.view(held))
        if held.itemsize > dtype.itemsize and dtype.kind != "f":  # extended by its own signedness
            return lambda frame, value: frame.__setitem__(name, value.astype(held))
        raise self.unknown()

    def apply(self, function: Callable[..., Array], result: str, *sources: str) -> Step:
        """The step `first operand = function(other operands)`, given the types of all of them."""
        if len(self.operands) != len(sources) + 1:
            raise self.unknown()
        write = self.writer(self.operands[0], result)
        readers = [self.reader(operand, type_) for operand, type_ in zip(self.operands[1:], sources, strict=True)]
        if len(readers) == 2:
            first, second = readers
            return lambda frame: write(frame, function(first(frame), second(frame)))
        return lambda frame: write(frame, function(*[read(frame) for read in readers]))


def parts(operand: Operand) -> tuple[Operand, ...]:
    return operand.items if isinstance(operand, Group) else (operand,)
