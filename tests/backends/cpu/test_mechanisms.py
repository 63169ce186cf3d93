"""Each trick of the CPU schedule: that a program which calls for it gets it, and still gives eager's answer."""

import pytest
import torch
import torch.nn.functional as F
from differential import assert_same, check, check_raises

import kcompile
from kcompile.backends.cpu import machine, tuning


def quarters(*shape):
    """These sum exactly, in any order."""
    return torch.randint(-12, 13, shape) / 4


def scores(users, items, row, column):
    return torch.sigmoid((users[row] * items[column]).sum(1))


def pairs(count=5003):
    return quarters(300, 64), quarters(200, 64), torch.randint(300, (count,)), torch.randint(200, (count,))


def test_the_maths_after_a_dot_product_runs_across_rows(processor, guarded):
    compiled = check(scores, *pairs(), target="cpu", kernels=1)
    assert "each_lane" in kcompile.emit(compiled, "host", *pairs())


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
    monkeypatch.setattr(tuning, "streamed_bytes", lambda: 1024)
    x, bias = quarters(*shape), quarters(shape[1])
    compiled = check(lambda x, bias: (x + bias, (x * bias).half()), x, bias, target="cpu")
    assert ("!nontemporal" in kcompile.emit(compiled, "llvm", x, bias)) == ("avx2" in machine.host().features)


def test_a_short_sum_of_heavy_rows_is_shared_among_threads():
    logits = torch.randn(64, 20_000)
    compiled = check(lambda x: x.logsumexp(1).mean(), logits, target="cpu")
    assert "threads = static" in kcompile.emit(compiled, "host", logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_integers_convert_among_narrow_ones(processor, dtype):
    x = (quarters(200) * 1000).to(dtype)
    x[[3, 64, 65, 199]] = torch.tensor([2.0**31, -(2.0**31) - 256, 2.0**52, 2.0**31 - 128], dtype=dtype)
    check(lambda x, n: (x.long(), n.to(dtype)), x, x.long() - 1, target="cpu", tol=0.0)


@pytest.mark.parametrize("how", ["amax", "amin", "sum"])
def test_a_scalar_scatter_runs_in_strands(processor, guarded, how):
    x, index = quarters(20_003), torch.randint(900, (20_003,)).sort().values
    x[[0, 7000, 20_002]] = float("nan")
    check(lambda base, index, x: base.scatter_reduce(0, index, x, how), quarters(900), index, x, target="cpu", tol=0.0)


def test_a_fold_over_a_concatenation_is_split(processor, guarded):
    def length(x, src, dst):
        return torch.cat([x, torch.zeros_like(x).index_add(0, dst, x[src])], 1).square().sum(1)

    x, (src, dst) = quarters(600, 32), torch.randint(600, (2, 2000))
    compiled = check(length, x, src, dst, target="cpu", tol=0.0)
    assert "non_negative" not in kcompile.emit(compiled, "host", x, src, dst)
    src[-1] = 600
    check_raises(length, x, src, dst, target="cpu", error=kcompile.BoundsError, match="index 600 ")


@pytest.mark.parametrize("heads", [3, 12])
def test_all_heads_share_one_walk_over_the_edges(processor, guarded, heads):
    def attend(x, weight, src, dst):
        return torch.zeros_like(x).index_add(0, dst, x[src] * weight[..., None])

    arguments = quarters(300, heads, 16), quarters(1000, heads), *torch.randint(300, (2, 1000))
    compiled = check(attend, *arguments, target="cpu", tol=0.0)
    assert f"< {heads} " not in kcompile.emit(compiled, "host", *arguments)


def test_a_mask_that_all_lanes_share(processor, guarded):
    def windows(x):
        return x.roll((-3, 2), (0, 1)).view(4, 7, 4, 7, 40).transpose(1, 2).reshape(-1, 49, 40)

    check(windows, quarters(28, 28, 40), target="cpu", kernels=1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("width", [20, 37, 100])
def test_the_tail_of_a_row_is_one_step(processor, guarded, dtype, width):
    def gather(x, index):
        return x[index] + x[index].roll(1, 1), torch.zeros_like(x).index_add(0, index, x[index.flip(0)])

    check(gather, torch.randint(4, (400, width)).to(dtype), torch.randint(400, (900,)), target="cpu", tol=0.0)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_the_inside_of_a_padded_row_is_read_side_by_side(processor, guarded, mode):
    def blur(x):
        padded = F.pad(x, (2, 2), mode=mode)
        return padded[:, 4:] + padded[:, :-4]

    check(blur, quarters(5, 301), target="cpu", tol=0.0, kernels=1)


def test_flags_are_set_on_several_threads(guarded):
    def reached(index):
        flags = torch.zeros(5000, dtype=torch.bool)
        flags[index] = True
        return flags

    index = torch.randint(4000, (200_000,))
    assert "private" in kcompile.emit(check(reached, index, target="cpu"), "host", index)


def test_an_index_of_several_dimensions_is_sorted(guarded):
    def spread(ids, rows):
        return rows.new_zeros(3000, 64).index_put((ids,), rows, accumulate=True)

    arguments = torch.randint(3000, (6, 300)), quarters(6, 300, 64)
    assert "loops.group" in kcompile.emit(check(spread, *arguments, target="cpu", tol=0.0), "host", *arguments)


def test_two_walks_over_edges_keep_their_own_inner_sums():
    def both_ends(x, y, src, dst):
        def onto(index, rows):
            return rows.new_zeros(600, 32).index_add(0, index, rows.sum(1))

        return onto(dst, x[src]) * onto(src, y[dst])

    arguments = quarters(600, 3, 32), quarters(600, 3, 32), *torch.randint(600, (2, 2000))
    loops = kcompile.emit(check(both_ends, *arguments, target="cpu", tol=0.0), "loops", *arguments)
    assert loops.count("loops.read %x") == loops.count("loops.read %y") == 1


def test_a_stencil_over_a_changing_number_of_rows(processor, guarded):
    def smooth(u):
        out = u.clone()
        out[1:-1, 1:-1] += u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2]
        return out

    compiled = check(smooth, quarters(9, 70), target="cpu", tol=0.0)
    for rows in (30, 3, 2):
        assert_same(smooth, compiled, quarters(rows, 70), target="cpu", tol=0.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [16, 77, 256])
def test_an_extreme_across_lanes_finds_a_nan_in_any_of_them(processor, dtype, width):
    x = torch.randn(3, width, width, dtype=dtype)
    for rows, value in zip(x, [torch.nan, torch.inf, -torch.inf], strict=True):
        rows.fill_diagonal_(value)
    check(lambda x: (x.amax(2), x.amin(2)), x, target="cpu")
