"""Every situation gives what eager gives, and none is refused."""

import functools

import pytest
import situations

import kcompile

CASES = {name.removeprefix("case_"): case for name, case in vars(situations).items() if name.startswith("case_")}
WITH_FALLBACK = functools.wraps(kcompile.compile)(functools.partial(kcompile.compile, fallback=True))
SLOW = ("pyg_sampled_batches", "interrupt_while_compiling")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.large] * (name in SLOW)) for name in CASES])
@pytest.mark.parametrize(
    "compile",
    [pytest.param(kcompile.compile, id="plain"), pytest.param(WITH_FALLBACK, id="fallback", marks=pytest.mark.large)],
)
def test_situation(name, compile):
    CASES[name](compile)
