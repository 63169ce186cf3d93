"""Puts a check after every launch and library call, and refuses a program that lacks one.

Where a kernel can find a fault, the host also waits for that news before it relies on the kernel's results: before it
reads a number, calls a library, or returns.

    host.launch @gather_0 into (%y) { ... }
    host.check
    host.wait
    host.return %y
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import VerifyException

from kcompile.dialects import host, launches
from kcompile.dialects.queries import raises

_CHECKED = launches.LaunchOp | host.CallOp


@dataclass(frozen=True)
class InsertLaunchChecks(ModulePass):
    name = "insert-launch-checks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, host.FuncOp):
                _insert(function.body.block, False)


def _insert(block: Block, pending: bool) -> bool:
    """`pending` says whether a fault may be unreported, on entry and, as the result, on exit."""
    for op in list(block.ops):
        if pending and isinstance(op, host.ItemOp | host.CallOp | host.ReturnOp):
            block.insert_op_before(launches.WaitOp.create(location=op.location), op)
            pending = False
        if isinstance(op, _CHECKED) and not isinstance(op.next_op, launches.CheckOp):
            block.insert_op_after(launches.CheckOp.create(location=op.location), op)
        if isinstance(op, launches.LaunchOp):
            pending = pending or any(map(raises, op.walk()))
        elif isinstance(op, host.IfOp):
            pending = any([_insert(region.block, pending) for region in op.regions])
        elif isinstance(op, host.WhileOp):
            pending = pending or any(map(raises, op.walk()))
            _insert(op.body.block, pending)
    return pending


@dataclass(frozen=True)
class VerifyLaunchChecks(ModulePass):
    name = "verify-launch-checks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for inner in op.walk():
            if isinstance(inner, _CHECKED) and not isinstance(inner.next_op, launches.CheckOp):
                complaint = f"{inner.name} is not followed by host.check"
                inner.emit_error(complaint, VerifyException(complaint))
