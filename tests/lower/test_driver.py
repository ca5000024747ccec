"""What holds for every rule: names, layers, records, and exactness on random graphs."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.lower.building import B512, B2304, B4096, WITHOUT_LEAKY_RELU, Net, rewritten
from tests.lower.random_graphs import RandomNet
from vaikit.transforms.building.layout import Layout

TARGETS = (B4096, B512, B2304, WITHOUT_LEAKY_RELU)


def test_fused_node_keeps_its_name_and_all_its_layers():
    net = Net()
    x = net.conv(net.Pad(net.input(1, 3, 6, 6), [0, 0, 1, 1] * 2, name="pad"), 4, 3, name="conv")
    outcome = rewritten(net, net.Relu(net.Mul(x, 2, name="scale"), name="relu"))
    (node,) = outcome.nodes("DPU")
    assert (node.name, node.layers) == ("conv", ("pad", "conv", "scale", "relu"))
    assert ("conv",) in [record.layers for record in outcome.rewrites if record.rule == "convolution"]


def test_outputs_that_become_one_value_keep_their_names():
    net = Net()
    x = net.Relu(net.dense(net.input(1, 2, 2, 4)))
    outcome = rewritten(net, x, net.Relu(x), net.Mul(x, 1))
    assert len(set(outcome.model.graph.outputs)) == 3


def test_weights_that_two_layers_share_are_not_changed_by_folding_into_one():
    net = Net()
    x = net.input(1, 4)
    first = net.MatMul(x, net.weights(4, 4))
    second = net.MatMul(net.Relu(net.Mul(first, 3)), first.producer().inputs[1])
    assert rewritten(net, second).dpu_ops == ["Conv", "Conv"]


def check_random_graph(seed):
    net = RandomNet(seed)
    outcome = rewritten(net, *net.outputs, target=TARGETS[seed % len(TARGETS)])
    assert all(record.exact for record in outcome.rewrites)


@pytest.mark.parametrize("seed", range(150))
def test_random_graph_is_exact(seed):
    check_random_graph(seed)


@pytest.mark.slow
def test_thousands_of_random_graphs_are_exact():
    for seed in range(150, 3000):
        check_random_graph(seed)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data())
def test_layout_follows_any_chain_of_reshapes_and_transposes(data):
    factors = data.draw(st.lists(st.sampled_from([1, 2, 2, 3, 4]), min_size=1, max_size=5))
    source = array = np.arange(math.prod(factors))
    layout = Layout.plain(factors)
    for _ in range(3):
        shape = data.draw(st.permutations(factors))
        order = data.draw(st.permutations(range(len(shape))))
        if (moved := layout.transposed(shape, order)) is None:
            break
        layout, array = moved, array.reshape(shape).transpose(order).ravel()
    assert np.array_equal(layout.read(source, array.shape), array)
    assert np.array_equal(layout.inverse().read(array, array.shape), source)
