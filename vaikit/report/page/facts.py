"""Indexes and sums a Report for the page."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vaikit.records import (
    PlacedNode,
    PlacedSubgraph,
    ProgramCost,
    Report,
    StepCost,
    SubgraphTime,
    with_inner_subgraphs,
)
from vaikit.report.causes import cpu_causes, with_bodies
from vaikit.report.figures import int8_bytes
from vaikit.report.names import short_names

_LONGEST_NAME = 38


@dataclass(frozen=True)
class Part:
    """A part is a subgraph with its costs in one run of the model."""

    subgraph: PlacedSubgraph
    program: ProgramCost | None
    time: SubgraphTime
    host_ms: float | None
    """A CPU subgraph took this long on the host that compiled, if it was timed there."""

    @property
    def on_dpu(self) -> bool:
        return self.subgraph.device == "DPU"

    @property
    def macs(self) -> int:
        return sum(node.macs for node in self.subgraph.nodes)

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(layer for node in self.subgraph.nodes for layer in node.layers))

    @property
    def crossing_bytes(self) -> int:
        return int8_bytes((*self.subgraph.inputs, *self.subgraph.outputs)) if self.on_dpu else 0

    @property
    def total_ms(self) -> float:
        return self.time.own_ms + self.time.calls_ms + self.time.conversions_ms

    @property
    def is_too_small(self) -> bool:
        return self.on_dpu and self.total_ms > self.time.on_cpu_ms


@dataclass(frozen=True)
class RewriteGroup:
    """A group holds all firings of one rule."""

    description: str
    exact: bool
    adds_rounding: bool
    firings: int
    layers: tuple[str, ...]


class Facts:
    """Facts are what the page's sections share. `steps` has each DPU node's cost in one call, and its calls."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.parts = _parts(report)
        self.part_named = {part.subgraph.name: part for part in self.parts}
        self.nodes: list[PlacedNode] = [node for subgraph in report.subgraphs for node in subgraph.nodes]
        self.all_nodes = list(with_bodies(self.nodes))
        self._short_names = short_names(_names(report, self.all_nodes), _LONGEST_NAME)
        self.macs = sum(node.macs for node in self.nodes)
        self.cycles = report.dpu_cycles
        self.causes = cpu_causes(report.subgraphs)
        self.too_small = [part for part in self.parts if part.is_too_small]
        self.rewrites = _rewrite_groups(report)
        self.memory = sum((Counter(program.memory_bytes) for program in report.programs), Counter[str]())
        self.steps = {step.node: (step, program.calls) for program in report.programs for step in program.steps}
        self.errors = {layer.node: layer for layer in report.accuracy.layers} if report.accuracy else {}

    def short(self, name: str) -> str:
        return self._short_names.get(name, name)

    def mac_share(self, macs: int) -> float:
        return macs / (self.macs or 1)

    def time_share(self, ms: float) -> float:
        return ms / (self.report.estimate.total_ms or 1)

    def cycle_share(self, cycles: int) -> float:
        return cycles / (self.cycles or 1)

    def milliseconds(self, cycles: float) -> float:
        return cycles / self.report.target.clock_mhz / 1000

    @property
    def worst_output(self) -> tuple[str, float] | None:
        sqnr_db = self.report.accuracy.telling_sqnr_db if self.report.accuracy else {}
        return min(sqnr_db.items(), key=lambda item: item[1], default=None)

    @property
    def slowest_steps(self) -> list[tuple[StepCost, int]]:
        """Returns every step with the cycles for which it keeps the DPU busy in one run, the longest first."""
        cycles = [(step, step.busy_cycles * calls) for step, calls in self.steps.values()]
        return sorted(cycles, key=lambda pair: -pair[1])

    @property
    def slowest_cpu_parts(self) -> list[Part]:
        on_cpu = [part for part in self.parts if not part.on_dpu]
        return sorted(on_cpu, key=lambda part: (-part.time.own_ms, -part.macs))


def _names(report: Report, nodes: Iterable[PlacedNode]) -> Iterator[str]:
    yield from (tensor.name for tensor in (*report.inputs, *report.outputs))
    yield from (layer for rewrite in report.rewrites for layer in rewrite.layers)
    for node in nodes:
        yield from (node.name, *node.layers, *(tensor.name for tensor in (*node.inputs, *node.outputs)))


def _parts(report: Report) -> list[Part]:
    programs = {program.subgraph: program for program in report.programs}
    measured = {name: seconds * 1000 for name, seconds in (report.cpu_seconds or {}).items()}
    times, no_time = report.estimate.subgraphs, SubgraphTime(0, 0, 0, 0)
    return [
        Part(each, programs.get(each.name), times.get(each.name, no_time), measured.get(each.name))
        for each in with_inner_subgraphs(report.subgraphs)
    ]


def _rewrite_groups(report: Report) -> list[RewriteGroup]:
    """Approximations come first, then rewrites that round again, then the commonest."""
    firings = defaultdict(list)
    for rewrite in report.rewrites:
        firings[rewrite.description, rewrite.exact, rewrite.adds_rounding].append(rewrite)
    groups = [
        RewriteGroup(*kind, len(fired), tuple(dict.fromkeys(layer for each in fired for layer in each.layers)))
        for kind, fired in firings.items()
    ]
    return sorted(groups, key=lambda group: (group.exact, not group.adds_rounding, -group.firings))
