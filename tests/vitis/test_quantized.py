"""Reading the quantized xmodel of vai_q_pytorch, and the export that has the same form."""

from dataclasses import replace

import numpy as np
import pytest

from tests.vitis.files import QuantizedFile, imported, rounded, saved, without_calibration
from tests.vitis.graphs import EVERY_OPERATOR, constant, needs_xir, one_step, random_inputs, xir
from vaikit import vitis
from vaikit.errors import ModelError
from vaikit.ir import ops
from vaikit.ir.interface import interface_of
from vaikit.ir.metadata import position_of
from vaikit.ir.nodes import dpu_op
from vaikit.ir.subgraphs import subgraphs
from vaikit.reference import FloatExecutor, QuantizedExecutor, execute
from vaikit.xmodel import infer_attributes

RANDOM = np.random.default_rng(0)
x = RANDOM.standard_normal((1, 4, 6, 8)).astype(np.float32)
vector, matrix = RANDOM.standard_normal(8), RANDOM.standard_normal((5, 8))
sigmoid = 1 / (1 + np.exp(-x))
POOL = {"kernel": [3, 1], "stride": [2, 1]}
nan_padded = np.pad(x, ((0, 0), (0, 0), (0, 1), (0, 0)), constant_values=np.nan)
windows = np.stack([nan_padded[:, :, start : start + 5 : 2] for start in range(3)])

# Type: expected result, attributes, and constant arguments.
FLOAT_OPERATORS = [
    ("relu6", np.clip(x, 0, 6), {}, {}),
    ("leaky-relu", np.maximum(x, x / 4), {"alpha": 0.25}, {}),
    ("prelu", np.where(x > 0, x, vector * x), {}, {"weight": vector}),
    ("hard-swish", x * np.clip(x + 3, 0, 6) / 6, {}, {}),
    ("hard-tanh", np.clip(x, -1, 1), {}, {}),
    ("aten::silu_", x * sigmoid, {}, {}),
    ("mish", x * np.tanh(np.log1p(np.exp(x))), {}, {}),
    ("softmax", np.exp(x) / np.exp(x).sum(2, keepdims=True), {"axis": 2}, {}),
    ("argmax", x.argmax(3)[..., None], {"axis": -1}, {}),
    ("pow", x**2, {}, {"exponent": [2]}),
    ("sub", x - vector, {}, {"input": vector}),
    ("scale", x * vector + vector, {"axis": 3}, {"scale": vector, "bias": vector}),
    ("l2_normalize", x / np.linalg.norm(x, axis=3, keepdims=True), {"axis": [3]}, {}),
    ("matmul", x @ matrix.T + vector[:5], {"transpose_b": True}, {"input": matrix, "bias": vector[:5]}),
    ("reduction_mean", x.mean((1, 2)), {"axis": [1, 2], "keep_dims": False}, {}),
    ("reduction_sum", x.sum(3, keepdims=True), {"axis": [3], "keep_dims": True}, {}),
    ("maxpool2d", np.nanmax(windows, 0), {**POOL, "pad_mode": "CEIL"}, {}),
    ("avgpool2d", np.nanmean(windows, 0), {**POOL, "pad_mode": "SAME", "count_include_pad": False}, {}),
    ("avgpool2d", x.mean((1, 2), keepdims=True), {**POOL, "pad_mode": "FLOOR", "global": True}, {}),
    ("aten::adaptive_avg_pool1d", x.mean(3, keepdims=True), {}, {}),
    ("depthwise-conv2d", (x[..., None] * matrix.T).reshape(1, 4, 6, 40), {}, {"weights": matrix[:, None, None]}),
    ("resize", x.repeat(2, 1).repeat(3, 2), {"mode": "NEAREST", "half_pixel_centers": True}, {}),
    ("transpose", x.transpose(0, 3, 1, 2), {"order": [0, 3, 1, 2]}, {}),
    ("flatten", x.reshape(1, -1), {}, {}),
    ("stack", x[:, None], {"axis": 1}, {}),
    ("strided_slice", x[:, ::-1, 1:5:2], {"begin": [0, 3, 1], "end": [1, -9, 5], "strides": [1, -1, 2]}, {}),
    (
        "pad",
        np.pad(x, ((0, 0), (2, 0), (1, 3), (0, 0)), "symmetric"),
        {"paddings": [0, 0, 2, 0, 1, 3, 0, 0], "mode": "SYMMETRIC"},
        {},
    ),
    (
        "pixel-shuffle",
        x.reshape(4, 6, 2, 2, 2).transpose(0, 3, 1, 4, 2).reshape(1, 8, 12, 2),
        {"scale": 2, "upscale": True},
        {},
    ),
]


@pytest.mark.parametrize(
    ("op_type", "expected", "attributes", "constants"), FLOAT_OPERATORS, ids=[case[0] for case in FLOAT_OPERATORS]
)
def test_float_operators(op_type, expected, attributes, constants, tmp_path):
    file = QuantizedFile()
    arguments = {"input": [file.data(x.shape)]}
    for name, values in constants.items():
        arguments.setdefault(name, []).append(file.const(values))
    file.op(op_type, expected.shape, arguments=arguments, name="y", **attributes)
    result = FloatExecutor(imported(file.save(tmp_path))).run({"x": x})["y"]
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("graph", EVERY_OPERATOR, ids=lambda graph: graph.name)
def test_the_export_comes_back_with_the_same_bytes(graph, tmp_path):
    export = vitis.export_quantized("net", [graph])
    model = without_calibration(imported(saved(export.graph, tmp_path)))
    inputs, (output,) = random_inputs(graph), graph.outputs
    feeds = {tensor.name: inputs[tensor.name] * 2.0**-tensor.position for tensor in graph.inputs}
    result = QuantizedExecutor(model).run(feeds)[export.port_names[graph.name][output.name]]
    np.testing.assert_array_equal(result * 2.0**output.position, execute(graph, inputs)[output.name])


@pytest.mark.parametrize("op", [ops.Conv(activation="relu"), ops.ConvTranspose((2, 2))], ids=["forward", "transposed"])
def test_a_position_for_each_group_of_channels_is_exported_as_several_convolutions(op, tmp_path):
    weights = replace(constant((5, 3, 3, 12), 9, "weights"), extra_bits=(0, 0, 2, 2, 1))
    graph = one_step("grouped", op, weights, replace(constant((5,), 6, "bias"), extra_bits=(1, 1, 1, 1, 0)))
    test_the_export_comes_back_with_the_same_bytes(graph, tmp_path)
    assert sum("conv2d" in each.type for each in vitis.export_quantized("net", [graph]).graph.ops) == 3


@needs_xir
def test_amds_reader_opens_the_export(tmp_path):
    export = vitis.export_quantized("net", EVERY_OPERATOR)
    assert xir("dump_txt", saved(export.graph, tmp_path)).count("op_node {") == len(export.graph.ops)


def assert_computes_as_the_source(source, placed):
    expected, results = FloatExecutor(source).run({"x": x}), QuantizedExecutor(placed).run({"x": x})
    assert list(results) == list(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(results[name], values)


def dpu_steps(model):
    return [(node.op_type, position_of(node.outputs[0])) for node in model.graph if dpu_op(node)]


def test_positions_are_kept_and_spread_over_operators_that_only_move_values(tmp_path):
    file = QuantizedFile()
    image = file.fix(file.data(x.shape), 5)
    parts = [file.op("relu", (1, 4, 6, 4), file.conv(image)) for _ in range(2)]
    joined = file.fix(file.op("concat", x.shape, *parts, axis=3), 3)
    file.fix(file.conv(joined), 2)
    source = imported(file.save(tmp_path))
    placed = without_calibration(source)
    assert dpu_steps(placed) == [("Conv", 3), ("Conv", 3), ("Concat", 3), ("Conv", 2)]
    assert [part.device for part in subgraphs(placed)] == ["DPU"]
    assert_computes_as_the_source(source, placed)


def test_a_tensor_that_is_rounded_twice_is_copied(tmp_path):
    file = QuantizedFile()
    fine = file.fix(file.conv(file.fix(file.data(x.shape), 5)), 5)
    file.fix(file.conv(file.fix(fine, 2)), 3)
    file.fix(file.conv(fine), 3)
    source = imported(file.save(tmp_path))
    placed = without_calibration(source)
    assert dpu_steps(placed)[:2] == [("Conv", 5), ("Identity", 2)]
    assert_computes_as_the_source(source, placed)


def test_equal_layers_keep_their_own_roundings(tmp_path):
    file = QuantizedFile()
    image = file.fix(file.data(x.shape), 5)
    other = file.fix(file.conv(image, 8), 5)
    fine, coarse, joined = (file.op("mul", x.shape, image, other) for _ in range(3))
    file.fix(file.conv(file.fix(fine, 6)), 3)
    file.fix(file.conv(file.fix(coarse, 2)), 3)
    file.fix(file.conv(file.fix(file.op("concat", (1, 4, 6, 16), joined, other, axis=3), 4)), 3)
    source = imported(file.save(tmp_path))
    assert_computes_as_the_source(source, without_calibration(source))


def test_the_cpu_rounds_where_the_source_does(tmp_path):
    file = QuantizedFile()
    value = file.fix(file.conv(file.fix(file.data(x.shape), 5)), 4)
    for op_type, position in (("exp", 2), ("tanh", 7)):
        value = file.fix(file.op(op_type, (1, 4, 6, 4), value), position)
    file.fix(file.conv(value), 5)
    source = imported(file.save(tmp_path))
    placed = without_calibration(source)
    assert [part.device for part in subgraphs(placed)] == ["DPU", "CPU", "DPU"]
    assert_computes_as_the_source(source, placed)


@pytest.mark.parametrize(("op_type", "bound"), [("relu6", 6), ("hard-sigmoid", 1)])
def test_a_bounded_activation_keeps_its_bound_at_a_coarse_position(op_type, bound, tmp_path):
    file = QuantizedFile()
    value = file.conv(file.fix(file.data(x.shape), 3))
    value = value if op_type == "relu6" else file.fix(value, 3)
    file.fix(file.op(op_type, (1, 4, 6, 4), value), 2, name="y")
    source = imported(file.save(tmp_path))
    result = QuantizedExecutor(without_calibration(source)).run({"x": 4 * x})["y"]
    assert result.max() == bound
    np.testing.assert_allclose(result, FloatExecutor(source).run({"x": 4 * x})["y"], atol=2**-2)


def test_a_resize_that_the_dpu_would_round_several_times_stays_on_the_cpu(tmp_path):
    file = QuantizedFile()
    small = file.fix(file.conv(file.fix(file.data(x.shape), 5)), 4)
    large = file.op("resize", (1, 16, 24, 4), small, mode="BILINEAR", align_corners=True)
    file.fix(file.conv(file.fix(large, 4)), 3)
    source = imported(file.save(tmp_path))
    assert_computes_as_the_source(source, without_calibration(source))


def test_a_pools_gain_is_dropped_though_no_rounding_follows_it(tmp_path):
    file = QuantizedFile()
    value = file.fix(file.conv(file.fix(file.data(x.shape), 5)), 4)
    pooled = file.op("avgpool2d", (1, 2, 4, 4), value, kernel=[3, 3], stride=[1, 1], pad_mode="FLOOR")
    scaled = file.op("mul", (1, 2, 4, 4), pooled, file.const([63 / 64]))
    file.fix(file.op("concat", (1, 2, 4, 8), scaled, scaled, axis=3), 5)
    steps = dpu_steps(without_calibration(imported(file.save(tmp_path))))
    assert steps[:2] == [("Conv", 4), ("AveragePool", 5)] and "DepthwiseConv" not in dict(steps)


def test_operators_that_only_compute_shapes_are_left_out(tmp_path):
    file = QuantizedFile()
    image = file.data(x.shape)
    size = file.op("aten::size", (2,), image)
    file.op("reshape", (1, 192), image, arguments={"shape": [size]}, name="y")
    np.testing.assert_array_equal(FloatExecutor(imported(file.save(tmp_path))).run({"x": x})["y"], x.reshape(1, -1))


def test_inputs_are_in_the_order_of_their_numbers(tmp_path):
    file = QuantizedFile()
    file.op("add", x.shape, *(file.data(x.shape, f"input_{number}") for number in (10, 2)))
    assert [port.name for port in interface_of(imported(file.save(tmp_path))).inputs] == ["input_2", "input_10"]


def test_outputs_have_the_order_that_forward_returned(tmp_path):
    file = QuantizedFile()
    image = file.data(x.shape)
    file.op("relu", x.shape, file.op("neg", x.shape, image, name="first"), name="second")
    file.graph.attributes = infer_attributes(return_ops=["second", "first"])
    assert [port.name for port in interface_of(imported(file.save(tmp_path))).outputs] == ["second", "first"]


@pytest.fixture
def with_custom_operator(tmp_path):
    file = QuantizedFile()
    file.fix(file.op("Twice", x.shape, file.fix(file.data(x.shape), 4), name="doubler"), 3, name="y")
    (tmp_path / "ops.py").write_text("def twice(x):\n    return 2 * x\n")
    return file.save(tmp_path), f"{tmp_path / 'ops.py'}:twice"


def test_a_custom_operator_is_named_with_the_flag_that_binds_it(with_custom_operator):
    with pytest.raises(ModelError, match=r"'doubler' \(type Twice\).*--bind Twice=file.py:function"):
        imported(with_custom_operator[0])


@pytest.mark.parametrize("key", ["Twice", "doubler"])
def test_a_custom_operator_is_bound_by_type_or_name(with_custom_operator, key):
    path, function = with_custom_operator
    np.testing.assert_array_equal(
        FloatExecutor(imported(path, **{key: function})).run({"x": x})["y"], rounded(x, 4) / 8
    )


def test_a_misspelt_binding_is_refused(with_custom_operator):
    path, function = with_custom_operator
    with pytest.raises(ModelError, match=r"no such operator.*Twice"):
        imported(path, Twise=function)


def test_sixteen_bits_are_refused(tmp_path):
    file = QuantizedFile()
    file.fix(file.data(x.shape), 9, bit_width=16)
    with pytest.raises(ModelError, match="8-bit"):
        imported(file.save(tmp_path))
