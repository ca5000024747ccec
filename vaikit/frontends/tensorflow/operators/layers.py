"""Lowers biases, normalization, products, recurrent cells and simulated quantization."""

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters.registry import setting
from vaikit.frontends.tensorflow import control_flow
from vaikit.frontends.tensorflow.lowering import Context, lowers
from vaikit.frontends.tensorflow.raw_graph import Tensor, size_of, sizes_of
from vaikit.frontends.tensorflow.values import Value
from vaikit.ir.nodes import DOMAIN, FIX_POINT

FAKE_QUANTIZERS = ("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
SYMMETRIC_QUANTIZERS = ("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")


def _channel_axis(context: Context) -> int:
    is_first = "data_format" in context.node.definition.attr and context.attribute("data_format").s.startswith(b"NC")
    return 1 if is_first else -1


def _per_channel(context: Context, x: Value, vector: Value) -> Value:
    return vector if _channel_axis(context) == -1 else vector[(..., *[None] * (len(x.shape) - 2))]


@lowers("BiasAdd", "BiasAddV1")
def add_bias(context: Context, x: Value, bias: Value) -> Tensor:
    return tf.add(x, _per_channel(context, x, bias))


def _normalized(context: Context, x: Value, scale: Value, offset: Value, mean: Value, variance: Value) -> Tensor:
    factor = scale * (1 / np.sqrt(variance) if isinstance(variance, np.ndarray) else tf.math.rsqrt(variance))
    return tf.multiply(x, _per_channel(context, x, factor)) + _per_channel(context, x, offset - mean * factor)


@lowers("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(context: Context, x: Value, scale: Value, offset: Value, *moments: Value) -> list[Value]:
    """Layer normalization is also written so, in training mode."""
    epsilon, (mean, variance) = np.float32(context.attribute("epsilon").f), moments
    if not context.attribute("is_training").b:
        return [_normalized(context, x, scale, offset, mean, variance + epsilon), mean, variance]
    axes = [axis for axis in range(len(x.shape)) if axis != _channel_axis(context) % len(x.shape)]
    centred = x - _per_channel(context, x, mean := tf.reduce_mean(x, axes))
    variance = tf.reduce_mean(tf.square(centred), axes)
    y = centred * _per_channel(context, x, scale * tf.math.rsqrt(variance + epsilon)) + _per_channel(context, x, offset)
    count = tf.cast(tf.size(x) // tf.size(mean), tf.float32)
    found, share = [mean, variance * count / tf.maximum(count - 1, 1)], context.attribute("exponential_avg_factor").f
    if share != 1:
        found = [old + share * (new - old) for old, new in zip(moments, found, strict=True)]
    return [y, *found]


@lowers("BatchNormWithGlobalNormalization")
def old_batch_norm(context: Context, x: Value, mean: Value, variance: Value, *affine: Value) -> Tensor:
    offset, scale = affine[0], affine[1] if context.attribute("scale_after_normalization").b else np.float32(1)
    return _normalized(context, x, scale, offset, mean, variance + np.float32(context.attribute("variance_epsilon").f))


@lowers("MatMul")
def matmul(context: Context, x: Value, weights: Value) -> Value:
    """A recurrent layer's inputs are projected for all steps at once, which lets that work leave the loop."""
    read = context.list_reads.get(x.name) if tf.is_tensor(x) else None
    if read is None or not isinstance(weights, np.ndarray) or context.attribute("transpose_a").b:
        return context.raw.apply(context.node, [x, weights])
    steps, index = read
    return tf.gather(tf.matmul(steps, weights.T if context.attribute("transpose_b").b else weights), index)


@lowers("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(context: Context, logits: Value, labels: Value) -> list[Tensor]:
    if context.op.startswith("Sparse"):
        labels = tf.cast(tf.equal(tf.cast(labels, tf.int32)[:, None], tf.range(size_of(logits, 1))), tf.float32)
    return [-tf.reduce_sum(labels * tf.nn.log_softmax(logits), 1), tf.nn.softmax(logits) - labels]


@lowers("LSTMBlockCell")
def lstm_cell(context: Context, x: Value, cell: Value, hidden: Value, *weights: Value) -> list[Tensor]:
    kernel, peep_input, peep_forget, peep_output, bias = weights
    gates = tf.split(tf.matmul(tf.concat([x, hidden], 1), kernel) + bias, 4, 1)
    if context.op == "BlockLSTMV2":
        keep, forget, new, output = gates
    else:
        keep, new, forget, output = gates
        forget += context.attribute("forget_bias").f
    peeps, limit = context.attribute("use_peephole").b, context.attribute("cell_clip").f
    if peeps:
        keep, forget = keep + cell * peep_input, forget + cell * peep_forget
    keep, forget, new = tf.sigmoid(keep), tf.sigmoid(forget), tf.tanh(new)
    cell = new * keep + cell * forget
    if limit > 0:
        cell = tf.minimum(tf.maximum(cell, -limit), limit)
    output, squashed = tf.sigmoid(output + cell * peep_output if peeps else output), tf.tanh(cell)
    return [keep, cell, forget, output, new, squashed, squashed * output]


@lowers("BlockLSTM", "BlockLSTMV2")
def lstm(context: Context, length: Value, x: Value, *rest: Value) -> list[Value]:
    length, x, cell, hidden = context.tensors(length, x, *rest[:2])
    wanted = sorted(context.node.used or ())

    def step(values: list[Value]) -> list[Value]:
        time, cell, hidden, *histories = values
        results = lstm_cell(context, tf.gather(x, time), cell, hidden, *rest[2:])
        histories = [
            tf.tensor_scatter_nd_update(history, time[None, None], results[output][None])
            for history, output in zip(histories, wanted, strict=True)
        ]
        return [time + 1, results[1], results[6], *histories]

    blank = tf.fill([size_of(x, 0), *sizes_of(cell)], 0.0)
    first = [tf.zeros([], tf.int64), cell, hidden, *[blank] * len(wanted)]
    histories = control_flow.loop(context.builder, first, lambda values: values[0] < length, step)[3:]
    return [dict(zip(wanted, histories, strict=True)).get(output) for output in range(7)]


@lowers("GRUBlockCell")
def gru_cell(context: Context, x: Value, hidden: Value, *weights: Value) -> list[Tensor]:
    gate_kernel, kernel, gate_bias, bias = weights
    reset, update = tf.split(tf.sigmoid(tf.matmul(tf.concat([x, hidden], 1), gate_kernel) + gate_bias), 2, 1)
    new = tf.tanh(tf.matmul(tf.concat([x, hidden * reset], 1), kernel) + bias)
    return [reset, update, new, new + update * (hidden - new)]


@lowers(*FAKE_QUANTIZERS)
def fake_quantize(context: Context, x: Value, *limits: Value) -> Tensor:
    """A signed grid with a power-of-two step becomes a FixPoint. Any other is computed in float."""
    given = [setting(limit, "range") for limit in limits] or [context.attribute(end).f for end in ("min", "max")]
    low, high = np.array(given, np.float32)
    if not (low.any() or high.any()):
        return tf.multiply(x, 0.0)
    first, last = int(context.attribute("narrow_range").b), 2 ** context.attribute("num_bits").i - 1
    # TensorFlow nudges the range, so that zero lies on the grid.
    scale = (high - low) / np.float32(last - first)
    zero = np.floor(np.clip(first - low / scale, first, last) + 0.5).astype(np.float32)
    low, high = (first - zero) * scale, (last - zero) * scale
    if np.ndim(scale) == 0 and first == 0 and 2 * zero == last + 1 <= 256 and np.log2(scale) % 1 == 0:
        x = context.builder.onnx(FIX_POINT, [x], x.shape, domain=DOMAIN, position=-int(np.log2(scale)))
        if last == 255:
            return x
        # Fewer bits only narrow the range. That is written as other quantizers write it, which a rewrite knows.
        return tf.raw_ops.ClipByValue(t=tf.round(x / scale), clip_value_min=-zero, clip_value_max=zero - 1) * scale
    return tf.floor((tf.minimum(tf.maximum(x, low), high) - low) / scale + 0.5) * scale + low


@lowers(*SYMMETRIC_QUANTIZERS)
def quantize_and_dequantize(context: Context, x: Value, low: Value, high: Value) -> Tensor:
    axis, bits = context.attribute("axis").i, context.attribute("num_bits").i
    others = [other for other in range(len(x.shape)) if other != axis]
    if not context.attribute("range_given").b:
        low, high = tf.reduce_min(x, others), tf.reduce_max(x, others)
    shape = [1 if other in others else -1 for other in range(len(x.shape))]
    low, high = tf.reshape(low, shape), tf.reshape(high, shape)
    signed_range = context.attribute("narrow_range").b - 2 ** (bits - 1), 2 ** (bits - 1) - 1
    first, last = signed_range if context.attribute("signed_input").b else (0, 2**bits - 1)
    step = tf.maximum(tf.maximum(low / first if first else 0.0, high / last), np.finfo(np.float32).tiny)
    scaled = tf.minimum(tf.maximum(x / step, first), last)
    return (tf.floor(scaled + 0.5) if context.attribute("round_mode").s == b"HALF_UP" else tf.round(scaled)) * step
