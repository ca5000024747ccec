"""These rules split convolutions with groups, or with more input channels than the banks hold."""

import math
from dataclasses import replace
from itertools import groupby

import numpy as np
import onnx_ir as ir

from vaikit.constraints import hardware
from vaikit.constraints.hardware import MAX_CHANNEL_GROUPS, window_of
from vaikit.ir import ops
from vaikit.ir.nodes import known_shape
from vaikit.transforms.building.images import concat, crop, weight_layer
from vaikit.transforms.building.views import reshaped
from vaikit.transforms.driver import Edit, rule
from vaikit.transforms.limits.parts import breaks, sum_of
from vaikit.transforms.limits.refolding import pixels_as_rows

_MAX_BUNDLES = 32


@rule(ops.Conv, ops.ConvTranspose)
def split_groups(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A grouped convolution becomes one Conv for each bundle of groups, where that at least halves the work."""
    layer, lanes = weight_layer(node), edit.target.channel_parallel
    outputs, channels = len(layer.weights), layer.weights.shape[3]
    if node in edit.tables.finished or layer.weights[0, ..., -1].any() or layer.weights[-1, ..., 0].any():
        return None
    # Groups arrive written out as block-diagonal weights, so each bundle's inputs are read off its zeros.
    used = np.asarray(layer.weights.any(axis=(1, 2)))
    step = lanes * math.ceil(outputs / lanes / _MAX_BUNDLES)

    def inputs_of(first_output: int) -> range:
        read = np.flatnonzero(used[first_output : first_output + step].any(axis=0))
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
    edit.tables.finished.update(edit.nodes)
    return concat(edit, parts, 3)


@rule(ops.Conv, when=breaks(hardware.conv_channels))
def channels_into_columns(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A Dense layer with too many inputs reads them as several pixels, under a kernel that covers them."""
    layer, shape = weight_layer(node), known_shape(node.inputs[0])
    assert isinstance(layer.op, ops.Conv)
    if not layer.is_pointwise or (folded := pixels_as_rows(layer.op, shape[1:], edit.target)) is None:
        return None
    image = reshaped(edit, layer.image, (shape[0], *folded.image))
    result = edit.dpu(folded.op, image, layer.weights.reshape(-1, *folded.kernel), layer.bias)
    return reshaped(edit, result, known_shape(node.outputs[0]))


@rule(ops.Conv, ops.ConvTranspose, when=breaks(hardware.conv_channels, hardware.conv_weight_bank))
def split_channels(node: ir.Node, edit: Edit) -> ir.Value:
    """Where the weights overfill a bank, each part of the input channels has a Conv, and the results are added."""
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
    return sum_of(edit, layer, parts)
