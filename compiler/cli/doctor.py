"""`kcompile doctor`: what is installed, whether it fits together, which targets work, and how to mend the others."""

from __future__ import annotations

import importlib.metadata
import platform
import re
from collections.abc import Iterator
from typing import NamedTuple

import llvmlite.binding as llvm
import torch

import kcompile
from kcompile import backend
from kcompile.backends.cuda import cupy_driver, libdevice, ptx
from kcompile.errors import Error

# The oldest version that works, and the first that does not, if one is known.
_REQUIREMENTS = {"torch": ((2, 11), None), "xdsl": ((0, 75), (0, 76)), "llvmlite": ((0, 47), None)}


class Finding(NamedTuple):
    subject: str
    state: str
    remedies: tuple[str, ...] = ()
    is_fatal: bool = False  # whether kcompile is broken, and not just without a GPU, until it is mended


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _packages() -> Iterator[Finding]:
    yield Finding("Python", platform.python_version())
    notes = {
        "torch": f"CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA",
        "llvmlite": f"LLVM {_dotted(llvm.llvm_version_info)}",
    }
    for name, (oldest, beyond) in _REQUIREMENTS.items():
        installed = importlib.metadata.version(name)
        version = tuple(map(int, re.findall(r"\d+", installed)[:2]))
        state = f"{installed} ({notes[name]})" if name in notes else installed
        if version < oldest or (beyond and version >= beyond):
            wanted = f"{name}>={_dotted(oldest)}" + (f",<{_dotted(beyond)}" if beyond else "")
            yield Finding(name, f"{state}, which does not fit", (f'pip install "{wanted}"',), is_fatal=True)
        else:
            yield Finding(name, state)


def _needed_cuda(capability: int) -> tuple[int, int] | None:
    return max((cuda for arch, cuda in ptx.ARCHITECTURES.items() if arch <= capability), default=None)


def _cuda() -> Iterator[Finding]:
    try:
        import cupy
    except ImportError:
        yield Finding("CuPy", "missing, or fails to import", (cupy_driver.install_command(),))
        yield Finding("driver", "unknown without CuPy")
        return
    built_for, driver = cupy.cuda.driver.get_build_version() // 1000, cupy.cuda.runtime.driverGetVersion()
    state = f"{cupy.__version__} (CUDA {built_for})"
    if torch.version.cuda and int(torch.version.cuda.split(".")[0]) != built_for:
        remedy = f"pip uninstall cupy-cuda{built_for}x && {cupy_driver.install_command()}"
        yield Finding("CuPy", f"{state}, which is not torch's CUDA", (remedy,))
    else:
        yield Finding("CuPy", state)
    supported = driver // 1000, driver % 1000 // 10
    yield Finding("driver", f"supports CUDA {_dotted(supported)}" if driver else "none")
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        state, needed = f"{torch.cuda.get_device_name(index)}, sm_{major}{minor}", _needed_cuda(10 * major + minor)
        if needed is None:
            yield Finding(f"cuda:{index}", f"{state}, which is older than sm_{min(ptx.ARCHITECTURES)}")
        elif supported < needed:
            remedy = f'Update the driver to one for CUDA {_dotted(needed)}, or compile with arch="{ptx.DEFAULT_ARCH}".'
            yield Finding(f"cuda:{index}", f"{state}, whose PTX is too new for the driver", (remedy,))
        else:
            yield Finding(f"cuda:{index}", state)


def _libdevice() -> Finding:
    try:
        path = libdevice.find()
    except Error as error:
        return _failure("libdevice", error, is_fatal=True)
    if path is None:
        return Finding("libdevice", "none, so kernels use kcompile's own maths", (cupy_driver.install_command(),))
    return Finding("libdevice", str(path))


def _failure(subject: str, error: Exception, is_fatal: bool) -> Finding:
    what, *details = str(error).splitlines() or [repr(error)]
    return Finding(subject, what, tuple(detail.strip() for detail in details), is_fatal)


def _sample(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(x).index_add(0, index, x.exp()).sum(1)


def _target(name: str) -> Finding:
    """Compiles and runs a small function, with a scatter, a reduction and maths in it."""
    subject, is_fatal = f"target {name}", name in ("cpu", "cuda-sim")
    try:
        found = backend.find(name)
        found.check_available()
        x = torch.linspace(-1, 1, 256).view(4, 64).to(found.tensor_device_type)
        index = torch.tensor([3, 0, 3, 1]).to(found.tensor_device_type)
        torch.testing.assert_close(kcompile.compile(_sample, target=name, strict=True)(x, index), _sample(x, index))
    except Exception as error:  # whatever it is, it is what the user came to learn
        return _failure(subject, error, is_fatal)
    return Finding(subject, "works")


def main() -> int:
    """Exits with 1 if something other than the lack of a GPU is wrong."""
    findings = [*_packages(), *_cuda(), _libdevice(), *map(_target, backend.names())]
    width = max(len(finding.subject) for finding in findings) + 2
    for finding in findings:
        print(finding.subject.ljust(width) + finding.state)
        for remedy in finding.remedies:
            print(" " * (width + 2) + remedy)
    return int(any(finding.is_fatal for finding in findings))
