"""Why nodes are on the CPU, grouped by cause."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from vaikit.records import PlacedNode, PlacedSubgraph, Reason


@dataclass(frozen=True)
class Cause:
    """The CPU nodes that share a cause. `reason` is that of the costliest."""

    reason: Reason
    nodes: tuple[PlacedNode, ...]

    @property
    def macs(self) -> int:
        return sum(node.macs for node in self.nodes)

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(layer for node in self.nodes for layer in node.layers or (node.name,)))


def cpu_causes(subgraphs: Sequence[PlacedSubgraph]) -> list[Cause]:
    """Why nodes are on the CPU, the costliest cause first."""
    groups: dict[str, list[tuple[Reason, PlacedNode]]] = defaultdict(list)
    for node in sorted((node for subgraph in subgraphs for node in subgraph.nodes), key=lambda node: -node.macs):
        for reason in {reason.cause: reason for reason in node.reasons}.values():
            groups[reason.cause].append((reason, node))
    causes = [Cause(group[0][0], tuple(node for _, node in group)) for group in groups.values()]
    return sorted(causes, key=lambda cause: (-cause.macs, cause.reason.is_benign, -len(cause.nodes)))
