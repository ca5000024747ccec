"""A whole beam-search decoder, and the functions that stand in for a back-trace."""

import numpy as np
import pytest
import tensorflow as tf

import vaikit
from tests.tensorflow_frontend.running import (
    assert_close,
    assert_traces,
    floats,
    freeze,
    ints,
    read,
    run,
    save,
    write_graph,
)
from vaikit.errors import ModelError
from vaikit.frontends.gather_tree import gather_tree

BEAMS, WORDS, WIDTH, STEPS, END = 3, 11, 8, 7, 0
SPECS = [tf.TensorSpec([None, 2, 4], tf.int32, name=name) for name in ("a_values", "b_parents")]
VALUES, PARENTS = ints(1, 9, 6, 2, 4), ints(0, 4, 6, 2, 4)


class Decoder(tf.Module):
    def __init__(self):
        shapes = {
            "encoder": (5, WIDTH),
            "keys": (WIDTH, WIDTH),
            "words": (WORDS, WIDTH),
            "cell": (3 * WIDTH, 4 * WIDTH),
        }
        shapes["scores"] = (2 * WIDTH, WORDS)
        self.weights = {name: tf.Variable(floats(*shape)) for name, shape in shapes.items()}

    def step(self, encoded, tokens, hidden, cell):
        weights = self.weights
        context = tf.nn.softmax(tf.matmul(hidden, encoded @ weights["keys"], transpose_b=True)) @ encoded
        gates = tf.concat([tf.gather(weights["words"], tokens), context, hidden], -1) @ weights["cell"] / 4
        keep, forget, new, show = tf.split(gates, 4, -1)
        cell = tf.sigmoid(forget) * cell + tf.sigmoid(keep) * tf.tanh(new)
        hidden = tf.sigmoid(show) * tf.tanh(cell)
        return tf.nn.log_softmax(tf.concat([hidden, context / 8], -1) @ weights["scores"]), hidden, cell

    def __call__(self, features):
        encoded, batch = tf.nn.relu(features @ self.weights["encoder"]), tf.shape(features)[0]

        def search(time, tokens, scores, ended, hidden, cell, all_tokens, all_parents):
            gains, hidden, cell = self.step(encoded, tokens, hidden, cell)
            gains = tf.where(ended[..., None], tf.one_hot(END, WORDS, 0.0, -np.inf), gains)
            scores, best = tf.math.top_k(tf.reshape(scores[..., None] + gains, [batch, BEAMS * WORDS]), BEAMS)
            tokens, parents = best % WORDS, best // WORDS
            ended, hidden, cell = (tf.gather(each, parents, batch_dims=1) for each in (ended, hidden, cell))
            histories = all_tokens.write(time, tokens), all_parents.write(time, parents)
            return time + 1, tokens, scores, ended | (tokens == END), hidden, cell, *histories

        zeros = tf.zeros([batch, BEAMS, WIDTH])
        histories = [tf.TensorArray(tf.int32, 0, dynamic_size=True) for _ in range(2)]
        first_scores = tf.tile([[0.0] + [-np.inf] * (BEAMS - 1)], [batch, 1])
        start = (0, tf.ones([batch, BEAMS], tf.int32), first_scores, zeros[..., 0] > 0, zeros, zeros, *histories)
        length, _, scores, *_, all_tokens, all_parents = tf.while_loop(
            lambda time, _, __, ended, *rest: (time < STEPS) & ~tf.reduce_all(ended), search, start
        )

        def trace_back(time, beams, path):
            taken = [tf.gather(each.read(time), beams, batch_dims=1) for each in (all_tokens, all_parents)]
            return time - 1, tf.ensure_shape(taken[1], [None, BEAMS]), path.write(time, taken[0])

        start = (length - 1, tf.tile(tf.range(BEAMS)[None], [batch, 1]), tf.TensorArray(tf.int32, length))
        path = tf.while_loop(lambda time, *_: time >= 0, trace_back, start)[2]
        return tf.transpose(path.stack(), [1, 2, 0]), scores


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["saved", pytest.param("lowered", marks=pytest.mark.slow)])
def test_a_whole_decoder_gives_tensorflows_tokens(tmp_path, form):
    decoder, spec = Decoder(), tf.TensorSpec([None, 9, 5], name="features")
    if form == "saved":
        path = save(tmp_path / "model", decoder, spec, holding=decoder)
    else:
        path = freeze(tmp_path / "model.pb", decoder, spec, lowered=True)
    report = vaikit.compile(path, "ZCU104", output=tmp_path / "out", shape=(2, 9, 5)).report
    assert "unchecked" not in str(report["notes"])
    deployment = vaikit.load(tmp_path / "out", on="float")
    for seed in range(4):
        features = floats(2, 9, 5, seed=seed)
        assert_close(deployment.run(features).values(), decoder(tf.constant(features)))
    dpu_macs = sum(node["macs"] for part in report["subgraphs"] if part["device"] == "DPU" for node in part["nodes"])
    assert dpu_macs == 2 * 9 * (5 * WIDTH + WIDTH * WIDTH), "the encoder, and the keys from inside the loop"


@pytest.mark.parametrize(("width", "count", "merges"), [(100, 1, False), (4, 3, True), (1, 1, False)])
def test_ctc_beam_search(width, count, merges):
    def decode(logits):
        paths, scores = tf.compat.v1.nn.ctc_beam_search_decoder(logits, [20, 9, 14, 20] * 3, width, count, merges)
        return [tf.sparse.to_dense(path, -1) for path in paths], scores

    assert_traces(decode, floats(20, 12, 6) * 2)


def traced_back(values, parents):
    return tf.numpy_function(gather_tree, [values, parents], tf.int32, name="back_trace") + 1


def test_an_unbound_function_names_its_node_and_the_remedy(tmp_path):
    with pytest.raises(ModelError, match="--bind back_trace=gather_tree"):
        read(save(tmp_path, traced_back, *SPECS))


def test_a_mistyped_binding_lists_the_python_calls(tmp_path):
    with pytest.raises(ModelError, match="Python calls are: back_trace"):
        read(save(tmp_path, traced_back, *SPECS), bindings={"backtrace": "gather_tree"})


def test_a_binding_travels_with_the_deployment(tmp_path):
    code = tmp_path / "mine.py"
    code.write_text("def trace(values, parents):\n    return values * 10 + parents\n")
    path = save(tmp_path / "model", traced_back, *SPECS)
    vaikit.compile(path, "ZCU104", output=tmp_path / "out", bind={"back_trace": f"{code}:trace"}, allow_cpu_only=True)
    code.unlink()
    assert_close(vaikit.load(tmp_path / "out").run([VALUES, PARENTS]).values(), VALUES * 10 + PARENTS + 1)


def test_any_node_can_be_bound(tmp_path):
    code = tmp_path / "mine.py"
    code.write_text("import numpy\n\ndef decompose(x):\n    return numpy.linalg.qr(x)\n")
    path = save(tmp_path / "model", lambda x: tf.abs(tf.linalg.qr(x, name="factors").r), tf.TensorSpec([4, 3]))
    model, notes = read(path, bindings={"factors": f"{code}:decompose"})
    assert [note.level for note in notes] == ["info"] and "'factors' (Python)" in notes[0].text
    assert_close(run(model, floats(4, 3)), np.abs(np.linalg.qr(floats(4, 3)).R))


def addons_graph(path):
    with tf.Graph().as_default() as graph:
        tensors = [tf.compat.v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in SPECS]
        tf.identity_n([*tensors, tf.constant([6, 3]), tf.constant(4)], name="ids")
    definition = graph.as_graph_def()
    definition.node[-1].op = "Addons>GatherTree"
    definition.node[-1].attr["T"].type = tf.int32.as_datatype_enum
    path.write_bytes(definition.SerializeToString())
    return path


def test_gather_tree_needs_no_addons_and_checks_its_indices(tmp_path):
    model, _ = read(addons_graph(tmp_path / "graph.pb"))
    assert_close(run(model, VALUES, PARENTS), gather_tree(VALUES, PARENTS, np.array([6, 3]), np.array(4)))
    with pytest.raises(ModelError, match="outside the 4 beams"):
        run(model, VALUES, PARENTS - 4)


def test_a_first_generation_py_func_can_be_bound(tmp_path):
    with tf.Graph().as_default() as graph:
        tensors = [tf.compat.v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in SPECS]
        tf.compat.v1.py_func(gather_tree, tensors, tf.int32, name="ids")
    model, _ = read(write_graph(tmp_path / "graph.pb", graph), bindings={"ids": "gather_tree"})
    assert_close(run(model, VALUES, PARENTS), gather_tree(VALUES, PARENTS))


def test_a_loop_calls_both_the_dpu_and_a_back_trace(tmp_path):
    table, projection = floats(64, 512), floats(512, 2048)

    def decode(start):
        def step(count, tokens, total):
            scores = tf.gather(table, tokens) @ projection
            history = tf.stack([tokens, tokens + 1])[:, None]
            traced = tf.numpy_function(gather_tree, [history, history % 4], tf.int32)
            return count + 1, tf.ensure_shape(traced, [2, 1, 4])[0, 0] * 3 % 64, total + scores

        return tf.while_loop(lambda count, *_: count < 3, step, (0, start, tf.zeros([4, 2048])))[2]

    path, start = save(tmp_path / "model", decode, tf.TensorSpec([4], tf.int32)), ints(0, 64, 4)
    options = {"bind": {"PyFunc": "gather_tree"}, "calib": [start]}
    deployment = vaikit.compile(path, "ZCU104", output=tmp_path / "out", **options)
    assert (tmp_path / "out" / "model.xmodel").exists()
    assert_close(deployment.run(start).values(), decode(tf.constant(start)), 0.03)


def test_back_traces_and_searches_run_inside_loops(tmp_path):
    def decode(logits):
        def step(count, total):
            scaled = logits * tf.cast(count, tf.float32)
            paths, _ = tf.nn.ctc_beam_search_decoder(scaled, [6, 6], 3)
            best = tf.math.top_k(scaled, 4).indices
            traced = tf.numpy_function(gather_tree, [best, best % 4], tf.int32, name="back_trace")
            return count + 1, total + tf.ensure_shape(traced, [6, 2, 4]) + tf.size(paths[0].values)

        return tf.while_loop(lambda count, _: count < 4, step, (1, tf.zeros([6, 2, 4], tf.int32)))[1]

    path, logits = save(tmp_path / "model", decode, tf.TensorSpec([6, 2, 5])), floats(6, 2, 5)
    options = {"bind": {"PyFunc": "gather_tree"}, "allow_cpu_only": True}
    deployment = vaikit.compile(path, "ZCU104", output=tmp_path / "out", **options)
    assert "unchecked" not in str(deployment.report["notes"])
    assert_close(deployment.run(logits).values(), decode(tf.constant(logits)))
