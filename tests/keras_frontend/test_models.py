"""The ways in which whole models are put together, saved, named and cut."""

import numpy as np
import pytest

from tests.keras_frontend.building import FORMATS, assert_matches, keras_of, predict, randomize, samples, save
from tests.keras_frontend.running import assert_close, run, session_for
from vaikit.errors import ModelError
from vaikit.frontends import ReadOptions, read_model
from vaikit.ir.interface import interface_of
from vaikit.ir.metadata import layers_of

IMAGE = (6, 6, 2)
SLOW = pytest.mark.slow
EVERY_WAY = pytest.mark.parametrize(
    ("generation", "form"),
    [
        pytest.param(generation, form, marks=() if (generation, form) in ((2, "h5"), (3, "keras")) else SLOW)
        for generation in (2, 3)
        for form in FORMATS
    ],
)


def block(keras, name, prefix=""):
    """Blocks with one prefix give their layers the same names."""
    L = keras.layers
    image = keras.Input(IMAGE, name="image")
    x = L.BatchNormalization(name=f"{prefix}norm")(L.Conv2D(2, 3, padding="same", name=f"{prefix}conv")(image))
    x = L.BatchNormalization(name=f"{prefix}norm2", scale=False)(
        L.Conv2D(2, 1, name=f"{prefix}conv2", use_bias=False)(x)
    )
    return keras.Model(image, x, name=name)


def nested_in_sequential(keras):
    L = keras.layers
    return keras.Sequential([keras.Input(IMAGE), block(keras, "a"), block(keras, "b"), L.Flatten(), L.Dense(2)])


def frozen_in_part(keras):
    first, second = block(keras, "a", "a_"), block(keras, "b", "b_")
    first.trainable = False
    for layer in second.layers[:3]:
        layer.trainable = False
    return keras.Sequential(
        [keras.Input(IMAGE), keras.Sequential([keras.Input(IMAGE), first, second]), block(keras, "c")]
    )


def siamese(keras):
    tower, inputs = block(keras, "tower"), [keras.Input(IMAGE), keras.Input(IMAGE)]
    return keras.Model(inputs, keras.layers.Subtract()([tower(tower(inputs[0])), tower(inputs[1])]))


def sequential_tower(keras):
    tower = keras.Sequential([keras.layers.Conv2D(2, 1), keras.layers.BatchNormalization()])
    inputs = [keras.Input(IMAGE), keras.Input(IMAGE)]
    return keras.Model(inputs, [tower(inputs[1]), tower(inputs[0])])


def shared_across_models(keras):
    shared = keras.layers.Conv2D(2, 1)
    inner, outer = keras.Input(IMAGE), keras.Input(IMAGE)
    return keras.Model(outer, shared(keras.Model(inner, shared(inner))(shared(outer))))


def nested_with_several_ends(keras):
    a, b = keras.Input(IMAGE), keras.Input(IMAGE)
    inner = keras.Model([a, b], [keras.layers.Dense(2)(a), keras.layers.Dense(2)(b), keras.layers.Add()([a, b])])
    x = keras.Input(IMAGE)
    first, second, third = inner([x, keras.layers.ReLU()(x)])
    return keras.Model(x, [third, inner([second, first])[1]])


def cut_from_another(keras):
    whole = nested_in_sequential(keras)
    base = whole.get_layer("a")
    return keras.Model(base.input, keras.layers.Dense(2)(base.get_layer("norm").output))


def repeated_in_sequential(keras):
    x = keras.Input(IMAGE)
    dense = keras.layers.Dense(2)
    return keras.Model(x, dense(keras.layers.ReLU()(dense(dense(x)))))


def frames(keras):
    L = keras.layers
    features = keras.Sequential([keras.Input(IMAGE), block(keras, "a"), L.GlobalMaxPooling2D()])
    return keras.Sequential([keras.Input((3, *IMAGE)), L.TimeDistributed(features), L.SimpleRNN(2)])


def declared_by_first_layer(keras):
    return keras.Sequential([keras.layers.Conv2D(2, 3, input_shape=IMAGE), keras.layers.Flatten()])


def built_later(keras):
    model = keras.Sequential([keras.layers.Conv2D(2, 3), keras.layers.Flatten()])
    model.build((None, *IMAGE))
    return model


def nested_sequences(keras):
    L = keras.layers
    x = keras.Input((5, 4))
    y = L.Bidirectional(L.SimpleRNN(2, return_sequences=True))(L.LayerNormalization()(x))
    inner = keras.Model(x, L.PReLU()(L.BatchNormalization()(L.MultiHeadAttention(2, 2)(y, y))))
    return keras.Sequential([keras.Input((5, 4)), inner])


def adapted(keras):
    normalization = keras.layers.Normalization()
    normalization.adapt(samples([IMAGE])[0] + 3)
    inner = keras.Sequential([keras.Input(IMAGE), normalization, keras.layers.Dense(2)])
    return keras.Sequential([keras.Input(IMAGE), inner])


@EVERY_WAY
@pytest.mark.parametrize(
    "make",
    [
        nested_in_sequential,
        frozen_in_part,
        siamese,
        sequential_tower,
        shared_across_models,
        nested_with_several_ends,
        cut_from_another,
        repeated_in_sequential,
        frames,
        declared_by_first_layer,
        built_later,
        nested_sequences,
        adapted,
    ],
)
def test_structure(make, generation, form, tmp_path):
    if (make, generation, form) == (shared_across_models, 2, "h5"):
        pytest.skip("Keras 2 writes a file that it cannot load itself")
    model = make(keras_of(generation))
    model = model if make is adapted else randomize(model)
    assert_matches(model, save(model, form, tmp_path), samples([tuple(x.shape[1:]) for x in model.inputs]))


@EVERY_WAY
def test_a_trained_model_is_read_without_its_optimizer(generation, form, tmp_path):
    model, inputs = declared_by_first_layer(keras_of(generation)), samples([IMAGE])
    model.compile("adam", "mse", metrics=["mae"], run_eagerly=True)
    model.train_on_batch(inputs[0], np.zeros((3, 32)))
    assert_matches(model, save(model, form, tmp_path), inputs)


@EVERY_WAY
@pytest.mark.parametrize(
    ("policy", "dtype"), [("float16", "float16"), ("float64", "float64"), ("mixed_float16", "float16")]
)
def test_other_widths_of_float(policy, dtype, generation, form, tmp_path):
    keras = keras_of(generation)
    x = keras.Input((5,), dtype=dtype)
    model = randomize(keras.Model(x, keras.layers.Dense(3, dtype=policy)(x)))
    imported = assert_matches(model, save(model, form, tmp_path), [samples([(5,)])[0].astype(dtype)], 3e-3)
    interface = interface_of(imported)
    assert interface.inputs[0].dtype == interface.outputs[0].dtype == dtype


@EVERY_WAY
def test_ports_of_dicts_go_by_their_keys(generation, form, tmp_path):
    keras = keras_of(generation)
    inputs = {"z": keras.Input((2,), name="z"), "a": keras.Input((3,), name="a")}
    model = keras.Model(inputs, {"sum": keras.layers.Dense(1)(inputs["z"]), "copy": keras.layers.ReLU()(inputs["a"])})
    interface = interface_of(read_model(save(model, form, tmp_path))[0])
    assert {port.name: port.shape for port in interface.inputs} == {"z": (1, 2), "a": (1, 3)}
    assert {port.name: port.shape for port in interface.outputs} == {"sum": (1, 1), "copy": (1, 3)}


@EVERY_WAY
def test_unknown_sizes_stay_unknown_or_are_fixed(generation, form, tmp_path):
    keras = keras_of(generation)
    L = keras.layers
    x = keras.Input((None, None, 2), name="image")
    y = L.Conv2DTranspose(2, 3, 2, "same")(L.AveragePooling2D(3, 2, "same")(L.Conv2D(3, 3, 2, "same")(x)))
    rows = L.TimeDistributed(L.GlobalAveragePooling1D())(L.UpSampling2D()(y))
    model = randomize(keras.Model(x, [y, L.MultiHeadAttention(1, 2)(rows, rows, use_causal_mask=True)]))
    source = save(model, form, tmp_path)
    imported = assert_matches(model, source, samples([(9, 12, 2)]))
    assert interface_of(imported).inputs[0].shape == (1, None, None, 2)
    imported = assert_matches(model, source, samples([(10, 7, 2)]), shapes={"image": (3, 10, 7, 2)})
    assert interface_of(imported).outputs[0].shape == (3, 6, 4, 2)


@EVERY_WAY
def test_stateful_layers_carry_their_state(generation, form, tmp_path):
    keras = keras_of(generation)
    L = keras.layers
    x = keras.Input(batch_shape=(2, 3, 4), name="x")
    y = L.LSTM(3, stateful=True, return_sequences=True, unroll=True)(x)
    model = randomize(keras.Model(x, L.Bidirectional(L.SimpleRNN(2, stateful=True, unroll=True), name="y")(y)))
    imported, _ = read_model(save(model, form, tmp_path))
    interface, session = interface_of(imported), session_for(imported)
    assert len(interface.states) == 4 and not interface.independent_samples
    shapes = {value.name: value.shape.numpy() for value in imported.graph.inputs}
    state = {each.input: np.zeros(shapes[each.input], np.float32) for each in interface.states}
    for piece in np.split(samples([(3, 4)], 6)[0], 3):
        found, *updates = session.run(["y", *(each.output for each in interface.states)], {"x": piece, **state})
        state = dict(zip(state, updates, strict=True))
        assert_close(found, predict(model, [piece])[0])


def test_nodes_go_by_the_users_layers_and_repeated_names_get_their_path(tmp_path):
    imported, _ = read_model(save(nested_in_sequential(keras_of(3)), "h5", tmp_path))
    assert {"a/conv", "b/conv", "a/norm2"} < {layer for node in imported.graph for layer in layers_of(node)}


def test_a_model_can_be_cut_at_any_layer(tmp_path):
    keras = keras_of(3)
    model = randomize(block(keras, "a"))
    part = keras.Model(model.get_layer("conv").output, model.get_layer("conv2").output)
    path = save(model, "keras", tmp_path)
    imported = assert_matches(part, path, samples([IMAGE]), inputs=("conv",), outputs=("conv2",))
    assert [port.name for port in interface_of(imported).inputs] == ["conv"]
    with pytest.raises(ModelError, match=r"--outputs names 'conv3'.*conv2"):
        read_model(path, ReadOptions(outputs=("conv3",)))


@pytest.mark.parametrize(
    ("reduce", "independent"), [(lambda ops, x: ops.mean(x, 1, True), True), (lambda ops, x: ops.mean(x), False)]
)
def test_it_is_known_whether_samples_mix(reduce, independent):
    keras = keras_of(3)
    x = keras.Input((4,))
    imported, _ = read_model(keras.Model(x, x - reduce(keras.ops, x)))
    assert interface_of(imported).independent_samples == independent


def test_layers_that_are_called_in_training_mode(tmp_path):
    keras = keras_of(2)
    x = keras.Input((4,))
    imported, notes = read_model(save(keras.Model(x, keras.layers.Dropout(0.5)(x, training=True)), "h5", tmp_path))
    np.testing.assert_array_equal(run(imported, [np.ones((1, 4))])[0], 1)
    assert [note.level for note in notes] == ["warning"]
    with pytest.raises(ModelError, match="each batch's own statistics"):
        read_model(keras.Model(x, keras.layers.BatchNormalization()(x, training=True)))


@SLOW
@pytest.mark.parametrize(
    ("generation", "name", "form"),
    [
        (2, "MobileNetV3Small", "h5"),
        (2, "EfficientNetV2B0", "h5"),
        (2, "RegNetY002", "keras"),
        (3, "ConvNeXtTiny", "keras"),
        (3, "InceptionResNetV2", "h5"),
        (3, "NASNetMobile", "keras"),
    ],
)
def test_applications(generation, name, form, tmp_path):
    make = getattr(keras_of(generation).applications, name)
    model = make(weights=None, include_top=False, input_shape=(96, 96, 3))
    for weight in model.weights:  # As initialised, some of these fade to nothing.
        if "beta" in weight.name:
            weight.assign(np.full(weight.shape, 0.1, np.float32))
    assert_matches(model, save(model, form, tmp_path), samples([(96, 96, 3)], 1), 1e-3)
