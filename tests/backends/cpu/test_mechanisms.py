"""Each trick of the CPU schedule: that a program which calls for it gets it, and still gives eager's answer."""

import pytest
import torch
from differential import check, check_raises

import kcompile
from kcompile.backends.cpu import machine, nests


def quarters(*shape):
    """These sum exactly, in any order."""
    return torch.randint(-12, 13, shape) / 4


def scores(users, items, row, column):
    return torch.sigmoid((users[row] * items[column]).sum(1))


def pairs(count=5003):
    return quarters(300, 64), quarters(200, 64), torch.randint(300, (count,)), torch.randint(200, (count,))


def test_the_maths_after_a_dot_product_runs_across_rows(processor, guarded):
    compiled = check(scores, *pairs(), target="cpu", kernels=1)
    assert "for_each_lane" in kcompile.emit(compiled, "host", *pairs())


def test_an_index_in_the_last_lanes_is_checked(processor):
    users, items, row, column = pairs()
    column[-1] = 200
    check_raises(scores, users, items, row, column, target="cpu", error=kcompile.BoundsError, match="index 200 ")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int16, torch.bool])
@pytest.mark.parametrize("shape", [(3, 67, 130), (2, 256, 64)])
def test_a_transposition_happens_in_registers(processor, guarded, dtype, shape):
    check(lambda x: x.transpose(1, 2).contiguous(), (quarters(*shape) * 4).to(dtype), target="cpu", kernels=1)


@pytest.mark.parametrize("length", [5, 64, 1001])
def test_a_scan_runs_in_lanes(processor, guarded, length):
    x = quarters(70, length)
    x[3, 2] = float("nan")
    check(lambda x: (x.cumsum(1), x.cumsum(0), x.cummax(1).values, (x > 0).cumsum(1)), x, target="cpu", tol=0.0)


@pytest.mark.parametrize("step", [0.1, 0.99, 1.0, 1.07, 3.0, -0.5])
def test_a_gather_of_neighbours_stays_inside_its_tensor(processor, step):
    index = (torch.arange(3001) * step).long()
    x = quarters(int(index.abs().max()) + 1)
    check(lambda x, index: x[index].exp().sin(), x, index, target="cpu")


@pytest.mark.parametrize("run", [1, 7, 16, 40, 5000])
@pytest.mark.parametrize("how", ["sum", "amax"])
def test_runs_of_a_sorted_index_are_combined(processor, guarded, run, how):
    def pool(base, index, x):
        return base.scatter_reduce(0, index, x.abs().sqrt().mul(8).floor() * x.tanh().sign(), how)

    index = torch.arange(20_011) // run
    check(pool, quarters(int(index[-1]) + 2), index, quarters(20_011), target="cpu", tol=0.0)


@pytest.mark.parametrize("width", [2, 3, 4, 7])
def test_points_are_gathered_whole(processor, guarded, width):
    def lengths(points, i, j):
        return (points[i] - points[j]).square().sum(1).exp().log1p()

    i, j = torch.randint(500, (2, 4003))
    i[-1] = 499
    check(lengths, quarters(500, width) / 2, i, j, target="cpu", kernels=1)


@pytest.mark.parametrize("shape", [(64, 256), (61, 250), (4000, 3)])
def test_large_results_are_stored_past_the_caches(processor, guarded, monkeypatch, shape):
    monkeypatch.setattr(nests, "_STREAMED_BYTES", 1024)
    x, bias = quarters(*shape), quarters(shape[1])
    compiled = check(lambda x, bias: (x + bias, (x * bias).half()), x, bias, target="cpu")
    assert ("!nontemporal" in kcompile.emit(compiled, "llvm", x, bias)) == ("avx2" in machine.host().features)


def test_a_short_sum_of_heavy_rows_is_shared_among_threads():
    logits = torch.randn(64, 20_000)
    compiled = check(lambda x: x.logsumexp(1).mean(), logits, target="cpu")
    assert 'threads = "static"' in kcompile.emit(compiled, "host", logits)
