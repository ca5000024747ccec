"""Turns the builder's graph into ONNX, with the user's names."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from vaikit.constraints.fallbacks import Fallback, set_fallback
from vaikit.frontends.tensorflow.naming import title
from vaikit.frontends.tensorflow.nodes import TfNode
from vaikit.frontends.tensorflow.raw_graph import OnnxNode, RawGraph, Scope, Tensor
from vaikit.frontends.tensorflow.translations import TRANSLATIONS, Site
from vaikit.frontends.tensorflow.translations.site import onnx_type
from vaikit.frontends.tensorflow.values import UnsupportedError
from vaikit.ir.names import UniqueNames
from vaikit.ir.nodes import DOMAIN, IR_VERSION, OPSET, constant_value, set_layers

_OWN_REASON = ("DFT", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Identity")


def describe(value: ir.Value, tensor: Tensor) -> ir.Value:
    """Gives the value the tensor's type and shape."""
    value.type = ir.TensorType(onnx_type(tensor.dtype))
    value.shape = None if tensor.shape.rank is None else ir.Shape(tensor.shape.as_list())
    return value


class OnnxWriter:
    def __init__(self, builder: RawGraph, layers: Mapping[TfNode, str], in_float: Collection[TfNode]) -> None:
        """`in_float` has the nodes whose complex arithmetic must not reach the DPU."""
        self._in_float = in_float
        self.failures: dict[TfNode, str] = {}
        self._builder = builder
        self._layers = layers
        self._names = UniqueNames()
        self._values: dict[str, ir.Value] = {}
        self._nodes: dict[Scope, list[ir.Node]] = defaultdict(list)
        self._initializers: dict[tuple, ir.Value] = {}

    def model(self, input_names: Sequence[str], output_names: Sequence[str]) -> ir.Model:
        main = self._builder.main
        self._names = UniqueNames([*input_names, *output_names])
        for name, tensor in zip(input_names, main.inputs, strict=True):
            value = self._values[tensor.name] = describe(ir.Value(name=name), tensor)
            for axis, size in enumerate(tensor.shape):
                if size is None and value.shape is not None:
                    value.shape[axis] = ir.SymbolicDim(f"{name}:{axis}")
        needed, emitted = self._builder.needed(main.outputs), set()
        for operation in self._builder.graph.get_operations():
            node = self._builder.onnx_nodes.get(operation)
            if operation not in needed or node in emitted:
                continue
            if node is not None:
                emitted.add(node)
                self._add(operation, [self._onnx_node(node)])
            elif operation.type not in ("Const", "Placeholder"):
                self._add(operation, self._translated(operation))
        graph = self._graph(main, "main", output_names)
        for value in self._initializers.values():
            if value.uses():
                graph.register_initializer(value)
        graph.opset_imports.update({"": OPSET} | ({DOMAIN: 1} if any(n.domain == DOMAIN for n in graph) else {}))
        return ir.Model(graph, ir_version=IR_VERSION, producer_name="vaikit")

    def _array(self, tensor: Tensor) -> np.ndarray | None:
        if tensor.op.type != "Const":
            return None
        if tensor.op in self._builder.constants:
            return self._builder.constants[tensor.op]
        return np.asarray(tf.make_ndarray(tensor.op.get_attr("value")))

    def _initializer(self, array: np.ndarray, operation: Any) -> ir.Value:
        key = (array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest())
        if key not in self._initializers:
            name = self._names.claim(f"{title(self._builder.origin(operation)[1])}/constant")
            self._initializers[key] = constant_value(array, name)
        return self._initializers[key]

    def _value(self, tensor: Tensor) -> ir.Value:
        if tensor.name not in self._values:
            array = self._array(tensor)
            if array is None:
                name = self._names.claim(f"{title(self._builder.origin(tensor.op)[1])}/variable")
                self._values[tensor.name] = describe(ir.Value(name=name), tensor)
            else:
                self._values[tensor.name] = self._initializer(array, tensor.op)
        return self._values[tensor.name]

    def _add(self, operation: Any, nodes: Sequence[ir.Node], scope: Scope | None = None) -> None:
        own_scope, source = self._builder.origin(operation)
        for node in nodes:
            is_helper = len(nodes) > 1 and node.op_type in ("Transpose", "Cast", "Reshape", "Unsqueeze", "Identity")
            self._label(node, source, f"{title(source)}/{node.op_type}" if is_helper else title(source))
        self._nodes[scope or own_scope] += nodes

    def _label(self, node: ir.Node, source: TfNode, name: str) -> None:
        node.name = self._names.claim(name)
        if source in self._in_float and node.op_type not in _OWN_REASON:
            set_fallback(node, Fallback.COMPLEX)
        set_layers(node, [self._layers.get(source, title(source))])
        for index, value in enumerate(node.outputs):
            value.name = self._names.claim(f"{node.name}:{index}")

    def _graph(self, scope: Scope, name: str, output_names: Sequence[str] = ()) -> ir.Graph:
        """An output must be made inside its graph, and be no other output too."""
        outputs: list[ir.Value] = []
        made = set(self._nodes[scope])
        for tensor in scope.outputs:
            value = self._value(tensor)
            if value.producer() not in made or value in outputs:
                copy = ir.node("Identity", [value])
                self._add(tensor.op, [copy], scope)
                value = describe(copy.outputs[0], tensor)
            outputs.append(value)
        for value, output_name in zip(outputs, output_names, strict=False):
            value.name = output_name
        inputs = [self._value(tensor) for tensor in scope.inputs]
        return ir.Graph(inputs, outputs, nodes=self._nodes[scope], name=self._names.claim(name))

    def _onnx_node(self, node: OnnxNode) -> ir.Node:
        attributes = {
            name: self._graph(value, name) if isinstance(value, Scope) else value
            for name, value in node.attributes.items()
        }
        inputs = [None if tensor is None else self._value(tensor) for tensor in node.inputs]
        result = ir.node(node.op_type, inputs, attributes, domain=node.domain, num_outputs=len(node.outputs))
        for value, tensor in zip(result.outputs, node.outputs, strict=True):
            self._values[tensor.name] = describe(value, tensor)
        return result

    def _translated(self, operation: Any) -> list[ir.Node]:
        source = self._builder.origin(operation)[1]
        site = Site(
            operation, list(map(self._value, operation.inputs)), lambda array: self._initializer(array, operation)
        )
        try:
            if operation.type not in TRANSLATIONS:
                raise UnsupportedError(f"it needs {operation.type}, for which vaikit has no form")
            results = TRANSLATIONS[operation.type](site)
        except UnsupportedError as error:
            self.failures.setdefault(source, str(error))
            return []
        for tensor, value in zip(operation.outputs, results if isinstance(results, list) else [results], strict=True):
            self._values[tensor.name] = describe(value, tensor) if value.producer() in site.nodes else value
        return site.nodes
