"""Layers that have no handler: Keras's rarer ones, the user's own, and Lambda layers."""

import textwrap

import numpy as np
import pytest
import tensorflow as tf
from keras import ops

import vaikit
from tests.keras_frontend.building import Case, assert_matches, build, keras_of, randomize, samples, save
from tests.keras_frontend.layer_cases import IMAGE, K2, K3, STEPS, WORDS, embed, summarize
from tests.keras_frontend.running import assert_close, run
from vaikit.errors import ModelError
from vaikit.frontends import ReadOptions, read_model
from vaikit.ir.interface import interface_of
from vaikit.ir.metadata import layers_of
from vaikit.ir.nodes import is_python

SLOW = pytest.mark.slow


def spectrum(L, x):
    return tf.signal.stft(x, 16, 8)


TRACED = {
    "spectrogram": Case((64,), lambda L, x: L.Dense(2)(tf.abs(spectrum(L, x))), K2),
    "real_and_imaginary": Case(
        (64,), lambda L, x: tf.stack([tf.math.real(spectrum(L, x)), tf.math.imag(spectrum(L, x))], -1), K2
    ),
    "positions": Case(STEPS, lambda L, x: x + tf.cast(tf.range(tf.shape(x)[1]), tf.float32)[:, None], K2),
    "tf_functions": Case(
        IMAGE,
        lambda L, x: [
            tf.reverse(x, [1]),
            tf.roll(x, 2, 1),
            tf.gather(x, [2, 0], axis=3),
            tf.nn.avg_pool2d(x, 2, 2, "SAME"),
            tf.math.top_k(x, 2)[0],
            tf.repeat(x, 2, 1),
            tf.math.add_n([x, x]),
            tf.math.cumsum(x, 1),
            tf.math.log1p(tf.abs(x)),
            tf.norm(x, axis=-1),
            tf.round(x),
        ],
        K2,
    ),
    "ops_functions": Case(
        IMAGE,
        lambda L, x: [
            ops.flip(x, 1),
            ops.roll(x, 2, 1),
            ops.take(x, [2, 0], axis=3),
            ops.moveaxis(x, 1, 3),
            ops.average_pool(x, 2),
            ops.repeat(x, 2, 1),
            ops.normalize(x),
            ops.cumsum(x, 1),
        ],
        K3,
    ),
    "ops_fourier": Case((64,), lambda L, x: [*ops.rfft(x), *ops.stft(x, 16, 8, 16)], K3),
    "spectrogram_layers": Case(
        (256, 1),
        lambda L, x: [
            L.STFTSpectrogram("magnitude", 32, 16)(x),
            L.MelSpectrogram(64, 32, num_mel_bins=8)(L.Flatten()(x)),
        ],
        K3,
    ),
    "several_batch_axes": Case((3, *IMAGE), lambda L, x: L.Conv2D(3, 3)(x), K2),
    "stacked_cells": Case(STEPS, lambda L, x: L.RNN([L.LSTMCell(3), L.GRUCell(5)], return_sequences=True)(x)),
    "convolutional_lstm": Case((3, 5, 5, 2), lambda L, x: L.ConvLSTM2D(2, 3, padding="same")(x)),
    "locally_connected": Case(STEPS, lambda L, x: L.LocallyConnected1D(2, 3)(x), K2),
    "grouped_attention": Case(STEPS, lambda L, x: L.GroupQueryAttention(2, 4, 2)(x, x), K3),
    "axial_attention": Case((3, 2, 4), lambda L, x: L.MultiHeadAttention(2, 3, attention_axes=[2])(x, x)),
    "rms_scaling": Case(STEPS, lambda L, x: L.LayerNormalization(rms_scaling=True)(x), K3),
    "adaptive_pool": Case((8, 8, 2), lambda L, x: L.AdaptiveAveragePooling2D(2)(x), K3),
    "masked_product": Case([WORDS, WORDS], lambda L, x, y: summarize(L, L.Multiply()([embed(L, x), embed(L, y)]))),
    "named_function": Case(STEPS, lambda L, x: [L.Lambda(ops.gelu)(x), L.Lambda(tf.nn.relu)(x)], K3),
    "preprocess_input": Case(
        (4, 4, 3), lambda L, x: L.Lambda(keras_of(3).applications.resnet50.preprocess_input)(x), K3
    ),
    "preprocess_operations": Case((4, 4, 3), lambda L, x: keras_of(2).applications.resnet50.preprocess_input(x), K2),
    "preprocess_operations3": Case((4, 4, 3), lambda L, x: keras_of(3).applications.resnet50.preprocess_input(x), K3),
}


@pytest.mark.parametrize(
    ("case", "generation", "form"),
    [
        pytest.param(
            case,
            generation,
            form,
            id=f"{name}-keras{generation}-{form}",
            marks=() if (name, form) in (("spectrogram", "h5"), ("grouped_attention", "keras")) else SLOW,
        )
        for name, case in TRACED.items()
        for generation in case.generations
        for form in ("h5" if generation == 2 else "keras", "live")
    ],
)
def test_keras_own_layers_are_traced(case, generation, form, tmp_path):
    model = build(case, generation)
    imported = assert_matches(model, save(model, form, tmp_path), samples(case.shapes), 1e-3)
    # MelSpectrogram sets its floor of decibels by the peak of the whole batch.
    assert interface_of(imported).independent_samples == (case is not TRACED["spectrogram_layers"])


@pytest.mark.parametrize(("generation", "form"), [(2, "h5"), (3, "keras")])
def test_a_layer_that_trains_by_default_is_traced_for_inference(generation, form, tmp_path):
    keras = keras_of(generation)
    model = keras.Sequential([keras.Input((12, 12, 2)), keras.layers.RandomCrop(6, 6)])
    assert_matches(model, save(model, form, tmp_path), samples([(12, 12, 2)]))


# As users write them: for Keras 2, with a name as add_weight's first argument, which Keras 3 refuses.
OWN_LAYERS = {
    2: """
        import tensorflow as tf
        from tensorflow import keras
        from tensorflow.keras import backend as K, layers

        def new_weight(layer, name, shape, **settings):
            return layer.add_weight(name, shape, **settings)

        mean, matmul = K.mean, tf.matmul
    """,
    3: """
        import keras
        from keras import layers, ops

        def new_weight(layer, name, shape, **settings):
            return layer.add_weight(shape, name=name, **settings)

        mean, matmul = ops.mean, ops.matmul
    """,
}
CLASSES = """
    def bent(x):
        return x * x + x

    class Correlation(layers.Layer):
        def call(self, inputs):
            return mean(inputs[0] * inputs[1], -1, keepdims=True)

    @keras.utils.register_keras_serializable("own")
    class Block(layers.Layer):
        def __init__(self, width, **settings):
            super().__init__(**settings)
            self.width = width
            self.norm = layers.BatchNormalization()
            self.branches = [layers.Dense(width), layers.Dense(width, "relu")]

        def build(self, shape):
            self.offset = new_weight(self, "offset", (self.width,), trainable=False)
            self.mixer = new_weight(self, "mixer", (self.width, self.width))

        def call(self, x, training=None):
            x = self.norm(x, training=training)
            return matmul(self.branches[0](x) * self.branches[1](x), self.mixer) + self.offset

        def get_config(self):
            return {**super().get_config(), "width": self.width}

    class Whole(keras.Model):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.first, self.second = layers.Dense(3, "relu", name="first"), layers.Dense(4, name="second")

        def call(self, x):
            return self.second(self.first(x)) + x
"""


def own_code(generation, folder):
    """The user's file, and what it defines."""
    from vaikit.frontends.keras.user_code import UserCode

    path = folder / "own.py"
    path.write_text(textwrap.dedent(OWN_LAYERS[generation]) + textwrap.dedent(CLASSES))
    return path, UserCode(ReadOptions(custom_layers=path), generation).names


def ways(*quick):
    return pytest.mark.parametrize(
        ("generation", "form"),
        [
            pytest.param(generation, form, marks=() if (generation, form) in quick else SLOW)
            for generation in (2, 3)
            for form in ("h5", "keras", "live")
        ],
    )


@ways((2, "h5"))
def test_own_layers_are_traced_from_the_users_file(generation, form, tmp_path):
    keras, (path, own) = keras_of(generation), own_code(generation, tmp_path)
    first, second, inner = keras.Input(STEPS), keras.Input(STEPS), keras.Input(STEPS)
    tower = keras.Model(inner, own["Block"](3, name="block")(keras.layers.Dense(5, own["bent"], name="bent")(inner)))
    model = randomize(keras.Model([first, second], own["Correlation"](name="match")([tower(first), tower(second)])))
    source = save(model, form, tmp_path)
    imported = assert_matches(model, source, samples([STEPS, STEPS]), custom_layers=None if form == "live" else path)
    assert {layer for node in imported.graph for layer in layers_of(node)} >= {"bent", "block", "match"}
    if form != "live":
        with pytest.raises(ModelError, match=r"(?s)3 layers.*'bent'.*'block'.*--custom-layers.*'match'"):
            read_model(source)


@pytest.mark.parametrize(
    ("generation", "form"),
    [(3, "keras"), *(pytest.param(*way, marks=SLOW) for way in ((3, "live"), (2, "keras"), (2, "live")))],
)
def test_a_subclassed_model_keeps_its_layers_names(generation, form, tmp_path):
    path, own = own_code(generation, tmp_path)
    model, inputs = own["Whole"](), samples([(4,)])
    model(inputs[0])
    imported = assert_matches(randomize(model), save(model, form, tmp_path), inputs, custom_layers=path)
    assert {"first", "second"} < {layer for node in imported.graph for layer in layers_of(node)}


def test_a_model_of_unknown_shape_names_an_argument_that_works():
    keras = keras_of(3)

    class Doubling(keras.Model):
        def call(self, x):
            return x * 2

    model = Doubling()
    model.built = True
    with pytest.raises(ModelError, match=r"as in shape=\{'x': \(1, 8\)\}"):
        vaikit.inspect(model, "ZCU104")
    assert vaikit.inspect(model, "ZCU104", shape={"x": (1, 8)})["inputs"][0]["shape"] == [1, 8]


def with_lambdas(generation):
    keras = keras_of(generation)
    factor = 3
    scale = keras.layers.Lambda(lambda x, by: x * by * factor, arguments={"by": 2}, name="scale")
    last = keras.layers.Lambda(lambda x: tf.reduce_max(x, 1), output_shape=(4,), name="top")
    return keras.Sequential([keras.Input(STEPS), scale, last])


@ways((2, "h5"))
def test_a_lambda_runs_only_if_trusted(generation, form, tmp_path):
    model = with_lambdas(generation)
    source = save(model, form, tmp_path)
    if form != "live":
        with pytest.raises(ModelError, match=r"(?s)'scale'.*run code.*--bind scale=.*--trust.*'top'"):
            read_model(source)
    assert_matches(model, source, samples([STEPS]), trust=form != "live")


def test_a_bound_function_is_traced_if_it_can_be_and_kept_as_python_if_not(tmp_path):
    code = tmp_path / "bound.py"
    code.write_text(
        "import numpy as np\ndef scale(x, by): return x * by * 3\ndef top(x): return np.sort(x, 1)[:, -1]\n"
    )
    path = save(with_lambdas(3), "keras", tmp_path)
    bindings = {name: f"{code}:{name}" for name in ("scale", "top")}
    imported, _ = read_model(path, ReadOptions(bindings=bindings))
    assert [layers_of(node) for node in imported.graph if is_python(node)] == [("top",)]
    assert interface_of(imported).outputs[0].shape == (1, 4)
    assert not interface_of(imported).independent_samples, "nothing proves what a NumPy function does with a batch"
    imported, _ = read_model(path, ReadOptions(bindings=bindings, outputs=("scale",)))
    assert_close(run(imported, samples([STEPS]))[0], samples([STEPS])[0] * 6)
    with pytest.raises(ModelError, match=r"--bind names 'scal'.*scale"):
        read_model(path, ReadOptions(bindings={"scal": bindings["scale"]}))


def test_a_live_activation_is_not_taken_for_the_built_in_of_its_name():
    def relu(x):
        return x * x

    keras = keras_of(3)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, relu)])
    assert_matches(model, model, samples([(4,)]))


def test_a_traced_layer_that_mixes_samples_is_noticed():
    keras = keras_of(3)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Lambda(lambda x: x - ops.mean(x))])
    assert not interface_of(read_model(model)[0]).independent_samples


def test_a_complex_output_is_marked():
    imported, _ = read_model(build(Case((64,), spectrum), 2))
    (port,) = interface_of(imported).outputs
    (x,) = samples([(64,)])
    assert (port.dtype, port.shape) == ("complex64", (1, 7, 9))
    assert_close(np.abs(run(imported, [x])[0].view(np.complex64)[..., 0] - spectrum(None, x)) + 1, np.ones((3, 7, 9)))


@SLOW
@pytest.mark.parametrize("form", ["keras", "live"])
def test_low_rank_updates_are_applied(form, tmp_path):
    keras = keras_of(3)
    model = randomize(keras.Sequential([keras.Input((6,)), keras.layers.Dense(4, lora_rank=2)]))
    assert_matches(model, save(model, form, tmp_path), samples([(6,)]))


@SLOW
def test_a_model_that_keras_quantized_is_refused(tmp_path):
    keras = keras_of(3)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(4)])
    model.quantize("int8")
    with pytest.raises(ModelError, match="float model"):
        read_model(save(model, "keras", tmp_path))
