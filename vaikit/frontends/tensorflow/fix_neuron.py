"""Rewrites the FixNeuron nodes of AMD's vai_q_tensorflow as TensorFlow's own operators.

FixNeuron rounds to `bit_width` bits with `quantize_pos` of them after the point: weights half away from zero, and
activations half up, as the DPU does. With standard operators in its place, TensorFlow can check the conversion.
"""

from collections.abc import Collection

import numpy as np
import tensorflow as tf

from vaikit.frontends.tensorflow import graph_def
from vaikit.frontends.tensorflow.graph_def import GraphDef, NodeDef
from vaikit.ir.limits import check_tensor_size
from vaikit.records import Note

FIX_NEURON = "FixNeuron"
_ACTIVATION_MODE = 1
# In the other phases, calibration and training, a node picks a new position for each batch.
_EVALUATION_PHASE = 1
# An all-zero tensor gets the position 127, whose step float32 cannot hold.
_FARTHEST_POSITION = 100


def replace_fix_neurons(graph: GraphDef, bound: Collection[str]) -> list[Note]:
    """Leaves alone the nodes that the user binds, and those that have no fixed position."""
    nodes, widened = {node.name: node for node in graph.node}, False
    for node in graph.node:
        if node.op != FIX_NEURON or not node.input or {node.name, node.op} & set(bound):
            continue
        bits = node.attr["bit_width"].i or 8
        if node.attr["phase"].i != _EVALUATION_PHASE or not 2 <= bits <= 32:
            continue
        step = 2.0 ** -int(np.clip(node.attr["quantize_pos"].i, -_FARTHEST_POSITION, _FARTHEST_POSITION))
        low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
        weights = None if node.attr["mode"].i == _ACTIVATION_MODE else _constant_input(node, nodes)
        node.ClearField("attr")
        if weights is not None:
            rounded = np.trunc(weights / step + np.copysign(0.5, weights))
            graph_def.make_constant(node, np.asarray(rounded.clip(low, high) * step, np.float32))
        elif bits <= 8:
            node.op = "FakeQuantWithMinMaxArgs"
            node.attr["min"].f, node.attr["max"].f, node.attr["num_bits"].i = low * step, high * step, bits
        else:
            node.op, widened = "Identity", True
            node.attr["T"].type = tf.float32.as_datatype_enum
    text = "Some activations were quantized to more bits than the DPU's 8. vaikit quantizes those itself: give --calib."
    return [Note(text, "warning")] if widened else []


def _constant_input(node: NodeDef, nodes: dict[str, NodeDef]) -> np.ndarray | None:
    """Freezing leaves an Identity between a variable's constant and its reader."""
    source = nodes.get(graph_def.node_name(node.input[0]))
    if source is not None and source.op == "Identity" and source.input:
        source = nodes.get(graph_def.node_name(source.input[0]))
    if source is None or source.op != "Const":
        return None
    stored = source.attr["value"].tensor
    check_tensor_size(f"The constant {source.name!r}", graph_def.dims_of(stored.tensor_shape) or ())
    return np.asarray(tf.make_ndarray(stored), np.float64)
