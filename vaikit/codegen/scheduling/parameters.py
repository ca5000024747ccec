"""Keeps the weight and bias banks filled."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from vaikit.arch import Target
from vaikit.codegen.geometry import groups, weight_lines
from vaikit.codegen.layers import Kind, Layer, Parameters
from vaikit.codegen.scheduling.ddr import Ddr
from vaikit.codegen.scheduling.leases import Lease, Ring
from vaikit.codegen.scheduling.tasks import Tasks
from vaikit.codegen.scheduling.transfers import dense_loads
from vaikit.codegen.views import ceil_div
from vaikit.ir.dpu_graph import Address
from vaikit.isa import Engine, Instruction


class Loaded(NamedTuple):
    weights: Lease | None = None
    bias: Lease | None = None


class ParameterBanks:
    def __init__(self, tasks: Tasks, ddr: Ddr, target: Target) -> None:
        self._tasks, self._ddr, self._target = tasks, ddr, target
        self._conv_weights = Ring(tasks, target.bank_depth)
        self._alu_weights = Ring(tasks, target.bank_depth)
        self._biases = Ring(tasks, target.bank_depth, wraps=False)

    def load(self, layer: Layer, chunk: range) -> Loaded:
        """A conv engine's weights are those of the chunk; the ALU's, and biases, are those of the whole layer."""
        target, parameters = self._target, layer.parameters
        if gate := layer.gate:
            lease = self._alu_weights.lease(gate, groups(gate, target))
            if not lease.written:

                def source() -> Address:
                    base = self._ddr.address(gate.buffer)
                    return Address(base.region, base.offset + gate.offset)

                lease.earlier += ((0, task) for task in self._ddr.before_loading(gate))
                self._fill(lease, layer, source, target.alu_weight_bank)
            return Loaded(lease)
        if not parameters:
            return Loaded()
        bias = self._biases.lease(parameters, groups(layer.output, target))
        if not bias.written:
            self._fill(bias, layer, self._constant((parameters, "bias"), lambda: parameters.bias), target.bias_bank)
        if layer.engine == Engine.CONV:
            weights = self._conv_weights.lease((parameters, chunk), len(chunk) * weight_lines(layer, target))
            if not weights.written:
                self._fill_lanes(weights, layer, parameters, chunk)
        else:
            weights = self._alu_weights.lease(parameters, layer.window.taps * groups(layer.output, target))
            if not weights.written:
                self._fill(
                    weights, layer, self._constant(parameters, lambda: parameters.weights), target.alu_weight_bank
                )
        return Loaded(weights, bias)

    def _constant(self, contents: Hashable, values: Callable[[], np.ndarray]) -> Callable[[], Address]:
        return partial(self._ddr.constants.address, contents, values)

    def _fill(self, lease: Lease, layer: Layer, source: Callable[[], Address], bank: int) -> None:
        """Loads rows of one byte for each of the layer's channels."""
        pitch, size = groups(layer.output, self._target), layer.output.channels

        def emit() -> list[Instruction]:
            return dense_loads(source(), lease.size // pitch, size, bank, lease.address, pitch, self._target)

        cycles = self._target.costs.dpu.transfer_cycles(lease.size, 0)
        lease.written = [self._tasks.add(Engine.LOAD, cycles, lease.before_writing(), emit, layer.step)]

    def _fill_lanes(self, lease: Lease, layer: Layer, parameters: Parameters, chunk: range) -> None:
        target, lanes = self._target, self._target.channel_parallel
        size = layer.inputs[0].channels if layer.kind == Kind.CONV else lanes
        pitch = ceil_div(size, lanes)

        def emit(channels: range, taps: range) -> list[Instruction]:
            base = self._ddr.constants.address(
                (parameters, channels), lambda: _lane_weights(parameters, channels, lanes)
            )
            source = Address(base.region, base.offset + taps.start * size)
            bank = target.conv_weight_bank + channels.start % lanes
            return dense_loads(source, len(taps), size, bank, lease.address + taps.start * pitch, pitch, target)

        # Weights that take over half of the bank cannot be fetched whole while the last ones are still in use.
        early = (target.bank_depth - lease.size) // pitch if 2 * lease.size > target.bank_depth else 0
        loads = []
        for part in filter(None, (range(early), range(early, lease.size // pitch))):
            after = self._tasks.join(lease.before_writing(part.stop * pitch))
            for lane in range(lanes):
                channels = range(chunk.start * lanes + lane, min(chunk.stop * lanes, layer.output.channels), lanes)
                if taps := range(part.start, min(part.stop, len(channels) * layer.window.taps)):
                    cycles = target.costs.dpu.transfer_cycles(len(taps) * pitch, 0)
                    loads.append(self._tasks.add(Engine.LOAD, cycles, after, partial(emit, channels, taps), layer.step))
        lease.written = self._tasks.join(loads)


def _lane_weights(parameters: Parameters, channels: range, lanes: int) -> np.ndarray:
    """What one lane's bank holds for the output channels that it computes."""
    which = slice(channels.start, channels.stop, channels.step)
    if parameters.weights.ndim == 4:
        return parameters.weights[which]
    diagonal = np.zeros((len(channels), *parameters.weights.shape[:2], lanes), np.int8)
    diagonal[..., channels.start % lanes] = np.moveaxis(parameters.weights[..., which], -1, 0)
    return diagonal
