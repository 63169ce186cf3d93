"""What the host works out for each launch, written as one flat Python function so that a launch runs no loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Atom, Size, Symbol


class Entrance(NamedTuple):
    """One compiled form of a kernel. Its arguments are the tensors, the numbers and the symbols."""

    name: str
    ptx: Callable[[], str]
    threads: int
    assumes: bool  # whether it has vectors and shared copies
    tf32: bool | None  # whether it is for the calls during which torch allows TF32; None if it is for all
    tensors: int
    numbers: Sequence[type]
    symbols: Sequence[Symbol]
    can_fail: bool
    blocks: Sequence[Size]  # it can use the greatest of these
    blocks_on_a_multiprocessor: int | None  # None if it needs all the blocks that it can use
    violations: Sequence[Size]  # it is right only if all these are 0
    alignments: Sequence[tuple[int, int]]  # and if each of these tensors is aligned to so many bytes
    divisors: Sequence[Size]

    @property
    def layout(self) -> str:
        """The kernel's parameters, as `struct` spells them."""
        numbers = "".join("d" if kind is float else "q" for kind in self.numbers)
        return "q" * self.tensors + numbers + "q" * (len(self.symbols) + 3 * self.can_fail + 2 * len(self.divisors))


def allows_tf32() -> bool:
    """This name reflects torch's older settings too, and reading those raises once the newer has been used."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@functools.lru_cache(1024)
def reciprocal(divisor: int) -> tuple[int, int]:
    """With these, `n // divisor` is `(2 * n * multiplier) >> 64 >> shift` for every n below 2**63.

    The multiplier has 64 bits, and is given as a signed number. A divisor is 0 only around a loop that does not run.
    """
    divisor = max(divisor, 1)
    shift = (divisor - 1).bit_length()
    return (1 << 63 + shift) // divisor + 1 - (1 << 64), shift


def source(entrance: Entrance, multiprocessors: int, takes_addresses: bool) -> str:
    """Defines `launch`, which needs `other`, `mailbox`, `first_site`, `run`, `failed` and `finish`."""
    tensors = [f"t{position}" for position in range(entrance.tensors)]
    numbers = [f"v{position}" for position in range(len(entrance.numbers))]
    symbols: dict[Atom, str] = {symbol: f"n{position}" for position, symbol in enumerate(entrance.symbols)}
    given = ", ".join([*tensors, *numbers, *symbols.values()])

    def spelled(size: Size) -> str:
        return sizes.spell(size, symbols.__getitem__)

    lines = [f"p{position} = {tensor}.data_ptr()" for position, tensor in enumerate(tensors)]
    unfit = [f"p{position} & {size - 1}" for position, size in entrance.alignments]
    if unfit := unfit + [spelled(size) for size in entrance.violations if size != 0]:
        lines.append(f"if {' or '.join(unfit)}: return other(False, {bool(entrance.tf32)})({given})")
    if entrance.tf32 is not None:
        lines.append(
            f"if allows_tf32() is not {entrance.tf32}: return other({entrance.assumes}, {not entrance.tf32})({given})"
        )
    wanted: Size = functools.reduce(sizes.maximum, [1, *entrance.blocks])
    if entrance.blocks_on_a_multiprocessor is not None:
        wanted = sizes.minimum(wanted, multiprocessors * entrance.blocks_on_a_multiprocessor)
    lines.append(f"blocks = {spelled(wanted)}")
    words = [f"p{position}" for position in range(len(tensors))] if takes_addresses else tensors
    words = [*words, *(f"{kind.__name__}({name})" for kind, name in zip(entrance.numbers, numbers, strict=True))]
    words += symbols.values()
    words += [f"*mailbox().{'addresses' if takes_addresses else 'tensors'}", "first_site"] * entrance.can_fail
    words += [f"*reciprocal({spelled(divisor)})" for divisor in entrance.divisors]
    lines += [
        f"try: run({', '.join(['blocks', *words])})",
        "except DriverError as error: return failed(error, blocks)",
        "return finish and finish()",
    ]
    return "\n    ".join([f"def launch({given}):", *lines])
