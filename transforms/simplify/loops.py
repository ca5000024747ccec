"""Takes out of loops what does not change from one iteration to the next."""

import onnx_ir as ir

from vaikit.ir.analysis.evaluate import is_pure
from vaikit.ir.analysis.shapes import ShapeAnalysis
from vaikit.ir.matching import carried_values, is_op, original_of
from vaikit.ir.nodes import bodies_of, remove_node, values_read

# These can fail on the content of their later inputs, so they must not run for a loop that never does.
_MAY_FAIL = frozenset({"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "TopK", "Div", "Mod"})


def redirect(old: ir.Value, new: ir.Value) -> None:
    """Makes the users of `old` read `new`. A graph's output gets a copy of `new` under the old name."""
    for user, index in old.uses():
        user.replace_input_with(index, new)
    graph = old.graph
    if graph is None or not old.is_graph_output():
        return
    copy = ir.node("Identity", [new], outputs=[ir.Value(name=old.name, type=old.type, shape=old.shape)])
    copy.outputs[0].metadata_props.update(old.metadata_props)
    producer = old.producer()
    if producer is not None:
        copy.name = producer.name
        copy.metadata_props.update(producer.metadata_props)
    graph.append(copy)
    for index, output in enumerate(list(graph.outputs)):
        if output is old:
            graph.outputs[index] = copy.outputs[0]


def uncarry_invariants(graph: ir.Graph) -> None:
    """TensorFlow carries every tensor that a loop reads. Those that pass unchanged become captured values."""
    for node in list(graph):
        for body in bodies_of(node):
            uncarry_invariants(body)
        if is_op(node, "Loop"):
            _uncarry(graph, node)


def _uncarry(graph: ir.Graph, loop: ir.Node) -> None:
    (body,) = bodies_of(loop)
    fixed = {
        index: start
        for index, (start, taken, given) in enumerate(carried_values(loop))
        if start is not None and original_of(given) in (taken, original_of(start))
    }
    if not fixed:
        return
    for index, start in reversed(fixed.items()):
        body.outputs.pop(1 + index)
        redirect(body.inputs[2 + index], start)
        body.inputs.pop(2 + index)
        redirect(loop.outputs[index], start)
    kept = [value for index, value in enumerate(loop.outputs) if index not in fixed]
    inputs = [value for index, value in enumerate(loop.inputs) if index - 2 not in fixed]
    shorter = ir.Node("", "Loop", inputs, loop.attributes.values(), num_outputs=len(kept), name=loop.name)
    shorter.metadata_props.update(loop.metadata_props)
    graph.insert_before(loop, shorter)
    for old, new in zip(kept, shorter.outputs, strict=True):
        new.name, new.type, new.shape = old.name, old.type, old.shape
        new.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    loop.attributes.clear()  # The body lives on.
    remove_node(loop)


def hoist_invariants(loop: ir.Node, facts: ShapeAnalysis) -> list[ir.Node]:
    """Moves the body's nodes that read only outer values to just before the loop, and gives them."""
    assert loop.graph is not None
    (body,) = bodies_of(loop)
    certain = facts.runs_at_least_once(loop)
    varying = set(body.inputs)
    hoisted = []
    for node in list(body):
        is_invariant = is_pure(node) and varying.isdisjoint(values_read(node))
        if not is_invariant or node.op_type == "Identity" or (not certain and _may_fail(node, facts)):
            varying.update(node.outputs)
            continue
        for value in node.outputs:
            redirect(value, value)  # An output of the body must be made there.
        body.remove(node)
        loop.graph.insert_before(loop, node)
        hoisted.append(node)
    return hoisted


def _may_fail(node: ir.Node, facts: ShapeAnalysis) -> bool:
    if node.op_type not in _MAY_FAIL:
        return False
    setting = facts[node.inputs[1]]
    if setting.dtype is not None and setting.dtype.is_floating_point():
        return False
    return setting.constant is None or facts[node.inputs[0]].size is None
