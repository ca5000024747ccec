"""These rules cancel, merge or lower the reshapes and transposes that are left once the operators are lowered."""

import math

import numpy as np
import onnx_ir as ir

from vaikit.constraints.sampling import MAX_SELECTED_CHANNELS
from vaikit.ir import ops
from vaikit.ir.matching import VIEWS, is_op, made_by, operand, readers_beyond
from vaikit.ir.nodes import dpu_op, known_shape
from vaikit.transforms.building.images import select_channels
from vaikit.transforms.building.layout import Layout, Run, permuted
from vaikit.transforms.building.views import View, is_fix_point, is_view, materialize, on_dpu, rearrange, view_of
from vaikit.transforms.driver import Edit, rule
from vaikit.transforms.sinking import left_by_dpu


def _feeds_dpu(value: ir.Value) -> bool:
    return any(is_op(user, ops.DpuOp) for user in readers_beyond(value, is_fix_point))


def _chain_end(node: ir.Node, edit: Edit) -> View | None:
    """Returns what the node's output is a view of, if something other than a view reads it."""
    value = node.outputs[0]
    if node in edit.tables.finished or not is_view(node):
        return None
    if not value.is_graph_output() and all(is_view(user) for user in value.consumers()):
        return None
    return view_of(value)


@rule(*VIEWS)
def cancel_transposes(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Reshapes and transposes that undo each other are removed."""
    view, value = _chain_end(node, edit), node.outputs[0]
    if view is None or not view.layout.is_plain or known_shape(view.source) != known_shape(value):
        return None
    needs_copy = value.is_graph_output() and (view.source.is_graph_output() or view.source.producer() is None)
    return None if needs_copy and node.op_type == "Identity" else view.source


@rule(*VIEWS)
def rearrange_on_dpu(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A reshape beside DPU operators becomes a Reshape. A transpose or channel shuffle between them stays too."""
    view, value = _chain_end(node, edit), node.outputs[0]
    if view is None or value.dtype != ir.DataType.FLOAT:
        return None
    before, after = known_shape(view.source), known_shape(value)
    if min(len(before), len(after)) < 2 or before[0] != after[0] or (view.layout.is_plain and before == after):
        return None
    axes = view.layout.by_axis((after[0], math.prod(after[1:])))
    if axes is None or axes[0] not in ([], [Run(after[0], math.prod(after[1:]))]):
        return None
    from_dpu, to_dpu = on_dpu(view.source) or is_view(view.source.producer()), _feeds_dpu(value)
    layout = Layout.of(axes[1])
    if layout.is_plain:
        worthwhile = from_dpu or to_dpu
    else:
        # At the model's edge, only what moves whole pixels: the CPU is quicker at a change from NHWC to NCHW.
        at_edge = (from_dpu and value.is_graph_output()) or (to_dpu and view.source.is_graph_input())
        worthwhile = (from_dpu and to_dpu) or (at_edge and layout.runs[-1].stride == 1)
    if not worthwhile:
        return None
    return _reshape(edit, _permute(edit, view.source, layout, after[-1]), after[1:])


@rule(*VIEWS)
def merge_transposes(node: ir.Node, edit: Edit) -> ir.Value | None:
    """The reshapes and transposes at the edge of a DPU subgraph become as few as can be."""
    view, value = _chain_end(node, edit), node.outputs[0]
    if view is None or not (_feeds_dpu(value) or left_by_dpu(edit, view.source)):
        return None
    if view.layout.is_plain and known_shape(view.source) == known_shape(value):
        return None
    shape = known_shape(value)
    shared, key = edit.tables.shared_views, (view.source, view.layout, shape)
    if key in shared and shared[key].uses() and not value.is_graph_output():
        return shared[key]
    # The source's rounding must be next to the DPU operator that is to absorb it.
    rounding = view.source.producer()
    if rounding is not None and is_fix_point(rounding) and not on_dpu(view.source) and _feeds_dpu(value):
        result = edit.copy(rounding, [rearrange(edit, operand(rounding), view.layout, shape)], shape)
    else:
        result = materialize(edit, view.source, view.layout, shape)
    edit.tables.finished.update(edit.nodes)
    shared[key] = result
    return result


def _reshape(edit: Edit, value: ir.Value, shape: ops.Shape) -> ir.Value:
    """Readers of one tensor share its reshape, so that it crosses to the DPU once."""
    if producer := made_by(value, ops.Reshape):
        value = operand(producer)
    if known_shape(value)[1:] == shape:
        return value
    op = ops.Reshape(shape)
    return next((user.outputs[0] for user in value.consumers() if dpu_op(user) == op), None) or edit.dpu(op, value)


def _permute(edit: Edit, value: ir.Value, layout: Layout, final_channels: int) -> ir.Value:
    """Builds any layout of one call's elements. Where channels change order, a 1x1 Conv saves moving single bytes."""
    if layout.is_plain:
        return value
    size, channels = math.prod(known_shape(value)[1:]), known_shape(value)[-1]
    if layout.runs[-1].stride > 1:
        if (split := _channel_order_first(layout, size, channels)) is not None:
            within, rest = split
            return _permute(edit, _reorder_channels(edit, value, within, channels), rest, final_channels)
        if (split := _channel_order_first(layout.inverse(), size, final_channels)) is not None:
            within, rest = split
            moved = _permute(edit, value, rest.inverse(), final_channels)
            return _reorder_channels(edit, moved, within.inverse(), final_channels)
    sizes, order = layout.as_transpose()
    # Swapping the two middle axes of four is what depth-to-space and its inverse do, in one pass.
    if order == (0, 2, 1, 3):
        rows, first, second, rest_size = sizes
        if rest_size % second == 0 and second <= first:
            return edit.dpu(ops.DepthToSpace(second), _reshape(edit, value, (rows, first, second * rest_size)))
        if rest_size % first == 0:
            image = _reshape(edit, value, (rows * first, second * first, rest_size // first))
            return edit.dpu(ops.SpaceToDepth(first), image)
    return _swap_into_order(edit, value, sizes, order)


def _channel_order_first(layout: Layout, size: int, channels: int) -> tuple[Layout, Layout] | None:
    """Splits the layout into a reordering within each pixel, then a rest that keeps the last channels together."""
    axes = layout.inverse().by_axis((size // channels, channels))
    if axes is None or channels > MAX_SELECTED_CHANNELS or all(run.stride > 1 for run in axes[1]):
        return None
    ordered = sorted(axes[1], key=lambda run: -run.stride)
    within = Layout.transposing([run.size for run in axes[1]], [axes[1].index(run) for run in ordered])
    return within, Layout.of(axes[0] + ordered).inverse()


def _reorder_channels(edit: Edit, value: ir.Value, within: Layout, channels: int) -> ir.Value:
    shape = known_shape(value)[1:]
    if len(shape) != 3 or shape[2] != channels:
        value = _reshape(edit, value, (math.prod(shape) // channels, 1, channels))
    return select_channels(edit, value, within.read(np.arange(channels), [channels]))


def _swap_into_order(edit: Edit, value: ir.Value, sizes: ops.Shape, order: ops.Shape) -> ir.Value:
    """Each swap brings one axis to the front, so those that must move are taken from the last to the first."""
    current = list(range(len(sizes)))
    staying = next(start for start in range(len(order)) if list(order[start:]) == sorted(order[start:]))
    for axis in reversed(order[:staying]):
        index = current.index(axis)
        outer, inner = (math.prod(permuted(sizes, part)) for part in (current[:index], current[index + 1 :]))
        if index:
            value = edit.dpu(ops.SwapRowsAndColumns(), _reshape(edit, value, (outer, sizes[axis], inner)))
        current.insert(0, current.pop(index))
    return value


RULES = (cancel_transposes, rearrange_on_dpu, merge_transposes)
