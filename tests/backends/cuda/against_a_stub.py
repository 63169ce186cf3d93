"""The driver layer and the real CuPy against a libcuda that notes what it is asked. test_cupy_driver.py runs this."""

import struct
import threading

import pytest
import torch
from benchmark import gpu_host

import kcompile
from kcompile.backends.cuda.driver import DriverError
from kcompile.runtime import private

stub, driver = gpu_host.install()
api, second = driver.cupy.cuda.driver, torch.device("cuda", 1)
private.current_stream = {None: 0, 0: 0x50, 1: 0x51}.get


def a_launch_uses_the_tensors_device_and_torchs_stream():
    launch, stub.parameter_count = driver.load("", "k", second, 128, "qqd"), 3
    thread = threading.Thread(target=launch, args=(4, 0x7000, -(2**63), 1.5))  # it has no context, as autograd's may
    thread.start()
    thread.join()
    assert (stub.function, stub.blocks, stub.threads, stub.stream, stub.context) == (0xF00, 4, 128, 0x51, 0x101)
    assert struct.unpack_from("qqd", stub.parameters) == (0x7000, -(2**63), 1.5)
    api.ctxSetCurrent(0x100)
    launch(5, 1, 2, 3.0)
    assert (stub.blocks, stub.context, api.ctxGetCurrent()) == (5, 0x101, 0x100)
    stub.status = 701
    with pytest.raises(DriverError, match="701"):
        launch(5, 1, 2, 3.0)
    assert api.ctxGetCurrent() == 0x100
    stub.status = stub.parameter_count = 0


def waits_and_captures_are_those_of_the_tensors_device():
    driver.wait(second)
    assert (stub.stream, stub.context) == (0x51, 0x101)
    driver.wait(second, every_stream=True)
    assert (stub.stream, stub.context) == (-1, 0x101)
    stub.capturing = 0x51
    assert driver.capturing(second) and not driver.capturing(torch.device("cuda", 0))
    stub.status = 719
    with pytest.raises(DriverError, match="719"):
        driver.wait(second)
    stub.status = 0


def a_compiled_call_passes_addresses_and_waits_once():
    compiled, x, index = kcompile.compile(lambda x, i: x[i], target="cuda-stub"), torch.ones(900, 8), torch.arange(900)
    compiled(x, index)
    stub.launches, stub.waits, stub.parameter_count = 0, 0, 3
    result = compiled(x, index)
    assert (stub.launches, stub.waits, stub.blocks) == (1, 1, 8)
    assert stub.parameters[:3] == [tensor.data_ptr() for tensor in (result, index, x)]
    stub.status = 701
    with pytest.raises(kcompile.LaunchError, match="(?s)cannot launch kernel.*701"):
        compiled(x, index)


a_launch_uses_the_tensors_device_and_torchs_stream()
waits_and_captures_are_those_of_the_tensors_device()
a_compiled_call_passes_addresses_and_waits_once()
