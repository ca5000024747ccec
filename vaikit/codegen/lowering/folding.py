"""Lays sequences and badly shaped maps across all of the engines' rows, and thin pixels side by side in a line.

Operations that work pixel by pixel do not care where a pixel lies. Those that feed each other are re-laid together, so
that they can still pass their results on in the banks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from vaikit.arch import Target
from vaikit.codegen.geometry import MAX_LENGTH, transfer_cycles
from vaikit.codegen.operations import POINT, Dataflow, EngineOp, KernelWindow, Kind, Parameters
from vaikit.codegen.views import ImageView, ceil_div
from vaikit.constraints.hardware import MAX_CHANNEL_GROUPS
from vaikit.ir.traversal import components
from vaikit.isa import AluMode

# A row of this many lines is long enough to hide an instruction's start-up, and leaves the banks room for several.
_ROW_LINES = 384
_WORTHWHILE = 0.85
_MAX_POOL_PADDING = -128


def fold_sequences(ops: Sequence[EngineOp], target: Target) -> list[EngineOp]:
    flow = Dataflow(ops)
    folded: dict[EngineOp, EngineOp] = {}
    for family in _families(ops, flow):
        natural = {op: op for op in family}
        cheapest = _WORTHWHILE * _cost(natural, folded, flow, target)
        for folding in _foldings(family, target):
            if (cost := _cost(folding, folded, flow, target)) < cheapest:
                cheapest = cost
                folded |= folding
    return [folded.get(op, op) for op in ops]


def _is_foldable(op: EngineOp) -> bool:
    if any(view.pixel_stride is None for view in (*op.inputs, *op.writes)) or op.output.pixels == 1:
        return False
    return op.is_pointwise or _sequence_axis(op) is not None


def _sequence_axis(op: EngineOp) -> int | None:
    """Returns the only axis along which an operation's input and output extend, if there is just one."""
    for axis in (0, 1):
        if op.inputs[0].shape[1 - axis] == op.output.shape[1 - axis] == op.window.kernel[1 - axis] == 1:
            return axis
    return None


def _families(ops: Sequence[EngineOp], flow: Dataflow) -> list[set[EngineOp]]:
    """Groups the foldable operations, so that a pointwise one lies as those do that feed it."""
    linked: dict[EngineOp, list[EngineOp]] = {op: [] for op in ops if _is_foldable(op)}
    for op in linked:
        for source in chain(*flow.sources[op][: len(op.inputs)]) if op.is_pointwise else ():
            if source in linked and source.output.pixels == op.output.pixels:
                linked[op].append(source)
                linked[source].append(op)
    return components(linked, linked.__getitem__)


def _foldings(family: set[EngineOp], target: Target) -> Iterator[dict[EngineOp, EngineOp]]:
    (pixels,) = {op.output.pixels for op in family}
    views = [view for op in family for view in (*op.inputs, *op.writes)]
    widest = max(view.channels for view in views)
    can_pack = all(view.pixel_stride == view.channels for view in views) and all(
        op.is_pointwise and not op.computed_weights and (not op.parameters or op.parameters.shifts is None)
        for op in family
    )
    thin = can_pack and any(view.channels % target.channel_parallel for view in views)
    for packed in range(1, target.channel_parallel + 1 if thin else 2):
        lines = ceil_div(widest * packed, target.channel_parallel)
        if packed > 1 and (pixels % packed or lines > MAX_CHANNEL_GROUPS // 8):
            continue
        count = pixels // packed
        stride = max(math.prod(op.window.strides) for op in family)
        longest = min(max(_ROW_LINES // (lines * stride), target.channel_parallel // stride, 1), MAX_LENGTH)
        columns = ceil_div(count, target.pixel_parallel * ceil_div(count, target.pixel_parallel * longest))
        yield {op: _folded(_packed(op, packed), columns) for op in family}


def _packed(op: EngineOp, count: int) -> EngineOp:
    """Takes `count` pixels as one."""
    if count == 1:
        return op

    def packed(view: ImageView) -> ImageView:
        channels = view.channels * count
        return ImageView(view.buffer, view.offset, view.pixels // count, 1, channels, channels, 0).canonical()

    parameters = op.parameters
    if parameters and op.kind == Kind.CONV:
        blocks = np.kron(np.eye(count, dtype=np.int8), parameters.weights[:, 0, 0])
        parameters = Parameters(blocks[:, None, None], np.tile(parameters.bias, count))
    elif parameters:
        parameters = Parameters(np.tile(parameters.weights, count), np.tile(parameters.bias, count))
    return replace(op.with_images(packed), parameters=parameters)


def _folded(op: EngineOp, columns: int) -> EngineOp:
    rows = ceil_div(op.output.pixels, columns)
    folded = op.with_images(lambda view: _across_rows(view, rows, range(columns), columns))
    axis = None if op.is_pointwise else _sequence_axis(op)
    if axis is None:
        return replace(folded, window=POINT)
    # Each row is loaded with the neighbours that its windows need, so only the sequence's two ends are padding.
    kernel, stride = op.window.kernel[axis], op.window.strides[axis]
    source = _across_rows(op.inputs[0], rows, op.window.reach(axis, range(columns)), columns * stride)
    reach = op.window.reach(axis, range(op.output.pixels))
    if reach.start < 0 or reach.stop > op.inputs[0].pixels:
        is_max_pool = op.arithmetic.get("exec_mode") == AluMode.MAX_POOL
        source = source._replace(fill=_MAX_POOL_PADDING if is_max_pool else 0)
    parameters = op.parameters
    if parameters and axis == 0:
        parameters = parameters.swapped()
    return replace(folded, inputs=(source,), window=KernelWindow((1, kernel), (1, stride)), parameters=parameters)


def _across_rows(view: ImageView, rows: int, first_row: range, row_step: int) -> ImageView:
    """Returns a view whose row 0 has the pixels `first_row` of a sequence, and each next row starts `row_step` on."""
    stride = view.pixel_stride or view.channels
    bounds = None
    if first_row.start < 0 or first_row.stop + (rows - 1) * row_step > view.pixels:
        # Bounds on whole pixels of the buffer are the same for all of its channels.
        inset = view.offset % stride if view.offset % stride + view.channels <= stride else 0
        bounds = (view.offset - inset, view.offset - inset + view.pixels * stride)
    offset = view.offset + first_row.start * stride
    return ImageView(
        view.buffer, offset, rows, len(first_row), view.channels, row_step * stride, stride, bounds
    ).canonical()


def _cost(folding: dict[EngineOp, EngineOp], folded: dict[EngineOp, EngineOp], flow: Dataflow, target: Target) -> int:
    """Adds up compute, and the traffic of what cannot be handed over in the banks. `folded` has the choices so far."""
    cycles = 0
    for op, laid in folding.items():
        moved = laid is not op
        cycles += laid.cycles
        cycles += laid.parameters.weights.size // target.channel_parallel if laid.parameters else 0
        for view, sources in zip(laid.inputs, flow.sources[op], strict=False):
            others = [source for source in sources if source not in folding]
            if not sources or (others and (moved or any(source in folded for source in others))):
                cycles += transfer_cycles(view, target)
                cycles += sum(transfer_cycles(source.output, target) for source in others if source not in folded)
            elif moved and not op.is_pointwise:
                cycles += transfer_cycles(view, target)
        outside = [reader for reader, _ in flow.readers[op] if reader not in folding]
        if not flow.readers[op] or (moved and outside):
            cycles += transfer_cycles(laid.output, target) * (1 + any(not _is_foldable(reader) for reader in outside))
    return cycles
