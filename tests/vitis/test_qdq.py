"""ONNX with QuantizeLinear and DequantizeLinear pairs."""

import numpy as np
import onnx
import pytest

from tests.graph.building import op_types, parse, random, run
from tests.vitis.files import without_calibration
from tests.vitis.graphs import TARGET
from vaikit.compiler.passes import rewrite
from vaikit.frontends import read_model
from vaikit.ir.metadata import position_of
from vaikit.ir.nodes import dpu_op
from vaikit.reference import FloatExecutor, QuantizedExecutor

x = random(1, 4, 6, 6)


def model_of(tmp_path, body, scale, zero, **constants):
    """`body` leads from `convolved` to `result`, which is rounded with the scale and zero point."""
    text = f"""net (float[1,4,6,6] x) => (float[1,4,H,W] y) {{
        x_q = QuantizeLinear(x, x_scale, symmetric)
        image = DequantizeLinear(x_q, x_scale, symmetric)
        weights = DequantizeLinear(weights_q, weights_scale)
        convolved = Conv(image, weights)
        {body}
        y_q = QuantizeLinear(result, scale, zero)
        y = DequantizeLinear(y_q, scale, zero)
    }}"""
    arrays = {
        "x_scale": np.float32(2**-5),
        "symmetric": np.int8(0),
        "weights_q": np.random.default_rng(0).integers(-128, 128, (4, 4, 1, 1), np.int8),
        "weights_scale": np.float32(2**-6),
        "scale": np.float32(scale),
        "zero": zero,
    } | constants
    proto = parse(text, **{name: np.asarray(array) for name, array in arrays.items()})
    onnx.save(proto, tmp_path / "net.onnx")
    return read_model(tmp_path / "net.onnx")[0], run(proto, x=x)[0]


def arithmetic(model):
    return [node for node in model.graph if dpu_op(node) and node.op_type != "Reshape"]


@pytest.mark.parametrize("zero", [np.int8(0), np.uint8(128)], ids=["int8", "uint8"])
def test_a_power_of_two_scale_is_the_position(zero, tmp_path):
    source, expected = model_of(tmp_path, "result = Relu(convolved)", 2**-4, zero)
    np.testing.assert_array_equal(FloatExecutor(source).run({"x": x})["y"], expected)
    placed = without_calibration(source)
    (conv,) = arithmetic(placed)
    assert (position_of(conv.inputs[0]), position_of(conv.outputs[0])) == (5, 4)
    difference = QuantizedExecutor(placed).run({"x": x})["y"] - expected
    # The DPU rounds halves up, and ONNX to even.
    assert set(np.unique(difference)) <= {0, 2**-4} and difference.mean() < 0.002


ROUNDED = "q = QuantizeLinear(convolved, x_scale, symmetric)\n r = DequantizeLinear(q, x_scale, symmetric)\n"


@pytest.mark.parametrize(
    ("body", "gain", "kept"),
    [
        ("p = AveragePool<kernel_shape=[3,3]>(r)", 63 / 64, "AveragePool"),
        ("p = GlobalAveragePool(r)", 63 / 64, "AveragePool"),
        ("p = HardSigmoid<alpha=0.16666667>(r)", 6 * 2731 / 2**14, "HardSigmoid"),
        ("t = Add(r, three)\n u = Relu(t)\n p = Clip(u, , six)", 2731 / 2**14, "HardSigmoid"),
    ],
)
def test_amds_copy_of_the_dpus_gain_costs_no_step(body, gain, kept, tmp_path):
    constants = {"gain": np.float32(gain), "three": np.float32(3), "six": np.float32(6)}
    source, expected = model_of(tmp_path, f"{ROUNDED}{body}\n result = Mul(p, gain)", 2**-7, np.int8(0), **constants)
    placed = without_calibration(source)
    assert [node.op_type for node in arithmetic(placed)] == ["Conv", kept]
    np.testing.assert_allclose(QuantizedExecutor(placed).run({"x": x})["y"], expected, atol=2**-6)


def test_the_models_own_gain_stays(tmp_path):
    body = f"{ROUNDED} p = AveragePool<kernel_shape=[3,3]>(r)\n result = Mul(p, gain)"
    source, _ = model_of(tmp_path, body, 2**-7, np.int8(0), gain=np.float32(0.99))
    rewrite(source, TARGET)
    assert "DepthwiseConv" in op_types(source.graph)


@pytest.mark.parametrize(
    ("scale", "zero", "activation"),
    [(0.11, np.int8(3), "none"), (0.07, np.uint8(0), "relu"), (6 / 255, np.int8(-128), "relu6")],
)
def test_another_scale_is_dropped_and_the_activation_that_it_hid_comes_back(scale, zero, activation, tmp_path):
    model, expected = model_of(tmp_path, "result = Identity(convolved)", scale, zero)
    rewrites = rewrite(model, TARGET)
    assert [each.rule for each in rewrites if not each.exact] == ["drop_foreign_scale"]
    (conv,) = arithmetic(model)
    assert (dpu_op(conv).activation, position_of(conv.outputs[0])) == (activation, None)
    on_grid = np.rint(x * 32).clip(-128, 127) / 32
    np.testing.assert_allclose(FloatExecutor(model).run({"x": on_grid})["y"], expected, atol=scale * 0.51)


@pytest.mark.parametrize(
    "body",
    ['Resize<mode="cubic">(rectified, , scales)', "Concat<axis=2>(rectified, row)"],
    ids=["cubic resize", "negative constant"],
)
def test_an_unsigned_range_clips_what_turns_negative_after_a_relu(body, tmp_path):
    constants = {"scales": np.float32([1, 1, 2, 2]), "row": np.full((1, 4, 1, 6), -1, np.float32)}
    body = f"rectified = Relu(convolved)\n result = {body}"
    source, expected = model_of(tmp_path, body, 0.07, np.uint8(0), **constants)
    rewrite(source, TARGET)
    assert FloatExecutor(source).run({"x": x})["y"].min() == expected.min() == 0
