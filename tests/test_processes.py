"""Compiled functions and modules across copies, threads and processes."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as distributed
import torch.multiprocessing as multiprocessing

import kcompile

X = torch.linspace(-1, 1, 12).view(4, 3)


@kcompile.compile
def decorated(x):
    return (x * 2 + 1).relu()


def plain(x, gain=1.0):
    return x.sin() * gain if x.sum() > -1 else x


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_copies_work_alike(duplicate):
    for compiled in (decorated, kcompile.compile(plain, strict=True), kcompile.compile(network())):
        expected = compiled(X)
        twin = duplicate(compiled)
        torch.testing.assert_close(twin(X), expected)
        assert kcompile.compilations(twin) == 1
    twin[0].weight.data.zero_()
    torch.testing.assert_close(compiled(X), expected)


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


def call_both(first, second):
    torch.set_num_threads(1)  # torch's own thread pool does not survive a fork
    torch.testing.assert_close((first(X), second(X)), (decorated.__wrapped__(X), plain(X)))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes(method):
    decorated(X)
    child = multiprocessing.get_context(method).Process(target=call_both, args=(decorated, kcompile.compile(plain)))
    child.start()
    child.join(120)
    assert child.exitcode == 0


def train_on_rank(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    models = [torch.nn.parallel.DistributedDataParallel(model) for model in (network(), kcompile.compile(network()))]
    for model in models:
        for step in range(2):
            model(X * (rank + step + 1)).square().mean().backward()
    torch.testing.assert_close(*([parameter.grad for parameter in model.parameters()] for model in models))
    distributed.destroy_process_group()


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    multiprocessing.spawn(train_on_rank, (tmp_path / "store",), nprocs=2)
