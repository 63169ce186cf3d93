"""Prints the tables in docs/gpu.md: what a call asks of a GPU, counted in the simulator, beside the least possible.

PYTHONPATH=examples python examples/gpu_counts.py [NAME or FAMILY ...] [--scale 0.1]
"""

import argparse
import contextlib
import operator
import warnings
from collections import Counter
from unittest import mock

import torch
from benchmark.models import MODELS, SMALL
from benchmark.sass import assemble, tool
from benchmark.workloads import WORKLOADS
from torch.utils._python_dispatch import TorchDispatchMode

import kcompile
from kcompile.backends.cuda.simulator_driver import SIMULATOR
from kcompile.backends.simulator.counters import sector_use
from kcompile.compare import tensors
from kcompile.runtime import library
from kcompile.trace.patterns import Pattern

ARCH = "sm_90"
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def count(workload, scale):
    """The counters of each launch in one call."""
    with SIMULATOR.counting() as launches:
        kcompile.compile(workload.fn, target="cuda-sim", arch=ARCH)(*workload.make_args(scale))
    return launches


def size_of(tree):
    """The bytes of the distinct tensors in it. An expanded tensor counts as its memory."""
    found = {}
    for tensor in tensors(tree):
        if tensor.layout == torch.sparse_csr:
            found[id(tensor)] = size_of([tensor.crow_indices(), tensor.col_indices(), tensor.values()])
        elif tensor.is_sparse:
            found[id(tensor)] = size_of([tensor._indices(), tensor._values()])
        else:
            found[tensor.data_ptr(), tensor.shape] = min(tensor.nbytes, tensor.untyped_storage().nbytes())
    return sum(found.values())


class Tally(Counter):
    """A wait counts only if something has been launched since the last."""

    def wait(self, *_):
        self["waits"] += bool(self.pop("is_busy", 0))

    def call(self, op, args, kwargs):
        result = op(*args, **(kwargs or {}))
        if tensors(result) and not op.is_view and "empty" not in op.__name__:
            self.update(calls=1, bytes=size_of((args, kwargs, result)), is_busy=1)
        has_mask = any(item.dtype is torch.bool for item in tensors(args[1:]))
        if _WAITING.intersection(op.tags) and (has_mask or op is not torch.ops.aten.index.Tensor):
            self.wait()
        return result


class _Eager(TorchDispatchMode):
    def __init__(self, tally):
        super().__init__()
        self.tally = tally

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.tally.call(op, args, kwargs)


@contextlib.contextmanager
def watched(tally, texts):
    """Counts what programs that are compiled inside it do, and collects their PTX."""
    launch, load = SIMULATOR.launch, SIMULATOR.load

    def launched(*arguments):
        tally.update(launches=1, bytes=size_of(arguments[3:]), is_busy=1)
        launch(*arguments)

    def operation(callee):
        return lambda *args, **kwargs: tally.call(operator.attrgetter(callee)(torch.ops), args, kwargs)

    def guarded(pattern, tensor):
        tally["guards"] = 1  # on a GPU, one wait checks the zeros of all coefficients
        return True

    with (
        mock.patch.object(SIMULATOR, "launch", launched),
        mock.patch.object(SIMULATOR, "load", lambda ptx, *rest: texts.add(ptx) or load(ptx, *rest)),
        mock.patch.object(SIMULATOR, "wait", tally.wait),
        mock.patch.object(library, "operation", operation),
        mock.patch.object(Pattern, "holds_for", guarded),
    ):
        yield


def row(name, function, step):
    """`step` calls what it is given, and returns the tensors that any program for it must read or write."""
    counts, eager, texts, item = Tally(), Tally(), set(), torch.Tensor.item
    with _Eager(eager):
        step(function)
    with watched(counts, texts):
        step(compiled := kcompile.compile(function, target="cuda-sim", arch=ARCH))
        counts.clear()
        with SIMULATOR.counting() as launches, mock.patch("torch.Tensor.item", lambda x: counts.wait() or item(x)):
            needed = step(compiled)
    assembled = [assemble(text, ARCH) for text in texts if tool("ptxas")]
    cells = [counts["launches"], counts["calls"], eager["calls"], counts["waits"] + counts["guards"], eager["waits"]]
    cells += [size // 1000 for size in (counts["bytes"], size_of(needed), eager["bytes"])]
    cells += [sum(launch.global_atomics for launch in launches), max((each.registers for each in assembled), default=0)]
    cells += [sum(each.spilled for each in assembled)]
    print("|", name, "|", " | ".join(f"{cell:,}" for cell in cells), f"| {sector_use(launches):.0%} |", flush=True)


def of_workload(workload, scale):
    args = workload.make_args(scale)
    row(workload.name, workload.fn, lambda fn: [args, fn(*args)])


def of_model(name, scale):
    """At its real widths, with one layer. A step of a model that trains has the backward pass too."""
    small, sizes = SMALL[name]
    model = MODELS[name].build(**{key: sizes[key] for key in ("depth", "steps") if key in sizes})
    args = MODELS[name].inputs(small * scale * 10)
    given = tensors([arg.to_dict() if hasattr(arg, "to_dict") else arg for arg in args])
    given += model.state_dict(keep_vars=True).values() if isinstance(model, torch.nn.Module) else []
    leaves = [tensor for tensor in given if tensor.requires_grad]

    def step(call):
        results = tensors(call(*args))
        if not getattr(model, "training", True):
            return [given, results]
        wanted = [result for result in results if result.requires_grad]
        return [given, results, torch.autograd.grad(wanted, leaves, wanted, allow_unused=True)]

    row(name, model, step)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", help="workloads, models or families; default: all")
    parser.add_argument("--scale", type=float, default=0.1)
    options = parser.parse_args()
    families = {each.name: each.family for each in WORKLOADS} | dict.fromkeys(SMALL, "models")
    if unknown := set(options.only) - {*families, *families.values()}:
        parser.error(f"nothing is called {unknown.pop()}. Choose from {', '.join(families)}")
    heads = "Program, Launches, Library calls, Eager's, Waits, Eager's, kB, Least, Eager's, Atomics, Registers, Spills"
    print("|", heads.replace(",", " |"), "| Sector use |\n|---|" + "--:|" * 12)
    for name, family in families.items():
        if not options.only or {name, family} & set(options.only):
            torch.manual_seed(0)
            if name in SMALL:
                of_model(name, options.scale)
            else:
                of_workload(next(each for each in WORKLOADS if each.name == name), options.scale)


if __name__ == "__main__":
    warnings.filterwarnings("ignore")
    main()
