"""What a call for a GPU costs the host, against a libcuda that runs nothing. It needs CuPy and a C compiler.

PYTHONPATH=examples python -m benchmark.gpu_host
"""

import ctypes
import functools
import subprocess
import tempfile
import timeit
from pathlib import Path

import torch

import kcompile
from kcompile.backends.cuda import CudaBackend, cupy_driver
from kcompile.runtime import private

_FIELDS = "status capturing parameter_count launches waits function blocks threads stream context".split()


class Stub(ctypes.Structure):
    _fields_ = [*((name, ctypes.c_int64) for name in _FIELDS), ("parameters", ctypes.c_int64 * 16)]


class StubDriver(cupy_driver.CupyDriver):
    """All but loading and memory, which need CUDA's runtime, is the real driver layer's."""

    def multiprocessors(self, device):
        return 132

    def function(self, ptx, name, device):
        return 0xF00

    def mailbox(self, words):
        return torch.zeros(words, dtype=torch.int64)


def install():
    """Makes the target "cuda-stub", for CPU tensors. The stub stays loaded for as long as the process runs."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("stub_libcuda.c"), Path(folder, "libcuda.so.1")
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
        stub = Stub.in_dll(ctypes.CDLL(library), "stub")
    # A CPU tensor's device has no index.
    private.current_gpu, private.current_stream = type(None), {None: 0}.get
    private.empty_on_current_gpu = private.empty_on_cpu
    driver = StubDriver()
    driver.contexts[None] = 0

    class StubBackend(CudaBackend):
        tensor_device_type = "cpu"

        def connect(self):
            return driver

    kcompile.register_backend("cuda-stub", StubBackend)
    return stub, driver


def gathers(x, index, count):
    for _ in range(count):
        x = x[index].cumsum(0)
    return x


def calls():
    """By what they do, with their number of launches."""
    x, index = torch.ones(64, 64), torch.arange(64)
    cases = {
        "x + 1": (lambda x: x + 1, x),
        "x[index], which waits": (lambda x, index: x[index], x, index),
        "one gather and scan": (gathers, x, index, 1),
        "eleven gathers and scans": (gathers, x, index, 11),
    }
    for name, (function, *arguments) in cases.items():
        compiled = kcompile.compile(function, target="cuda-stub")
        compiled(*arguments)
        yield name, len(kcompile.explain(compiled, *arguments).kernels), functools.partial(compiled, *arguments)


def microseconds(call):
    return min(timeit.repeat(call, number=500, repeat=9)) / 500 * 1e6


if __name__ == "__main__":
    install()
    print("| Call | Launches | µs |\n|---|--:|--:|")
    for name, launches, call in calls():
        print(f"| {name} | {launches} | {microseconds(call):.1f} |")
