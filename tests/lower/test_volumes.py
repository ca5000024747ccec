"""3-D convolutions and pools run on the DPU, in one call."""

import numpy as np
import pytest

from tests.lower.building import Net, rewritten


def test_a_factored_network_is_one_subgraph_with_its_activations_fused():
    net = Net()
    x = net.Relu(net.batch_norm(net.conv(net.input(1, 3, 4, 8, 8), 6, [1, 3, 3], pads=[0, 1, 1] * 2)))
    x = net.MaxPool(x, kernel_shape=[1, 2, 2], strides=[1, 2, 2])
    x = net.Relu(net.conv(x, 6, [3, 1, 1], pads=[1, 0, 0] * 2))
    outcome = rewritten(net, net.conv(x, 4))
    assert outcome.is_one_subgraph
    assert [part.calls for part in outcome.subgraphs if part.device == "DPU"] == [1]
    assert outcome.dpu_ops == ["Pad", "Conv", "Slice", "MaxPool", "Conv", "Conv"]
    assert outcome.fired >= {"conv_3d", "pool_3d", "move_before_crop"}


@pytest.mark.parametrize("seed", range(40))
def test_any_plain_window_gives_the_same_result(seed):
    net = Net(seed)
    kernel, strides = net.random.integers(1, 4, (2, 3)).tolist()
    window = {"strides": strides, "pads": [int(net.random.integers(taps)) for taps in kernel * 2]}
    if seed % 5 == 0:
        window = {"strides": np.minimum(strides, kernel).tolist(), "auto_pad": "SAME_UPPER"}
    x = net.conv(net.input(1 + seed % 3 // 2, 2, 5, 6, 7), 4)
    if seed % 4 == 0:
        x = net.MaxPool(x, kernel_shape=kernel, **window)
    elif seed % 4 == 1:
        x = net.AveragePool(x, kernel_shape=kernel, count_include_pad=1, **window)
    else:
        dilations = {} if seed % 5 == 0 else {"dilations": net.random.integers(1, 3, 3).tolist()}
        x = net.conv(x, 4, kernel, 2 if kernel[0] == 1 else 1, **window, **dilations)
    assert rewritten(net, net.conv(x, 3)).is_one_subgraph
