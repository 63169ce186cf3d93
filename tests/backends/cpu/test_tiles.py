"""Matrix products that run in tiles of rows, with the nests around them: values, gradients, errors and memory."""

import pytest
import torch
import torch.nn.functional as F
from differential import assert_same, check, check_raises

import kcompile
from kcompile.backends.cpu import tuning


def edge_network(x, src, dst, w1, b1, w2):
    hidden = F.silu(F.linear(torch.cat([x[src], x[dst]], 1).sin(), w1, b1))
    return x.new_zeros(len(x), w2.shape[1]).index_add(0, dst, torch.tanh(hidden @ w2))


def network_arguments(edges, width=24, hidden=40, out=19, dtype=torch.float32, nodes=53):
    x, w1, b1, w2 = (
        torch.randn(shape, dtype=dtype) / 4 for shape in [(nodes, width), (hidden, 2 * width), (hidden,), (hidden, out)]
    )
    return x, *torch.randint(nodes, (2, edges)), w1, b1, w2


def learning(arguments):
    return [item.requires_grad_() if item.is_floating_point() else item for item in arguments]


def kinds(function, *arguments):
    explanation = kcompile.explain(function, *arguments)
    return [step.name.split("_")[-2] for step in explanation.kernels] + [c.name for c in explanation.library_calls]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_edge_network_is_one_kernel_on_every_processor(processor, guarded, set_threads, dtype):
    set_threads(2)
    arguments = network_arguments(1013, hidden=100, dtype=dtype)
    assert kinds(check(edge_network, *arguments, target="cpu"), *arguments) == ["tiles"]


@pytest.mark.parametrize("widths", [(64, 128, 64), (7, 13, 3), (33, 17, 9)])
def test_gradients_need_no_library(guarded, set_threads, widths):
    set_threads(2)
    arguments = learning(network_arguments(777, *widths))
    compiled = check(edge_network, *arguments, target="cpu", grad=True)
    assert not kcompile.explain(compiled, *arguments).library_calls


def test_the_number_of_rows_may_change(guarded, set_threads):
    compiled = kcompile.compile(edge_network, strict=True)
    for threads, edges in [(2, 500), (2, 601), (1, 96), (3, 2000), (2, 97), (2, 5), (2, 2)]:
        set_threads(threads)
        assert_same(edge_network, compiled, *learning(network_arguments(edges)), target="cpu", grad=True)


def test_the_rows_may_come_from_data_and_be_none(guarded):
    def near(x, w):
        return (x[x[:, 0] > 0].sin() @ w).relu().sum(0)

    x, w = torch.randn(900, 24), torch.randn(24, 40)
    compiled = check(near, x, w, target="cpu")
    assert "tiles" in kinds(compiled, x, w)
    assert_same(near, compiled, -x.abs(), w, target="cpu")


def test_a_loss_on_forces_has_eagers_gradients(set_threads):
    def forces(x, *others):
        (gradient,) = torch.autograd.grad(edge_network(x, *others).square().sum(), x, create_graph=True)
        return gradient

    set_threads(2)
    arguments = learning(network_arguments(523, dtype=torch.float64))
    compiled = check(forces, *arguments, target="cpu", grad=True)
    assert not kcompile.explain(compiled, *arguments).library_calls


def test_the_backward_pass_has_a_backward_pass():
    arguments = learning(network_arguments(523, dtype=torch.float64))
    weights = [item for item in arguments if item.requires_grad]

    def second(function):
        first = torch.autograd.grad(function(*arguments).square().sum(), weights, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), weights)

    torch.testing.assert_close(second(kcompile.compile(edge_network)), second(edge_network))


def test_temporaries_do_not_grow_with_the_edges(set_threads):
    set_threads(2)
    # With hundreds of edges for each node, the sums would be kept in f64.
    few, many = (kcompile.explain(edge_network, *network_arguments(edges, nodes=1000)) for edges in (10_000, 100_000))
    assert few.temporary_bytes == many.temporary_bytes < 10_000 * 24 * 4


def test_products_that_move_to_the_nodes_run_in_tiles_too(set_threads):
    def moved(x, src, dst, w1, b1, w2):
        hidden = F.silu(F.linear(torch.cat([x[src], x[dst]], 1), w1, b1))
        return x.new_zeros(len(x), w2.shape[1]).index_add(0, dst, hidden @ w2)

    set_threads(2)
    check(moved, *learning(network_arguments(3001, width=128, nodes=300)), target="cpu", grad=True)


def test_a_bad_index_is_an_error(set_threads):
    set_threads(2)
    x, src, dst, *weights = network_arguments(2000)
    src[1777] = 53
    check_raises(edge_network, x, src, dst, *weights, target="cpu", error=kcompile.BoundsError, match="53")


def test_a_row_that_no_edge_reads_may_hold_nan():
    x, src, dst, *weights = network_arguments(500)
    x[0] = torch.nan
    check(edge_network, *learning([x, src.clamp(min=1), dst.clamp(min=1), *weights]), target="cpu", grad=True)


def _largest(x, w, index):
    return x.new_zeros(40, 24).scatter_reduce(0, index[:, None].expand(-1, 24), x.sin() @ w, "amax", include_self=False)


def _in_place(x, w, index):
    y = x.detach().clone()
    return y.add_((y.sin() @ w)[index]), y.sum()


PROGRAMS = {
    "a residual and a norm": lambda x, w, index: x + F.layer_norm((x @ w).relu() @ w.t(), [24]),
    "an addend with rows": lambda x, w, index: torch.addmm(x.exp(), x.sin(), w).cos(),
    "parts of a row": lambda x, w, index: (x.sin() @ w)[:, 3:15].cos() @ w[:12] + (x @ w)[:, 1::2] @ w[12:],
    "other rows of a product": lambda x, w, index: (x.sin() @ w).flip(0).cos() @ w + (x @ w)[index],
    "a sum of all the rows": lambda x, w, index: ((y := x.sin() @ w) - y.mean(0)) @ w,
    "a scatter that starts from what it reads": lambda x, w, index: (y := x * 2).index_add(0, index, y[index] @ w),
    "a weight made from the rows": lambda x, w, index: ((y := x.sin()) @ (y.t() @ y / 300)).cos(),
    "a weight among the rows": lambda x, w, index: ((y := x.sin()) @ y[:24]).cos(),
    "a scan over the rows": lambda x, w, index: (x.sin() @ w).cumsum(0) @ w,
    "heads": lambda x, w, index: (x @ w).view(-1, 4, 6).softmax(2).flatten(1) @ w,
    "a transposed argument": lambda x, w, index: (x.t().contiguous().t() @ w).tanh(),
    "a maximum": _largest,
    "an update in place": _in_place,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_around_products(set_threads, name):
    set_threads(2)
    arguments = learning([torch.randn(301, 24), torch.randn(24, 24) / 5, torch.randint(40, (301,))])
    compiled = check(PROGRAMS[name], *arguments, target="cpu", grad=True, strict=False)
    assert "tiles" in kinds(compiled, *arguments)


def saved_rows(function, *arguments):
    """The widths of the float matrices with a row for each edge that the backward pass is given."""
    found = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: (found.append(tensor), tensor)[1], lambda x: x):
        kcompile.compile(function)(*arguments)
    return {t.size(1) for t in found if t.is_floating_point() and t.dim() == 2 and len(t) == len(arguments[0])}


@pytest.mark.parametrize(("inner", "reduce", "is_saved"), [(8, "sum", False), (48, "sum", True), (8, "amax", True)])
def test_a_thin_product_is_recomputed_unless_a_maximum_is_compared_with_it(inner, reduce, is_saved):
    def layer(features, weight, x, src, dst):
        messages = torch.tanh(x[src] + features @ weight)
        return x.scatter_reduce(0, dst[:, None].expand_as(messages), messages, reduce)

    floats = torch.randn(3001, inner), torch.randn(inner, 40) / inner, torch.randn(500, 40)
    arguments = learning((*floats, *torch.randint(500, (2, 3001))))
    assert (40 in saved_rows(layer, *arguments)) == is_saved
    check(layer, *arguments, target="cpu", grad=True, strict=False)


@pytest.mark.parametrize("shape", [(70, 131, 203), (64, 300, 90), (5, 100, 77)])
def test_where_the_library_is_slower_lone_products_run_in_tiles(shape, processor, guarded, monkeypatch):
    rows, inner, columns = shape
    x, weight = torch.randn(rows, inner), torch.randn(columns, inner) / 9
    assert kinds(F.linear, x, weight) == ["aten.mm.default"]
    monkeypatch.setattr(tuning, "outruns_the_library", lambda: True)
    assert kinds(F.linear, x, weight) == ["tiles" if rows >= 64 else "aten.mm.default"]
    check(lambda x, a, b: (F.linear(x, a), x @ b), x, weight, weight.T.contiguous(), target="cpu", strict=False)


@pytest.mark.parametrize("inner", [129, 300, 1024])
@pytest.mark.parametrize("rows", [300, 301])
def test_a_long_inner_dimension_is_summed_in_slices(guarded, set_threads, rows, inner):
    """After a first term of 2**24, one chain in f32 loses every term of 1. Slices lose only those of the first."""

    def layer(x, w, b):
        return torch.addmm(b, x.abs(), w).abs()

    set_threads(2)
    x, w, b = torch.ones(rows, inner), torch.ones(inner, 21), torch.full((21,), 6.0)
    x[:, 0] = 2.0**24
    compiled = kcompile.compile(layer)
    assert kinds(compiled, x, w, b) == ["tiles"]
    lost = layer(x.double(), w.double(), b.double()) - compiled(x, w, b)
    assert lost.min() >= 0 and lost.max() <= 128
    assert_same(layer, compiled, torch.randn(rows, inner), torch.randn(inner, 21), torch.randn(21), target="cpu")
