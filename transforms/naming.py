"""The nodes, values and constants that rules make are named after the user's layers."""

import onnx_ir as ir

from vaikit.constraints.checks import is_op
from vaikit.constraints.standard import VIEWS
from vaikit.ir import ops
from vaikit.ir.names import UniqueNames
from vaikit.ir.nodes import FIX_POINT


def name_new_nodes(graph: ir.Graph, stems: dict[ir.Node, str]) -> None:
    """The first node that computes takes the layer's name; the others add their operator's."""
    new = [node for node in graph if node in stems]
    kept = [node for node in graph.all_nodes() if node not in stems]
    kept_values = [value for node in kept for value in node.outputs] + list(graph.outputs)
    for scope in (graph, *graph.subgraphs()):
        kept_values += [*scope.inputs, *scope.initializers.values()]
    node_names = UniqueNames(node.name for node in kept if node.name)
    value_names = UniqueNames(value.name for value in kept_values if value.name)
    used_stems = {node.name for node in kept}
    for node in new:
        stem = stems[node]
        if stem in used_stems or is_op(node, *VIEWS, FIX_POINT, ops.Reshape):
            node.name = node_names.claim(f"{stem}/{node.op_type}")
        else:
            node.name = node_names.claim(stem)
            used_stems.add(stem)
        if not node.outputs[0].is_graph_output():
            node.outputs[0].name = value_names.claim(node.name)
        for index, value in enumerate(node.inputs):
            if value is not None and value.name is None:
                role = ("weights", "bias")[index - 1] if is_op(node, ops.Convolution) else "constant"
                value.name = value_names.claim(f"{node.name}/{role}")
                graph.register_initializer(value)
