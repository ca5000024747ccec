"""These rules merge DPU operators with their neighbours, which saves cycles and a rounding."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from vaikit.constraints.hardware import ALU_ENGINE, MAX_ALU_PAD, window_of
from vaikit.ir import ops
from vaikit.ir.matching import is_op, operand, sole_producer, source_behind
from vaikit.ir.nodes import FIX_POINT, constant_of, dpu_op, known_shape
from vaikit.transforms.building.images import WeightLayer, crop, four_pads, weight_layer
from vaikit.transforms.building.views import is_view, reshaped, view_of
from vaikit.transforms.building.weights import averaging_weights, depthwise_as_dense, fold_affine
from vaikit.transforms.driver import Edit, rule

_MAX_FACTOR_ERROR = 0.01


def _layer_before(node: ir.Node, edit: Edit) -> WeightLayer | None:
    """Returns the convolution that only this node reads. What is built takes its name."""
    producer = sole_producer(operand(node))
    edit.named_after = producer or node
    return WeightLayer.of(producer)


def _with_input(edit: Edit, node: ir.Node, op: ops.DpuOp, image: ir.Value) -> ir.Value:
    return edit.dpu(op, image, *(operand(node, index) for index in range(1, len(node.inputs))))


def _selected_channels(layer: WeightLayer) -> np.ndarray | None:
    """Returns the input channel that each output copies, if the layer does no more than that."""
    if not isinstance(layer.op, ops.Conv) or not layer.is_pointwise or layer.bias.any():
        return None
    matrix = layer.weights[:, 0, 0]
    if np.count_nonzero(matrix[0]) != 1 or np.count_nonzero(matrix) != len(matrix) or (matrix.max(axis=1) != 1).any():
        return None
    return matrix.argmax(axis=1)


@rule(ops.DepthwiseConv)
def fold_into_previous(node: ir.Node, edit: Edit) -> ir.Value | None:
    """BatchNorm, a bias or a scale goes into the convolution before it, and ReLU6 becomes its activation."""
    step, layer = weight_layer(node), _layer_before(node, edit)
    if layer is None or not step.is_pointwise:
        return None
    scale = step.weights.ravel()
    if layer.op.activation != "none":
        # A scale passes through ReLU or leaky ReLU only if it is positive, and no shift does.
        commutes = layer.op.activation != "relu6" and (scale >= 0).all() and not step.bias.any()
        if not commutes or (step.op.activation != "none" and layer.op.activation != "relu"):
            return None
    if step.op.activation != "none":
        layer = layer.with_op(activation=step.op.activation)
    weights, bias = fold_affine(layer.weights, layer.bias, scale, step.bias, layer.op.output_axis)
    return replace(layer, weights=weights, bias=bias).build(edit)


@rule(ops.Identity)
def fuse_relu(node: ir.Node, edit: Edit) -> ir.Value | None:
    """ReLU becomes the activation of the convolution, Add or Mul before it, even across a MaxPool."""
    if dpu_op(node) != ops.Identity("relu"):
        return None
    if _is_non_negative(operand(node)):
        return operand(node)
    producer = sole_producer(operand(node))
    op = dpu_op(producer)
    if producer is None:
        return None
    edit.named_after = producer
    if isinstance(op, ops.Convolution | ops.Add | ops.Mul) and op.activation == "none":
        return _with_input(edit, producer, replace(op, activation="relu"), operand(producer))
    if isinstance(op, ops.MaxPool) and is_op(sole_producer(operand(producer)), ops.Convolution, ops.Add):
        return edit.dpu(op, edit.dpu(ops.Identity("relu"), operand(producer)))
    return None


@rule(ops.DepthwiseConv, ops.Identity)
def move_before_crop(node: ir.Node, edit: Edit) -> ir.Value | None:
    """BatchNorm or ReLU moves before a crop of a convolution's result, so that the convolution can absorb it."""
    op, step, cropping = dpu_op(node), WeightLayer.of(node), sole_producer(operand(node))
    cut = dpu_op(cropping)
    if op is None or cropping is None or not isinstance(cut, ops.Slice) or (step and not step.is_pointwise):
        return None
    layer, whole = _sole_source(operand(cropping)), known_shape(operand(cropping))
    if not is_op(layer, ops.Convolution):
        return None
    if not known_shape(layer.outputs[0])[3] == whole[3] == known_shape(node.outputs[0])[3]:
        return None
    return edit.dpu(cut, reshaped(edit, _with_input(edit, node, op, layer.outputs[0]), whole))


@rule(ops.Conv)
def fold_channel_order(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A choice or reordering of channels, or the built-in leaky ReLU, goes into the convolution before it."""
    step = weight_layer(node)
    indices = _selected_channels(step)
    layer = None if indices is None else _layer_before(node, edit)
    if layer is None or "none" not in (step.op.activation, layer.op.activation):
        return None
    if len(step.bias) > len(layer.bias):
        return None
    if layer.op.is_depthwise:
        if step.op.activation != "leaky_relu" or not isinstance(layer.op, ops.DepthwiseConv):
            return None
        # Only the convolution engine has leaky ReLU.
        layer = replace(layer, op=ops.Conv(**vars(layer.op)), weights=depthwise_as_dense(layer.weights))
    if step.op.activation != "none":
        layer = layer.with_op(activation=step.op.activation)
    return replace(layer, weights=layer.weights[indices], bias=layer.bias[indices]).build(edit)


def _is_non_negative(value: ir.Value) -> bool:
    source = source_behind(value, lambda node: is_op(node, FIX_POINT, ops.MaxPool, ops.Pad, ops.Slice))
    return (op := dpu_op(source.producer())) is not None and op.fused_activation in ("relu", "relu6")


@rule(ops.Conv, ops.DepthwiseConv, ops.MaxPool, ops.AveragePool)
def fold_padding(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Zero padding, causal padding too, goes into the convolution or pool after it; into a MaxPool only after ReLU."""
    producer = operand(node).producer()
    op, pad = dpu_op(node), dpu_op(producer)
    assert isinstance(op, ops.Convolution | ops.Pool)
    if producer is None or not isinstance(pad, ops.Pad) or pad.mode != "zero":
        return None
    pads = four_pads([own + more for own, more in zip(op.pads, pad.pads, strict=True)])
    if any(size >= extent for size, extent in zip(pads, window_of(node).extent * 2, strict=True)):
        return None
    if is_op(node, *ALU_ENGINE) and max(pads[:2]) > MAX_ALU_PAD:
        return None
    if isinstance(op, ops.MaxPool) and not _is_non_negative(operand(producer)):
        return None
    return _with_input(edit, node, replace(op, pads=pads), operand(producer))


@rule(ops.Pad, ops.Slice)
def merge_borders(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Slices or pads of rows and of columns become one."""
    producer = sole_producer(operand(node))
    first, second = dpu_op(producer), dpu_op(node)
    if producer is None:
        return None
    if isinstance(first, ops.Pad) and isinstance(second, ops.Pad) and first.mode == second.mode:
        sides = list(zip(first.pads, second.pads, strict=True))
        shares_an_axis = any(any(first.pads[axis::2]) and any(second.pads[axis::2]) for axis in (0, 1))
        if first.mode in ("zero", "edge") or not shares_an_axis:
            return edit.dpu(ops.Pad(four_pads([sum(side) for side in sides]), first.mode), operand(producer))
    if isinstance(first, ops.Slice) and isinstance(second, ops.Slice):
        outer = map(range, first.starts, first.ends, first.steps)
        inner = map(slice, second.starts, second.ends, second.steps)
        ranges = [whole[part] for whole, part in zip(outer, inner, strict=True)]
        return crop(edit, operand(producer), dict(enumerate(ranges, 1)))
    return None


def _sole_source(value: ir.Value) -> ir.Node | None:
    """Returns the node behind reshapes that leave the order alone, if nothing else reads it."""
    if not view_of(value).layout.is_plain:
        return None
    source = view_of(value).source
    while (node := sole_producer(value)) is not None and value is not source and is_view(node):
        value = operand(node)
    return node


@rule(ops.Convolution)
def fold_into_next(node: ir.Node, edit: Edit) -> ir.Value | None:
    """BatchNorm, a scale or a reordering of channels goes into the convolution after it.

    A shift does so only where every tap reads the image: padding would have to hold the shift.
    """
    layer, step = weight_layer(node), WeightLayer.of(_sole_source(operand(node)))
    if step is None or not step.is_pointwise or step.op.activation != "none":
        return None
    shape = known_shape(layer.image)
    repeats, remainder = divmod(shape[3], len(step.bias))
    if not step.op.is_depthwise:
        indices = _selected_channels(step)
        if indices is None or layer.op.is_depthwise or (repeats, remainder) != (1, 0):
            return None
        if sorted(indices) != list(range(step.weights.shape[3])):
            return None
        weights = layer.weights[..., np.argsort(indices)]
        return replace(layer, image=reshaped(edit, step.image, shape), weights=weights).build(edit)
    if remainder or (step.bias.any() and (any(layer.op.pads) or layer.op.is_transposed)):
        return None
    shifted = (layer.weights * np.tile(step.bias, repeats)).sum(axis=(1, 2), dtype=np.float64)
    bias = layer.bias + (shifted[0] if layer.op.is_depthwise else shifted.sum(axis=1))
    weights = layer.weights * np.tile(step.weights.ravel(), repeats)
    return WeightLayer(layer.op, reshaped(edit, step.image, shape), weights, bias).build(edit)


@rule(ops.AveragePool)
def average_by_weights(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A 3x3, 5x5 or 6x6 average becomes a DepthwiseConv: the pool's fixed factor for these is about 2% off."""
    op = dpu_op(node)
    if not isinstance(op, ops.AveragePool) or abs(op.gain - 1) <= _MAX_FACTOR_ERROR:
        return None
    weights, bias = averaging_weights(op.kernel, known_shape(operand(node))[3])
    return edit.dpu(ops.DepthwiseConv(op.strides, op.pads), operand(node), weights, bias)


@rule(ops.Conv)
def narrow_before_averaging(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A 1x1 Conv moves before a `same` average pool, as in Inception, where that leaves fewer channels to pool."""
    layer, correction = weight_layer(node), sole_producer(operand(node))
    if not correction or dpu_op(correction) != ops.Mul() or operand(correction) not in edit.tables.border_corrected:
        return None
    average, outputs = WeightLayer.of(sole_producer(operand(correction))), len(layer.bias)
    if average is None or average.op.strides != (1, 1) or 2 * outputs > len(average.bias):
        return None
    if not layer.is_pointwise or layer.op.activation not in ("none", "relu"):
        return None
    # The corrected average of a constant is that constant, so the bias can move too.
    narrow = replace(layer.with_op(activation="none"), image=average.image).build(edit)
    pooled = edit.dpu(average.op, narrow, average.weights[..., :outputs], average.bias[:outputs])
    factors = np.asarray(constant_of(correction.inputs[1]))[..., :outputs]
    return edit.dpu(ops.Mul("relu" if layer.op.activation == "relu" else "none"), pooled, factors)


AVERAGE_RULES = (average_by_weights, narrow_before_averaging, fold_into_previous, fuse_relu)
BACKWARD_RULES = (fold_into_previous, fuse_relu, move_before_crop, fold_channel_order, fold_padding, merge_borders)
FORWARD_RULES = (fold_into_next,)
