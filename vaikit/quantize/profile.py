"""A model of rounding noise: how far each channel reaches, and what noise in it costs at the DPU's outputs."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.metadata import real_constant
from vaikit.quantize.channels import channel_sources
from vaikit.quantize.network import DpuLayer, DpuNetwork, channels_of
from vaikit.quantize.statistics import Calibration, Histogram

# A channel that calibration never woke may still wake on other data.
_LEAST_ACTIVE = 0.02
_LEAST_POWER = 1e-4
_LEAST_SPREADS = 2
# A saturated output still matters on the rare inputs that wake it.
_LEAST_FELT, _NO_SLOPE = 0.02, 1e-6
_HEADROOM_OF_ONE_SAMPLE = 1.3
_HEADROOM_OF_VOLATILITY = 4
_MOST_HEADROOM = 2.5


@dataclass
class Channels:
    """Each field has a figure for every channel of one tensor, before equalization."""

    reach: np.ndarray
    """Data other than the calibration set is expected to stay below this magnitude."""
    power: np.ndarray
    variance: np.ndarray
    passing: np.ndarray
    """The activation lets noise through to this share of the values."""
    gain: np.ndarray
    """Noise of unit variance gives this relative error at the outputs."""

    @property
    def cost(self) -> np.ndarray:
        """This is `gain` for noise that comes before the activation."""
        return self.gain * self.passing


Profile = dict[ir.Value, Channels]


def headroom(value: ir.Value, maker: DpuLayer | None, calibration: Calibration) -> float:
    """Returns how far unseen data is assumed to go past what calibration showed.

    Late features that answer to one kind of object go far past it, and differ between the data's halves.
    An average has no rare large values to leave room, so a kind of input that calibration lacked clips much of it.
    """
    if maker and isinstance(maker.op, ops.Pointwise) and not maker.op.is_gated:
        return 1  # Most such functions are bounded.
    averaged = math.prod(maker.op.kernel) if maker and isinstance(maker.op, ops.AveragePool) else 1
    usual = (1 + _HEADROOM_OF_ONE_SAMPLE / math.sqrt(calibration.samples)) * min(averaged**0.15, 2)
    return max(usual, min(1 + _HEADROOM_OF_VOLATILITY * calibration.statistics[value].volatility, _MOST_HEADROOM))


def profile_network(network: DpuNetwork, calibration: Calibration) -> Profile:
    profile = {value: _channels(value, network.maker.get(value), calibration) for value in network.values}
    for value in network.exits:
        profile[value].gain += _felt_shares(value, calibration) / profile[value].power.sum()
    for layer in reversed(network.layers):
        made = profile[layer.output]
        made.gain = np.maximum(made.gain, 1e-100 + 1e-9 * made.gain.max())
        for index, value in enumerate(layer.inputs):
            if value in profile:
                profile[value].gain += _gain_through(layer, index, profile)
    return profile


def _felt_shares(value: ir.Value, calibration: Calibration) -> np.ndarray | float:
    """Behind a sigmoid, a box's channels are always on the slope, while a class's are nearly always saturated."""
    slopes = calibration.after_reader[value].slopes if value in calibration.after_reader else 0.0
    if np.max(slopes) < _NO_SLOPE:
        return 1.0
    shares = np.maximum(slopes / np.max(slopes), _LEAST_FELT)
    return shares / shares.mean()


def _best_clips(histogram: Histogram, peak: np.ndarray, coherence: float) -> np.ndarray:
    """Returns, for each channel, the range of int8 at which its rounding and its clipping cost least together."""
    magnitudes = histogram.magnitudes(peak).astype(np.float64)
    # Entry i of each is a sum over the bins from i up, which a range that ends at bin i would clip.
    count, first, second = ((histogram.counts * magnitudes**power)[:, ::-1].cumsum(1)[:, ::-1] for power in range(3))
    clipping = second - 2 * magnitudes * first + magnitudes**2 * count
    rounding = coherence * count[:, 1:2] * np.square(magnitudes / 127) / 12
    return np.take_along_axis(magnitudes, (clipping + rounding).argmin(1)[:, None], 1)[:, 0]


def reach_of(value: ir.Value, maker: DpuLayer | None, calibration: Calibration, coherence: float) -> np.ndarray:
    """Returns the magnitude that int8 should cover in each channel, if rounding error counts `coherence` times."""
    statistics = calibration.statistics[value]
    reach = statistics.peak.astype(np.float64)
    if maker is not None and value in calibration.histograms:
        reach = _best_clips(calibration.histograms[value], statistics.peak, coherence)
    reach = reach * headroom(value, maker, calibration)
    if maker is not None and maker.is_convolution:
        source = calibration.statistics[maker.inputs[0]]
        spread = np.sqrt(maker.forward(np.maximum(source.power - source.mean**2, 0)))
        reach = np.maximum(reach, _LEAST_SPREADS * spread)
    reach = np.maximum(reach, 1e-5 * (reach.max() or 1))
    return np.minimum(reach, 6) if maker and maker.op.fused_activation == "relu6" else reach


def _channels(value: ir.Value, maker: DpuLayer | None, calibration: Calibration) -> Channels:
    statistics = calibration.statistics[value]
    reach = reach_of(value, maker, calibration, calibration.coherence.get(value, 1))
    activation = maker.op.fused_activation if maker else "none"
    passing = np.maximum(statistics.active, _LEAST_ACTIVE) if activation in ("relu", "relu6") else np.ones_like(reach)
    power, variance = np.maximum((statistics.power, statistics.power - statistics.mean**2), _LEAST_POWER * reach**2)
    return Channels(reach, power, variance, passing, np.zeros_like(reach))


def _gain_through(layer: DpuLayer, index: int, profile: Profile) -> np.ndarray:
    """Noise is taken to be independent from value to value."""
    cost = profile[layer.output].cost
    match layer.op:
        case ops.Convolution():
            return layer.backward(cost)
        case ops.AveragePool():
            # Neighbours' errors are partly alike, so averaging removes less than it would of independent ones.
            return cost / math.sqrt(math.prod(layer.op.kernel))
        case ops.HardSigmoid():
            return cost / 36
        case ops.Pointwise():
            return cost * profile[layer.output].variance / profile[layer.inputs[0]].variance
        case ops.Mul() | ops.ChannelMul():
            other = layer.inputs[1 - index]
            return cost * (
                profile[other].power if other in profile else np.square(real_constant(other)).mean((0, 1, 2))
            )
    channels = channels_of(layer.inputs[index])
    pairs = channel_sources(layer, index)
    if pairs is None:
        return np.full(channels, cost.sum() / channels)
    read, written = pairs
    return np.bincount(read, cost[written] / np.bincount(written)[written], channels)
