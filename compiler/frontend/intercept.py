"""The function mode above autograd. It swaps real and outer tensors for their stand-ins, and fits the calls that
would ask a tensor for its data, its memory or a GPU."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kcompile.frontend import derivatives, devices, linalg, private, sparse
from kcompile.frontend.dispatch import Dispatch
from kcompile.frontend.graph import leaves, same_extents
from kcompile.frontend.recorder import NeedsWholeStorage, Recorder, active, current
from kcompile.frontend.session import session
from kcompile.frontend.symbols import SYMBOLIC, is_unbacked, kind_of
from kcompile.frontend.user_code import Author, author_of, unobserved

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
        for context in (
            LOCK,
            private.without_transforms(),
            private.without_modes(),
            private.without_saved_tensor_hooks(),
            torch.inference_mode(False),
        ):
            stack.enter_context(context)
        stack.enter_context(torch.set_grad_enabled(grad_mode))
        stack.callback(torch.set_autocast_cache_enabled, cache)
        torch.set_autocast_cache_enabled(False)
        stack.callback(setattr, private.FAKE_LOG, "disabled", private.FAKE_LOG.disabled)
        private.FAKE_LOG.disabled = True  # it logs the program's own errors, which are about to be raised anyway
        for context in (_patched(), recorder.recording(), Dispatch(recorder), _Interceptor(recorder)):
            stack.enter_context(context)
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
                kwargs["device"] = _device(kwargs["device"])
            if func in sparse.CONSTRUCTORS or any(isinstance(item, sparse.Sparse) for item in leaves((args, kwargs))):
                with self:
                    return sparse.call(func, args, kwargs)
            function = functools.partial(_SPECIAL[func], func) if func in _SPECIAL else func
            if not self.recorder.symbols.in_use:
                return function(*args, **kwargs)
            with private.enable_python_dispatcher():  # many of torch's C++ composites cannot take symbols
                return function(*args, **kwargs)


def _device(name: str | int) -> torch.device:
    return devices.traced(torch.device("cuda", name) if isinstance(name, int) else torch.device(name))


def _to(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    args = (_device(args[0]), *args[1:]) if args and type(args[0]) in (str, int) else args
    return function(tensor, *args, **kwargs)


def _cuda(function: Any, tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    if device is None and devices.shown(tensor.device).type == "cuda":
        return tensor
    return tensor.to(device if isinstance(device, torch.device) else _device(device or "cuda"), **kwargs)


def _needs_memory(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    raise active().refusal(
        "this needs a tensor's memory, which a compiled function does not have while it is traced",
        "Use torch ops here, or do this outside the compiled function.",
    )


def _set_data(function: Any, tensor: Tensor, value: Tensor) -> None:
    recorder = active()
    is_itself = recorder.alias(tensor).storage is recorder.alias(value).storage
    if not (is_itself and same_extents((*tensor.shape, *tensor.stride()), (*value.shape, *value.stride()))):
        raise recorder.refusal("assigning to `.data` swaps a tensor's memory", "Write `.data.copy_(value)`.")


def _addressing(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """These count from the start of a storage, and may reach any of it."""
    recorder = active()
    storage = recorder.alias(private.physical(tensor)).storage
    if any(entry.storage is storage for entry in recorder.root.inputs) and storage not in recorder.whole_storages:
        raise NeedsWholeStorage(storage)
    return function(tensor, *args, **kwargs)


def _text(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> str:
    if session() is not None and not session().is_wording_an_error:
        raise active().refusal(
            "a tensor's values cannot be put into text while compiling", "Pass it to print() itself."
        )
    return "<a tensor>"


def _from_data(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    if function is Tensor.new_tensor:
        kwargs, args = {"dtype": args[0].dtype, "device": args[0].device} | kwargs, args[1:]
        function = torch.tensor
    data = args[0] if args else kwargs.get("data")
    if isinstance(data, Tensor) or not any(isinstance(item, (Tensor, *SYMBOLIC)) for item in leaves(data)):
        device = kwargs.get("device")
        if isinstance(data, Tensor) or device is None or device.type == "cpu":
            return function(*args, **kwargs)
        needs_grad = kwargs.pop("requires_grad", False)
        return function(*args, **kwargs | {"device": "cpu"}).to(device).requires_grad_(needs_grad)
    kwargs.pop("data", None)
    tensors = [item for item in leaves(data) if isinstance(item, Tensor)]
    kwargs = ({"device": tensors[0].device} if tensors else {}) | kwargs
    return private.tensor_of_traced_items(data, *args[1:], **kwargs)


def _equal(function: Any, first: Tensor, second: Tensor) -> Any:
    return same_extents(first.shape, second.shape) and (first == second).all().item()


def _gradient(function: Any, tensor: Tensor) -> Any:
    if session() is not None:
        session().inputs.expose_gradient(tensor)
    return function(tensor)


def _set_gradient(function: Any, tensor: Tensor, *value: Any) -> None:
    _gradient(Tensor.grad.__get__, tensor)  # type: ignore[attr-defined]
    function(tensor, *value)


def _backward(function: Any, *args: Any, **kwargs: Any) -> None:
    session().inputs.expose_all_gradients()
    function(*args, **kwargs)


def _indexing(function: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
    """A symbolic int, or a 0-dim integer tensor, selects as any int does. torch would force it to a constant."""

    def number(item: Any) -> Any:
        is_scalar = isinstance(item, Tensor) and not item.dim() and item.dtype in (torch.int64, torch.int32)
        return item.item() if is_scalar and not private.is_transformed(item) else item

    def dimensions(item: Any) -> int:
        if isinstance(item, Tensor):
            return item.dim() if item.dtype in (torch.bool, torch.uint8) else 1
        return int(not (item is None or item is ... or isinstance(item, bool)))

    if isinstance(index, Tensor) and index.dtype is torch.bool and not index.dim():
        return function(tensor[None], index[None], *value)
    items = [number(item) for item in (index if type(index) is tuple else (index,))]
    if not any(isinstance(item, torch.SymInt) for item in items):
        return function(tensor, tuple(items) if type(index) is tuple else items[0], *value)
    unnamed, dim, rest = tensor.dim() - sum(map(dimensions, items)), 0, []
    if unnamed < 0:
        raise IndexError(f"too many indices for tensor of dimension {tensor.dim()}")
    for item in items:
        if isinstance(item, torch.SymInt):
            tensor = tensor.select(dim, item)
        else:
            rest.append(item)
            dim += unnamed if item is ... else dimensions(item)
    return function(tensor, tuple(rest), *value)


def _shift(function: Any, tensor: Any, amount: Any, **kwargs: Any) -> Tensor:
    """Eager promotes a bool before it shifts, and fake tensors refuse it."""
    if isinstance(tensor, Tensor) and tensor.dtype is torch.bool:
        tensor = tensor.to(torch.result_type(tensor, amount))
    return function(tensor, amount, **kwargs)


def _bare_test(function: Any, value: Any) -> bool:
    """Python asks for a truth itself, in code that was not rewritten."""
    tracing = session()
    if tracing is not None and tracing.decide:
        return tracing.decide(value)
    try:
        return function(value)
    except private.GuardOnDataDependentSymNode:
        if tracing is not None:
            tracing.met_bare_test = True
        raise


def _one_hot(function: Any, tensor: Tensor, num_classes: int = -1) -> Tensor:
    """On fake tensors torch leaves out the range check. A lookup brings it back, and fuses."""
    if tensor.dtype != torch.int64 or tensor.numel() == 0:
        return function(tensor, num_classes)
    count = tensor.max().item() + 1 if private.guard_or_false(num_classes == -1) else num_classes
    classes = torch.arange(count, device=tensor.device)
    return (classes.index_select(0, tensor.reshape(-1)).reshape(*tensor.shape, 1) == classes).long()


def _without_vendor_kernels(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Those of cuDNN and oneDNN hide state in workspaces, and write to arguments without saying so."""
    with private.without_vendor_libraries():
        return function(*args, **kwargs)


def _device_type(name: str) -> Callable[..., bool]:
    return lambda function, tensor: devices.shown(tensor.device).type == name


_MEMORY = ("numpy", "__array__", "data_ptr", "untyped_storage", "storage", "__dlpack__", "apply_", "map_", "map2_")
_Tensor: Any = Tensor
_SPECIAL: dict[Any, Callable[..., Any]] = {
    **derivatives.RULES,
    **linalg.RULES,
    **dict.fromkeys([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, F.ctc_loss], _without_vendor_kernels),
    **dict.fromkeys([F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm], _without_vendor_kernels),
    **dict.fromkeys([Tensor.__getitem__, Tensor.__setitem__], _indexing),
    **dict.fromkeys(
        [Tensor.__lshift__, Tensor.__rshift__, torch.bitwise_left_shift, torch.bitwise_right_shift], _shift
    ),
    Tensor.__bool__: _bare_test,
    F.one_hot: _one_hot,
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    _Tensor.device.__get__: lambda function, tensor: devices.shown(function(tensor)),
    _Tensor.is_cuda.__get__: _device_type("cuda"),
    _Tensor.is_meta.__get__: _device_type("meta"),
    _Tensor.data.__set__: _set_data,
    _Tensor.grad.__get__: _gradient,
    _Tensor.grad.__set__: _set_gradient,
    _Tensor.grad.__delete__: _set_gradient,
    **dict.fromkeys([getattr(Tensor, name) for name in _MEMORY], _needs_memory),
    **dict.fromkeys([Tensor.as_strided, torch.as_strided, Tensor.storage_offset, torch.as_strided_copy], _addressing),
    **dict.fromkeys([Tensor.as_strided_scatter, torch.as_strided_scatter], _addressing),
    **dict.fromkeys([Tensor.__repr__, Tensor.__format__], _text),
    **dict.fromkeys([torch.tensor, torch.as_tensor, Tensor.new_tensor], _from_data),
    **dict.fromkeys([torch.equal, Tensor.equal], _equal),
    **dict.fromkeys([torch.allclose, Tensor.allclose], lambda _, *a, **k: torch.isclose(*a, **k).all().item()),
    **dict.fromkeys([Tensor.backward, torch.autograd.backward], _backward),
}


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
        return _bare_test(original, number) if is_users and is_unbacked(number) else original(number)

    return truth


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    base = private.FUNCTION_BASE
    apply = _adopting(lambda kind, *args, **kwargs: super(base, kind).apply(*args, **kwargs))
    patches = [(owner, name, _adopting(getattr(owner, name))) for owner, name in private.UNANNOUNCED_ENTRIES]
    patches.append((base, "apply", classmethod(apply)))
    patches += [
        (kind, name, _number_as_text(kind.__repr__)) for kind in SYMBOLIC for name in ("__repr__", "__format__")
    ]
    patches += [(kind, "__bool__", _number_as_truth(kind.__bool__)) for kind in SYMBOLIC]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in patches:
            undo = (setattr, owner, name, vars(owner)[name]) if name in vars(owner) else (delattr, owner, name)
            stack.callback(*undo)
            setattr(owner, name, replacement)
        yield
