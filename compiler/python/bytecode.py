"""CPython's bytecode as one small instruction set, the same for every version of Python.

Nearly every opcode becomes `apply`: it calls a function on the top of the stack, and pushes the result. So the
interpreter has one place where anything is read, changed or called, and a frame can be resumed after any of them.
`x[i] = v` is

    load v; load x; load i; bury 2; bury 2; apply (operator.setitem, 3); pop

The stack is as deep as CPython's, whose table of exception handlers counts on that.
"""

from __future__ import annotations

import builtins
import dis
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType
from typing import Any

from kcompile.python import protocols

NULL: Any = object()  # CPython's empty slot on the stack
RESULT = ".result"  # No user can spell this variable.

Step = tuple[Any, ...]


@dataclass(eq=False)
class Instruction:
    op: str
    arg: Any = None
    line: int | None = None
    position: Any = None  # in the source, with columns
    next: Instruction | None = None
    target: Instruction | None = None
    handler: Instruction | None = None  # `catch`, whose argument is the depth of the stack and whether it gets a lasti
    # `layout` fills these in.
    pc: int = -1
    loop: Any = None  # the innermost one that it is in
    head_of: Any = None  # the loop that can be rolled here
    live: frozenset[str] = field(default=frozenset(), repr=False)
    is_doomed: bool = False  # every path from it ends in `raise`

    def successors(self) -> list[Instruction]:
        return [item for item in (self.handler, self.target, self.next) if item is not None]


def _apply(function: Callable[..., Any], count: int, *constants: Any) -> list[Step]:
    return [*(("const", item) for item in constants), ("apply", (function, count + len(constants)))]


def _build(function: Callable[..., Any], count: int) -> list[Step]:
    """For functions that only put values together, and look at none."""
    return [("build", (function, count))]


def _into(method: Callable[..., Any], depth: int, count: int = 1) -> list[Step]:
    """Adds the top values to the container that lies `depth` below them."""
    return [("copy", depth + count), ("bury", count), *_apply(method, count + 1), ("pop",)]


def _function(code: CodeType, namespace: dict[str, Any]) -> Any:
    """A function cannot be given its closure later, so one that needs it waits as a pair."""
    return (code, namespace) if code.co_freevars else FunctionType(code, namespace)


def _with_part(part: Any, function: Any, flag: int) -> Any:
    if flag == 8:
        return FunctionType(*function, closure=part)  # type: ignore[misc]
    setattr(function, {1: "__defaults__", 2: "__kwdefaults__", 4: "__annotations__", 16: "__annotate__"}[flag],
            dict(zip(part[::2], part[1::2], strict=True)) if flag == 4 else part)  # fmt: skip
    return function


def _set_part(flag: int) -> list[Step]:
    return [("const", flag), *_build(_with_part, 3)]


def _pairs(*items: Any) -> list[tuple[Any, Any]]:
    return list(zip(items[::2], items[1::2], strict=True))


def _formatted(conversion: int, has_format: bool) -> list[Step]:
    converted = _apply(_CONVERSIONS[conversion], 1) if conversion else []
    return [("swap", 2), *converted, ("swap", 2), *_apply(format, 2)] if has_format else converted + _apply(format, 1)


def _attribute(name: str, is_method: Any) -> list[Step]:
    return [*_apply(getattr, 1, name), *([("const", NULL)] if is_method else [])]


def _global(name: str, is_called: int) -> list[Step]:
    load, null = [("globals",), *_apply(protocols.load_global, 1, name)], [("const", NULL)] * is_called
    return [*load, *null] if _IS_13 else [*null, *load]


def _jump_if(sense: bool) -> list[Step]:
    return [*_apply(operator.truth, 1), ("jump_if", sense)]


_CONVERSIONS: dict[int, Callable[[Any], str]] = {1: str, 2: repr, 3: ascii}
_ARITHMETIC = "add and_ floordiv lshift matmul mul mod or_ pow rshift sub truediv xor".split()
_BINARY = [getattr(operator, name) for name in (*_ARITHMETIC, *(f"i{n.strip('_')}" for n in _ARITHMETIC), "getitem")]
_COMPARISONS = dict(zip(dis.cmp_op, (getattr(operator, name) for name in "lt le eq ne gt ge".split()), strict=True))
_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)
_INTRINSICS = {3: [], 5: _apply(operator.pos, 1), 6: _apply(tuple, 1)}
_OF_WITH = ("__enter__", "__exit__")
_NOT, _TO_BOOL = _apply(operator.not_, 1), _apply(bool, 1)
_SET_ITEM: list[Step] = [("bury", 2), ("bury", 2), *_apply(operator.setitem, 3), ("pop",)]  # from value, owner, key
_SET_ATTRIBUTE: list[Step] = [("bury", 2), ("bury", 2), *_apply(setattr, 3), ("pop",)]
_RETURN: list[Step] = [("store", RESULT), ("leave",)]
_IS_12, _IS_13, _IS_14 = (sys.version_info >= (3, minor) for minor in (12, 13, 14))

_SYNONYMS = {
    **dict.fromkeys(["LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_CLOSURE"], "LOAD_FAST"),
    **dict.fromkeys(["JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"], "JUMP_FORWARD"),
    **dict.fromkeys(["RESUME", "PRECALL", "EXTENDED_ARG", "COPY_FREE_VARS", "KW_NAMES", "NOT_TAKEN"], "NOP"),
    **{"END_SEND": "NOP", "POP_ITER": "POP_TOP", "LOAD_SMALL_INT": "LOAD_CONST"},
    **{"LOAD_FAST_BORROW_LOAD_FAST_BORROW": "LOAD_FAST_LOAD_FAST"},
    **{
        f"POP_JUMP_{way}_IF_{test}": f"POP_JUMP_IF_{test}"
        for way in ("FORWARD", "BACKWARD")
        for test in ("TRUE", "FALSE", "NONE", "NOT_NONE")
    },
}

# Each entry takes the opcode's raw argument and what that stands for.
_TRANSLATIONS: dict[str, Callable[[Any, Any], list[Step]]] = {
    "NOP": lambda n, v: [],
    "POP_TOP": lambda n, v: [("pop",)],
    "PUSH_NULL": lambda n, v: [("const", NULL)],
    "COPY": lambda n, v: [("copy", n)],
    "SWAP": lambda n, v: [("swap", n)],
    "LOAD_CONST": lambda n, v: [("const", v)],
    "LOAD_COMMON_CONSTANT": lambda n, v: [("const", _COMMON_CONSTANTS[n])],
    "LOAD_ASSERTION_ERROR": lambda n, v: [("const", AssertionError)],
    "LOAD_BUILD_CLASS": lambda n, v: [("const", builtins.__build_class__)],
    # variables
    "LOAD_FAST": lambda n, v: [("load", v)],
    "LOAD_FAST_AND_CLEAR": lambda n, v: [("take", v)],
    "STORE_FAST": lambda n, v: [("store", v)],
    "DELETE_FAST": lambda n, v: [("take", v), ("pop",)],
    "LOAD_FAST_LOAD_FAST": lambda n, v: [("load", v[0]), ("load", v[1])],
    "STORE_FAST_LOAD_FAST": lambda n, v: [("store", v[0]), ("load", v[1])],
    "STORE_FAST_STORE_FAST": lambda n, v: [("store", v[0]), ("store", v[1])],
    "MAKE_CELL": lambda n, v: [("take", v), *_build(lambda x: CellType(*[x] * (x is not NULL)), 1), ("store", v)],
    "LOAD_DEREF": lambda n, v: [("load", v), *_apply(protocols.load_cell, 1, v)],
    "STORE_DEREF": lambda n, v: [("load", v), ("const", "cell_contents"), *_SET_ATTRIBUTE],
    "DELETE_DEREF": lambda n, v: [("load", v), *_apply(delattr, 1, "cell_contents"), ("pop",)],
    "LOAD_GLOBAL": lambda n, v: _global(v, n & 1),
    "STORE_GLOBAL": lambda n, v: [("globals",), ("const", v), *_SET_ITEM],
    "DELETE_GLOBAL": lambda n, v: [("globals",), *_apply(operator.delitem, 1, v), ("pop",)],
    "IMPORT_NAME": lambda n, v: [("const", v), ("globals",), *_apply(protocols.import_module, 4)],
    "IMPORT_FROM": lambda n, v: [("copy", 1), *_apply(protocols.import_from, 1, v)],
    # attributes and items
    "LOAD_ATTR": lambda n, v: _attribute(v, _IS_12 and n & 1),
    "LOAD_METHOD": lambda n, v: _attribute(v, True),
    "LOAD_SUPER_ATTR": lambda n, v: [("const", NULL), ("bury", 2), ("call", (2, ())), *_attribute(v, n & 1)],
    "STORE_ATTR": lambda n, v: [("const", v), *_SET_ATTRIBUTE],
    "DELETE_ATTR": lambda n, v: [*_apply(delattr, 1, v), ("pop",)],
    "BINARY_SUBSCR": lambda n, v: _apply(operator.getitem, 2),
    "STORE_SUBSCR": lambda n, v: _SET_ITEM,
    "DELETE_SUBSCR": lambda n, v: [*_apply(operator.delitem, 2), ("pop",)],
    "BINARY_SLICE": lambda n, v: [*_build(slice, 2), *_apply(operator.getitem, 2)],
    "STORE_SLICE": lambda n, v: [*_build(slice, 2), *_SET_ITEM],
    # operators
    "BINARY_OP": lambda n, v: _apply(_BINARY[n], 2),
    "COMPARE_OP": lambda n, v: _apply(_COMPARISONS[v], 2) + (_apply(bool, 1) if _IS_13 and n & 16 else []),
    "IS_OP": lambda n, v: _apply(operator.is_, 2) + _NOT * n,
    "CONTAINS_OP": lambda n, v: [("swap", 2), *_apply(operator.contains, 2), *(_NOT if n else _apply(bool, 1))],
    "TO_BOOL": lambda n, v: _apply(bool, 1),
    "UNARY_NOT": lambda n, v: _NOT,
    "UNARY_NEGATIVE": lambda n, v: _apply(operator.neg, 1),
    "UNARY_POSITIVE": lambda n, v: _apply(operator.pos, 1),
    "UNARY_INVERT": lambda n, v: _apply(operator.invert, 1),
    "CALL_INTRINSIC_1": lambda n, v: _INTRINSICS.get(n, [("refuse", "a type parameter")]),
    # containers and strings
    "BUILD_TUPLE": lambda n, v: _build(lambda *items: items, n),
    "BUILD_LIST": lambda n, v: _build(lambda *items: list(items), n),
    "BUILD_SLICE": lambda n, v: _build(slice, n),
    "BUILD_SET": lambda n, v: [*_build(lambda *items: items, n), *_apply(set, 1)],
    "BUILD_MAP": lambda n, v: [*_build(_pairs, 2 * n), *_apply(dict, 1)],
    "BUILD_CONST_KEY_MAP": lambda n, v: _build(lambda *items: dict(zip(items[-1], items, strict=False)), n + 1),
    "LIST_TO_TUPLE": lambda n, v: _apply(tuple, 1),
    "LIST_APPEND": lambda n, v: _into(list.append, n),
    "LIST_EXTEND": lambda n, v: _into(list.extend, n),
    "SET_ADD": lambda n, v: _into(set.add, n),
    "SET_UPDATE": lambda n, v: _into(set.update, n),
    "MAP_ADD": lambda n, v: _into(dict.__setitem__, n, 2),
    "DICT_UPDATE": lambda n, v: _into(dict.update, n),
    "DICT_MERGE": lambda n, v: _into(protocols.merge_keywords, n),
    "UNPACK_SEQUENCE": lambda n, v: [*_apply(protocols.unpack, 1, n, None), ("spread",)],
    "UNPACK_EX": lambda n, v: [*_apply(protocols.unpack, 1, n & 255, n >> 8), ("spread",)],
    "FORMAT_VALUE": lambda n, v: _formatted(n & 3, bool(n & 4)),
    "CONVERT_VALUE": lambda n, v: _apply(_CONVERSIONS[n], 1),
    "FORMAT_SIMPLE": lambda n, v: _apply(format, 1),
    "FORMAT_WITH_SPEC": lambda n, v: _apply(format, 2),
    "BUILD_STRING": lambda n, v: _apply(protocols.joined, n),
    # calls
    "MAKE_FUNCTION": lambda n, v: (
        [("globals",), *_build(_function, 2)]
        + [step for flag in (8, 4, 2, 1) if (n or 0) & flag for step in _set_part(flag)]
    ),
    "SET_FUNCTION_ATTRIBUTE": lambda n, v: _set_part(n),
    "CALL": lambda n, v: [("call", (n, ()))],
    "CALL_KW": lambda n, v: [("call", (n, None))],
    "CALL_FUNCTION_EX": lambda n, v: [
        *([] if _IS_14 or n & 1 else [("const", NULL)]),
        *[("swap", 2), *_apply(tuple, 1), ("swap", 2), ("call_with",)],
    ],
    "RETURN_VALUE": lambda n, v: _RETURN,
    "RETURN_CONST": lambda n, v: [("const", v), *_RETURN],
    # jumps and loops
    "JUMP_FORWARD": lambda n, v: [("jump",)],
    "POP_JUMP_IF_TRUE": lambda n, v: _jump_if(True),
    "POP_JUMP_IF_FALSE": lambda n, v: _jump_if(False),
    "POP_JUMP_IF_NONE": lambda n, v: [*_build(lambda item: item is None, 1), ("jump_if", True)],
    "POP_JUMP_IF_NOT_NONE": lambda n, v: [*_build(lambda item: item is None, 1), ("jump_if", False)],
    "JUMP_IF_TRUE_OR_POP": lambda n, v: [("copy", 1), *_jump_if(True), ("pop",)],
    "JUMP_IF_FALSE_OR_POP": lambda n, v: [("copy", 1), *_jump_if(False), ("pop",)],
    "GET_ITER": lambda n, v: _apply(protocols.loop_iterator, 1, False),
    "FOR_ITER": lambda n, v: [("step",), *_apply(protocols.advance, 1), ("jump_if_done",)],
    "END_FOR": lambda n, v: [("const", None)] * _IS_13,  # a pop follows
    # generators
    "RETURN_GENERATOR": lambda n, v: [],  # the first `send` pushes what the next opcode pops
    "YIELD_VALUE": lambda n, v: [("yield",)],
    "GET_YIELD_FROM_ITER": lambda n, v: _apply(iter, 1),
    "SEND": lambda n, v: [("pop",), ("yield_from",), ("jump",)],
    # exceptions and `with`
    "RAISE_VARARGS": lambda n, v: [("raise", n)],
    "RERAISE": lambda n, v: [("raise", -1)],
    "PUSH_EXC_INFO": lambda n, v: [("begin_handling",)],
    "POP_EXCEPT": lambda n, v: [("end_handling",)],
    "CHECK_EXC_MATCH": lambda n, v: [("copy", 2), ("swap", 2), *_apply(isinstance, 2)],
    "BEFORE_WITH": lambda n, v: [*_apply(protocols.enter, 1), ("spread",)],
    "LOAD_SPECIAL": lambda n, v: [*_apply(protocols.context_method, 1, _OF_WITH[n & 1]), ("const", NULL)],
    "WITH_EXCEPT_START": lambda n, v: [("copy", 4 + _IS_14), ("copy", 2), *_apply(protocols.leave_on_error, 2)],
    # `match`
    "GET_LEN": lambda n, v: [("copy", 1), *_apply(len, 1)],
    "MATCH_SEQUENCE": lambda n, v: [("copy", 1), *_apply(protocols.is_sequence, 1)],
    "MATCH_MAPPING": lambda n, v: [("copy", 1), *_apply(protocols.is_mapping, 1)],
    "MATCH_KEYS": lambda n, v: [("copy", 2), ("copy", 2), *_apply(protocols.match_keys, 2)],
    "MATCH_CLASS": lambda n, v: _apply(protocols.match_class, 3, n),
}  # fmt: skip

_JUMPS = ("jump", "jump_if", "jump_if_done")
_ENDS = ("jump", "leave", "raise", "refuse", "return")
_TAKES_ANY_TRUTH = ("POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE", "UNARY_NOT")


def _steps(opcodes: list[Any], index: int, code: CodeType) -> list[Step]:
    def name(offset: int) -> str:
        found = opcodes[min(index + offset, len(opcodes) - 1)].opname
        return _SYNONYMS.get(found, found)

    opcode, own = opcodes[index], name(0)
    if own not in _TRANSLATIONS:
        return [("refuse", f"Python's instruction {opcode.opname}")]
    steps = _TRANSLATIONS[own](opcode.arg, opcode.argval)
    if steps[-1:] == _TO_BOOL:
        if next(name(offset) for offset in range(1, 5) if name(offset) != "NOP" or offset == 4) in _TAKES_ANY_TRUTH:
            return steps[:-1]  # a condition may stay a tensor
    if own == "GET_ITER" and name(-1).startswith("CALL"):
        return _apply(protocols.loop_iterator, 1, True)
    if own == "CALL":
        earlier = (opcodes[at] for at in reversed(range(index)))
        before = next(item for item in earlier if item.opname not in ("PRECALL", "EXTENDED_ARG"))
        return [("call", (opcode.arg, code.co_consts[before.arg]))] if before.opname == "KW_NAMES" else steps
    return steps


def translated(code: CodeType) -> list[Instruction]:
    """The instructions in the order of the bytecode, linked. The last is the one `return`."""
    bytecode: Any = dis.Bytecode(code)
    opcodes, line = list(bytecode), code.co_firstlineno
    groups: dict[int, list[Instruction]] = {}
    for index, opcode in enumerate(opcodes):
        line = opcode.positions.lineno or line
        steps = _steps(opcodes, index, code) or [("nop",)]
        groups[opcode.offset] = [Instruction(op, (*rest, None)[0], line, opcode.positions) for op, *rest in steps]
    end = Instruction("return", line=line)
    instructions = [*(item for group in groups.values() for item in group), end]
    for item, following in zip(instructions, instructions[1:], strict=False):
        item.next = None if item.op in _ENDS else following
        item.target = end if item.op == "leave" else None
    for opcode in opcodes:
        for item in groups[opcode.offset]:
            item.target = groups[opcode.argval][0] if item.op in _JUMPS else item.target
    for entry in bytecode.exception_entries:
        first = groups[entry.target][0]
        handler = Instruction("catch", (entry.depth, entry.lasti), first.line, next=first)
        for offset in filter(groups.__contains__, range(entry.start, entry.end, 2)):
            for item in groups[offset]:
                item.handler = handler if item.op not in ("leave", "nop", "jump") else None
    return instructions
