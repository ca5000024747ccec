"""Lays sequences and badly shaped maps across all of the engines' rows, and thin pixels side by side in a line.

Layers that work pixel by pixel do not care where a pixel lies. Those that feed each other are re-laid together, so
that they can still pass their results on in the banks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from vaikit.arch import Target
from vaikit.codegen.geometry import MAX_LENGTH, compute_cycles, groups, transfer_cycles
from vaikit.codegen.layers import POINT, Kind, Layer, Parameters, Reading, Window, producers_of, readers_of
from vaikit.codegen.views import View, ceil_div
from vaikit.constraints.hardware import MAX_CHANNEL_GROUPS
from vaikit.isa import AluMode

# A row of this many lines is long enough to hide an instruction's start-up, and leaves the banks room for several.
_ROW_LINES = 384
_WORTHWHILE = 0.85
_MAX_POOL_PADDING = -128


def fold_sequences(layers: Sequence[Layer], target: Target) -> list[Layer]:
    producers = producers_of(layers)
    readers = readers_of(producers)
    folded: dict[Layer, Layer] = {}
    for family in _families(layers, producers):
        natural = {layer: layer for layer in family}
        cheapest = _WORTHWHILE * _cost(natural, folded, producers, readers, target)
        for layout in _layouts(family, target):
            if (cost := _cost(layout, folded, producers, readers, target)) < cheapest:
                cheapest = cost
                folded |= layout
    return [folded.get(layer, layer) for layer in layers]


def _is_foldable(layer: Layer) -> bool:
    if any(view.pixel_stride is None for view in (*layer.inputs, *layer.writes)) or layer.output.pixels == 1:
        return False
    return layer.is_pointwise or _sequence_axis(layer) is not None


def _sequence_axis(layer: Layer) -> int | None:
    """The only axis along which a layer's input and output extend, if there is just one."""
    for axis in (0, 1):
        if layer.inputs[0].shape[1 - axis] == layer.output.shape[1 - axis] == layer.window.kernel[1 - axis] == 1:
            return axis
    return None


def _families(layers: Sequence[Layer], producers: dict[Layer, list[list[Layer]]]) -> list[list[Layer]]:
    family_of: dict[Layer, list[Layer]] = {}
    for layer in filter(_is_foldable, layers):
        family_of[layer] = [layer]
        sources = (source for group in producers[layer][: len(layer.inputs)] for source in group)
        for source in sources if layer.is_pointwise else ():
            if source not in family_of or source.output.pixels != layer.output.pixels:
                continue
            smaller, larger = sorted((family_of[layer], family_of[source]), key=len)
            if smaller is not larger:
                larger += smaller
                family_of.update(dict.fromkeys(smaller, larger))
    return list({id(family): family for family in family_of.values()}.values())


def _layouts(family: list[Layer], target: Target) -> Iterator[dict[Layer, Layer]]:
    pixels = family[0].output.pixels
    views = [view for layer in family for view in (*layer.inputs, *layer.writes)]
    widest = max(views, key=lambda view: view.channels)
    can_pack = all(view.pixel_stride == view.channels for view in views) and all(
        layer.is_pointwise and not layer.gate for layer in family
    )
    thin = can_pack and any(view.channels % target.channel_parallel for view in views)
    for packed in range(1, target.channel_parallel + 1 if thin else 2):
        lines = groups(widest._replace(channels=widest.channels * packed), target)
        if packed > 1 and (pixels % packed or lines > MAX_CHANNEL_GROUPS // 8):
            continue
        count = pixels // packed
        stride = max(math.prod(layer.window.strides) for layer in family)
        longest = min(max(_ROW_LINES // (lines * stride), target.channel_parallel // stride, 1), MAX_LENGTH)
        columns = ceil_div(count, target.pixel_parallel * ceil_div(count, target.pixel_parallel * longest))
        yield {layer: _folded(_packed(layer, packed), columns) for layer in family}


def _packed(layer: Layer, count: int) -> Layer:
    """Takes `count` pixels as one."""
    if count == 1:
        return layer

    def packed(view: View) -> View:
        channels = view.channels * count
        return View(view.buffer, view.offset, view.pixels // count, 1, channels, channels, 0).canonical()

    parameters = layer.parameters
    if parameters and layer.kind == Kind.CONV:
        blocks = np.kron(np.eye(count, dtype=np.int8), parameters.weights[:, 0, 0])
        parameters = Parameters(blocks[:, None, None], np.tile(parameters.bias, count))
    elif parameters:
        parameters = Parameters(np.tile(parameters.weights, count), np.tile(parameters.bias, count))
    inputs, mirrors = tuple(map(packed, layer.inputs)), tuple(map(packed, layer.mirrors))
    return replace(layer, inputs=inputs, output=packed(layer.output), mirrors=mirrors, parameters=parameters)


def _folded(layer: Layer, columns: int) -> Layer:
    rows = ceil_div(layer.output.pixels, columns)
    output, *mirrors = (_across_rows(view, rows, range(columns), columns) for view in layer.writes)
    axis = None if layer.is_pointwise else _sequence_axis(layer)
    if axis is None:
        inputs = tuple(_across_rows(view, rows, range(columns), columns) for view in layer.inputs)
        return replace(layer, inputs=inputs, output=output, mirrors=tuple(mirrors), window=POINT)
    # Each row is loaded with the neighbours that its windows need, so only the sequence's two ends are padding.
    kernel, stride = layer.window.kernel[axis], layer.window.strides[axis]
    source = _across_rows(layer.inputs[0], rows, layer.window.reach(axis, range(columns)), columns * stride)
    reach = layer.window.reach(axis, range(layer.output.pixels))
    if reach.start < 0 or reach.stop > layer.inputs[0].pixels:
        is_max_pool = layer.arithmetic.get("exec_mode") == AluMode.MAX_POOL
        source = source._replace(fill=_MAX_POOL_PADDING if is_max_pool else 0)
    parameters = layer.parameters
    if parameters and axis == 0:
        parameters = parameters.swapped()
    window = Window((1, kernel), (1, stride))
    return replace(layer, inputs=(source,), output=output, mirrors=tuple(mirrors), window=window, parameters=parameters)


def _across_rows(view: View, rows: int, first_row: range, row_step: int) -> View:
    """A view whose row 0 has the pixels `first_row` of a sequence, and whose later rows each start `row_step` on."""
    stride = view.pixel_stride or view.channels
    bounds = None
    if first_row.start < 0 or first_row.stop + (rows - 1) * row_step > view.pixels:
        # Bounds on whole pixels of the buffer are the same for all of its channels.
        inset = view.offset % stride if view.offset % stride + view.channels <= stride else 0
        bounds = (view.offset - inset, view.offset - inset + view.pixels * stride)
    offset = view.offset + first_row.start * stride
    return View(view.buffer, offset, rows, len(first_row), view.channels, row_step * stride, stride, bounds).canonical()


def _cost(
    layout: dict[Layer, Layer],
    folded: dict[Layer, Layer],
    producers: dict[Layer, list[list[Layer]]],
    readers: dict[Layer, list[Reading]],
    target: Target,
) -> int:
    """Compute, and the traffic of whatever cannot be handed over in the banks. `folded` has the choices so far."""
    cycles = 0
    for layer, laid in layout.items():
        moved = laid is not layer
        cycles += compute_cycles(laid, target)
        cycles += laid.parameters.weights.size // target.channel_parallel if laid.parameters else 0
        for view, sources in zip(laid.inputs, producers[layer], strict=False):
            others = [source for source in sources if source not in layout]
            if not sources or (others and (moved or any(source in folded for source in others))):
                cycles += transfer_cycles(view, target)
                cycles += sum(transfer_cycles(source.output, target) for source in others if source not in folded)
            elif moved and not layer.is_pointwise:
                cycles += transfer_cycles(view, target)
        outside = [reader for reader, _ in readers[layer] if reader not in layout]
        if not readers[layer] or (moved and outside):
            cycles += transfer_cycles(laid.output, target) * (1 + any(not _is_foldable(reader) for reader in outside))
    return cycles
