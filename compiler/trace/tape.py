"""Reading the autograd tape that a trace has built: its parts, their gradients, and which of those are None.

A *port* is a place where a gradient can be observed or handed on: a leaf, or one output of a node of the tape.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from kcompile.errors import CompileError, message
from kcompile.trace import private
from kcompile.trace.recorder import active
from kcompile.trace.symbols import settled
from kcompile.trace.user_code import line_of

Port = Any  # a leaf tensor or a GradientEdge; both are hashed by identity
Flag = Any  # a bool or a symbolic one


def port_of(item: Any) -> Port | None:
    if not isinstance(item, Tensor):
        return item if isinstance(item, GradientEdge) else None
    with private.without_torch_function():
        if not item.requires_grad:
            return None
        return item if item.grad_fn is None else GradientEdge(item.grad_fn, item.output_nr)


def _port(node: Any, number: int) -> Port | None:
    return node and (node.variable if type(node) is private.AccumulateGrad else GradientEdge(node, number))


def _below(roots: Iterable[Port], ends: Collection[Port]) -> dict[Any, list[Port | None]]:
    """The nodes from `roots` down to `ends`, each with the ports that it has edges to, and after those ports' nodes."""
    seen: dict[Any, list[Port | None]] = {}
    ordered: dict[Any, list[Port | None]] = {}
    pending: list[tuple[Any, bool]] = [(root, False) for root in roots]
    while pending:
        port, is_done = pending.pop()
        if is_done:
            ordered[port.node] = seen[port.node]
        elif isinstance(port, GradientEdge) and port not in ends and port.node not in seen:
            seen[port.node] = [_port(*edge) for edge in port.node.next_functions]
            pending += [(port, True), *((item, False) for item in seen[port.node])]
    return ordered


def ends_below(roots: Iterable[Port | None], ends: set[Port]) -> set[Port]:
    roots = list(roots)
    return ends.intersection([*roots, *(edge for edges in _below(roots, ends).values() for edge in edges)])


# ---- parts


@dataclass(eq=False)
class Part:
    """A piece of the tape that becomes one node of the real graph."""

    level: int  # the most results that a gradient passes through below it
    results: list[int]
    inputs: dict[Port, None] = field(default_factory=dict)
    hidden: dict[Port, None] = field(default_factory=dict)  # its outputs that are no results, but a later part's inputs
    merged_into: Part | None = None

    def whole(self) -> Part:
        part = self
        while part.merged_into:
            part = part.merged_into
        return part

    def absorb(self, other: Part) -> None:
        if other is not self:
            self.results += other.results
            self.inputs |= other.inputs
            other.merged_into = self


def split(ends: Collection[Port], results: dict[int, Port], copies: Collection[Any]) -> list[Part]:
    """The fewest parts that look from outside as the tape does, each after those that it has edges to.

    A result that feeds another is an input of the other's part. Results that share saved tensors, which eager would
    free for both at once, share a part; or, if one lies above a result and the other does not, the lower part takes
    what they share. A stretch that saves nothing belongs to no part, and each passes through it. `copies` are nodes
    that save nothing, though they could.
    """
    tape = _below(results.values(), ends)
    ports = {*ends, *results.values()}
    levels: dict[Any, int] = {}
    useful, holding = set(), set()  # the nodes that lead to a port, and those with saved tensors on the way there
    for node, edges in tape.items():
        inner = [edge for edge in edges if isinstance(edge, GradientEdge) and edge not in ends]
        levels[node] = max((levels[edge.node] + (edge in ports) for edge in inner), default=0)
        if any(edge in ports for edge in edges) or any(edge.node in useful for edge in inner):
            useful.add(node)
            is_saving = node not in copies and private.may_save_tensors(node.__class__)
            if is_saving or any(edge.node in holding for edge in inner if edge not in ports):
                holding.add(node)
    parts = [Part(0 if port in ends else levels[port.node], [position]) for position, port in results.items()]
    parts.sort(key=lambda part: part.level)
    owners: dict[Any, Part] = {}
    savers_of_nothing: dict[frozenset[Port], Part] = {}
    for part in parts:
        root = results[part.results[0]]
        pending, seen = [] if root in ends else [root], set()
        part.inputs = {root: None} if root in ends else {}
        while pending:
            edge = pending.pop()
            if edge.node in owners and (owner := owners[edge.node].whole()).level < part.level:
                part.whole().inputs[edge] = owner.hidden[edge] = None
            elif edge.node in owners:
                owner.absorb(part.whole())
            elif edge.node not in seen:
                seen.add(edge.node)
                if edge.node in holding:
                    owners[edge.node] = part
                for item in tape[edge.node]:
                    if item in ports:
                        part.whole().inputs[item] = None
                    elif isinstance(item, GradientEdge) and item.node in useful:
                        pending.append(item)
        if root in ends or root.node not in holding:
            savers_of_nothing.setdefault(frozenset(part.inputs), part).absorb(part)
    return [part for part in parts if part.merged_into is None]


# ---- gradients


def gradients(
    roots: Sequence[Port | None],
    seeds: Sequence[Tensor],
    wanted: Sequence[Port | None],
    ends: Iterable[Port | None],
    create_graph: bool,
) -> list[Tensor | None]:
    """`torch.autograd.grad`, leaving the tape as it is. Nothing flows on through `ends`. None is no port."""
    pairs = [(root, seed) for root, seed in zip(roots, seeds, strict=True) if root is not None]
    starts, targets = [root for root, _ in pairs], [port for port in wanted if port is not None]
    if not pairs or not targets:
        return [None] * len(wanted)
    with contextlib.ExitStack() as stack:
        for handle in _dams(starts, [end for end in ends if isinstance(end, GradientEdge)]):
            stack.callback(handle.remove)
        stack.enter_context(private.without_autocast())
        stack.enter_context(private.enable_python_dispatcher() if active().symbols.in_use else torch.no_grad())
        try:
            found = iter(private.run_backward(starts, [seed for _, seed in pairs], targets, create_graph))
        except private.GuardOnDataDependentSymNode as error:
            what = "this derivative asks for a value from a tensor's data"
            raise CompileError(message(what, line_of(error))) from error
    return [None if port is None else next(found) for port in wanted]


def _dams(roots: Sequence[Port], ends: Sequence[GradientEdge]) -> list[Any]:
    """Hooks that stop gradients at `ends`. Below those, a custom Function would go on with zeros of its own making."""
    if not ends:
        return []
    stopped = defaultdict(set)
    for end in ends:
        stopped[end.node].add(end.output_nr)
    handles = [
        node.register_prehook(lambda given, at=at: tuple(None if k in at else item for k, item in enumerate(given)))
        for node, at in stopped.items()
    ]
    for node in _below(ends, ()).keys() - _below(roots, set(ends)).keys():
        if isinstance(node, BackwardCFunction):
            handles.append(node.register_hook(lambda found, given: (None,) * len(found)))
    return handles


# ---- gradients that only some runs have


def either(first: Flag, second: Flag) -> Flag:
    if isinstance(first, bool) or isinstance(second, bool):
        return True if first is True or second is True else second if first is False else first
    return first if first is second else settled(first | second)


def both(first: Flag, second: Flag) -> Flag:
    if isinstance(first, bool) or isinstance(second, bool):
        return False if first is False or second is False else second if first is True else first
    return first if first is second else settled(first & second)


def reached(roots: Sequence[Port | None], ends: Sequence[Port | None]) -> list[Flag]:
    """For each end: whether eager's tape, which holds only the path that a run took, leads there from a root.

    A node that stands for several paths has a method `reaches`, from the outputs that are reached to a flag for each
    of its edges.
    """
    stops = set(ends)
    flags: dict[Port, Flag] = defaultdict(bool, dict.fromkeys(roots, True))
    arrivals: dict[Any, set[int]] = defaultdict(set)
    tape = _below(roots, stops)
    for port in (*roots, *(edge for edges in tape.values() for edge in edges)):
        if isinstance(port, GradientEdge) and port not in stops:
            arrivals[port.node].add(port.output_nr)
    for node, edges in reversed(tape.items()):
        groups: dict[int, tuple[Flag, set[int]]] = {}
        for number in sorted(arrivals[node]):
            if (flag := flags[GradientEdge(node, number)]) is not False:
                groups.setdefault(id(flag), (flag, set()))[1].add(number)
        for flag, numbers in groups.values():
            onward = node.reaches(node, numbers) if hasattr(node, "reaches") else [True] * len(edges)
            for edge, holds in zip(edges, onward, strict=True):
                if edge is not None:
                    flags[edge] = either(flags[edge], both(flag, holds))
    return [end is not None and flags[end] for end in ends]
