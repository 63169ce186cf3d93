"""Three simulations as loop kernels. Run this file to fit the stiffness of an elastic body through 1,000 time steps."""

import argparse
import time

import torch

import kcompile
from kcompile import prange

# ---- An elastic body in two dimensions, by the moving least squares material point method (Hu et al., 2018)

CELLS, DT, GRAVITY, WALL = 64, 2e-4, 9.8, 3


def stencil(position):
    """The first of the 3 by 3 grid nodes around a particle, its place among them, and their weights along each axis."""
    base = (position * CELLS - 0.5).int()
    offset = position * CELLS - base
    return base, offset, (0.5 * (1.5 - offset) ** 2, 0.75 - (offset - 1) ** 2, 0.5 * (offset - 0.5) ** 2)


def particles_to_grid(x, v, C, F, stiffness, grid):
    """Each node gets a momentum and a mass. The material is neo-Hookean, of density 1."""
    for p in prange(len(x)):
        F[p] = F[p] + DT * C[p] @ F[p]
        stress = stiffness * (F[p] @ F[p].T + (torch.log(F[p].det()) - 1) * torch.eye(2))
        affine = (C[p] - 4 * DT * CELLS**2 * stress) / CELLS
        base, offset, weights = stencil(x[p])
        for i in range(3):
            for j in range(3):
                momentum = v[p] + affine @ (torch.tensor([i, j]) - offset)
                grid[base[0] + i, base[1] + j] += weights[i][0] * weights[j][1] * torch.tensor([*momentum, 1.0])


def update_grid(grid, velocity):
    for i in prange(CELLS):
        for j in prange(CELLS):
            if grid[i, j, 2] > 1e-10:
                u, w = grid[i, j, 0] / grid[i, j, 2], grid[i, j, 1] / grid[i, j, 2] - DT * GRAVITY
                if (i < WALL and u < 0) or (i >= CELLS - WALL and u > 0):
                    u = 0.0
                if (j < WALL and w < 0) or (j >= CELLS - WALL and w > 0):
                    w = 0.0
                velocity[i, j] = u, w


def grid_to_particles(velocity, x, v, C):
    for p in prange(len(x)):
        base, offset, weights = stencil(x[p])
        mean, moment = torch.zeros(2), torch.zeros(2, 2)
        for i in range(3):
            for j in range(3):
                share = weights[i][0] * weights[j][1] * velocity[base[0] + i, base[1] + j]
                mean += share
                moment += torch.outer(share, torch.tensor([i, j]) - offset)
        v[p], C[p] = mean, 4 * CELLS * moment
        x[p] += DT * mean


@kcompile.kernel
def elastic_body(start, speed, stiffness, steps):
    """Where the particles are after so many steps."""
    x, v, C, F = start.clone(), speed.clone(), start.new_zeros(len(start), 2, 2), start.new_zeros(len(start), 2, 2)
    for p in prange(len(x)):
        F[p] = torch.eye(2)
    for _ in range(steps):
        grid, velocity = x.new_zeros(CELLS, CELLS, 3), x.new_zeros(CELLS, CELLS, 2)
        particles_to_grid(x, v, C, F, stiffness, grid)
        update_grid(grid, velocity)
        grid_to_particles(velocity, x, v, C)
    return x


def falling_block(side):
    """The positions and velocities of side² particles, just above the floor."""
    along = (torch.arange(side) + 0.5) / side * 0.4
    start = torch.cartesian_prod(along + 0.3, along + 0.06)
    return start, torch.tensor([0.0, -1.5]).repeat(len(start), 1)


# ---- Lennard-Jones forces, from a list of each atom's neighbours

CUTOFF = 2.5


@kcompile.kernel
def lennard_jones(x, neighbours, epsilon, sigma):
    forces = torch.zeros_like(x)
    for i in prange(len(x)):
        for k in range(neighbours.shape[1]):
            apart = x[i] - x[neighbours[i, k]]
            square = apart.dot(apart)
            if square < CUTOFF**2:
                inverse = 1 / square
                sixth = (sigma * sigma * inverse) ** 3
                forces[i] += 24 * epsilon * inverse * sixth * (2 * sixth - 1) * apart
    return forces


def crystal(side):
    """side³ atoms near the sites of a cubic lattice, and the 80 nearest sites of each. Lists wrap at the faces."""
    sites = torch.cartesian_prod(*[torch.arange(side)] * 3)
    steps = torch.cartesian_prod(*[torch.arange(-2, 3)] * 3)
    steps = steps[steps.square().sum(1).argsort(stable=True)[1:81]]
    neighbours = ((sites[:, None] + steps) % side * torch.tensor([side * side, side, 1])).sum(2)
    return 1.1 * sites + 0.1 * torch.rand(sites.shape), neighbours.int()


# ---- A cloth of unit masses and damped springs

CLOTH_DT, DAMPING = 2e-3, 2.0


@kcompile.kernel
def cloth(start, is_free, ends, lengths, stiffness, steps):
    """Where the masses are after so many steps."""
    x, v = start.clone(), torch.zeros_like(start)
    for _ in range(steps):
        forces = torch.zeros_like(x)
        for spring in prange(len(ends)):
            a, b = ends[spring]
            apart = x[b] - x[a]
            length = apart.norm()
            along = apart * (1 / length)
            pull = (stiffness[spring] * (length - lengths[spring]) + DAMPING * along.dot(v[b] - v[a])) * along
            forces[a] += pull
            forces[b] -= pull
        for p in prange(len(x)):
            v[p] = is_free[p] * (v[p] + CLOTH_DT * (forces[p] - torch.tensor([0.0, 0.0, GRAVITY])))
            x[p] += CLOTH_DT * v[p]
    return x


def sheet(side):
    """side² masses, held along one edge, with springs along the rows, the columns and the diagonals."""
    start = torch.cartesian_prod(torch.arange(side), torch.arange(side), torch.zeros(1, dtype=torch.int64)) * 0.1
    at = torch.arange(side * side).view(side, side)
    pairs = [(at[1:], at[:-1]), (at[:, 1:], at[:, :-1]), (at[1:, 1:], at[:-1, :-1]), (at[1:, :-1], at[:-1, 1:])]
    ends = torch.cat([torch.stack(pair, 2).view(-1, 2) for pair in pairs])
    lengths = (start[ends[:, 0]] - start[ends[:, 1]]).norm(dim=1)
    return start, (at.flatten() >= side).float(), ends.int(), lengths


# ---- Fitting


def fit(side=50, steps=1000, rounds=8, true=60.0, guess=20.0):
    """Finds the stiffness that leaves the particles where they were seen, by L-BFGS on its logarithm."""
    start, speed = falling_block(side)
    seen = elastic_body(start, speed, torch.tensor(true), steps)
    exponent = torch.tensor(guess).log().requires_grad_()
    optimiser = torch.optim.LBFGS([exponent], max_iter=rounds, line_search_fn="strong_wolfe")

    def error():
        optimiser.zero_grad()
        began = time.perf_counter()
        loss = (CELLS * (elastic_body(start, speed, exponent.exp(), steps) - seen)).square().mean()
        loss.backward()
        print(f"stiffness {exponent.exp().item():7.3f}  error {loss.item():.2e}  {time.perf_counter() - began:.2f} s")
        return loss

    optimiser.step(error)
    return exponent.exp().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=50, help="the body has this many particles along each side")
    parser.add_argument("--steps", type=int, default=1000)
    print(f"fitted {fit(**vars(parser.parse_args())):.3f}, and the truth is 60")
