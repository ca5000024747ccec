"""Turns the roundings that a quantized source prescribes into pinned positions of the DPU's tensors."""

import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.matching import VIEWS, is_op, made_by, operand
from vaikit.ir.metadata import joined_layers, layers_of, position_of, set_layers, set_position
from vaikit.ir.names import make_names_unique
from vaikit.ir.nodes import (
    FIX_POINT,
    computed_inputs,
    dpu_node,
    dpu_op,
    is_read,
    remove_node,
    replace_value,
    rounding_position,
)
from vaikit.records import Rewrite
from vaikit.transforms.quantized.ranges import infer_positions
from vaikit.transforms.quantized.shifts import bridge_shifts, copy_at, nearest_possible

# Rounding before one of these gives the same as rounding after it.
_COMMUTING = (ops.Movement, ops.MaxPool)


def absorb_fix_points(model: ir.Model) -> list[Rewrite]:
    """This is the last rule. A FixPoint stays only where the CPU has to do its rounding."""
    graph = model.graph
    fix_points = [node for node in graph if is_op(node, FIX_POINT)]
    if not fix_points:
        return []
    layers = joined_layers(fix_points)
    for source in dict.fromkeys(map(operand, fix_points)):
        _compute_once_for_each_rounding(source, graph)
    for node in fix_points:
        _absorb(node)
    _spread_positions(graph)
    infer_positions(graph)
    bridge_shifts(graph)
    make_names_unique(graph)
    return [Rewrite("absorb_fix_points", "The source's own quantization positions are kept.", layers)]


def _compute_once_for_each_rounding(result: ir.Value, graph: ir.Graph) -> None:
    """Equal layers have been merged by now, though the source may round each to a position of its own."""
    maker = result.producer()
    op = dpu_op(maker)
    if maker is None or op is None or isinstance(op, _COMMUTING):
        return
    readers: dict[int, list[tuple[ir.Node, int]]] = {}
    for use in result.uses():
        users = use.node.outputs[0].consumers() if is_op(use.node, ops.Concat) else [use.node]
        if len(users) == 1 and is_op(users[0], FIX_POINT):
            readers.setdefault(rounding_position(users[0]), []).append(use)
    for position, uses in list(readers.items())[1:]:
        twin = dpu_node(op, [value for value in maker.inputs if value is not None], f"{maker.name}/{position}")
        twin.outputs[0].name = twin.name
        set_layers(twin, layers_of(maker))
        graph.insert_after(maker, twin)
        for reader, index in uses:
            reader.replace_input_with(index, twin.outputs[0])


def _absorb(node: ir.Node) -> None:
    source, rounded = operand(node), node.outputs[0]
    position = rounding_position(node)
    if is_op(source.producer(), ops.DpuOp):
        if position_of(source) is None:
            # The DPU writes one tensor. The coarsest of several roundings clips least, and the others copy it.
            _pin_result(source, min(rounding_position(user) for user in source.consumers() if is_op(user, FIX_POINT)))
        must_copy = position_of(source) != position or (source.is_graph_output() and rounded.is_graph_output())
        _replace(node, copy_at(source, position, node) if must_copy else source)
        return
    on_dpu = [use for use in rounded.uses() if is_op(use.node, ops.DpuOp)]
    if not on_dpu:
        return
    if position_of(source) not in (None, position):
        set_position(rounded, position)
        return
    # Whatever enters a DPU subgraph is rounded on the way in.
    set_position(source, position)
    for use in on_dpu:
        use.node.replace_input_with(use.idx, source)
    if not is_read(rounded):
        _inherit_layers(on_dpu[0].node, node)
        remove_node(node)


def _pin_result(result: ir.Value, position: int) -> None:
    """A Reshape cannot rescale, so the position belongs to the tensor before any."""
    chain = [result]
    while node := made_by(chain[-1], ops.Reshape):
        chain.append(operand(node))
    pinned = position_of(chain[-1])
    for value in chain:
        set_position(value, nearest_possible(chain[-1], position) if pinned is None else pinned)


def _replace(node: ir.Node, replacement: ir.Value) -> None:
    replace_value(node.outputs[0], replacement)
    if (producer := replacement.producer()) is not None:
        _inherit_layers(producer, node)
    remove_node(node)


def _inherit_layers(heir: ir.Node, removed: ir.Node) -> None:
    set_layers(heir, (*layers_of(heir), *layers_of(removed)))


def _spread_positions(graph: ir.Graph) -> None:
    """Quantizers leave no mark around operators that only move values. They take their neighbours' positions."""
    commuting = [node for node in graph if is_op(node, *_COMMUTING, *VIEWS)]
    for node in commuting:
        _spread([position_of(value) for value in computed_inputs(node)], node.outputs[0])
    for node in reversed(commuting):
        for value in computed_inputs(node):
            users = value.consumers()
            if not value.is_graph_output() and all(is_op(user, *_COMMUTING, *VIEWS) for user in users):
                _spread([position_of(user.outputs[0]) for user in users], value)


def _spread(neighbours: list[int | None], value: ir.Value) -> None:
    position = neighbours[0] if len(set(neighbours)) == 1 else None
    if position is not None and position_of(value) is None and value.dtype == ir.DataType.FLOAT:
        set_position(value, position)
