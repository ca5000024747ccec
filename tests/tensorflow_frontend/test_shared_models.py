"""Every model of the reference data, from its file to a deployment that runs."""

import json

import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf_keras

import vaikit
from tests.keras_frontend.test_shared import speech_by_keras
from tests.shared_data import SHARED, needs_shared
from tests.tensorflow_frontend.running import assert_close, floats, ints
from vaikit.errors import ModelError
from vaikit.ir.sessions import plain_session

pytestmark = [needs_shared, pytest.mark.filterwarnings("ignore")]

CASES, PUBLIC = SHARED / "models" / "cases", SHARED / "models" / "public"
MANIFEST = json.loads((CASES / "manifest.json").read_text()) if CASES.is_dir() else {}
QUICK = {"rfft_complex", "tf1_loop_growing", "beam_gather_tree", "beam_numpy_function"}
TOLERANCE = 1e-3


def compiled(path, folder, **arguments):
    vaikit.compile(path, "ZCU104", output=folder, **arguments)
    return vaikit.load(folder, on="float")


def data_of(name):
    with np.load(CASES / f"{name}.npz") as data:
        inputs = {key[3:]: data[key] for key in data if key.startswith("in_")}
        return inputs, [data[f"out_{index}"] for index in range(len(data) - len(inputs))]


def needs(name):
    if name.startswith("beam_") and name != "beam_gather_tree":
        return {"bind": {"EagerPyFunc" if name == "beam_py_function" else "PyFunc": "gather_tree"}}
    if name == "conformer_unknown_rank":
        return {"shape": {"xs": (2, 20, 8), "xlen": (2,)}}
    return {"trust": name.endswith("_lambda")}


def assert_simulator_equals_reference(folder, inputs):
    simulated, exact = (vaikit.load(folder, on=executor).run(inputs) for executor in ("sim", "reference"))
    for name, array in exact.items():
        np.testing.assert_array_equal(simulated[name], array)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
        for name in MANIFEST
        if name not in ("conformer_badfreeze", "k2_qat", "k2_pruned")
    ],
)
def test_case(tmp_path, name):
    inputs, expected = data_of(name)
    deployment = compiled(CASES / MANIFEST[name]["path"], tmp_path / "out", allow_cpu_only=True, **needs(name))
    assert_close(deployment.run(inputs).values(), expected, TOLERANCE)
    assert_simulator_equals_reference(tmp_path / "out", inputs)


@pytest.mark.slow
def test_a_graph_that_freezing_broke_is_refused():
    with pytest.raises(ModelError, match=r"TensorFlow itself refuses.*Give the SavedModel"):
        vaikit.inspect(CASES / "conformer_badfreeze.pb", "ZCU104", shape={"xs": (2, 20, 8)})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conformer_saved", "conformer_frozen", "conformer_lowered", "decoder_asserts_saved"])
def test_the_encoder_is_on_the_dpu_and_the_loop_on_the_cpu(tmp_path, name):
    inputs, expected = data_of(name)
    deployment = compiled(CASES / MANIFEST[name]["path"], tmp_path / "out", shape={"xs": (2, 20, 8)})
    assert_close(deployment.run(inputs).values(), expected, TOLERANCE)
    assert_simulator_equals_reference(tmp_path / "out", inputs)
    on_cpu = [node for part in deployment.report["subgraphs"] if part["device"] == "CPU" for node in part["nodes"]]
    assert "Loop" in [node["op"] for node in on_cpu]
    heavy = [node for node in on_cpu if node["op"] in ("Conv", "MatMul", "Einsum", "Gemm")]
    assert [node["causes"] for node in heavy] == [["MatMul of two computed tensors"]] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("anomaly_autoencoder.h5", (2, 640)),
        ("mini_xception.hdf5", (2, 64, 64, 1)),
        ("mobilenet_wake_words.h5", (2, 96, 96, 3)),
        ("resnet8_cifar10.h5", (2, 32, 32, 3)),
        ("text_conv1d_lstm.h5", (2, 50)),
    ],
)
def test_public_keras_model(tmp_path, name, shape):
    x = ints(0, 100, *shape, dtype=np.float32) if name.startswith("text") else floats(*shape)
    expected = tf_keras.models.load_model(PUBLIC / name, compile=False)(x)
    assert_close(compiled(PUBLIC / name, tmp_path / "out").run(x).values(), expected, TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"), [("gan_generator", (2, 128)), ("kws_ds_cnn_saved", (2, 49, 10, 1)), ("dtln", (1, 512))]
)
def test_public_saved_model(tmp_path, name, shape):
    original, deployment = tf.saved_model.load(PUBLIC / name), compiled(PUBLIC / name, tmp_path / "out")
    calls = [floats(*shape, seed=seed) for seed in range(3)]
    expected = [original.signatures["serving_default"](tf.constant(x)) for x in calls]
    for x, outputs in zip(calls, expected, strict=True):
        assert_close(deployment.run(x).values(), outputs, TOLERANCE)
    deployment.reset()
    assert_close(deployment.run(calls[0]).values(), expected[0], TOLERANCE)
    assert_simulator_equals_reference(tmp_path / "out", calls[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kws_ds_cnn.pb", "kws_crnn.pb"])
def test_public_graph_takes_samples(tmp_path, name):
    samples = floats(16000, 1) / 10
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString((PUBLIC / name).read_bytes()), name="")
        expected = session.run("labels_softmax:0", {"decoded_sample_data:0": samples, "decoded_sample_data:1": 16000})
    assert_close(compiled(PUBLIC / name, tmp_path / "out").run(samples).values(), expected, TOLERANCE)
    assert_simulator_equals_reference(tmp_path / "out", samples)


@pytest.mark.slow
def test_public_onnx_model(tmp_path):
    session, audio = plain_session(onnx.load(PUBLIC / "basic_pitch.onnx")), floats(1, 43844, 1) / 10
    expected = session.run(None, {session.get_inputs()[0].name: audio})
    assert_close(compiled(PUBLIC / "basic_pitch.onnx", tmp_path / "out").run(audio).values(), expected, TOLERANCE)


@pytest.mark.slow
def test_a_model_with_foreign_lambdas_compiles_once_they_are_bound(tmp_path):
    path, code, sound = PUBLIC / "speech_attention_rnn.h5", tmp_path / "lambdas.py", floats(1, 16000) / 10
    code.write_text("def squeeze(x): return x[..., 0]\ndef last(x): return x[:, -1]\n")
    bindings = {"squeeze_last_dim": f"{code}:squeeze", "lambda": f"{code}:last"}
    deployment = compiled(path, tmp_path / "out", bind=bindings, shape=sound.shape)
    assert_close(deployment.run(sound).values(), speech_by_keras(path, sound), TOLERANCE)


def test_weights_alone_are_refused():
    with pytest.raises(ModelError, match="weights"):
        vaikit.inspect(PUBLIC / "dtln_weights_only.h5", "ZCU104")
