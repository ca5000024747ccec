"""Operators beyond the hardware's limits. `rewritten` checks that every part is within them."""

import pytest

from tests.lower.building import B512, B2304, B4096, Net, rewritten


def transposed(net, x, kernel, group=1, **attributes):
    return net.ConvTranspose(x, net.weights(x.shape[1], 1, *kernel), group=group, **attributes)


# The input's shape, the layer, the rule for it, and whether that adds a rounding.
CASES = {
    "long kernel": ((1, 1, 400), lambda n, x: n.conv(x, 8, 251, pads=[125, 125]), "neighbours_into_channels", False),
    "long kernel on many channels": ((1, 16, 60), lambda n, x: n.conv(x, 8, 31), "taps_into_channels", False),
    "large kernel": ((1, 2, 40, 40), lambda n, x: n.conv(x, 4, [31, 17]), "taps_into_channels", False),
    "dilated long kernel": ((1, 2, 90), lambda n, x: n.conv(x, 4, 19, dilations=[3]), "taps_into_channels", False),
    "patches": ((1, 3, 64, 32), lambda n, x: n.conv(x, 8, 16, strides=[16, 16]), "stride_into_channels", False),
    "audio frames": ((1, 1, 2000), lambda n, x: n.conv(x, 8, 400, strides=[160]), "stride_into_channels", False),
    "wide causal dilation": (
        (1, 3, 96),
        lambda n, x: n.conv(x, 4, 3, dilations=[32], pads=[64, 0]),
        "dilation_into_rows",
        False,
    ),
    "wide dilation, ragged rows": (
        (1, 4, 1, 101),
        lambda n, x: n.conv(x, 4, [1, 4], 4, dilations=[1, 15], pads=[0, 22, 0, 23]),
        "dilation_into_rows",
        False,
    ),
    "dilation beyond the sequence": (
        (1, 2, 20),
        lambda n, x: n.conv(x, 3, 3, dilations=[64], pads=[64, 64]),
        "dilation_into_rows",
        False,
    ),
    "dilation and stride": (
        (1, 2, 20, 20),
        lambda n, x: n.conv(x, 4, 3, dilations=[2, 2], strides=[2, 2]),
        "separate_dilation_and_stride",
        False,
    ),
    "wide dilation and stride": (
        (1, 2, 40, 40),
        lambda n, x: n.conv(x, 2, 3, 2, dilations=[12, 12], strides=[2, 3]),
        "separate_dilation_and_stride",
        False,
    ),
    "wide padding": ((1, 2, 5, 5), lambda n, x: n.conv(x, 4, 3, pads=[3, 0, 0, 20]), "pad_separately", False),
    "wide pool padding": (
        (1, 2, 4, 50),
        lambda n, x: n.MaxPool(x, kernel_shape=[1, 41], pads=[0, 20, 0, 20]),
        "pad_separately",
        False,
    ),
    "tall depthwise": ((1, 4, 200), lambda n, x: n.conv(x, 4, 65, 4), "turn_tall_window", False),
    "long depthwise": ((1, 2, 400), lambda n, x: n.conv(x, 2, 300, 2), "split_kernel", True),
    "large depthwise": ((1, 2, 52, 52), lambda n, x: n.conv(x, 2, 51, 2), "split_kernel", True),
    "long stride": (
        (1, 2, 900),
        lambda n, x: n.MaxPool(x, kernel_shape=[2], strides=[300]),
        "stride_separately",
        False,
    ),
    "long transposed": ((1, 2, 9), lambda n, x: transposed(n, x, [40], strides=[2]), "transposed_as_forward", False),
    "overlap and add": (
        (1, 3, 7),
        lambda n, x: transposed(n, x, [50], strides=[20], pads=[25, 3]),
        "stride_out_of_channels",
        False,
    ),
    "long transposed stride": (
        (1, 2, 3, 4),
        lambda n, x: transposed(n, x, [32, 7], strides=[16, 12], pads=[8, 1, 8, 0], output_padding=[0, 9]),
        "stride_out_of_channels",
        False,
    ),
    "wide dense": ((1, 6000), lambda n, x: n.dense(x, 4), "channels_into_columns", False),
    "dense of prime width": ((1, 4099), lambda n, x: n.Relu(n.dense(x, 4)), "split_channels", True),
    "deep kernel": ((1, 1400, 5, 5), lambda n, x: n.Clip(n.conv(x, 2, 5), 0, 6), "split_channels", True),
    "large average": ((1, 2, 120, 120), lambda n, x: n.GlobalAveragePool(x), "pool_columns_then_rows", True),
    "large maximum": ((1, 1, 300, 307), lambda n, x: n.GlobalMaxPool(x), "pool_in_blocks", False),
    "average of prime length": ((1, 2, 1009), lambda n, x: n.GlobalAveragePool(x), "pool_in_blocks", True),
    "one long window of a longer signal": (
        (1, 2, 1000),
        lambda n, x: n.AveragePool(x, kernel_shape=[300], strides=[800]),
        "pool_in_blocks",
        True,
    ),
    "one window of many blocks": (
        (1, 2, 1027),
        lambda n, x: n.MaxPool(x, kernel_shape=[514], strides=[514]),
        "pool_in_blocks",
        False,
    ),
    "sliding maximum": (
        (1, 2, 500),
        lambda n, x: n.MaxPool(x, kernel_shape=[301], pads=[9, 9]),
        "sliding_long_pool",
        False,
    ),
    "sliding average": ((1, 2, 500), lambda n, x: n.AveragePool(x, kernel_shape=[301]), "sliding_long_pool", True),
}


@pytest.mark.parametrize("target", [B4096, B512], ids=lambda target: target.size)
@pytest.mark.parametrize("case", CASES)
def test_split(case, target):
    shape, layer, rule, adds_rounding = CASES[case]
    net = Net()
    outcome = rewritten(net, layer(net, net.input(*shape)), target=target)
    assert outcome.is_one_subgraph
    assert rule in outcome.fired
    assert any(record.adds_rounding for record in outcome.rewrites) == adds_rounding


@pytest.mark.parametrize(
    ("target", "expected"), [(B4096, ["Conv"]), (B2304, ["Slice", "Slice", "Conv", "Conv", "Add"])]
)
def test_dense_that_overfills_the_smaller_bank_is_split_and_summed(target, expected):
    net = Net()
    outcome = rewritten(net, net.dense(net.Flatten(net.input(1, 7, 7, 512)), 10, name="logits"), target=target)
    assert outcome.is_one_subgraph
    assert sorted(outcome.dpu_ops) == sorted(expected)
    rounding = [record for record in outcome.rewrites if record.adds_rounding]
    assert ["logits" in record.layers for record in rounding] == [True] * ("Add" in expected)
