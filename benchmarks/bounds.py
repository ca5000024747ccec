"""Gives the cycles that no schedule of a graph can go below, by the cost model. Start-ups and idle lanes are free."""

import math
from itertools import accumulate

from vaikit.arch import Target
from vaikit.codegen.lowering.operators import lower_operators
from vaikit.codegen.lowering.ordering import depth_first
from vaikit.codegen.lowering.subsampling import drop_unread_pixels
from vaikit.codegen.operations import EngineOp, Kind, producers_of
from vaikit.ir.dpu_graph import INPUT_REGION, OUTPUT_REGION, DpuGraph


def lower_bound(graph: DpuGraph, target: Target) -> float:
    ops = drop_unread_pixels(depth_first(lower_operators(graph, target)[0]))
    lanes = target.channel_parallel
    work = list(accumulate((_work(op, lanes) for op in ops), lambda a, b: (a[0] + b[0], a[1] + b[1], a[2] + b[2])))
    computing = [_compute_cycles(*done, target) for done in work]
    loaded = _bytes_first_loaded(ops)
    saved = sum(math.prod(view.shape) for op in ops for view in op.writes if view.buffer.region == OUTPUT_REGION)
    # Weights that are needed after an operation can be fetched before its end only as far as the banks hold them.
    banks = target.bank_count * target.bank_depth * lanes
    weights = [op.parameters.weights.size if op.parameters else 0 for op in ops]
    fetched = list(accumulate(weights))
    prefetching = (computing[cut] + (fetched[-1] - fetched[cut] - banks) / lanes for cut in _bottlenecks(ops))
    return max(computing[-1], loaded / lanes, saved / lanes, *prefetching)


def _work(op: EngineOp, lanes: int) -> tuple[float, float, float]:
    """Row-cycles for the conv engine, for the misc engine, and for either."""
    lines = math.prod(op.output.shape) / lanes
    if op.kind == Kind.CONV:
        return lines * op.window.taps * op.inputs[0].channels / lanes, 0, 0
    if op.parameters:
        return 0, 0, lines * op.window.taps
    if op.kind == Kind.ELEW:
        return 0, 2 * lines * (len(op.inputs) == 2), 0
    return 0, lines * min(op.window.taps, math.prod(op.inputs[0].shape[:2]) / op.output.pixels), 0


def _compute_cycles(conv: float, misc: float, either: float, target: Target) -> float:
    rows = target.pixel_parallel, target.alu_parallel
    return max(conv / rows[0], misc / rows[1], (conv + misc + either) / sum(rows))


def _bytes_first_loaded(ops: list[EngineOp]) -> int:
    weights = {op.parameters: op.parameters.weights.size for op in ops if op.parameters}
    inputs = {}
    for view in (view for op in ops for view in op.reads if view.buffer.region == INPUT_REGION):
        inputs[view.buffer] = max(inputs.get(view.buffer, 0), math.prod(view.shape))
    return sum(weights.values()) + sum(inputs.values())


def _bottlenecks(ops: list[EngineOp]) -> list[int]:
    """Operations that every earlier one leads to, and every later one follows from."""
    index = {op: place for place, op in enumerate(ops)}
    producers = producers_of(ops)
    earliest = [min((index[source] for group in producers[op] for source in group), default=-1) for op in ops]
    first_output = min(index[op] for op in ops if op.output.buffer.region == OUTPUT_REGION)
    return [cut for cut in range(first_output) if min(earliest[cut + 1 :]) >= cut]
