"""What stays on the CPU, and the reason that it is given."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.lower.building import B4096, Net, between_convolutions, rewritten
from vaikit.compiler.passes import rewrite
from vaikit.constraints import cpu_reasons
from vaikit.constraints.cpu_operators import family_reason
from vaikit.constraints.fallbacks import Fallback, set_fallback
from vaikit.constraints.hardware import HARDWARE
from vaikit.ir import ops
from vaikit.ir.nodes import constant_value, dpu_node


def indices(net):
    return net.input(1, 5, dtype=ir.DataType.INT64)


def reasons_for(net, output):
    """Of the node that makes the output, without running the model."""
    name = output.producer().name
    model = net.model(output)
    rewrite(model, B4096)
    return cpu_reasons(next(node for node in model.graph if node.name == name), B4096)


IMAGE = (1, 4, 6, 6)
# The cause, a node that has it, and a part of what is found.
CAUSES = [
    ("MatMul of two computed tensors", lambda n: n.MatMul(n.input(2, 3), n.input(3, 4)), "2x3 and 3x4"),
    ("Einsum that is no matrix product", lambda n: n.Einsum(n.input(3, 3), equation="ii->i"), "ii->i"),
    ("Computed parameter", lambda n: n.Div(n.input(3), n.input(3)), "'x1'"),
    ("Computed parameter", lambda n: n.Conv(n.input(*IMAGE), n.input(2, 4, 1, 1)), "'x1'"),
    ("Look-up", lambda n: n.Gather(n.array(9, 4), indices(n)), "'x0'"),
    ("Too many groups", lambda n: n.MatMul(n.input(3000, 1, 4), n.array(3000, 4, 4)), "3000 groups"),
    ("3-D window", lambda n: n.conv(n.input(1, 2, 4, 4, 4), 2, 3, group=2), "along 3"),
    ("Unusual pool", lambda n: n.MaxPool(n.input(*IMAGE), kernel_shape=[2, 2], dilations=[2, 2]), "(2, 2)"),
    ("Division by zero", lambda n: n.Div(n.input(2), np.array([1.0, 0])), "zero"),
    ("Power", lambda n: n.Pow(n.input(4), 1.5), "1.5"),
    ("Wide clip", lambda n: n.Clip(n.input(4), -100, 100), "-100"),
    ("Resize with no DPU form", lambda n: n.Resize(n.input(*IMAGE), None, None, [1, 4, 12, 12], mode="cubic"), "cubic"),
    ("Scattered indices", lambda n: n.Slice(n.input(1, 2, 40, 2), [-1], [-99], [2], [-1]), "40 on axis 2"),
    ("Not float32", lambda n: n.Add(indices(n), [1]), "int64"),
    ("Scalar or empty tensor", lambda n: n.ReduceMean(n.input(4), keepdims=0), "a scalar"),
    ("Infinite constant", lambda n: n.Add(n.input(2), np.array([0, -np.inf])), "infinity"),
    ("Unknown dimension", lambda n: n.conv(n.input(1, 4, "time")), "1x4x?"),
    ("Fourier transform", lambda n: n.DFT(n.input(1, 8, 1)), "DFT"),
    ("Recurrent layer", lambda n: n.RNN(n.input(5, 1, 2), n.array(1, 3, 2), n.array(1, 3, 3), hidden_size=3), "RNN"),
    ("Normalization by run-time statistics", lambda n: n.LayerNormalization(n.input(1, 4), n.array(4)), "LayerNorm"),
    ("Final activation", lambda n: n.Sigmoid(n.dense(n.input(1, 4))), "Sigmoid"),
    ("Exact activation", lambda n: n.Elu(n.input(4)), "Elu"),
    ("No DPU operator", lambda n: n.Floor(n.input(4)), "Floor"),
]


@pytest.mark.parametrize(("cause", "build", "found"), CAUSES, ids=[cause for cause, _, _ in CAUSES])
def test_reason(cause, build, found):
    net = Net()
    (reason,) = reasons_for(net, build(net))
    assert reason.cause == cause
    assert found in reason.found
    assert reason.rule.endswith(".")
    assert reason.remedy.endswith(".")


@pytest.mark.parametrize(
    "phrase", ["an LSTM", "an STFT", "a GRU", "an Erf", "a OneHot", "a Unique", "an Xor", "an LpPool", "a Loop"]
)
def test_an_operator_has_the_article_that_its_sound_needs(phrase):
    assert family_reason(ir.node(phrase.split()[1], []), at_an_end=False).found == f"This node is {phrase}."


def test_every_reason_is_given_and_the_shape_option_is_named():
    net = Net()
    product, shape = reasons_for(net, net.MatMul(net.input(1, "time", 8), net.input(8, 2)))
    assert product.cause == "MatMul of two computed tensors"
    assert "--shape x0=1,N,8," in shape.remedy


def test_unknown_sizes_get_letters_of_their_own():
    net = Net()
    (reason,) = reasons_for(net, net.conv(net.input("batch", 3, "rows", "columns")))
    assert "--shape x0=1,3,N,M," in reason.remedy


def test_complex_arithmetic_that_a_reader_marked_stays_in_float():
    def rotate(net, x):
        product = net.Mul(x, 3)
        set_fallback(product.producer(), Fallback.COMPLEX)
        return product

    assert [reason.cause for reason in between_convolutions(rotate).reasons("Mul")] == ["Complex arithmetic"]


def test_size_that_depends_on_the_data_names_no_option():
    net = Net()
    kept = net.Compress(net.input(5, 4), net.input(5, dtype=ir.DataType.BOOL), axis=0)
    (reason,) = reasons_for(net, net.MatMul(kept, net.array(4, 2)))
    assert "depends on the data" in reason.remedy


def test_static_part_goes_to_the_dpu_beside_an_unknown_length():
    net = Net()
    y = net.dense(net.ReduceMean(net.dense(net.input(1, "time", 8)), axes=[1], keepdims=0))
    outcome = rewritten(net, y, feeds={"x0": net.array(1, 7, 8)})
    assert (outcome.cpu_ops, outcome.dpu_ops) == (["MatMul", "Add", "ReduceMean"], ["Conv"])


def test_dpu_operator_beyond_the_limits_gives_all_that_it_breaks():
    constants = [constant_value(np.zeros(shape, np.float32)) for shape in ((1, 17, 1, 5000), (1,))]
    node = dpu_node(ops.Conv(strides=(9, 1)), [ir.val("x", ir.DataType.FLOAT, (1, 30, 1, 5000)), *constants])
    causes = [reason.cause for reason in cpu_reasons(node, B4096)]
    assert causes == ["Kernel too large", "Stride too large", "Too many input channels", "Weights overfill a bank"]
    assert all(constraint.rule for constraint in HARDWARE.constraints)


def test_layer_named_by_the_user_stays_in_float_and_is_not_folded_away():
    outcome = between_convolutions(lambda n, x: n.Relu(n.Mul(x, 3, name="gain")), cpu_layers=["gain"])
    assert outcome.dpu_subgraphs == 2
    assert "--cpu" in str(outcome.reasons("Mul")[0])


def test_layer_norm_spelled_out_stays_whole_on_the_cpu():
    net = Net()
    x = net.dense(net.input(1, 5, 8))
    centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
    spread = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2), axes=[-1]), 1e-5))
    outcome = rewritten(net, net.dense(net.Mul(net.Div(centred, spread), net.array(8))))
    assert outcome.dpu_ops == ["Conv", "Conv"]
    assert outcome.reasons("Sub")[0].cause == "Cheap work beside CPU operators"


def test_exact_sigmoid_gate_crosses_alone():
    outcome = between_convolutions(
        lambda n, x: n.Mul(x, n.Sigmoid(n.conv(n.GlobalAveragePool(x)))), exact_activations=True
    )
    assert outcome.cpu_ops == ["Sigmoid"]


def test_heads_keep_separate_scales():
    net = Net()
    x = net.input(1, 8)
    outcome = rewritten(net, net.Concat(net.dense(x), net.dense(x), axis=1))
    assert (outcome.dpu_subgraphs, outcome.cpu_ops) == (1, ["Concat"])


@pytest.mark.parametrize(
    ("mean", "spread", "on_cpu"),
    [([124, 117], [58, 57], False), ([124, 117], [1, 1], False), ([0, 0], [0.1, 90], True), ([300, 1], [2, 2], True)],
)
def test_raw_features_are_normalized_in_float_where_int8_would_lose_them(mean, spread, on_cpu):
    net = Net()
    outcome = rewritten(net, net.dense(net.Div(net.Sub(net.input(1, 2), np.float32(mean)), np.float32(spread))))
    assert outcome.cpu_ops == ["Sub", "Div"] * on_cpu
    assert not on_cpu or outcome.reasons("Div")[0].cause == "Input features of unlike ranges"


def test_boxes_are_decoded_in_float():
    net = Net()
    grid = np.stack(np.meshgrid(np.arange(20.0), np.arange(20.0)))
    outcome = rewritten(net, net.Mul(net.Add(net.batch_norm(net.conv(net.input(1, 4, 20, 20), 2)), grid), 8))
    assert (outcome.dpu_ops, outcome.cpu_ops) == (["Conv"], ["Add", "Mul"])
    assert outcome.reasons("Add")[0].cause == "Outputs decoded in float"


@pytest.mark.parametrize(("mean", "cpu_ops"), [(1, []), (300, ["Add"])])
def test_prediction_gets_a_far_mean_back_in_float(mean, cpu_ops):
    net = Net()
    assert rewritten(net, net.Add(net.Mul(net.dense(net.input(1, 4)), 2), mean)).cpu_ops == cpu_ops


def test_targets_of_unlike_spreads_are_scaled_in_float_but_features_are_not():
    def cpu_ops(finish):
        net = Net()
        return rewritten(net, finish(net, net.Mul(net.dense(net.input(1, 5, 2)), np.array([0.1, 90])))).cpu_ops

    assert cpu_ops(lambda n, x: x) == ["Mul"]
    assert cpu_ops(lambda n, x: n.ReduceMean(x, axes=[1])) == []


def test_flow_is_added_to_its_grid_in_float():
    net = Net()
    x = net.input(1, 3, 6, 6)
    grid = np.stack(np.meshgrid(np.arange(6.0), np.arange(6.0)))[None]
    moved = net.Sub(net.Div(net.Add(net.conv(x, 2), grid), 2.5), 1)
    outcome = rewritten(net, net.conv(net.GridSample(x, net.channels_last(moved))))
    assert outcome.dpu_ops == ["Conv", "Conv"]
    assert outcome.reasons("Add")[0].cause == "Sampling coordinates"


def test_affine_transform_is_applied_to_its_grid_in_float():
    net = Net()
    transform = net.Reshape(net.dense(net.input(1, 8), 6), [1, 2, 3])
    outcome = rewritten(net, net.Floor(net.MatMul(transform, net.array(3, 36))))
    assert outcome.dpu_ops == ["Conv"]
    assert outcome.reasons("MatMul")[0].cause == "Sampling coordinates"


def test_layers_before_a_rounded_code_still_go_to_the_dpu():
    net = Net()
    outcome = rewritten(net, net.Round(net.dense(net.Relu(net.dense(net.input(1, 8), 32)), 4)))
    assert outcome.dpu_ops == ["Conv", "Conv"]


def test_log_mel_front_end_stays_in_float():
    net = Net()
    x = net.input(1, 1, 200)
    real, imaginary = (net.Conv(x, net.weights(9, 1, 16), strides=[8]) for _ in "ri")
    mel = net.MatMul(np.abs(net.array(4, 9)), net.Add(net.Pow(real, 2), net.Mul(imaginary, imaginary)))
    outcome = rewritten(net, net.conv(net.Log(net.Add(mel, 1e-6))))
    assert outcome.dpu_ops == ["Conv"]
    assert outcome.reasons("MatMul")[0].cause == outcome.reasons("Conv")[0].cause == "Feeds a logarithm"


def test_power_of_a_magnitude_is_followed_back_to_its_filter():
    net = Net()
    magnitude = net.Sqrt(net.ReduceSum(net.Pow(net.Conv(net.input(1, 1, 99), net.weights(2, 1, 9)), 2), [1]))
    assert rewritten(net, net.conv(net.Log(net.Mul(magnitude, magnitude)))).dpu_ops == ["Conv"]


def test_learned_layers_before_a_logarithm_still_go_to_the_dpu():
    net = Net()
    x = net.dense(net.Relu(net.dense(net.input(1, 8))))
    outcome = rewritten(net, net.Log(net.Add(net.Pow(x, 2), 1)), net.Log(net.Softmax(x)))
    assert outcome.dpu_ops == ["Conv", "Conv"]
