"""A pool beyond the hardware's limits becomes several smaller ones."""

import math
from dataclasses import replace

import onnx_ir as ir

from vaikit.constraints import hardware
from vaikit.constraints.checks import operand
from vaikit.constraints.hardware import MAX_ALU_WINDOW, MAX_BANK_LAPS
from vaikit.ir import ops
from vaikit.ir.nodes import dpu_op, known_shape
from vaikit.transforms.building.images import affine, four_pads, pair, with_item
from vaikit.transforms.driver import Edit, rule
from vaikit.transforms.limits.parts import breaks
from vaikit.transforms.lowering.pools import averaging_weights


def _oversized(node: ir.Node, edit: Edit) -> ops.Pool | None:
    op = dpu_op(node)
    too_large = breaks(node, edit, hardware.alu_kernel, hardware.alu_window_in_banks)
    return op if too_large and isinstance(op, ops.Pool) else None


def _along(op: ops.Pool, axis: int, kernel: int, stride: int, before: int = 0, after: int = 0) -> ops.Pool:
    pads = four_pads(with_item((0, 0), axis, before) + with_item((0, 0), axis, after))
    return type(op)(pair(with_item((1, 1), axis, kernel)), pair(with_item((1, 1), axis, stride)), pads)


@rule(ops.Pool)
def pool_columns_then_rows(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A pool too large for the banks is done along the columns, then along the rows."""
    op = _oversized(node, edit)
    if op is None or any(op.kernel[axis] == op.strides[axis] == 1 for axis in (0, 1)):
        return None
    edit.adds_rounding = isinstance(op, ops.AveragePool)
    image = operand(node)
    for axis in (1, 0):
        image = edit.dpu(_along(op, axis, op.kernel[axis], op.strides[axis], *op.pads[axis::2]), image)
    return image


@rule(ops.Pool)
def pool_in_blocks(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A long pool first pools blocks. A global one pads its last block, and an average is scaled to make up for it."""
    op = _oversized(node, edit)
    if op is None or any(op.pads):
        return None
    axis = int(op.kernel[1] > 1)
    kernel, stride = op.kernel[axis], op.strides[axis]
    is_global = known_shape(node.outputs[0])[axis + 1] == 1
    common = kernel if is_global else math.gcd(kernel, stride)
    block = next(size for size in range(min(common, MAX_ALU_WINDOW), 0, -1) if common % size == 0)
    if block == 1 and kernel == known_shape(node.inputs[0])[axis + 1]:
        block = math.ceil(kernel / math.ceil(kernel / MAX_ALU_WINDOW))
    if block == 1:
        return None
    count = math.ceil(kernel / block)
    image = edit.dpu(_along(op, axis, block, block, after=count * block - kernel), operand(node))
    if count == 1 and (is_global or stride == block):
        return image
    image = edit.dpu(_along(op, axis, count, min(count, MAX_ALU_WINDOW) if is_global else stride // block), image)
    edit.adds_rounding = isinstance(op, ops.AveragePool)
    return affine(edit, image, count * block / kernel if edit.adds_rounding else 1)


@rule(ops.Pool)
def sliding_long_pool(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A long sliding maximum is a maximum of maxima; a long sliding average is a depthwise convolution."""
    op, image = _oversized(node, edit), operand(node)
    if op is None:
        return None
    if isinstance(op, ops.AveragePool):
        weights, bias = averaging_weights(op.kernel, known_shape(image)[3])
        return edit.dpu(ops.DepthwiseConv(op.strides, op.pads), image, weights, bias)
    if any(op.pads):
        return edit.dpu(replace(op, pads=ops.NO_PADS), edit.dpu(ops.Pad(op.pads, "edge"), image))
    axis = int(op.kernel[1] > 1)
    first = MAX_ALU_WINDOW if axis else MAX_BANK_LAPS * edit.target.pixel_parallel
    image = edit.dpu(_along(op, axis, first, 1), image)
    return edit.dpu(_along(op, axis, op.kernel[axis] - first + 1, op.strides[axis]), image)
