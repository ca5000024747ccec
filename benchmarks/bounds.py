"""Cycles that no schedule of a graph's layers can go below, by the yardstick. Start-ups and idle lanes are free."""

import math
from itertools import accumulate

from vaikit.arch import Target
from vaikit.codegen.layers import Kind, Layer, producers_of
from vaikit.codegen.lowering.operators import lower_operators
from vaikit.codegen.lowering.ordering import depth_first
from vaikit.codegen.lowering.subsampling import drop_unread_pixels
from vaikit.ir.dpu_graph import INPUT_REGION, OUTPUT_REGION, DpuGraph


def lower_bound(graph: DpuGraph, target: Target) -> float:
    layers = drop_unread_pixels(depth_first(lower_operators(graph, target)[0]))
    lanes = target.channel_parallel
    work = list(
        accumulate((_work(layer, lanes) for layer in layers), lambda a, b: (a[0] + b[0], a[1] + b[1], a[2] + b[2]))
    )
    computing = [_compute_cycles(*done, target) for done in work]
    loaded = _bytes_first_loaded(layers)
    saved = sum(
        math.prod(view.shape) for layer in layers for view in layer.writes if view.buffer.region == OUTPUT_REGION
    )
    # Weights that are needed after a layer's last pixel can be fetched before it only as far as the banks hold them.
    banks = target.bank_count * target.bank_depth * lanes
    weights = [layer.parameters.weights.size if layer.parameters else 0 for layer in layers]
    fetched = list(accumulate(weights))
    prefetching = (computing[cut] + (fetched[-1] - fetched[cut] - banks) / lanes for cut in _bottlenecks(layers))
    return max(computing[-1], loaded / lanes, saved / lanes, *prefetching)


def _work(layer: Layer, lanes: int) -> tuple[float, float, float]:
    """Row-cycles for the conv engine, for the misc engine, and for either."""
    lines = math.prod(layer.output.shape) / lanes
    if layer.kind == Kind.CONV:
        return lines * layer.window.taps * layer.inputs[0].channels / lanes, 0, 0
    if layer.parameters:
        return 0, 0, lines * layer.window.taps
    if layer.kind == Kind.ELEW:
        return 0, 2 * lines * (len(layer.inputs) == 2), 0
    return 0, lines * min(layer.window.taps, math.prod(layer.inputs[0].shape[:2]) / layer.output.pixels), 0


def _compute_cycles(conv: float, misc: float, either: float, target: Target) -> float:
    rows = target.pixel_parallel, target.alu_parallel
    return max(conv / rows[0], misc / rows[1], (conv + misc + either) / sum(rows))


def _bytes_first_loaded(layers: list[Layer]) -> int:
    weights = {layer.parameters: layer.parameters.weights.size for layer in layers if layer.parameters}
    inputs = {}
    for view in (view for layer in layers for view in layer.reads if view.buffer.region == INPUT_REGION):
        inputs[view.buffer] = max(inputs.get(view.buffer, 0), math.prod(view.shape))
    return sum(weights.values()) + sum(inputs.values())


def _bottlenecks(layers: list[Layer]) -> list[int]:
    """Layers that every earlier one leads to, and every later one follows from."""
    index = {layer: place for place, layer in enumerate(layers)}
    producers = producers_of(layers)
    earliest = [min((index[source] for group in producers[layer] for source in group), default=-1) for layer in layers]
    first_output = min(index[layer] for layer in layers if layer.output.buffer.region == OUTPUT_REGION)
    return [cut for cut in range(first_output) if min(earliest[cut + 1 :]) >= cut]
