"""This module lets int8 cross between the DPU and onnxruntime, where converting is cheaper than in NumPy.

A CPU subgraph's model takes what the DPU made, and gives what only the DPU reads, as int8. Values that are only moved
are moved as int8, which is a quarter of the bytes.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vaikit.ir.matching import VIEWS
from vaikit.runtime.manifest import INT8_SUFFIX

# These operators move the values of their first input. Only the views keep every one of them.
_MOVING = {*VIEWS, "Slice", "Split", "Gather"}


def cross_in_int8(
    graph: onnx.GraphProto, inputs: Mapping[str, int], outputs: Mapping[str, int], scaled: Collection[str] = ()
) -> None:
    """Turns the inputs and outputs that are named, with their positions, into int8, under names with `INT8_SUFFIX`.

    For each such output the graph gains a last output, a sum that is NaN if the int8 one hides a NaN. The outputs in
    `scaled` save those passes, and round ties to even. They are a transformer's, so they have been scaled by arbitrary
    numbers, which leaves no ties to speak of, and a NaN stays in its residual stream.
    """
    positions = dict(inputs)  # These values exist as int8.
    for node in graph.node:
        position = positions.get(node.input[0]) if node.op_type in _MOVING and not node.domain else None
        if position is not None and all(outputs.get(name, position) == position for name in node.output):
            positions |= dict.fromkeys(node.output, position)
            _move_int8(node)
    readers = Counter([*_names_read(graph), *(value.name for value in graph.output if value.name not in outputs)])
    # Each int8 value that is still read as float is dequantized once, straight after it is made.
    wanted = {name for name in positions if readers[name]}
    ordered = [_dequantize(graph, name, positions[name]) for name in inputs if name in wanted]
    for node in graph.node:
        made = [name.removesuffix(INT8_SUFFIX) for name in node.output]
        ordered += [node, *(_dequantize(graph, name, positions[name]) for name in made if name in wanted)]
    readers.update(outputs.keys())
    # A value with no other reader may be converted early, since nothing will miss its float form.
    private = {name for name, count in readers.items() if count == 1 and name not in positions}
    for name, position in outputs.items():
        if name in positions:
            ordered.append(_no_nan(graph, name))
        else:
            _quantize(graph, ordered, name, position, private, name in scaled)
    for value in (*graph.input, *graph.output):
        if value.name in inputs or value.name in outputs:
            value.name += INT8_SUFFIX
            value.type.tensor_type.elem_type = onnx.TensorProto.INT8
    graph.output.extend(helper.make_tensor_value_info(f"{name}:sum", onnx.TensorProto.FLOAT, []) for name in outputs)
    copies = onnx.GraphProto(node=ordered)
    graph.ClearField("node")
    graph.node.extend(copies.node)


def _dequantize(graph: onnx.GraphProto, name: str, position: int) -> onnx.NodeProto:
    return helper.make_node("DequantizeLinear", [name + INT8_SUFFIX, *_scale_and_zero(graph, position)], [name])


def _quantize(
    graph: onnx.GraphProto,
    nodes: list[onnx.NodeProto],
    name: str,
    position: int,
    private: set[str],
    is_plain: bool,
) -> None:
    """Adds the nodes that make an output's int8 form and its sum, before any views of values that are `private`."""
    producers = {output: node for node in nodes for output in node.output}
    source, place = name, len(nodes)
    while (node := producers.get(source)) and node.op_type in VIEWS and {source, node.input[0]} <= private:
        source, place = node.input[0], nodes.index(node)
        _move_int8(node)
    if is_plain:
        added, rounded = [_no_nan(graph, name)], source
    else:
        # QuantizeLinear rounds a tie to even, and the DPU rounds it up. So each value first moves to the middle of its
        # half step, where there is no tie. Merely adding a little would also tip the values just below a tie.
        halves, whole, rounded = (f"{name}:{stage}" for stage in ("halves", "whole", "middle"))
        added = [
            helper.make_node("Mul", [source, _constant(graph, np.float32(2.0 ** (position + 1)))], [halves]),
            helper.make_node("Floor", [halves], [whole]),
            helper.make_node("Add", [whole, _constant(graph, np.float32(0.5))], [rounded]),
            helper.make_node("ReduceL1", [rounded], [f"{name}:sum"], keepdims=0),
        ]
    scale_and_zero = _scale_and_zero(graph, position if is_plain else -1)
    added.append(helper.make_node("QuantizeLinear", [rounded, *scale_and_zero], [source + INT8_SUFFIX]))
    nodes[place:place] = added


def _no_nan(graph: onnx.GraphProto, name: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [_constant(graph, np.float32(0))], [f"{name}:sum"])


def _move_int8(node: onnx.NodeProto) -> None:
    node.input[0] += INT8_SUFFIX
    node.output[:] = [name + INT8_SUFFIX for name in node.output]


def _scale_and_zero(graph: onnx.GraphProto, position: int) -> list[str]:
    return [_constant(graph, np.float32(2.0**-position)), _constant(graph, np.int8(0))]


def _constant(graph: onnx.GraphProto, value: np.generic) -> str:
    name = f"crossing:{len(graph.initializer)}"
    graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name


def _names_read(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _names_read(attribute.g)
