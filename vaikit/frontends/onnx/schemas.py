"""Looks up what ONNX's own schemas say of an operator: its definition as a function, and its defaults."""

from typing import Any

import onnx
import onnx_ir as ir

from vaikit.frontends.onnx.source_node import NoStandardForm, SourceNode
from vaikit.ir.nodes import OPSET

# The changes up to here are those that `newer` converts.
_LAST_KNOWN_OPSET = 27
# Some are hints for runtimes that are long gone. `ratio` concerns only training, and the last two only 8-bit floats.
_IGNORED_ATTRIBUTES = ("consumed_inputs", "is_test", "output_sequence", "broadcast", "ratio", "saturate", "round_mode")


def _schema(op_type: str, opset: int) -> Any:
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


def _defaults(schema: Any) -> dict[str, ir.Attr]:
    given = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    return {name: ir.serde.deserialize_attribute(proto) for name, proto in given.items()}


def needs_definition(call: SourceNode) -> bool:
    """The operator came after opset 17, or has lately been defined anew."""
    schema = _schema(call.op_type, call.opset) if call.opset > OPSET else None
    if schema is None:
        return False
    is_defined = schema.has_function or schema.has_context_dependent_function
    return _schema(call.op_type, OPSET) is None or (schema.since_version > _LAST_KNOWN_OPSET and is_defined)


def definition_of(call: SourceNode) -> tuple[ir.Function, dict[str, ir.Attr], list[str]]:
    """Returns the function, the attributes' defaults, and the function's name for each of the operator's outputs."""
    schema = _schema(call.op_type, call.opset)
    if versions := [each for each in schema.function_opset_versions if each <= call.opset]:
        content = schema.get_function_with_opset_version(max(versions))
    elif versions := [each for each in schema.context_dependent_function_opset_versions if each <= call.opset]:
        content = schema.get_context_dependent_function_with_opset_version(max(versions), *_context(call))
    else:
        raise NoStandardForm(f"came with opset {schema.since_version} and has no equal in opset {OPSET}")
    if not content:
        raise NoStandardForm("has inputs whose types or ranks are unknown")
    definition = onnx.FunctionProto.FromString(content)
    # Outputs that the node leaves out are declared, but not made.
    names, made = list(definition.output), {name for node in definition.node for name in node.output}
    definition.output[:] = [name for name in names if name in made]
    return ir.serde.deserialize_function(definition), _defaults(schema), names


def _context(call: SourceNode) -> tuple[bytes, list[bytes]]:
    """Returns the node and the types of its inputs."""
    node = onnx.helper.make_node(
        call.op_type,
        ["" if value is None else f"in{index}" for index, value in enumerate(call.inputs)],
        [f"out{index}" if present else "" for index, present in enumerate(call.outputs)],
    )
    node.attribute.extend(map(ir.serde.serialize_attribute, call.attributes.values()))
    facts = [call.fact(index) for index in range(len(call.inputs))]
    types = [onnx.TypeProto() if fact.type is None else fact.type_proto() for fact in facts]
    return node.SerializeToString(), [each.SerializeToString() for each in types]


def drop_foreign_attributes(call: SourceNode) -> None:
    """An attribute that opset 17 lacks can go if it has its default value."""
    schema = _schema(call.op_type, OPSET)
    for name in [name for name in call.attributes if schema and name not in schema.attributes]:
        value = call.take(name)
        default = _defaults(_schema(call.op_type, max(call.opset, OPSET))).get(name)
        if name not in _IGNORED_ATTRIBUTES and (default is None or default.value != value):
            raise NoStandardForm(f"has {name}={value}, which opset {OPSET} lacks")
