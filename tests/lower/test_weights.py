"""Convolutions and products with constant weights."""

import numpy as np
import pytest

from tests.lower.building import Net, rewritten
from vaikit.ir.nodes import dpu_op


def test_channels_first_model_has_transposes_at_its_edges_only():
    net = Net()
    outcome = rewritten(net, net.conv(net.Relu(net.conv(net.input(1, 3, 12, 10), 8, 3)), 4, 3, strides=[2, 1]))
    assert [node.op_type for node in outcome.model.graph] == ["Transpose", "Conv", "Conv", "Transpose"]
    assert "convolution" in outcome.fired


def test_channels_last_model_needs_no_cpu():
    net = Net()
    x = net.input(1, 12, 10, 3)
    for _ in range(2):
        x = net.channels_last(net.conv(net.channels_first(x), 8, 3, auto_pad="SAME_UPPER"))
    assert [node.op_type for node in rewritten(net, x).model.graph] == ["Conv", "Conv"]


def test_signal_lies_along_the_rows():
    net = Net()
    outcome = rewritten(net, net.conv(net.input(1, 4, 50), 8, 5, pads=[4, 0]))
    (conv,) = (node for node in outcome.nodes("DPU") if node.op == "Conv")
    assert conv.outputs[0].shape == (1, 50, 1, 8)


@pytest.mark.parametrize(
    ("channels", "outputs", "group", "expected"),
    [(8, 8, 8, ["DepthwiseConv"]), (8, 24, 8, ["Conv"]), (8, 6, 2, ["Conv"]), (1, 1, 1, ["Conv"])],
)
def test_groups_and_depth_multipliers(channels, outputs, group, expected):
    net = Net()
    assert rewritten(net, net.conv(net.input(1, channels, 6, 6), outputs, 3, group)).dpu_ops == expected


def test_wide_grouped_convolution_skips_its_zeros():
    net = Net()
    outcome = rewritten(net, net.conv(net.input(1, 128, 6, 6), 128, 3, group=8))
    assert outcome.is_one_subgraph
    assert "split_groups" in outcome.fired
    assert sum(node.macs for node in outcome.nodes("DPU")) == 4 * 4 * 9 * 128 * 16


@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]},
        {"strides": [2, 3], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"strides": [2, 2], "output_shape": [10, 8]},
        {"strides": [5, 4], "output_padding": [2, 3]},
        {"dilations": [2, 3]},
    ],
)
def test_transposed_convolution(group, attributes):
    net = Net()
    y = net.ConvTranspose(net.input(1, 4, 5, 4), net.weights(4, 1, 3, 3), net.array(group), group=group, **attributes)
    outcome = rewritten(net, y)
    assert outcome.dpu_ops == ["DepthwiseConvTranspose" if group == 4 else "ConvTranspose"]
    assert "transposed_convolution" in outcome.fired


@pytest.mark.parametrize("shape", [(6,), (1, 6), (5, 6), (2, 5, 6), (1, 3, 5, 6), (2, 2, 3, 5, 6)])
def test_dense_of_any_rank_is_one_convolution_in_one_call(shape):
    net = Net()
    outcome = rewritten(net, net.Relu(net.dense(net.input(*shape), 4)))
    assert outcome.dpu_ops == ["Conv"]
    assert outcome.is_one_subgraph
    assert all(part.calls == 1 for part in outcome.subgraphs)
    assert "weight_product" in outcome.fired


@pytest.mark.parametrize(
    ("equation", "data", "weights"),
    [
        ("abc,cde->abde", (1, 5, 6), (6, 2, 4)),
        ("abcd,cde->abe", (1, 5, 2, 4), (2, 4, 6)),
        ("...c,dc->...d", (2, 5, 6), (3, 6)),
        ("bhc,hcd->bhd", (2, 3, 4), (3, 4, 5)),
        ("btc,tu->buc", (1, 5, 6), (5, 7)),
        ("ij,jk", (2, 6), (6, 3)),
    ],
)
def test_einsum(equation, data, weights):
    net = Net()
    assert rewritten(net, net.Einsum(net.input(*data), net.weights(*weights), equation=equation)).dpu_ops == ["Conv"]


def test_weights_on_the_left():
    net = Net()
    outcome = rewritten(net, net.dense(net.MatMul(net.weights(7, 5), net.dense(net.input(1, 5, 6)))))
    assert outcome.is_one_subgraph


@pytest.mark.parametrize("bias", [(), (4,), (3, 4), (3, 1)])
def test_gemm(bias):
    net = Net()
    y = net.Gemm(net.input(6, 3), net.weights(4, 6), net.array(*bias), transA=1, transB=1, alpha=0.5, beta=3.0)
    assert rewritten(net, y).is_one_subgraph


def test_gemm_that_adds_a_computed_tensor():
    net = Net()
    outcome = rewritten(net, net.Gemm(net.input(2, 6), net.weights(6, 4), net.input(2, 4)))
    assert outcome.dpu_ops == ["Conv", "Add"]
    assert "respell_accumulating_gemm" in outcome.fired


def test_frames_of_a_clip_are_calls_of_one_subgraph():
    net = Net()
    frames = net.channels_first(net.Reshape(net.input(1, 8, 6, 6, 3), [8, 6, 6, 3]))
    outcome = rewritten(net, net.dense(net.Reshape(net.GlobalAveragePool(net.conv(frames, 4, 3)), [1, 8, 4])))
    assert [part.calls for part in outcome.subgraphs if part.device == "DPU"] == [8]


def test_projections_of_attention_are_one_call_with_one_input():
    net = Net()
    x = net.input(1, 10, 16)
    query, key, value = (net.Transpose(net.Reshape(net.dense(x), [1, 10, 2, 8]), perm=[0, 2, 1, 3]) for _ in "qkv")
    scores = net.Softmax(net.Mul(net.MatMul(query, net.Transpose(key, perm=[0, 1, 3, 2])), np.sqrt(1 / 8)))
    outcome = rewritten(
        net, net.dense(net.Reshape(net.Transpose(net.MatMul(scores, value), perm=[0, 2, 1, 3]), [1, 10, 16]))
    )
    first, _ = (part for part in outcome.subgraphs if part.device == "DPU")
    assert (len(first.inputs), len(first.outputs)) == (1, 3)
    assert outcome.cpu_ops == ["MatMul", "Mul", "Softmax", "MatMul"]


def test_activation_and_padding_end_up_in_the_convolution():
    net = Net()
    padded = net.Pad(net.input(1, 3, 9, 9), [0, 0, 1, 0, 0, 0, 2, 1])
    outcome = rewritten(net, net.Clip(net.batch_norm(net.conv(padded, 8, 3, pads=[1, 0, 0, 0])), 0, 6))
    (op,) = filter(None, map(dpu_op, outcome.model.graph))
    assert (op.pads, op.activation) == ((2, 0, 2, 1), "relu6")
    assert {"batch_norm", "fold_into_previous", "fold_padding"} <= outcome.fired


@pytest.mark.parametrize("flattened", [False, True])
def test_only_the_last_step_of_an_open_sequence_is_projected(flattened):
    net = Net()
    x = net.input(2, "length", 8)
    if flattened:
        y = net.Add(net.Reshape(net.MatMul(net.Reshape(x, [-1, 8]), net.array(8, 5)), [2, -1, 5]), net.array(5))
        y = net.Squeeze(net.Slice(y, [-1], [2**62], [1], [1]), [1])
    else:
        y = net.Gather(net.dense(x, 5), np.array(-1), axis=1)
    outcome = rewritten(net, y, feeds={"x0": net.array(2, 7, 8)})
    assert outcome.dpu_ops == ["Conv"]
    assert "select_before_projecting" in outcome.fired
