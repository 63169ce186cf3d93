"""Failures of loads, launches and library calls; the three `checks` modes; and that the tests can see a lost check."""

import threading

import pytest
import torch
from xdsl.utils.exceptions import DiagnosticException

import kcompile
from kcompile.backends.cuda.driver import DriverError
from kcompile.backends.cuda.emit.copies import SymbolicIndices
from kcompile.backends.cuda.emit.entry import Entry
from kcompile.backends.cuda.emit.intrinsics import Thread
from kcompile.backends.cuda.simulator_driver import SIMULATOR
from kcompile.backends.llvm.function import TRUE
from kcompile.passes import pipeline


def network(x, index, weight):
    summed = torch.zeros_like(x).index_add(0, index, x)
    product = summed @ weight
    return product.softmax(1)


def gather(x, index):
    return x[index] * 2


def inputs():
    return torch.randn(40, 64), torch.randint(40, (40,)), torch.randn(64, 64)


GOOD, BAD = torch.tensor([1, 2, 3]), torch.tensor([1, 77, 3])


def simulated(fn, **options):
    return kcompile.compile(fn, target="cuda-sim", **options)


class Sabotage:
    """Makes the simulator's driver fail on its k-th launch from now."""

    def __init__(self, monkeypatch):
        self.launches, self.failing, self.status = 0, None, 701
        launch = SIMULATOR.launch

        def counted(*arguments):
            self.launches += 1
            if self.launches - 1 == self.failing:
                raise DriverError(self.status)
            launch(*arguments)

        monkeypatch.setattr(SIMULATOR, "launch", counted)

    def fail(self, k, status=701):
        self.launches, self.failing, self.status = 0, k, status


@pytest.fixture
def sabotage(monkeypatch):
    return Sabotage(monkeypatch)


def failing(status):
    def call(*arguments, **keywords):
        raise DriverError(status)

    return call


@pytest.mark.parametrize("checks", ["call", "deferred", "sync"])
def test_the_kth_launch_fails_for_every_k(sabotage, checks):
    compiled, arguments = simulated(network, checks=checks), inputs()
    kernels = kcompile.explain(compiled, *arguments).kernels
    compiled(*arguments)
    assert sabotage.launches == len(kernels) >= 3
    for k, kernel in enumerate(kernels):
        sabotage.fail(k)
        with pytest.raises(kcompile.LaunchError) as caught:
            compiled(*arguments)
        text = str(caught.value)
        assert text.startswith(f"cannot launch kernel {kernel.name}\n") and sabotage.launches == k + 1
        assert any(line.quoted() in text for line in kernel.lines)
        assert "CUDA status 701: launch out of resources" in text and "Split the function" in text
        torch.testing.assert_close(compiled(*arguments), network(*arguments))


@pytest.mark.parametrize("status, remedy", [(222, "too new for the driver"), (209, "another architecture")])
def test_a_failed_load(monkeypatch, status, remedy):
    compiled = simulated(gather)
    with monkeypatch.context() as patch:
        patch.setattr(SIMULATOR, "load", failing(status))
        with pytest.raises(
            kcompile.LaunchError, match=rf"(?s)cannot load kernel gather.*x\[index\].*{status}.*{remedy}"
        ):
            compiled(torch.ones(5), GOOD)
    assert compiled(torch.ones(5), GOOD).tolist() == [2, 2, 2]


def test_a_sticky_status_is_put_down_to_earlier_work(sabotage):
    sabotage.fail(0, 700)
    with pytest.raises(kcompile.LaunchError, match="(?s)illegal address.*earlier work"):
        simulated(gather)(torch.ones(5), GOOD)


@pytest.mark.parametrize(
    "statuses, expected",
    [([0, 9], r"mm.*failed.*status 9.*summed @ weight"), ([9], r"error pending.*status 9.*earlier work")],
)
def test_an_error_that_a_library_left_unchecked_is_told_from_an_earlier_one(monkeypatch, statuses, expected):
    monkeypatch.setattr(SIMULATOR, "take_error", iter(statuses).__next__)
    with pytest.raises(kcompile.LaunchError, match=f"(?s){expected}"):
        simulated(network)(*inputs())


@pytest.mark.parametrize("checks, waits", [("call", 1), ("deferred", 0), ("sync", 4)])
def test_how_often_each_mode_waits(monkeypatch, checks, waits):
    compiled, arguments, seen = simulated(network, checks=checks), inputs(), []
    compiled(*arguments)
    monkeypatch.setattr(SIMULATOR, "wait", seen.append)
    compiled(*arguments)
    assert len(seen) == waits


def layers(x, source, target, weight):
    for _ in range(3):
        x = torch.zeros_like(x).index_add(0, target, (x @ weight)[source]).relu()
    return x


def test_a_network_of_products_and_scatters_waits_once(monkeypatch):
    compiled, (x, index, weight), seen = simulated(layers), inputs(), []
    assert len(kcompile.explain(compiled, x, index, index.flip(0), weight).library_calls) == 3
    compiled(x, index, index.flip(0), weight)
    monkeypatch.setattr(SIMULATOR, "wait", seen.append)
    compiled(x, index, index.flip(0), weight)
    assert len(seen) == 1
    with pytest.raises(kcompile.BoundsError, match="index 40 "):
        compiled(x, index, torch.full_like(index, 40), weight)


@torch.library.custom_op("kcompile_tests::trusting", mutates_args=())
def trusting(index: torch.Tensor) -> torch.Tensor:
    pytest.fail("a library saw what a failed kernel left behind")


trusting.register_fake(torch.empty_like)


def test_no_bad_index_reaches_a_library_that_trusts_its_operands():
    with pytest.raises(kcompile.BoundsError, match="index 77 "):
        simulated(lambda table, index: trusting(table[index]))(torch.arange(5), BAD)


def test_an_argument_is_not_updated_from_a_product_of_bad_rows():
    def step(state, x, index, weight):
        state += x[index].relu() @ weight

    (x, index, weight), state = inputs(), torch.ones(40, 64)
    with pytest.raises(kcompile.BoundsError):
        simulated(step)(state, x, index + 40, weight)
    assert torch.equal(state, torch.ones(40, 64))


def test_a_bad_index_comes_before_a_later_error_and_is_not_left_for_the_next_call(sabotage):
    compiled, (x, index, weight) = simulated(network), inputs()
    sabotage.fail(len(kcompile.explain(compiled, x, index, weight).kernels) - 1)
    with pytest.raises(kcompile.BoundsError):
        compiled(x, index + 40, weight)
    torch.testing.assert_close(compiled(x, index, weight), network(x, index, weight))


def test_sync_names_the_kernel_that_crashed(monkeypatch):
    compiled = simulated(gather, checks="sync")
    compiled(torch.ones(5), GOOD)
    monkeypatch.setattr(SIMULATOR, "wait", failing(719))
    with pytest.raises(kcompile.LaunchError, match=r"(?s)kernel gather.*x\[index\].*719"):
        compiled(torch.ones(5), GOOD)


@pytest.mark.parametrize("checks", ["call", "sync"])
def test_a_bad_index_raises_from_its_call(checks):
    compiled = simulated(gather, checks=checks)
    with pytest.raises(kcompile.BoundsError, match=r"(?s)index 77 .* size 5.*x\[index\]"):
        compiled(torch.ones(5), BAD)
    assert compiled(torch.ones(5), GOOD).tolist() == [2, 2, 2]


@pytest.mark.parametrize("later", [kcompile.check, lambda: simulated(torch.neg, checks="deferred")(torch.ones(2))])
def test_a_deferred_error_is_raised_later_and_once(later):
    simulated(gather, checks="deferred")(torch.ones(5), BAD)
    with pytest.raises(kcompile.BoundsError, match=r"(?s)index 77 .*x\[index\]"):
        later()
    later()


def test_only_deferred_checks_can_be_captured(monkeypatch):
    deferred, immediate = simulated(gather, checks="deferred"), simulated(gather)
    deferred(torch.ones(5), GOOD), immediate(torch.ones(5), GOOD)
    monkeypatch.setattr(SIMULATOR, "capturing", lambda device: True)
    monkeypatch.setattr(SIMULATOR, "wait", failing(900))
    assert deferred(torch.ones(5), GOOD).tolist() == [2, 2, 2]
    with pytest.raises(kcompile.LaunchError, match='(?s)CUDA graph.*checks="deferred"'):
        immediate(torch.ones(5), GOOD)


def test_an_error_does_not_reach_another_thread(monkeypatch):
    compiled, results = simulated(gather), []
    compiled(torch.ones(5), GOOD)
    other = threading.Thread(target=lambda: results.append(compiled(torch.ones(5), GOOD)))

    def meanwhile(device):
        monkeypatch.undo()
        other.start()
        other.join()

    monkeypatch.setattr(SIMULATOR, "wait", meanwhile)
    with pytest.raises(kcompile.BoundsError):
        compiled(torch.ones(5), BAD)
    assert results[0].tolist() == [2, 2, 2]


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_ptx_is_emitted_and_nothing_runs():
    compiled = kcompile.compile(gather, target="cuda", arch="sm_90")
    assert ".target sm_90" in kcompile.emit(compiled, "ptx", torch.ones(5), GOOD)
    with pytest.raises((kcompile.BackendUnavailable, kcompile.DeviceError)):
        compiled(torch.ones(5), GOOD)


# Each of these deletes a safeguard from the compiler, and shows that the rest of the tests would notice.


def test_without_its_bounds_check_a_kernel_is_caught(monkeypatch):
    bind = SymbolicIndices.bind
    monkeypatch.setattr(Entry, "fail_if", lambda *arguments: None)
    monkeypatch.setattr(SymbolicIndices, "bind", lambda self, op, index, _, copy: bind(self, op, index, TRUE, copy))
    with pytest.raises(
        kcompile.LaunchError, match=r"(?s)out-of-bounds access in kernel k_gather.*x\[index\].*thread \d+ of"
    ):
        simulated(gather)(torch.ones(5), BAD)


@pytest.mark.parametrize("deleted", range(2))
@pytest.mark.parametrize(
    "fn, arguments",
    [
        (lambda x: x.sum(1), [torch.ones(1100, 1024, dtype=torch.float64)]),
        (lambda x, index: x.new_zeros(8).index_add(0, index, x), [torch.arange(9000), torch.arange(9000) % 8]),
    ],
)
def test_without_any_one_barrier_a_kernel_is_caught(monkeypatch, deleted, fn, arguments):
    barrier, calls = Thread.barrier, iter(range(100))
    monkeypatch.setattr(Thread, "barrier", lambda self: None if next(calls) == deleted else barrier(self))
    with pytest.raises(kcompile.LaunchError, match="data race|uninitialised read"):
        simulated(fn)(*arguments)


def test_without_its_launch_checks_a_program_is_refused(monkeypatch):
    monkeypatch.setattr(pipeline.InsertLaunchChecks, "apply", lambda *arguments: None)
    with pytest.raises(DiagnosticException, match="not followed by host.check"):
        simulated(gather)(torch.ones(5), GOOD)
