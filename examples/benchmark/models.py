"""Whole models with random weights, most of them other people's code, unmodified.

A model's `build` gives a module or a function, and takes widths and depths as keywords. Its `inputs` takes a scale,
which multiplies the counts of graphs, nodes or tokens, and draws arguments from torch's generator. In the family
"models" their sizes differ on every draw, and in "modules" they are fixed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Model:
    build: Callable
    inputs: Callable
    family: str = "models"


MODELS = {}


def model(inputs):
    def register(build):
        MODELS[build.__name__] = Model(build, inputs)
        return build

    return register


def scaled(count, scale):
    return max(2, round(count * scale))


def between(low, high, scale=1.0):
    """A random count. At small scales the range is widened, so that it still changes."""
    return int(torch.randint(math.ceil(low * scale), math.ceil(high * scale) + 4 * (scale < 1), ()))


def mlp(*widths, act=nn.ReLU):
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


# Interatomic potentials


def radius_graph(pos, r, batch=None, loop=False, max_num_neighbors=None):
    """In place of pyg-lib's, which pip cannot install."""
    near = (pos.detach()[:, None] - pos.detach()[None]).square().sum(-1) < r * r
    if batch is not None:
        near = near & (batch[:, None] == batch[None])
    if not loop:
        near = near & ~torch.eye(len(pos), dtype=torch.bool, device=pos.device)
    return near.nonzero().t().flip(0)


def triplets(edge_index, num_nodes):
    """In place of DimeNet's, which needs torch-sparse. Edges are sorted by target."""
    row, col = edge_index
    degree = row.new_zeros(num_nodes).index_add(0, col, torch.ones_like(col))
    start, count = degree.cumsum(0) - degree, degree[row]
    ji = torch.repeat_interleave(count)
    kj = start[row][ji] + torch.arange(ji.size(0), device=ji.device) - (count.cumsum(0) - count)[ji]
    i, j, k = col[ji], row[ji], row[kj]
    keep = (i != k).nonzero()[:, 0]
    return col, row, i[keep], j[keep], k[keep], kj[keep], ji[keep]


def molecules(scale, count=16):
    sizes = torch.randint(14, 27, (scaled(count, scale),))
    grid = torch.cartesian_prod(*[torch.arange(3.0)] * 3) * 1.6
    pos = torch.cat([grid[torch.randperm(27)[:n]] for n in sizes])
    pos = pos + 0.15 * torch.randn(pos.shape)
    return torch.randint(1, 5, (len(pos),)), pos, torch.repeat_interleave(sizes)


class Forces(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, z, pos, *rest):
        pos = pos.detach().requires_grad_()
        energy = self.net(z, pos, *rest)
        (gradient,) = torch.autograd.grad(energy.sum(), pos, create_graph=self.training)
        return energy, -gradient


@model(molecules)
def schnet(width=128, depth=6, gaussians=50):
    from torch_geometric.nn.models import schnet as source

    source.radius_graph = radius_graph
    return Forces(source.SchNet(width, width, depth, gaussians, cutoff=5.0))


@model(molecules)
def schnet_md(**sizes):
    return schnet(**sizes).eval().requires_grad_(False)


@model(partial(molecules, count=4))
def dimenet(width=128, depth=4, spherical=7, radial=6, **layers):
    from torch_geometric.nn.models import dimenet as source

    source.radius_graph, source.triplets = radius_graph, triplets
    sizes = width, 1, depth, width // 2, 8, 2 * width, spherical, radial
    return Forces(source.DimeNetPlusPlus(*sizes, cutoff=4.0, output_initializer="glorot_orthogonal", **layers))


def mace_batch(scale, training=True):
    z, pos, batch = molecules(scale, 8)
    count = scaled(8, scale)
    edges = radius_graph(pos, 5.0, batch).contiguous()
    shifts = torch.zeros(edges.shape[1], 3)
    data = {"positions": pos.requires_grad_(), "node_attrs": F.one_hot(z - 1, 4).float(), "edge_index": edges}
    data |= {"batch": batch, "ptr": F.pad(batch.bincount().cumsum(0), (1, 0)), "head": batch.new_zeros(count)}
    return data | {"shifts": shifts, "unit_shifts": shifts.clone(), "cell": torch.zeros(3 * count, 3)}, training


@model(mace_batch)
def mace(width=64, depth=2, max_ell=3, correlation=3):
    with torch.serialization.safe_globals([slice]):  # e3nn loads a table of constants that holds slices.
        from e3nn import o3
    from mace import modules

    return modules.ScaleShiftMACE(
        atomic_inter_scale=1.0, atomic_inter_shift=0.0, r_max=5.0, num_bessel=8, num_polynomial_cutoff=5,
        max_ell=max_ell, correlation=correlation, num_interactions=depth, num_elements=4,
        interaction_cls=modules.RealAgnosticResidualInteractionBlock,
        interaction_cls_first=modules.RealAgnosticInteractionBlock,
        hidden_irreps=o3.Irreps(f"{width}x0e+{width}x1o"), MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.zeros(4), avg_num_neighbors=18.0, atomic_numbers=[1, 2, 3, 4], gate=F.silu,
        use_reduced_cg=False,
    )  # fmt: skip


@model(partial(mace_batch, training=False))
def mace_md(**sizes):
    return mace(**sizes).eval().requires_grad_(False)


# Graph networks


def graph_batch(scale):
    from torch_geometric.data import Batch, Data

    def graph():
        n = between(20, 60)
        e = 8 * n + between(0, 9)
        return Data(
            x=torch.randn(n, 64), edge_index=torch.randint(n, (2, e)),
            edge_attr=torch.randn(e, 8), edge_type=torch.randint(8, (e,)),
            y=torch.randint(4, (1,)),
        )  # fmt: skip

    return (Batch.from_data_list([graph() for _ in range(scaled(64, scale))]),)


class Classifier(nn.Module):
    """Takes a Batch, and gives the loss: layers with batch norm and dropout, then pooling."""

    def __init__(self, layer, *fields, depth):
        import torch_geometric.nn as G

        super().__init__()
        self.convs = nn.ModuleList(layer(G) for _ in range(depth))
        self.norms = nn.ModuleList(G.BatchNorm(64) for _ in range(depth))
        self.head, self.pool, self.fields = mlp(64, 64, 4), G.global_mean_pool, fields

    def forward(self, data):
        x, extra = data.x, [data[field] for field in self.fields]
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + F.dropout(F.silu(norm(conv(x, data.edge_index, *extra))), 0.2, self.training)
        return F.cross_entropy(self.head(self.pool(x, data.batch)), data.y)


@model(graph_batch)
def gine(depth=4):
    return Classifier(lambda G: G.GINEConv(mlp(64, 64, 64), edge_dim=8), "edge_attr", depth=depth)


@model(graph_batch)
def gatv2(depth=4):
    return Classifier(lambda G: G.GATv2Conv(64, 16, 4, edge_dim=8), "edge_attr", depth=depth)


@model(graph_batch)
def rgcn(depth=4):
    return Classifier(lambda G: G.RGCNConv(64, 64, 8), "edge_type", depth=depth)


@model(graph_batch)
def edgeconv(depth=4):
    return Classifier(lambda G: G.EdgeConv(mlp(128, 64, 64)), depth=depth)


class MeshGraphNet(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.edge = nn.ModuleList(mlp(3 * width, *[width] * 3).append(nn.LayerNorm(width)) for _ in range(depth))
        self.node = nn.ModuleList(mlp(2 * width, *[width] * 3).append(nn.LayerNorm(width)) for _ in range(depth))

    def forward(self, x, e, src, dst):
        for edge, node in zip(self.edge, self.node, strict=True):
            e = e + edge(torch.cat([x[src], x[dst], e], 1))
            x = x + node(torch.cat([x, torch.zeros_like(x).index_add(0, dst, e)], 1))
        return x


def mesh(scale):
    n, e = between(1800, 2000, scale), between(10_500, 11_500, scale)
    return torch.randn(n, 128), torch.randn(e, 128), *torch.randint(n, (2, e))


@model(mesh)
def meshgraphnet(depth=5):
    return MeshGraphNet(128, depth)


# Simulations


def mpm_step(x, v, C, strain, young, n=64, dt=2e-4):
    """Elastic MLS-MPM in two dimensions."""
    eye, base = torch.eye(2, device=x.device), (x * n - 0.5).long()
    fx = x * n - base
    w = torch.stack([0.5 * (1.5 - fx) ** 2, 0.75 - (fx - 1) ** 2, 0.5 * (fx - 0.5) ** 2], 1)
    strain = (eye + dt * C) @ strain
    volume = torch.linalg.det(strain)[:, None, None]
    affine = -dt * 4 * n * n * young * (strain @ strain.mT - eye + volume.log() * eye) + C
    offsets = torch.cartesian_prod(*[torch.arange(3, device=x.device)] * 2)
    weight = w[:, offsets[:, 0], 0] * w[:, offsets[:, 1], 1]
    dpos, cell = (offsets - fx[:, None]) / n, base[:, None] + offsets
    index = cell[..., 0] * n + cell[..., 1]
    momentum = weight[..., None] * (v[:, None] + dpos @ affine.mT)
    grid_v = x.new_zeros(n * n, 2).index_add(0, index.flatten(), momentum.flatten(0, 1))
    grid_m = x.new_zeros(n * n).index_add(0, index.flatten(), weight.flatten())
    grid_v = grid_v / (grid_m[:, None] + 1e-8) + dt * x.new_tensor([0.0, -9.8])
    moved = weight[..., None] * grid_v[index]
    v = moved.sum(1)
    return x + dt * v, v, 4 * n * n * moved.mT @ dpos, strain


def mpm_rollout(x, v, young, steps):
    C, strain = x.new_zeros(len(x), 2, 2), torch.eye(2, device=x.device).repeat(len(x), 1, 1)
    for _ in range(steps):
        x, v, C, strain = mpm_step(x, v, C, strain, young)
    return x, v


def particles(scale):
    x = 0.3 + 0.4 * torch.rand(between(7500, 8500, scale), 2)
    return x, torch.sin(9 * x).requires_grad_(), torch.tensor(100.0, requires_grad=True)


@model(particles)
def mpm(steps=32):
    return lambda x, v, young: mpm_rollout(x, v, young, steps)


def poisson(points, cells, conductivity, free):
    """Assembles a P1 stiffness matrix, and solves by conjugate gradients to a tolerance."""
    p = points[cells]
    jacobian = (p[:, 1:] - p[:, :1]).mT
    grads = p.new_tensor([[-1.0, -1], [1, 0], [0, 1]]) @ torch.linalg.inv(jacobian)
    area = torch.linalg.det(jacobian).abs() / 2
    local = (conductivity * area)[:, None, None] * grads @ grads.mT
    index = torch.stack([cells[:, :, None].expand(-1, 3, 3).flatten(), cells[:, None].expand(-1, 3, 3).flatten()])
    stiffness = torch.sparse_coo_tensor(index, local.flatten(), (len(points),) * 2).coalesce()
    (row, col), values = stiffness.indices(), stiffness.values()
    b = torch.zeros_like(free).index_add(0, cells.flatten(), area.repeat_interleave(3) / 3) * free
    u, r, d, rr = torch.zeros_like(b), b, b, b @ b
    while rr > 1e-16 * (b @ b):
        q = torch.zeros_like(d).index_add(0, row, values * d[col]) * free
        alpha = rr / (d @ q)
        u, r = u + alpha * d, r - alpha * q
        new = r @ r
        d, rr = r + new / rr * d, new
    return u


def triangles(scale):
    n = between(90, 104, scale**0.5)
    points = torch.cartesian_prod(*[torch.linspace(0, 1, n, dtype=torch.float64)] * 2)
    k = torch.arange(n * n).view(n, n)[:-1, :-1].flatten()
    cells = torch.cat([torch.stack([k, k + n, k + 1], 1), torch.stack([k + 1, k + n, k + n + 1], 1)])
    conductivity = 1 + torch.rand(len(cells), dtype=torch.float64)
    return points, cells, conductivity.requires_grad_(), ((points > 0) & (points < 1)).all(1).double()


@model(triangles)
def fem_solve():
    return poisson


# Recommenders and mixtures of experts


class Dlrm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(100_000, width, mode="sum", sparse=True) for _ in range(8))
        self.bottom, self.top = mlp(13, width, width), mlp(width + 36, 4 * width, 4 * width, 1)

    def forward(self, dense, ids, offsets):
        x = self.bottom(dense)
        t = torch.stack([x] + [table(i, o) for table, i, o in zip(self.tables, ids, offsets, strict=True)], 1)
        i, j = torch.tril_indices(9, 9, -1, device=x.device)
        return self.top(torch.cat([x, torch.bmm(t, t.mT)[:, i, j]], 1))


def clicks(scale):
    count = scaled(1024, scale)
    lengths = torch.randint(1, 10, (8, count))
    ids = [torch.randint(100_000, (int(n.sum()),)) for n in lengths]
    return torch.randn(count, 13), ids, list(lengths.cumsum(1) - lengths)


@model(clicks)
def dlrm(width=32):
    return Dlrm(width)


def tokens(scale):
    return (torch.randn(4, between(240, 272, scale), 128).requires_grad_(),)


@model(tokens)
def mixtral_block(width=256, experts=8):
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralSparseMoeBlock

    sizes = dict(hidden_size=128, intermediate_size=width, num_local_experts=experts)
    block = MixtralSparseMoeBlock(MixtralConfig(**sizes, experts_implementation="eager"))
    for weight in block.parameters():
        nn.init.normal_(weight, std=0.05)
    return block


# Single layers and small language models, at fixed sizes


def graph_layer(name, **options):
    import torch_geometric.nn

    return getattr(torch_geometric.nn, name)(in_channels=64, **options)


def random_graph(scale):
    nodes, edges = scaled(10_000, scale), scaled(100_000, scale)
    return torch.randn(nodes, 64), torch.randint(nodes, (2, edges))


class Logits(nn.Module):
    def __init__(self, model_type, **config):
        import transformers

        super().__init__()
        sizes = dict(vocab_size=1024, hidden_size=128, num_hidden_layers=2, num_attention_heads=4)
        config = transformers.AutoConfig.for_model(model_type, bos_token_id=0, eos_token_id=0, **sizes, **config)
        self.model = transformers.AutoModelForCausalLM.from_config(config).eval()

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def token_ids(scale):
    return (torch.randint(1024, (max(1, round(8 * scale)), 128)),)


MODELS |= {
    "GCNConv": Model(partial(graph_layer, "GCNConv", out_channels=64), random_graph, "modules"),
    "SAGEConv": Model(partial(graph_layer, "SAGEConv", out_channels=64), random_graph, "modules"),
    "GATConv": Model(partial(graph_layer, "GATConv", out_channels=16, heads=4), random_graph, "modules"),
    "GPT-2": Model(partial(Logits, "gpt2"), token_ids, "modules"),
    "Llama": Model(partial(Logits, "llama", intermediate_size=352), token_ids, "modules"),
}


# Sizes for tests and for the simulator

TINY_MACE = dict(width=8, depth=1, max_ell=1, correlation=2)
# The scale of each model's inputs, and its own sizes.
SMALL = {
    "schnet": (0.2, dict(width=8, depth=1, gaussians=4)),
    "schnet_md": (0.2, dict(width=8, depth=1, gaussians=4)),
    "dimenet": (
        0.5,
        dict(width=8, depth=1, spherical=2, radial=2, num_before_skip=0, num_after_skip=0, num_output_layers=1),
    ),
    "mace": (0.3, TINY_MACE),
    "mace_md": (0.3, TINY_MACE),
    "gine": (0.05, dict(depth=1)),
    "gatv2": (0.05, dict(depth=1)),
    "rgcn": (0.05, dict(depth=1)),
    "edgeconv": (0.05, dict(depth=1)),
    "meshgraphnet": (0.02, dict(depth=1)),
    "mpm": (0.01, dict(steps=2)),
    "fem_solve": (0.1, {}),
    "dlrm": (0.01, dict(width=2)),
    "mixtral_block": (0.2, dict(width=16, experts=3)),
}
# Its second derivatives are compared element by element, and in float32 eager's own rounding is past the tolerance.
IN_FLOAT64 = {"dimenet"}
