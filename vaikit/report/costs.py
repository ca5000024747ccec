"""Finds where a DPU program's time and memory go, by the cost model."""

from collections.abc import Sequence

import numpy as np

from vaikit.arch import Target
from vaikit.ir.dpu_graph import DpuGraph
from vaikit.isa import Engine, decode_listing, estimate
from vaikit.records import ProgramCost, Span, StepCost
from vaikit.xmodel import DpuProgram, RegionKind

# A timeline is drawn about this many pixels wide, so finer detail is merged.
_TIMELINE_SPANS = 600
_MEMORY_KINDS = {
    RegionKind.CONST: "constants",
    RegionKind.WORKSPACE: "workspace",
    RegionKind.INTERFACE: "inputs and outputs",
}


def program_cost(
    program: DpuProgram, graph: DpuGraph, step_of_instruction: Sequence[int] | None, calls: int, target: Target
) -> ProgramCost:
    listing = decode_listing(program.code)
    timing = estimate(listing, target)
    starts, ends = np.array(timing.starts), np.array(timing.ends)
    # The steps of a circuit count as the one node that they stand for, whose last step has its name.
    node_of_step = np.cumsum([0, *(step.name == step.node for step in graph.steps)][:-1])
    owners = None if step_of_instruction is None else node_of_step.take(step_of_instruction, mode="clip")
    by_engine = {engine: np.flatnonzero(listing.engines == engine) for engine in Engine}
    for own in by_engine.values():
        # Two transfers can be under way at once. The time that they share counts for the earlier one.
        starts[own[1:]] = np.maximum(starts[own[1:]], ends[own[:-1]])
    memory = {"code": len(program.code)} | {
        title: sum(region.size for region in program.regions.values() if region.kind == kind)
        for kind, title in _MEMORY_KINDS.items()
    }
    return ProgramCost(
        subgraph=graph.name,
        calls=calls,
        cycles=timing.cycles,
        ddr_bytes=timing.ddr_bytes,
        instructions=listing.count,
        memory_bytes=memory,
        busy_cycles={engine.name.lower(): cycles for engine, cycles in timing.busy.items()},
        timeline={
            engine.name.lower(): _spans(own, starts, ends, owners, timing.cycles) for engine, own in by_engine.items()
        },
        steps=() if owners is None else _step_costs(graph, by_engine, starts, ends, owners),
    )


def _spans(
    own: np.ndarray, starts: np.ndarray, ends: np.ndarray, owners: np.ndarray | None, cycles: int
) -> tuple[Span, ...]:
    """Returns one engine's instructions, and merges those that start in the same sliver of time."""
    if not len(own):
        return ()
    slivers = starts[own] * _TIMELINE_SPANS // cycles
    spans = []
    for group in np.split(own, np.flatnonzero(np.diff(slivers)) + 1):
        durations = ends[group] - starts[group]
        step = None if owners is None else int(np.bincount(owners[group], durations).argmax())
        spans.append(Span(int(starts[group[0]]), int(ends[group[-1]]), int(durations.sum()), step))
    return tuple(spans)


def _step_costs(
    graph: DpuGraph, by_engine: dict[Engine, np.ndarray], starts: np.ndarray, ends: np.ndarray, owners: np.ndarray
) -> tuple[StepCost, ...]:
    steps = [step for step in graph.steps if step.name == step.node]
    count = len(steps)
    busy = {engine: np.bincount(owners[own], (ends - starts)[own], count) for engine, own in by_engine.items()}
    elapsed = _elapsed_shares(by_engine, starts, ends, owners, count)
    own_time = _own_cycles(starts, ends, owners, count)
    return tuple(
        StepCost(
            node=step.name,
            op=type(step.op).__name__,
            layers=step.layers,
            macs=step.macs,
            cycles=int(elapsed[index]),
            busy_cycles=int(own_time[index]),
            compute_cycles=int(max(busy[Engine.CONV][index], busy[Engine.MISC][index])),
            memory_cycles=int(max(busy[Engine.LOAD][index], busy[Engine.SAVE][index])),
        )
        for index, step in enumerate(steps)
    )


def _own_cycles(starts: np.ndarray, ends: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """Returns for each step the cycles in which at least one engine works for it."""
    # Each step's intervals move to a stretch of time of their own, so that one sweep finds every union.
    offsets = owners * (int(ends.max()) + 1)
    order = np.argsort(starts + offsets)
    first, reached = (starts + offsets)[order], np.maximum.accumulate((ends + offsets)[order])
    return np.bincount(owners[order], reached - np.maximum(first, np.append(0, reached[:-1])), count)


def _elapsed_shares(
    by_engine: dict[Engine, np.ndarray], starts: np.ndarray, ends: np.ndarray, owners: np.ndarray, count: int
) -> np.ndarray:
    """Each cycle goes to one step: the one computing then, or else the one whose transfer is waited for."""
    edges = np.unique(np.concatenate([starts, ends]))
    moments, unclaimed = edges[:-1], np.diff(edges)
    shares = np.zeros(count)
    for engine in (Engine.CONV, Engine.MISC, Engine.LOAD, Engine.SAVE):
        own = by_engine[engine]
        if len(own):
            latest = own[np.maximum(np.searchsorted(starts[own], moments, "right") - 1, 0)]
            claimed = unclaimed * ((starts[latest] <= moments) & (moments < ends[latest]))
            shares += np.bincount(owners[latest], claimed, count)
            unclaimed = unclaimed - claimed
    return shares
