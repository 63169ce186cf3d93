"""Situations that users meet, many of them from public bug reports on peer tools, as checks against eager torch.

Each case takes the function that compiles. Most hold a generator `run(wrap)`. `agree` plays it twice from one seed,
with `wrap` as the identity and as the compiler, and compares everything that it yields.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import importlib.util
import io
import logging
import math
import os
import pathlib
import random
import resource
import signal
import sys
import tempfile
import threading
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Differs(AssertionError):
    """The compiled run gave something other than eager's, with no error."""


def frozen(value):
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if isinstance(value, dict):
        return [(key, frozen(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return [frozen(item) for item in value]
    return value


def compare(got, want, where, **tolerance):
    def differs():
        return Differs(" ".join(f"at {where}: expected {str(want)[:150]}, got {str(got)[:150]}".split()))

    if type(got) is not type(want):
        raise differs()
    if isinstance(want, (list, tuple)):
        if len(got) != len(want):
            raise differs()
        for i, (a, b) in enumerate(zip(got, want, strict=True)):
            compare(a, b, f"{where}.{i}", **tolerance)
    elif isinstance(want, (torch.Tensor, float)):
        try:
            torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
        except AssertionError as error:
            raise differs() from error
    elif got != want:
        raise differs()


def agree(run, compile, **tolerance):
    seen = []
    for wrap in (lambda f: f), compile:
        torch.manual_seed(0)
        seen.append([frozen(item) for item in run(wrap)])
    assert seen[0], "the case observes nothing"
    compare(seen[1], seen[0], "yield", **tolerance)


def is_kcompile(wrap):
    return getattr(wrap, "__module__", "").startswith("kcompile")


def loops(wrap):
    """kcompile's loop kernels and its `prange`; for any other tool, plain Python."""
    if is_kcompile(wrap):
        import kcompile

        return kcompile.kernel, kcompile.prange
    return (lambda f: f), range


def notation(wrap, text, plain):
    """`text` in kcompile's index notation; for any other tool, `plain`, which says the same in torch."""
    if is_kcompile(wrap):
        import kcompile

        return kcompile.indexed(text)
    return wrap(plain)


def grads(module):
    return [p.grad for p in module.parameters()]


# ---- Hooks ----


def case_late_forward_hook(compile):
    """A forward hook added after the first call runs, and stops when it is removed."""

    def run(wrap):
        net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
        fast, taps = wrap(net), []
        yield fast(torch.randn(5, 3))
        handle = net[1].register_forward_hook(lambda m, i, o: (taps.append(o.detach()), o * 0.5)[1])
        for _ in range(3):
            yield fast(torch.randn(5, 3)), taps
        handle.remove()
        yield fast(torch.randn(5, 3)), taps

    agree(run, compile)


def case_backward_hook_records(compile):
    """A module's backward hook that records gradients does so on every backward pass."""

    def run(wrap):
        net, seen = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), []
        net[1].register_full_backward_hook(lambda m, gi, go: seen.append(go[0].norm()))
        fast = wrap(net)
        for _ in range(3):
            fast(torch.randn(5, 3)).square().sum().backward()
            yield len(seen), seen, grads(net)

    agree(run, compile)


def case_intermediate_hook(compile):
    """A hook on an inner tensor rescales its gradient by the factor that holds at each backward pass."""

    def run(wrap):
        knob = {"gain": 1.0}

        def model(x):
            hidden = x.tanh()
            hidden.register_hook(lambda g: g * knob["gain"])
            return hidden.square().sum()

        fast = wrap(model)
        for gain in 1.0, 0.25, -2.0, 4.0:
            knob["gain"] = gain
            x = torch.randn(4, requires_grad=True)
            fast(x).backward()
            yield x.grad

    agree(run, compile)


def case_retain_grad_inside(compile):
    """An activation that the module keeps, with retain_grad, has its gradient after backward."""

    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(3, 4), nn.Linear(4, 1)

        def forward(self, x):
            self.features = self.body(x).relu()
            self.features.retain_grad()
            return self.head(self.features)

    def run(wrap):
        net = Probe()
        wrap(net)(torch.randn(2, 3)).sum().backward()
        yield net.features.grad

    agree(run, compile)


def case_gradient_between_outputs(compile):
    """The gradient that reaches a returned feature map includes what comes through the other result."""

    def run(wrap):
        def model(x, w):
            features = (x @ w).tanh()
            return features, features.square().sum(1)

        features, score = wrap(model)(torch.randn(4, 3), torch.randn(3, 2, requires_grad=True))
        yield torch.autograd.grad(score.sum() + 0.1 * features.abs().sum(), features)

    agree(run, compile)


# ---- Autograd ----


def case_checkpoint_inside_dropout(compile):
    """A checkpointed block with dropout uses one mask in both passes."""

    def run(wrap):
        block = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.4), nn.Linear(8, 4))
        for reentrant in False, True:
            fast = wrap(lambda x, r=reentrant: checkpoint(block, x, use_reentrant=r).square().sum())
            for _ in range(2):
                x = torch.randn(3, 4, requires_grad=True)
                loss = fast(x)
                loss.backward()
                yield loss, x.grad, grads(block), torch.rand(1)

    agree(run, compile)


def case_function_same_tensor_twice(compile):
    """A custom Function that gets one tensor twice, and works in place, sums both gradients."""

    class Blend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u, v):
            ctx.save_for_backward(u, v)
            out = u.sin()
            out *= v
            return out

        @staticmethod
        def backward(ctx, g):
            u, v = ctx.saved_tensors
            return g * v * u.cos(), 3 * g * u.sin()

    def run(wrap):
        fast = wrap(lambda u, v: Blend.apply(u, v).sum())
        p, q = torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)
        for pair in (p, q), (p, p), (q, p):
            yield torch.autograd.grad(fast(*pair), (p, q), allow_unused=True)

    agree(run, compile)


def case_function_under_func_grad(compile):
    """torch.func.grad uses a straight-through estimator's own backward."""

    class Snap(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(v):
            return v.round()

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, g):
            return g

    def run(wrap):
        def loss(v):
            return (Snap.apply(v) * v).sum()

        v = torch.randn(3, 5) * 3
        yield wrap(torch.func.grad(loss))(v), torch.func.grad(wrap(loss))(v)
        yield wrap(torch.vmap(torch.func.grad(loss)))(v)

    agree(run, compile)


def case_detached_then_attached(compile):
    """A critic run on a detached sample, then on the live one, trains the generator only the second time."""

    def run(wrap):
        maker, critic = nn.Linear(2, 3), nn.Sequential(nn.Linear(3, 3), nn.Softplus(), nn.Linear(3, 1))
        make, judge = wrap(maker), wrap(critic)
        sample = make(torch.randn(4, 2))
        judge(sample.detach()).sum().backward()
        yield grads(maker), grads(critic)
        judge(sample).sum().backward()
        yield grads(maker), grads(critic)

    agree(run, compile)


def case_two_losses_two_backwards(compile):
    """Two losses that share no computation can each have their own backward()."""

    def run(wrap):
        actor, critic = nn.Linear(3, 2), nn.Linear(3, 1)
        losses = wrap(lambda x: (actor(x).tanh().mean(), critic(x).square().mean()))
        first, second = losses(torch.randn(5, 3))
        first.backward()
        yield grads(actor), grads(critic)
        second.backward()
        yield grads(actor), grads(critic)

    agree(run, compile)


def case_unused_head_not_decayed(compile):
    """A head whose result the loss ignores gets no gradient, so AdamW leaves it alone."""

    def run(wrap):
        heads = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])
        optimizer = torch.optim.AdamW(heads.parameters(), lr=0.1, weight_decay=0.5)
        fast = wrap(lambda x: [head(x).square().mean() for head in heads])
        for task in 0, 1, 0:
            optimizer.zero_grad()
            fast(torch.randn(4, 3))[task].backward()
            optimizer.step()
            yield grads(heads), heads.state_dict()

    agree(run, compile)


def case_leaf_made_inside(compile):
    """A tensor that the function turns into a leaf and returns collects a gradient."""

    def run(wrap):
        def split_stage(x):
            boundary = x.cos().detach().requires_grad_()
            return boundary, (boundary * x).sum()

        boundary, loss = wrap(split_stage)(torch.randn(4))
        yield boundary.requires_grad, boundary.is_leaf, loss.requires_grad
        loss.backward()
        yield boundary.grad

    agree(run, compile)


def case_forces_from_positions(compile):
    """A potential that switches on gradients for its positions gives forces that can be trained on."""

    def run(wrap):
        net = nn.Sequential(nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 1))

        def potential(batch):
            batch["pos"].requires_grad_(True)
            i, j = batch["pairs"]
            energy = net((batch["pos"][i] - batch["pos"][j]).norm(dim=1, keepdim=True)).sum()
            return energy, -torch.autograd.grad(energy, batch["pos"], create_graph=True)[0]

        fast = wrap(potential)
        for atoms in 4, 6, 5:
            batch = {"pos": torch.randn(atoms, 3), "pairs": torch.triu_indices(atoms, atoms, 1)}
            energy, forces = fast(batch)
            (energy + forces.square().sum()).backward()
            yield forces, grads(net), batch["pos"].requires_grad, batch["pos"].grad

    agree(run, compile, rtol=1e-4, atol=1e-4)


def case_data_assignment(compile):
    """Assigning to .data rebinds the parameter, and a view taken before keeps the old values."""

    def run(wrap):
        weight = nn.Parameter(torch.randn(2, 3))
        before = weight.detach()

        def project():
            weight.data = F.normalize(weight.data, dim=1)

        wrap(project)()
        yield weight, before

    agree(run, compile)


# ---- Modules and optimizers ----


def case_parametrized_weights(compile):
    """Weight norm, spectral norm and pruning train, and update their state, as in eager."""
    from torch.nn.utils import parametrizations, prune

    def run(wrap):
        net = nn.Sequential(
            parametrizations.weight_norm(nn.Linear(4, 4)),
            parametrizations.spectral_norm(nn.Linear(4, 4)),
            prune.l1_unstructured(nn.Linear(4, 2), "weight", 0.5),
        )
        fast, optimizer = wrap(net), torch.optim.SGD(net.parameters(), lr=0.1)
        for training in True, True, False, True:
            net.train(training)
            optimizer.zero_grad()
            fast(torch.randn(3, 4)).square().sum().backward()
            optimizer.step()
            yield net.state_dict(), net[2].weight

    agree(run, compile)


def case_whole_training_step(compile):
    """Forward, backward, clipping, the optimizer and the scheduler can be one compiled step."""

    def run(wrap):
        net = nn.Linear(3, 2)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

        def step(x):
            optimizer.zero_grad()
            loss = net(x).square().sum()
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            return loss.detach()

        fast = wrap(step)
        for _ in range(7):
            yield fast(torch.randn(4, 3)), net.state_dict(), grads(net), schedule.get_last_lr()

    agree(run, compile)


def case_attribute_through_wrapper(compile):
    """Attributes set on the compiled module reach forward, and those that forward sets can be read on it."""

    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature, self.calls, self.lin = 1.0, 0, nn.Linear(3, 3)

        def forward(self, x):
            self.calls += 1
            return self.lin(x) / self.temperature

        def cool(self):
            self.temperature /= 2

    def run(wrap):
        fast, x = wrap(Tempered()), torch.randn(2, 3)
        yield fast(x)
        fast.temperature = 4.0
        yield fast(x), fast.calls
        fast.cool()
        fast.lin = nn.Identity()
        yield fast(x), fast.calls, fast.temperature, list(fast.parameters())

    agree(run, compile)


def case_copies_are_independent(compile):
    """A deep copy or a saved copy of a compiled module, or of one with a compiled forward, has its own weights."""

    def run(wrap):
        whole, patched, x = wrap(nn.Linear(3, 2)), nn.Linear(3, 2), torch.randn(2, 3)
        patched.forward = wrap(patched.forward)
        for net in whole, patched:
            net(x)
            twin, file = copy.deepcopy(net), io.BytesIO()
            torch.save(net, file)
            loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            nn.init.zeros_(net.weight)
            yield net(x), twin(x), loaded(x)

    agree(run, compile)


def case_validate_then_train(compile):
    """A validation pass under inference_mode does not spoil later training."""

    def run(wrap):
        net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        fast = wrap(lambda x: net(x) * torch.tensor([1.0, 2.0, 3.0, 4.0]))
        for _ in range(2):
            net.eval()
            with torch.inference_mode():
                y = fast(torch.randn(5, 3))
            yield y, y.is_inference()
            net.train()
            fast(torch.randn(5, 3)).square().sum().backward()
            yield grads(net), net.state_dict()

    agree(run, compile, rtol=1e-3, atol=1e-3)


def case_ddp_inside_function(compile):
    """Gradients still go through DDP's reducer when the DDP wrapper is called in the compiled function."""
    import torch.distributed as dist

    def halve(state, bucket):
        done = torch.futures.Future()
        done.set_result(bucket.buffer() / 2)
        return done

    def run(wrap):
        model = nn.parallel.DistributedDataParallel(nn.Linear(3, 2))
        model.register_comm_hook(None, halve)
        loss = wrap(lambda x: model(x).square().sum())
        for _ in range(3):
            model.zero_grad()
            loss(torch.randn(4, 3)).backward()
            yield grads(model)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=0, world_size=1)
        try:
            agree(run, compile)
        finally:
            dist.destroy_process_group()


def case_pyg_sampled_batches(compile):
    """Graph attention and cached convolution layers take batches of changing size, down to no edges."""
    from torch_geometric.data import Data
    from torch_geometric.nn import GATv2Conv, SAGEConv, global_mean_pool

    def run(wrap):
        layers = nn.ModuleList([GATv2Conv(4, 3, heads=2), SAGEConv(6, 2, aggr="max")])

        def model(data):
            h = layers[0](data.x, data.edge_index).tanh()
            return global_mean_pool(layers[1](h, data.edge_index), data.batch)

        fast = wrap(model)
        for nodes, edges in (6, 12), (9, 20), (5, 1), (4, 0), (1, 1):
            data = Data(torch.randn(nodes, 4), torch.randint(nodes, (2, edges)), batch=torch.arange(nodes) // 3)
            y = fast(data)
            y.square().sum().backward()
            yield y, grads(layers)

    agree(run, compile, rtol=1e-4, atol=1e-4)


# ---- Python state ----


def case_environment_flag(compile):
    """A switch read from the environment is read again on each call."""

    def run(wrap):
        fast = wrap(lambda x: x.relu() if os.getenv("CASES_ACTIVATION", "relu") == "relu" else x.tanh())
        x = torch.randn(4)
        try:
            yield fast(x)
            os.environ["CASES_ACTIVATION"] = "tanh"
            yield fast(x)
        finally:
            os.environ.pop("CASES_ACTIVATION", None)

    agree(run, compile)


def case_cached_helper(compile):
    """A helper under lru_cache that builds a mask serves every size, and still works in eager afterwards."""

    def run(wrap):
        @functools.lru_cache
        def causal(n):
            return torch.ones(n, n).tril()

        fast = wrap(lambda x: causal(len(x)) @ x)
        for n in 3, 3, 4, 3:
            yield fast(torch.randn(n))
        yield causal(3) + 1

    agree(run, compile)


def case_recency_order(compile):
    """Reordering an OrderedDict and pushing on a bounded deque happen on every call."""

    def run(wrap):
        store = collections.OrderedDict((name, torch.randn(2)) for name in "pqr")
        window = collections.deque(maxlen=2)

        def fetch(name, x):
            store.move_to_end(name)
            window.append(x * store[name])
            return sum(window)

        fast = wrap(fetch)
        for name in "pqpprq":
            yield fast(name, torch.randn(2)), list(store), window

    agree(run, compile)


def case_object_identity(compile):
    """Two state objects are told apart from one object that is passed twice."""

    def run(wrap):
        class Account:
            def __init__(self):
                self.total, self.moves = torch.zeros(2), 0

        def transfer(giver, taker, amount):
            giver.total, giver.moves = giver.total - amount, giver.moves + 1
            taker.total, taker.moves = taker.total + 2 * amount, taker.moves + 1
            return giver.total * (3 if giver is taker else 1)

        fast, a, b = wrap(transfer), Account(), Account()
        for pair in (a, b), (a, a), (b, a), (b, b), (a, b):
            yield fast(*pair, torch.randn(2)), vars(a), vars(b)

    agree(run, compile)


def case_record_outputs(compile):
    """A returned record that is a dataclass and a mapping keeps its class, and runs __post_init__ once."""

    @dataclasses.dataclass
    class Output(collections.OrderedDict):
        logits: torch.Tensor

        def __post_init__(self):
            self.logits = self.logits - self.logits.logsumexp(-1) + 1
            self["logits"] = self.logits

    def run(wrap):
        fast = wrap(lambda x: Output(x * 2))
        for _ in range(2):
            output = fast(torch.randn(4))
            yield type(output), output.logits, dict(output), output["logits"] is output.logits

    agree(run, compile)


def case_default_dtype(compile):
    """New tensors follow the default dtype, whether it is set between calls or for a while inside one."""

    @contextlib.contextmanager
    def precision(dtype):
        old = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(old)

    def run(wrap):
        def ramp(n):
            with precision(torch.float64):
                fine = n / 3
            return fine, n / 3, torch.linspace(0, 1, 3)

        fast, n = wrap(ramp), torch.arange(4)
        yield fast(n)
        with precision(torch.float64):
            yield fast(n)
        yield fast(n), torch.get_default_dtype()

    agree(run, compile, rtol=1e-7, atol=0)


def case_seeded_island(compile):
    """Seeding inside fork_rng gives the same noise each call, and the outer stream goes on."""

    def run(wrap):
        def noisy(x, seed):
            before = torch.rand(2)
            with torch.random.fork_rng():
                torch.manual_seed(seed)
                fixed = torch.randn_like(x)
            return before, x + fixed, torch.rand(2)

        fast = wrap(noisy)
        for seed in 5, 5, 6, 7:
            yield fast(torch.ones(3), seed), torch.rand(1)

    agree(run, compile)


def case_try_falls_back(compile):
    """A try around a factorisation that fails on some data takes its except arm."""

    def run(wrap):
        def factor(a):
            try:
                return torch.linalg.cholesky(a)
            except RuntimeError:
                return torch.linalg.cholesky(a + 2 * torch.eye(2))

        fast = wrap(factor)
        yield fast(torch.eye(2)), fast(-torch.eye(2))

    agree(run, compile)


# ---- Numbers, sizes and layouts ----


def case_rounded_sizes(compile):
    """Python arithmetic on a size that changes gives Python's answers."""

    def run(wrap):
        def buckets(x):
            n = len(x)
            return x.sum() * round(n, -1), round(n / 2), -n // 4, float(n % 2 == 0), math.ceil(n * 0.1), n**-1

        fast = wrap(buckets)
        for n in 12, 15, 25, 30, 37, 1, 5:
            yield fast(torch.ones(n))

    agree(run, compile)


def case_numpy_numbers(compile):
    """NumPy scalars as arguments, and NumPy maths on changing sizes and numbers, work as in eager."""

    def run(wrap):
        def attend(x, rate, k):
            return x[: int(np.ceil(len(x) / 2))] / np.sqrt(len(x)) * np.exp(-rate) + k

        fast = wrap(attend)
        for n, rate, k in (4, 0.5, np.int64(1)), (6, 0.25, np.int64(2)), (9, np.float32(2), np.int32(3)), (3, 0.1, 4):
            yield fast(torch.randn(n), rate, k)

    agree(run, compile)


def case_conjugate_views(compile):
    """Lazily conjugated arguments and results give eager's values and gradients."""

    def run(wrap):
        fast = wrap(lambda z, w: ((z.conj() * w).imag.sum() + (z.mH @ w).abs().sum(), z.conj()))
        for prepare in (lambda t: t), torch.conj, (lambda t: t.mH):
            z, w = (torch.randn(3, 3, dtype=torch.complex64, requires_grad=True) for _ in "zw")
            loss, mirrored = fast(prepare(z), w)
            (loss + mirrored.imag.sum()).backward()
            yield loss, mirrored, z.grad, w.grad

    agree(run, compile)


def case_channels_last_results(compile):
    """Padding, resizing and pooling keep a channels-last image channels-last."""

    def run(wrap):
        def variants(x):
            padded = [F.pad(x, (2, 1, 0, 1), mode) for mode in ("reflect", "replicate", "constant", "circular")]
            return *padded, F.interpolate(x, scale_factor=2.0), F.avg_pool2d(x, 2), x.roll(1, 2), x // 0.5

        fast = wrap(variants)
        for side in 4, 6:
            x = torch.randn(2, 3, side, 6).contiguous(memory_format=torch.channels_last)
            yield [(y, str(y.stride())) for y in fast(x)]

    agree(run, compile)


# ---- Loop kernels and index notation ----


def case_conditional_reductions(compile):
    """A parallel loop may add to a total twice, once under a test, and subtract with a plain assignment."""

    def run(wrap):
        kernel, prange = loops(wrap)

        def tally(v):
            score, debt = 3, 100
            for i in prange(len(v)):
                score += 1
                if v[i] > 2:
                    score += v[i]
                debt = debt - v[i]
            return score, debt

        for n in 0, 1, 7, 5000:
            yield [int(total) for total in kernel(tally)(torch.randint(6, (n,)))]

    agree(run, compile)


def case_running_counter(compile):
    """A plain loop that hands out labels from a counter, backwards, does so in order."""

    def run(wrap):
        kernel, _ = loops(wrap)

        def label(v, step):
            fresh = 100
            for i in range(len(v) - 1, -1, step):
                if v[i] == 0:
                    v[i] = fresh
                    fresh += 1
            return fresh

        fast = kernel(label)
        for n, step in (9, -1), (4000, -1), (50, -3), (0, -2), (5, 1):
            v = torch.randint(3, (n,))
            yield int(fast(v, step)), v

    agree(run, compile)


def case_byte_differences(compile):
    """Differences of bytes that are turned into ints first do not wrap."""

    def run(wrap):
        kernel, _ = loops(wrap)

        def distance(a, b):
            total = 0
            for i in range(len(a)):
                total += abs(int(a[i]) - int(b[i])) * 2**24
            return total

        yield int(kernel(distance)(*torch.randint(256, (2, 300), dtype=torch.uint8)))

    agree(run, compile)


def case_notation_reads_its_target(compile):
    """Index notation that writes the array it reads uses the old values, as a slice assignment does."""

    def run(wrap):
        def plain(u):
            u[1:] = u[:-1] + u[1:]

        u = torch.randn(5000)
        notation(wrap, "u[i] = u[i-1] + u[i]", plain)(u=u)
        yield u

    agree(run, compile)


# ---- Hooks, autograd and Python state again ----


def case_backward_hook_records_2(compile):
    """A print in a gradient hook shows on every backward pass."""

    def run(wrap):
        def model(x):
            hidden = x.sigmoid()
            hidden.register_hook(lambda g: print("largest gradient", g.max()))
            return hidden.sum()

        fast, shown = wrap(model), io.StringIO()
        with contextlib.redirect_stdout(shown):
            for _ in range(2):
                fast(torch.randn(3, requires_grad=True)).backward()
        yield shown.getvalue()

    agree(run, compile)


def case_backward_hook_records_3(compile):
    """A gradient hook can test for NaN, and return a replacement only then."""

    def scrub(g):
        if g.isnan().any():
            return g.nan_to_num()

    def run(wrap):
        def model(x):
            hidden = x - 1
            hidden.register_hook(scrub)
            return hidden.sqrt().sum()

        fast = wrap(model)
        for values in [2.0, 5.0], [0.0, 5.0]:
            x = torch.tensor(values, requires_grad=True)
            fast(x).backward()
            yield x.grad

    agree(run, compile)


def case_unused_head_not_decayed_2(compile):
    """An expert that a branch on data skips gets no gradient, so AdamW leaves it alone."""

    def run(wrap):
        experts = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
        optimizer = torch.optim.AdamW(experts.parameters(), lr=0.1, weight_decay=0.5)

        def route(x):
            if x.mean() > 0:
                return experts[0](x).sum()
            return experts[1](x).sum()

        fast = wrap(route)
        for sign in 1, -1, 1:
            optimizer.zero_grad()
            fast(sign * torch.rand(2)).backward()
            optimizer.step()
            yield experts.state_dict()

    agree(run, compile)


def case_parameter_made_in_forward(compile):
    """A layer that forward builds on its first call can be trained afterwards."""

    class Adapter(nn.Module):
        def forward(self, x):
            if not hasattr(self, "project"):
                self.project = nn.Linear(x.shape[-1], 2)
            return self.project(x)

    def run(wrap):
        net = Adapter()
        fast = wrap(net)
        for _ in range(3):
            fast(torch.randn(4, 3)).square().sum().backward()
            yield grads(net)

    agree(run, compile)


def case_backward_writes_state(compile):
    """A custom backward that stores the largest gradient in a tensor does store it."""

    class Watch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v, peak):
            ctx.peak = peak
            return v.clone()

        @staticmethod
        def backward(ctx, g):
            ctx.peak.copy_(g.abs().max())
            return g, None

    def run(wrap):
        fast, peak = wrap(lambda v, peak: Watch.apply(v, peak).square().sum()), torch.zeros(())
        for _ in range(2):
            v = torch.randn(4, requires_grad=True)
            fast(v, peak).backward()
            yield v.grad, peak

    agree(run, compile)


def case_backward_reads_state(compile):
    """A custom backward uses the setting that holds when backward runs, not when forward did."""

    def run(wrap):
        rule = {"guided": False}

        class Rectify(torch.autograd.Function):
            @staticmethod
            def forward(ctx, v):
                ctx.save_for_backward(v)
                return v.relu()

            @staticmethod
            def backward(ctx, g):
                return (g.relu() if rule["guided"] else g) * (ctx.saved_tensors[0] > 0)

        v = torch.rand(6, requires_grad=True)
        score = wrap(lambda v: Rectify.apply(v) @ torch.linspace(-1, 1, 6))(v)
        for rule["guided"] in False, True:
            yield torch.autograd.grad(score, v, retain_graph=True)

    agree(run, compile)


def case_backward_reads_state_2(compile):
    """A backward hook can multiply the gradient by a mask that the forward pass never reads."""

    def run(wrap):
        net, mask = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)), torch.tensor([1.0, 0.0, 1.0])
        net[1].register_full_backward_hook(lambda m, gi, go: (gi[0] * mask,))
        wrap(net)(torch.randn(4, 3)).sum().backward()
        yield grads(net)

    agree(run, compile)


def case_hook_on_input(compile):
    """A hook that forward puts on a parameter, once, stays there for later steps."""

    class FrozenRow(nn.Embedding):
        hooked = False

        def forward(self, tokens):
            if not self.hooked:
                self.weight.register_hook(lambda g: g.index_fill(0, torch.tensor([0]), 0))
                self.hooked = True
            return super().forward(tokens)

    def run(wrap):
        net = FrozenRow(3, 2)
        fast = wrap(net)
        for _ in range(3):
            net.zero_grad()
            fast(torch.tensor([0, 1])).sum().backward()
            yield net.weight.grad

    agree(run, compile)


def case_bool_from_sizes(compile):
    """A comparison of a changing size is a real bool, so `is False` holds for it."""

    def run(wrap):
        def pool(x):
            single = len(x) == 1
            return x.std(0) if single is False else x[0]

        fast = wrap(pool)
        for rows in 3, 4, 5, 1:
            yield fast(torch.randn(rows, 2))

    agree(run, compile)


def case_scripted_submodule(compile):
    """A TorchScript module with weights can be called from a compiled function."""

    def run(wrap):
        radial = torch.jit.script(nn.Sequential(nn.Linear(2, 3), nn.SiLU()))
        y = wrap(lambda x: radial(x).sum(1))(torch.randn(4, 2))
        y.sum().backward()
        yield y, grads(radial)

    agree(run, compile)


def case_scripted_submodule_2(compile):
    """eval() reaches a TorchScript layer inside a compiled model."""

    def run(wrap):
        net = nn.Sequential(nn.Linear(4, 8), torch.jit.script(nn.Dropout(0.5)))
        fast, x = wrap(lambda x: net[1](x) + 1), torch.ones(8)
        yield fast(x)
        net.eval()
        yield fast(x)

    agree(run, compile)


def case_function_mode(compile):
    """A TorchFunctionMode around a later call changes what the ops do, as in eager."""

    class NoActivation(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return args[0] if func is torch.relu else func(*args, **(kwargs or {}))

    def run(wrap):
        fast, x = wrap(lambda x: torch.relu(x) + 1), torch.randn(5)
        yield fast(x)
        with NoActivation():
            y = fast(x)
        yield y, fast(x)

    agree(run, compile)


def case_cache_keyed_on_version(compile):
    """A derived weight that is cached by the version counter is rebuilt after an update in place."""

    def run(wrap):
        weight, cache = torch.randn(3), {"version": None}

        def apply(x):
            if cache["version"] != weight._version:
                cache.update(version=weight._version, unit=weight / weight.norm())
            return x * cache["unit"]

        fast = wrap(apply)
        for step in range(5):
            yield fast(torch.ones(3))
            if step % 2:
                weight.add_(1)

    agree(run, compile)


def case_numpy_written_in_place(compile):
    """Adding in place to torch.from_numpy of an outer array changes the array."""

    def run(wrap):
        totals = np.zeros(3, dtype=np.float32)
        fast = wrap(lambda x: torch.from_numpy(totals).add_(x).sum())
        for _ in range(3):
            yield fast(torch.rand(3)), totals

    agree(run, compile)


def case_tuple_attributes(compile):
    """An attribute that is put on a returned named tuple is there afterwards."""

    class Span(collections.namedtuple("Span", "low high")):
        pass

    def run(wrap):
        def extent(x):
            span = Span(x.min(), x.max())
            span.width = span.high - span.low
            return span

        span = wrap(extent)(torch.randn(4))
        yield type(span), tuple(span), getattr(span, "width", "missing")

    agree(run, compile)


def case_ddp_inside_function_2(compile):
    """A model that is wrapped in DDP first and compiled second trains for more than one step."""
    import torch.distributed as dist

    def run(wrap):
        net = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        fast = wrap(nn.parallel.DistributedDataParallel(net))
        for _ in range(3):
            fast(torch.randn(3, 2)).sum().backward()
            yield grads(net)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=0, world_size=1)
        try:
            agree(run, compile)
        finally:
            dist.destroy_process_group()


# ---- Strain ----


def in_child(body, cpu_seconds=30):
    """Asserts that body() returns in a child, within this much CPU time."""
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        torch.set_num_threads(1)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds + 1))
        try:
            body()
        except BaseException as error:
            print(f"  in child: {type(error).__name__}: {str(error)[:150]}", flush=True)
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code == 0, signal.Signals(-code).name if code < 0 else "the child raised"


def edited_after_import(compile, source, old, new):
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "edited.py")
        path.write_text(source)
        spec = importlib.util.spec_from_file_location("edited", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        path.write_text(source.replace(old, new))
        x = torch.ones(5)
        got, want = compile(module.f)(x), module.f(x)
        assert torch.equal(got, want), f"{got} for {want}"


# ---- Edited files, errors and other threads ----


def case_edited_source_keyword(compile):
    edited_after_import(
        compile, "def f(x):\n    if x.sum() > 0:\n        x = x.clamp(min=3)\n    return x\n", "min", "max"
    )


def case_edited_source_is_none(compile):
    edited_after_import(
        compile, "def f(x, b=None):\n    if b is None:\n        x = x + 1\n    return x\n", "is None", "is not None"
    )


def case_version_not_bumped_after_error(compile):
    """x is changed, then the call raises. Autograd must notice, or the gradient uses the new values."""

    def f(x, i):
        x.add_(1)
        return x[i]

    w, x = torch.zeros(4, requires_grad=True), torch.ones(4)
    loss = (w * x).sum()
    try:
        compile(f)(x, torch.tensor([0, 1, 9]))
    except IndexError:
        pass
    try:
        loss.backward()
    except RuntimeError:
        return
    assert w.grad.tolist() == [1.0] * 4, w.grad


def case_eager_thread_sees_nan_while_compiling(compile):
    """A module stays usable in eager while another thread compiles it."""

    class Scale(torch.nn.Module):
        scale = None

        def forward(self, x):
            return x * self.scale

    for _ in range(5):
        module, x, seen, stop = Scale(), torch.ones(2), set(), threading.Event()
        module.scale = 2.0
        compiled = compile(module)
        compiled(x)
        module.scale = 3.0

        def side(module=module, x=x, seen=seen, stop=stop):
            while not stop.wait(0.0002):
                seen.add(str(module(x).tolist()))

        (thread := threading.Thread(target=side)).start()
        compiled(x)
        stop.set()
        thread.join()
        assert seen <= {"[3.0, 3.0]"}, seen


# ---- Crashes ----


def case_zero_tensor_segfaults(compile):
    def body():
        x = torch.randn(4, requires_grad=True)
        (gradient,) = torch.autograd.grad(x.sgn().sum(), x)  # a ZeroTensor: its data pointer is null
        assert compile(lambda t: t * 2 + 1)(gradient).tolist() == [1.0] * 4

    in_child(body)


def case_interrupt_while_compiling(compile):
    """Ctrl-C while compiling is a KeyboardInterrupt, and torch works afterwards."""

    def body():
        layer, x, r = torch.nn.Linear(4, 4), torch.ones(2, 4), random.Random(0)
        began = time.perf_counter()
        compile(lambda x: layer(x).relu() * 3)(x)
        if time.perf_counter() - began < 0.005 or compile(layer) is layer:
            return  # nothing was compiled
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for _ in range(300):
            timer = threading.Timer(r.uniform(0.001, 0.02), os.kill, (os.getpid(), signal.SIGINT))
            try:
                timer.start()
                compile(lambda x: layer(x).relu() * 2)(x)
                time.sleep(5)
            except KeyboardInterrupt:
                timer.join()
            assert type(layer(x)) is torch.Tensor

    sys.setswitchinterval(1e-4)
    try:
        in_child(body, 60)
    finally:
        sys.setswitchinterval(5e-3)


def case_freed_storage_segfaults(compile):
    """As FSDP leaves a parameter. Eager refuses this op, though it too crashes in others."""

    def body():
        f, x = compile(lambda x: x[1:] * 2), torch.ones(1 << 20)
        f(x)
        x.untyped_storage().resize_(0)
        try:
            f(x)
        except RuntimeError:
            return
        raise AssertionError("read freed memory")

    in_child(body)


# ---- Hangs and cliffs ----


def case_endless_scalar_loop_ignores_interrupt(compile):
    """Uses kcompile.elementwise, unless `compile` is the identity."""

    def steps(n):
        k = 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            k += 1
        return k

    def body():
        import kcompile

        f = steps if compile(steps) is steps else kcompile.elementwise(steps)
        f(torch.tensor([3]))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            f(torch.tensor([0]))
        except KeyboardInterrupt:
            pass

    in_child(body, 3)


def case_unread_string_in_batch_hits_limit(compile):
    f = compile(lambda batch: batch["x"] * 2)
    for k in range(130):
        f({"x": torch.ones(3), "path": f"sample{k}.png"})


# ---- Writes through an index ----


def case_mask_assigned_through_itself(compile):
    def f(mask):
        mask[mask] = False

    compile(f)(mask := torch.tensor([True, False, True]))
    assert not mask.any()


# ---- Other threads, and reads that are easy to miss ----


def case_other_threads_counter(compile):
    """A counter that the function never mentions is left alone."""

    class Server:
        gain, served = 2.0, 0

        def answer(self, x):
            return (x * self.gain).sin()

    server, stop = Server(), threading.Event()
    server.served = 0

    def count():
        while not stop.wait(0.001):
            server.served += 1

    (thread := threading.Thread(target=count)).start()
    try:
        (f := compile(server.answer))(torch.ones(3))
    finally:
        stop.set()
        thread.join()
    server.served = 1000
    f(torch.ones(3))
    assert server.served == 1000, f"the call set the counter to {server.served}"


def follows(compile, make):
    def run(wrap):
        f, change = make()
        f = wrap(f)
        yield f(torch.ones(3))
        change()
        yield f(torch.ones(3))

    agree(run, compile)


def case_reads_event(compile):
    def make():
        event = threading.Event()
        return (lambda x: x * 2 if event.is_set() else x + 0), event.set

    follows(compile, make)


def case_reads_logger_level(compile):
    def make():
        logger = logging.Logger("quiet", logging.WARNING)
        return (lambda x: x * 2 if logger.getEffectiveLevel() < 20 else x + 0), lambda: logger.setLevel(10)

    follows(compile, make)


# ---- Other people's code ----


def few_compilations(compile, fn, arguments):
    f = compile(fn)
    for args in arguments:
        compare(f(*args), fn(*args), "result")
    if is_kcompile(compile):
        import kcompile

        assert kcompile.compilations(f) <= 3, f"{kcompile.compilations(f)} compilations"


def case_pooled_batches(compile):
    """PyG fills caches on its first use in a process."""
    from torch_geometric.data import Data
    from torch_geometric.nn import global_add_pool

    batches = [(Data(x=torch.randn(n, 8), batch=torch.arange(n) % 3),) for n in range(10, 20)]
    few_compilations(compile, lambda data: global_add_pool(data.x, data.batch), batches)


def case_scripted_function_sizes(compile):
    @torch.jit.script
    def shifted(x):
        return x + torch.ones(x.shape[0], 1)

    few_compilations(compile, lambda x: shifted(x), [(torch.randn(n, 3),) for n in range(5, 15)])


def case_tuple_without_length(compile):
    class Irrep(tuple):
        def __len__(self):
            raise NotImplementedError

    layer = nn.Identity()
    layer.irrep = Irrep((3, -1))
    few_compilations(compile, lambda x: layer(x) * layer.irrep[0], [(torch.ones(2),)])


def case_custom_op_without_fake(compile):
    """A neighbour search from an extension, whose result's length comes from the data."""
    library = torch.library.Library("situations", "FRAGMENT")
    library.define("pairs(Tensor x, float r) -> Tensor")
    library.impl("pairs", lambda x, r: (torch.cdist(x, x) < r).nonzero().t().contiguous(), "CPU")

    def energy(x):
        i, j = torch.ops.situations.pairs(x.detach(), 1.0)
        return (x[i] - x[j]).square().sum()

    few_compilations(compile, energy, [(torch.randn(n, 3),) for n in range(20, 28)])


def case_disabled_helper(compile):
    @torch.compiler.disable
    def pairs(x):
        points = x.detach().numpy()
        return torch.from_numpy(np.argwhere(np.abs(points[:, None] - points).sum(-1) < 2)).t()

    def energy(x):
        i, j = pairs(x)
        return (x[i] - x[j]).square().sum()

    few_compilations(compile, energy, [(torch.randn(n, 3),) for n in range(20, 28)])


def case_sparse_embedding_gradient(compile):
    def run(wrap):
        table = nn.Embedding(50, 4, sparse=True)
        f, optimizer = wrap(lambda ids: table(ids).tanh().sum()), torch.optim.SparseAdam(table.parameters(), 0.1)
        for n in (5, 9, 7):
            optimizer.zero_grad()
            f(torch.randint(50, (n,))).backward()
            optimizer.step()
            yield table.weight.grad.layout, table.weight

    agree(run, compile)


def recurrent(compile, make):
    def run(wrap):
        net = make()
        wrap(net)(torch.randn(256, 2, 8))[0].square().mean().backward()
        yield grads(net)

    agree(run, compile, rtol=1e-3, atol=1e-5)


def case_long_lstm(compile):
    recurrent(compile, lambda: nn.LSTM(8, 8, 4, bidirectional=True))
