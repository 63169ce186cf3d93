"""Streams of changing sizes settle, and a function that does not settle says why."""

import pytest
import torch
from differential import assert_same

import kcompile
from kcompile.python import counts


def graphs(count):
    from torch_geometric.data import Data

    sizes = torch.randint(4, 12, (count,)).tolist()
    return [Data(torch.randn(n, 8), torch.randint(n, (2, 3 * n + 1)), name=f"graph{k}") for k, n in enumerate(sizes)]


def pooled_batches():
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GCNConv, global_max_pool, global_mean_pool

    conv = GCNConv(8, 4)

    def model(data):
        h = conv(data.x, data.edge_index)
        pooled = global_mean_pool(h, data.batch) + global_max_pool(h, data.batch, data.num_graphs)
        return pooled * data.ptr.diff()[:, None] + h[data.ptr[:-1]], data.name

    return model, DataLoader(graphs(27), batch_size=6)


def heterogeneous_batches():
    from torch_geometric.data import HeteroData
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import HeteroConv, SAGEConv, global_add_pool

    def graph(users, items):
        data = HeteroData()
        data["user"].x, data["item"].x = torch.randn(users, 8), torch.randn(items, 8)
        data["user", "likes", "item"].edge_index = torch.stack(
            [torch.randint(n, (users + items,)) for n in (users, items)]
        )
        data["item", "near", "item"].edge_index = torch.randint(items, (2, 2 * items + users))
        return data

    conv = HeteroConv({("user", "likes", "item"): SAGEConv(8, 4), ("item", "near", "item"): SAGEConv(8, 4)})

    def model(data):
        return global_add_pool(conv(data.x_dict, data.edge_index_dict)["item"], data["item"].batch)

    return model, DataLoader([graph(*sizes) for sizes in torch.randint(3, 9, (18, 2)).tolist()], batch_size=4)


def sampled_neighbourhoods():
    from torch_geometric.nn import GraphSAGE

    net, samples = GraphSAGE(8, 8, 2, 4), graphs(6)
    for sample, seeds in zip(samples, (3, 3, 3, 3, 3, 2), strict=True):
        sample.batch_size, sample.n_id = seeds, torch.arange(sample.num_nodes)
        sample.num_sampled_nodes = [seeds, sample.num_nodes - seeds]

    return (lambda data: net(data.x, data.edge_index)[: data.batch_size] / data.num_sampled_nodes[0]), samples


@pytest.mark.parametrize("dynamic, most", [(False, 3), (True, 1)])
@pytest.mark.parametrize("make", [pooled_batches, heterogeneous_batches, sampled_neighbourhoods])
def test_a_stream_settles(make, dynamic, most):
    model, batches = make()
    compiled = kcompile.compile(model, dynamic=dynamic)
    for batch in batches:
        with torch.no_grad():
            got, expected = compiled(batch), model(batch)
        if isinstance(got, tuple):
            assert got[1] == expected[1]
            got, expected = got[0], expected[0]
        torch.testing.assert_close(got, expected)
    assert kcompile.compilations(compiled) <= most, kcompile.recompilations(compiled)


def test_sizes_that_change_one_after_another_settle():
    def blend(a, b, c, count):
        return a.sum(0) + b.sum(0) + c.sum(0) / count

    compiled = kcompile.compile(blend)
    for sizes in [(2, 3, 4, 5), (6, 3, 4, 5), (6, 7, 4, 5), (6, 7, 8, 5), (6, 7, 8, 9)]:
        assert_same(blend, compiled, *(torch.randn(n, 3) for n in sizes[:3]), sizes[3], target="cpu")
    assert kcompile.compilations(compiled) == 3


def test_all_pairs_of_a_changing_number_of_points():
    def energy(x):
        i, j = torch.triu_indices(len(x), len(x), 1)
        return (x[i] - x[j]).square().sum(1), torch.tril_indices(len(x), 4, -1, dtype=torch.int32)

    compiled = kcompile.compile(energy)
    for count in (3, 5, 2, 9):
        assert_same(energy, compiled, torch.randn(count, 3, requires_grad=True), target="cpu", grad=True)
    assert kcompile.compilations(compiled) == 2


def test_second_derivatives_of_a_product_on_masked_rows():
    head = torch.nn.Linear(3, 1).double()

    def forces(x):
        chosen = x[x[:, 0] > 0]
        energy = head(chosen.sin()).sum() if len(chosen) else x.sum()
        return torch.autograd.grad(energy.square(), x, create_graph=True)[0]

    assert_same(forces, kcompile.compile(forces), torch.randn(9, 3).double().requires_grad_(), target="cpu", grad=True)


def test_recompilations_say_what_changed_and_the_fifth_warns():
    def scale(x, options):
        return x * len(options["name"])

    compiled = kcompile.compile(scale)
    for x, name in [(torch.ones(2), "a"), (torch.ones(2).double(), "a"), (torch.ones(3), "a"), (torch.ones(3), "bb")]:
        compiled(x, {"name": name})
    dtype, size, text = kcompile.recompilations(compiled)
    assert "dtype of x" in dtype and "size of x changed from [2] to [3]" in size
    line = scale.__code__.co_firstlineno + 1
    assert text == f"options['name'] changed from 'a' to 'bb', at test_streams.py:{line}"
    with pytest.warns(kcompile.RecompileWarning, match="'ccc'") as caught:
        for name in ("ccc", "dddd", "eeeee"):
            compiled(torch.ones(3), {"name": name})
    assert len(caught) == 1


def over_a_list(state, inputs):
    for step, item in enumerate(inputs):
        state = (state + item / (step + 1)).tanh()
    return state


def over_its_own_list(state, inputs):
    return over_a_list(state, [item * 2 for item in inputs[:20]])


@pytest.mark.parametrize("program", [over_a_list, over_its_own_list])
def test_a_loop_over_a_list_of_like_tensors_is_rolled(program):
    compiled = kcompile.compile(program, strict=True)
    for count in (30, 41, 57):
        args = torch.zeros(2).double(), [torch.randn(2).double().requires_grad_() for _ in range(count)]
        assert_same(program, compiled, *args, target="cpu", grad=True)
    assert "host.while" in kcompile.emit(compiled, "tensor", *args)
    assert program is over_its_own_list or kcompile.compilations(compiled) == 2


def test_a_loop_that_writes_to_the_items_of_a_list_reaches_them():
    def decay(inputs):
        for item in inputs:
            item *= 0.5

    assert_same(decay, kcompile.compile(decay), [torch.randn(2) for _ in range(18)], target="cpu")


def propagated(layers):
    def run(x, source, target):
        for factor in [1 / (2 + layer) for layer in range(layers)]:
            x = x.index_add(0, target, x[source] * factor).tanh()
        return x

    return run


@pytest.mark.parametrize("layers, compilations", [(2, 2), (counts.LONG // 4 + 2, 1)])
def test_a_long_program_that_scatters_expects_another_graph(layers, compilations):
    compiled = kcompile.compile(function := propagated(layers))
    for nodes, edges in (40, 90), (51, 77), (36, 36):
        assert_same(function, compiled, torch.randn(nodes, 2), *torch.randint(nodes, (2, edges)), target="cpu")
    assert kcompile.compilations(compiled) == compilations


def test_a_long_program_without_a_scatter_keeps_its_sizes():
    def run(x, index):
        for factor in [1 / (2 + layer) for layer in range(counts.LONG // 2)]:
            x = (x[index] * factor).tanh()
        return x

    text = kcompile.emit(kcompile.compile(run), "tensor", torch.randn(40, 2), torch.randperm(40))
    assert "f32[40, 2]" in text and "i64[40]" in text
