"""What Python's objects hold, besides the items of containers and the entries of a `__dict__`."""

from __future__ import annotations

import array
import contextvars
import functools
import random
import weakref
from collections.abc import Callable, Collection
from types import MappingProxyType, MemberDescriptorType, MethodType
from typing import Any

import numpy
import torch

from kcompile.trace.private import on_real_tensors


def _state_of(generator: torch.Generator) -> bytes:
    with on_real_tensors():
        return generator.get_state().numpy().tobytes()


_FIELDS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
}
_READERS: dict[type, Callable[[Any], Any]] = {
    MappingProxyType: lambda proxy: tuple(proxy.items()),
    **dict.fromkeys([type({}.keys()), type({}.values()), type({}.items()), array.array, memoryview], tuple),
    weakref.ref: lambda reference: reference(),
    contextvars.ContextVar: lambda variable: variable.get(None),
}
_FINGERPRINTS: dict[type, Callable[[Any], Any]] = {
    random.Random: lambda generator: generator.getstate(),
    numpy.random.RandomState: lambda generator: (generator.get_state()[1].tobytes(), generator.get_state()[2:]),
    numpy.random.Generator: lambda generator: repr(generator.bit_generator.state),
    torch.Generator: _state_of,
    numpy.ndarray: lambda items: (items.shape, items.dtype, items.tobytes()),
    bytearray: bytes,
}
_MODULE_GENERATORS = {id(random): vars(random)["_inst"], id(numpy): numpy.random.mtrand._rand}
_MANY = 64  # a container with more plain items than this is compared whole, by C

GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator, torch.Generator)
BUFFERS = (numpy.ndarray, bytearray)


def fields(item: Any) -> tuple[str, ...]:
    """The attributes of an object of a C type."""
    return next((names for kind, names in _FIELDS.items() if isinstance(item, kind)), ())


def reader(item: Any) -> Callable[[Any], Any] | None:
    """For an object of a C type that refers to others, the function that gives them."""
    return next((read for kind, read in _READERS.items() if isinstance(item, kind)), None)


def slots(item: Any) -> list[str]:
    kinds = [kind for kind in type(item).__mro__ if "__slots__" in vars(kind)]
    return [name for kind in kinds for name, member in vars(kind).items() if isinstance(member, MemberDescriptorType)]


def fingerprint(item: Any) -> Any:
    """A value that changes when the state of one of the `GENERATORS` or `BUFFERS` does."""
    return next(read(item) for kind, read in _FINGERPRINTS.items() if isinstance(item, kind))


def generator_behind(item: Any) -> Any:
    """The generator that a module's functions draw from, or else the item."""
    return _MODULE_GENERATORS.get(id(item), item)


def is_long_and_plain(items: Collection[Any]) -> bool:
    return len(items) > _MANY and all(type(item) in (int, float, str, bool) and item == item for item in items)


def typed(items: Collection[Any]) -> tuple[list[Any], list[type]]:
    """Equal for equal items of the same types: 1, 1.0 and True promote differently."""
    return list(items), list(map(type, items))
