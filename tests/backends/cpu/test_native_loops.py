"""Loops on tensor values that run in native code, and those that must be left to Python."""

import signal

import pytest
import torch
from differential import check

import kcompile
from kcompile.backends.cpu import code


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that Python has launched."""
    names, launcher = [], code._launcher

    def counted(library, symbol, name, *rest):
        launch = launcher(library, symbol, name, *rest)
        return lambda *arguments: names.append(name) or launch(*arguments)

    monkeypatch.setattr(code, "_launcher", counted)
    return names


def solve(values, row, col, b):
    u, r, d, rr, steps = torch.zeros_like(b), b, b, b @ b, 0
    while rr > 1e-20 * (b @ b):
        q = torch.zeros_like(d).index_add(0, row, values * d[col])
        alpha = rr / (d @ q)
        u, r = u + alpha * d, r - alpha * q
        new = r @ r
        d, rr, steps = r + new / rr * d, new, steps + 1
    return u, steps


def chain(n):
    at = torch.arange(n)
    values = torch.cat([torch.full((n,), 2.01), -torch.ones(2 * n - 2)]).double()
    return values, torch.cat([at, at[1:], at[:-1]]), torch.cat([at, at[:-1], at[1:]]), torch.randn(n).double()


def test_a_solver_stays_in_native_code_unless_it_is_profiled(launches):
    compiled, args = kcompile.compile(solve), chain(60)
    solution, steps = compiled(*args)
    torch.testing.assert_close((solution, steps), solve(*args))
    assert len(launches) < 10 < steps
    with torch.profiler.profile() as profile:
        assert torch.equal(compiled(*args)[0], solution)
    assert sum("solve_" in event.name for event in profile.events()) > steps
    args[2][-1] = 60
    with pytest.raises(kcompile.BoundsError, match=r"index 60 .*\n  test_native_loops.py:\d+  q = torch.zeros_like"):
        compiled(*args)


def test_values_that_swap_branch_and_change_size(launches):
    def shuffle(a, b, limit):
        total, scale = a.sum(), 1.0
        while total < limit:
            a, b = b, a + 1
            chosen = a[a > 2] if a[0] > b[0] else b[b < 9]
            total, scale = total + chosen.abs().sum() + 1, scale * 0.5
        return a * 2, b * 3, total, scale

    compiled = kcompile.compile(shuffle)
    for limit in -100, 4, 5, 30, 3000:
        args = torch.arange(3.0), torch.ones(3), torch.tensor(limit)
        launches.clear()
        torch.testing.assert_close(compiled(*args), shuffle(*args))
        assert len(launches) < 6


def test_integers_outgrow_64_bits_and_divide_by_zero_as_in_python():
    def doubling(x):
        count = 1
        while x.sum() > 1:
            x, count = x / 2, count * 2
        return x, count

    def counting_down(x):
        count = 3
        while x.sum() > 1:
            x, count = x * (0.1 / count), count - 1
        return x

    assert kcompile.compile(doubling)(torch.tensor([2.0**90]))[1] == 2**90
    with pytest.raises(ZeroDivisionError):
        kcompile.compile(counting_down)(torch.tensor([1e9]))


def test_gradients_through_a_native_loop():
    def shrink(x, w):
        while x.abs().max() > 0.01:
            x = (x * w).sin()
        return x * 100

    check(shrink, torch.randn(9).double(), torch.rand(9).double() * 0.9, target="cpu", grad=True)


def test_a_signal_ends_an_endless_loop(launches):
    @kcompile.compile
    def spin(x):
        while x.sum() > 0:
            x = x.abs()
        return x

    def stop(*_):
        raise TimeoutError

    spin(-torch.ones(2))
    before = signal.signal(signal.SIGALRM, stop)
    try:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            spin(torch.ones(2))
    finally:
        signal.signal(signal.SIGALRM, before)
    assert len(launches) < 10
