"""Random loop kernels that are free of races, and that torch's autograd can differentiate as plain Python too.

There an element is a view of its tensor, so each is read as `x[i] * 1`; and `+=` would change a variable in place.
"""

import random
from dataclasses import dataclass, field, replace

import torch

ROWS, WIDTH = 5, 17  # A loop over the width is too long to be unrolled.
WIDTHS = {"a": None, "b": None, "c": None, "m": WIDTH, "p": 3, "q": 3}
_HEADER = """import torch
from torch import cos, sin, tanh
from kcompile import prange

def kernel(a, b, c, m, p, q, index, counts, order):
    s, t = a[0] * 1, b[1] * 1
"""
# Factors stay below about 1, since the sine of a huge product would magnify its rounding.
_ACCUMULATIONS = ("{0} += {1}", "{0} -= {1}", "{0} *= 0.8 + sin({1}) / 4", "{0} = max({0}, {1})", "{0} = min({0}, {1})")
_OF_VARIABLES = ("{0} = {0} + {1}", "{0} = {0} * (0.8 + sin({1}) / 4)", "{0} = max({0}, {1})")
_FUNCTIONS = ("sin({})", "tanh({} * {})", "({} - {})", "({} / (2 + cos({})))", "max({}, {})", "min({}, {})")


def arguments(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(ROWS, width) if width else (ROWS,) for width in WIDTHS.values()]
    floats = [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes]
    integers = [torch.randint(low, high, (ROWS,), generator=generator) for low, high in ((-ROWS, ROWS), (0, 4))]
    return *floats, *integers, torch.randperm(ROWS, generator=generator)


@dataclass(frozen=True)
class _Place:
    """What a statement may do where it stands."""

    depth: int = 1
    rows: tuple = ()
    """Integers below ROWS."""
    columns: tuple = ()
    readable: tuple = ("s", "t")
    settable: tuple = ("s", "t")
    roles: dict = field(default_factory=dict)
    """Inside a prange, for a tensor that is written: the row that an iteration owns, or how all accumulate."""
    totals: dict = field(default_factory=dict)
    may_leave: tuple = ()
    has_launches: bool = True

    def inner(self, **changes):
        return replace(self, depth=self.depth + 1, **changes)


class _Writer:
    def __init__(self, seed):
        self.random, self.lines, self.names = random.Random(seed), [], 0
        self.pick = self.random.choice

    def line(self, place, text):
        self.lines.append("    " * place.depth + text)

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def row(self, place, tensor):
        if tensor in place.roles and place.roles[tensor] not in _ACCUMULATIONS:
            return f"{tensor}[{place.roles[tensor]}]"
        row = self.pick(place.rows[-2:] or ["1", "3"])
        return f"{tensor}[{self.pick([row, row, f'index[{row}]', f'{row} - 1', f'{row} // 2', '2'])}]"

    def element(self, place, tensor):
        if WIDTHS[tensor] is None:
            return self.row(place, tensor)
        columns = place.columns if WIDTHS[tensor] == WIDTH else ()
        return f"{self.row(place, tensor)[:-1]}, {self.pick([*columns * 3, '0', '2'])}]"

    def sources(self, place):
        return [tensor for tensor in WIDTHS if place.roles.get(tensor) not in _ACCUMULATIONS]

    def vector(self, place):
        rows = [f"({self.row(place, tensor)} * 1)" for tensor in self.sources(place) if WIDTHS[tensor] == 3]
        built = f"torch.stack([{', '.join(self.number(place, 0) for _ in range(3))}])"
        first, second = (self.pick([*rows * 2, built]) for _ in range(2))
        return self.pick([first, f"sin({first} - 2 * {second})", f"tanh(torch.linalg.cross({first}, cos({second})))"])

    def number(self, place, depth=2):
        roll = self.random.random()
        if depth and roll < 0.08:
            return self.pick([f"{self.vector(place)}.norm()", f"sin({self.vector(place)} @ {self.vector(place)})"])
        if depth and roll < 0.16:
            value = self.number(place, 0)
            return f"({value}.sqrt() if {value} > 0.1 else {self.number(place, depth - 1)})"
        if depth and roll < 0.75:
            return self.pick(_FUNCTIONS).format(self.number(place, depth - 1), self.number(place, depth - 1))
        if self.random.random() < 0.4 and place.readable:
            return self.pick(place.readable[-3:])
        return f"({self.element(place, self.pick([*self.sources(place), *'m' * ('m' in self.sources(place))]))} * 1)"

    def condition(self, place):
        if place.rows and self.random.random() < 0.25:
            return f"{self.pick([*place.rows, *place.columns])} {self.pick(['> 1', '% 2 == 0', '!= 3'])}"
        return f"{self.number(place, 1)} {self.pick('<>')} {self.random.uniform(-0.7, 0.7):.3f}"

    # ---- statements. Each gives the place after it.

    def block(self, place):
        for _ in range(self.random.randint(1, 3) + (place.depth == 1)):
            kinds = [self.store] * 3 + [self.assign] * 3 + [self.leave] * bool(place.may_leave)
            if place.depth < 4 and len(self.lines) < 22:
                kinds += [self.branch, self.ranged, self.ranged, self.repeated]
            if place.has_launches and place.depth < 3 and len(self.lines) < 22:
                kinds += [self.parallel] * 8 + [self.ranged] * 3
            place = self.pick(kinds)(place) or place

    def store(self, place):
        tensor = self.pick(list(place.roles or WIDTHS))
        role = place.roles.get(tensor)
        form = role if role in _ACCUMULATIONS else self.pick([*_ACCUMULATIONS, *["{0} = {1}"] * 4])
        if WIDTHS[tensor] == 3 and "max" not in form and "min" not in form and self.random.random() < 0.6:
            self.line(place, form.format(self.row(place, tensor), self.vector(place)))
        else:
            self.line(place, form.format(self.element(place, tensor), self.number(place)))

    def assign(self, place):
        if place.totals and self.random.random() < 0.4:
            name = self.pick(list(place.totals))
            return self.line(place, place.totals[name].format(name, self.number(place)))
        if place.settable and self.random.random() < 0.8:
            form = self.pick([*_OF_VARIABLES, "{0} = {1}", "{0} = sin({0} + {1})"])
            return self.line(place, form.format(self.pick(place.settable[-2:]), self.number(place)))
        name = self.name("v")
        self.line(place, f"{name} = {self.number(place)}")
        return replace(place, readable=(*place.readable, name), settable=(*place.settable, name))

    def leave(self, place):
        self.line(place, f"if {self.condition(place)}:")
        self.line(place.inner(), self.pick(place.may_leave))

    def branch(self, place):
        if self.random.random() < 0.4:
            # Where it is not taken, all that it computes is NaN.
            name, value = self.name("v"), self.number(place, 0)
            self.line(place, f"if {value} > 0.1:")
            self.line(place.inner(), f"{name} = {value}.sqrt()")
            return self.block(place.inner(readable=(*place.readable, name, name), settable=(*place.settable, name)))
        for head in [f"if {self.condition(place)}:", "else:"][: self.random.randint(1, 2)]:
            self.line(place, head)
            self.block(place.inner())

    def ranged(self, place):
        name, inner = self.name("k"), place.inner(may_leave=("break", "continue"))
        limits = ["len(a)", "2", f"counts[{self.pick(place.rows or ['0'])}]", "len(a) - 1, 0, -1"]
        limit = self.pick(limits + ["m.shape[1]"] * 3 * (not place.columns and place.depth > 1))
        self.line(place, f"for {name} in range({limit}):")
        if limit == "m.shape[1]":
            self.block(replace(inner, columns=(name,), has_launches=False))
        else:
            self.block(replace(inner, rows=(*place.rows, name)))

    def repeated(self, place):
        name = self.name("n")
        self.line(place, f"{name} = 0")
        self.line(place, f"while {name} < 4 and {self.condition(place)}:")
        self.line(place.inner(), f"{name} += 1")
        self.block(place.inner(rows=(*place.rows, name), may_leave=("break", "continue")))

    def parallel(self, place):
        name, own = self.name("i"), self.name("v")
        written = self.random.sample(list(WIDTHS), 3)
        roles = {tensor: self.pick([name] * 5 + [f"order[{name}]", *_ACCUMULATIONS]) for tensor in written}
        totals = {variable: self.pick(_OF_VARIABLES) for variable in place.settable if self.random.random() < 0.4}
        readable = tuple(variable for variable in place.readable if variable not in totals)
        inner = place.inner(rows=(*place.rows, name), readable=readable, roles=roles, totals=totals)
        self.line(place, f"for {name} in prange({self.pick(['len(a)', 'len(a)', '1, len(a)', 'counts[1] + 1'])}):")
        self.line(inner, f"{own} = {self.number(inner)}")
        self.block(
            replace(inner, readable=(*readable, own), settable=(own,), may_leave=("continue",), has_launches=False)
        )
        self.store(replace(inner, readable=(*readable, own)))


def source(seed):
    writer = _Writer(seed)
    writer.block(_Place())
    return _HEADER + "\n".join(writer.lines) + "\n    return s, t\n"
