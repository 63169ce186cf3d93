"""Gradients of loop kernels, against autograd over the same loops in Python and against finite differences."""

import functools

import kernel_constructs as constructs
import pytest
import torch
from differential import on_target
from kernel_constructs import CONSTRUCTS, floats
from kernel_derivatives import derivatives, is_float, leaves, pure
from torch.testing import assert_close

import kcompile
from kcompile import prange


def each_construct(*quick):
    """All but the `quick` ones are large."""
    marked = [pytest.param(f, marks=() if f in quick else pytest.mark.large, id=f.__name__) for f in CONSTRUCTS]
    return pytest.mark.parametrize("function", marked)


def assert_agrees(function, args, order, target="cpu", **tolerances):
    args = on_target(args, target)
    found = derivatives(kcompile.kernel(function, target=target), args, order)
    assert_close(found, derivatives(function, args, order), **tolerances)


def gradients_of_sums(function, args):
    args = leaves(args)
    loss = sum(x.sum() for x in pure(function)(*args))
    return torch.autograd.grad(loss, list(filter(is_float, args)), materialize_grads=True)


@each_construct(*CONSTRUCTS.keys() - {constructs.sorts, constructs.ragged_extremes, constructs.trajectory})
def test_autograd_agrees(function):
    assert_agrees(function, CONSTRUCTS[function](), order=1)


@each_construct(constructs.ragged_scatter)
def test_autograd_agrees_twice(function, target):
    assert_agrees(function, CONSTRUCTS[function](), order=2, target=target)


@each_construct(constructs.gathers)
def test_finite_differences_agree(function):
    compiled, args = pure(kcompile.kernel(function)), leaves(CONSTRUCTS[function]())
    assert torch.autograd.gradcheck(compiled, args)
    assert torch.autograd.gradgradcheck(compiled, args)


@pytest.mark.large
@pytest.mark.parametrize("function", [constructs.gathers, constructs.multiplies_shared, constructs.time_steps])
def test_third_derivatives(function):
    assert_agrees(function, CONSTRUCTS[function](), order=3)


@each_construct(constructs.accumulates)
def test_vmap(function, target):
    args = on_target(CONSTRUCTS[function](), target)
    batch = [torch.stack([x, x * 0.9, x * 1.1]) if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    dims = tuple(None if x is y else 0 for x, y in zip(batch, args, strict=True))

    def looped(*batch):
        samples = [[x if dim is None else x[n] for x, dim in zip(batch, dims, strict=True)] for n in range(3)]
        return tuple(map(torch.stack, zip(*(pure(function)(*sample) for sample in samples), strict=True)))

    mapped = torch.vmap(pure(kcompile.kernel(function, target=target)), dims)
    assert_close(derivatives(mapped, batch, 1), derivatives(looped, batch, 1))


def driven(x, force, steps):
    """It reads something new in each step, so it needs a tape. Its iterations end in different chunks."""
    out = torch.zeros_like(x)
    for i in prange(len(x)):
        position, t = x[i] * 1, 0
        while t < steps[i]:
            position = position - 0.01 * torch.sin(position) * force[t % len(force)]
            t += 1
        out[i] = position**2
    return out


def reversed_in_chunks(target):
    x, force = on_target((floats(300), floats(7)), target)
    steps = torch.zeros(300, dtype=torch.int64, device=x.device)
    steps[:4] = torch.tensor([700, 1, 118, 119])
    assert_agrees(driven, (x, force, steps), order=1, target=target)


def test_a_long_loop_is_reversed_in_chunks():
    reversed_in_chunks("cpu")


@pytest.mark.large
def test_chunks_are_free_of_races(target):
    reversed_in_chunks(target)


@pytest.mark.large
def test_a_long_loop_on_one_thread_is_reversed_in_chunks():
    def sweeps(u, steps):
        for _ in range(steps):
            for i in range(1, len(u)):
                u[i] += 0.01 * torch.sin(u[i - 1] - u[i])

    def by_steps(u, steps):
        for _ in range(steps):
            one_step(u, 1)

    one_step, args = kcompile.kernel(sweeps), (floats(500), 150)
    assert_close(derivatives(kcompile.kernel(sweeps), args, 2), derivatives(by_steps, args, 2))


def test_checkpoints_grow_as_the_root_of_the_steps():
    compiled, u, rate = kcompile.kernel(constructs.time_steps), *leaves((floats(50), floats(())))

    def states_saved(steps):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            compiled(u.clone(), rate, steps)
        return sum(sizes) // len(u)

    assert [states_saved(steps) for steps in (100, 400, 10_000)] == [12, 22, 102]
    for steps in (0, 1, 2, 9, 10):
        args = u.detach(), rate.detach(), steps
        assert_close(gradients_of_sums(compiled, args), gradients_of_sums(constructs.time_steps, args))


@pytest.mark.parametrize("function", [constructs.gathers, constructs.normalises, constructs.swings])
def test_the_reverse_of_a_nest_is_a_nest(function):
    text = kcompile.emit(kcompile.kernel(function), "loops", *leaves(CONSTRUCTS[function]()))
    assert "_backward" in text and "loops.procedure" not in text


@pytest.mark.large
def test_no_gradient_is_lost_between_threads():
    rows = 50_000
    starts, columns = torch.arange(0, 4 * rows + 1, 4), torch.randint(3, (4 * rows,))
    w, x, out = torch.ones(4 * rows), torch.ones(3, requires_grad=True), torch.zeros(rows)
    kcompile.kernel(constructs.ragged)(starts, columns, w, x, out)
    out.sum().backward()
    assert x.grad.tolist() == (2 * columns.bincount()).tolist()


def test_inside_a_compiled_function(target):
    def model(kernel, x, v):
        y = x.exp() / 2
        kernel(y[1:], v[:-1])
        v *= 2
        return y * v

    compiled = kcompile.compile(model, target=target, strict=True)
    args, kernel = on_target((floats(6), floats(6)), target), kcompile.kernel(constructs.in_place)
    expected = derivatives(functools.partial(model, constructs.in_place), args, 1)
    assert_close(derivatives(functools.partial(compiled, kernel), args, 1), expected)


@pytest.mark.large
def test_inside_a_branch_and_a_loop_on_data():
    def model(kernel, x, decay):
        while x.abs().sum() > 0.5:
            x = 0.5 * kernel(x, decay)[0] if decay < 1 else x * 0.1
        return x

    compiled, args = kcompile.compile(model, strict=True), (floats(6), torch.tensor(0.3, dtype=torch.float64))
    expected = derivatives(functools.partial(model, constructs.carries), args, 1)
    assert_close(derivatives(functools.partial(compiled, kcompile.kernel(constructs.carries)), args, 1), expected)


@pytest.mark.large
@pytest.mark.parametrize("function", [constructs.gathers, constructs.carries, constructs.time_steps])
def test_the_transforms_of_torch_func(function):
    x, *others = CONSTRUCTS[function]()

    def loss(function):
        return lambda x: pure(function, is_traced=True)(x, *others)[0].sin().sum()

    ours, theirs, batch = loss(kcompile.kernel(function)), loss(function), torch.stack([x, x * 0.5])
    expected = torch.stack([torch.autograd.functional.jacobian(theirs, sample) for sample in batch])
    assert_close(torch.vmap(torch.func.grad(ours))(batch), expected)
    assert_close(kcompile.compile(torch.vmap(torch.func.grad(ours)), strict=True)(batch), expected)
    assert_close(torch.func.jacrev(torch.func.jacrev(ours))(x), torch.autograd.functional.hessian(theirs, x))


@pytest.mark.large
@pytest.mark.parametrize(
    "function", [constructs.normalises, constructs.extremes, constructs.sorts, constructs.histories]
)
def test_sizes_and_layouts_that_change(function):
    compiled, (x, *others) = kcompile.kernel(function), CONSTRUCTS[function]()
    for width in (17, 18, 19, 2):
        args = floats(width, len(x)).T, *others
        assert_close(derivatives(compiled, args, 1), derivatives(function, args, 1))


@pytest.mark.large
@pytest.mark.parametrize("function", [constructs.accumulates, constructs.ragged, constructs.carries])
def test_tensors_without_elements(function):
    args = [x[:0] if x.dim() and len(x) in (6, 7) else x * 0 for x in CONSTRUCTS[function]()]
    assert_close(gradients_of_sums(kcompile.kernel(function), args), gradients_of_sums(function, args))


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("function", [constructs.gathers, constructs.ragged_extremes, constructs.time_steps])
def test_narrow_floats(function, dtype):
    narrow = [(x / 4).to(dtype) if is_float(x) else x for x in CONSTRUCTS[function]()]
    wide = [x.double() if is_float(x) else x for x in narrow]

    # Each step rounds what it stores, and there are up to seven.
    error = 16 * torch.finfo(dtype).eps
    expected = tuple(x.to(dtype) for x in gradients_of_sums(function, wide))
    assert_close(gradients_of_sums(kcompile.kernel(function), narrow), expected, rtol=error, atol=error)


@pytest.mark.large
def test_deterministic_gradients_use_no_atomics():
    args = CONSTRUCTS[constructs.ragged]()
    assert "loops.store add" in kcompile.emit(kcompile.kernel(constructs.ragged), "loops", *leaves(args[:-1]), args[-1])
    torch.use_deterministic_algorithms(True)
    try:
        text = kcompile.emit(kcompile.kernel(constructs.ragged), "loops", *leaves(args[:-1]), args[-1])
        assert_agrees(constructs.ragged, args, order=2)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "loops.store add" not in text


GAIN = 2.0


def scales(x, y, unused, scale):
    out, constant = torch.zeros_like(x), torch.zeros_like(x)
    for i in prange(len(x)):
        out[i] = GAIN * scale * x[i] * y[i] + x[i].detach() * torch.floor(y[i])
        constant[i] = 1.0 if unused[i] > 0 else 2.0
    return out, constant


def test_what_has_a_gradient(monkeypatch):
    compiled, (x, unused) = kcompile.kernel(scales), leaves((floats(3), floats(3)))
    for scale in (0.5, 1.5):
        out, constant = compiled(x, x, unused, scale)
        with monkeypatch.context() as patch:
            patch.setitem(globals(), "GAIN", 7.0)
            gradients = torch.autograd.grad(out.sum(), (x, unused), allow_unused=True)
        assert_close(gradients, (4 * scale * x.detach(), None))
        assert not constant.requires_grad


def test_forward_mode_is_refused():
    compiled = kcompile.compile(lambda x: torch.func.jvp(kcompile.kernel(constructs.branches), (x,), (x,)))
    with pytest.raises(kcompile.CompileError, match=r"(?s)forward-mode.*kernel_constructs.py:\d+"):
        compiled(floats(3))


def test_a_leaf_is_not_overwritten():
    x = floats(3).requires_grad_()
    before = x.detach().clone()
    with pytest.raises((RuntimeError, kcompile.Error), match="leaf"):
        kcompile.kernel(constructs.overwrites)(x)
    assert_close(x, before)


def test_the_first_extreme_takes_a_tie():
    def peak(x, start):
        for i in prange(len(x)):
            start[0] = max(start[0], x[i])

    compiled = kcompile.kernel(peak)
    for start in (0.0, 2.0):
        args = torch.tensor([1.0, 2.0, 2.0]), torch.tensor([start])
        assert_close(derivatives(compiled, args, 1), derivatives(peak, args, 1))
