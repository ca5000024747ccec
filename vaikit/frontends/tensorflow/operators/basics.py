"""Lowers constants, shapes, variables and random numbers."""

import functools

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.tensorflow.graph_def import dims_of
from vaikit.frontends.tensorflow.lowering import GENERIC_HANDLERS, Conversion, lowers
from vaikit.frontends.tensorflow.nodes import TfNode
from vaikit.frontends.tensorflow.program import VARIABLES
from vaikit.frontends.tensorflow.raw_graph import Tensor, filled_like, sizes_of
from vaikit.frontends.tensorflow.values import Complex, Value, Variable, as_complex, is_complex
from vaikit.ir.limits import check_tensor_size

generic = functools.partial(lowers, table=GENERIC_HANDLERS)

_UNIFORM = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
_NORMAL = ("RandomStandardNormal", "StatelessRandomNormal", "StatelessRandomNormalV2")
_WHOLE = ("RandomUniformInt", "StatelessRandomUniformInt", "StatelessRandomUniformIntV2")


@generic("Const")
def constant(conversion: Conversion, node: TfNode) -> np.ndarray:
    stored = node.attribute("value").tensor
    check_tensor_size(f"The constant {node.name!r}", dims_of(stored.tensor_shape) or ())
    if tf.as_dtype(stored.dtype) in (tf.variant, tf.resource):
        raise UnsupportedError("it is a list or a resource that was frozen into a constant; give the SavedModel")
    return np.asarray(tf.make_ndarray(stored))


def _measured(value: Value) -> Value:
    return value.real if isinstance(value, Complex) else value


@generic("Shape", "ShapeN", "VariableShape")
def shape(conversion: Conversion, node: TfNode, *values: Value) -> list[Value]:
    dtype = tf.as_dtype(node.attribute("out_type").type)
    return [
        np.array(x.shape, dtype.as_numpy_dtype) if isinstance(x, np.ndarray) else conversion.raw.shape_of(x, dtype)
        for x in map(_measured, values)
    ]


@generic("Rank")
def rank(conversion: Conversion, node: TfNode, x: Value) -> Value:
    known = tf.TensorShape(x.shape).rank
    return tf.rank(_measured(x)) if known is None else np.array(known, np.int32)


@generic("Size")
def size(conversion: Conversion, node: TfNode, x: Value) -> Value:
    dtype, known = tf.as_dtype(node.attribute("out_type").type), tf.TensorShape(x.shape).num_elements()
    return tf.size(_measured(x), dtype) if known is None else np.array(known, dtype.as_numpy_dtype)


@lowers("EnsureShape")
def ensure_shape(conversion: Conversion, node: TfNode, x: Value) -> Tensor:
    x = tf.identity(x)
    x.set_shape(dims_of(node.attribute("shape").shape))
    return x


@lowers("ZerosLike", "OnesLike")
def constant_like(conversion: Conversion, node: TfNode, x: Value) -> Value:
    value = np.array(node.op == "OnesLike", tf.as_dtype(x.dtype).as_numpy_dtype)
    if tf.TensorShape(x.shape).is_fully_defined():
        return np.full(tuple(x.shape), value)
    return filled_like(x, value)


@lowers("Empty")
def empty(conversion: Conversion, node: TfNode, sizes: Value) -> Tensor:
    return tf.fill(sizes, tf.zeros([], node.dtype("dtype")))


@lowers("BroadcastArgs")
def broadcast_shapes(conversion: Conversion, node: TfNode, *shapes: Value) -> Tensor:
    rank = max(sizes.shape[0] for sizes in shapes)
    one, other = (tf.pad(sizes, [[rank - sizes.shape[0], 0]], constant_values=1) for sizes in shapes)
    return tf.where(tf.equal(one, 1), other, one)


@generic(*VARIABLES)
def variable(conversion: Conversion, node: TfNode) -> Variable:
    return Variable(node.name)


@generic("ReadVariableOp")
def read_variable(conversion: Conversion, node: TfNode, value: Value) -> Value:
    return value


@generic("VarIsInitializedOp", "IsVariableInitialized")
def is_initialized(conversion: Conversion, node: TfNode, value: Value) -> np.ndarray:
    return np.array(True)


@generic("AssignVariableOp", "Assign")
def assign(conversion: Conversion, node: TfNode, target: Variable, value: Value) -> Value:
    conversion.variables[target.name] = as_complex(conversion.builder, value) if is_complex(value) else value
    return value


@lowers("AssignAddVariableOp", "AssignAdd", "AssignSubVariableOp", "AssignSub")
def accumulate(conversion: Conversion, node: TfNode, target: Variable, change: Value) -> Value:
    value, change = conversion.tensors(conversion.variables[target.name], change)
    return assign(conversion, node, target, value + change if "Add" in node.op else value - change)


@lowers("ResourceScatterUpdate", "ResourceScatterNdUpdate")
def assign_part(conversion: Conversion, node: TfNode, target: Variable, indices: Value, updates: Value) -> Value:
    (value,) = conversion.tensors(conversion.variables[target.name])
    indices = indices if "Nd" in node.op else tf.expand_dims(indices, -1)
    return assign(conversion, node, target, tf.tensor_scatter_nd_update(value, indices, updates))


@generic("StatelessRandomGetKeyCounter", "StatelessRandomGetAlg", "StatelessRandomGetKeyCounterAlg")
def random_key(conversion: Conversion, node: TfNode, *seed: Value) -> list[Value]:
    """onnxruntime has a generator of its own, so nothing reads these."""
    return [tf.constant(0)] * 3


@lowers(*_UNIFORM, *_NORMAL, *_WHOLE)
def draw(conversion: Conversion, node: TfNode, sizes: Value, *settings: Value) -> Tensor:
    like = tf.fill(sizes, 0.0)
    drawn = conversion.builder.onnx(
        "RandomNormalLike" if node.op in _NORMAL else "RandomUniformLike", [like], like.shape
    )
    if node.op not in _WHOLE:
        return drawn
    low, high = conversion.tensors(*settings[-2:])
    return tf.minimum(low + tf.cast(drawn * tf.cast(high - low, tf.float32), low.dtype), high - 1)


@lowers("Multinomial", "StatelessMultinomial")
def draw_classes(conversion: Conversion, node: TfNode, logits: Value, count: Value, *seed: Value) -> Tensor:
    """The largest logit, after Gumbel noise is added, has the right distribution."""
    batch, classes = sizes_of(logits)
    like = tf.fill([batch, count, classes], 0.0)
    noise = -tf.math.log(-tf.math.log(conversion.builder.onnx("RandomUniformLike", [like], like.shape)))
    return tf.argmax(logits[:, None] + noise, 2, node.dtype("output_dtype"))
