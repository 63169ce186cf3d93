"""The CPU backend: explicit vector code for this machine, run on torch's threads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from xdsl.passes import ModulePass

from kcompile.backend import Backend, Code, Costs, Kernel, Runner
from kcompile.backends.cpu import machine, tuning
from kcompile.backends.cpu.code import CpuCode, CpuRunner
from kcompile.backends.cpu.schedule import PASSES, FixParts
from kcompile.backends.cpu.schedule.drawing import DrawInLanes
from kcompile.backends.cpu.schedule.grouping import GroupScatters
from kcompile.backends.cpu.schedule.ordering import ReadInOrder
from kcompile.backends.cpu.tiling import TileRows


class CpuBackend(Backend):
    device_type = tensor_device_type = "cpu"
    stages = ("llvm", "asm")

    def costs(self) -> Costs:
        return tuning.costs()

    def before_fusion(self) -> Sequence[ModulePass]:
        return [DrawInLanes(), GroupScatters()]

    def before_buffers(self) -> Sequence[ModulePass]:
        return [ReadInOrder(), TileRows()]

    def schedule(self) -> Sequence[ModulePass]:
        return [*(step() for step in PASSES), *[FixParts()] * torch.are_deterministic_algorithms_enabled()]

    def generate(self, kernels: Sequence[Kernel]) -> Code:
        return CpuCode(kernels)

    def fingerprint(self) -> str | None:
        """A subclass is someone else's source, whose changes would go unnoticed."""
        return machine.fingerprint() if type(self) is CpuBackend else None

    def restore(self, image: Any, device: torch.device) -> Runner:
        return CpuRunner(*image)

    @classmethod
    def passes(cls) -> Sequence[type[ModulePass]]:
        return [DrawInLanes, GroupScatters, ReadInOrder, TileRows, *PASSES, FixParts]
