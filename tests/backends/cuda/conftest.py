"""`gpu` is the `target` fixture without the targets that are no GPU."""

import pytest
import torch


def pytest_generate_tests(metafunc):
    if "gpu" in metafunc.fixturenames:
        targets = metafunc.config.getoption("targets").split(",")
        metafunc.parametrize("gpu", [target for target in targets if target.startswith("cuda")])


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
