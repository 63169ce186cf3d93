"""Each way in which threads share a scatter: its results, and what a bad index does to it."""

import pytest
import torch
from differential import assert_same

import kcompile

# What the host program shows of each strategy, then the destination's rows, the index's length and a row's shape.
STRATEGIES = {
    "grouped": ("loops.group", 2003, 40_009, (67,)),
    "private": ("store = private", 251, 300_007, ()),
    "private rows": ("store = private", 31, 50_021, (19,)),
    "owner": ("threads = owner", 30_011, 5003, (67,)),
    "serial": (None, 1_000_003, 20_011, ()),
}


def quarters(*shape):
    """These sum exactly, in any order."""
    return torch.randint(-12, 13, shape) / 4


def arguments_for(strategy):
    _, rows, count, row = STRATEGIES[strategy]
    # A few rows take most of the updates, and many take none.
    index = (torch.rand(count) ** 4 * rows).long()
    return quarters(rows, *row), index, quarters(count, *row)


def add(base, index, source):
    return base.index_add(0, index, source * 2)


def overwrite(base, index, source):
    return base.index_copy(0, index, source)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_sizes_choose_the_strategy(strategy):
    program = kcompile.emit(add, "host", *arguments_for(strategy))
    assert {mark for mark, *_ in STRATEGIES.values() if mark and mark in program} == {STRATEGIES[strategy][0]} - {None}
    assert "atomicrmw fadd" not in kcompile.emit(add, "llvm", *arguments_for(strategy))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sums(strategy, processor, set_threads, guarded):
    compiled, arguments = kcompile.compile(add, strict=True), arguments_for(strategy)
    for threads in (1, 2, 5):
        set_threads(threads)
        assert_same(add, compiled, *arguments, target="cpu", tol=0)


@pytest.mark.parametrize("reduce", ["amax", "amin", "mean", "prod"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_other_reductions(strategy, reduce, set_threads, guarded):
    def function(base, index, source):
        spread = index.view(-1, *[1] * (source.dim() - 1)).expand_as(source)
        return [base.scatter_reduce(0, spread, source, reduce, include_self=include) for include in (True, False)]

    set_threads(5)
    base, index, source = arguments_for(strategy)
    source = torch.where(source < 0, -1.0, 1.0) if reduce == "prod" else source
    source.view(-1)[::9973] = torch.nan
    assert_same(function, kcompile.compile(function, strict=True), base, index, source, target="cpu")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_last_duplicate_wins(strategy, set_threads, guarded):
    base, index, source = arguments_for(strategy)
    last = torch.full((len(base),), -1).scatter_reduce(0, index, torch.arange(len(index)), "amax")
    expected = torch.where((last >= 0).view(-1, *[1] * (base.dim() - 1)), source[last], base)
    set_threads(5)
    assert torch.equal(kcompile.compile(overwrite, strict=True)(base, index, source), expected)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_bad_index_raises_and_the_next_call_works(strategy, set_threads, guarded):
    compiled = kcompile.compile(add, strict=True)
    base, index, source = arguments_for(strategy)
    for threads, position, value in [
        (1, 0, -1),
        (2, -1, len(base)),
        (5, len(index) // 2, 1 << 40),
        (5, 17, -(1 << 63)),
    ]:
        set_threads(threads)
        bad = index.clone()
        bad[position] = value
        with pytest.raises(kcompile.BoundsError, match=rf"(?s)index {value} .* size {len(base)}\n.*base.index_add"):
            compiled(base, bad, source)
        assert_same(add, compiled, base, index, source, target="cpu", tol=0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sums_repeat_bit_for_bit(strategy, set_threads):
    set_threads(5)
    compiled = kcompile.compile(add, strict=True)
    base, index, source = arguments_for(strategy)
    source = torch.randn_like(source)
    first = compiled(base, index, source)
    assert all(torch.equal(first, compiled(base, index, source)) for _ in range(3))


def test_a_strategy_chosen_for_some_sizes_is_right_for_others(set_threads, guarded):
    set_threads(5)
    sizes = [(2003, 9001, 67), (2011, 9007, 70), (2, 50_000, 3), (50_000, 2, 2), (300, 300, 129)]
    for order in (sizes, sizes[::-1]):
        compiled = kcompile.compile(add, strict=True)
        for rows, count, width in order:
            arguments = quarters(rows, width), torch.randint(rows, (count,)), quarters(count, width)
            assert_same(add, compiled, *arguments, target="cpu", tol=0)


def test_propagate_keeps_no_value_for_each_edge():
    def propagate(x, src, dst, w):
        return torch.zeros_like(x).index_add(0, dst, x[src] * w[:, None]).relu()

    specs = [kcompile.spec(text) for text in ("f32[100000,64]", "i64[1000000]", "i64[1000000]", "f32[1000000]")]
    assert kcompile.explain(propagate, *specs).temporary_bytes <= 2 * 100_000 * 64 * 4


def test_a_hub_is_summed_in_float64():
    index, x = torch.randint(5000, (60_000,)) * (torch.rand(60_000) < 0.5), torch.rand(60_000)
    ours = kcompile.compile(lambda index, x: x.new_zeros(5000).index_add(0, index, x))(index, x)
    assert torch.equal(ours, torch.zeros(5000, dtype=torch.float64).index_add(0, index, x.double()).float())


def test_a_hub_is_added_to_a_tensor_in_float64():
    index, x = torch.randint(5000, (60_000,)) * (torch.rand(60_000) < 0.5), torch.rand(60_000)
    base = torch.randn(5000)
    exact = base.double().index_add(0, index, x.double()).float()
    assert torch.equal(kcompile.compile(lambda base: base.index_add(0, index, x))(base), exact)
    kcompile.compile(lambda base: base.index_add_(0, index, x))(base)
    assert torch.equal(base, exact)


def test_an_update_in_place_costs_no_more_than_its_rows_whatever_sizes_came_first(set_threads):
    def update(table, index, rows):
        table.index_add_(0, index, rows)

    compiled = kcompile.compile(update, strict=True)
    set_threads(4)
    for size, count in ((2000, 20_000), (2100, 21_000), (200_000, 100)):
        arguments = quarters(size, 32), torch.randint(size, (count,)), quarters(count, 32)
        assert_same(update, compiled, *arguments, target="cpu", tol=0)
    assert kcompile.compilations(compiled) == 2
    program = kcompile.emit(update, "host", *map(kcompile.spec, ("f32[N,32]", "i64[E]", "f32[E,32]")))
    assert program.count("loops.nest") == 1 and "threads = owner" in program
    assert not any(mark in program for mark in ("loops.group", "host.alloc", "private"))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_a_sort_carries_the_other_index_and_its_checks_stay(dtype, set_threads, guarded):
    def spread(x, weights, edges):
        source, target = edges.T
        return torch.zeros_like(x).index_add(0, target, x[source] * weights[target, None])

    x, weights, edges = quarters(700, 40), quarters(700), torch.randint(700, (20_011, 2), dtype=dtype)
    edges[::5, 0] -= 700
    assert "carrying" in kcompile.emit(spread, "host", x, weights, edges)
    compiled = kcompile.compile(spread, strict=True)
    for threads in (1, 2, 7):
        set_threads(threads)
        assert_same(spread, compiled, x, weights, edges, target="cpu", tol=0)
    for column, index in ((0, 700), (0, -701), (1, -1)):
        bad = edges.clone()
        bad[77, column] = index
        with pytest.raises(IndexError, match=str(index)):
            compiled(x, weights, bad)
