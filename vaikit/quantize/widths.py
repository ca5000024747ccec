"""Chooses the convolutions whose weights get more bits: those that cause much of the noise in little of the time."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.hardware import fits_conv_engine
from vaikit.cost.dpu import milliseconds, operator_cycles, transfer_cycles
from vaikit.ir import ops
from vaikit.ir.nodes import known_shape
from vaikit.ir.steps import LOW_BITS, has_wide_weights
from vaikit.quantize.network import DpuLayer, DpuNetwork, scales_of
from vaikit.quantize.profile import Profile

# Fitting leaves about this share of the noise that rounding each weight to the nearest would make.
_LEFT_BY_FITTING = 0.3
# A layer is widened if that removes this share of all noise, or in a deep model an average layer's, and this many
# times the share that it adds to the time.
_LEAST_SHARE, _LEAST_RETURN = 0.1, 5
# A stored model may be compiled for any DPU, so a widened layer must fit the one with the fewest lanes.
_FEWEST_LANES = 8
# Where a head finds something, its inputs are taken to have this share of their reach.
_SHARE_OF_THE_PEAK = 1 / 3


def worth_widening(
    network: DpuNetwork,
    profile: Profile,
    activations: Mapping[ir.Value, int],
    weights: Mapping[ir.Value, np.ndarray],
    target: Target,
) -> list[DpuLayer]:
    """`activations` has every tensor's position, and `weights` those of each output channel of the float weights."""

    def steps(value: ir.Value) -> np.ndarray:
        return 2.0 ** -activations[value] / scales_of(value).astype(np.float64)

    def weight_noise(layer: DpuLayer, input_variances: np.ndarray) -> float:
        """Returns twelve times the noise at the model's outputs, as do the other sums here."""
        image, kernel = layer.inputs[:2]
        rows = profile[layer.output].cost * np.square(2.0 ** -weights[kernel] / scales_of(layer.output))
        columns = input_variances * np.square(scales_of(image), dtype=np.float64)
        pairs = rows @ columns if layer.op.is_depthwise else rows.sum() * columns.sum()
        return float(pairs * math.prod(known_shape(kernel)[1:3]))

    noises = {
        layer: _LEFT_BY_FITTING * weight_noise(layer, _felt_variance(layer, network, profile))
        for layer in network.layers
        if layer.is_convolution and layer.inputs[1] in weights and not has_wide_weights(layer.node)
    }
    rounded = (layer.output for layer in network.layers if not layer.op.selects)
    total = sum(noises.values()) + sum(profile[x].cost @ np.square(steps(x)) for x in (*network.entries, *rounded))
    cycles = sum(operator_cycles(layer.node, target) for layer in network.layers)
    time = milliseconds(cycles, target) + target.costs.host.call_ms
    chosen = []
    for layer, noise in noises.items():
        image, (_, rows, columns, channels) = layer.inputs[0], known_shape(layer.inputs[1])
        fits_twice = fits_conv_engine(rows * columns, 2 * channels, _FEWEST_LANES, target)
        if not isinstance(layer.op, ops.Conv) or not fits_twice:
            continue
        # The low bits multiply a copy of the input whose step is 2**LOW_BITS times as large.
        left = noise / 4**LOW_BITS + weight_noise(layer, np.square(steps(image) * 2**LOW_BITS) / 12)
        added = milliseconds(operator_cycles(layer.node, target) + 4 * transfer_cycles(image, target), target)
        if noise - left > total * max(min(_LEAST_SHARE, 1 / len(noises)), _LEAST_RETURN * added / time):
            chosen.append(layer)
    return chosen


def _felt_variance(layer: DpuLayer, network: DpuNetwork, profile: Profile) -> np.ndarray:
    """A head's map is read only where it has found something, and there its inputs are near their peaks."""
    image = profile[layer.inputs[0]]
    is_head = layer.output in network.exits and math.prod(known_shape(layer.output)[1:3]) > 1
    return np.maximum(image.variance, np.square(image.reach * _SHARE_OF_THE_PEAK)) if is_head else image.variance
