"""Choosing every tensor's position: the one with the least error, within the DPU's limits and the model's own pins."""

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.matching import only_reader
from vaikit.ir.metadata import position_of, real_constant, set_position
from vaikit.ir.nodes import dpu_op
from vaikit.ir.steps import has_wide_weights
from vaikit.quantize.network import (
    DpuLayer,
    DpuNetwork,
    finest_position,
    finest_position_of,
    scaled_constants,
    scales_of,
    set_scales,
)
from vaikit.quantize.profile import Profile, headroom
from vaikit.quantize.shifts import Solver, limits_of
from vaikit.quantize.statistics import Calibration, ErrorAfterReader

# Positions tried, from the finest that clips nothing.
_CANDIDATES = 6
# For a tensor that calibration left at zero: -8..8.
_DEAD_POSITION = 4


class Ties:
    """Tensors that only pass values on share the position of the tensor that made them: their leader's."""

    def __init__(self, network: DpuNetwork) -> None:
        self._leader = {value: value for value in network.values}
        self.pinned = {value: position for value in network.values if (position := position_of(value)) is not None}
        """The model prescribes these positions, by leader."""
        for layer in network.layers:
            source, pin = layer.inputs[0], position_of(layer.output)
            if not layer.op.selects or source not in self._leader:
                continue
            leader = self._leader[source]
            if pin is None or self.pinned.get(leader) == pin:
                self._leader[layer.output] = leader
            elif leader not in self.pinned and self._is_only_path(leader, layer):
                self._leader[layer.output], self.pinned[leader] = leader, pin
        self.leaders = [value for value in network.values if self._leader[value] is value]

    def leader(self, value: ir.Value) -> ir.Value:
        return self._leader.get(value, value)

    def _is_only_path(self, leader: ir.Value, layer: DpuLayer) -> bool:
        reader = only_reader(leader)
        while reader is not None and reader is not layer.node:
            reader = only_reader(reader.outputs[0])
        return reader is layer.node

    def only_arithmetic_reader(self, value: ir.Value) -> ir.Node | None:
        """Returns the one node that reads a leader, after any that only pass it on."""
        reader = only_reader(value)
        while reader is not None and self.leader(reader.outputs[0]) is value:
            reader = only_reader(reader.outputs[0])
        return reader


def given_positions(network: DpuNetwork, ties: Ties) -> dict[ir.Value, int]:
    """Returns the leaders' positions that need no data."""
    given = dict(ties.pinned)
    for layer in reversed(network.layers):
        if isinstance(layer.op, ops.HardSigmoid):
            given.setdefault(layer.output, ops.HARD_SIGMOID_POSITIONS[0])
        elif isinstance(layer.op, ops.Concat) and layer.output in given:
            for part in map(ties.leader, layer.inputs):
                if part.const_value is None and ties.only_arithmetic_reader(part) is layer.node:
                    given.setdefault(part, given[layer.output])
    return given


def best_positions(
    network: DpuNetwork, ties: Ties, given: dict[ir.Value, int], calibration: Calibration, profile: Profile
) -> dict[ir.Value, int]:
    """Returns the best position for every leader."""
    wanted = {
        value: given[value] if value in given else _activation_position(value, network, calibration, profile)
        for value in ties.leaders
    }
    for layer in reversed(network.layers):
        parts = [part for part in map(ties.leader, layer.inputs) if part in wanted]
        free = [part for part in parts if part not in given]
        if isinstance(layer.op, ops.Concat) and parts:
            if layer.output not in given and not layer.constants:
                wanted[layer.output] = min(wanted[layer.output], max(wanted[part] for part in parts))
            for part in free:
                # Equal positions let the parts be written in place, and round them once instead of twice.
                if ties.only_arithmetic_reader(part) is layer.node:
                    wanted[part] = wanted[layer.output]
        elif isinstance(layer.op, ops.Add):
            # Add floors what lies more than two bits below its coarser input; rounding there has no bias.
            for part in free:
                if ties.only_arithmetic_reader(part) is layer.node:
                    wanted[part] = min(wanted[part], min(wanted[other] for other in parts) + ops.ADD_EXTRA_BITS)
    return wanted


def _least_error(magnitudes: np.ndarray, costs: np.ndarray, coherence: float) -> int:
    """Returns the position at which rounding and clipping these magnitudes costs least."""
    first = finest_position(float(magnitudes.max()))
    units = magnitudes * np.float32(2.0**first)
    errors: list[float] = []
    for finer in range(_CANDIDATES):
        step = 2.0**-finer
        rounding = coherence * np.minimum(np.square(units), step**2 / 12)
        clipping = np.square(np.maximum(units - 127 * step, 0))
        errors.append(float((costs * (rounding + clipping)).sum()))
        if errors[-1] > errors[0] * 4:
            break
    return first + int(np.argmin(errors))


def _activation_position(value: ir.Value, network: DpuNetwork, calibration: Calibration, profile: Profile) -> int:
    statistics, scales = calibration.statistics[value], scales_of(value)
    if not statistics.peak.any():
        return _DEAD_POSITION
    histogram = calibration.histograms[value]
    magnitudes, costs = histogram.magnitudes(statistics.peak), histogram.counts
    if value in network.maker:
        magnitudes = magnitudes * np.float32(headroom(value, network.maker[value], calibration))
        if network.maker[value].op.fused_activation == "relu6":
            magnitudes = np.minimum(magnitudes, 6)
        gain = profile[value].gain / scales**2
        magnitudes, costs = magnitudes * scales[:, None], costs * (gain / gain.max()).astype(np.float32)[:, None]
    used = costs > 0
    position = _least_error(magnitudes[used], costs[used], calibration.coherence.get(value, 1))
    if value in calibration.after_reader:
        errors = calibration.after_reader[value].errors
        # Saturation can only make a finer position the better one. Of equally good ones, the coarsest is safest.
        position = max(position, ErrorAfterReader.POSITIONS[int(errors.argmin())])
    return position


def weight_positions(layer: DpuLayer, profile: Profile, group: int | None) -> np.ndarray:
    """Returns each output channel's best position. Runs of `group` channels share one, or else all do."""
    weights, _ = scaled_constants(layer)
    costs = profile[layer.output].cost / scales_of(layer.output) ** 2
    power = profile[layer.inputs[0]].power * scales_of(layer.inputs[0]) ** 2
    if layer.op.is_depthwise:
        return np.full(len(costs), _best_shared_position(weights, np.ones(1), costs * power))
    size = group or len(costs)
    runs = [slice(start, start + size) for start in range(0, len(costs), size)]
    return np.repeat(
        [_best_shared_position(weights[run], costs[run], power, has_wide_weights(layer.node)) for run in runs], size
    )[: len(costs)]


def _best_shared_position(weights: np.ndarray, rows: np.ndarray, columns: np.ndarray, keep_whole: bool = False) -> int:
    """An error in a weight costs the product of its entries in `rows` and `columns`. The weights are overwritten."""
    first = finest_position_of(weights)
    if keep_whole:
        return first
    units = np.abs(weights, out=weights)
    units *= np.float32(2.0**first)
    rounding = rows.sum() * columns.sum() * weights[0, :, :, 0].size / 12
    errors: list[float] = []
    for finer in range(_CANDIDATES):
        top = 127 * 2.0**-finer
        over = np.flatnonzero(units > top)
        cost = rows[over // units[0].size] * columns[over % len(columns)]
        errors.append(rounding * 4.0**-finer + (cost * np.square(units.reshape(-1)[over] - top)).sum())
        if errors[-1] > errors[0]:
            break
    return first + int(np.argmin(errors))


def settle_positions(network: DpuNetwork, ties: Ties, wanted: dict[ir.Value, int]) -> dict[ir.Value, tuple[int, int]]:
    """Sets the position of every computed value. Returns, for each constant, its coarsest and finest legal position."""
    limits = [
        limit
        for layer in network.layers
        for limit in limits_of(
            layer.node.name or "", layer.op, list(map(ties.leader, layer.inputs)), ties.leader(layer.output)
        )
    ]
    constants = [value for layer in network.layers for value in layer.constants]
    pinned: dict[Hashable, int] = {
        value: position for value in constants if (position := position_of(value)) is not None
    }
    solver = Solver(limits, pinned | {value: ties.pinned[value] for value in ties.leaders if value in ties.pinned})
    biases = {layer.inputs[2] for layer in network.layers if layer.is_convolution}
    for value in ties.leaders:
        solver.cap(value, wanted[value])
    for layer in network.layers:
        for value in layer.constants:
            solver.cap(value, wanted[value] if value in wanted else _constant_position(layer, value))
    for value in (*ties.leaders, *constants):
        if value not in biases:
            solver.fix(value)
    for value in network.values:
        set_position(value, solver.fix(ties.leader(value)))
    for layer in network.layers:
        if layer.is_convolution and (weights := layer.inputs[1]) in wanted:
            _soften_gate(layer, solver.fix(weights) - wanted[weights])
    return {value: solver.interval(value) for value in constants}


def _soften_gate(layer: DpuLayer, excess: int) -> None:
    """Logits too huge for a hard sigmoid's shifts are scaled down: unlike clipped weights, that keeps their signs."""
    if excess > 0 and isinstance(dpu_op(only_reader(layer.output)), ops.HardSigmoid):
        set_scales(layer.output, scales_of(layer.output) * 2.0**-excess)


def _constant_position(layer: DpuLayer, constant: ir.Value) -> int:
    array = real_constant(constant)
    if layer.is_convolution and constant is layer.inputs[2]:
        array = array * scales_of(layer.output)
    return finest_position_of(array)
