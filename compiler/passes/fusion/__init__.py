"""Fusion: decides which tensors are stored, and which nests share a kernel.

Expects one small nest for each op, with views inlined. Leaves few large nests. Each result of a nest is a *stage*, and
a block's stages are decided from the last to the first, so that all of a stage's readers are known by then:

- A map is inlined at its reads unless computing it again would cost more than storing it. A row reduction is a map
  whose value is a fold; it is inlined where the fold would run once for each row.
- A stored stage joins a later kernel if they share an outer loop and an operand, and nothing between them reads it.
- Scatters that are chained with one combiner, or added, become one stage. Otherwise a scatter's result is a barrier.
- Raising is an effect: a check that inlining would narrow or drop gets a stage of its own.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from kcompile import backend
from kcompile.dialects import host
from kcompile.dialects.queries import Captures
from kcompile.passes.fusion.costs import Estimator
from kcompile.passes.fusion.planner import fuse_block


@dataclass(frozen=True)
class Fuse(ModulePass):
    name = "fuse"
    takes_drafts = True

    costs: backend.Costs = backend.Costs()
    target: str | None = None
    """For `kcompile-opt`: the backend whose costs to take instead."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        costs = backend.find(self.target).costs() if self.target else self.costs
        for function in op.ops:
            if isinstance(function, host.FuncOp):
                fuse_block(function.body.block, Estimator(function.hints, costs), Captures())
