"""Random programs of products, gathers and scatters on a graph, with the tensors that they take and hold."""

import random

import torch

UNREAD = 2  # the last nodes, which no edge names


class Program:
    """Its source is `text`. `held` are the coefficient tensors that it finds in its globals."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = self.random.choice([torch.float32, torch.float64, torch.float64])
        self.lines, self.held, self.shapes = [], {}, {}
        self.wraps = self.random.random() < 0.5
        message, width = self.random.choice([self.dense_message, self.sparse_message, self.sparse_message])()
        ending = self.random.random()
        result = message if ending < 0.2 else self.scattered(message, width)
        if ending > 0.7:
            result = self.polynomial(result, width)
        parameters = ", ".join([*self.shapes, "src", "dst", "like"])
        self.text = "\n    ".join([f"def program({parameters}):", *self.lines, f"return {result}"])
        self.globals = {"torch": torch, **self.held}
        exec(self.text, self.globals)
        self.function = self.globals["program"]

    def arguments(self, nodes, edges):
        """Rows of nodes that no edge reads hold NaN."""
        found = []
        for shape in self.shapes.values():
            sizes = [{"N": nodes + UNREAD, "E": edges}.get(size, size) for size in shape]
            found.append(torch.randn(sizes, dtype=self.dtype, generator=self.generator) / 2)
            if shape[0] == "N":
                found[-1][nodes:] = torch.nan
        ends = torch.randint(nodes, (2, edges), generator=self.generator)
        if self.wraps:
            ends -= (nodes + UNREAD) * torch.randint(2, ends.shape, generator=self.generator)
        return [*found, *ends.clone(), torch.zeros(nodes + UNREAD, dtype=self.dtype)]

    def let(self, expression):
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"

    def given(self, *shape):
        self.shapes[name := f"a{len(self.shapes)}"] = shape
        return name

    def coefficients(self, *shape):
        tensor = torch.randn(shape, dtype=self.dtype, generator=self.generator)
        tensor *= torch.rand(shape, generator=self.generator) < self.random.choice([0.1, 0.3])
        tensor[(0,) * len(shape)] = 1
        self.held[name := f"C{len(self.held)}"] = tensor
        return name

    def gathered(self, nodes, width):
        index = self.random.choice(["src", "dst"])
        ways = [f"{nodes}.index_select(0, {index})", f"{nodes}.gather(0, {index}[:, None].expand(-1, {width}))"]
        return self.let(f"{nodes}[{index}]" if self.wraps else self.random.choice(ways))

    def scattered(self, edges, width):
        base = self.let(f"like.new_{self.random.choice(['zeros', 'zeros', 'ones'])}(len(like), {width})")
        ways = [f"index_add(0, dst, {edges})", f"scatter_add(0, dst[:, None].expand_as({edges}), {edges})"]
        way = f"index_put((dst,), {edges}, accumulate=True)" if self.wraps else self.random.choice(ways)
        return self.let(f"{base}.{way}")

    def linear(self, x, inner, width):
        ways = [
            lambda: f"{x} @ {self.given(inner, width)}",
            lambda: f"torch.nn.functional.linear({x}, {self.given(width, inner)}, {self.given(width)})",
            lambda: f"{x} @ {self.given(inner, 3 * width)} @ {self.given(3 * width, width)}",
        ]
        return self.let(self.random.choice(ways)())

    def dense_message(self):
        width, out = self.random.choice([7, 12, 16]), self.random.choice([6, 10, 24])
        nodes = self.given("N", width)
        kinds = [
            lambda: self.gathered(nodes, width),
            lambda: self.let(f"{self.gathered(nodes, width)} - {self.gathered(nodes, width)}"),
            lambda: self.let(f"{self.gathered(self.given('N', width), width)} + {self.given('E', width)}"),
            lambda: self.let(f"-{self.gathered(self.given('N', width + 3), width + 3)}[:, 2:-1]"),
            lambda: self.given("E", width),
        ]
        pieces = [kind() for kind in self.random.choices(kinds, k=self.random.randint(1, 3))]
        message = self.linear(self.let(f"torch.cat([{', '.join(pieces)}], 1)"), width * len(pieces), out)
        if self.random.random() < 0.7:
            message = self.linear(self.let(f"{message}.tanh()"), out, out)
        return message, out

    def sparse_message(self):
        """Paths of a tensor product, with the channels first or last."""
        channels, first = self.random.choice([4, 9, 16, 20]), self.random.random() < 0.6
        sizes = [(self.random.choice([1, 3, 5]), *self.random.choices([1, 2, 3, 9], k=2)) for _ in range(2)]
        width = channels * sum(i for i, _, _ in sizes)
        x, y = self.gathered(self.given("N", width), width), self.given("E", 9)
        parts, start = [], 0
        for i, j, k in sizes:
            shape, a, b = (f"{channels}, {i}", "ui", "uk") if first else (f"{i}, {channels}", "iu", "ku")
            own = self.let(f"{x}[:, {start}:{start + channels * i}].reshape(len(src), {shape})")
            c, w, start = self.coefficients(i, j, k), self.given("E", channels), start + channels * i
            ways = [
                f"torch.einsum('ijk,e{a},ej,eu->e{b}', {c}, {own}, {y}[:, :{j}], {w})",
                f"torch.einsum('eu,e{b}->e{b}', {w}, torch.einsum('e{a},ej,ijk->e{b}', {own}, {y}[:, -{j}:], 2 * {c}))",
                f"torch.einsum('euij,ijk->e{b}', torch.einsum('e{a},ej->euij', {own}, {y}[:, :{j}]), {c}) / 3",
            ]
            parts.append(self.let(f"({self.random.choice(ways)}).reshape(len(src), {channels * k})"))
        return self.let(f"torch.cat([{', '.join(parts)}], 1)"), channels * sum(k for _, _, k in sizes)

    def polynomial(self, nodes, width):
        """A cubic form on each channel, with weights for each kind of node."""
        size = next(size for size in (6, 5, 4, 3, 2, 1) if width % size == 0)
        x = self.let(f"{nodes}.view(len(like), {width // size}, {size}).sin()")
        kinds = self.let(f"(like[:, None] + {self.given(3)}).cos()")
        u, w = self.coefficients(2, size, size, size, 9), self.given(3, 9, width // size)
        ways = [
            f"torch.einsum('wxyik,bkc,bci->bcwxy', {u}, torch.einsum('be,ekc->bkc', {kinds}, {w}), {x})",
            f"torch.einsum('wxyik,ekc,beci->bcwxy', {u}, {w}, torch.einsum('be,bci->beci', {kinds}, {x}))",
        ]
        square = self.let(f"torch.einsum('bcwxy,bcy->bcwx', {self.random.choice(ways)}, {x})")
        return self.let(f"({square} * {x}[:, :, None]).sum(3)")
