"""Compiled functions and modules across copies, threads and processes."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.multiprocessing as multiprocessing
from process_workers import X, call_both, decorated, network, plain, train_on_rank, train_sharded_and_replicated

import kcompile


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_copies_work_alike(duplicate):
    for compiled in (decorated, kcompile.compile(plain, strict=True), kcompile.compile(network())):
        expected = compiled(X)
        twin = duplicate(compiled)
        torch.testing.assert_close(twin(X), expected)
        assert kcompile.compilations(twin) == 1
    twin[0].weight.data.zero_()
    torch.testing.assert_close(compiled(X), expected)


def test_what_a_released_version_has_pickled_still_opens():
    stored = Path(__file__).with_name("released") / "compiled.pickle"
    function, module, notation, elementwise, kernel = pickle.loads(stored.read_bytes())
    torch.testing.assert_close((function(X), module(X)), (plain(X), X.tanh()))
    torch.testing.assert_close((notation(x=X[0]), elementwise(X)), (2 * X[0], X / 2))
    assert float(kernel(X[0])) == pytest.approx(X[0].sum().item())


def test_a_compiled_module_is_its_module():
    module = network()
    compiled = kcompile.compile(module)
    assert list(compiled.state_dict()) == list(module.state_dict()) and compiled.__wrapped__ is module
    compiled.load_state_dict({key: value + 1 for key, value in module.state_dict().items()})
    compiled.eval().double()
    assert not module.training
    torch.testing.assert_close(compiled(X.double()), module(X.double()))


def test_threads_share_one_function():
    compiled = kcompile.compile(plain)
    calls = [(torch.randn(2 + n % 5, 3), float(n)) for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda args: compiled(*args), calls))
    torch.testing.assert_close(results, [plain(*args) for args in calls])
    assert kcompile.compilations(compiled) <= 3


def test_threads_compile_forward_and_backward_at_once():
    compiled = kcompile.compile(plain)

    def gradient(function, rows):
        x = torch.linspace(-1, 1, rows * 3).view(rows, 3).requires_grad_()
        return torch.autograd.grad(function(x, 0.5).sum(), x)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda rows: gradient(compiled, rows), range(1, 9)))
    torch.testing.assert_close(results, [gradient(plain, rows) for rows in range(1, 9)])


def test_a_forked_child():
    decorated(X)
    child = multiprocessing.get_context("fork").Process(target=call_both, args=(decorated, kcompile.compile(plain)))
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_spawned_ranks_train_under_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    arguments = tmp_path / "store", (decorated, kcompile.compile(plain)), kcompile.compile(network())
    multiprocessing.spawn(train_on_rank, arguments, nprocs=2)


def test_two_ranks_end_with_eagers_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    multiprocessing.spawn(train_sharded_and_replicated, (tmp_path / "store",), nprocs=2)
