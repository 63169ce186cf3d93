"""Turns a PTX module into kernels whose instructions are closures, ready to run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kcompile.backends.simulator import accesses, floats, flow, integers, warps
from kcompile.backends.simulator.memory import variable_address
from kcompile.backends.simulator.parser import (
    Address,
    Function,
    Group,
    Instruction,
    Module,
    Not,
    Operand,
    Register,
    Symbol,
    Variable,
    parse,
)
from kcompile.backends.simulator.registers import Decoder, Reader, Step

_INSTRUCTIONS: dict[str, Callable[[Decoder], Step]] = {
    **integers.INSTRUCTIONS,
    **accesses.INSTRUCTIONS,
    **warps.INSTRUCTIONS,
    "setp": floats.compare,
    "cvt": floats.convert,
}
_WITHOUT_RESULT = ("st.", "red.")


@dataclass
class Block:
    steps: list[tuple[Step, Instruction]]
    successors: list[int]  # positions in the kernel's list
    condition: Reader | None
    barrier: Instruction | None
    exports: set[str]  # the registers that it writes and that another block, or another round of it, may read


@dataclass
class Kernel:
    name: str
    parameters: list[Variable]
    max_threads: int
    variables: dict[int, Variable]  # by address
    register_bits: dict[str, int]
    blocks: list[Block]


def load(ptx: str) -> dict[str, Kernel]:
    """Raises InvalidPtx for anything that it does not know, whether or not a launch would reach it."""
    module = parse(ptx)
    return {name: _kernel(function, module) for name, function in module.functions.items() if function.is_kernel}


def _names(operands: tuple[Operand, ...]) -> Iterator[tuple[str, int]]:
    """The registers, with their widths, and the symbols."""
    for operand in operands:
        if isinstance(operand, Register):
            yield operand
        elif isinstance(operand, Symbol):
            yield operand.name, 0
        elif isinstance(operand, Group):
            yield from _names(operand.items)
        elif isinstance(operand, (Address, Not)):
            yield from _names(operand[:1])


def _kernel(function: Function, module: Module) -> Kernel:
    blocks = flow.blocks_of(function, module)
    used = {integers.CARRY: 1}
    imported = {integers.CARRY}
    written: list[set[str]] = []
    for block in blocks:
        own: set[str] = set()
        for instruction in block.instructions:
            results = 0 if instruction.opcode.startswith(_WITHOUT_RESULT) else 1
            sources = dict(_names(instruction.operands[results:]))
            used |= sources
            imported |= sources.keys() - own
            own.update(dict(_names(instruction.operands[:results])))
            if ".cc." in instruction.opcode:
                own.add(integers.CARRY)
        if block.condition is not None:
            sources = dict(_names((block.condition,)))
            used |= sources
            imported |= sources.keys() - own
        written.append(own)
    addresses = {name: variable_address(k) for k, name in enumerate(sorted(used.keys() & module.variables.keys()))}
    position = {block: k for k, block in enumerate(blocks)}
    branch = Decoder(Instruction("bra", ()), addresses, used)
    decoded = [
        Block(
            [(_decode(Decoder(instruction, addresses, used)), instruction) for instruction in block.instructions],
            [position[successor] for successor in block.successors],
            None if block.condition is None else branch.reader(block.condition, "pred"),
            block.barrier,
            own & imported,
        )
        for block, own in zip(blocks, written, strict=True)
    ]
    variables = {address: module.variables[name] for name, address in addresses.items()}
    return Kernel(function.name, function.parameters, function.max_threads, variables, used, decoded)


def _decode(decoder: Decoder) -> Step:
    is_float = bool(decoder.types) and decoder.types[-1] in floats.FORMATS
    build = (floats.INSTRUCTIONS.get(decoder.name) if is_float else None) or _INSTRUCTIONS.get(decoder.name)
    if build is None:
        raise decoder.unknown()
    step = build(decoder)
    if decoder.modifiers:
        raise decoder.unknown()
    return step
