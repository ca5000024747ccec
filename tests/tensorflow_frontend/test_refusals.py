"""What cannot be converted is named, and what is converted wrongly is caught."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

from tests.tensorflow_frontend.running import first_generation, floats, freeze, read, save, write_graph
from vaikit.errors import ModelError
from vaikit.frontends.emitters import EMITTERS
from vaikit.frontends.tensorflow import reader, trace
from vaikit.frontends.tensorflow.graph_def import make_constant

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


def loop_with_a_constant_outside_its_frame():
    with first_generation() as graph:
        x = v1.placeholder(tf.float32, [3], "x")
        tf.identity(tf.while_loop(lambda y: y[0] < 9, lambda y: tf.abs(y) + tf.constant(2.0, name="two"), [x]), "y")
    frozen = graph.as_graph_def()
    next(node for node in frozen.node if node.name == "while/two").ClearField("input")
    return frozen


def call_that_reads_a_constant_as_a_variable():
    with tf.Graph().as_default() as graph:
        gain = v1.get_variable("gain", [3], use_resource=True)
        tf.identity(tf.function(lambda x: x * gain)(v1.placeholder(tf.float32, [3], "x")), "y")
    frozen, float32 = graph.as_graph_def(), tf.float32.as_datatype_enum
    nodes = {node.name: node for node in frozen.node}
    make_constant(nodes["gain"], floats(3))
    nodes["StatefulPartitionedCall"].attr["Tin"].list.type[1] = float32
    frozen.library.function[0].signature.input_arg[1].type = float32
    return frozen


@pytest.mark.parametrize("broken", [loop_with_a_constant_outside_its_frame, call_that_reads_a_constant_as_a_variable])
def test_a_graph_that_freezing_broke_is_refused(tmp_path, broken):
    (tmp_path / "graph.pb").write_bytes(broken().SerializeToString())
    with pytest.raises(ModelError, match=r"TensorFlow itself refuses.*Give the SavedModel"):
        read(tmp_path / "graph.pb", outputs=("y",))


def test_a_sound_loop_that_takes_no_probe_is_only_unchecked(tmp_path):
    def model(x, index):
        return tf.gather(tf.while_loop(lambda y: y[0, 0] < 9, lambda y: [tf.abs(y) + 2], [x])[0], index - 1000)

    _, notes = read(freeze(tmp_path / "graph.pb", model, SQUARE, tf.TensorSpec([], tf.int32), lowered=True))
    assert any("unchecked" in note.text for note in notes)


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
