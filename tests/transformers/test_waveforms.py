"""A transformer that makes its tokens from raw sound keeps its accuracy in quiet passages."""

import numpy as np
import onnx_ir as ir
import pytest

import vaikit
from tests.graph.building import run
from tests.transformers.models import TOKENS, WIDTH, Transformer, in_float, prepared, sqnr

SAMPLES = 20 * TOKENS + 15


class Listener(Transformer):
    """Three strided convolutions make the tokens, as in wav2vec 2.0."""

    def __init__(self, activation="gelu", has_bias=False, **window):
        super().__init__()
        self.activation, self.has_bias, self.window = activation, has_bias, window

    def tokenize(self):
        given = ir.val("x", ir.DataType.FLOAT, (1, SAMPLES))
        x = self.reshape(given, (1, 1, SAMPLES))
        for index, (taps, stride) in enumerate([(10, 5), (3, 2), (2, 2)]):
            self.layer, inputs = f"conv{index}", x.shape[1]
            weights = self.random.normal(size=(WIDTH, inputs, taps)) / (inputs * taps) ** 0.5
            bias = self.random.normal(size=WIDTH) if self.has_bias else None
            x = self.op("Conv", x, weights, bias, strides=[stride], **(self.window if index == 1 else {}))
            x = self.gelu(x) if self.activation == "gelu" else self.op("Relu", x)
        return given, self.op("LayerNormalization", self.move_axis(x, 1, -1), np.ones(WIDTH), epsilon=1e-12)


def speech(count, seed):
    """Each clip's second half is a thousand times quieter than its first."""
    loudness = np.where(np.arange(SAMPLES) < SAMPLES // 2, 1, 1e-3)
    return (np.random.default_rng(seed).normal(size=(count, SAMPLES)) * loudness).astype(np.float32)


def test_quiet_passages_survive(tmp_path):
    path, unseen = Listener().save(tmp_path / "model.onnx", blocks=1), speech(2, seed=1)
    deployment = vaikit.compile(path, "KV260", calib=speech(8, seed=0), output=tmp_path / "out", placement="dpu")
    quiet = np.s_[:, TOKENS // 2 + 1 :]
    assert sqnr(in_float(path, unseen)[quiet], deployment.run(unseen)["y"][quiet]) > 25
    parts = deployment.report["subgraphs"]
    on_dpu = {layer for part in parts if part["device"] == "DPU" for node in part["nodes"] for layer in node["layers"]}
    assert {"conv1/Conv", "conv2/Conv"} <= on_dpu
    assert "Reads a waveform" in [cause for node in parts[0]["nodes"] for cause in node["causes"]]


@pytest.mark.parametrize(
    ("settings", "unfolded"),
    [
        ({}, 2),
        ({"has_bias": True}, 2),
        ({"activation": "relu"}, 0),
        ({"pads": [1, 0]}, 0),
        ({"auto_pad": "SAME_UPPER"}, 0),
        ({"dilations": [2]}, 0),
    ],
)
def test_only_plain_windows_are_unfolded_and_exactly(settings, unfolded, tmp_path):
    path, x = Listener(**settings).save(tmp_path / "model.onnx", blocks=1), speech(1, seed=1)
    model, rules = prepared(path)
    assert rules.count("unfold_windows") == unfolded
    assert sqnr(in_float(path, x), run(model, x=x)[0]) > 80


def test_a_convolution_named_by_cpu_is_left_as_it_is(tmp_path):
    path = Listener().save(tmp_path / "model.onnx", blocks=1)
    rewrites = vaikit.inspect(path, "KV260", placement="dpu", cpu=["conv1/Conv"])["rewrites"]
    assert [each["layers"] for each in rewrites if each["rule"] == "unfold_windows"] == [["conv2/Conv"]]
