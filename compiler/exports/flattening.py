"""The function that an export traces around the user's. The tracer interprets this file."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

_DTYPES: dict[Any, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}


def flattened(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the outline of the result, and its tensors and numbers, each as a new tensor in row-major order."""

    def flat(*args: Any, **kwargs: Any) -> Any:
        tensors: list[torch.Tensor] = []
        return _outline(function(*args, **kwargs), tensors), tensors

    return flat


def _outline(value: Any, tensors: list[torch.Tensor]) -> dict[str, Any]:
    """As the manifest has it, apart from what is `unknown`."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            return {"unknown": "sparse tensor"}
        tensors.append(value.detach().clone(memory_format=torch.contiguous_format))
        return {"tensor": len(tensors) - 1}
    for kind, dtype in _DTYPES.items():
        if isinstance(value, kind):
            tensors.append(torch.full((), value, dtype=dtype, device="cpu"))
            return {"number": len(tensors) - 1}
    if value is None or isinstance(value, str):
        return {"constant": value}
    if isinstance(value, Mapping) and all(isinstance(key, (str, int)) for key in value):
        return {"dict": [[key, _outline(item, tensors)] for key, item in value.items()]}
    if isinstance(value, tuple) and (
        fields := getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
    ):
        return {"namedtuple": [[key, _outline(item, tensors)] for key, item in zip(fields, value, strict=True)]}
    if isinstance(value, (tuple, list)):
        return {"list" if isinstance(value, list) else "tuple": [_outline(item, tensors) for item in value]}
    if dataclasses.is_dataclass(value):
        return {"object": [[key, _outline(item, tensors)] for key, item in vars(value).items()]}
    return {"unknown": type(value).__name__}
