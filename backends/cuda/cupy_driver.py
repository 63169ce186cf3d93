"""The driver layer for a real GPU, through CuPy."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import struct
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from kcompile.backend import Allocator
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


class _Parameters:
    """Room for a kernel's parameters, and the table of their addresses that CUDA takes."""

    def __init__(self, count: int) -> None:
        self.words = (ctypes.c_int64 * count)()
        self.table = (ctypes.c_void_p * count)(*(ctypes.addressof(self.words) + 8 * k for k in range(count)))
        self.address = ctypes.addressof(self.table)


class CupyDriver:
    """CuPy loads and launches. The few calls that its driver layer lacks go to libcuda itself."""

    takes_addresses = True

    def __init__(self) -> None:
        import cupy

        self.cupy = cupy
        self.errors = (cupy.cuda.driver.CUDADriverError, cupy.cuda.runtime.CUDARuntimeError)
        self.folder = tempfile.TemporaryDirectory(prefix="kcompile-ptx-", ignore_cleanup_errors=True)
        self.functions: list[Any] = []  # a module is unloaded with the last of its functions
        self.contexts: dict[int, int] = {}
        # CuPy has a CUDA runtime of its own. The one in which torch's libraries leave their errors is torch's.
        self.get_last_error: Callable[[], int] | None = getattr(
            ctypes.CDLL(private.EXTENSION_FILE), "cudaGetLastError", None
        )

    @functools.cached_property
    def libcuda(self) -> ctypes.CDLL:
        library = ctypes.CDLL("libcuda.so.1")
        library.cuStreamSynchronize.argtypes = [ctypes.c_void_p]
        library.cuStreamIsCapturing.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
        return library

    def multiprocessors(self, device: torch.device) -> int:
        return torch.cuda.get_device_properties(device).multi_processor_count

    def context(self, device: torch.device) -> int:
        """The device's primary context, which is the one that torch and CuPy use."""
        if (index := device.index) not in self.contexts:
            handle, context = ctypes.c_int(), ctypes.c_void_p()
            _require(self.libcuda.cuInit(0))
            _require(self.libcuda.cuDeviceGet(ctypes.byref(handle), index))
            _require(self.libcuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
            self.contexts[index] = context.value or 0
        return self.contexts[index]

    def within(self, context: int, call: Callable[..., Any], *arguments: Any) -> Any:
        """A thread's context may be another device's, or none. Stream 0 is the default stream of the current one."""
        api = self.cupy.cuda.driver
        try:
            if (previous := api.ctxGetCurrent()) == context:
                return call(*arguments)
            api.ctxSetCurrent(context)
            try:
                return call(*arguments)
            finally:
                api.ctxSetCurrent(previous)
        except self.errors as error:
            raise DriverError(error.status) from None

    def function(self, ptx: str, name: str, device: torch.device) -> int:
        try:
            with self.cupy.cuda.Device(device.index):
                self.functions.append(function := self.cupy.RawModule(path=self.file_of(ptx)).get_function(name).kernel)
        except self.errors as error:
            raise DriverError(error.status) from None
        return function.ptr

    def file_of(self, ptx: str) -> str:
        """RawModule takes PTX only from a file, and remembers modules by their path, so the name is the content's."""
        path = Path(self.folder.name, hashlib.sha256(ptx.encode()).hexdigest() + ".ptx")
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=self.folder.name, delete=False) as partial:
                partial.write(ptx)
            os.replace(partial.name, path)
        return str(path)

    def load(self, ptx: str, name: str, device: torch.device, threads: int, layout: str) -> Launcher:
        function, context, index = self.function(ptx, name, device), self.context(device), device.index
        within, launch_kernel, stream = self.within, self.cupy.cuda.driver.launchKernel, private.current_stream
        pack, idle = struct.Struct(layout).pack_into, list[_Parameters]()

        def launch(blocks: int, *arguments: Argument) -> None:
            # CUDA copies the parameters before it returns, but other threads run until then.
            try:
                room = idle.pop()
            except IndexError:
                room = _Parameters(len(layout))
            pack(room.words, 0, *arguments)
            within(context, launch_kernel, function, blocks, 1, 1, threads, 1, 1, 0, stream(index), room.address, 0)
            idle.append(room)

        return launch

    def allocator(self, device: torch.device) -> Allocator:
        index, current, empty = device.index, private.current_gpu, private.empty_on_current_gpu

        def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            if current() == index:
                return empty(shape, strides, dtype)
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

        return allocate

    def mailbox(self, words: int) -> torch.Tensor:
        """Pinned memory has the same address on the host and on every device."""
        return torch.zeros(words, dtype=torch.int64, device="cpu", pin_memory=True)

    def wait(self, device: torch.device, every_stream: bool = False) -> None:
        context = self.context(device)
        if every_stream:
            _require(self.within(context, self.libcuda.cuCtxSynchronize))
        else:
            _require(self.within(context, self.libcuda.cuStreamSynchronize, private.current_stream(device.index)))

    def take_error(self) -> int:
        return self.get_last_error() if self.get_last_error else 0

    def capturing(self, device: torch.device) -> bool:
        """torch's own test asks the current device. The default stream cannot be captured."""
        if not (stream := private.current_stream(device.index)):
            return False
        state = ctypes.c_int()
        self.within(self.context(device), self.libcuda.cuStreamIsCapturing, stream, ctypes.byref(state))
        return state.value != 0


def _require(status: int) -> None:
    if status:
        raise DriverError(status)
