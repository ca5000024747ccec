"""This module reads and writes xmodel files."""

import os
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from vaikit.errors import ModelError
from vaikit.runtime.integrity import SEAL_LENGTH, seal_of
from vaikit.xmodel.attributes import Attribute, AttrType
from vaikit.xmodel.graph import Element, Graph, Op, XirSubgraph, XirTensor
from vaikit.xmodel.schema import GraphMessage

_COPY_AGAIN = "Copy or download it again."
_SEAL = "vaikit_sha256"
_SEAL_HEADER = GraphMessage(attributes={_SEAL: {"STRING": "0" * SEAL_LENGTH}}).SerializeToString()[:-SEAL_LENGTH]


def read_xmodel(source: str | os.PathLike[str] | bytes) -> Graph:
    """Reads an xmodel from a path or from its bytes."""
    if isinstance(source, bytes):
        return _parse(source, "The data")
    try:
        data = Path(source).read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read {source}: {error.strerror}. Give the path of an .xmodel file.") from error
    return _parse(data, str(source))


def write_xmodel(graph: Graph) -> bytes:
    """Returns the file's bytes, which depend on nothing but the graph."""
    message = GraphMessage(name=graph.name)
    _write_element(graph, message)
    for op in graph.ops:
        _write_op(op, message.ops.add())
    if graph.root is not None:
        _write_subgraph(graph.root, message.root)
    return message.SerializeToString(deterministic=True)


def sealed(data: bytes) -> bytes:
    """Appends a checksum, which the board can check without parsing. To protobuf it is one more graph attribute."""
    data += _SEAL_HEADER + bytes(SEAL_LENGTH)
    return data[:-SEAL_LENGTH] + seal_of(data)


def _parse(data: bytes, subject: str) -> Graph:
    if not data:
        raise ModelError(f"{subject} is empty. {_COPY_AGAIN}")
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{subject} is a Git LFS pointer, not the model itself. Fetch the model with `git lfs pull`.")
    if data.endswith(_SEAL_HEADER, 0, -SEAL_LENGTH) and not data.endswith(seal_of(data)):
        raise ModelError(f"{subject} is damaged: it does not match its own checksum. {_COPY_AGAIN}")
    try:
        message = GraphMessage.FromString(data)
    except DecodeError as error:
        raise ModelError(f"{subject} is not an xmodel, or is truncated or damaged. {_COPY_AGAIN}") from error
    if not message.ops or not all(op.name and op.type and op.HasField("output") for op in message.ops):
        raise ModelError(f"{subject} is not an xmodel: it holds no XIR operators. Give the path of an .xmodel file.")
    graph = Graph(
        message.name,
        [_read_op(op) for op in message.ops],
        _read_subgraph(message.root) if message.HasField("root") else None,
        **_read_element(message),
    )
    graph.attributes.pop(_SEAL, None)
    if problem := next(graph.structure_problems(), None):
        raise ModelError(f"{subject} is damaged: {problem}. {_COPY_AGAIN}")
    return graph


def _read_op(message: Any) -> Op:
    output = message.output
    tensor = XirTensor(output.name, tuple(output.shape), output.data_type, output.bit_width, **_read_element(output))
    arguments = {argument.name: list(argument.ops) for argument in message.arguments}
    return Op(message.name, message.type, tensor, arguments, **_read_element(message))


def _write_op(op: Op, message: Any) -> None:
    message.name, message.type = op.name, op.type
    _write_element(op, message)
    for name, ops in op.arguments.items():
        message.arguments.add(name=name, ops=ops)
    tensor, output = op.output, message.output
    output.name, output.data_type, output.bit_width = tensor.name, tensor.data_type, tensor.bit_width
    output.shape.extend(tensor.shape)
    _write_element(tensor, output)


def _read_subgraph(message: Any) -> XirSubgraph:
    children = [_read_subgraph(child) for child in message.children]
    return XirSubgraph(message.name, list(message.op_names), children, **_read_element(message))


def _write_subgraph(subgraph: XirSubgraph, message: Any) -> None:
    message.name = subgraph.name
    message.op_names.extend(subgraph.op_names)
    _write_element(subgraph, message)
    for child in subgraph.children:
        _write_subgraph(child, message.children.add())


def _read_element(message: Any) -> dict[str, Any]:
    attributes = {name: _read_attribute(message.attributes[name]) for name in sorted(message.attributes)}
    return {"attributes": attributes, "other_fields": _other_fields(message)}


def _write_element(element: Element, message: Any) -> None:
    for name, attribute in element.attributes.items():
        try:
            _write_attribute(attribute, message.attributes[name])
        except (TypeError, ValueError) as error:
            raise ModelError(f"Attribute {name!r} cannot be written as {attribute.type.name}: {error}.") from error
    message.MergeFromString(element.other_fields)


def _other_fields(message: Any) -> bytes:
    if not len(UnknownFieldSet(message)):
        return b""
    rest = type(message)()
    rest.CopyFrom(message)
    for field in rest.DESCRIPTOR.fields:
        rest.ClearField(field.name)
    return rest.SerializeToString()


def _read_attribute(message: Any) -> Attribute:
    type_name = message.WhichOneof("value")
    if type_name is None:
        return Attribute(AttrType.UNKNOWN, message.SerializeToString())
    return Attribute(AttrType[type_name], _unwrap(getattr(message, type_name), type_name))


def _write_attribute(attribute: Attribute, message: Any) -> None:
    if attribute.type == AttrType.UNKNOWN:
        message.MergeFromString(attribute.value)
    else:
        type_name = attribute.type.name
        message.CopyFrom(type(message)(**{type_name: _wrap(attribute.value, type_name)}))


def _unwrap(stored: Any, type_name: str) -> Any:
    item, _, container = type_name.rpartition("_")
    if container == "MAP":
        return {key: _unwrap(stored.value[key], item) for key in sorted(stored.value)}
    if container == "LIST":
        return [each.value for each in stored.value] if item == "BYTES" else list(stored.value)
    return stored.value if type_name == "BYTES" else stored


def _wrap(value: Any, type_name: str) -> Any:
    """Returns the value in the nested dicts that protobuf's constructors take."""
    item, _, container = type_name.rpartition("_")
    if container == "MAP":
        return {"value": {key: _wrap(each, item) for key, each in value.items()}}
    if container == "LIST":
        return {"value": [_wrap(each, item) for each in value]}
    return {"value": value} if type_name == "BYTES" else value
