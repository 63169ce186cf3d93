"""Verifying a module after each pass, without verifying again what the pass has left alone.

Most passes change few ops or none, and verifying an op takes ten times as long as seeing that it is as it was.
"""

from __future__ import annotations

from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.traits import NoTerminator

from kcompile.dialects import host, launches
from kcompile.dialects.queries import walk
from kcompile.dialects.syntax import require

_HOLDERS = ModuleOp, host.FuncOp, host.IfOp, host.WhileOp, launches.LaunchOp


def _state(op: Operation) -> tuple[Any, ...]:
    """Where the op stands, and then all of it but its attributes. It is compared, and never hashed."""
    values = (*op.operands, *op.results, *(argument for region in op.regions for argument in region.block.args))
    return (op.parent, op.next_op is None), op, values, [value.type for value in values], {**op.properties}


class Verifier:
    """An op is judged by its own attributes, and by the outermost op around it that only computes, such as its kernel.

    What holds launches, branches or loops is always verified again. Plans are the function's to judge.
    """

    def __init__(self) -> None:
        self._states: dict[Operation, tuple[Any, ...]] = {}
        self._wholes: dict[Operation, list[Any]] = {}
        self._attributes: dict[Operation, dict[str, Any]] = {}

    def __call__(self, module: Operation) -> None:
        ops = walk(module)
        states = {op: _state(op) for op in ops}
        attributes = {op: {**op.attributes} for op in ops}
        if [*states.items()] == [*self._states.items()] and attributes == self._attributes:
            return
        wholes, seen, known = {}, set[Operation](), set[Operation]()
        for whole in (op for op in ops if op not in seen and not isinstance(op, _HOLDERS)):
            seen.update(inside := walk(whole))
            wholes[whole] = [states[whole][1:], *(states[op] for op in inside[1:])]
            if wholes[whole] == self._wholes.get(whole):
                known.update(op for op in inside if attributes[op] == self._attributes[op])
                if states[whole] != self._states.get(whole):
                    known.discard(whole)
        # Inner ops come first, since an op's verifier takes those in it to be sound.
        for op in reversed(ops):
            if op not in known:
                op.verify(verify_nested_ops=False)
                for region in op.regions:
                    require(region.block.first_op or op.has_trait(NoTerminator), f"a block of {op.name} is empty")
        self._states, self._wholes, self._attributes = states, wholes, attributes
