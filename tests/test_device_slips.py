"""A test that would leave a tensor on the CPU beside a GPU's is caught without one."""

import pytest
import torch
from device_slips import Watch
from differential import check, on_target

import kcompile

X = torch.ones(3)
TESTS = {
    "a global": (lambda: check(lambda x: x + X, X, target="cuda-sim"), True),
    "a factory": (lambda: check(lambda x: x + torch.arange(3), X, target="cuda-sim"), True),
    "a direct call": (lambda: kcompile.compile(torch.neg, target="cuda-sim")(X), True),
    "a moved argument": (lambda: kcompile.compile(torch.neg, target="cuda-sim")(on_target(X, "cuda-sim")), False),
    "a module": (lambda: check(torch.nn.PReLU(), X, target="cuda-sim"), False),
    "an index, which may be on the CPU": (lambda: check(lambda x: x[torch.arange(2)], X, target="cuda-sim"), False),
}


@pytest.mark.parametrize("name", TESTS)
def test_slips(monkeypatch, name):
    (run, is_a_slip), watch = TESTS[name], Watch(monkeypatch)
    run()
    assert bool(watch.slips) == is_a_slip
