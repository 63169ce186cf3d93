"""Verifying a module after each pass, without verifying again what the pass has left alone.

Most passes change few ops or none, and verifying an op takes ten times as long as seeing that it is as it was.
"""

from __future__ import annotations

from typing import Any

from xdsl.ir import Operation
from xdsl.traits import NoTerminator

from kcompile.dialects import loops
from kcompile.dialects.queries import walk
from kcompile.dialects.syntax import require


def _state(op: Operation) -> tuple[Any, ...]:
    """All of the op but its attributes. It is compared, and never hashed."""
    values = (*op.operands, *op.results, *(argument for region in op.regions for argument in region.block.args))
    return op, values, [value.type for value in values], {**op.properties}


class Verifier:
    """An op in a kernel is judged by that kernel's ops and its own attributes. Plans are the function's to judge."""

    def __init__(self) -> None:
        self._module: list[Any] = []
        self._kernels: dict[Operation, list[Any]] = {}
        self._attributes: dict[Operation, dict[str, Any]] = {}

    def __call__(self, module: Operation) -> None:
        ops = walk(module)
        states = {op: (*_state(op), op.parent) for op in ops}
        attributes = {op: {**op.attributes} for op in ops}
        if [*states.values()] == self._module and attributes == self._attributes:
            return
        kernels, known = {}, set()
        for kernel in (op for op in ops if isinstance(op, loops.KernelOp)):
            inside = walk(kernel)[1:]
            kernels[kernel] = [_state(kernel), *(states[op] for op in inside)]
            if kernels[kernel] == self._kernels.get(kernel):
                known.update(op for op in inside if attributes[op] == self._attributes[op])
        # Inner ops come first, since an op's verifier takes those in it to be sound.
        for op in reversed(ops):
            if op not in known:
                op.verify(verify_nested_ops=False)
                for region in op.regions:
                    require(region.block.first_op or op.has_trait(NoTerminator), f"a block of {op.name} is empty")
        self._module, self._kernels, self._attributes = [*states.values()], kernels, attributes
