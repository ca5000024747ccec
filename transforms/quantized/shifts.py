"""Bridges pinned positions that lie farther apart than an operator can shift, with copies that change no value."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.metadata import layers_of, placed_position, position_of, set_layers, set_position
from vaikit.ir.nodes import computed_inputs, dpu_node, dpu_op, known_shape
from vaikit.ir.shift_limits import EITHER_WAY, FARTHEST
from vaikit.transforms.building.images import weight_layer

_FARTHEST_SHIFT = EITHER_WAY[1]


def nearest_possible(value: ir.Value, position: int) -> int:
    """The DPU's ReLU6 and hard sigmoid have the right upper bound only at some positions."""
    op = dpu_op(value.producer())
    if isinstance(op, ops.HardSigmoid):
        return min(max(position, ops.HARD_SIGMOID_POSITIONS[0]), ops.HARD_SIGMOID_POSITIONS[-1])
    return max(position, ops.RELU6_POSITION) if op and op.fused_activation == "relu6" else position


def copy_at(source: ir.Value, position: int, before: ir.Node) -> ir.Value:
    """Returns a pinned value at another position, made just before a node and in that node's layers."""

    def add(op: ops.DpuOp, value: ir.Value, new_position: int) -> ir.Value:
        assert before.graph is not None
        node = dpu_node(op, [value], name=f"{before.name}/{type(op).__name__}")
        node.outputs[0].name = node.name
        set_layers(node, layers_of(before))
        set_position(node.outputs[0], new_position)
        before.graph.insert_before(before, node)
        return node.outputs[0]

    shape, reached = known_shape(source), placed_position(source)
    image = source if len(shape) == 4 else add(ops.Reshape((1, 1, math.prod(shape[1:]))), source, reached)
    while abs(position - reached) > _FARTHEST_SHIFT:
        reached += _FARTHEST_SHIFT if position > reached else -_FARTHEST_SHIFT
        image = add(ops.Identity(), image, reached)
    image = add(ops.Identity(), image, position)
    return image if len(shape) == 4 else add(ops.Reshape(shape[1:]), image, position)


def bridge_shifts(graph: ir.Graph) -> None:
    """The quantizer is free to place constants, so only the shifts between computed tensors need this."""
    for node in list(graph):
        op, pin = dpu_op(node), position_of(node.outputs[0])
        given = [position for value in computed_inputs(node) if (position := position_of(value)) is not None]
        if op is None or pin is None or len(given) < len(computed_inputs(node)) or isinstance(op, ops.Reshape):
            continue
        if isinstance(op, ops.Convolution):
            # The sums cannot be shifted left, and finer weights would be clipped.
            peak = float(np.abs(weight_layer(node).weights).max())
            finest = given[0] + math.floor(math.log2(128 / peak)) if peak else pin
            _compute_at(node, nearest_possible(node.outputs[0], min(pin, finest)))
        elif all(value is not None and value.const_value is None for value in node.inputs):
            positions = _bring_inputs_near(node, op, min(given))
            limits = [replace(limit, if_coarsest=None) for limit in op.shift_limits(len(positions))]
            if any(limit.violation(positions, pin) for limit in limits):
                nearest_first = sorted(range(-FARTHEST, FARTHEST + 1), key=lambda position: abs(position - pin))
                legal = (each for each in nearest_first if not any(lim.violation(positions, each) for lim in limits))
                _compute_at(node, next(legal, pin))


def _bring_inputs_near(node: ir.Node, op: ops.DpuOp, coarsest: int) -> list[int]:
    """Copies the inputs that are too fine or too coarse for the operator, and returns the inputs' positions."""
    low, high = (0, _FARTHEST_SHIFT) if isinstance(op, ops.HardSigmoid) else (-FARTHEST, FARTHEST)
    high = coarsest + _FARTHEST_SHIFT if isinstance(op, ops.Add | ops.Concat) else high
    positions = []
    for index, value in enumerate(node.inputs):
        assert value is not None
        positions.append(min(max(position_of(value) or 0, low), high))
        if positions[-1] != position_of(value):
            node.replace_input_with(index, copy_at(value, positions[-1], node))
    return positions


def _compute_at(node: ir.Node, position: int) -> None:
    """Has the node write its result at this position, and copies that to the pinned one."""
    result, op = node.outputs[0], dpu_op(node)
    pin = position_of(result)
    if position == pin:
        return
    assert op is not None and pin is not None and node.graph is not None
    twin = dpu_node(op, [value for value in node.inputs if value is not None], node.name)
    twin.metadata_props.update(node.metadata_props)
    twin.outputs[0].name = f"{node.name}/unshifted"
    set_position(twin.outputs[0], position)
    node.graph.insert_before(node, twin)
    copy = copy_at(twin.outputs[0], pin, node)
    copy.name = result.name
    result.replace_all_uses_with(copy, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)
