"""Splits operations until a stripe one pixel wide fits the banks and the fields. Planning cuts the width."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from vaikit.codegen.geometry import channels_of, clipped, even_pieces
from vaikit.codegen.operations import EngineOp, Kind
from vaikit.codegen.views import ceil_div
from vaikit.constraints.hardware import MAX_CHANNEL_GROUPS
from vaikit.errors import MachineCodeError


def split_oversized(ops: Sequence[EngineOp]) -> list[EngineOp]:
    return [part for op in ops for part in _split(op)]


def _split(op: EngineOp) -> Iterator[EngineOp]:
    if not op.fits_engine:
        raise MachineCodeError(
            f"Cannot generate code for {op.step.name!r}. A convolution with kernel {op.window.kernel}, strides "
            f"{op.window.strides} and {op.inputs[0].channels} input channels is too large for a {op.target.size}. "
            "Compile from the float model, so that vaikit can split it."
        )
    if cuts := _changes_of_shift(op):
        for start, stop in pairwise((0, *cuts, op.output.channels)):
            yield from _split(op.with_channels(range(start, stop)))
        return
    if op.output.rows == 1 and not op.fits_banks:
        op = _in_one_lap(op)
    # Half of the ALU's weight bank, so that the next weights can be fetched meanwhile.
    alu_weights = op.window.taps * op.groups if op.kind == Kind.ALU and op.parameters else 0
    too_deep = op.kind != Kind.CONV and (alu_weights > op.target.bank_depth // 2 or not op.window_fits)
    if op.groups > MAX_CHANNEL_GROUPS or (op.groups > 1 and too_deep):
        for half in even_pieces(range(op.groups), 2):
            yield from _split(op.with_channels(channels_of(half, op.output, op.target)))
    elif op.fits_banks:
        yield op
    elif op.output.rows > 1:
        for row in range(op.output.rows):
            top = -op.window.reach(0, range(row, row + 1)).start
            yield from _split(replace(op.writing(range(row, row + 1)), window=op.window._replace(top=top)))
    else:
        raise MachineCodeError(
            f"Cannot generate code for {op.step.name!r}. "
            f"A window of {op.window.kernel} does not fit the banks of a {op.target.size}."
        )


def _changes_of_shift(op: EngineOp) -> list[int]:
    """Returns the output channels at which the shifts change, if any lies within the lanes of one instruction.

    That happens where a model was quantized for a DPU of another size.
    """
    if not op.parameters or (shifts := op.parameters.shifts) is None:
        return []
    cuts = np.flatnonzero(np.diff(shifts, axis=0).any(axis=1)) + 1
    return cuts.tolist() if (cuts % op.target.channel_parallel).any() else []


def _in_one_lap(op: EngineOp) -> EngineOp:
    """A single output row has no use for its stride, which can instead stack the window's rows in the banks."""
    reach = op.window.reach(0, range(1))
    rows = clipped(reach, op.inputs[0].rows)
    stacked = ceil_div(len(rows), op.target.pixel_parallel)
    window = op.window._replace(kernel=(len(rows), op.window.kernel[1]), strides=(stacked, op.window.strides[1]), top=0)
    parameters = op.parameters
    if parameters and len(rows) < len(reach):
        kept = slice(rows.start - reach.start, rows.stop - reach.start)
        parameters = replace(parameters, weights=parameters.weights[..., kept, :, :])
    return replace(op, inputs=tuple(view.part(rows) for view in op.inputs), window=window, parameters=parameters)
