"""Random loop kernels over integers, against Python running the same text."""

import torch
from differential import assert_same
from fuzz.programs import Program
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kcompile

VARIABLES = ["p", "q", "r"]
LENGTH = 19


class Kernel:
    """Draws the lines of `program(a, b, n)`. `loops` are the loop variables in scope."""

    def __init__(self, choose):
        self.choose = choose
        self.lines = [f"{name} = {start}" for start, name in enumerate(VARIABLES)]
        self.block(0, [])
        self.lines += [f"b[{position}] += {name}" for position, name in enumerate(VARIABLES)]

    def subscript(self, loops):
        plain = [*loops, *loops, *(f"{loop} - 1" for loop in loops), "0", "-2"]
        return self.choose([*plain, f"({self.choose([*VARIABLES, *loops])} * 3) % {LENGTH}", f"a[{plain[0]}] % 7"])

    def number(self, loops, depth=2):
        kind = self.choose(["leaf", "element", "+", "-", "max", "if"] if depth else ["leaf", "element"])
        if kind == "leaf":
            return self.choose([*loops, *VARIABLES, "1", "n", "-3"])
        if kind == "element":
            return f"{self.choose('aab')}[{self.subscript(loops)}] % 11"
        a, b = self.number(loops, depth - 1), self.number(loops, depth - 1)
        return {"max": f"max({a}, {b})", "if": f"({a} if {self.test(loops)} else {b})"}.get(kind, f"({a} {kind} {b})")

    def test(self, loops):
        first = f"{self.number(loops, 0)} {self.choose(['<', '>', '!='])} {self.number(loops, 0)}"
        return first + self.choose(["", "", f" and {self.number(loops, 0)} > 1", f" or not {self.number(loops, 0)}"])

    def block(self, depth, loops):
        for _ in range(self.choose([1, 2, 3] if depth < 2 else [1, 2])):
            kinds = ["set", "add", "store", "accumulate", *(["for", "if", "for", "while"] if depth < 3 else [])]
            self.statement(self.choose([*kinds, "exit"]), depth, loops)

    def statement(self, kind, depth, loops):
        def write(line):
            self.lines.append("    " * depth + line)

        variable, element, loop = self.choose(VARIABLES), f"b[{self.subscript(loops)}]", f"i{depth}"
        match kind:
            case "set" | "store":
                write(f"{variable if kind == 'set' else element} = {self.number(loops)} % 13")
            case "add" | "accumulate":
                write(f"{variable if kind == 'add' else element} {self.choose(['+=', '-='])} {self.number(loops)} % 5")
            case "exit":
                write(f"if {self.test(loops)}: {self.choose(['continue', 'break', 'return'] if loops else ['return'])}")
            case "if":
                for head in [f"if {self.test(loops)}:", "else:"][: self.choose([1, 2])]:
                    write(head)
                    self.block(depth + 1, loops)
            case "for":
                limits = self.choose(["len(a)", "3", "n", "1, 18, 4", "4, -1, -2", f"{self.number(loops, 0)} % 5"])
                write(f"for {loop} in range({limits}):")
                self.block(depth + 1, [*loops, loop])
            case "while":
                write(f"{loop} = 0")
                write(f"while {loop} < 4 and ({self.test(loops)}):")
                write(f"    {loop} += 1")
                self.block(depth + 1, [*loops, loop])


def check_kernel(choose, target):
    program = Program(dict.fromkeys("abn"), Kernel(choose).lines)
    function, generator = program.function(), torch.Generator().manual_seed(len(program.lines))

    def in_python(a, b, n):
        elements = b.tolist()
        function(a.tolist(), elements, n)
        b.copy_(torch.tensor(elements))

    try:
        a, b = torch.randint(-9, 10, (2, LENGTH), generator=generator).unbind()
        assert_same(in_python, kcompile.kernel(function, target=target), a.clone(), b.clone(), 5, target=target)
    except Exception as error:
        error.add_note(program.source)
        raise


@settings(database=None, deadline=None, derandomize=True, max_examples=40, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_seeded_kernels(data, target):
    check_kernel(lambda items: items[data.draw(st.integers(0, len(items) - 1))], target)
