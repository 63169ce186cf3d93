"""Finds NVIDIA's maths library, which is proprietary and so is never shipped with kcompile."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from kcompile.errors import BackendUnavailable, message

OVERRIDE = "KCOMPILE_LIBDEVICE"
_FILE = "libdevice.10.bc"
_IN_PACKAGES = ("nvidia/cu13/nvvm/libdevice", "nvidia/cuda_nvcc/nvvm/libdevice", "triton/backends/nvidia/lib")


def find() -> Path | None:
    """The path of libdevice, if there is one. The override is a path, or "none" to do without."""
    override = os.environ.get(OVERRIDE)
    if not override:
        return _search()
    if override == "none":
        return None
    if not os.path.isfile(override):
        remedy = f"Set it to the path of {_FILE}, or to none, or unset it."
        raise BackendUnavailable(message(f"{OVERRIDE} names no file: {override}", None, [remedy]))
    return Path(override)


@functools.cache
def _search() -> Path | None:
    return next((folder / _FILE for folder in _folders() if os.path.isfile(folder / _FILE)), None)


def _folders() -> Iterator[Path]:
    yield from (Path(root, package) for package in _IN_PACKAGES for root in sys.path)
    roots = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX") if name in os.environ]
    roots += [Path("/usr/local/cuda"), *sorted(Path("/usr/local").glob("cuda-*"), reverse=True)]
    roots += [Path("/opt/cuda"), Path("/usr/lib/cuda")]
    yield from (root / "nvvm/libdevice" for root in roots)
