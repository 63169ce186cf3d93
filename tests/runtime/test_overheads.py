"""What Python does between kernels is counted in calls, which no other process can disturb."""

import sys

import torch

import kcompile


def python_calls(action):
    """The calls of Python's functions and of C's that Python code makes."""
    events = []
    sys.setprofile(lambda frame, event, _: events.append(frame.f_code.co_filename) if "call" in event else None)
    try:
        action()
    finally:
        sys.setprofile(None)
    return events


def step_of(count):
    weights = [torch.randn(4, requires_grad=True) for _ in range(count)]
    function = kcompile.compile(lambda x, weights: sum((x * weight).sin() for weight in weights).sum())

    def step():
        torch.autograd.grad(function(torch.ones(4), weights), weights)

    for _ in range(2):
        step()
    return [file for file in python_calls(step) if file.startswith(kcompile.__path__[0] + "/runtime")]


def test_autograd_does_nothing_for_each_parameter():
    assert 0 < len(step_of(2)) == len(step_of(12))


def test_a_library_call_runs_no_python_function():
    function, x = kcompile.compile(lambda x: x @ x @ x @ x), torch.randn(40, 40)
    function(x)
    assert len(kcompile.explain(function, x).library_calls) == 3
    files = set(python_calls(lambda: function(x)))
    assert "<kcompile host program>" in files
    assert not [file for file in files if file.endswith(("library.py", "_ops.py"))]
