"""Loads and launches on a real GPU: devices, streams, threads and graphs. `make gpu-check` runs these."""

import time

import pytest
import torch

import kcompile

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def gather(x, index):
    return (x[index] * 2).tanh()


def inputs(device="cuda"):
    return torch.randn(1000, 64, device=device), torch.randint(1000, (5000,), device=device)


def test_every_device():
    compiled = kcompile.compile(gather)
    for index in range(torch.cuda.device_count()):
        arguments = inputs(f"cuda:{index}")
        torch.testing.assert_close(compiled(*arguments), gather(*arguments))
        assert torch.cuda.current_device() == 0


def test_a_kernel_is_ordered_with_a_side_stream():
    compiled, (x, index) = kcompile.compile(gather, checks="deferred"), inputs()
    compiled(x, index)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        torch.testing.assert_close(compiled(x.add_(1), index), gather(x, index))


def test_backward_launches_from_autograds_thread():
    x, index = inputs()
    x.requires_grad_()
    ours, eager = (torch.autograd.grad(fn(x, index).sum(), x) for fn in (kcompile.compile(gather), gather))
    torch.testing.assert_close(ours, eager)


def test_a_graph_replays_and_reports_a_bad_index():
    compiled, (x, index), graph = kcompile.compile(gather, checks="deferred"), inputs(), torch.cuda.CUDAGraph()
    compiled(x, index)
    with torch.cuda.graph(graph):
        result = compiled(x, index)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, gather(x, index))
    index[7] = 1000
    graph.replay()
    with pytest.raises(kcompile.BoundsError, match="index 1000"):
        kcompile.check()


def test_a_call_that_would_wait_refuses_to_be_captured():
    compiled, arguments = kcompile.compile(gather), inputs()
    compiled(*arguments)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(kcompile.LaunchError, match="CUDA graph"):
        compiled(*arguments)


def test_many_calls_without_waiting(capsys):
    """Also shows what a call costs the host."""
    compiled, x = kcompile.compile(lambda x: x.add_(1)), torch.zeros(16, device="cuda")
    compiled(x)
    start = time.perf_counter()
    for _ in range(1000):
        compiled(x)
    with capsys.disabled():
        print(f"\none call takes {(time.perf_counter() - start) * 1000:.1f} microseconds")
    assert x.tolist() == [1001] * 16
