"""These functions restate a convolution's weights. They work on plain arrays, so that rules, the rebuilding of int8
graphs and quantization-aware training can all use them.
"""

import math

import numpy as np

from vaikit.ir import ops


def fold_affine(
    weights: np.ndarray, bias: np.ndarray, scale: np.ndarray, shift: np.ndarray, output_axis: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the weights and bias of a convolution that also scales and shifts each of its output channels."""
    if (scale != 1).any():  # A mere bias is common, and need not copy the weights.
        weights = np.moveaxis(np.moveaxis(weights, output_axis, -1) * scale, -1, output_axis)
    return weights, bias * scale + shift


def block_diagonal(weights: np.ndarray, groups: int) -> np.ndarray:
    """Returns grouped OHWI weights as those of an ordinary convolution, with zeros for the other groups' channels."""
    if groups == 1:
        return weights
    outputs, inputs = len(weights) // groups, weights.shape[3]
    dense = np.zeros((*weights.shape[:3], inputs * groups), weights.dtype)
    for group in range(groups):
        rows = slice(group * outputs, (group + 1) * outputs)
        dense[rows, :, :, group * inputs : (group + 1) * inputs] = weights[rows]
    return dense


def depthwise_as_dense(weights: np.ndarray) -> np.ndarray:
    """Returns depthwise weights as those of an ordinary convolution. Each channel has one output for each row."""
    _, rows, columns, channels = weights.shape
    return block_diagonal(np.moveaxis(weights, 3, 0).reshape(-1, rows, columns, 1), channels)


def spread_taps(weights: np.ndarray, dilations: ops.Pair) -> np.ndarray:
    """Returns a dilated kernel with its gaps written out as zeros."""
    outputs, rows, columns, inputs = weights.shape
    spread = np.zeros((outputs, (rows - 1) * dilations[0] + 1, (columns - 1) * dilations[1] + 1, inputs), np.float32)
    spread[:, :: dilations[0], :: dilations[1]] = weights
    return spread


def averaging_weights(kernel: ops.Pair, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the weights and bias of a depthwise convolution that is an average pool."""
    return np.full((1, *kernel, channels), 1 / math.prod(kernel)), np.zeros(channels)
