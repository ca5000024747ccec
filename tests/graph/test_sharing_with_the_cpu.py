"""Keras models that users report as failing, in which the DPU and the CPU must share the work."""

import numpy as np
import pytest

from tests.graph.building import random
from tests.graph.deploying import deployed

keras = pytest.importorskip("keras")
layers = keras.layers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class Placed:
    """Where each of the user's layers went."""

    def __init__(self, folder, inputs, outputs, **options):
        model = keras.Model(inputs, outputs)
        model.save(folder / "net.keras")
        feeds = {each.name: random(2, *each.shape[1:], seed=seed) for seed, each in enumerate(model.inputs)}
        arrays = list(feeds.values())
        expected = keras.tree.flatten(model(arrays if len(arrays) > 1 else arrays[0]))
        self.parts = deployed(folder / "net.keras", folder, feeds, list(map(np.asarray, expected)), **options)[
            "subgraphs"
        ]
        self.devices = [part["device"] for part in self.parts]

    def nodes(self, device):
        return [node for part in self.parts if part["device"] == device for node in part["nodes"]]

    def ops(self, device):
        return [node["op"] for node in self.nodes(device)]

    def convolved(self):
        return {layer for node in self.nodes("DPU") if node["op"] == "Conv" for layer in node["layers"]}


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def test_a_product_of_activations(tmp_path):
    x = keras.Input((62, 64))
    product = keras.ops.matmul(x, keras.ops.transpose(x, (0, 2, 1)))
    placed = Placed(tmp_path, x, layers.Dense(4, name="dense")(layers.GlobalAveragePooling1D()(product)))
    (matmul,) = (node for node in placed.nodes("CPU") if node["op"] == "MatMul")
    assert "only by constant weights" in matmul["reasons"][0]
    assert "dense" in placed.convolved()


def test_tanh_between_convolutions(tmp_path):
    x = y = keras.Input((12, 12, 3))
    for activation in ("tanh", "tanh", None):
        y = layers.Conv2D(8, 3, activation=activation)(y)
    placed = Placed(tmp_path, x, y, exact_activations=True)
    assert placed.devices == ["DPU", "CPU", "DPU", "CPU", "DPU"]
    assert placed.ops("CPU") == ["Tanh", "Tanh"]


@pytest.mark.parametrize(("activation", "telltale"), [("mish", "Softplus"), ("gelu", "Erf")])
def test_smooth_activations_stay_exact(tmp_path, activation, telltale):
    x = keras.Input((12, 12, 3))
    placed = Placed(
        tmp_path, x, layers.Conv2D(8, 3)(layers.Conv2D(8, 3, activation=activation)(x)), exact_activations=True
    )
    assert placed.devices == ["DPU", "CPU", "DPU"]
    assert placed.ops("DPU") == ["Conv", "Conv"]
    assert telltale in placed.ops("CPU")


def test_three_heads_ending_in_sigmoid(tmp_path):
    x = keras.Input((12, 12, 3))
    trunk = layers.Conv2D(8, 3, activation="relu")(x)
    placed = Placed(tmp_path, x, [layers.Conv2D(count, 1, activation="sigmoid")(trunk) for count in (1, 2, 4)])
    assert placed.devices == ["DPU", "CPU"]
    assert placed.ops("CPU") == ["Sigmoid"] * 3


@pytest.mark.parametrize("recurrent", ["LSTM", "GRU"])
def test_a_cnn_on_each_frame_then_a_recurrence(tmp_path, recurrent):
    x = keras.Input((8, 96, 96, 3))
    cnn = [layers.Conv2D(8, 3, 2, activation="relu"), layers.MaxPooling2D(4), layers.Conv2D(8, 3), layers.Flatten()]
    frames = layers.TimeDistributed(keras.Sequential(cnn))(x)
    placed = Placed(tmp_path, x, layers.Dense(4, name="dense")(getattr(layers, recurrent)(16)(frames)))
    assert placed.devices.count("DPU") == 2
    assert "MaxPool" in placed.ops("DPU")
    assert "dense" in placed.convolved()
    assert recurrent in placed.ops("CPU")
    assert "Conv" not in placed.ops("CPU")


CORRELATION = """
import keras
import tensorflow as tf


class Correlation(keras.layers.Layer):
    def call(self, inputs):
        left, right = inputs
        padded = tf.pad(right, [[0, 0], [0, 0], [2, 0], [0, 0]])
        width = left.shape[2]
        return tf.stack([tf.reduce_mean(left * padded[:, :, at : at + width], -1) for at in range(3)], -1)
"""


def test_two_backbones_and_a_custom_correlation(tmp_path):
    (tmp_path / "own.py").write_text(CORRELATION)
    defined = {"__name__": "own"}
    exec(CORRELATION, defined)
    images = [keras.Input((16, 16, 3), name=name) for name in ("left", "right")]
    features = [layers.Conv2D(8, 3, activation="relu", name=f"{image.name}_conv")(image) for image in images]
    placed = Placed(tmp_path, images, defined["Correlation"]()(features), custom_layers=tmp_path / "own.py")
    assert placed.devices.count("DPU") == 1
    assert placed.convolved() >= {"left_conv", "right_conv"}
    assert "Python" not in placed.ops("CPU")


def test_an_stft_before_a_convolution(tmp_path):
    x = keras.Input((16000,))
    spectrum = keras.ops.stack(keras.ops.stft(x, 400, 160, 512, center=False), axis=-1)
    placed = Placed(tmp_path, x, layers.Conv2D(8, 3, 2, activation="relu")(spectrum))
    assert placed.devices == ["CPU", "DPU"]
    assert {"DFT", "STFT"} & set(placed.ops("CPU"))
    assert "Conv" in placed.ops("DPU")


def test_attention_projects_q_k_and_v_in_one_call(tmp_path):
    x = keras.Input((10, 16))
    placed = Placed(tmp_path, x, layers.MultiHeadAttention(2, 8)(x, x))
    assert placed.devices == ["DPU", "CPU", "DPU"]
    assert placed.ops("CPU").count("Softmax") == 1
    assert sum(node["macs"] for node in placed.parts[0]["nodes"]) == 3 * 10 * 16 * 16
