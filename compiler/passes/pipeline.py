"""The passes in order: from a module of tensor ops to a host program that launches kernels."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections.abc import Iterable, Iterator, Sequence

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.passes import ModulePass

from kcompile.backend import Backend
from kcompile.dialects import contraction, host, loops, procedures, scatter, schedule, sizes, tensor, tiles
from kcompile.nests import drafts
from kcompile.passes.accumulate_in_place import AccumulateInPlace
from kcompile.passes.buffers import AllocateBuffers
from kcompile.passes.fusion import Fuse
from kcompile.passes.inline_views import InlineViews
from kcompile.passes.launch_checks import InsertLaunchChecks, VerifyLaunchChecks
from kcompile.passes.lower_contractions import LowerContractions
from kcompile.passes.lower_to_loops import LowerToLoops
from kcompile.passes.predicate_masks import PredicateMasks
from kcompile.passes.prove_bounds import ProveBounds
from kcompile.passes.unify_sizes import UnifySizes
from kcompile.passes.verification import Verifier
from kcompile.passes.verify_devices import VerifyDevices

PASSES: tuple[type[ModulePass], ...] = (
    VerifyDevices,
    LowerContractions,
    PredicateMasks,
    LowerToLoops,
    ProveBounds,
    AccumulateInPlace,
    InlineViews,
    UnifySizes,
    Fuse,
    AllocateBuffers,
    InsertLaunchChecks,
    VerifyLaunchChecks,
)

_MANY_OBJECTS = 100_000

verify_each_pass = False
"""The tests set this. Verifying costs about as much as a pass."""


def stages(device: str, used: Sequence[Backend]) -> dict[str, list[ModulePass]]:
    """The passes that lead to each stage of the IR. The last backend is the target."""
    return {
        "tensor": [VerifyDevices(device)],
        "loops": [
            LowerContractions(),
            PredicateMasks(),
            LowerToLoops(drafts=True),
            ProveBounds(),
            AccumulateInPlace(),
            InlineViews(),
            UnifySizes(),
            *(step for backend in used for step in backend.before_fusion()),
            Fuse(costs=used[-1].costs()),
        ],
        "host": [
            *(step for backend in used for step in backend.before_buffers()),
            AllocateBuffers(),
            *(step for backend in used for step in backend.schedule()),
            InsertLaunchChecks(),
            VerifyLaunchChecks(),
        ],
    }


def run(steps: Iterable[ModulePass], module: ModuleOp, verify: Verifier) -> None:
    """Only a pass that sets `takes_drafts` is shown one, and none is left at the end."""
    with compiling():
        try:
            for step in steps:
                if not getattr(step, "takes_drafts", False):
                    drafts.write_out(module)
                step.apply(context(), module)
                if verify_each_pass:
                    verify(module)
        finally:
            drafts.write_out(module)


@functools.cache
def context() -> Context:
    """Ours alone: xDSL has a `tensor` dialect too."""
    ours = Context()
    for dialect in (Builtin, tensor.Tensor, scatter.Scatter, loops.Loops, schedule.Schedule, host.Host):
        ours.load_dialect(dialect)
    for op in (*procedures.OPS, *tiles.OPS, contraction.ContractOp):
        ours.load_op(op)
    return ours


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Rewriting recurses along chains of thousands of ops. And each full garbage collection that its many small
    objects set off would walk all of torch's, for a third of the compile time."""
    limit, collects = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(max(limit, 30_000))
    gc.disable()
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        sizes.forget()
        if collects:
            if gc.get_count()[0] > _MANY_OBJECTS:
                gc.collect(1)  # or what survives would be walked once for each of the two young generations
            gc.enable()
