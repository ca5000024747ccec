"""These operators sort rows into numbered groups."""

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.tensorflow.lowering import Context, lowers
from vaikit.frontends.tensorflow.raw_graph import Tensor, size_of, sizes_of, zero_like
from vaikit.frontends.tensorflow.values import Value

_EXTREMES = {"Max": tf.reduce_max, "Min": tf.reduce_min, "Prod": tf.reduce_prod}


def _rows(data: Value, groups: Value) -> tuple[Tensor, Tensor]:
    """Returns the data with one leading axis, and each row's group."""
    if len(groups.shape) != 1:
        data, groups = tf.reshape(data, [-1, *sizes_of(data)[len(groups.shape) :]]), tf.reshape(groups, [-1])
    return tf.convert_to_tensor(data), tf.cast(groups, tf.int32)


def _per_row(values: Tensor, rows: Tensor) -> Tensor:
    return values[(..., *[None] * (rows.shape.rank - 1))]


def _sums(rows: Tensor, groups: Tensor, count: Value) -> Tensor:
    """Rows of no group go to a spare one."""
    zeros = tf.fill([count + 1, *sizes_of(rows)[1:]], zero_like(rows))
    places = tf.where((groups < 0) | (groups >= count), count, groups)
    return tf.tensor_scatter_nd_add(zeros, places[:, None], rows)[:-1]


def _combined(kind: str, rows: Tensor, groups: Tensor, count: Value) -> Tensor:
    if kind in _EXTREMES:
        neutral = {"Max": rows.dtype.min, "Min": rows.dtype.max, "Prod": 1}[kind]
        is_member = _per_row(tf.equal(tf.range(count)[:, None], groups), rows)
        return _EXTREMES[kind](tf.where(is_member, rows, tf.constant(neutral, rows.dtype)), 1)
    if kind == "Sum":
        return _sums(rows, groups, count)
    members = _per_row(tf.cast(tf.maximum(_members(groups, count), 1), rows.dtype), rows)
    return tf.raw_ops.Div(x=_sums(rows, groups, count), y=members if kind == "Mean" else tf.sqrt(members))


def _members(groups: Tensor, count: Value) -> Tensor:
    return _sums(tf.fill(sizes_of(groups), 1), groups, count)


def _count(groups: Tensor, given: Value = None) -> Value:
    if given is None:
        return tf.reduce_max(tf.pad(groups + 1, [[0, 1]]))
    return int(given) if isinstance(given, np.ndarray) else tf.cast(given, tf.int32)


@lowers(*(f"UnsortedSegment{kind}" for kind in ("Sum", *_EXTREMES)))
def unsorted_segments(context: Context, data: Value, groups: Value, count: Value) -> Tensor:
    rows, groups = _rows(data, groups)
    return _combined(context.op.removeprefix("UnsortedSegment"), rows, groups, _count(groups, count))


@lowers(*(f"Segment{kind}" for kind in ("Sum", "Mean", *_EXTREMES)))
def sorted_segments(context: Context, data: Value, groups: Value) -> Tensor:
    kind, (rows, groups) = context.op.removeprefix("Segment"), _rows(data, groups)
    combined = _combined(kind, rows, groups, count := _count(groups))
    if kind not in ("Max", "Min"):
        return combined
    return tf.where(_per_row(_members(groups, count) > 0, rows), combined, zero_like(rows))


@lowers(*(f"SparseSegment{kind}{end}" for kind in ("Sum", "Mean", "SqrtN") for end in ("", "WithNumSegments")))
def sparse_segments(context: Context, data: Value, indices: Value, *grouping: Value) -> Tensor:
    kind = context.op.removeprefix("SparseSegment").removesuffix("WithNumSegments")
    rows, groups = _rows(tf.gather(data, indices), grouping[0])
    return _combined(kind, rows, groups, _count(groups, *grouping[1:]))


@lowers("Bincount", "DenseBincount")
def count_values(context: Context, values: Value, count: Value, weights: Value) -> Tensor:
    if context.op == "DenseBincount" and len(values.shape) == 2:
        return _count_in_rows(context, *context.tensors(values, count, weights))
    values = tf.cast(tf.reshape(values, [-1]), tf.int32)
    if tf.TensorShape(weights.shape).num_elements() == 0:
        weights = tf.fill(sizes_of(values), tf.ones([], weights.dtype))
    return _limited(context, _sums(tf.reshape(weights, [-1]), values, _count(values, count)))


def _count_in_rows(context: Context, values: Tensor, count: Tensor, weights: Tensor) -> Tensor:
    hits = tf.cast(tf.equal(values[..., None], tf.range(count)), weights.dtype)
    return _limited(context, tf.reduce_sum(hits if weights.shape.num_elements() == 0 else hits * weights[..., None], 1))


def _limited(context: Context, counts: Tensor) -> Tensor:
    return tf.minimum(counts, 1) if context.op == "DenseBincount" and context.attribute("binary_output").b else counts


@lowers("DynamicPartition")
def partition(context: Context, data: Value, groups: Value) -> list[Tensor]:
    rows, groups = _rows(data, groups)
    count = context.attribute("num_partitions").i
    return [tf.gather(rows, tf.where(tf.equal(groups, group))[:, 0]) for group in range(count)]


@lowers("DynamicStitch", "ParallelDynamicStitch")
def stitch(context: Context, *parts: Value) -> Tensor:
    pairs = map(_rows, parts[len(parts) // 2 :], parts[: len(parts) // 2])
    rows, places = (tf.concat(list(column), 0) for column in zip(*pairs, strict=True))
    zeros = tf.fill([_count(places), *sizes_of(rows)[1:]], zero_like(rows))
    return tf.tensor_scatter_nd_update(zeros, places[:, None], rows)


@lowers("TensorScatterMax", "TensorScatterMin")
def scatter_extremes(context: Context, x: Value, points: Value, updates: Value) -> Tensor:
    depth, sizes = size_of(points, -1), sizes_of(x)
    if not isinstance(depth, int):
        raise UnsupportedError("the length of its indices is unknown")
    places, count = 0, 1
    for axis in range(depth):
        places, count = places * sizes[axis] + tf.cast(points[..., axis], tf.int32), count * sizes[axis]
    extremes = tf.reshape(_combined(context.op[-3:], *_rows(updates, places), count), sizes)
    return tf.maximum(x, extremes) if context.op.endswith("Max") else tf.minimum(x, extremes)


@lowers("SparseTensorDenseMatMul")
def sparse_product(context: Context, points: Value, values: Value, sizes: Value, x: Value) -> Tensor:
    row = int(context.attribute("adjoint_a").b)
    terms = tf.gather(tf.transpose(x) if context.attribute("adjoint_b").b else x, points[:, 1 - row]) * values[:, None]
    rows, groups = _rows(terms, points[:, row])
    return _sums(rows, groups, _count(groups, sizes[row, ...]))
