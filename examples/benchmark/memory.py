"""How much memory a call needs, and how fast the machine moves it."""

import ctypes
import gc
import re
from pathlib import Path

import torch

from kcompile.backends.cpu.memory import release
from kcompile.cli.timing import race
from kcompile.compare import tensors


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(call, device):
    """The most memory that one call adds, whoever allocates it. None where that cannot be seen."""
    release()  # The buffers that kcompile keeps for later calls must count too.
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise the call reuses freed pages that still count as resident.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    except (AttributeError, OSError):
        return None
    before = _resident("VmRSS")
    call()
    return max(0, _resident("VmHWM") - before)


def size_in_bytes(value):
    def parts(tensor):
        return (tensor.crow_indices(), tensor.col_indices(), tensor.values()) if tensor.is_sparse_csr else (tensor,)

    return sum(part.nbytes for tensor in tensors(value) for part in parts(tensor))


def bandwidth(device):
    """Bytes read plus bytes written per second, by a copy between two buffers far larger than any cache."""
    source, destination = (torch.ones(64 << 20, device=device) for _ in range(2))
    return 2 * source.nbytes / race({"copy": lambda: destination.copy_(source)}, device=device)["copy"]
