"""Branches whose arms cannot be merged, and integers from data that tracing has to look at."""

import pytest
import torch
from differential import assert_same

import kcompile

SAMPLES = [torch.tensor([0.5, 2.0, 1.5]), torch.tensor([-0.5, -2.0, 1.0])]


def returns_other_things(x):
    if x.sum() > 0:
        return None
    return {"label": "negative", "first": x[0]}


def picks_a_function_and_a_dtype(x):
    activation, wide = (torch.relu, x.double()) if x.sum() > 0 else (torch.tanh, x)
    return activation(wide)


def appends(x):
    parts = [x]
    if x.sum() > 0:
        parts.append(x * 2)
    return torch.cat(parts)


def writes_before_and_after(x):
    x += 0.25
    y = x if x.sum() > 0 else x * 2
    y += 1
    return y


def writes_after_a_ladder(x):
    y = x * 3 if x.sum() > 100 else x if x.sum() > 0 else x * 2
    return y.add_(1)


def returns_views(x):
    doubled = x * 2
    return (x[:2], doubled) if x.sum() > 0 else (doubled[1:], doubled)


def draws_before_the_test(x):
    noisy = x + torch.rand(3) / 10
    return noisy + torch.rand(3) if noisy.sum() > 0 else noisy.sum()


def squeezes_a_size_from_data(x):
    return x[(x > 0.75).nonzero().squeeze()]


def catches(x):
    try:
        assert x.sum() > 0
    except AssertionError:
        return x
    return -x


@pytest.mark.parametrize(
    "program",
    [
        *(returns_other_things, picks_a_function_and_a_dtype, appends, writes_before_and_after),
        *(draws_before_the_test, catches, writes_after_a_ladder, returns_views),
    ],
)
def test_each_path_does_what_eager_does(program):
    compiled = kcompile.compile(program)
    for x in SAMPLES:
        assert_same(program, compiled, x, target="cpu")
    assert kcompile.compilations(compiled) == 1


def test_a_size_from_data_is_squeezed_only_when_it_is_one():
    compiled = kcompile.compile(squeezes_a_size_from_data)
    for x in (*SAMPLES, SAMPLES[0] + 1):
        assert_same(squeezes_a_size_from_data, compiled, x, target="cpu")
    assert kcompile.compilations(compiled) == 2


def test_the_gradient_of_an_arm_that_draws():
    def noisy(x):
        return x * torch.rand(3) if x.sum() > 0 else x.sin()

    compiled = kcompile.compile(noisy)
    for x in SAMPLES:
        assert_same(noisy, compiled, x.clone().requires_grad_(), target="cpu", grad=True)


def test_gradients(target):
    compiled = kcompile.compile(appends, target=target, strict=True)
    for x in SAMPLES:
        assert_same(appends, compiled, x.clone().requires_grad_(), target=target, grad=True)


def test_only_the_path_taken_prints_or_fails(capsys):
    def reports(x):
        if x.sum() < 0:
            print(f"the sum is {x.sum().item():.2f}, from {x[0]}")
            return x @ torch.ones(4)
        return x * 2

    compiled = kcompile.compile(reports)
    assert compiled(SAMPLES[0]).tolist() == [1, 4, 3] and not capsys.readouterr().out
    with pytest.raises(RuntimeError, match="size"):
        compiled(SAMPLES[1])
    assert capsys.readouterr().out == "the sum is -1.50, from -0.5\n"


def test_torch_looks_at_a_size_from_data(target):
    def summarise(x):
        chosen = x[x > 0]
        return chosen.roll(1) * chosen.diff().sum()

    compiled = kcompile.compile(summarise, target=target)
    for count in (4, 3, 5, 1, 0):
        x = (count - torch.arange(6.0)).requires_grad_()
        assert_same(summarise, compiled, x, target=target, grad=True)
    assert kcompile.compilations(compiled) == 3


def test_data_picks_from_a_list():
    def route(x):
        return (torch.sin, torch.cos, torch.tanh)[x.argmax()](x)

    compiled = kcompile.compile(route)
    for x in SAMPLES:
        assert_same(route, compiled, x, target="cpu")
    assert len(kcompile.explain(compiled, SAMPLES[0]).kernels) >= 2
    with pytest.raises(kcompile.CompileError, match="comes from a tensor's data"):
        kcompile.explain(compiled, kcompile.spec("f32[3]"))
