"""Races kcompile against the hand-written kernels of by_hand.c, which need gcc, AVX-512 and two threads.

The C has fixed widths, checks no index, and writes into buffers that it keeps. Like kcompile, it sorts on each call.
"""

import ctypes
import math
import mmap
import shutil
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path

import torch

import kcompile
from benchmark import edge_kernels, workloads
from benchmark.contest import OURS
from kcompile.cli.timing import race
from kcompile.compare import tensors

FAMILY = "c"
PEER = "C by hand"
KERNELS = {
    "gcn": "gcn_propagate",
    "gat": "gat_edge_softmax",
    "lj": "lj_forces",
    "pic": "pic_deposit",
    "spmm": "csr_spmm_bias_relu",
    "softmax": "masked_softmax",
    "kmeans": "kmeans_assign",
}
DENSE = ("mlp", "tp", "tp_train")
_FLAGS = "-O3 -march=native -mprefer-vector-width=512 -fopenmp -fno-math-errno -fno-trapping-math -shared -fPIC"
_ERROR = 1e-3  # Of the largest element.


def _build(folder):
    forward, backward, k = [], [], 0
    for p, ((a, b, _), block) in enumerate(zip(edge_kernels.PATHS, edge_kernels.coefficients(), strict=True)):
        backward.append(f"DW[{p}] = S(0);")
        for part in block.unbind(2):
            terms = [(a * a + i, b * b + j, f"{part[i, j]:.9e}f") for i, j in (part.abs() > 1e-7).nonzero().tolist()]
            total = " + ".join(f"X({i}) * (S(Y[{j}]) * {value})" for i, j, value in terms)
            forward.append(f"A[{k}] += W({p}) * ({total});")
            pushes = (
                f"{{ V c = t * {value}; DX[{i}] += c * Y[{j}]; DY[{j}] += c * X({i}); }}" for i, j, value in terms
            )
            backward.append(f"{{ DW[{p}] += G({k}) * ({total}); V t = G({k}) * W({p}); {' '.join(pushes)} }}")
            k += 1
    for name, lines in (("tp_forward.h", forward), ("tp_backward.h", backward)):
        Path(folder, name).write_text("\n".join(lines) + "\n")
    source = Path(__file__).with_suffix(".c")
    command = ["gcc", *_FLAGS.split(), "--param=avoid-fma-max-bits=0", "-I.", source, "-o", "by_hand.so", "-lm"]
    subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(str(Path(folder, "by_hand.so")))


def _buffer(*shape, dtype=torch.float32):
    """Zeros in huge pages, as kcompile's large results have."""
    size, page = math.prod(shape) * dtype.itemsize, 2 << 20
    memory = mmap.mmap(-1, size + 2 * page, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    return raw[-raw.data_ptr() % page :][:size].view(dtype).view(shape)


class _Kernels:
    """Each method takes a workload's arguments, and gives the C's results with the calls that make them."""

    def __init__(self, library):
        self.library = library

    def call(self, name, *args):
        raw = [ctypes.c_void_p(arg.data_ptr()) if torch.is_tensor(arg) else ctypes.c_int64(arg) for arg in args]
        function = getattr(self.library, name)
        return lambda alive=args: function(*raw)

    def sort(self, src, dst, n):
        offsets, columns, counts = (_buffer(size, dtype=torch.int32) for size in (n + 1, len(dst) + 128, 2 * n))
        return self.call("to_csr", src, dst, len(dst), n, offsets, columns, counts), offsets, columns

    def gcn(self, x, edges, bias):
        (sort, *csr), out = self.sort(*edges, len(x)), _buffer(*x.shape)
        return out, sort, self.call("gcn", x, *csr, bias, len(x), _buffer(len(x)), out)

    def gat(self, h, left, right, edges, _):
        (sort, *csr), out = self.sort(*edges, len(h)), _buffer(len(h), 64)
        return out, sort, self.call("gat", h, left, right, *csr, len(h), _buffer(len(h), 8), out)

    def lj(self, pos, types, pairs, box, sigma, epsilon, _):
        n, forces, energy = len(pos), _buffer(*pos.shape), torch.zeros(())
        given = pos, types, *pairs, pairs.size(1), n, box, sigma, epsilon
        return (energy, forces), self.call("lj", *given, _buffer(n, 4), _buffer(2 * n, 4), forces, energy)

    def pic(self, pos, charge, *_):
        out = _buffer(64, 64, 64)
        return out, self.call("pic", pos, charge, len(charge), _buffer(2, 64, 64, 65), out)

    def spmm(self, a, x, bias):
        out = _buffer(*x.shape)
        return out, self.call("spmm", a.crow_indices(), a.col_indices(), a.values(), x, bias, len(x), out)

    def softmax(self, scores, lengths, _):
        out = _buffer(*scores.shape)
        return out, self.call("masked_softmax", scores, lengths, len(scores), out)

    def kmeans(self, points, centres):
        out = _buffer(len(points), dtype=torch.int64), torch.zeros(())
        return out, self.call("kmeans", points, centres, len(points), *out)

    def mlp(self, x, src, dst, *weights):
        """With the first layer moved to the nodes, which is the faster of its two ways."""
        (sort, *csr), out, halves = self.sort(src, dst, len(x)), _buffer(*x.shape), _buffer(2, len(x) + 6, 64)
        return out, sort, self.call("edge_mlp", x, *csr, len(x), *weights, 1, *halves, out)

    def tp(self, x, y, w, src, dst):
        (sort, *csr), out = self.sort(0, dst, len(x)), _buffer(len(x), 35, 32)
        return out, sort, self.call("tp", x, y, w, src, *csr, len(x), out)

    def tp_train(self, x, y, w, src, dst, cotangent):
        gradients = [_buffer(*tensor.shape) for tensor in (x, y, w)]
        given = x, y, w, src, dst, cotangent, len(src), len(x), _buffer(2, *x.shape)
        return gradients, *self.tp(x, y, w, src, dst)[1:], self.call("tp_backward", *given, *gradients)


def _with_backward(function):
    def step(x, y, w, src, dst, cotangent):
        leaves = [tensor.detach().requires_grad_() for tensor in (x, y, w)]
        return torch.autograd.grad(function(*leaves, src, dst), leaves, cotangent)

    return step


def _workload(name):
    """The eager function, ours, and their arguments."""
    if name in KERNELS:
        (found,) = (each for each in workloads.WORKLOADS if each.name == KERNELS[name])
        return found.fn, kcompile.compile(found.fn), found.make_args(1.0)
    if name == "mlp":
        return edge_kernels.edge_mlp, kcompile.compile(edge_kernels.edge_mlp), edge_kernels.edge_mlp_args()
    eager, args = edge_kernels.tensor_product(), edge_kernels.tensor_product_args()
    if name == "tp":
        return eager, kcompile.compile(eager), args
    return _with_backward(eager), _with_backward(kcompile.compile(eager)), (*args, torch.randn(len(args[0]), 35, 32))


def _row(name, kernels, budget):
    eager, ours, args = _workload(name)
    result, *steps = getattr(kernels, name)(*args)
    calls = {PEER: lambda: ([step() for step in steps], result)[1], OURS: partial(ours, *args)}
    expected, notes, times = list(tensors(eager(*args))), {}, {who: [] for who in calls}
    for who, call in calls.items():
        error = max((a - b).abs().max() / b.abs().max() for a, b in zip(tensors(call()), expected, strict=True))
        notes |= {} if error < _ERROR else {who: f"WRONG: relative error {error:.0e}"}
    for _ in range(5):
        for who, call in calls.items():
            time.sleep(0.02)  # The other's threads spin for a while.
            times[who].append(race({who: call}, budget / 5)[who])
    seconds = {who: statistics.median(found) for who, found in times.items()}
    return {"name": name, "family": FAMILY, "against_c": {"seconds": seconds, "notes": notes}}


def measure(options, folder):
    can_run = torch.backends.cpu.get_cpu_capability() == "AVX512" and shutil.which("gcc")
    if not can_run or (options.device, options.threads) != ("cpu", 2):
        return [{"name": "the C", "family": FAMILY, "skipped": "needs gcc, AVX-512 and --threads 2"}]
    kernels = _Kernels(_build(folder))
    return [_row(name, kernels, options.seconds) for name in (*KERNELS, *DENSE)]
