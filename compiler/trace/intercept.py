"""The function mode above autograd. It swaps real and outer tensors for their stand-ins, and applies `adapters`."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kcompile.trace import devices, private, sparse
from kcompile.trace.adapters import ADAPTERS
from kcompile.trace.dispatch import Dispatch
from kcompile.trace.graph import leaves
from kcompile.trace.recorder import Recorder, active, current

# torch's fake tensors are not thread-safe.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_interrupts: list[Callable[[], Any]] = []


@contextlib.contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """Ctrl-C halfway into one of torch's modes would leave it on for good, so it waits for `check_interrupt`."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    try:
        signal.signal(signal.SIGINT, lambda *details: _interrupts.append(functools.partial(handler, *details)))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        check_interrupt()


def check_interrupt() -> None:
    while _interrupts and threading.current_thread() is threading.main_thread():
        _interrupts.pop()()


@contextlib.contextmanager
def tracing(recorder: Recorder) -> Iterator[None]:
    """Records, apart from whatever state the caller is in. Grad mode and autocast are left as they are."""
    if current() is recorder:
        yield
        return
    grad_mode, cache = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    with LOCK, _deferring_interrupts(), contextlib.ExitStack() as stack:
        if gc.isenabled():  # a finaliser's ops would be taken for the program's own
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(private.without_transforms())
        stack.enter_context(private.without_modes())
        stack.enter_context(private.without_saved_tensor_hooks())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad_mode))
        stack.callback(torch.set_autocast_cache_enabled, cache)
        torch.set_autocast_cache_enabled(False)
        stack.callback(setattr, private.FAKE_LOG, "disabled", private.FAKE_LOG.disabled)
        private.FAKE_LOG.disabled = True  # it logs the program's own errors, which are about to be raised anyway
        with recorder.recording(), Dispatch(recorder), _Interceptor(recorder):
            yield


def prepared(item: Any) -> Any:
    """An argument of a torch function, with its tensors adopted."""
    if isinstance(item, Tensor):
        return active().adopt(item)
    if type(item) in (list, tuple):
        return type(item)(map(prepared, item))
    if isinstance(item, slice) and any(isinstance(end, Tensor) for end in (item.start, item.stop, item.step)):
        return slice(*(prepared(e).item() if isinstance(e, Tensor) else e for e in (item.start, item.stop, item.step)))
    if isinstance(item, torch.device):
        return devices.traced(item)
    return item


class _Interceptor(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = prepared(args), {key: prepared(value) for key, value in (kwargs or {}).items()}
        if isinstance(kwargs.get("device"), (str, int)):
            kwargs["device"] = devices.named(kwargs["device"])
        if func in sparse.CONSTRUCTORS or any(isinstance(item, sparse.Sparse) for item in leaves((args, kwargs))):
            with self:
                return sparse.call(func, args, kwargs)
        function = functools.partial(ADAPTERS[func], func) if func in ADAPTERS else func
        if not self.recorder.symbols.in_use:
            return function(*args, **kwargs)
        with private.enable_python_dispatcher():  # many of torch's C++ composites cannot take symbols
            return function(*args, **kwargs)
