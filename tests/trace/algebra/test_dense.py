"""Dense products move from the edges to the nodes, and chains are reordered, where that pays."""

import re

import pytest
import torch
import torch.nn.functional as F
from differential import check, check_raises

import kcompile

NODES, EDGES, WIDTH = 20, 1000, 32


def products(function, *args):
    """The rows, inner size and columns of each product of the forward and the backward pass."""
    found = re.findall(
        r"tensor.contract \(.* < (\d+)\).*\[(\d+), (\d+)\], cpu", kcompile.emit(function, "tensor", *args)
    )
    return [(int(rows), int(inner), int(columns)) for inner, rows, columns in found]


def edge_layer(x, w, b, src, dst):
    messages = F.linear(torch.cat([x[dst], x[src] - x[dst]], 1), w, b).tanh()
    return torch.zeros_like(x).index_add(0, dst, messages)


def graph(nodes=NODES, inner=2 * WIDTH):
    """No edge has the last node."""
    floats = torch.randn(nodes, WIDTH), torch.randn(WIDTH, inner) / 8, torch.randn(WIDTH)
    return [*(x.double().requires_grad_() for x in floats), *torch.randint(nodes - 1, (2, EDGES)).clone()]


def test_a_layer_on_gathered_rows_runs_on_the_nodes():
    found = products(edge_layer, *graph())
    assert found and not any(EDGES in sizes for sizes in found)


def test_a_nan_in_a_row_that_no_edge_reads_reaches_no_gradient(target):
    args = graph()
    args[0].data[-1] = torch.nan
    check(edge_layer, *args, target=target, grad=True, strict=False)


def test_with_more_nodes_than_edges_it_stays():
    assert all(EDGES in sizes for sizes in products(edge_layer, *graph(nodes=2 * EDGES)))


def test_only_the_edges_own_features_are_multiplied_on_the_edges():
    def layer(x, w, b, src, dst, e):
        return F.linear(torch.cat([x[src], x[dst], e], 1), w, b)

    args = *graph(inner=3 * WIDTH), torch.randn(EDGES, WIDTH).double().requires_grad_()
    on_edges = [sorted(sizes) for sizes in products(layer, *args) if EDGES in sizes]
    assert on_edges == [[WIDTH, WIDTH, EDGES]] * 3
    check(layer, *args, target="cpu", grad=True, strict=False)


def summed_messages(x, w, b, e, dst):
    return torch.zeros_like(x).index_add(0, dst, F.linear(e, w, b))


def test_a_product_moves_past_a_scatter_and_spares_the_rows_without_edges():
    x, w, b, _, dst = (item.detach() for item in graph())
    args = x, w, b, torch.randn(EDGES, 2 * WIDTH).double(), dst
    assert products(summed_messages, *args) == [(NODES, 2 * WIDTH, WIDTH)]
    w[0, 0] = b[1] = torch.nan
    check(summed_messages, *args, target="cpu", strict=False)


def test_a_product_that_something_else_reads_stays_before_the_scatter():
    def both(x, w, e, dst):
        messages = e @ w.T
        return torch.zeros_like(x).index_add(0, dst, messages), messages.relu()

    x, w, _, _, dst = (item.detach() for item in graph())
    assert products(both, x, w, torch.randn(EDGES, 2 * WIDTH).double(), dst) == [(EDGES, 2 * WIDTH, WIDTH)]


def test_a_bad_index_still_raises():
    args = graph()
    args[3][5] = NODES
    check_raises(edge_layer, *args, target="cpu", strict=False, match="out of")


def test_halves_round_as_written():
    args = [x.detach().bfloat16() if x.is_floating_point() else x for x in graph()]
    assert len(kcompile.explain(edge_layer, *args).library_calls) == 1


@pytest.mark.parametrize(
    ("middle", "expected"), [(64, [(64, 64, 64), (500, 64, 64)]), (8, [(500, 64, 8), (500, 8, 64)])]
)
def test_a_chain_is_multiplied_in_the_cheaper_order(middle, expected):
    args = torch.randn(500, 64).double(), torch.randn(64, middle).double(), torch.randn(middle, 64).double()
    assert products(lambda x, a, b: x @ a @ b, *args) == expected
    check(lambda x, a, b: x @ a @ b, *args, target="cpu", strict=False)


def test_a_one_hot_product_is_a_gather(target):
    classes, table = torch.randint(12, (50,)), torch.randn(12, 16)
    check(lambda classes, table: F.one_hot(classes, 12).float() @ table, classes, table, target=target, strict=True)
    check(
        lambda z, table: (z[:, None] == torch.arange(12, device=z.device)).float() @ table,
        2 * classes - 3,
        table,
        target=target,
    )
