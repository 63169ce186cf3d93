"""The values of `--arg`: Python literals, and tensors described as `f32[1024,64]` or `i64[E]<100`."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import kcompile
from kcompile.cli.mistakes import UsageError

DEFAULT_SIZE = 100

_KEYWORD = re.compile(r"\s*([^\W\d]\w*)\s*=(.*)", re.DOTALL)
_TENSOR = re.compile(r"\s*(\w+\s*\[.*?)(?:<\s*(\w+))?\s*", re.DOTALL)


@dataclass
class _Described:
    text: str
    below: str | None

    def shape(self, sizes: Mapping[str, int]) -> list[int]:
        return [_size(size, sizes) for size in kcompile.spec(self.text).sizes]


def _size(size: int | str, sizes: Mapping[str, int]) -> int:
    return int(size) if str(size).isdecimal() else sizes.get(str(size), DEFAULT_SIZE)


def _parse(text: str) -> Any:
    if described := _TENSOR.fullmatch(text):
        try:
            kcompile.spec(described[1])
        except (kcompile.Error, ValueError) as error:
            raise UsageError(f"--arg {text}: {error}") from None
        return _Described(described[1].strip(), described[2])
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError):
        raise UsageError(f"--arg {text}: expected a tensor such as 'f32[1024,64]', or a Python literal") from None


class Arguments:
    """The `--arg` flags of one command."""

    def __init__(self, texts: Sequence[str], sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self.values: dict[int | str, Any] = {}
        for position, text in enumerate(texts):
            keyword = _KEYWORD.fullmatch(text)
            self.values[keyword[1] if keyword else position] = _parse(keyword[2] if keyword else text)
        self.described = {key: value for key, value in self.values.items() if isinstance(value, _Described)}
        named = {
            name for tensor in self.described.values() for name in (*kcompile.spec(tensor.text).sizes, tensor.below)
        }
        for name in sizes.keys() - named:
            raise UsageError(f"--size {name}: no --arg has a size of that name")

    def as_specs(self, device: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._with({key: kcompile.spec(tensor.text, device=device) for key, tensor in self.described.items()})

    def typical_sizes(self) -> dict[str, int]:
        """What `--size` says of the named sizes. One is traced as at least 2."""
        names = {size for tensor in self.described.values() for size in kcompile.spec(tensor.text).sizes}
        return {name: max(size, 2) for name, size in self.sizes.items() if name in names}

    def as_random_tensors(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Unless given a limit, integers are valid row numbers of every float tensor."""
        floats = [tensor for tensor in self.described.values() if kcompile.spec(tensor.text).dtype.is_floating_point]
        smallest = min((size for tensor in floats for size in tensor.shape(self.sizes)[:1]), default=DEFAULT_SIZE)
        return self._with({key: self._random(tensor, smallest) for key, tensor in self.described.items()})

    def _random(self, tensor: _Described, default_limit: int) -> torch.Tensor:
        dtype, shape = kcompile.spec(tensor.text).dtype, tensor.shape(self.sizes)
        if dtype.is_floating_point or dtype.is_complex:
            if tensor.below:
                raise UsageError(f"--arg {tensor.text}<{tensor.below}: only a tensor of integers takes a limit")
            return torch.randn(shape, dtype=dtype)
        limit = _size(tensor.below, self.sizes) if tensor.below else default_limit
        largest = 1 if dtype == torch.bool else torch.iinfo(dtype).max - 1
        return torch.randint(max(1, min(limit, largest + 1)), shape, dtype=dtype)

    def _with(self, tensors: Mapping[int | str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values = {**self.values, **tensors}
        positional = tuple(value for key, value in values.items() if isinstance(key, int))
        return positional, {key: value for key, value in values.items() if isinstance(key, str)}
