import numpy as np
import onnx_ir as ir
import pytest

from tests.graph.building import Net, parse, random, run
from tests.quant.models import classifier, conv, finished, images, outputs, quantized
from vaikit.errors import DataError, ModelError
from vaikit.ir.storage import load_model, save_model
from vaikit.reference import FloatExecutor, QuantizedExecutor


def test_both_executors_agree_with_the_exported_onnx():
    model, data = classifier(), images(4)
    copy = quantized(model, images())[0]
    for executor, tolerance in ((FloatExecutor(model), 1e-5), (QuantizedExecutor(copy), 0)):
        exported = np.concatenate([run(executor.model, x=sample[None])[0] for sample in data])
        np.testing.assert_allclose(outputs(executor, data), exported, atol=tolerance)


def test_a_sequence_may_outlive_a_dpu_operator():
    net = Net()
    image = net.input()
    sequence = net.cpu("SequenceConstruct", image)
    both = net.cpu("SequenceInsert", sequence, conv(net, image, 4))
    model = finished(net, net.cpu("ConcatFromSequence", both, axis=3))
    np.testing.assert_array_equal(outputs(FloatExecutor(model), images(2))[..., :4], images(2))


def test_a_missing_input_is_named():
    with pytest.raises(DataError, match="needs the input 'x'"):
        FloatExecutor(classifier()).run({})


def test_an_endless_loop_is_stopped():
    text = """g (bool go, float x) => (float y) {
        [decoder] y = Loop("", go, x) <body = b (int64 i, bool c, float v) => (bool d, float w) {
            d = Identity(c)
            w = Neg(v)
        }>
    }"""
    executor = FloatExecutor(ir.from_proto(parse(text)), seconds=0.2)
    with pytest.raises(ModelError, match="'decoder' was still running"):
        executor.run({"go": True, "x": 1})


def test_large_weights_are_stored_and_run_without_copies(tmp_path, monkeypatch):
    for module in ("vaikit.ir.storage", "vaikit.reference.stages"):
        monkeypatch.setattr(f"{module}.LARGE_BYTES", 100)
    net, matrix = Net(), random(4, 300)
    model = finished(net, net.cpu("MatMul", conv(net, net.input(), 4, 3), net.constant(matrix)))
    exported = run(model, x=images(1))[0]
    save_model(model, tmp_path / "model.onnx")
    for each in (model, load_model(tmp_path / "model.onnx")):
        np.testing.assert_allclose(outputs(FloatExecutor(each), images(1)), exported, atol=1e-5)
