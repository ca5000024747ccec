"""Cleans a graph up for any target, in time linear in its size."""

import onnx_ir as ir

from vaikit.ir.analysis.facts import stated_fact
from vaikit.ir.analysis.shapes import ShapeAnalysis
from vaikit.ir.names import make_names_unique
from vaikit.ir.nodes import remove_dead_nodes
from vaikit.records import Rewrite
from vaikit.transforms.simplify.cleanup import Cleanup
from vaikit.transforms.simplify.loops import redirect, uncarry_invariants


def simplify(model: ir.Model) -> list[Rewrite]:
    """Infers shapes, folds constants, removes idle, repeated and dead nodes, and hoists work out of loops.

    The nodes must be in an order that can run. Afterwards every constant is an initializer of the main graph, each
    output is made by a node, and names are unique.
    """
    graph = model.graph
    for value in list(graph.outputs):
        if value.is_initializer() and value.is_graph_output():
            redirect(value, value)
            value.name = f"{value.name}/constant"
    uncarry_invariants(graph)
    remove_dead_nodes(graph)
    facts = ShapeAnalysis()
    facts.visit_graph(graph, [stated_fact(value) for value in graph.inputs])
    for value in graph.initializers.values():
        facts.state(value)
    cleanup = Cleanup(graph, facts)
    cleanup.clean(graph)
    remove_dead_nodes(graph)
    make_names_unique(graph)
    return cleanup.rewrites
