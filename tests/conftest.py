"""Fixtures for every test: the targets under test, a private cache, and a seeded generator."""

import gc
import os
import sys
import tempfile

# Workers share the cores, so torch's idle threads must not spin. OpenMP reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from device_slips import Watch

from kcompile.backends.cpu import tuning
from kcompile.passes import pipeline

pytest.register_assert_rewrite("differential")
_FROZEN_MODULES = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption(
        "--targets",
        default="cpu,cuda-sim",
        help="comma-separated targets for the tests that take the `target` fixture, such as cuda or a plug-in's name",
    )
    parser.addoption("--only-targeted", action="store_true", help="leave out the tests that do not depend on --targets")


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory(prefix="kcompile-tests-")
    config.add_cleanup(cache.cleanup)
    pipeline.verify_each_pass = True
    tuning.outruns_the_library = lambda: False  # So that the same products are library calls on every processor.
    os.environ["KCOMPILE_CACHE_DIR"] = cache.name


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", metafunc.config.getoption("targets").split(","))


def _target_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("target") or parameters.get("gpu")


def pytest_collection_modifyitems(config, items):
    if config.getoption("only_targeted"):
        items[:] = [item for item in items if _target_of(item) in config.getoption("targets").split(",")]


@pytest.fixture(autouse=True)
def without_device_slips(request, monkeypatch):
    slips = Watch(monkeypatch).slips if _target_of(request.node) == "cuda-sim" else []
    yield
    assert not slips, f"On a GPU this test would leave these on the CPU; give them to `on_target`: {slips}"


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item):
    """Each full collection would walk the million objects of the libraries, for a seventh of the time."""
    if len(sys.modules) > item.config.stash.get(_FROZEN_MODULES, 0) + 50:
        item.config.stash[_FROZEN_MODULES] = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
