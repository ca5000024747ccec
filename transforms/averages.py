"""These rules compute average pools in cheaper or closer ways."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from vaikit.constraints.checks import operand
from vaikit.ir import ops
from vaikit.ir.nodes import constant_of, dpu_op, known_shape
from vaikit.transforms.building.images import WeightLayer, sole_producer, weight_layer
from vaikit.transforms.driver import Edit, rule
from vaikit.transforms.lowering.pools import averaging_weights

_MAX_FACTOR_ERROR = 0.01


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
    if correction is None or layer.image not in edit.tables.border_corrected or dpu_op(correction) != ops.Mul():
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


RULES = (average_by_weights, narrow_before_averaging)
