"""The methods of Python's containers, on the trace's own and on outer ones.

An outer container is read and written key by key, so that only what the function touches is guarded. What would
reorder it, such as `move_to_end` or `pop` from a list, is done for real, as an eager region.
"""

from __future__ import annotations

import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from kcompile.python import protocols
from kcompile.python.outside import ATOMS, Handover, concrete, contents, is_any_key, key
from kcompile.python.sequences import Cursor, Steps
from kcompile.python.session import Tail, call, session
from kcompile.python.state import base_of, items_of
from kcompile.python.world import APPENDED, DELETED, VIEWS, Shadow
from kcompile.trace.symbols import SYMBOLIC

LISTED_BY_C = {list, tuple, torch.Size, deque, set, frozenset, range, str, *VIEWS}
OWNERS = (dict, OrderedDict, defaultdict, MappingProxyType, list, tuple, torch.Size, deque, set, frozenset, *VIEWS)

_KEYED = {
    *"__getitem__ __setitem__ __delitem__ __contains__ get pop insert add discard remove move_to_end rotate".split()
}
_MOVING = {*"append appendleft popleft popitem clear copy __copy__ reverse keys values items __len__".split()}
_MERGING = {*"__add__ __or__ __ror__ extend extendleft __iadd__ __init__".split()}
_WRITING = {
    *"__setitem__ __delitem__ __init__ __iadd__ __imul__ __ior__ __iand__ __isub__ __ixor__ append appendleft".split(),
    *"extend extendleft insert pop popleft popitem remove discard add clear reverse rotate move_to_end update".split(),
    *"intersection_update difference_update symmetric_difference_update".split(),
}
_OF_DICTS = {
    **dict.fromkeys(["update", "__init__"], protocols.update),
    **{
        "__ior__": protocols.update_in_place,
        "setdefault": protocols.set_default,
        "__missing__": protocols.make_default,
    },
}
_OF_SEQUENCES = {"__contains__": protocols.contains, "index": protocols.index, "remove": protocols.remove}


def cursor(kind: str, *parts: Any) -> Cursor:
    return Cursor(Steps(kind, parts), scope=session().recorder.scope)


def listed(iterable: Any) -> list[Any]:
    """A new list of the items."""
    if type(iterable) is set and (shadow := session().world.shadows.get(id(iterable))) is not None:
        return shadow.keys_now()  # a copy would have another order
    return list(contents(iterable)) if type(iterable) in LISTED_BY_C else call(protocols.listed, iterable)


def method(function: Any, container: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, world = function.__name__, session().world
    if id(container) in world.views and name == "__contains__" and VIEWS[type(container)].__name__ == "keys":
        return method(dict.__contains__, world.views[id(container)][1], *args)
    container = contents(container) if type(container) in VIEWS else container
    shadow = world.shadows.get(id(container))
    session().mutations += name in _WRITING
    if shadow is not None and name in ("keys", "values", "items") and type(container) is not MappingProxyType:
        view = function(container)
        return world.views.setdefault(id(view), (view, container))[0]
    if type(container) is set and name == "__iter__":
        return cursor("items", listed(container))
    base = base_of(type(container)) or (dict if type(container) is MappingProxyType else None)
    is_dict, is_sequence = base in (dict, OrderedDict), base in (list, tuple, deque)
    if is_dict and name == "__init__" and isinstance(container, defaultdict):
        function(container, *args[:1])
        args = args[1:]
    if is_dict and name in _OF_DICTS:
        return Tail(_OF_DICTS[name], (container, *args), kwargs)
    if name == "sort":
        return Tail(protocols.sort, (container,), kwargs)
    if name in ("__iter__", "__reversed__"):
        items = container if base in (list, tuple) else list(function(contents(container, with_values=False)))
        steps = cursor("items", items)
        return cursor("reversed", steps.steps) if name == "__reversed__" and items is container else steps
    if is_sequence and name in (*_OF_SEQUENCES, "__eq__", "__ne__") and not _is_simple([container, args[0]]):
        if name in _OF_SEQUENCES:
            return Tail(_OF_SEQUENCES[name], (container, *args))
        if base_of(type(args[0])) is not base:
            return NotImplemented
        return (
            Tail(protocols.equal_items, (container, *args))
            if name == "__eq__"
            else Tail(protocols.not_equal, (container, *args))
        )
    if name in _KEYED and args:
        if shadow is not None and not is_sequence and is_any_key(args[0]):
            session().eagerly(f"{type(container).__name__}.{name}")
        is_slice = is_sequence and type(args[0]) is slice
        first = _position(args[0]) if is_sequence and name not in _OF_SEQUENCES else key(args[0])
        args = (first, *(map(listed, args[1:]) if is_slice else args[1:]))
    elif name in _MERGING and args:
        args = (contents(args[0]) if name in ("__add__", "__or__", "__ror__") else listed(args[0]), *args[1:])
    args = tuple(contents(item) if type(item) in VIEWS and type(container) in VIEWS else item for item in args)
    if base in (set, frozenset) and name not in _KEYED:
        args = tuple(
            set(map(key, listed(item))) if name[0] != "_" or name == "__init__" else contents(item) for item in args
        )
    if shadow is not None and shadow.kind not in (tuple, None):
        rule = (_ON_SEQUENCES if is_sequence else _ON_KEYS).get(name)
        if rule is not None and (result := rule(shadow, *args, **kwargs)) is not NotImplemented:
            return result
        if name in _WRITING:
            session().eagerly(f"{type(container).__name__}.{name}")
        container = contents(container, with_values=name != "keys")
        function = getattr(dict, name) if function.__objclass__ is MappingProxyType else function
    if is_dict and name == "__getitem__" and not dict.__contains__(container, args[0]):
        return _missing(container, args[0])
    if name in _KEYED and not (is_sequence and name in _OF_SEQUENCES) or name in (*_MOVING, *_MERGING) or base is set:
        return function(container, *args, **kwargs)
    if name in ("__mul__", "__rmul__", "__imul__"):
        return function(container, _position(args[0]))
    return Handover(keeps_symbols=True, wraps=False).call(function, (container, *args), kwargs)


def _is_simple(value: Any) -> bool:
    """Whether comparing it calls no method of the user's, and no op."""
    if base_of(type(value)) in (list, tuple) and type(type(value).__eq__) is type(list.__eq__):
        return all(map(_is_simple, items_of(contents(value))))
    return type(concrete(value) if type(value) not in SYMBOLIC else 0) in ATOMS or isinstance(value, type)


def _position(index: Any) -> Any:
    if type(index) is slice:
        return slice(*(None if end is None else _position(end) for end in (index.start, index.stop, index.step)))
    if type(index) is int or not hasattr(type(index), "__index__"):
        return concrete(index)
    return concrete(index.item() if isinstance(index, Tensor) else call(operator.index, index))


def _missing(mapping: Any, name: Any) -> Tail:
    if (fallback := call(protocols.special, mapping, "__missing__")) is None:
        raise KeyError(name)
    return Tail(fallback, (name,))


# ---- outer containers. A rule gives `NotImplemented` where it cannot do without the whole.


def _get(shadow: Shadow, name: Any, default: Any = None) -> Any:
    return default if (value := shadow.load(name)) is DELETED else value


def _get_item(shadow: Shadow, name: Any) -> Any:
    return _missing(shadow.object, name) if (value := shadow.load(name)) is DELETED else value


def _set_item(shadow: Shadow, name: Any, value: Any = True) -> Any:
    """A key that was deleted would come back in its old place. One of the trace's own making is new on each call."""
    is_new = (
        type(name) not in (*ATOMS, tuple) and shadow.world.as_key(name)[0] is name and not shadow.world.shadow(name)
    )
    if shadow.stores.get(name) is DELETED or (is_new and isinstance(name, Tensor)):
        return NotImplemented
    return shadow.store(name, value)


def _pop(shadow: Shadow, *args: Any) -> Any:
    if shadow.kind is set:
        return NotImplemented
    if (value := shadow.load(args[0])) is not DELETED:
        shadow.store(args[0], DELETED)
    elif len(args) == 1:
        raise KeyError(args[0])
    return args[1] if value is DELETED else value


def _delete(shadow: Shadow, name: Any) -> None:
    if not shadow.has(name):
        raise KeyError(name)
    shadow.store(name, DELETED)


def _count_keys(shadow: Shadow) -> Any:
    change = sum((value is not DELETED) - shadow.had(name) for name, value in shadow.stores.items())
    return shadow.length(may_vary=True) + change


def _count_items(shadow: Shadow) -> Any:
    count = shadow.length(may_vary=True) + len(shadow.load(APPENDED))
    return torch.sym_min(count, shadow.object.maxlen) if shadow.kind is deque and shadow.object.maxlen else count


def _index_in(shadow: Shadow, index: Any) -> Any:
    """The key of an item that was there before the call."""
    if type(index) is not int or shadow.kind is deque:
        return None
    index = index + len(shadow.load(APPENDED)) if index < -len(shadow.load(APPENDED)) else index if index >= 0 else None
    if index is None or not -list.__len__(shadow.object) <= index < list.__len__(shadow.object):
        return None
    return index + shadow.length() if index < 0 and shadow.stores.keys() - {APPENDED} else index


def _item_at(shadow: Shadow, index: Any) -> Any:
    if type(index) is int and -len(shadow.load(APPENDED)) <= index < 0 and shadow.kind is list:
        return shadow.load(APPENDED)[index]
    return NotImplemented if (found := _index_in(shadow, index)) is None else shadow.load(found)


def _set_item_at(shadow: Shadow, index: Any, value: Any) -> Any:
    if (found := _index_in(shadow, index)) is None:
        return NotImplemented
    return shadow.store(range(shadow.length())[found], value)


def _extend(shadow: Shadow, items: list[Any]) -> None:
    shadow.store(APPENDED, (*shadow.load(APPENDED), *items))


_ON_KEYS: dict[str, Callable[..., Any]] = {
    "__getitem__": _get_item,
    "get": _get,
    "__contains__": Shadow.has,
    "__len__": _count_keys,
    "__setitem__": _set_item,
    "add": _set_item,
    "pop": _pop,
    "__delitem__": _delete,
    "remove": _delete,
    "discard": lambda shadow, name: shadow.store(name, DELETED),
}
_ON_SEQUENCES: dict[str, Callable[..., Any]] = {
    "__getitem__": _item_at,
    "__setitem__": _set_item_at,
    "__len__": _count_items,
    "extend": _extend,
    "append": lambda shadow, item: _extend(shadow, [item]),
    "__iadd__": lambda shadow, items: _extend(shadow, items) or shadow.object,  # type: ignore[func-returns-value]
}
