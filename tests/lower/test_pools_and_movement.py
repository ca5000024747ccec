"""Pools, reductions, resizing, and the operators that only move values."""

import numpy as np
import pytest

from tests.lower.building import Net, between_convolutions, kept_on_dpu, rewritten

TORCH_NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
SAME = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}


def shuffle(net, x):
    return net.Reshape(net.Transpose(net.Reshape(x, [1, 2, 4, 8, 6]), perm=[0, 2, 1, 3, 4]), [1, 8, 8, 6])


def pixel_shuffle(net, x):
    return net.Reshape(net.Transpose(net.Reshape(x, [1, 2, 2, 2, 8, 6]), perm=[0, 1, 4, 2, 5, 3]), [1, 2, 16, 12])


def repeated_rows(net, x):
    rows = net.Split(x, axis=2, outputs=8)
    return net.Concat(*(row for row in rows for _ in range(3)), axis=2)


# What lies between two convolutions, the rule for it, and the operators that are left between them.
CASES = {
    "max pool": (lambda n, x: n.MaxPool(x, strides=[2, 2], **SAME), "window_pool", ["MaxPool"]),
    "ceil mode": (
        lambda n, x: n.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
        "window_pool",
        ["MaxPool"],
    ),
    "average": (lambda n, x: n.AveragePool(x, kernel_shape=[2, 2]), "window_pool", ["AveragePool"]),
    "3x3 average": (
        lambda n, x: n.AveragePool(x, count_include_pad=1, **SAME),
        "average_by_weights",
        ["DepthwiseConv"],
    ),
    "padding left out": (lambda n, x: n.AveragePool(x, **SAME), "window_pool", ["DepthwiseConv", "Mul"]),
    "minus infinity": (
        lambda n, x: n.MaxPool(n.Pad(x, [0, 0, 0, 1, 0, 0, 1, 2], -np.inf), kernel_shape=[3, 3]),
        "respell_padded_pool",
        ["MaxPool"],
    ),
    "zeros before a max pool": (
        lambda n, x: n.MaxPool(n.Pad(x, [0, 0, 1, 1] * 2), kernel_shape=[3, 3]),
        "merge_borders",
        ["Pad", "MaxPool"],
    ),
    "zeros after relu": (
        lambda n, x: n.MaxPool(n.Pad(n.Relu(x), [0, 0, 1, 1] * 2), kernel_shape=[3, 3]),
        "fold_padding",
        ["MaxPool"],
    ),
    "mean of pixels": (lambda n, x: n.ReduceMean(x, axes=[2, 3]), "reduction", ["AveragePool"]),
    "sum of rows": (lambda n, x: n.ReduceSum(x, [2]), "reduction", ["AveragePool"]),
    "minimum": (lambda n, x: n.ReduceMin(x, axes=[-1]), "reduction", ["MaxPool"]),
    "mean of channels": (lambda n, x: n.ReduceMean(x, axes=[1]), "reduction", ["Conv"]),
    "maximum of channels": (lambda n, x: n.ReduceMax(x, axes=[1]), "reduction", ["MaxPool"]),
    "concat": (lambda n, x: n.Concat(x, n.conv(x), axis=1), "concatenation", ["Conv", "Concat"]),
    "concat with a constant": (lambda n, x: n.Concat(n.array(1, 8, 2, 6), x, axis=2), "concatenation", ["Concat"]),
    "crop": (lambda n, x: n.Slice(x, [1, 2], [-1, 99], [2, 3], [2, 1]), "selection", ["Slice"]),
    "flip": (lambda n, x: n.Slice(x, [1], [-99], [3], [-1]), "selection", ["Slice", "Slice", "Concat"]),
    "channel order": (lambda n, x: n.Gather(n.Relu(x), [3, 1, 2, 0], axis=1), "fold_channel_order", []),
    "split": (lambda n, x: n.Add(*n.Split(x, [4, 4], axis=1, outputs=2)), "split", ["Slice", "Slice", "Add"]),
    "reflect": (lambda n, x: n.Pad(x, [0, 0, 2, 1] * 2, mode="reflect"), "padding", ["Pad"]),
    "padded channels": (lambda n, x: n.Pad(x, [0, 2, 0, 0] * 2), "padding", ["Concat"]),
    "padding of ones": (lambda n, x: n.Pad(x, [0, 0, 1, 0] * 2, 1), "padding", ["Concat"]),
    "tile": (lambda n, x: n.Tile(x, [1, 2, 1, 3]), "tiling", ["Tile"]),
    "depth to space": (lambda n, x: n.DepthToSpace(x, blocksize=2), "depth_and_space", ["DepthToSpace"]),
    "PyTorch's order": (lambda n, x: n.DepthToSpace(x, blocksize=2, mode="CRD"), "depth_and_space", ["DepthToSpace"]),
    "space to depth": (lambda n, x: n.SpaceToDepth(x, blocksize=2), "depth_and_space", ["SpaceToDepth"]),
    "spelled pixel shuffle": (pixel_shuffle, "rearrange_on_dpu", ["DepthToSpace"]),
    "channel shuffle": (shuffle, "rearrange_on_dpu", []),
    "rows and columns": (lambda n, x: n.Transpose(x, perm=[0, 1, 3, 2]), "rearrange_on_dpu", ["SwapRowsAndColumns"]),
    "there and back": (lambda n, x: n.channels_first(n.Relu(n.channels_last(x))), "relu", []),
    "nearest": (lambda n, x: n.Resize(x, None, np.array([1.0, 1, 2, 3])), "resize", ["Upsample"]),
    "rows joined three times": (repeated_rows, "respell_repeat", ["Upsample"]),
    "odd": (
        lambda n, x: n.Resize(x, None, None, [1, 8, 15, 11], **TORCH_NEAREST),
        "resize",
        ["Upsample", "Slice"],
    ),
    "subsampling": (lambda n, x: n.Resize(x, None, None, [1, 8, 4, 2]), "resize", ["Slice"]),
}


@pytest.mark.parametrize("case", CASES)
def test_between_convolutions(case):
    middle, rule, expected = CASES[case]
    outcome = kept_on_dpu(middle)
    assert outcome.dpu_ops[1:-1] == expected
    assert rule in outcome.fired


@pytest.mark.parametrize(
    ("corners", "size"),
    [
        *(
            (corners, size)
            for corners in ("half_pixel", "asymmetric")
            for size in ((16, 12), (24, 6), (4, 3), (2, 24), (12, 15), (6, 4))
        ),
        ("pytorch_half_pixel", (64, 48)),
        ("align_corners", (29, 21)),
        ("align_corners", (16, 12)),
        ("align_corners", (32, 11)),
    ],
)
def test_bilinear(corners, size):
    kept_on_dpu(
        lambda n, x: n.Resize(x, None, None, [1, 8, *size], mode="linear", coordinate_transformation_mode=corners)
    )


def test_inception_branch_is_narrowed_before_it_is_pooled():
    net = Net()
    pooled = net.AveragePool(net.conv(net.input(1, 4, 7, 7), 32), **SAME)
    outcome = rewritten(net, net.Relu(net.batch_norm(net.conv(pooled, 8))))
    assert "narrow_before_averaging" in outcome.fired
    assert outcome.dpu_ops == ["Conv", "Conv", "DepthwiseConv", "Mul"]
    assert outcome.nodes("DPU")[-1].outputs[0].shape == (1, 7, 7, 8)


def test_a_bias_stays_after_an_average_that_counts_zero_padding():
    net = Net()
    padded = net.Pad(net.conv(net.input(1, 4, 7, 7), 32), [0, 0, 1, 1, 0, 0, 1, 1])
    outcome = rewritten(net, net.conv(net.AveragePool(padded, **SAME), 8))
    assert "fold_padding" in outcome.fired and "narrow_before_averaging" not in outcome.fired


def test_channel_order_goes_into_the_next_weights_where_the_last_are_shared():
    def shuffled_and_added(net, x):
        return net.Add(net.conv(shuffle(net, x)), x)

    assert kept_on_dpu(shuffled_and_added).dpu_ops == ["Conv", "Conv", "Add", "Conv"]


def test_transposes_that_undo_each_other_vanish():
    net = Net()
    x = net.Softmax(net.channels_last(net.conv(net.channels_first(net.input(1, 5, 5, 3)))))
    outcome = rewritten(net, x)
    assert [node.op_type for node in outcome.model.graph] == ["Conv", "Softmax"]
    assert "cancel_transposes" in outcome.fired


def test_chain_of_views_at_an_edge_becomes_one_transpose():
    net = Net()
    x = net.Transpose(net.Transpose(net.input(1, 5, 3, 4), perm=[0, 2, 3, 1]), perm=[0, 1, 3, 2])
    outcome = rewritten(net, net.Softmax(net.conv(x), axis=1))
    assert [node.op_type for node in outcome.model.graph] == ["Transpose", "Conv", "Transpose", "Softmax"]
    assert "merge_transposes" in outcome.fired


@pytest.mark.parametrize(
    ("middle", "rule"),
    [
        (lambda n, x: n.Mul(n.Tanh(x), n.array(8, 1, 6)), "sink_transpose"),
        (lambda n, x: n.Tanh(n.batch_norm(n.Elu(x))), "sink_through_batch_norm"),
        (lambda n, x: n.Concat(n.Tanh(x), n.Elu(x), axis=1), "sink_through_concat"),
    ],
)
def test_cpu_operators_work_in_the_dpus_layout(middle, rule):
    outcome = between_convolutions(middle, exact_activations=True)
    assert outcome.dpu_subgraphs == 2
    assert "Transpose" not in [node.op for node in outcome.subgraphs[2].nodes]
    assert rule in outcome.fired


@pytest.mark.parametrize("corners", ["half_pixel", "asymmetric"])
@pytest.mark.parametrize("sizes", [(10, 15, 8, 12), (6, 8, 9, 14), (9, 4, 6, 8), (7, 10, 7, 4), (6, 5, 8, 5)])
def test_fractional_resize_of_a_thin_image_computes_only_the_pixels_that_are_kept(sizes, corners):
    def resize(net, x):
        return net.Resize(x, None, None, [1, 3, *sizes[2:]], mode="linear", coordinate_transformation_mode=corners)

    assert "DepthwiseConvTranspose" not in kept_on_dpu(resize, (1, 3, *sizes[:2])).dpu_ops
