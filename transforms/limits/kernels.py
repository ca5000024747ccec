"""These rules reshape convolutions with too many taps, or too long a stride."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from vaikit.constraints import hardware
from vaikit.constraints.hardware import MAX_CONV_KERNEL, window_of
from vaikit.ir import ops
from vaikit.ir.nodes import known_shape
from vaikit.transforms.building.images import WeightLayer, concat, crop, pad_or_crop, weight_layer, with_item
from vaikit.transforms.building.views import reshaped
from vaikit.transforms.driver import Edit, rule
from vaikit.transforms.limits.parts import breaks, sum_of, swap_rows_and_columns, with_padding_outside

_CYCLES_TO_COPY_A_PIXEL = 8
_ALU_SIZES = (hardware.alu_kernel, hardware.alu_window_in_banks, hardware.depthwise_weight_bank)


@rule(ops.Conv)
def stride_into_channels(node: ir.Node, edit: Edit) -> ir.Value | None:
    """For a long stride, as in a patch embedding, the pixels of one step become the channels of one pixel."""
    window = window_of(node)
    axes = [
        axis
        for axis in (1, 0)
        if window.strides[axis] > hardware.MAX_CONV_STRIDE
        or (window.strides[axis] > 1 and window.kernel[axis] > MAX_CONV_KERNEL)
    ]
    if not axes:
        return None
    layer = with_padding_outside(edit, weight_layer(node))
    counts = known_shape(node.outputs[0])[1:3]
    if 1 in axes:
        layer = _columns_into_channels(edit, layer, counts[1])
    if 0 not in axes:
        return layer.build(edit)
    image = swap_rows_and_columns(edit, layer.image)
    layer = replace(layer.with_op(strides=layer.op.strides[::-1]), image=image, weights=layer.weights.swapaxes(1, 2))
    layer = _columns_into_channels(edit, layer, counts[0])
    if counts[1] > 1:
        return swap_rows_and_columns(edit, layer.build(edit))
    # A signal goes back to the rows first, which the engine works on in parallel.
    image = swap_rows_and_columns(edit, layer.image)
    return edit.dpu(replace(layer.op, strides=layer.op.strides[::-1]), image, layer.weights.swapaxes(1, 2), layer.bias)


def _columns_into_channels(edit: Edit, layer: WeightLayer, count: int) -> WeightLayer:
    outputs, rows, columns, channels = layer.weights.shape
    stride = layer.op.strides[1]
    taps = math.ceil(columns / stride)
    calls, height, width, _ = known_shape(layer.image)
    image = pad_or_crop(edit, layer.image, (0, 0, 0, (count + taps - 1) * stride - width))
    image = reshaped(edit, image, (calls, height, count + taps - 1, stride * channels))
    # A kernel shorter than its stride skips the last pixels of each step.
    read = min(columns, stride)
    weights = np.pad(layer.weights, [(0, 0), (0, 0), (0, taps * read - columns), (0, 0)])
    return WeightLayer(
        replace(layer.op, strides=(layer.op.strides[0], 1)),
        crop(edit, image, {3: range(read * channels)}),
        weights.reshape(outputs, rows, taps, read * channels),
        layer.bias,
    )


@rule(ops.ConvTranspose)
def stride_out_of_channels(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A transposed convolution with a long stride, as in a vocoder, computes the pixels of one step as channels."""
    window, shape = window_of(node), known_shape(node.outputs[0])
    axis = int(window.image[2] > 1 or shape[2] > 1)
    stride, length = window.strides[axis], shape[axis + 1]
    if stride <= hardware.MAX_CONV_STRIDE:
        return None
    layer, taps = weight_layer(node), window.taps[axis]
    spare = taps * stride - window.kernel[axis]
    weights = np.pad(layer.weights, [(0, spare if index == axis + 1 else 0) for index in range(4)])
    # Output pixel i * stride + phase uses every stride-th tap from `phase` on, so each phase is a kernel of stride 1.
    phases = [weights.take(range(phase, taps * stride, stride), axis + 1) for phase in range(stride)]
    skipped, start = divmod(window.pads[axis], stride)
    count = math.ceil((start + length) / stride)
    after = window.image[axis + 1] + taps - 1 - skipped - count
    pads = with_item(with_item(window.pads, axis, skipped), axis + 2, after)
    op = replace(layer.op, strides=with_item(window.strides, axis, 1), pads=pads)
    wide = edit.dpu(op, layer.image, np.concatenate(phases), np.tile(layer.bias, stride))
    result = reshaped(edit, wide, with_item(shape, axis + 1, count * stride))
    return crop(edit, result, {axis + 1: range(start, start + length)})


@rule(ops.ConvTranspose, ops.DepthwiseConvTranspose, when=breaks(hardware.conv_kernel, hardware.alu_pads, *_ALU_SIZES))
def transposed_as_forward(node: ir.Node, edit: Edit) -> ir.Value:
    """A transposed convolution with too many taps becomes zeros between the pixels and an ordinary convolution."""
    layer, window = weight_layer(node), window_of(node)
    image, channels = layer.image, window.image[3]
    if window.strides != (1, 1):
        image = edit.dpu(
            ops.DepthwiseConvTranspose(window.strides), image, np.ones((1, 1, 1, channels)), np.zeros(channels)
        )
    image = pad_or_crop(edit, image, [taps - 1 - pad for taps, pad in zip(window.kernel * 2, window.pads, strict=True)])
    kind = ops.DepthwiseConv if layer.op.is_depthwise else ops.Conv
    return edit.dpu(kind(activation=layer.op.activation), image, layer.weights[:, ::-1, ::-1], layer.bias)


@rule(ops.Conv)
def neighbours_into_channels(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A long kernel on few channels, as on raw audio, computes several neighbouring outputs in one long stride."""
    window, shape = window_of(node), known_shape(node.outputs[0])
    axis, lanes = int(window.image[2] > 1 or shape[2] > 1), edit.target.channel_parallel
    kernel, layer = window.kernel[axis], weight_layer(node)
    if kernel <= MAX_CONV_KERNEL or window.dilations != (1, 1) or window.strides[axis] > 1 or window.image[3] >= lanes:
        return None
    # This repeats the weights, where `taps_into_channels` would copy the pixels.
    if layer.weights.size / lanes > _CYCLES_TO_COPY_A_PIXEL * math.prod(window.image[1:3]):
        return None
    phases = math.ceil((kernel - 1) / (MAX_CONV_KERNEL - 1))
    count = math.ceil(shape[axis + 1] / phases)
    shifted = [
        np.pad(layer.weights, [(phase, phases - 1 - phase) if index == axis + 1 else (0, 0) for index in range(4)])
        for phase in range(phases)
    ]
    pads = with_item(window.pads, axis + 2, window.pads[axis + 2] + count * phases - shape[axis + 1])
    op = replace(layer.op, strides=with_item(window.strides, axis, phases), pads=pads)
    wide = edit.dpu(op, layer.image, np.concatenate(shifted), np.tile(layer.bias, phases))
    result = reshaped(edit, wide, with_item(shape, axis + 1, count * phases))
    return crop(edit, result, {axis + 1: range(shape[axis + 1])})


@rule(ops.Conv, when=breaks(hardware.conv_kernel))
def taps_into_channels(node: ir.Node, edit: Edit) -> ir.Value:
    """For a kernel of over 16 taps, shifted copies of the input are stacked as channels under a shorter one."""
    window, layer = window_of(node), with_padding_outside(edit, weight_layer(node))
    axis = int(window.kernel[1] > MAX_CONV_KERNEL)
    kernel = window.kernel[axis]
    length = math.ceil(kernel / math.ceil(kernel / MAX_CONV_KERNEL))
    images, kernels = [], []
    for start in range(0, kernel, length):
        # The last piece starts early, so as to end with the kernel, and has zeros for the taps that it repeats.
        taps = np.arange(length) + min(start, kernel - length)
        piece = _with_taps(edit, layer, window, axis, taps)
        images.append(piece.image)
        kernels.append(piece.weights * (taps >= start).reshape(with_item((1, 1, 1, 1), axis + 1, length)))
    return replace(layer, image=concat(edit, images, 3), weights=np.concatenate(kernels, 3)).build(edit)


@rule(ops.DepthwiseConv, when=breaks(*_ALU_SIZES))
def split_kernel(node: ir.Node, edit: Edit) -> ir.Value:
    """A depthwise kernel with too many taps is cut in two, and the results are added."""
    window, layer = window_of(node), with_padding_outside(edit, weight_layer(node))
    axis = int(window.kernel[1] > hardware.MAX_ALU_WINDOW)
    halves = np.array_split(np.arange(window.kernel[axis]), 2)
    return sum_of(edit, layer, [_with_taps(edit, layer, window, axis, taps) for taps in halves])


def _with_taps(edit: Edit, layer: WeightLayer, window: hardware.Window, axis: int, taps: np.ndarray) -> WeightLayer:
    """Returns an unpadded layer with a run of its taps, on the part of the image that those read."""
    size, dilation = known_shape(layer.image)[axis + 1], window.dilations[axis]
    read = range(taps[0] * dilation, size - (window.kernel[axis] - 1 - taps[-1]) * dilation)
    return replace(layer, image=crop(edit, layer.image, {axis + 1: read}), weights=layer.weights.take(taps, axis + 1))
