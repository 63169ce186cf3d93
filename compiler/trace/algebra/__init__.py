"""Algebra on a graph's products, before it is cut into a forward and a backward program.

It works here, and not on the IR, because it decides which tensors exist at all, and so which can be saved.
"""

from __future__ import annotations

from kcompile.passes import pipeline
from kcompile.trace.algebra import sparse
from kcompile.trace.algebra.dense import Dense
from kcompile.trace.algebra.editing import Editor
from kcompile.trace.devices import Placement
from kcompile.trace.graph import Graph
from kcompile.trace.recorder import Recorder


def rewrite(graph: Graph, recorder: Recorder, placement: Placement) -> None:
    """Redefines nodes in place. Slice the graph again to see the outcome."""
    if all(node.is_final for node in graph.nodes):
        return
    with pipeline.compiling():
        if sparse.rewrite(Editor(graph, recorder.symbols), recorder.patterns, placement):
            graph = Graph(graph.inputs, graph.outputs, graph.effects)
        if Dense(Editor(graph, recorder.symbols)).run():
            graph = Graph(graph.inputs, graph.outputs, graph.effects)
    for node in graph.nodes:
        node.is_final = True
