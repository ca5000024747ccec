"""Loops, conditionals and lists, as functions and as Enter, Merge and Switch nodes."""

import numpy as np
import pytest
import tensorflow as tf

from tests.tensorflow_frontend.running import (
    assert_close,
    assert_traces,
    first_generation,
    floats,
    freeze,
    operators,
    read,
    run,
    save,
    write_graph,
)
from vaikit.transforms.simplify import simplify

X = floats(4, 3)
WEIGHTS = floats(3, 3) / 2


def growing(x, count):
    def step(index, rows):
        return index + 1, tf.concat([rows, tf.tanh(rows[-1:] @ WEIGHTS)], 0)

    shapes = (tf.TensorShape([]), tf.TensorShape([None, 3]))
    return tf.while_loop(lambda index, _: index < count, step, (0, x), shapes)[1]


def nested(x, count):
    def outer(index, y):
        def inner(depth, z):
            return depth + 1, tf.cond(z[0, 0] > 0, lambda: z - x, lambda: tf.sin(z @ WEIGHTS) + 0.5)

        return index + 1, tf.while_loop(lambda depth, _: depth <= index, inner, (0, y))[1]

    return tf.while_loop(lambda index, _: index < count, outer, (0, x))[1]


def branching(x, count):
    def counted():
        return tf.while_loop(lambda y: tf.reduce_sum(y) < 100, lambda y: [tf.abs(y) * 2], [x])[0]

    first, second = tf.cond(count > 2, lambda: (counted(), count), lambda: (x[:2], tf.constant(7)))
    return first, second, tf.switch_case(count - 1, [lambda: x, lambda: -x, lambda: x * x])


def mapped(x, count):
    return (
        tf.map_fn(lambda row: row * tf.cast(count, tf.float32), x),
        tf.scan(lambda total, row: tf.tanh(total + row), x, reverse=True),
        tf.foldl(lambda total, row: total * row, x),
    )


def appended(x, count):
    def step(index, rows):
        return index + 1, rows.write(index, rows.read(index - 1) @ WEIGHTS)

    rows = tf.TensorArray(tf.float32, 0, dynamic_size=True, clear_after_read=False).write(0, x)
    rows = tf.while_loop(lambda index, _: index <= count, step, (1, rows))[1]
    return rows.stack(), rows.size(), rows.gather([0, count]), rows.concat()


def ragged(x, count):
    def step(index, rows):
        return index + 1, rows.write(index, x[: index % 4 + 1])

    rows = tf.TensorArray(tf.float32, count + 1, infer_shape=False, element_shape=[None, 3], clear_after_read=False)
    rows = tf.while_loop(lambda index, _: index <= count, step, (0, rows))[1]
    return rows.concat(), rows.read(count // 2)


def scattered(x, count):
    rows = tf.TensorArray(tf.float32, 4, clear_after_read=False).scatter([2, 0, 3, 1], x)
    return rows.read(count % 4), rows.stack()


def masked(x, count):
    def step(index, total):
        visible = tf.linalg.band_part(tf.ones([index + 1, 4]), -1, 0) * tf.sequence_mask(index + 1, 4, tf.float32)
        return index + 1, total + tf.reduce_sum(visible @ x, 0)

    return tf.while_loop(lambda index, _: index < count, step, (0, x[0]), maximum_iterations=4)[1]


def stored(form, folder, function, rows):
    specs = tf.TensorSpec([rows, 3], name="x"), tf.TensorSpec([], tf.int32, name="y")
    if form == "saved":
        return save(folder, lambda x, y: tf.function(function)(x, y), *specs), ()
    if form != "tf1":
        return freeze(folder / "graph.pb", function, *specs, lowered=form == "lowered"), ()
    with first_generation() as graph:
        inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in specs]
        outputs = tuple(tf.identity(result).name for result in tf.nest.flatten(function(*inputs)))
    return write_graph(folder / "graph.pb", graph), outputs


@pytest.mark.parametrize(
    ("form", "rows"),
    [
        ("saved", 4),
        ("tf1", None),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("frozen", None), ("lowered", 4)]),
    ],
)
@pytest.mark.parametrize("function", [growing, nested, branching, mapped, appended, ragged, scattered, masked])
def test_control_flow(tmp_path, form, rows, function):
    path, outputs = stored(form, tmp_path, function, rows)
    model, notes = read(path, outputs=outputs, shapes={"x": X.shape})
    assert not [note for note in notes if note.level == "warning"]
    for count in (0, 2, 5):
        assert_close(run(model, X, np.int32(count)), function(tf.constant(X), tf.constant(count)))


def test_invariant_work_leaves_the_loop(tmp_path):
    def decode(x, count):
        return tf.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, tf.tanh(y + x @ WEIGHTS)), (0, x))[1]

    model, _ = read(stored("saved", tmp_path, decode, 4)[0])
    simplify(model)
    assert [node.op_type for node in model.graph].count("MatMul") == 1


def test_a_recurrent_layer_projects_all_its_inputs_before_the_loop(tmp_path):
    def recur(x, count):
        return tf.scan(lambda state, row: tf.tanh(row @ WEIGHTS + state @ WEIGHTS.T), x[:, None], x[:1])

    model, _ = read(stored("saved", tmp_path, recur, 4)[0])
    simplify(model)
    assert [node.op_type for node in model.graph].count("MatMul") == 1
    assert operators(model.graph).count("MatMul") == 2
    assert_close(run(model, X, np.int32(0)), recur(tf.constant(X), None))


@pytest.mark.parametrize(
    ("least", "most"),
    [(0.3, 30), (-np.inf, 30), *(pytest.param(least, 5, marks=pytest.mark.slow) for least in (-0.5, 9.0))],
)
def test_soft_suppression_inside_a_loop(least, most):
    def suppress(sample):
        inputs = {"boxes": sample[:, :4], "scores": sample[:, 4], "max_output_size": most, "iou_threshold": 0.3}
        return list(
            tf.raw_ops.NonMaxSuppressionV5(
                **inputs, score_threshold=least, soft_nms_sigma=0.2, pad_to_max_output_size=True
            )
        )

    types = [tf.int32, tf.float32, tf.int32]
    assert_traces(lambda batch: tf.map_fn(suppress, batch, fn_output_signature=types), floats(2, 20, 5))
