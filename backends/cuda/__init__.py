"""NVIDIA GPUs: nests become PTX, which runs through CuPy on a device, or in a simulator on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from xdsl.passes import ModulePass

from kcompile.backend import Backend, Code, Costs, Kernel
from kcompile.backends.cuda import cupy_driver, mailboxes, ptx, statuses, tuning
from kcompile.backends.cuda.code import CudaCode
from kcompile.backends.cuda.driver import Driver, DriverError
from kcompile.backends.cuda.schedule import ScheduleCuda
from kcompile.backends.cuda.schedule.tiling import TileRowsOnGpu
from kcompile.backends.cuda.simulator_driver import SIMULATOR
from kcompile.backends.simulator import counters


class CudaBackend(Backend):
    device_type: ClassVar[str] = "cuda"
    tensor_device_type: ClassVar[str] = "cuda"
    stages: ClassVar[tuple[str, ...]] = ("llvm", "ptx")

    def connect(self) -> Driver:
        return cupy_driver.connect()

    def check_available(self) -> None:
        self.connect()

    def costs(self) -> Costs:
        return tuning.COSTS

    def before_buffers(self) -> Sequence[ModulePass]:
        deterministic = torch.are_deterministic_algorithms_enabled()
        return [TileRowsOnGpu(deterministic), ScheduleCuda(deterministic, self.arch)]

    def schedule(self) -> Sequence[ModulePass]:
        return [ScheduleCuda(arch=self.arch)]

    def generate(self, kernels: Sequence[Kernel]) -> Code:
        arch = ptx.architecture_for(kernels[0].device if kernels else "cuda", self.arch)
        return CudaCode(kernels, arch, self.connect, self.checks)

    @classmethod
    def passes(cls) -> Sequence[type[ModulePass]]:
        return [TileRowsOnGpu, ScheduleCuda]

    @classmethod
    def check_pending(cls) -> None:
        for (driver, device), mailbox in list(mailboxes.deferred.items()):
            try:
                driver.wait(device, every_stream=True)
            except DriverError as error:
                raise statuses.launch_error(f"earlier work on {device} failed", error.status, None) from None
            if failure := mailbox.take():
                raise failure


class SimulatedCudaBackend(CudaBackend):
    """The same PTX and host program, on CPU tensors."""

    tensor_device_type: ClassVar[str] = "cpu"

    def connect(self) -> Driver:
        return SIMULATOR

    def profile(self, call: Callable[[], object]) -> str | None:
        with SIMULATOR.counting() as launches:
            call()
        return counters.table(launches)
