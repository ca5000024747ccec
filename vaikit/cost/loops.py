"""This module finds how often a loop's body runs, from the graph alone."""

import math

import onnx_ir as ir

from vaikit.ir.matching import RESTATING, carried_values, is_op, made_by, number_of, operand, source_behind
from vaikit.ir.nodes import bodies_of

# Exporters write "no limit" as the largest integer.
_NO_BOUND = 10**7


def iterations(loop: ir.Node) -> int | None:
    """Returns the most iterations that a Loop or a Scan makes, or None where only the data decides."""
    if is_op(loop, "Scan"):
        return _size(loop.inputs[-1], (loop.attributes.get_ints("scan_input_axes") or [0])[-1])
    if not is_op(loop, "Loop"):
        return None
    stacked = [_size(value, 0) for value in loop.outputs[len(loop.inputs) - 2 :]]
    bounds = [_number(loop.inputs[0]), *stacked, *_counter_bounds(loop, bodies_of(loop)[0].outputs[0])]
    return min((max(int(bound), 0) for bound in bounds if bound is not None and bound < _NO_BOUND), default=None)


def runs_of_nodes(graph: ir.Graph, runs: float = 1) -> dict[ir.Node, float]:
    """Returns how often each node, in bodies too, runs. A loop with no bound counts once, and each branch half."""
    found = dict.fromkeys(graph, runs)
    for node in graph:
        for body in (bodies := bodies_of(node)):
            found |= runs_of_nodes(body, runs * (iterations(node) or 1) / len(bodies))
    return found


def _counter_bounds(loop: ir.Node, condition: ir.Value) -> list[float]:
    """A while loop states its bound in its condition, as `counter < limit`, perhaps beside other tests."""
    test = _plain(condition).producer()
    if is_op(test, "And"):
        return [bound for side in (0, 1) for bound in _counter_bounds(loop, operand(test, side))]
    if not is_op(test, "Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
        return []
    side = int(is_op(test, "Greater", "GreaterOrEqual"))
    limit = _number(test.inputs[1 - side])
    if limit is None:
        return []
    start, step = _progression(loop, _plain(operand(test, side)))
    return [math.ceil((limit + is_op(test, "LessOrEqual", "GreaterOrEqual") - start) / step)] if step > 0 else []


def _progression(loop: ir.Node, counter: ir.Value) -> tuple[float, float]:
    """Returns the counter's value before the first iteration, and its step. The step is 0 if it is no counter."""
    body, node = bodies_of(loop)[0], counter.producer()
    if is_op(node, "Slice", "Gather") and made_by(_plain(operand(node)), "Shape"):
        return 0, 1  # A decoder often tests the length of its tokens, which grows by one.
    if not is_op(node, "Add") or (step := _number(node.inputs[1])) is None:
        return 0, 0
    if (before := _plain(operand(node))) is body.inputs[0]:
        return step - 1, 1
    for start, given, result in carried_values(loop):
        if given is before and _plain(result) is counter and (first := _number(start)) is not None:
            return first, step
    return 0, 0


def _plain(value: ir.Value) -> ir.Value:
    return source_behind(value, lambda node: is_op(node, *RESTATING))


def _number(value: ir.Value | None) -> float | None:
    number = number_of(value)
    return number if number is not None and math.isfinite(number) else None


def _size(value: ir.Value | None, axis: int) -> int | None:
    size = value.shape[axis] if value is not None and value.shape else None
    return size if isinstance(size, int) else None
