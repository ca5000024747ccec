"""The editor adds CPU nodes in the middle of a graph, and marks say at which positions they meet the DPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.constraints.fallbacks import Fallback, is_mere_view, set_fallback
from vaikit.ir import ops
from vaikit.ir.builder import GraphBuilder
from vaikit.ir.matching import VIEWS, is_op, made_by, operand, source_behind
from vaikit.ir.metadata import is_on_dpu, joined_layers, set_layers, set_position
from vaikit.ir.nodes import all_values, computed_inputs, static_shape

Seen = Mapping[ir.Value, np.ndarray]
"""These are values as one run of the float model gave them."""

LARGEST = 127
"""A value that is scaled for the DPU has position 0, so that this is the top of its range."""

# Lowering makes new values, so the positions wait on the CPU nodes beside them, which it leaves alone.
_GIVES = "vaikit.gives_position"
_TAKES = "vaikit.takes_position"
_SCALED = "vaikit.scaled_layer"


class Editor(GraphBuilder):
    """The editor inserts nodes before an anchor. They stay on the CPU, unless they are `released`."""

    folds_shape_arithmetic = False

    def __init__(self, model: ir.Model) -> None:
        named: list[ir.Node | ir.Value] = [*model.graph.all_nodes(), *all_values(model.graph)]
        super().__init__(item.name or "" for item in named)
        self.main = model.graph
        self._anchor: ir.Node | None = None

    def before(self, anchor: ir.Node, doing: Sequence[ir.Node] = ()) -> None:
        """New nodes go before the anchor, and take the layers of the nodes whose work they are `doing`, or its own."""
        self._anchor = anchor
        self.layers = joined_layers(doing or [anchor])

    def add(self, node: ir.Node) -> ir.Node:
        assert self._anchor is not None and self._anchor.graph is not None
        self.name(node)
        set_layers(node, self.layers)
        set_fallback(node, None if is_op(node, *VIEWS, ops.DpuOp) else Fallback.SCALING)
        self._anchor.graph.insert_before(self._anchor, node)
        return node

    def released(self, op_type: str, *inputs: Any, standing_for: ir.Node | None = None, **attributes: Any) -> ir.Value:
        """Adds a node for the partitioner to place. It may be `standing_for` a layer, as its scaled form."""
        node = maker(self.op(op_type, *inputs, **attributes))
        set_fallback(node, None)
        if standing_for is not None:
            node.metadata_props[_SCALED] = standing_for.name or ""
        return node.outputs[0]

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        new.name, old.name = old.name, new.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def hand_on(self, x: ir.Value, position: int) -> ir.Value:
        """Passes what the DPU wrote to where it reads it again, as the same int8."""
        node = maker(taking(self.op("Identity", x), position))
        node.metadata_props[_GIVES] = str(position)
        set_fallback(node, Fallback.SCALING)
        return node.outputs[0]

    def shaped(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        """Reshapes the value, unless it has that shape."""
        return x if static_shape(x) == tuple(shape) else self.reshape(x, shape)

    def shifted(self, x: ir.Value, offset: np.ndarray) -> ir.Value:
        return self.op("Add", x, offset) if offset.any() else x


def maker(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def is_scaling(node: ir.Node) -> bool:
    """Tells whether the node scales a value for the DPU, by constants that were fitted to data."""
    return _GIVES in node.metadata_props and not is_op(node, "Concat")


def is_scaled(value: ir.Value) -> bool:
    """Tells whether the value is a scaled one, or the two parts of a scaled one that a wide input joins."""
    producer = source_behind(value, _is_view).producer()
    if is_op(producer, "Concat") and given_position(producer) is not None:
        high = made_by(operand(producer), "Round")
        return high is not None and is_scaled(operand(high))
    return producer is not None and is_scaling(producer)


def _is_view(node: ir.Node) -> bool:
    return is_mere_view(node) or is_op(node, ops.Reshape, ops.SwapRowsAndColumns)


def scaled_layer_of(node: ir.Node) -> str | None:
    return node.metadata_props.get(_SCALED)


def given_position(node: ir.Node) -> int | None:
    return int(node.metadata_props[_GIVES]) if _GIVES in node.metadata_props else None


def giving(value: ir.Value, position: int = 0) -> ir.Value:
    """Notes that the DPU is to read this value, which a CPU node makes, at that position."""
    maker(source_behind(value, _is_view)).metadata_props[_GIVES] = str(position)
    return value


def taking(value: ir.Value, position: int = 0) -> ir.Value:
    """Notes that the CPU node which makes this value is to get what it reads from the DPU at that position."""
    maker(value).metadata_props[_TAKES] = str(position)
    return value


def marked_positions(graph: ir.Graph) -> dict[ir.Value, int]:
    """Returns the positions that the marks give to the DPU's inputs and outputs in a partitioned graph."""
    positions = {}
    for node in graph.all_nodes():
        for value in computed_inputs(node) if _TAKES in node.metadata_props else ():
            made = source_behind(value, _is_view)
            if is_on_dpu(made.producer()):
                positions[made] = int(node.metadata_props[_TAKES])
        for value in computed_inputs(node) if is_on_dpu(node) else ():
            producer = source_behind(value, lambda each: _is_view(each) and not is_on_dpu(each)).producer()
            if producer is not None and (position := given_position(producer)) is not None:
                positions[value] = position
    return positions


def pin_positions(model: ir.Model) -> None:
    """Sets the marked positions, which the quantizer then keeps."""
    for value, position in marked_positions(model.graph).items():
        set_position(value, position)
