"""The target "python": each kernel becomes a plain Python function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from kcompile.backend import Allocator, Backend, Code, Failure, Runner
from kcompile.host.kernels import Kernel
from kcompile_python import runtime
from kcompile_python.source import source_of


class PythonBackend(Backend):
    device_type = tensor_device_type = "cpu"
    stages = ("python",)

    def generate(self, kernels: Sequence[Kernel]) -> Code:
        return PythonCode(kernels)


class PythonCode(Code):
    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.kernels = kernels

    def text(self, stage: str) -> str:
        return "\n\n".join(map(source_of, self.kernels))

    def load(self, device: torch.device) -> Runner:
        return PythonRunner([_launcher(kernel) for kernel in self.kernels])


class PythonRunner(Runner):
    def __init__(self, launchers: list[Callable[..., Failure]]) -> None:
        self.launchers = launchers

    def allocator(self, size: int | None) -> Allocator:
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _launcher(kernel: Kernel) -> Callable[..., Failure]:
    namespace = {**vars(runtime), "faults": kernel.faults()}
    exec(compile(source_of(kernel), f"<kernel {kernel.name}>", "exec"), namespace)
    function = namespace[kernel.name]

    def launch(*arguments: Any) -> Failure:
        # Overflow and division by zero are not errors in a kernel.
        with np.errstate(all="ignore"):
            return function(*(runtime.array(x) if isinstance(x, torch.Tensor) else x for x in arguments))

    return launch
