"""Calls that run in eager inside a compiled function: in order, once a call, with gradients."""

import random
import warnings

import numpy
import pytest
import torch
from differential import assert_same

import kcompile

LIBRARY = torch.library.Library("regions", "FRAGMENT")
LIBRARY.define("pairs(Tensor x, float r) -> Tensor")
LIBRARY.impl("pairs", lambda x, r: (torch.cdist(x, x) < r).nonzero().t().contiguous(), "CPU")


@torch.library.custom_op("regions::cubed", mutates_args=())
def cubed(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


cubed.register_autograd(
    lambda ctx, g: 3 * g * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.compiler.disable
def positive_rows(x):
    return x[torch.from_numpy(x.detach().numpy().sum(1) > 0)].sin()


def with_a_helper(x):
    return (positive_rows(x * 2) + 1).sum() * x


def with_an_op(x):
    i, j = torch.ops.regions.pairs(x.detach(), 1.5)
    return cubed(x[i] - x[j] + 0.5).sum(0)


def with_forces(x):
    x = x.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(positive_rows(x.tanh()).square().sum(), x, create_graph=True)
    return gradient


def in_a_branch_and_a_generator(x):
    if x.sum() > 0:
        x = x + positive_rows(x).sum()
    return x * sum(positive_rows(x + k).sum() for k in range(2))


def in_a_loop_without_gradients(x):
    with torch.no_grad():
        totals = [positive_rows(x + k).sum() for k in range(3)]
    return x * torch.stack(totals).sum()


@pytest.mark.parametrize(
    "program", [with_a_helper, with_an_op, with_forces, in_a_branch_and_a_generator, in_a_loop_without_gradients]
)
def test_results_and_gradients_on_changing_sizes(program):
    compiled = kcompile.compile(program)
    for rows in (20, 25, 31, 22, 40):
        assert_same(program, compiled, (torch.randn(rows, 3).double() + 0.5).requires_grad_(), target="cpu", grad=True)
    assert kcompile.compilations(compiled) <= 3, kcompile.recompilations(compiled)


def test_a_region_runs_once_a_call_in_order_and_shares_state():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.events, self.gain = torch.nn.Linear(2, 2), [], 1

        @torch.compiler.disable
        def helper(self):
            self.events.append(("helper", self.hidden.tolist()))
            self.gain += 1
            return self.inner(self.hidden)

        def forward(self, x):
            x.add_(1)
            self.hidden = x * self.gain
            self.events.append("before")
            y = self.helper()
            self.events.append("after")
            return y * self.gain

    seen = []
    for wrap in (lambda module: module, kcompile.compile):
        torch.manual_seed(0)
        model, x = wrap(Model()), torch.zeros(2)
        for _ in range(4):
            model(x).sum().backward()
        seen.append((model.events, model.inner.weight.grad.tolist(), x.tolist()))
    assert seen[0] == seen[1]


def test_an_error_in_a_region_meets_the_handlers_around_it():
    @torch.compiler.disable
    def checked(x):
        if x.sum() < 0:
            raise KeyError("negative")
        return x

    def caught(x):
        try:
            return checked(x) * 2
        except KeyError:
            return -x

    def uncaught(x):
        with torch.no_grad():
            return checked(x + 0) * 2

    compiled = kcompile.compile(caught)
    for sign in (1, -1, 1):
        assert_same(caught, compiled, sign * torch.ones(2), target="cpu")
    with pytest.raises(KeyError, match="negative"):
        kcompile.compile(uncaught)(-torch.ones(2))
    assert torch.is_grad_enabled()


def test_a_try_catches_a_bad_index():
    def looked_up(x, index):
        x.add_(torch.rand(1))
        try:
            return x[index]
        except IndexError:
            return x[:1] * 0

    compiled = kcompile.compile(looked_up)
    for index in (1, 9, 2):
        assert_same(looked_up, compiled, torch.arange(4.0), torch.tensor([index]), target="cpu")


@pytest.mark.parametrize("program, name", [(with_a_helper, "positive_rows"), (with_an_op, "regions.pairs")])
def test_explain_lists_them_and_strict_refuses_them(program, name):
    x = torch.randn(9, 3)
    explanation = kcompile.explain(program, x)
    assert name in explanation.eager_calls[0].name and name in explanation.eager_calls[0].lines[0].quoted()
    assert explanation.kernels and "eager call" in str(explanation)
    with pytest.raises(kcompile.CompileError, match=rf"(?s)strict=True.*{name}.*test_eager_regions.py"):
        kcompile.compile(program, strict=True, fallback=True)(x)


def test_explain_puts_back_what_the_segments_change():
    log = []

    def step(x):
        log.append(1)
        return positive_rows(x.add_(torch.rand(1))) * 2

    x, state = torch.ones(3, 2), torch.get_rng_state()
    assert kcompile.explain(step, x).eager_calls
    assert not log and x.eq(1).all() and torch.equal(state, torch.get_rng_state())


def test_explain_without_data_lists_both_outcomes_of_a_test():
    def route(x):
        return x.sin() if x.sum() > 0 else [x.cos()]

    text = kcompile.emit(route, "tensor", kcompile.spec("f32[N]"))
    assert "sin" in text and "cos" in text
    with pytest.raises(kcompile.CompileError, match="needs real tensors"):
        kcompile.explain(with_a_helper, kcompile.spec("f32[N,3]"))


def through_numpy(x):
    y = x * 2
    order = numpy.argsort(y.detach().numpy())[::-1].copy()
    return y[torch.from_numpy(order)].cumsum(0)


def with_a_python_draw(x):
    return (x * random.random()).exp()


def with_a_packed_sequence(x):
    packed = torch.nn.utils.rnn.pack_padded_sequence(x.exp()[:4].view(2, 2, 1), [2, 1])
    return packed.data * 2


@pytest.mark.parametrize(
    "program, words", [(through_numpy, "memory"), (with_a_python_draw, "random"), (with_a_packed_sequence, "packed")]
)
def test_fallback_runs_the_smallest_call_in_eager_with_one_warning(program, words):
    with pytest.raises(kcompile.CompileError, match=rf"(?s){words}.*fallback=True"):
        kcompile.compile(program)(torch.randn(5))
    compiled = kcompile.compile(program, fallback=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in range(5, 12):
            x, results = torch.randn(size, requires_grad=True), []
            for function in (compiled, program):
                random.seed(size)
                results.append((y := function(x), torch.autograd.grad(y.square().sum(), x)))
            torch.testing.assert_close(*results)
    (text,) = [str(item.message) for item in caught if "eager" in str(item.message)]
    assert words in text and "test_eager_regions.py" in text
    assert kcompile.compilations(compiled) <= 3 and kcompile.explain(compiled, x).kernels


def test_fallback_leaves_the_programs_own_errors_alone():
    with pytest.raises(RuntimeError, match="size"), warnings.catch_warnings():
        warnings.simplefilter("error")
        kcompile.compile(lambda x: x + torch.ones(4), fallback=True)(torch.ones(3))


def test_what_was_done_before_an_error_stays_done():
    log = []

    def step(x):
        log.append(len(x))
        x += 1
        raise ValueError("stop")

    x = torch.zeros(2)
    with pytest.raises(ValueError, match="stop"):
        kcompile.compile(step)(x)
    assert log == [2] and x.tolist() == [1, 1]


def test_export_and_jit_use_the_original():
    module, x = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh()), torch.randn(4, 3)
    compiled = kcompile.compile(module)
    compiled(x)
    for other in (
        torch.export.export(compiled, (x,)).module(),
        torch.jit.trace(compiled, x, check_trace=False),
        torch.jit.script(compiled),
    ):
        torch.testing.assert_close(other(x + 1), module(x + 1))
    assert kcompile.compilations(compiled) == 1


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, lambda: torch.set_grad_enabled(True), lambda: torch.autocast("cpu")]
)
def test_a_mode_of_torch_is_no_region(mode):
    def f(x):
        with mode():
            return x.sin() * 2

    assert not kcompile.explain(f, torch.ones(3)).eager_calls
