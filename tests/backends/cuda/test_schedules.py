"""Each GPU schedule gives eager's answer, at sizes that choose it and at their edges, and does what it is for."""

import pytest
import torch
import torch.nn.functional as F
from differential import assert_same, check, on_target

import kcompile
from kcompile.backends.cuda import launching
from kcompile.backends.cuda.simulator_driver import SIMULATOR
from kcompile.backends.simulator.counters import sector_use
from kcompile.dialects import primitives


def counted(fn, *args):
    """The simulator's counts for one call, which is also compared with eager."""
    with SIMULATOR.counting() as launches:
        check(fn, *args, target="cuda-sim")
    return launches


def ptx_of(fn, *args):
    return kcompile.emit(kcompile.compile(fn, target="cuda"), "ptx", *args)


def affine(x):
    return x * 2 + 1


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_map_moves_16_bytes_at_a_time_and_finishes_its_tail(gpu, dtype):
    x = (torch.rand(7, 143) * 100).to(dtype)
    check(affine, x, target=gpu)
    text = ptx_of(affine, x)
    assert any(f"ld.global.nc.{vector}" in text for vector in ("v4.b32", "v2.b64", "v4.u32", "v4.f32", "v2.f64"))


def test_a_misaligned_view_takes_the_general_kernel(gpu):
    x, compiled = torch.randn(1030), kcompile.compile(affine, target=gpu)
    for start in (0, 1, 4, 3):
        assert_same(affine, compiled, x[start : start + 1024], target=gpu)


def test_sizes_that_stop_being_multiples_of_the_vector(gpu):
    def rows(x, bias):
        return (x + bias).softmax(1), x * bias

    compiled = kcompile.compile(rows, target=gpu, strict=True)
    for shape in [(5, 64), (6, 128), (7, 131), (3, 2), (9, 256)]:
        assert_same(rows, compiled, torch.randn(shape), torch.randn(shape[1]), target=gpu)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_rows_that_begin_anywhere_in_a_vector(gpu, dtype):
    def rows(x, weight):
        return (x - x.amin(1, keepdim=True)) * weight

    compiled = kcompile.compile(rows, target=gpu, strict=True)
    for shape in [(17, 131), (18, 259), (19, 2), (20, 7), (5, 3001)]:
        x = torch.randint(99, shape).to(dtype)
        assert_same(rows, compiled, x, x[0] % 3, target=gpu)


def test_the_multiplier_that_stands_for_a_division_is_exact():
    edges = [2**k + step for k in range(63) for step in (-1, 0, 1)] + torch.randint(2**62, (50,)).tolist()
    for divisor in filter(None, edges):
        multiplier, shift = launching.reciprocal(divisor)
        last = (2**63 - 1) // divisor * divisor
        for n in (*edges, divisor - 1, divisor, last - 1, last, 2**63 - 1):
            assert 2 * n * (multiplier % 2**64) >> 64 >> shift == n // divisor


def test_a_negative_coordinate_is_divided_by_a_dynamic_size(gpu):
    def rolled(x, shift):
        return x.roll(shift, 1).flip(0).t().reshape(-1) + 1

    compiled = kcompile.compile(rolled, target=gpu, dynamic=True)
    for shape, shift in [((5, 7), 3), ((9, 64), -70), ((2, 3), 11)]:
        assert_same(rolled, compiled, torch.randn(shape), shift, target=gpu)


def test_more_elements_than_the_grid_has_threads(gpu):
    check(affine, torch.randn(300_001, dtype=torch.float64), target=gpu)


@pytest.mark.parametrize("shape", [(300, 3), (300, 7), (130, 24), (70, 100), (33, 768), (3, 5000), (2, 40_003)])
def test_rows(gpu, shape):
    check(lambda x: (x.softmax(1), x.var(1), x.argmax(1)), torch.randn(shape), target=gpu)


@pytest.mark.parametrize("shape", [(9, 100), (3000, 3), (2001, 36)])
def test_columns(gpu, shape):
    check(lambda x: (x.sum(0), x.amax(0), x.softmax(0)), torch.randn(shape), target=gpu)


@pytest.mark.parametrize("size", [1, 100, 4097, 70_000])
def test_whole_tensors(gpu, size):
    check(lambda x: (x / x.abs().sum(), x.std(unbiased=False), x.argmin()), torch.randn(size), target=gpu)


def test_a_reduction_over_separate_dimensions(gpu):
    check(lambda x: x - x.mean((0, 2, 3), keepdim=True), torch.randn(16, 3, 50, 52), target=gpu)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float64])
def test_every_width_goes_through_shuffles(gpu, dtype):
    x = (torch.rand(5, 2000) * 1.001).to(dtype)
    check(lambda x: (x.amax(1), x[:, :20].amin(1), x.sum(1)), x, target=gpu)


def test_a_nan_survives_a_teams_maximum(gpu):
    x = torch.randn(40, 300)
    x[::3, 17] = torch.nan
    check(lambda x: (x.amax(1), x.amin(0), x.max()), x, target=gpu)


@pytest.mark.parametrize("shape, dim", [((100, 5), 1), ((40, 70), 1), ((3, 1500), 1), ((50, 64), 0), ((20_000,), 0)])
def test_scans(gpu, shape, dim):
    check(lambda x: x.cumsum(dim), torch.randint(-9, 9, shape), target=gpu)


@pytest.mark.parametrize("shape", [(64, 768), (2, 128, 128)])
def test_a_row_is_read_once_by_layer_norm(shape):
    x = torch.randn(shape)
    (launch,) = counted(lambda x: F.layer_norm(x, shape[-1:]), x)
    assert launch.bytes_read == x.nbytes and sector_use([launch]) == 1 and launch.bank_conflicts == 0


@pytest.mark.parametrize("count", [33, 1003])
@pytest.mark.parametrize("channels, dtype", [(2, torch.float64), (3, torch.uint8), (4, torch.float16), (3, torch.bool)])
def test_short_records(gpu, count, channels, dtype):
    def rotate(x):
        first, *others = x.unbind(1)
        return torch.stack([*others, first * others[0]], 1)

    check(rotate, (torch.rand(count, channels) * 9).floor().to(dtype), target=gpu)


@pytest.mark.parametrize("shape", [(64, 64), (3, 45, 45)])
def test_a_transpose_goes_by_tiles(shape):
    assert sector_use(counted(lambda x, y: x + y.mT, torch.randn(shape), torch.randn(shape))) > 0.4


def test_a_long_reduction_is_shared_among_blocks_without_atomics():
    first, *rest = counted(lambda x: x.sum(0), torch.randn(4096, 32))
    assert first.blocks > 1 and not any(launch.global_atomics for launch in (first, *rest))


def test_in_place_beside_a_row_reduction(gpu):
    def accumulate(total, x):
        total.add_((x * total[:, None]).sum(1))

    for columns in (16, 3000):
        check(accumulate, torch.randn(40), torch.randn(40, columns), target=gpu)


def test_a_scalar_updated_in_place_while_every_block_reads_it(gpu):
    def step(count, x):
        scaled = x * count
        count.add_(1)
        return scaled

    check(step, torch.tensor(3.0), torch.randn(5000), target=gpu)


def scatter(reducer):
    return lambda base, index, source: base.scatter_reduce(0, index, source, reducer)


@pytest.mark.parametrize("reducer", ["sum", "prod", "amax", "amin"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int32, torch.bfloat16, torch.float32, torch.float64])
def test_every_atomic(gpu, reducer, dtype):
    source = torch.tensor([-2, -1, 0, 1, 1, 2])[torch.randint(6, (200,))].to(dtype)
    check(scatter(reducer), source[:61].clone(), torch.randint(61, (200,)), source, target=gpu)


@pytest.mark.parametrize("reducer", ["amax", "amin"])
@pytest.mark.parametrize("count", [60, 9000])
def test_atomic_extremes_keep_nans_of_either_sign(gpu, reducer, count):
    base, source, index = torch.randn(20), torch.randn(count), torch.randint(20, (count,))
    base[:4] = source[:4] = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf])
    index[:4] = torch.arange(4, 8)
    check(scatter(reducer), base, index, source, target=gpu)


def histogram(index, weight, bins):
    return weight.new_zeros(bins).index_add(0, index, weight)


def test_a_small_destination_is_accumulated_in_shared_memory():
    *_, launch = counted(histogram, torch.randint(19, (50_000,)), torch.randint(-(2**40), 2**40, (50_000,)), 19)
    assert launch.shared_atomics > 40_000 and launch.global_atomics <= 19 * launch.blocks


@pytest.mark.parametrize("reducer, dtype", [("sum", torch.float32), ("prod", torch.int32), ("amin", torch.int64)])
def test_a_small_destination_is_spread_over_copies_where_shared_atomics_would_spin(gpu, reducer, dtype):
    base, source = torch.tensor([-0.0, 1, -0.0, 5, 0]).to(dtype), (torch.randint(2, (3000,)) * 2 - 1).to(dtype)
    arguments = base, torch.randint(1, 4, (3000,)), source
    compiled = check(scatter(reducer), *arguments, target=gpu, tol=0)
    assert len(kcompile.explain(compiled, *on_target(arguments, gpu)).kernels) == 3


def test_a_crowded_sum_keeps_small_terms_beside_a_large_one():
    weight = torch.ones(1024).index_fill(0, torch.tensor(0), 2.0**24)
    sums = kcompile.compile(histogram, target="cuda-sim")(torch.arange(1024) % 2, weight, 2)
    assert sums.tolist() == [2**24 + 512, 512]


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_destination_that_outgrows_its_copies(gpu, dtype):
    compiled, weight = kcompile.compile(histogram, target=gpu), torch.randint(9, (9000,)).to(dtype)
    for bins in (10, 12, 5000, 140_000):
        assert_same(histogram, compiled, torch.randint(bins, (9000,)), weight, bins, target=gpu)


def test_a_warp_combines_runs_of_equal_indices():
    index = torch.randint(500, (10_007,)).sort().values
    *_, launch = counted(histogram, index, torch.rand(10_007), 500)
    assert launch.global_atomics <= 500 + 10_007 // 32 + 1


@pytest.mark.parametrize("width", [32, 256])
def test_the_atomics_of_a_scattered_row_lie_side_by_side(width):
    x, index = torch.randn(300, width), torch.randint(300, (300,))
    *_, launch = counted(lambda x, index: torch.zeros_like(x).index_add(0, index, x), x, index)
    assert launch.global_atomics == x.numel() and sector_use([launch]) > 0.9


@pytest.mark.parametrize(
    "width, dtype, lanes", [(6, torch.float32, 2), (72, torch.float32, 4), (16, torch.bfloat16, 8)]
)
def test_vector_atomics(width, dtype, lanes):
    def summed(x, index):
        return x.new_zeros(3000, width).index_add(0, index, x)

    x, index = torch.randint(9, (100, width)).to(dtype), torch.randint(300, (100,))
    with SIMULATOR.counting() as launches:
        compiled = check(summed, x, index, target="cuda-sim", arch="sm_90")
    assert launches[-1].global_atomics == x.numel() // lanes
    assert_same(summed, compiled, torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x), index, target="cuda-sim")


def test_only_one_of_racing_stores_wins(gpu):
    put = kcompile.compile(lambda x, index, source: x.index_put((index,), source), target=gpu)
    result = put(*on_target((torch.full((4,), -1), torch.arange(999) % 3, torch.arange(999)), gpu))
    assert (result[:3] % 3).tolist() == [0, 1, 2] and result[3] == -1


def spmm(adjacency, x):
    return (adjacency @ x).relu()


@pytest.mark.parametrize("width", [(), (8,)])
def test_a_hub_row_is_shared_among_threads(gpu, width):
    dense = torch.randn(40, 9000) * (torch.rand(40, 9000) < 0.005)
    dense[[0, 17, 39]], dense[18] = torch.randn(3, 9000), 0
    arguments = dense.to_sparse_csr(), torch.randn(9000, *width)
    compiled = check(spmm, *arguments, target=gpu)
    if gpu == "cuda-sim":
        assert len(kcompile.explain(compiled, *arguments).kernels) == 2


def bags(table, ids, offsets):
    return F.embedding_bag(ids, table, offsets, mode="sum", include_last_offset=True)


def test_balanced_rows_with_changing_sizes_and_malformed_limits(gpu):
    compiled, table = kcompile.compile(bags, target=gpu, strict=True), torch.randn(50, 4)
    for ends in ([0, 5, 17_000, 17_000, 17_130], [0, 128, 256, 300, 700, 18_001], [0, 2, 3]):
        assert_same(bags, compiled, table, torch.randint(50, (ends[-1],)), torch.tensor(ends), target=gpu)
    for ends in ([0, 9000, 300, 17_000], [0, 300, 99_000, 17_000]):
        with pytest.raises(kcompile.BoundsError):
            compiled(*on_target((table, torch.randint(50, (17_000,)), torch.tensor(ends)), gpu))


def test_offsets_beyond_32_bits():
    storage = torch.empty(2**32 + 64, dtype=torch.uint8)  # never touched but at the ends of its rows
    x = storage.as_strided((3, 16), (2**31, 1)).copy_(torch.arange(48).view(3, 16))
    compiled = kcompile.compile(lambda x, index: (x[index], x.sum(1)), target="cuda-sim")
    rows, sums = compiled(x, torch.tensor([2, 1]))
    assert torch.equal(rows, x[[2, 1]]) and torch.equal(sums, x.sum(1))


def messages(x, source, target, weight):
    summed = torch.zeros_like(x).index_add(0, target, x[source] * weight[:, None])
    return summed.index_add(0, source, x[target]), weight.new_zeros(()) + weight.sum()


def graph():
    return torch.randn(50, 6), torch.randint(50, (700,)), torch.randint(50, (700,)), torch.randn(700)


def under_seeds(compiled, arguments, monkeypatch):
    results = set()
    for seed in range(3):
        monkeypatch.setattr(SIMULATOR, "seed", seed)
        results.add(b"".join(result.numpy().tobytes() for result in compiled(*arguments)))
    return results


def test_deterministic_mode_repeats_bit_for_bit(monkeypatch, request):
    arguments, compiled = graph(), kcompile.compile(messages, target="cuda-sim", strict=True)
    assert len(under_seeds(compiled, arguments, monkeypatch)) > 1
    request.getfixturevalue("deterministic")
    assert len(under_seeds(compiled, arguments, monkeypatch)) == 1
    assert_same(messages, compiled, *arguments, target="cuda-sim")


def test_in_deterministic_mode_the_last_store_wins(deterministic):
    index, source = torch.randint(9, (400, 3)), torch.randn(400, 3)
    check(lambda x: x.scatter(0, index, source), torch.zeros(10, 3), target="cuda-sim")


def test_deterministic_mode_with_a_mask_a_product_and_a_bad_index(deterministic):
    def masked(x, index, keep):
        return x.new_ones(9).scatter_reduce(0, index[keep], x[keep], "prod")

    x, index, keep = torch.rand(90) + 0.5, torch.randint(9, (90,)), torch.rand(90) < 0.5
    compiled = check(masked, x, index, keep, target="cuda-sim")
    with pytest.raises(kcompile.BoundsError, match="index 9 "):
        compiled(x, torch.full_like(index, 9), keep)


@pytest.mark.parametrize("override", ["", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_all_maths_with_and_without_libdevice(gpu, monkeypatch, override, dtype):
    def everything(x, y):
        unary = [name for name, primitive in primitives.MATHS.items() if primitive.arity == 1]
        binary = [name for name in primitives.MATHS if name not in unary]
        return [getattr(torch, name)(x) for name in unary] + [getattr(torch, name)(x, y) for name in binary]

    monkeypatch.setenv("KCOMPILE_LIBDEVICE", override)
    x = torch.cat([torch.randn(200) * 2, torch.tensor([0, -0.0, 1, -1, 1e9, torch.inf, -torch.inf, torch.nan])])
    check(everything, x.to(dtype)[:, None], torch.rand(208, 1, dtype=dtype) + 0.5, target=gpu)


def test_idle_lanes_read_nothing_of_a_kept_row_of_bools(gpu):
    check(lambda x: x.cumprod(1), torch.randn(5, 5, 5, requires_grad=True), target=gpu, grad=True)
