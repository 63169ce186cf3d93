"""One small kernel for each construct of the language that has a derivative, with arguments for it.

As plain Python each must be differentiable too. There an element is a view of its tensor, so one that is overwritten
later is read as `x[i] * 1`.
"""

import math

import torch

from kcompile import prange


def floats(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def gathers(x, index, weight):
    out = x.new_zeros(len(index))
    for i in prange(len(index)):
        out[i] = torch.sin(x[index[i], 0]) * x[index[i], 1] * weight + x[0, 0]
    return out


def accumulates(x, index, sums):
    total = 0.0
    for i in prange(len(index)):
        sums[index[i]] += x[i] ** 2
        sums[i // 3] -= x[i]
        total += torch.exp(x[i])
    return total


def branches(x):
    """The arm that is not taken would give NaN."""
    out = torch.zeros_like(x)
    for i in prange(len(x)):
        if x[i] > 0:
            out[i] = torch.sqrt(x[i]) * torch.log(x[i])
        elif i > 0 and x[i - 1] < 0:
            out[i] = torch.sqrt(-x[i - 1]) * x[i]
    return out


def normalises(x, w):
    out = torch.zeros_like(x)
    for i in prange(len(x)):
        total, scale = 0.0, torch.exp(w[i])
        for j in range(x.shape[1]):
            if x[i, j] < -1:
                continue
            total = total + torch.exp(x[i, j] * scale)
        for j in range(x.shape[1]):
            out[i, j] = x[i, j] * scale / total
    return out


def breaks(x):
    out = x.new_zeros(len(x))
    for i in prange(len(x)):
        total = x[i, 0] * 1
        for j in range(x.shape[1]):
            if x[i, j] > 1:
                break
            if x[i, j] < -1:
                continue
            total = torch.sin(total) + x[i, j]
        out[i] = total
    return out


def ragged(starts, columns, w, x, out):
    for row in prange(len(starts) - 1):
        for k in range(starts[row], starts[row + 1]):
            out[row] += w[k] * x[columns[k]] ** 2


def ragged_scatter(starts, columns, w, x, out):
    for row in prange(len(starts) - 1):
        for k in range(starts[row], starts[row + 1]):
            out[columns[k]] += w[k] * torch.cos(x[row])


def converges(x, rate):
    out = torch.zeros_like(x)
    for i in prange(len(x)):
        value = x[i] * x[i] + 1
        while value < 6:
            inner = value
            while inner > 1:
                inner = inner * 0.5
            value = value * (1.5 + rate * rate) + inner
        out[i] = value
    return out


def carries(x, decay):
    out, state, other = torch.zeros_like(x), 0.0, 1.0
    for t in range(len(x)):
        state, other = torch.tanh(other * decay + x[t]), state
        out[t] = state
    return out, other


def overwrites(x):
    for i in range(1, len(x)):
        x[i] = torch.sin(x[i - 1] * 1) * (x[i] * 1)


def sorts(x):
    for row in prange(len(x)):
        for i in range(1, x.shape[1]):
            key, j = x[row, i] * 1, i - 1
            while j >= 0 and x[row, j] > key:
                x[row, j + 1] = x[row, j]
                j -= 1
            x[row, j + 1] = key**3


def in_place(x, v):
    for i in prange(1, len(x)):
        v[i] = v[i] - torch.sin(x[i] * 1)
        x[i] += (v[i] * 1) ** 2
    x[0] = (x[1] * 1) * (v[2] * 1)


def with_zeros(x):
    """Products have one zero, two or three among their factors."""
    x[0, 1] = x[1, 0] = x[1, 3] = x[2, 0] = x[2, 1] = x[2, 2] = 0
    return x


def multiplies(x):
    rows, total = x.new_zeros(len(x)), 1.0
    for i in prange(len(x)):
        product = 1.0
        for j in range(x.shape[1]):
            product = product * x[i, j]
        rows[i] = product
        total = total * x[i, 3]
    return rows, total


def multiplies_shared(x, index, out):
    for i in prange(len(index)):
        out[index[i]] *= x[i]


def extremes(x, index, peaks):
    least, lows = math.inf, x.new_zeros(len(x))
    for i in prange(len(x)):
        best = math.inf
        for j in range(x.shape[1]):
            best = min(best, x[i, j] ** 2)
        lows[i] = best
        peaks[index[i]] = max(peaks[index[i]], x[i, 0] ** 3)
        least = min(least, torch.sin(x[i, 1]))
    return lows, least


def ragged_extremes(starts, columns, w, x, out):
    for row in prange(len(starts) - 1):
        for k in range(starts[row], starts[row + 1]):
            out[columns[k]] = max(out[columns[k]], w[k] * x[row])


def permutes(x, order, out):
    for i in prange(len(order)):
        out[order[i]] = x[i] ** 2


def time_steps(u, rate, steps):
    energy = 0.0
    for _ in range(steps):
        before = u.clone()
        for i in prange(1, len(u) - 1):
            u[i] = before[i] + rate * torch.sin(before[i - 1] - before[i + 1])
            energy = energy + before[i] ** 2
    return energy


def relaxes(u):
    size = 9.0
    while size > 0.5:
        before, total = u.clone(), 0.0
        for i in prange(len(u)):
            u[i] = torch.sin(before[i - 1]) * 0.7
            total = total + before[i] ** 2
        size = torch.sqrt(total)


def trajectory(x, stiffness):
    for t in range(len(x) - 1):
        for i in prange(x.shape[1]):
            x[t + 1, i] = torch.sin(x[t, i] * 1) * stiffness + x[t, i - 1]


def swings(angle, damping, steps):
    """Each iteration has a time loop of its own."""
    out = torch.zeros_like(angle)
    for i in prange(len(angle)):
        if angle[i] > 0:
            position, speed = torch.sqrt(angle[i]), 0.0
            for _ in range(steps):
                speed = speed - 0.01 * (torch.sin(position) + damping * speed)
                position = position + 0.01 * speed
            out[i] = position * speed
    return out


def histories(x, stiffness):
    force = torch.zeros_like(x)
    for t in range(len(x) - 1):
        for i in prange(x.shape[1]):
            force[t, i] = stiffness * torch.sin(x[t, i - 1] - x[t, i])
        for i in prange(x.shape[1]):
            x[t + 1, i] = x[t, i] + torch.tanh(force[t, i] * 1)


def skips(x):
    """Nothing in the branch is computed, and all of it would be NaN."""
    total = x[0] * 1
    if x[0] > 100:
        root = torch.sqrt(x[0] - 100)
        for i in prange(len(x)):
            total = total + torch.sqrt(x[i] - 100)
        for i in range(len(x)):
            root = torch.sin(root) * x[i]
        for _ in range(3):
            for i in prange(len(x)):
                x[i] += root
            root = root * root
        total = total + root
    return total


def csr():
    return torch.tensor([0, 3, 3, 4, 7]), torch.tensor([0, 2, 2, 1, 3, 0, 2]), floats(7), floats(4), floats(4)


def index(count, limit):
    return torch.randint(-limit, limit, (count,))


CONSTRUCTS = {
    gathers: lambda: (floats(4, 2), index(7, 4), floats(())),
    accumulates: lambda: (floats(7), index(7, 3), floats(3)),
    branches: lambda: (floats(9),),
    normalises: lambda: (floats(2, 17), floats(2)),
    breaks: lambda: (floats(3, 17),),
    ragged: csr,
    ragged_scatter: csr,
    converges: lambda: (floats(5) * 2, floats(())),
    carries: lambda: (floats(6), floats(())),
    overwrites: lambda: (floats(6),),
    sorts: lambda: (floats(2, 18),),
    in_place: lambda: (floats(5), floats(5)),
    multiplies: lambda: (with_zeros(floats(3, 17)),),
    multiplies_shared: lambda: (with_zeros(floats(3, 4)).flatten(), torch.arange(12) // 4, floats(4)),
    extremes: lambda: (floats(4, 17), torch.tensor([0, 1, 0, 0]), floats(3)),
    ragged_extremes: csr,
    permutes: lambda: (floats(4), torch.tensor([4, 0, 2, 1]), floats(5)),
    time_steps: lambda: (floats(5), floats(()), 7),
    relaxes: lambda: (floats(4),),
    swings: lambda: (floats(4), floats(()), 5),
    histories: lambda: (floats(24, 2), floats(())),
    skips: lambda: (floats(3),),
    trajectory: lambda: (floats(6, 3), floats(())),
}
