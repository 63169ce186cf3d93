"""The interpreter does what Python does, for each kind of statement and expression."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import operator
import threading
import warnings

import pytest
import torch

import kcompile


class Colour(enum.Enum):
    RED, BLUE = 1, 2


@dataclasses.dataclass
class Point:
    x: object
    y: object = 0

    def __add__(self, other):
        return Point(self.x + other.x, self.y + other.y) if isinstance(other, Point) else NotImplemented

    def __rmul__(self, gain):
        return Point(gain * self.x, gain * self.y)

    def __iter__(self):
        yield from (self.x, self.y)


class Base:
    def __init__(self, n):
        self.n = n

    def value(self, *, scale=1):
        return self.n * scale

    @classmethod
    def of(cls, n):
        return cls(n)


class Derived(Base):
    def value(self, **options):
        return super().value(**options) + 1

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return name

    @functools.cached_property
    def cached(self):
        return [self.n]


def calls_and_unpacking(n):
    def gather(a, b=2, /, *rest, c, d=4, **more):
        return a, b, rest, c, d, more

    first, *middle, (p, q) = 1, 2, 3, [n, 5]
    return gather(first, c=p), gather(*middle, q, **{"c": n, "e": 1}, d=0), [*"ab", *{n}], {**{"a": 1}, n: 2}


def comprehensions(n):
    pairs = {i: [j for j in range(i) if j != 1] for i in range(4)}
    return pairs, {len(v) for v in pairs.values()}, any(i == n for i in pairs), tuple(y for i in pairs if (y := i * n))


def closures(n):
    total = 0

    def add(k):
        nonlocal total
        total += k
        return total

    return [add(n), add(2)], [f() for f in [lambda i=i: i + n for i in range(2)]], total


def classes(n):
    class Local(Base):
        doubled = property(lambda self: 2 * self.n)

    item = Derived.of(n)
    item.cached.append(1)
    return item.value(scale=2), item.anything, item.cached, Local(n).doubled, hasattr(item, "_no"), copy.copy(item).n


def operators(n):
    point = 2 * Point(n) + Point(1, 2)
    items = [1, 2, 3, 4]
    items[1:3] = [n]
    del items[0]
    items += (7,)
    return (
        point,
        list(point),
        point == Point(2 * n + 1, 2),
        items[::-1],
        1 < n <= 3,
        n not in items,
        -n // 2,
        n**-1,
        not n,
    )


def generators(n):
    def echo():
        try:
            received = yield n
            yield received
        except KeyError:
            yield "caught"
        return "done"

    def outer():
        yield (yield from echo())

    first, second = outer(), outer()
    return next(first), first.send(5), next(first), next(first, None), next(second), second.throw(KeyError())


def exceptions(n):
    log = []
    for k in range(4):
        try:
            try:
                if k == 1:
                    continue
                if k == 3:
                    break
                log.append(n // k)
            except ZeroDivisionError as error:
                raise ValueError(f"bad {k}") from error
            else:
                log.append("else")
            finally:
                log.append("finally")
        except ValueError as error:
            log.append((str(error), type(error.__cause__)))
    with contextlib.suppress(KeyError), contextlib.ExitStack() as stack:
        stack.callback(log.append, "left")
        log.append({}[n])
    return log


def matching(n):
    def kind(value):
        match value:
            case True:
                return "true"
            case 2 | 3:
                return "small"
            case int(k):
                return k
            case [a, *rest]:
                return a, rest
            case {"key": found, **rest}:
                return found, rest
            case Point(0, y=y) | Point(y):
                return y
            case Colour.RED:
                return "red"

    return list(map(kind, [n, n > 3, (n, 1, 2), {"key": n, "b": 1}, Point(0, n), Point(n), Colour(1), "text"]))


def text(n):
    return f"{n:03d} {n / 4:.2f} {[n]!r} {Point(n)}", "%d" % n, "{}-{k}".format(n, k=2), ", ".join(map(str, (n, 1)))  # noqa: UP031, UP032


def libraries(n):
    counts = collections.Counter("abca")
    groups = collections.defaultdict(list)
    for a, b in itertools.product(range(2), (n, 5)):
        groups[a].append(b)
    ordered = sorted([Point(3), Point(n), Point(1)], key=operator.attrgetter("x"), reverse=True)
    chained = list(itertools.islice(itertools.chain(itertools.repeat(n, 2), itertools.count()), 4))
    return (
        counts.most_common(1),
        groups,
        ordered,
        chained,
        functools.partial(max, 4)(n),
        dict(zip("ab", reversed([n, 1]), strict=True)),
    )


def numbers(n):
    return (
        round(n * 26, -1),
        round(n / 2),
        (n > 3) is True,
        isinstance(n, int),
        type(n / 2),
        divmod(n, 3),
        {n: 1}[n * 1.0],
        abs(-n),
    )


def loops(n):
    steps = []
    while n and (n > 1 or len(steps) < 2):
        if n % 2:
            n -= 1
            continue
        n //= 2
        steps.append(n)
    else:
        steps.append("else")
    return steps, eval("n + 1"), sorted(locals())


@pytest.mark.parametrize(
    "program",
    [
        calls_and_unpacking,
        comprehensions,
        closures,
        classes,
        operators,
        generators,
        exceptions,
        matching,
        text,
        libraries,
        numbers,
        loops,
    ],
)
def test_python_on_numbers_that_change(program):
    compiled = kcompile.compile(program, strict=True)
    for n in (2, 3, 9):
        assert repr(compiled(n)) == repr(program(n))
    assert not kcompile.explain(compiled, 3).eager_calls


def test_a_key_that_goes_from_1_to_1_point_0_is_seen():
    compiled = kcompile.compile(lambda x, table: x * next(iter(table)))
    assert [compiled(torch.tensor(2), {key: 0}).dtype for key in (1, 1.0)] == [torch.int64, torch.float32]


def test_a_string_that_only_passes_through_is_not_guarded():
    def step(batch):
        moved = {key: value * 2 if isinstance(value, torch.Tensor) else value for key, value in batch.items()}
        return moved, f"done with {batch['path']}"

    compiled = kcompile.compile(step)
    for name in ("a.png", "b.png", "c.png"):
        moved, note = compiled({"x": torch.ones(2), "path": name})
        assert (moved["path"], note) == (name, f"done with {name}")
    assert kcompile.compilations(compiled) == 1


def test_subclasses_keep_their_type_and_attributes():
    class Image(torch.Tensor):
        pass

    class Record(dict):
        pass

    def step(image):
        record, doubled = Record(y=image + 1), image * 2
        record.source, doubled.label = image.label, "doubled"
        return record, doubled

    image = torch.ones(2).as_subclass(Image)
    image.label = "raw"
    record, doubled = kcompile.compile(step)(image)
    assert (type(record), type(record["y"]), type(doubled)) == (Record, Image, Image)
    assert (record.source, doubled.label) == ("raw", "doubled")


def test_a_returned_closure_holds_that_calls_values():
    def make(x):
        y = x * 2
        return lambda k: y + k

    compiled = kcompile.compile(make)
    first, second = compiled(torch.ones(1)), compiled(torch.zeros(1))
    assert (first(1).item(), second(1).item()) == (3, 1)


def test_a_context_variable_needs_no_region_and_outlives_one():
    gain = contextvars.ContextVar("gain", default=1)

    def step(x, helper):
        token = gain.set(gain.get() + 1)
        try:
            return helper(x)
        finally:
            gain.reset(token)

    def scaled(x):
        return x * gain.get()

    compiled, x = kcompile.compile(step), torch.ones(())
    assert not kcompile.explain(compiled, x, scaled).eager_calls
    for outer in (1, 5):
        gain.set(outer)
        assert compiled(x, scaled) == compiled(x, torch.compiler.disable(scaled)) == outer + 1 == gain.get() + 1


def test_logging_and_warnings_happen_on_every_call(caplog):
    logger, lock = logging.getLogger("of the user"), threading.Lock()

    def step(x):
        with lock:
            logger.warning("the sum is %d", x.sum().item())
        logger.debug("hidden")
        warnings.warn("careful", stacklevel=1)
        return x + 1

    compiled = kcompile.compile(step)
    with pytest.warns(UserWarning, match="careful") as caught:
        compiled(torch.ones(2)), compiled(torch.ones(2) * 2)
    assert [item.message for item in caplog.records if item.name == logger.name] == ["the sum is 2", "the sum is 4"]
    assert len(caught) == 2 and not lock.locked()
