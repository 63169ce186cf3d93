"""A `Program` is data, and runs where there is no tracer."""

import subprocess
import sys

import pytest
import torch

import kcompile
from kcompile.runtime.loading import load
from kcompile.runtime.program import Program
from kcompile.trace.stages import Stage

LOADER = """
import sys, torch
from kcompile.runtime.loading import load
from kcompile.runtime.program import Program

text, arguments, expected = torch.load(sys.argv[1])
results = load(Program.from_json(text))(*arguments)
gradients = torch.autograd.grad(sum(item.sum() for item in results), [results[0], *arguments[:2]])
torch.testing.assert_close([*results, *gradients], expected)
print([name for name in sys.modules if name.startswith(("kcompile.trace", "kcompile.python"))])
"""


@pytest.fixture
def program_of(monkeypatch):
    """Calls a function on each of some lists of arguments, and gives the text of the last program that it needed."""
    stages, initialise = [], Stage.__init__
    monkeypatch.setattr(Stage, "__init__", lambda self, *args: stages.append(self) or initialise(self, *args))

    def text(function, *calls):
        compiled = kcompile.compile(function)
        for arguments in calls:
            compiled(*arguments)
        return stages[-1].program().to_json()

    return text


def passing(x, w, src):
    messages = (x @ w)[src].tanh() * torch.tensor([1.0, -2.0, 3.0])
    kept = messages[messages[:, 0] > 0]
    return messages, kept.square().sum() if x.sum() > 0 else kept.sum()


def graph(nodes, edges):
    x, w = torch.rand(nodes, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
    return x, w, torch.randint(nodes, (edges,))


def test_it_runs_with_gradients_in_a_process_without_the_tracer(program_of, tmp_path):
    text, arguments = program_of(passing, graph(5, 7), graph(6, 9)), graph(8, 13)
    results = passing(*arguments)
    gradients = torch.autograd.grad(sum(item.sum() for item in results), [results[0], *arguments[:2]])
    torch.save((text, (*arguments, 8, 13), [*results, *gradients]), tmp_path / "call")
    done = subprocess.run([sys.executable, "-c", LOADER, tmp_path / "call"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr


class Negative(ValueError):
    pass


def spend(budget, cost):
    budget.sub_(cost)
    if budget.min() < 0:
        raise Negative("the budget is spent")
    return budget * 2


def test_it_keeps_its_writes_and_its_own_errors(program_of):
    text = program_of(spend, (torch.ones(3), torch.zeros(3)))
    assert Program.from_json(text).to_json() == text
    run, budget = load(Program.from_json(text)), torch.full((3,), 3.0)
    assert run(budget, torch.ones(3))[0].tolist() == [4, 4, 4]
    assert budget.tolist() == [2, 2, 2] and budget._version > 0
    with pytest.raises(Negative, match="the budget is spent"):
        run(budget, torch.full((3,), 5.0))


def test_it_refuses_what_it_was_not_made_for(program_of):
    x = torch.randn(4, requires_grad=True)
    run = load(Program.from_json(program_of(lambda x, y: ((h := x.sin()) * y, h.cos()), (x, torch.ones(4)))))
    with pytest.raises(TypeError, match="takes 2 arguments"):
        run(x)
    with pytest.raises(TypeError, match="argument 1 must be a tensor"):
        run(x, 2.0)
    with pytest.raises(kcompile.Error, match=r"shape \[5\]"):
        run(x, torch.ones(5))
    with pytest.raises(kcompile.Error, match="argument 1 needs a gradient"):
        run(x, x)
    with pytest.raises(kcompile.CompileError, match="only these of its results"):
        run(x, torch.ones(4))[0].sum().backward()
    with pytest.raises(kcompile.CompileError, match="higher derivatives"):
        torch.autograd.grad(sum(run(x, torch.ones(4))).sum(), x, create_graph=True)


@pytest.mark.parametrize("text", ["", "[]", '{"kind": "Program"}', '{"kind": "Pickle"}'])
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="not the text of a Program"):
        Program.from_json(text)
