"""These are rough cycle counts of DPU operators and transfers, from their shapes alone."""

import math

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.hardware import window_of
from vaikit.ir import ops
from vaikit.ir.nodes import dpu_op, known_shape


def operator_cycles(node: ir.Node, target: Target) -> float:
    """Returns the node's time in one call. Its weights load while it computes."""
    op, costs, lanes = dpu_op(node), target.costs.dpu, target.channel_parallel
    if isinstance(op, ops.Reshape | ops.Concat | ops.Slice):  # Their neighbours read or write in place.
        return 0
    _, rows, columns, channels = known_shape(node.outputs[0])
    reads, rows_at_once = len(node.inputs), target.alu_parallel
    if isinstance(op, ops.Convolution | ops.Pool):
        reads = math.prod(window_of(node).taps)
    if isinstance(op, ops.Convolution) and not op.is_depthwise:
        reads, rows_at_once = math.ceil(reads * known_shape(node.inputs[0])[3] / lanes), target.pixel_parallel
    if isinstance(op, ops.BatchMatMul):
        reads, rows_at_once = math.ceil(known_shape(node.inputs[0])[3] / lanes), target.pixel_parallel
    pixels = rows * columns
    one_pass = costs.compute_cycles(math.ceil(pixels / rows_at_once), reads, min(pixels, rows_at_once))
    computing = math.ceil(channels / lanes) * one_pass * getattr(op, "passes", 1)
    stored = sum(value.const_value.size for value in node.inputs if value and value.const_value is not None)
    return max(computing, stored / min(costs.ddr_bytes_per_cycle, 2 * lanes))


def transfer_cycles(value: ir.Value, target: Target) -> float:
    """Returns what loading or saving a tensor adds to one call. Computing hides about half of it."""
    shape = known_shape(value)
    lines = math.prod(shape[1:-1]) * math.ceil(shape[-1] / target.channel_parallel)
    return target.costs.dpu.transfer_cycles(lines // 2, 0)


def milliseconds(cycles: float, target: Target) -> float:
    return cycles / target.clock_mhz / 1000
