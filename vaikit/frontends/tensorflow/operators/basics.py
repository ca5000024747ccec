"""Lowers constants, shapes, variables and random numbers."""

import functools

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.tensorflow.graph_def import dims_of
from vaikit.frontends.tensorflow.lowering import GENERIC_HANDLERS, Context, lowers
from vaikit.frontends.tensorflow.program import VARIABLES
from vaikit.frontends.tensorflow.raw_graph import Tensor, assume_shape, filled_like, sizes_of
from vaikit.frontends.tensorflow.values import Complex, Value, Variable, as_complex, is_complex
from vaikit.ir.limits import check_tensor_size

generic = functools.partial(lowers, table=GENERIC_HANDLERS)

_UNIFORM = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
_NORMAL = ("RandomStandardNormal", "StatelessRandomNormal", "StatelessRandomNormalV2")
_WHOLE = ("RandomUniformInt", "StatelessRandomUniformInt", "StatelessRandomUniformIntV2")


@generic("Const")
def constant(context: Context) -> np.ndarray:
    stored = context.attribute("value").tensor
    check_tensor_size(f"The constant {context.node.name!r}", dims_of(stored.tensor_shape) or ())
    if tf.as_dtype(stored.dtype) in (tf.variant, tf.resource):
        raise UnsupportedError("it is a list or a resource that was frozen into a constant; give the SavedModel")
    return np.asarray(tf.make_ndarray(stored))


def _measured(value: Value) -> Value:
    return value.real if isinstance(value, Complex) else value


@generic("Shape", "ShapeN", "VariableShape")
def shape(context: Context, *values: Value) -> list[Value]:
    dtype = tf.as_dtype(context.attribute("out_type").type)
    return [
        np.array(x.shape, dtype.as_numpy_dtype) if isinstance(x, np.ndarray) else context.raw.shape_of(x, dtype)
        for x in map(_measured, values)
    ]


@generic("Rank")
def rank(context: Context, x: Value) -> Value:
    known = tf.TensorShape(x.shape).rank
    return tf.rank(_measured(x)) if known is None else np.array(known, np.int32)


@generic("Size")
def size(context: Context, x: Value) -> Value:
    dtype, known = tf.as_dtype(context.attribute("out_type").type), tf.TensorShape(x.shape).num_elements()
    return tf.size(_measured(x), dtype) if known is None else np.array(known, dtype.as_numpy_dtype)


@lowers("EnsureShape")
def ensure_shape(context: Context, x: Value) -> Tensor:
    return assume_shape(tf.identity(x), dims_of(context.attribute("shape").shape))


@lowers("ZerosLike", "OnesLike")
def constant_like(context: Context, x: Value) -> Value:
    value = np.array(context.op == "OnesLike", tf.as_dtype(x.dtype).as_numpy_dtype)
    if tf.TensorShape(x.shape).is_fully_defined():
        return np.full(tuple(x.shape), value)
    return filled_like(x, value)


@lowers("Empty")
def empty(context: Context, sizes: Value) -> Tensor:
    return tf.fill(sizes, tf.zeros([], context.dtype("dtype")))


@lowers("BroadcastArgs")
def broadcast_shapes(context: Context, *shapes: Value) -> Tensor:
    rank = max(sizes.shape[0] for sizes in shapes)
    one, other = (tf.pad(sizes, [[rank - sizes.shape[0], 0]], constant_values=1) for sizes in shapes)
    return tf.where(tf.equal(one, 1), other, one)


@generic(*VARIABLES)
def variable(context: Context) -> Variable:
    return Variable(context.node.name)


@generic("ReadVariableOp")
def read_variable(context: Context, value: Value) -> Value:
    return value


@generic("VarIsInitializedOp", "IsVariableInitialized")
def is_initialized(context: Context, value: Value) -> np.ndarray:
    return np.array(True)


@generic("AssignVariableOp", "Assign")
def assign(context: Context, target: Variable, value: Value) -> Value:
    context.variables[target.name] = as_complex(context.builder, value) if is_complex(value) else value
    return value


@lowers("AssignAddVariableOp", "AssignAdd", "AssignSubVariableOp", "AssignSub")
def accumulate(context: Context, target: Variable, change: Value) -> Value:
    value, change = context.tensors(context.variables[target.name], change)
    return assign(context, target, value + change if "Add" in context.op else value - change)


@lowers("ResourceScatterUpdate", "ResourceScatterNdUpdate")
def assign_part(context: Context, target: Variable, indices: Value, updates: Value) -> Value:
    (value,) = context.tensors(context.variables[target.name])
    indices = indices if "Nd" in context.op else tf.expand_dims(indices, -1)
    return assign(context, target, tf.tensor_scatter_nd_update(value, indices, updates))


@generic("StatelessRandomGetKeyCounter", "StatelessRandomGetAlg", "StatelessRandomGetKeyCounterAlg")
def random_key(context: Context, *seed: Value) -> list[Value]:
    """onnxruntime has a generator of its own, so nothing reads these."""
    return [tf.constant(0)] * 3


def _noise(context: Context, op_type: str, sizes: Value) -> Tensor:
    like = tf.fill(sizes, 0.0)
    return context.builder.onnx(op_type, [like], like.shape)


@lowers(*_UNIFORM, *_NORMAL, *_WHOLE)
def draw(context: Context, sizes: Value, *settings: Value) -> Tensor:
    drawn = _noise(context, "RandomNormalLike" if context.op in _NORMAL else "RandomUniformLike", sizes)
    if context.op not in _WHOLE:
        return drawn
    low, high = context.tensors(*settings[-2:])
    return tf.minimum(low + tf.cast(drawn * tf.cast(high - low, tf.float32), low.dtype), high - 1)


@lowers("Multinomial", "StatelessMultinomial")
def draw_classes(context: Context, logits: Value, count: Value, *seed: Value) -> Tensor:
    """The largest logit, after Gumbel noise is added, has the right distribution."""
    batch, classes = sizes_of(logits)
    noise = -tf.math.log(-tf.math.log(_noise(context, "RandomUniformLike", [batch, count, classes])))
    return tf.argmax(logits[:, None] + noise, 2, context.dtype("output_dtype"))
