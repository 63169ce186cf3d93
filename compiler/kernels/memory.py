"""The tensors of a loop kernel, and the two ways in which one launch may access them.

`Unordered` holds while no iteration can see another's stores. The launch is then a nest, and is fused, vectorised
and scheduled like any other. `Ordered` keeps the program's own order of loads and stores, in a procedure.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from xdsl.ir import SSAValue

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, TensorType, type_of
from kcompile.kernels import procedures
from kcompile.kernels.paths import Key, Path
from kcompile.kernels.values import Construct, Scalar, promoted
from kcompile.nests import build
from kcompile.nests.nest import Nest, Result, Update
from kcompile.nests.scalars import FALSE, TRUE, Node, Var, bounds_in


class Progress(Protocol):
    """Where the interpreter of a launch has got to."""

    path: Path
    effects: Node
    independent: dict[Var, bool]
    sequential: int


@dataclass(eq=False)
class Buffer:
    """A tensor. The IR is functional, so `value` is a new one after each launch that writes to it."""

    name: str
    value: SSAValue

    @property
    def type(self) -> TensorType:
        return type_of(self.value)


@dataclass(frozen=True)
class View(Construct):
    """A tensor, or the part of it that some leading subscripts select."""

    DESCRIPTION = "a tensor"

    buffer: Buffer
    leading: tuple[Node, ...] = ()

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.buffer.type.shape[len(self.leading) :]


@dataclass(frozen=True)
class Element(Key):
    """One element, which exists where `inside` holds. If one iteration owns it, it is a variable of that iteration."""

    OUTLIVES_LOOPS = True

    buffer: Buffer
    coordinates: tuple[Size, ...]
    inside: Node = field(compare=False)

    @property
    def loops(self) -> frozenset[Any]:
        return frozenset().union(*map(sizes.free, self.coordinates))

    def initial(self) -> Scalar:
        return Scalar.element(build.read(self.buffer.value, self.coordinates, self.inside))

    def stored(self, value: Node) -> Node:
        return build.cast(value, self.buffer.type.dtype)


class Retry(Exception):
    """The launch has turned out to need other treatment, and must be interpreted again."""


class NeedsHost(Exception):
    """A sequential loop has launches of its own in it, such as a `prange`."""


def alike(element: Node, term: Node) -> list[Node]:
    return promoted(Scalar(element), Scalar(term), at_least=DType.BOOL)[0]


def revealed(coordinate: Size, loops: Sequence[Var]) -> set[Var]:
    """The loop variables whose values the coordinate gives away, as `i * width + j` does both of its own."""
    for loop in loops:
        slope, rest = sizes.split(coordinate, loop) or (0, 0)
        if slope == 0 or sizes.free(slope) or loop in sizes.free(rest):
            continue
        if not sizes.free(rest) and isinstance(slope, int):
            return {loop}
        if sizes.within(rest, slope):
            return {loop} | revealed(rest, [other for other in loops if other is not loop])
    return set()


def _is_apart(first: Element, second: Element) -> bool:
    """Whether two owned elements differ in all pairs of iterations."""
    pairs = zip(first.coordinates, second.coordinates, strict=True)
    return any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)


class Unordered:
    """Raises `Retry` as soon as the order of iterations might matter."""

    def __init__(self, interpreter: Progress) -> None:
        self.interpreter = interpreter
        self.updates: list[tuple[Buffer | None, str, Update]] = []
        """Each with its buffer and combiner. One without a buffer is a check."""
        self.read: dict[Buffer, set[Element]] = defaultdict(set)
        self.owned: dict[Buffer, set[Element]] = defaultdict(set)
        self.combiners: dict[Buffer, str] = {}

    def _owner(self, element: Element) -> Var | None:
        """The loop whose iterations each reach an element of their own here, if there is one."""
        loops = list(self.interpreter.independent)
        depth = max((position + 1 for position, loop in enumerate(loops) if loop in element.loops), default=0)
        if not depth or bounds_in(*element.coordinates):
            return None
        told = set().union(*(revealed(coordinate, loops) for coordinate in element.coordinates))
        return loops[depth - 1] if told == set(loops[:depth]) else None

    def load(self, element: Element) -> Scalar:
        self.read[element.buffer].add(element)
        return self.interpreter.path[element]

    def store(self, element: Element, value: Node, combiner: str) -> None:
        interpreter, buffer = self.interpreter, element.buffer
        if self._owner(element):
            self.owned[buffer].add(element)
            if combiner != "set":
                value = build.apply(combiner, *alike(interpreter.path[element].node, value))
            interpreter.path[element] = Scalar.element(element.stored(value))
            return
        mask = interpreter.path.active & element.inside
        update = Update(tuple(interpreter.independent), element.coordinates, element.stored(value), mask)
        # In a nest only a scatter may overwrite an element twice, and on a GPU any of those stores may win.
        needs_order = combiner == "set" and not (update.is_scatter and all(interpreter.independent.values()))
        if needs_order or interpreter.sequential or self.combiners.setdefault(buffer, combiner) != combiner:
            raise Retry
        self.updates.append((buffer, combiner, update))

    def end_iteration(self, loop: Var, active: Node) -> None:
        """Stores the elements that the iterations of this loop own."""
        variables = self.interpreter.path.variables
        for element in [key for key in variables if isinstance(key, Element) and loop in key.loops]:
            if self.interpreter.sequential:
                raise Retry
            value = element.stored(variables.pop(element).node)
            update = Update(tuple(self.interpreter.independent), element.coordinates, value, active & element.inside)
            self.updates.append((element.buffer, "set", update))

    def nest(self, further: Sequence[Result]) -> tuple[Nest, list[Buffer]]:
        """The launch, and the buffers that its first results are."""
        results: dict[Buffer, Result] = {}
        for buffer, combiner, update in self.updates:
            if buffer is not None:
                results.setdefault(buffer, Result(stored_type(buffer), [], combiner, buffer.value)).updates.append(
                    update
                )
        for buffer, result in results.items():
            owned, read = self.owned[buffer], self.read[buffer]
            if buffer in self.combiners:
                is_safe = not owned and not read and (result.combiner != "set" or len(result.updates) == 1)
            else:
                is_safe = all(_is_apart(*pair) for pair in itertools.combinations(owned | read, 2) if owned & set(pair))
            if not is_safe:
                raise Retry
            if _sets_everything(result):
                result.init = None
        checks = [update for buffer, _, update in self.updates if buffer is None]
        return Nest([*results.values(), *further], checks), list(results)


def _sets_everything(result: Result) -> bool:
    """Updates with no data in their coordinates set an element at most once, so it is enough to count them."""
    if result.combiner != "set" or any(update.is_scatter or update.mask is not TRUE for update in result.updates):
        return False
    return sum(sizes.product(loop.extent for loop in update.loops) for update in result.updates) == result.type.numel


def stored_type(buffer: Buffer) -> TensorType:
    """The type of a new value of the buffer: with its strides if they are dense, so that it can be made in place."""
    type = buffer.type
    order = sorted(range(type.rank), key=lambda dimension: -sizes.estimate(type.strides[dimension], {}))
    strides = {dim: sizes.product(type.shape[inner] for inner in order[n + 1 :]) for n, dim in enumerate(order)}
    dense = TensorType.of(type.dtype, type.shape, type.device, [strides[dim] for dim in range(type.rank)])
    return type if dense.lies_like(type) else TensorType.of(type.dtype, type.shape, type.device)


class Ordered:
    """Threads every access through the interpreter's `effects`. Raises `Retry` when it learns of a further need."""

    def __init__(self, interpreter: Progress) -> None:
        self.interpreter = interpreter
        self.written: list[Buffer] = []
        self.shared: set[Buffer] = set()
        """The buffers in which parallel iterations may meet, so that accumulating must be atomic."""
        self.parallel: Var | None = None
        self.begin()

    def begin(self) -> None:
        self.accesses = 0
        self._accumulated: set[Buffer] = set()
        self._partitions: dict[Buffer, set[tuple[int, Size]]] = {}

    def _access(self, element: Element) -> tuple[int, tuple[Size, ...], Node]:
        """Also keeps track of the coordinates that all accesses to the buffer share, and that tell iterations apart."""
        buffer = element.buffer
        self.accesses += 1
        telling = {
            (dimension, coordinate)
            for dimension, coordinate in enumerate(element.coordinates)
            if self.parallel and revealed(coordinate, [self.parallel])
        }
        self._partitions[buffer] = telling & self._partitions.get(buffer, telling)
        if self.parallel and buffer in self._accumulated - self.shared and not self._partitions[buffer]:
            self.shared.add(buffer)
            raise Retry
        return self.written.index(buffer), element.coordinates, self.interpreter.path.active & element.inside

    def load(self, element: Element) -> Scalar:
        if element.buffer not in self.written:
            return element.initial()
        interpreter = self.interpreter
        value = procedures.load(interpreter.effects, element.buffer.type.dtype, *self._access(element))
        interpreter.effects = procedures.after(interpreter.effects, value)
        return Scalar.element(value)

    def store(self, element: Element, value: Node, combiner: str) -> None:
        interpreter = self.interpreter
        if element.buffer not in self.written:
            self.written.append(element.buffer)
            raise Retry
        if combiner != "set" and element.buffer not in self.shared:
            self._accumulated.add(element.buffer)
            value, combiner = build.apply(combiner, *alike(self.load(element).node, value)), "set"
        target, coordinates, mask = self._access(element)
        if mask is not FALSE:
            interpreter.effects = procedures.store(
                interpreter.effects, element.stored(value), combiner, target, coordinates, mask
            )

    def keep(self, value: Node, buffer: Buffer, coordinates: tuple[Size, ...]) -> None:
        """Stores a value that is needed after the launch."""
        self.written.append(buffer)
        effects = self.interpreter.effects
        self.interpreter.effects = procedures.store(effects, value, "set", len(self.written) - 1, coordinates, TRUE)
