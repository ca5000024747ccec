"""These rules match operators that exporters write as a fixed pattern of several nodes."""

import numpy as np
import onnx_ir as ir

from vaikit.constraints.fallbacks import is_reserved
from vaikit.ir.matching import attributes_of, made_by, operand, optional_operand, parameter
from vaikit.ir.nodes import constant_of, static_shape
from vaikit.transforms.driver import Edit, rule


def _made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = made_by(value, *op_types)
    return None if node is None or is_reserved(node) else node


@rule("MaxPool")
def respell_padded_pool(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Padding with minus infinity before a MaxPool becomes the pool's own padding."""
    pad = _made_by(node.inputs[0], "Pad")
    if pad is None or len(node.outputs) > 1:
        return None
    amounts, fill = parameter(pad, 1), parameter(pad, 2)
    is_constant = pad.attributes.get_string("mode", "constant") == "constant"
    if amounts is None or fill is None or fill.item() > -1e30 or not is_constant:
        return None
    own, sides = node.attributes, amounts.reshape(2, -1)
    if any(own.get_ints("pads", ())) or own.get_int("ceil_mode") or "SAME" in own.get_string("auto_pad", ""):
        return None
    kernel = own.get_ints("kernel_shape", ())
    if sides[:, :2].any() or sides.min() < 0 or (sides[:, 2:] >= kernel).any():
        return None
    kept = {name: value for name, value in attributes_of(node).items() if name not in ("pads", "auto_pad")}
    return edit.standard("MaxPool", [operand(pad)], node.outputs[0].shape, pads=sides[:, 2:].ravel().tolist(), **kept)


@rule("Add", "Sub", "Mul")
def respell_broadcast(node: ir.Node, edit: Edit) -> ir.Value | None:
    """An operand that is expanded to the other's shape is read as it was, so that a gate stays one value a channel."""
    shape = static_shape(node.outputs[0])
    for index in (0, 1):
        if (repeat := _made_by(node.inputs[index], "Expand", "Tile")) is None:
            continue
        small = static_shape(repeat.inputs[0])
        if shape is None or small is None or static_shape(node.inputs[1 - index]) != shape:
            continue
        if all(size in (1, whole) for size, whole in zip(reversed(small), reversed(shape), strict=False)):
            return edit.copy(node, [repeat.inputs[0] if side == index else node.inputs[side] for side in (0, 1)], shape)
    return None


@rule("Add")
def respell_prelu(node: ir.Node, edit: Edit) -> ir.Value | None:
    """relu(x) - slopes * relu(-x), as TensorFlow graphs hold PReLU, becomes PReLU."""
    positive, product = _made_by(node.inputs[0], "Relu"), _made_by(node.inputs[1], "Mul")
    if positive is None or product is None:
        return None
    value, side = operand(positive), int(parameter(product, 0) is None)
    factors, negative = constant_of(product.inputs[side]), _made_by(product.inputs[1 - side], "Relu")
    negation = negative and _made_by(negative.inputs[0], "Neg")
    if factors is None or negation is None or operand(negation) is not value or value.dtype != ir.DataType.FLOAT:
        return None
    if static_shape(value) is None or value.shape != node.outputs[0].shape:
        return None
    return edit.elementwise("PRelu", value, -factors)


@rule("Concat")
def respell_repeat(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Single steps split off and joined several times each, as TensorFlow graphs hold UpSampling1D, become a Resize."""
    split, shape = _made_by(node.inputs[0], "Split"), static_shape(node.outputs[0])
    if split is None or shape is None or node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    axis, other_axis = (each.attributes.get_int("axis", 0) % len(shape) for each in (node, split))
    times = shape[axis] // len(split.outputs)
    if axis != other_axis or times < 2 or {(static_shape(part) or shape)[axis] for part in split.outputs} != {1}:
        return None
    if list(node.inputs) != [part for part in split.outputs for _ in range(times)]:
        return None
    scales = edit.constant(np.where(np.arange(len(shape)) == axis, times, 1))
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return edit.standard("Resize", [operand(split), None, scales], shape, **nearest)


@rule("Gemm")
def respell_accumulating_gemm(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A Gemm that adds a computed tensor to a product with weights becomes a Gemm and an Add."""
    if optional_operand(node, 2) is None or node.attributes.get_float("beta", 1.0) != 1:
        return None
    if [constant_of(value) is None for value in node.inputs] != [True, False, True]:
        return None
    product = edit.copy(node, node.inputs[:2], node.outputs[0].shape)
    return edit.elementwise("Add", product, operand(node, 2))


RULES = (respell_accumulating_gemm, respell_padded_pool, respell_broadcast, respell_prelu, respell_repeat)
