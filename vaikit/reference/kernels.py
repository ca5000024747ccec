"""The linear and data-moving work of the DPU operators on NHWC arrays, shared by the float and the exact executor."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vaikit.ir import formulas, ops

# Unfolded windows are multiplied in pieces of about this many values, so that memory does not follow the image's size.
_PIECE_VALUES = 1 << 21


def padded(image: np.ndarray, pads: ops.Pads, fill: float = 0) -> np.ndarray:
    """Negative pads crop."""
    if not any(pads):
        return image
    top, left, bottom, right = (max(pad, 0) for pad in pads)
    batch, rows, columns, channels = image.shape
    result = np.full((batch, top + rows + bottom, left + columns + right, channels), fill, image.dtype)
    result[:, top : top + rows, left : left + columns] = image
    top, left, bottom, right = (max(-pad, 0) for pad in pads)
    return result[:, top : result.shape[1] - bottom, left : result.shape[2] - right]


def windows(image: np.ndarray, kernel: Sequence[int], strides: ops.Pair, dilations: ops.Pair = (1, 1)) -> np.ndarray:
    """Returns a view with the axes (batch, row, column, kernel row, kernel column, channel)."""
    extent = tuple((size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True))
    view = sliding_window_view(image, extent, axis=(1, 2))
    return view[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]].transpose(0, 1, 2, 4, 5, 3)


def convolution_windows(op: ops.Convolution, image: np.ndarray, kernel: Sequence[int]) -> np.ndarray:
    """Returns, for each output pixel, the input that each tap of the weights multiplies, laid out as by `windows`."""
    if isinstance(op, ops.Conv | ops.DepthwiseConv):
        return windows(padded(image, op.pads), kernel, op.strides, op.dilations)
    batch, rows, columns, channels = image.shape
    row_step, column_step = op.strides
    spread = np.zeros((batch, (rows - 1) * row_step + 1, (columns - 1) * column_step + 1, channels), image.dtype)
    spread[:, ::row_step, ::column_step] = image
    top, left, bottom, right = (kernel[side % 2] - 1 - pad for side, pad in enumerate(op.pads))
    return windows(padded(spread, (top, left, bottom, right)), kernel, (1, 1))[:, :, :, ::-1, ::-1]


def convolve(op: ops.Convolution, image: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the sums of products, without bias or activation, in a new array."""
    if op.is_transposed:
        return _scatter(op, image, weights)
    view = convolution_windows(op, image, weights.shape[1:3])
    if op.is_depthwise:
        return np.einsum("nhwijc,ijc->nhwc", view, weights[0])
    matrix = weights.reshape(len(weights), -1).T
    batch, rows, columns = view.shape[:3]
    result = np.empty((batch, rows, columns, len(weights)), image.dtype)
    rows_at_once = max(1, _PIECE_VALUES // (columns * len(matrix)))
    images_at_once = max(1, rows_at_once // rows)
    for first in range(0, batch, images_at_once):
        for row in range(0, rows, rows_at_once):
            piece = np.s_[first : first + images_at_once, row : row + rows_at_once]
            np.matmul(view[piece].reshape(-1, len(matrix)), matrix, out=result[piece].reshape(-1, len(weights)))
    return result


def _scatter(op: ops.Convolution, image: np.ndarray, weights: np.ndarray) -> np.ndarray:
    batch, rows, columns, channels = image.shape
    kernel_rows, kernel_columns = weights.shape[1:3]
    row_step, column_step = op.strides
    height, width = (rows - 1) * row_step + 1, (columns - 1) * column_step + 1
    depthwise = op.is_depthwise
    outputs = channels if depthwise else len(weights)
    full = np.zeros((batch, height + kernel_rows - 1, width + kernel_columns - 1, outputs), image.dtype)
    pixels = image.reshape(-1, channels)
    for row, column in np.ndindex(kernel_rows, kernel_columns):
        tap = weights[:, row, column]
        products = pixels * tap if depthwise else pixels @ tap.T
        reached = full[:, row : row + height : row_step, column : column + width : column_step]
        reached += products.reshape(batch, rows, columns, outputs)
    top, left, bottom, right = op.pads
    return np.ascontiguousarray(padded(full, (-top, -left, -bottom, -right)))


def pool(op: ops.Pool, image: np.ndarray) -> np.ndarray:
    """Returns each window's maximum for a MaxPool, and its sum for an AveragePool, in a new array."""
    combine, fill = (np.maximum, -np.inf) if isinstance(op, ops.MaxPool) else (np.add, 0.0)
    result = padded(image, op.pads, fill)
    for axis, size, stride in zip((1, 2), op.kernel, op.strides, strict=True):
        view = np.moveaxis(sliding_window_view(result, size, axis=axis), -1, 0)
        view = view[:, :, ::stride] if axis == 1 else view[:, :, :, ::stride]
        result = view[0].copy()
        for tap in view[1:]:
            combine(result, tap, out=result)
    return result


def activate(values: np.ndarray, activation: ops.Activation, six: float = 6.0) -> np.ndarray:
    """Applies an activation in place."""
    if activation == "relu":
        np.maximum(values, 0, out=values)
    elif activation == "relu6":
        np.clip(values, 0, six, out=values)
    elif activation == "leaky_relu":
        np.maximum(values, values * ops.LEAKY_SLOPE, out=values)
    return values


def move(op: ops.Movement, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """The result may be a view of its input."""
    image = inputs[0]
    batch = max(len(part) for part in inputs)
    match op:
        case ops.Identity():
            return np.maximum(image, 0) if op.activation == "relu" else image
        case ops.Reshape():
            return image.reshape(batch, *op.shape)
        case ops.Concat():
            return np.concatenate([np.broadcast_to(part, (batch, *part.shape[1:])) for part in inputs], op.axis)
        case ops.Slice():
            return image[:, *map(slice, op.starts, op.ends, op.steps)]
        case ops.Pad():
            if op.mode == "zero":
                return padded(image, op.pads)
            return np.pad(image, ((0, 0), op.pads[0::2], op.pads[1::2], (0, 0)), op.mode)
        case ops.Tile():
            return np.tile(image, (1, *op.repeats))
        case ops.Upsample():
            return image.repeat(op.scales[0], 1).repeat(op.scales[1], 2)
        case ops.DepthToSpace():
            blocks = image.reshape(*image.shape[:3], op.block, op.block, -1)
            return blocks.swapaxes(2, 3).reshape(op.output_shape([image.shape]))
        case ops.SpaceToDepth():
            blocks = image.reshape(batch, image.shape[1] // op.block, op.block, -1, op.block, image.shape[3])
            return blocks.swapaxes(2, 3).reshape(op.output_shape([image.shape]))
        case ops.SwapRowsAndColumns():
            return image.swapaxes(1, 2)
    raise NotImplementedError(f"{op} has no kernel")


def compute_float(op: ops.DpuOp, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """Computes what a DPU operator means before quantization."""
    match op:
        case ops.Convolution():
            image, weights, bias = inputs
            sums = convolve(op, image, weights)
            sums += bias
            return activate(sums, op.activation)
        case ops.MaxPool():
            return pool(op, inputs[0])
        case ops.AveragePool():
            return pool(op, inputs[0]) / (op.kernel[0] * op.kernel[1])
        case ops.Add():
            return activate(inputs[0] + inputs[1], op.activation)
        case ops.Mul() | ops.ChannelMul():
            return activate(inputs[0] * inputs[1], op.fused_activation)
        case ops.BatchMatMul():
            return inputs[0] @ inputs[1].mT
        case ops.HardSigmoid():
            return np.clip(inputs[0] + 3, 0, 6) / 6
        case ops.Pointwise():
            return formulas.evaluate(op.formula, inputs[0])
        case ops.Movement():
            return move(op, inputs)
    raise NotImplementedError(f"{op} has no kernel")
