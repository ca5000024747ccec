"""Computes only the pixels that are read: a stride is pushed up into the operations before it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from vaikit.codegen.operations import EngineOp, KernelWindow
from vaikit.codegen.views import Buffer, ImageView
from vaikit.constraints.hardware import MAX_CONV_STRIDE
from vaikit.ir.dpu_graph import WORKSPACE_REGION


def drop_unread_pixels(ops: Sequence[EngineOp]) -> list[EngineOp]:
    writers = Counter(op.output.buffer for op in ops)
    read_as: dict[Buffer, set[ImageView]] = defaultdict(set)
    moved: dict[ImageView, ImageView] = {}
    narrowed = []
    for op in reversed(ops):
        buffer = op.output.buffer
        if buffer.region == WORKSPACE_REGION and writers[buffer] == 1 and len(read_as[buffer]) == 1:
            (wanted,) = read_as[buffer]
            if smaller := _computing_only(op, wanted):
                op = smaller
                moved[wanted] = op.output
        for view in op.reads:
            read_as[view.buffer].add(view)
        narrowed.append(op)
    return [
        replace(
            op,
            inputs=tuple(moved.get(view, view) for view in op.inputs),
            computed_weights=op.computed_weights and moved.get(op.computed_weights, op.computed_weights),
        )
        for op in reversed(narrowed)
    ]


def _computing_only(op: EngineOp, wanted: ImageView) -> EngineOp | None:
    grid = _grid(wanted)
    if grid is None or op.mirrors or op.output != wanted.buffer.view or wanted.pixels == op.output.pixels:
        return None
    window = op.window
    inputs, strides, pads = op.inputs, [1, 1], [0, 0]
    for axis, kept in enumerate(grid):
        if window.kernel[axis] == 1:
            inputs = tuple(view.along(axis, kept) for view in inputs)
        else:
            strides[axis] = window.strides[axis] * kept.step
            pads[axis] = -window.reach(axis, kept).start
    if max(strides) > MAX_CONV_STRIDE:
        return None
    window = KernelWindow(window.kernel, (strides[0], strides[1]), *pads)
    return replace(op, inputs=inputs, output=Buffer(wanted.shape).view, window=window)


def _grid(view: ImageView) -> tuple[range, range] | None:
    """Returns the rows and columns of its buffer that a view has, if it is such a part, with every channel."""
    rows, columns, channels = view.buffer.shape
    top, left = divmod(view.offset // channels, columns)
    down, across = view.row_stride // (columns * channels) or 1, view.column_stride // channels or 1
    grid = range(top, rows, down)[: view.rows], range(left, columns, across)[: view.columns]
    return grid if view.buffer.view.part(*grid) == view else None
