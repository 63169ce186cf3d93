"""The programs of simulations.py in NVIDIA Warp, as its own examples are written.

Warp's gradients need every step to write new arrays. They are made once, outside what is timed, and used again.
"""

import torch
import warp as wp
from simulations import CELLS, CLOTH_DT, CUTOFF, DAMPING, DT, GRAVITY, WALL

vectors2, vectors3, matrices2 = (wp.array(dtype=dtype) for dtype in (wp.vec2, wp.vec3, wp.mat22))
floats = wp.array(dtype=float)


class Taped:
    """`launch()` runs the simulation. `inputs` have gradients, and `output` is its result."""

    def forward(self):
        self.tape = wp.Tape()
        with self.tape:
            self.launch()
        return wp.to_torch(self.output, requires_grad=False)

    def backward(self, cotangent):
        self.tape.backward(grads={self.output: wp.from_torch(cotangent, self.output.dtype)})
        found = [wp.to_torch(array.grad).clone() for array in self.inputs]
        self.tape.zero()
        return found


def _array(tensor, dtype=float, requires_grad=False):
    return wp.array(torch.atleast_1d(tensor.detach()).numpy(), dtype=dtype, device="cpu", requires_grad=requires_grad)


def _states(count, shape, dtype):
    return [wp.zeros(shape, dtype=dtype, device="cpu", requires_grad=True) for _ in range(count)]


@wp.func
def _weights(offset: wp.vec2):
    low, middle, high = wp.vec2(1.5) - offset, offset - wp.vec2(1.0), offset - wp.vec2(0.5)
    return 0.5 * wp.cw_mul(low, low), wp.vec2(0.75) - wp.cw_mul(middle, middle), 0.5 * wp.cw_mul(high, high)


@wp.kernel
def _particles_to_grid(
    x: vectors2,
    v: vectors2,
    C: matrices2,
    F: matrices2,
    stiffness: floats,
    next_F: matrices2,
    grid: wp.array2d(dtype=wp.vec3),
):
    p = wp.tid()
    new = F[p] + DT * C[p] @ F[p]
    next_F[p] = new
    stress = stiffness[0] * (new @ wp.transpose(new) + (wp.log(wp.determinant(new)) - 1.0) * wp.identity(2, float))
    affine = (C[p] - 4.0 * DT * float(CELLS * CELLS) * stress) / float(CELLS)
    scaled, speed = x[p] * float(CELLS), v[p]
    row, column = int(scaled[0] - 0.5), int(scaled[1] - 0.5)
    offset = scaled - wp.vec2(float(row), float(column))
    low, middle, high = _weights(offset)
    across, up = wp.vec3(low[0], middle[0], high[0]), wp.vec3(low[1], middle[1], high[1])
    for i in range(3):
        for j in range(3):
            momentum = speed + affine @ (wp.vec2(float(i), float(j)) - offset)
            wp.atomic_add(grid, row + i, column + j, across[i] * up[j] * wp.vec3(momentum[0], momentum[1], 1.0))


@wp.kernel
def _update_grid(grid: wp.array2d(dtype=wp.vec3), velocity: wp.array2d(dtype=wp.vec2)):
    i, j = wp.tid()
    node, new = grid[i, j], wp.vec2()
    if node[2] > 1e-10:
        u, w = node[0] / node[2], node[1] / node[2] - DT * GRAVITY
        if (i < WALL and u < 0.0) or (i >= CELLS - WALL and u > 0.0):
            u = 0.0
        if (j < WALL and w < 0.0) or (j >= CELLS - WALL and w > 0.0):
            w = 0.0
        new = wp.vec2(u, w)
    velocity[i, j] = new


@wp.kernel
def _grid_to_particles(velocity: wp.array2d(dtype=wp.vec2), x: vectors2, next_x: vectors2, v: vectors2, C: matrices2):
    p = wp.tid()
    scaled = x[p] * float(CELLS)
    row, column = int(scaled[0] - 0.5), int(scaled[1] - 0.5)
    offset = scaled - wp.vec2(float(row), float(column))
    low, middle, high = _weights(offset)
    across, up = wp.vec3(low[0], middle[0], high[0]), wp.vec3(low[1], middle[1], high[1])
    mean, moment = wp.vec2(), wp.mat22()
    for i in range(3):
        for j in range(3):
            share = across[i] * up[j] * velocity[row + i, column + j]
            mean = mean + share
            moment = moment + wp.outer(share, wp.vec2(float(i), float(j)) - offset)
    v[p] = mean
    C[p] = 4.0 * float(CELLS) * moment
    next_x[p] = x[p] + DT * mean


class ElasticBody(Taped):
    def __init__(self, start, speed, stiffness, steps):
        count = len(start)
        self.x = [_array(start, wp.vec2), *_states(steps, count, wp.vec2)]
        self.v = [_array(speed, wp.vec2, True), *_states(steps, count, wp.vec2)]
        self.C = _states(steps + 1, count, wp.mat22)
        self.F = [_array(torch.eye(2).repeat(count, 1, 1), wp.mat22), *_states(steps, count, wp.mat22)]
        self.grids, self.velocities = (_states(steps, (CELLS, CELLS), dtype) for dtype in (wp.vec3, wp.vec2))
        self.stiffness = _array(stiffness, requires_grad=True)
        self.inputs, self.output = [self.v[0], self.stiffness], self.x[-1]

    def launch(self):
        x, v, C, F = self.x, self.v, self.C, self.F
        for t, (grid, velocity) in enumerate(zip(self.grids, self.velocities, strict=True)):
            grid.zero_()
            wp.launch(_particles_to_grid, len(x[t]), [x[t], v[t], C[t], F[t], self.stiffness], [F[t + 1], grid])
            wp.launch(_update_grid, grid.shape, [grid], [velocity])
            wp.launch(_grid_to_particles, len(x[t]), [velocity, x[t]], [x[t + 1], v[t + 1], C[t + 1]])


@wp.kernel
def _lennard_jones(x: vectors3, neighbours: wp.array2d(dtype=int), epsilons: floats, sigmas: floats, forces: vectors3):
    i = wp.tid()
    own, epsilon, sigma, force = x[i], epsilons[0], sigmas[0], wp.vec3()
    for k in range(neighbours.shape[1]):
        apart = own - x[neighbours[i, k]]
        square = wp.dot(apart, apart)
        if square < CUTOFF * CUTOFF:
            inverse = 1.0 / square
            second = sigma * sigma * inverse
            sixth = second * second * second
            force += 24.0 * epsilon * inverse * sixth * (2.0 * sixth - 1.0) * apart
    forces[i] = force


class LennardJones(Taped):
    def __init__(self, x, neighbours, epsilon, sigma):
        self.inputs = [_array(x, wp.vec3, True), _array(epsilon, float, True), _array(sigma, float, True)]
        self.neighbours, [self.output] = _array(neighbours, int), _states(1, len(x), wp.vec3)

    def launch(self):
        x, *constants = self.inputs
        wp.launch(_lennard_jones, len(x), [x, self.neighbours, *constants], [self.output])


@wp.kernel
def _springs(
    x: vectors3, v: vectors3, ends: wp.array2d(dtype=int), lengths: floats, stiffness: floats, forces: vectors3
):
    spring = wp.tid()
    a, b = ends[spring, 0], ends[spring, 1]
    apart = x[b] - x[a]
    length = wp.length(apart)
    along = apart * (1.0 / length)
    pull = (stiffness[spring] * (length - lengths[spring]) + DAMPING * wp.dot(along, v[b] - v[a])) * along
    wp.atomic_add(forces, a, pull)
    wp.atomic_sub(forces, b, pull)


@wp.kernel
def _move(x: vectors3, v: vectors3, forces: vectors3, is_free: floats, next_x: vectors3, next_v: vectors3):
    p = wp.tid()
    speed = is_free[p] * (v[p] + CLOTH_DT * (forces[p] - wp.vec3(0.0, 0.0, GRAVITY)))
    next_v[p] = speed
    next_x[p] = x[p] + CLOTH_DT * speed


class Cloth(Taped):
    def __init__(self, start, is_free, ends, lengths, stiffness, steps):
        self.x = [_array(start, wp.vec3, True), *_states(steps, len(start), wp.vec3)]
        self.v, self.forces = _states(steps + 1, len(start), wp.vec3), _states(steps, len(start), wp.vec3)
        self.springs, self.is_free = (
            [_array(ends, int), _array(lengths), _array(stiffness, float, True)],
            _array(is_free),
        )
        self.inputs, self.output = [self.x[0], self.springs[-1]], self.x[-1]

    def launch(self):
        x, v = self.x, self.v
        for t, forces in enumerate(self.forces):
            forces.zero_()
            wp.launch(_springs, len(self.springs[0]), [x[t], v[t], *self.springs], [forces])
            wp.launch(_move, len(forces), [x[t], v[t], forces, self.is_free], [x[t + 1], v[t + 1]])
