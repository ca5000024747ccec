"""Arithmetic and piecewise linear activations."""

import numpy as np
import pytest

from tests.lower.building import WITHOUT_LEAKY_RELU, Net, between_convolutions, kept_on_dpu, rewritten
from vaikit.ir.nodes import dpu_op
from vaikit.ir.ops import LEAKY_SLOPE

ECA = ["AveragePool", "Conv"]


def eca(net, x):
    """A convolution along the channels' means."""
    means = net.Reshape(net.GlobalAveragePool(x), [1, 1, 8])
    return net.Reshape(net.conv(means, 1, 3, pads=[1, 1]), [1, 8, 1, 1])


def split_attention(net, x):
    gate = net.Reshape(net.GlobalMaxPool(x), [1, 2, 4, 1, 1])
    return net.Reshape(net.Mul(net.Reshape(x, [1, 2, 4, 8, 6]), gate), [1, 8, 8, 6])


def spelled_prelu(net, x):
    return net.Add(net.Relu(x), net.Mul(net.array(8, 1, 1) / 4, net.Relu(net.Neg(x))))


# What lies between two convolutions, the rule for it, and the operators that are left between them.
CASES = {
    "relu": (lambda n, x: n.Relu(x), "relu", []),
    "relu twice": (lambda n, x: n.Relu(n.Relu(x)), "fuse_relu", []),
    "relu after a max pool": (lambda n, x: n.Relu(n.MaxPool(x, kernel_shape=[2, 2])), "fuse_relu", ["MaxPool"]),
    "relu6": (lambda n, x: n.Clip(x, 0, 6), "clip", []),
    "relu1": (lambda n, x: n.Clip(x, 0, 1), "fold_into_next", []),
    "hard tanh": (lambda n, x: n.Clip(x, -1, 1), "clip", ["DepthwiseConv"]),
    "upper bound": (lambda n, x: n.Min(x, 0), "clip", []),
    "empty clip": (lambda n, x: n.Clip(x, 2, 1), "clip", []),
    "maximum of tensors": (lambda n, x: n.Max(x, n.conv(x)), "clip", ["Conv", "Concat", "MaxPool"]),
    "the engine's slope": (lambda n, x: n.LeakyRelu(x, alpha=LEAKY_SLOPE), "fold_channel_order", []),
    "any slope": (lambda n, x: n.LeakyRelu(x, alpha=0.3), "leaky_slope", ["DepthwiseConv", "Add"]),
    "abs": (lambda n, x: n.Abs(x), "leaky_slope", ["DepthwiseConv", "Add"]),
    "prelu": (lambda n, x: n.PRelu(x, n.array(8, 1, 1) / 4), "leaky_slope", ["DepthwiseConv", "Add"]),
    "prelu by pixel": (lambda n, x: n.PRelu(x, n.array(8, 8, 6) / 9), "leaky_slope", ["Mul", "Add"]),
    "spelled prelu": (spelled_prelu, "respell_prelu", ["DepthwiseConv", "Add"]),
    "hard sigmoid": (lambda n, x: n.HardSigmoid(x, alpha=0.2), "hard_sigmoid", ["HardSigmoid"]),
    "hard swish": (lambda n, x: n.HardSwish(x), "hard_sigmoid", ["HardSigmoid", "Mul"]),
    "rescaling": (lambda n, x: n.Sub(n.Div(x, 127.5), 1), "constant_factor", []),
    "constant minus tensor": (lambda n, x: n.Sub(n.array(8, 1, 1), x), "sum_of_terms", []),
    "constant image": (lambda n, x: n.Add(x, n.array(8, 8, 6)), "sum_of_terms", ["Add"]),
    "residual": (lambda n, x: n.Relu(n.Add(x, n.conv(x))), "sum_of_terms", ["Conv", "Add"]),
    "difference": (lambda n, x: n.Sub(x, n.conv(x)), "sum_of_terms", ["Conv", "Add"]),
    "mean of tensors": (lambda n, x: n.Mean(x, n.conv(x)), "sum_of_terms", ["Conv", "Add"]),
    "product": (lambda n, x: n.Mul(x, n.conv(x)), "product_of_tensors", ["Conv", "Mul"]),
    "square": (lambda n, x: n.Pow(x, 2), "product_of_tensors", ["Mul"]),
    "gate for each pixel": (lambda n, x: n.Mul(x, n.conv(x, 1)), "product_of_tensors", ["Conv", "Conv", "Mul"]),
    "gate for each channel": (lambda n, x: n.Mul(n.GlobalMaxPool(x), x), "channel_gate", ["MaxPool", "ChannelMul"]),
    "expanded gate": (
        lambda n, x: n.Mul(x, n.Expand(eca(n, x), [1, 8, 8, 6])),
        "respell_broadcast",
        [*ECA, "ChannelMul"],
    ),
    "added context": (lambda n, x: n.Add(x, eca(n, x)), "sum_of_terms", [*ECA, "Tile", "Add"]),
    "gate on split channels": (split_attention, "channel_gate", ["MaxPool", "ChannelMul"]),
    "batch norm after relu": (lambda n, x: n.batch_norm(n.Relu(x)), "batch_norm", ["DepthwiseConv"]),
}


@pytest.mark.parametrize("case", CASES)
def test_between_convolutions(case):
    middle, rule, expected = CASES[case]
    outcome = kept_on_dpu(middle)
    assert outcome.dpu_ops[1:-1] == expected
    assert rule in outcome.fired


def test_shift_goes_into_the_next_convolution_only_without_padding():
    outcome = kept_on_dpu(lambda n, x: n.batch_norm(n.Relu(x)), padded=False)
    assert outcome.dpu_ops == ["Conv", "Conv"]


@pytest.mark.parametrize("activation", ["Relu", "Abs", "HardSwish", "HardSigmoid"])
def test_batch_norm_and_activation_with_no_convolution(activation):
    net = Net()
    x = net.channels_last(net.batch_norm(net.channels_first(net.input(1, 5, 5, 4))))
    assert rewritten(net, net.node(activation, x)).is_one_subgraph


def test_convolution_that_others_read_is_not_changed():
    net = Net()
    x = net.conv(net.input(1, 4, 5, 5))
    assert rewritten(net, x, net.Relu(net.batch_norm(x))).dpu_ops == ["Conv", "DepthwiseConv"]


def leaky_nodes(outcome):
    return [node.op_type for node in outcome.model.graph if getattr(dpu_op(node), "activation", "") == "leaky_relu"]


def test_leaky_relu_follows_the_fingerprint():
    def depthwise_and_leaky(net, x):
        return net.LeakyRelu(net.conv(x, group=8), alpha=LEAKY_SLOPE)

    assert leaky_nodes(kept_on_dpu(depthwise_and_leaky)) == ["Conv"]
    assert leaky_nodes(kept_on_dpu(depthwise_and_leaky, target=WITHOUT_LEAKY_RELU)) == []


SPELLINGS = {
    "hard swish": (lambda n, x: n.Mul(x, n.Mul(n.Clip(n.Add(x, 3), 0, 6), 1 / 6)), ["HardSigmoid", "Mul"]),
    "hard swish, divided last": (lambda n, x: n.Div(n.Mul(n.Clip(n.Add(x, 3), 0, 6), x), 6), ["HardSigmoid", "Mul"]),
    "hard sigmoid": (lambda n, x: n.Div(n.Min(n.Relu(n.Add(x, 3)), 6), 6), ["HardSigmoid"]),
    "relu6": (lambda n, x: n.Min(n.Relu(x), 6), []),
    "leaky by maximum": (lambda n, x: n.Max(n.Mul(x, LEAKY_SLOPE), x), []),
    "leaky by choice": (lambda n, x: n.Where(n.Greater(x, 0), x, n.Mul(x, LEAKY_SLOPE)), []),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_activations_are_known_in_any_spelling(spelling):
    middle, expected = SPELLINGS[spelling]
    outcome = kept_on_dpu(middle)
    assert outcome.dpu_ops[1:-1] == expected
    assert "respell_activation" in outcome.fired


@pytest.mark.parametrize(
    "middle",
    [
        lambda n, x: n.Add(n.Relu(x), 1e-9),
        lambda n, x: n.Where(n.Greater(x, 1e-3), x, 0),
        lambda n, x: n.Min(n.Abs(x), 1e4),
    ],
    ids=["epsilon", "small threshold", "far bound"],
)
def test_near_misses_keep_their_spelling(middle):
    assert "respell_activation" not in between_convolutions(middle).fired


def test_epsilon_still_guards_a_logarithm():
    net = Net()
    outcome = rewritten(net, net.Log(net.Add(net.Relu(net.dense(net.input(1, 8))), 1e-9)))
    assert np.isfinite(outcome.error)
    assert outcome.cpu_ops == ["Add", "Log"]
