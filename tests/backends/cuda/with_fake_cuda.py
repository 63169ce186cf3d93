"""Traces fake CUDA tensors on a torch without CUDA, and prints what each probe launches and calls, as JSON.

torch dispatches some functions by the device, which neither cuda-sim's CPU tensors nor meta tensors can show.
test_tracing.py runs this in a process of its own, since it changes torch for good.
"""

import ctypes
import json
import subprocess
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

import kcompile
from kcompile.trace import devices

GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
static c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> guard;
static c10::impl::DeviceGuardImplRegistrar registrar(c10::DeviceType::CUDA, &guard);
"""


def assigned(index, value):
    def assign(x, i):
        x = x * 2
        x[index(x, i)] = value(x)
        return x

    return assign


def cell(function, gates, states):
    def step(x, i):
        weight = x.repeat(gates, 1)
        return function(x, states(x), weight, weight * 2, weight[:, 0], weight[:, 1])

    return step


PROBES = {
    "a list as an index": lambda x, i: x[[0, 2, 3]] + x[:, [1, 1, 0]].sum(),
    "a list of one": lambda x, i: x[[2]] * 2,
    "two lists": lambda x, i: x[[0, 1], [2, 3]].exp(),
    "a range on the CPU as an index": lambda x, i: x[torch.arange(40), i] + 1,
    "a literal for the device": lambda x, i: x[:, :2] * torch.tensor([1.0, 2.0], device=x.device),
    "a literal that is moved": lambda x, i: x[:2, :2] * torch.tensor([[1, 2], [3, 4]]).t().to(x),
    "new_tensor": lambda x, i: x[:, :2] + x.new_tensor([0.0, -9.8]),
    "a scalar tensor": lambda x, i: x * torch.tensor(3.0),
    "a number into an element": assigned(lambda x, i: (0, 1), lambda x: 1.0),
    "a number into a slice": assigned(lambda x, i: slice(2), lambda x: 1.0),
    "a number into rows": assigned(lambda x, i: i, lambda x: 1.0),
    "a number under a mask": assigned(lambda x, i: x > 0, lambda x: 1.0),
    "a row into listed rows": assigned(lambda x, i: [1, 3], lambda x: x[0] + 1),
    "where with numbers": lambda x, i: torch.where(x > 0, 1.0, x),
    "masked_fill": lambda x, i: x.masked_fill(x > 0, -1.0).softmax(1),
    "index_add": lambda x, i: torch.zeros_like(x).index_add(0, i, x),
    "embedding": lambda x, i: F.embedding(i, x),
    "one_hot": lambda x, i: F.one_hot(i, 40) * x,
    "layer_norm": lambda x, i: F.layer_norm(x, (40,), x[0], x[1]),
    "rms_norm": lambda x, i: F.rms_norm(x, (40,), x[0]),
    "batch_norm": lambda x, i: F.batch_norm(x, None, None, x[0], x[1], training=True),
    "cross_entropy": lambda x, i: F.cross_entropy(x, i),
    "logsigmoid": lambda x, i: F.logsigmoid(x),
    "linear": lambda x, i: F.linear(x, x, x[0]).relu(),
    "lstm_cell": cell(torch.lstm_cell, 4, lambda x: (x + 1, x + 2)),
    "gru_cell": cell(torch.gru_cell, 3, lambda x: x + 1),
    "dropout": lambda x, i: F.dropout(x + 1, 0.5) * 2,
}


def arguments():
    return torch.randn(40, 40), torch.randint(40, (40,))


def steps(probe, target):
    found = kcompile.explain(kcompile.compile(probe, target=target), *arguments())
    return [len(found.kernels), [call.name for call in found.library_calls]]


def allow_fake_cuda():
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", "-xc++", "-", f"-L{root}/lib", "-lc10"]
        subprocess.run([*command, "-o", f"{folder}/guard.so"], input=GUARD, text=True, check=True)
        ctypes.CDLL(f"{folder}/guard.so")
    torch.cuda._lazy_init = lambda: None
    torch.cuda.current_device = lambda: 0
    devices._can_fake_cuda = lambda: True


if __name__ == "__main__":
    if not torch.cuda.is_available():
        allow_fake_cuda()
    print(json.dumps({name: steps(probe, "cuda") for name, probe in PROBES.items()}))
