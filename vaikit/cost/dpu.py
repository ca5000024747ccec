"""These are rough cycle counts of DPU operators, from their shapes alone."""

import math

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.hardware import window_of
from vaikit.ir import ops
from vaikit.ir.nodes import dpu_op, known_shape


def operator_cycles(node: ir.Node, target: Target) -> int:
    """Returns the time of one call's share of the node. Its weights load while it computes."""
    op, costs, lanes = dpu_op(node), target.costs.dpu, target.channel_parallel
    if isinstance(op, ops.Reshape):
        return 0
    _, rows, columns, channels = known_shape(node.outputs[0])
    reads, rows_at_once = len(node.inputs), target.alu_parallel
    if isinstance(op, ops.Convolution | ops.Pool):
        reads = math.prod(window_of(node).taps)
    if isinstance(op, ops.Convolution) and not op.is_depthwise:
        reads, rows_at_once = math.ceil(reads * known_shape(node.inputs[0])[3] / lanes), target.pixel_parallel
    computing = math.ceil(channels / lanes) * costs.compute_cycles(math.ceil(rows * columns / rows_at_once), reads)
    stored = sum(value.const_value.size for value in node.inputs if value and value.const_value is not None)
    return max(computing, costs.transfer_cycles(math.ceil(stored / lanes), 0))
