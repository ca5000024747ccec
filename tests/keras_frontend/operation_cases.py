"""Arithmetic between layers: TensorFlow's functions in Keras 2, and keras.ops in Keras 3."""

import numpy as np
import tensorflow as tf
from keras import ops

from tests.keras_frontend.building import Case
from tests.keras_frontend.layer_cases import FLAT, IMAGE, K2, K3, STEPS, WORDS, embed, summarize

MATRIX = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
ROW = np.array([1, -2, 3, 0.5], np.float32)


def arithmetic(L, x, y):
    return [x + y, x - 2, 3 - x, x * ROW, 2 / (abs(y) + 1), x / 255, -x, x**2, x // 2, x > y]


def subscripts(L, x):
    return [x[:, 0], x[:, -1, 1:], x[..., ::-1], x[:, 1:8:2, :-2], x[..., 2], x[:, None], x[:, :, None, 1]]


def resized_bytes(L, x):
    """The edges are sharp, so bicubic weights overshoot. At three times the size, no result lies on a half."""
    image = ops.cast(ops.where(x > 0, 255, 0), "uint8")
    return [
        L.Resizing(27, 24)(image),
        L.CenterCrop(27, 24)(image),  # This one casts to float first.
        ops.image.resize(image, (27, 24), "bicubic"),
        L.UpSampling2D(3, None, "bilinear")(image),
    ]


def dynamic_reshape(L, x):
    shape = tf.shape(x)
    return [tf.reshape(x, [shape[0], -1, shape[3]]), tf.reshape(x, [-1, shape[1] * shape[2], 4])]


OPERATIONS = {
    "operators": Case([STEPS, STEPS], arithmetic),
    "equality": Case([WORDS, WORDS], lambda L, x, y: [x == 1, x != 0, x == y], K2, ("live",)),
    "logic_of_numbers": Case(
        [WORDS, WORDS], lambda L, x, y: [ops.logical_and(x, y > 2), ops.logical_or(x, y), ops.logical_not(x * 0.5)], K3
    ),
    "resizing_integers": Case(IMAGE, resized_bytes, K3),
    "subscripts": Case(IMAGE, subscripts, formats=("h5", "live")),
    "operators_and_masks": Case(WORDS, lambda L, x: [summarize(L, embed(L, x) * 2), summarize(L, embed(L, x) + 1)]),
    "tf_matmul": Case(
        [STEPS, STEPS],
        lambda L, x, y: [
            tf.linalg.matmul(x, y, transpose_b=True),
            tf.matmul(x, y, adjoint_a=True),
            x @ MATRIX,
            tf.matmul(x, tf.constant(MATRIX.T), transpose_b=True),
            tf.matmul(np.ones((2, 7), np.float32), x),
            tf.tensordot(x, tf.constant(MATRIX), 1),
            tf.tensordot(x, tf.ones((7, 4, 2)), [[1, 2], [0, 1]]),
        ],
        K2,
    ),
    "tf_einsum": Case(
        [STEPS, STEPS],
        lambda L, x, y: [tf.einsum("bid,bjd->bij", x, y), tf.einsum("...d,de->...e", x, MATRIX)],
        K2,
        ("live",),
    ),
    "tf_functions": Case(
        STEPS,
        lambda L, x: [
            *(function(x) for function in (tf.nn.relu, tf.nn.relu6, tf.nn.silu, tf.nn.gelu, tf.nn.elu, tf.nn.softmax)),
            *(function(x) for function in (tf.sigmoid, tf.tanh, tf.exp, tf.square, tf.sign, tf.floor, tf.identity)),
            *(function(tf.abs(x) + 1) for function in (tf.sqrt, tf.math.rsqrt, tf.math.log)),
            tf.nn.leaky_relu(x, 0.1),
            tf.nn.gelu(x, approximate=True),
            tf.nn.softmax(x, 1),
            tf.nn.log_softmax(x),
            tf.nn.bias_add(x, ROW),
            tf.maximum(x, 0.1 * x),
            tf.clip_by_value(x, -1, 2),
            tf.clip_by_value(x, 2, -1),
            tf.where(x > 0, x, 0.5),
            tf.cast(x, tf.int32),
            tf.math.l2_normalize(x, -1),
            tf.math.squared_difference(x, ROW),
            tf.argmax(x, -1),
        ],
        K2,
    ),
    "tf_reductions": Case(
        IMAGE,
        lambda L, x: [
            tf.reduce_mean(x, [1, 2], keepdims=True),
            tf.reduce_mean(x, -1, True),
            tf.reduce_sum(x, axis=1),
            tf.reduce_max(x, (1, 3)),
            tf.reduce_min(x, 2),
            tf.math.reduce_std(x, 1),
            tf.reduce_any(x > 3, 1),
        ],
        K2,
    ),
    "tf_movement": Case(
        (6, 8, 4),
        lambda L, x: [
            tf.transpose(x, [0, 3, 1, 2]),
            tf.reshape(x, (-1, 12, 16)),
            tf.expand_dims(x, -1),
            tf.squeeze(x[:, :1], 1),
            tf.concat([x, x * 2], -1),
            tf.stack([x, -x], 2),
            tf.split(x, 2, -1),
            tf.split(x, [1, -1, 2], axis=1),
            tf.unstack(x, axis=-1),
            tf.tile(x, [1, 2, 1, 3]),
            tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]]),
            tf.pad(x, [[0, 0], [2, 2], [1, 1], [0, 0]], "REFLECT"),
            tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], mode="SYMMETRIC"),
            tf.pad(x, [[0, 0], [0, 0], [0, 0], [1, 1]], constant_values=2),
            tf.nn.depth_to_space(x, 2),
            tf.nn.space_to_depth(x, 2),
            tf.image.resize(x, (12, 16)),
            tf.image.resize(x, (3, 5), "nearest"),
            tf.zeros_like(x),
        ],
        K2,
    ),
    "tf_shapes": Case(IMAGE, dynamic_reshape, K2),
    "ops_matmul": Case(
        [STEPS, STEPS],
        lambda L, x, y: [
            ops.matmul(x, ops.swapaxes(y, 1, 2)),
            x @ MATRIX,
            ops.dot(x, MATRIX),
            ops.tensordot(x, MATRIX, 1),
            ops.einsum("bid,bjd->bij", x, y),
            ops.einsum("...d,de->...e", x, MATRIX),
        ],
        K3,
    ),
    "ops_functions": Case(
        STEPS,
        lambda L, x: [
            *(function(x) for function in (ops.relu, ops.relu6, ops.silu, ops.gelu, ops.elu, ops.softmax, ops.selu)),
            *(function(x) for function in (ops.sigmoid, ops.hard_sigmoid, ops.hard_silu, ops.tanh, ops.square)),
            *(function(ops.abs(x) + 1) for function in (ops.sqrt, ops.rsqrt, ops.log)),
            ops.leaky_relu(x, 0.1),
            ops.gelu(x, approximate=False),
            ops.softmax(x, 1),
            ops.log_softmax(x),
            ops.maximum(x, 0.1 * x),
            ops.clip(x, -1, 2),
            ops.clip(x, 2, -1),
            ops.where(x > 0, x, 0.5),
            ops.cast(x, "int32"),
            ops.argmax(x, -1),
        ],
        K3,
    ),
    "ops_reductions": Case(
        IMAGE,
        lambda L, x: [
            ops.mean(x, (1, 2), keepdims=True),
            ops.sum(x, 1),
            ops.max(x, (1, 3)),
            ops.min(x, -1, True),
            ops.var(x, 1),
            ops.any(x > 3, 1),
        ],
        K3,
    ),
    "ops_movement": Case(
        (6, 8, 4),
        lambda L, x: [
            ops.transpose(x, (0, 3, 1, 2)),
            ops.reshape(x, (-1, 12, 16)),
            ops.expand_dims(x, -1),
            ops.squeeze(x[:, :1], 1),
            ops.concatenate([x, x * 2], -1),
            ops.stack([x, -x], 2),
            ops.split(x, 2, -1),
            ops.unstack(x, axis=-1),
            ops.split(x, [1, 4], 1),
            ops.tile(x, (1, 2, 1, 3)),
            ops.pad(x, ((0, 0), (1, 2), (0, 1), (0, 0))),
            ops.pad(x, ((0, 0), (2, 2), (1, 1), (0, 0)), "reflect"),
            ops.image.resize(x, (12, 16)),
            ops.ones_like(x),
        ],
        K3,
    ),
    "constant_operands": Case(FLAT, lambda L, x: L.Add()([x, np.arange(6, dtype=np.float32)[None]])),
}
