"""Pointwise functions between DPU layers become circuits whose error is of the size of int8's own rounding."""

import numpy as np
import pytest

from tests.codegen.running import assert_exact
from tests.lower.building import B4096, WITHOUT_LEAKY_RELU, Net, between_convolutions, kept_on_dpu, rewritten
from tests.quant.models import decibels, outputs, quantized
from vaikit.ir.circuits import circuit_of
from vaikit.ir.export import to_standard_onnx
from vaikit.ir.interface import Interface, Port, set_interface
from vaikit.ir.sessions import plain_session
from vaikit.ir.storage import load_model, save_model
from vaikit.ir.subgraphs import dpu_graph, subgraphs
from vaikit.quantize import effort_of
from vaikit.reference import FloatExecutor, QuantizedExecutor


def gelu(net, x):
    return net.Mul(net.Mul(x, 0.5), net.Add(net.Erf(net.Div(x, np.sqrt(2))), 1))


def gelu_by_tanh(net, x):
    inner = net.Mul(net.Add(x, net.Mul(net.Pow(x, 3), 0.044715)), np.sqrt(2 / np.pi))
    return net.Mul(net.Mul(x, 0.5), net.Add(net.Tanh(inner), 1))


SMOOTHED_RELUS = {
    "SiLU": lambda n, x: n.Mul(x, n.Sigmoid(x)),
    "SiLU by division": lambda n, x: n.Div(x, n.Add(n.Exp(n.Neg(x)), 1)),
    "GELU": gelu,
    "GELU by tanh": gelu_by_tanh,
    "Mish": lambda n, x: n.Mul(x, n.Tanh(n.Softplus(x))),
    "Mish by exp": lambda n, x: n.Mul(x, n.Tanh(n.Log(n.Add(n.Exp(x), 1)))),
    "threshold": lambda n, x: n.Where(n.Greater(x, 1), x, 0),
    "ELU": lambda n, x: n.Elu(x),
}
CURVES = SMOOTHED_RELUS | {
    "sigmoid": lambda n, x: n.Sigmoid(x),
    "tanh": lambda n, x: n.Tanh(x),
    "SELU": lambda n, x: n.Selu(x),
    "softplus": lambda n, x: n.Softplus(x),
    "softsign by division": lambda n, x: n.Div(x, n.Add(n.Abs(x), 1)),
    "snake": lambda n, x: n.Add(x, n.Pow(n.Sin(x), 2)),
    "root": lambda n, x: n.Sqrt(n.Abs(x)),
    "exp": lambda n, x: n.Exp(n.Mul(x, 0.3)),
}


def data(count, seed):
    return 2 * np.random.default_rng(seed).standard_normal((count, 8, 8, 6), np.float32)


def quantized_sandwich(curve, approximate=False, **options):
    """Returns the quantized model of Conv, the curve and Conv, and its SQNR on other data."""
    model = between_convolutions(curve, approximate=approximate, **options).model
    for value in model.graph.inputs:
        value.name = "x"
    ports = (
        [Port(x.name, "float32", tuple(x.shape), True) for x in xs] for xs in (model.graph.inputs, model.graph.outputs)
    )
    set_interface(model, Interface(*map(tuple, ports)))
    copy = quantized(model, data(32, 0), effort=effort_of("default", approximate=approximate, target=B4096))[0]
    return copy, decibels(outputs(FloatExecutor(model), data(16, 1)), outputs(QuantizedExecutor(copy), data(16, 1)))


def circuits(model):
    return [circuit_of(node.outputs[0]) for node in model.graph if node.op_type == "Pointwise"]


@pytest.mark.parametrize("name", CURVES)
def test_a_circuit_is_nearly_as_good_as_the_exact_function_between_the_same_roundings(name):
    assert kept_on_dpu(CURVES[name]).dpu_ops == ["Conv", "Pointwise", "Conv"]
    model, sqnr = quantized_sandwich(CURVES[name])
    assert sqnr > quantized_sandwich(CURVES[name], exact_activations=True)[1] - 3
    assert (circuits(model)[0].mix is None) == (name in SMOOTHED_RELUS)


@pytest.mark.parametrize("name", ["SiLU", "tanh"])
def test_approximate_takes_fewer_ramps(name):
    (usual, _), (cheap, sqnr) = (quantized_sandwich(CURVES[name], approximate) for approximate in (False, True))
    assert len(circuits(cheap)[0].ramps) < len(circuits(usual)[0].ramps) and sqnr > 20


@pytest.mark.parametrize("name", ["GELU", "tanh"])
def test_the_stored_the_exported_and_the_compiled_circuit_agree(name, tmp_path):
    save_model(quantized_sandwich(CURVES[name])[0], tmp_path / "model.onnx")
    model, images = load_model(tmp_path / "model.onnx"), data(1, 2)
    (exported,) = plain_session(to_standard_onnx(model)).run(None, {"x": images})
    np.testing.assert_array_equal(exported, outputs(QuantizedExecutor(model), images))
    (graph,) = (dpu_graph(part) for part in subgraphs(model) if part.device == "DPU")
    assert_exact(graph, B4096)


@pytest.mark.parametrize("name", ["SiLU", "GELU by tanh", "tanh", "ELU"])
def test_exact_activations_stay_on_the_cpu_and_every_node_names_the_flag(name):
    outcome = between_convolutions(CURVES[name], exact_activations=True, approximate=True)
    assert outcome.dpu_ops == ["Conv", "Conv"]
    assert {node.reasons[0].flag for node in outcome.subgraphs[2].nodes} == {"--exact-activations"}


def test_a_squeeze_and_excite_gate_moves():
    assert "fit_curve" in kept_on_dpu(lambda n, x: n.Mul(x, n.Sigmoid(n.conv(n.GlobalAveragePool(x))))).fired


def test_a_function_of_an_input_stays_exact():
    net = Net()
    assert rewritten(net, net.dense(net.Tanh(net.input(1, 4)))).cpu_ops == ["Tanh"]


def test_a_normalization_does_not_pass_its_variance_through_int8():
    def normalized(net, x):
        variance = net.ReduceMean(net.Mul(x, x), axes=[1])
        return net.Mul(x, net.Reciprocal(net.Sqrt(net.Add(variance, 1e-5))))

    assert "Sqrt" in between_convolutions(normalized).cpu_ops


def test_a_scale_after_a_smoothed_relu_goes_into_the_next_layer():
    outcome = kept_on_dpu(lambda n, x: n.Mul(gelu(n, x), 1.7))
    assert outcome.dpu_ops == ["Conv", "Pointwise", "Conv"]
    assert all(node.attributes["is_gated"].value for node in outcome.model.graph if node.op_type == "Pointwise")


def test_final_sigmoid_stays_exact():
    net = Net()
    assert rewritten(net, net.Sigmoid(net.dense(net.input(1, 4)))).cpu_ops == ["Sigmoid"]


def test_last_gate_is_moved_but_decoded_boxes_are_not():
    net = Net()
    x = net.dense(net.input(1, 8))
    gated, boxes = net.Mul(x, net.Sigmoid(net.dense(x))), net.Pow(net.Mul(net.Sigmoid(net.dense(x)), 2), 2)
    assert rewritten(net, gated, boxes).cpu_ops == ["Sigmoid", "Mul", "Pow"]


def test_curve_between_cpu_operators_stays_exact():
    outcome = between_convolutions(lambda n, x: n.Softmax(n.Tanh(n.Elu(x))))
    assert "stays exact" in outcome.reasons("Tanh")[0].remedy


def test_layer_kept_on_the_cpu_is_not_approximated():
    outcome = between_convolutions(lambda n, x: n.Tanh(x, name="keep"), cpu_layers=["keep"])
    assert outcome.cpu_ops == ["Tanh"]


def test_curves_in_a_row_are_all_moved():
    kept_on_dpu(lambda n, x: gelu(n, n.Tanh(n.Mul(x, n.Sigmoid(x)))))


def test_slope_of_a_tenth_becomes_the_engines_own_where_there_is_one():
    def leaky(net, x):
        return net.LeakyRelu(x, alpha=0.1)

    outcome = kept_on_dpu(leaky, approximate=True, tolerance=0.005)
    assert (outcome.dpu_ops, "approximate_leaky_slope" in outcome.fired) == (["Conv", "Conv"], True)
    assert "approximate_leaky_slope" not in kept_on_dpu(leaky, approximate=True, target=WITHOUT_LEAKY_RELU).fired
