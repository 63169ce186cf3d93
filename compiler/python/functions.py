"""Python's builtins, operators and `math`, for traced values.

A rule takes the function's arguments, and gives its result, or a `Tail` for the interpreter to go on with.
"""

from __future__ import annotations

import builtins
import collections
import functools
import itertools
import logging
import math
import operator
import sys
import types
import warnings
import weakref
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
from kcompile.python.objects import in_class, result_of, special, type_of
from kcompile.python.outside import ATOMS, Handover, concrete, contents, frozen, is_lazy, key, lookup, observed
from kcompile.python.paths import negated, truth
from kcompile.python.protocols import MISSING
from kcompile.python.sequences import Cursor, Steps
from kcompile.python.session import Tail, call, session
from kcompile.python.stand_ins import STRINGS, Identity, Range, Text
from kcompile.python.state import base_of
from kcompile.python.world import DELETED
from kcompile.trace.recorder import active
from kcompile.trace.symbols import NUMBERS, SYMBOLIC, is_unbacked, kind_of
from kcompile.trees import leaves

UNSEEN: Any = object()  # from a rule: call the function itself, as any that cannot be seen

_SYMBOLS = dict(add="+", sub="-", mul="*", matmul="@", truediv="/", floordiv="//", mod="%", pow="**")
_SYMBOLS |= {"lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"}
_MIRRORED = dict(lt=("gt", "<"), le=("ge", "<="), gt=("lt", ">"), ge=("le", ">="), eq=("eq", "=="), ne=("ne", "!="))
_ROUNDED_IN_ORDER = {"add", "sub", "mul", "pow", "floordiv", "mod"}  # sympy would regroup these on floats
_INTEGER_MATH = {"comb", "factorial", "gcd", "isqrt", "lcm", "perm"}
_BOOLEAN_MATH = {"isfinite", "isinf", "isnan"}
_OTHER_MATH = {"dist", "frexp", "fsum", "isclose", "modf", "prod", "sumprod", "ceil", "floor", "trunc"}
_SHARED_WITH_NUMPY = ("sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos", "tanh", "prod")


def own_method(value: Any, *names: str) -> Any:
    """The first of these methods that the value's class has written in Python."""
    if type(value) in ATOMS or type(value) in SYMBOLIC or type_of(value) in (Tensor, torch.nn.Parameter):
        return None
    found = (in_class(type_of(value), name) for name in names)
    return next((types.MethodType(item, value) for item in found if type(item) is FunctionType), None)


# ---- operators


def _is_basic(value: Any) -> bool:
    return type(value) in (*ATOMS, *SYMBOLIC, *STRINGS, Range, Identity) or isinstance(value, (Tensor, numpy.generic))


def _binary(name: str, symbol: str, reflected: str, in_place: bool = False) -> Callable[..., Any]:
    names = (f"__i{name}__" if in_place else "", f"__{name}__", f"__{reflected}__")

    def apply(left: Any, right: Any) -> Any:
        if (
            type_of(left) is str
            and (name == "mod" or name == "add" and type_of(right) is str)
            and is_lazy((left, right))
        ):
            return Text(getattr(operator, names[1]), frozen((left, right)), {})
        if torch.SymFloat in (type(left), type(right)) and isinstance(left, NUMBERS) and isinstance(right, NUMBERS):
            if name in _ROUNDED_IN_ORDER:
                return active().symbols.apply(getattr(operator, name), float, (_number(left), _number(right)))
        if isinstance(left, NUMBERS) and isinstance(right, NUMBERS) and symbol not in ("&", "|", "^"):
            left, right = _number(left), _number(right)
            if name == "pow" and torch.SymInt in (type(left), type(right)) and kind_of(right) is int and right < 0:
                return active().symbols.apply(operator.pow, float, (left, right))
            return getattr(operator, names[1])(left, right)
        if (_is_basic(left) or isinstance(left, numpy.ndarray)) and (
            _is_basic(right) or isinstance(right, numpy.ndarray)
        ):
            return UNSEEN
        return Tail(protocols.binary, (left, right, names, symbol))

    return apply


def _unary(name: str) -> Callable[..., Any]:
    def apply(value: Any, *rest: Any) -> Any:
        if name == "__round__" and type(value) in SYMBOLIC and rest and rest[0] is not None:
            return active().symbols.apply(round, kind_of(value), (value, *rest))
        if name == "__index__" and (isinstance(value, Tensor) or type(value) in SYMBOLIC):
            return _number(value) if not isinstance(value, Tensor) or not value.is_floating_point() else UNSEEN
        if type(value) in SYMBOLIC:
            return getattr(_number(value), name)()
        return Tail(method, rest) if (method := own_method(value, name)) else UNSEEN

    return apply


def _item(name: str) -> Callable[..., Any]:
    def apply(owner: Any, *args: Any) -> Any:
        if type(owner) is Range and name == "__getitem__" and isinstance(args[0], NUMBERS):
            count = sequences.length(owner)
            if -count <= args[0] < count:
                return Steps("items", (owner,)).item(args[0] + count if args[0] < 0 else args[0])
        if isinstance(owner, Tensor) and name == "__contains__":
            return (owner == args[0]).any().item()
        if (
            type_of(owner) in (Tensor, torch.nn.Parameter, str, range)
            or isinstance(owner, type)
            and type(owner) is type
        ):
            return UNSEEN
        if (method := result_of(special(owner, name))) is not None:
            return Tail(method, args)
        return Tail(protocols.contains, (owner, *args)) if name == "__contains__" else UNSEEN

    return apply


def _is(first: Any, second: Any) -> Any:
    tracing = session()
    if type_of(first) is not type_of(second):
        return False
    if type_of(first) is bool and (is_unbacked(first) or is_unbacked(second)):
        return (first & second) | (negated(first) & negated(second))
    if first is second or type(first) in (*SYMBOLIC, *STRINGS) or type(second) in (*SYMBOLIC, *STRINGS):
        return first is second or concrete(first) is concrete(second)
    if isinstance(first, Tensor):
        pairs = itertools.product(tracing.origins(first), tracing.origins(second))
        return functools.reduce(operator.or_, (a & b for (a, x), (b, y) in pairs if x is y), False)
    tracing.world.distinguish(first)
    return False


def _truth(value: Any) -> Any:
    """A bool, or a condition on data."""
    if type(value) in ATOMS or type(value) in SYMBOLIC or isinstance(value, Tensor):
        return truth(value)
    if (method := own_method(value, "__bool__", "__len__")) is not None:
        return Tail(protocols.truth_of, (method,))
    if base_of(type_of(value)) or type(value) is types.MappingProxyType:
        shadow = session().world.shadows.get(id(value))
        return shadow.is_filled() if shadow is not None and not shadow.stores else truth(call(len, value) != 0)
    return UNSEEN if hasattr(type_of(value), "__bool__") or hasattr(type_of(value), "__len__") else True


def _bool(value: Any = False) -> Any:
    condition = _truth(value)
    return condition.item() if isinstance(condition, Tensor) else condition


def _not(value: Any) -> Any:
    return negated(call(bool, value))


def _length(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.size(0) if value.dim() else UNSEEN
    if type(value) in (Collected, Range):
        return value.size() if type(value) is Collected else sequences.length(value)
    return Tail(method) if (method := result_of(special(value, "__len__"))) else UNSEEN


# ---- numbers


def _number(value: Any) -> Any:
    value = value.item() if isinstance(value, Tensor) else value
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else value


def _converter(symbolic: Callable[[Any], Any], *names: str) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], (Tensor, *SYMBOLIC)):
            return symbolic(_number(args[0]))
        return Tail(method) if len(args) == 1 and (method := own_method(args[0], *names)) else UNSEEN

    return convert


def _mathematical(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__
    kind = int if name in _INTEGER_MATH else bool if name in _BOOLEAN_MATH else float

    def apply(*args: Any) -> Any:
        numbers = tuple(map(_number, args))
        if any(isinstance(number, SYMBOLIC) for number in numbers) and all(isinstance(n, NUMBERS) for n in numbers):
            return active().symbols.apply(function, kind, numbers)
        return UNSEEN

    return apply


def _like_math(scalar: Callable[..., Any], takes_sequence: bool = False) -> Callable[..., Any]:
    """One of NumPy's functions, which would force a symbolic number to a constant."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        numbers = list(leaves(args)) if not any(map(session().world.is_outer, args)) else []
        is_symbolic = any(isinstance(n, SYMBOLIC) for n in numbers) and all(isinstance(n, NUMBERS) for n in numbers)
        is_taken = is_symbolic and isinstance(args[0], NUMBERS) != takes_sequence and not kwargs
        return Tail(scalar, args) if is_taken else UNSEEN

    return apply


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
    """Conditions on data are all computed, and joined without a branch."""
    if isinstance(items, Tensor) and items.dim() == 1:
        return _bool(items.any() if wanted else items.all())
    found, iterator = False, call(iter, items)
    while found is not True and (item := call(next, iterator, MISSING)) is not MISSING:
        condition = call(bool, item) if wanted else negated(call(bool, item))
        found = found if condition is False else condition if found is False or condition is True else found | condition
    return found if wanted else negated(found)


def _range(*args: Any) -> Any:
    numbers = [call(operator.index, item) if type(item) is not int else item for item in args]
    if not any(type(number) in SYMBOLIC for number in numbers) or not 0 < len(args) <= 3:
        return range(*numbers)
    return Range(*((0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]))


# ---- iteration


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
    return listed(items) if type(items) in (list, tuple, torch.Size) else Tail(protocols.listed, (items,))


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


def _getter(kind: Any, apply: Any) -> Callable[..., Any]:
    def get(getter: Any, owner: Any) -> Any:
        make, args = (
            observed(kind.__reduce__, (getter,), {}) if session().world.is_outer(getter) else getter.__reduce__()
        )
        if kind is not operator.methodcaller:
            return Tail(apply, (args, owner))
        return Tail(apply, (args[0], owner, *args[1:])) if make is kind else session().eagerly("methodcaller")

    return get


# ---- objects


def _is_instance(value: Any, kinds: Any) -> bool:
    kind, kinds = type_of(value), Handover(keeps_symbols=False, wraps=False).plain(kinds)
    if kind is type(value) and not isinstance(value, Tensor):
        return isinstance(value, kinds)
    return issubclass(kind, kinds) or (isinstance(value, Tensor) and isinstance(value, kinds))


def _type(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1:
        return type_of(args[0])
    return _made(type(concrete(args[0]), *map(contents, args[1:]), **kwargs))


def _made(kind: type) -> type:
    session().world.made[id(kind)] = kind
    return kind


def _build_class(body: FunctionType, name: str, *bases: Any, **options: Any) -> Any:
    """Its body runs as it is."""
    outside.guard_reads_of(body, is_own=True)
    return _made(builtins.__build_class__(body, name, *bases, **options))


def _id(value: Any) -> Any:
    session().world.distinguish(value := concrete(value))
    identity = Identity(id(value))
    identity.of = value
    return identity


def _load_global(namespace: dict[str, Any], name: str) -> Any:
    if (value := lookup(namespace, name)) is not DELETED:
        return value
    return protocols.load_global({}, name)


def _load_cell(cell: Any, name: str) -> Any:
    shadow = session().world.shadows.get(id(cell))
    if shadow is not None and not shadow.reads:
        shadow.rename(name)
    try:
        return result_of(special(cell, "cell_contents"))
    except (AttributeError, ValueError):
        if name in session().unbound:
            raise session().unbound[name] from None
    return protocols.load_cell(types.CellType(), name)


def _for_real(function: Any) -> Callable[..., Any]:
    """An import happens once: it is neither guarded nor traced."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        args = tuple(item if type(item) is dict else concrete(item) for item in args)
        with session().outside():
            return function(*args, **kwargs)

    return apply


def _eval(source: Any, namespace: Any = None, variables: Any = None) -> Any:
    if type(source := concrete(source)) is not str or namespace is None:
        session().eagerly("eval")
    variables = {name: value for name, value in contents(variables or {}).items() if name.isidentifier()}
    code = compile(f"lambda {', '.join(variables)}: ({source}\n)", "<string>", "eval").co_consts[0]
    return Tail(FunctionType(code, namespace), (), variables)


def _exception_info() -> tuple[Any, ...]:
    error = machine().handled()
    return (None, None, None) if error is None else (type(error), error, None)


# ---- text


def _text(function: Any, *names: str) -> Callable[..., Any]:
    """`names` are the methods that the function would look for."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        if args and names and (method := own_method(args[0], *names)):
            return Tail(method, (args[1:] or ("",)) if method.__func__.__name__ == "__format__" else ())
        if len(args) == 1 and type(args[0]) in STRINGS and function in (str, format):
            return args[0]
        return Text(function, frozen(args), frozen(kwargs)) if is_lazy((args, kwargs)) else UNSEEN

    return apply


def _join(separator: Any, items: Any) -> Any:
    text = Text(str.join, (separator, listed(items)), {})
    return text if is_lazy(text.args) else concrete(text)


def _shown(value: Any) -> Any:
    """An object describes itself now, while it is as the function has left it."""
    return call(str, value) if own_method(value, "__str__", "__repr__") and not base_of(type(value)) else frozen(value)


def _print(*args: Any, **kwargs: Any) -> None:
    session().defer(print, tuple(map(_shown, args)), kwargs)


def _log(logger: Any, *args: Any, **kwargs: Any) -> None:
    session().defer(logging.Logger._log, (logger, *frozen(args)), frozen(kwargs))


def _warn(text: Any, category: Any = None, stacklevel: int = 1, source: Any = None, **options: Any) -> None:
    line = active().line()
    place = (line.file, line.number) if line else ("<kcompile>", 0)
    registry = session().world.pinned(_WARNED.setdefault(place[0], {}), "the warnings so far").object
    session().defer(warnings.warn_explicit, (text, category or UserWarning, *place), {"registry": registry})


_WARNED: dict[str, dict[Any, Any]] = {}  # for each file, the warnings that have been shown


def _holding(function: Any) -> Callable[..., Any]:
    """A function that keeps its arguments, or asks only for their classes."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def _observing(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: observed(function, args, kwargs)


def _forwarding(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: Tail(function, args, kwargs)


def _dereference(reference: Any) -> Any:
    return observed(weakref.ref.__call__, (reference,), {}) if session().world.is_outer(reference) else reference()


_HOLDING = (
    *(object.__new__, object.__init_subclass__, dict.__new__, list.__new__, set.__new__, callable),
    *(collections.OrderedDict.__new__, collections.deque.__new__, collections.defaultdict.__new__, super, slice),
    *(functools.partial, types.MethodType, types.SimpleNamespace, property, staticmethod, classmethod, weakref.ref),
    *(issubclass, types.CellType, BaseException.with_traceback, Generator.send, Generator.throw, Generator.close),
    Generator.__next__,
)
_FORWARDED: dict[Any, Any] = {
    **{map: protocols.mapped, filter: protocols.filtered, sorted: protocols.sorted_list},
    **{functools.reduce: protocols.reduce, math.prod: protocols.product, object.__ne__: protocols.not_equal},
    **{getattr(itertools, name): getattr(protocols, name) for name in "chain count repeat cycle islice".split()},
    **{itertools.accumulate: protocols.accumulate, itertools.starmap: protocols.starmap},
    **{itertools.chain.from_iterable: protocols.flattened, functools.partial.__call__: protocols.call_partial},
    **{functools.cached_property.__get__: protocols.cached_attribute},
    **{type.__call__: protocols.construct, operator.call: protocols.call_function},
}

RULES: dict[Any, Callable[..., Any]] = {
    **{getattr(operator, f"__{name}__"): _binary(name, sign, f"r{name}") for name, sign in _SYMBOLS.items()},
    **{getattr(operator, f"__i{name}__"): _binary(name, sign, f"r{name}", True) for name, sign in _SYMBOLS.items()},
    **{getattr(operator, name): _binary(name, sign, other) for name, (other, sign) in _MIRRORED.items()},
    **{getattr(operator, name): _unary(f"__{name}__") for name in ("neg", "pos", "invert", "index", "abs")},
    **{function: _unary(f"__{function.__name__}__") for function in (abs, round)},
    **{getattr(operator, name): _item(f"__{name}__") for name in ("getitem", "setitem", "delitem", "contains")},
    **{
        function: _mathematical(function)
        for name, function in vars(math).items()
        if callable(function) and name[0] != "_" and name not in _OTHER_MATH
    },
    **{function: _converter(function, f"__{function.__name__}__") for function in (math.floor, math.ceil, math.trunc)},
    **{getattr(numpy, name): _like_math(getattr(math, name), name == "prod") for name in _SHARED_WITH_NUMPY},
    **{numpy.floor: _like_math(protocols.floor), numpy.ceil: _like_math(protocols.ceil)},
    **{function: _holding(function) for function in _HOLDING},
    **{function: _forwarding(twin) for function, twin in _FORWARDED.items()},
    **{kind: _filled(kind) for kind in (set, collections.OrderedDict, collections.defaultdict, collections.deque)},
    **{function: _combining(function, None) for function in (itertools.product, itertools.zip_longest)},
    **{
        function: _combining(function, 1)
        for function in (itertools.permutations, itertools.combinations, itertools.pairwise)
    },
    **{function: _observing(function) for function in (logging.getLogger, logging.Logger.isEnabledFor)},
    **{
        function: _for_real(function)
        for function in (protocols.import_module, builtins.__import__, sys.modules["importlib"].import_module)
    },
    **{function: _text(function) for function in (str.format, protocols.joined, ascii)},
    **{str: _text(str, "__str__", "__repr__"), repr: _text(repr, "__repr__"), str.join: _join},
    **{format: _text(format, "__format__", "__str__", "__repr__"), print: _print},
    **{logging.Logger._log: _log, warnings.warn: _warn, sys.exc_info: _exception_info, eval: _eval},
    **{operator.is_: _is, operator.truth: _truth, operator.not_: _not, bool: _bool, len: _length, id: _id},
    **{int: _converter(torch.sym_int, "__int__", "__index__"), float: _converter(torch.sym_float, "__float__")},
    **{max: _extreme(max, operator.gt, torch.sym_max), min: _extreme(min, operator.lt, torch.sym_min), sum: _sum},
    **{any: _any, all: functools.partial(_any, wanted=False), range: _range, list: _list, dict: _dict},
    **{iter: _iter, next: _next, enumerate: _enumerate, zip: _zip, reversed: _reversed, protocols.unpack: _unpack},
    **{
        isinstance: _is_instance,
        type: _type,
        builtins.__build_class__: _build_class,
        weakref.ref.__call__: _dereference,
    },
    **{protocols.load_global: _load_global, protocols.load_cell: _load_cell, protocols.loop_iterator: _loop_iterator},
    protocols.advance: lambda iterator: _next(iterator, MISSING),
    protocols.sorted_positions: lambda *args: Handover(True, False).call(protocols.sorted_positions, args, {}),
    protocols.drain: lambda generator, consume: machine().drain(generator, consume),  # type: ignore[attr-defined]
    sequences.step: _next,
    sequences.raw_length: lambda items: concrete(
        containers.method(base.__len__, items) if (base := base_of(type(items))) else call(len, items)
    ),
    sequences.raw_item: lambda items, index: (
        containers.method(base.__getitem__, items, index)
        if (base := base_of(type(items)))
        else call(operator.getitem, items, index)
    ),
    tuple: _of_list(tuple, tuple),
    frozenset: _of_list(lambda items: frozenset(map(key, items)), frozenset),
    tuple.__new__: lambda kind, items=(): tuple.__new__(kind, listed(items)),
    dict.fromkeys: lambda names, value=None: dict.fromkeys(map(key, listed(names)), value),
    hash: lambda value: (
        Tail(method)
        if (method := own_method(value, "__hash__"))
        else _id(value)
        if type(value).__hash__ is object.__hash__ and type(value) not in STRINGS
        else UNSEEN
    ),
    divmod: lambda first, second: (
        Tail(protocols.quotient_and_remainder, (first, second)) if is_lazy((first, second)) else UNSEEN
    ),
    pow: lambda *args: Tail(operator.pow, args) if len(args) == 2 else UNSEEN,
    object.__init__: lambda made, *args, **kwargs: (
        None if isinstance(made, Tensor) else object.__init__(made, *args, **kwargs)
    ),
    torch.Size.numel: math.prod,
    sys.exception: lambda: machine().handled(),
    object.__eq__: lambda first, second: _is(first, second) or NotImplemented,
    operator.is_not: lambda first, second: negated(_is(first, second)),
    operator.attrgetter.__call__: _getter(operator.attrgetter, protocols.get_attributes),
    operator.itemgetter.__call__: _getter(operator.itemgetter, protocols.get_items),
    operator.methodcaller.__call__: _getter(operator.methodcaller, protocols.call_named),
}
