"""Fixtures for every test: the targets under test, a private cache, and a seeded generator."""

import os
import tempfile

# Workers share the cores, so torch's idle threads must not spin. OpenMP reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

from kcompile.passes import pipeline

pytest.register_assert_rewrite("differential")


def pytest_addoption(parser):
    parser.addoption(
        "--targets",
        default="cpu,cuda-sim",
        help="comma-separated targets for the tests that take the `target` fixture, such as cuda or a plug-in's name",
    )


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory(prefix="kcompile-tests-")
    config.add_cleanup(cache.cleanup)
    pipeline.verify_each_pass = True
    os.environ["KCOMPILE_CACHE_DIR"] = cache.name


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", metafunc.config.getoption("targets").split(","))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
