"""A compiled call as plain data: its IR, its signature and its backward pass. It holds nothing of the tracer.

The tensors and numbers of one call stand in numbered *slots*: the arguments of the forward function, then its results,
then the stand-ins of `Wiring.hidden`. A size is a Python expression over the symbols of its signature.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

Mask = tuple[bool, ...]
Order = tuple[int, ...]  # dimensions from outermost to innermost; none for one number, as after `.sum().backward()`


@dataclass(frozen=True)
class Layout:
    dtype: str
    device: str
    shape: tuple[str, ...]
    strides: tuple[str, ...]


@dataclass(frozen=True)
class Signature:
    arguments: tuple[Layout | str | None, ...]  # a tensor, the symbol of a number, or a tensor that is not read
    results: tuple[Layout | None, ...]  # None for a number
    written: tuple[int, ...]  # the arguments that the function overwrites
    conditions: tuple[str, ...]  # what it assumes of its symbols


@dataclass(frozen=True)
class Constant:
    layout: Layout
    data: str  # the elements in row-major order, in base 64


@dataclass(frozen=True)
class Function:
    ir: str  # at the stage "tensor"; it takes the arguments and then the constants
    signature: Signature
    constants: tuple[Constant, ...]
    errors: dict[str, tuple[str, ...]]  # for a message that the user raises: its class and the bases, as "module:name"


@dataclass(frozen=True)
class Node:
    """One node in autograd's graph. Each field lists slots.

    What a backward function may read is the node's *context*: the saved slots, then the held ones, then the numbers.
    """

    inputs: tuple[int, ...]  # it has an edge to each
    outputs: tuple[int, ...]  # it is the `grad_fn` of each
    saved: tuple[int, ...]  # through `save_for_backward`
    held: tuple[int, ...]  # only a backward pass other than the usual one reads these
    numbers: tuple[int, ...]
    conditions: tuple[tuple[int, int], ...]  # the position of an input that has its edge only if this slot is true
    saves_for_all: bool = False  # as under `torch.func`, where a higher derivative cannot end at a hidden tensor


@dataclass(frozen=True)
class Hidden:
    """A tensor through which one node hands a gradient to another. It has a shape, but nothing reads its values."""

    dtype: str
    device: str
    shape: tuple[int, ...]  # the slots of its sizes


@dataclass(frozen=True)
class Wiring:
    """How the results of the forward function join autograd's graph."""

    arguments: int
    results: int  # those that follow are for the backward pass alone
    leaves: tuple[tuple[int, bool], ...]  # the slots of results that are leaves, and whether each is an `nn.Parameter`
    hidden: tuple[Hidden, ...]
    nodes: tuple[Node, ...]  # each after those that it has an edge to


@dataclass(frozen=True)
class Routing:
    """How a node calls a backward function: on some of its context, and then the cotangents."""

    arguments: tuple[int, ...]  # positions in the context
    gradients: tuple[int | None, ...]  # for each input of the node, the result that is its gradient
    flags: tuple[tuple[int, int], ...]  # an input whose gradient is None unless this result is true
    sparse: tuple[tuple[int, tuple[int, ...]], ...] = ()  # an input whose gradient is COO values: its indices and sizes
    expanded: tuple[tuple[int, tuple[int, ...]], ...] = ()  # an input whose gradient is expanded to these sizes
    passed: tuple[tuple[int, int], ...] = ()  # an input whose gradient is this one of the given cotangents


@dataclass(frozen=True)
class Backward:
    node: int
    given: Mask  # the node's outputs that have a cotangent
    routing: Routing
    function: Function


@dataclass(frozen=True)
class Target:
    name: str
    arch: str | None
    checks: str
    device: str  # as the IR names it


@dataclass(frozen=True)
class Program:
    target: Target
    forward: Function
    wiring: Wiring
    backward: tuple[Backward, ...]

    def to_json(self) -> str:
        return json.dumps(self, default=lambda item: {"kind": type(item).__name__, **vars(item)})

    @staticmethod
    def from_json(text: str) -> Program:
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        def record(fields: dict[str, Any]) -> Any:
            fields = {name: frozen(value) for name, value in fields.items()}
            return _KINDS[fields.pop("kind")](**fields) if isinstance(fields.get("kind"), str) else fields

        try:
            program = json.loads(text, object_hook=record)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"this is not the text of a Program: {error!r}") from None
        if not isinstance(program, Program):
            raise ValueError(f"this is not the text of a Program, but of a {type(program).__name__}")
        return program


_RECORDS = (Layout, Signature, Constant, Function, Node, Hidden, Wiring, Routing, Backward, Target, Program)
_KINDS = {kind.__name__: kind for kind in _RECORDS}
