"""Copies a file's graph into opset 17 and float32, with functions inlined and each node's layer recorded."""

import ast
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from vaikit.frontends.bindings import python_node
from vaikit.frontends.limits import check_nesting
from vaikit.frontends.onnx import contrib, newer, older
from vaikit.frontends.onnx.builder import Builder, Call, NoStandardForm
from vaikit.frontends.onnx.loading import Weights
from vaikit.ir.nodes import DOMAIN, OPSET
from vaikit.transforms.simplify.facts import Fact, state_fact

_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "stash_type")
_STAND_IN = "Unsupported"


@dataclass
class _Scope:
    """The main graph, or one call of a function."""

    opsets: Mapping[str, int]
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)
    layers: tuple[str, ...] = ()
    """Those of the calling node."""
    values: dict[ir.Value, ir.Value | None] = field(default_factory=dict)


class Importer:
    def __init__(self, source: ir.Model, path: Path, bindings: Mapping[str, str]) -> None:
        self.builder = Builder(path.stem)
        self.unsupported: dict[ir.Node, str] = {}
        """Stand-ins for nodes with no form in opset 17, which do no harm if no output needs them."""
        self.bound: set[str] = set()
        self._source, self._bindings, self._weights = source, bindings, Weights(path)
        self._main = _Scope(source.opset_imports)
        self._depth = 0
        # A few float64 values in a float32 model are there for their precision.
        carriers = (*source.graph.inputs, *source.graph.initializers.values())
        is_double = any(value.dtype == ir.DataType.DOUBLE and len(value.shape or ()) > 1 for value in carriers)
        self._made_float32 = (*_HALF_TYPES, *[ir.DataType.DOUBLE] * is_double)

    def dtype(self, dtype: ir.DataType) -> ir.DataType:
        return ir.DataType.FLOAT if dtype in self._made_float32 else dtype

    def run(self, inputs: Mapping[ir.Value, ir.Value]) -> None:
        """`inputs` take the place of those values of the file, whether or not a node makes them there."""
        self._main.values.update(inputs)
        self.builder.main.inputs.extend(inputs.values())
        self._copy_nodes(self._source.graph, self._main)

    def imported(self, value: ir.Value) -> ir.Value:
        return self._required(value, self._main)

    def _value(self, value: ir.Value | None, scope: _Scope) -> ir.Value | None:
        if value is None:
            return None
        if value not in scope.values:
            if value.const_value is None:
                raise ValueError(f"nothing makes the tensor {value.name!r}")
            scope.values[value] = self.builder.constant(self._array(value.const_value), value.name)
        return scope.values[value]

    def _required(self, value: ir.Value, scope: _Scope) -> ir.Value:
        imported = self._value(value, scope)
        if imported is None:
            raise ValueError(f"nothing makes the tensor {value.name!r}")
        return imported

    def _array(self, tensor: ir.TensorProtocol) -> np.ndarray:
        array = self._weights.read(tensor)
        return array.astype(np.float32) if tensor.dtype in self._made_float32 else array

    def _copy_nodes(self, graph: ir.Graph | ir.Function, scope: _Scope) -> None:
        check_nesting(self._depth)
        self._depth += 1
        for node in graph:
            self.builder.layers = scope.layers or _layers(node)
            inputs = [self._value(value, scope) for value in node.inputs]
            for old, new in zip(node.outputs, self._convert(node, inputs, scope), strict=False):
                if old.name and scope.values.setdefault(old, new) is new and new is not None and new not in inputs:
                    self._describe(new, old)
        self._depth -= 1

    def _describe(self, new: ir.Value, old: ir.Value) -> None:
        """Stated sizes go stale when a model is edited, so only ranks are believed, and only where none is found."""
        if new.producer() is None:
            return
        new.name = old.name
        fact = self.builder.facts[new]
        if fact.type is None and isinstance(old.type, ir.TensorType):
            new.type = ir.TensorType(self.dtype(old.type.dtype))
        if fact.dims is None and old.shape is not None and isinstance(old.type, ir.TensorType) and self._depth == 1:
            is_opaque = bool(new.producer().domain)  # type: ignore[union-attr]
            new.shape = ir.Shape(size if is_opaque and isinstance(size, int) else None for size in old.shape)
        if fact.type is None or fact.dims is None:
            self.builder.facts.restate(new)

    def _convert(self, node: ir.Node, inputs: list[ir.Value | None], scope: _Scope) -> Sequence[ir.Value | None]:
        for key in (*self.builder.layers[:1], node.op_type, f"{node.domain}::{node.op_type}"):
            if key in self._bindings:
                return self._bind(key, node, inputs)
        attributes = self._attributes(node, inputs, scope)
        if node.op_identifier() in self._source.functions:
            return self._inline(self._source.functions[node.op_identifier()], inputs, attributes, scope.opsets)
        present = [bool(value.name) for value in node.outputs]
        opset = scope.opsets.get(node.domain, scope.opsets.get("ai.onnx", 1))
        call = Call(self.builder, node.op_type, node.domain, opset, list(inputs), attributes, present)
        try:
            return self._convert_call(call)
        except NoStandardForm as problem:
            stand_in = ir.Node(DOMAIN, _STAND_IN, inputs, num_outputs=len(node.outputs))
            self.unsupported[stand_in] = f"{node.op_type} {problem}"
            return self.builder.add(stand_in)

    def _convert_call(self, call: Call) -> Sequence[ir.Value | None]:
        if call.domain == DOMAIN:
            raise NoStandardForm("holds code or positions that only a file from `vaikit quantize` may")
        if (call.domain, call.op_type) == ("", "Constant") and "value" in call.attributes:
            return [self.builder.constant(call.get("value").numpy(), self.builder.layers[0])]
        converter = contrib.CONVERTERS.get(call.op_type) if call.domain == contrib.DOMAIN else None
        if not call.domain and call.op_type in older.CONVERTERS and call.opset < older.CONVERTERS[call.op_type][0]:
            converter = older.CONVERTERS[call.op_type][1]
        if not call.domain and call.op_type in newer.CONVERTERS and call.opset >= newer.CONVERTERS[call.op_type][0]:
            converter = newer.CONVERTERS[call.op_type][1]
        if converter and (result := converter(call)) is not None:
            return [result]
        if call.domain:
            return call.emit()
        if call.op_type == "CastLike" and (like := call.fact(1).dtype) is not None:
            return [call.op("Cast", call.inputs[0], to=like)]
        if not onnx.defs.has(call.op_type, OPSET) and onnx.defs.has(call.op_type, call.opset):
            return self._expand(call)
        _drop_foreign_attributes(call)
        return call.emit()

    def _attributes(self, node: ir.Node, inputs: Sequence[ir.Value | None], scope: _Scope) -> dict[str, ir.Attr]:
        attributes = {}
        for name, written in node.attributes.items():
            attribute = scope.attributes.get(written.ref_attr_name or "") if written.is_ref() else written
            if attribute is None:
                continue
            content = attribute.value
            if attribute.type == ir.AttributeType.TENSOR:
                content = ir.tensor(self._array(content))
            elif attribute.type == ir.AttributeType.GRAPH:
                content = self._body(content, self._body_inputs(node, inputs), scope)
            elif attribute.type == ir.AttributeType.INT and name in _TYPE_ATTRIBUTES and content in self._made_float32:
                content = int(ir.DataType.FLOAT)
            elif attribute.type in (ir.AttributeType.TENSORS, ir.AttributeType.GRAPHS):
                raise ValueError(f"node {node.name!r} has a list of tensors or graphs as an attribute")
            attributes[name] = ir.Attr(name, attribute.type, content)
        return attributes

    def _body_inputs(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> list[Fact]:
        """Types and ranks, which hold in every iteration."""
        facts = [self.builder.facts[value] for value in inputs]
        if node.op_type == "Loop":
            facts[:2] = [Fact(ir.TensorType(ir.DataType.INT64), ()), Fact(ir.TensorType(ir.DataType.BOOL), ())]
        first_scanned = len(facts) - node.attributes.get_int("num_scan_inputs", 0)
        return [
            Fact(fact.type, None if fact.dims is None else (None,) * (len(fact.dims) - (index >= first_scanned)))
            for index, fact in enumerate(facts)
        ]

    def _body(self, old: ir.Graph, inputs: Sequence[Fact], scope: _Scope) -> ir.Graph:
        body = ir.Graph([], [], nodes=[], name=old.name or "body")
        for index, value in enumerate(old.inputs):
            new = scope.values[value] = ir.Value(name=value.name)
            state_fact(new, inputs[index] if index < len(inputs) else Fact())
            if new.type is None and isinstance(value.type, ir.TensorType):
                new.type = ir.TensorType(self.dtype(value.type.dtype))
            body.inputs.append(new)
        with self.builder.inside(body):
            self._copy_nodes(old, scope)
            for value in old.outputs:
                result = self._required(value, scope)
                if result.graph is not body or result.producer() is None or result.is_graph_output():
                    result = self.builder.op("Identity", result)
                body.outputs.append(result)
        return body

    def _inline(
        self,
        function: ir.Function,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, ir.Attr],
        opsets: Mapping[str, int],
    ) -> list[ir.Value | None]:
        defaults = {name: each for name, each in function.attributes.items() if each.value is not None}
        scope = _Scope({**opsets, **function.opset_imports}, {**defaults, **attributes}, self.builder.layers)
        scope.values.update(dict.fromkeys(function.inputs))
        scope.values.update(zip(function.inputs, inputs, strict=False))
        self._copy_nodes(function, scope)
        return [scope.values.get(value) for value in function.outputs]

    def _expand(self, call: Call) -> list[ir.Value | None]:
        """An operator from after opset 17, by the definition that ONNX gives."""
        schema, inputs = onnx.defs.get_schema(call.op_type, call.opset), self.builder.values(call.inputs)
        if schema.has_function:  # type: ignore[attr-defined]
            definition = schema.function_body
        elif schema.has_context_dependent_function:  # type: ignore[attr-defined]
            definition = _definition_for(call, schema)
        else:
            raise NoStandardForm(f"came with opset {schema.since_version} and has no equal in opset {OPSET}")
        defaults = {
            name: ir.serde.deserialize_attribute(each.default_value)
            for name, each in schema.attributes.items()
            if each.default_value.type
        }
        function = ir.serde.deserialize_function(definition)
        return self._inline(function, inputs, {**defaults, **call.attributes}, {"": call.opset})

    def _bind(self, key: str, node: ir.Node, inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
        given = [value for value in inputs if value is not None]
        for value in given:
            if value.producer() is not None:
                state_fact(value, self.builder.facts[value])
        self.bound.add(key)
        outputs = [(None, None)] * len(node.outputs)
        return self.builder.add(python_node(self._bindings[key], given, self.builder.layers[0], outputs))


def _definition_for(call: Call, schema: onnx.defs.OpSchema) -> onnx.FunctionProto:
    """A definition that depends on the node's attributes and types."""
    node = onnx.helper.make_node(
        call.op_type,
        ["" if value is None else f"in{index}" for index, value in enumerate(call.inputs)],
        [f"out{index}" if present else "" for index, present in enumerate(call.outputs)],
    )
    node.attribute.extend(map(ir.serde.serialize_attribute, call.attributes.values()))
    facts = [call.fact(index) for index in range(len(call.inputs))]
    types = [onnx.TypeProto() if fact.type is None else fact.type_proto() for fact in facts]
    content = schema.get_context_dependent_function(  # type: ignore[attr-defined]
        node.SerializeToString(), [each.SerializeToString() for each in types]
    )
    if not content:
        raise NoStandardForm("has inputs whose types or ranks are unknown")
    return onnx.FunctionProto.FromString(content)


def _drop_foreign_attributes(call: Call) -> None:
    """An attribute that opset 17 lacks can go if it has its default value."""
    if not onnx.defs.has(call.op_type, OPSET):
        return
    known = onnx.defs.get_schema(call.op_type, OPSET).attributes
    for name in [name for name in call.attributes if name not in known]:
        value = call.take(name)
        if name in older.IGNORED_ATTRIBUTES:
            continue
        written = onnx.defs.get_schema(call.op_type, max(call.opset, OPSET)).attributes.get(name)
        has_default = written is not None and written.default_value.type
        if not has_default or ir.serde.deserialize_attribute(written.default_value).value != value:  # type: ignore[union-attr]
            raise NoStandardForm(f"has {name}={value}, which opset {OPSET} lacks")


def _layers(node: ir.Node) -> tuple[str, ...]:
    """The node's name, as Netron shows it, and the module that PyTorch says it came from."""
    name = node.name or next((value.name for value in node.outputs if value.name), node.op_type)
    with contextlib.suppress(SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError):
        module = ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])[-2]
        if module and isinstance(module, str):
            return (name, module)
    return (name,)
