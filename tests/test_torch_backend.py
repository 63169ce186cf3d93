"""torch.compile(backend="kcompile")."""

import pytest
import torch

import kcompile


def test_training_with_dynamic_shapes():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(3, 4)

        def forward(self, x, index):
            h = self.linear(x)[index]
            return h.new_zeros(x.size(0), 4).index_add(0, index, h).relu() / x.size(0)

    layer = Layer()
    compiled = torch.compile(layer, backend="kcompile", dynamic=True, fullgraph=True)
    for nodes in (5, 6, 9):
        args = torch.randn(nodes, 3), torch.randint(nodes, (2 * nodes + 1,))
        results = [function(*args) for function in (compiled, layer)]
        gradients = [torch.autograd.grad(result.sum(), list(layer.parameters())) for result in results]
        torch.testing.assert_close(*zip(results, gradients, strict=True))


def test_options_and_the_users_line():
    def lookup(table, ids):
        return table[ids] + 1

    compiled = torch.compile(lookup, backend="kcompile", options={"strict": True})
    with pytest.raises(kcompile.BoundsError, match=r"return table\[ids\] \+ 1"):
        compiled(torch.ones(3), torch.tensor([0, 3]))


def test_floats_that_dynamo_passes_as_tensors():
    norm = torch.nn.BatchNorm1d(3, eps=0.5).eval()
    compiled = torch.compile(lambda x, gain: norm(x) * gain, backend="kcompile", dynamic=True)
    for x, gain in [(torch.randn(4, 3), 0.5), (torch.randn(5, 3), 1.5)]:
        torch.testing.assert_close(compiled(x, gain), norm(x) * gain)


def test_what_dynamo_has_wrapped_is_traced_through():
    inner = torch.compile(torch.nn.Tanh(), backend="kcompile")
    x = torch.randn(3)
    torch.testing.assert_close(kcompile.compile(torch.nn.Sequential(inner), strict=True)(x), x.tanh())
