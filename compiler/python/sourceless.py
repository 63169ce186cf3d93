"""What can be done for code that cannot be rewritten, above all because its source is not at hand.

Calls of `int`, `len`, `math.sqrt` and the like are redirected in the bytecode. A branch on tensor values is found by
running the whole function once for each path, which suits a few branches and no loop.
"""

from __future__ import annotations

import builtins
import dis
import math
import sys
from collections.abc import Callable
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from kcompile.python import branches, paths
from kcompile.python.forks import Undecided
from kcompile.python.functions import callee, is_replaced
from kcompile.python.session import session
from kcompile.trace import blocks, private
from kcompile.trace.recorder import active
from kcompile.trace.storages import Scope

_MOST_DECISIONS = 5  # on one path. Each doubles the number of traces


def _redirecting(function: Any) -> Any:
    return (lambda *args, **kwargs: callee(function)(*args, **kwargs)) if is_replaced(function) else function


class _Math(SimpleNamespace):
    __hash__ = object.__hash__  # type: ignore[assignment]  # it becomes a constant of a code object


_MATH = _Math(**{name: _redirecting(item) for name, item in vars(math).items()})


def redirected(code: CodeType, namespace: dict[str, Any]) -> CodeType:
    """The code, loading a constant where it loaded a global that `callee` replaces."""
    constants = [redirected(item, namespace) if isinstance(item, CodeType) else item for item in code.co_consts]
    words, instructions = bytearray(code.co_code), list(dis.get_instructions(code))
    for load, following in zip(instructions, instructions[1:], strict=False):
        if load.opname != "LOAD_GLOBAL" or load.arg is None or max(load.arg, len(constants)) > 255:
            continue
        is_called, is_builtin = load.arg & 1, load.argval not in namespace
        value = getattr(builtins, load.argval, None) if is_builtin else namespace[load.argval]
        if value is math or (is_builtin and is_called and is_replaced(value)):
            steps = [(dis.opmap["PUSH_NULL"], 0)] * is_called + [(dis.opmap["LOAD_CONST"], len(constants))]
            steps = steps[::-1] if sys.version_info >= (3, 13) else steps
            steps += [(dis.opmap["NOP"], 0)] * ((following.offset - load.offset) // 2 - len(steps))
            words[load.offset : following.offset] = bytes(byte for step in steps for byte in step)
            constants.append(_MATH if value is math else _redirecting(value))
    return code.replace(co_code=bytes(words), co_consts=tuple(constants))


def explore(call: Callable[[], Any], decisions: tuple[bool, ...] = ()) -> Any:
    """The result of `call`, given that the first tests on data come out as `decisions`."""
    recorder, before = active(), paths.snapshot(call)
    try:
        with recorder.inside(Scope(recorder.scope)) as scope:
            _follow(call, decisions)
    except Undecided as undecided:
        condition = undecided.condition
    else:
        condition = None
    before.undo()
    if condition is None:
        return _follow(call, decisions)
    # Only the test is kept from this run. Each arm starts the function again, and repeats its writes.
    entries = list(scope.adopted.values())
    test = blocks.Block.close(scope, entries, [condition])
    if any(node.is_random for node in test.graph.nodes):
        raise recorder.refusal("a function without source cannot both draw random numbers and branch on data")
    with torch.no_grad():
        (condition,) = blocks.replay(test, [entry.outer for entry in entries])
    return branches.branch(
        condition, lambda: explore(call, (*decisions, True)), lambda: explore(call, (*decisions, False))
    )


def _follow(call: Callable[[], Any], decisions: tuple[bool, ...]) -> Any:
    recorder, remaining = active(), iter(decisions)
    scope = recorder.scope

    def decide(value: Any) -> bool:
        condition = paths.truth(value)
        session().wanted_forks.add(recorder.line())
        decision = condition if isinstance(condition, bool) else next(remaining, None)
        if decision is not None:
            return decision
        if len(decisions) == _MOST_DECISIONS or recorder.scope is not scope or private.transforms_active():
            raise recorder.refusal(
                "this test on tensor values must be a plain `if` or `while`, in a function whose source is at hand",
                "Write it so, in a file, or use torch.where.",
            )
        raise Undecided(condition)

    session().decide = decide
    try:
        return call()
    finally:
        session().decide = None
