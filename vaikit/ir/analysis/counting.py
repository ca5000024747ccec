"""Counts the iterations of a loop such as `while i < 12`, by running only the nodes that decide when it ends."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from vaikit.ir.analysis.evaluate import is_pure
from vaikit.ir.analysis.facts import SHAPE_LIKE_SIZE, Fact
from vaikit.ir.export import export_nodes
from vaikit.ir.nodes import bodies_of, constant_value
from vaikit.ir.sessions import plain_session

_MOST_ITERATIONS = 2**14

Facts = Callable[[ir.Value | None], Fact]


def counted_trips(loop: ir.Node, facts: Facts) -> int | None:
    """Counts the trips of a loop that is known to start.

    Returns None if its end depends on the data, or is too far off.
    """
    (body,) = bodies_of(loop)
    limit = np.array(_MOST_ITERATIONS) if loop.inputs[0] is None else facts(loop.inputs[0]).constant
    # The condition is the first of the values that are carried.
    following = dict(zip(body.inputs[1:], body.outputs, strict=False))
    starts = [np.array(0), np.array(True), *(facts(value).constant for value in loop.inputs[2:])]
    firsts = dict(zip(body.inputs, starts, strict=False))
    deciding = _deciding_values(body, following, firsts, facts)
    if limit is None or deciding is None:
        return None

    carried = [value for value in body.inputs[1:] if value in deciding or value is body.inputs[1]]
    state = {value: firsts[value] for value in (body.inputs[0], *carried)}
    try:
        step = _step(body, list(state), [following[value] for value in carried], deciding, facts)
        for done in range(1, min(int(limit.item()), _MOST_ITERATIONS) + 1):
            results = step(list(state.values()))
            if not results[0].all() or (loop.inputs[0] is not None and done == limit):
                return done
            state = dict(zip(state, [np.array(done), *results], strict=True))
    except Exception:  # onnxruntime's errors have no common base. They are left for run time to report.
        return None
    return None


def _deciding_values(
    body: ir.Graph, following: Mapping[ir.Value, ir.Value], firsts: Mapping[ir.Value, np.ndarray | None], facts: Facts
) -> set[ir.Value] | None:
    """Returns all that the condition depends on, if that is small and follows from constants alone."""
    found, pending = set(), [body.outputs[0]]
    while pending:
        value = pending.pop()
        if value in found:
            continue
        found.add(value)
        fact, node = facts(value), value.producer()
        if fact.size is None or fact.size > SHAPE_LIKE_SIZE:
            return None
        if fact.constant is not None:
            continue
        if firsts.get(value) is not None:
            pending += [following[value]] if value in following else []
        elif node is not None and node.graph is body and is_pure(node):
            pending += filter(None, node.inputs)
        else:
            return None
    return found


def _step(
    body: ir.Graph, inputs: list[ir.Value], outputs: list[ir.Value], deciding: set[ir.Value], facts: Facts
) -> Callable[[list], list[np.ndarray]]:
    """Compiles one iteration of the deciding nodes. They are copied, since the analysis must change nothing."""
    twins = {value: ir.Value(name=f"in{index}", type=facts(value).type) for index, value in enumerate(inputs)}
    fed = list(twins.values())
    twins |= {value: constant_value(array) for value in deciding if (array := facts(value).constant) is not None}
    nodes = []
    for node in body:
        if any(value in deciding and value not in twins for value in node.outputs):
            read = [value and twins[value] for value in node.inputs]
            nodes.append(ir.Node("", node.op_type, read, node.attributes.values(), num_outputs=len(node.outputs)))
            twins.update(zip(node.outputs, nodes[-1].outputs, strict=True))
    results = [ir.Value(name=f"out{index}") for index in range(len(outputs))]
    nodes += [ir.node("Identity", [twins[old]], outputs=[new]) for old, new in zip(outputs, results, strict=True)]
    session = plain_session(export_nodes(nodes, fed, results))
    return lambda arrays: session.run(None, {value.name: array for value, array in zip(fed, arrays, strict=True)})
