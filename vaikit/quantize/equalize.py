"""Cross-layer equalization: a scale for every channel, chosen to minimize the modelled rounding noise.

A tensor's step follows its largest value, and its noise costs most in the channels that are small. In the logarithms of
the scales, the total over all activations, weights and biases is convex, and it is minimized for all layers together.

ReLU6 does not commute with scaling, but the DPU's saturation can do its job: at position 5, a channel scaled so that 6
becomes 127/32 is clipped exactly where it was. Channels that stay below 6 may take any scale that fits.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.metadata import real_constant
from vaikit.quantize.channels import FIXED, connected, scale_numbers
from vaikit.quantize.network import DpuLayer, DpuNetwork, set_scales
from vaikit.quantize.profile import Profile
from vaikit.quantize.statistics import Calibration

SATURATING_POSITION = 5
_RELU6_TOP = 127 / 2**SATURATING_POSITION
# A maximum is smoothed into a norm of this order.
_ORDER = 16
_ITERATIONS = 32
# Fitting makes up for most of a bias's rounding.
_BIAS_NOISE = 0.3
# A depthwise channel has few taps to make up for each other, so fitting leaves this many times more of their noise.
_DEPTHWISE_NOISE = 10
# A channel that is clipped less often than this counts as staying below 6.
_CLIPPED_SHARE = 1e-4
# A smoothed ReLU's gate rises about this steeply, and has mostly done so within this distance of zero.
_GATE_SLOPE, _GATE_REACH = 0.15, 1.5
_LARGEST_SCALE = 2.0**14
_OCTAVE_FRACTIONS = np.arange(16) / 16


@dataclass
class _Forces:
    """The forces say how much the noise would grow, and how much shrink, with the logarithm of each scale."""

    growing: np.ndarray
    shrinking: np.ndarray

    def add(self, numbers: np.ndarray, growing: np.ndarray, shrinking: np.ndarray) -> None:
        np.add.at(self.growing, numbers, growing)
        np.add.at(self.shrinking, numbers, shrinking)


def _shares(values: np.ndarray) -> np.ndarray:
    return values / values.sum()


@dataclass
class _VectorGrid:
    """This grid rounds an activation, a bias or depthwise weights, whose channel c is scaled by out[c] / in[c]."""

    outputs: np.ndarray
    inputs: np.ndarray
    peaks: np.ndarray
    costs: np.ndarray
    fixed_peak: float | None = None

    def measure(self, scales: np.ndarray) -> tuple[float, float]:
        """Returns the peak, and the noise for a unit peak."""
        factors = scales[self.outputs] / scales[self.inputs]
        return self.fixed_peak or (self.peaks * factors).max(), (self.costs / factors**2).sum()

    def push(self, scales: np.ndarray, forces: _Forces) -> None:
        factors = scales[self.outputs] / scales[self.inputs]
        peaks, costs = self.peaks * factors, self.costs / factors**2
        if self.fixed_peak:
            growing, shrinking = np.zeros_like(costs), costs * self.fixed_peak**2
        else:
            powers = (peaks / peaks.max()) ** _ORDER
            shrinking = costs * (peaks.max() * powers.sum() ** (1 / _ORDER)) ** 2
            growing = _shares(powers) * shrinking.sum()
        forces.add(self.outputs, growing, shrinking)
        forces.add(self.inputs, shrinking, growing)


class _MatrixGrid:
    """This grid rounds a full convolution's weights."""

    def __init__(
        self, layer: DpuLayer, numbers: dict[ir.Value, np.ndarray], profile: Profile, weight_noise: float
    ) -> None:
        weights = real_constant(layer.inputs[1])
        self.outputs, self.inputs = numbers[layer.output], numbers[layer.inputs[0]]
        self._peaks = np.abs(weights).max((1, 2))
        self._unit = float(self._peaks.max())
        self._powers = self._peaks.astype(np.float64) / self._unit
        for _ in range(_ORDER.bit_length() - 1):
            self._powers *= self._powers
        self._costs = profile[layer.output].cost * (weight_noise * weights[0, :, :, 0].size)
        self._input_power = profile[layer.inputs[0]].power

    def measure(self, scales: np.ndarray) -> tuple[float, float]:
        outward, inward = scales[self.outputs], scales[self.inputs]
        peak = ((self._peaks / inward.astype(np.float32)).max(1) * outward).max()
        return peak, (self._costs / outward**2).sum() * (self._input_power * inward**2).sum()

    def push(self, scales: np.ndarray, forces: _Forces) -> None:
        outward, inward = scales[self.outputs], scales[self.inputs]
        row_factors, column_factors = outward**_ORDER, inward**-_ORDER
        rows = row_factors * (self._powers @ column_factors)
        columns = column_factors * (row_factors @ self._powers)
        costs, power = self._costs / outward**2, self._input_power * inward**2
        noise = (self._unit * rows.sum() ** (1 / _ORDER)) ** 2 * costs.sum() * power.sum()
        forces.add(self.outputs, noise * _shares(rows), noise * _shares(costs))
        forces.add(self.inputs, noise * _shares(power), noise * _shares(columns))


_Grid = _VectorGrid | _MatrixGrid


def equalize(network: DpuNetwork, calibration: Calibration, profile: Profile, weight_noise: float) -> set[ir.Value]:
    """Records each tensor's scales, and returns the scaled ReLU6 outputs, which need SATURATING_POSITION.

    `weight_noise` is the share of the weights' rounding noise that is expected to be left after fitting.
    """
    numbers = scale_numbers(network)
    clipped = _free_relu6_outputs(network, numbers)
    count = 1 + max(own.max() for own in numbers.values())
    lower, upper = np.full(count, 1 / _LARGEST_SCALE), np.full(count, _LARGEST_SCALE)
    for value in clipped:
        np.minimum.at(upper, numbers[value], _RELU6_TOP / profile[value].reach)
        lower[numbers[value][_reaches_six(value, calibration)]] = _RELU6_TOP / 6
    lower[FIXED] = upper[FIXED] = 1
    grids = [
        grid
        for layer in network.layers
        for grid in _grids(layer, numbers, profile, layer.output in clipped, weight_noise)
    ]
    scales = np.clip(1.0, lower, upper)
    for _ in range(_ITERATIONS):
        forces = _Forces(np.full(count, 1e-200), np.full(count, 1e-200))
        for grid in grids:
            grid.push(scales, forces)
        steps = np.clip(np.log(forces.shrinking) - np.log(forces.growing), -_ORDER / 2, _ORDER / 2) / (_ORDER + 2)
        scales = np.clip(scales * np.exp(steps), lower, upper)
    scales = _fill_octaves(grids, scales, numbers, clipped)
    for value, own in numbers.items():
        set_scales(value, scales[own])
    return clipped


def _free_relu6_outputs(network: DpuNetwork, numbers: dict[ir.Value, np.ndarray]) -> set[ir.Value]:
    """A ReLU6 with one fixed channel needs its clip at 6, and so has all its channels fixed here."""
    free = {layer.output for layer in network.layers if layer.op.fused_activation == "relu6"}
    while stuck := [value for value in free if (numbers[value] == FIXED).any()]:
        free.difference_update(stuck)
        fixed = np.concatenate([numbers[value] for value in stuck])
        if (fixed != FIXED).any():
            for own in numbers.values():
                own[np.isin(own, fixed)] = FIXED
    return free


def _reaches_six(value: ir.Value, calibration: Calibration) -> np.ndarray:
    histogram, statistics = calibration.histograms[value], calibration.statistics[value]
    at_six = (histogram.counts * (histogram.magnitudes(statistics.peak) >= 6)).sum(1)
    return at_six > _CLIPPED_SHARE * statistics.pixels


def _grids(
    layer: DpuLayer, numbers: dict[ir.Value, np.ndarray], profile: Profile, is_clipped: bool, weight_noise: float
) -> list[_Grid]:
    if layer.op.selects:
        return []
    outputs, made = numbers[layer.output], profile[layer.output]
    unscaled = np.full_like(outputs, FIXED)
    grids: list[_Grid] = [_VectorGrid(outputs, unscaled, made.reach, made.cost, _RELU6_TOP if is_clipped else None)]
    if isinstance(layer.op, ops.Pointwise) and layer.op.is_gated:
        # The gate's ramps undo the input's scales with 8-bit weights. A wrong slope shows in x times the gate.
        fourth_power = np.minimum(profile[layer.inputs[0]].power ** 2, _GATE_REACH**4)
        slopes = np.full(len(outputs), _GATE_SLOPE)
        grids.append(_VectorGrid(unscaled, numbers[layer.inputs[0]], slopes, made.cost * fourth_power))
    if not layer.is_convolution or layer.keeps_scales:
        return grids
    image, weights, bias = layer.inputs
    if real_constant(bias).any():
        grids.append(_VectorGrid(outputs, unscaled, np.abs(real_constant(bias)), _BIAS_NOISE * made.cost))
    if layer.op.is_depthwise:
        taps = np.abs(real_constant(weights)).reshape(-1, len(outputs))
        costs = _DEPTHWISE_NOISE * weight_noise * len(taps) * made.cost * profile[image].power
        grids.append(_VectorGrid(outputs, numbers[image], taps.max(0), costs))
    else:
        grids.append(_MatrixGrid(layer, numbers, profile, weight_noise))
    return grids


def _fill_octaves(
    grids: list[_Grid], scales: np.ndarray, numbers: dict[ir.Value, np.ndarray], clipped: set[ir.Value]
) -> np.ndarray:
    """Steps are powers of two, so a tensor wastes up to a bit. One more factor for each tensor wins much of it back."""
    pairs = [(own, np.full_like(own, FIXED if value in clipped else own[0])) for value, own in numbers.items()]
    group_of = connected(len(scales), pairs)
    touching: dict[int, list[tuple[int, int, float, float]]] = {}
    for grid in grids:
        peak, noise = grid.measure(scales)
        ends = int(group_of[grid.outputs[0]]), int(group_of[grid.inputs[0]])
        for group in set(ends) - {FIXED}:
            touching.setdefault(group, []).append((*ends, np.log2(127 / peak), noise * peak**2))
    octaves = np.zeros(len(scales))
    for _ in range(3):
        for group, terms in touching.items():
            totals = np.zeros(len(_OCTAVE_FRACTIONS))
            for output, source, room, noise in terms:
                outward, inward = (_OCTAVE_FRACTIONS if end == group else octaves[end] for end in (output, source))
                totals += noise * 4 ** ((room - outward + inward) % 1)
            octaves[group] = _OCTAVE_FRACTIONS[totals.argmin()]
    return scales * 2 ** octaves[group_of]
