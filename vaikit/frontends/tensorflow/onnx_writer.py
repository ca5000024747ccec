"""Writes the raw graph as ONNX, under the user's names. This is TensorFlow's adapter to the emitters."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from vaikit.constraints.fallbacks import Fallback, set_fallback
from vaikit.frontends.edges import own_value
from vaikit.frontends.emitters import UnsupportedError, emit
from vaikit.frontends.emitters.reductions import REDUCTIONS
from vaikit.frontends.tensorflow.naming import layer_of, title
from vaikit.frontends.tensorflow.nodes import TfNode
from vaikit.frontends.tensorflow.raw_graph import OnnxNode, RawGraph, Scope, Tensor
from vaikit.ir.analysis.facts import SHAPE_LIKE_SIZE
from vaikit.ir.analysis.shapes import infer_node
from vaikit.ir.builder import GraphBuilder
from vaikit.ir.nodes import constant_of, remove_dead_nodes

_OWN_REASON = ("DFT", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Identity")
_HELPERS = ("Transpose", "Cast", "Reshape", "Unsqueeze", "Identity")


def _onnx_type(dtype: Any) -> ir.DataType:
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise UnsupportedError(f"it works on {dtype.name} values, and vaikit computes only with numbers")
    return ir.DataType.from_numpy(np.dtype(dtype.as_numpy_dtype))


def describe(value: ir.Value, tensor: Tensor) -> ir.Value:
    """Gives the value the tensor's type and shape."""
    value.type = ir.TensorType(_onnx_type(tensor.dtype))
    value.shape = None if tensor.shape.rank is None else ir.Shape(tensor.shape.as_list())
    return value


class OnnxWriter(GraphBuilder):
    """TensorFlow has checked every operator and knows the shapes best, so its word overrides ONNX's inference."""

    folds_shape_arithmetic = False

    def __init__(self, raw: RawGraph, in_float: Collection[TfNode]) -> None:
        """`in_float` has the nodes whose complex arithmetic must not reach the DPU."""
        super().__init__()
        self.failures: dict[TfNode, str] = {}
        self._raw, self._in_float = raw, in_float
        self._values: dict[str, ir.Value] = {}
        self._constants: dict[tuple, ir.Value] = {}
        self._unnamed: list[ir.Node] = []
        self._graphs: dict[Scope, ir.Graph] = defaultdict(lambda: ir.Graph([], [], nodes=[]), {raw.main: self.main})

    def model(self, input_names: Sequence[str], output_names: Sequence[str]) -> ir.Model:
        main = self._raw.main
        for name in (*input_names, *output_names):
            self.names.claim(name)
        for name, tensor in zip(input_names, main.inputs, strict=True):
            value = self._values[tensor.name] = describe(ir.Value(name=name), tensor)
            value.shape = ir.Shape(f"{name}:{axis}" if size is None else size for axis, size in enumerate(tensor.shape))
        needed = self._raw.needed(main.outputs)
        for operation in self._raw.graph.get_operations():
            is_leaf = operation.type in ("Const", "Placeholder") and operation not in self._raw.onnx_nodes
            if operation in needed and not is_leaf and operation.outputs[0].name not in self._values:
                self._write(operation)
        outputs = self._outputs(main)
        for value, name in zip(outputs, output_names, strict=True):
            value.name = name
        return self.finish("main", list(map(self._value, main.inputs)), outputs)

    def infer(self, node: ir.Node) -> None:
        infer_node(node)

    def name(self, node: ir.Node) -> None:
        """A node's name depends on how many others its operator needs, so `_label` gives it later."""
        self._unnamed.append(node)

    def initializer(self, array: np.ndarray, name: str) -> ir.Value:
        """Inlining and unrolling repeat weights, so equal constants are made once."""
        key = (array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest())
        if key not in self._constants:
            self._constants[key] = super().initializer(array, name)
        return self._constants[key]

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        """Here a rank may be unknown, and a weight may need transposing."""
        if list(order) == sorted(order):
            return x
        array = constant_of(x)
        return self.op("Transpose", x, perm=list(order)) if array is None else self.constant(array.transpose(order))

    def _value(self, tensor: Tensor) -> ir.Value:
        if tensor.name not in self._values:
            stem = title(self._raw.origin(tensor.op)[1])
            if tensor.op.type == "Const":
                array = self._raw.constants.get(tensor.op)
                array = np.asarray(tf.make_ndarray(tensor.op.get_attr("value"))) if array is None else array
                self._values[tensor.name] = self.initializer(array, f"{stem}/constant")
            else:
                self._values[tensor.name] = describe(ir.Value(name=self.names.claim(f"{stem}/variable")), tensor)
        return self._values[tensor.name]

    def _write(self, operation: Any) -> None:
        (scope, source), node = self._raw.origin(operation), self._raw.onnx_nodes.get(operation)
        with self.inside(self._graphs[scope]):
            self.layer = layer_of(source)
            try:
                results = self._emit(operation) if node is None else self._add_onnx(node)
            except (UnsupportedError, ValueError) as error:
                advice = "; fix the model's input shapes with --shape" if isinstance(error, ValueError) else ""
                self.failures.setdefault(source, f"{error}{advice}")
                results = []
        for tensor, value in zip((node or operation).outputs, results, strict=False):
            self._values[tensor.name] = describe(value, tensor) if value.producer() in self._unnamed else value
        self._label(source)

    def _label(self, source: TfNode) -> None:
        for node in self._unnamed:
            is_helper = len(self._unnamed) > 1 and node.op_type in _HELPERS
            node.name = self.names.claim(f"{title(source)}/{node.op_type}" if is_helper else title(source))
            if source in self._in_float and node.op_type not in _OWN_REASON:
                set_fallback(node, Fallback.COMPLEX)
            for index, value in enumerate(node.outputs):
                value.name = self.names.claim(f"{node.name}:{index}")
        self._unnamed.clear()

    def _outputs(self, scope: Scope) -> list[ir.Value]:
        outputs: list[ir.Value] = []
        for tensor in scope.outputs:
            value, source = self._value(tensor), self._raw.origin(tensor.op)[1]
            with self.inside(self._graphs[scope]):
                self.layer = layer_of(source)
                outputs.append(own_value(self, value, outputs))
            if outputs[-1] is not value:
                describe(outputs[-1], tensor)
                self._label(source)
        return outputs

    def _body(self, scope: Scope, name: str) -> ir.Graph:
        body = self._graphs[scope]
        body.name = self.names.claim(name)
        body.inputs.extend(map(self._value, scope.inputs))
        body.outputs.extend(self._outputs(scope))
        remove_dead_nodes(body)
        return body

    def _add_onnx(self, node: OnnxNode) -> Sequence[ir.Value]:
        bodies = {name: self._body(scope, name) for name, scope in node.attributes.items() if isinstance(scope, Scope)}
        inputs = [None if tensor is None else self._value(tensor) for tensor in node.inputs]
        new = ir.node(node.op_type, inputs, node.attributes | bodies, domain=node.domain, num_outputs=len(node.outputs))
        return self.add(new).outputs

    def _emit(self, operation: Any) -> list[ir.Value]:
        inputs: list[ir.Value | None] = list(map(self._operand, operation.inputs))
        if operation.type in (*REDUCTIONS, "All") and _lists_all_axes(operation.inputs[1].op):
            inputs[1] = None
        attributes = {name: _plain(operation.get_attr(name)) for name in operation.node_def.attr}
        shape = operation.outputs[0].shape
        results = emit(self, operation.type, *inputs, **attributes, result_dims=shape.as_list() if shape else None)
        pairs = zip(results if isinstance(results, list) else [results], operation.outputs, strict=False)
        return [self.cast(value, _onnx_type(tensor.dtype)) for value, tensor in pairs]

    def _operand(self, tensor: Tensor) -> ir.Value:
        """Axes and sizes must often be constants, and TensorFlow can work some out that are written as sums."""
        value, size = self._value(tensor), tensor.shape.num_elements()
        if value.const_value is None and tensor.dtype.is_integer and size is not None and size <= SHAPE_LIKE_SIZE:
            array = tf.get_static_value(tensor)
            return value if array is None else self.constant(np.asarray(array, tensor.dtype.as_numpy_dtype))
        return value


def _lists_all_axes(operation: Any) -> bool:
    """For a tensor of unknown rank, TensorFlow writes "all axes" as a range up to that rank."""
    if operation.type != "Range":
        return False
    return operation.inputs[1].op.type == "Rank" and not tf.get_static_value(operation.inputs[0])


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, tf.DType):
        return _onnx_type(attribute)
    return attribute.decode() if isinstance(attribute, bytes) else attribute
