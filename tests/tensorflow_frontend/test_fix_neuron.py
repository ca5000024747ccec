"""Graphs in the form of vai_q_tensorflow's quantize_eval_model.pb."""

import json

import numpy as np
import pytest
import tensorflow as tf

import vaikit
from tests.tensorflow_frontend.running import floats, read
from vaikit.errors import ModelError

WEIGHTS = np.round(floats(3, 3, 3, 4) * 64) / 256  # Many lie halfway between two steps.
BIAS, IMAGES = floats(4) / 4, floats(3, 6, 6, 3)


def network(x, fix):
    kernel, bias = fix(tf.identity(WEIGHTS), 7, False), fix(tf.constant(BIAS), 7, False)
    return fix(tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(fix(x, 5, True), kernel, 1, "SAME"), bias)), 4, True)


def write(path, bits=8, phase=1):
    settings = {}

    def fix(x, position, is_activation):
        y = tf.identity(x, name="quant")
        settings[y.op.name] = {"quantize_pos": position, "mode": int(is_activation), "phase": phase}
        settings[y.op.name]["bit_width"] = bits if is_activation else 8
        return y

    with tf.Graph().as_default() as graph:
        network(tf.compat.v1.placeholder(tf.float32, [None, 6, 6, 3], "x"), fix)
    definition = graph.as_graph_def()
    for node in definition.node:
        for name, number in settings.get(node.name, {}).items():
            node.op, node.attr[name].i = "FixNeuron", number
    path.write_bytes(definition.SerializeToString())
    return path


@pytest.mark.parametrize("bits", [8, 6])
def test_it_is_one_subgraph_at_the_files_positions_with_no_data(bits, tmp_path):
    def fix(x, position, is_activation):
        scaled, half = np.asarray(x) * 2.0**position, 2 ** ((bits if is_activation else 8) - 1)
        whole = np.floor(scaled + 0.5) if is_activation else np.sign(scaled) * np.floor(abs(scaled) + 0.5)
        return whole.clip(-half, half - 1) / np.float32(2**position)

    deployment = vaikit.compile(write(tmp_path / "graph.pb", bits), "ZCU104", output=tmp_path / "out", placement="dpu")
    report = deployment.report
    assert [part["device"] for part in report["subgraphs"]].count("DPU") == 1 and "SYNTHETIC" not in str(
        report["notes"]
    )
    step = json.loads((deployment.folder / "manifest.json").read_text())["variants"][0]["steps"][-1]
    assert [tensor["position"] for tensor in step["tensors_in"] + step["tensors_out"]] == [5, 4]
    np.testing.assert_array_equal(*deployment.run(IMAGES).values(), network(IMAGES, fix))


def test_wider_activations_are_left_to_calibration(tmp_path):
    _, (note,) = read(write(tmp_path / "graph.pb", bits=16))
    assert note.level == "warning" and "--calib" in note.text


def test_a_graph_for_training_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"no fixed position; give the quantize_eval_model\.pb"):
        read(write(tmp_path / "graph.pb", phase=2))
