"""The cases modelled on public bug reports. Those that share a function are one sequence of calls."""

import pytest
from cases import CASES
from differential import assert_same, on_target

import kcompile

SEQUENCES = {case.fn.__name__: [other for other in CASES if other.fn is case.fn] for case in CASES}


@pytest.mark.parametrize("name", SEQUENCES)
def test_case(name, target):
    compiled = kcompile.compile(SEQUENCES[name][0].fn, target=target)
    for case in SEQUENCES[name]:
        if case.raises:
            with pytest.raises(RuntimeError):
                compiled(*on_target(case.make_args(), target))
        else:
            assert_same(case.fn, compiled, *case.make_args(), target=target, tol=case.tol, grad=case.grad)
