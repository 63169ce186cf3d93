"""Products with coefficient tensors that are mostly zeros."""

import pytest
import torch
from differential import assert_same, check, check_raises, on_target

import kcompile

NODES, EDGES, CHANNELS = 6, 40, 16


def sparse(*shape, density=0.2, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype) * (torch.rand(shape) < density)


def convolution(coefficients):
    def convolve(x, y, w, src, dst):
        outer = torch.einsum("eui,ej->euij", x[src].view(len(src), CHANNELS, 3), y)
        messages = torch.einsum("euij,ijk->euk", outer, coefficients) * w[:, :, None]
        return x.new_zeros(len(x), CHANNELS * 7).index_add(0, dst, messages.flatten(1))

    return convolve


def graph(dtype=torch.float32, edges=EDGES):
    features = [torch.randn(shape, dtype=dtype) for shape in [(NODES, 3 * CHANNELS), (edges, 5), (edges, CHANNELS)]]
    return [*(x.requires_grad_() for x in features), torch.randint(NODES, (edges,)), torch.randint(NODES, (edges,))]


def library_calls(function, *args):
    return [call.name for call in kcompile.explain(function, *args).library_calls]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_tensor_product_needs_no_library(target, dtype):
    coefficients = on_target(sparse(3, 5, 7, dtype=dtype), target)
    check(convolution(coefficients), *graph(dtype), target=target, grad=True, strict=True)


def test_nothing_is_stored_or_saved_for_each_edge():
    convolve = convolution(sparse(3, 5, 7))
    few, many = (kcompile.explain(convolve, *graph(edges=edges)).temporary_bytes for edges in (1000, 4000))
    assert few == many
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        kcompile.compile(convolve)(*graph(edges=1000))
    assert max(saved) == 1000 * CHANNELS  # the weights, which are an argument


def test_rows_that_are_gathered_from_a_concatenation_of_transposed_pieces(target):
    coefficients = on_target(sparse(3, 5, 7, dtype=torch.float64), target)

    def layer(x, y, w, src, dst):
        piece = x.reshape(3 * NODES, CHANNELS).sin().view(NODES, 3, CHANNELS).mT.flatten(1)
        rows = torch.cat([x.cos(), 2 * piece], 1)[src][:, 3 * CHANNELS :].view(EDGES, CHANNELS, 3)
        messages = torch.einsum("eui,ej,ijk,eu->euk", rows, y, coefficients, w)
        return x.new_zeros(NODES, CHANNELS, 7).index_add(0, dst, messages)

    check(layer, *graph(torch.float64), target=target, grad=True, strict=True)


def test_values_may_change_and_a_new_non_zero_is_seen():
    coefficients, args = sparse(3, 5, 7), [x.detach() for x in graph()]
    convolve = convolution(coefficients)
    compiled = check(convolve, *args, target="cpu", strict=False)
    coefficients.numpy()[:] *= 3
    assert_same(convolve, compiled, *args, target="cpu")
    assert kcompile.compilations(compiled) == 1
    for place in (coefficients == 0).nonzero()[:3]:
        coefficients.numpy()[tuple(place)] = 2
        assert_same(convolve, compiled, *args, target="cpu")
    assert kcompile.compilations(compiled) == 2
    assert "a zero of coefficients changed" in kcompile.recompilations(compiled)[0]


def test_two_patterns_do_not_share_a_cached_program(monkeypatch):
    monkeypatch.setattr(kcompile.passes.pipeline, "verify_each_pass", False)
    coefficients, args = sparse(3, 5, 7), [x.detach() for x in graph()]
    for each in (coefficients, coefficients.flip(0)):
        check(convolution(each), *args, target="cpu")


def test_a_cubic_form_with_many_non_zeros_is_a_table(target):
    coefficients = on_target(sparse(2, 8, 8, 8, 5, density=0.1, dtype=torch.float64), target)

    def contract(x, w):
        cubic = torch.einsum("wxyik,bcik->bcwxy", coefficients, torch.einsum("bkc,bci->bcik", w, x))
        return torch.einsum("bcwx,bcx->bcw", torch.einsum("bcwxy,bcy->bcwx", cubic, x), x)

    args = [torch.randn(shape).double().requires_grad_() for shape in [(9, CHANNELS, 8), (9, 5, CHANNELS)]]
    check(contract, *args, target=target, grad=True, strict=True)
    if target == "cpu":
        assert kcompile.emit(contract, "loops", *args).count("loops.apply") < 300
        assert ".entry" in kcompile.emit(contract, "ptx", *(x.detach() for x in args))


def test_a_slice_of_the_coefficients_that_is_all_zeros():
    coefficients = sparse(6, 5, 7)
    coefficients[3:] = 0
    check(lambda *args: convolution(coefficients[3:])(*args), *graph(), target="cpu", grad=True)


def test_coefficients_that_the_function_spells_out():
    values = sparse(3, 5, 7).tolist()
    assert not library_calls(lambda *args: convolution(torch.tensor(values))(*args), *graph())


@pytest.mark.parametrize("coefficients", [torch.ones(3, 5, 7), torch.eye(15, 7).view(3, 5, 7).requires_grad_()])
def test_dense_and_trained_coefficients_stay_with_the_library(coefficients):
    assert "aten.bmm.default" in library_calls(convolution(coefficients), *graph())


def test_the_zeros_of_an_argument_are_not_relied_on():
    assert "aten.bmm.default" in library_calls(lambda c, *args: convolution(c)(*args), sparse(3, 5, 7), *graph())


def test_a_pruned_layer_stays_with_the_library():
    weight = sparse(64, 64, density=0.4)
    assert library_calls(lambda x: x @ weight, torch.randn(200, 64)) == ["aten.mm.default"]


def test_a_mask_that_is_not_summed_over_keeps_nan():
    mask, x = sparse(3, 5), torch.full((NODES, CHANNELS, 3), torch.nan)
    check(lambda x, y, src: x[src][..., None] * y[:, None, None] * mask, x, *graph()[1:4:2], target="cpu")


@pytest.mark.parametrize("position", [3, 4])
def test_a_bad_index_still_raises(position):
    args = [x.detach() for x in graph()]
    args[position][7] = NODES
    check_raises(convolution(sparse(3, 5, 7)), *args, target="cpu", match="out of")


def test_under_vmap():
    convolve, (x, y, w, src, dst) = convolution(sparse(3, 5, 7)), graph()
    compiled, batch = kcompile.compile(convolve), torch.randn(2, *x.shape)

    def sample_gradients(function):
        return torch.vmap(torch.func.grad(lambda x: function(x, y, w, src, dst).square().sum()))(batch)

    found, wanted = (torch.vmap(lambda x, f=f: f(x, y, w, src, dst))(batch) for f in (compiled, convolve))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(sample_gradients(compiled), sample_gradients(convolve), rtol=1e-4, atol=1e-3)
