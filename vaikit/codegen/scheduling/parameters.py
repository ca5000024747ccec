"""Keeps the weight and bias banks filled."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from vaikit.arch import Target
from vaikit.codegen.geometry import pieces
from vaikit.codegen.operations import EngineOp, Parameters
from vaikit.codegen.scheduling.allocations import Allocation, Ring
from vaikit.codegen.scheduling.ddr import Ddr
from vaikit.codegen.scheduling.tasks import Task, Tasks
from vaikit.codegen.scheduling.transfers import Burst, add_loads, row_loads
from vaikit.codegen.views import ceil_div
from vaikit.ir.dpu_graph import Address
from vaikit.isa import Engine, Instruction

# A task cannot be interrupted, so weights are fetched in tasks of about this many lines, and images can cut in.
_LINES_IN_A_TASK = 1024


class Loaded(NamedTuple):
    weights: Allocation | None = None
    bias: Allocation | None = None


class ParameterBanks:
    def __init__(self, tasks: Tasks, ddr: Ddr, target: Target) -> None:
        self._tasks, self._ddr, self._target = tasks, ddr, target
        self._conv_weights = Ring(tasks, target.bank_depth)
        self._alu_weights = Ring(tasks, target.bank_depth)
        self._biases = Ring(tasks, target.bank_depth - 1, wraps=False)  # The last line is for spacers.

    def load(self, op: EngineOp, chunk: range) -> Loaded:
        """A conv engine's weights are those of the chunk; the ALU's, and biases, are those of the whole operation."""
        target, parameters, computed = self._target, op.parameters, op.computed_weights
        bias = weights = None
        if parameters:
            bias = self._biases.allocate(parameters, op.groups)
            if not bias.written:
                self._fill(bias, op, self._constant((parameters, "bias"), lambda: parameters.bias), target.bias_bank)
        if op.engine == Engine.CONV:
            weights = self._conv_weights.allocate((parameters, computed, chunk), len(chunk) * op.weight_lines)
            if not weights.written:
                self._fill_lanes(weights, op, chunk)
        elif parameters or computed:
            weights = self._alu_weights.allocate(computed or parameters, op.window.taps * op.groups)
            if computed and not weights.written:
                weights.earlier += ((0, task) for task in self._ddr.before_loading(computed))
                self._fill(weights, op, partial(self._ddr.start, computed), target.alu_weight_bank)
            elif parameters and not weights.written:
                self._fill(weights, op, self._constant(parameters, lambda: parameters.weights), target.alu_weight_bank)
        return Loaded(weights, bias)

    def _constant(self, contents: Hashable, values: Callable[[], np.ndarray]) -> Callable[[], Address]:
        return partial(self._ddr.constants.address, contents, values)

    def _fill(self, allocation: Allocation, op: EngineOp, source: Callable[[], Address], bank: int) -> None:
        """Loads rows of one byte for each of the operation's channels."""
        target, size, pitch = self._target, op.output.channels, op.groups
        count = allocation.size // pitch

        def emit() -> list[Instruction]:
            return row_loads(source(), count, size, size, bank, allocation.address, pitch, target)

        burst = Burst(1, allocation.size, 0, count * size)
        allocation.written = [add_loads(self._tasks, burst, allocation.before_writing(), emit, op)]

    def _fill_lanes(self, allocation: Allocation, op: EngineOp, chunk: range) -> None:
        """Loads each lane's bank with the weights of its output channels, a kernel tap to a pixel."""
        target, lanes, computed = self._target, self._target.channel_parallel, op.computed_weights
        pitch = op.read_groups
        size = min(op.inputs[0].channels, pitch * lanes)
        of_lanes = [
            range(chunk.start * lanes + lane, min(chunk.stop * lanes, op.output.channels), lanes)
            for lane in range(min(lanes, op.output.channels - chunk.start * lanes))
        ]

        def emit(some: Sequence[range], part: range) -> list[Instruction]:
            loads = []
            for channels in some:
                base, jump = self._lane_source(op, channels, size)
                count = len(range(part.start, min(part.stop, len(channels) * op.window.taps)))
                source = Address(base.region, base.offset + part.start * jump)
                bank, line = target.conv_weight_bank + channels.start % lanes, allocation.address + part.start * pitch
                loads += row_loads(source, count, size, jump, bank, line, pitch, target)
            return loads

        # Weights that take over half of the bank cannot be fetched whole while the last ones are still in use.
        early = (target.bank_depth - allocation.size) // pitch if 2 * allocation.size > target.bank_depth else 0
        saved = self._ddr.before_loading(computed) if computed else []
        loads: list[Task] = []
        for part in filter(None, (range(early), range(early, allocation.size // pitch))):
            after = self._tasks.join(allocation.before_writing(part.stop * pitch) + saved)
            lines, gaps = len(part) * pitch, len(part) - 1 if computed else 0
            for some in pieces(range(len(of_lanes)), 2 * ceil_div(_LINES_IN_A_TASK, 2 * lines)):
                burst = Burst(len(some), lines, gaps, len(part) * size)
                emitter = partial(emit, of_lanes[some.start : some.stop], part)
                loads.append(add_loads(self._tasks, burst, after, emitter, op))
        allocation.written = self._tasks.join(loads)

    def _lane_source(self, op: EngineOp, channels: range, size: int) -> tuple[Address, int]:
        """Returns where the weights of some output channels start, and the bytes from each tap to the next."""
        if computed := op.computed_weights:
            return self._ddr.start(computed.part(channels)), channels.step * computed.row_stride
        assert op.parameters
        values = partial(_lane_weights, op.parameters, channels, size)
        return self._ddr.constants.address((op.parameters, channels), values), size


def _lane_weights(parameters: Parameters, channels: range, size: int) -> np.ndarray:
    """Returns what one lane's bank holds for the output channels that it computes, with `size` bytes for each tap."""
    which = slice(channels.start, channels.stop, channels.step)
    if parameters.weights.ndim == 4:
        return parameters.weights[which]
    diagonal = np.zeros((len(channels), *parameters.weights.shape[:2], size), np.int8)
    by_channel = np.moveaxis(parameters.weights[..., which], -1, 0)
    diagonal[np.arange(len(channels)), ..., np.array(channels) % size] = by_channel
    return diagonal
