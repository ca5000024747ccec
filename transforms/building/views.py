"""A view is a value seen through the reshapes and transposes that made it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.constraints.fallbacks import is_reserved
from vaikit.ir.matching import VIEWS, is_op, operand, source_behind, transpose_order
from vaikit.ir.nodes import FIX_POINT, known_shape, static_shape
from vaikit.ir.ops import DpuOp, Shape
from vaikit.transforms.building.layout import Layout, permuted
from vaikit.transforms.driver import Edit


@dataclass(frozen=True)
class View:
    source: ir.Value
    layout: Layout


def is_view(node: ir.Node | None) -> bool:
    if not is_op(node, *VIEWS) or is_reserved(node):
        return False
    shapes = (static_shape(node.inputs[0]), static_shape(node.outputs[0]))
    return all(shape is not None and 0 not in shape for shape in shapes)


def view_of(value: ir.Value) -> View:
    """Returns the earliest value of which this one, of static shape, is a rearrangement."""
    chain: list[ir.Node] = []
    while (node := value.producer()) is not None and is_view(node):
        chain.append(node)
        value = operand(node)
    view = View(value, Layout.plain(known_shape(value)))
    for node in reversed(chain):
        if node.op_type == "Transpose":
            shape, order = known_shape(node.inputs[0]), transpose_order(node)
            layout = view.layout.transposed(shape, order)
            view = View(view.source, layout) if layout else View(operand(node), Layout.transposing(shape, order))
    return view


def is_fix_point(node: ir.Node) -> bool:
    return is_op(node, FIX_POINT)


def on_dpu(value: ir.Value) -> bool:
    """Tells whether a DPU operator writes the value, perhaps through FixPoints, which it will absorb."""
    return is_op(source_behind(value, is_fix_point).producer(), DpuOp)


def reshape(edit: Edit, value: ir.Value, shape: Sequence[int]) -> ir.Value:
    if known_shape(value) == tuple(shape):
        return value
    return edit.standard("Reshape", [value, edit.constant(np.array(shape), np.int64)], shape)


def transpose(edit: Edit, value: ir.Value, order: Sequence[int]) -> ir.Value:
    if list(order) == sorted(order):
        return value
    return edit.standard("Transpose", [value], permuted(known_shape(value), order), perm=list(order))


def materialize(edit: Edit, value: ir.Value, layout: Layout, shape: Sequence[int]) -> ir.Value:
    """Builds the value as read in a layout, by as few standard nodes as can be."""
    if layout.is_plain:
        return reshape(edit, value, shape)
    own_shape = known_shape(value)
    if (order := _transpose_giving(own_shape, layout, tuple(shape))) is not None:
        return reshape(edit, transpose(edit, value, order), shape)
    if (memory_order := layout.memory_order(shape)) is not None:
        stored = reshape(edit, value, permuted(shape, memory_order))
        return transpose(edit, stored, [memory_order.index(axis) for axis in range(len(shape))])
    sizes, permutation = layout.as_transpose()
    return reshape(edit, transpose(edit, reshape(edit, value, sizes), permutation), shape)


def _transpose_giving(own_shape: Shape, layout: Layout, shape: Shape) -> list[int] | None:
    """Finds a transpose of the tensor's own axes with this layout. Its axes of size 1 go where `shape` has them."""
    result_order = layout.inverse().memory_order(own_shape)
    if result_order is None:
        return None
    wide = [axis for axis in result_order if own_shape[axis] > 1]
    if len(shape) != len(own_shape) or [size for size in shape if size > 1] != list(permuted(own_shape, wide)):
        return list(result_order)
    narrow = [axis for axis, size in enumerate(own_shape) if size == 1]
    return [(wide if size > 1 else narrow).pop(0) for size in shape]


def rearrange(edit: Edit, value: ir.Value, layout: Layout, shape: Sequence[int]) -> ir.Value:
    """Does what `materialize` does, but from the value's source, so that what cancels is never built."""
    view = view_of(value)
    combined = view.layout.transposed(*layout.as_transpose())
    return materialize(edit, view.source, combined, shape) if combined else materialize(edit, value, layout, shape)


def reshaped(edit: Edit, value: ir.Value, shape: Sequence[int]) -> ir.Value:
    return rearrange(edit, value, Layout.plain(shape), shape)
