"""SavedModels and GraphDefs as users keep them: their ends, shapes, states and notes."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

import vaikit
from tests.tensorflow_frontend.running import assert_close, floats, freeze, read, run, save, write_graph
from vaikit.errors import ModelError
from vaikit.ir.interface import interface_of

pytestmark = pytest.mark.filterwarnings("ignore")

v1 = tf.compat.v1
X, WEIGHTS = floats(1, 4), floats(4, 3)
ROWS = tf.TensorSpec([None, 4], name="x")


def ports(model):
    interface = interface_of(model)
    return [(port.name, port.shape) for port in interface.inputs + interface.outputs]


def two_layers():
    with tf.Graph().as_default() as graph:
        hidden = tf.matmul(v1.placeholder(tf.float32, [None, 4], "x"), WEIGHTS, name="hidden")
        tf.nn.top_k(tf.tanh(hidden), 2, name="best")
        v1.placeholder(tf.int32, name="labels")
    return graph


def test_a_graphs_ends_are_found(tmp_path):
    model, _ = read(write_graph(tmp_path / "graph.pb", two_layers()))
    assert ports(model) == [("x", (1, 4)), ("best", (1, 2)), ("best:1", (1, 2))]
    assert interface_of(model).independent_samples


def test_a_frozen_functions_outputs_keep_their_order(tmp_path):
    def powers(x):
        return [tf.constant(7.0), *(x**power for power in range(11, 0, -1))]

    assert_close(run(read(freeze(tmp_path / "graph.pb", powers, ROWS))[0], X), powers(X))


def test_a_graph_can_be_cut(tmp_path):
    path = write_graph(tmp_path / "graph.pb", two_layers())
    model, _ = read(path, inputs=("hidden",), outputs=("Tanh",), shapes={"hidden": (1, 3)})
    assert_close(run(model, X[:, :3]), np.tanh(X[:, :3]))
    with pytest.raises(ModelError, match="Did you mean 'hidden'"):
        read(path, outputs=("hiden",))
    with pytest.raises(ModelError, match="--shape hidden="):
        read(path, inputs=("hidden",))


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff# exported\r\n", "\r\n")])
def test_a_text_graph(tmp_path, start, newline):
    path = tmp_path / "graph.pbtxt"
    path.write_bytes((start + text_format.MessageToString(two_layers().as_graph_def()).replace("\n", newline)).encode())
    assert_close(run(read(path)[0], X), tf.nn.top_k(np.tanh(X @ WEIGHTS), 2))


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_first_generation_saved_model(tmp_path, use_resource):
    with tf.Graph().as_default(), v1.Session() as session:
        x, split = v1.placeholder(tf.float32, [None, 4]), v1.fixed_size_partitioner(2)
        y = x @ v1.get_variable("w", [4, 3], partitioner=split, use_resource=use_resource)
        session.run(v1.global_variables_initializer())
        expected = session.run(y, {x: X})
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"rows": x}, {"scores": y})
    model, _ = read(tmp_path / "model" / "saved_model.pb")
    assert ports(model) == [("rows", (1, 4)), ("scores", (1, 3))]
    assert_close(run(model, X), expected)


def test_a_signature_is_chosen_with_outputs(tmp_path):
    signatures = {name: tf.function(lambda x, k=k: x * k).get_concrete_function(ROWS) for k, name in enumerate("abc")}
    tf.saved_model.save(tf.Module(), str(tmp_path), signatures=signatures)
    with pytest.raises(ModelError, match="several signatures: a, b, c"):
        read(tmp_path)
    assert_close(run(read(tmp_path, outputs=("c",))[0], X), X * 2)


def test_assertions_are_dropped_and_the_notes_say_so(tmp_path):
    def careful(x):
        tf.debugging.assert_positive(x, name="is_positive")
        tf.print(x, output_stream=f"file://{tmp_path / 'printed'}")
        return tf.debugging.check_numerics(x, "x") * 2

    model, (note,) = read(save(tmp_path / "model", careful, ROWS))
    assert "assertions" in note.text and "is_positive" in note.text
    assert_close(run(model, X), X * 2)
    assert not (tmp_path / "printed").exists()


@pytest.mark.parametrize("first", [0.0, 1.5])
def test_variables_keep_their_state_until_reset(tmp_path, first):
    total, calls = tf.Variable(np.full((1, 3), first, np.float32)), tf.Variable(0)

    def accumulate(x):
        calls.assign_add(1)
        return total.assign(total / 2 + x @ WEIGHTS) + 0

    path = save(tmp_path / "model", accumulate, tf.TensorSpec([1, 4]), holding=[total, calls])
    assert len(interface_of(read(path)[0]).states) == 1 + bool(first), "no output sees the counter"
    vaikit.compile(path, "ZCU104", output=tmp_path / "out")
    deployment, expected = vaikit.load(tmp_path / "out", on="float"), [accumulate(tf.constant(X)) for _ in range(3)]
    for outputs in expected:
        assert_close(deployment.run(X).values(), outputs)
    deployment.reset()
    assert_close(deployment.run(X).values(), expected[0])


@pytest.mark.parametrize("from_file_name", [False, True])
def test_a_graph_that_decodes_a_wav_file_takes_samples(tmp_path, from_file_name):
    def features(samples, rate):
        power = tf.raw_ops.AudioSpectrogram(input=samples, window_size=256, stride=128, magnitude_squared=True)
        return tf.raw_ops.Mfcc(spectrogram=power, sample_rate=rate)

    with tf.Graph().as_default() as graph:
        content = v1.placeholder(tf.string, [])
        features(*tf.audio.decode_wav(tf.io.read_file(content) if from_file_name else content, 1, 800, name="wav"))
    path, samples = write_graph(tmp_path / "graph.pb", graph), floats(800, 1) / 8
    for bindings, rate in (({}, 16000), ({"wav": "8000"}, 8000)):
        model, (note,) = read(path, bindings=bindings)
        assert ports(model)[0] == ("wav", (1, 800, 1))
        assert ("16000 Hz" in note.text) == (not bindings)
        assert_close(run(model, samples[None]), features(samples, rate))


def test_a_setting_can_be_bound_to_a_number(tmp_path):
    with tf.Graph().as_default() as graph:
        x, training = v1.placeholder(tf.float32, [None, 4], "x"), v1.placeholder(tf.bool, name="training")
        keep = v1.placeholder(tf.float32, name="keep")
        tf.identity(tf.cond(training, lambda: tf.random.shuffle(x), lambda: x * keep), name="y")
    model, _ = read(write_graph(tmp_path / "graph.pb", graph), bindings={"training": "false", "keep": "0.5"})
    assert ports(model) == [("x", (1, 4)), ("y", (1, 4))]
    assert_close(run(model, X), X / 2)
    with pytest.raises(ModelError, match="--bind gives a number for every input"):
        read(tmp_path / "graph.pb", bindings={"training": "false", "keep": "0.5", "x": "1"})


@pytest.mark.parametrize("order", [("first", "Tanh"), ("Tanh", "first")])
def test_the_binding_of_a_node_overrides_that_of_its_operator(tmp_path, order):
    (tmp_path / "mine.py").write_text("def first(x):\n    return x + 1\ndef Tanh(x):\n    return x * 3\n")
    with tf.Graph().as_default() as graph:
        tf.tanh(tf.tanh(v1.placeholder(tf.float32, [1, 4]), "first"), "second")
    bindings = {name: f"{tmp_path}/mine.py:{name}" for name in order}
    model, _ = read(write_graph(tmp_path / "graph.pb", graph), bindings=bindings)
    assert_close(run(model, X), (X + 1) * 3)


@pytest.mark.parametrize(
    ("function", "shape", "compiled", "independent"),
    [
        (lambda x: x @ WEIGHTS, [None, 4], (1, 4), True),
        (lambda x: x @ WEIGHTS, [3, 4], (3, 4), True),
        (lambda x: tf.nn.softmax(x @ WEIGHTS, 0), [None, 4], (1, 4), False),
        (lambda x: tf.cumsum(x @ WEIGHTS), [3, 4], (3, 4), False),
        (lambda x: tf.cumsum(x), [None, 4], (None, 4), False),
        (lambda x: tf.signal.frame(x, 4, 2, pad_end=True) @ WEIGHTS, [None], (None,), False),
    ],
)
def test_axis_0_is_a_batch_only_if_it_behaves_as_one(tmp_path, function, shape, compiled, independent):
    interface = interface_of(read(freeze(tmp_path / "graph.pb", function, tf.TensorSpec(shape)))[0])
    assert (interface.inputs[0].shape, interface.independent_samples) == (compiled, independent)


def test_ports_keep_their_types(tmp_path):
    def mix(a, b):
        return tf.cast(a, tf.float64) * 2, b * 1j

    specs = tf.TensorSpec([None, 4], tf.uint8, "a"), tf.TensorSpec([None, 4], tf.complex128, "b")
    path, inputs = save(tmp_path / "model", mix, *specs), [np.ones((2, 4), np.uint8), floats(2, 4) + np.complex128(2j)]
    outputs = vaikit.compile(path, "ZCU104", output=tmp_path / "out", allow_cpu_only=True).run(inputs).values()
    assert [array.dtype for array in outputs] == [np.float64, np.complex128]
    assert_close(outputs, mix(*inputs))


def test_an_unknown_length_stays_on_the_cpu_until_shapes_are_listed(tmp_path):
    path = save(tmp_path / "model", lambda x: tf.nn.relu(x @ WEIGHTS), tf.TensorSpec([None, None, 4], name="x"))
    with pytest.raises(ModelError, match="--shape x="):
        vaikit.compile(path, "ZCU104", output=tmp_path / "out")
    vaikit.compile(path, "ZCU104", output=tmp_path / "out", shape={"x": [(1, 5, 4), (1, 9, 4)]})
    for x in (floats(2, 5, 4), floats(1, 9, 4)):
        assert_close(vaikit.load(tmp_path / "out", on="float").run(x).values(), np.maximum(x @ WEIGHTS, 0))


def test_random_numbers_convert_with_a_warning(tmp_path):
    def sample(x):
        return x + tf.random.normal([1000, 4]), tf.random.uniform([1000], 2, 5, tf.int32), tf.random.categorical(x, 9)

    model, notes = read(save(tmp_path, sample, tf.TensorSpec([1, 4])))
    noisy, whole, drawn = run(model, np.float32([[0, 0, 99, 0]]))
    assert [note.level for note in notes] == ["warning"]
    assert (round(noisy[:, 0].std()), set(whole), set(drawn.flat)) == (1, {2, 3, 4}, {2})
