"""Runs an imported model on onnxruntime, with nothing of vaikit's later stages."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from vaikit.ir.interface import interface_of


def session_for(model):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def run(model, inputs):
    """The outputs for a batch of any size, which is run in pieces of the size that the model was read with."""
    interface, session = interface_of(model), session_for(model)
    types = {value.name: value.dtype.numpy() for value in model.graph.inputs}
    step = interface.inputs[0].shape[0]
    pieces = []
    for start in range(0, len(inputs[0]), step):
        feeds = {
            port.name: np.asarray(array[start : start + step], types[port.name])
            for port, array in zip(interface.inputs, inputs, strict=True)
        }
        pieces.append(session.run([port.name for port in interface.outputs], feeds))
    return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]


def assert_close(found, expected, name="", tolerance=1e-4):
    expected = np.asarray(expected)
    assert found.shape == expected.shape, name
    peak = np.abs(expected.astype(np.float64)).max()
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * peak + 1e-7, err_msg=name)
