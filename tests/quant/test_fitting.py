"""What a layer makes up for of earlier errors, and which tensors get a narrower range."""

import dataclasses

import numpy as np
import pytest

from tests.graph.building import Net, random
from tests.quant.models import conv, decibels, finished, outputs, quantized
from vaikit.ir import ops
from vaikit.ir.metadata import position_of
from vaikit.quantize import effort_of, quantizer
from vaikit.quantize.network import scales_of
from vaikit.reference import FloatExecutor, QuantizedExecutor
from vaikit.reference.kernels import compute_float

LOCAL_ONLY = dataclasses.replace(effort_of("default"), global_macs=0)


def sqnr(model, copy, data):
    return decibels(outputs(FloatExecutor(model), data), outputs(QuantizedExecutor(copy), data))


def inhibited(data, depth=40):
    """Each residual block is normalized on the data, as by a BatchNorm, and its weights are mostly negative."""
    net, op, channels = Net(), ops.Conv(pads=(1, 1, 1, 1)), data.shape[3]
    x = net.dpu(ops.Identity(activation="relu"), net.input(shape=(1, *data.shape[1:])))
    data = np.maximum(data, 0)
    for seed in range(depth):
        weights = random(channels, 3, 3, channels, seed=seed) - 0.6
        sums = compute_float(op, [data, weights, np.zeros(channels, "f")])
        gain = 0.5 * data.std() / sums.std()
        constants = weights * gain, np.full(channels, -0.1 * data.std() - sums.mean() * gain, "f")
        x = net.dpu(ops.Add(activation="relu"), x, net.dpu(op, x, *constants))
        data = np.maximum(data + compute_float(op, [data, *constants]), 0)
    return finished(net, x)


def test_a_deep_network_keeps_its_own_feedback():
    """With each layer pulled back to the float model's mean, this gives less than 1 dB."""
    data = random(24, 4, 4, 32)
    model = inhibited(data)
    assert sqnr(model, quantized(model, data[:8])[0], data[8:]) > 16


@pytest.mark.parametrize("effort", [LOCAL_ONLY, effort_of("default")])
def test_the_next_layer_makes_up_for_a_pools_inexact_divisor(effort):
    """The DPU's average of 5x5 is 2.3% short, which is several steps of a result whose mean the bias removes."""
    net = Net()
    pooled = net.dpu(ops.AveragePool((5, 5), (5, 5)), conv(net, net.input(shape=(1, 10, 10, 4)), 8, activation="relu"))
    model = finished(net, conv(net, pooled, 8))
    data = random(96, 10, 10, 4) + 3
    copy = quantized(model, data[:64], effort=effort)[0]
    exact, found = (outputs(executor, data[64:]) for executor in (FloatExecutor(model), QuantizedExecutor(copy)))
    assert np.abs((found - exact).mean((0, 1, 2))).max() < 0.004 * np.abs(exact).max()


def flat_pictures(count, seed):
    """Three channels are flat, and the first has only a few specks."""
    pictures = np.broadcast_to(random(count, 1, 1, 4, seed=seed), (count, 64, 64, 4)).copy()
    pictures[..., 0] = 0
    pictures[:, 7, 9, 0] = 2
    return pictures


def test_a_tensor_whose_flat_areas_err_alike_gets_a_narrower_range(monkeypatch):
    net = Net()
    weights = random(8, 1, 1, 4) / 2
    weights[..., 0] = 10
    x = net.dpu(ops.Conv(activation="relu"), net.input(shape=(1, 64, 64, 4)), weights, np.ones(8, "f"))
    model = finished(net, net.dpu(ops.AveragePool((8, 8), (8, 8)), conv(net, x, 8, activation="relu6")))

    def step(copy):
        first = next(iter(copy.graph)).outputs[0]
        return np.median(2.0 ** -position_of(first) / scales_of(first))

    narrowed = quantized(model, flat_pictures(32, 1))[0]
    monkeypatch.setattr(quantizer, "measure_coherence", lambda *_: {})
    plain = quantized(model, flat_pictures(32, 1))[0]
    assert step(narrowed) < step(plain) / 2
    assert sqnr(model, narrowed, flat_pictures(32, 2)) > sqnr(model, plain, flat_pictures(32, 2)) + 4
