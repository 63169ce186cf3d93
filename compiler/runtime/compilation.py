"""One module on its way through the passes and a backend, to a Python function that launches kernels."""

from __future__ import annotations

import functools
import importlib
import io
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.printer import Printer

from kcompile import backend as backends
from kcompile import progress
from kcompile.backend import Backend, Code
from kcompile.dialects import host, launches, sizes
from kcompile.dialects.queries import device_of
from kcompile.dialects.types import TensorType
from kcompile.errors import CompileError, Line
from kcompile.host.kernels import Kernel, source_lines
from kcompile.passes import pipeline
from kcompile.passes.verification import Verifier
from kcompile.runtime import cache, host_code

_DOING = {"tensor": "importing", "loops": "fusing", "host": "scheduling"}  # on the way to each stage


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
        self._remaining = pipeline.stages(device or backend.device_type, list(self._backends.values()))
        self._stages, self._verifier = tuple(self._remaining), Verifier()

    def _advance(self, stage: str) -> None:
        while stage in self._remaining:
            with progress.stage(_DOING[name := next(iter(self._remaining))]):
                pipeline.run(progress.counted(self._remaining.pop(name), "pass"), self.module, self._verifier)

    @property
    def source(self) -> str:
        """The module as it is now."""
        stream = io.StringIO()
        with pipeline.compiling():
            Printer(stream, print_debuginfo=True).print_op(self.module)
        return stream.getvalue() + "\n"

    def text(self, stage: str) -> str:
        if stage in self._stages:
            self._advance(stage)
            return self.source
        if stage not in self.backend.stages:
            known = ", ".join((*self._stages, *self.backend.stages))
            raise CompileError(f"target {self.backend.name!r} has no stage {stage!r}; its stages are {known}")
        with progress.stage("generating code"):
            codes = [code for device, (_, code) in self._code.items() if self._backend_of(device) is self.backend]
            return "".join(code.text(stage) for code in codes or [self.backend.generate([])])

    @property
    def host_function(self) -> host.FuncOp:
        self._advance("host")
        return self.function

    def _backend_of(self, device: str) -> Backend:
        return self._backends[device.partition(":")[0]]

    @functools.cached_property
    def _kernels(self) -> list[Kernel]:
        self._advance("host")
        hints = self.function.hints
        return [
            Kernel(op, hints)
            for op in host_code.host_ops(self.function.body.block)
            if isinstance(op, launches.LaunchOp)
        ]

    @functools.cached_property
    def _code(self) -> dict[str, tuple[list[Kernel], Code]]:
        self._advance("host")
        found = {}
        for device in host_code.devices_used(self.function):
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
        calls = (op for op in host_code.host_ops(self.function.body.block) if isinstance(op, host.CallOp))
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
        for op in host_code.host_ops(self.function.body.block):
            for value in op.results if isinstance(op, launches.AllocOp | host.CallOp) else ():
                if isinstance(value.type, TensorType) and value not in results:
                    live[value] = sizes.estimate(value.type.numel, self.function.hints) * value.type.dtype.itemsize
            peak = max(peak, sum(live.values()) + scratch.get(op, 0))  # type: ignore[call-overload]
            for freed in op.operands if isinstance(op, launches.FreeOp | host.YieldOp) else ():
                live.pop(freed, None)
        return peak

    def load(self) -> Callable[..., tuple[Any, ...]]:
        """The program. It trusts its arguments to have their declared types, and keeps none of the IR alive."""
        real = functools.partial(_real, self.backend)
        self._advance("host")
        with pipeline.compiling(), progress.stage("generating code"):
            runners = {device: code.load(real(device)) for device, (_, code) in self._code.items()}
            kernels = {device: kernels for device, (kernels, _) in self._code.items()}
            ahead = [device for device in runners if runners[device].runs_ahead]
            loops = {device: code.loops for device, (_, code) in self._code.items() if not ahead}
            self._host_code = host_code.write(self.function, kernels, ahead, loops)
            return host_code.link(*self._host_code, runners, real)

    def image(self) -> tuple[Any, ...]:
        """After `load`: plain values from which `restored` makes the program again, with no IR and no compiler."""
        return *self._host_code, {device: code.image() for device, (_, code) in self._code.items()}


def maker(backend: Backend) -> str | None:
    """All that shapes a program's image besides its IR, or None if it must be compiled anew."""
    machine = None if pipeline.verify_each_pass else backend.fingerprint()
    settings = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    return machine and f"{_versions()} {backend!r} {machine} {settings}"


@functools.cache
def _versions() -> str:
    """Our source counts by its contents, since a checkout changes while its version stays."""
    packages = (importlib.import_module(name) for name in ("kcompile", "kcompile.dialects", "kcompile.backends"))
    files = sorted({file.resolve() for package in packages for file in Path(package.__path__[0]).rglob("*.py")})
    others = [sys.version, torch.__version__, str(torch.version.git_version), *map(version, ("xdsl", "sympy"))]
    return cache.key(*others, *(file.read_bytes() for file in files))


def restored(image: tuple[Any, ...], backend: Backend, lines: Mapping[Any, Any]) -> Callable[..., tuple[Any, ...]]:
    """`lines` says where each of the image's source lines is now. A line is a pair of a file and a number."""

    def moved(item: Any) -> Any:
        if type(item) is tuple and list(map(type, item)) == [str, int] and item in lines:
            return lines[item]
        if type(item) is dict:
            return {key: moved(value) for key, value in item.items()}
        return type(item)(map(moved, item)) if type(item) in (tuple, list) else item

    code, recipes, devices = moved(image)
    real = functools.partial(_real, backend)
    return host_code.link(
        code, recipes, {name: backend.restore(item, real(name)) for name, item in devices.items()}, real
    )


def _real(backend: Backend, device: str) -> torch.device:
    stands_in = device.partition(":")[0] == backend.device_type != backend.tensor_device_type
    return torch.device(backend.tensor_device_type if stands_in else device)
