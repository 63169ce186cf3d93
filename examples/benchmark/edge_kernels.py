"""Two workloads with dense maths on each edge: an edge MLP, and a tensor product written as einsums."""

import functools

import torch
import torch.nn.functional as F

from benchmark import workloads

PATHS = [
    (a, b, c) for a in range(3) for b in range(3) for c in range(abs(a - b), min(a + b, 2) + 1) if (a + b + c) % 2 == 0
]


def edge_mlp(x, src, dst, w1, b1, w2, b2):
    h = F.silu(torch.cat([x[src], x[dst]], 1) @ w1 + b1)
    return torch.zeros_like(x).index_add(0, dst, F.silu(h @ w2 + b2))


def edge_mlp_args(edges=200_000):
    r, nodes = workloads._Rng(50), 10_000
    graph = r.normal(nodes, 64), r.ints(nodes, edges), r.ints(nodes, edges)
    return *graph, r.normal(128, 64) / 11, r.normal(64) / 10, r.normal(64, 64) / 8, r.normal(64) / 10


@functools.cache
def coefficients():
    """A dense block of Clebsch-Gordan coefficients for each path."""
    with torch.serialization.safe_globals([slice]):  # e3nn loads a table of constants that holds slices.
        from e3nn import o3
    return [o3.wigner_3j(*path) * (2 * path[2] + 1) ** 0.5 for path in PATHS]


def tensor_product():
    blocks = coefficients()

    def convolution(x, y, w, src, dst):
        xe, parts = x[src], []
        for p, ((a, b, _), block) in enumerate(zip(PATHS, blocks, strict=True)):
            m = torch.einsum("ijk,ej->eki", block, y[:, b * b : (b + 1) ** 2])
            parts.append((m @ xe[:, a * a : (a + 1) ** 2]) * w[:, p, None])
        return x.new_zeros(len(x), 35, 32).index_add(0, dst, torch.cat(parts, 1))

    return convolution


def tensor_product_args():
    r = workloads._Rng(51)
    pos, (dst, src), _ = workloads._neighbour_list(r, 1000, 2.5, 5.0, half=False)
    return r.normal(len(pos), 9, 32), r.normal(len(src), 9), r.normal(len(src), 11, 32), src.clone(), dst.clone()
