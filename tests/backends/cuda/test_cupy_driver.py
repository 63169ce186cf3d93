"""The CuPy layer against the real CuPy package, as far as that goes without a driver."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kcompile.backends.cuda import cupy_driver
from kcompile.backends.cuda.driver import DriverError
from kcompile.errors import BackendUnavailable

DEVICE = torch.device("cuda", 1)
INSUFFICIENT_DRIVER = 35


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy")
    if cupy.cuda.runtime.driverGetVersion():
        pytest.skip("these tests stand in for a missing driver, and this machine has one")
    return cupy


@pytest.fixture
def entered(cupy, monkeypatch):
    """The devices that were made current. Entering one is the first thing that needs a driver."""
    entered = []
    monkeypatch.setattr(cupy.cuda, "Device", lambda index: contextlib.nullcontext(entered.append(index)))
    return entered


def test_a_missing_driver_is_named(cupy):
    with pytest.raises(BackendUnavailable, match="(?s)no NVIDIA driver.*nvidia-smi.*cuda-sim"):
        cupy_driver.connect()


def test_missing_cupy_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert cupy_driver.obstacles() == ['CuPy is not installed. Install it: pip install "kcompile[cuda12]"']


def test_a_driver_older_than_cupy_is_named(cupy, monkeypatch):
    monkeypatch.setattr(cupy.cuda.runtime, "driverGetVersion", lambda: 12040)
    assert 'pip install "kcompile[cuda12]"' in cupy_driver.obstacles()[-1]


def test_raw_module_accepts_the_file_and_its_status_comes_back(entered):
    driver = cupy_driver.CupyDriver()
    with pytest.raises(DriverError) as caught:
        driver.load("// some PTX", "k", DEVICE, 256, "q")
    assert caught.value.status == INSUFFICIENT_DRIVER and entered == [1]


def test_a_file_is_named_after_its_content(cupy):
    driver = cupy_driver.CupyDriver()
    first, second = driver.file_of("one"), driver.file_of("two")
    assert first == driver.file_of("one") != second and Path(first).read_text() == "one"


def test_launches_and_waits_against_a_stub_of_libcuda():
    """In a process of its own, which keeps the stub loaded."""
    pytest.importorskip("cupy")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, Path(__file__).with_name("against_a_stub.py")], env=environment, check=True)
