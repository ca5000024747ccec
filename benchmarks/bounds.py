"""Gives the cycles that no schedule of a graph can go below, by the cost model. Start-ups and idle lanes are free."""

import math
from itertools import accumulate

import numpy as np

from vaikit.arch import Target
from vaikit.codegen.lowering.operators import lower_operators
from vaikit.codegen.lowering.ordering import depth_first
from vaikit.codegen.lowering.subsampling import drop_unread_pixels
from vaikit.codegen.operations import EngineOp, Kind, producers_of
from vaikit.ir.dpu_graph import INPUT_REGION, OUTPUT_REGION, DpuGraph

PORTS = 2


def lower_bound(graph: DpuGraph, target: Target) -> float:
    ops = drop_unread_pixels(depth_first(lower_operators(graph, target)[0]))
    lanes = target.channel_parallel
    bandwidth = min(PORTS * lanes, target.costs.dpu.ddr_bytes_per_cycle)
    done = np.cumsum([_work(op, target) for op in ops], axis=0)
    computing = np.maximum(done[:, :2].max(axis=1), done.sum(axis=1) / 2)
    saved = sum(math.prod(view.shape) for op in ops for view in op.writes if view.buffer.region == OUTPUT_REGION)
    # Weights that are needed after an operation can be fetched before its end only as far as the banks hold them.
    banks = target.bank_count * target.bank_depth * lanes
    fetched = list(accumulate(_weight_bytes(op) for op in ops))
    prefetching = (computing[cut] + (fetched[-1] - fetched[cut] - banks) / bandwidth for cut in _bottlenecks(ops))
    return float(max(computing[-1], _bytes_first_loaded(ops) / bandwidth, saved / (PORTS * lanes), *prefetching))


def _work(op: EngineOp, target: Target) -> tuple[float, float, float]:
    """Returns the cycles that need the conv engine, those that need the misc engine, and those that either can take."""
    lines, write = math.prod(op.output.shape) / target.channel_parallel, target.costs.dpu.write_cycles
    if op.kind == Kind.CONV:
        reads = op.window.taps * op.inputs[0].channels
        return lines * max(reads / target.channel_parallel / target.pixel_parallel, write), 0, 0
    if op.parameters:
        return 0, 0, lines * max(op.window.taps / target.pixel_parallel, write)
    if op.kind == Kind.ELEW:
        # A copy might be avoided altogether, and a sum can be a convolution.
        passing = lines * write * (len(op.inputs) == 2)
        return (0, passing, 0) if op.arithmetic["elew_type"] else (0, 0, passing)
    # Overlapping windows might share their reads.
    reads = min(op.window.taps, op.inputs[0].pixels / op.output.pixels)
    return 0, lines * max(reads / target.alu_parallel, write), 0


def _weight_bytes(op: EngineOp) -> int:
    return op.parameters.weights.size if op.parameters and not op.computed_weights else 0


def _bytes_first_loaded(ops: list[EngineOp]) -> int:
    weights = {op.parameters: _weight_bytes(op) for op in ops}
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
