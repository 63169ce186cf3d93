"""Random Python against eager: results, errors, output, gradients and all state, while that state keeps changing.

For a long run: pytest tests/fuzz/test_python.py -m large
"""

import collections
import contextlib
import dataclasses
import io
import random

import numpy
import pytest
import torch
from fuzz.statements import PRELUDE, program

import kcompile

COMPILED_PRELUDE = compile(PRELUDE, "<prelude>", "exec")


def described(value):
    """A tree that keeps types and orders."""
    if isinstance(value, torch.Tensor):
        return type(value).__name__, value.requires_grad, str(value.dtype), described(value.detach().tolist())
    if dataclasses.is_dataclass(value):
        return type(value).__name__, described(vars(value))
    if isinstance(value, (dict, list, tuple, collections.deque, set, numpy.ndarray)):
        items = value.items() if isinstance(value, dict) else sorted(value) if isinstance(value, set) else value
        return type(value).__name__, [described(item) for item in items]
    return type(value).__name__, pytest.approx(value, rel=1e-5, abs=1e-5) if isinstance(value, float) else value


def history(seed, wrap):
    rng, namespace, seen = random.Random(seed), {"__name__": "builtins"}, []
    exec(COMPILED_PRELUDE, namespace)
    exec(program(seed), namespace)
    step, state, batch = wrap(namespace["step"]), namespace["State"](), {"k": 1}
    needs_grad, rows = rng.random() < 0.3, 3
    torch.manual_seed(seed)
    for call in range(3):
        rows = rng.choice([rows, rows, 4])
        x = torch.tensor([rng.choice([-3.0, -1.0, 0.75, 2.0]) + k / 8 for k in range(rows)], requires_grad=needs_grad)
        batch["path"] = f"sample{call}"
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                result = step(x, state, batch)
            except kcompile.CompileError:
                raise
            except (AssertionError, KeyError, IndexError, TypeError) as error:
                # An error that only the running program finds leaves Python's state as it was before the call.
                return [
                    *seen,
                    next(kind for kind in (AssertionError, LookupError, TypeError) if isinstance(error, kind)),
                ]
            seen.append(described((result, namespace["observe"](state), batch)))
            namespace["change"](state, batch, call)  # before the backward pass, which has to see it
            y = (
                result.value
                if dataclasses.is_dataclass(result)
                else result["y"]
                if isinstance(result, dict)
                else result[0]
            )
            if y.requires_grad:
                y.sum().backward()
        seen.append(described((output.getvalue(), x.grad, namespace["observe"](state))))
    return seen


def check_program(seed):
    try:
        expected = history(seed, lambda function: function)
    except RuntimeError:  # eager refuses the program itself, such as a backward pass through what has since changed
        return False
    assert history(seed, kcompile.compile) == expected, program(seed)
    return True


def test_a_quick_run():
    assert sum(map(check_program, range(60))) > 40


@pytest.mark.parametrize("seed", [2929, 8233, 8870, 14743])
def test_a_rare_program(seed):
    assert check_program(seed)


@pytest.mark.large
@pytest.mark.parametrize("first", range(0, 20_000, 1000))
def test_a_long_run(first):
    assert sum(map(check_program, range(first, first + 1000))) > 700
