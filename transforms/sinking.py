"""CPU operators between DPU subgraphs work in the DPU's layout where they can, so that no transpose is needed."""

import onnx_ir as ir

from vaikit.constraints.cpu_operators import EXACT_ACTIVATION
from vaikit.constraints.fallbacks import Fallback, fallback_of, set_fallback
from vaikit.constraints.standard import ACTIVATIONS
from vaikit.ir.matching import computed_operands, is_op, operand
from vaikit.ir.nodes import FIX_POINT, constant_of, known_shape, static_shape
from vaikit.transforms.building.layout import inverse_order, permuted
from vaikit.transforms.building.views import is_view, materialize, on_dpu, rearrange, reshape, transpose, view_of
from vaikit.transforms.driver import Edit, rule
from vaikit.transforms.lowering.arithmetic import batch_norm_terms

ELEMENTWISE = (
    *EXACT_ACTIVATION.ops,
    *ACTIVATIONS,
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sum", "Sqrt", "Reciprocal", "Exp", "Log", "Sin", "Cos"),
)


@rule(FIX_POINT, *ELEMENTWISE)
def sink_transpose(node: ir.Node, edit: Edit) -> ir.Value | None:
    """An element-wise CPU operator works in the layout that the DPU left, so the transposes around it cancel."""
    shape, inputs = static_shape(node.outputs[0]), computed_operands(node)
    if not shape or not inputs or any(static_shape(value) != shape for value in inputs):
        return None
    views = [view_of(value) for value in inputs]
    source, layout = views[0].source, views[0].layout
    if source is inputs[0] or any(view.layout != layout for view in views):
        return None
    if (layout.is_plain and not is_op(node, FIX_POINT)) or not any(left_by_dpu(edit, view.source) for view in views):
        return None
    stored = known_shape(source)
    order = layout.memory_order(shape)
    operands: list[ir.Value | None] = []
    for value in node.inputs:
        array = constant_of(value)
        if value is not None and array is None:
            operands.append(rearrange(edit, value, layout.inverse(), stored))
        elif array is None or array.ndim == 0:
            operands.append(value)
        elif array.size == 1:
            operands.append(edit.constant(array.reshape(()), array.dtype.type))
        elif order is not None and permuted(shape, order) == stored:
            full_rank = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
            operands.append(edit.constant(full_rank.transpose(order), array.dtype.type))
        else:
            return None
    result = edit.copy(node, operands, stored)
    edit.tables.in_dpu_layout.add(result)
    return materialize(edit, result, layout, shape)


@rule("BatchNormalization")
def sink_through_batch_norm(node: ir.Node, edit: Edit) -> ir.Value | None:
    """BatchNorm on the CPU becomes a Mul and an Add, which need no channels-first copy of what the DPU left."""
    value = operand(node)
    if computed_operands(node) != [value] or fallback_of(node) is not Fallback.BESIDE_CPU:
        return None
    view = view_of(value)
    if view.layout.is_plain or not left_by_dpu(edit, view.source):
        return None
    for op_type, constant in zip(("Mul", "Add"), batch_norm_terms(node), strict=True):
        value = edit.elementwise(op_type, value, constant)
        set_fallback(edit.nodes[-1], Fallback.BESIDE_CPU)
    return value


@rule("Concat")
def sink_through_concat(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A concatenation on the CPU joins its parts in the layout that the DPU left."""
    parts, shape = computed_operands(node), static_shape(node.outputs[0])
    if not shape or len(parts) < len(node.inputs) or not all(is_view(part.producer()) for part in parts):
        return None
    views = [view_of(part) for part in parts]
    orders = {view.layout.memory_order(known_shape(part)) for view, part in zip(views, parts, strict=True)}
    order = orders.pop()
    if orders or order is None or views[0].layout.is_plain or not any(left_by_dpu(edit, view.source) for view in views):
        return None
    stored = [
        reshape(edit, view.source, permuted(known_shape(part), order)) for view, part in zip(views, parts, strict=True)
    ]
    result = edit.copy(node, stored, permuted(shape, order))
    axis = order.index(node.attributes.get_int("axis", 0) % len(shape))
    edit.nodes[-1].attributes["axis"] = ir.AttrInt64("axis", axis)
    edit.tables.in_dpu_layout.add(result)
    return transpose(edit, result, inverse_order(order))


def left_by_dpu(edit: Edit, value: ir.Value) -> bool:
    """Tells whether the value is the DPU's, or was computed on the CPU in the same layout."""
    return on_dpu(value) or value in edit.tables.in_dpu_layout


RULES = (sink_transpose, sink_through_batch_norm, sink_through_concat)
