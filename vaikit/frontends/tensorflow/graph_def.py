"""These functions read, complete, prune and cut TensorFlow's protobuf messages."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.python.framework import op_def_registry

from vaikit.errors import ModelError
from vaikit.frontends.explanations import explained
from vaikit.frontends.options import Dims
from vaikit.ir.limits import check_file_size, check_node_count
from vaikit.ir.traversal import reachable

GraphDef = Any
NodeDef = Any
AttrValue = tf.compat.v1.AttrValue

_TEXT_PROBE_BYTES = 256
_PARSE_ERRORS = (message.DecodeError, text_format.Error, UnicodeDecodeError, RecursionError)


def parse(path: Path, proto: Any) -> Any:
    """Fills `proto` from a binary or a text file."""
    check_file_size(path)
    content = path.read_bytes()
    with explained(f"{path} is damaged", "Save, copy or download it again.", _PARSE_ERRORS):
        if all(byte >= 32 or byte in b"\t\r\n" for byte in content[:_TEXT_PROBE_BYTES]):
            return text_format.Parse(content.decode("utf-8-sig"), proto, allow_unknown_field=True)
        proto.ParseFromString(content)
    return proto


def op_def(op: str) -> Any:
    """Returns TensorFlow's description of an operator, or None if it has no such operator."""
    return op_def_registry.get(op)


def narrowed(dtype: Any) -> Any:
    """Everything real is computed in float32, and everything complex in pairs of that."""
    dtype = tf.as_dtype(dtype).base_dtype
    return tf.float32 if dtype.is_floating or dtype.is_complex else dtype


def node_name(reference: str) -> str:
    return reference.removeprefix("^").partition(":")[0]


def tensor_name(reference: str) -> str:
    return reference if ":" in reference else f"{reference}:0"


def dims_of(shape: Any) -> Dims | None:
    """Reads a TensorShapeProto."""
    return None if shape.unknown_rank else tuple(None if dim.size < 0 else dim.size for dim in shape.dim)


def argument_types(node: NodeDef, argument: Any) -> list[int]:
    """Returns the type of each tensor in one of the operator's arguments."""
    if argument.type_list_attr:
        return list(node.attr[argument.type_list_attr].list.type)
    count = node.attr[argument.number_attr].i if argument.number_attr else 1
    check_node_count(count)
    return [node.attr[argument.type_attr].type if argument.type_attr else argument.type] * count


def output_types(node: NodeDef) -> list[int]:
    definition = op_def(node.op)
    arguments = definition.output_arg if definition else []
    return [dtype for argument in arguments for dtype in argument_types(node, argument)]


def is_well_formed(node: NodeDef) -> bool:
    definition = op_def(node.op)
    if definition is None:
        return True
    if any(attribute.name not in node.attr for attribute in definition.attr):
        return False
    try:
        count = len(all_types(node)) - len(output_types(node))
    except (TypeError, KeyError):
        return False
    return count == sum(not reference.startswith("^") for reference in node.input)


def is_pure(node: NodeDef) -> bool:
    """The node computes numbers from numbers, and can touch nothing else, such as a file."""
    definition = op_def(node.op)
    if definition is None or definition.is_stateful or not definition.input_arg or called_functions(node):
        return False
    return all(map(is_number, all_types(node)))


def is_number(dtype: Any) -> bool:
    return dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool


def is_complex(node: NodeDef) -> bool:
    return any(dtype.is_complex for dtype in all_types(node))


def all_types(node: NodeDef) -> list[Any]:
    """Returns the types of the inputs and outputs of an operator that TensorFlow knows."""
    definition = op_def(node.op)
    arguments = [*definition.input_arg, *definition.output_arg]
    return [tf.as_dtype(dtype) for argument in arguments for dtype in argument_types(node, argument)]


def all_nodes(graph: GraphDef) -> Iterator[NodeDef]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def complete_attributes(graph: GraphDef) -> None:
    """Adds the defaults that savers strip, and removes devices and the hints that change how TensorFlow runs a node."""
    check_node_count(sum(1 for _ in all_nodes(graph)))
    for function in graph.library.function:
        function.ClearField("attr")
    del graph.library.gradient[:]
    del graph.library.registered_gradients[:]
    for node in all_nodes(graph):
        node.device = ""
        definition = op_def(node.op)
        if definition is None:
            continue
        known = {attribute.name: attribute for attribute in definition.attr}
        hints = {"config", "config_proto", "executor_type"} if node.op.endswith("PartitionedCall") else set()
        for name in set(node.attr) - ({*known, "_output_shapes"} - hints):
            del node.attr[name]
        for name, attribute in known.items():
            if name not in node.attr and attribute.HasField("default_value"):
                node.attr[name].CopyFrom(attribute.default_value)


def called_functions(node: NodeDef) -> list[str]:
    attributes = node.attr.values()
    named = [attribute.func for attribute in attributes if attribute.HasField("func")]
    return [function.name for function in named + [f for attribute in attributes for f in attribute.list.func]]


def pruned(graph: GraphDef, outputs: Iterable[str]) -> GraphDef:
    """Returns the nodes and functions that `outputs` need, and nothing else."""
    result = tf.compat.v1.GraphDef(versions=graph.versions, node=_needed(graph.node, outputs))
    library = {function.signature.name: function for function in graph.library.function}
    waiting = list(result.node)
    while waiting:
        node = waiting.pop()
        for name in [node.op, *called_functions(node)]:
            if function := library.pop(name, None):
                nodes = _needed(function.node_def, [*function.ret.values(), *function.control_ret.values()])
                kept = result.library.function.add()
                kept.CopyFrom(function)
                del kept.node_def[:]
                kept.node_def.extend(nodes)
                waiting += nodes
    return result


def _needed(nodes: Iterable[NodeDef], roots: Iterable[str]) -> list[NodeDef]:
    by_name = {node.name: node for node in nodes}
    needed = reachable(
        map(node_name, roots), lambda name: map(node_name, by_name[name].input if name in by_name else ())
    )
    return [node for name, node in by_name.items() if name in needed]


def redefine(node: NodeDef, op: str, inputs: Iterable[str] = (), **attributes: Any) -> None:
    """Makes another operator of the node, in place. Only its name stays."""
    node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op=op, input=inputs, attr=attributes))


def make_placeholder(node: NodeDef, dtype: int, dims: Dims | None) -> None:
    redefine(node, "Placeholder", dtype=AttrValue(type=dtype), shape=AttrValue(shape=tf.TensorShape(dims).as_proto()))


def make_constant(node: NodeDef, value: np.ndarray) -> None:
    tensor = tf.make_tensor_proto(value)
    redefine(node, "Const", dtype=AttrValue(type=tensor.dtype), value=AttrValue(tensor=tensor))


def cut(graph: GraphDef, node: NodeDef, index: int) -> NodeDef:
    """Puts a placeholder in the place of one of the node's outputs, and gives it."""
    if node.op == "Placeholder":
        return node
    if node.op == "DecodeWav" and node.input:
        # The sample rate comes out of this node too, so it stays, and is cut as any other DecodeWav is.
        placeholder = graph.node.add(name=f"{node.name}/contents")
        make_placeholder(placeholder, tf.string.as_datatype_enum, ())
        node.input[0] = placeholder.name
        return placeholder
    types = output_types(node)
    if index >= len(types):
        raise ModelError(f"--inputs names output {index} of {node.name!r} ({node.op}), which has no such output.")
    shapes = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else []
    dims = dims_of(shapes[index]) if index < len(shapes) else None
    if node.op == "PlaceholderWithDefault":
        dims = dims_of(node.attr["shape"].shape)
    placeholder = node
    if len(types) > 1:
        placeholder = graph.node.add(name=f"{node.name}/output_{index}")
        for consumer in graph.node:
            for position, reference in enumerate(consumer.input):
                if tensor_name(reference) == f"{node.name}:{index}":
                    consumer.input[position] = placeholder.name
    make_placeholder(placeholder, types[index], dims)
    return placeholder
