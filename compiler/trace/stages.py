"""A block as a step of torch's autograd: what it saves, how it joins the graph, and its backward functions.

A backward function is a slice of the same trace, derived when it is first needed. With `create_graph` that slice is
itself made a stage, which gives derivatives of any order; and under `vmap` so is the batched block.
`runtime/autograd.py` runs them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kcompile import progress
from kcompile.errors import CompileError, message
from kcompile.runtime import program
from kcompile.runtime.arguments import Run
from kcompile.runtime.autograd import Step
from kcompile.runtime.program import Mask, Node, Order, Routing
from kcompile.trace import algebra, blocks, private, tape
from kcompile.trace.blocks import BatchedBlock, Block, selected
from kcompile.trace.devices import Placement
from kcompile.trace.executables import Executable, made_once
from kcompile.trace.graph import Graph, Meta, Output, Value, contiguous_strides
from kcompile.trace.intercept import LOCK, tracing
from kcompile.trace.partition import saved_values
from kcompile.trace.recorder import Recorder
from kcompile.trace.sparse.gradients import take_apart
from kcompile.trace.symbols import symbols_in
from kcompile.trace.tape import Part, Port


@dataclass
class _Derivative:
    """The traced backward pass of a part, for some cotangents. Its results are gradients, and then flags."""

    seeds: list[Any]
    results: list[Any]
    outputs: list[Value | Output]
    metas: list[Meta | None]
    routing: Routing  # without its arguments
    edges: dict[int, Output]  # the usual one has no flags: the forward function decides which inputs have an edge


class Stage:
    def __init__(
        self,
        name: str,
        recorder: Recorder,
        placement: Placement,
        block: Block,
        writes: Mapping[Value, Value] | None = None,
    ) -> None:
        self.name, self.recorder, self.placement, self.block = name, recorder, placement, block
        self.writes, self.on_tape_mask = dict(writes or {}), block.on_tape
        self.is_differentiable = any(self.on_tape_mask)
        self._metas = [Meta.of(item).dense() if isinstance(item, Tensor) else None for item in block.results]
        self._assumed: list[Any] = []
        self._saved: list[Value] = []
        self._needs: dict[Any, Any] = {}  # the symbols that the backward pass reads, with the nodes that define them
        self._made: dict[Any, Any] = {}
        self._split()
        self._boundary = recorder.next_order()

    @property
    def assumed(self) -> list[Any]:
        """The guards on symbols that the caller has checked. The stages that are derived from this one share them."""
        return self._assumed

    @assumed.setter
    def assumed(self, conditions: Sequence[Any]) -> None:
        self._assumed[:] = conditions

    def _split(self) -> None:
        block = self.block
        self._ports: list[Any] = [*block.ports, *map(tape.port_of, block.results)]
        self._slots = {port: slot for slot, port in reversed(list(enumerate(self._ports))) if port is not None}
        metas = [*(item.meta.dense() if isinstance(item, Value) else None for item in block.graph.inputs), *self._metas]
        self._port_metas: dict[Port, Any] = {port: metas[slot] for port, slot in self._slots.items()}
        count = len(block.ports)
        results = {slot: port for slot, port in enumerate(self._ports) if slot >= count and port is not None}
        self._leaves = [s for s, port in results.items() if isinstance(port, Tensor) and self._slots[port] == s]
        ends = {port for port, slot in self._slots.items() if slot < count or slot in self._leaves}
        inner = {slot: port for slot, port in results.items() if slot not in self._leaves}
        self._parts = tape.split(ends, inner, {entry.history for entry in block.scope.inputs})
        self._hidden = [port for part in self._parts for port in part.hidden]
        for part in self._parts:
            part.results.sort()
            part.inputs = dict.fromkeys(sorted(part.inputs, key=lambda port: self._slots.get(port, len(self._ports))))
        for port in self._hidden:
            found = private.input_metadata(port)
            device = getattr(found, "device", None) or next(filter(None, self._metas)).device
            self._port_metas[port] = Meta(found.dtype, (), (), device).reshaped(found.shape)

    # ---- the forward function

    def prepare_backward(self) -> Exception | None:
        """Decides what to save. A backward pass that cannot be traced raises when it is run; this gives its error."""
        derivatives, failure = [], None
        for part in self._parts:
            try:
                derivatives.append(self._derivative(part, self._all_given(part), create_graph=False))
            except Exception as error:
                failure = failure or error
        graph = self.block.graph
        joint = self._slice(graph.inputs, *derivatives)
        outputs = [*graph.outputs, *self.writes.values(), *joint.outputs]
        algebra.rewrite(Graph(joint.inputs, outputs, graph.effects), self.recorder, self.placement)
        if derivatives:
            joint = self._slice(graph.inputs, *derivatives)
            tiles_rows = self.placement.backend.costs().tiles_rows
            self._saved = saved_values(graph, joint, self._boundary, self.writes, self.recorder.symbols, tiles_rows)
            for needs in (item.needs for item in (*joint.nodes, *joint.outputs) if not isinstance(item, Value)):
                self._needs |= needs
        return failure

    @made_once
    def _extra(self) -> list[Value | Output]:
        """What follows the results of the forward function: saved values, numbers, sizes of hidden ports, tests."""
        graph, symbols = self.block.graph, self.recorder.symbols
        at_hand = {item for item in (*graph.inputs, *graph.outputs) if isinstance(item, Value)}
        at_hand -= self.writes.keys() - {item for item in graph.outputs if isinstance(item, Value)}
        definitions = self.block.scope.definitions
        sizes = [size for port in self._hidden for size in self._port_metas[port].shape]
        needs = self._needs | {symbol: definitions.get(symbol) for symbol in symbols_in(sizes)}
        needs = {symbol: node for symbol, node in needs.items() if node is not None and node.order < self._boundary}
        if self._parts:
            needs |= dict.fromkeys(symbol for symbol in symbols.backed if symbol not in symbols.replacements)
        passed = {item.node._expr for item in graph.inputs if not isinstance(item, Value)}
        return [
            *(value for value in self._saved if value not in at_hand),
            *(
                Output(symbols.wrap(symbol), {symbol: needs[symbol]})
                for symbol in sorted(needs.keys() - passed, key=str)
            ),
            *(Output(size, {symbol: definitions.get(symbol) for symbol in symbols_in([size])}) for size in sizes),
            *self._tests,
        ]

    @made_once
    def _tests(self) -> list[Output]:
        """Whether the run has used an input. Many inputs share a test."""
        found = (test for part in self._parts for test in self._edges(part).values())
        return list({id(test.number): test for test in found}.values())

    def _usual(self, part: Part) -> _Derivative | None:
        return self._made.get((part, self._all_given(part), False, False))

    def _edges(self, part: Part) -> dict[int, Output]:
        return derivative.edges if (derivative := self._usual(part)) else {}

    @made_once
    def forward(self) -> Executable:
        graph = self.block.graph
        whole = Graph(graph.inputs, [*graph.outputs, *self._extra, *self.writes.values()], graph.effects)
        metas = [*self._metas, *(item.meta.dense() if isinstance(item, Value) else None for item in self._extra)]
        return Executable(self.name, self.recorder, self.placement, self.assumed, whole, metas, list(self.writes))

    @made_once
    def _contents(self) -> list[Any]:
        """What each slot but those of the hidden ports holds: a value, a symbolic number, or an `Output`."""
        return [*self.block.graph.inputs, *self.block.graph.outputs, *self._extra]

    @made_once
    def wiring(self) -> program.Wiring:
        contents, count = self._contents, len(self.block.ports)
        self._slots |= {port: len(contents) + position for position, port in enumerate(self._hidden)}
        homes = {
            item: slot
            for slot, item in reversed(list(enumerate(contents)))
            if isinstance(item, Value) and (slot >= count or item not in self.writes)
        }
        first_test = len(contents) - len(self._tests)
        tests = {id(test.number): slot for slot, test in enumerate(self._tests, first_test)}
        first_size = first_test - sum(len(self._port_metas[port].shape) for port in self._hidden)
        scalars = (*range(count), *range(count + len(self._metas), first_size))
        numbers = tuple(slot for slot in scalars if not isinstance(contents[slot], Value))
        nodes, hidden, sizes = [], [], iter(range(first_size, len(contents)))
        for part in self._parts:
            inputs = [self._slots[port] for port in part.inputs]
            saved = [homes[value] for value in self._saved_for(part)]
            # A higher derivative must find the history of these results, and eager saves them too.
            own = {slot: self._ports[slot] for slot in part.results if self._slots[self._ports[slot]] == slot}
            saved += [slot for slot, port in own.items() if private.saves_result(port.node, port.output_nr)]
            held = {*(slot for slot in range(count) if isinstance(contents[slot], Value)), *inputs} - set(saved)
            outputs = (*part.results, *(self._slots[port] for port in part.hidden))
            conditions = tuple((at, tests[id(test.number)]) for at, test in self._edges(part).items())
            saved = list(dict.fromkeys(saved))
            nodes.append(Node(tuple(inputs), outputs, tuple(saved), tuple(sorted(held)), numbers, conditions))
        for meta in (self._port_metas[port] for port in self._hidden):
            dtype, device = str(meta.dtype).removeprefix("torch."), str(self.placement.real(meta.device))
            hidden.append(program.Hidden(dtype, device, tuple(next(sizes) for _ in meta.shape)))
        leaves = tuple((slot, getattr(self._ports[slot], "_is_param", False)) for slot in self._leaves)
        return program.Wiring(count, len(self._metas), leaves, tuple(hidden), tuple(nodes))

    def _saved_for(self, part: Part) -> list[Value]:
        derivative = self._usual(part)
        if derivative is None or len(self._parts) == 1:
            return self._saved if derivative else []
        return list(filter(self._slice(self._saved, derivative).uses, self._saved))

    # ---- deriving backward functions

    def _all_given(self, part: Part) -> Mask:
        return (True,) * (len(part.results) + len(part.hidden))

    def _derivative(self, part: Part, given: Mask, create_graph: bool, is_transformed: bool = False) -> _Derivative:
        """Under `torch.func` there are no flags, since the samples of a batch may take different paths."""
        key = part, given, create_graph, is_transformed
        if key not in self._made:
            recorder = self.recorder
            inputs = list(part.inputs)
            ports = selected([*(self._ports[slot] for slot in part.results), *part.hidden], given)
            metas = [
                *(self._metas[s - len(self.block.ports)] for s in part.results),
                *map(self._port_metas.get, part.hidden),
            ]
            with tracing(recorder), recorder.inside(self.block.scope):
                seeds = [recorder.add_input(meta, create_graph, writable=False) for meta in selected(metas, given)]
                found: list[Any] = tape.gradients(ports, [seed.leaf for seed in seeds], inputs, inputs, create_graph)
                flags = [True] * len(inputs) if is_transformed else tape.reached(ports, inputs)
                edges: dict[int, Any] = {}
                if all(given) and not create_graph:
                    edges = {at: recorder.output(flag) for at, flag in enumerate(flags) if flag is not True}
                    flags = [flag is not False for flag in flags]
                kept = [at for at, item in enumerate(found) if item is not None and flags[at] is not False]
                open_flags = {id(flags[at]): flags[at] for at in kept if flags[at] is not True}
                # Gradients that go from node to node are not copied where eager only hands on a view.
                shares = len(self._parts) > 1 and not create_graph
                handed = {id(seed.leaf): position for position, seed in enumerate(seeds) if shares}
                passed = {at: handed[id(found[at])] for at in kept if id(found[at]) in handed and flags[at] is True}
                kept = [at for at in kept if at not in passed]
                results = [*(recorder.adopt(found[at]) for at in kept), *open_flags.values()]
                layouts = [*(self._port_metas[inputs[at]] for at in kept), *(None for _ in open_flags)]
                parts = take_apart(results, layouts, create_graph)
                repeated = _take_out_repeats(recorder, results, layouts, len(kept)) if shares else {}
                outputs = list(map(recorder.output, results))
            for position, seed in enumerate(seeds):
                seed.value.name = f"gradient{position}"
            places = {at: position for position, at in enumerate(kept)}
            tests = {flag: len(kept) + position for position, flag in enumerate(open_flags)}
            conditional = tuple((at, tests[id(flags[at])]) for at in kept if flags[at] is not True)
            sparse = tuple((kept[position], rest) for position, rest in parts.items())
            expanded = tuple((kept[position], shape) for position, shape in repeated.items())
            gradients = tuple(map(places.get, range(len(inputs))))
            routing = Routing((), gradients, conditional, sparse, expanded, tuple(passed.items()))
            self._made[key] = _Derivative(seeds, results, outputs, layouts, routing, edges)
        return self._made[key]

    def _slice(self, inputs: Sequence[Any], *derivatives: _Derivative) -> Graph:
        seeds = [seed.value for derivative in derivatives for seed in derivative.seeds]
        outputs = [output for derivative in derivatives for output in derivative.outputs]
        return Graph([*inputs, *seeds], outputs, blocks.assumptions(self.block.scope))

    def _part_of(self, node: Node) -> Part:
        return next(part for part in self._parts if part.results[0] == node.outputs[0])

    def _reading(self, node: Node, derivative: _Derivative, all_saved: bool) -> dict[int, Any]:
        """The values and numbers that a derivative reads, by their positions in the node's context."""
        contents, count = self._contents, len(self.block.ports)
        readable: dict[Value, int] = {}
        for at, slot in enumerate((*node.saved, *node.held)):
            is_stale = contents[slot] in self.writes if slot < count else at >= len(node.saved)
            if not is_stale:
                readable.setdefault(contents[slot], at)
        first = len(node.saved) + len(node.held)
        numbers = {
            first + at: getattr(contents[slot], "number", contents[slot]) for at, slot in enumerate(node.numbers)
        }
        graph = self._slice([*readable, *numbers.values()], derivative)
        if graph.missing or any(item.is_random for item in graph.nodes):
            line = next((item.line for item in graph.nodes if item.is_random), None)
            what = "this gradient needs random numbers, or an input that was overwritten, and they were not saved"
            raise CompileError(message(what, line))
        least = len(node.saved) if all_saved else 0
        return {at: value for value, at in readable.items() if at < least or graph.uses(value)} | numbers

    def _first_order(self, node: Node, given: Mask, orders: tuple[Order | None, ...]) -> tuple[Executable, Routing]:
        with LOCK:
            derivative = self._derivative(self._part_of(node), given, create_graph=False)
            at_hand = [*self._saved, *self.block.graph.inputs]
            algebra.rewrite(self._slice(at_hand, derivative), self.recorder, self.placement)
            read, count = self._reading(node, derivative, all_saved=False), len(self.block.ports)
            slots = {value: node.saved[at] for at, value in read.items() if at < len(node.saved)}
            layouts = {value: self.forward.results[slot - count] for value, slot in slots.items() if slot >= count}
            for seed, order in zip(derivative.seeds, orders, strict=True):
                layouts[seed.value] = seed.value.meta if order is None else _ordered(seed.value.meta, order)
            graph = self._slice(list(read.values()), derivative)
        return self._backward(graph, derivative.metas, layouts), replace(derivative.routing, arguments=tuple(read))

    def _backward(self, graph: Graph, metas: Sequence[Meta | None], layouts: Mapping[Value, Meta]) -> Executable:
        return Executable(
            f"{self.name}_backward", self.recorder, self.placement, self.assumed, graph, metas, (), layouts
        )

    def _derived(self, name: str, block: Block) -> Step:
        with tracing(self.recorder):
            stage = Stage(name, self.recorder, self.placement, block)
            stage.prepare_backward()
        stage._assumed = self._assumed
        return Step(stage.wiring, stage, checks_arguments=True)

    # ---- what a `Step` asks for

    def forward_function(self, checks_arguments: bool) -> Run:
        return self.forward.checked if checks_arguments else self.forward.run

    def backward_function(self, node: Node, given: Mask, orders: tuple[Order | None, ...]) -> tuple[Run, Routing]:
        with progress.compilation(f"{self.name}_backward", "the first backward pass from these results"):
            executable, routing = self._first_order(node, given, orders)
            return executable.checked, routing

    def backward_step(self, node: Node, given: Mask, is_transformed: bool) -> tuple[Step, Routing]:
        """Its tape ends at the ports that the node keeps. Values have no history, so what has both is passed twice."""
        with LOCK:
            derivative = self._derivative(self._part_of(node), given, True, is_transformed)
            read = self._reading(node, derivative, all_saved=True)
            own = {*range(len(self.block.ports)), *self._leaves}
            own |= set() if node.saves_for_all else {*node.inputs, *node.outputs}
            ports = {slot: port for port, slot in self._slots.items() if slot in own}
            ends = {at: ports[slot] for at, slot in enumerate((*node.saved, *node.held)) if slot in ports}
            reached = tape.ends_below(map(tape.port_of, derivative.results), set(ends.values()))
            ends = {at: port for at, port in ends.items() if port in reached}
            edges = [Value(self._port_metas[port]) for port in ends.values()]
            graph = self._slice([*read.values(), *edges], derivative)
            parameters = [*[None] * len(read), *ends.values(), *(seed.leaf for seed in derivative.seeds)]
            block = Block(self.block.scope, parameters, graph, derivative.results)
            return self._derived(f"{self.name}_backward", block), replace(derivative.routing, arguments=(*read, *ends))

    def batched_step(self, batched: Mask, size: int, randomness: str) -> Step:
        if randomness != "same" and any(node.is_random for node in self.forward.graph.nodes):
            raise CompileError(message("a compiled function that draws random numbers cannot be under vmap"))
        with LOCK:
            if (batched, size) not in self._made:
                block, recorder = self.block, self.recorder
                with tracing(recorder), recorder.inside(block.scope):
                    shared = self._extra[: len(self._extra) - len(self._tests)]  # a test may differ between samples
                    outputs = [*shared, *(Output(True, {}) for _ in self._tests)]
                    graph = Graph(block.graph.inputs, [*block.graph.outputs, *outputs], block.graph.effects)
                    extra = [recorder.holding(item) if isinstance(item, Value) else item.number for item in outputs]
                    whole = Block(block.scope, block.parameters, graph, [*block.results, *extra])
                    each = BatchedBlock(whole, batched, size)
                    examples = [getattr(item, "meta", item) for item in each.graph.inputs]
                    block = blocks.trace(lambda *operands: blocks.call(each, operands), examples, each.differentiable)
                self._made[batched, size] = self._derived(f"{self.name}_batched", block)
            return self._made[batched, size]

    # ---- what the caller asks for

    @made_once
    def _step(self) -> Step:
        return Step(self.wiring, self, checks_arguments=False)

    @property
    def on_tape(self) -> Any:
        return self._step.on_tape

    @property
    def under_transforms(self) -> Any:
        return self._step.under_transforms

    def backward(self, *_: Any) -> list[Executable]:
        """The backward function of each node, last first, for a cotangent of each output that lies as it does."""
        masks = {node: (True,) * len(node.outputs) for node in reversed(self.wiring.nodes)}
        found = [self._first_order(node, given, (None,) * len(given))[0] for node, given in masks.items()]
        return found or [self._backward(Graph([], []), (), {})]

    def program(self) -> program.Program:
        """The stage as data, with the usual backward function of each node and any others that have been derived."""
        with LOCK:
            usual = [(part, self._all_given(part)) for part in self._parts]
            others = [key[:2] for key in self._made if len(key) == 4 and not key[2]]
            forward, backward = self.forward.function(()), []
            checked = self.recorder.symbols.conditions()
            for part, given in dict.fromkeys([*usual, *others]):
                index = self._parts.index(part)
                executable, routing = self._first_order(self.wiring.nodes[index], given, (None,) * sum(given))
                backward.append(program.Backward(index, given, routing, executable.function(checked)))
        chosen = self.placement.backend
        target = program.Target(chosen.name, chosen.arch, chosen.checks, str(self.placement.device))
        return program.Program(target, forward, self.wiring, tuple(backward))


def _take_out_repeats(
    recorder: Recorder, results: list[Any], layouts: list[Meta | None], count: int
) -> dict[int, tuple[int, ...]]:
    """Puts what is expanded in the place of each of the first results that is an `expand`, and appends its sizes.

    Gives the positions of those, by the result's.
    """
    found = {}
    for position, result in enumerate(results[:count]):
        node, repeats = recorder.read(result).node, any(isinstance(s, int) and s == 0 for s in result.stride())
        if repeats and node is not None and node.target is torch.ops.aten.expand.default:
            results[position], layouts[position] = recorder.holding(node.args[0]), node.args[0].meta.dense()
            found[position] = tuple(range(len(results), len(results) + result.dim()))
            results += result.shape
            layouts += [None] * result.dim()
    return found


def _ordered(meta: Meta, order: Order) -> Meta:
    strides = dict(zip(order, contiguous_strides([meta.shape[dim] for dim in order]), strict=True))
    return replace(meta, strides=tuple(strides.get(dim, 0) for dim in range(len(meta.shape))))
