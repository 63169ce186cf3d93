"""The function mode above autograd. It swaps real and outer tensors for their stand-ins, and applies `adapters`."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kcompile.python.session import session
from kcompile.trace import devices, private, sparse, transformer
from kcompile.trace.adapters import ADAPTERS, bare_test
from kcompile.trace.dispatch import Dispatch
from kcompile.trace.graph import leaves
from kcompile.trace.recorder import Recorder, active, current
from kcompile.trace.symbols import NUMBERS, SYMBOLIC, is_unbacked, kind_of
from kcompile.trace.user_code import Author, author_of, unobserved

# Tracing swaps code and numbers into the user's objects, and torch's fake tensors are not thread-safe.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_RUNS_USER_CODE = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}


@contextlib.contextmanager
def tracing(recorder: Recorder) -> Iterator[None]:
    """Records, apart from whatever state the caller is in. Grad mode and autocast are left as they are."""
    if current() is recorder:
        yield
        return
    grad_mode, cache = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    with contextlib.ExitStack() as stack:
        stack.enter_context(LOCK)
        if gc.isenabled():  # the callbacks and finalisers of a collection would be taken for the program's own code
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
        with _patched(), recorder.recording(), Dispatch(recorder), _Interceptor(recorder):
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
        with contextlib.nullcontext() if func in _RUNS_USER_CODE else unobserved():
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


# ---- what no mode sees


def _adopting(original: Callable[..., Any]) -> Callable[..., Any]:
    def entry(*args: Any, **kwargs: Any) -> Any:
        if current() is not None:
            args = tuple(active().adopt(item) if isinstance(item, Tensor) else item for item in args)
        return original(*args, **kwargs)

    return entry


def _number_as_text(original: Callable[..., str]) -> Callable[..., str]:
    """A symbol's name must not end up in the program's strings."""

    def text(number: Any, *specification: str) -> str:
        if session() is None or author_of(sys._getframe(1).f_code.co_filename) is not Author.USER:
            return format(str(number.node), *specification) if specification else original(number)
        if is_unbacked(number) and session().is_wording_an_error:
            return "<a number>"
        return format(kind_of(number)(number), *specification)

    return text


def _number_as_truth(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def truth(number: Any) -> bool:
        is_users = author_of(sys._getframe(1).f_code.co_filename) is Author.USER
        return bare_test(original, number) if is_users and is_unbacked(number) else original(number)

    return truth


def _in_pythons_order(
    original: Callable[..., Any], function: Callable[..., Any], is_reflected: bool
) -> Callable[..., Any]:
    """sympy would regroup a float expression, and round it differently."""

    def apply(number: Any, other: Any) -> Any:
        if current() is None or not isinstance(other, NUMBERS) or isinstance(other, torch.SymBool):
            return original(number, other)
        return active().symbols.apply(function, float, (other, number) if is_reflected else (number, other))

    return apply


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    base = private.FUNCTION_BASE
    apply = _adopting(lambda kind, *args, **kwargs: super(base, kind).apply(*args, **kwargs))
    patches: list[tuple[Any, str, Any]] = [
        (owner, name, _adopting(getattr(owner, name))) for owner, name in private.UNANNOUNCED_ENTRIES
    ]
    patches += [(base, "apply", classmethod(apply)), private.dynamo_stands_down()]
    patches.append((torch.nn.TransformerEncoder, "forward", transformer.encoder_forward))
    if not isinstance(native := vars(torch.autograd.Function)["apply"], classmethod):  # in C since torch 2.14
        entry = _adopting(lambda kind, *args, **kwargs: native.__get__(None, kind)(*args, **kwargs))
        patches.append((torch.autograd.Function, "apply", classmethod(entry)))
    patches += [
        (kind, name, _number_as_text(kind.__repr__)) for kind in SYMBOLIC for name in ("__repr__", "__format__")
    ]
    patches += [(kind, "__bool__", _number_as_truth(kind.__bool__)) for kind in SYMBOLIC]
    for name, prefix in itertools.product(("add", "sub", "mul", "pow", "floordiv", "mod"), ("", "r")):
        method = f"__{prefix}{name}__"
        exact = _in_pythons_order(getattr(torch.SymFloat, method), getattr(operator, name), bool(prefix))
        patches.append((torch.SymFloat, method, exact))
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in patches:
            undo = (setattr, owner, name, vars(owner)[name]) if name in vars(owner) else (delattr, owner, name)
            stack.callback(*undo)
            setattr(owner, name, replacement)
        yield
