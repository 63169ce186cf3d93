"""Trains a two-layer graph network to find planted communities, compiled and in eager, and prints both loss curves."""

import copy

import torch
import torch.nn.functional as F

import kcompile


class GraphNetwork(torch.nn.Module):
    def __init__(self, features: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Linear(features, hidden), torch.nn.Linear(hidden, classes)])

    def forward(self, x: torch.Tensor, src: torch.Tensor, dst: torch.Tensor) -> torch.Tensor:
        degree = x.new_zeros(len(x)).index_add(0, dst, x.new_ones(len(dst))).clamp(min=1)
        weight = (degree[src] * degree[dst]).rsqrt()
        for layer in self.layers:
            h = layer(x)
            x = h + torch.zeros_like(h).index_add(0, dst, h[src] * weight[:, None])
            if layer is not self.layers[-1]:
                x = x.relu()
        return x


def communities(nodes: int, classes: int, features: int) -> tuple[torch.Tensor, ...]:
    """Features that barely tell a node's class, and edges of which four in five stay within one."""
    labels = torch.arange(nodes) % classes
    src = torch.randint(nodes, (10 * nodes,))
    inside = torch.randint(nodes // classes, src.shape) * classes + labels[src]
    dst = torch.where(torch.rand(src.shape) < 0.8, inside, torch.randint(nodes, src.shape))
    return 0.3 * torch.randn(classes, features)[labels] + torch.randn(nodes, features), src, dst, labels


def train(model: torch.nn.Module, graph: tuple[torch.Tensor, ...], steps: int) -> list[float]:
    *inputs, labels = graph
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(*inputs), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(nodes: int = 5_000, steps: int = 50) -> None:
    torch.manual_seed(0)
    graph, model = communities(nodes, classes=5, features=16), GraphNetwork(16, 32, 5)
    compiled = train(kcompile.compile(copy.deepcopy(model)), graph, steps)
    eager = train(model, graph, steps)
    print("step   eager  compiled")
    for step in range(0, steps, 5):
        print(f"{step:4}  {eager[step]:.4f}    {compiled[step]:.4f}")
    torch.testing.assert_close(compiled, eager, rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    main()
