"""LSTM, GRU and RNN stay loops, or one library call a layer."""

import pytest
import torch
from differential import assert_same, check, check_raises
from torch import nn

import kcompile

# A gradient sums over all steps, in another order than eager's.
TOLERANCE = 1e-4

NETS = {
    "lstm": lambda: nn.LSTM(5, 6, 2, bidirectional=True, batch_first=True, dropout=0.3),
    "lstm without biases": lambda: nn.LSTM(5, 6, bias=False),
    "projected lstm": lambda: nn.LSTM(5, 6, proj_size=4, bidirectional=True),
    "gru": lambda: nn.GRU(5, 6, 2, batch_first=True, dropout=0.5),
    "tanh": lambda: nn.RNN(5, 6, bidirectional=True, bias=False),
    "relu": lambda: nn.RNN(5, 6, nonlinearity="relu"),
}


def arguments(net, length, batch=3):
    x = torch.randn((batch, length, 5) if net.batch_first else (length, batch, 5), requires_grad=True)
    rows = net.num_layers * (1 + net.bidirectional)
    hidden, memory = (torch.randn(rows, batch, size, requires_grad=True) for size in (net.proj_size or 6, 6))
    return x, (hidden, memory) if isinstance(net, nn.LSTM) else hidden


SLOW = ("projected lstm", "tanh")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.large] * (name in SLOW)) for name in NETS])
def test_lengths_that_change(name):
    net = NETS[name]()
    compiled = kcompile.compile(net)
    for length, batch in (40, 3), (300, 4), (2, 2), (17, 5):
        x, states = arguments(net, length, batch)
        assert_same(net, compiled, x, states, target="cpu", grad=True, tol=TOLERANCE)
        assert compiled(x, states)[0].stride() == net(x, states)[0].stride()
    assert kcompile.compilations(compiled) <= 3


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_generated_code_on_every_target(kind, target):
    net = kind(2, 2).to("cuda" if target == "cuda" else "cpu")
    check(net, torch.randn(5, 2, 2, requires_grad=True), target=target, grad=True, tol=TOLERANCE)
    with torch.no_grad():
        check(net, torch.randn(20, 2), target=target, tol=TOLERANCE)


def test_only_the_recurrent_product_is_in_the_loop():
    net, x = nn.GRU(40, 40), torch.randn(200, 4, 40, requires_grad=True)
    compiled = kcompile.compile(net)
    compiled(x)[0].sum().backward()
    with torch.profiler.profile() as profile:
        compiled(x)[0].sum().backward()
    products = sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())
    assert 2 * 200 <= products <= 2 * 200 + 4


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_an_lstm_layer_is_one_call_where_eager_has_one():
    calls = kcompile.explain(nn.LSTM(8, 8, 2), torch.randn(200, 4, 8)).library_calls
    assert [call.name.split(".")[1] for call in calls] == ["lstm"] * 2 + ["lstm_backward"] * 2


@pytest.mark.parametrize("name", [pytest.param("lstm without biases", marks=pytest.mark.large), "relu"])
def test_second_derivatives(name):
    net, found = NETS[name](), []
    x, states = arguments(net, 20)
    for run in net, kcompile.compile(net):
        (first,) = torch.autograd.grad(run(x, states)[0].square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), [x, *net.parameters()]))
    torch.testing.assert_close(*found, rtol=1e-3, atol=TOLERANCE)


def test_a_sequence_of_no_steps_is_refused():
    net = nn.GRU(5, 6)
    check_raises(net, torch.randn(0, 3, 5), target="cpu", error=RuntimeError, match="sequence length", strict=False)


@pytest.mark.large
def test_vmap_and_jacobians():
    net, batch = nn.LSTM(2, 2), torch.randn(2, 4, 1, 2)
    compiled = kcompile.compile(lambda x: net(x)[0])
    torch.testing.assert_close(torch.vmap(compiled)(batch), torch.stack([net(x)[0] for x in batch]))
    expected = torch.autograd.functional.jacobian(compiled.__wrapped__, batch[0])
    torch.testing.assert_close(torch.func.jacrev(compiled)(batch[0]), expected)
