"""Copies a file's graph into opset 17 and float32, with functions inlined and each node's layer recorded."""

import ast
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from vaikit.frontends.bindings import python_node
from vaikit.frontends.edges import own_value
from vaikit.frontends.onnx import contrib, newer, older, qonnx, sequences, windows  # noqa: F401  They fill the table.
from vaikit.frontends.onnx.inputs import DeclaredInput
from vaikit.frontends.onnx.loading import Weights
from vaikit.frontends.onnx.schemas import definition_of, drop_foreign_attributes, needs_definition
from vaikit.frontends.onnx.source_node import ImportBuilder, NoStandardForm, SourceNode, converter_for
from vaikit.ir.analysis.facts import Fact, state_fact
from vaikit.ir.builder import integers
from vaikit.ir.limits import check_nesting
from vaikit.ir.nodes import DOMAIN, tensor_of

_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "stash_type")
_STAND_IN = "Unsupported"


@dataclass
class _Scope:
    """A scope is the main graph, or one call of a function."""

    opsets: Mapping[str, int]
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)
    layers: tuple[str, ...] = ()
    """These are the layers of the calling node."""
    values: dict[ir.Value, ir.Value | None] = field(default_factory=dict)


class Importer:
    def __init__(self, source: ir.Model, weights: Weights, bindings: Mapping[str, str]) -> None:
        self.builder = ImportBuilder()
        self.unsupported: dict[ir.Node, str] = {}
        """These stand in for nodes with no form in opset 17, which do no harm if no output needs them."""
        self.bindable: dict[str, None] = {}
        """--bind may give these names, of the nodes and operators that were met."""
        self._source, self._weights, self._bindings = source, weights, bindings
        self._main = _Scope(source.opset_imports)
        self._depth = 0
        # A few float64 values in a float32 model are there for their precision.
        carriers = (*source.graph.inputs, *source.graph.initializers.values())
        is_double = any(value.dtype == ir.DataType.DOUBLE and len(value.shape or ()) > 1 for value in carriers)
        self._made_float32 = (*_HALF_TYPES, *[ir.DataType.DOUBLE] * is_double)

    def _type(self, dtype: ir.DataType) -> ir.TensorType:
        return ir.TensorType(ir.DataType.FLOAT if dtype in self._made_float32 else dtype)

    def run(self, inputs: Sequence[DeclaredInput], *, open_batch: bool) -> None:
        """`inputs` take the place of those values of the file, whether or not a node makes them there."""
        for each in inputs:
            value = ir.Value(name=each.name, type=self._type(each.dtype), shape=each.shape(open_batch=open_batch))
            self._main.values[each.source] = value
            self.builder.main.inputs.append(value)
        self._copy_nodes(self._source.graph, self._main)

    def imported(self, value: ir.Value, scope: _Scope | None = None) -> ir.Value:
        """Returns what a value of the file has become. A weight is read when it is first needed."""
        values = (scope or self._main).values
        if value not in values and value.const_value is not None:
            values[value] = self.builder.initializer(self._array(value.const_value), value.name or "constant")
        if (new := values.get(value)) is None:
            raise ValueError(f"nothing makes the tensor {value.name!r}")
        return new

    def _optional(self, value: ir.Value | None, scope: _Scope) -> ir.Value | None:
        """An input is left out either by its node, or by the caller of the function that the node is in."""
        return None if value is None or scope.values.get(value, value) is None else self.imported(value, scope)

    def _array(self, tensor: ir.TensorProtocol) -> np.ndarray:
        array = self._weights.read(tensor)
        return array.astype(np.float32) if tensor.dtype in self._made_float32 else array

    def _copy_nodes(self, graph: ir.Graph | ir.Function, scope: _Scope) -> None:
        check_nesting(self._depth)
        self._depth += 1
        for node in graph:
            self.builder.layers = scope.layers or _layers(node)
            inputs = [self._optional(value, scope) for value in node.inputs]
            for old, new in zip(node.outputs, self._convert(node, inputs, scope), strict=False):
                if old.name and scope.values.setdefault(old, new) is new and new is not None and new not in inputs:
                    self._describe(new, old)
        self._depth -= 1

    def _describe(self, new: ir.Value, old: ir.Value) -> None:
        """Stated sizes go stale when a model is edited. So only types and ranks are taken, where none is found."""
        producer, fact = new.producer(), self.builder.facts[new]
        if producer is None:
            return
        new.name = old.name
        if not isinstance(old.type, ir.TensorType) or (fact.type is not None and fact.dims is not None):
            return
        new.type = fact.type or self._type(old.type.dtype)
        if old.shape is not None and self._depth == 1:
            new.shape = ir.Shape([None] * len(old.shape))
        self.builder.facts.restate(new)

    def _convert(self, node: ir.Node, inputs: list[ir.Value | None], scope: _Scope) -> Sequence[ir.Value | None]:
        names = (*self.builder.layers[:1], node.op_type, f"{node.domain}::{node.op_type}")
        self.bindable.update(dict.fromkeys(names))
        if keys := [name for name in names if name in self._bindings]:
            return self._bind(keys[0], node, inputs)
        attributes = self._attributes(node, inputs, scope)
        if node.op_identifier() in self._source.functions:
            return self._inline(self._source.functions[node.op_identifier()], inputs, attributes, scope.opsets)
        present = [bool(value.name) for value in node.outputs]
        opset = scope.opsets.get(node.domain, scope.opsets.get("ai.onnx", 1))
        call = SourceNode(self.builder, node.op_type, node.domain, opset, list(inputs), attributes, present)
        try:
            return self._convert_call(call)
        except NoStandardForm as problem:
            stand_in = ir.Node(DOMAIN, _STAND_IN, inputs, num_outputs=len(node.outputs))
            self.unsupported[stand_in] = f"{node.op_type} {problem}"
            return self.builder.add(stand_in).outputs

    def _convert_call(self, call: SourceNode) -> Sequence[ir.Value | None]:
        if call.domain == DOMAIN:
            raise NoStandardForm("holds code or positions that only a file from `vaikit quantize` may")
        if (call.domain, call.op_type) == ("", "Constant") and "value" in call.attributes:
            return [self.builder.initializer(call.get("value").numpy(), self.builder.layer)]
        if not call.domain and call.op_type in windows.WINDOWS:
            windows.spell_out_same_padding(call)
        converter = converter_for(call)
        if converter and (result := converter(call)) is not None:
            return [result]
        if call.domain:
            return call.emit()
        _mend_ranks(call)
        if call.op_type == "Pad" and (result := windows.pad_before_cropping(call)) is not None:
            return [result]
        if call.op_type == "CastLike" and (like := call.fact(1).dtype) is not None:
            return [call.op("Cast", call.inputs[0], to=like)]
        if converter is None and needs_definition(call):
            return self._expand(call)
        drop_foreign_attributes(call)
        return call.emit()

    def _attributes(self, node: ir.Node, inputs: Sequence[ir.Value | None], scope: _Scope) -> dict[str, ir.Attr]:
        attributes = {}
        for name, written in node.attributes.items():
            attribute = scope.attributes.get(written.ref_attr_name or "") if written.is_ref() else written
            if attribute is None:
                continue
            content = attribute.value
            if attribute.type == ir.AttributeType.TENSOR:
                content = tensor_of(self._array(content))
            elif attribute.type == ir.AttributeType.GRAPH:
                content = self._body(content, self._body_inputs(node, inputs), scope)
            elif attribute.type == ir.AttributeType.INT and name in _TYPE_ATTRIBUTES and content in self._made_float32:
                content = int(ir.DataType.FLOAT)
            elif attribute.type in (ir.AttributeType.TENSORS, ir.AttributeType.GRAPHS):
                raise ValueError(f"node {node.name!r} has a list of tensors or graphs as an attribute")
            attributes[name] = ir.Attr(name, attribute.type, content)
        return attributes

    def _body_inputs(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> list[Fact]:
        """Returns only types and ranks, which hold in every iteration."""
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
                new.type = self._type(value.type.dtype)
            body.inputs.append(new)
        with self.builder.inside(body):
            self._copy_nodes(old, scope)
            for value in old.outputs:
                body.outputs.append(own_value(self.builder, self.imported(value, scope), body.outputs))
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

    def _expand(self, call: SourceNode) -> list[ir.Value | None]:
        function, defaults, names = definition_of(call)
        results = self._inline(function, call.values(), {**defaults, **call.attributes}, {"": call.opset})
        by_name = {value.name: result for value, result in zip(function.outputs, results, strict=True)}
        return [by_name.get(name) for name in names]

    def _bind(self, key: str, node: ir.Node, inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
        given = [value for value in inputs if value is not None]
        for value in given:
            if value.producer() is not None:
                self.builder.facts.state(value)
        bound = python_node(self._bindings[key], given, self.builder.layers[0], [(None, None)] * len(node.outputs))
        return self.builder.add(bound).outputs


def _mend_ranks(call: SourceNode) -> None:
    """Exporters write ranks that onnxruntime tolerates and shape inference does not."""
    if call.op_type == "Range":
        for index, value in enumerate(call.inputs):
            if call.fact(index).dims == (1,):
                call.inputs[index] = call.op("Squeeze", value)
    if call.op_type == "STFT" and len(call.fact(0).dims or ()) == 2:
        call.inputs[0] = call.op("Unsqueeze", call.inputs[0], integers([2]))


def _layers(node: ir.Node) -> tuple[str, ...]:
    """Returns the node's name, as Netron shows it, and the module that PyTorch says it came from."""
    name = node.name or next((value.name for value in node.outputs if value.name), node.op_type)
    with contextlib.suppress(SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError):
        module = ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])[-2]
        if module and isinstance(module, str):
            return (name, module)
    return (name,)
