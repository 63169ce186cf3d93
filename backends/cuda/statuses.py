"""CUDA's status codes, and the LaunchError that each becomes."""

from __future__ import annotations

from typing import NamedTuple

from kcompile.errors import LaunchError, Line, message


class Status(NamedTuple):
    name: str
    remedy: str


_DOCTOR = "Run `kcompile doctor`."
_RESOURCES = "The kernel needs more registers or shared memory than a block may have. Split the function in two."
_ARCHITECTURE = "The code is for another architecture. Leave out arch=, or give one no newer than the device's."
_STICKY = 'CUDA cannot be used again in this process. Run with checks="sync", or on "cuda-sim", to find the cause.'
_CAPTURE = 'Call the function once before capturing it, and compile it with checks="deferred".'

STATUSES = {
    1: Status("invalid value", "An argument or the size of the launch is out of range for this device."),
    2: Status("out of memory", "Free some GPU memory, for instance with torch.cuda.empty_cache()."),
    9: Status(
        "invalid configuration", "The launch has more blocks or threads than the device allows. Use a smaller batch."
    ),
    35: Status("insufficient driver", f"The NVIDIA driver is missing, or older than CuPy's CUDA. {_DOCTOR}"),
    100: Status("no device", "No GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES."),
    200: Status("invalid image", _ARCHITECTURE),
    209: Status("no binary for GPU", _ARCHITECTURE),
    218: Status(
        "invalid PTX", f'{_ARCHITECTURE} If it is right, ptxas names the fault in kcompile.emit(f, "ptx", ...).'
    ),
    221: Status(
        "JIT compiler not found", "Install the driver's libnvidia-ptxjitcompiler, or mount it in the container."
    ),
    222: Status("unsupported PTX version", "The PTX is too new for the driver. Update it, or give an older arch=."),
    301: Status("file not found", "The kernel's file has been removed from the temporary folder. Restart the process."),
    400: Status("invalid handle", "The current stream has been destroyed, or belongs to another device."),
    700: Status("illegal address", _STICKY),
    701: Status("launch out of resources", _RESOURCES),
    702: Status("launch timeout", "A display's watchdog ended the kernel. Use smaller inputs, or another GPU."),
    710: Status("device-side assert", _STICKY),
    715: Status("illegal instruction", _STICKY),
    716: Status("misaligned address", _STICKY),
    719: Status("launch failed", _STICKY),
    900: Status("not permitted during stream capture", _CAPTURE),
    901: Status("stream capture invalidated", _CAPTURE),
    906: Status("implicit dependency during stream capture", _CAPTURE),
}

# These come from a kernel that ran and crashed, and every later call reports them again.
STICKY = frozenset({700, 702, 710, 715, 716, 719})


def launch_error(what: str, status: int, line: Line | None, *details: str) -> LaunchError:
    name, remedy = STATUSES.get(status, Status("unknown to kcompile", _DOCTOR))
    return LaunchError(message(what, line, [f"CUDA status {status}: {name}", *details, remedy]))
