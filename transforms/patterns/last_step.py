"""A decoder with no cache often projects its whole, growing prefix onto the vocabulary, and then uses the last step."""

from dataclasses import dataclass

import onnx_ir as ir

from vaikit.constraints.fallbacks import is_reserved
from vaikit.ir.matching import is_op, made_by, operand, parameter, sole_producer
from vaikit.ir.nodes import sizes_or, static_shape
from vaikit.transforms.driver import Edit, rule


@dataclass(frozen=True)
class StepProjection:
    """The nodes of `selection` take one step from the product of `sequence`, which has an open length, and weights."""

    sequence: ir.Value
    product: ir.Node
    bias: ir.Node | None
    selection: tuple[ir.Node, ...]


def step_projection(last: ir.Node) -> StepProjection | None:
    """Matches [:, i] of a Dense layer on [batch, length, features]. TensorFlow flattens the first two around it."""
    selection = _selection(last)
    if not selection or static_shape(last.outputs[0]) is None:
        return None
    value = operand(selection[0])
    bias = _made_by(value, "Add")
    if bias is not None and ((shift := parameter(bias, 1)) is None or shift.ndim != 1):
        return None
    value = operand(bias) if bias else value
    unflatten = _made_by(value, "Reshape")
    product = _made_by(operand(unflatten) if unflatten else value, "MatMul")
    if product is None or (weights := parameter(product, 1)) is None or weights.ndim != 2:
        return None
    flatten = made_by(operand(product), "Reshape") if unflatten else None
    sequence = operand(flatten) if flatten else operand(product)
    if [_sizes(sequence), _sizes(value)] != [[*_sizes(last.outputs[0])[:1], None, size] for size in weights.shape]:
        return None
    return StepProjection(sequence, product, bias, selection)


def _selection(last: ir.Node) -> tuple[ir.Node, ...]:
    """Returns the nodes that take one index on axis 1 and drop that axis."""
    setting = parameter(last, 1) if is_op(last, "Gather", "Squeeze") and not is_reserved(last) else None
    if setting is None:
        return ()
    if is_op(last, "Gather"):
        return (last,) if setting.ndim == 0 and last.attributes.get_int("axis", 0) == 1 else ()
    cut = _made_by(operand(last), "Slice")
    axes = None if cut is None else parameter(cut, 3)
    return (cut, last) if cut and axes is not None and setting.tolist() == axes.tolist() == [1] else ()


def _made_by(value: ir.Value, op_type: str) -> ir.Node | None:
    node = sole_producer(value)
    return node if is_op(node, op_type) and not is_reserved(node) else None


def _sizes(value: ir.Value) -> list[int | None]:
    return sizes_or(value, None)


@rule("Gather", "Squeeze")
def select_before_projecting(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Where one step of a sequence of open length is kept after a Dense layer, the layer computes only that step."""
    found = step_projection(node)
    if found is None:
        return None
    value, (batch, _, features) = found.sequence, _sizes(found.sequence)
    for step in found.selection:
        shape = (batch, features) if step is node else (batch, None, features)
        value = edit.copy(step, [value, *step.inputs[1:]], shape)
    edit.named_after = found.product
    for step in filter(None, (found.product, found.bias)):
        value = edit.copy(step, [value, step.inputs[1]], node.outputs[0].shape)
    return value


RULES = (select_before_projecting,)
