"""Times exported models beside eager, the compiled call and AOTInductor, with their size on disk and time to start.

    PYTHONPATH=examples python -m benchmark.exports [NAME ...] [--no-aotinductor]

Each model is in eval mode, in a process of its own. It is exported from one batch with free sizes, checked against
eager, and timed on three batches of other sizes. The time to start is that of a new process which computes one result:
for an export, a C program that `cc` builds.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch.utils import _pytree

import kcompile
from benchmark.contest import first_line
from benchmark.models import MODELS
from benchmark.streams import ENVIRONMENT
from kcompile.cli.timing import duration, race, seconds
from kcompile.compare import tensors
from kcompile.exports import outlines

NAMES = ("schnet_md", "mace_md", "gine", "gatv2", "rgcn", "edgeconv", "meshgraphnet", "fem_solve")
_RELATIVE_ERROR = 1e-4
_CALLER = """\
#include <stdio.h>
#include <stdlib.h>
#include "model.h"
static void *input(const char *path, size_t bytes) {{
    void *memory = malloc(bytes);
    if (fread(memory, 1, bytes, fopen(path, "rb")) != bytes) exit(99);
    return memory;
}}
int main(void) {{ return model_run({}); }}
"""
_PACKAGE_CALLER = """\
import torch, torch._inductor.codecache
torch._inductor.aoti_load_package("model.pt2")(*torch.load("arguments.pt"))
"""


class _Fields(dict):
    """A PyG batch as `torch.export` can take it."""

    __getattr__ = dict.__getitem__


class _OnTrees(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args):
        return self.model(*(_Fields(arg) if isinstance(arg, dict) and "y" in arg else arg for arg in args))


def _as_trees(args):
    return tuple(arg.to_dict() if hasattr(arg, "to_dict") else arg for arg in args)


def _aotinductor(model, args, folder):
    def free(item):
        return dict.fromkeys(range(item.dim()), torch.export.Dim.AUTO) if torch.is_tensor(item) else None

    args = _as_trees(args)
    program = torch.export.export(_OnTrees(model), args, dynamic_shapes=(_pytree.tree_map(free, args),))
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    torch.save(args, folder / "arguments.pt")
    return torch._inductor.aoti_load_package(str(folder / "model.pt2"))


def _build_caller(folder, args):
    """A C program that reads these arguments from files, and calls the export once."""
    manifest, found = json.loads((folder / "export" / "manifest.json").read_text()), {}
    for (name, outline), value in zip(manifest["arguments"], args, strict=True):
        outlines.match(outline, value, name, found)
    inputs = [found[position].detach().contiguous() for position in range(len(found))]
    shapes = [zip(item["shape"], x.shape, strict=True) for item, x in zip(manifest["inputs"], inputs, strict=True)]
    sizes = {name: size for pairs in shapes for name, size in pairs}
    spelled = [str(sizes[name]) for name in manifest["sizes"]]
    for position, tensor in enumerate(inputs):
        tensor.numpy().tofile(folder / f"input{position}")
        spelled.append(f'input("input{position}", {tensor.nbytes})')
    spelled += ["NULL"] * (1 + sum(1 + item["shape"].count(None) for item in manifest["outputs"]))
    (folder / "main.c").write_text(_CALLER.format(", ".join(spelled)))
    command = ["cc", "main.c", "-Iexport", "export/model.o", "-lm", "-Wl,--no-as-needed", "-fopenmp", "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)


def _check(call, stream, expected):
    for args, results in zip(stream, expected, strict=True):
        for ours, theirs in zip(tensors(call(*args)), results, strict=True):
            if not (ours - theirs).norm() <= _RELATIVE_ERROR * theirs.norm():
                raise ValueError(f"WRONG: relative error {(ours - theirs).norm() / theirs.norm():.0e}")


def _steps(call, stream):
    for args in stream:
        call(*args)


def _start(command, folder, runs):
    run = partial(subprocess.run, command, cwd=folder, check=True, capture_output=True)
    return min(seconds(run) for _ in range(runs))


def measure(name, folder, with_aotinductor):
    torch.manual_seed(0)
    model = MODELS[name].build()
    if isinstance(model, torch.nn.Module):
        model.eval().requires_grad_(False)
    example, *stream = (MODELS[name].inputs(1.0) for _ in range(4))
    if not isinstance(model, torch.nn.Module):
        example, *stream = (tuple(tensor.detach() for tensor in args) for args in (example, *stream))
    expected = [tensors(model(*args)) for args in stream]
    compiled = kcompile.compile(model, dynamic=True)
    kcompile.export(compiled, folder / "export", *example)
    compiled(*example)
    contenders = {"eager": (model, stream), "compiled": (compiled, stream)}
    contenders["export"] = kcompile.load(folder / "export"), stream
    for call, given in contenders.values():
        _check(call, given, expected)
    _build_caller(folder, example)
    row = {"bytes": {"export": (folder / "export" / "model.o").stat().st_size}}
    row["start"] = {"export": _start(["./main"], folder, 5)}
    if with_aotinductor:
        try:
            _check(package := _aotinductor(model, example, folder), trees := list(map(_as_trees, stream)), expected)
            contenders["AOTInductor"] = package, trees
            row["bytes"]["AOTInductor"] = (folder / "model.pt2").stat().st_size
            row["start"]["AOTInductor"] = _start([sys.executable, "-c", _PACKAGE_CALLER], folder, 1)
        except Exception as error:  # Whatever a contender raises is its result.
            row["note"] = first_line(error)
    times = race({who: partial(_steps, *pair) for who, pair in contenders.items()}, 0.5)
    return row | {"step": {who: time / len(stream) for who, time in times.items()}}


def table(rows):
    both = ("export", "AOTInductor")
    columns = [("step", who, duration) for who in ("eager", "compiled", *both)]
    columns += [("bytes", who, lambda count: f"{count / 1e6:.2f} MB") for who in both]
    columns += [("start", who, duration) for who in both]
    titles = {"step": "Step", "bytes": "On disk", "start": "Start"}
    lines = [["Model", *(f"{titles[key]}: {who}" for key, who, _ in columns)], ["---", *["--:"] * len(columns)]]
    for name, row in rows.items():
        lines.append([name, *(show(row[key][who]) if who in row[key] else "" for key, who, show in columns)])
    notes = [f"- AOTInductor on {name}: {row['note']}" for name, row in rows.items() if "note" in row]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *notes])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(NAMES)}")
    parser.add_argument("--aotinductor", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options, rows = parser.parse_args(), {}
    if unknown := [name for name in options.names if name not in MODELS]:
        parser.error(f"no model is called {unknown[0]}. Choose from {', '.join(MODELS)}")
    if options.child:
        with tempfile.TemporaryDirectory(prefix="kcompile-benchmark-") as folder:
            return print(json.dumps(measure(options.names[0], Path(folder), options.aotinductor)))
    for name in options.names or NAMES:
        print(name, file=sys.stderr, flush=True)
        flags = ["--child", "--aotinductor" if options.aotinductor else "--no-aotinductor"]
        command = [sys.executable, "-m", "benchmark.exports", name, *flags]
        done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        rows[name] = json.loads(done.stdout.splitlines()[-1])
    print(table(rows))


if __name__ == "__main__":
    main()
