"""Cuts a kernel into basic blocks, in an order that brings diverged threads back together.

The machine always runs the earliest block at which threads wait. Here a block comes after all that can reach it
without going round a loop, a loop has one latch at its end, and its exits come after that. So threads that took the
two sides of a branch, or left a loop in different rounds, meet again before any goes on.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kcompile.backends.simulator.faults import InvalidPtx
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
)

BARRIERS = {"bar.sync", "bar.cta.sync", "barrier.sync", "barrier.sync.aligned", "barrier.cta.sync.aligned"}


@dataclass(eq=False)
class Block:
    """Without successors the threads exit. With a condition, they take the first successor where it holds."""

    instructions: list[Instruction] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list)
    condition: Operand | None = None
    barrier: Instruction | None = None  # threads wait here before they go on


def blocks_of(kernel: Function, module: Module) -> list[Block]:
    entry = _split(list(_inline(kernel, module, "", {}, itertools.count())))
    depth = _close_loops(entry)
    return _postorder(entry, lambda block: sorted(block.successors, key=depth.__getitem__))[::-1]


def _inline(
    function: Function, module: Module, prefix: str, bound: dict[str, str], calls: Iterator[int]
) -> Iterator[Instruction | Symbol]:
    """The body with its calls expanded. Arguments and results pass through registers named after their slots."""
    if prefix.count("/") > 16:
        raise InvalidPtx(f"{function.name} is recursive")
    own = {parameter.name for parameter in function.parameters} if function.is_kernel else set()
    for item in function.body:
        if isinstance(item, Symbol):
            yield Symbol(prefix + item.name)
            continue
        if prefix:
            operands = tuple(_renamed(operand, prefix) for operand in item.operands)
            item = item._replace(operands=operands, guard=item.guard and _renamed(item.guard, prefix))
        name, *modifiers = item.opcode.split(".")
        if name == "bra":
            yield item._replace(opcode="bra", operands=(Symbol(prefix + _name(item.operands[0])),))
        elif name == "ret":
            yield item._replace(opcode="bra", operands=(Symbol(prefix + "/end"),))
        elif name == "call" and item.guard is None:
            callee, slots = _callee(item, module)
            inner = {slot: bound.get(argument, prefix + argument) for slot, argument in slots.items()}
            for inlined in _inline(callee, module, f"{prefix}{next(calls)}/", inner, calls):
                yield inlined if isinstance(inlined, Symbol) else inlined._replace(line=inlined.line or item.line)
        elif "param" in modifiers:
            address, data = item.operands if name == "st" else reversed(item.operands)
            if not isinstance(address, Address):
                raise InvalidPtx(f"cannot parse {item.text.strip()!r}")
            slot = _name(address.base)
            if slot in own:
                yield item
                continue
            bits = int(modifiers[-1][1:])
            for k, part in enumerate(data.items if isinstance(data, Group) else [data]):
                cell = Register(f"{bound.get(slot, prefix + slot)}+{address.offset + k * bits // 8}:{bits}", bits)
                yield item._replace(opcode=f"mov.b{bits}", operands=(cell, part) if name == "st" else (part, cell))
        else:
            yield item
    yield Symbol(prefix + "/end")


def _name(operand: Operand) -> str:
    if not isinstance(operand, Symbol):
        raise InvalidPtx(f"expected a name, found {operand}")
    return operand.name


def _callee(call: Instruction, module: Module) -> tuple[Function, dict[str, str]]:
    """The function that is called, and the caller's slot for each of its results and parameters."""
    name = next(operand.name for operand in call.operands if isinstance(operand, Symbol))
    if name not in module.functions:
        raise InvalidPtx(f"{name} is called but not defined")
    callee = module.functions[name]
    slots = [_name(item) for operand in call.operands if isinstance(operand, Group) for item in operand.items]
    return callee, dict(zip((variable.name for variable in callee.results + callee.parameters), slots, strict=True))


def _renamed(operand: Operand, prefix: str) -> Operand:
    match operand:
        case Register(name, bits):
            return Register(prefix + name, bits)
        case Address(base, offset):
            return Address(_renamed(base, prefix), offset)
        case Group(items):
            return Group(tuple(_renamed(item, prefix) for item in items))
        case Not(predicate):
            return Not(_renamed(predicate, prefix))
    return operand


def _split(body: list[Instruction | Symbol]) -> Block:
    labelled = {item.name: Block() for item in body if isinstance(item, Symbol)}
    entry = block = Block()
    for item in body:
        if isinstance(item, Symbol):
            block.successors = [labelled[item.name]]
            block = labelled[item.name]
            continue
        if item.opcode == "bra":
            if _name(item.operands[0]) not in labelled:
                raise InvalidPtx(f"unknown label in {item.text.strip()!r}")
            taken, following = labelled[_name(item.operands[0])], Block()
        elif item.opcode == "exit":
            taken, following = Block(), Block()
        elif item.opcode in BARRIERS and item.operands == (0,):
            following = Block()
            taken = Block(successors=[following], barrier=item)
        elif item.guard is not None:
            following = Block()
            taken = Block([item], [following])
        else:
            block.instructions.append(item)
            continue
        block.condition = item.guard
        block.successors = [taken] if item.guard is None else [taken, following]
        block = following
    return entry


def _postorder(entry: Block, successors: Callable[[Block], list[Block]]) -> list[Block]:
    order, seen, stack = [], {entry}, [(entry, iter(successors(entry)))]
    while stack:
        block, rest = stack[-1]
        following = next((other for other in rest if other not in seen), None)
        if following is None:
            order.append(block)
            stack.pop()
        else:
            seen.add(following)
            stack.append((following, iter(successors(following))))
    return order


def _close_loops(entry: Block) -> dict[Block, int]:
    """Gives each loop a single latch, and returns how many loops each block is in."""
    order = _postorder(entry, lambda block: block.successors)[::-1]
    position = {block: k for k, block in enumerate(order)}
    predecessors: dict[Block, list[Block]] = {block: [] for block in order}
    for block in order:
        for successor in block.successors:
            predecessors[successor].append(block)
    depth = dict.fromkeys(order, 0)
    latches = {}
    for header in order:
        sources = [block for block in predecessors[header] if position[block] >= position[header]]
        if not sources:
            continue
        members, pending = {header}, list(sources)
        while pending:
            block = pending.pop()
            if block not in members and position[block] > position[header]:
                members.add(block)
                pending += predecessors[block]
        for block in members:
            depth[block] += 1
        if len(sources) > 1:
            latch = Block(successors=[header])
            latches[latch] = header
            for block in sources:
                block.successors = [latch if other is header else other for other in block.successors]
    return depth | {latch: depth[header] for latch, header in latches.items()}
