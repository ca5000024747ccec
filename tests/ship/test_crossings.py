"""Int8 crosses between the DPU and the CPU with the very values that rounding in float would give."""

import numpy as np
import pytest

from tests.graph.building import parse
from vaikit.deployment.crossings import cross_in_int8
from vaikit.deployment.tables import lookup_nodes
from vaikit.errors import DataError
from vaikit.runtime import Fixed, quantize
from vaikit.runtime.cpu import numpy_step, onnx_step
from vaikit.runtime.int8 import dense, real
from vaikit.runtime.sessions import open_session

EVERY_INT8 = Fixed(np.arange(-128, 128, dtype=np.int8).reshape(16, 16), 4)
BRANCH = "a () => (float[16,16] r) { r = Neg(t) }"


def crossed(tmp_path, body, outputs):
    """Returns the model, its step's function, and the float model's outputs."""
    model = parse(f"net (float[16,16] x) => (float[A,B] y, float[C,D] z) {{ {body} }}", yes=np.array(True))
    expected = open_session(model.SerializeToString()).run(None, {"x": EVERY_INT8.real()})
    cross_in_int8(model.graph, {"x": 4}, outputs)
    (tmp_path / "cpu.onnx").write_bytes(model.SerializeToString())
    step = {"file": "cpu.onnx", "inputs": ["x"], "outputs": ["y", "z"], "int8_inputs": {"x": 4}}
    return model, onnx_step(step | {"int8_outputs": outputs}, tmp_path), dict(zip("yz", expected, strict=True))


@pytest.mark.parametrize("outputs", [{}, {"y": 4}, {"y": 3, "z": 4}, {"y": 2, "z": 6}])
@pytest.mark.parametrize(
    "body",
    [
        "y = Transpose(x) z = Transpose(y)",
        "y = Neg(x) z = Transpose(y)",
        "a = Neg(x) y = Transpose(a) z = Flatten<axis=0>(a)",
        "t = Transpose(x) a = Add(t, x) b = Transpose(a) y = Flatten<axis=0>(b) z = Abs(t)",
        "y, b = Split<axis=1>(x) z = Neg(b)",
        f"t = Transpose(x) y = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(yes) z = Identity(x)",
    ],
)
def test_ties_and_saturation_are_the_dpus(tmp_path, body, outputs):
    _, run, expected = crossed(tmp_path, body, outputs)
    for name, value in run({"x": EVERY_INT8}).items():
        assert isinstance(value, Fixed) == (name in outputs)
        want = Fixed(quantize(expected[name], outputs[name]), outputs[name]) if name in outputs else expected[name]
        np.testing.assert_array_equal(real(value), real(want), strict=True)


def test_onnxruntime_rounds_the_floats_beside_every_tie_exactly(tmp_path):
    model = parse("net (float[N] x) => (float[N] y) { y = Neg(x) }")
    cross_in_int8(model.graph, {}, {"y": 4})
    ties = np.arange(-130.5, 130, dtype=np.float32) / 16
    values = np.concatenate([np.nextafter(ties, np.float32(-99)), ties, np.nextafter(ties, np.float32(99))])
    found, _ = open_session(model.SerializeToString()).run(None, {"x": -values})
    np.testing.assert_array_equal(found, np.floor(values.astype(float) * 16 + 0.5).clip(-128, 127))


def test_values_are_moved_as_int8(tmp_path):
    model, _, _ = crossed(tmp_path, "t = Transpose(x) a = Neg(t) y = Transpose(a) z = Identity(x)", {"y": 4, "z": 4})
    rounding = ("Mul", "Floor", "Add", "ReduceL1", "Identity")
    order = [node.op_type for node in model.graph.node if node.op_type not in rounding]
    assert order == ["Transpose", "DequantizeLinear", "Neg", "QuantizeLinear", "Transpose"]


@pytest.mark.parametrize(
    ("body", "is_table"),
    [
        ("s = Sigmoid(x) y = Mul(x, s) z = Clip(y, , half)", True),
        ("y = Neg(x) z = Sqrt(x)", False),
        ("y = Neg(x) z = Mul(x, row)", False),
        ("y = Neg(x) z = Softmax(x)", False),
    ],
)
def test_pointwise_functions_become_tables(body, is_table):
    text = f"net (float[16,16] x) => (float[16,16] y, float[16,16] z) {{ {body} }}"
    model, outputs = parse(text, half=np.float32(0.5), row=np.arange(16, dtype=np.float32)), {"y": 4, "z": 7}
    assert lookup_nodes(model, {"x": 4}, {"y": 4}) is None
    nodes = lookup_nodes(model, {"x": 4}, outputs)
    assert bool(nodes) == is_table
    if nodes:
        source = Fixed(EVERY_INT8.integers.T, 4)
        found = numpy_step({"numpy": nodes, "outputs": outputs})({"x": source})
        expected = open_session(model.SerializeToString()).run(None, {"x": source.real()})
        for (name, position), values in zip(outputs.items(), expected, strict=True):
            np.testing.assert_array_equal(found[name].integers, quantize(values, position), strict=True)


def test_nan_is_refused_and_infinities_saturate(tmp_path):
    _, run, _ = crossed(tmp_path, "y = Sqrt(x) z = Neg(x)", {"y": 4})
    with pytest.raises(DataError, match="'y' holds NaN"):
        run({"x": EVERY_INT8})
    _, run, _ = crossed(tmp_path, "z = Sub(x, x) y = Div(x, z)", {"y": 4})
    assert run({"x": np.tile([[1], [-1]], (8, 16))})["y"].integers[:2, 0].tolist() == [127, -128]


@pytest.mark.parametrize("position", [-100, 0, 7, 120])
def test_the_floats_on_either_side_of_every_tie_are_rounded_exactly(position):
    ties = np.arange(-130.5, 130, dtype=np.float32) * np.float32(2.0**-position)
    values = np.stack([np.nextafter(ties, np.float32(-np.inf)), ties, np.nextafter(ties, np.float32(np.inf))], 1)
    expected = np.floor(values.astype(np.float64) * 2.0**position + 0.5).clip(-128, 127)
    for part in (slice(None), slice(3, -5)):  # The second needs no clipping.
        np.testing.assert_array_equal(quantize(values[part], position), expected[part])


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 0, 1)])
def test_views_larger_than_a_block_are_rounded_alike(order):
    values = (np.random.default_rng(0).integers(-600, 600, (3, 150, 301)) / 64).astype(np.float32).transpose(order)
    for view in (values, values[:, ::-2]):
        found = dense(quantize(view, 4))
        assert found.flags.c_contiguous
        np.testing.assert_array_equal(found, np.floor(view * 16.0 + 0.5).clip(-128, 127).astype(np.int8), strict=True)
