"""Splits operations until a stripe one pixel wide fits the banks and the fields. Planning cuts the width."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from vaikit.arch import Target
from vaikit.codegen.geometry import clipped, even_pieces, groups, rows_at_once, weight_lines, window_fits
from vaikit.codegen.operations import EngineOp, Kind
from vaikit.codegen.views import ceil_div
from vaikit.constraints.hardware import MAX_CHANNEL_GROUPS, MAX_CONV_KERNEL, MAX_CONV_STRIDE
from vaikit.errors import MachineCodeError
from vaikit.ir.dpu_graph import Step


def split_oversized(ops: Sequence[EngineOp], steps: Sequence[Step], target: Target) -> list[EngineOp]:
    parts: list[EngineOp] = []
    for op in ops:
        try:
            parts += _split(op, target)
        except MachineCodeError as error:
            raise MachineCodeError(f"Cannot generate code for {steps[op.step].name!r}. {error}") from None
    return parts


def _split(op: EngineOp, target: Target) -> Iterator[EngineOp]:
    _require_legal(op, target)
    if cuts := _changes_of_shift(op, target):
        for start, stop in pairwise((0, *cuts, op.output.channels)):
            yield from _split(op.with_channels(range(start, stop)), target)
        return
    count = groups(op.output, target)
    if op.output.rows == 1 and not (rows_at_once(op, target) and window_fits(op, target)):
        op = _in_one_lap(op, target)
    # Half of the ALU's weight bank, so that the next weights can be fetched meanwhile.
    alu_weights = op.window.taps * count if op.kind == Kind.ALU and op.parameters else 0
    too_deep = op.kind != Kind.CONV and (alu_weights > target.bank_depth // 2 or not window_fits(op, target))
    if count > MAX_CHANNEL_GROUPS or (count > 1 and too_deep):
        for half in even_pieces(range(count), 2):
            channels = range(half.start * target.channel_parallel, half.stop * target.channel_parallel)
            yield from _split(op.with_channels(clipped(channels, op.output.channels)), target)
    elif rows_at_once(op, target) and window_fits(op, target):
        yield op
    elif op.output.rows > 1:
        for row in range(op.output.rows):
            top = -op.window.reach(0, range(row, row + 1)).start
            yield from _split(replace(op.writing(range(row, row + 1)), window=op.window._replace(top=top)), target)
    else:
        raise MachineCodeError(f"A window of {op.window.kernel} does not fit the banks of a {target.size}.")


def _changes_of_shift(op: EngineOp, target: Target) -> list[int]:
    """Returns the output channels at which the shifts change, if any lies within the lanes of one instruction.

    That happens where a model was quantized for a DPU of another size.
    """
    if not op.parameters or (shifts := op.parameters.shifts) is None:
        return []
    cuts = np.flatnonzero(np.diff(shifts, axis=0).any(axis=1)) + 1
    return cuts.tolist() if (cuts % target.channel_parallel).any() else []


def _require_legal(op: EngineOp, target: Target) -> None:
    if op.kind == Kind.CONV:
        legal = (
            max(op.window.kernel) <= MAX_CONV_KERNEL
            and max(op.window.strides) <= MAX_CONV_STRIDE
            and groups(op.inputs[0], target) <= MAX_CHANNEL_GROUPS
            and weight_lines(op, target) <= target.bank_depth
        )
    else:
        legal = not op.parameters or op.window.taps <= target.bank_depth
    if not legal:
        raise MachineCodeError(
            f"A convolution with kernel {op.window.kernel}, strides {op.window.strides} and "
            f"{op.inputs[0].channels} input channels is too large for a {target.size}. "
            "Compile from the float model, so that vaikit can split it."
        )


def _in_one_lap(op: EngineOp, target: Target) -> EngineOp:
    """A single output row has no use for its stride, which can instead stack the window's rows in the banks."""
    reach = op.window.reach(0, range(1))
    rows = clipped(reach, op.inputs[0].rows)
    stacked = ceil_div(len(rows), target.pixel_parallel)
    window = op.window._replace(kernel=(len(rows), op.window.kernel[1]), strides=(stacked, op.window.strides[1]), top=0)
    parameters = op.parameters
    if parameters and len(rows) < len(reach):
        parameters = replace(
            parameters, weights=parameters.weights[..., rows.start - reach.start : rows.stop - reach.start, :, :]
        )
    return replace(op, inputs=tuple(view.part(rows) for view in op.inputs), window=window, parameters=parameters)
