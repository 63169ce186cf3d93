"""The whole compiler, in order: from a module of tensor ops to a Python function that launches kernels."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp, StringAttr
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.printer import Printer

from kcompile import backend as backends
from kcompile.backend import Backend, Code
from kcompile.dialects import host, launches, loops, procedures, scatter, sizes, tensor
from kcompile.dialects.types import TensorType
from kcompile.errors import CompileError, Line
from kcompile.host.kernels import Kernel, device_of, source_lines
from kcompile.passes.buffers import AllocateBuffers
from kcompile.passes.fusion import Fuse
from kcompile.passes.inline_views import InlineViews
from kcompile.passes.launch_checks import InsertLaunchChecks, VerifyLaunchChecks
from kcompile.passes.lower_to_loops import LowerToLoops
from kcompile.passes.predicate_masks import PredicateMasks
from kcompile.passes.prove_bounds import ProveBounds
from kcompile.passes.unify_sizes import UnifySizes
from kcompile.passes.verify_devices import VerifyDevices
from kcompile.runtime import program

PASSES: tuple[type[ModulePass], ...] = (
    VerifyDevices,
    PredicateMasks,
    LowerToLoops,
    ProveBounds,
    InlineViews,
    UnifySizes,
    Fuse,
    AllocateBuffers,
    InsertLaunchChecks,
    VerifyLaunchChecks,
)

verify_each_pass = False
"""The tests set this. Verifying costs about as much as a pass."""


def _stages(device: str, used: Sequence[Backend]) -> dict[str, list[ModulePass]]:
    """The passes that lead to each stage of the IR."""
    return {
        "tensor": [VerifyDevices(device)],
        "loops": [
            PredicateMasks(),
            LowerToLoops(),
            ProveBounds(),
            InlineViews(),
            UnifySizes(),
            *(step for backend in used for step in backend.before_fusion()),
            Fuse(),
        ],
        "host": [
            *(step for backend in used for step in backend.before_buffers()),
            AllocateBuffers(),
            *(step for backend in used for step in backend.schedule()),
            InsertLaunchChecks(),
            VerifyLaunchChecks(),
        ],
    }


@functools.cache
def context() -> Context:
    """Ours alone: xDSL has a `tensor` dialect too."""
    ours = Context()
    for dialect in (Builtin, tensor.Tensor, scatter.Scatter, loops.Loops, host.Host):
        ours.load_dialect(dialect)
    for op in procedures.OPS:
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
        if collects:
            gc.enable()


@dataclass(frozen=True)
class Step:
    """A launch or a library call, as `explain` lists it."""

    name: str
    lines: list[Line]
    reason: str | None = None
    """Why what a kernel computes is stored, rather than fused into what reads it."""


class Compilation:
    """Runs the passes over `module`, in place, as far as it is asked to. So ask for stages in their order."""

    def __init__(self, module: ModuleOp, backend: Backend, device: str | None = None) -> None:
        self.module = module
        self.backend = backend
        (self.function,) = (op for op in module.ops if isinstance(op, host.FuncOp))
        # A GPU program may also compute on the CPU, as eager does with a CPU index.
        self._backends = {"cpu": backends.find("cpu"), backend.device_type: backend}
        self._remaining = _stages(device or backend.device_type, list(self._backends.values()))
        self._stages = tuple(self._remaining)

    def _advance(self, stage: str) -> None:
        while stage in self._remaining:
            with compiling():
                for step in self._remaining.pop(next(iter(self._remaining))):
                    step.apply(context(), self.module)
                    if verify_each_pass:
                        self.module.verify()

    def text(self, stage: str) -> str:
        if stage in self._stages:
            self._advance(stage)
            stream = io.StringIO()
            Printer(stream, print_debuginfo=True).print_op(self.module)
            return stream.getvalue() + "\n"
        if stage not in self.backend.stages:
            known = ", ".join((*self._stages, *self.backend.stages))
            raise CompileError(f"target {self.backend.name!r} has no stage {stage!r}; its stages are {known}")
        codes = [code for device, (_, code) in self._code.items() if self._backend_of(device) is self.backend]
        return "".join(code.text(stage) for code in codes or [self.backend.generate([])])

    def _backend_of(self, device: str) -> Backend:
        return self._backends[device.partition(":")[0]]

    @functools.cached_property
    def _kernels(self) -> list[Kernel]:
        self._advance("host")
        hints = self.function.hints
        return [Kernel(op, hints) for op in _host_ops(self.function.body.block) if isinstance(op, launches.LaunchOp)]

    @functools.cached_property
    def _code(self) -> dict[str, tuple[list[Kernel], Code]]:
        self._advance("host")
        found = {}
        for device in program.devices_used(self.function):
            if device.partition(":")[0] in self._backends:
                kernels = [kernel for kernel in self._kernels if device_of(kernel.op) == device]
                found[device] = kernels, self._backend_of(device).generate(kernels)
        return found

    @property
    def kernels(self) -> list[Step]:
        reasons = (kernel.launch.attributes.get("reason") for kernel in self._kernels)
        return [
            Step(kernel.name, kernel.lines, reason.data if isinstance(reason, StringAttr) else None)
            for kernel, reason in zip(self._kernels, reasons, strict=True)
        ]

    @property
    def library_calls(self) -> list[Step]:
        self._advance("host")
        calls = (op for op in _host_ops(self.function.body.block) if isinstance(op, host.CallOp))
        return [Step(call.callee.data, source_lines([call])) for call in calls]

    @property
    def temporary_bytes(self) -> int:
        """The most memory in use at once, at the hinted sizes, apart from the arguments and the results."""
        scratch = {
            kernel.launch: code.scratch_bytes(kernel) for kernels, code in self._code.values() for kernel in kernels
        }
        returned = host.yielded(self.function.body)
        results = {*returned, *(value.owner.base for value in returned if isinstance(value.owner, launches.ViewOp))}
        live: dict[object, int] = {}
        peak = 0
        for op in _host_ops(self.function.body.block):
            for value in op.results if isinstance(op, launches.AllocOp | host.CallOp) else ():
                if isinstance(value.type, TensorType) and value not in results:
                    live[value] = sizes.estimate(value.type.numel, self.function.hints) * value.type.dtype.itemsize
            peak = max(peak, sum(live.values()) + scratch.get(op, 0))  # type: ignore[call-overload]
            for freed in op.operands if isinstance(op, launches.FreeOp | host.YieldOp) else ():
                live.pop(freed, None)
        return peak

    def load(self) -> Callable[..., tuple[Any, ...]]:
        """The program. It trusts its arguments to have their declared types, and keeps none of the IR alive."""
        runners, launchers = {}, {}
        for device, (kernels, code) in self._code.items():
            runners[device] = code.load(self._real(device))
            pairs = zip(kernels, runners[device].launchers, strict=True)
            launchers.update({kernel.launch: (kernel, launcher) for kernel, launcher in pairs})
        return program.build(self.function, launchers, program.Devices(runners, self._real))  # type: ignore[arg-type]

    def _real(self, device: str) -> torch.device:
        backend = self._backends.get(device.partition(":")[0])
        stands_in = backend is not None and backend.tensor_device_type != backend.device_type
        return torch.device(backend.tensor_device_type if backend and stands_in else device)


def _host_ops(block: Block) -> Iterator[Operation]:
    for op in block.ops:
        yield op
        if isinstance(op, host.IfOp | host.WhileOp):
            for region in op.regions:
                yield from _host_ops(region.block)
