"""What cannot be converted is named, and what is converted wrongly is caught."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

from tests.tensorflow_frontend.running import floats, freeze, read, save, write_graph
from vaikit.errors import ModelError
from vaikit.frontends.emitters import EMITTERS
from vaikit.frontends.tensorflow import reader, trace

v1 = tf.compat.v1
SQUARE = tf.TensorSpec([3, 3], name="x")


def test_every_node_that_cannot_run_is_listed_with_its_layer(tmp_path):
    def model(x):
        with tf.name_scope("whitening"):
            y = tf.linalg.cholesky(x)
        with tf.name_scope("refining"):
            y = tf.while_loop(lambda z: z[0, 0] < 3, lambda z: [tf.math.digamma(z)], [y])[0]
        with tf.name_scope("banding"):
            return y, tf.linalg.diag_part(x, k=(0, 1)), tf.math.lgamma(tf.ones([2]))

    with pytest.raises(ModelError, match="3 nodes") as refusal:
        read(save(tmp_path, model, SQUARE))
    for expected in ("(Cholesky) in 'whitening'", "(Digamma) in 'refining'", "in 'banding': it works on a band"):
        assert expected in str(refusal.value)


def test_a_wrong_conversion_is_refused(monkeypatch):
    monkeypatch.setitem(EMITTERS, "Tanh", EMITTERS["Sigmoid"])
    with pytest.raises(ModelError, match=r"does not agree with TensorFlow.*differs by"):
        trace(tf.tanh, [((2, 3), "float32")], "layer")


def counting(x):
    return tf.while_loop(lambda y: y < 100, lambda y: [y + x], [x])


def test_a_conversion_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(reader, "TIME_LIMIT_SECONDS", 0.5)
    monkeypatch.setitem(EMITTERS, "AddV2", lambda graph, x, y: x)
    with pytest.raises(ModelError, match="still running"):
        trace(counting, [((), "float32")], "layer")


def test_a_model_that_never_ends_is_reported_as_unchecked(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "TIME_LIMIT_SECONDS", 0.2)
    _, (note,) = read(save(tmp_path, lambda x: counting(-tf.abs(x)), tf.TensorSpec([])))
    assert (note.level, "unchecked" in note.text, "did not finish" in note.text) == ("warning", True, True)


def test_a_graph_touches_no_file(tmp_path):
    (tmp_path / "private").write_text("1.5")

    def writing(x):
        tf.io.write_file(str(tmp_path / "written"), "text")
        return x + 1

    def reading(x):
        return x + tf.strings.to_number(tf.io.read_file(str(tmp_path / "private")))

    read(save(tmp_path / "writes", writing, SQUARE))
    assert not (tmp_path / "written").exists()
    with pytest.raises(ModelError, match="reads a file"):
        read(save(tmp_path / "reads", reading, SQUARE))


def test_text_inputs_are_refused_with_the_way_round(tmp_path):
    with pytest.raises(ModelError, match="--inputs NODE"):
        read(save(tmp_path, lambda text: tf.strings.to_number(text) + 1, tf.TensorSpec([None], tf.string)))


def test_a_shape_that_does_not_fit_names_the_node(tmp_path):
    path = save(tmp_path, lambda x: tf.matmul(x, floats(4, 2), name="dense"), tf.TensorSpec([None, None], name="x"))
    with pytest.raises(ModelError, match=r"'dense' \(MatMul\): it does not fit.*--shape"):
        read(path, shapes={"x": (1, 5)})


def test_a_graph_that_is_not_frozen(tmp_path):
    with tf.Graph().as_default() as graph:
        v1.placeholder(tf.float32, [3]) * v1.get_variable("gain", [3])
    with pytest.raises(ModelError, match=r"not frozen.*gain"):
        read(write_graph(tmp_path / "graph.pb", graph))


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_saved_model_with_damaged_weights(tmp_path, damage):
    weights = tf.Variable(floats(3, 3))
    save(tmp_path, lambda x: x @ weights, SQUARE, holding=weights)
    (data,) = tmp_path.glob("variables/*.data-*")
    data.unlink() if damage == "missing" else data.write_bytes(data.read_bytes()[:20])
    with pytest.raises(ModelError, match="whole folder"):
        read(tmp_path)


@pytest.mark.parametrize("count", [15, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("lowered", [False, True])
def test_a_damaged_graph_gives_a_model_or_a_clear_error(tmp_path, monkeypatch, lowered, count):
    def model(x):
        rows = tf.map_fn(lambda row: tf.abs(tf.signal.rfft(row)), x @ floats(3, 4))
        return tf.cond(rows[0, 0] > 1, lambda: rows[:, ::-1], lambda: -rows)

    monkeypatch.setattr(reader, "TIME_LIMIT_SECONDS", 0.5)
    path, random = freeze(tmp_path / "graph.pb", model, SQUARE, lowered=lowered), np.random.default_rng(0)
    whole, models = path.read_bytes(), []
    for _ in range(count):
        graph = v1.GraphDef.FromString(whole)
        nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
        victim, other = (nodes[index] for index in random.integers(len(nodes), size=2))
        field = ("input", "attr", "op", "wiring")[random.integers(4)]
        if field == "op":
            victim.op = other.op
        elif field == "wiring":
            victim.input[:1] = other.input[-1:]
        else:
            victim.ClearField(field)
        path.write_bytes(graph.SerializeToString())
        with contextlib.suppress(ModelError):
            models.append(read(path))
    assert 0 < len(models) < count
