"""Computes only the pixels that are read: a stride is pushed up into the layers before it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from vaikit.codegen.layers import Layer, Window
from vaikit.codegen.views import Buffer, View
from vaikit.constraints.hardware import MAX_CONV_STRIDE
from vaikit.ir.dpu_graph import WORKSPACE_REGION


def drop_unread_pixels(layers: Sequence[Layer]) -> list[Layer]:
    writers = Counter(layer.output.buffer for layer in layers)
    read_as: dict[Buffer, set[View]] = defaultdict(set)
    moved: dict[View, View] = {}
    narrowed = []
    for layer in reversed(layers):
        buffer = layer.output.buffer
        if buffer.region == WORKSPACE_REGION and writers[buffer] == 1 and len(read_as[buffer]) == 1:
            (wanted,) = read_as[buffer]
            if smaller := _computing_only(layer, wanted):
                layer = smaller
                moved[wanted] = layer.output
        for view in layer.reads:
            read_as[view.buffer].add(view)
        narrowed.append(layer)
    return [
        replace(
            layer,
            inputs=tuple(moved.get(view, view) for view in layer.inputs),
            gate=layer.gate and moved.get(layer.gate, layer.gate),
        )
        for layer in reversed(narrowed)
    ]


def _computing_only(layer: Layer, wanted: View) -> Layer | None:
    grid = _grid(wanted)
    if grid is None or layer.mirrors or layer.output != wanted.buffer.view or wanted.pixels == layer.output.pixels:
        return None
    window = layer.window
    inputs, strides, pads = layer.inputs, [1, 1], [0, 0]
    for axis, kept in enumerate(grid):
        if window.kernel[axis] == 1:
            inputs = tuple(view.along(axis, kept) for view in inputs)
        else:
            strides[axis] = window.strides[axis] * kept.step
            pads[axis] = -window.reach(axis, kept).start
    if max(strides) > MAX_CONV_STRIDE:
        return None
    window = Window(window.kernel, (strides[0], strides[1]), *pads)
    return replace(layer, inputs=inputs, output=Buffer(wanted.shape).view, window=window)


def _grid(view: View) -> tuple[range, range] | None:
    """The rows and columns of its buffer that a view has, if it is such a part, with every channel."""
    rows, columns, channels = view.buffer.shape
    top, left = divmod(view.offset // channels, columns)
    down, across = view.row_stride // (columns * channels) or 1, view.column_stride // channels or 1
    grid = range(top, rows, down)[: view.rows], range(left, columns, across)[: view.columns]
    return grid if view.buffer.view.part(*grid) == view else None
