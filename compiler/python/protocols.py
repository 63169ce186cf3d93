"""What CPython does in C, written in Python, so that the interpreter can follow it into the user's methods.

Everything here also runs as it is, when the rest of a frame has to run in eager. The functions under "primitives" are
the leaves: a trace replaces each by one that records what it reads or writes.
"""

from __future__ import annotations

import builtins
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CellType
from typing import Any

MISSING: Any = object()

_IS_SEQUENCE, _IS_MAPPING, _MATCHES_ITSELF = 1 << 5, 1 << 6, 1 << 22  # flags of a type

# ---- primitives


def special(item: Any, name: str) -> Any:
    """The bound method that an operator would use, or None."""
    found = next((vars(kind)[name] for kind in type(item).__mro__ if name in vars(kind)), None)
    return found.__get__(item, type(item)) if hasattr(type(found), "__get__") else found  # type: ignore[union-attr]


def load_global(namespace: dict[str, Any], name: str) -> Any:
    for scope in (namespace, vars(builtins)):
        if name in scope:
            return scope[name]
    raise NameError(f"name '{name}' is not defined", name=name)


def load_cell(cell: CellType, name: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        raise NameError(f"cannot access free variable '{name}' where it is not associated with a value") from None


def loop_iterator(iterable: Any, is_temporary: bool) -> Any:
    """`iter`, for a `for`. `is_temporary` says that a call has just made the iterable."""
    return iter(iterable)


def advance(iterator: Any) -> Any:
    return next(iterator, MISSING)


def joined(*parts: str) -> str:
    return "".join(parts)


def import_module(level: int, names: Any, name: str, namespace: dict[str, Any]) -> Any:
    return __import__(name, namespace, None, names, level)


def drain(iterable: Any, consume: Callable[[Any], None]) -> None:
    for item in iterable:
        consume(item)


# ---- instructions


def same(value: Any) -> Any:
    return value


def throw(error: BaseException) -> Any:
    raise error


def import_from(module: Any, name: str) -> Any:
    found = getattr(module, name, MISSING)
    if found is MISSING:
        found = sys.modules.get(f"{module.__name__}.{name}", MISSING)
    if found is MISSING:
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r}")
    return found


def unpack(iterable: Any, before: int, after: int | None) -> tuple[Any, ...]:
    """The values for `before` names, and if `after` is given, for a starred one and that many more."""
    items, iterator = [], iter(iterable)
    for item in iterator:
        items.append(item)
        if after is None and len(items) > before:
            raise ValueError(f"too many values to unpack (expected {before})")
    if len(items) < before + (after or 0):
        least = "" if after is None else "at least "
        raise ValueError(f"not enough values to unpack (expected {least}{before + (after or 0)}, got {len(items)})")
    if after is None:
        return tuple(items)
    end = len(items) - after
    return (*items[:before], items[before:end], *items[end:])


def merge_keywords(keywords: dict[str, Any], more: Any) -> None:
    for key in more.keys():
        if key in keywords:
            raise TypeError(f"got multiple values for keyword argument '{key}'")
        keywords[key] = more[key]


def context_method(manager: Any, name: str) -> Any:
    method = special(manager, name)
    if method is None:
        raise TypeError(f"'{type(manager).__name__}' object does not support the context manager protocol")
    return method


def enter(manager: Any) -> tuple[Any, Any]:
    leave = context_method(manager, "__exit__")
    return context_method(manager, "__enter__")(), leave


def leave_on_error(leave: Callable[..., Any], error: BaseException) -> Any:
    return leave(type(error), error, None)


def is_sequence(subject: Any) -> bool:
    return bool(type(subject).__flags__ & _IS_SEQUENCE)


def is_mapping(subject: Any) -> bool:
    return bool(type(subject).__flags__ & _IS_MAPPING)


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return _unless_missing([subject.get(key, MISSING) for key in keys])


def match_class(subject: Any, kind: type, names: tuple[str, ...], count: int) -> tuple[Any, ...] | None:
    if not isinstance(subject, kind):
        return None
    fields = getattr(kind, "__match_args__", None)
    itself = [subject] if count and fields is None and kind.__flags__ & _MATCHES_ITSELF else []
    if count > len(fields or itself):
        raise TypeError(f"{kind.__name__}() accepts {len(fields or itself)} positional sub-patterns ({count} given)")
    return _unless_missing(itself + [getattr(subject, name, MISSING) for name in (*(fields or ())[:count], *names)])


def _unless_missing(found: list[Any]) -> tuple[Any, ...] | None:
    for item in found:
        if item is MISSING:
            return None
    return tuple(found)


# ---- objects and operators


def construct(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    made = kind.__new__(kind, *args, **kwargs)
    if issubclass(type(made), kind):
        special(made, "__init__")(*args, **kwargs)
    return made


def attribute_or(owner: Any, name: str, default: Any) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        return default


def cached_attribute(descriptor: Any, owner: Any, kind: Any = None) -> Any:
    """`functools.cached_property`, without the lock that Python 3.11 takes."""
    if owner is not None and descriptor.attrname not in vars(owner):
        vars(owner)[descriptor.attrname] = descriptor.func(owner)
    return descriptor if owner is None else vars(owner)[descriptor.attrname]


def has_attribute(owner: Any, name: str) -> bool:
    return getattr(owner, name, MISSING) is not MISSING


def binary(left: Any, right: Any, names: tuple[str, str, str], symbol: str) -> Any:
    """`names` are those of the method in place (or ""), the plain one and the reflected one."""
    attempts = [(left, names[1], right)]
    if type(left) is not type(right) or symbol in ("==", "!=", "<", "<=", ">", ">="):
        goes_first = type(left) is not type(right) and issubclass(type(right), type(left))
        attempts.insert(0 if goes_first else 1, (right, names[2], left))
    for first, name, second in [(left, names[0], right), *attempts] if names[0] else attempts:
        method = special(first, name)
        result = NotImplemented if method is None else method(second)
        if result is not NotImplemented:
            return result
    if symbol in ("==", "!="):
        return (left is right) == (symbol == "==")
    raise TypeError(f"unsupported operand type(s) for {symbol}: '{type(left).__name__}' and '{type(right).__name__}'")


def not_equal(item: Any, other: Any) -> Any:
    """`object.__ne__`."""
    result = special(item, "__eq__")(other)
    return result if result is NotImplemented else not result


def truth_of(method: Callable[[], Any]) -> bool:
    return bool(method())


def by_index(sequence: Any) -> Iterator[Any]:
    """Iteration over what has only `__getitem__`."""
    index = 0
    while True:
        try:
            item = sequence[index]
        except IndexError:
            return
        yield item
        index += 1


def next_or(iterator: Any, default: Any) -> Any:
    try:
        return next(iterator)
    except StopIteration:
        return default


def contains(items: Any, wanted: Any) -> bool:
    for item in items:
        if item is wanted or item == wanted:
            return True
    return False


def index(items: Any, wanted: Any, start: int = 0, stop: int | None = None) -> int:
    for position in range(len(items))[start:stop]:
        if items[position] is wanted or items[position] == wanted:
            return position
    raise ValueError(f"the value is not in the {type(items).__name__}")


def remove(items: Any, wanted: Any) -> None:
    del items[index(items, wanted)]


def equal_items(first: Any, second: Any) -> bool:
    if len(first) != len(second):
        return False
    for position in range(len(first)):
        if not (first[position] is second[position] or first[position] == second[position]):
            return False
    return True


def call_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def quotient_and_remainder(first: Any, second: Any) -> tuple[Any, Any]:
    return first // second, first % second


def floor(number: Any) -> float:
    """NumPy's, which gives a float."""
    return float(math.floor(number))


def ceil(number: Any) -> float:
    return float(math.ceil(number))


def call_partial(partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    return partial.func(*partial.args, *args, **{**partial.keywords, **kwargs})


def get_attributes(paths: tuple[str, ...], owner: Any) -> Any:
    found = [reduce(getattr, path.split("."), owner) for path in paths]
    return found[0] if len(found) == 1 else tuple(found)


def get_items(keys: tuple[Any, ...], owner: Any) -> Any:
    found = [owner[key] for key in keys]
    return found[0] if len(found) == 1 else tuple(found)


def call_named(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


# ---- containers


def listed(iterable: Iterable[Any]) -> list[Any]:
    return [item for item in iterable]


def update(target: Any, source: Any = (), /, **more: Any) -> None:
    """An `OrderedDict` goes through the `__setitem__` of its subclass, and a `dict` does not."""
    store: Any = operator.setitem if hasattr(target, "move_to_end") else dict.__setitem__
    pairs = [(key, source[key]) for key in source.keys()] if hasattr(source, "keys") else source
    for key, value in (*pairs, *more.items()):
        store(target, key, value)


def update_in_place(target: Any, source: Any) -> Any:
    update(target, source)
    return target


def set_default(target: Any, key: Any, default: Any = None) -> Any:
    if key not in target:
        update(target, [(key, default)])
    return dict.__getitem__(target, key)


def make_default(target: Any, key: Any) -> Any:
    if target.default_factory is None:
        raise KeyError(key)
    value = target[key] = target.default_factory()
    return value


def sort(items: list[Any], /, *, key: Any = None, reverse: bool = False) -> None:
    order = sorted_positions(items if key is None else [key(item) for item in items], reverse)
    items[:] = [items[position] for position in order]


def sorted_positions(keys: list[Any], reverse: bool) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)


def sorted_list(iterable: Iterable[Any], /, **options: Any) -> list[Any]:
    items = list(iterable)
    sort(items, **options)
    return items


# ---- functions of iterables


def with_list(function: Any, iterable: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(list(iterable), *args, **kwargs)


def total(iterable: Any, /, start: Any = 0) -> Any:
    def add(item: Any) -> None:
        nonlocal start
        start = start + item

    drain(iterable, add)
    return start


def any_or_all(iterable: Any, wanted: bool) -> bool:
    for item in iterable:
        if item if wanted else not item:
            return wanted
    return not wanted


def extreme(is_better: Callable[[Any, Any], Any], items: list[Any], key: Any) -> Any:
    best, score = items[0], items[0] if key is None else key(items[0])
    for item in items[1:]:
        if is_better(other := item if key is None else key(item), score):
            best, score = item, other
    return best


def reduce(function: Callable[[Any, Any], Any], iterable: Any, initial: Any = MISSING) -> Any:
    for item in iterable:
        initial = item if initial is MISSING else function(initial, item)
    if initial is MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return initial


def product(iterable: Any, /, *, start: Any = 1) -> Any:
    return reduce(operator.mul, iterable, start)


def enumerated(iterator: Any, count: Any) -> Iterator[Any]:
    for item in iterator:
        yield count, item
        count += 1


def zipped(iterators: list[Any], strict: bool) -> Iterator[Any]:
    while iterators:
        items: list[Any] = []
        for iterator in iterators:
            item = next(iterator, MISSING)
            if item is MISSING:
                if strict and (items or _has_more(iterators[1:])):
                    raise ValueError("zip() arguments have different lengths")
                return
            items.append(item)
        yield tuple(items)


def _has_more(iterators: list[Any]) -> bool:
    return any([next(iterator, MISSING) is not MISSING for iterator in iterators])


def mapped(function: Any, /, *iterables: Any, strict: bool = False) -> Iterator[Any]:
    return (function(*items) for items in zip(*iterables, strict=strict))


def starmap(function: Any, iterable: Any) -> Iterator[Any]:
    return (function(*items) for items in iterable)


def filtered(test: Any, iterable: Any) -> Iterator[Any]:
    return (item for item in iterable if (item if test is None else test(item)))


def chain(*iterables: Any) -> Iterator[Any]:
    return flattened(iterables)


def flattened(iterables: Any) -> Iterator[Any]:
    return (item for iterable in iterables for item in iterable)


def count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    while True:
        yield start
        start += step


def repeat(item: Any, times: int | None = None) -> Iterator[Any]:
    return (item for _ in (count() if times is None else range(times)))


def cycle(iterable: Any) -> Iterator[Any]:
    items = list(iterable)
    return flattened(repeat(items) if items else ())


def islice(iterable: Any, *bounds: Any) -> Iterator[Any]:
    part = slice(*bounds)
    start, step, positions = part.start or 0, part.step or 1, count() if part.stop is None else range(part.stop)
    pairs = zip(positions, iterable, strict=False)
    return (item for position, item in pairs if position >= start and (position - start) % step == 0)


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    running = MISSING if initial is None else initial
    if initial is not None:
        yield running
    for item in iterable:
        running = item if running is MISSING else (func or operator.add)(running, item)
        yield running


# ---- torch


def cond(test: Any, then: Callable[..., Any], otherwise: Callable[..., Any], operands: Any = ()) -> Any:
    return then(*operands) if test else otherwise(*operands)
