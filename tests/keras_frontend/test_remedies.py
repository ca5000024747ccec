"""Every remedy of the Keras reader that names a flag works, whatever the layer is called."""

import json

import h5py
import numpy as np
import pytest

from tests.keras_frontend.building import Case, build, keras_of, predict, randomize, samples, save
from tests.keras_frontend.remedies import compiled, pasted, refusal
from tests.keras_frontend.running import assert_close

ODD = "a layer; it's $(odd)"
(X,) = samples([(4,)], 1)
CODE = """
import keras

def triple(x):
    return x * 3

class Triple(keras.layers.Layer):
    def call(self, x):
        return x * 3
"""


@pytest.fixture
def code(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


def defined(name):
    exec(CODE, names := {"__name__": "mine"})
    return names[name]


@pytest.mark.parametrize(
    ("layer", "flag"),
    [
        (lambda layers: layers.Lambda(lambda x: x * 3, name=ODD), "--bind"),
        (lambda layers: layers.Lambda(lambda x: x * 3, name=ODD), "--trust"),
        (lambda layers: defined("Triple")(name=ODD), "--bind"),
        (lambda layers: defined("Triple")(name=ODD), "--custom-layers"),
        (lambda layers: layers.Activation(defined("triple"), name=ODD), "--custom-layers"),
        (lambda layers: layers.IntegerLookup(vocabulary=[1, 2], name=ODD), "--bind"),
    ],
)
def test_code_that_the_file_lacks_is_given(layer, flag, code, tmp_path):
    path = save(build(Case((4,), lambda layers, x: layer(layers)(x)), 3), "keras", tmp_path)
    blanks = {"--bind": {"file.py:function": f"{code}:triple"}, "--custom-layers": {"FILE.py": code}, "--trust": {}}
    assert_close(compiled(path, pasted(refusal(path), flag, filled=blanks[flag]), tmp_path, X)[0], X * 3)


def test_the_layer_and_the_file_may_both_have_an_equals_sign(tmp_path):
    (code := tmp_path / "rate=0.1.py").write_text(CODE)
    path = save(build(Case((4,), lambda layers, x: layers.Lambda(lambda x: x, name="gain=3")(x)), 3), "keras", tmp_path)
    flags = pasted(refusal(path), "--bind", filled={"file.py:function": f"{code}:triple"})
    assert_close(compiled(path, flags, tmp_path, X)[0], X * 3)
    assert "The function bound to 'gain=3' failed" in refusal(path, "--bind", "gain=3=gather_tree")


def edited(path, change):
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        change(config["config"]["layers"])
        file.attrs["model_config"] = json.dumps(config)
    return path


def test_a_tensorflow_function_that_is_not_read_is_bound(code, tmp_path):
    path = save(build(Case((4,), lambda layers, x: -x), 2), "h5", tmp_path)
    edited(path, lambda layers: layers[1]["config"].update(function="io.read_file"))
    flags = pasted(refusal(path), "--bind", filled={"file.py:function": f"{code}:triple"})
    assert_close(compiled(path, flags, tmp_path, X)[0], X * 3)


def test_a_missing_shape_is_given(tmp_path):
    keras = keras_of(3)
    path = save(keras.Model(x := keras.Input((4,), name=ODD), keras.layers.ReLU()(x)), "h5", tmp_path)
    edited(path, lambda layers: layers[0]["config"].pop("batch_shape"))
    assert_close(compiled(path, pasted(refusal(path), "--shape", filled={"...": "1,4"}), tmp_path, X)[0], X.clip(0))


@pytest.mark.parametrize("takes_text", [True, False])
def test_a_model_is_started_after_its_lookup(takes_text, tmp_path):
    keras = keras_of(3)
    if takes_text:
        first = keras.Input((1,), dtype="string")
        tokens = keras.layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=6, name=ODD)(first)
    else:
        first = keras.Input((6,), dtype="int64")
        tokens = keras.layers.IntegerLookup(vocabulary=[7, 8, 9], name=ODD)(first)
    rest = randomize(keras.Sequential([keras.Input((6,)), keras.layers.Embedding(4, 3), keras.layers.Conv1D(2, 3)]))
    path = save(keras.Model(first, rest(tokens)), "keras", tmp_path)
    flags = pasted(refusal(path), "--inputs", "--shape", filled=None if takes_text else {"...": "1,6"})
    ids = np.array([[0, 1, 2, 3, 2, 1], [3, 3, 0, 1, 0, 2]])
    assert_close(compiled(path, flags, tmp_path, ids)[0], predict(rest, [ids])[0])


@pytest.mark.parametrize("flag", ["--inputs", "--outputs"])
def test_an_unknown_name_gets_the_nearest_ones(flag, tmp_path):
    path = save(build(Case((4,), lambda layers, x: layers.Dense(2, name="vectors")(x)), 3), "keras", tmp_path)
    assert "Did you mean 'vectors'" in refusal(path, flag, "vector:0")
