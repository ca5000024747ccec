"""Every remedy of the TensorFlow reader that names a flag works."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tests.keras_frontend.remedies import compiled, pasted, refusal
from tests.tensorflow_frontend.running import assert_close, floats, save, write_graph

X = floats(1, 4)
v1 = tf.compat.v1


def tripled(x):
    return tf.ensure_shape(tf.numpy_function(lambda x: x * 3, [x], tf.float32), x.shape)


def twice(step):
    return lambda x: tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, step(y)), (0, x))[1]


@pytest.mark.parametrize(
    ("function", "factor"),
    [
        pytest.param(tripled, 3, marks=pytest.mark.slow),
        (twice(tripled), 9),
        pytest.param(twice(tf.math.digamma), 9, marks=pytest.mark.slow),
        (lambda x: tf.cond(tf.reduce_max(x) > -9, lambda: tripled(x), lambda: x), 3),
    ],
)
def test_a_node_is_bound_wherever_it_is(function, factor, tmp_path):
    (tmp_path / "mine.py").write_text("def triple(x):\n    return x * 3\n")
    path = save(tmp_path / "model", function, tf.TensorSpec([1, 4]))
    flags = pasted(refusal(path), "--bind", filled={"file.py:function": f"{tmp_path}/mine.py:triple"})
    assert_close(compiled(path, flags, tmp_path, X), X * factor)


def test_an_unknown_rank_is_given_for_an_input_with_an_odd_name(tmp_path):
    path = save(tmp_path, lambda x: x * 2, tf.TensorSpec(None, name="x"))

    stored = saved_model_pb2.SavedModel.FromString((path / "saved_model.pb").read_bytes())
    inputs = stored.meta_graphs[0].signature_def["serving_default"].inputs
    inputs["an input; odd"].CopyFrom(inputs["x"])
    del inputs["x"]
    (path / "saved_model.pb").write_bytes(stored.SerializeToString())
    assert_close(compiled(path, pasted(refusal(path), "--shape", filled={"...": "1,4"}), tmp_path, X), X * 2)


def test_one_of_several_signatures_is_chosen(tmp_path):
    functions = {"double": tf.function(lambda x: x * 2), "negate": tf.function(lambda x: -x)}
    signatures = {name: each.get_concrete_function(tf.TensorSpec([1, 4])) for name, each in functions.items()}
    tf.saved_model.save(tf.Module(), str(path := tmp_path / "model"), signatures)
    assert_close(compiled(path, pasted(refusal(path), "--outputs", filled={"NAME": "negate"}), tmp_path, X), -X)
    assert "Did you mean 'negate'" in refusal(path, "--outputs", "negated")


def test_a_graph_is_started_after_its_text(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.strings.to_number(v1.placeholder(tf.string, [1, 4]), name="numbers") * 2
    path = write_graph(tmp_path / "graph.pb", graph)
    flags = pasted(refusal(path), "--inputs", "--shape", filled={"NODE": "numbers", "...": "1,4"})
    assert_close(compiled(path, flags, tmp_path, X), X * 2)


def test_a_size_that_an_operator_needs_is_given(tmp_path):
    def function(x):
        return tf.image.resize(x, (2, 2), "area")

    path, image = save(tmp_path / "model", function, tf.TensorSpec([1, None, None, 1])), floats(1, 4, 6, 1)
    assert "--shape" in refusal(path)
    assert_close(compiled(path, ["--shape", "1,4,6,1"], tmp_path, image), np.asarray(function(image)))
