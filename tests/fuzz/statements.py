"""Random Python around a few tensor ops: state, containers, control flow, hooks, custom Functions and eager regions.

A program is the text of a module. `step(x, s, batch)` is the function under test, `change(s, batch, k)` alters the
state between calls, and `observe(s)` gives all of it.
"""

import random
import textwrap

PRELUDE = """
import collections, contextlib, dataclasses, functools, logging, operator, threading
import numpy, torch

GAIN, CALLS = 2.0, 0
TABLE = {"a": 1, "b": 2}
Pair = collections.namedtuple("Pair", "low high")

class Options(dict):
    def __missing__(self, key):
        return len(key)

class Tagged(torch.Tensor):
    pass

@dataclasses.dataclass
class Report:
    value: object
    notes: list

class Slotted:
    __slots__ = ("n",)

class State:
    shared = 1

    def __init__(self):
        self.n, self.rate, self.on, self.name, self.extra = 2, 0.5, True, "relu", None
        self.total, self.weight = torch.zeros(3), torch.nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))
        self.log, self.counts, self.seen, self.options = [1], {"a": 1}, {1}, Options(a=3)
        self.recent, self.window = collections.OrderedDict(p=1, q=2), collections.deque([1], maxlen=2)
        self.groups, self.array = collections.defaultdict(list), numpy.ones(3, dtype="float32")
        self.event, self.logger, self.slotted = threading.Event(), logging.Logger("fuzz", 30), Slotted()
        self.layer, self.slotted.n = torch.nn.Identity(), 1
        self.other = self.log

    @property
    def twice(self):
        return 2 * self.n

    def __getitem__(self, key):
        return self.counts.get(key, 0)

    def __len__(self):
        return len(self.log)

    def bump(self, by=1):
        self.n += by
        return self.n

def counter():
    count = 0
    def tick():
        nonlocal count
        count += 1
        return count
    return tick

tick = counter()

class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, s):
        ctx.s = s
        return v * 2

    @staticmethod
    def backward(ctx, g):
        ctx.s.counts["backward"] = ctx.s.counts.get("backward", 0) + 1
        return g * ctx.s.rate, None

class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, k):
        ctx.k = k
        return v.round()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.k, None

@torch.compiler.disable
def outside(v, s):
    s.counts["outside"] = s.counts.get("outside", 0) + s.n
    return v + float(v.detach().numpy().max() > 0)

@contextlib.contextmanager
def raised(s):
    s.n += 10
    try:
        yield s.n
    finally:
        s.n -= 10

def each(s):
    yield s.n
    yield from s.window

def observe(s):
    fields = {name: value for name, value in vars(s).items() if name not in ("event", "logger", "slotted", "layer")}
    return fields, s.slotted.n, State.shared, GAIN, CALLS, TABLE, s.weight.grad, tick.__closure__[0].cell_contents
"""

NUMBERS = """
s.n | s.rate | s.twice | s["a"] | len(s) | GAIN | TABLE["a"] | State.shared | s.shared | s.slotted.n | len(x) | tick()
s.bump() | s.log[-1] | s.other[0] | sum(s.window) | len(s.counts) | s.options["abc"] | batch["k"] | round(s.n * 26, -1)
operator.attrgetter("slotted.n")(s) | getattr(s, "missing", 3) | max(each(s)) | int(s.on) | s.logger.getEffectiveLevel()
next(iter(s.recent.values())) | float(s.array[0]) | len(s.name) | batch.get("extra", 1) | sum(TABLE.values()) | 3
functools.reduce(operator.add, s.seen) | divmod(s.n, 2)[1] | sorted(s.counts.values())[0] | s.total._version % 2
"""
TESTS = """
s.on | s.extra is None | s.name == "relu" | s.event.is_set() | "b" in s.counts | s.log is s.other | s.n % 2 == 0
isinstance(batch["k"], int) | (len(x) == 3) is True | hasattr(s, "made") | 2 in s.seen | not s.groups | 1 < s.n < 4
y.sum() > 0 | y.sum() > 0 and s.on | not y[0] > 0 or y[1] > 0 | batch["path"].endswith("1") | type(s.rate) is float
"""
SIMPLE = """
y = y * {number} | y = y + {number} | y = y * s.weight[:1] | y = s.layer(y) | y = Through.apply(y, {number})
s.n = s.n + 1 | s.rate *= 0.5 | s.made = y.detach() | s.extra = {number} | s.total += y.detach().sum() | s.on = not s.on
s.log.append({number}) | s.other.append(5) | s.log[0] = {number} | s.counts["b"] = {number} | s.counts.pop("b", None)
s.counts.setdefault("c", {number}) | s.counts.update(a={number}) | s.seen.add(2) | s.seen.discard(2) | CALLS += 1
s.recent.move_to_end("p") | s.window.append({number}) | s.groups["g"].append({number}) | s.slotted.n = {number}
State.shared = {number} | TABLE["b"] = {number} | batch["out"] = y.detach() | s.array += 1 | s.name = batch["path"]
torch.from_numpy(s.array).add_(1) | print("at", {number}, batch["path"]) | notes.append(f"{{s.n}}:{{batch['path']}}")
notes += [{number} for _ in range(2)] | notes.append({{k: v for k, v in s.counts.items()}}) | y = outside(y, s)
y = Scaled.apply(y, s) | y.requires_grad and y.register_hook(lambda g: g * s.rate) | s.log.insert(0, s.log.pop())
y.requires_grad and y.register_hook(lambda g: s.log.append(7)) | notes.append(y) | notes.append(int(y.argmax()))
y = y * (1.0, 2.0, 3.0, 4.0, 5.0)[y.argmax()] | a, *b = s.window; notes.append(b) | y = y + torch.rand(1)
y = y if {test} else -y | assert {test}, "the assertion" | notes.append(s.counts["b"]) | notes.append(y[s.n].detach())
"""
COMPOUND = [
    "if {test}:\n{block}",
    "if {test}:\n{block}\nelse:\n{block}",
    "if {test}:\n{block}\n    return y, notes",
    "for i in range(2):\n{block}",
    "for item in list(s.window):\n    if {test}:\n        break\n{block}",
    "for i, item in enumerate((1, 2)):\n    if {test}:\n        continue\n{block}",
    "while y.abs().sum() > 8:\n    y = y / 4",
    "try:\n{block}\nexcept (LookupError, AssertionError) as error:\n    notes.append(isinstance(error, KeyError))",
    "try:\n{block}\nfinally:\n    s.slotted.n += 1",
    "with raised(s) as high:\n{block}",
    "with torch.no_grad():\n{block}",
    "match {number}:\n    case 1 | 2:\n        y = y + 1\n    case int(n) if n > 3:\n        notes.append(n)",
]
RESULTS = [
    "y, notes",
    "Report(y, notes)",
    "Pair(y, notes)",
    "Options(y=y, notes=notes)",
    "y.as_subclass(Tagged), notes",
]
CHANGES = """
s.n += 1 | s.n = 1 | s.rate = 0.25 | s.rate = 1 | s.on = not s.on | s.name = "tanh" | s.extra = 1
s.log.append(3) | s.other = [9] | s.counts["b"] = 4 | s.counts = {"a": 2.0} | s.seen.add(2) | s.recent["r"] = 3
s.window.append(4) | s.array[0] = 3 | s.event.set() | s.logger.setLevel(10) | s.slotted.n = 5 | State.shared = 3
s.shared = 4 | s.missing = 6 | GAIN = 3.0 | TABLE["a"] = 1.0 | tick() | s.total.add_(1) | s.options["abc"] = 7
batch["k"] = 2.0 | batch["k"] = True
batch["extra"] = 2 | s.layer = torch.nn.Tanh() | s.weight = torch.nn.Parameter(s.weight.detach() * 2)
s.layer.register_forward_hook(lambda m, i, o: o + 1) | State.twice = property(lambda self: 5)
State.bump.__defaults__ = (2,)
"""


def _choices(text):
    return [item.strip() for line in text.strip().splitlines() for item in line.split(" | ")]


class _Filler(dict):
    def __init__(self, rng, depth):
        self.rng, self.depth = rng, depth

    def __missing__(self, name):
        if name == "block":
            return textwrap.indent(_block(self.rng, self.depth + 1, self.rng.randint(1, 2)), "    ")
        return self.rng.choice(_choices({"number": NUMBERS, "test": TESTS}[name]))


def _block(rng, depth, count):
    templates = [rng.choice(COMPOUND if rng.random() < 0.35 - 0.2 * depth else _choices(SIMPLE)) for _ in range(count)]
    return "\n".join(template.format_map(_Filler(rng, depth)) for template in templates)


def program(seed):
    """What follows the prelude."""
    rng = random.Random(seed)
    body = f"global CALLS\ny, notes = x * 1, []\n{_block(rng, 0, rng.randint(1, 3))}\nreturn {rng.choice(RESULTS)}"
    changes = "".join(
        f"if k == {k}:\n    {'; '.join(rng.sample(_choices(CHANGES), rng.randint(1, 6)))}\n" for k in range(3)
    )
    return (
        f"def step(x, s, batch):\n{textwrap.indent(body, '    ')}\n\n"
        f"def change(s, batch, k):\n    global GAIN\n{textwrap.indent(changes, '    ')}"
    )
