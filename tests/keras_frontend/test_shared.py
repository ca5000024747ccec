"""Files that other versions of Keras wrote, and the zoo, against Keras's own outputs."""

import json

import numpy as np
import pytest

from tests import zoo
from tests.keras_frontend.building import keras_of, predict
from tests.keras_frontend.running import assert_close, run
from tests.shared_data import SHARED, needs_shared
from vaikit.errors import ModelError
from vaikit.frontends import ReadOptions, read_model
from vaikit.ir.metadata import layers_of
from vaikit.ir.nodes import FIX_POINT

CASES, PUBLIC = SHARED / "models" / "cases", SHARED / "models" / "public"
SLOW = pytest.mark.slow


@needs_shared
def test_every_keras_case():
    cases = json.loads((CASES / "manifest.json").read_text())
    chosen = {name: case for name, case in cases.items() if case["format"].startswith("keras")}
    assert len(chosen) > 20
    for name, case in chosen.items():
        model, _ = read_model(CASES / case["path"], ReadOptions(trust=True))
        with np.load(CASES / f"{name}.npz") as stored:
            for index, found in enumerate(run(model, [stored[f"in_{port}"] for port in case["inputs"]])):
                assert_close(found, stored[f"out_{index}"], name)


@SLOW
@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "anomaly_autoencoder.h5",
        "mini_xception.hdf5",
        "mobilenet_wake_words.h5",
        "resnet8_cifar10.h5",
        "text_conv1d_lstm.h5",
    ],
)
def test_public_models_layer_by_layer(name):
    keras = keras_of(2)
    model = keras.models.load_model(PUBLIC / name, compile=False)
    layers = [layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)]
    inputs = np.random.default_rng(0).uniform(0, 100 if "text" in name else 1, (2, *model.input_shape[1:]))
    imported, _ = read_model(PUBLIC / name, ReadOptions(outputs=tuple(layer.name for layer in layers)))
    expected = predict(keras.Model(model.input, [layer.output for layer in layers]), [inputs.astype(np.float32)])
    for layer, *results in zip(layers, run(imported, [inputs]), expected, strict=True):
        assert_close(*results, layer.name, 1e-3)


@SLOW
@needs_shared
def test_a_model_that_keras_cannot_load_is_read_once_its_lambdas_are_bound(tmp_path):
    path = PUBLIC / "speech_attention_rnn.h5"
    with pytest.raises(ModelError, match=r"(?s)2 layers.*'squeeze_last_dim'.*another Python.*'lambda'"):
        read_model(path, ReadOptions(trust=True))
    code = tmp_path / "lambdas.py"
    code.write_text("def squeeze(x): return x[..., 0]\ndef last(x): return x[:, -1]\n")
    bindings = {"squeeze_last_dim": f"{code}:squeeze", "lambda": f"{code}:last"}
    model, _ = read_model(path, ReadOptions(bindings=bindings))
    sound = np.random.default_rng(0).normal(0, 0.1, (1, 16000)).astype(np.float32)
    assert_close(run(model, [sound])[0], speech_by_keras(path, sound), tolerance=1e-3)


def speech_by_keras(path, sound):
    """Keras's own layers and weights, once the parts of the file that it cannot load are mended."""
    import h5py
    import tensorflow as tf

    keras = keras_of(2)
    with h5py.File(path) as file:
        config = json.loads(file.attrs["model_config"])["config"]
    for entry in config["layers"]:
        if entry["class_name"] == "Lambda":
            entry["config"] = {"name": entry["name"], "function": entry["name"], "function_type": "function"}
            entry["config"] |= {"output_shape": None, "output_shape_type": "raw"}
    del config["layers"][1]["config"]["layers"][1]["inbound_nodes"][0][3]["window_fn"]  # Hann is the default.
    functions = {"squeeze_last_dim": lambda x: tf.squeeze(x, -1), "lambda": lambda x: x[:, -1]}
    model = keras.Model.from_config(config, functions)
    model.load_weights(path)
    return predict(model, [sound])[0]


@needs_shared
def test_a_custom_operator_of_vitis_is_named_and_can_be_bound(tmp_path):
    path = SHARED / "vendor" / "mnist_custom_op.quantized.h5"
    with pytest.raises(ModelError, match=r"'custom_layer' \(Mylayer\).*--bind custom_layer="):
        read_model(path)
    code = tmp_path / "prelu.py"
    code.write_text("import numpy as np\ndef prelu(x, alpha): return np.where(x > 0, x, x * alpha)\n")
    model, notes = read_model(path, ReadOptions(bindings={"custom_layer": f"{code}:prelu"}))
    positions = [node.attributes.get_int("position") for node in model.graph if node.op_type == FIX_POINT]
    assert positions == [-2, 5, 4, 4, 3, 3, 3, 2, 7]
    assert [note.level for note in notes] == ["info"] and "'custom_layer' (Python)" in notes[0].text
    assert ("custom_layer",) in map(layers_of, model.graph)


@SLOW
@pytest.mark.parametrize("name", zoo.NAMES)
def test_zoo(name):
    inputs, expected = zoo.expected(name)
    assert_close(run(read_model(zoo.application(name))[0], [inputs])[0], expected, tolerance=1e-3)
