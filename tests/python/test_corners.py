"""Python's rarer corners, where a trace could go stale or lose an effect: each program yields what eager yields."""

import array
import collections
import contextlib
import enum
import functools
import io
import itertools
import logging
import math
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import scipy.stats as st
import torch
import torch.nn.functional as F
from situations import agree
from torch import nn

import kcompile


def like_eager(**options):
    return lambda run: lambda: agree(run, functools.partial(kcompile.compile, **options))


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


@torch.compiler.disable
def doubled_in_eager(x):
    return x * 2


@like_eager(fallback=True)
def test_scipy_rvs(wrap):
    np.random.seed(0)
    f = wrap(lambda x: x * float(st.norm.rvs()))
    for _ in range(2):
        yield f(torch.ones(2))


@like_eager()
def test_numpy_float_type(wrap):
    f = wrap(lambda x, s: (x * s, isinstance(s, np.floating), type(s).__name__, s * 2))
    for s in (1.5, 2.5, 3.5):
        yield f(torch.ones(2), np.float64(s))


@like_eager()
def test_numpy_int_passthrough(wrap):
    f = wrap(lambda x, s: x * 2 if isinstance(s, int) else x * 3)
    for s in (2, 3, 4):
        yield f(torch.ones(2), np.int64(s))


@like_eager()
def test_view_argument(wrap):
    d = {"a": 1.0}
    v = d.values()
    f = wrap(lambda x: x * sum(v))
    yield f(torch.ones(2))
    d["a"] = 5.0
    yield f(torch.ones(2))
    d["b"] = 5.0
    yield f(torch.ones(2))


@like_eager()
def test_keys_contains(wrap):
    d = {"a": 1.0}
    v = d.keys()
    f = wrap(lambda x: x * (2 if "b" in v else 3))
    yield f(torch.ones(2))
    d["b"] = 5.0
    yield f(torch.ones(2))


@like_eager()
def test_outer_dict_view(wrap):
    d = {"a": 1}

    def g(x):
        v = d.keys()
        d[f"k{len(d)}"] = 2
        return x * len(v)

    f = wrap(g)
    for _ in range(2):
        yield f(torch.ones(2))


@like_eager()
def test_any_short_circuit(wrap):
    seen = []

    def t(v):
        seen.append(1)
        return v.sum() > 0

    f = wrap(lambda a, b: a + 1 if any(t(v) for v in (a, b)) else b)
    yield f(torch.ones(2), torch.ones(2)), len(seen)


@like_eager()
def test_all_guards_index(wrap):
    def g(x, i):
        return x * 2 if all(c() for c in (lambda: i < 3, lambda: x[i] > 0)) else x

    f = wrap(g)
    for i in (1, 7):
        yield f(torch.ones(3), torch.tensor(i))


@like_eager()
def test_redirect_stdout(wrap):
    def g(x):
        with contextlib.redirect_stdout(io.StringIO()):
            print("noise")
        return x + 1

    f = wrap(g)
    o = io.StringIO()
    with contextlib.redirect_stdout(o):
        f(torch.ones(2))
        f(torch.ones(2))
    yield o.getvalue()


@like_eager()
def test_catch_warnings(wrap):
    def g(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.warn("noise", stacklevel=1)
        return x + 1

    f = wrap(g)
    with warnings.catch_warnings(record=True) as w:
        warnings.simplefilter("always")
        f(torch.ones(2))
        f(torch.ones(2))
    yield [str(i.message) for i in w]


@like_eager()
def test_log_exception(wrap):
    o = io.StringIO()
    lg = logging.Logger("z")
    lg.addHandler(logging.StreamHandler(o))

    def g(x):
        try:
            {}["a"]
        except KeyError:
            lg.exception("bad")
        return x + 1

    wrap(g)(torch.ones(2))
    yield "KeyError" in o.getvalue()


@like_eager()
def test_thread_local(wrap):
    t = threading.local()
    t.s = 2

    def g(x):
        t.n = getattr(t, "n", 0) + 1
        return x * t.s

    f = wrap(g)
    yield f(torch.ones(2)), t.n
    t.s = 3
    yield f(torch.ones(2)), t.n
    r = []

    def w():
        t.s = 7
        r.append((f(torch.ones(2)), t.n))

    th = threading.Thread(target=w)
    th.start()
    th.join()
    yield r, t.n


@like_eager()
def test_current_thread(wrap):
    f = wrap(lambda x: x * (2 if threading.current_thread() is threading.main_thread() else 3))
    r = [f(torch.ones(2))]
    th = threading.Thread(target=lambda: r.append(f(torch.ones(2))))
    th.start()
    th.join()
    yield r


@like_eager()
def test_array_module(wrap):
    a = array.array("f", [1, 2])
    f = wrap(lambda x: x * torch.tensor(a))
    yield f(torch.ones(2))
    a[0] = 4
    yield f(torch.ones(2))


@like_eager()
def test_np_add_at(wrap):
    a = np.zeros(2)

    def g(x):
        np.add.at(a, [0], 1)
        return x * 2

    f = wrap(g)
    for _ in range(3):
        yield f(torch.ones(2)), a


@like_eager()
def test_zero_division(wrap):
    def g(x, n):
        try:
            return x * (1 / n)
        except ZeroDivisionError:
            return x * 0

    f = wrap(g)
    for n in (2.0, 3.0, 4.0, 0.0, 3, 5, 0):
        yield f(torch.ones(2), n)


@like_eager()
def test_math_domain(wrap):
    def g(x, n):
        try:
            return x * math.sqrt(n)
        except ValueError:
            return x * 0

    f = wrap(g)
    for n in (2.0, 3.0, 4.0, -1.0):
        yield f(torch.ones(2), n)


@like_eager()
def test_item_zero_div(wrap):
    def g(x):
        try:
            return 1 / x.sum().item()
        except ZeroDivisionError:
            return -1.0

    f = wrap(g)
    for n in (2.0, 0.0):
        yield f(torch.ones(2) * n)


@like_eager()
def test_error_with_tensor(wrap):
    class E(Exception):
        def __init__(s, t):
            super().__init__("bad")
            s.t = t

    def g(x):
        try:
            raise E(x * 2)
        except E as e:
            return e.t

    yield wrap(g)(torch.ones(2))


@like_eager()
def test_error_arguments(wrap):
    def g(x):
        try:
            raise ValueError(x * 2, x.shape[0])
        except ValueError as e:
            return e.args[0]

    yield wrap(g)(torch.ones(2))


@like_eager()
def test_patched_tensor_method(wrap):
    f = wrap(lambda x: x.relu() + F.gelu(x))
    yield f(torch.ones(2))
    with mock.patch.object(torch.Tensor, "relu", lambda s: s * 9):
        yield f(torch.ones(2))


@like_eager()
def test_enum_attr(wrap):
    class M(enum.Enum):
        A = 1

    M.A.s = 2
    f = wrap(lambda x: x * M.A.s)
    yield f(torch.ones(2))
    M.A.s = 3
    yield f(torch.ones(2))


@like_eager()
def test_str_subclass(wrap):
    class S(float):
        pass

    a = S(1.0)
    a.k = 2
    b = S(1.0)
    b.k = 3
    f = wrap(lambda x, s: (x * s.k, s is a))
    yield f(torch.ones(2), a)
    yield f(torch.ones(2), b)


@like_eager()
def test_set_order(wrap):
    s = {8, 0, 16, 1, 9, 32}
    s.discard(0)
    f = wrap(lambda x: (x + 1, list(s)))
    yield f(torch.ones(2))


@like_eager()
def test_lru_cached_mutable_state(wrap):
    calls = []

    @functools.lru_cache(maxsize=0)
    def g(n):
        calls.append(n)
        return n * 2

    f = wrap(lambda x: x * g(2))
    for _ in range(3):
        yield f(torch.ones(2)), len(calls)


@like_eager()
def test_region_in_loop_over_dict(wrap):
    def g(d):
        o = {}
        for k, v in d.items():
            o[k] = doubled_in_eager(v) + 1
        return (o, {k: doubled_in_eager(v) for k, v in zip(d, map(torch.sin, d.values()), strict=False)})

    f = wrap(g)
    for _n in range(3):
        yield f({"a": torch.randn(2), "b": torch.randn(3)})


@like_eager()
def test_retain_view(wrap):
    def g(x):
        y = x * 2
        v = y[:2]
        z = v.sin().sum()
        v.retain_grad()
        return z + y.sum(), v

    f = wrap(g)
    x = leaf(3)
    z, v = f(x)
    z.backward()
    yield v.grad, x.grad


@like_eager()
def test_ctx_local_state(wrap):
    class G(torch.autograd.Function):
        @staticmethod
        def forward(c, x, cfg):
            c.cfg = cfg
            return x * 1

        @staticmethod
        def backward(c, g):
            c.cfg["seen"] = g.sum()
            return g * c.cfg["s"], None

    def g(x):
        cfg = {"s": 1.0}
        return G.apply(x, cfg).sum(), cfg

    f = wrap(g)
    for s in (2.0, 3.0):
        x = leaf(2)
        y, cfg = f(x)
        cfg["s"] = s
        yield list(cfg)
        y.backward()
        yield x.grad, cfg


@like_eager()
def test_ctx_counter(wrap):
    class G(torch.autograd.Function):
        @staticmethod
        def forward(c, x):
            c.n = 0
            return x * 1

        @staticmethod
        def backward(c, g):
            c.n += 1
            return g * c.n

    x = leaf(2)
    y = wrap(lambda x: G.apply(x).sum())(x)
    for _ in range(2):
        y.backward(retain_graph=True)
        yield x.grad


@like_eager()
def test_backward_random(wrap):
    class G(torch.autograd.Function):
        @staticmethod
        def forward(c, x):
            return x * 1

        @staticmethod
        def backward(c, g):
            return g + torch.randn_like(g)

    f = wrap(lambda x: G.apply(x).sum())
    for _ in range(2):
        x = leaf(2)
        y = f(x)
        r = torch.rand(1)
        y.backward()
        yield r, x.grad


@like_eager()
def test_subclass_results(wrap):
    class T(torch.Tensor):
        def extra(s):
            return s * 2

    class D(dict):
        def __getattr__(s, k):
            try:
                return s[k]
            except KeyError:
                raise AttributeError(k) from None

    def g(x):
        t = x.as_subclass(T)
        return (
            type(t + 1).__name__,
            type(1 - t).__name__,
            type(t.T).__name__,
            type(t.data).__name__,
            [type(r).__name__ for r in t],
            type(t.unbind()[0]).__name__,
            type(F.relu(t)).__name__,
            type(t.max(0).values).__name__,
            type(t[0]).__name__,
            D(a=x).a,
            type(t if x.sum() > 0 else -t).__name__,
        )

    yield wrap(g)(torch.ones(20, 2))


@like_eager(fallback=True)
def test_quantized_tensor(wrap):
    def g(x):
        return torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).dequantize() + 1

    f = wrap(g)
    for n in (3, 3, 4, 5, 6, 7, 8):
        yield f(torch.randn(n))


@like_eager(fallback=True)
def test_thread_pool(wrap):
    def g(x):
        return sum(ThreadPoolExecutor(1).map(torch.sin, [x, x * 2]))

    f = wrap(g)
    for n in (3, 3, 4, 5, 6, 7, 8):
        yield f(torch.randn(n))


@like_eager()
def test_zip_map(wrap):
    yield wrap(lambda items: [doubled_in_eager(v) * k for k, v in zip([1, 2], map(torch.sin, items), strict=False)])(
        [torch.ones(2), torch.ones(3)]
    )


@like_eager()
def test_list_attr(wrap):
    ps = [nn.Parameter(torch.randn(2)) for _ in range(20)]
    for p in ps[:10]:
        p.no_decay = True

    def g(ps):
        t = torch.zeros(())
        for p in ps:
            if not getattr(p, "no_decay", False):
                t = t + p.square().sum()
        return t

    yield wrap(g)(ps)


@like_eager()
def test_list_grad_read(wrap):
    ps = [nn.Parameter(torch.randn(2)) for _ in range(20)]
    for p in ps:
        p.grad = torch.ones(2)

    def g(ps):
        t = torch.zeros(())
        for p in ps:
            t = t + p.sum()
            if p.grad is not None:
                t = t + p.grad.square().sum()
        return t

    yield wrap(g)(ps)


@like_eager()
def test_list_set_grad(wrap):
    ps = [nn.Parameter(torch.randn(2)) for _ in range(20)]

    def g(ps):
        for p in ps:
            p.grad = p.detach() * 2

    wrap(g)(ps)
    yield ps[0].grad


@like_eager()
def test_list_dict_lookup(wrap):
    ps = [torch.randn(2) for _ in range(20)]
    w = {p: 2.0 for p in ps}

    def g(ps):
        t = torch.zeros(2)
        for p in ps:
            t = t + p * w.get(p, 1.0)
        return t

    yield wrap(g)(ps)


@like_eager()
def test_list_identity(wrap):
    xs = [torch.randn(2) for _ in range(20)]

    def g(xs):
        t = 0
        for x in xs:
            if x is not xs[3]:
                t = t + x
        return t

    yield wrap(g)(xs)


@like_eager()
def test_list_of_parameters(wrap):
    ps = [nn.Parameter(torch.randn(2)) for _ in range(20)]
    f = wrap(lambda: sum([p.sum() * (2 if isinstance(p, nn.Parameter) else 1) for p in ps * 4]))
    yield f()


@like_eager()
def test_list_unused_grad(wrap):
    xs = [leaf(2) for _ in range(20)]

    def g(xs):
        t = torch.zeros(2)
        for x in xs:
            t = t + x.abs()
            if t.sum() > 3:
                break
        return t.sum()

    wrap(g)(xs).backward()
    yield [x.grad is None for x in xs]


@like_eager()
def test_list_last_alias(wrap):
    ps = [torch.randn(2) for _ in range(20)]

    def g(ps):
        t = torch.zeros(2)
        for p in ps:
            t = t + p
        return t, p

    t, p = wrap(g)(ps)
    p.add_(1)
    yield ps[-1]


@like_eager()
def test_branch_list_alias(wrap):
    def g(x):
        a, b = ([x], [x * 2])
        c = a if x.sum() > 0 else b
        c[0] = x * 5
        return a, b

    f = wrap(g)
    for s in (1.0, -1.0):
        yield f(torch.ones(2) * s)


@like_eager()
def test_branch_requires_grad(wrap):
    w = leaf(2)

    def g(x):
        y = x * w if x.sum() > 0 else x * 2
        return x * (3 if y.requires_grad else 5)

    f = wrap(g)
    for s in (1.0, -1.0):
        yield f(torch.ones(2) * s)


@like_eager()
def test_branch_set_modes(wrap):
    def g(x):
        if x.sum() > 0:
            torch.set_grad_enabled(False)
        y = x * 2
        torch.set_grad_enabled(True)
        return y

    f = wrap(g)
    for s in (1.0, -1.0):
        yield f((torch.ones(3) * s).requires_grad_()).requires_grad


@like_eager()
def test_unbind_reverse_write(wrap):
    def g(x):
        u = x.unbind()[::-1]
        u[0].add_(1)
        return x * 1

    yield wrap(g)(torch.ones(20, 2))


@like_eager()
def test_unbind_slices(wrap):
    def g(x):
        u = x.unbind()
        return u[1:3], u[::-1][0], u[:2] + (x[0],)

    f = wrap(g)
    r = f(torch.randn(20, 2))
    yield [type(i).__name__ for i in r], r


@like_eager()
def test_loop_py_div(wrap):
    def g(x):
        for i in range(20):
            try:
                x = x + 1 / (i - 5)
            except ZeroDivisionError:
                pass
        return x

    yield wrap(g)(torch.ones(2))


@like_eager()
def test_branch_raise_attr(wrap):
    class E(Exception):
        def __init__(s, code, why):
            super().__init__(f"{code} {why}")
            s.code = code

    def g(x):
        if x.sum() < 0:
            raise E(3, "neg")
        return x * 2

    f = wrap(g)
    yield f(torch.ones(2))
    try:
        f(-torch.ones(2))
    except E as e:
        yield e.code, str(e)


@like_eager()
def test_branch_raise_key(wrap):
    def g(x):
        if x.sum() < 0:
            raise KeyError("k")
        return x * 2

    try:
        wrap(g)(-torch.ones(2))
    except KeyError as e:
        yield e.args


@like_eager()
def test_iter_in_cell(wrap):
    def g(items):
        it = iter(items)

        def nx():
            return next(it)

        a = doubled_in_eager(nx())
        b = doubled_in_eager(nx())
        return a, b, nx()

    yield wrap(g)([torch.ones(2) * i for i in range(3)])


@like_eager()
def test_iter_in_list(wrap):
    def g(items):
        its = {"a": iter(items)}
        a = doubled_in_eager(next(its["a"]))
        b = doubled_in_eager(next(its["a"]))
        return a, b, next(its["a"])

    yield wrap(g)([torch.ones(2) * i for i in range(3)])


@like_eager()
def test_region_in_loop_over_generator(wrap):
    def g(items):
        t = 0
        for k, v in zip(itertools.count(), (y.sin() for y in items)):
            t = t + doubled_in_eager(v) * k
        return t

    yield wrap(g)([torch.ones(2), torch.ones(2)])


@like_eager()
def test_thread_local_store(wrap):
    tl = threading.local()

    def g(x):
        tl.k = 2
        return x * tl.k

    yield wrap(g)(torch.ones(2)), tl.k


@like_eager()
def test_namedtuple_inside(wrap):
    yield wrap(lambda x: collections.namedtuple("T", "a b")(x * 2, x).a + 1)(torch.ones(2))


@like_eager()
def test_region_error_finally(wrap):
    lock = threading.Lock()

    def g(x, i):
        with lock:
            return x[i]

    f = wrap(g)
    yield f(torch.ones(2), torch.tensor([1]))
    try:
        f(torch.ones(2), torch.tensor([5]))
    except IndexError:
        yield lock.locked()


@like_eager()
def test_finally_after_region(wrap):
    st = types.SimpleNamespace(busy=False)

    def g(x, i):
        st.busy = True
        try:
            return doubled_in_eager(x)[i]
        finally:
            st.busy = False

    try:
        wrap(g)(torch.ones(2), torch.tensor([5]))
    except IndexError:
        yield st.busy


@like_eager()
def test_hook_view(wrap):
    def g(x):
        y = x * 2
        v = y.view(2, 2)
        z = v.sin().sum()
        v.register_hook(lambda g: g * 0)
        return z + y.sum()

    x = leaf(4)
    wrap(g)(x).backward()
    yield x.grad


@like_eager()
def test_returned_view_grad(wrap):
    def g(x):
        v = x.view(2, 2)
        return v, v.sin().sum()

    v, z = wrap(g)(leaf(4))
    yield torch.autograd.grad(z, v, allow_unused=True)


@like_eager()
def test_generator_finally(wrap):
    log = []

    def gen(x):
        try:
            yield x
            yield x * 2
        finally:
            log.append("closed")

    def g(x):
        for v in gen(x):
            if v is not None:
                break
        return v + 1

    f = wrap(g)
    for _ in range(2):
        yield f(torch.ones(2)), log


@like_eager()
def test_zip_modules(wrap):
    ls = nn.ModuleList([nn.Linear(2, 2) for _ in range(3)])

    def g(x):
        for layer, p in zip(ls, ls.parameters(), strict=False):
            x = doubled_in_eager(layer(x)) + p.sum()
        return x

    yield wrap(g)(torch.ones(2))


@like_eager()
def test_generator_no_grad(wrap):
    def gen(x):
        with torch.no_grad():
            yield x
            yield x

    def g(x):
        for _v in gen(x):
            break
        return x * 2

    yield wrap(g)(leaf(2)).requires_grad, torch.is_grad_enabled()


@like_eager()
def test_catch_warnings_plain(wrap):
    def g(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            y = x * 2
        return y + 1

    f = wrap(g)
    for _ in range(3):
        yield f(torch.ones(2))


@like_eager()
def test_thread_inside(wrap):
    def g(x):
        out = []
        t = threading.Thread(target=lambda: out.append(x * 2))
        t.start()
        t.join()
        return out[0] + 1

    f = wrap(g)
    for _ in range(2):
        yield f(torch.ones(2))


@like_eager()
def test_disable_class(wrap):
    @torch.compiler.disable
    class M(nn.Module):
        def forward(s, y):
            return torch.from_numpy(y.numpy() * 2)

    m = M()
    yield wrap(lambda x: m(x + 1) + 1)(torch.ones(2))


@like_eager()
def test_disable_inner_def(wrap):
    def g(x):
        @torch.compiler.disable
        def h(y):
            return torch.from_numpy(y.numpy() * 2)

        return h(x + 1) + 1

    yield wrap(g)(torch.ones(2))


@like_eager()
def test_disable_inline(wrap):
    def h(y):
        return torch.from_numpy(y.numpy() * 2)

    yield wrap(lambda x: torch.compiler.disable(h)(x + 1) + 1)(torch.ones(2))
