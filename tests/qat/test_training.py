"""Quantization-aware training: what it computes is what the DPU computes, and it recovers accuracy."""

import numpy as np
import pytest

import vaikit
from tests.keras_frontend.building import Case, build, keras_of, predict, samples
from vaikit import qat
from vaikit.errors import DataError, ModelError

SLOW = pytest.mark.slow


def convolutional(L, image):
    x = L.ReLU(6)(L.BatchNormalization()(L.Conv2D(8, 3, 2, "same", use_bias=False)(L.Rescaling(0.5, 1)(image))))
    y = L.Activation("relu")(L.DepthwiseConv2D(3)(L.ZeroPadding2D()(x)))
    x = L.ReLU()(L.Add()([x, L.BatchNormalization()(L.Conv2D(8, 1)(y))]))
    y = L.LeakyReLU(0.1)(L.SeparableConv2D(4, 3, padding="same")(L.MaxPooling2D()(x)))
    x = L.Concatenate()([L.BatchNormalization()(x), L.UpSampling2D()(y), L.Conv2DTranspose(4, 2, 2)(y)])
    x = L.Dense(8, "relu")(L.Dropout(0.1)(L.GlobalAveragePooling2D()(x)))
    return L.Dense(3, name="scores")(L.BatchNormalization()(x))


def with_cpu_layers(L, steps):
    x = L.AveragePooling1D(3)(L.Conv1D(4, 3, padding="causal", activation="tanh")(steps))
    return L.Dense(3, "softmax", name="scores")(L.SimpleRNN(4)(x))


def nested_and_shared(L, first, second):
    keras = keras_of(2 if "tf_keras" in L.__name__ else 3)
    tower = keras.Sequential([keras.Input((6,)), L.Dense(4), L.BatchNormalization(), L.ReLU()])
    return L.Dense(2, name="scores")(L.Concatenate()([tower(first), tower(second)]))


def hard_curves(L, x):
    x = L.Dense(4, "hard_swish")(x)
    return L.Dense(2, "hard_sigmoid", name="scores")(x * 0.5 + x)


def causal(L, steps):
    return L.SeparableConv1D(4, 3, padding="causal", dilation_rate=2, name="scores")(steps)


def shared_functions(L, first, second):
    """Keras 2 has no layer for the tower's activation, or for either sum."""
    keras = keras_of(3)
    x = keras.Input((6,))
    tower = keras.Model(x, L.Dense(6, "hard_swish")(x) + x)
    return keras.src.ops.numpy.Add(name="scores")(tower(first), tower(second))


CONVOLUTIONAL = Case((12, 12, 3), convolutional)


def train(trainable, inputs, targets, epochs=1, rate=1e-3, loss="mse"):
    trainable.compile(keras_of(2).optimizers.legacy.Adam(rate), loss)
    trainable.fit(inputs, targets, batch_size=32, epochs=epochs, verbose=0, shuffle=False)


def positions(model):
    return {weight.name: float(weight) for weight in model.weights if weight.name.endswith("_pos:0")}


@pytest.mark.parametrize(("generation", "form"), [(3, "h5"), pytest.param(2, "live", marks=SLOW)])
def test_the_deployment_gives_the_very_values_of_the_prepared_model(generation, form, tmp_path):
    (images,) = samples(CONVOLUTIONAL.shapes, 32)
    model = build(CONVOLUTIONAL, generation)
    before = predict(model, [images])
    source = trainable = qat.prepare(model, images)
    if form == "h5":
        trainable.save(source := tmp_path / "model.h5")
    else:
        train(trainable, images, np.zeros((32, 3)), epochs=3)
    deployment = vaikit.compile(source, "ZCU104", output=tmp_path / "out")
    np.testing.assert_array_equal(deployment.run(images[:8])["scores"], trainable(images[:8]))
    assert [subgraph["device"] for subgraph in deployment.report["subgraphs"]] == ["DPU"]
    np.testing.assert_array_equal(predict(model, [images]), before)


@pytest.mark.parametrize(
    ("case", "generation"),
    [
        pytest.param(CONVOLUTIONAL, 2, marks=SLOW),
        pytest.param(Case((9, 4), with_cpu_layers), 2, marks=SLOW),
        pytest.param(Case((9, 4), with_cpu_layers), 3, marks=SLOW),
        (Case([(6,), (6,)], nested_and_shared), 2),
        pytest.param(Case([(6,), (6,)], nested_and_shared), 3, marks=SLOW),
        (Case((6,), hard_curves), 3),
        (Case((9, 4), causal), 2),
        (Case([(6,), (6,)], shared_functions), 3),
    ],
)
def test_training_starts_near_the_float_model(case, generation):
    model, inputs = build(case, generation), samples(case.shapes, 32)
    trainable = qat.prepare(model, inputs if len(inputs) > 1 else inputs[0])
    (found,), (expected,) = predict(trainable, inputs), predict(model, inputs)
    assert trainable.output_names == ["scores"]
    assert 0 < np.abs(found - expected).mean() < 0.06 * np.abs(expected).mean()


def test_training_recovers_a_model_that_calibration_harms(tmp_path):
    """The hidden units are nearly equal, and the class depends on differences that int8 is too coarse for."""
    keras = keras_of(2)
    random = np.random.default_rng(0)
    inputs = random.normal(0, 1, (2048, 8)).astype(np.float32)
    rule = random.normal(0, 1, (8, 4)).astype(np.float32)
    labels = (inputs @ rule).argmax(1)
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(4, name="scores")])
    mixer = 0.1 + np.eye(8) / 200
    unmixer = np.linalg.inv(mixer) @ rule / 200
    model.set_weights([mixer, np.ones(8), unmixer, -unmixer.sum(0)])
    assert np.mean(model(inputs).numpy().argmax(1) == labels) > 0.99

    def accuracy(source):
        deployment = vaikit.compile(source, "ZCU104", calib=inputs[:256], output=tmp_path / "out")
        return np.mean(
            vaikit.load(deployment.folder, "reference").run(inputs[-256:])["scores"].argmax(1) == labels[-256:]
        )

    trainable = qat.prepare(model, inputs)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    train(trainable, inputs[:-256], labels[:-256], epochs=12, rate=1e-2, loss=loss)
    assert accuracy(model) < 0.75
    assert accuracy(trainable) > 0.93


@SLOW
def test_a_saved_model_can_be_trained_further(tmp_path):
    (images,) = samples(CONVOLUTIONAL.shapes, 32)
    trainable = qat.prepare(build(CONVOLUTIONAL, 3), images)
    train(trainable, images, np.zeros((32, 3)))
    trainable.save(tmp_path / "model.h5")
    loaded = qat.load(tmp_path / "model.h5")
    np.testing.assert_array_equal(loaded(images), trainable(images))
    train(loaded, images, np.zeros((32, 3)), epochs=10, rate=1e-2)
    assert positions(loaded) != positions(trainable)


def test_every_layer_that_keras_2_lacks_is_named():
    keras = keras_of(3)

    class Own(keras.layers.Layer):
        def call(self, x):
            return x * 2

    layers = [keras.layers.RMSNormalization(name="rms"), Own(name="own"), keras.layers.Dense(2, "celu", name="curve")]
    with pytest.raises(ModelError, match=r"(?s)'rms'.*no such layer.*'own'.*for Keras 3.*'curve'.*celu.*tf_keras"):
        qat.prepare(keras.Sequential([keras.Input((4,)), *layers]), np.ones((2, 4)))


def test_what_is_not_a_float_model_is_refused(tmp_path):
    keras = keras_of(2)
    trainable = qat.prepare(keras.Sequential([keras.layers.Dense(2, input_shape=(4,))]), np.ones((2, 4)))
    with pytest.raises(ModelError, match="Give the float model"):
        qat.prepare(trainable, np.ones((2, 4)))
    with pytest.raises(ModelError, match="needs a Keras model"):
        qat.prepare("model.h5", np.ones((2, 4)))
    with pytest.raises(ModelError, match="cannot load"):
        qat.load(tmp_path / "missing.h5")


@pytest.mark.parametrize(("preprocess", "problem"), [("cafe", "'cafe' is unknown"), ({"men": 1}, "no setting 'men'")])
def test_preprocessing_is_checked_as_a_compile_checks_it(preprocess, problem):
    keras = keras_of(2)
    with pytest.raises(DataError, match=problem):
        qat.prepare(keras.Sequential([keras.layers.Dense(2, input_shape=(4,))]), np.ones((2, 4)), preprocess=preprocess)
