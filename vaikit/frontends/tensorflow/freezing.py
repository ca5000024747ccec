"""Freezing turns variables into constants, and often damages the loops and functions that read them.

This module mends the one harmless kind of damage, and recognizes the two kinds that TensorFlow refuses to run.
"""

import tensorflow as tf

from vaikit.frontends.tensorflow import graph_def
from vaikit.frontends.tensorflow.graph_def import GraphDef
from vaikit.frontends.tensorflow.nodes import Linker, TfNode
from vaikit.frontends.tensorflow.program import origin
from vaikit.frontends.tensorflow.source import PrunedGraph
from vaikit.frontends.tensorflow.switches import ControlFlow


def mended(graph: GraphDef) -> GraphDef:
    """Returns a copy in which a look-up in a lowered loop can read its axis, which freezing leaves outside the loop."""
    copy = tf.compat.v1.GraphDef()
    copy.CopyFrom(graph)
    nodes = {node.name: node for node in copy.node}
    for node in copy.node:
        axis = nodes.get(f"{node.name}/axis")
        if node.op == "GatherV2" and axis is not None and axis.op == "Const" and not axis.input:
            # A constant runs in the frame of its control input.
            axis.input.append(f"^{graph_def.node_name(node.input[1])}")
    return copy


def is_broken(source: PrunedGraph) -> bool:
    """Tells whether a node reads across the edge of a lowered loop, or takes a constant for a variable."""
    if ControlFlow(Linker(mended(source.graph).node).nodes.values()).mixes_frames:
        return True
    return any(map(_takes_constant_for_variable, source.program.main.walk()))


def _takes_constant_for_variable(node: TfNode) -> bool:
    if graph_def.op_def(node.op) is None:
        return False
    inputs = zip(node.inputs, graph_def.all_types(node.definition), strict=False)
    return any(dtype == tf.resource and origin(ref).node.op == "Const" for ref, dtype in inputs)
