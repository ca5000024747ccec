"""These functions read and write what vaikit stores on onnx-ir nodes and values.

All of it survives saving the model.
"""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from vaikit.ir.dpu_graph import reals_of_constant
from vaikit.ir.ops import OPS_BY_NAME, DpuOp, Shape
from vaikit.records import Device

DOMAIN = "vaikit"
OPSET = 17
IR_VERSION = 8

# Two operators of the domain are not DPU operators.
# FixPoint(x), attribute `position`: x rounded to int8 at that position, as a quantized source model prescribes.
FIX_POINT = "FixPoint"
# Python(*inputs), attributes `function` and `source`: a user's NumPy function, with the text of its file.
PYTHON = "Python"

_LAYERS = "vaikit.layers"
_EXTRA_BITS = "vaikit.extra_bits"
_POSITION = "vaikit.position"
_SUBGRAPH = "vaikit.subgraph"
DEVICE_KEY = "vaikit.device"


def opset_of(domain: str) -> int:
    """Returns the version of a domain's operators that goes with ONNX's opset 17."""
    return {"": OPSET, "ai.onnx.ml": 3}.get(domain, 1)


def layers_of(node: ir.Node) -> tuple[str, ...]:
    """Returns the user's layers that this node came from; by default, the node's own name."""
    if _LAYERS in node.metadata_props:
        return tuple(json.loads(node.metadata_props[_LAYERS]))
    return (node.name,) if node.name else ()


def set_layers(node: ir.Node, layers: Iterable[str]) -> None:
    node.metadata_props[_LAYERS] = json.dumps(list(dict.fromkeys(layers)))


def position_of(value: ir.Value) -> int | None:
    """A quantized value stands for its integers times 2**-position."""
    position = value.metadata_props.get(_POSITION)
    return None if position is None else int(position)


def set_position(value: ir.Value, position: int) -> None:
    value.metadata_props[_POSITION] = str(int(position))


def extra_bits_of(value: ir.Value) -> tuple[int, ...]:
    """Returns by how much each output channel of a constant has a higher position, or () if none has."""
    return tuple(json.loads(value.metadata_props.get(_EXTRA_BITS, "[]")))


def set_extra_bits(value: ir.Value, bits: Sequence[int]) -> None:
    if any(bits):
        value.metadata_props[_EXTRA_BITS] = json.dumps([int(each) for each in bits], separators=(",", ":"))


def subgraph_of(node: ir.Node) -> str | None:
    return node.metadata_props.get(_SUBGRAPH)


def set_subgraph(node: ir.Node, name: str, device: Device | None = None) -> None:
    """Without a device, the node stays on the one that it is on."""
    node.metadata_props[_SUBGRAPH] = name
    node.metadata_props[DEVICE_KEY] = device or node.metadata_props.get(DEVICE_KEY, "CPU")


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


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def real_constant(value: ir.Value) -> np.ndarray:
    """Returns a constant, with any quantization undone."""
    array, position = constant_of(value), position_of(value)
    assert array is not None
    if position is None or array.dtype != np.int8:
        return array
    return reals_of_constant(array, position, extra_bits_of(value))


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


def is_on_dpu(node: ir.Node) -> bool:
    return node.metadata_props.get(DEVICE_KEY) == "DPU"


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


def is_read(value: ir.Value) -> bool:
    """Tells whether a node reads the value, or it is an output."""
    return bool(value.uses()) or value.is_graph_output()


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yields the inputs, the constants and the nodes' outputs of a graph, and then those of the graphs inside it."""
    for scope in (graph, *graph.subgraphs()):
        yield from (*scope.inputs, *scope.initializers.values(), *(value for node in scope for value in node.outputs))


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
