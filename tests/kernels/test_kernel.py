"""Loop kernels against Python running the same loops over the same tensors."""

import math

import pytest
import torch
from differential import assert_same, on_target
from scalar_code import histogram, mandelbrot

import kcompile
from kcompile import prange


def matmul(a, b, out):
    for i in prange(a.shape[0]):
        for j in range(b.size(1)):
            out[i, j] = 0.0
            for k in range(a.shape[1]):
                out[i, j] += a[i, k] * b[k, j]


def statistics(x, out):
    total, best, count = 0.0, -math.inf, 0
    for i in prange(len(x)):
        total += x[i]
        if x[i] > best:
            best = x[i]
        if x[i] < 0:
            continue
        count += 1
    out[0], out[1], out[-1] = total, best, count
    for i in prange(len(x)):
        x[i] -= total / len(x)


def stencil(u):
    new = torch.zeros_like(u)
    for i in prange(1, len(u) - 1):
        row = u[i]
        for j in prange(u.shape[1]):
            new[i, j] = u[i - 1, j] + u[i + 1, j] + row[j - 1] + (row[j + 1] if j + 1 < len(row) else 0.0)
    return new


def sparse_rows(starts, columns, x, out):
    for row in prange(len(starts) - 1):
        for k in range(starts[row], starts[row + 1]):
            out[row] += x[columns[k]]


def sparse_transposed(starts, columns, x, out):
    visited = 0
    for row in prange(len(starts) - 1):
        for k in range(starts[row], starts[row + 1]):
            out[columns[k]] += x[row]
            visited += 1
    x[0] = visited


def scatters(index, x, sums, peaks, flag):
    for i in prange(len(index)):
        sums[index[i]] += x[i]
        sums[i // 8] -= 1
        peaks[index[i]] = max(peaks[index[i]], x[i])
        if x[i] > 1:
            flag[0] = True


def running_sum(x):
    for i in range(1, len(x)):
        x[i] += x[i - 1]


def sort_rows(x):
    for row in prange(len(x)):
        for i in range(1, x.shape[1]):
            key, j = x[row, i].item(), i - 1
            while j >= 0 and x[row, j] > key:
                x[row, j + 1] = x[row, j]
                j -= 1
            x[row, j + 1] = key


def compact(x, out):
    count = 0
    for i in range(len(x)):
        if x[i] > 0:
            out[count] = x[i]
            count += 1
            if count == len(out) - 1:
                break
    out[-1] = count


def first_above(x, limit, out):
    for i in range(len(x) - 1, -1, -2):
        if x[i] > limit:
            out[0] = i
            return
    out[0] = -1


def relax(u, scratch, steps):
    for step in range(steps):
        change = 0.0
        for i in prange(1, len(u) - 1):
            scratch[i] = (u[i - 1] + u[i + 1]) / 2
        for i in prange(1, len(u) - 1):
            change = max(change, abs(scratch[i] - u[i]))
            u[i] = scratch[i]
        scratch[0] = step
        if change < 0.4:
            break


def prefix(count, x):
    for i in prange(count[0]):
        x[2 * i] = -x[2 * i]


def iterates(x, y, out):
    for i, row in enumerate(x):
        for a, b in zip(row, y):  # noqa: B905
            out[i] += a * b
    for value in y:
        out[0] -= value


def escapes(out):
    for i in prange(len(out)):
        z, c = 0, complex(i / 8 - 2, 0.25)
        for step in range(20):  # noqa: B007
            z = z * z + c
            if abs(z) > 2:
                break
        else:
            step = -1
        out[i] = step


def discounts(rewards, points):
    def length(row, power=2):
        x, y = points[row]
        return (x.abs() ** power + y.clamp(min=0) ** power).sqrt()

    returns, found, total = rewards.clone(), False, 0.0
    for k, t in enumerate(reversed(range(1, len(rewards))), 1):
        total = rewards[t] + total * 0.9
        returns[t] = total + k
    for row in prange(len(points)):
        if length(row) > 1:
            found = True
    if found:
        rewards[:] = returns


def diffuses(u, steps):
    for _ in range(steps):
        before = u.clone()
        for i in prange(1, len(u) - 1):
            u[i] = (before[i - 1] + before[i + 1]) / 2


def ragged_total(starts, columns, x, out):
    for i in range(1, len(x)):
        out[i] += out[i - 1]
    total, peak = 0.0, -math.inf
    for row in prange(len(starts) - 1):
        for k in range(starts[row], starts[row + 1]):
            total += x[columns[k]] * x[row]
            peak = max(peak, x[columns[k]])
    out[0], out[1] = total, peak


def copies_a_total(starts, columns, x, out):
    for row in prange(len(out)):
        total = latest = x[row] * 1
        for step in range(17):
            for k in range(starts[row], starts[row + 1]):
                total = total + x[columns[k]] / (step + 1)
                latest = total
        out[row] = latest


def sums_in_a_range(x, out):
    for i in range(len(x)):
        total = 0.0
        for j in range(x.shape[1]):
            total += x[i, j]
        out[i] = total


def csr():
    return torch.tensor([0, 3, 3, 4, 9]), torch.randint(4, (9,)), torch.randn(4), torch.randn(4)


CASES = {
    histogram.__wrapped__: lambda: (torch.randn(300), -1.0, 2.0, torch.ones(7, dtype=torch.int64)),
    mandelbrot.__wrapped__: lambda: (torch.empty(9, 19, dtype=torch.int32), 30),
    matmul: lambda: (torch.randn(3, 19), torch.randn(17, 19).T, torch.empty(3, 17)),
    statistics: lambda: (torch.randn(70), torch.empty(3)),
    stencil: lambda: (torch.randn(6, 19),),
    sparse_rows: csr,
    sparse_transposed: csr,
    ragged_total: csr,
    copies_a_total: csr,
    sums_in_a_range: lambda: (torch.randn(3, 20), torch.empty(3)),
    scatters: lambda: (
        torch.randint(-6, 6, (40,)),
        torch.randn(40),
        torch.zeros(6),
        torch.zeros(6),
        torch.tensor([False]),
    ),
    running_sum: lambda: (torch.randint(100, (50,), dtype=torch.uint8)[::2],),
    sort_rows: lambda: (torch.randn(5, 20),),
    compact: lambda: (torch.randn(40), torch.zeros(8)),
    first_above: lambda: (torch.randn(40), 1.0, torch.zeros(1, dtype=torch.int64)),
    relax: lambda: (torch.randn(20) * 3, torch.zeros(20), 30),
    iterates: lambda: (torch.randn(4, 20), torch.randn(18), torch.zeros(4)),
    escapes: lambda: (torch.empty(20, dtype=torch.int32),),
    discounts: lambda: (torch.randn(30), torch.randn(9, 2)),
    diffuses: lambda: (torch.randn(20), 3),
    prefix: lambda: (torch.tensor([5]), torch.randn(20)),
}


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_python_agrees(function, target):
    assert_same(function, kcompile.kernel(function, target=target), *CASES[function](), target=target)


@pytest.mark.parametrize("function", [histogram.__wrapped__, mandelbrot.__wrapped__, matmul, stencil, sparse_rows])
def test_independent_loops_become_nests(function):
    assert "loops.procedure" not in kcompile.emit(kcompile.kernel(function), "loops", *CASES[function]())


@pytest.mark.parametrize("function", [stencil, sort_rows, matmul])
def test_sizes_change_without_recompiling(function):
    compiled = kcompile.kernel(function)
    for size in range(20, 24):
        args = [torch.randn(size, size) for _ in CASES[function]()]
        assert_same(
            function,
            compiled,
            *(arg[:3] if function is matmul and n != 1 else arg for n, arg in enumerate(args)),
            target="cpu",
        )
    assert kcompile.compilations(compiled) == 2


def test_a_sum_that_is_read_later_may_run_in_any_order():
    assert "loops.while" not in kcompile.emit(kcompile.kernel(sums_in_a_range), "loops", *CASES[sums_in_a_range]())


def test_no_update_is_lost_between_threads():
    rows = 50_000
    starts, columns, out = torch.arange(0, 4 * rows + 1, 4), torch.randint(3, (4 * rows,)), torch.zeros(3)
    kcompile.kernel(sparse_transposed)(starts, columns, torch.ones(rows), out)
    assert out.tolist() == columns.bincount().tolist()


def test_inside_a_compiled_function(target):
    @kcompile.kernel
    def dot(a, b):
        total = 0.0
        for i in prange(len(a)):
            total += a[i] * b[i]
        return total

    def summary(x):
        y = x.exp()
        kcompile.kernel(running_sum)(y[1:])
        return y * dot(x, x)

    def expected(x):
        return torch.cat([x[:1].exp(), x[1:].exp().cumsum(0)]) * x.dot(x)

    assert_same(expected, kcompile.compile(summary, target=target, strict=True), torch.randn(30), target=target)


def past_the_end(x, index):
    for i in prange(len(x)):
        x[i + 1] = 1.0


def bad_gather(x, index):
    for i in prange(len(index)):
        x[index[i]] += 1.0


def endless_scan(x, index):
    i = 0
    while x[i] == 0:
        i += 1
    index[0] = i


@pytest.mark.parametrize("function", [past_the_end, bad_gather, endless_scan])
def test_a_stray_access_raises_and_touches_nothing(function, target):
    memory, index = on_target((torch.zeros(15), torch.tensor([0, 5, 1])), target)
    with pytest.raises(kcompile.BoundsError, match=r"(?s)index 5 .* size 5.*test_kernel.py:\d+"):
        kcompile.kernel(function, target=target)(memory[5:10], index)
    assert not memory[:5].any() and not memory[10:].any()


def carries(x, y):
    last = 0.0
    for i in prange(len(x)):
        y[i] = last
        last = x[i]


def leaves_early(x, y):
    for i in prange(len(x)):
        if x[i] > 0:
            break


def slices(x, y):
    y[1:] = 0


def whole_tensor(x, y):
    y[0] = x.sum()


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (carries, "last carries a value"),
        (leaves_early, "break or return leaves"),
        (slices, "integers only"),
        (whole_tensor, "cannot use .sum"),
    ],
)
def test_refusals_name_their_line(function, complaint):
    with pytest.raises(kcompile.CompileError, match=rf"(?s){complaint}.*test_kernel.py:\d+"):
        kcompile.kernel(function)(torch.randn(4), torch.randn(4))


def test_arguments_that_a_kernel_cannot_take():
    compiled, x = kcompile.kernel(compact), torch.randn(9)
    with pytest.raises(kcompile.CompileError, match="overlaps"):
        compiled(x[1:], x[:4])
    with pytest.raises(kcompile.DeviceError):
        compiled(x, torch.zeros(3, device="meta"))
    assert_same(compact, compiled, x, x, target="cpu")
