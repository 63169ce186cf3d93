"""`export`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from types import MethodType
from typing import Any

import torch

from kcompile.api import CompiledModule, unwrapped
from kcompile.backends.cpu.exporting import ExportBackend
from kcompile.backends.cpu.native import processors
from kcompile.errors import message
from kcompile.exports import folders, header, outlines, tracing
from kcompile.options import OptionError


def export(
    function: Any,
    folder: str | os.PathLike[str],
    *args: Any,
    name: str = "model",
    cpu: str | None = None,
    sizes: Mapping[str, int] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Writes a function or a module as `NAME.o`, `NAME.h` and `manifest.json`, which need no Python and no torch.

    args:   tensors, specs and constants, nested as the function takes them. The named sizes of specs stay free.
    name:   what the files are called, and what the names of the C functions start with.
    cpu:    a level such as "x86-64-v3", for code that runs on other machines. The default is this machine's.
    sizes:  typical values of the named sizes. The code is tuned for them, and runs at others too.
    kwargs: the function's keyword arguments.
    """
    if not isinstance(name, str) or not folders.NAME.fullmatch(name):
        what = f"name must be a letter and then up to 63 letters, digits and underscores, not {name!r}"
        raise OptionError(message(what))
    compiled, bound = unwrapped(function)
    if compiled.options.target not in (None, "cpu"):
        raise OptionError(message(f"an export runs on the CPU, and this is compiled for {compiled.options.target!r}"))
    level, processor = processors.find(cpu)
    folders.check_free(place := Path(folder))
    original = function.__wrapped__ if isinstance(function, CompiledModule) else function
    if original is function and not isinstance(function, torch.nn.Module):
        original = MethodType(compiled.__wrapped__, *bound) if bound else compiled.__wrapped__
    backend = ExportBackend("cpu", level=level, processor=processor)
    made = tracing.exported(original, args, kwargs or {}, sizes or {}, compiled.options.dynamic, name, backend)
    leaves = (found for key, part in made.arguments for found in outlines.leaves(part, key, ()))
    constants = [f"{path} = {leaf['constant']}" for leaf, path, _ in leaves if "constant" in leaf]
    described = {
        "written_by": f"kcompile {version('kcompile')}",
        "processor": {"triple": processor.triple, "cpu": level, "features": sorted(processor.features)},
        **asdict(made.interface),
        **{key: getattr(made, key) for key in ("conditions", "arguments", "result", "errors")},
    }
    text = header.text(made.interface, level, made.conditions, constants)
    folders.write(place, described, {f"{name}.o": made.code, f"{name}.h": text.encode("ascii")})
