"""Layers and operations on integers give Keras's values, in Keras's types."""

import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from tests.keras_frontend.building import assert_matches, keras_of, predict, save
from vaikit.frontends.keras import traced_fallback
from vaikit.ir.interface import interface_of


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setattr(traced_fallback, "trace_layer", lambda call, reason="": pytest.fail(call.layer.kind + reason))

    def check(generation, types, build, form="live"):
        keras, random = keras_of(generation), np.random.default_rng(0)
        inputs = [keras.Input((2, 2, 2), dtype=dtype) for dtype in types]
        model = keras.Model(inputs[0] if len(inputs) == 1 else inputs, build(keras.layers, *inputs))
        arrays = [random.integers(-128, 256, (3, 2, 2, 2)).astype(dtype) for dtype in types]
        imported = assert_matches(model, save(model, form, tmp_path), arrays, tolerance=0)
        assert [port.dtype for port in interface_of(imported).outputs] == [y.dtype.name for y in predict(model, arrays)]
        return imported

    return check


@pytest.mark.parametrize("types", ["uint8 int8", "int8 uint8", "uint16 int16", "uint32 int32", "int32 int64"])
def test_keras_3_promotes_operands_to_a_type_that_holds_both(check, types):
    def build(L, x, y):
        return [x + y, x > y, ops.maximum(x, y), ops.where(y > 3, x, y), ops.concatenate([x, y], -1), L.Add()([x, y])]

    check(3, types.split(), build)


@pytest.mark.parametrize("form", ["live", "keras"])
def test_in_keras_3_an_array_has_a_type_and_a_number_has_none(check, form):
    def build(L, x):
        return [x + 100, ops.where(x > 9, 1, 0), x * np.int16([100, -3]), x + np.int32([200, 100])]

    check(3, ["uint8"], build, form)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int64"])
def test_keras_3_widens_sums_and_products(check, dtype):
    check(3, [dtype], lambda L, x: [ops.sum(x, -1), ops.prod(x, -1)])


def test_keras_3_multiplies_matrices_of_int8_in_int32(check):
    check(3, ["int8", "int8"], lambda L, x, y: [ops.matmul(x, y), ops.einsum("bijk,bijk->bi", x, y)])


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
@pytest.mark.parametrize("generation", [2, 3])
def test_what_picks_among_integers_keeps_their_type(check, generation, dtype):
    def build(L, x):
        layers = [L.ReLU(), L.ReLU(6.0), L.Activation("relu"), L.Activation("linear"), L.Masking(0), L.UpSampling2D()]
        layers += [L.MaxPooling2D(), L.GlobalMaxPooling2D(), L.GlobalAveragePooling2D(), L.Resizing(4, 4, "nearest")]
        nn, image = (ops, ops.image) if generation == 3 else (tf.nn, tf.image)
        return [*(layer(x) for layer in layers), nn.relu(x), nn.relu6(x), image.resize(x, (4, 4), "nearest")]

    check(generation, [dtype], build)


def test_bytes_are_cast_once_on_their_way_to_a_layer_of_floats(check):
    imported = check(3, ["uint8"], lambda L, x: L.Rescaling(0.5)(L.MaxPooling2D()(L.UpSampling2D()(x))))
    assert [node.op_type for node in imported.graph].count("Cast") == 1
