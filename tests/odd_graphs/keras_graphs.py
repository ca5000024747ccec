"""Seeded Keras models of a few layers, with odd settings, open sizes, extreme weights and samples that mix."""

import functools
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tests.keras_frontend.building import keras_of

tf.get_logger().setLevel("ERROR")  # Keras 2 warns of each uncompiled model that it saves.

BATCH = 8
ACTIVATIONS = ("relu", "relu", None, None, "sigmoid", "tanh", "hard_sigmoid", "swish", "elu", "softmax", "gelu")


@dataclass
class OddModel:
    model: Any
    suffix: str
    feeds: dict
    expected: list
    independent: bool | None
    options: dict


class Steps:
    """Each public method draws a function of one tensor, whose shape is `shape`. Keras may well refuse it."""

    def __init__(self, draw, generation, shape):
        self.draw, self.pick, self.shape = draw, draw.choice, shape
        self.keras3, self.layers = generation == 3, keras_of(generation).layers
        self.ops = keras_of(3).ops if self.keras3 else tf
        self.axes = len(shape) - 2

    def _layer(self, pattern, *args, **settings):
        if self.draw.random() < 0.12 and (self.axes > 1 or "Pool" in pattern):
            settings["data_format"] = "channels_first"
        return getattr(self.layers, pattern.format(self.axes))(*args, **settings)

    def _sizes(self, *choices):
        return tuple(self.pick(choices) for _ in range(self.axes))

    def _margins(self):
        pairs = tuple((self.draw.randrange(3), self.draw.randrange(4)) for _ in range(self.axes))
        return pairs[0] if self.axes == 1 else pairs

    def _axis(self):
        axis = self.draw.randrange(1, len(self.shape))
        return self.pick([axis, axis - len(self.shape)])

    def _window(self):
        settings = {"padding": self.pick(["same", "same", "valid"]), "use_bias": self.draw.random() < 0.8}
        settings |= {"kernel_size": self._sizes(1, 2, 3, 4, 5), "activation": self.pick(ACTIVATIONS)}
        return settings | self.pick(
            [{"dilation_rate": self._sizes(1, 2, 3)}, *[{"strides": self._sizes(1, 2, 3, 4)}] * 2]
        )

    def convolution(self):
        groups = self.pick([1, 1, 1, self.shape[-1]])
        settings = self._window() | ({"padding": "causal"} if self.axes == 1 and self.draw.random() < 0.4 else {})
        return self._layer("Conv{}D", groups * self.draw.randint(1, 4), groups=groups, **settings)

    def depthwise(self):
        settings = self._window() | {"depth_multiplier": self.pick([1, 2])}
        if "strides" in settings:
            settings["strides"] = settings["strides"][0]
        if self.draw.random() < 0.5:
            return self._layer("DepthwiseConv{}D", **settings)
        return self._layer("SeparableConv{}D", 3, **settings)

    def transposed_convolution(self):
        settings = self._window()
        if "strides" in settings and self.draw.random() < 0.4:
            settings["output_padding"] = tuple(map(self.draw.randrange, settings["strides"]))
        return self._layer("Conv{}DTranspose", self.draw.randint(1, 4), **settings)

    def pool(self):
        kind, strides = self.pick(["MaxPooling{}D", "AveragePooling{}D"]), self.pick([None, self._sizes(1, 2, 3, 5)])
        return self._layer(kind, self._sizes(1, 2, 3, 4, 7), strides, self.pick(["same", "same", "valid"]))

    def global_pool(self):
        return self._layer(
            self.pick(["GlobalMaxPooling{}D", "GlobalAveragePooling{}D"]), keepdims=self.pick([0, 1]) > 0
        )

    def margins(self):
        return self._layer(self.pick(["ZeroPadding{}D", "Cropping{}D"]), self._margins())

    def upsampling(self):
        if self.axes == 1:
            return self.layers.UpSampling1D(self.pick([1, 2, 3]))
        if self.axes == 3:
            return self.layers.UpSampling3D(self._sizes(1, 2))
        method = self.pick(["nearest", "bilinear", "bicubic"])
        return self.layers.UpSampling2D(self._sizes(1, 2, 3), interpolation=method)

    def resizing(self):
        sizes = self._sizes(1, 2, 3, 5, 8, 14)
        if self.draw.random() < 0.4:
            return self.layers.CenterCrop(*sizes)
        method = self.pick(["nearest", "nearest", "bilinear", "bilinear", "bicubic"])
        return self.layers.Resizing(*sizes, interpolation=method, crop_to_aspect_ratio=self.draw.random() < 0.2)

    def dense(self):
        return self.layers.Dense(self.draw.randint(1, 6), self.pick(ACTIVATIONS))

    def normalization(self):
        settings = {"center": self.draw.random() < 0.7, "scale": self.draw.random() < 0.7}
        if self.draw.random() < 0.2:
            return self.layers.GroupNormalization(self.pick([1, -1]), **settings)
        kind = self.pick(
            [self.layers.BatchNormalization, self.layers.BatchNormalization, self.layers.LayerNormalization]
        )
        return kind(axis=self.pick([-1, self._axis()]), **settings)

    def activation(self):
        top, slope, threshold = self.pick([None, 6, 0.5, 1e9]), self.pick([0, 0, 0.1, 2]), self.pick([0, 0, 0.5])
        return self.pick(
            [
                lambda: self.layers.ReLU(top, slope, threshold),
                lambda: self.layers.LeakyReLU(self.pick([0.0, 0.1, 0.3, 1.5])),
                lambda: self.layers.PReLU(shared_axes=list(range(1, self.axes + 1))),
                lambda: self.layers.Softmax(self._axis()),
                lambda: self.layers.Rescaling(self.pick([-2.0, 1 / 255, 100.0]), self.pick([0.0, -1.0])),
            ]
        )()

    def branch(self):
        side = self.layers.Dense(self.pick([1, self.shape[-1]]), self.pick(ACTIVATIONS))
        kind = self.pick(["Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate"])
        merge = getattr(self.layers, kind)(**({"axis": self._axis()} if kind == "Concatenate" else {}))
        return lambda x: merge([x, side(x)])

    def reshaping(self):
        order = self.draw.sample(range(1, len(self.shape)), len(self.shape) - 1)
        target = self.pick([(-1, self.shape[-1]), (-1, 1, self.shape[-1]), (1, -1)])
        return self.pick([self.layers.Flatten(), self.layers.Permute(order), self.layers.Reshape(target)])

    def recurrent(self):
        settings = {"return_sequences": self.draw.random() < 0.6, "go_backwards": self.draw.random() < 0.3}
        layer = getattr(self.layers, self.pick(["LSTM", "GRU", "SimpleRNN"]))(3, **settings)
        layer = self.layers.Bidirectional(layer) if self.draw.random() < 0.2 else layer
        # After a ReLU, some steps are all zeros, and those are masked.
        before = [self.layers.ReLU(), self.layers.Masking()] if self.draw.random() < 0.4 else []
        return lambda x: functools.reduce(lambda y, step: step(y), [*before, layer], x)

    def per_frame(self):
        return self.layers.TimeDistributed(self.layers.Conv1D(2, 2, strides=self.pick([1, 3]), padding="same"))

    def attention(self):
        layer, causal = self.layers.MultiHeadAttention(2, 2), self.axes == 1 and self.draw.random() < 0.5
        return lambda x: layer(x, x, use_causal_mask=causal)

    def subscript(self):
        bounds = (None, None, 0, 1, 2, -1, -2, -20, 20)
        items = [slice(self.pick(bounds), self.pick(bounds), self.pick([1, 1, 2, -1, -2])) for _ in self.shape[1:]]
        items[self.draw.randrange(len(items))] = self.pick([0, -1, slice(None), slice(None)])
        return lambda x: x[(slice(None), *items)]

    def padding(self):
        pairs = [(0, 0), *((self.draw.randrange(3), self.draw.randrange(3)) for _ in self.shape[1:])]
        mode = self.pick(["constant", "reflect", "symmetric"])
        return lambda x: self.ops.pad(x, pairs, mode=mode if self.keras3 else mode.upper())

    def arithmetic(self):
        ops, axis, number = self.ops, self._axis(), self.pick([-1.5, 0.25, 2.0])
        clip, join = (ops.clip, ops.concatenate) if self.keras3 else (tf.clip_by_value, tf.concat)
        steps = [
            lambda x: clip(x, -abs(number), 1.0),
            lambda x: number - x,
            lambda x: x / (ops.abs(x) + 1),
            lambda x: ops.where(x > number, x, x * x),
            lambda x: join(ops.split(x, 2, axis)[::-1], axis),
            lambda x: ops.stack([x, x * number], axis),
            lambda x: ops.tile(x, [1, *[2] * (len(x.shape) - 1)]),
            lambda x: ops.roll(x, 2, axis),
            lambda x: ops.cumsum(x, axis),
            lambda x: ops.matmul(x, np.full((x.shape[-1], 2), number, np.float32)),
        ]
        return self.pick(steps)

    def _reduction(self):
        name = self.pick(["mean", "max", "min", "sum"])
        return getattr(self.ops, name if self.keras3 else f"reduce_{name}")

    def reduction(self):
        reduce, axis, keeps = self._reduction(), self._axis(), self.draw.random() < 0.5
        return self.pick([lambda x: reduce(x, axis, keepdims=keeps), lambda x: x - reduce(x, axis, keepdims=True)])

    def _mixing(self):
        reduce, softmax, join = self._reduction(), self.layers.Softmax(0), self.layers.Concatenate(0)
        steps = [
            lambda x: x - 0.5 * reduce(x, 0, keepdims=True),
            lambda x: self.ops.maximum(x, reduce(x) - 1),
            lambda x: x + x[::-1],
            lambda x: x + x[:1],
            lambda x: self.ops.cumsum(x, 0),
            lambda x: join([x, x]),
            softmax,
        ]
        return self.pick(steps if self.keras3 else [*steps, *[lambda x: x / tf.cast(tf.shape(x)[0], "float32")] * 2])


NAMES = [name for name in vars(Steps) if not name.startswith("_")]
NAMES += ["convolution", "convolution", "pool", "pool", "resizing", "arithmetic", "recurrent"]


def odd_model(seed):
    draw = random.Random(seed)
    while (drawn := _draw_model(draw)) is None:
        pass
    return drawn


def _draw_model(draw):
    generation, axes = draw.choice([2, 3]), draw.choice([1, 1, 1, 2, 2, 2, 2, 2, 2, 3])
    keras, numbers = keras_of(generation), np.random.default_rng(draw.getrandbits(32))
    shape = (*(draw.choice([1, 2, 3, 4, 5, 7, 8, 9, 12]) for _ in range(axes)), draw.randint(1, 4))
    is_open = draw.random() < 0.6
    declared = [*(None if is_open and draw.random() < 0.8 else size for size in shape[:-1]), shape[-1]]
    batch = numbers.standard_normal((BATCH, *shape)).astype(np.float32)
    batch[draw.randrange(BATCH)] *= 3

    names = [draw.choice(NAMES) for _ in range(draw.randint(1, 4))]
    if draw.random() < 0.15:
        names.insert(draw.randint(0, len(names)), "_mixing")
    x = first = keras.Input(declared, name="x")
    sample, applied = tf.constant(batch), []
    for name in names:
        try:
            step = getattr(Steps(draw, generation, tuple(sample.shape)), name)()
            symbolic, result = step(x), step(sample)
        except Exception:  # Keras does not take this step here.
            continue
        # Keras's inference is wrong for a few odd settings, and the layers after such a one are built wrongly.
        fits = tf.TensorShape(symbolic.shape).is_compatible_with(result.shape)
        if fits and len(result.shape) > 1 and 0 < np.prod(result.shape) < 20_000:
            x, sample = symbolic, result
            applied.append(name)
    if not applied:
        return None
    model = keras.Model(first, x)
    _draw_weights(model, draw, numbers)
    expected = np.asarray(model(tf.constant(batch), training=False))
    # Keras's own rounding must not show in the result, as it does where a large constant is normalized away.
    nudged = np.asarray(model(tf.constant(batch * np.float32(1 + 2e-6)), training=False))
    if not np.isfinite(expected).all() or np.abs(nudged - expected).max() > 2e-4 * np.abs(expected).max():
        return None
    mixes, fixes_shape = "_mixing" in applied, draw.random() < 0.35
    options = {"shape": {"x": (BATCH if mixes else draw.choice([1, 2]), *shape)}} if fixes_shape else {}
    suffix = draw.choice(["h5", "h5", "keras"] if generation == 2 else ["keras"])
    return OddModel(model, suffix, {"x": batch}, [expected], None if mixes else True, options)


def _draw_weights(model, draw, numbers):
    for weight in model.weights:
        if "float" in str(weight.dtype):
            values = numbers.normal(0, 0.5, weight.shape)
            if "variance" in weight.name:
                values = np.abs(values) * draw.choice([1, 1, 1, 0, 1e4])
            elif draw.random() < 0.12:
                values *= draw.choice([0, 1e-20, 1e-6, 1e-3, 1e3])
            weight.assign(values.astype(np.float32))
