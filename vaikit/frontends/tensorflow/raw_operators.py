"""Applies one of TensorFlow's own operators: at once to constants, and otherwise in the builder's graph."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.tensorflow.graph_def import argument_types, dims_of, is_pure, narrowed, op_def
from vaikit.frontends.tensorflow.nodes import TfNode
from vaikit.frontends.tensorflow.raw_graph import RawGraph, Shape, Tensor, assume_shape
from vaikit.frontends.tensorflow.values import Value
from vaikit.ir.limits import check_tensor_size

# A constant that an operator expands beyond this many values stays a computation.
_LARGEST_EXPANSION = 2**22
# Stands for an unknown size in a partly known shape.
_UNKNOWN = np.iinfo(np.int32).min + 1
# They only move values, so they can be applied to partly known shapes. Their data is the first or all of their inputs.
_MOVES_FIRST = {"StridedSlice", "Slice", "GatherV2", "Unpack", "SplitV", "Reshape", "Squeeze", "ExpandDims", "Cast"}
_MOVES_ALL = {"Pack", "ConcatV2"}
_SHAPE_INPUT = {"Reshape": 1, "BroadcastTo": 1, "Fill": 0, "Conv2DBackpropInput": 0, "Conv3DBackpropInputV2": 0}
_LONGEST_SHAPE = 64


def run_operator(node: TfNode, inputs: Sequence[Any], narrow: bool = True) -> list[Any]:
    """Calls the node's operator. Its types follow `inputs`; with `narrow`, so do those that attributes give."""
    definition = op_def(node.op)
    arguments, remaining, implied = {}, list(inputs), set()
    for argument in definition.input_arg:
        count = len(argument_types(node.definition, argument))
        taken, remaining = remaining[:count], remaining[count:]
        arguments[argument.name] = taken if argument.number_attr or argument.type_list_attr else taken[0]
        implied |= {argument.type_attr, argument.number_attr, argument.type_list_attr}
    for attribute in definition.attr:
        if attribute.name not in implied:
            arguments[attribute.name] = _attribute(node.attribute(attribute.name), attribute.type, narrow)
    parameters = _parameters(node.op)
    renamed = (parameter for parameter in parameters if parameter not in arguments)
    keywords = {name if name in parameters else next(renamed): value for name, value in arguments.items()}
    return tf.nest.flatten(getattr(tf.raw_ops, node.op)(**keywords))


@functools.cache
def _parameters(op: str) -> list[str]:
    """Returns Python's names for an operator's arguments. A few differ from the graph's, but they keep their order."""
    return list(inspect.signature(getattr(tf.raw_ops, op)).parameters)


def _attribute(attribute: Any, kind: str, narrow: bool) -> Any:
    field = {"string": "s", "int": "i", "float": "f", "bool": "b"}
    if kind.startswith("list("):
        return list(getattr(attribute.list, field.get(kind[5:-1], kind[5:-1])))
    if kind == "type":
        return narrowed(attribute.type) if narrow else tf.as_dtype(attribute.type)
    return dims_of(attribute.shape) if kind == "shape" else getattr(attribute, field.get(kind, kind))


def evaluate(node: TfNode, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    with context.eager_mode(), tf.device("CPU"):
        results = run_operator(node, [tf.constant(value) for value in inputs], narrow=False)
        return [np.asarray(result.numpy()) for result in results]


def fold(node: TfNode, inputs: Sequence[Value]) -> list[np.ndarray] | None:
    """Returns the node's outputs, if they are constants of a reasonable size."""
    if not is_pure(node.definition) or not all(isinstance(value, np.ndarray) for value in inputs):
        return None
    with tf.Graph().as_default():
        stand_ins = [
            tf.constant(value)
            if value.size <= _LONGEST_SHAPE
            else tf.raw_ops.Placeholder(dtype=value.dtype, shape=value.shape)
            for value in inputs
        ]
        shapes = [result.shape for result in run_operator(node, stand_ins, narrow=False)]
    largest = max(_LARGEST_EXPANSION, sum(value.size for value in inputs))
    if any((shape.num_elements() or 0) > largest for shape in shapes):
        return None
    return evaluate(node, inputs)


class RawOperators:
    """Applies raw operators, and follows shapes that are partly known, so that their known sizes become constants."""

    def __init__(self, builder: RawGraph) -> None:
        self._builder = builder
        self._partial: dict[str, np.ndarray] = {}

    def apply(self, node: TfNode, inputs: Sequence[Value]) -> list[Value]:
        if not all(isinstance(value, np.ndarray) or tf.is_tensor(value) for value in inputs):
            raise UnsupportedError("it is applied to a list or a resource")
        results = run_operator(node, [self._builder.tensor(value) for value in inputs])
        if node.op in _SHAPE_INPUT:
            shape = self.as_shape(inputs[_SHAPE_INPUT[node.op]])
            if results[0].shape.rank in (None, shape.rank):
                results[0].set_shape(shape)
        for result in results:
            check_tensor_size(f"The output of {node.name!r}", result.shape.as_list() if result.shape.rank else ())
        if node.op in _MOVES_FIRST | _MOVES_ALL and results[0].dtype in (tf.int32, tf.int64):
            return self._moved(node, inputs, results)
        return results

    def as_shape(self, sizes: Value) -> Shape:
        """Returns what is known of a shape that is held in a vector."""
        known = self._known(sizes)
        if known is None or known.ndim != 1:
            return tf.TensorShape(None)
        return tf.TensorShape([None if size < 0 else size for size in known])

    def filled(self, sizes: Value, value: Value) -> Tensor:
        return assume_shape(tf.fill(sizes, value), self.as_shape(sizes))

    def shape_of(self, tensor: Tensor, dtype: Any) -> Value:
        if tensor.shape.rank is None:
            return tf.shape(tensor, dtype)
        sizes = np.array([_UNKNOWN if size is None else size for size in tensor.shape], dtype.as_numpy_dtype)
        return self._partly(sizes, tf.shape(tensor, dtype))

    def _known(self, value: Value) -> np.ndarray | None:
        if isinstance(value, np.ndarray):
            return value
        if value.name in self._partial:
            return self._partial[value.name]
        if value.dtype in (tf.int32, tf.int64) and 0 < (value.shape.num_elements() or 0) <= _LONGEST_SHAPE:
            return np.full(value.shape, _UNKNOWN, value.dtype.as_numpy_dtype)
        return None

    def _partly(self, known: np.ndarray, tensor: Tensor) -> Value:
        if not (known == _UNKNOWN).any():
            return known
        self._partial[tensor.name] = known
        return tensor

    def _moved(self, node: TfNode, inputs: Sequence[Value], results: list[Tensor]) -> list[Value]:
        data = len(inputs) - (node.op == "ConcatV2") if node.op in _MOVES_ALL else 1
        known = [self._known(value) for value in inputs[:data]]
        arrays = [value for value in [*known, *inputs[data:]] if isinstance(value, np.ndarray)]
        if len(arrays) < len(inputs) or all((value == _UNKNOWN).all() for value in arrays[:data]):
            return results
        return [self._partly(*pair) for pair in zip(evaluate(node, arrays), results, strict=True)]
