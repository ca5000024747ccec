"""These are rough cycle counts of DPU operators and transfers, from their shapes alone."""

import math

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.hardware import window_of
from vaikit.ir import ops
from vaikit.ir.matching import operand
from vaikit.ir.nodes import dpu_op, known_shape
from vaikit.ir.steps import has_wide_weights

# The rest of the second engine's work overlaps the first's, or is shared with it.
_MISC_SHARE = 0.6


def operator_cycles(node: ir.Node, target: Target) -> float:
    """Returns the node's time in one call. Its weights load while it computes."""
    op, costs, lanes = dpu_op(node), target.costs.dpu, target.channel_parallel
    if isinstance(op, ops.Slice) and op.steps != (1, 1, 1):  # Its input goes through DDR, which can skip pixels.
        return costs.transfer_cycles(math.prod(known_shape(operand(node))[1:3]), 0)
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
    is_elementwise = isinstance(op, ops.Add | ops.Mul | ops.HardSigmoid | ops.Pointwise) or (
        isinstance(op, ops.DepthwiseConv) and reads == 1
    )
    if is_elementwise:  # The code generator packs several thin pixels into each bank line.
        pixels, channels = math.ceil(pixels * channels / lanes), lanes
    one_pass = costs.compute_cycles(math.ceil(pixels / rows_at_once), reads, min(pixels, rows_at_once))
    computing = math.ceil(channels / lanes) * one_pass * (op.passes if isinstance(op, ops.Pointwise) else 1)
    share = 1 if isinstance(op, ops.Conv | ops.ConvTranspose | ops.BatchMatMul) else _MISC_SHARE
    stored = sum(value.const_value.size for value in node.inputs if value and value.const_value is not None)
    return max(share * computing, stored / min(costs.ddr_bytes_per_cycle, 2 * lanes)) * 2 ** has_wide_weights(node)


def transfer_cycles(value: ir.Value, target: Target) -> float:
    """Returns what loading or saving a tensor adds to one call. Computing hides about half of it."""
    shape = known_shape(value)
    # Whole rows of thin pixels move together.
    return target.costs.dpu.transfer_cycles(math.prod(shape[1:]) // target.channel_parallel // 2, 0)


def milliseconds(cycles: float, target: Target) -> float:
    return cycles / target.clock_mhz / 1000
