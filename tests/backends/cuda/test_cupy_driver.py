"""The CuPy layer against the real CuPy package, as far as that goes without a driver."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch

from kcompile.backends.cuda import cupy_driver
from kcompile.backends.cuda.driver import DriverError
from kcompile.errors import BackendUnavailable

DEVICE = torch.device("cuda", 1)
INSUFFICIENT_DRIVER = 35


class TorchStream:
    cuda_stream = 0x1234

    def __cuda_stream__(self):
        return 0, self.cuda_stream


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
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: TorchStream())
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
        driver.load("// some PTX", "k", DEVICE)
    assert caught.value.status == INSUFFICIENT_DRIVER and entered == [1]


def test_a_file_is_named_after_its_content(cupy):
    driver = cupy_driver.CupyDriver()
    first, second = driver.file_of("one"), driver.file_of("two")
    assert first == driver.file_of("one") != second and Path(first).read_text() == "one"


def test_cupy_accepts_the_arguments_of_a_launch(cupy, entered):
    """It packs them before it calls the driver, and raises TypeError for any that it cannot pack."""
    function = cupy.cuda.function.Function.__new__(cupy.cuda.function.Function)
    with pytest.raises(DriverError) as caught:
        cupy_driver.CupyDriver().launch(function, DEVICE, 4, 256, [torch.zeros(3), -(2**63), 1.5])
    assert caught.value.status == INSUFFICIENT_DRIVER


def test_a_launch_uses_the_tensors_device_and_torchs_stream(entered):
    calls, x = [], torch.zeros(8)[2:]
    driver = cupy_driver.CupyDriver()
    driver.launch(lambda *given, stream: calls.append((*given, stream.ptr)), DEVICE, 4, 256, [x, 7])
    assert calls == [((4,), (256,), (x.data_ptr(), 7), 0x1234)] and entered == [1]


@pytest.mark.parametrize("blocks", [0, 2**31])
def test_a_grid_that_cupy_would_change_is_refused(entered, blocks):
    with pytest.raises(DriverError):
        cupy_driver.CupyDriver().launch(pytest.fail, DEVICE, blocks, 256, [])
