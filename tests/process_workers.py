"""What the tests run in other processes. A spawned child must be able to import it by name."""

import copy
import faulthandler

import torch
import torch.distributed as distributed

import kcompile

PATIENCE = 200  # Seconds, after which a rank that hangs fails its test and says where it stood.
X = torch.linspace(-1, 1, 12).view(4, 3)


@kcompile.compile
def decorated(x):
    return (x * 2 + 1).relu()


def plain(x, gain=1.0):
    return x.sin() * gain if x.sum() > -1 else x


def halved(value):
    return value / 2


def total(values):
    result = 0.0
    for i in range(len(values)):
        result += values[i]
    return result


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))


def call_both(first, second):
    torch.set_num_threads(1)  # torch's own thread pool does not survive a fork
    torch.testing.assert_close((first(X), second(X)), (decorated.__wrapped__(X), plain(X)))


def train_on_rank(rank, store, functions, compiled):
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    call_both(*functions)
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    models = [torch.nn.parallel.DistributedDataParallel(model) for model in (network(), copy.deepcopy(compiled))]
    for model in models:
        for step in range(2):
            model(X * (rank + step + 1)).square().mean().backward()
    torch.testing.assert_close(*([parameter.grad for parameter in model.parameters()] for model in models))
    assert kcompile.compilations(models[1].module) == 1
    distributed.barrier()
    distributed.destroy_process_group()


def train_sharded_and_replicated(rank, store):
    """Each way of combining kcompile with DDP or FSDP2 ends with the weights that eager gives."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel

    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))

    def sharded(model):
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
        return model

    def trained(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            model(X[: 4 - step] * (rank + 1)).square().mean().backward()
            optimizer.step()
        return [item.full_tensor() if hasattr(item, "full_tensor") else item for item in model.parameters()]

    expected = trained(DistributedDataParallel(network()))
    for model in (
        DistributedDataParallel(kcompile.compile(network())),
        kcompile.compile(DistributedDataParallel(network())),
        kcompile.compile(sharded(network())),
        sharded(kcompile.compile(network())),
    ):
        torch.testing.assert_close(trained(model), expected)
        assert 1 <= kcompile.compilations(model if hasattr(model, "__wrapped__") else model.module) <= 3
    distributed.barrier()
    distributed.destroy_process_group()
