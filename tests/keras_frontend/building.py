"""Small Keras models of either generation, with random weights, and their comparison with what vaikit reads."""

import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.keras_frontend.running import assert_close, run
from vaikit.frontends import ReadOptions, read_model

FORMATS = ("h5", "keras", "live")
BATCH = 3
VOCABULARY = 9


@dataclass(frozen=True)
class Tokens:
    """An input of word indices, many of which are the padding, 0."""

    steps: int


@dataclass(frozen=True)
class Case:
    inputs: tuple | list
    """One input's shape without the batch, or a list of them."""
    build: Callable
    """From `keras.layers` and the input tensors to the output tensors."""
    generations: tuple[int, ...] = (2, 3)
    formats: tuple[str, ...] = FORMATS

    @property
    def shapes(self):
        return self.inputs if isinstance(self.inputs, list) else [self.inputs]


def keras_of(generation):
    return importlib.import_module("keras" if generation == 3 else "tf_keras")


def build(case, generation):
    keras = keras_of(generation)
    inputs = [
        keras.Input((shape.steps,), dtype="int32") if isinstance(shape, Tokens) else keras.Input(shape)
        for shape in case.shapes
    ]
    return randomize(keras.Model(inputs[0] if len(inputs) == 1 else inputs, case.build(keras.layers, *inputs)))


def randomize(model):
    """Keras starts biases and statistics at 0 or 1, which would hide a mix-up."""
    random = np.random.default_rng(0)
    for weight in model.weights:
        if "float" in str(weight.dtype):
            values = random.normal(0, 0.4, weight.shape)
            values = np.abs(values) + 0.3 if "var" in weight.name.rpartition("/")[2] else values
            weight.assign(values.astype(np.float32).astype(np.asarray(weight).dtype))
    return model


def samples(shapes, count=BATCH):
    random = np.random.default_rng(1)

    def sample(shape):
        if isinstance(shape, Tokens):
            tokens = random.integers(1, VOCABULARY, (count, shape.steps)) * (random.random((count, shape.steps)) < 0.6)
            tokens[:, 2] = 1
            return tokens.astype(np.int32)
        return random.normal(0, 2, (count, *shape)).astype(np.float32)

    return [sample(shape) for shape in shapes]


def predict(model, inputs):
    """Keras's outputs, flattened in its own order."""
    import tensorflow as tf

    given = [tf.constant(array) for array in inputs]
    return [np.asarray(y) for y in tf.nest.flatten(model(given[0] if len(given) == 1 else given, training=False))]


def save(model, form, folder):
    """What to give vaikit: the model's file, or the model itself."""
    if form == "live":
        return model
    path = folder / f"model.{form}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save(path)
    return path


def assert_matches(model, source, inputs, /, tolerance=1e-4, **options):
    imported, _ = read_model(source, ReadOptions(**options))
    for index, (found, expected) in enumerate(zip(run(imported, inputs), predict(model, inputs), strict=True)):
        assert_close(found, expected, f"output {index}", tolerance)
    return imported
