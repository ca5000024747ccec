"""A transformer's CPU steps are bound by their passes over memory, so scales are fused into the int8 conversions.

QuantizeLinear and DequantizeLinear take one scale for each row at no cost. One for each column is many times slower.
"""

import math

import numpy as np
import onnx
import onnx_ir as ir

from vaikit.ir.export import to_standard_onnx
from vaikit.ir.matching import is_op, made_by, only_local_reader, operand
from vaikit.ir.nodes import constant_of, known_shape, remove_dead_nodes, static_shape
from vaikit.transforms.building.views import view_of
from vaikit.transforms.transformers.editing import Editor

# In a smaller tensor, a pass takes no longer than starting the nodes that would replace it.
_LEAST_VALUES = 1 << 13
# Each row starts its own kernel.
_SHORTEST_ROW = 64
_FUSED = ("QuantizeLinear", "DequantizeLinear", "Clip", "Div", "Transpose")


def fuse_conversions(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Takes a model that `cross_in_int8` has changed. Results differ by float rounding, so ties may fall otherwise."""
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    editor = Editor(model)
    for node in list(model.graph):
        if not is_op(node, *_FUSED) or not _is_large(node.outputs[0]):
            continue
        if is_op(node, "Transpose"):
            _cancel_transposes(editor, node)
        elif is_op(node, "Clip"):
            _drop_saturation(editor, node)
        elif is_op(node, "Div"):
            _divide_once_a_row(editor, node)
        elif (scale := _plain_scale(node)) is not None and is_op(node, "DequantizeLinear"):
            _dequantize_by_row(editor, node, scale)
        elif scale is not None:
            editor.before(node)
            editor.replace(node.outputs[0], _quantized(editor, operand(node), scale))
    remove_dead_nodes(model.graph)
    return to_standard_onnx(model)


def _is_large(value: ir.Value) -> bool:
    return math.prod(static_shape(value) or ()) >= _LEAST_VALUES


def _plain_scale(node: ir.Node) -> np.ndarray | None:
    """Returns the scale of a conversion that has one for the whole tensor, and int8 with no zero point."""
    scale, zero = (*map(constant_of, node.inputs[1:]), None)[:2]
    return None if scale is None or scale.ndim or zero is None or zero.dtype != np.int8 or zero.any() else scale


def _cancel_transposes(editor: Editor, node: ir.Node) -> None:
    """onnxruntime misses the transposes that undo each other across a reshape."""
    if (view := view_of(result := node.outputs[0])).layout.is_plain:
        editor.before(node)
        editor.replace(result, editor.reshape(view.source, known_shape(result)))


def _drop_saturation(editor: Editor, clip: ir.Node) -> None:
    """A Clip to int8's own range has been done by the DPU."""
    source, bounds = made_by(operand(clip), "DequantizeLinear"), [constant_of(value) for value in clip.inputs[1:]]
    scale = _plain_scale(source) if source else None
    if scale is not None and bounds == [-128 * scale, 127 * scale] and not clip.outputs[0].is_graph_output():
        clip.outputs[0].replace_all_uses_with(operand(clip))


def _divide_once_a_row(editor: Editor, node: ir.Node) -> None:
    """A Cortex-A53 divides many times slower than it multiplies."""
    if (divisors := _row_factors(node, "Div")) is not None and divisors.dtype == ir.DataType.FLOAT:
        editor.before(node)
        editor.replace(node.outputs[0], editor.op("Mul", operand(node), editor.op("Reciprocal", divisors)))


def _row_factors(node: ir.Node, op_type: str = "Mul") -> ir.Value | None:
    """Returns the second operand of such a node, if that has one number for each row of the first."""
    if not is_op(node, op_type) or not (shape := static_shape(node.inputs[0])):
        return None
    is_by_row = static_shape(node.inputs[1]) == (*shape[:-1], 1) and shape[-1] >= _SHORTEST_ROW
    return node.inputs[1] if is_by_row else None


def _dequantize_by_row(editor: Editor, node: ir.Node, scale: np.ndarray) -> None:
    product = only_local_reader(node.outputs[0])
    if product is not None and (factors := _row_factors(product)) is not None:
        editor.before(product)
        scales = factors if scale == 1 else editor.op("Mul", factors, scale)
        editor.replace(product.outputs[0], _by_row(editor, "DequantizeLinear", operand(node), scales))


def _quantized(editor: Editor, x: ir.Value, scale: np.ndarray) -> ir.Value:
    """Returns x as int8, from as far back as the nodes that only lead to it allow."""
    node = x.producer()
    if node is not None and only_local_reader(x) is not None:
        if is_op(node, "Concat"):
            parts = [_quantized(editor, operand(node, index), scale) for index in range(len(node.inputs))]
            return editor.op("Concat", *parts, axis=node.attributes.get_int("axis"))
        factor = constant_of(node.inputs[1]) if is_op(node, "Mul") else None
        if factor is not None and factor.ndim == 0 and factor > 0:
            return _quantized(editor, operand(node), scale / factor)
        if (factors := _row_factors(node)) is not None:
            return _by_row(editor, "QuantizeLinear", operand(node), _divided(editor, scale, factors))
    return editor.op("QuantizeLinear", x, scale, np.int8(0))


def _divided(editor: Editor, scale: np.ndarray, factors: ir.Value) -> ir.Value:
    """Returns `scale / factors`, with no division where the factors are a number over something."""
    node = made_by(factors, "Div")
    above = constant_of(node.inputs[0]) if node else None
    if node and above is not None and above.ndim == 0:
        return editor.op("Mul", operand(node, 1), scale / above)
    return editor.op("Div", scale, factors)


def _by_row(editor: Editor, conversion: str, x: ir.Value, scales: ir.Value) -> ir.Value:
    shape = known_shape(x)
    rows = math.prod(shape[:-1])
    # The scales go along one axis, so the rows must lie along one.
    matrix = x if rows in shape[:-1] else editor.reshape(x, (rows, shape[-1]))
    axis = known_shape(matrix).index(rows)
    result = editor.op(conversion, matrix, editor.reshape(scales, (rows,)), np.zeros(rows, np.int8), axis=axis)
    return result if matrix is x else editor.reshape(result, shape)
