"""Random programs around products of rows, in tiles so small that each of two threads runs several."""

import random

import pytest
import torch
from differential import assert_same

import kcompile
from kcompile.backends.cpu import tuning

STEPS = [
    "{a} @ w",
    "torch.nn.functional.linear({a}.sin(), w, w[0])",
    "torch.addmm({b}, {a}, w.t())",
    "{a}[:, 2:] @ w[2:] + {b}",
    "torch.cat([{a}, {b}], 1).tanh() @ torch.cat([w, w.t()])",
    "{a} @ ({a}.t() @ {b} / 30).sin()",
    "{a}.tanh() * {b}",
    "{a}.softmax(1)",
    "{a} - {b}.sum(0) / 30",
    "{a}[index] + {b}.flip(0)",
    "{a}.index_add(0, index, {b})",
    "x.new_zeros(5, x.shape[1]).index_add(0, index % 5, {a})[index % 5] / 6",
    "torch.nn.functional.pad({a}[:, 1:-2], (2, 1))",
    "{a}.roll(1, 0)",
    "{a} * {b}.amax(1, keepdim=True)",
    "torch.where({a} > {b}.gather(1, index[:, None] % 7), {a}, 0.5)",
]


def check_program(seed, monkeypatch):
    small = dict(fewest_tiled_rows=lambda: 2, TILE_STEP=1, LARGEST_TILE=7, WORK_PER_THREAD=8, COPY_COST=0.01)
    for name, value in small.items():
        monkeypatch.setattr(tuning, name, value)
    draw, names, lines = random.Random(seed), ["x"], ["def program(x, w, index):"]
    for number in range(7):
        step = draw.choice(STEPS[:6] if number % 3 == 0 else STEPS)
        lines.append(f"v{number} = {step.format(a=names[-1], b=draw.choice(names))}")
        names.append(f"v{number}")
    scope, width = {"torch": torch}, draw.choice([7, 12, 21])
    exec("\n    ".join([*lines, f"return v6, {draw.choice(names[1:-1])} + 1"]), scope)
    compiled = kcompile.compile(scope["program"])
    # As many rows as columns can pass for a weight. A second number of rows makes it a symbol.
    for rows in (width, 43, 16) if seed % 2 else (draw.choice([width, 43]),):
        x, w = (torch.randn(count, width, dtype=torch.float64).div(3).requires_grad_() for count in (rows, width))
        arguments = x, w, torch.randint(rows, (rows,))
        assert_same(scope["program"], compiled, *arguments, target="cpu", grad=True)
        if rows == 43:
            assert any("_tiles_" in kernel.name for kernel in kcompile.explain(compiled, *arguments).kernels)


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("seed", range(2))
def test_programs_agree_with_eager(seed, monkeypatch):
    check_program(seed, monkeypatch)


@pytest.mark.large
@pytest.mark.parametrize("seed", range(2, 100))
def test_many_programs_agree_with_eager(seed, monkeypatch):
    check_program(seed, monkeypatch)
