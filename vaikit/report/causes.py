"""Groups the nodes on the CPU by why they are there."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from vaikit.records import PlacedNode, PlacedSubgraph, Reason


@dataclass(frozen=True)
class Cause:
    """These CPU nodes share a cause. `reason` is that of the costliest."""

    reason: Reason
    nodes: tuple[PlacedNode, ...]

    @property
    def macs(self) -> int:
        return sum(node.macs for node in self.nodes)

    @property
    def ms(self) -> float:
        return sum(node.ms for node in self.nodes)

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(layer for node in self.nodes for layer in node.layers or (node.name,)))

    @property
    def findings(self) -> dict[Reason, "Cause"]:
        """Returns the nodes by what exactly was found in them."""
        nodes = defaultdict(list)
        for node in self.nodes:
            for reason in node.reasons:
                if reason.cause == self.reason.cause:
                    nodes[reason].append(node)
        return {reason: Cause(reason, tuple(found)) for reason, found in nodes.items()}


def with_bodies(nodes: Iterable[PlacedNode]) -> Iterator[PlacedNode]:
    """Yields each node, followed by those inside it."""
    for node in nodes:
        yield node
        yield from with_bodies(node.body)


def cpu_causes(subgraphs: Sequence[PlacedSubgraph]) -> list[Cause]:
    """Returns why nodes are on the CPU, those inside loops too, with the cause that takes the most time first."""
    nodes = with_bodies(node for subgraph in subgraphs for node in subgraph.nodes)
    groups: dict[str, list[tuple[Reason, PlacedNode]]] = defaultdict(list)
    for node in sorted(nodes, key=lambda node: (-node.ms, -node.macs)):
        for reason in {reason.cause: reason for reason in node.reasons}.values():
            groups[reason.cause].append((reason, node))
    causes = [Cause(group[0][0], tuple(node for _, node in group)) for group in groups.values()]
    return sorted(causes, key=lambda cause: (-cause.ms, -cause.macs, cause.reason.is_benign, -len(cause.nodes)))
