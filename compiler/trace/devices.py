"""How devices are traced, and what the IR calls them.

A torch without CUDA cannot make even fake CUDA tensors. There `cuda:N` is traced as `meta:N`, which keeps it apart
from the CPU, and from a real meta tensor, which has no index.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from kcompile import backend
from kcompile.options import Options


@cache
def _can_fake_cuda() -> bool:
    return torch.cuda.is_available()


def traced(device: torch.device) -> torch.device:
    if device.type != "cuda":
        return device
    if _can_fake_cuda():
        return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    return torch.device("meta", device.index or 0)


def named(name: str | int) -> torch.device:
    """The traced device for a `device=` argument."""
    return traced(torch.device("cuda", name) if isinstance(name, int) else torch.device(name))


def shown(device: torch.device) -> torch.device:
    """The inverse of `traced`."""
    return torch.device("cuda", device.index) if device.type == "meta" and device.index is not None else device


@dataclass(frozen=True)
class Target:
    """What the user asked for. With no target named, the tensors decide."""

    options: Options
    cpu_stands_in: bool = False  # CPU arguments are traced as if they were on the target
    has_library: bool = True  # an export has none

    def _backend(self, name: str) -> Any:
        return backend.find(name, arch=self.options.arch, checks=self.options.checks)

    def of_argument(self, device: torch.device) -> torch.device:
        if self.cpu_stands_in and self.options.target and device.type == "cpu":
            return traced(torch.device(self._backend(self.options.target).tensor_device_type))
        return device

    def place(self, devices: list[torch.device]) -> Placement:
        """`devices` are those of the traced tensors, the arguments first."""
        present = [shown(device) for device in dict.fromkeys(devices)]
        name = self.options.target or next((d.type for d in present if d.type not in ("cpu", "meta")), "cpu")
        chosen = self._backend(name)
        default = torch.device("cpu" if chosen.device_type == "cpu" else f"{chosen.device_type}:0")
        device = next((device for device in present if device.type == chosen.device_type), default)
        return Placement(chosen, device, self.options.strict, self.has_library)


@dataclass(frozen=True)
class Placement:
    """Where one compilation runs. A backend such as the simulator takes CPU tensors for its own device's."""

    backend: Any
    device: torch.device  # as the IR names it
    strict: bool
    has_library: bool = True

    def name(self, device: torch.device) -> str:
        """What the IR calls a traced device."""
        kind = self.backend.tensor_device_type
        return str(self.device if device.type == kind != self.backend.device_type else shown(device))

    def real(self, device: torch.device) -> torch.device:
        """Where the real tensors of a traced device are."""
        kind = self.backend.tensor_device_type
        return torch.device(kind) if shown(device) == self.device and kind != self.device.type else shown(device)
