"""Small products in tiles, tensor products and sorted scatters on a GPU: eager's answer, and what each is for."""

import functools

import pytest
import torch
import torch.nn.functional as F
from differential import assert_same, check, check_raises, on_target

import kcompile
from kcompile.backends.cuda import tuning

large = pytest.mark.large


def messages(x, source, target, first, bias, second):
    hidden = F.silu(F.linear(x[source] * x[target], first, bias))
    return torch.zeros_like(x).index_add(0, target, (hidden @ second).tanh())


def graph(width, hidden, edges=300, dtype=torch.float32, grad=False):
    shapes = (50, width), (hidden, width), (hidden,), (hidden, width)
    x, *weights = ((torch.randn(shape, dtype=dtype) / 3).requires_grad_(grad) for shape in shapes)
    return x, *torch.randint(50, (2, edges)), *weights


def kernels(compiled, arguments, target):
    return [kernel.name.split("_")[-2] for kernel in kcompile.explain(compiled, *on_target(arguments, target)).kernels]


@pytest.mark.parametrize(
    "width, hidden, dtype, arch",
    [
        (16, 40, torch.float32, "sm_90"),
        pytest.param(7, 13, torch.float64, "sm_80", marks=large),
        pytest.param(7, 13, torch.float32, "sm_90", marks=large),
        pytest.param(64, 64, torch.float32, "sm_80", marks=large),
        pytest.param(130, 140, torch.float32, "sm_90", marks=large),
        pytest.param(66, 128, torch.float64, "sm_90", marks=large),
    ],
)
def test_products_between_a_gather_and_a_scatter_share_their_kernel(gpu, width, hidden, dtype, arch):
    arguments = graph(width, hidden, dtype=dtype, grad=True)
    compiled = check(messages, *arguments, target=gpu, grad=True, arch=arch)
    with torch.no_grad():
        assert kernels(compiled, arguments, gpu) == ["map", "tiles"]


@pytest.mark.parametrize("tile", [pytest.param(32, marks=large), 64])
def test_tiles_of_changing_rows_and_a_misaligned_operand(gpu, monkeypatch, tile):
    def normed(x, weight):
        hidden = F.layer_norm(x.sin() @ weight, (24,))
        return hidden, hidden.sum(0), hidden.amax(1), hidden.square().sum()

    monkeypatch.setattr(tuning, "ENOUGH_TILES", 256 // tile)
    compiled, weight = kcompile.compile(normed, target=gpu, strict=True), torch.randn(20, 24)
    for rows, offset in [(300, 0), (321, 0), (2, 0), (65, 1)]:
        assert_same(normed, compiled, torch.randn(rows * 20 + offset)[offset:].view(rows, 20), weight, target=gpu)


def test_what_has_no_room_in_shared_memory_goes_through_global_memory(gpu, monkeypatch):
    arguments = graph(16, 40)
    fitting = kcompile.explain(kcompile.compile(messages, target=gpu), *on_target(arguments, gpu)).temporary_bytes
    monkeypatch.setattr(tuning, "SHARED_BYTES", 3000)
    compiled = check(messages, *arguments, target=gpu)
    assert fitting == 0 < kcompile.explain(compiled, *on_target(arguments, gpu)).temporary_bytes


def test_a_bad_index_in_a_tile(gpu):
    x, source, *others = graph(16, 40)
    source[299] = 50
    check_raises(messages, x, source, *others, target=gpu, error=kcompile.BoundsError, match="index 50 ")


def test_a_large_product_stays_with_the_library():
    specs = map(kcompile.spec, ("f32[1000000,128]", "f32[128,128]"))
    found = kcompile.explain(kcompile.compile(lambda x, w: (x.sin() @ w).relu(), target="cuda"), *specs)
    assert [call.name for call in found.library_calls] == ["aten.mm.default"]


def rounded_to_tf32(x):
    return (x.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32)


@pytest.mark.parametrize(
    "inner, columns, tile",
    [(20, 44, 16), *(pytest.param(*sizes, marks=large) for sizes in [(8, 7, 64), (64, 64, 64), (33, 130, 32)])],
)
def test_products_follow_torchs_tf32_setting_from_call_to_call(gpu, monkeypatch, request, inner, columns, tile):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    monkeypatch.setattr(tuning, "ENOUGH_TILES", 256 // tile)
    x, weight = torch.randn(300, inner), torch.randn(inner, columns)
    compiled = kcompile.compile(lambda x, weight: (x.abs() @ weight).relu(), target=gpu, strict=True)
    for precision, rounded in [("ieee", torch.clone), ("tf32", rounded_to_tf32), ("ieee", torch.clone)]:
        matmul.fp32_precision = precision
        expected = (rounded(x).abs().double() @ rounded(weight).double()).relu().float()
        torch.testing.assert_close(compiled(*on_target((x, weight), gpu)).cpu(), expected)


def test_in_deterministic_mode_no_tile_holds_an_atomic(deterministic):
    text = kcompile.emit(kcompile.compile(messages, target="cuda"), "host", *graph(16, 40, grad=True))
    assert "loops.tiles" in text and "store = atomic" not in text


def test_a_tensor_product_is_one_kernel_each_way_and_stores_nothing_for_an_edge(gpu):
    cross = torch.zeros(3, 3, 3)
    for i in range(3):
        cross[i, (i + 1) % 3, (i + 2) % 3], cross[i, (i + 2) % 3, (i + 1) % 3] = 1, -1
    coefficients = on_target(cross, gpu)

    def convolve(x, y, w, source, target):
        return torch.zeros_like(x).index_add(
            0, target, torch.einsum("ijk,eiu,ej,eu->eku", coefficients, x[source], y, w)
        )

    floats = [torch.randn(shape, requires_grad=True) for shape in [(20, 3, 128), (200, 3), (200, 128)]]
    arguments = *floats, *torch.randint(20, (2, 200))
    compiled = check(convolve, *arguments, target=gpu, grad=True, arch="sm_90")
    # Each way has a fill. The gradient of y, which has no channels, is also transposed.
    assert kernels(compiled, arguments, gpu) == ["map", "scatter", "map", "scatter", "map"]
    assert kcompile.explain(compiled, *on_target(arguments, gpu)).temporary_bytes <= floats[1].nbytes
    assert kcompile.emit(compiled, "host", *on_target(arguments, gpu)).count("threads = grid, team = 32>") == 2


def hops(x, source, target, weight):
    for _ in range(3):
        x = torch.zeros_like(x).index_add(0, target, x[source] * weight[:, None]).tanh()
    return x


@pytest.mark.parametrize("edges, sorts", [(100_000, 0), (2_000_000, 1)])
def test_layers_share_a_sort_where_their_atomics_would_cost_more(edges, sorts):
    specs = tuple(map(kcompile.spec, ("f32[50000,64]", f"i64[{edges}]", f"i64[{edges}]", f"f32[{edges}]")))
    text = kcompile.emit(kcompile.compile(hops, target="cuda"), "host", *specs)
    assert text.count("loops.group") == sorts and ("store = atomic" in text) == (not sorts)


def test_a_fill_rides_with_the_kernel_before_it(gpu):
    arguments = *graph(32, 1)[:3], torch.randn(300)
    assert kernels(check(hops, *arguments, target=gpu), arguments, gpu) == ["map", "scatter"] * 3 + ["map"]


def test_sorted_scatters(gpu, monkeypatch):
    def pooled(x, source, target, weight):
        index = target[:, None].expand(-1, x.size(1))
        return hops(x, source, target, weight), x.scatter_reduce(0, index, x[source], "amax")

    monkeypatch.setattr(tuning, "SORT_BYTES", 0)
    x, source, target, *_ = graph(32, 1)
    arguments = x, source, target % 45, torch.randn(300)
    assert kernels(check(pooled, *arguments, target=gpu), arguments, gpu).count("group") == 1
    check_raises(
        pooled, x, source, target - 1, arguments[-1], target=gpu, error=kcompile.BoundsError, match="index -1 "
    )
