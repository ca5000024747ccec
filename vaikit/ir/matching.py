"""Analyses, constraints and rewrites match patterns with these: what a node is, what it reads, and what is near it."""

from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir

from vaikit.ir.nodes import DOMAIN, FIX_POINT, bodies_of, constant_of
from vaikit.ir.ops import OPS_BY_NAME, DpuOp, Shape
from vaikit.ir.traversal import reachable

# A standard operator's name, or a class of DPU operators.
OpKind = str | type[DpuOp]

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
# A view gives each of its input's elements once, perhaps in another order.
VIEWS = (*RESHAPES, "Transpose", "Identity")
# A counter or a truth value keeps its meaning through these.
RESTATING = (*RESHAPES, "Identity", "Cast")
RECURRENT = ("LSTM", "GRU", "RNN")


def is_op(node: ir.Node | None, *kinds: OpKind) -> TypeGuard[ir.Node]:
    if node is None:
        return False
    if node.domain == "" or (node.domain, node.op_type) == (DOMAIN, FIX_POINT):
        return node.op_type in kinds
    op_class = OPS_BY_NAME.get(node.op_type) if node.domain == DOMAIN else None
    return op_class is not None and is_kind(op_class, kinds)


def is_kind(op_class: type[DpuOp], kinds: Iterable[OpKind]) -> bool:
    return any(isinstance(kind, type) and issubclass(op_class, kind) for kind in kinds)


def computed_operands(node: ir.Node) -> list[ir.Value]:
    """Returns the inputs that are not constants, with repeats: x * x has two."""
    return [value for value in node.inputs if value is not None and value.const_value is None]


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """Returns an input that the operator requires."""
    value = node.inputs[index]
    if value is None:
        raise ValueError(f"{node.name} lacks input {index}")
    return value


def parameter(node: ir.Node, index: int) -> np.ndarray | None:
    """Returns an optional constant input. An empty one counts as absent."""
    array = constant_of(optional_operand(node, index))
    return array if array is not None and array.size else None


def constant_operand(node: ir.Node) -> np.ndarray | None:
    return next((array for value in node.inputs if (array := constant_of(value)) is not None), None)


def number_of(value: ir.Value | None) -> float | None:
    """Returns the content of a constant that has one element."""
    array = constant_of(value)
    return array.item() if array is not None and array.size == 1 else None


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def transpose_order(node: ir.Node) -> Shape:
    """A Transpose that states no order reverses the axes."""
    return tuple(node.attributes.get_ints("perm") or reversed(range(len(operand(node).shape or ()))))


def carried_values(loop: ir.Node) -> list[tuple[ir.Value | None, ir.Value, ir.Value]]:
    """Returns, for each value that a Loop carries, its start, what the body takes, and what the body gives."""
    (body,) = bodies_of(loop)
    return list(zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False))


def made_by(value: ir.Value | None, *kinds: OpKind) -> ir.Node | None:
    """Returns the value's producer, if that is one of these operators."""
    node = None if value is None else value.producer()
    return node if is_op(node, *kinds) else None


def only_reader(value: ir.Value) -> ir.Node | None:
    """Returns the one node that needs the value. That node may lie in a body, which captures the value."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def only_local_reader(value: ir.Value) -> ir.Node | None:
    """Returns the `only_reader` unless it lies in a body, where it may run many times or never."""
    reader = only_reader(value)
    return reader if reader is not None and reader.graph is value.graph else None


def sole_producer(value: ir.Value) -> ir.Node | None:
    """Returns the value's producer, if it has one reader only, so that the two can merge."""
    return value.producer() if len(value.uses()) == 1 and not value.is_graph_output() else None


def source_behind(value: ir.Value, passes: Callable[[ir.Node], bool]) -> ir.Value:
    """Follows first inputs back through the nodes that `passes` accepts."""
    while (node := value.producer()) is not None and passes(node):
        value = operand(node)
    return value


def original_of(value: ir.Value) -> ir.Value:
    """Returns the value of which Identity nodes have made this copy."""
    return source_behind(value, lambda node: is_op(node, "Identity") and node.inputs[0] is not None)


def readers_beyond(value: ir.Value, passes: Callable[[ir.Node], bool]) -> list[ir.Node]:
    """Returns the nodes that read the value, directly or through the nodes that `passes` accepts."""
    reached = list(value.consumers())
    for node in reached:
        if passes(node):
            reached += [user for output in node.outputs for user in output.consumers() if user not in reached]
    return [node for node in reached if not passes(node)]


def downstream(graph: ir.Graph, is_start: Callable[[ir.Node], bool]) -> set[ir.Node]:
    """Returns the nodes that `is_start` accepts, and all of this graph's that their results lead to."""
    return reachable(filter(is_start, graph), lambda node: (each for each in node.successors() if each.graph is graph))


def upstream(graph: ir.Graph, is_end: Callable[[ir.Node], bool]) -> set[ir.Node]:
    """Returns the nodes that `is_end` accepts, and all of this graph's that their inputs come from."""
    return reachable(filter(is_end, graph), lambda node: (each for each in node.predecessors() if each.graph is graph))
