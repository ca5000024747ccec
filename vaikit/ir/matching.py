"""Analyses, constraints and rewrites match patterns with these: what a node is, what it reads, and what is near it."""

from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from vaikit.ir.nodes import DOMAIN, FIX_POINT, constant_of
from vaikit.ir.ops import OPS_BY_NAME, DpuOp

# A standard operator's name, or a class of DPU operators.
OpKind = str | type[DpuOp]

VIEWS = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity")


def is_op(node: ir.Node | None, *kinds: OpKind) -> bool:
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


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """Returns an input that the operator requires."""
    value = node.inputs[index]
    if value is None:
        raise ValueError(f"{node.name} lacks input {index}")
    return value


def parameter(node: ir.Node, index: int) -> np.ndarray | None:
    """Returns an optional constant input. An empty one counts as absent."""
    array = constant_of(node.inputs[index]) if index < len(node.inputs) else None
    return array if array is not None and array.size else None


def constant_operand(node: ir.Node) -> np.ndarray | None:
    return next((array for value in node.inputs if (array := constant_of(value)) is not None), None)


def sole_producer(value: ir.Value) -> ir.Node | None:
    """Returns the value's producer, if it has one reader only, so that the two can merge."""
    return value.producer() if len(value.uses()) == 1 and not value.is_graph_output() else None


def source_behind(value: ir.Value, passes: Callable[[ir.Node], bool]) -> ir.Value:
    """Follows first inputs back through the nodes that `passes` accepts."""
    while (node := value.producer()) is not None and passes(node):
        value = operand(node)
    return value


def readers_beyond(value: ir.Value, passes: Callable[[ir.Node], bool]) -> list[ir.Node]:
    """Returns the nodes that read the value, directly or through the nodes that `passes` accepts."""
    reached = list(value.consumers())
    for node in reached:
        if passes(node):
            reached += [user for output in node.outputs for user in output.consumers() if user not in reached]
    return [node for node in reached if not passes(node)]
