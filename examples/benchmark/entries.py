"""Every row of the benchmark: the workloads, and the programs that show one feature each."""

from collections.abc import Callable
from dataclasses import dataclass, field

import propagate
import scalar_code
import torch

import kcompile
from benchmark import models, scalar_peers, workloads


@dataclass(frozen=True)
class Entry:
    name: str
    family: str
    make_eager: Callable  # () -> the function or module, in plain torch
    make_args: Callable  # (scale) -> tuple
    backward: bool = True
    mutates: tuple[int, ...] = ()  # The positions of the arguments that it updates.
    make_ours: Callable = kcompile.compile  # (eager) -> our form of it
    rivals: dict[str, Callable] = field(default_factory=dict)  # name -> () -> a further peer's form of it
    unfit: tuple[str, ...] = ()  # The peers that nobody would use for it.


def _scaled(count, scale):
    return max(8, round(count * scale))


def _inverse(matrices):
    return torch.linalg.inv(matrices)


def _square(side, scale):
    return (_scaled(side, scale**0.5),) * 2


def _scalar_entry(name, make_args, ours=None, **options):
    ours = ours or getattr(scalar_code, name)
    return Entry(name, "scalar", lambda: getattr(scalar_peers, name), make_args, make_ours=lambda _: ours, **options)


_FEATURES = [
    Entry(
        "propagate",
        "features",
        lambda: propagate.propagate.__wrapped__,
        lambda scale: tuple(propagate.get_inputs(_scaled(100_000, scale), _scaled(1_000_000, scale))),
    ),
    Entry(
        "inverse_3x3",
        "features",
        lambda: _inverse,
        lambda scale: (torch.rand(_scaled(200_000, scale), 3, 3) + 4 * torch.eye(3),),
        backward=False,
    ),
]

_SCALAR = [
    _scalar_entry("relu3", lambda scale: (torch.randn(_scaled(2**20, scale)),)),
    _scalar_entry(
        "transposed_log_sum",
        lambda scale: (torch.rand(_square(1000, scale)) + 0.5,),
        lambda x: scalar_code.transposed_log_sum(X=x),
    ),
    _scalar_entry(
        "convolve",
        lambda scale: (torch.randn(_square(1000, scale)), torch.randn(7, 7)),
        lambda x, k: scalar_code.convolve(x=x, k=k),
    ),
    _scalar_entry(
        "histogram",
        lambda scale: (torch.randn(_scaled(4_000_000, scale)), -4.0, 4.0, torch.zeros(256, dtype=torch.int64)),
        backward=False,
        mutates=(3,),
        rivals={"numba": scalar_peers.numba_histogram},
    ),
    _scalar_entry(
        "mandelbrot",
        lambda scale: (torch.zeros(_square(600, scale), dtype=torch.int32), 100),
        backward=False,
        mutates=(0,),
        rivals={"numba": scalar_peers.numba_mandelbrot},
        unfit=("torch.compile",),  # It would unroll the hundred steps.
    ),
]

ENTRIES = [
    *(
        Entry(
            workload.name,
            workload.family,
            lambda workload=workload: workload.fn,
            workload.make_args,
            backward=workload.name not in workloads.NO_BACKWARD,
            mutates=workloads.MUTATES.get(workload.name, ()),
        )
        for workload in workloads.WORKLOADS
    ),
    *_FEATURES,
    *_SCALAR,
    *(Entry(name, model.family, model.build, model.inputs) for name, model in models.MODELS.items()),
]
FAMILIES = list(dict.fromkeys(entry.family for entry in ENTRIES))
