"""Everything that capture takes from torch's private modules, so that a new torch release is met in one place."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any

import torch
import torch.utils._device
from torch._C import _functorch
from torch._C._dynamo.guards import TensorGuards
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.source import ConstantSource
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as without_transforms
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch._refs import tensor as tensor_of_traced_items
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    in_kernel_invocation_manager,
)
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    guard_or_false,
    statically_known_true,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map_only
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges

from kcompile.errors import Error

__all__ = [
    "ConstantSource",
    "DataDependentOutputException",
    "DimDynamic",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "GuardOnDataDependentSymNode",
    "OpOverload",
    "OptimizedModule",
    "PythonPrinter",
    "ShapeEnv",
    "SymNode",
    "TensorGuards",
    "TorchDispatchMode",
    "UnsupportedOperatorException",
    "ValueRanges",
    "enable_python_dispatcher",
    "guard_or_false",
    "no_python_dispatcher",
    "statically_known_true",
    "tensor_of_traced_items",
    "tree_map_only",
    "without_transforms",
]

without_torch_function = torch._C.DisableTorchFunction
without_autocast = torch._C._DisableAutocast
any_autocast = torch._C._is_any_autocast_enabled
deterministic = torch._C._get_deterministic_algorithms
transforms_active = torch._C._are_functorch_transforms_active
function_modes = torch._C._len_torch_function_stack
require = torch._check
dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
running_backward_node = torch._C._current_autograd_node
next_backward_node_number = torch.autograd._get_sequence_nr
replaying_views = torch.autograd._force_original_view_tracking
bump_versions = torch._C._increment_version
swap_tensors = torch._C._swap_tensor_impl
set_versions = torch._C._autograd._unsafe_set_version_counter
AccumulateGrad = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
is_transformed = _functorch.is_functorch_wrapped_tensor

FAKE_LOG = logging.getLogger(FakeTensor.__module__)
_DYNAMO = os.path.join(os.path.dirname(torch.__file__), "_dynamo", "")
FUNCTION_APPLY = getattr(torch.autograd.Function.apply, "__func__", None)  # in C since torch 2.14
FUNCTION_BASE: Any = torch.autograd.function._SingleLevelFunction


def layers(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensor, then what each `vmap` or `grad` wrapper around it holds."""
    yield tensor
    while is_transformed(tensor):
        tensor = _functorch.get_unwrapped(tensor)
        yield tensor


def physical(tensor: torch.Tensor) -> torch.Tensor:
    while is_transformed(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def vmap_active() -> bool:
    return any(layer.key() == _functorch.TransformType.Vmap for layer in _functorch.get_interpreter_stack() or ())


def generator_identity(generator: Any) -> int:
    """An op is handed another Python object than the one that the program passed."""
    return generator._cdata


def storage_identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def expression_of(number: Any) -> Any:
    """Of a symbolic number, without the cost of putting in what its symbols have since been found to equal."""
    return number.node._expr


def forget_conclusions() -> None:
    """Empties those caches of `ShapeEnv` that take it for granted that no fact is ever withdrawn."""
    for name in ("evaluate_expr", "_inner_evaluate_expr", "guard_or_defer_runtime_assert", "_maybe_guard_rel"):
        if clear := getattr(getattr(ShapeEnv, name, None), "cache_clear", None):
            clear()


def is_ordinary_fake(tensor: FakeTensor) -> bool:
    """Whether its sizes, strides, offset, dtype and device are all that there is to it."""
    is_flagged = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    return tensor.constant is None and tensor.layout is torch.strided and not is_flagged


def new_fake(
    mode: FakeTensorMode, shape: Any, strides: Any, offset: Any, dtype: torch.dtype, device: torch.device, base: Any
) -> FakeTensor:
    """A fake tensor, made without dispatching. It is a view of the memory of `base`, unless that is None."""
    assert mode.shape_env is not None
    storage = None if base is None else base.untyped_storage()
    with in_kernel_invocation_manager(mode), mode.shape_env.suppress_guards():
        if storage is None:
            empty = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        else:
            empty = torch.empty(0, dtype=dtype, device="meta").set_(storage, offset, shape, strides)
    return FakeTensor(mode, empty, device)


def is_composite(op: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), "CompositeImplicitAutograd"
    )


def run_backward(
    results: list[torch.Tensor], seeds: list[torch.Tensor], leaves: list[torch.Tensor], create_graph: bool
) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad`, but a TorchFunctionMode stays on for the user's `backward` methods."""
    return torch.autograd.graph._engine_run_backward(
        tuple(results), tuple(seeds), True, create_graph, tuple(leaves), True, accumulate_grad=False
    )


@cache
def may_save_tensors(kind: type) -> bool:
    """Of a class of autograd's nodes."""
    return any(name.startswith("_raw_saved_") for name in dir(kind))


def saves_result(node: Any, number: int) -> bool:
    return any(hasattr(type(node), f"_raw_saved_result{suffix}") for suffix in ("", number))


def input_metadata(edge: Any) -> Any:
    """The `shape` and `dtype` of the gradient that flows along an edge and, in later versions, its `device`."""
    return edge.node._input_metadata[edge.output_nr]


def undecorated(function: FunctionType) -> tuple[Any, bool]:
    """What `torch.compile` or `torch.compiler.disable` has wrapped, or None; and whether it is the latter."""
    code, attributes = function.__code__, vars(function)
    if code.co_filename == torch._compile.__file__ and "__wrapped__" in attributes:
        return attributes["__wrapped__"], False
    if not code.co_filename.startswith(_DYNAMO):
        return None, False
    inner = attributes.get("_torchdynamo_orig_callable", attributes.get("__wrapped__"))
    return inner, attributes.get("_torchdynamo_disable", False) and code.co_name != "compile_wrapper"


def takes_tensors_unannounced(function: Any) -> bool:
    """`vmap` and its kin wrap their arguments without consulting a function mode."""
    module = getattr(function, "__module__", None) or ""
    return module.startswith("torch._functorch") and not module.endswith("functional_call")


def is_distributed(function: FunctionType) -> bool:
    return function.__code__.co_filename.startswith(os.path.join(os.path.dirname(torch.__file__), "distributed", ""))


def lacks_fake(function: Any, error: Exception) -> bool:
    """Whether an op failed because it cannot run on fake tensors. An extension's may fail so in any way."""
    if isinstance(error, (UnsupportedOperatorException, DynamicOutputShapeException, DataDependentOutputException)):
        return True
    return _name_of(function).partition("::")[0] not in ("", "aten") and not isinstance(error, Error)


def backward_of(op: Any) -> Any:
    """What `register_autograd` has given a custom op, or None."""
    return getattr(OPDEFS.get(_name_of(op)), "_backward_fn", None)


def _name_of(op: Any) -> str:
    """Of an op, and otherwise empty."""
    if isinstance(op, (OpOverload, OpOverloadPacket)):
        return op.name() if isinstance(op, OpOverload) else op._qualified_op_name
    return op._qualname if isinstance(op, CustomOpDef) else ""


def overrides_ops(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__)
    return any("__torch_dispatch__" in vars(base) or "__torch_function__" in vars(base) for base in bases)


def has_script_method(module: Any, name: str) -> bool:
    return "_c" in vars(module) and module._c._has_method(name)


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def port_of(tensor: torch.Tensor) -> tuple[Any, int]:
    with without_torch_function():
        return tensor.grad_fn, tensor.output_nr


def nodes_behind(tensors: list[torch.Tensor], closed: Collection[tuple[Any, int]] = ()) -> set[Any]:
    """Those of the tape that a gradient of these tensors would reach, without passing a `closed` port."""
    nodes, pending = set(), list(map(port_of, tensors))
    while pending:
        node, _ = port = pending.pop()
        if node is not None and node not in nodes and port not in closed:
            nodes.add(node)
            pending += node.next_functions
    return nodes


def leaves_behind(tensors: list[torch.Tensor], closed: Collection[tuple[Any, int]] = ()) -> set[int]:
    """The ids of these tensors, and of the leaves among `nodes_behind`."""
    return {
        *map(id, tensors),
        *(id(node.variable) for node in nodes_behind(tensors, closed) if hasattr(node, "variable")),
    }


def foreign_modes() -> list[Any]:
    """The caller's function and dispatch modes, but for the one that holds the default device."""
    found = [*torch.overrides._get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]
    return [mode for mode in found if not isinstance(mode, torch.utils._device.DeviceContext)]


def forward_ad_level() -> int:
    return torch.autograd.forward_ad._current_level


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """A caller's hooks, such as those of checkpointing, are for the real tensors and not for a trace's."""
    autograd, hooks = torch._C._autograd, []
    while (pair := autograd._top_saved_tensors_default_hooks(True)) is not None:
        hooks.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*pair)


@contextmanager
def without_modes() -> Iterator[None]:
    """Sets aside the caller's dispatch and function modes, but for the one that holds the default device."""
    stack = [torch._C._pop_torch_function_stack() for _ in range(function_modes())][::-1]
    kept = [mode for mode in stack if isinstance(mode, torch.utils._device.DeviceContext)]
    try:
        for mode in kept:
            torch._C._push_on_torch_function_stack(mode)
        with _disable_current_modes():
            yield
    finally:
        for _ in kept:
            torch._C._pop_torch_function_stack()
        for mode in stack:
            torch._C._push_on_torch_function_stack(mode)


@contextmanager
def without_vendor_libraries() -> Iterator[None]:
    cudnn, mkldnn = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    torch._C._set_cudnn_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)
        torch._C._set_mkldnn_enabled(mkldnn)


@contextmanager
def on_real_tensors() -> Iterator[None]:
    """Leaves every mode, so that torch computes as it does outside a trace."""
    with _disable_current_modes(), without_torch_function():
        yield


@contextmanager
def eagerly() -> Iterator[None]:
    """As `on_real_tensors`, and outside `vmap` and `grad` too."""
    with on_real_tensors(), without_transforms():
        yield


check = torch._check
has_kernel = torch._C._dispatch_has_kernel


def has_cpu_kernel(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)


def decomposition_of(op: OpOverload) -> Any:
    return torch._decomp.decomposition_table.get(op)


def has_fused_lstm(dtype: torch.dtype) -> bool:
    """Whether eager hands an LSTM of this dtype on the CPU to oneDNN."""
    if not torch.backends.mkldnn.is_available() or not torch._C._get_mkldnn_enabled():
        return False
    if dtype is torch.float16:
        return not torch.is_grad_enabled() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return dtype is torch.float32 or (dtype is torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


row_pointers = torch._convert_indices_from_coo_to_csr


def selected_count(mask: Any) -> Any:
    """The symbol that fake tensors have given to the number of a mask's true elements, or None."""
    return mask.nonzero_memo


def set_selected_count(mask: Any, count: Any) -> None:
    mask.nonzero_memo = count
