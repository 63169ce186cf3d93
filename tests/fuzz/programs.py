"""Random torch programs, as source text with arguments. Each line runs in eager torch as it is drawn.

A difference from eager must mean a fault, so the programs avoid what torch leaves open. Data are small multiples of
1/4, which sum exactly in any order. A value that did get rounded in some order of its own is `inexact`, and is never
compared, rounded or cancelled afterwards.
"""

import itertools
import linecache
import math
from dataclasses import dataclass, field

import torch

from kcompile.compare import replicate

FLOATS = [torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.float32, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
# Around the widths of vectors and warps, and the small inner sizes that get code of their own.
SIZES = [2, 3, 1, 4, 5, 7, 8, 16, 17, 33, 65, 3, 2, 0, 130]
# Enough work for threads, and for each strategy of a scatter.
LARGE_SIZES = [300, 1024, 4099, 70_001]

_serials = itertools.count()


@dataclass(repr=False)
class Program:
    arguments: dict[str, torch.Tensor] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    raises: bool = False

    @property
    def source(self):
        body = [*self.lines, f"return {''.join(f'{name}, ' for name in self.results)}"]
        return f"def program({', '.join(self.arguments)}):\n" + "".join(f"    {line}\n" for line in body)

    def function(self):
        file, namespace = f"/fuzz/program{next(_serials)}.py", {"torch": torch, "F": torch.nn.functional}
        linecache.cache[file] = (len(self.source), None, self.source.splitlines(True), file)
        exec(compile(self.source, file, "exec"), namespace)
        return namespace["program"]

    def __repr__(self):
        described = [
            f"# {name}: {x.dtype} {list(x.shape)}, strides {list(x.stride())}, offset {x.storage_offset()}"
            for name, x in self.arguments.items()
        ]
        return "\n".join(["", *described, self.source])


class Writer:
    """Draws a program line by line. `values` holds what eager has computed so far."""

    def __init__(self, choose, is_large):
        self.sizes = SIZES + LARGE_SIZES * 2 * is_large
        self.most_elements = 300_000 if is_large else 20_000
        self.has_sizes_from_data = False
        self.choose = choose
        self.program = Program()
        self.values = {}
        self.inexact = set()
        self.generator = torch.Generator().manual_seed(choose(range(1000)))

    def chance(self, one_in):
        return self.choose(range(one_in)) == one_in - 1

    def size(self, beside):
        """A size that, with these others, makes no tensor too large."""
        return min(self.choose(self.sizes), self.most_elements // max(1, math.prod(beside)))

    def shape(self):
        shape = []
        for _ in range(self.choose([2, 1, 3, 2, 0, 4])):
            shape.insert(self.choose(range(len(shape) + 1)), self.size([size for size in shape if size]))
        return shape

    def data(self, shape, dtype):
        whole = torch.randint(-12, 13, shape, generator=self.generator)
        if not dtype.is_floating_point:
            return whole > 0 if dtype == torch.bool else (whole * self.choose([1, 1, 11])).to(dtype)
        values = (whole / 4).to(dtype)
        if self.chance(6):
            special = self.choose([math.nan, math.inf, -math.inf, -0.0])
            values[torch.rand(shape, generator=self.generator) < 0.1] = special
        return values

    def argument(self, values):
        """A new argument with these values, lying in some way in the middle of a larger buffer."""
        order = (
            self.choose(list(itertools.permutations(range(values.dim())))[:8])
            if self.chance(3)
            else range(values.dim())
        )
        strides, step = [0] * values.dim(), self.choose([1, 1, 1, 2])
        for dimension in reversed(order):
            strides[dimension] = step
            step *= max(1, values.shape[dimension]) + self.chance(6)
        margin = self.choose([16, 17])
        tensor = values.new_full((step + 2 * margin,), 1).as_strided(values.shape, strides, margin).copy_(values)
        name = f"a{len(self.program.arguments)}"
        self.program.arguments[name], self.values[name] = tensor, replicate(tensor)
        return name

    def new(self, shape, dtype):
        return self.argument(self.data(shape, dtype))

    def pick(self, exact=True):
        """The name of a tensor, most often a recent one."""
        names = [name for name in reversed(self.values) if not (exact and name in self.inexact)]
        return names[min(self.choose(range(len(names))), self.choose(range(len(names))))]

    def partner(self, name, same_dtype=False):
        """A tensor that broadcasts to the named one."""
        x = self.values[name]
        fitting = [
            other
            for other, y in self.values.items()
            if other not in self.inexact and (y.dtype == x.dtype or not same_dtype) and _broadcasts(y.shape, x.shape)
        ]
        if fitting and not self.chance(3):
            return self.choose(fitting)
        shape = [1 if self.chance(4) else size for size in x.shape[self.choose([0, 0, 1, 2]) :]]
        return self.new(shape, x.dtype if same_dtype or not self.chance(4) else self.choose(DTYPES))

    def index(self, shape, size, *, unique_along=None, negative=False, dtypes=(torch.int64,)):
        """An argument of indices below `size`. Rarely, one is out of range."""
        if unique_along is not None:
            full = [size if dimension == unique_along else length for dimension, length in enumerate(shape)]
            order = torch.rand(full, generator=self.generator).argsort(unique_along)
            values = order.narrow(unique_along, 0, shape[unique_along]).clone()
        else:
            values = torch.randint(
                self.choose([max(size, 1), 1]) if self.chance(5) else max(size, 1), shape, generator=self.generator
            )
            values = values.sort().values if self.chance(4) else values
        if negative:
            values = values - size * torch.randint(2, shape, generator=self.generator)
        if values.numel() and self.chance(25):
            values[tuple(self.choose(range(length)) for length in shape)] = self.choose([size, -size - 1, 2**31 - 1])
        name = self.argument(values.to(self.choose(dtypes)))
        self.inexact.add(name)  # So that no other line changes or uses it.
        return name

    def run(self, line):
        """Adds the line, unless eager refuses it. A bad index is kept, and ends the program."""
        try:
            exec(line, {"torch": torch, "F": torch.nn.functional}, self.values)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            if "out of bounds" not in str(error) and "index out of range" not in str(error):
                return False
            self.program.raises = True
        self.program.lines.append(line)
        return not self.program.raises

    def define(self, expression, exact=True):
        name = f"v{len(self.program.lines)}"
        if self.run(f"{name} = {expression}"):
            if self.values[name].numel() > self.most_elements:
                del self.values[name], self.program.lines[-1]
            elif not exact:
                self.inexact.add(name)

    def sums_exactly(self, *names):
        for x in (self.values[name] for name in names):
            tame = x.double().nan_to_num(0, 0, 0) * 16
            if x.is_floating_point() and (
                tame.ne(tame.round()).any() or tame.abs().sum() > 1 / torch.finfo(x.dtype).eps
            ):
                return False
        return True


def _broadcasts(shape, target):
    return len(shape) <= len(target) and all(
        a in (1, b) for a, b in zip(reversed(shape), reversed(target), strict=False)
    )


def write(choose, steps, is_large):
    """A program of some `steps`, each a function of the writer. `choose` picks one item of a sequence."""
    writer = Writer(choose, is_large)
    writer.new(writer.shape(), choose(DTYPES))
    for _ in range(choose(range(1, 10))):
        if not writer.program.raises:
            choose(steps)(writer)
    made = [name for name in writer.values if name not in writer.program.arguments] or ["a0"]
    writer.program.results = [made[-1], *(name for name in made[:-1] if writer.chance(4))]
    return writer.program
