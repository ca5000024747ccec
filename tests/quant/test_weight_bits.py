"""Weights get a position for each group of output channels, and more bits where they are sensitive and cheap."""

import numpy as np
import pytest

from tests.codegen.running import assert_exact
from tests.graph.building import Net, random, run
from tests.quant.models import B4096, classifier, conv, decibels, finished, images, outputs, quantized
from vaikit.arch import resolve_target
from vaikit.ir import ops
from vaikit.ir.metadata import extra_bits_of
from vaikit.ir.steps import has_wide_weights
from vaikit.ir.storage import load_model, save_model
from vaikit.ir.subgraphs import dpu_graph, subgraphs
from vaikit.quantize import effort_of
from vaikit.reference import FloatExecutor, QuantizedExecutor

FOR_B4096 = effort_of("default", target=B4096)


def two_groups():
    """The first group's large weights read a channel that is always zero, so both groups' outputs are alike."""
    net = Net()
    weights = random(32, 3, 3, 4) / 6
    weights[:16, ..., 0] = 12
    return finished(net, net.dpu(ops.Conv(), net.input(), weights, random(32))), np.float32([0, 1, 1, 1])


def cancelling():
    """Large weights on two nearly equal channels cancel, and leave only a coarse grid for the weights that count."""
    net = Net()
    weights = random(8, 1, 1, 8) / 3
    weights[..., :2] = 20, -20
    return finished(net, net.dpu(ops.Conv(), net.input(shape=(1, 8, 8, 8)), weights, random(8)))


def twin_channels(seed):
    data = random(32, 8, 8, 8, seed=seed)
    data[..., 1] = data[..., 0]
    return data


def errors(model, copy, data):
    return outputs(FloatExecutor(model), data), outputs(QuantizedExecutor(copy), data)


def test_a_group_of_small_weights_has_a_finer_position():
    model, mask = two_groups()
    data = images() * mask + np.float32([1e-3, 0, 0, 0]) * images(seed=3)
    copy, _, _ = quantized(model, data, effort=FOR_B4096)
    (node,) = copy.graph
    assert not any(extra_bits_of(node.inputs[1])[:16]) and len(set(extra_bits_of(node.inputs[1])[16:])) == 1
    exact, found = errors(model, copy, images(seed=2) * mask)
    assert decibels(exact[..., 16:], found[..., 16:]) > 32
    assert not extra_bits_of(next(iter(quantized(model, data)[0].graph)).inputs[1])


def test_a_sensitive_layer_gets_wide_weights():
    model = cancelling()
    plain, wide = (quantized(model, twin_channels(1), effort=effort)[0] for effort in (effort_of("default"), FOR_B4096))
    assert list(map(has_wide_weights, wide.graph)) == [True]
    assert decibels(*errors(model, wide, twin_channels(2))) > decibels(*errors(model, plain, twin_channels(2))) + 8


def test_an_ordinary_model_keeps_eight_bits():
    assert not any(map(has_wide_weights, quantized(classifier(), images(), effort=FOR_B4096)[0].graph))


@pytest.mark.parametrize("board", ["ZCU104", "Ultra96"])
@pytest.mark.parametrize("kind", ["groups", "wide"])
def test_the_stored_the_exported_and_the_compiled_model_agree_on_any_dpu(kind, board, tmp_path):
    model, data = (
        (two_groups()[0], images() * np.float32([1e-3, 1, 1, 1]))
        if kind == "groups"
        else (cancelling(), twin_channels(1))
    )
    save_model(quantized(model, data, effort=FOR_B4096)[0], tmp_path / "model.onnx")
    stored = load_model(tmp_path / "model.onnx")
    np.testing.assert_array_equal(run(stored, x=data[:1])[0], outputs(QuantizedExecutor(stored), data[:1]))
    (part,) = subgraphs(stored)
    assert_exact(dpu_graph(part), resolve_target(board))


@pytest.mark.parametrize("gain", [1e-24, 1e-16, 1e-12, 1e12, 1e18])
def test_tiny_and_huge_weights_keep_their_accuracy(gain):
    net = Net()
    x = conv(net, net.input(), 8, 3, "relu", gain=gain)
    model = finished(net, net.dpu(ops.Conv(), x, random(4, 1, 1, 8), np.zeros(4, "f")))
    copy, accuracy, _ = quantized(model, images(), effort=FOR_B4096)
    found = decibels(*errors(model, copy, images(seed=2)))
    assert found > 28 and min(accuracy.output_sqnr_db.values()) == pytest.approx(found, abs=3)


def test_a_head_gets_wide_weights_for_the_few_pixels_where_its_inputs_peak():
    """The same layer on inputs of the same variance, but with no peaks, keeps eight bits."""
    net = Net()
    model = finished(net, net.dpu(ops.Conv(), net.input(shape=(1, 16, 16, 32)), random(16, 1, 1, 32), random(16)))
    sparse = random(16, 16, 16, 32) * 0.05
    sparse[:, 3, 5] = random(16, 32, seed=2) * 16
    for data, is_wide in ((sparse, True), (random(16, 16, 16, 32), False)):
        assert list(map(has_wide_weights, quantized(model, data, effort=FOR_B4096)[0].graph)) == [is_wide]
