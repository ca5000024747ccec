"""Smooth activations: exact on the CPU by default, and within their stated error on the DPU when asked."""

import re

import numpy as np
import pytest

from tests.lower.building import B4096, WITHOUT_LEAKY_RELU, Net, between_convolutions, kept_on_dpu, rewritten
from vaikit.compiler.passes import rewrite
from vaikit.ir.export import to_standard_onnx
from vaikit.ir.sessions import plain_session


def gelu(net, x):
    return net.Mul(net.Mul(x, 0.5), net.Add(net.Erf(net.Div(x, np.sqrt(2))), 1))


def gelu_by_tanh(net, x):
    inner = net.Mul(net.Add(x, net.Mul(net.Pow(x, 3), 0.044715)), np.sqrt(2 / np.pi))
    return net.Mul(net.Mul(x, 0.5), net.Add(net.Tanh(inner), 1))


CURVES = {
    "sigmoid": (lambda n, x: n.Sigmoid(x), "approximate_sigmoid"),
    "tanh": (lambda n, x: n.Tanh(x), "approximate_tanh"),
    "swish": (lambda n, x: n.Mul(x, n.Sigmoid(x)), "approximate_swish"),
    "GELU": (gelu, "approximate_gelu"),
    "GELU by tanh": (gelu_by_tanh, "approximate_gelu"),
    "Mish": (lambda n, x: n.Mul(x, n.Tanh(n.Softplus(x))), "approximate_mish"),
    "Mish by exp": (lambda n, x: n.Mul(x, n.Tanh(n.Log(n.Add(n.Exp(x), 1)))), "approximate_mish"),
}


@pytest.mark.parametrize("name", CURVES)
def test_exact_by_default_and_every_node_names_the_option(name):
    outcome = between_convolutions(CURVES[name][0])
    assert outcome.dpu_ops == ["Conv", "Conv"]
    assert all(record.exact for record in outcome.rewrites)
    for node in outcome.subgraphs[2].nodes:
        assert name.split()[0] in node.reasons[0].found
        assert "--approximate" in node.reasons[0].remedy


@pytest.mark.parametrize("name", CURVES)
def test_approximation_is_marked_and_keeps_one_subgraph(name):
    curve, rule = CURVES[name]
    outcome = kept_on_dpu(curve, approximate=True, tolerance=0.15)
    assert [record.rule for record in outcome.rewrites if not record.exact] == [rule]


@pytest.mark.parametrize("name", CURVES)
def test_stated_error_is_the_measured_one(name):
    net = Net()
    model = net.model(
        net.MatMul(CURVES[name][0](net, net.MatMul(net.input(2001, 1), np.ones((1, 1)))), np.ones((1, 1)))
    )
    feeds = {"x0": np.linspace(-10, 10, 2001, dtype=np.float32)[:, None]}
    (exact,) = plain_session(to_standard_onnx(model)).run(None, feeds)
    (record,) = (record for record in rewrite(model, B4096, approximate=True) if not record.exact)
    (approximate,) = plain_session(to_standard_onnx(model)).run(None, feeds)
    stated = float(re.search(r"at most ([\d.]+) off", record.description)[1])
    assert stated - 0.011 < np.abs(approximate - exact).max() <= stated


def test_final_sigmoid_stays_exact():
    net = Net()
    assert rewritten(net, net.Sigmoid(net.dense(net.input(1, 4))), approximate=True).cpu_ops == ["Sigmoid"]


def test_last_gate_is_moved_but_decoded_boxes_are_not():
    net = Net()
    x = net.dense(net.input(1, 8))
    gated, boxes = net.Mul(x, net.Sigmoid(net.dense(x))), net.Pow(net.Mul(net.Sigmoid(net.dense(x)), 2), 2)
    assert rewritten(net, gated, boxes, approximate=True, tolerance=0.1).cpu_ops == ["Sigmoid", "Mul", "Pow"]


def test_curve_between_cpu_operators_stays_exact():
    outcome = between_convolutions(lambda n, x: n.Softmax(n.Tanh(n.Elu(x))), approximate=True)
    assert "stays exact" in outcome.reasons("Tanh")[0].remedy


def test_layer_kept_on_the_cpu_is_not_approximated():
    outcome = between_convolutions(lambda n, x: n.Tanh(x, name="keep"), approximate=True, cpu_layers=["keep"])
    assert outcome.cpu_ops == ["Tanh"]


def test_curves_in_a_row_are_all_moved():
    kept_on_dpu(lambda n, x: gelu(n, n.Tanh(n.Mul(x, n.Sigmoid(x)))), approximate=True, tolerance=0.3)


def test_slope_of_a_tenth_becomes_the_engines_own_where_there_is_one():
    def leaky(net, x):
        return net.LeakyRelu(x, alpha=0.1)

    outcome = kept_on_dpu(leaky, approximate=True, tolerance=0.005)
    assert (outcome.dpu_ops, "approximate_leaky_slope" in outcome.fired) == (["Conv", "Conv"], True)
    assert "approximate_leaky_slope" not in kept_on_dpu(leaky, approximate=True, target=WITHOUT_LEAKY_RELU).fired
