"""These rules lower element-wise sums and products, with constants and with broadcasting."""

import math
from functools import reduce
from itertools import takewhile

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.matching import computed_operands, constant_operand, operand, parameter
from vaikit.ir.nodes import constant_of, known_shape
from vaikit.transforms.building.images import add_all, affine
from vaikit.transforms.building.nhwc import ElementwiseMapping, NhwcMapping, find_mapping, leading_input
from vaikit.transforms.building.views import reshaped
from vaikit.transforms.driver import Edit, rule
from vaikit.transforms.lowering.movement import broadcast


def scale_and_shift(edit: Edit, value: ir.Value, scale: np.ndarray, shift: np.ndarray) -> ir.Value:
    value = broadcast(edit, value, known_shape(edit.node.outputs[0]))
    nhwc = ElementwiseMapping.for_constants(edit, value, scale, shift)
    return nhwc.leave(edit, affine(edit, nhwc.enter(edit, value), nhwc.lay(scale), nhwc.lay(shift)))


def common_images(node: ir.Node, edit: Edit) -> tuple[ElementwiseMapping, list[ir.Value]]:
    """Returns the node's computed inputs as images of one shape and layout."""
    shape, leader = known_shape(node.outputs[0]), leading_input(node)
    like = broadcast(edit, leader, shape)
    whole = [like if value is leader else broadcast(edit, value, shape, like) for value in computed_operands(node)]
    nhwc = ElementwiseMapping.of(edit, like)
    return nhwc, [nhwc.enter(edit, value) for value in whole]


def batch_norm_terms(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """Returns the scale and the shift, shaped to broadcast over the node's input."""
    axes = (-1, *(1,) * (len(known_shape(node.inputs[0])) - 2))
    gamma, beta, mean, variance = (np.asarray(parameter(node, index), float).reshape(axes) for index in range(1, 5))
    scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    return scale, beta - mean * scale


@rule("BatchNormalization")
def batch_norm(node: ir.Node, edit: Edit) -> ir.Value:
    """BatchNorm becomes a scale and a shift for each channel."""
    return scale_and_shift(edit, operand(node), *batch_norm_terms(node))


@rule("Mul", "Div", "Neg")
def constant_factor(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Multiplying or dividing by a constant becomes a 1x1 DepthwiseConv, or a Mul where it varies by pixel."""
    if len(computed_operands(node)) > 1:
        return None
    factor = np.asarray(-1 if node.op_type == "Neg" else constant_operand(node))
    scale = 1 / factor.astype(np.float64) if node.op_type == "Div" else factor
    return scale_and_shift(edit, computed_operands(node)[0], scale, np.array(0))


@rule("Add", "Sub", "Sum", "Mean")
def sum_of_terms(node: ir.Node, edit: Edit) -> ir.Value:
    """Sums, differences and means become Adds; a constant term becomes a bias where it is the same for all pixels."""
    signs = (1, -1) if node.op_type == "Sub" else (1,) * len(node.inputs)
    terms = [(sign, constant_of(value)) for sign, value in zip(signs, node.inputs, strict=True)]
    shift = reduce(np.add, (sign * array for sign, array in terms if array is not None), np.array(0))
    factors = [sign for sign, array in terms if array is None]
    scale = 1 / len(terms) if node.op_type == "Mean" else 1
    if len(factors) == 1:
        return scale_and_shift(edit, computed_operands(node)[0], np.array(factors[0] * scale), shift * scale)
    nhwc, images = common_images(node, edit)
    edit.adds_rounding = len(terms) > 2 or scale != 1
    total = add_all(edit, [affine(edit, image, factor) for image, factor in zip(images, factors, strict=True)])
    return scale_and_shift(edit, nhwc.leave(edit, total), np.array(scale), shift * scale)


@rule("Mul")
def channel_gate(node: ir.Node, edit: Edit) -> ir.Value | None:
    """An image times one computed value for each channel, as in squeeze-and-excite, becomes a ChannelMul."""
    shape, image = known_shape(node.outputs[0]), leading_input(node)
    gate = operand(node, int(image is node.inputs[0]))
    if known_shape(image) != shape or math.prod(known_shape(gate)) == math.prod(shape):
        return None
    gate_shape = (1,) * (len(shape) - len(known_shape(gate))) + known_shape(gate)
    nhwc = _gate_mapping(edit, image, gate_shape)
    if nhwc is None:
        return None
    wanted = [size if nhwc.image_axis(axis) in (0, 3) else 1 for axis, size in enumerate(shape)]
    gate = nhwc.enter(edit, broadcast(edit, reshaped(edit, gate, gate_shape), tuple(wanted)))
    return nhwc.leave(edit, edit.dpu(ops.ChannelMul(), nhwc.enter(edit, image), gate), shape)


def _gate_mapping(edit: Edit, image: ir.Value, gate_shape: ops.Shape) -> NhwcMapping | None:
    """Maps the image as it lies, with the axes along which the gate varies as its channels, if those come last."""
    shape, nhwc = known_shape(image), find_mapping(edit, image, ())
    if nhwc is None or nhwc.image_shape(gate_shape)[1:3] == (1, 1):
        return nhwc
    calls = nhwc.groups[0]
    pixels = tuple(takewhile(lambda axis: gate_shape[axis] == 1, nhwc.order[len(calls) :]))
    channels = nhwc.order[len(calls) + len(pixels) :]
    if any(gate_shape[axis] != shape[axis] for axis in channels):
        return None
    return NhwcMapping((calls, pixels[:1], pixels[1:], channels))


@rule("Mul", "Pow")
def product_of_tensors(node: ir.Node, edit: Edit) -> ir.Value:
    """A product of computed tensors, or a square, becomes a Mul; a smaller operand is repeated first."""
    nhwc, images = common_images(node, edit)
    return nhwc.leave(edit, edit.dpu(ops.Mul(), images[0], images[-1]))


RULES = (batch_norm, constant_factor, sum_of_terms, channel_gate, product_of_tensors)
