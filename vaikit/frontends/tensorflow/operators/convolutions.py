"""These operators on images are convolutions or products in another form."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.emitters.registry import setting
from vaikit.frontends.tensorflow.lowering import Context, lowers
from vaikit.frontends.tensorflow.raw_graph import Tensor, size_of, sizes_of
from vaikit.frontends.tensorflow.raw_operators import evaluate
from vaikit.frontends.tensorflow.values import Value


def _block(context: Context, settings: tuple[Value, ...]) -> list[int]:
    return setting(settings[0], "block_shape") if context.op.endswith("ND") else [context.attribute("block_size").i] * 2


def _cropped(x: Tensor, crops: Value) -> Tensor:
    if isinstance(crops, np.ndarray):
        return x[(slice(None), *(slice(before, -after or None) for before, after in crops.tolist()))]
    axes = range(crops.shape[0])
    crops = tf.cast(crops, tf.int32)
    return x[(slice(None), *(slice(crops[axis, 0], size_of(x, axis + 1) - crops[axis, 1]) for axis in axes))]


def _padded(x: Value, pads: Value) -> Tensor:
    others = [[1, len(x.shape) - 1 - pads.shape[0]], [0, 0]]
    return tf.pad(x, np.pad(pads, others) if isinstance(pads, np.ndarray) else tf.pad(pads, others))


@lowers("SpaceToBatchND", "SpaceToBatch")
def space_to_batch(context: Context, x: Value, *settings: Value) -> Tensor:
    block = _block(context, settings)
    padded = _padded(x, settings[-1])
    batch, *sizes = sizes_of(padded)
    count, outer, rest = len(block), [size // gap for size, gap in zip(sizes, block, strict=False)], sizes[len(block) :]
    split = tf.reshape(padded, [batch, *(size for pair in zip(outer, block, strict=True) for size in pair), *rest])
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, split.shape.rank)]
    result = tf.reshape(tf.transpose(split, order), [batch * math.prod(block), *outer, *rest])
    context.interleaved[result.name] = x, block, settings[-1]
    return result


@lowers("BatchToSpaceND", "BatchToSpace")
def batch_to_space(context: Context, x: Value, *settings: Value) -> Tensor:
    block, crops = _block(context, settings), settings[-1]
    if (dilated := _as_dilated_convolution(context, x, block, crops)) is not None:
        return dilated
    batch, *sizes = sizes_of(x)
    count, batch = len(block), batch // math.prod(block)
    split = tf.reshape(x, [*block, batch, *sizes])
    order = [count, *(axis for inner in range(count) for axis in (count + 1 + inner, inner))]
    joined = tf.transpose(split, [*order, *range(2 * count + 1, split.shape.rank)])
    full = [size * gap for size, gap in zip(sizes, block, strict=False)]
    return _cropped(tf.reshape(joined, [batch, *full, *sizes[count:]]), crops)


def _as_dilated_convolution(context: Context, y: Tensor, block: list[int], crops: Value) -> Tensor | None:
    """TensorFlow writes a dilated convolution as a plain one between SpaceToBatchND and BatchToSpaceND."""
    operation = y.op
    if operation.type == "AddV2" and operation.inputs[1].shape.rank == 1:
        dilated = _as_dilated_convolution(context, operation.inputs[0], block, crops)
        return None if dilated is None else dilated + operation.inputs[1]
    is_sequence = operation.type == "Squeeze" and operation.get_attr("squeeze_dims") in ([1], [-3])
    operation = operation.inputs[0].op if is_sequence else operation
    if operation.type not in ("Conv2D", "DepthwiseConv2dNative") or not _is_plain(operation):
        return None
    source, kernel = operation.inputs
    if is_sequence:
        if source.op.type != "ExpandDims" or tf.get_static_value(source.op.inputs[1]) not in (1, -3):
            return None
        source = source.op.inputs[0]
    x, gaps, pads = context.interleaved.get(source.name, (None, None, None))
    if gaps != block or len(block) != 2 - is_sequence:
        return None
    if isinstance(pads, np.ndarray) and isinstance(crops, np.ndarray):
        spare = np.minimum(pads, crops)
        pads, crops = pads - spare, crops - spare
    x = _padded(x, pads)
    settings: dict[str, Any] = {"strides": [1] * 4, "padding": "VALID", "dilations": [1, *[1] * is_sequence, *block, 1]}
    y = getattr(tf.raw_ops, operation.type)(input=tf.expand_dims(x, 1) if is_sequence else x, filter=kernel, **settings)
    return _cropped(tf.squeeze(y, [1]) if is_sequence else y, crops)


def _is_plain(convolution: Any) -> bool:
    plain = {"padding": b"VALID", "data_format": b"NHWC", "strides": [1] * 4, "dilations": [1] * 4}
    return all(convolution.get_attr(name) == value for name, value in plain.items())


@lowers("ExtractImagePatches")
def patches(context: Context, x: Value) -> Tensor:
    """Each place in the window is one strided slice."""
    window, strides, rates = (context.attribute(name).list.i for name in ("ksizes", "strides", "rates"))
    for axis in (2, 1):
        size, stride, span = size_of(x, axis), strides[axis], (window[axis] - 1) * rates[axis]
        if context.attribute("padding").s == b"SAME":
            spare = span - (size - 1) % stride
            total = max(spare, 0) if isinstance(spare, int) else tf.maximum(spare, 0)
            x = tf.pad(x, [[total // 2, total - total // 2] if other == axis else [0, 0] for other in range(4)])
        slices = [slice(start, (start - span) or None, stride) for start in range(0, span + 1, rates[axis])]
        x = tf.concat([x[(*[slice(None)] * axis, each)] for each in slices], 3)
    return x


@lowers("ResizeArea", "ResizeBicubic", "ScaleAndTranslate")
def resample(context: Context, x: Value, sizes: Value, *placement: Value) -> Tensor:
    """These are linear along each axis, so TensorFlow's own result on a unit matrix gives their weights."""
    x = tf.cast(x, tf.float32)
    for axis, equation in enumerate(("nhwc,yh->nywc", "nhwc,yw->nhyc")):
        size, wanted = x.shape[axis + 1], setting(sizes, "size")[axis]
        if size is None:
            raise UnsupportedError("the size of its image is unknown; fix the model's input shapes with --shape")
        settings = [
            np.array([setting(value, "scale")[axis], neutral], np.float32)
            for value, neutral in zip(placement, (1, 0), strict=False)
        ]
        unit = np.eye(size, dtype=np.float32).reshape(1, size, 1, size)
        (weights,) = evaluate(context.node, [unit, np.array([wanted, 1], np.int32), *settings])
        x = tf.einsum(equation, x, tf.constant(weights.reshape(wanted, size)))
    return x
