"""Lowers look-ups, masks, diagonals, and older versions of plain operators."""

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.emitters.registry import setting
from vaikit.frontends.tensorflow.lowering import Context, lowers
from vaikit.frontends.tensorflow.raw_graph import Tensor, assume_shape, size_of, sizes_of, zero_like
from vaikit.frontends.tensorflow.values import Value


def _along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Returns the vector, laid along one axis of a tensor of this rank."""
    return vector[tuple(slice(None) if other == axis % rank else None for other in range(rank))]


@lowers("Concat")
def concat(context: Context, axis: Value, *parts: Value) -> Tensor:
    return tf.concat(parts, axis)


@lowers("Reverse")
def reverse(context: Context, x: Value, flags: Value) -> Tensor:
    return tf.reverse(x, np.flatnonzero(setting(flags, "axes")))


@lowers("Gather", "ResourceGather")
def gather(context: Context, table: Value, indices: Value) -> Tensor:
    batch = context.attribute("batch_dims").i if context.op == "ResourceGather" else 0
    return tf.gather(*context.tensors(table, indices), axis=batch, batch_dims=batch)


@lowers("ResourceGatherNd")
def gather_points(context: Context, table: Value, indices: Value) -> Tensor:
    return tf.gather_nd(*context.tensors(table, indices))


@lowers("ScatterNd")
def scatter(context: Context, indices: Value, updates: Value, sizes: Value) -> Tensor:
    return tf.tensor_scatter_nd_add(context.raw.filled(sizes, zero_like(updates)), indices, updates)


@lowers("TensorScatterSub")
def scatter_subtract(context: Context, x: Value, indices: Value, updates: Value) -> Tensor:
    return tf.tensor_scatter_nd_add(x, indices, -updates)


@lowers("InvertPermutation")
def invert_permutation(context: Context, order: Value) -> Tensor:
    return tf.tensor_scatter_nd_update(order, order[:, None], tf.cast(tf.range(size_of(order, 0)), order.dtype))


@lowers("OneHot")
def one_hot(context: Context, indices: Value, depth: Value, on: Value, off: Value) -> Tensor:
    """ONNX's own would count a negative index from the end."""
    axis = context.attribute("axis").i
    classes = _along(tf.range(depth), axis, len(indices.shape) + 1)
    return tf.where(tf.equal(tf.expand_dims(tf.cast(indices, tf.int32), axis), classes), on, off)


@lowers("Roll")
def roll(context: Context, x: Value, shifts: Value, axes: Value) -> Tensor:
    shifts = shifts if len(shifts.shape) else shifts[None]
    for index, axis in enumerate(np.ravel(setting(axes, "axis")).tolist()):
        size = size_of(x, axis)
        x = assume_shape(tf.gather(x, (tf.range(size) - tf.cast(shifts[index], tf.int32)) % size, axis=axis), x.shape)
    return x


@lowers("ReverseSequence")
def reverse_sequences(context: Context, x: Value, lengths: Value) -> Tensor:
    time, batch = context.attribute("seq_dim").i, context.attribute("batch_dim").i
    order = [batch, time, *(axis for axis in range(len(x.shape)) if axis not in (batch, time))]
    steps, lengths = tf.range(size_of(x, time)), tf.cast(lengths, tf.int32)[:, None]
    taken = tf.gather(tf.transpose(x, order), tf.where(steps < lengths, lengths - 1 - steps, steps), batch_dims=1)
    return tf.transpose(taken, np.argsort(order))


def _diagonal_numbers(rows: Value, columns: Value) -> Tensor:
    """Says for each element of a matrix how far above the main diagonal it is."""
    return tf.range(columns) - tf.range(rows)[:, None]


@lowers("MatrixBandPart")
def band_part(context: Context, x: Value, *widths: Value) -> Tensor:
    below, above = (tf.cast(width, tf.int32) for width in widths)
    offsets = _diagonal_numbers(size_of(x, -2), size_of(x, -1))
    kept = tf.where(((below < 0) | (-offsets <= below)) & ((above < 0) | (offsets <= above)), x, zero_like(x))
    return assume_shape(kept, x.shape)


def _one_diagonal(offsets: Value) -> int:
    numbers = set(np.ravel(setting(offsets, "k")).tolist()) if offsets is not None else {0}
    if len(numbers) > 1:
        raise UnsupportedError("it works on a band of diagonals; take them one at a time")
    return numbers.pop()


def _with_diagonal(background: Value, diagonal: Value, offset: int, rows: Value, columns: Value) -> Tensor:
    places = tf.minimum(tf.range(rows)[:, None], tf.range(columns))
    spread = tf.gather(diagonal, tf.minimum(places, size_of(diagonal, -1) - 1), axis=-1)
    return tf.where(tf.equal(_diagonal_numbers(rows, columns), offset), spread, background)


@lowers("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def set_diagonal(context: Context, x: Value, diagonal: Value, offsets: Value = None) -> Tensor:
    return _with_diagonal(x, diagonal, _one_diagonal(offsets), size_of(x, -2), size_of(x, -1))


@lowers("Diag", "MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def from_diagonal(context: Context, diagonal: Value, *settings: Value) -> Tensor:
    if context.op == "Diag" and len(diagonal.shape) != 1:
        raise UnsupportedError("its input is not a vector; use tf.linalg.diag")
    offsets, rows, columns, padding = settings or (None, np.array(-1), np.array(-1), zero_like(diagonal))
    offset, length = _one_diagonal(offsets), size_of(diagonal, -1)
    rows, columns = setting(rows, "num_rows"), setting(columns, "num_cols")
    if rows == columns == -1:
        rows = columns = length + abs(offset)
    else:
        rows = length + max(-offset, 0) if rows == -1 else rows
        columns = length + max(offset, 0) if columns == -1 else columns
    return _with_diagonal(padding, diagonal, offset, rows, columns)


@lowers("DiagPart", "MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def diagonal_of(context: Context, x: Value, offsets: Value = None, padding: Value = None) -> Tensor:
    if context.op == "DiagPart" and len(x.shape) != 2:
        raise UnsupportedError("its input is not a matrix; use tf.linalg.diag_part")
    offset, (*batch, rows, columns) = _one_diagonal(offsets), sizes_of(x)
    top, left = max(-offset, 0), max(offset, 0)
    steps = tf.range(tf.minimum(rows - top, columns - left))
    return tf.gather(tf.reshape(x, [*batch, rows * columns]), (steps + top) * columns + steps + left, axis=-1)


@lowers("InplaceUpdate", "InplaceAdd", "InplaceSub")
def change_rows(context: Context, x: Value, rows: Value, values: Value) -> Tensor:
    scatter = tf.tensor_scatter_nd_update if context.op == "InplaceUpdate" else tf.tensor_scatter_nd_add
    return scatter(x, rows[:, None], -values if context.op == "InplaceSub" else values)


@lowers("UnravelIndex")
def unravel(context: Context, places: Value, sizes: Value) -> Tensor:
    coordinates = []
    for axis in reversed(range(sizes.shape[0])):
        coordinates.append(tf.math.floormod(places, sizes[axis]))
        places = tf.math.floordiv(places, sizes[axis])
    return tf.stack(coordinates[::-1])


@lowers("ListDiff")
def without(context: Context, values: Value, unwanted: Value) -> list[Tensor]:
    places = tf.where(tf.reduce_all(tf.not_equal(values[:, None], unwanted), 1))[:, 0]
    return [tf.gather(values, places), tf.cast(places, context.dtype("out_idx"))]
