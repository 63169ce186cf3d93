"""Puts a function's instructions in an order that shows its structure, and finds its loops and live variables.

Every jump but a loop's `again` goes forward, and a loop's instructions lie together, between its `enter` and its
`again`. Paths that part on a test therefore meet again if the one that is furthest behind always runs first.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from dataclasses import dataclass
from types import CodeType

from kcompile.python import protocols
from kcompile.python.bytecode import RESULT, Instruction, translated

_FRAME_READERS = {"locals", "vars", "eval", "exec", "dir"}


@dataclass(eq=False)
class Loop:
    first: int
    head: int  # where it can be rolled: at the `step` of a `for`, or after the test of a `while`
    again: int
    is_comprehension: bool
    yields: bool


@dataclass(eq=False)
class Layout:
    name: str
    file: str
    first_argument: str | None
    cells: tuple[str, ...]
    instructions: list[Instruction]


_layouts: dict[int, Layout] = {}


def layout_of(code: CodeType) -> Layout:
    if id(code) not in _layouts:
        _layouts[id(code)] = _laid_out(code)
        weakref.finalize(code, _layouts.pop, id(code), None)
    return _layouts[id(code)]


def _laid_out(code: CodeType) -> Layout:
    instructions = translated(code)
    _test_at_the_top(instructions)
    entry = Instruction("nop", line=code.co_firstlineno, next=instructions[0])
    loops = _loops(order := _ordered(entry))
    if entry in set().union(*loops.values()):  # a loop now has two ways in
        entry.next = translated(code)[0]
        loops = _loops(order := _ordered(entry))
    for header, body in loops.items():
        enter, again = (Instruction(op, line=header.line, next=header) for op in ("enter", "again"))
        for item in _ordered(entry):
            way_in = again if item in body else enter
            item.next, item.target = (way_in if end is header else end for end in (item.next, item.target))
    if loops:
        loops = _loops(order := _ordered(entry))
        order.sort(key=lambda item: [*(header.pc for header, body in loops.items() if item in body), item.pc])
    for pc, item in enumerate(order):
        item.pc = pc
    for header, body in loops.items():
        _describe(header, order[header.pc : header.pc + len(body)], code)
    first_argument = code.co_varnames[0] if code.co_argcount else None
    lasting = {"__class__", first_argument} if "__class__" in code.co_freevars else set()
    if _FRAME_READERS.intersection(code.co_names):
        lasting = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    _analyse(order, frozenset(filter(None, lasting)), bool(loops))
    return Layout(code.co_name, code.co_filename, first_argument, code.co_cellvars, order)


def _test_at_the_top(instructions: list[Instruction]) -> None:
    """Before 3.14, Python repeats the test of a `while` after its body. This jumps back to the first one instead."""
    kept = [item for item in instructions if item.op not in ("nop", "jump", "jump_if")]
    places = {item: position for position, item in enumerate(instructions)}
    for jump in instructions:
        if jump.target is None or places[jump.target] > places[jump]:
            continue
        top, bottom = ([item for item in kept if places[item] < places[end]] for end in (jump.target, jump))
        found = None
        for first, second in zip(reversed(top), reversed(bottom), strict=False):
            if (first.op, first.position) != (second.op, second.position) or places[second] < places[jump.target]:
                break
            found = first, second
        if found and found[0].position.col_offset != found[0].position.end_col_offset:  # or it is generated code
            found[1].op, found[1].target, found[1].next, found[1].handler = "jump", found[0], None, None


def _ordered(entry: Instruction) -> list[Instruction]:
    """What can be reached, in reverse postorder, and numbered so."""
    done, seen, pending = [], {entry}, [(entry, iter(entry.successors()))]
    while pending:
        for following in pending[-1][1]:
            if following not in seen:
                seen.add(following)
                pending.append((following, iter(following.successors())))
                break
        else:
            done.append(pending.pop()[0])
    for pc, item in enumerate(reversed(done)):
        item.pc = pc
    return done[::-1]


def _loops(order: list[Instruction]) -> dict[Instruction, set[Instruction]]:
    """Each loop's first instruction, outer ones first, with all that can get back to it."""
    sources: dict[Instruction, list[Instruction]] = defaultdict(list)
    for item in order:
        for following in item.successors():
            sources[following].append(item)
    loops = {}
    for header in order:
        if pending := [item for item in sources[header] if item.pc >= header.pc]:
            body = loops[header] = {header}
            while pending:
                if (item := pending.pop()) not in body:
                    body.add(item)
                    pending += sources[item]
    return loops


def _describe(header: Instruction, body: list[Instruction], code: CodeType) -> None:
    head, reach, last = header, header.pc, body[-1].pc
    for item in body if header.op != "step" else ():
        if item.op in ("store", "pop", "enter", "yield"):
            break
        inside = [end for end in (item.next, item.target) if end is not None and end.pc <= last]
        reach = max([reach, *(end.pc for end in inside)])
        if item.op == "jump_if" and len(inside) == 1 and reach == item.pc + 1 < last:
            head = inside[0]
    appends = any(item.op == "apply" and item.arg[0] is list.append for item in body)
    yields = any(item.op.startswith("yield") for item in body)
    loop = head.head_of = Loop(header.pc, head.pc, last, appends or code.co_name == "<genexpr>", yields)
    for item in body:
        item.loop = loop


def _analyse(order: list[Instruction], lasting: frozenset[str], has_loops: bool) -> None:
    for item in order:
        item.live, item.is_doomed = lasting, True
    is_settled = False
    while not is_settled:
        is_settled = True
        for item in reversed(order):
            ends = [end for end in (item.next, item.target) if end is not None]
            live = ends[0].live.union(ends[1].live) if len(ends) > 1 else ends[0].live if ends else lasting
            if item.op == "store" and item.arg not in lasting:
                live = live - {item.arg}
            elif item.op in ("load", "take", "return"):
                live = live | {item.arg or RESULT}
            live = live | item.handler.live if item.handler else live
            is_doomed = item.op not in ("return", "again", "yield", "yield_from") and all(end.is_doomed for end in ends)
            if (live, is_doomed) != (item.live, item.is_doomed):
                item.live, item.is_doomed, is_settled = live, is_doomed, not has_loops


def handlers(instruction: Instruction) -> list[Instruction]:
    """Those that an error here would meet, the innermost first."""
    found: list[Instruction] = []
    while (handler := instruction.handler) is not None and handler not in found and handler.next is not None:
        found.append(handler)
        instruction = handler.next
    return found


def cleanups(instruction: Instruction) -> list[Instruction]:
    """The handlers of each `with` and `finally` that it stands in, the innermost first."""
    found = (item for item in handlers(instruction) if item.next is not None and item.next.op == "begin_handling")
    return [item for item in found if not is_except(item)]


def is_except(handler: Instruction) -> bool:
    """Whether a handler is that of an `except`, and not of a `finally` or a `with`."""
    item = handler.next
    if item is None or item.op != "begin_handling" or item.next is None:
        return False
    if (item := item.next).op == "pop":
        return True
    while item.next is not None and item.op not in ("swap", "store", "pop", "call", "jump_if"):
        if item.op == "apply" and item.arg[0] is protocols.leave_on_error:
            return False
        item = item.next
    return item.op == "swap" and item.next is not None and item.next.arg == (isinstance, 2)
