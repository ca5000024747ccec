"""Recognizes a loop over the samples of a batch, as `tf.map_fn` writes it for a detector's suppression.

Iteration i of such a loop reads only row i of the batched tensors, and writes only row i of its results. Whatever it
computes in between, its samples stay apart.
"""

from collections.abc import Callable, Collection

import onnx_ir as ir

from vaikit.ir.analysis.axes import Dependence
from vaikit.ir.matching import RESTATING, carried_values, made_by, number_of
from vaikit.ir.nodes import bodies_of, values_read


def outputs_by_sample(loop: ir.Node, outer: Dependence) -> set[int]:
    """Returns the places of the loop's outputs whose row i depends on sample i alone."""
    (body,) = bodies_of(loop)
    carried = carried_values(loop)
    counters = {old: new for first, old, new in carried if number_of(first) == 0 and _is_successor(new, old)}
    starts = number_of(loop.inputs[1]) == 1 or _is_below_batch(loop.inputs[1], lambda x: number_of(x) == 0, outer)
    goes_on = _is_below_batch(body.outputs[0], lambda x: x in counters.values(), outer)
    if loop.inputs[0] is not None or not starts or not goes_on:
        return set()

    numbers: set[ir.Value | None] = set(counters)
    own: set[ir.Value | None] = set()  # These depend on the current sample at most.

    def is_own(value: ir.Value | None) -> bool:
        return value is None or value in own or (value.graph is not body and outer.is_shared(value))

    for node in body:
        source = node.inputs[0] if node.inputs else None
        if node.op_type in RESTATING and source in numbers and all(map(is_own, node.inputs[1:])):
            numbers.update(node.outputs)
        elif _reads_row(node, numbers, outer) or all(map(is_own, values_read(node))):
            own.update(node.outputs)

    found = set()
    for place, (first, old, new) in enumerate(carried):
        write = made_by(new, "ScatterND")
        if write is not None and first is not None and outer.has_rows(first):
            target, index, row = write.inputs
            if target is old and index in numbers and is_own(row):
                found.add(place)
    return found


def _reads_row(node: ir.Node, numbers: Collection[ir.Value | None], outer: Dependence) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 0 or node.inputs[1] not in numbers:
        return False
    table = node.inputs[0]
    return table is not None and table.graph is not node.graph and outer.has_rows(table)


def _is_successor(new: ir.Value, old: ir.Value) -> bool:
    step = made_by(new, "Add")
    return step is not None and step.inputs[0] is old and number_of(step.inputs[1]) == 1


def _is_below_batch(test: ir.Value | None, is_counter: Callable[[ir.Value | None], bool], outer: Dependence) -> bool:
    """Tells whether the test is `counter < batch size`. TensorFlow joins two of those, for two counters."""
    node = made_by(test, "And", "Less")
    if node is None:
        return False
    left, right = node.inputs
    if node.op_type == "And":
        return _is_below_batch(left, is_counter, outer) and _is_below_batch(right, is_counter, outer)
    return is_counter(left) and right is not None and outer.is_batch_size(right)
