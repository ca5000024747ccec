"""The xmodel's protobuf schema is built at import, so that no generated code ties vaikit to one protobuf version."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from vaikit.xmodel.attributes import AttrType

_PACKAGE = "xmodel"
_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"bool", "int32", "uint32", "int64", "uint64", "float", "double", "string", "bytes"}

# Each field is `name: (number, type)`, where the type may start with "repeated" or with "map" (keyed by strings).
_MESSAGES = {
    "Graph": {
        "name": (1, "string"),
        "ops": (5, "repeated Op"),
        "root": (10, "Subgraph"),
        "attributes": (11, "map Attribute"),
    },
    "Op": {
        "name": (1, "string"),
        "type": (2, "string"),
        "attributes": (3, "map Attribute"),
        "arguments": (4, "repeated Argument"),
        "output": (5, "Tensor"),
    },
    "Argument": {"name": (1, "string"), "ops": (2, "repeated string")},
    "Tensor": {
        "name": (1, "string"),
        "shape": (2, "repeated uint32"),
        "data_type": (5, "int32"),
        "bit_width": (6, "int32"),
        "attributes": (10, "map Attribute"),
    },
    "Subgraph": {
        "name": (1, "string"),
        "op_names": (3, "repeated string"),
        "attributes": (5, "map Attribute"),
        "children": (10, "repeated Subgraph"),
    },
}


def _attribute_messages() -> dict[str, dict[str, tuple[int, str]]]:
    """Bytes, lists and maps are each wrapped in a message whose field 1 is the value."""
    messages: dict[str, dict[str, tuple[int, str]]] = {"BYTES": {"value": (1, "bytes")}}

    def proto_type(type_name: str) -> str:
        item, _, container = type_name.rpartition("_")
        if item:
            label = "repeated" if container == "LIST" else "map"
            messages[type_name] = {"value": (1, f"{label} {proto_type(item)}")}
        return type_name if type_name in messages else type_name.lower()

    choices = {kind.name: (kind.value, proto_type(kind.name)) for kind in AttrType if kind != AttrType.UNKNOWN}
    return messages | {"Attribute": choices}


def _add_field(message: Any, name: str, number: int, declaration: str) -> Any:
    label, _, type_name = declaration.rpartition(" ")
    if label == "map":
        entry = message.nested_type.add(name=f"{name.capitalize()}Entry", options={"map_entry": True})
        _add_field(entry, "key", 1, "string")
        _add_field(entry, "value", 2, type_name)
        type_name = f"{message.name}.{entry.name}"
    field = message.field.add(name=name, number=number, label=_Field.LABEL_REPEATED if label else _Field.LABEL_OPTIONAL)
    if type_name in _SCALARS:
        field.type = _Field.Type.Value(f"TYPE_{type_name.upper()}")
    else:
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{type_name}"
    return field


def _build_graph_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="xmodel.proto", package=_PACKAGE, syntax="proto3")
    for message_name, fields in (_MESSAGES | _attribute_messages()).items():
        message = file.message_type.add(name=message_name)
        for name, (number, declaration) in fields.items():
            _add_field(message, name, number, declaration)
        if message_name == "Attribute":
            message.oneof_decl.add(name="value")
            for field in message.field:
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.Graph"))


GraphMessage = _build_graph_class()
