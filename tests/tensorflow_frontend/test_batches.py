"""A loop over the samples of a batch leaves them independent only if no iteration sees another sample."""

import pytest
import tensorflow as tf

from tests.tensorflow_frontend.running import read, save
from vaikit.ir.interface import interface_of


def by_index(x, step, count=None):
    rows = tf.TensorArray(tf.float32, tf.shape(x)[0], element_shape=[4])
    count = tf.shape(x)[0] if count is None else count
    return tf.while_loop(lambda i, _: i < count, lambda i, rows: (i + 1, rows.write(i, step(i))), (0, rows))[1].stack()


def halved_until_small(row):
    return tf.while_loop(lambda y: tf.reduce_max(y) > 0.1, lambda y: [y / 2], [row])[0]


def suppressed(x):
    return tf.image.combined_non_max_suppression(
        tf.tile(x[:, None, None], [1, 4, 1, 1]), x[..., None], 2, 3
    ).nmsed_boxes


CASES = {
    "a_loop_in_each": (lambda x: tf.map_fn(halved_until_small, x), True),
    "by_index": (lambda x: by_index(x, lambda i: tf.sort(tf.gather(x, i))), True),
    "the_whole_batch": (lambda x: tf.map_fn(lambda row: row - tf.reduce_max(x), x), False),
    "the_samples_number": (lambda x: by_index(x, lambda i: tf.gather(x, i) * tf.cast(i, tf.float32)), False),
    "another_row": (lambda x: by_index(x, lambda i: tf.gather(x, i // 2)), False),
    "only_some_rows": (lambda x: by_index(x, lambda i: tf.gather(x, i), 1), False),
    "a_running_total": (lambda x: tf.scan(tf.add, x, tf.zeros([4])), False),
}


@pytest.mark.parametrize("batch", [None, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_it_is_known_whether_a_loop_mixes_samples(name, batch, tmp_path):
    function, independent = CASES[name]
    model, _ = read(save(tmp_path, function, tf.TensorSpec([batch, 4])))
    assert interface_of(model).independent_samples == independent


@pytest.mark.parametrize(("recall", "independent"), [(tf.tanh, True), (tf.reduce_mean, False)])
def test_a_loop_over_time_is_followed(recall, independent, tmp_path):
    def function(x):
        return tf.transpose(tf.scan(lambda total, step: step + recall(total), tf.transpose(x), x[:, 0]))

    model, _ = read(save(tmp_path, function, tf.TensorSpec([None, 4])))
    assert interface_of(model).independent_samples == independent


def test_suppression_by_class_leaves_samples_independent(tmp_path):
    model, notes = read(save(tmp_path, suppressed, tf.TensorSpec([None, 4])))
    assert interface_of(model).independent_samples and not notes
