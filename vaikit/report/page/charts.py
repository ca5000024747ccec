"""Works out the geometry of the charts, which are plain SVG so that they need no script."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vaikit.records import LayerError, ProgramCost, Span
from vaikit.report.page.facts import Facts

ENGINES = ("load", "conv", "misc", "save")
# Every chart is drawn in these units, and stretched to fit.
WIDTH, HEIGHT = 500, 100
LANE_PITCH = 115
_MOST_TICKS = 6
_HIGHEST_DB = 80


@dataclass(frozen=True)
class Tick:
    share: float
    """The tick stands this far along its axis."""
    value: float


@dataclass(frozen=True)
class Lane:
    engine: str
    busy_share: float
    path: str


@dataclass(frozen=True)
class Stretch:
    """In these columns of the timeline, the engines work mostly for one node, or for one subgraph."""

    start: int
    width: int
    name: str


@dataclass(frozen=True)
class Timeline:
    """The timeline shows one call of each DPU subgraph, end to end."""

    lanes: list[Lane]
    nodes: list[Stretch]
    subgraphs: list[Stretch]
    ticks: list[Tick]
    """Their values are milliseconds."""


def timeline(facts: Facts) -> Timeline:
    programs = facts.report.programs
    starts = [0, *itertools.accumulate(program.cycles for program in programs)]
    total = starts[-1] or 1
    edges = np.linspace(0, total, WIDTH + 1)
    lanes = []
    for engine in ENGINES:
        spans = [(start, span) for start, _, span in _spans(programs, starts, engine)]
        busy = np.diff(_busy_before(edges, spans)) / (total / WIDTH)
        lanes.append(Lane(engine, sum(span.busy for _, span in spans) / total, _skyline(busy)))
    middles = (edges[:-1] + edges[1:]) / 2
    running = [programs[index].subgraph for index in np.searchsorted(starts[1:-1], middles, "right")]
    nodes = _stretches(_nodes_at(middles, programs, starts))
    return Timeline(lanes, nodes, _stretches(running), _ticks(0, facts.milliseconds(total)))


def _spans(programs: Sequence[ProgramCost], starts: list[int], engine: str) -> Iterator[tuple[int, ProgramCost, Span]]:
    for start, program in zip(starts, programs, strict=False):
        for span in program.timeline.get(engine, ()):
            yield start, program, span


def _busy_before(moments: np.ndarray, spans: Sequence[tuple[int, Span]]) -> np.ndarray:
    times, sums = [0], [0]
    for offset, span in spans:
        times += [offset + span.start, offset + span.end]
        sums += [sums[-1], sums[-1] + span.busy]
    return np.interp(moments, times, sums)


def _skyline(shares: np.ndarray) -> str:
    tops = HEIGHT - np.ceil(shares.clip(0, 1) * HEIGHT - 1e-6).astype(int)
    return f"M0 {HEIGHT}" + "".join(f"V{top}h{len(list(run))}" for top, run in itertools.groupby(tops)) + f"V{HEIGHT}z"


def _nodes_at(moments: np.ndarray, programs: Sequence[ProgramCost], starts: list[int]) -> list[str]:
    """Returns the node that is computed at each moment, or else the one whose transfer is waited for."""
    names = [""] * len(moments)
    for engine in ("save", "load", "misc", "conv"):
        for offset, program, span in _spans(programs, starts, engine):
            if span.step is not None:
                first, last = np.searchsorted(moments, [offset + span.start, offset + span.end])
                names[first:last] = [program.steps[span.step].node] * (last - first)
    return names


def _stretches(names: Sequence[str]) -> list[Stretch]:
    stretches, start = [], 0
    for name, run in itertools.groupby(names):
        width = len(list(run))
        if name:
            stretches.append(Stretch(start, width, name))
        start += width
    return stretches


def _round_step(extent: float) -> float:
    power = 10 ** math.floor(math.log10(extent / _MOST_TICKS))
    return next(factor * power for factor in (1, 2, 5, 10) if extent / (factor * power) <= _MOST_TICKS)


def _ticks(low: float, high: float) -> list[Tick]:
    step = _round_step(high - low)
    values = (index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1))
    return [Tick((value - low) / (high - low), value) for value in values]


@dataclass(frozen=True)
class ErrorPoint:
    layer: LayerError
    x: float
    own_y: float
    total_y: float


@dataclass(frozen=True)
class ErrorChart:
    """The chart shows each layer's SQNR, in the order in which the layers run."""

    points: list[ErrorPoint]
    column_width: float
    ticks: list[Tick]
    """Their values are decibels."""


def error_chart(facts: Facts) -> ErrorChart:
    order = {node.name: index for index, node in enumerate(facts.all_nodes)}
    layers = sorted(facts.errors.values(), key=lambda layer: order.get(layer.node, -1))
    levels = np.nan_to_num([(layer.own_sqnr_db, layer.sqnr_db) for layer in layers]).clip(-_HIGHEST_DB, _HIGHEST_DB)
    low, high = min(0, math.floor(levels.min() / 10) * 10), max(10, math.floor(levels.max() / 10) * 10 + 10)
    heights = (HEIGHT * (high - levels) / (high - low)).round(1).tolist()
    width = WIDTH / len(layers)
    points = [ErrorPoint(layer, round((index + 0.5) * width, 2), *heights[index]) for index, layer in enumerate(layers)]
    return ErrorChart(points, width, _ticks(low, high))
