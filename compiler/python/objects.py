"""Python's rules for attributes, over traced objects: classes, descriptors and instance dictionaries."""

from __future__ import annotations

import enum
import functools
import operator
import types
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor

from kcompile.python import protocols
from kcompile.python.collecting import Appender, Collected
from kcompile.python.frames import Generator
from kcompile.python.outside import ATOMS, concrete, dictionary, is_changing, lookup, observed
from kcompile.python.session import Tail, call, session
from kcompile.python.stand_ins import STRINGS, Identity, Range
from kcompile.python.state import IS_IMMUTABLE
from kcompile.python.world import DELETED, is_field
from kcompile.trace import private
from kcompile.trace.symbols import SYMBOLIC, kind_of
from kcompile.trace.user_code import is_opaque

METHODS = (FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_STANDS_FOR: dict[type, type] = {
    **dict.fromkeys(STRINGS, str),
    **{Range: range, Identity: int, Appender: list, Generator: types.GeneratorType},
}


def type_of(value: Any) -> type:
    """The class that eager would find."""
    if type(value) is Collected:
        return value.stands_for
    if not isinstance(value, Tensor):
        return _STANDS_FOR.get(type(value)) or session().world.kinds.get(id(value), (value, kind_of(value)))[1]
    tracing = session()
    if id(value) in tracing.world.originals:
        return type(tracing.world.originals[id(value)][1].object)
    return type(value) if tracing.world.is_outer(value) else tracing.world.kinds.get(id(value), (value, Tensor))[1]


def in_class(kind: type, name: str, after: type | None = None) -> Any:
    """What a class has under a name, itself or through its bases, or `DELETED`."""
    world, order = session().world, kind.__mro__
    for base in order[order.index(after) + 1 :] if after else order:
        shadow = None if base.__flags__ & IS_IMMUTABLE else world.shadow(base)
        if (found := vars(base).get(name, DELETED) if shadow is None else shadow.load(name)) is not DELETED:
            return found
    return DELETED


def bound(found: Any, owner: Any, kind: type) -> Any:
    """The attribute, given what the class has. Without an owner it is the class's own."""
    descriptor, world = type(found), session().world
    if descriptor in METHODS:
        return (
            found if owner is DELETED else functools.partial(found, None) if owner is None else MethodType(found, owner)
        )
    if descriptor in (staticmethod, classmethod) or descriptor is property and owner is not DELETED:
        function = found.fget if descriptor is property else found.__func__
        if world.is_outer(found) and function is not None:
            world.pinned(function, getattr(function, "__qualname__", "a method"))
        if descriptor is property:
            return Tail(function or found.__get__, (owner,))
        return function if descriptor is staticmethod else MethodType(function, kind)
    if (get := getattr(descriptor, "__get__", None)) is None or descriptor is MethodType:
        return found
    if owner is DELETED and type(get) is not FunctionType:
        return get(found, None, kind)
    if type(get) is FunctionType:
        return Tail(in_class(descriptor, "__get__"), (found, None if owner is DELETED else owner, kind))
    if is_field(found) and found.__name__ == "__dict__" and not isinstance(owner, type):
        return dictionary(owner)
    if is_field(found) and found.__name__ == "__class__":
        return type_of(owner)
    if is_field(found) and (shadow := world.shadows.get(id(owner))) is not None and not shadow.is_class:
        if (value := shadow.load(found)) is DELETED:
            raise AttributeError(f"'{kind.__name__}' object has no attribute '{found.__name__}'")
        return value
    if is_field(found) and found.__name__ == "__dict__" and (shadow := world.shadow(owner)) is not None:
        world.shadows[id(shadow.contents)] = shadow
        return shadow.contents
    return get(found, owner, kind)


def _get(descriptor: Any, owner: Any, kind: Any = None) -> Any:
    return bound(descriptor, DELETED if owner is None else owner, kind or type_of(owner))


def result_of(value: Any) -> Any:
    return call(value.function, *value.args, **value.kwargs) if type(value) is Tail else value


def special(owner: Any, name: str) -> Any:
    kind = type(owner) if type(owner) in (Collected, Appender, Generator) else type_of(owner)
    found = in_class(kind, name)
    return None if found is DELETED else bound(found, owner, kind)


def own_method(value: Any, *names: str) -> Any:
    """The first of these methods that the value's class has written in Python."""
    if type(value) in ATOMS or type(value) in SYMBOLIC or type_of(value) in (Tensor, torch.nn.Parameter):
        return None
    found = (in_class(type_of(value), name) for name in names)
    return next((MethodType(item, value) for item in found if type(item) is FunctionType), None)


def get_attribute(owner: Any, name: Any, *default: Any) -> Any:
    if default:
        return Tail(protocols.attribute_or, (owner, name, *default))
    name, kind = concrete(name), type(owner)
    if issubclass(kind, enum.Enum) and name in vars(owner) and not name.startswith("_"):
        return observed(getattr, (owner, name), {}, f"{owner}.{name}")
    if kind in (Collected, Appender, Generator) or is_opaque(owner) and _is_untouched(owner):
        return getattr(owner, name)
    if kind in (*SYMBOLIC, *STRINGS):
        found = in_class(type_of(owner), name)
        return (
            bound(found, owner, kind)
            if type(found) in METHODS or name == "__class__"
            else getattr(concrete(owner), name)
        )
    if kind is Range:
        return getattr(owner if name in ("start", "stop", "step") else concrete(owner), name)
    if kind is super:
        return _from_super(owner, name)
    if kind is MethodType:
        return (
            getattr(owner, name)
            if name in dir(MethodType) and name != "__doc__"
            else Tail(getattr, (owner.__func__, name))
        )
    if isinstance(owner, Tensor) and hasattr(Tensor, name) and type_of(owner) in (Tensor, torch.nn.Parameter):
        return _of_tensor(owner, name, _in_tensor(name))
    if issubclass(kind, numpy.ndarray) and session().world.is_outer(owner) and is_field(getattr(kind, name, None)):
        if name == "T" and is_changing(owner):
            session().eagerly("ndarray.T")
        return observed(getattr, (owner, name), {}, f"{session().world.shadows[id(owner)].place.path}.{name}")
    kind = type_of(owner)
    first = in_class(kind, "__getattribute__")
    try:
        if type(first) is not FunctionType:
            found = generic_attribute(owner, name)
        else:
            found = Tail(first, (owner, name))
        return result_of(found) if type(found) is Tail and in_class(kind, "__getattr__") is not DELETED else found
    except AttributeError:
        if (last := in_class(kind, "__getattr__")) is DELETED:
            raise
    return Tail(last, (owner, name))


def _is_untouched(owner: Any) -> bool:
    return (
        not session().world.is_outer(owner)
        and type(owner) not in (*SYMBOLIC, *STRINGS, Range)
        and not isinstance(owner, (Tensor, type, ModuleType))
    )


def _in_tensor(name: str) -> Any:
    return in_class(Tensor, name)


def _of_tensor(tensor: Tensor, name: str, found: Any) -> Any:
    if type(found) in METHODS or name in ("__dict__", "__class__"):
        return bound(found, tensor, Tensor)
    if name == "requires_grad":
        session().ask_whether_on_tape(tensor)
    return Tail(tensor_property, (tensor, name))


def tensor_property(tensor: Tensor, name: str) -> Any:
    return getattr(tensor, name)


def set_tensor_property(tensor: Tensor, name: str, *value: Any) -> None:
    setattr(tensor, name, *value) if value else delattr(tensor, name)


def _is_data_descriptor(found: Any) -> bool:
    return hasattr(type(found), "__set__") or hasattr(type(found), "__delete__")


def generic_attribute(owner: Any, name: Any) -> Any:
    """`object.__getattribute__`, and that of classes and modules."""
    name, kind = concrete(name), type_of(owner)
    found = in_class(kind, name)
    if isinstance(owner, Tensor) and found is not DELETED and found is _in_tensor(name):
        return _of_tensor(owner, name, found)
    if found is not DELETED and _is_data_descriptor(found):
        return bound(found, owner, kind)
    if issubclass(kind, type):
        if (own := in_class(owner, name)) is not DELETED:
            return bound(own, DELETED, owner)
    elif (attributes := dictionary(owner)) is not None:
        is_open = found is DELETED or not issubclass(kind, ModuleType)  # a scripted class has a stub for `forward`
        if is_open and name not in attributes and _fills_itself(owner, name):
            with session().outside():
                made = getattr(owner, name, DELETED)
            if made is not DELETED and name not in attributes:
                return observed(getattr, (owner, name), {})
        if (own := lookup(attributes, name)) is not DELETED:
            return own
    if found is not DELETED:
        return bound(found, owner, kind)
    if type(kind.__getattribute__) is not FunctionType and kind.__getattribute__.__objclass__ not in _GENERIC:  # type: ignore[attr-defined]
        if hasattr(owner, name):
            return observed(getattr, (owner, name), {}) if session().world.is_outer(owner) else getattr(owner, name)
    subject = f"module '{owner.__name__}'" if kind is ModuleType else f"'{kind.__name__}' object"
    raise AttributeError(
        f"{f'type object {owner.__name__!r}' if issubclass(kind, type) else subject} has no attribute '{name}'"
    )


_GENERIC = (object, type, ModuleType, dict, list, tuple)


def _fills_itself(owner: Any, name: str) -> bool:
    """Lazy modules import what is asked of them, and a scripted module binds its methods. That is done for real."""
    if issubclass(type(owner), ModuleType):
        return "__getattr__" in vars(owner) or hasattr(type(owner), "__getattr__")
    return issubclass(type(owner), torch.jit.RecursiveScriptModule) and private.has_script_method(owner, name)


def _from_super(proxy: Any, name: str) -> Any:
    owner, kind = proxy.__self__, proxy.__self_class__
    if name == "__class__" or (found := in_class(kind, name, after=proxy.__thisclass__)) is DELETED:
        return getattr(proxy, name)
    return bound(found, DELETED if owner is kind else owner, kind)


def set_attribute(owner: Any, name: Any, value: Any = DELETED) -> Any:
    """Or deletes it."""
    if is_opaque(owner) and _is_untouched(owner):
        return setattr(owner, concrete(name), value) if value is not DELETED else delattr(owner, concrete(name))
    method = in_class(type_of(owner), "__delattr__" if value is DELETED else "__setattr__")
    if type(method) is FunctionType:
        return Tail(method, (owner, name) if value is DELETED else (owner, name, value))
    return set_generic_attribute(owner, name, value)


def set_generic_attribute(owner: Any, name: Any, value: Any = DELETED) -> Any:
    name, kind, world = concrete(name), type_of(owner), session().world
    session().mutations += 1
    found, shadow, rest = in_class(kind, name), world.shadow(owner), () if value is DELETED else (value,)
    if isinstance(owner, Tensor) and found is not DELETED and found is _in_tensor(name) and _is_data_descriptor(found):
        return Tail(set_tensor_property, (owner, name, *rest))
    if found is not DELETED and _is_data_descriptor(found):
        method = getattr(type(found), "__set__" if rest else "__delete__")
        if type(found) is property and (function := found.fset if rest else found.fdel):
            return Tail(world.pinned(function, name).object if world.is_outer(found) else function, (owner, *rest))
        if type(method) is FunctionType:
            return Tail(method, (found, owner, *rest))
        holds_anything = type(found) is types.MemberDescriptorType or kind is types.CellType
        if shadow is not None:
            return shadow.store(found, value) if holds_anything else session().eagerly(f"setting {name}")
        return method(found, owner, *(rest if holds_anything else map(concrete, rest)))
    if issubclass(kind, type):
        if shadow is not None and not owner.__flags__ & IS_IMMUTABLE:
            return shadow.store(name, value)
        return getattr(type, "__setattr__" if rest else "__delattr__")(owner, name, *rest)
    if (attributes := dictionary(owner)) is None or not rest and lookup(attributes, name) is DELETED:
        raise AttributeError(f"'{kind.__name__}' object has no attribute '{name}'")
    return Tail(operator.setitem if rest else operator.delitem, (attributes, name, *rest))


RULES: dict[Any, Any] = {
    getattr: get_attribute,
    setattr: set_attribute,
    delattr: set_attribute,
    hasattr: lambda owner, name: Tail(protocols.has_attribute, (owner, name)),
    vars: lambda owner: Tail(getattr, (owner, "__dict__")),
    protocols.special: special,
    **{kind.__get__: _get for kind in (*METHODS, property, staticmethod, classmethod, types.MemberDescriptorType)},
    **{kind.__getattribute__: generic_attribute for kind in _GENERIC},
    **{
        getattr(kind, name): set_generic_attribute
        for kind in (object, type, ModuleType, BaseException, types.SimpleNamespace)
        for name in ("__setattr__", "__delattr__")
    },
}
