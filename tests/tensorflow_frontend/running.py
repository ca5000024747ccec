"""Builds small TensorFlow models, and runs them both in TensorFlow and as vaikit reads them."""

import contextlib

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from vaikit.frontends import ReadOptions, read_model
from vaikit.frontends.tensorflow import trace
from vaikit.reference import FloatExecutor


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(low, high, *shape, dtype=np.int32):
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(dtype)


def complexes(*shape):
    return floats(*shape) + 1j * floats(*shape, seed=1)


def run(model, *arrays):
    arrays = [np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x for x in map(np.asarray, arrays)]
    results = FloatExecutor(model).run({value.name: x for value, x in zip(model.graph.inputs, arrays, strict=True)})
    return [results[value.name] for value in model.graph.outputs]


def assert_close(found, expected, tolerance=1e-4):
    """Floats to a share of their peak, and all else exactly."""
    for index, (ours, theirs) in enumerate(zip(found, tf.nest.flatten(expected), strict=True)):
        theirs = np.asarray(theirs)
        if theirs.dtype.kind == "c" and ours.dtype.kind != "c":
            ours = ours[..., 0] + 1j * ours[..., 1]
        assert ours.shape == theirs.shape, f"output {index}"
        if theirs.dtype.kind in "iub":
            assert ours.dtype == theirs.dtype, f"output {index}"
            np.testing.assert_array_equal(ours, theirs, err_msg=f"output {index}")
        else:
            peak = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * peak, err_msg=f"output {index}")


def assert_traces(function, *arrays, unknown=(), tolerance=1e-4):
    """`unknown` lists the axes of the first input whose size the conversion is not told."""
    shapes = [list(np.shape(array)) for array in arrays]
    for axis in unknown:
        shapes[0][axis] = None
    model = trace(function, [(shape, np.asarray(x).dtype) for shape, x in zip(shapes, arrays, strict=True)], "layer")
    assert_close(run(model, *arrays), function(*map(tf.constant, arrays)), tolerance)
    return model


def operators(graph):
    return [node.op_type for node in graph.all_nodes()]


@contextlib.contextmanager
def first_generation():
    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        tf.compat.v1.enable_control_flow_v2()


def save(folder, function, *specs, holding=None):
    module = tf.Module()
    module.held, module.function = holding, tf.function(function, input_signature=specs)
    tf.saved_model.save(module, str(folder), signatures=module.function.get_concrete_function())
    return folder


def freeze(path, function, *specs, lowered=False):
    concrete = tf.function(function, input_signature=specs).get_concrete_function()
    frozen = convert_variables_to_constants_v2(concrete, lower_control_flow=lowered)
    path.write_bytes(frozen.graph.as_graph_def().SerializeToString())
    return path


def write_graph(path, graph):
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


def read(path, **options):
    return read_model(path, ReadOptions(**options))
