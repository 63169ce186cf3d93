"""The builtins that iterate, or make containers, for traced values. `calls` says what a rule is."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy
import torch
from torch import Tensor

from kcompile.python import containers, outside, protocols, sequences
from kcompile.python.collecting import Collected
from kcompile.python.containers import cursor, listed
from kcompile.python.frames import Generator, machine
from kcompile.python.objects import own_method, result_of, special, type_of
from kcompile.python.outside import ATOMS, Handover, concrete, contents, is_lazy, key
from kcompile.python.paths import negated
from kcompile.python.protocols import MISSING
from kcompile.python.sequences import Cursor, Steps
from kcompile.python.session import UNSEEN, Tail, call, instead, session
from kcompile.python.stand_ins import Range
from kcompile.python.state import base_of
from kcompile.trace.recorder import active
from kcompile.trace.symbols import SYMBOLIC, kind_of


def _extreme(builtin: Any, is_better: Any, on_sizes: Any) -> Callable[..., Any]:
    def apply(*args: Any, key: Any = None, **default: Any) -> Any:
        items = listed(args[0]) if len(args) == 1 else list(args)
        if not items:
            return builtin(items, **default)
        kinds = set(map(kind_of, items))
        if key is None and kinds == {int}:
            return functools.reduce(on_sizes, items)
        if key is None and kinds == {float} and is_lazy(items):
            return functools.reduce(lambda a, b: active().symbols.apply(builtin, float, (a, b)), items)
        return Tail(protocols.extreme, (is_better, items, key))

    return apply


def _sum(items: Any, /, start: Any = 0) -> Any:
    if type(items) is Generator and machine().can_drain(items):  # type: ignore[attr-defined]
        return Tail(protocols.total, (items, start))
    if type(items) not in (list, tuple):
        return Tail(protocols.with_list, (sum, items, start))
    is_plain = all(type(item) in ATOMS for item in contents(items)) and type(start) in ATOMS
    return UNSEEN if is_plain else Tail(protocols.reduce, (operator.add, items, start))


def _any(items: Any, wanted: bool = True) -> Any:
    """Conditions on data are all computed, and joined without a branch, unless computing one has an effect."""
    tracing, line = session(), active().line()
    if isinstance(items, Tensor) and items.dim() == 1:
        return call(bool, items.any() if wanted else items.all())
    if line in tracing.forks and type(items) is Generator:
        return Tail(protocols.any_or_all, (items, wanted))
    found, iterator = False, call(iter, items)
    while found is not True:
        before = tracing.mutations + len(tracing.deferred) + len(active().scope.effects)
        item = call(next, iterator, MISSING)
        if found is not False and before != tracing.mutations + len(tracing.deferred) + len(active().scope.effects):
            tracing.assumed_at.add(line)
        if item is MISSING:
            break
        condition = call(bool, item) if wanted else negated(call(bool, item))
        found = found if condition is False else condition if found is False or condition is True else found | condition
    return found if wanted else negated(found)


def _range(*args: Any) -> Any:
    numbers = [call(operator.index, item) if type(item) is not int else item for item in args]
    if not any(type(number) in SYMBOLIC for number in numbers) or not 0 < len(args) <= 3:
        return range(*numbers)
    return Range(*((0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]))


def _iter(value: Any, *sentinel: Any) -> Any:
    kind = type(value)
    if sentinel or type_of(value) is str:
        return UNSEEN if sentinel else cursor("items", concrete(value))
    if kind in (Cursor, Generator):
        return value
    if isinstance(value, Tensor) and value.dim():
        return cursor("rows", value, 0)
    if kind is Collected:
        is_rows = value.is_whole and not value.earlier and not value.holds_numbers
        return cursor("rows", value.rows, 0) if is_rows else cursor("items", value.data)
    if kind in (range, Range):
        return cursor("items", value)
    if isinstance(value, numpy.ndarray):
        return cursor("items", value)
    if (method := result_of(special(value, "__iter__"))) is not None:
        return value if hasattr(kind, "__next__") and type(method.__func__) is not FunctionType else Tail(method)
    return Tail(protocols.by_index, (value,)) if hasattr(kind, "__getitem__") else UNSEEN


def _loop_iterator(iterable: Any, is_temporary: bool) -> Any:
    iterator = call(iter, iterable)
    if type(iterator) is Cursor:
        iterator.is_private |= is_temporary or iterator is not iterable
    return iterator


def _next(iterator: Any, *default: Any) -> Any:
    recorder = active()
    if type(iterator) in (Cursor, Generator):
        if (iterator.scope or recorder.root) is not recorder.scope and not getattr(iterator, "is_private", False):
            raise recorder.refusal("a branch or loop on tensor values uses an iterator made outside it")
        try:
            return sequences.step(iterator) if type(iterator) is Cursor else next(iterator)
        except StopIteration:
            if not default:
                raise
            return default[0]
    if default:
        return Tail(protocols.next_or, (iterator, *default))
    if (method := own_method(iterator, "__next__")) is not None:
        return Tail(method)
    if (shadow := session().world.shadows.get(id(iterator))) is not None:
        outside.refuse_iterator(shadow)
    return next(iterator)


def _steps_of(iterable: Any) -> tuple[Any, Steps | None]:
    """Its iterator, and the steps of that, if nothing else can move it."""
    iterator = call(iter, iterable)
    is_fresh = type(iterator) is Cursor and type(iterator.index) is int and iterator.index == 0
    is_own = iterator is not iterable or is_fresh and iterator.steps.kind in ("enumerate", "zip", "reversed")
    return iterator, iterator.steps if is_fresh and is_own else None


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    iterator, steps = _steps_of(iterable)
    return cursor("enumerate", steps, start) if steps else Tail(protocols.enumerated, (iterator, start))


def _zip(*iterables: Any, strict: bool = False) -> Any:
    pairs = list(map(_steps_of, iterables))
    steps = [item for _, item in pairs if item]
    if steps and len(steps) == len(pairs) and (not strict or all(item.count() == steps[0].count() for item in steps)):
        return cursor("zip", *steps)
    return Tail(protocols.zipped, ([iterator for iterator, _ in pairs], strict))


def _reversed(sequence: Any) -> Any:
    if type_of(sequence) not in (range, str, Tensor) and (method := result_of(special(sequence, "__reversed__"))):
        return Tail(method)
    return cursor("reversed", _steps_of(sequence)[1] or Steps("items", (sequence,)))


def _unpack(iterable: Any, before: int, after: int | None) -> Any:
    if type(iterable) in (tuple, torch.Size) and len(iterable) == before and after is None:
        return tuple(iterable)
    return UNSEEN


def _filled(kind: Any) -> Callable[..., Any]:
    """The constructor of a mutable container."""
    return lambda *args, **kwargs: Tail(protocols.construct, (kind, *args), kwargs) if args or kwargs else kind()


def _dict(*args: Any, **kwargs: Any) -> Any:
    source = args[0] if args else ()
    if type(source) is dict or type(source) in (list, tuple) and all(type(pair) is tuple for pair in contents(source)):
        pairs = contents(source).items() if type(source) is dict else contents(source)
        return {key(name): value for name, value in pairs} | kwargs
    return _filled(dict)(*args, **kwargs)


def _list(items: Any = ()) -> Any:
    return listed(items) if type(items) in containers.LISTED_BY_C else Tail(protocols.listed, (items,))


def _of_list(make: Callable[..., Any], function: Any) -> Callable[..., Any]:
    """A function of an iterable, which may run the user's code."""

    def apply(items: Any = (), /, *args: Any, **kwargs: Any) -> Any:
        if type(items) in (list, tuple, torch.Size):
            return make(items if type(items) is tuple else listed(items), *args, **kwargs)
        return Tail(protocols.with_list, (function, items, *args), kwargs)

    return apply


def _combining(function: Any, count: int | None) -> Callable[..., Any]:
    """One of `itertools`, whose first `count` arguments are iterables."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        rest = map(concrete, args[count:]) if count else ()
        return cursor("items", list(function(*map(listed, args[:count]), *rest, **kwargs)))

    return apply


def _of_base(name: str, function: Any) -> Callable[..., Any]:
    """A subclass's own iterator takes no notice of the methods that it overrides."""

    def apply(items: Any, *args: Any) -> Any:
        base = base_of(type(items))
        found = containers.method(getattr(base, name), items, *args) if base else call(function, items, *args)
        return found if args else concrete(found)

    return apply


_WRITTEN_IN_PYTHON: dict[Any, Any] = {
    **{
        getattr(itertools, name): getattr(protocols, name)
        for name in "chain count repeat cycle islice accumulate starmap".split()
    },
    itertools.chain.from_iterable: protocols.flattened,
    map: protocols.mapped,
    filter: protocols.filtered,
    sorted: protocols.sorted_list,
    functools.reduce: protocols.reduce,
    math.prod: protocols.product,
}

RULES: dict[Any, Callable[..., Any]] = {
    **{function: instead(twin) for function, twin in _WRITTEN_IN_PYTHON.items()},
    **{kind: _filled(kind) for kind in (set, collections.OrderedDict, collections.defaultdict, collections.deque)},
    **{function: _combining(function, None) for function in (itertools.product, itertools.zip_longest)},
    **{
        function: _combining(function, 1)
        for function in (itertools.permutations, itertools.combinations, itertools.pairwise)
    },
    max: _extreme(max, operator.gt, torch.sym_max),
    min: _extreme(min, operator.lt, torch.sym_min),
    sum: _sum,
    any: _any,
    all: functools.partial(_any, wanted=False),
    range: _range,
    iter: _iter,
    next: _next,
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    list: _list,
    dict: _dict,
    tuple: _of_list(tuple, tuple),
    frozenset: _of_list(lambda items: frozenset(map(key, items)), frozenset),
    tuple.__new__: lambda kind, items=(): tuple.__new__(kind, listed(items)),
    dict.fromkeys: lambda names, value=None: dict.fromkeys(map(key, listed(names)), value),
    protocols.unpack: _unpack,
    protocols.loop_iterator: _loop_iterator,
    protocols.advance: lambda iterator: _next(iterator, MISSING),
    protocols.sorted_positions: lambda *args: Handover(True, False).call(protocols.sorted_positions, args, {}),
    protocols.drain: lambda generator, consume: machine().drain(generator, consume),  # type: ignore[attr-defined]
    sequences.step: _next,
    sequences.raw_length: _of_base("__len__", len),
    sequences.raw_item: _of_base("__getitem__", operator.getitem),
}
