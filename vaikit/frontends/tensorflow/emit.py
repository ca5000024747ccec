"""Turns the builder's graph into ONNX. tf2onnx converts the plain operators, one at a time.

Alone, an operator keeps its layer's name and fails by itself, and none of tf2onnx's whole-graph passes runs.
"""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf
import tf2onnx.onnx_opset  # noqa: F401  Importing it registers the handlers.
from tf2onnx import graph as tf2onnx_graph
from tf2onnx import handler, tf_utils, utils

from vaikit.frontends.tensorflow.builder import Builder, OnnxNode, Scope, Tensor
from vaikit.frontends.tensorflow.naming import title
from vaikit.frontends.tensorflow.nodes import Node
from vaikit.ir.names import UniqueNames
from vaikit.ir.nodes import DOMAIN, IR_VERSION, OPSET, set_layers


@functools.cache
def tf2onnx_handlers() -> dict[str, tuple[Callable[..., None], dict[str, Any]]]:
    return dict(handler.tf_op.create_mapping(OPSET, None))


def _dims(tensor: Tensor) -> list[int | None] | None:
    return None if tensor.shape.rank is None else tensor.shape.as_list()


def describe(value: ir.Value, tensor: Tensor) -> ir.Value:
    """Gives the value the tensor's type and shape."""
    dims = _dims(tensor)
    value.type = ir.TensorType(ir.DataType(tf_utils.map_tf_dtype(tensor.dtype)))
    value.shape = None if dims is None else ir.Shape(dims)
    return value


class Emitter:
    def __init__(self, builder: Builder, layer_of: Callable[[Node], str]) -> None:
        self.failures: dict[Node, str] = {}
        self._builder = builder
        self._layer_of = layer_of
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
        needed, emitted = self._needed(), set()
        for operation in self._builder.graph.get_operations():
            node = self._builder.onnx_nodes.get(operation)
            if operation not in needed or node in emitted:
                continue
            if node is not None:
                emitted.add(node)
                self._add(operation, [self._onnx_node(node)])
            elif operation.type not in ("Const", "Placeholder"):
                self._add(operation, self._converted(operation))
        graph = self._graph(main, "main", output_names)
        for value in self._initializers.values():
            if value.uses():
                graph.register_initializer(value)
        graph.opset_imports.update({"": OPSET} | ({DOMAIN: 1} if any(n.domain == DOMAIN for n in graph) else {}))
        return ir.Model(graph, ir_version=IR_VERSION, producer_name="vaikit")

    def _needed(self) -> set[Any]:
        """The builder also holds discarded trials of loop bodies."""
        needed, waiting = set(), list(self._builder.main.outputs)
        while waiting:
            operation = waiting.pop().op
            if operation in needed:
                continue
            needed.add(operation)
            waiting += operation.inputs
            if node := self._builder.onnx_nodes.get(operation):
                waiting += [tensor for tensor in node.inputs if tensor is not None]
                waiting += [t for scope in node.attributes.values() if isinstance(scope, Scope) for t in scope.outputs]
        return needed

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
            self._initializers[key] = ir.val(name, const_value=ir.tensor(array, name=name))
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

    def _label(self, node: ir.Node, source: Node, name: str) -> None:
        node.name = self._names.claim(name)
        set_layers(node, [self._layer_of(source)])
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
            name: self._graph(value, name) if isinstance(value, Scope) else value for name, value in node.attributes.items()
        }
        inputs = [None if tensor is None else self._value(tensor) for tensor in node.inputs]
        result = ir.node(node.op_type, inputs, attributes, domain=node.domain, num_outputs=len(node.outputs))
        for value, tensor in zip(result.outputs, node.outputs, strict=True):
            self._values[tensor.name] = describe(value, tensor)
        return result

    def _converted(self, operation: Any) -> list[ir.Node]:
        source = self._builder.origin(operation)[1]
        wanted = [tensor for tensor in operation.outputs[: 1 if operation.type.startswith("FusedBatchNorm") else None]]
        try:
            graph = ir.serde.deserialize_graph(_through_tf2onnx(operation, list(map(self._array, operation.inputs)), wanted))
        except Exception as error:
            self.failures.setdefault(source, str(error).partition("\n")[0].removeprefix("make_sure failure: "))
            return []
        for value in graph.inputs:
            value.replace_all_uses_with(self._value(operation.inputs[int(str(value.name).split(":")[0].split("_")[1])]))
        for value in graph.initializers.values():
            assert value.const_value is not None
            value.replace_all_uses_with(self._initializer(value.const_value.numpy(), operation))
        ends = [value.producer() for value in graph.outputs]
        for end, tensor in zip(ends, wanted, strict=True):
            assert end is not None and end.inputs[0] is not None
            result = end.inputs[0]
            self._values[tensor.name] = describe(result, tensor) if result.producer() in graph else result
            end.replace_input_with(0, None)
        nodes = [node for node in graph if node not in ends]
        for inner in list(graph.subgraphs()):
            inner.name = self._names.claim("body")
            for value in [*inner.inputs, *inner.initializers.values()]:
                value.name = self._names.claim(f"{title(source)}/variable")
            for node in inner:
                self._label(node, source, f"{title(source)}/{node.op_type}")
        graph.remove(nodes)
        return nodes


def _through_tf2onnx(operation: Any, constants: Sequence[np.ndarray | None], wanted: Sequence[Tensor]) -> onnx.GraphProto:
    """A graph whose inputs are named "input_N:0", and whose outputs each come from an Identity."""
    names = {f"input_{index}:0": tensor for index, tensor in enumerate(operation.inputs)}
    nodes = []
    for name, constant in zip(names, constants, strict=True):
        if constant is None:
            nodes.append(onnx.helper.make_node("Placeholder", [], [name], name[:-2]))
        else:
            value = onnx.numpy_helper.from_array(constant, name)
            nodes.append(onnx.helper.make_node("Const", [], [name], name[:-2], value=value))
    outputs = {f"node:{index}": tensor for index, tensor in enumerate(operation.outputs)}
    attributes, _ = tf_utils.read_tf_node_attrs(operation)
    nodes.append(utils.make_onnx_node_with_attr(operation.type, list(names), list(outputs), name="node", **attributes))
    ends = {f"end_{index}:0": tensor for index, tensor in enumerate(wanted)}
    nodes += [onnx.helper.make_node("Identity", [source], [end], end[:-2]) for source, end in zip(outputs, ends, strict=False)]
    tensors = names | outputs | ends
    shapes = {name: _dims(tensor) for name, tensor in tensors.items()}
    dtypes = {name: tf_utils.map_tf_dtype(tensor.dtype) for name, tensor in tensors.items()}
    graph = tf2onnx_graph.Graph(nodes, shapes, dtypes, opset=OPSET)
    graph.outputs = list(ends)

    node = graph.get_node_by_name("node")
    convert, options = tf2onnx_handlers()[operation.type]
    if options.get("onnx_op"):
        node.type = options["onnx_op"]
    convert(graph, node, **(options | {"tf_op": operation.type, "initialized_tables": {}, "dequantize": False}))
    return graph.make_graph("")
