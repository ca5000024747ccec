"""Keeps the weight and bias banks filled."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from vaikit.arch import Target
from vaikit.codegen.geometry import groups, weight_lines
from vaikit.codegen.operations import EngineOp, Kind, Parameters
from vaikit.codegen.scheduling.allocations import Allocation, Ring
from vaikit.codegen.scheduling.ddr import Ddr
from vaikit.codegen.scheduling.tasks import Tasks
from vaikit.codegen.scheduling.transfers import dense_loads
from vaikit.codegen.views import ceil_div
from vaikit.ir.dpu_graph import Address
from vaikit.isa import Engine, Instruction


class Loaded(NamedTuple):
    weights: Allocation | None = None
    bias: Allocation | None = None


class ParameterBanks:
    def __init__(self, tasks: Tasks, ddr: Ddr, target: Target) -> None:
        self._tasks, self._ddr, self._target = tasks, ddr, target
        self._conv_weights = Ring(tasks, target.bank_depth)
        self._alu_weights = Ring(tasks, target.bank_depth)
        self._biases = Ring(tasks, target.bank_depth, wraps=False)

    def load(self, op: EngineOp, chunk: range) -> Loaded:
        """A conv engine's weights are those of the chunk; the ALU's, and biases, are those of the whole operation."""
        target, parameters = self._target, op.parameters
        if gate := op.gate:
            allocation = self._alu_weights.allocate(gate, groups(gate, target))
            if not allocation.written:

                def source() -> Address:
                    base = self._ddr.address(gate.buffer)
                    return Address(base.region, base.offset + gate.offset)

                allocation.earlier += ((0, task) for task in self._ddr.before_loading(gate))
                self._fill(allocation, op, source, target.alu_weight_bank)
            return Loaded(allocation)
        if not parameters:
            return Loaded()
        bias = self._biases.allocate(parameters, groups(op.output, target))
        if not bias.written:
            self._fill(bias, op, self._constant((parameters, "bias"), lambda: parameters.bias), target.bias_bank)
        if op.engine == Engine.CONV:
            weights = self._conv_weights.allocate((parameters, chunk), len(chunk) * weight_lines(op, target))
            if not weights.written:
                self._fill_lanes(weights, op, parameters, chunk)
        else:
            weights = self._alu_weights.allocate(parameters, op.window.taps * groups(op.output, target))
            if not weights.written:
                self._fill(weights, op, self._constant(parameters, lambda: parameters.weights), target.alu_weight_bank)
        return Loaded(weights, bias)

    def _constant(self, contents: Hashable, values: Callable[[], np.ndarray]) -> Callable[[], Address]:
        return partial(self._ddr.constants.address, contents, values)

    def _fill(self, allocation: Allocation, op: EngineOp, source: Callable[[], Address], bank: int) -> None:
        """Loads rows of one byte for each of the operation's channels."""
        pitch, size = groups(op.output, self._target), op.output.channels

        def emit() -> list[Instruction]:
            return dense_loads(source(), allocation.size // pitch, size, bank, allocation.address, pitch, self._target)

        cycles = self._target.costs.dpu.transfer_cycles(allocation.size, 0)
        allocation.written = [self._tasks.add(Engine.LOAD, cycles, allocation.before_writing(), emit, op.step)]

    def _fill_lanes(self, allocation: Allocation, op: EngineOp, parameters: Parameters, chunk: range) -> None:
        target, lanes = self._target, self._target.channel_parallel
        size = op.inputs[0].channels if op.kind == Kind.CONV else lanes
        pitch = ceil_div(size, lanes)

        def emit(channels: range, taps: range) -> list[Instruction]:
            base = self._ddr.constants.address(
                (parameters, channels), lambda: _lane_weights(parameters, channels, lanes)
            )
            source = Address(base.region, base.offset + taps.start * size)
            bank = target.conv_weight_bank + channels.start % lanes
            return dense_loads(source, len(taps), size, bank, allocation.address + taps.start * pitch, pitch, target)

        # Weights that take over half of the bank cannot be fetched whole while the last ones are still in use.
        early = (target.bank_depth - allocation.size) // pitch if 2 * allocation.size > target.bank_depth else 0
        loads = []
        for part in filter(None, (range(early), range(early, allocation.size // pitch))):
            after = self._tasks.join(allocation.before_writing(part.stop * pitch))
            for lane in range(lanes):
                channels = range(chunk.start * lanes + lane, min(chunk.stop * lanes, op.output.channels), lanes)
                if taps := range(part.start, min(part.stop, len(channels) * op.window.taps)):
                    cycles = target.costs.dpu.transfer_cycles(len(taps) * pitch, 0) // 2
                    loads.append(self._tasks.add(Engine.LOAD, cycles, after, partial(emit, channels, taps), op.step))
        allocation.written = self._tasks.join(loads)


def _lane_weights(parameters: Parameters, channels: range, lanes: int) -> np.ndarray:
    """Returns what one lane's bank holds for the output channels that it computes."""
    which = slice(channels.start, channels.stop, channels.step)
    if parameters.weights.ndim == 4:
        return parameters.weights[which]
    diagonal = np.zeros((len(channels), *parameters.weights.shape[:2], lanes), np.int8)
    diagonal[..., channels.start % lanes] = np.moveaxis(parameters.weights[..., which], -1, 0)
    return diagonal
