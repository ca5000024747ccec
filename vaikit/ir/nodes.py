"""These functions make, read and remove onnx-ir's nodes and values, vaikit's own operators among them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from vaikit.ir.ops import OPS_BY_NAME, DpuOp, Shape

T = TypeVar("T")

DOMAIN = "vaikit"
OPSET = 17
IR_VERSION = 8

# Two operators of the domain are not DPU operators.
# FixPoint(x), attribute `position`: x rounded to int8 at that position, as a quantized source model prescribes.
FIX_POINT = "FixPoint"
# Python(*inputs), attributes `function` and `source`: a user's NumPy function, with the text of its file.
PYTHON = "Python"


def opset_of(domain: str) -> int:
    """Returns the version of a domain's operators that goes with ONNX's opset 17."""
    return {"": OPSET, "ai.onnx.ml": 3}.get(domain, 1)


def static_shape(value: ir.Value | None) -> Shape | None:
    """Returns the value's shape, if every dimension is known."""
    if value is None or value.shape is None or not value.shape.is_static():
        return None
    return value.shape.numpy()


def known_shape(value: ir.Value | None) -> Shape:
    """Returns the shape of a value that must be static, such as a DPU operator's."""
    shape = static_shape(value)
    if shape is None:
        raise ValueError(f"{value} has no static shape")
    return shape


def sizes_or(value: ir.Value | None, unknown: T) -> list[int | T]:
    """Returns the value's sizes, with a stand-in for each unknown one. An unknown rank gives none."""
    shape = None if value is None else value.shape
    return [size if isinstance(size, int) else unknown for size in shape or ()]


def numpy_type(value: ir.Value) -> np.dtype:
    """A value that states no type counts as float32."""
    return (value.dtype or ir.DataType.FLOAT).numpy()


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def dpu_op(node: ir.Node | None) -> DpuOp | None:
    """Returns the DPU operator that a node holds, if it holds one."""
    if node is None or node.domain != DOMAIN or node.op_type not in OPS_BY_NAME:
        return None
    attributes = {
        name: tuple(attribute.value) if attribute.type == ir.AttributeType.INTS else attribute.value
        for name, attribute in node.attributes.items()
    }
    return OPS_BY_NAME[node.op_type](**attributes)


def dpu_node(op: DpuOp, inputs: Sequence[ir.Value], name: str | None = None) -> ir.Node:
    """Returns a node, in no graph yet, whose output has its type and shape."""
    attributes = [_attribute(field, value) for field, value in dataclasses.asdict(op).items()]
    node = ir.Node(DOMAIN, type(op).__name__, inputs, attributes, name=name)
    node.outputs[0].dtype = ir.DataType.FLOAT
    node.outputs[0].shape = ir.Shape(op.output_shape([known_shape(value) for value in inputs]))
    return node


def fix_point_node(value: ir.Value, position: int) -> ir.Node:
    """Returns a FixPoint, in no graph yet, whose output has its type and shape."""
    node = ir.Node(DOMAIN, FIX_POINT, [value], [ir.AttrInt64("position", position)])
    node.outputs[0].dtype, node.outputs[0].shape = ir.DataType.FLOAT, value.shape
    return node


def rounding_position(fix_point: ir.Node) -> int:
    return fix_point.attributes["position"].as_int()


def _attribute(name: str, value: str | int | Sequence[int]) -> ir.Attr:
    if isinstance(value, str):
        return ir.AttrString(name, value)
    if isinstance(value, Sequence):
        return ir.AttrInt64s(name, [int(item) for item in value])
    return ir.AttrInt64(name, int(value))


def tensor_of(array: np.ndarray, name: str | None = None) -> ir.TensorProtocol:
    if array.dtype.kind in "OS":  # onnx-ir cannot save a plain tensor of strings.
        return ir.StringTensor(array.ravel().tolist(), shape=ir.Shape(array.shape), name=name)
    return ir.tensor(array, name=name)


def constant_value(array: np.ndarray, name: str | None = None) -> ir.Value:
    """Returns a constant, in no graph yet, that shares the array's memory."""
    tensor = tensor_of(np.asarray(array), name)
    return ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(np.shape(array)), const_value=tensor)


def is_python(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type == PYTHON


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    """Returns the graphs inside a loop or a conditional."""
    return [attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def values_read(node: ir.Node) -> list[ir.Value]:
    """Returns the node's inputs and the outer values that its bodies capture, each once."""
    read = dict.fromkeys(value for value in node.inputs if value is not None)
    for body in bodies_of(node):
        used = [*(value for inner in body for value in values_read(inner)), *body.outputs]
        own = {*body.inputs, *body.initializers.values(), *(value for inner in body for value in inner.outputs)}
        read.update(dict.fromkeys(value for value in used if value not in own))
    return list(read)


def computed_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in values_read(node) if value.const_value is None]


def read_from_outside(nodes: Sequence[ir.Node]) -> tuple[ir.Value, ...]:
    """Returns the computed values that these nodes read and do not make, in order of first use."""
    made = {value for node in nodes for value in node.outputs}
    return tuple(dict.fromkeys(value for node in nodes for value in computed_inputs(node) if value not in made))


def is_read(value: ir.Value) -> bool:
    """Tells whether a node reads the value, or it is an output."""
    return bool(value.uses()) or value.is_graph_output()


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yields the inputs, the constants and the nodes' outputs of a graph, and then those of the graphs inside it."""
    for scope in (graph, *graph.subgraphs()):
        yield from (*scope.inputs, *scope.initializers.values(), *(value for node in scope for value in node.outputs))


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Makes all that read `old` read `new`. If `old` is an output, `new` takes its place and its name."""
    if old.is_graph_output():
        new.name = old.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def remove_node(node: ir.Node) -> None:
    """Takes a node out of its graph, so that neither it nor its bodies count as users of any value."""
    for user in (node, *(inner for body in bodies_of(node) for inner in body.all_nodes())):
        for index in range(len(user.inputs)):
            user.replace_input_with(index, None)
    if node.graph is not None:
        node.graph.remove(node)


def remove_dead_nodes(graph: ir.Graph) -> None:
    """Removes the nodes and initializers that no output depends on."""
    live = set(graph.outputs)
    for node in list(reversed(graph)):
        if live.isdisjoint(node.outputs):
            remove_node(node)
        else:
            live.update(values_read(node))
    for name, value in list(graph.initializers.items()):
        if value not in live:
            del graph.initializers[name]
