"""What a running program takes from torch's private modules. The tracer's own list would import the tracer."""

from __future__ import annotations

from typing import Any

import torch

_C: Any = torch._C

TensorGuards = _C._dynamo.guards.TensorGuards
below_autograd = _C._AutoDispatchBelowADInplaceOrView
without_autocast = _C._DisableAutocast
transforms_active = _C._are_functorch_transforms_active
is_legacy_batched = _C._functorch.is_legacy_batchedtensor
unwrap_if_dead = _C._functorch.unwrap_if_dead
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
set_grad_enabled = _C._set_grad_enabled
bump_versions = _C._increment_version
empty_on_cpu = _C._dynamo.guards._empty_strided_cpu
empty_on_current_gpu = _C._dynamo.guards._empty_strided_cuda
current_gpu: Any = getattr(_C, "_cuda_getDevice", None)  # a torch without CUDA has neither this nor the next
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
EXTENSION_FILE: str = _C.__file__  # the libraries that torch has loaded can be found through it


def results_of(op: Any) -> list[Any]:
    return op._schema.returns


def users_of(storage: torch.UntypedStorage) -> int:
    return _C._storage_Use_Count(storage._cdata)


def hide_from_dynamo(function: Any) -> None:
    """Under an outer `torch.compile`, the call is a graph break, and nothing below it is traced."""
    frames = _C._dynamo.eval_frame
    function._torchdynamo_disable = True
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def direct_apply(function: Any) -> Any:
    """A Function's `apply` without the microseconds of Python that look for `torch.func` transforms."""
    return super(torch.autograd.function._SingleLevelFunction, function).apply
