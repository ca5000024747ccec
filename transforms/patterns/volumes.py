"""A 3-D convolution or pool becomes 2-D ones, on images that hold all frames, so that one call of the DPU does it.

Along time, the image has a row for each frame and a column for each pixel. Along rows and columns, the frames lie one
under the other, each with its own padding, and the rows whose windows straddle two frames are cut away afterwards.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.constraints.standard import TENSORS
from vaikit.ir.matching import computed_operands, is_op, operand, parameter
from vaikit.ir.nodes import known_shape
from vaikit.transforms.building.images import with_item
from vaikit.transforms.building.views import reshape
from vaikit.transforms.driver import Edit, rule
from vaikit.transforms.lowering.convolutions import WindowAxis, window_axes


def _axes(node: ir.Node, edit: Edit, kernel: Sequence[int]) -> list[WindowAxis] | None:
    """Returns the window's three axes, if the node is a 3-D one that the DPU could otherwise run."""
    if len(kernel) != 3 or computed_operands(node) != [node.inputs[0]] or TENSORS.violations(node, edit.target):
        return None
    axes = window_axes(node, kernel)
    return axes if all(min(axis.before, axis.after) >= 0 for axis in axes) else None


@rule("Conv")
def conv_3d(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A 3-D convolution becomes a 2-D one over all frames. Where it spans time and space, frames become channels."""
    weights, group = parameter(node, 1), node.attributes.get_int("group", 1)
    if weights is None or (axes := _axes(node, edit, weights.shape[2:])) is None:
        return None
    time, rows, columns = axes
    value, outputs = operand(node), len(weights)
    if rows.is_idle and columns.is_idle:
        return _along_time(edit, value, time, outputs, [edit.constant(weights[..., 0]), *node.inputs[2:]], group=group)
    if group > 1 and time.taps > 1:
        return None
    if not time.is_idle:
        value = _frames_into_channels(edit, value, time)
    kernel = edit.constant(weights.swapaxes(1, 2).reshape(outputs, -1, rows.taps, columns.taps))
    return _within_frames(edit, value, rows, columns, outputs, [kernel, *node.inputs[2:]], group=group)


@rule("MaxPool", "AveragePool")
def pool_3d(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A 3-D pool becomes one within the frames, and then one along time."""
    axes, value = _axes(node, edit, node.attributes.get_ints("kernel_shape", ())), operand(node)
    is_plain = len(node.outputs) == 1 and not node.attributes.get_int("ceil_mode")
    if axes is None or not is_plain or max(axis.dilation for axis in axes) > 1:
        return None
    (time, rows, columns), channels = axes, known_shape(value)[1]
    counts_pads = node.attributes.get_int("count_include_pad", 0)
    counting = {"count_include_pad": counts_pads} if is_op(node, "AveragePool") else {}
    # The padding between stacked frames is a part of the image, so an average cannot leave it out.
    if is_op(node, "AveragePool") and not counts_pads and (rows.before or rows.after):
        return None
    if not (rows.is_idle and columns.is_idle):
        value = _within_frames(edit, value, rows, columns, channels, [], **counting)
    return value if time.is_idle else _along_time(edit, value, time, channels, [], **counting)


def _window(
    edit: Edit, inputs: Sequence[ir.Value | None], axes: Sequence[WindowAxis], shape: Any, **more: Any
) -> ir.Value:
    """Builds the node's own operator in two dimensions."""
    if is_op(edit.node, "Conv"):
        more["dilations"] = [axis.dilation for axis in axes]
    pads = [axis.before for axis in axes] + [axis.after for axis in axes]
    kernel, strides = [axis.taps for axis in axes], [axis.stride for axis in axes]
    return edit.standard(edit.node.op_type, inputs, shape, kernel_shape=kernel, strides=strides, pads=pads, **more)


def _along_time(
    edit: Edit, value: ir.Value, time: WindowAxis, outputs: int, constants: list[Any], **more: Any
) -> ir.Value:
    batch, channels, frames, height, width = known_shape(value)
    image = reshape(edit, value, (batch, channels, frames, height * width))
    pixels = WindowAxis(1, 1, 1, 0, 0, height * width)
    result = _window(edit, [image, *constants], (time, pixels), (batch, outputs, time.count, pixels.count), **more)
    return reshape(edit, result, (batch, outputs, time.count, height, width))


def _within_frames(
    edit: Edit, value: ir.Value, rows: WindowAxis, columns: WindowAxis, outputs: int, constants: list[Any], **more: Any
) -> ir.Value:
    batch, channels, frames, height, width = known_shape(value)
    # Each frame takes a whole number of strides, so that the window meets every frame as it meets the first.
    steps = math.ceil(max(rows.before + height, (rows.count - 1) * rows.stride + rows.extent) / rows.stride)
    below = steps * rows.stride - height - rows.before
    if is_op(edit.node, "MaxPool"):  # A copy of the edge never changes a maximum.
        value = _pad(edit, value, 3, rows.before, below, "edge")
    else:
        flat = reshape(edit, value, (batch, channels, frames, height * width))
        value = _pad(edit, flat, 3, rows.before * width, below * width)
    image = reshape(edit, value, (batch, channels, frames * steps * rows.stride, width))
    stacked = WindowAxis(rows.taps, rows.stride, rows.dilation, 0, max(rows.extent - rows.stride, 0), frames * steps)
    shape = (batch, outputs, stacked.count, columns.count)
    result = _window(edit, [image, *constants], (stacked, columns), shape, **more)
    by_frame = reshape(edit, result, (batch, outputs, frames, steps * columns.count))
    kept = _slice(edit, by_frame, 3, range(rows.count * columns.count))
    return reshape(edit, kept, (batch, outputs, frames, rows.count, columns.count))


def _frames_into_channels(edit: Edit, value: ir.Value, time: WindowAxis) -> ir.Value:
    """Joins, along the channels, the frames that each tap in time reads."""
    batch, channels, frames, height, width = known_shape(value)
    padded = _pad(edit, reshape(edit, value, (batch, channels, frames, height * width)), 2, time.before, time.after)
    starts = range(0, time.extent, time.dilation)
    parts = [_slice(edit, padded, 2, range(at, at + time.count * time.stride, time.stride)) for at in starts]
    shape = (batch, channels * time.taps, time.count, height * width)
    joined = edit.standard("Concat", parts, shape, axis=1) if len(parts) > 1 else parts[0]
    return reshape(edit, joined, (*shape[:3], height, width))


def _pad(edit: Edit, value: ir.Value, axis: int, before: int, after: int, mode: str = "constant") -> ir.Value:
    shape = known_shape(value)
    if not before and not after:
        return value
    amounts = [with_item((0,) * len(shape), axis, amount) for amount in (before, after)]
    padded = with_item(shape, axis, before + shape[axis] + after)
    return edit.standard("Pad", [value, edit.constant(np.ravel(amounts), np.int64)], padded, mode=mode)


def _slice(edit: Edit, value: ir.Value, axis: int, taken: range) -> ir.Value:
    shape = known_shape(value)
    if taken == range(shape[axis]):
        return value
    settings = [edit.constant(np.array([each]), np.int64) for each in (taken.start, taken[-1] + 1, axis, taken.step)]
    return edit.standard("Slice", [value, *settings], with_item(shape, axis, len(taken)))


RULES = (conv_3d, pool_3d)
