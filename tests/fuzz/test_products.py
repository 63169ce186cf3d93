"""Random programs of products, gathers and scatters against eager torch, to the second derivative."""

import pytest
import torch
from differential import on_target
from fuzz.products import Program

import kcompile
from kcompile.trace.algebra import dense, entries


def gradients(total, leaves, create_graph):
    found = torch.autograd.grad(total, leaves, create_graph=create_graph, allow_unused=True)
    return [gradient for gradient in found if gradient is not None]


def with_forces(function):
    def step(*arguments):
        result = function(*arguments)
        return result, *gradients(result.sin().sum(), [x for x in arguments if x.requires_grad], True)

    return step


def trained(step, arguments, target):
    """The result, its gradients, and theirs."""
    arguments = on_target([x.clone() for x in arguments], target)
    arguments = [x.requires_grad_(x.is_floating_point() and x is not arguments[-1]) for x in arguments]
    found = step(*arguments)
    return [*found, *gradients(sum(x.cos().sum() for x in found), [x for x in arguments if x.requires_grad], False)]


def check_program(seed, target, monkeypatch):
    """Derivatives are taken inside the compiled function or outside it, and entries are written out or tabled."""
    monkeypatch.setattr(dense, "_CALL", 0)
    if seed % 3 == 0:
        monkeypatch.setattr(entries, "_MOST_WRITTEN_OUT", 8)
    program = Program(seed)
    program.globals.update({name: on_target(tensor, target) for name, tensor in program.held.items()})
    eager, options = with_forces(program.function), dict(target=target, dynamic=seed % 4 != 0)
    ours = (
        kcompile.compile(eager, **options) if seed % 2 else with_forces(kcompile.compile(program.function, **options))
    )

    def compare(nodes, edges):
        arguments = program.arguments(nodes, edges)
        for found, wanted in zip(trained(ours, arguments, target), trained(eager, arguments, target), strict=True):
            assert wanted.isfinite().all(), program.text
            tolerance = (2e-3 if program.dtype is torch.float32 else 1e-10) * (1 + wanted.norm().item())
            assert found.shape == wanted.shape and (found - wanted).norm() <= tolerance, program.text

    compare(5, 67)
    held = [program.globals[name] for name in program.held]
    for tensor in held:
        tensor.data.mul_(-0.5)
    compare(*((11, 30) if options["dynamic"] else (5, 67)))
    if seed % 5 == 0:
        for tensor in held:
            tensor.data.view(-1)[-1] += 1
        compare(5, 67)
    if seed % 5 == 1:
        compare(3, 0)


@pytest.mark.parametrize("seed", [1, 3, 4, 6, 8])  # some that compile quickly
def test_programs_agree_with_eager(seed, monkeypatch):
    check_program(seed, "cpu", monkeypatch)


@pytest.mark.large
@pytest.mark.parametrize("seed", range(200))
def test_many_programs_agree_with_eager(seed, target, monkeypatch):
    check_program(seed, target, monkeypatch)
