"""The driver layer for a real GPU, through CuPy."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from kcompile.backends.cuda.driver import Argument, DriverError, Launcher
from kcompile.errors import BackendUnavailable, message
from kcompile.runtime import private


def install_command() -> str:
    """CuPy must be built for the same major version of CUDA as torch."""
    major = (torch.version.cuda or "13").split(".")[0]
    return f'pip install "kcompile[cuda{major}]"'


def obstacles() -> list[str]:
    """Why kernels cannot run on a GPU here, each with its remedy. Empty if they can."""
    found = []
    if torch.version.cuda is None:
        mend = "pip install --force-reinstall torch"
        found.append(f"torch {torch.__version__} is built without CUDA. Install a CUDA build: {mend}")
    try:
        import cupy
    except ImportError as error:
        state = "is not installed" if error.name == "cupy" else "fails to import"
        return [*found, f"CuPy {state}. Install it: {install_command()}"]
    driver, runtime = cupy.cuda.runtime.driverGetVersion() // 1000, cupy.cuda.driver.get_build_version() // 1000
    if not driver:
        found.append("There is no NVIDIA driver. Install one, then check it: nvidia-smi")
    elif driver < runtime:
        mend = f'pip uninstall cupy-cuda{runtime}x && pip install "kcompile[cuda{driver}]"'
        found.append(f"The driver supports CUDA {driver} and CuPy needs {runtime}. Update the driver, or: {mend}")
    elif torch.version.cuda and not torch.cuda.is_available():
        found.append("torch sees no GPU. Check CUDA_VISIBLE_DEVICES, and that the driver is new enough: nvidia-smi")
    return found


@functools.cache
def connect() -> CupyDriver:
    if found := obstacles():
        fallback = 'target="cuda-sim" runs the same kernels without a GPU.'
        raise BackendUnavailable(message('target "cuda" cannot run on this machine', None, [*found, fallback]))
    return CupyDriver()


class CupyDriver:
    def __init__(self) -> None:
        import cupy

        self.cupy = cupy
        self.errors = (cupy.cuda.driver.CUDADriverError, cupy.cuda.runtime.CUDARuntimeError)
        self.folder = tempfile.TemporaryDirectory(prefix="kcompile-ptx-", ignore_cleanup_errors=True)
        self.streams: dict[tuple[int, int], Any] = {}
        # CuPy has a CUDA runtime of its own. The one in which torch's libraries leave their errors is torch's.
        self.get_last_error: Callable[[], int] | None = getattr(
            ctypes.CDLL(private.EXTENSION_FILE), "cudaGetLastError", None
        )

    def multiprocessors(self, device: torch.device) -> int:
        return torch.cuda.get_device_properties(device).multi_processor_count

    def load(self, ptx: str, name: str, device: torch.device) -> Launcher:
        try:
            with self.cupy.cuda.Device(device.index):
                kernel = self.cupy.RawModule(path=self.file_of(ptx)).get_function(name)
        except self.errors as error:
            raise DriverError(error.status) from None
        return functools.partial(self.launch, kernel, device)

    def file_of(self, ptx: str) -> str:
        """RawModule takes PTX only from a file, and remembers modules by their path, so the name is the content's."""
        path = Path(self.folder.name, hashlib.sha256(ptx.encode()).hexdigest() + ".ptx")
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=self.folder.name, delete=False) as partial:
                partial.write(ptx)
            os.replace(partial.name, path)
        return str(path)

    def stream(self, device: torch.device) -> Any:
        """CuPy would use a stream of its own, which nothing orders with torch's work."""
        current = torch.cuda.current_stream(device)
        key = device.index, current.cuda_stream
        if key not in self.streams:
            self.streams[key] = self.cupy.cuda.Stream.from_external(current)
        return self.streams[key]

    def launch(
        self, kernel: Any, device: torch.device, blocks: int, threads: int, arguments: Sequence[Argument]
    ) -> None:
        if not 0 < blocks < 2**31:  # CuPy would quietly launch another number
            raise DriverError(1)
        packed = tuple([value.data_ptr() if isinstance(value, torch.Tensor) else value for value in arguments])
        try:
            with self.cupy.cuda.Device(device.index):
                kernel((blocks,), (threads,), packed, stream=self.stream(device))
        except self.errors as error:
            raise DriverError(error.status) from None

    def fresh(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def mailbox(self, words: int) -> torch.Tensor:
        """Pinned memory has the same address on the host and on every device."""
        return torch.zeros(words, dtype=torch.int64, device="cpu", pin_memory=True)

    def wait(self, device: torch.device, every_stream: bool = False) -> None:
        try:
            with self.cupy.cuda.Device(device.index) as current:
                (current if every_stream else self.stream(device)).synchronize()
        except self.errors as error:
            raise DriverError(error.status) from None

    def take_error(self) -> int:
        return self.get_last_error() if self.get_last_error else 0

    def capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()
