"""Lowers the functions of real numbers that ONNX lacks."""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters.registry import setting
from vaikit.frontends.tensorflow.lowering import Context, lowers
from vaikit.frontends.tensorflow.raw_graph import Tensor, size_of, zero_like
from vaikit.frontends.tensorflow.values import Value


def angle(y: Tensor, x: Tensor) -> Tensor:
    """Returns the angle of the point (x, y), in -pi..pi. A zero of either sign counts as positive."""
    is_steep = tf.abs(y) > tf.abs(x)
    larger, smaller = tf.where(is_steep, y, x), tf.where(is_steep, x, y)
    small_angle = tf.atan(smaller / tf.where(tf.equal(larger, 0), 1.0, larger))
    half_turn = tf.where(y < 0, -math.pi, math.pi)
    return tf.where(is_steep, half_turn / 2 - small_angle, tf.where(x < 0, small_angle + half_turn, small_angle))


def _log1p(x: Tensor) -> Tensor:
    return tf.where(tf.abs(x) < 1e-2, x * (1 - x * (1 / 2 - x * (1 / 3))), tf.math.log(1 + x))


def _expm1(x: Tensor) -> Tensor:
    return tf.where(tf.abs(x) < 1e-2, x * (1 + x * (1 / 2 + x * (1 / 6))), tf.exp(x) - 1)


def _zero_where_zero(test: Tensor, otherwise: Tensor) -> Tensor:
    return tf.where(tf.equal(test, 0), zero_like(otherwise), otherwise)


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "Atan2": angle,
    "DivNoNan": lambda x, y: _zero_where_zero(y, x / y),
    "Erfc": lambda x: 1 - tf.math.erf(x),
    "Expm1": _expm1,
    "IsFinite": lambda x: tf.abs(x) < math.inf,
    "L2Loss": lambda x: tf.reduce_sum(tf.square(x)) / 2,
    "Log1p": _log1p,
    "MulNoNan": lambda x, y: _zero_where_zero(y, x * y),
    "Xdivy": lambda x, y: _zero_where_zero(x, x / y),
    "Xlog1py": lambda x, y: _zero_where_zero(x, x * _log1p(y)),
    "Xlogy": lambda x, y: _zero_where_zero(x, x * tf.math.log(y)),
    "Invert": lambda x: tf.cast(-1 - tf.cast(x, tf.int64), x.dtype),
    "Cross": lambda a, b: _turned(a * _turned(b) - _turned(a) * b),
}


def _turned(vectors: Tensor) -> Tensor:
    return tf.gather(vectors, [1, 2, 0], axis=-1)


@lowers(*_FORMULAS)
def formula(context: Context, *operands: Value) -> Tensor:
    return _FORMULAS[context.op](*context.tensors(*operands))


@lowers("AddN")
def total(context: Context, *terms: Value) -> Tensor:
    return functools.reduce(tf.add, context.tensors(*terms))


@lowers("ApproximateEqual")
def approximately_equal(context: Context, x: Value, y: Value) -> Tensor:
    return tf.abs(tf.subtract(x, y)) < context.attribute("tolerance").f


@lowers("Select")
def select_rows(context: Context, condition: Value, *choices: Value) -> Tensor:
    """A vector chooses whole rows."""
    condition, if_true, if_false = context.tensors(condition, *choices)
    if condition.shape.rank == 1:
        condition = condition[(slice(None), *[None] * (if_true.shape.rank - 1))]
    return tf.where(condition, if_true, if_false)


@lowers("LinSpace")
def evenly_spaced(context: Context, *limits: Value) -> Tensor:
    start, stop, count = context.tensors(*limits)
    return start + tf.cast(tf.range(count), tf.float32) * (stop - start) / tf.cast(tf.maximum(count - 1, 1), tf.float32)


@lowers("Cumprod", "CumulativeLogsumexp")
def running_total(context: Context, x: Value, axis: Value) -> Tensor:
    """A table holds, for each result, the elements that count towards it."""
    axis = setting(axis, "axis") % len(x.shape)
    places = tf.range(size_of(x, axis))
    lead = (places[:, None] - places) * (-1 if context.attribute("reverse").b else 1)
    counts = (lead >= int(context.attribute("exclusive").b))[(..., *[None] * (len(x.shape) - axis - 1))]
    elements = tf.expand_dims(x, axis)
    if context.op == "Cumprod":
        return tf.reduce_prod(tf.where(counts, elements, tf.ones([], x.dtype)), axis + 1)
    table = tf.where(counts, elements, -math.inf)
    peak = tf.maximum(tf.reduce_max(table, axis + 1), np.finfo(np.float32).min)
    return peak + tf.math.log(tf.reduce_sum(tf.exp(table - tf.expand_dims(peak, axis + 1)), axis + 1))


@lowers("Bucketize")
def bucketize(context: Context, x: Value) -> Tensor:
    boundaries = np.array(context.attribute("boundaries").list.f, np.float32)
    return tf.reduce_sum(tf.cast(tf.cast(x, tf.float32)[..., None] >= boundaries, tf.int32), -1)


@lowers("LowerBound", "UpperBound")
def search_sorted(context: Context, rows: Value, values: Value) -> Tensor:
    is_before = tf.less if context.op == "LowerBound" else tf.less_equal
    return tf.reduce_sum(tf.cast(is_before(rows[:, None, :], values[:, :, None]), context.dtype("out_type")), -1)


@lowers("InTopK", "InTopKV2")
def in_top_k(context: Context, scores: Value, targets: Value, count: Value = None) -> Tensor:
    better = tf.cast(tf.greater(scores, tf.gather(scores, targets[:, None], batch_dims=1)), targets.dtype)
    return tf.reduce_sum(better, 1) < (context.attribute("k").i if count is None else count)


@lowers("TopK")
def top_k(context: Context, x: Value) -> list[Tensor]:
    return list(tf.math.top_k(x, context.attribute("k").i))


@lowers("NthElement")
def nth_element(context: Context, x: Value, place: Value) -> Tensor:
    sign = 1 if context.attribute("reverse").b else -1
    return tf.math.top_k(x * sign, place + 1).values[..., -1] * sign
