"""A Report, indexed and summed for the page."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from vaikit.records import LayerError, PlacedNode, PlacedSubgraph, ProgramCost, Reason, Report, StepCost
from vaikit.report.causes import Cause, cpu_causes
from vaikit.report.figures import int8_bytes

# A board's core does about 2 G MACs a second, so this many in the time of one call.
CALL_WORTH_MACS = 500_000


@dataclass(frozen=True)
class Part:
    """A subgraph with its costs in one run of the model."""

    subgraph: PlacedSubgraph
    program: ProgramCost | None
    milliseconds: float | None
    """Estimated for the DPU, and measured on the compiling host for the CPU."""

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
    def is_too_small(self) -> bool:
        """Pools and sums have no MACs, so each value that a node reads counts as one."""
        work = sum(node.macs or int8_bytes(node.inputs) for node in self.subgraph.nodes)
        return self.on_dpu and work < CALL_WORTH_MACS * self.subgraph.calls


@dataclass(frozen=True)
class RewriteGroup:
    """All firings of one rule."""

    description: str
    exact: bool
    adds_rounding: bool
    firings: int
    layers: tuple[str, ...]


class Facts:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.parts = _parts(report)
        self.nodes: list[PlacedNode] = [node for subgraph in report.subgraphs for node in subgraph.nodes]
        self.node_count = _count_with_bodies(self.nodes)
        self.macs = sum(node.macs for node in self.nodes)
        self.cycles = report.dpu_cycles
        self.calls = sum(part.subgraph.calls for part in self.parts if part.on_dpu)
        self.causes = cpu_causes(report.subgraphs)
        self.too_small = [part for part in self.parts if part.is_too_small]
        self.rewrites = _rewrite_groups(report)
        self.memory = sum((Counter(program.memory_bytes) for program in report.programs), Counter[str]())
        self.steps: dict[str, tuple[StepCost, int]] = {
            step.node: (step, program.calls) for program in report.programs for step in program.steps
        }
        self.errors: dict[str, LayerError] = {
            layer.node: layer for layer in (report.accuracy.layers if report.accuracy else ())
        }

    def mac_share(self, macs: int) -> float:
        return macs / (self.macs or 1)

    def cycle_share(self, cycles: int) -> float:
        return cycles / (self.cycles or 1)

    def milliseconds(self, cycles: float) -> float:
        return cycles / self.report.target.clock_mhz / 1000

    @property
    def worst_output(self) -> tuple[str, float] | None:
        sqnr_db = self.report.accuracy.output_sqnr_db if self.report.accuracy else {}
        return min(sqnr_db.items(), key=lambda item: item[1], default=None)

    @property
    def slowest_steps(self) -> list[tuple[StepCost, int]]:
        """The steps that take any time, each with its cycles in one run."""
        timed = [(step, step.cycles * calls) for step, calls in self.steps.values() if step.cycles]
        return sorted(timed, key=lambda pair: -pair[1])

    @property
    def slowest_cpu_parts(self) -> list[Part]:
        on_cpu = [part for part in self.parts if not part.on_dpu]
        return sorted(on_cpu, key=lambda part: (-(part.milliseconds or 0), -part.macs))

    @staticmethod
    def findings(cause: Cause) -> dict[Reason, list[str]]:
        """The layers of a cause, by what exactly was found in them."""
        layers: dict[Reason, dict[str, None]] = defaultdict(dict)
        for node in cause.nodes:
            for reason in node.reasons:
                if reason.cause == cause.reason.cause:
                    layers[reason] |= dict.fromkeys(node.layers or (node.name,))
        return {reason: list(names) for reason, names in layers.items()}


def _count_with_bodies(nodes: Iterable[PlacedNode]) -> int:
    return sum(1 + _count_with_bodies(node.body) for node in nodes)


def _parts(report: Report) -> list[Part]:
    programs = {program.subgraph: program for program in report.programs}
    times = {name: seconds * 1000 for name, seconds in (report.cpu_seconds or {}).items()}
    times |= {name: each.cycles * each.calls / report.target.clock_mhz / 1000 for name, each in programs.items()}
    return [Part(subgraph, programs.get(subgraph.name), times.get(subgraph.name)) for subgraph in report.subgraphs]


def _rewrite_groups(report: Report) -> list[RewriteGroup]:
    """Approximations first, then rewrites that round again, then the commonest."""
    firings = defaultdict(list)
    for rewrite in report.rewrites:
        firings[rewrite.description, rewrite.exact, rewrite.adds_rounding].append(rewrite)
    groups = [
        RewriteGroup(*kind, len(fired), tuple(dict.fromkeys(layer for each in fired for layer in each.layers)))
        for kind, fired in firings.items()
    ]
    return sorted(groups, key=lambda group: (group.exact, not group.adds_rounding, -group.firings))
