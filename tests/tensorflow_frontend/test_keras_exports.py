"""SavedModels as Keras 2 and Keras 3 write them, from the file to the DPU."""

import keras
import numpy as np
import pytest
import tf_keras

import vaikit
from tests.tensorflow_frontend.running import assert_close, floats, ints

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]


def image_network(layers, x):
    x = layers.BatchNormalization()(layers.Conv2D(8, 3, 2, "same")(x))
    x = layers.ReLU(6.0)(x)
    x = layers.Add()([x, layers.SeparableConv2D(8, 3, padding="same", dilation_rate=2)(x)])
    x = layers.LeakyReLU(0.1)(layers.Conv2D(8, 3, padding="same", dilation_rate=3)(x))
    x = layers.Conv2DTranspose(8, 3, 2, "same", activation="relu")(layers.MaxPooling2D()(x))
    x = layers.Concatenate()([x, layers.UpSampling2D()(layers.AveragePooling2D(2)(x))])
    x = layers.DepthwiseConv2D(3)(layers.ZeroPadding2D()(layers.Conv2D(8, 1, groups=2)(x)))
    return layers.Dense(5, "softmax", name="head")(layers.Dropout(0.3)(layers.GlobalAveragePooling2D()(x)))


def causal_network(layers, x):
    for rate in (1, 2, 4):
        x = layers.Conv1D(8, 3, padding="causal", dilation_rate=rate, activation="relu")(x)
    return layers.Dense(5, name="head")(layers.Flatten()(layers.MaxPooling1D()(x)))


def transformer(layers, x):
    x = layers.Dense(16)(x)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True))
    return layers.Dense(5, name="head")(layers.Dense(32, "gelu")(x))


def recurrent_network(layers, x):
    x = layers.Bidirectional(layers.LSTM(6, return_sequences=True))(layers.Embedding(9, 4, mask_zero=True)(x))
    x = layers.SimpleRNN(4)(layers.GRU(5, return_sequences=True)(x))
    return layers.Dense(5, name="head")(x)


def video_network(layers, x):
    x = layers.TimeDistributed(layers.Conv2D(4, 3, activation="relu"))(x)
    return layers.Dense(5, name="head")(layers.Flatten()(layers.ConvLSTM2D(3, 3)(x)))


@pytest.mark.parametrize("framework", [tf_keras, keras], ids=["keras2", "keras3"])
@pytest.mark.parametrize(
    ("network", "x", "most_subgraphs"),
    [
        (image_network, floats(2, 16, 16, 3), 1),
        (causal_network, floats(2, 20, 4), 1),
        (transformer, floats(2, 6, 4), 4),
        (recurrent_network, ints(0, 9, 2, 7), 4),
        (video_network, floats(2, 3, 8, 8, 2), 2),
    ],
)
def test_export(tmp_path, framework, network, x, most_subgraphs):
    framework.utils.set_random_seed(0)
    start = framework.Input(x.shape[1:], dtype=x.dtype.name)
    model = framework.Model(start, network(framework.layers, start))
    (model.export if framework is keras else model.save)(str(tmp_path / "model"))
    report = vaikit.compile(tmp_path / "model", "ZCU104", output=tmp_path / "out").report
    assert_close(vaikit.load(tmp_path / "out", on="float").run(x).values(), np.asarray(model(x)))
    assert "unchecked" not in str(report["notes"])
    on_dpu = [part for part in report["subgraphs"] if part["device"] == "DPU"]
    assert len(on_dpu) <= most_subgraphs
    assert "head" in [layer for part in on_dpu for node in part["nodes"] for layer in node["layers"]]
