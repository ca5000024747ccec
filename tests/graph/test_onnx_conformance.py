"""ONNX's own operator tests: each case gives its expected outputs, or is on the list of those that are refused."""

import functools
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from tests.graph.building import read, run
from vaikit.errors import ModelError
from vaikit.transforms.simplify import simplify

# Random numbers; cases on which onnxruntime itself fails; and forms from after opset 27 that opset 17 cannot hold.
_LEFT_OUT = ("_expanded", "bernoulli", "training_dropout", "convinteger_with_pad", "maxunpool_export_4d", "_fmod_0")


@functools.cache
def _cases():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    usable = []
    for case in cases:
        inputs, outputs = (list(map(_array, tensors)) for tensors in case.data_sets[0])
        has_tensors = all(each is not None for each in (*inputs, *outputs))
        if has_tensors and not any(part in case.name for part in _LEFT_OUT):
            usable.append((case, inputs, outputs))
    return usable


def _array(content):
    if isinstance(content, onnx.TensorProto):
        return onnx.numpy_helper.to_array(content)
    return np.asarray(content) if isinstance(content, np.ndarray | np.generic) else None


@pytest.mark.slow
@pytest.mark.parametrize("computed", [1, 0], ids=["run", "folded"])
def test_onnx_node_cases(tmp_path, computed):
    refused = set()
    for case, inputs, outputs in _cases():
        proto = onnx.ModelProto.FromString(case.model.SerializeToString())
        for port, array in list(zip(proto.graph.input, inputs, strict=True))[computed:]:
            proto.graph.initializer.append(onnx.numpy_helper.from_array(array, port.name))
        try:
            model = read(proto, tmp_path)
        except ModelError:
            refused.add(case.name.removeprefix("test_"))
            continue
        simplify(model)
        feeds = {value.name: inputs[0].astype(value.dtype.numpy()) for value in model.graph.inputs}
        for value, ours, theirs in zip(model.graph.outputs, run(model, **feeds), outputs, strict=True):
            close = {"rtol": 1e-2, "atol": 2e-3, "err_msg": case.name, "strict": True}
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), **close)
            for size, real in zip(value.shape or (), ours.shape, strict=value.shape is not None):
                assert not isinstance(size, int) or size == real, case.name
    listed = [line.split() for line in Path(__file__).with_name("refused_onnx_cases.txt").read_text().splitlines()]
    assert refused == {name for name, *unless_constant in listed if computed or not unless_constant}
