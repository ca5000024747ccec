"""These rules lower piecewise linear activations, maxima and minima."""

import math

import numpy as np
import onnx_ir as ir

from vaikit.constraints.standard import clip_bounds, is_weight_layer
from vaikit.ir import ops
from vaikit.ir.matching import computed_operands, is_op, parameter, readers_beyond, source_behind
from vaikit.ir.nodes import known_shape
from vaikit.transforms.building.images import WeightLayer, affine, channel_affine, leaky_relu
from vaikit.transforms.building.nhwc import ElementwiseMapping
from vaikit.transforms.building.views import is_view, reshaped
from vaikit.transforms.driver import Edit, rule
from vaikit.transforms.lowering.arithmetic import common_images


@rule("Relu")
def relu(node: ir.Node, edit: Edit) -> ir.Value:
    """ReLU becomes a copy with that activation, which the operator before it absorbs if it can."""
    nhwc, (image,) = common_images(node, edit)
    return nhwc.leave(edit, edit.dpu(ops.Identity("relu"), image))


@rule("Clip", "Max", "Min")
def drop_idle_bound(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A bound is left out where the calibration data stays so far inside it that int8 saturates first.

    Shifting the values to such a bound, or scaling them by it, would spend int8's few bits on a range that is not used.
    """
    peaks = [edit.tables.peaks[name] for name in edit.tables.origins_of(node) if name in edit.tables.peaks]
    if not peaks or not 0 < min(peaks) < math.inf or not _is_rounded_anyway(node):
        return None
    limit = 2.0 ** math.frexp(min(peaks))[1]
    low, high = clip_bounds(node)
    drops_low, drops_high = low is not None and low.max() <= -limit, high is not None and high.min() >= limit
    if not drops_low and not drops_high:
        return None
    return _bounded(edit, computed_operands(node)[0], None if drops_low else low, None if drops_high else high)


def _is_rounded_anyway(node: ir.Node) -> bool:
    """Only next to weights is the tensor sure to stay on the DPU, where saturation takes the bound's place."""
    value, *others = computed_operands(node)
    if others or known_shape(value) != known_shape(node.outputs[0]):
        return False
    source = source_behind(value, lambda step: is_view(step) or (is_op(step, ops.DpuOp) and not _has_weights(step)))
    readers = readers_beyond(node.outputs[0], is_view)
    return _has_weights(source.producer()) or (bool(readers) and all(map(is_weight_layer, readers)))


def _has_weights(node: ir.Node | None) -> bool:
    layer = WeightLayer.of(node)
    return layer is not None and not (layer.op.is_depthwise and layer.is_pointwise)


@rule("Clip", "Max", "Min")
def clip(node: ir.Node, edit: Edit) -> ir.Value:
    """A clip becomes ReLU6, and a constant bound ReLU, between two scalings. A maximum of tensors becomes a MaxPool."""
    nhwc, images = common_images(node, edit)
    sign = -1 if node.op_type == "Min" else 1
    if len(images) > 1:
        images = [affine(edit, _maximum(edit, [affine(edit, image, sign) for image in images]), sign)]
    return _bounded(edit, nhwc.leave(edit, images[0]), *clip_bounds(node))


def _bounded(edit: Edit, value: ir.Value, low: np.ndarray | None, high: np.ndarray | None) -> ir.Value:
    bound, sign = (high, -1) if low is None else (low, 1)
    if bound is None:
        return value
    nhwc = ElementwiseMapping.for_constants(edit, value, bound)
    image, bound = nhwc.enter(edit, value), nhwc.lay(bound)
    edit.adds_rounding = bool(bound.any())
    if low is None or high is None:
        return nhwc.leave(edit, affine(edit, affine(edit, image, sign, -sign * bound, "relu"), sign, bound))
    if high <= low:
        return nhwc.leave(edit, affine(edit, image, 0, high.reshape(())))
    step = float(high.item() - low.item()) / 6
    clipped = channel_affine(edit, image, 1 / step, -bound / step, "relu6")
    return nhwc.leave(edit, affine(edit, clipped, step, bound))


def _maximum(edit: Edit, images: list[ir.Value]) -> ir.Value:
    """The images are joined as columns and pooled. Unlike a + relu(b - a), that rounds nothing in between."""
    shape = known_shape(images[0])
    columns = [reshaped(edit, image, (shape[0], math.prod(shape[1:3]), 1, shape[3])) for image in images]
    return reshaped(edit, edit.dpu(ops.MaxPool((1, len(images))), edit.dpu(ops.Concat(2), *columns)), shape)


@rule("LeakyRelu", "PRelu", "Abs")
def leaky_slope(node: ir.Node, edit: Edit) -> ir.Value:
    """Any leaky slope, PReLU and abs become x + relu((slope - 1) * x). 26/256 is the Conv's own slope."""
    default = -1.0 if node.op_type == "Abs" else node.attributes.get_float("alpha", 0.01)
    slope = np.asarray(parameter(node, 1) if node.op_type == "PRelu" else default)
    value = computed_operands(node)[0]
    nhwc = ElementwiseMapping.for_constants(edit, value, slope)
    image = nhwc.enter(edit, value)
    if not slope.any():
        return nhwc.leave(edit, edit.dpu(ops.Identity("relu"), image))
    return nhwc.leave(edit, leaky_relu(edit, image, nhwc.lay(slope)))


@rule("HardSigmoid", "HardSwish")
def hard_sigmoid(node: ir.Node, edit: Edit) -> ir.Value:
    """A hard sigmoid of any slope becomes the DPU's, after a scaling; hard swish multiplies its input by that."""
    nhwc, (image,) = common_images(node, edit)
    if node.op_type == "HardSwish":
        return nhwc.leave(edit, edit.dpu(ops.Mul(), image, edit.dpu(ops.HardSigmoid(), image)))
    scale, shift = 6 * node.attributes.get_float("alpha", 0.2), 6 * node.attributes.get_float("beta", 0.5) - 3
    scaled = affine(edit, image, 1 if math.isclose(scale, 1, rel_tol=1e-6) else scale, shift)
    return nhwc.leave(edit, edit.dpu(ops.HardSigmoid(), scaled))


RULES = (relu, drop_idle_bound, clip, leaky_slope, hard_sigmoid)
