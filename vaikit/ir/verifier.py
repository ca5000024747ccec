"""The verifier checks what must hold after each stage. It raises ValueError, which means a fault or a damaged file."""

import itertools

import onnx_ir as ir

from vaikit.ir.metadata import is_on_dpu, position_of, subgraph_of
from vaikit.ir.nodes import all_values, dpu_op, known_shape


def verify_graph(graph: ir.Graph) -> None:
    """At every stage, each value is made before it is read, and each DPU operator has the shape that it states."""
    defined = {value for value in all_values(graph) if value.producer() is None}
    for node in graph.all_nodes():
        if not defined.issuperset(filter(None, node.inputs)):
            raise ValueError(f"node {node.name!r} reads a tensor that nothing makes")
        defined.update(node.outputs)
        op = dpu_op(node)
        if op and op.output_shape([known_shape(value) for value in node.inputs]) != known_shape(node.outputs[0]):
            raise ValueError(f"node {node.name!r} has the wrong shape")
    if not defined.issuperset(graph.outputs):
        raise ValueError("nothing makes one of its outputs")


def verify_partitioned(graph: ir.Graph) -> None:
    """Each subgraph is one run of nodes, and only DPU operators are on the DPU."""
    verify_graph(graph)
    scopes = [graph, *(body for body in graph.subgraphs() if any(map(subgraph_of, body)))]
    names = [name for scope in scopes for name, _ in itertools.groupby(scope, subgraph_of)]
    if None in names or len(set(names)) < len(names):
        raise ValueError("a node is in no subgraph, or apart from the rest of its own")
    if not all(map(dpu_op, filter(is_on_dpu, graph.all_nodes()))):
        raise ValueError("a node on the DPU is no DPU operator")


def verify_quantized(graph: ir.Graph) -> None:
    """Each tensor of the DPU has a position, and each of its constants is int8."""
    verify_partitioned(graph)
    for node in filter(is_on_dpu, graph.all_nodes()):
        for value in filter(None, (*node.inputs, *node.outputs)):
            data = value.const_value
            if position_of(value) is None or (data is not None and data.dtype != ir.DataType.INT8):
                raise ValueError(f"{value.name!r} is not quantized")
