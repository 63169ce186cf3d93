import pytest
import torch
import torch.nn.functional as F
from differential import assert_same, check, check_raises, on_target

import kcompile


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def randint(high, *shape, seed=0):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_index_source_and_destination_all_differ(target, dim):
    def scatters(base, index, source):
        return base.scatter_add(dim, index, source), base.gather(dim, index), base.scatter(dim, index, 2.5)

    check(scatters, randn(5, 6, 7), randint(5, 3, 4, 2), randn(4, 9, 3), target=target)


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_reducers(target, reduce):
    def scatters(base, rows, source, counts):
        wide = rows[:, None].expand_as(source)
        return (
            base.scatter_reduce(0, wide, source, reduce),
            base.scatter_reduce(0, wide, source, reduce, include_self=False),
            counts[:9].scatter_reduce(0, rows, counts, reduce, include_self=False),
        )

    check(scatters, randn(9, 5), randint(7, 20), randn(20, 5, seed=1), randint(7, 20) - 3, target=target)


def test_the_last_duplicate_wins_on_the_cpu():
    def overwrite(base, index, source):
        return base.scatter(0, index, source), base.index_put((index,), source), base.index_copy(0, index, source)

    check(overwrite, randn(3), randint(3, 100), randn(100), target="cpu", tol=0)


def test_halves_accumulate_widely_but_a_few_rows_of_a_table_copy_nothing(target):
    def add(table, rows, values):
        table.index_add_(0, rows, values)

    few = randn(4000, 8).bfloat16(), torch.tensor([5, 77, 5]), randn(3, 8).bfloat16()
    assert kcompile.explain(check(add, *few, target=target), *few).temporary_bytes < 1000
    total, *terms = on_target((torch.zeros(1).bfloat16(), torch.zeros(512).long(), torch.ones(512).bfloat16()), target)
    kcompile.compile(add, target=target)(total, *terms)
    assert total.item() == 512


def test_a_mask_beside_an_index_of_its_own_length(target):
    def labelled(x, mask, labels):
        picked = x[mask, labels[mask]]
        x[mask, labels[mask]] = 0.5
        return picked

    check(labelled, randn(9, 4), randn(9, seed=1) > 0, randint(4, 9), target=target)


def test_subscripts(target):
    def read(x, i, j):
        return x[i], x[:, i, j], x[i, :, j], x[i[:, None], j], x[..., -j - 1], x.take(-i)

    check(read, randn(4, 5, 6), randint(4, 3), randint(4, 3, seed=1).int(), target=target)


def test_assignment_through_subscripts(target):
    def write(x, i, mask, row):
        x[i, :, -i] = row
        x[:, mask] = 1.5
        x[:, mask] += row[:2, None]
        return x.index_put((i,), x[0], accumulate=True)

    check(write, randn(4, 5, 6), torch.tensor([2, 0]), torch.tensor([0, 1, 0, 0, 1]).bool(), randn(5), target=target)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: x.index_copy(0, i, x[:2]),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.scatter(0, i[None], 1.0),
        lambda x, i: x.gather(0, i[None]),
        lambda x, i: F.embedding(i, x),
        lambda x, i: F.nll_loss(x[:2], i),
        lambda x, i: F.embedding_bag(i[None], x),
    ],
)
def test_negative_indices_are_refused_where_eager_refuses_them(target, function):
    check_raises(function, randn(4, 3), torch.tensor([1, -1]), target=target, error=kcompile.BoundsError, match="-1")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.scatter_add(0, i[:, None].expand(2, 4), torch.ones(2, 4)),
        lambda x, i: x.scatter_add(0, i[:, None], x[:1]),
        lambda x, i: x.index_add(0, i, x),
        lambda x, i: x.index_add(0, i, x[:2, :2]),
        lambda x, i: x.index_add(0, i, x[:2].double()),
        lambda x, i: x.gather(0, i[None].float()),
        lambda x, i: x.index_put((i,), x),
        lambda x, i: x[i > 0],
        lambda x, i: torch.take(i, i, out=i),
        lambda x, i: torch.aminmax(x, dim=0, out=(x.new_empty(3), x.new_empty(3).double())),
    ],
)
def test_shapes_and_dtypes_that_eager_refuses(function):
    check_raises(function, randn(4, 3), torch.tensor([1, 0]), target="cpu", error=(RuntimeError, IndexError))


def test_an_ignored_class_is_not_an_index(target):
    labels = torch.tensor([2, -100, 0, -100])
    args = randn(4, 3).requires_grad_(), labels, randn(3).abs()
    check(lambda x, labels, weight: F.cross_entropy(x, labels, weight), *args, target=target, grad=True)


def test_sizes_that_come_from_data(target):
    def select(x, counts):
        return x[x > 0], x[counts > 1], (x > 0).nonzero(), counts.bincount(x[:, 0]), x.repeat_interleave(counts, 0)

    compiled = check(select, randn(9, 4), randint(4, 9), target=target)
    assert_same(select, compiled, -randn(9, 4).abs(), torch.zeros(9, dtype=torch.int64), target=target)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k, keep: (x[keep] * 2).sum(),
        lambda x, k, keep: x[x > 0].mean(),
        lambda x, k, keep: x[keep].square().sum(1).max(),
        lambda x, k, keep: (7 // k[keep]).sum(),
        lambda x, k, keep: x[(k - 9)[keep] + 9].sum(0),
        lambda x, k, keep: torch.zeros_like(x).index_add(0, k[keep], x[keep]),
        lambda x, k, keep: torch.bincount(k[keep] * 2 + k[keep], minlength=5),
    ],
)
def test_a_mask_that_feeds_a_reduction_or_a_scatter_copies_nothing(target, function):
    k = randint(5, 40)
    args = randn(40, 3), k, k != 0
    compiled = check(function, *args, target=target)
    assert "loops.scan" not in kcompile.emit(compiled, "loops", *args)


def test_rows_that_a_mask_leaves_out_are_not_checked(target):
    index = torch.tensor([1, 99, 0, -99])
    check(lambda x, index: x[index[index.abs() < 3]].sum(), randn(3), index, target=target)


def test_a_mask_over_several_dynamic_dimensions():
    def total(x):
        return x[x > 0].sum(), x[x < 0]

    compiled = kcompile.compile(total, strict=True)
    for rows in (3, 4, 5):
        assert_same(total, compiled, randn(rows, rows + 7), target="cpu")


def test_the_greatest_of_an_empty_selection_is_refused(target):
    check_raises(lambda x: x[x > 9].max(), randn(5), target=target, match="0 elements")


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(target, mode):
    def bags(table, ids, offsets):
        return F.embedding_bag(ids, table, offsets, mode=mode, padding_idx=1)

    check(bags, randn(6, 19), randint(6, 12), torch.tensor([0, 0, 5, 6]), target=target, kernels=1)


def test_segments(target):
    def segments(x, lengths):
        return [torch.segment_reduce(x, how, lengths=lengths) for how in ("sum", "mean", "max", "min", "prod")]

    check(segments, randn(9, 3), torch.tensor([2, 0, 7]), target=target)
    check_raises(segments, randn(9, 3), torch.tensor([2, 0, 8]), target=target)
