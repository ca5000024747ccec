"""Inside a graph, sparse and ragged tensors are plain tensors of indices and values."""

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.tensorflow.lowering import Context, lowers
from vaikit.frontends.tensorflow.raw_graph import Tensor, size_of, sizes_of
from vaikit.frontends.tensorflow.values import Value


@lowers("CTCGreedyDecoder")
def decode_greedily(context: Context, logits: Value, lengths: Value) -> list[Tensor]:
    steps, batch, classes = sizes_of(logits)
    logits = tf.transpose(logits, [1, 0, 2])
    best, is_inside = tf.argmax(logits, 2), tf.range(steps) < lengths[:, None]
    is_kept = is_inside & tf.not_equal(best, tf.cast(context.attribute("blank_index").i % classes, tf.int64))
    if context.attribute("merge_repeated").b:
        is_kept &= tf.not_equal(best, tf.pad(best, [[0, 0], [1, 0]], constant_values=-1)[:, :-1])
    counts, points = tf.cumsum(tf.cast(is_kept, tf.int64), 1), tf.where(is_kept)
    indices = tf.stack([points[:, 0], tf.gather_nd(counts, points) - 1], 1)
    costs = -tf.reduce_sum(tf.where(is_inside, tf.reduce_max(logits, 2), 0.0), 1, keepdims=True)
    return [indices, tf.gather_nd(best, points), tf.stack([tf.cast(batch, tf.int64), tf.reduce_max(counts)]), costs]


@lowers("SparseToDense")
def densify(context: Context, indices: Value, sizes: Value, values: Value, default: Value) -> Tensor:
    points = indices if len(indices.shape) == 2 else tf.reshape(indices, [-1, 1])
    values = tf.broadcast_to(values, [size_of(points, 0)])
    return tf.tensor_scatter_nd_update(context.raw.filled(sizes, default), points, values)


@lowers("SparseReorder")
def reorder(context: Context, points: Value, values: Value, sizes: Value) -> list[Tensor]:
    places = tf.convert_to_tensor(points[:, 0])
    for axis in range(1, sizes.shape[0]):
        places = places * sizes[axis] + points[:, axis]
    order = tf.math.top_k(-places, size_of(places, 0)).indices
    return [tf.gather(points, order), tf.gather(values, order)]


def _rows_of(splits: Tensor) -> Tensor:
    """Returns the row of each value of a ragged tensor."""
    return tf.reduce_sum(tf.cast(tf.range(splits[-1])[:, None] >= splits[1:], splits.dtype), 1)


@lowers("RaggedRange")
def ranges(context: Context, *bounds: Value) -> list[Tensor]:
    starts, limits, steps = (tf.reshape(bound, [-1]) for bound in bounds)
    counts = tf.math.ceil(tf.cast(limits - starts, tf.float32) / tf.cast(steps, tf.float32))
    splits = tf.cumsum(tf.pad(tf.cast(tf.maximum(counts, 0), context.dtype("Tsplits")), [[1, 0]]))
    rows = _rows_of(splits)
    start, step = (tf.gather(tf.broadcast_to(each, tf.shape(counts)), rows) for each in (starts, steps))
    return [splits, start + step * tf.cast(tf.range(splits[-1]) - tf.gather(splits, rows), step.dtype)]


@lowers("RaggedTensorToTensor")
def pad_rows(context: Context, shape: Value, values: Value, default: Value, *parts: Value) -> Tensor:
    kinds = list(context.attribute("row_partition_types").list.s)
    if kinds not in ([b"ROW_SPLITS"], [b"FIRST_DIM_SIZE", b"VALUE_ROWIDS"]):
        raise UnsupportedError("it has more than one ragged axis; make the inner ones dense first")
    last = tf.cast(parts[-1], tf.int32)
    if len(parts) == 1:
        splits = last
    else:
        splits = tf.reduce_sum(tf.cast(last < tf.range(tf.cast(parts[0], tf.int32) + 1)[:, None], tf.int32), 1)
    lengths, given = splits[1:] - splits[:-1], shape if len(shape.shape) else np.array([-1, -1])
    height, width = (
        tf.where(given[axis] < 0, natural, tf.cast(given[axis], tf.int32))
        for axis, natural in enumerate((size_of(lengths, 0), tf.reduce_max(tf.pad(lengths, [[0, 1]]))))
    )
    starts, lengths = (tf.pad(each, [[0, height]])[:height, None] for each in (splits, lengths))
    table = tf.concat([values, tf.broadcast_to(default, [1, *sizes_of(values)[1:]])], 0)
    return tf.gather(table, tf.where(tf.range(width) < lengths, starts + tf.range(width), size_of(values, 0)))
