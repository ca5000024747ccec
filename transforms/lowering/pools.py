"""These rules lower pools, and the reductions that are pools."""

import math

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.matching import is_op, operand, parameter
from vaikit.ir.nodes import known_shape
from vaikit.transforms.building.images import affine, four_pads, mix_channels, pair
from vaikit.transforms.building.nhwc import axis_mapping, find_mapping
from vaikit.transforms.building.views import reshaped
from vaikit.transforms.building.weights import averaging_weights
from vaikit.transforms.driver import Edit, rule
from vaikit.transforms.lowering.convolutions import Sliding


@rule("MaxPool", "AveragePool")
def window_pool(node: ir.Node, edit: Edit) -> ir.Value:
    """A 1-D or 2-D pool becomes the DPU's. Where an average leaves padding out, a Mul corrects the border."""
    window = Sliding.of(node, node.attributes.get_ints("kernel_shape", ()))
    shape = known_shape(node.outputs[0])
    image = window.nhwc.enter(edit, operand(node))
    sizes, counts = known_shape(image)[1:3], window.nhwc.image_shape(shape)[1:3]
    starts = [np.arange(counts[axis]) * window.strides[axis] - window.pads[axis] for axis in (0, 1)]
    # With ceil_mode the last window reaches beyond the stated pads.
    ends = [max(starts[axis][-1] + window.kernel[axis] - sizes[axis], 0) for axis in (0, 1)]
    pads = four_pads([*window.pads[:2], *ends])
    if node.op_type == "MaxPool":
        return window.nhwc.leave(edit, edit.dpu(ops.MaxPool(window.kernel, window.strides, pads), image), shape)

    counted = window.pads if node.attributes.get_int("count_include_pad", 0) else ops.NO_PADS
    rows, columns = (
        np.minimum(starts[axis] + window.kernel[axis], sizes[axis] + counted[axis + 2])
        - np.maximum(starts[axis], -counted[axis])
        for axis in (0, 1)
    )
    correction = math.prod(window.kernel) / np.maximum(np.outer(rows, columns), 1)
    if (correction == 1).all():
        return window.nhwc.leave(edit, edit.dpu(ops.AveragePool(window.kernel, window.strides, pads), image), shape)
    # Two roundings follow, so the first uses weights: they are closer to 1/size than the pool's fixed factor.
    channels = known_shape(image)[3]
    average = edit.dpu(ops.DepthwiseConv(window.strides, pads), image, *averaging_weights(window.kernel, channels))
    edit.adds_rounding = True
    corrected = affine(edit, average, np.broadcast_to(correction[None, :, :, None], (1, *counts, channels)))
    edit.tables.border_corrected.add(average)
    return window.nhwc.leave(edit, corrected, shape)


@rule("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
def reduction(node: ir.Node, edit: Edit) -> ir.Value:
    """A mean, sum, maximum or minimum over any axes becomes a pool; a sum over channels becomes a 1x1 Conv."""
    value = operand(node)
    shape = known_shape(value)
    axes = [axis for axis in _reduced_axes(node, len(shape)) if shape[axis] > 1]
    is_maximum = is_op(node, "GlobalMaxPool", "ReduceMax", "ReduceMin")
    steps = [axes] if find_mapping(edit, value, axes, spatial=True) else [[axis] for axis in axes]
    edit.adds_rounding = len(steps) > 1 and not is_maximum
    # A minimum is minus the maximum of the negatives, and a sum is the mean times the count.
    sign = -1 if node.op_type == "ReduceMin" else 1
    gain = math.prod(shape[axis] for axis in axes) if node.op_type == "ReduceSum" else sign
    for step in steps if axes else ():
        before, after = sign if step is steps[0] else 1, gain if step is steps[-1] else 1
        value = _reduce(edit, value, step, is_maximum, before, after)
    return reshaped(edit, value, known_shape(node.outputs[0]))


def _reduced_axes(node: ir.Node, rank: int) -> list[int]:
    if is_op(node, "GlobalAveragePool", "GlobalMaxPool"):
        return list(range(2, rank))
    given = parameter(node, 1)
    axes = node.attributes.get_ints("axes", ()) if given is None else given.ravel().tolist()
    if not axes and not node.attributes.get_int("noop_with_empty_axes", 0):
        return list(range(rank))
    return sorted({axis % rank for axis in axes})


def _reduce(edit: Edit, value: ir.Value, axes: list[int], is_maximum: bool, before: int, after: int) -> ir.Value:
    """Builds a maximum or a mean, between two factors."""
    shape = known_shape(value)
    reduced = [1 if axis in axes else size for axis, size in enumerate(shape)]
    nhwc = axis_mapping(edit, value, axes[0])
    if not is_maximum and len(axes) == 1 and nhwc.image_axis(axes[0]) == 3:
        weights = np.full((1, shape[axes[0]]), before * after / shape[axes[0]])
        return nhwc.leave(edit, mix_channels(edit, nhwc.enter(edit, value), weights), reduced)

    nhwc = find_mapping(edit, value, axes, spatial=True) or nhwc
    kernel = pair(nhwc.spread({axis: shape[axis] for axis in axes}, 1)[1:3])
    pool = ops.MaxPool(kernel) if is_maximum else ops.AveragePool(kernel)
    pooled = edit.dpu(pool, affine(edit, nhwc.enter(edit, value), before))
    return nhwc.leave(edit, affine(edit, pooled, after), reduced)


RULES = (window_pool, reduction)
