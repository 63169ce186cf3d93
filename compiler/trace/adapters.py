"""torch functions that a trace cannot call as they are: they ask a tensor for its data, its memory or a GPU.

Each entry of `ADAPTERS` takes the function and then its arguments, whose tensors are already adopted.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kcompile.trace import broadcasting, derivatives, devices, linalg, private, recurrent, sparse, strides
from kcompile.trace.graph import leaves, same_extents
from kcompile.trace.recorder import NeedsWholeStorage, active
from kcompile.trace.symbols import SYMBOLIC, is_unbacked


def _to(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    args = (devices.named(args[0]), *args[1:]) if args and type(args[0]) in (str, int) else args
    return function(tensor, *args, **kwargs)


def _cuda(function: Any, tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    if device is None and devices.shown(tensor.device).type == "cuda":
        return tensor
    return tensor.to(device if isinstance(device, torch.device) else devices.named(device or "cuda"), **kwargs)


def _needs_memory(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    raise active().refusal(
        "this needs a tensor's memory, which a compiled function does not have while it is traced",
        "Use torch ops here, or do this outside the compiled function.",
    )


def _packing(function: Any, *args: Any, **kwargs: Any) -> Any:
    raise active().refusal("packed sequences cannot be compiled", "Run on the padded batch, and mask by the lengths.")


def _set_data(function: Any, tensor: Tensor, value: Tensor) -> None:
    recorder = active()
    is_alike = same_extents((*tensor.shape, *tensor.stride()), (*value.shape, *value.stride()))
    if is_alike and recorder.alias(tensor).storage is recorder.alias(value).storage:
        return
    if not is_alike or tensor.dtype != value.dtype or tensor.device != value.device or recorder.scope.parent:
        raise recorder.refusal(
            "assigning to `.data` changes a tensor's type or layout here", "Write `.data.copy_(value)`."
        )
    recorder.aliases[id(tensor)] = replace(recorder.alias(value), tensor=tensor)


def _addressing(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """These count from the start of a storage, and may reach any of it."""
    recorder = active()
    storage = recorder.alias(private.physical(tensor)).storage
    if any(entry.storage is storage for entry in recorder.root.inputs) and storage not in recorder.whole_storages:
        raise NeedsWholeStorage(storage)
    return function(tensor, *args, **kwargs)


def _text(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> str:
    raise active().refusal("a tensor's values cannot be put into text while compiling", "Pass it to print() itself.")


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


def _is_position(item: Any) -> bool:
    return isinstance(item, Tensor) and not item.dim() and item.dtype in (torch.int64, torch.int32)


def _indexing(function: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
    """A symbolic int, or a 0-dim integer tensor, selects as any int does. torch would force it to a constant."""

    def number(item: Any) -> Any:
        if type(item) is list and all(type(inner) in (int, torch.SymInt) or _is_position(inner) for inner in item):
            is_traced = any(type(inner) is not int for inner in item)
            is_tuple = item is index and any(isinstance(inner, Tensor) for inner in item)  # as eager reads it
            return _from_data(torch.tensor, item, device=tensor.device) if is_traced and not is_tuple else item
        return item.item() if _is_position(item) and not private.is_transformed(item) else item

    def dimensions(item: Any) -> int:
        if isinstance(item, Tensor):
            return item.dim() if item.dtype in (torch.bool, torch.uint8) else 1
        return int(not (item is None or item is ... or isinstance(item, bool)))

    if isinstance(index, Tensor) and index.dtype is torch.bool and not index.dim():
        return function(tensor[None], index[None], *value)
    given: Any = (index or [None]) if type(index) is tuple else (index,)
    first, *others = given
    if _is_position(first) and not value and active().is_per_sample:  # as a number, it could not differ across samples
        return _indexing(function, function(tensor, first.unsqueeze(0))[0], tuple(others))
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


def _squeeze(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch takes a size from data not to be 1. Here the trace asks for the size, or else the program checks it."""
    recorder, named = active(), list(leaves((args, kwargs))) or range(input.dim())
    for size in filter(is_unbacked, [input.size(dim) for dim in named if input.dim()]):
        if recorder.scope is recorder.root and not recorder.is_per_sample:
            bool(size == 1)
        elif not private.statically_known_true(size != 1):
            recorder.require(size != 1, RuntimeError, "squeeze cannot drop a size from data here: name the dimension")
    return function(input, *args, **kwargs)


def _tensor_split(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch reads a tensor of split points straight from memory."""
    points = args[0] if args else kwargs.get("tensor_indices_or_sections")
    if not isinstance(points, Tensor):
        return function(tensor, *args, **kwargs)
    if _is_position(points):
        return function(tensor, int(points.item()), *args[1:], **{k: v for k, v in kwargs.items() if k == "dim"})
    if points.dim() != 1 or points.dtype != torch.int64:
        raise active().refusal("tensor_split takes a number of sections, or a 1-D int64 tensor of split points")
    dim, ends = args[1] if len(args) > 1 else kwargs.get("dim", 0), [None, *(p.item() for p in points.unbind()), None]
    return tuple(torch.ops.aten.slice(tensor, dim, start, end) for start, end in itertools.pairwise(ends))


def _triangle_indices(
    function: Any, row: Any, col: Any, offset: Any = 0, *, dtype: Any = torch.int64, **options: Any
) -> Tensor:
    """torch would force the sizes to constants, and all pairs of a changing number of atoms is the common use."""
    if not any(isinstance(item, SYMBOLIC) for item in (row, col, offset)):
        return function(row, col, offset, dtype=dtype, **options)
    rows, columns = (torch.arange(size, device=options.get("device")) for size in (row, col))
    above = columns - rows[:, None] - offset
    return (above >= 0 if function is torch.triu_indices else above <= 0).nonzero().t().contiguous().to(dtype)


def _one_hot(function: Any, tensor: Tensor, num_classes: int = -1) -> Tensor:
    """On fake tensors torch leaves out the range check. A lookup brings it back, and fuses."""
    if tensor.dtype != torch.int64 or tensor.numel() == 0:
        return function(tensor, num_classes)
    num_classes = num_classes.item() if isinstance(num_classes, Tensor) else num_classes
    count = tensor.max().item() + 1 if private.guard_or_false(num_classes == -1) else num_classes
    classes = torch.arange(count, device=tensor.device)
    return (classes.index_select(0, tensor.reshape(-1)).reshape(*tensor.shape, 1) == classes).long()


def _without_vendor_kernels(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Those of cuDNN and oneDNN hide state in workspaces, and write to arguments without saying so."""
    is_on_cpu = all(item.is_cpu for item in leaves((args, kwargs)) if isinstance(item, Tensor))
    with contextlib.nullcontext() if is_on_cpu else private.without_vendor_libraries():  # other threads would see it
        return function(*args, **kwargs)


def _ctc_loss(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    """torch copies lists of lengths straight into a tensor's memory."""

    def tensor(item: Any) -> Any:
        return _from_data(torch.tensor, item, device=torch.device("cpu")) if isinstance(item, (list, tuple)) else item

    return _without_vendor_kernels(function, *map(tensor, args), **{key: tensor(item) for key, item in kwargs.items()})


def _dropout(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch's version for symbolic sizes copies what eager hands back, and rounds otherwise."""
    options = dict(zip(("p", "training"), args, strict=False)) | kwargs
    if not options.get("training", options.get("train", True)):
        return input
    with contextlib.nullcontext() if any(map(is_unbacked, input.shape)) else private.no_python_dispatcher():
        return function(input, *args, **kwargs)


def _device_type(name: str) -> Callable[..., bool]:
    return lambda function, tensor: devices.shown(tensor.device).type == name


_MEMORY = ("numpy", "__array__", "data_ptr", "untyped_storage", "storage", "__dlpack__", "apply_", "map_", "map2_")
_Tensor: Any = Tensor
ADAPTERS: dict[Any, Callable[..., Any]] = {
    **broadcasting.RULES,
    **strides.RULES,
    **derivatives.RULES,
    **linalg.RULES,
    **sparse.RULES,
    **recurrent.RULES,
    F.ctc_loss: _ctc_loss,
    **dict.fromkeys([F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm], _without_vendor_kernels),
    **dict.fromkeys([Tensor.__getitem__, Tensor.__setitem__], broadcasting.within(_indexing)),
    **dict.fromkeys(
        [Tensor.__lshift__, Tensor.__rshift__, torch.bitwise_left_shift, torch.bitwise_right_shift], _shift
    ),
    **dict.fromkeys([torch.squeeze, Tensor.squeeze, Tensor.squeeze_], _squeeze),
    F.one_hot: _one_hot,
    **dict.fromkeys([torch.triu_indices, torch.tril_indices], _triangle_indices),
    **dict.fromkeys([torch._pack_padded_sequence, torch._pad_packed_sequence], _packing),
    **dict.fromkeys([F.dropout, torch.dropout], _dropout),
    **dict.fromkeys([torch.tensor_split, Tensor.tensor_split], _tensor_split),
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    _Tensor.device.__get__: lambda function, tensor: devices.shown(function(tensor)),
    _Tensor.is_cuda.__get__: _device_type("cuda"),
    _Tensor.is_meta.__get__: _device_type("meta"),
    _Tensor.data.__set__: _set_data,
    **dict.fromkeys([getattr(Tensor, name) for name in _MEMORY], _needs_memory),
    **dict.fromkeys([Tensor.as_strided, torch.as_strided, Tensor.storage_offset, torch.as_strided_copy], _addressing),
    **dict.fromkeys([Tensor.as_strided_scatter, torch.as_strided_scatter], _addressing),
    **dict.fromkeys([Tensor.__repr__, Tensor.__format__], _text),
    **dict.fromkeys([torch.tensor, torch.as_tensor, Tensor.new_tensor], _from_data),
    **dict.fromkeys([torch.equal, Tensor.equal], _equal),
    **dict.fromkeys([torch.allclose, Tensor.allclose], lambda _, *a, **k: torch.isclose(*a, **k).all().item()),
}
