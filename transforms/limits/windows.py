"""These rules give dilations, pads and strides operators of their own, and split windows that overfill the banks."""

import math
from dataclasses import replace

import onnx_ir as ir

from vaikit.constraints import hardware
from vaikit.constraints.hardware import MAX_ALU_WINDOW, MAX_BANK_LAPS, MAX_CONV_KERNEL, window_of
from vaikit.ir import ops
from vaikit.ir.matching import operand
from vaikit.ir.nodes import dpu_op, known_shape
from vaikit.transforms.building.images import affine, crop, four_pads, pad_or_crop, pair, weight_layer, with_item
from vaikit.transforms.building.views import reshaped
from vaikit.transforms.building.weights import averaging_weights, spread_taps
from vaikit.transforms.driver import Edit, rule
from vaikit.transforms.limits.parts import breaks, swap_rows_and_columns, with_padding_outside

_is_oversized = breaks(hardware.alu_kernel, hardware.alu_window_in_banks)


@rule(ops.Conv, ops.DepthwiseConv, when=breaks(hardware.dilation_without_stride))
def separate_dilation_and_stride(node: ir.Node, edit: Edit) -> ir.Value:
    """With a stride, a dilated kernel is written out with zeros; if that is too large, a Slice takes the stride."""
    layer, window = weight_layer(node), window_of(node)
    if max(window.extent) <= MAX_CONV_KERNEL:
        weights = spread_taps(layer.weights, window.dilations)
        return replace(layer.with_op(dilations=(1, 1)), weights=weights).build(edit)
    return _subsample(edit, layer.with_op(strides=(1, 1)).build(edit), window.strides)


def _subsample(edit: Edit, image: ir.Value, strides: ops.Pair) -> ir.Value:
    return crop(edit, image, {axis: range(0, known_shape(image)[axis], strides[axis - 1]) for axis in (1, 2)})


@rule(ops.Conv, ops.DepthwiseConv)
def dilation_into_rows(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A sequence is cut into rows as long as its dilation: one dense pass then replaces a thin one for each phase."""
    window, shape = window_of(node), known_shape(node.outputs[0])
    axis = int(window.image[2] > 1 or shape[2] > 1)
    dilation, taps = window.dilations[axis], window.kernel[axis]
    is_sequence = window.image[2 - axis] == shape[2 - axis] == window.kernel[1 - axis] == 1
    if not is_sequence or 1 in (dilation, taps) or window.strides != (1, 1):
        return None
    layer = weight_layer(node)
    calls, length, channels = window.image[0], window.image[axis + 1], window.image[3]
    top, before = divmod(window.pads[axis], dilation)
    rows, output_rows = math.ceil((before + length) / dilation), math.ceil(shape[axis + 1] / dilation)
    pads = with_item(with_item(ops.NO_PADS, axis, before), axis + 2, rows * dilation - before - length)
    image = reshaped(edit, pad_or_crop(edit, layer.image, pads), (calls, rows, dilation, channels))
    layer = layer.with_op(dilations=(1, 1), pads=(top, 0, output_rows + taps - 1 - top - rows, 0))
    result = replace(layer, image=image, weights=layer.weights.swapaxes(1, axis + 1)).build(edit)
    result = reshaped(edit, result, with_item(shape, axis + 1, output_rows * dilation))
    return crop(edit, result, {axis + 1: range(shape[axis + 1])})


@rule(ops.DepthwiseConv, ops.Pool, when=breaks(hardware.alu_window_in_banks))
def turn_tall_window(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A window too tall for the banks runs along the columns, on the image with rows and columns swapped."""
    op = dpu_op(node)
    assert isinstance(op, ops.DepthwiseConv | ops.Pool)
    image = swap_rows_and_columns(edit, operand(node))
    top, left, bottom, right = op.pads
    op = replace(op, strides=op.strides[::-1], pads=(left, top, right, bottom))
    if isinstance(op, ops.Pool):
        turned = edit.dpu(replace(op, kernel=op.kernel[::-1]), image)
    else:
        layer = weight_layer(node)
        turned = edit.dpu(replace(op, dilations=op.dilations[::-1]), image, layer.weights.swapaxes(1, 2), layer.bias)
    return None if _is_oversized(edit.nodes[-1], edit.target) else swap_rows_and_columns(edit, turned)


@rule(ops.Convolution, ops.Pool, when=breaks(hardware.pads_within_kernel, hardware.alu_pads))
def pad_separately(node: ir.Node, edit: Edit) -> ir.Value:
    """Padding too wide for the operator becomes a Pad before it, or a Slice after a transposed convolution."""
    op = dpu_op(node)
    if isinstance(op, ops.Pool):
        # An edge pixel lies in every window that its copies do, so they never change a maximum.
        padded = edit.dpu(ops.Pad(op.pads, "edge" if isinstance(op, ops.MaxPool) else "zero"), operand(node))
        return edit.dpu(replace(op, pads=ops.NO_PADS), padded)
    layer = weight_layer(node)
    if not window_of(node).transposed:
        return with_padding_outside(edit, layer).build(edit)
    uncropped = layer.with_op(pads=four_pads([min(pad, 0) for pad in layer.op.pads])).build(edit)
    return pad_or_crop(edit, uncropped, [-max(pad, 0) for pad in layer.op.pads])


@rule(ops.DepthwiseConv, ops.Pool, when=breaks(hardware.alu_stride))
def stride_separately(node: ir.Node, edit: Edit) -> ir.Value:
    """A stride beyond 256 becomes a Slice."""
    op = dpu_op(node)
    assert isinstance(op, ops.DepthwiseConv | ops.Pool)
    beyond = pair([stride if stride > hardware.MAX_ALU_WINDOW else 1 for stride in op.strides])
    within = pair([stride // step for stride, step in zip(op.strides, beyond, strict=True)])
    inputs = [operand(node, index) for index in range(len(node.inputs))]
    return _subsample(edit, edit.dpu(replace(op, strides=within), *inputs), beyond)


def _pool_of(node: ir.Node) -> ops.Pool:
    op = dpu_op(node)
    assert isinstance(op, ops.Pool)
    return op


def _along(op: ops.Pool, axis: int, kernel: int, stride: int, before: int = 0, after: int = 0) -> ops.Pool:
    pads = four_pads(with_item((0, 0), axis, before) + with_item((0, 0), axis, after))
    return type(op)(with_item((1, 1), axis, kernel), with_item((1, 1), axis, stride), pads)


@rule(ops.Pool, when=_is_oversized)
def pool_columns_then_rows(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A pool too large for the banks is done along the columns, then along the rows."""
    op = _pool_of(node)
    if any(op.kernel[axis] == op.strides[axis] == 1 for axis in (0, 1)):
        return None
    edit.adds_rounding = isinstance(op, ops.AveragePool)
    image = operand(node)
    for axis in (1, 0):
        image = edit.dpu(_along(op, axis, op.kernel[axis], op.strides[axis], *op.pads[axis::2]), image)
    return image


@rule(ops.Pool, when=_is_oversized)
def pool_in_blocks(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A long pool first pools blocks. A global one pads its last block, and an average is scaled to make up for it."""
    op = _pool_of(node)
    if any(op.pads):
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
    if is_global:  # The image may go on beyond the one window, far enough for the shorter stride to fit another.
        image = crop(edit, image, {axis + 1: range(1)})
    edit.adds_rounding = isinstance(op, ops.AveragePool)
    return affine(edit, image, count * block / kernel if edit.adds_rounding else 1)


@rule(ops.Pool, when=_is_oversized)
def sliding_long_pool(node: ir.Node, edit: Edit) -> ir.Value:
    """A long sliding maximum is a maximum of maxima; a long sliding average is a depthwise convolution."""
    op, image = _pool_of(node), operand(node)
    if isinstance(op, ops.AveragePool):
        weights, bias = averaging_weights(op.kernel, known_shape(image)[3])
        return edit.dpu(ops.DepthwiseConv(op.strides, op.pads), image, weights, bias)
    if any(op.pads):
        return edit.dpu(replace(op, pads=ops.NO_PADS), edit.dpu(ops.Pad(op.pads, "edge"), image))
    axis = int(op.kernel[1] > 1)
    first = MAX_ALU_WINDOW if axis else MAX_BANK_LAPS * edit.target.pixel_parallel
    image = edit.dpu(_along(op, axis, first, 1), image)
    return edit.dpu(_along(op, axis, op.kernel[axis] - first + 1, op.strides[axis]), image)
