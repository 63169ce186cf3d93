"""Springs between pairs of points, for springs.f90 and springs.cpp. Each starts with the commands that build it."""

import torch


def springs(positions, pairs):
    positions = positions.detach().requires_grad_()
    lengths = (positions[pairs[0]] - positions[pairs[1]]).norm(dim=1)
    energy = ((lengths - 1) ** 2).sum()
    (gradient,) = torch.autograd.grad(energy, positions)
    return {"energy": energy, "forces": -gradient}
