"""Branches and loops on tensor values: one compilation serves every path."""

import math
import random

import pytest
import torch
from differential import assert_same, check, on_target

import kcompile

POSITIVE, NEGATIVE = torch.tensor([0.5, 2.0, 1.5, 3.0]), torch.tensor([-0.5, -2.0, 1.0, -3.0])
SAMPLES = [POSITIVE, NEGATIVE, POSITIVE * 10, POSITIVE / 100]


def sqrl(x):
    if x.sum() < 0:
        t = -0.125 * x
    else:
        t = 0.5 * x**2
    return (t * t.sin()).mean()


def ladder(x):
    total = x.sum()
    if total > 50:
        return x / total
    elif total > 1:
        x = x * 2
    if x.max() < 0.5:
        return x.exp()
    return x - 1


def nested_exit(x):
    if x[0] > 0:
        if x[1] > 10:
            return x * 3
        y = x + 1
    else:
        y = x * x
    return y.sin()


def connectives(x):
    scale = 2.0 if x.min() > 0 and not x.max() > 10 or x[2] == 1 else 0.5
    return x * scale if 0 < x.mean() < 5 else x + scale


def updates_containers(x):
    out = {"first": x, "both": [x, 1]}
    if x.sum() > 0:
        out["first"] = x.cos()
        out["both"][1] = 3
    return out["first"] * out["both"][1]


def halve_until_small(x):
    steps = 0
    while x.abs().max() > 1:
        x = x / 2
        steps += 1
    return x * steps


def newton(x):
    target, root, error = x.abs() + 1, torch.ones_like(x), math.inf
    while error > 1e-3:
        better = (root + target / root) / 2
        error, root = (better - root).abs().max(), better
    return root


def until_break(x):
    while True:
        x = x * 0.5
        if x.abs().sum() < 1:
            return x


def long_loop(x):
    total = 0
    for step in range(40):
        x = (x * 0.9 + step * 0.01).tanh()
        total = total + x
    return total


def break_and_continue(x):
    for step in range(30):
        if step % 3 == 0:
            continue
        x = x * 0.7
        if x.abs().max() < 0.3:
            break
    else:
        x = x + 100
    return x


def short_loop_with_exit(x):
    for factor in (2.0, 3.0, 4.0):
        if x.sum() > 20:
            break
        x = x * factor
    return x


def builtins_on_tensors(x):
    low = min(x[0], x[1])
    return low * float(x[2].detach()) + (1.0 if any(v > 2.5 for v in x) else 0.0)


def branch_inside_loop(x):
    for _ in range(20):
        x = x - 1 if x.sum() > 0 else x * 0.5 + 0.3
    return x


def writes_rows(x):
    rows = x.new_zeros(20, 4)
    for step in range(20):
        rows[step] = x * step
        x = x.cos()
    return rows


def sizes_differ(x):
    if x.sum() < 0:
        return x[x < 0].exp()
    return x[:3] * 2


def swaps_buffers(x):
    old, new = x.clone(), x.clone()
    for _ in range(21):
        new[1:-1] = 0.5 * (old[:-2] + old[2:])
        old, new = new, old
    return old


def collects_states(x):
    state, states = x, [x]
    for step in range(20):
        state = (state + x.repeat(21)[step : step + 4]).tanh()
        states.append(state)
    return torch.stack(states, dim=1), torch.cat(states), states[-2] * 2


PROGRAMS = [
    *(sqrl, ladder, nested_exit, connectives, updates_containers, builtins_on_tensors),
    *(halve_until_small, newton, until_break, long_loop, break_and_continue, short_loop_with_exit),
    *(branch_inside_loop, writes_rows, sizes_differ, swaps_buffers, collects_states),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_one_compilation_serves_every_path(program, target):
    compiled = kcompile.compile(program, target=target, strict=True)
    for x in SAMPLES:
        assert_same(program, compiled, x, target=target)
    assert kcompile.compilations(compiled) == 1


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients_follow_the_path_taken(program):
    compiled = kcompile.compile(program, strict=True)
    for x in SAMPLES:
        assert_same(program, compiled, x.double().requires_grad_(), target="cpu", grad=True)


@pytest.mark.parametrize(
    "program", [long_loop, break_and_continue, branch_inside_loop, writes_rows, swaps_buffers, collects_states]
)
def test_a_long_loop_stays_a_loop(program):
    assert "host.while" in kcompile.emit(program, "tensor", POSITIVE)


@pytest.mark.parametrize("program", [sqrl, newton, long_loop])
def test_second_derivatives(program):
    compiled = kcompile.compile(program)
    for x in (POSITIVE, NEGATIVE):
        assert torch.autograd.gradgradcheck(compiled, x.double().requires_grad_(), fast_mode=True)


def looks_up_if_in_range(x):
    position = (x.abs().sum() / 2).long()
    return x[position] * x if position < len(x) else x * (2.0 if x.min() > 10 else 0.1)


@pytest.mark.parametrize(
    "program",
    [
        sqrl,
        ladder,
        newton,
        until_break,
        break_and_continue,
        branch_inside_loop,
        halve_until_small,
        looks_up_if_in_range,
    ],
)
def test_each_sample_of_a_batch_takes_its_own_path(program):
    def batched(x):
        return torch.vmap(program)(x)

    def one_by_one(x):
        return torch.stack([program(row) for row in x])

    batch = torch.stack(SAMPLES).double().requires_grad_()
    assert_same(one_by_one, kcompile.compile(batched), batch, target="cpu", grad=True)


def test_an_untaken_branch_contributes_no_nan():
    def root(x):
        return x.sqrt().sum() if x.min() > 0 else x.sum()

    batch = torch.stack([POSITIVE, NEGATIVE]).requires_grad_()
    (expected,) = torch.autograd.grad(root(batch[0]) + root(batch[1]), batch)
    for compiled in (kcompile.compile(torch.vmap(root)), torch.vmap(kcompile.compile(root))):
        torch.testing.assert_close(torch.autograd.grad(compiled(batch).sum(), batch)[0], expected)
    torch.testing.assert_close(torch.vmap(torch.func.grad(kcompile.compile(root)))(batch), expected)


WITHOUT_SOURCE = """
import math

def clip(x, index):
    assert x.isfinite().all(), "not finite"
    x += 1
    if x.sum() > 10 and x.max().item() > 20:
        return x[:2] / math.sqrt(len(x))
    elif x.min() < 0:
        x = -x
    return x.new_zeros(int(index.max()) + 1).index_add(0, index, x)

def halve(x):
    while x.max() > 1:
        x = x / 2
    return x
"""


def test_control_flow_needs_no_source():
    exec(WITHOUT_SOURCE, namespace := {})
    compiled = kcompile.compile(namespace["clip"], strict=True)
    for x in (*SAMPLES, torch.randn(5), torch.randn(6), torch.randn(7)):
        assert_same(namespace["clip"], compiled, x, torch.arange(len(x)) % 3, target="cpu")
    assert kcompile.compilations(compiled) == 2
    with pytest.raises(AssertionError, match="not finite"):
        compiled(POSITIVE / 0, torch.arange(4))
    check(namespace["halve"], POSITIVE, target="cpu")
    assert "host.while" in kcompile.emit(namespace["halve"], "tensor", POSITIVE)


def test_a_branch_writes_to_an_input_and_its_views(target):
    def clip(x, log):
        if x.norm() > 3.5:
            x /= x.norm()
            log[1] += 1
        return x * 2

    compiled = kcompile.compile(clip, target=target, strict=True)
    for x in SAMPLES:
        assert_same(clip, compiled, x, torch.zeros(3), target=target)


def test_a_changing_range_is_one_loop(target):
    def diffuse(u, steps):
        for _ in range(steps):
            u = u + 0.1 * (u.roll(1) + u.roll(-1) - 2 * u)
        return u

    compiled = kcompile.compile(diffuse, target=target, strict=True)
    for steps in (3, 5, 50, 2):
        assert_same(diffuse, compiled, POSITIVE, steps, target=target)
    assert kcompile.compilations(compiled) == 2
    sizes = [len(kcompile.emit(diffuse, "tensor", POSITIVE, steps).splitlines()) for steps in (100, 100_000)]
    assert sizes[0] == sizes[1]


def test_a_range_from_data(target):
    def powers(x, count):
        for _ in range(count):
            x = x * 1.5
        return x

    compiled = kcompile.compile(powers, target=target, strict=True)
    for count in (0, 3, -2):
        assert_same(powers, compiled, POSITIVE, torch.tensor(count), target=target)


def test_a_loop_that_cannot_stay_one_is_unrolled():
    def collect(x, factors):
        rows, state = [], None
        for step in range(18):
            state = x if state is None else state * factors[step]
            rows.append(state)
        return torch.stack(rows)

    check(collect, POSITIVE, [1.0 + step / 10 for step in range(18)], target="cpu")


def test_assert_and_raise_keep_their_types(target):
    def careful(x):
        assert (x != 0).all(), "no zeros"
        if x.min() < 0:
            raise KeyError(f"negative: {x.min()}")
        return x.log()

    compiled = check(careful, POSITIVE, target=target)
    with pytest.raises(AssertionError, match=r"(?s)no zeros.*test_control_flow.py"):
        compiled(on_target(torch.zeros(4), target))
    with pytest.raises(KeyError, match="negative"):
        compiled(on_target(NEGATIVE, target))
    assert kcompile.compilations(compiled) == 1


def list_grows(x):
    found = []
    while x.sum() > 1:
        x = x / 2
        found.append(x)
    return found


def tensor_grows(x):
    while x.sum() < 100:
        x = torch.cat([x, x])
    return x


def formats_a_float(x):
    return f"{x.sum().item():.1f}"


def changes_dtype(x):
    while x.sum() > 1:
        x = (x / 2).double()
    return x


def catches_its_own_error(x):
    while x.sum() > 1:
        try:
            if x.min() <= 0:
                raise ValueError
        except Exception:
            x = x.abs()
        x = x / 2
    return x


def recurses(x):
    return x if x.sum() < 1 else recurses(x / 2)


def draws_in_a_loop(x):
    generator = random.Random(0)
    while x.sum() > 1:
        x = x * generator.random()
    return x


@pytest.mark.parametrize(
    "program",
    [changes_dtype, list_grows, tensor_grows, formats_a_float, recurses, draws_in_a_loop, catches_its_own_error],
)
def test_what_cannot_be_one_program_is_several(program):
    compiled = kcompile.compile(program, strict=True)
    for x in (POSITIVE, POSITIVE * 3, POSITIVE - 0.75):
        assert_same(program, compiled, x, target="cpu")


@pytest.mark.parametrize(
    "program, reason",
    [
        (changes_dtype, "`x` is a tensor of float32"),
        (list_grows, "length of a list"),
        (tensor_grows, r"`x` is .* shape \[8\]"),
        (recurses, "recursion ends only on tensor values"),
        (draws_in_a_loop, "a generator of Python's"),
        (catches_its_own_error, "could not catch"),
    ],
)
def test_under_vmap_that_is_refused_with_its_line(program, reason):
    with pytest.raises(kcompile.CompileError, match=rf"(?s){reason}.*test_control_flow.py:\d+"):
        torch.vmap(kcompile.compile(program))(torch.stack([POSITIVE, POSITIVE * 2]))


def test_a_variable_that_only_the_loop_assigns():
    def last(x):
        while x.sum() > 1:
            x = x / 2
            result = x + 1
        return result * 2

    compiled = check(last, POSITIVE, target="cpu")
    with pytest.raises(UnboundLocalError):
        compiled(NEGATIVE)
