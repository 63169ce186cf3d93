"""The programs of scalar_code.py as one would write them without kcompile: in torch, and in Numba."""

import numpy
import torch


def relu3(x):
    return torch.where(x < 0.0, 0.0, torch.where(x < 1.0, x**3 / 3, x - 2 / 3))


def transposed_log_sum(x):
    return (x * x.T.log()).sum()


def convolve(x, k):
    return torch.conv2d(x[None], k[None, None])[0]


def histogram(x, low, high, counts):
    bins, x = len(counts), x[(low <= x) & (x < high)]
    counts += torch.bincount(((x - low) * (bins / (high - low))).long().clamp(max=bins - 1), minlength=bins)


def mandelbrot(steps, limit):
    rows, columns = (torch.arange(size, dtype=torch.float64, device=steps.device) for size in steps.shape)
    c_re, c_im = 3.0 * columns / len(columns) - 2.0, 2.0 * rows[:, None] / len(rows) - 1.0
    re = im = torch.zeros_like(steps, dtype=torch.float64)
    running = torch.ones_like(steps, dtype=torch.bool)
    steps.zero_()
    for _ in range(limit):
        running = running & (re * re + im * im <= 4.0)
        re, im = re * re - im * im + c_re, 2.0 * re * im + c_im
        steps += running


def _numba():
    import numba

    numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
    return numba


def numba_histogram():
    """In Numba `+=` into a shared element is a race, so each thread counts on its own."""
    numba = _numba()

    @numba.njit(parallel=True)
    def count(x, low, high, scale, counts, threads):
        own = numpy.zeros((threads, len(counts)), counts.dtype)
        for thread in numba.prange(threads):
            for i in range(len(x) * thread // threads, len(x) * (thread + 1) // threads):
                if low <= x[i] < high:
                    own[thread, min(int((x[i] - low) * scale), len(counts) - 1)] += 1
        counts += own.sum(0)

    def call(x, low, high, counts):
        limits = numpy.float32([low, high, len(counts) / (high - low)])
        count(x.numpy(), *limits, counts.numpy(), numba.get_num_threads())

    return call


def numba_mandelbrot():
    numba = _numba()

    @numba.njit(parallel=True)
    def fill(steps, limit):
        height, width = steps.shape
        for row in numba.prange(height):
            for column in range(width):
                c_re, c_im = 3.0 * column / width - 2.0, 2.0 * row / height - 1.0
                re = im = 0.0
                count = 0
                while count < limit and re * re + im * im <= 4.0:
                    re, im = re * re - im * im + c_re, 2.0 * re * im + c_im
                    count += 1
                steps[row, column] = count

    return lambda steps, limit: fill(steps.numpy(), limit)
