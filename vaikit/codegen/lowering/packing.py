"""Fills the conv engine's lanes where a convolution has few input or output channels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from vaikit.codegen.geometry import transfer_cycles
from vaikit.codegen.operations import Dataflow, EngineOp, KernelWindow, Kind, Parameters
from vaikit.codegen.views import ceil_div
from vaikit.constraints.hardware import MAX_CONV_KERNEL, MAX_CONV_STRIDE


def pack_thin_channels(ops: Sequence[EngineOp]) -> list[EngineOp]:
    flow = Dataflow(ops)
    packed = []
    for op in ops:
        candidates = [op]
        if op.kind == Kind.CONV and op.parameters and not op.computed_weights:
            candidates += _with_outputs_side_by_side(op, op.parameters)
            candidates += [option for each in candidates for option in _with_columns_as_channels(each)]
        is_handed = any(source.output.shape[:2] == op.inputs[0].shape[:2] for source in flow.sources[op][0])
        cost = partial(_cost, plain=op, in_banks=(is_handed, bool(flow.readers[op])))
        packed.append(min(candidates, key=cost) if candidates[1:] else op)
    return packed


def _cost(op: EngineOp, plain: EngineOp, in_banks: tuple[bool, bool]) -> int:
    """Computing counts double, since transfers mostly overlap it. `in_banks` is for the plain input and output."""
    cycles = 2 * op.cycles + op.weight_cycles
    for view, own, could_stay in zip((op.inputs[0], op.output), (plain.inputs[0], plain.output), in_banks, strict=True):
        if not could_stay:
            cycles += transfer_cycles(view, op.target)
        elif view != own:
            # Packed pixels do not suit a neighbour in the banks. Of the trip through DDR, one stripe cannot hide.
            trip = transfer_cycles(view, op.target) + transfer_cycles(own, op.target)
            cycles += trip // 2 + 2 * trip // op.stripes
    return cycles


def _with_outputs_side_by_side(op: EngineOp, parameters: Parameters) -> Iterator[EngineOp]:
    """Computes several neighbouring pixels as the channels of one, with a wider kernel."""
    output, window, target = op.output, op.window, op.target
    kernel, stride = window.kernel[1], window.strides[1]
    if output.column_stride != output.channels or output.bounds or op.mirrors or parameters.shifts is not None:
        return
    for count in range(2, min(MAX_CONV_STRIDE // stride, target.channel_parallel // output.channels) + 1):
        width = kernel + (count - 1) * stride
        if output.columns % count or width > MAX_CONV_KERNEL:
            continue
        shifted = [_widened(parameters.weights, index * stride, width) for index in range(count)]
        candidate = replace(
            op,
            output=output.joined(count),
            window=window._replace(kernel=(window.kernel[0], width), strides=(window.strides[0], count * stride)),
            parameters=Parameters(np.concatenate(shifted), np.tile(parameters.bias, count)),
        )
        if candidate.weight_lines <= target.bank_depth // 2:
            yield candidate


def _with_columns_as_channels(op: EngineOp) -> Iterator[EngineOp]:
    source, window, parameters = op.inputs[0], op.window, op.parameters
    kernel, stride, channels, lanes = window.kernel[1], window.strides[1], source.channels, op.target.channel_parallel
    if not parameters or source.column_stride != channels or source.fill is not None or channels >= lanes:
        return
    weights = parameters.weights
    if op.target.channel_augmentation and stride <= kernel and kernel * channels <= 2 * lanes:
        # Channel augmentation: each loaded pixel is one window's row, and masks make the padding.
        reach = window.reach(1, range(op.output.columns))
        is_padded = reach.start < 0 or reach.stop > source.columns
        overlapping = source._replace(
            offset=source.offset + reach.start * channels,
            columns=op.output.columns,
            channels=kernel * channels,
            column_stride=stride * channels,
            row_bounds=(source.offset, source.offset + source.columns * channels) if is_padded else None,
        )
        yield replace(
            op,
            inputs=(overlapping.canonical(),),
            window=KernelWindow((window.kernel[0], 1), (window.strides[0], 1), window.top),
            parameters=replace(parameters, weights=weights.reshape(*weights.shape[:2], 1, -1)),
        )
    if stride > 1 and source.columns % stride == 0 and not source.bounds and window.left >= 0:
        # Without it, the columns of one stride can still make a pixel, since those do not overlap.
        left = ceil_div(window.left, stride)
        lead = left * stride - window.left
        width = ceil_div(lead + kernel, stride)
        if left < width:
            joined = _widened(weights, lead, width * stride).reshape(*weights.shape[:2], width, -1)
            yield replace(
                op,
                inputs=(source.joined(stride),),
                window=KernelWindow((window.kernel[0], width), (window.strides[0], 1), window.top, left),
                parameters=replace(parameters, weights=joined),
            )


def _widened(weights: np.ndarray, before: int, width: int) -> np.ndarray:
    return np.pad(weights, ((0, 0), (0, 0), (before, width - before - weights.shape[2]), (0, 0)))
