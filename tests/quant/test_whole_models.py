"""Seeded random graphs of every operator, and a trained model beside AMD's quantization of it."""

import numpy as np
import pytest

from benchmarks.accuracy.ours import gan_sqnr_db
from tests.lower.random_graphs import RandomNet
from tests.quant.models import finished, quantized
from tests.shared_data import needs_shared
from vaikit.ir.interface import interface_of


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 60))])
def test_random_graphs_keep_their_accuracy(seed):
    """A channel scale that some operator does not carry would show as a collapse."""
    net = RandomNet(seed)
    model = finished(net, *net.outputs, rewritten=True)
    generator = np.random.default_rng(seed)
    data = {port.name: generator.standard_normal((64, *port.shape)) for port in interface_of(model).inputs}
    _, accuracy, _ = quantized(model, data)
    # A fourth power has such long tails that its own rounding is at 15 dB, and the output cannot be better than that.
    roughest = min((layer.own_sqnr_db for layer in accuracy.layers), default=99)
    assert min(accuracy.output_sqnr_db.values(), default=99) > np.clip(roughest - 3, 8, 15)


@needs_shared
@pytest.mark.slow
def test_the_generator_is_closer_to_float_than_with_vitis_ai():
    theirs, ours = gan_sqnr_db()
    assert ours > theirs + 2
