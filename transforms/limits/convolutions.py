"""Convolutions beyond the hardware's limits, as several operators within them."""

import math
from dataclasses import replace
from itertools import groupby

import numpy as np
import onnx_ir as ir

from vaikit.constraints import hardware
from vaikit.constraints.checks import Check, operand
from vaikit.constraints.hardware import HARDWARE, MAX_CHANNEL_GROUPS, MAX_CONV_KERNEL, window_of
from vaikit.ir import ops
from vaikit.ir.nodes import dpu_op, known_shape
from vaikit.transforms.building.images import (
    WeightLayer,
    activate,
    add_all,
    concat,
    crop,
    four_pads,
    pad_or_crop,
    pair,
    weight_layer,
    with_item,
)
from vaikit.transforms.building.views import reshaped
from vaikit.transforms.driver import Edit, rule
from vaikit.transforms.lowering.convolutions import spread_taps

_BUNDLE = "vaikit.bundle"
_MAX_BUNDLES = 32


def breaks(node: ir.Node, edit: Edit, *checks: Check) -> bool:
    return any(c.check in checks and c.violation(node, edit.target) for c in HARDWARE.constraints)


def swap_rows_and_columns(edit: Edit, image: ir.Value) -> ir.Value:
    calls, rows, columns, channels = known_shape(image)
    if 1 in (rows, columns):
        return reshaped(edit, image, (calls, columns, rows, channels))
    return edit.dpu(ops.SwapRowsAndColumns(), image)


def _with_padding_outside(edit: Edit, layer: WeightLayer) -> WeightLayer:
    return replace(layer.with_op(pads=ops.NO_PADS), image=pad_or_crop(edit, layer.image, layer.op.pads))


def _sum_of(edit: Edit, whole: WeightLayer, parts: list[WeightLayer]) -> ir.Value:
    """The first part carries the bias, and the activation follows the sum."""
    biases = [whole.bias, *[np.zeros_like(whole.bias)] * (len(parts) - 1)]
    terms = [replace(part.with_op(activation="none"), bias=bias) for part, bias in zip(parts, biases, strict=True)]
    return activate(edit, add_all(edit, [term.build(edit) for term in terms]), whole.op.activation)


@rule(ops.Conv, ops.ConvTranspose)
def split_groups(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A grouped convolution becomes one Conv for each bundle of groups, where that at least halves the work."""
    layer, lanes = weight_layer(node), edit.target.channel_parallel
    outputs, channels = len(layer.weights), layer.weights.shape[3]
    if _BUNDLE in node.meta or layer.weights[0, ..., -1].any() or layer.weights[-1, ..., 0].any():
        return None
    used = layer.weights.any(axis=(1, 2))
    step = lanes * math.ceil(outputs / lanes / _MAX_BUNDLES)

    def inputs_of(first_output: int) -> range:
        (read,) = used[first_output : first_output + step].any(axis=0).nonzero()
        return range(read[0] // lanes * lanes, read[-1] + 1) if len(read) else range(1)

    bundles = [(inputs, list(starts)) for inputs, starts in groupby(range(0, outputs, step), inputs_of)]
    work = sum(math.ceil(len(inputs) / lanes) * len(starts) for inputs, starts in bundles)
    if 2 * work > math.ceil(channels / lanes) * math.ceil(outputs / step) or len(bundles) < 2:
        return None
    parts = []
    for inputs, starts in bundles:
        taken = slice(starts[0], starts[-1] + step)
        weights = layer.weights[taken, :, :, inputs.start : inputs.stop]
        parts.append(edit.dpu(layer.op, crop(edit, layer.image, {3: inputs}), weights, layer.bias[taken]))
    for built in edit.nodes:
        built.meta[_BUNDLE] = True
    return concat(edit, parts, 3)


@rule(ops.Conv, ops.DepthwiseConv)
def separate_dilation_and_stride(node: ir.Node, edit: Edit) -> ir.Value | None:
    """With a stride, a dilated kernel is written out with zeros; if that is too large, a Slice takes the stride."""
    if not breaks(node, edit, hardware.dilation_without_stride):
        return None
    layer, window = weight_layer(node), window_of(node)
    if max(window.extent) <= MAX_CONV_KERNEL:
        return replace(layer.with_op(dilations=(1, 1)), weights=spread_taps(layer.weights, window.dilations)).build(
            edit
        )
    return subsample(edit, layer.with_op(strides=(1, 1)).build(edit), window.strides)


def subsample(edit: Edit, image: ir.Value, strides: ops.Pair) -> ir.Value:
    return crop(edit, image, {axis: range(0, known_shape(image)[axis], strides[axis - 1]) for axis in (1, 2)})


@rule(ops.DepthwiseConv, ops.Pool)
def turn_tall_window(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A window too tall for the banks runs along the columns, on the image with rows and columns swapped."""
    op = dpu_op(node)
    if not breaks(node, edit, hardware.alu_window_in_banks) or not isinstance(op, ops.DepthwiseConv | ops.Pool):
        return None
    image = swap_rows_and_columns(edit, operand(node))
    top, left, bottom, right = op.pads
    op = replace(op, strides=op.strides[::-1], pads=(left, top, right, bottom))
    if isinstance(op, ops.Pool):
        turned = edit.dpu(replace(op, kernel=op.kernel[::-1]), image)
    else:
        layer = weight_layer(node)
        turned = edit.dpu(replace(op, dilations=op.dilations[::-1]), image, layer.weights.swapaxes(1, 2), layer.bias)
    if breaks(edit.nodes[-1], edit, hardware.alu_window_in_banks, hardware.alu_kernel):
        return None
    return swap_rows_and_columns(edit, turned)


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
    layer = _with_padding_outside(edit, weight_layer(node))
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


@rule(ops.ConvTranspose, ops.DepthwiseConvTranspose)
def transposed_as_forward(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A transposed convolution with too many taps becomes zeros between the pixels and an ordinary convolution."""
    limits = (hardware.conv_kernel, hardware.alu_pads, hardware.alu_kernel, hardware.alu_window_in_banks)
    if not breaks(node, edit, *limits, hardware.depthwise_weight_bank):
        return None
    layer, window = weight_layer(node), window_of(node)
    image, channels = layer.image, window.image[3]
    if window.strides != (1, 1):
        image = edit.dpu(
            ops.DepthwiseConvTranspose(window.strides), image, np.ones((1, 1, 1, channels)), np.zeros(channels)
        )
    image = pad_or_crop(edit, image, [taps - 1 - pad for taps, pad in zip(window.kernel * 2, window.pads, strict=True)])
    kind = ops.DepthwiseConv if layer.is_depthwise else ops.Conv
    return edit.dpu(kind(activation=layer.op.activation), image, layer.weights[:, ::-1, ::-1], layer.bias)


@rule(ops.Conv)
def taps_into_channels(node: ir.Node, edit: Edit) -> ir.Value | None:
    """For a kernel of over 16 taps, shifted copies of the input are stacked as channels under a shorter one."""
    if not breaks(node, edit, hardware.conv_kernel):
        return None
    window, layer = window_of(node), _with_padding_outside(edit, weight_layer(node))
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


@rule(ops.DepthwiseConv, adds_rounding=True)
def split_kernel(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A depthwise kernel with too many taps is cut in two, and the results are added."""
    if not breaks(node, edit, hardware.alu_kernel, hardware.alu_window_in_banks, hardware.depthwise_weight_bank):
        return None
    window, layer = window_of(node), _with_padding_outside(edit, weight_layer(node))
    axis = int(window.kernel[1] > hardware.MAX_ALU_WINDOW)
    halves = np.array_split(np.arange(window.kernel[axis]), 2)
    return _sum_of(edit, layer, [_with_taps(edit, layer, window, axis, taps) for taps in halves])


def _with_taps(edit: Edit, layer: WeightLayer, window: hardware.Window, axis: int, taps: np.ndarray) -> WeightLayer:
    """An unpadded layer with a run of its taps, on the part of the image that those read."""
    size, dilation = known_shape(layer.image)[axis + 1], window.dilations[axis]
    read = range(taps[0] * dilation, size - (window.kernel[axis] - 1 - taps[-1]) * dilation)
    return replace(layer, image=crop(edit, layer.image, {axis + 1: read}), weights=layer.weights.take(taps, axis + 1))


@rule(ops.Convolution, ops.Pool)
def pad_separately(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Padding too wide for the operator becomes a Pad before it, or a Slice after a transposed convolution."""
    op = dpu_op(node)
    if not breaks(node, edit, hardware.pads_within_kernel, hardware.alu_pads):
        return None
    if isinstance(op, ops.Pool):
        # An edge pixel lies in every window that its copies do, so they never change a maximum.
        padded = edit.dpu(ops.Pad(op.pads, "edge" if isinstance(op, ops.MaxPool) else "zero"), operand(node))
        return edit.dpu(replace(op, pads=ops.NO_PADS), padded)
    layer = weight_layer(node)
    if not window_of(node).transposed:
        return _with_padding_outside(edit, layer).build(edit)
    uncropped = layer.with_op(pads=four_pads([min(pad, 0) for pad in layer.op.pads])).build(edit)
    return pad_or_crop(edit, uncropped, [-max(pad, 0) for pad in layer.op.pads])


@rule(ops.DepthwiseConv, ops.Pool)
def stride_separately(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A stride beyond 256 becomes a Slice."""
    op = dpu_op(node)
    if not breaks(node, edit, hardware.alu_stride) or not isinstance(op, ops.DepthwiseConv | ops.Pool):
        return None
    beyond = pair([stride if stride > hardware.MAX_ALU_WINDOW else 1 for stride in op.strides])
    within = pair([stride // step for stride, step in zip(op.strides, beyond, strict=True)])
    inputs = [operand(node, index) for index in range(len(node.inputs))]
    return subsample(edit, edit.dpu(replace(op, strides=within), *inputs), beyond)


@rule(ops.Conv)
def channels_into_columns(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A Dense layer with too many inputs reads them as several pixels, under a kernel that covers them."""
    layer = weight_layer(node)
    if not layer.is_pointwise or not breaks(node, edit, hardware.conv_channels):
        return None
    calls, rows, columns, channels = known_shape(layer.image)
    lanes = edit.target.channel_parallel

    def lines(taps: int) -> int:
        return taps * math.ceil(channels // taps / lanes)

    fitting = [
        taps
        for taps in range(2, MAX_CONV_KERNEL + 1)
        if channels % taps == 0 and channels // taps <= MAX_CHANNEL_GROUPS * lanes
    ]
    taps = min(fitting, key=lines, default=None)
    if taps is None or lines(taps) > edit.target.bank_depth:
        return None
    image = reshaped(edit, layer.image, (calls, rows * columns, taps, channels // taps))
    weights = layer.weights.reshape(len(layer.bias), 1, taps, -1)
    result = WeightLayer(ops.Conv(activation=layer.op.activation), image, weights, layer.bias).build(edit)
    return reshaped(edit, result, known_shape(node.outputs[0]))


@rule(ops.Conv, ops.ConvTranspose, adds_rounding=True)
def split_channels(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Where the weights overfill a bank, each part of the input channels has a Conv, and the results are added."""
    if not breaks(node, edit, hardware.conv_channels, hardware.conv_weight_bank):
        return None
    layer, window = weight_layer(node), window_of(node)
    channels, lanes, depth = window.image[3], edit.target.channel_parallel, edit.target.bank_depth
    if layer.is_pointwise and not window.transposed:
        # A multiple of this can be read as a row of pixels that fills the bank.
        unit, most = lanes * depth // MAX_CHANNEL_GROUPS, lanes * depth
    else:
        unit, most = lanes, lanes * min(MAX_CHANNEL_GROUPS, depth // math.prod(window.taps))
    count = max(2, math.ceil(channels / most))
    size = unit * math.ceil(channels / count / unit) if channels > most else channels // unit * unit
    parts = []
    for start in range(0, channels, size):
        image = crop(edit, layer.image, {3: range(start, min(start + size, channels))})
        parts.append(replace(layer, image=image, weights=layer.weights[..., start : start + size]))
    return _sum_of(edit, layer, parts)


RULES = (
    split_groups,
    separate_dilation_and_stride,
    turn_tall_window,
    stride_into_channels,
    transposed_as_forward,
    taps_into_channels,
    split_kernel,
    pad_separately,
    stride_separately,
    channels_into_columns,
    split_channels,
)
