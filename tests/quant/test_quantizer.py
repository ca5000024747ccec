import functools
import tracemalloc

import numpy as np
import onnx_ir as ir
import pytest

from tests.graph.building import Net, random
from tests.quant.models import classifier, conv, decibels, finished, held_out_sqnr, images, outputs, quantized
from vaikit.data import open_samples, synthetic_samples
from vaikit.errors import DataError, ModelError
from vaikit.evaluate.evaluation import Subject, judge
from vaikit.ir import ops
from vaikit.ir.interface import State, interface_of
from vaikit.ir.metadata import position_of, set_position
from vaikit.ir.nodes import constant_of
from vaikit.ir.storage import save_model
from vaikit.quantize import EFFORTS, calibrated_ranges, quantize, quantize_body
from vaikit.reference import FloatExecutor, QuantizedExecutor

SPREAD = np.geomspace(1e-3, 1, 8, dtype=np.float32)


def warnings_in(notes):
    return " ".join(note.text for note in notes if note.level == "warning")


def node_named(model, name):
    return next(node for node in model.graph if node.name == name)


def test_the_reported_error_is_the_one_on_other_data():
    model = classifier()
    copy, accuracy, notes = quantized(model, images(64))
    assert not notes
    assert accuracy.samples == 64 and not accuracy.synthetic
    assert accuracy.output_sqnr_db["scores"] == pytest.approx(held_out_sqnr(model), abs=2)
    assert accuracy.output_sqnr_db["scores"] > 30
    assert calibrated_ranges(copy) == accuracy.input_ranges == {"x": (images(64).min(), images(64).max())}


def test_the_same_data_gives_the_same_file(tmp_path):
    for name in "ab":
        save_model(quantized(classifier(), iter(images()))[0], tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize("activation", ["none", "relu", "relu6", "leaky_relu"])
@pytest.mark.parametrize("between", ["nothing", "depthwise", "pool", "add", "concat", "flatten"])
def test_channels_a_thousand_times_apart_are_equalized(activation, between):
    net = Net()
    image = net.input()
    # The largest channel reaches 6, so a ReLU6 must still clip it.
    x = conv(net, image, 8, 3, activation, gain=4 * SPREAD)
    if between == "depthwise":
        taps = random(1, 3, 3, 8) / 3
        x = net.dpu(ops.DepthwiseConv(pads=(1, 1, 1, 1), activation="relu6"), x, taps, SPREAD)
    elif between == "pool":
        x = net.dpu(ops.MaxPool((2, 2), (2, 2)), x)
    elif between != "nothing":
        other = conv(net, image, 8, gain=SPREAD) if between != "flatten" else None
        op = {"add": ops.Add(), "concat": ops.Concat(), "flatten": ops.Reshape((1, 1, 512))}[between]
        x = net.dpu(op, *filter(None, (x, other)))
    undoing = random(6, 1, 1, x.shape[3]) / np.resize(SPREAD, x.shape[3])
    assert held_out_sqnr(finished(net, net.dpu(ops.Conv(), x, undoing, random(6)))) > 28


def test_the_bias_makes_up_for_the_rounding_of_weights():
    net = Net()
    weights = np.full((4, 8, 8, 4), 0.4 / 64, np.float32)
    weights[:, 0, 0, 0] = 1.9
    model = finished(net, net.dpu(ops.Conv(), net.input(), weights, random(4)))
    data = 1 + images(64) / 16
    copy, _, _ = quantized(model, data)
    # Rounded to the nearest, 255 weights vanish, and the output lacks 1.6.
    assert abs((outputs(QuantizedExecutor(copy), data) - outputs(FloatExecutor(model), data)).mean()) < 0.02


def test_high_effort_fits_closer():
    net = Net()
    x = conv(net, net.input(), 48, 3, "relu")
    model = finished(net, conv(net, net.dpu(ops.Reshape((1, 1, 3072)), x), 8))
    data, held_out = images(1500), images(200, seed=2)
    exact = outputs(FloatExecutor(model), held_out)
    default, high = (
        decibels(exact, outputs(QuantizedExecutor(quantized(model, data, effort=effort)[0]), held_out))
        for effort in (EFFORTS["default"], EFFORTS["high"])
    )
    assert high > default


@pytest.mark.parametrize("scale", [1e-6, 1e-2, 10])
@pytest.mark.parametrize("gain", [1e-5, 1, 1e3])
def test_extreme_ranges_meet_every_shift_limit(scale, gain):
    net = Net()
    image = net.input()
    x = conv(net, image, 4, 3, "relu", gain=gain)
    gate = net.dpu(ops.HardSigmoid(), conv(net, net.dpu(ops.AveragePool((8, 8)), x), 4, gain=gain))
    x = net.dpu(ops.Add(), net.dpu(ops.ChannelMul(), x, gate), net.dpu(ops.Mul(), image, image))
    x = net.dpu(ops.Concat(), x, conv(net, image, 4, activation="relu6"))
    assert held_out_sqnr(finished(net, conv(net, x, 4)), scale) > 12


def test_heads_of_different_ranges_keep_their_own_scales():
    net = Net()
    x = conv(net, net.input(), 8, 3, "relu")
    model = finished(net, net.dpu(ops.Concat(), conv(net, x, 4), conv(net, x, 4, gain=30)))
    copy, _, _ = quantized(model, images(64))
    exact, found = (outputs(executor, images(seed=2)) for executor in (FloatExecutor(model), QuantizedExecutor(copy)))
    assert decibels(exact[..., :4], found[..., :4]) > 30 and decibels(exact[..., 4:], found[..., 4:]) > 30


def test_inputs_above_the_calibrated_range_saturate():
    net = Net()
    model = finished(net, net.dpu(ops.Conv(), net.input(), np.eye(4, dtype="f")[:, None, None], np.zeros(4, "f")))
    copy, _, _ = quantized(model, np.tanh(images()) * 0.99)
    found = outputs(QuantizedExecutor(copy), np.float32([1.2, -1.2, 0.5, 0]) * np.ones((1, 8, 8, 1), "f"))
    np.testing.assert_allclose(found[0, 0, 0], [1, -1, 0.5, 0], atol=1 / 128)


def test_a_rare_outlier_is_clipped():
    data = images(512)
    data[0, 0, 0, 0] = 9
    assert position_of(quantized(classifier(), data)[0].graph.inputs[0]) > 3


def test_given_positions_and_weights_are_kept():
    net = Net()
    integers = np.random.default_rng(0).integers(-128, 128, (4, 1, 1, 4))
    image = net.input()
    x = net.dpu(ops.Conv(), image, np.float32(integers / 64), np.zeros(4, "f"), name="pinned")
    set_position(image, 3)
    set_position(x, 1)
    copy, _, _ = quantized(finished(net, conv(net, x, 4)), images())
    node = node_named(copy, "pinned")
    assert [position_of(value) for value in (*node.inputs[:2], *node.outputs)] == [3, 6, 1]
    np.testing.assert_array_equal(constant_of(node.inputs[1]), integers)


def test_given_positions_that_the_dpu_cannot_shift_are_refused():
    net = Net()
    x = conv(net, net.input(), 4, activation="relu6", name="clipped")
    set_position(x, 2)
    with pytest.raises(ModelError, match=r"clipped.*ReLU6"):
        quantized(finished(net, x), images())


def test_shared_weights_are_quantized_for_each_reader():
    net = Net()
    weights, bias = net.constant(random(4, 1, 1, 4) / 2), net.constant(random(4))
    x = net.dpu(ops.Conv(activation="relu"), net.input(), weights, bias)
    assert held_out_sqnr(finished(net, net.dpu(ops.Conv(), net.cpu("Tanh", x), weights, bias))) > 28


def test_state_is_carried_through_calibration():
    net = Net()
    total = net.cpu("Add", net.input(), net.input("before"), name="after")
    model = finished(net, conv(net, total, 4), total, states=[State("before", "after")])
    copy, _, _ = quantized(model, np.abs(images(64)))
    assert position_of(node_named(copy, "after").outputs[0]) <= 1


def test_synthetic_calibration_says_so():
    model = classifier()
    accuracy, notes = quantize(model, synthetic_samples(interface_of(model)))
    assert constant_of(node_named(model, "dense").inputs[1]).dtype == np.int8
    assert accuracy.synthetic and not accuracy.input_ranges
    assert "not to be trusted" in warnings_in(notes)


def test_synthetic_data_suits_a_logarithm():
    net = Net()
    model = finished(net, conv(net, net.cpu("Log", net.input()), 4))
    accuracy, _ = quantize(model, synthetic_samples(interface_of(model)))
    assert accuracy.synthetic and min(accuracy.output_sqnr_db.values()) > 25


def test_a_collapse_is_blamed_on_its_layer():
    net = Net()
    x = conv(net, net.input(), 4, name="fine")
    x = net.dpu(ops.Conv(), x, random(4, 1, 1, 4), np.full(4, 3000, "f"), name="lifted")
    x = net.cpu("Sub", x, net.constant(np.float32([3000])))
    model = finished(net, conv(net, x, 4, name="last"))
    copy = model.clone()
    samples = open_samples(images(), interface_of(model))
    accuracy, notes = quantize(copy, samples, judge=functools.partial(judge, Subject(model, model, copy)))
    assert accuracy.layers[0].layers == ("lifted",) and accuracy.layers[0].harm_share > 0.9
    assert min(accuracy.output_sqnr_db.values()) < 10 and "--cpu lifted" in accuracy.layers[0].remedy
    assert "COLLAPSED" in warnings_in(notes) and "--cpu lifted" in warnings_in(notes)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (images(3), "Only 3 calibration samples"),
        (np.zeros((8, 8, 8, 4), "f"), "Every calibration value"),
        (np.random.default_rng(0).integers(0, 256, (8, 8, 8, 4), np.uint8), r"0..255"),
    ],
)
def test_suspicious_data_is_named(data, text):
    assert text in warnings_in(quantized(classifier(), data)[2])


def test_values_that_are_no_numbers_are_refused():
    net = Net()
    with pytest.raises(DataError, match="nan in root"):
        quantized(finished(net, conv(net, net.cpu("Sqrt", net.input(), name="root"), 4)), images())
    net = Net()
    with pytest.raises(ModelError, match="'broken' hold NaN"):
        quantized(finished(net, conv(net, net.input(), 4, gain=np.nan, name="broken")), images())


def test_memory_does_not_grow_with_the_data():
    net = Net()
    model = finished(net, conv(net, net.input(shape=(1, 48, 48, 3)), 4))

    def peak(count):
        generator = np.random.default_rng(0)
        tracemalloc.start()
        try:
            quantized(model, (generator.random((48, 48, 3), np.float32) for _ in range(count)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < 1.2 * peak(200)


def test_a_body_is_quantized_with_what_it_captures():
    net = Net()
    model = finished(net, conv(net, net.input(), 4))
    body, (captured,) = model.graph, model.graph.inputs
    body.inputs.clear()
    outer = ir.Model(ir.Graph([captured], [], nodes=[], name="outer"), ir_version=model.ir_version)
    exact = outputs(FloatExecutor(outer, body=body), images(seed=2))
    quantize_body(outer, body, [{"x": image[None]} for image in images()], EFFORTS["default"])
    assert decibels(exact, outputs(QuantizedExecutor(outer, body=body), images(seed=2))) > 30
