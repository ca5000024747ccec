"""Models whose height, width or batch is unknown, at the edges of their layers' definitions."""

import numpy as np
import pytest
import tensorflow as tf

import vaikit
from tests.keras_frontend.building import Case, build, predict, samples, save
from tests.keras_frontend.running import assert_close, run
from vaikit.errors import DataError, ModelError
from vaikit.frontends import ReadOptions, read_model
from vaikit.ir.interface import interface_of

OPEN = (None, None, 3)
LAYERS = {
    "stride_over_kernel": lambda layers, x: layers.Conv2D(2, (1, 2), 4, "same")(x),
    "depthwise": lambda layers, x: layers.DepthwiseConv2D(3, 4, "same")(x),
    "max_pool": lambda layers, x: layers.MaxPooling2D((1, 3), (4, 2), "same")(x),
    "average_pool": lambda layers, x: layers.AveragePooling2D((2, 4), (5, 3), "same")(x),
    "center_crop": lambda layers, x: layers.CenterCrop(6, 9)(x),
    "cropping_resize": lambda layers, x: layers.Resizing(3, 4, crop_to_aspect_ratio=True)(x),
}


@pytest.mark.parametrize("generation", [pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("name", LAYERS)
def test_one_graph_gives_keras_result_at_every_size(name, generation):
    model = build(Case(OPEN, LAYERS[name]), generation)
    imported, _ = read_model(model)
    assert interface_of(imported).independent_samples
    for size in ((2, 2), (4, 4), (8, 8), (6, 9), (5, 23), (17, 6), (13, 16)):
        inputs = samples([(*size, 3)], 2)
        assert_close(run(imported, inputs)[0], predict(model, inputs)[0], str(size))


def test_a_traced_layer_that_looks_at_known_sizes_is_refused_until_it_has_them():
    def halved_if_small(x):
        return x / 2 if x.shape[1] is not None and x.shape[1] < 8 else x + 0

    model = build(Case(OPEN, lambda layers, x: layers.Lambda(halved_if_small)(x)), 3)
    with pytest.raises(ModelError, match=r"behaves otherwise once its input's size is known.*--shape"):
        read_model(model)
    inputs = samples([(4, 4, 3)])
    assert_close(run(read_model(model, ReadOptions({"": (1, 4, 4, 3)}))[0], inputs)[0], inputs[0] / 2)


def test_a_batch_size_that_is_used_as_a_number_is_not_run_in_pieces(tmp_path):
    model = build(Case((5, 3), lambda layers, x: layers.Dense(2)(x) / tf.cast(tf.shape(x)[0], "float32")), 2)
    path, (batch,) = save(model, "h5", tmp_path), samples([(5, 3)], 4)
    with pytest.raises(DataError, match="in pieces"):
        vaikit.compile(path, "ZCU104", output=tmp_path / "one", calib=batch).run(batch)
    vaikit.compile(path, "ZCU104", output=tmp_path / "four", calib=batch, shape=batch.shape)
    (found,) = vaikit.load(tmp_path / "four", "float").run(batch).values()
    np.testing.assert_allclose(found, predict(model, [batch])[0], atol=1e-5)


def test_a_batch_size_that_only_shapes_a_tensor_leaves_samples_independent():
    model = build(Case((4, 3), lambda layers, x: tf.reshape(x, [tf.shape(x)[0], 2, 6])), 2)
    assert interface_of(read_model(model)[0]).independent_samples


@pytest.mark.parametrize("shape", [OPEN, (5, 7, 3)])
def test_bicubic_weights_are_those_of_tensorflows_table(shape):
    def both(layers, x):
        return [layers.UpSampling2D(3, interpolation="bicubic")(x), layers.Resizing(3, 11, "bicubic")(x)]

    model, inputs = build(Case(shape, both), 3), samples([(5, 7, 3)])
    imported, _ = read_model(model)
    assert interface_of(imported).independent_samples
    for found, expected in zip(run(imported, inputs), predict(model, inputs), strict=True):
        assert_close(found, expected, tolerance=2e-6)
